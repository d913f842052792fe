//! QoS exchanges and order.

use crate::prelude::*;

/// 5.0 [MQTT-2.2.1-5] [MQTT-3.2.2-10] [MQTT-3.3.1-2] [MQTT-3.3.4-1] [MQTT-3.8.4-8]
/// 5.0 [MQTT-4.3.1-1] [MQTT-4.3.2-2] [MQTT-4.3.2-4] [MQTT-4.3.3-2] [MQTT-4.3.3-4]
/// 5.0 [MQTT-4.3.3-8] [MQTT-4.3.3-11] [MQTT-3.4.2-1] [MQTT-3.5.2-1] [MQTT-3.6.2-1]
/// 5.0 [MQTT-3.7.2-1]
/// 3.1.1 [MQTT-2.3.1-6] [MQTT-3.3.1-2] [MQTT-3.3.4-1] [MQTT-3.8.4-6] [MQTT-4.3.1-1]
/// 3.1.1 [MQTT-4.3.2-1] [MQTT-4.3.2-2] [MQTT-4.3.3-1]
#[test]
fn a_message_is_delivered_at_the_lower_of_the_two_levels() {
    on_both(|sim| {
        let subscribers = [0, 1, 2].map(|qos| sim.subscriber("t", qos));
        for published in [0, 1, 2] {
            sim.send("t", published, &["x"]);
            for (subscriber, granted) in subscribers.iter().zip(0..) {
                let received = subscriber.receives_one("x");
                assert_eq!(
                    (received.qos, received.dup, &*received.topic),
                    (published.min(granted), false, "t")
                );
            }
        }
        assert_eq!((sim.ledger().delivered, sim.ledger().pending), (9, 0));
    });
}

/// 5.0 [MQTT-4.6.0-5] [MQTT-4.6.0-6]
/// 3.1.1 [MQTT-4.6.0-5] [MQTT-4.6.0-6]
#[test]
fn one_publishers_order_holds_across_topics_and_levels() {
    on_both(|sim| {
        let quick = sim.subscriber("#", 2);
        let stalled = sim.subscriber("#", 2);
        let publisher = sim.client();
        stalled.stall(true);
        let payloads: Vec<_> = (0..300).map(|n| format!("{n:02000}")).collect();
        for (payload, n) in payloads.iter().zip(0u32..) {
            publisher.publish(msg(&format!("t{}", n % 7), payload).qos((n % 3) as u8));
        }
        stalled.stall(false);
        for client in [quick, stalled] {
            let mut received = client.drain();
            let mut expected = Vec::from_iter(payloads.iter().map(String::as_str).zip((0..3).cycle()));
            if !sim.is_v5() {
                // Its window of 20 has been full, and QoS 0 passes a full window.
                received.sort_by_key(|message| message.qos > 0);
                expected.sort_by_key(|&(_, qos)| qos > 0);
            }
            assert!(received.iter().map(|message| (message.text.as_str(), message.qos)).eq(expected));
        }
    });
}

/// 3.1.1 [MQTT-4.6.0-2] [MQTT-4.6.0-3] [MQTT-4.6.0-4]
#[test]
fn acknowledgements_leave_in_order_of_arrival() {
    on_both(|sim| {
        let client = sim.client();
        let subscriber = sim.subscriber("t", 2);
        let ids = [(9, 1), (3, 2), (700, 1), (1, 2), (65_535, 1)];
        client.send_bytes(&ids.map(|(id, qos)| msg("t", "x").qos(qos).to_bytes(sim.version, id)).concat());
        assert_eq!(
            client.packets().iter().map(|received| received.id).collect::<Vec<_>>(),
            ids.map(|(id, _)| id)
        );
        let exact: Vec<_> = subscriber
            .unacked()
            .iter()
            .filter(|received| received.qos == 2)
            .map(|received| received.id)
            .rev()
            .collect();
        for &id in &exact {
            subscriber.reply(PubRec, id, 0);
        }
        assert_eq!(subscriber.packets().iter().map(|received| received.id).collect::<Vec<_>>(), exact);
    });
}

/// 5.0 [MQTT-4.3.3-10] [MQTT-4.3.3-12] [MQTT-3.3.1-3] [MQTT-4.3.2-5]
/// 3.1.1 [MQTT-4.3.3-2] [MQTT-3.3.1-3]
#[test]
fn a_qos_2_packet_id_names_one_message_until_pubrel() {
    on_both(|sim| {
        let watcher = sim.subscriber("t", 2);
        let client = sim.client();
        for payload in ["first", "second"] {
            for _ in 0..3 {
                client.send_publish(&msg("t", payload).qos(2).dup(), 7);
                assert_eq!(client.expect_id(PubRec, 7).code(), 0);
            }
            client.reply(PubRel, 7, 0);
            assert_eq!(client.expect_id(PubComp, 7).code(), 0);
            assert!(!watcher.receives_one(payload).dup);
        }
        for _ in 0..2 {
            client.send_publish(&msg("t", "again").qos(1).dup(), 7);
        }
        watcher.receives(&["again", "again"]);
    });
}

/// 5.0 [MQTT-4.3.3-9]
#[test]
fn a_refused_qos_2_packet_id_is_free_again() {
    on_v5(|sim| {
        let watcher = sim.subscriber("t", 2);
        let client = sim.client();
        client.send_publish(&msg("$SYS/x", "no").qos(2), 7);
        assert_eq!(client.expect_id(PubRec, 7).code(), 0x87);
        client.send_publish(&msg("t", "yes").qos(2), 7);
        watcher.receives(&["yes"]);
    });
}

#[test]
fn optional_reason_codes_are_sent() {
    on_v5(|sim| {
        let client = sim.client();
        assert_eq!([1, 2].map(|qos| client.publish(msg("t", "x").qos(qos)).unwrap().code()), [0x10; 2]);
        client.reply(PubRel, 99, 0);
        assert_eq!(client.expect_id(PubComp, 99).code(), 0x92);
    });
}

/// 5.0 [MQTT-2.2.1-4] [MQTT-4.3.2-1] [MQTT-4.3.3-1]
/// 3.1.1 [MQTT-2.3.1-4]
#[test]
fn packet_ids_wrap_around_and_skip_those_in_use() {
    on_both(|sim| {
        let subscriber = sim.subscriber("t", 1);
        let publisher = sim.client();
        publisher.publish(msg("t", "stuck").qos(1));
        subscriber.receives_unacked(&["stuck"]);
        // The client's own check fails on an id that is 0 or in use.
        let burst =
            (1..=1000).flat_map(|id| msg("t", "x").qos(1).to_bytes(sim.version, id)).collect::<Vec<_>>();
        for _ in 0..66 {
            publisher.send_bytes(&burst);
            assert_eq!(subscriber.drain().len(), 1000);
        }
        assert_eq!(sim.ledger().pending, 1);
    });
}

/// 5.0 [MQTT-4.3.2-3] [MQTT-4.3.3-3] [MQTT-4.3.3-5]
#[test]
fn nothing_is_resent_on_a_live_connection() {
    on_both(|sim| {
        let client = sim.subscriber("t", 2);
        sim.send_all([1, 2, 2].map(|qos| msg("t", "x").qos(qos)));
        let unacked = client.receives_unacked(&["x"; 3]);
        client.reply(PubRec, unacked[2].id, 0);
        client.expect(PubRel);
        sim.advance(86_400.0);
        client.expect_nothing();
        assert_eq!(sim.ledger().pending, 3);
    });
}

#[test]
fn bytes_that_came_before_a_close_are_handled() {
    on_both(|sim| {
        let watcher = sim.subscriber("out", 0);
        let client = sim.connect(request("a").persistent()).subscribed("in", 1);
        sim.send("in", 1, &["once"]);
        let id = client.receives_unacked(&["once"])[0].id;
        client.step_manually();
        // More than one call's work, so that some of it is still stored when the end is seen.
        for payload in &numbered(9000) {
            client.send_publish(&msg("out", payload), 0);
        }
        client.reply(PubAck, id, 0);
        client.drop_connection();
        sim.server().step(0);
        sim.server().run_until_idle();
        sim.connect(request("a").persistent()).expect_nothing();
        watcher.receives(&numbered(9000));
    });
}

#[test]
fn a_takeover_waits_for_the_old_connections_stored_input() {
    on_both(|sim| {
        let watcher = sim.subscriber("t", 0);
        let old = sim.connect(request("a").will(msg("t", "gone")));
        old.step_manually();
        for payload in &numbered(9000) {
            old.send_publish(&msg("t", payload), 0);
        }
        let home = sim.broker().worker_of("a");
        sim.server().step(home);
        sim.connect(request("a"));
        watcher.receives(&[numbered(9000), vec!["gone".into()]].concat());
    });
}

/// 5.0 [MQTT-4.5.0-1]
/// 3.1.1 [MQTT-4.5.0-1]
#[test]
fn a_wide_fan_out_is_spread_over_calls_and_keeps_its_order() {
    let sim = Sim::new(V5, 1, Plan::UNLIMITED);
    let subscribers: Vec<_> = (0..5000).map(|_| sim.subscriber("all", 0)).collect();
    subscribers[4999].subscribe("one", 0);
    let publisher = sim.client();
    let wide = "x".repeat(1000);
    publisher.send_bytes(&[msg("all", &wide).to_bytes(V5, 0), msg("one", "after").to_bytes(V5, 0)].concat());
    subscribers[4999].receives(&[&wide, "after"]);
    for subscriber in &subscribers[..4999] {
        subscriber.receives(&[&wide]);
    }
    assert!(sim.server().max_output_per_call < 500_000);
}

#[test]
fn a_burst_to_many_reaches_each_once_and_in_order_whatever_its_state() {
    on_both(|sim| {
        let subscribers: Vec<_> = (0..400).map(|number| sim.subscriber("all", (number % 2) as u8)).collect();
        let slow = sim.connect(request("slow").window(2)).subscribed("#", 1);
        sim.offline_session("away", "#", 1);
        let mut payloads = numbered(90);
        payloads[40] = "large".repeat(2000);
        let topic_of = |number| if number == 70 { "few" } else { "all" };
        let packets = payloads.iter().enumerate().flat_map(|(number, payload)| {
            msg(topic_of(number), payload).qos(1).to_bytes(sim.version, number as u16 + 1)
        });
        sim.client().send_bytes(&Vec::from_iter(packets));
        slow.receives(&payloads);
        sim.resume(request("away")).receives(&payloads);
        payloads.remove(70);
        for subscriber in &subscribers {
            subscriber.receives(&payloads);
        }
    });
}
