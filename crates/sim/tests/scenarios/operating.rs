//! What an operator does to queues and retained messages.

use weirmq_codec::topic::Filter;
use weirmq_engine::{Cursor, QueueName};

use crate::prelude::*;

fn purge(sim: &Sim, queue: QueueName) -> u64 {
    sim.on_each_shard(|shard, now| shard.admin(now).purge(queue)).into_iter().flatten().sum()
}

#[test]
fn a_purge_drops_what_waits_and_nothing_that_comes_later() {
    for (filter, queue) in [("t", QueueName::Client("a")), ("$share/g/t", QueueName::Group("$share/g/t"))] {
        on_v5(|sim| {
            let client = sim.connect(request("a").persistent().window(2)).subscribed(filter, 1);
            sim.send("t", 1, &numbered(500));
            client.drop_connection();
            sim.server().is_store_frozen = true;
            assert_eq!([purge(sim, queue), purge(sim, queue)], [500, 0]);
            let returning = sim.send_connect(&request("a").persistent());
            sim.client().send_publish(&msg("t", "later").qos(1), 1);
            sim.server().is_store_frozen = false;
            sim.server().run_until_idle();
            returning.expect(ConnAck);
            returning.receives_unacked(&["later"]);
            assert_eq!(sim.dropped(DropReason::Purged), 500);
            sim.restart(Stop::PowerCut, 0);
            sim.resume(request("a")).receives(&["later"]);
        });
    }
}

#[test]
fn a_purge_catches_messages_on_their_way_back_from_the_log() {
    on_v5(|sim| {
        sim.offline_session("a", "t", 1);
        sim.send("t", 1, &numbered(300));
        sim.server().is_store_frozen = true;
        let client = sim.try_connect(request("a").persistent().window(5));
        assert_eq!(purge(sim, QueueName::Client("a")), 300);
        sim.server().is_store_frozen = false;
        sim.send("t", 1, &["later"]);
        client.expect(ConnAck);
        client.receives(&["later"]);
        assert_eq!((sim.dropped(DropReason::Purged), sim.ledger().pending), (300, 0));
    });
}

#[test]
fn a_kick_leaves_the_session_and_a_deletion_does_not() {
    on_both(|sim| {
        let client = sim.connect(request("a").persistent());
        sim.on_each_shard(|shard, now| shard.admin(now).kick("a"));
        client.expect_closed_with(0x98);
        let client = sim.resume(request("a"));
        sim.on_each_shard(|shard, now| shard.admin(now).delete_session("a"));
        client.expect_closed_with(0x98);
        sim.restart(Stop::PowerCut, 0);
        assert!(!sim.connect(request("a").persistent()).connack.session_present);
    });
}

#[test]
fn deleting_retained_messages_takes_several_calls_and_survives_a_restart() {
    on_v5(|sim| {
        sim.send_all(
            (0..1000).flat_map(|n| ["gone", "kept"].map(|end| msg(&format!("{n}/{end}"), end).retain())),
        );
        let filter = Filter::parse("+/gone").unwrap();
        let mut cursor = Cursor::default();
        let mut deleted = 0;
        let mut calls = 0;
        sim.on_each_shard(|shard, now| {
            while !shard.admin(now).delete_retained(filter, &mut cursor, &mut deleted).is_done() {
                calls += 1;
            }
        });
        assert!(deleted == 1000 && calls > 1);
        sim.restart(Stop::Kill, 0);
        sim.subscriber("#", 0).receives(&["kept"; 1000]);
    });
}

#[test]
fn a_deletion_that_a_crash_has_cut_short_is_finished_at_the_start() {
    on_v5(|sim| {
        sim.offline_session("a", "t", 1);
        sim.offline_session("b", "$share/g/t", 1);
        sim.connect(request("c").will(msg("t", "will").qos(1).retain()));
        sim.send_all((0..100).map(|_| msg("t", "x").qos(1).retain()));
        sim.server().is_store_frozen = true;
        sim.set_state(BrokerState::Deleted);
        sim.stop(Stop::Kill);
        sim.server().is_store_frozen = false;
        sim.server().start(2).unwrap();
        assert!(sim.resource_usage().storage > 0);
        sim.server().run_until_idle();
        sim.set_state(BrokerState::Open);
        sim.restart(Stop::Shutdown, 0);
        assert_eq!(sim.resource_usage(), Default::default());
    });
}
