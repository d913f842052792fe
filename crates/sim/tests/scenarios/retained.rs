//! Retained messages, Retain As Published and Retain Handling.

use crate::prelude::*;

fn retain(sim: &Sim, pairs: &[(&str, &str)]) {
    sim.send_all(pairs.iter().map(|(topic, payload)| msg(topic, payload).qos(1).retain()));
}

fn retain_numbered(sim: &Sim, count: usize) -> Vec<String> {
    let topics: Vec<_> = (0..count).map(|n| format!("r/{n:05}")).collect();
    sim.send_all(topics.iter().map(|topic| msg(topic, topic).qos(1).retain()));
    topics
}

/// 5.0 [MQTT-3.3.1-5] [MQTT-3.3.1-8] [MQTT-3.3.1-9]
/// 3.1.1 [MQTT-3.1.2-7] [MQTT-3.3.1-5] [MQTT-3.3.1-6] [MQTT-3.3.1-7] [MQTT-3.3.1-8]
/// 3.1.1 [MQTT-3.3.1-12]
#[test]
fn the_latest_retained_message_reaches_a_new_subscriber_at_the_lower_qos() {
    on_both(|sim| {
        for published in [2, 1, 0] {
            let latest = published.to_string();
            sim.send_all([msg("t", &latest).qos(published).retain(), msg("t", "plain"), msg("t", "")]);
            for granted in [0, 1, 2] {
                let received = sim.subscriber("+", granted).receives_one(&latest);
                assert_eq!((received.retain, received.qos), (true, granted.min(published)));
            }
        }
    });
}

/// 5.0 [MQTT-3.3.1-6] [MQTT-3.3.1-7] [MQTT-3.3.1-12]
/// 3.1.1 [MQTT-3.3.1-9] [MQTT-3.3.1-10] [MQTT-3.3.1-11]
#[test]
fn an_empty_retained_message_is_forwarded_and_clears() {
    on_both(|sim| {
        let live = sim.subscriber("t", 1);
        retain(sim, &[("t", "stored"), ("t", "")]);
        assert!(live.receives(&["stored", ""]).iter().all(|received| !received.retain));
        sim.subscriber("t", 1).expect_nothing();
    });
}

/// 5.0 [MQTT-3.3.1-13]
#[test]
fn retain_as_published_keeps_the_flag() {
    on_v5(|sim| {
        let clients = ["t", "$share/g/t"].map(|filter| sim.subscriber(filter, RETAIN_AS_PUBLISHED));
        sim.send_all([msg("t", "set").retain(), msg("t", "unset")]);
        for client in clients {
            assert_eq!(
                client.receives(&["set", "unset"]).iter().map(|received| received.retain).collect::<Vec<_>>(),
                [true, false]
            );
        }
    });
}

/// 5.0 [MQTT-3.3.1-10] [MQTT-3.3.1-11] [MQTT-3.8.4-4]
#[test]
fn retain_handling_decides_when_retained_messages_are_sent() {
    on_v5(|sim| {
        retain(sim, &[("t", "stored")]);
        for (option, expected) in [(0, [1, 1, 1, 1]), (RETAINED_IF_NEW, [1, 0, 0, 1]), (NO_RETAINED, [0; 4])]
        {
            let count = |client: &Client| {
                client.subscribe("t", 1 | option);
                client.drain().len()
            };
            let first = sim.connect(request("a").expiry(60));
            let new = count(&first);
            let again = count(&first);
            let resumed = sim.connect(request("a").persistent());
            let after_resuming = count(&resumed);
            resumed.unsubscribe(&["t"]);
            assert_eq!([new, again, after_resuming, count(&resumed)], expected);
        }
    });
}

#[test]
fn any_number_arrives_at_the_subscribers_pace_and_across_connections() {
    on_v5(|sim| {
        let topics = retain_numbered(sim, 3000);
        let client = sim.connect(request("a").persistent().window(2)).subscribed("r/#", 1);
        client.receives_unacked(&topics[..2]);
        assert_eq!(sim.ledger().pending, 2, "the rest have not been copied");
        client.subscribe("r/#", 1 | NO_RETAINED);
        let client = sim.connect(request("a").persistent().window(3)).subscribed("r/#", 1 | RETAINED_IF_NEW);
        client.receives(&topics);
    });
}

#[test]
fn a_replay_never_follows_a_newer_value() {
    on_v5(|sim| {
        retain(sim, &[("a", "a1"), ("b", "b1"), ("c", "c1"), ("d", "d1")]);
        let client = sim.connect(request("a").window(1)).subscribed("+", 1);
        retain(sim, &[("a", "a2"), ("c", "c2"), ("d", "")]);
        client.receives(&["a1", "b1", "a2", "c2", ""]);
    });
}

#[test]
fn a_replay_makes_up_for_a_value_that_was_missed_offline() {
    on_v5(|sim| {
        retain(sim, &[("a", "a1"), ("b", "b1")]);
        sim.connect(request("a").persistent().window(1)).subscribed("+", 1).drop_connection();
        sim.send_all([msg("b", "b2").retain()]);
        sim.connect(request("a").persistent()).receives(&["a1", "b2"]);
    });
}

#[test]
fn unsubscribing_ends_a_replay() {
    on_v5(|sim| {
        let topics = retain_numbered(sim, 5);
        let client = sim.connect(request("a").window(1)).subscribed("r/#", 1);
        client.unsubscribe(&["r/#"]);
        client.receives(&topics[..1]);
    });
}

#[test]
fn no_local_applies_to_retained_messages_too() {
    on_v5(|sim| {
        sim.connect(request("me")).publish(msg("a", "mine").retain());
        retain(sim, &[("b", "theirs")]);
        sim.connect(request("me")).subscribed("+", NO_LOCAL).receives(&["theirs"]);
    });
}
