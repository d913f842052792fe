//! Retained messages, Retain As Published and Retain Handling.

use weirmq_codec::Version;

use crate::prelude::*;

/// Runs a scenario with all retained messages cached, with a few, and with none.
fn with_each_cache(versions: &[Version], scenario: impl Fn(&Sim)) {
    for bytes in [1 << 20, 1000, 0] {
        println!("with a cache of {bytes} bytes");
        run(versions, &Plan::UNLIMITED, |sim| {
            set_cache(sim, bytes);
            scenario(sim);
        });
    }
}

fn set_cache(sim: &Sim, bytes: usize) {
    sim.server().retained_cache = bytes;
    sim.server().partition.memory.set_retained_cache(bytes);
}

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
    with_each_cache(&[V5, V3_1_1], |sim| {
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
    with_each_cache(&[V5, V3_1_1], |sim| {
        let live = sim.subscriber("t", 1);
        retain(sim, &[("t", "stored"), ("t", "")]);
        assert!(live.receives(&["stored", ""]).iter().all(|received| !received.retain));
        sim.subscriber("t", 1).expect_nothing();
    });
}

/// 5.0 [MQTT-3.3.1-13]
#[test]
fn retain_as_published_keeps_the_flag() {
    with_each_cache(&[V5], |sim| {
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
    with_each_cache(&[V5], |sim| {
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
    with_each_cache(&[V5], |sim| {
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
    with_each_cache(&[V5], |sim| {
        retain(sim, &[("a", "a1"), ("b", "b1"), ("c", "c1"), ("d", "d1")]);
        let client = sim.connect(request("a").window(1)).subscribed("+", 1);
        retain(sim, &[("a", "a2"), ("c", "c2"), ("d", "")]);
        client.receives(&["a1", "b1", "a2", "c2", ""]);
    });
}

#[test]
fn a_replay_makes_up_for_a_value_that_was_missed_offline() {
    with_each_cache(&[V5], |sim| {
        retain(sim, &[("a", "a1"), ("b", "b1")]);
        sim.connect(request("a").persistent().window(1)).subscribed("+", 1).drop_connection();
        sim.send_all([msg("b", "b2").retain()]);
        sim.connect(request("a").persistent()).receives(&["a1", "b2"]);
    });
}

#[test]
fn a_replay_leaves_out_a_topic_whose_values_were_queued_offline() {
    with_each_cache(&[V5], |sim| {
        retain(sim, &[("a", "a1"), ("b", "b1")]);
        sim.connect(request("a").persistent().window(1)).subscribed("+", 1).drop_connection();
        retain(sim, &[("b", "b2"), ("b", "b3")]);
        sim.connect(request("a").persistent()).receives(&["a1", "b2", "b3"]);
    });
}

#[test]
fn unsubscribing_ends_a_replay() {
    with_each_cache(&[V5], |sim| {
        let topics = retain_numbered(sim, 5);
        let client = sim.connect(request("a").window(1)).subscribed("r/#", 1);
        client.unsubscribe(&["r/#"]);
        client.receives(&topics[..1]);
    });
}

#[test]
fn no_local_applies_to_retained_messages_too() {
    with_each_cache(&[V5], |sim| {
        sim.connect(request("me")).publish(msg("a", "mine").retain());
        retain(sim, &[("b", "theirs")]);
        sim.connect(request("me")).subscribed("+", NO_LOCAL).receives(&["theirs"]);
    });
}

#[test]
fn payloads_stay_on_disk_and_are_read_back_after_a_restart() {
    on_each_stop(|sim, how| {
        set_cache(sim, 100_000);
        let payloads = Vec::from_iter((0..2000).map(|n| format!("{n:01000}")));
        sim.send_all(
            payloads.iter().map(|payload| msg(&format!("r/{}", &payload[995..]), payload).qos(1).retain()),
        );
        for _ in 0..2 {
            sim.subscriber("r/+", 1).receives(&payloads);
            let used = sim.server().partition.memory.used();
            assert!(used < 1_000_000, "{used} bytes are held for 2 MB of payloads");
            sim.restart(how, 1);
        }
    });
}

#[test]
fn later_messages_wait_for_a_read_and_its_outdated_answer_is_not_sent() {
    on_v5(|sim| {
        set_cache(sim, 0);
        retain(sim, &[("a", "a1"), ("b", "b1"), ("c", "c1"), ("d", "d1")]);
        sim.server().is_store_frozen = true;
        let client = sim.subscriber("+", 0);
        sim.send_all([msg("x", "live"), msg("b", "b2").retain(), msg("c", "").retain()]);
        client.expect_nothing();
        sim.server().is_store_frozen = false;
        sim.server().run_until_idle();
        client.receives(&["a1", "d1", "live", "b2", ""]);
    });
}

#[test]
fn subscribers_share_a_large_message_that_is_not_cached_until_the_last_has_it() {
    on_v5(|sim| {
        set_cache(sim, 0);
        let payload = "x".repeat(1 << 20);
        retain(sim, &[("firmware", &payload)]);
        let used = || sim.server().partition.memory.used();
        let clients = Vec::from_iter((0..60).map(|n| sim.connect(request(&format!("device{n}")))));
        for client in &clients {
            client.stall(true);
            client.send_subscribe(&[("firmware", 0)], None);
        }
        sim.advance(2.0);
        assert!((1 << 20..3 << 20).contains(&used()), "{} bytes are held", used());
        for client in &clients {
            client.stall(false);
            client.expect(weirmq_codec::PacketType::SubAck);
            assert_eq!(client.drain().len(), 1);
        }
        sim.advance(2.0);
        assert!(used() < 1 << 20, "{} bytes are still held", used());
    });
}

#[test]
fn subscribers_of_messages_that_are_not_cached_wait_for_memory() {
    run(&[V5], &Plan { max_storage: 4 << 20, ..Plan::UNLIMITED }, |sim| {
        set_cache(sim, 0);
        let payload = "x".repeat(7000);
        sim.send_all((0..40).map(|n| msg(&format!("r/{n}"), &payload).qos(1).retain()));
        sim.server().is_store_frozen = true;
        let clients = Vec::from_iter((0..300).map(|_| sim.subscriber("r/+", 0)));
        sim.server().is_store_frozen = false;
        let mut served = Vec::new();
        for _ in 0..10 {
            sim.advance(0.05);
            served.push(clients.iter().flat_map(Client::drain).count());
        }
        assert!(served[0] < 12_000 && served.iter().sum::<usize>() == 12_000, "{served:?}");
    });
}

#[test]
fn subscribing_again_and_again_leaves_one_request_with_the_store() {
    on_v5(|sim| {
        set_cache(sim, 0);
        let topics = retain_numbered(sim, 200);
        sim.server().is_store_frozen = true;
        let used = || sim.server().partition.memory.used();
        let before = used();
        let client = sim.subscriber("r/#", 0);
        for _ in 0..100 {
            client.unsubscribe(&["r/#"]);
            client.subscribe("r/#", 0);
        }
        assert!((4000..40_000).contains(&(used() - before)), "{} bytes are held", used() - before);
        sim.server().is_store_frozen = false;
        sim.server().run_until_idle();
        client.receives(&topics);
    });
}

#[test]
fn a_replay_comes_before_later_messages_also_after_a_restart() {
    on_each_stop(|sim, how| {
        retain(sim, &[("a", "a1"), ("b", "b1"), ("c", "c1")]);
        sim.connect(request("a").persistent().window(1)).subscribed("+", 1).drop_connection();
        sim.send("c", 1, &["newer"]);
        sim.restart(how, 1);
        sim.resume(request("a")).receives(&["a1", "b1", "c1", "newer"]);
    });
}
