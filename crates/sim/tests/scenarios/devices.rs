//! What real devices, bridges and tools rely on.

use crate::prelude::*;

/// The identifiers, QoS and RETAIN flag of each message, sorted.
fn copies(messages: &[Received]) -> Vec<(Vec<u32>, u8, bool)> {
    let number = |value: Value| if let Value::Number(id) = value { id } else { panic!("{value:?}") };
    let ids = |message: &Received| message.all(Property::SubscriptionId).into_iter().map(number).collect();
    let mut copies: Vec<_> =
        messages.iter().map(|message| (ids(message), message.qos, message.retain)).collect();
    copies.sort();
    copies
}

fn subscribe_overlapping(client: &Client) {
    client.subscribe_all(&[("a/b/c", 0), ("a/b/+", 1)], Some(1));
    client.subscribe_all(&[("a/+/c", 2 | RETAIN_AS_PUBLISHED)], Some(2));
    client.subscribe_all(&[("a/#", 0)], Some(3));
    client.subscribe_all(&[("#", 0), ("+/b/c", 1)], None);
}

/// 5.0 [MQTT-3.3.4-5]
#[test]
fn each_subscription_identifier_gets_a_copy_with_its_own_options() {
    on_v5(|sim| {
        let clients = [sim.client(), sim.connect(request("persistent").persistent())];
        clients.iter().for_each(subscribe_overlapping);
        for message in [msg("a/b/c", "x").qos(2), msg("a/b/c", "x").qos(2).retain()] {
            sim.send_all([message]);
        }
        for client in &clients {
            let received = client.drain();
            for (messages, retain) in received.chunks(4).zip([false, true]) {
                let expected =
                    [(vec![], 1, false), (vec![1], 1, false), (vec![2], 2, retain), (vec![3], 0, false)];
                assert_eq!(copies(messages), expected);
            }
            assert_eq!(received.len(), 8);
        }
    });
}

#[test]
fn each_of_those_copies_survives_a_restart_and_is_delivered_once() {
    on_each_stop(|sim, how| {
        let client = sim.connect(request("a").persistent());
        subscribe_overlapping(&client);
        client.disconnect();
        sim.send("a/b/c", 2, &["first", "second"]);
        sim.restart(how, 0);
        let client = sim.resume(request("a").window(1));
        let received = client.drain();
        assert_eq!(texts(&received), [["first"; 3], ["second"; 3]].concat());
        assert_eq!(copies(&received[..3]), [(vec![], 1, false), (vec![1], 1, false), (vec![2], 2, false)]);
        client.disconnect();
        sim.restart(Stop::Shutdown, 0);
        sim.resume(request("a")).expect_nothing();
    });
}

/// 5.0 [MQTT-3.3.4-4]
#[test]
fn past_the_limit_on_copies_the_last_has_the_identifiers_that_are_left() {
    on_v5(|sim| {
        let client = sim.client();
        for id in 1..=40 {
            let filter: Vec<_> = (0..6).map(|level| if id >> level & 1 == 1 { "+" } else { "a" }).collect();
            client.subscribe_all(&[(&filter.join("/"), 1)], Some(id));
        }
        for (payload_bytes, count) in [(1, 32), (2 << 20, 8)] {
            sim.send("a/a/a/a/a/a", 1, &["x".repeat(payload_bytes)]);
            let copies = copies(&client.drain());
            let mut ids: Vec<_> = copies.iter().flat_map(|(ids, ..)| ids.clone()).collect();
            ids.sort();
            assert_eq!((copies.len(), ids), (count, Vec::from_iter(1..=40)));
        }
    });
}

#[test]
fn the_system_topics_come_once_for_each_identifier() {
    on_v5(|sim| {
        let client = sim.client();
        client.subscribe_all(&[("$SYS/broker/uptime", NO_RETAINED)], Some(1));
        client.subscribe_all(&[("$SYS/+/uptime", NO_RETAINED)], Some(2));
        sim.advance(10.5);
        assert_eq!(copies(&client.drain()), [(vec![1], 0, false), (vec![2], 0, false)]);
    });
}

#[test]
fn a_bridge_is_admitted_and_its_state_reaches_no_subscriber() {
    on_both(|sim| {
        let state = "$SYS/broker/connection/edge/state";
        let watcher = sim.subscriber("$SYS/broker/connection/#", 1);
        sim.grant(1, &["allow all home/#"]);
        let bridge =
            sim.connect(request("edge").credential(1).persistent().will(msg(state, "0").qos(1).retain()));
        for qos in [1, 2] {
            assert!(bridge.publish(msg(state, "1").qos(qos).retain()).unwrap().code() < 0x80);
        }
        bridge.drop_connection();
        watcher.expect_nothing();
        sim.restart(Stop::Kill, 0);
        let watcher = sim.subscriber("$SYS/broker/connection/#", 1);
        sim.advance(100.0);
        watcher.expect_nothing();
    });
}

/// 5.0 [MQTT-4.7.2-1]
#[test]
fn a_dollar_topic_that_the_server_does_not_use_is_like_any_other() {
    on_both(|sim| {
        let everything = sim.subscriber("#", 1);
        for topic in ["$aws/things/a", "$SYSTEM/a", "$shared/a", "$"] {
            let subscriber = sim.subscriber(topic, 1);
            sim.send_all([msg(topic, "retained").qos(1).retain()]);
            sim.connect(request("a").will(msg(topic, "will"))).drop_connection();
            subscriber.receives(&["retained", "will"]);
            sim.subscriber(topic, 1).receives(&["retained"]);
        }
        everything.expect_nothing();
        sim.subscriber("+/#", 1).expect_nothing();
    });
}

#[test]
fn a_character_that_clients_may_close_on_is_refused_wherever_it_enters() {
    on_both(|sim| {
        let watcher = sim.subscriber("#", 0);
        for character in ['\t', '\n', '\u{1f}', '\u{7f}', '\u{85}', '\u{fdd0}', '\u{ffff}', '\u{10fffe}'] {
            let text = format!("a/b{character}");
            let mut messages = vec![(msg(&text, "x"), 0x90)];
            if sim.is_v5() {
                messages.push((msg("t", "x").with(Property::ResponseTopic, &*text), 0x81));
                messages.push((msg("t", "x").with(Property::ContentType, &*text), 0x81));
                messages.push((msg("t", "x").with(Property::User, Value::Pair("name", &text)), 0x81));
            }
            for (message, code) in messages {
                let client = sim.client();
                client.send_publish(&message.clone().retain(), 0);
                client.expect_closed_with(code);
                sim.try_connect(request("a").will(message)).expect_refused_with(sim.is_v5().then_some(code));
            }
            assert_eq!(
                sim.client().subscribe_all(&[(&text, 0)], None).code(),
                if sim.is_v5() { 0x8F } else { 0x80 }
            );
        }
        sim.send("a b/\u{a0}\u{feff}\u{fffd}é", 0, &["fine"]);
        watcher.receives(&["fine"]);
    });
}

#[test]
fn a_pubrec_for_an_unknown_packet_id_gets_a_pubrel() {
    on_both(|sim| {
        let client = sim.client();
        client.reply(PubRec, 7, 0);
        assert_eq!(client.expect_id(PubRel, 7).code(), if sim.is_v5() { 0x92 } else { 0 });
        client.reply(PubComp, 7, 0);
        client.expect_nothing();
    });
}

#[test]
fn the_announced_packet_size_is_one_that_paho_takes() {
    let plan = Plan { max_packet_size: weirmq_codec::MAX_PACKET_BYTES as u32, ..Plan::UNLIMITED };
    run(&[V5], &plan, |sim| {
        assert_eq!(sim.client().connack.number(Property::MaximumPacketSize), Some(268_435_455))
    });
}

#[test]
fn mqtt_3_1_tolerates_what_its_specification_leaves_open() {
    run(&[V3_1], &Plan::UNLIMITED, |sim| {
        // Header flags; the unused connect flag; will QoS and retain without a will; flags without their fields.
        for (first_byte, flags) in [(0x1B, 0x02), (0x10, 0x03), (0x10, 0x2A), (0x10, 0x82), (0x10, 0xC2)] {
            let client = sim.socket();
            client.send_bytes(&frame(first_byte, &[b"\0\x06MQIsdp\x03", &[flags], b"\0\0\0\x01a"]));
            assert_eq!(client.expect(ConnAck).code(), 0, "{first_byte:#x} {flags:#x}");
        }
        let client = sim.client();
        let exchanges: [(&[u8], _); 6] = [
            (b"\x80\x06\0\x01\0\x01t\0", SubAck),
            (b"\x38\x04\0\x01tx", Publish),
            (b"\x60\x02\0\x02", PubComp),
            (b"\xa0\x02\0\x03", UnsubAck),
            (b"\x82\x02\0\x04", SubAck),
            (b"\xc3\0", PingResp),
        ];
        for (packet, answer) in exchanges {
            client.send_bytes(packet);
            client.expect(answer);
        }
    });
}
