//! A full disk: what is refused, and that there is always a way out.

use weirmq_store::{Durability, MIN_DISK_BYTES};

use crate::backlogs::NO_QUEUE_LIMIT;
use crate::prelude::*;

fn large() -> MessageBuilder {
    msg("t", [7; 4000]).qos(1)
}

/// Fills `max_disk` with a backlog for the client `away`, and says how many messages that is.
fn fill_disk(sim: &Sim) -> usize {
    sim.server().options.max_disk = Some(MIN_DISK_BYTES);
    sim.restart(Stop::Shutdown, 0);
    sim.offline_session("away", "t", 1);
    let writer = sim.client();
    (0..10_000).take_while(|_| writer.publish(large()).unwrap().code() == 0).count()
}

/// Another program takes all that is free, each second for a while.
fn take_all_space(sim: &Sim) {
    for _ in 0..4 {
        let capacity = Some(sim.server().disk.size(""));
        sim.server().disk.set_faults(Faults { capacity, ..Faults::default() });
        sim.advance(1.0);
    }
}

#[test]
fn every_kind_of_new_persistent_state_is_refused_and_a_session_can_still_be_drained() {
    run(&[V5], &NO_QUEUE_LIMIT, |sim| {
        let kept = fill_disk(sim);
        let device = sim.resume(request("away").window(1));
        let filter = |number: usize| format!("{number}/{}", "x".repeat(100));
        let suback = (0..1000)
            .map(|number| device.subscribe_all(&[(&filter(number), 1)], None))
            .find(|received| received.code() > 1);
        suback.unwrap().expect_failure(0x97, "max_disk");
        for number in 0..3000 {
            sim.try_connect(request(&format!("new-{number}")).persistent()).drop_connection();
        }
        sim.try_connect(request("new").persistent()).expect_refused_for(0x97, 3, "max_disk");
        sim.try_connect(request("new").will(msg("will", "gone"))).expect_refused_for(0x97, 3, "max_disk");
        sim.client().expect_over_quota(msg("state", "on").qos(1).retain(), "max_disk");
        sim.subscriber("not/persistent", 1).ping();
        assert!(sim.server().disk.size("") <= MIN_DISK_BYTES);

        let device = sim.resume(request("away").will(msg("will", "gone"))).subscribed("t", 1);
        assert_eq!(device.drain().len(), kept);
        sim.advance(3.0);
        sim.connect(request("new").persistent());
    });
}

#[test]
fn reconnecting_for_ever_on_a_full_disk_does_not_use_up_the_reserve() {
    run(&[V5], &NO_QUEUE_LIMIT, |sim| {
        let home = sim.add_broker(Plan::UNLIMITED);
        let filters = Vec::from_iter((0..20).map(|number| format!("home/device/{number}/set")));
        let filters = Vec::from_iter(filters.iter().map(|filter| (&**filter, 1)));
        let visit = || {
            let device = home.connect(request("device").persistent().will(msg("will", [0; 1000])));
            assert_eq!(device.subscribe_all(&filters, None).codes, [1; 20]);
            device.disconnect();
        };
        visit();
        fill_disk(sim);
        for _ in 0..4000 {
            visit();
            sim.advance(0.01);
        }
        assert!(sim.server().disk.size("") <= MIN_DISK_BYTES && !sim.server().store().stats().is_stalled);
        sim.set_state(BrokerState::Deleted);
        sim.advance(3.0);
        assert_eq!(home.client().publish(msg("state", "up").qos(1).retain()).unwrap().code(), 0x10);
    });
}

#[test]
fn the_server_starts_on_a_disk_without_a_free_byte_and_deleting_frees_space() {
    for how in Stop::ALL {
        for has_reserve in [true, false] {
            let sim = Sim::new(V5, 1, Plan::UNLIMITED);
            sim.offline_session("away", "t", 1);
            sim.send_all((0..500).map(|_| large()));
            sim.advance(2.0);
            sim.stop(how);
            if !has_reserve {
                sim.server().disk.overwrite("reserve", None);
            }
            let capacity = Some(sim.server().disk.size(""));
            sim.server().disk.set_faults(Faults { capacity, ..Faults::default() });
            sim.server().start(1).unwrap();
            take_all_space(&sim);
            assert_eq!(sim.ledger().pending, 500);
            sim.on_each_shard(|shard, now| shard.admin(now).delete_session("away"));
            for _ in 0..5 {
                sim.advance(1.0);
            }
            assert!(sim.server().disk.size("log/") < 100_000, "{how:?} {has_reserve}");
            sim.restart(Stop::PowerCut, 0);
            assert_eq!(sim.server().sessions(), 0);
        }
    }
}

#[test]
fn a_backup_that_nobody_reads_does_not_fill_the_disk() {
    on_v5(|sim| {
        sim.server().options.max_disk = Some(MIN_DISK_BYTES);
        sim.restart(Stop::Shutdown, 0);
        let reader = sim.connect(request("reader").persistent()).subscribed("t", 1);
        let writer = sim.client();
        sim.offline_session("away", "old", 1);
        sim.send("old", 1, &numbered(3));
        let stamp = sim.server().stamp();
        let _snapshot = sim.server().store().snapshot(stamp).unwrap();
        for _ in 0..5000 {
            assert_eq!(writer.publish(large()).unwrap().code(), 0);
            assert_eq!(reader.drain().len(), 1);
            sim.advance(0.01);
        }
    });
}

#[test]
fn without_syncs_a_power_cut_loses_only_the_end_of_the_log() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let sim = Sim::new(V5, 1, Plan::UNLIMITED);
        sim.server().options.durability = Durability::Os;
        sim.offline_session("away", "t", 1);
        sim.restart(Stop::Shutdown, 0);
        let payloads = Vec::from_iter((0..300).map(|number| format!("{number} {}", "x".repeat(1000))));
        let writer = sim.client();
        writer.step_manually();
        for (text, id) in payloads.iter().zip(1..) {
            writer.send_publish(&msg("t", text).qos(1), id);
            sim.server().step(0);
            sim.server().step(1);
            sim.server().step_store_part(weirmq_store::StorePart::ALL[0]);
            if random.u8(..60) == 0 {
                sim.advance(1.0);
            }
        }
        sim.server().stop(Stop::PowerCut, &mut random);
        sim.server().start(1).unwrap();
        let kept =
            Vec::from_iter(sim.resume(request("away")).drain().into_iter().map(|received| received.text));
        assert!(payloads.starts_with(&kept), "seed {seed}");
    }
}
