//! One broker's costly work is done in short steps, between which other brokers get their turn.

use crate::prelude::*;

/// The filter number `n` of 4,096 that a search for `a/a/.../a/y` must follow to their last level.
fn deep_filter(n: usize) -> String {
    (0..60).map(|depth| if depth < 12 && n >> depth & 1 == 1 { "+/" } else { "a/" }).chain(["z"]).collect()
}

fn deep_topic(last: &str) -> String {
    "a/".repeat(60) + last
}

fn subscribe_deeply(client: &Client, numbers: std::ops::Range<usize>) {
    let filters = Vec::from_iter(numbers.map(deep_filter));
    for some in filters.chunks(256) {
        client.subscribe_all(&Vec::from_iter(some.iter().map(|filter| (&**filter, 1))), None);
    }
}

/// Gives each worker and the store one round.
fn one_round(sim: &Sim) {
    let mut server = sim.server();
    for worker in 0..server.workers() {
        server.step(worker);
    }
    server.step_store();
}

#[test]
fn a_long_search_is_done_in_steps_while_another_broker_is_answered() {
    on_v5(|sim| {
        let reader = sim.client();
        let publisher = sim.client();
        subscribe_deeply(&reader, 0..4096);
        let other = sim.add_broker(Plan::SERVERLESS);
        let quiet = other.client();
        publisher.step_manually();
        quiet.step_manually();
        publisher.send_publish(&msg(&deep_topic("z"), "found").qos(1), 1);
        for _ in 0..20 {
            quiet.send(&Packet::PingReq);
            one_round(sim);
            quiet.expect(PingResp);
        }
        publisher.expect_nothing();
        sim.server().run_until_idle();
        publisher.expect(PubAck);
        reader.receives(&["found"]);
        reader.disconnect();
        assert_eq!(sim.work().long_calls, 0, "{:?}", sim.work());
    });
}

#[test]
fn long_searches_and_changes_of_subscriptions_both_get_done() {
    on_v5(|sim| {
        let reader = sim.client();
        let publisher = sim.client();
        let changer = sim.client();
        subscribe_deeply(&reader, 0..1024);
        publisher.step_manually();
        changer.step_manually();
        for id in 1..=5 {
            publisher.send_publish(&msg(&deep_topic("z"), "found").qos(1), id);
        }
        let mut changes = 0;
        changer.send_subscribe(&[("first", 0)], None);
        for _ in 0..2000 {
            one_round(sim);
            if changer.take(SubAck).is_some() {
                changes += 1;
                changer.send_subscribe(&[(&format!("new/{changes}"), 0)], None);
            }
        }
        assert!(changes > 10, "{changes}");
        assert_eq!((publisher.packets().len(), reader.unacked().len()), (5, 5));
        sim.server().run_until_idle();
    });
}

#[test]
fn a_will_with_a_long_search_is_published_once() {
    on_v5(|sim| {
        let reader = sim.connect(request("reader").persistent());
        subscribe_deeply(&reader, 0..1024);
        sim.connect(request("device").will(msg(&deep_topic("z"), "gone").qos(1))).drop_connection();
        reader.receives(&["gone"]);
        assert_eq!(sim.work().long_calls, 0, "{:?}", sim.work());
        sim.restart(Stop::Shutdown, 0);
        sim.advance(100.0);
        sim.resume(request("reader")).expect_nothing();
    });
}

#[test]
fn a_broadcast_to_offline_sessions_and_their_deletion_are_done_in_steps() {
    on_v5(|sim| {
        for number in 0..2000 {
            sim.offline_session(&format!("device-{number}"), "all", 1);
        }
        sim.send("all", 1, &numbered(3));
        assert_eq!(sim.ledger().pending, 6000);
        sim.set_state(BrokerState::Deleted);
        assert_eq!(sim.work().long_calls, 0, "{:?}", sim.work());
    });
}

#[test]
fn a_broker_that_loads_the_store_is_paused_and_another_is_not() {
    on_v5(|sim| {
        let other = sim.add_broker(Plan::SERVERLESS);
        sim.offline_session("away", "t", 1);
        let writer = sim.client();
        let quiet = other.client();
        let reader = other.subscriber("state", 0);
        sim.server().is_store_frozen = true;
        for id in 1..=600 {
            writer.send_publish(&msg("t", [7; 20_000]).qos(1), id);
        }
        assert!(sim.server().network.unread(writer.socket) > 6 << 20);
        quiet.send_publish(&msg("state", "on").qos(1).retain(), 1);
        reader.receives(&["on"]);
        sim.server().is_store_frozen = false;
        sim.server().run_until_idle();
        quiet.expect(PubAck);
    });
}
