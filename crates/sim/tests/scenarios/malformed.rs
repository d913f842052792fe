//! Bad packets end their own connection with the right code, and harm nobody else.

use crate::prelude::*;

const TOPIC: &[u8] = b"\0\x01t";
const ID: &[u8] = b"\0\x01";

/// Each packet, sent by a connected client, closes it with the code beside it.
#[track_caller]
fn rejects(sim: &Sim, cases: &[(Vec<u8>, u8)]) {
    let bystander = sim.subscriber("#", 0);
    for (packet, code) in cases {
        println!("{packet:02x?}");
        let client = sim.client();
        client.send_bytes(packet);
        client.expect_closed_with(*code);
    }
    bystander.expect_nothing();
}

/// An empty property list, where the version has them.
fn no_properties(sim: &Sim) -> &'static [u8] {
    if sim.is_v5() { b"\0" } else { b"" }
}

/// 5.0 [MQTT-2.1.3-1] [MQTT-3.6.1-1] [MQTT-3.8.1-1] [MQTT-3.10.1-1] [MQTT-3.14.1-1]
/// 5.0 [MQTT-3.15.1-1] [MQTT-4.13.1-1]
/// 3.1.1 [MQTT-2.2.2-1] [MQTT-2.2.2-2] [MQTT-3.6.1-1] [MQTT-3.8.1-1] [MQTT-3.10.1-1]
/// 3.1.1 [MQTT-3.14.1-1] [MQTT-4.8.0-1]
#[test]
fn reserved_header_flags() {
    on_both(|sim| {
        let mut cases = vec![
            frame(0x80, &[ID, no_properties(sim), TOPIC, b"\0"]),
            frame(0xA0, &[ID, no_properties(sim), TOPIC]),
        ];
        cases.extend([0x42, 0x51, 0x60, 0x6A, 0x78].map(|first| frame(first, &[ID])));
        cases.extend([0x00, 0xC1, 0xE2, 0xF1].map(|first| frame(first, &[])));
        rejects(sim, &cases.into_iter().map(|packet| (packet, 0x81)).collect::<Vec<_>>());
    });
}

#[test]
fn mqtt_3_1_may_mark_a_repeated_pubrel() {
    run(&[V3_1], &Plan::UNLIMITED, |sim| {
        let client = sim.client();
        client.send_bytes(&frame(0x6A, &[ID]));
        client.expect_id(PubComp, 1);
    });
}

/// 5.0 [MQTT-3.3.1-4] [MQTT-3.3.2-1] [MQTT-3.3.2-2] [MQTT-4.7.0-1] [MQTT-4.7.3-1]
/// 3.1.1 [MQTT-2.3.1-1] [MQTT-3.3.1-4] [MQTT-3.3.2-1] [MQTT-3.3.2-2] [MQTT-4.7.1-1]
/// 3.1.1 [MQTT-4.7.3-1]
#[test]
fn bad_publishes() {
    on_both(|sim| {
        let publish = |first, topic, id| frame(first, &[topic, id, no_properties(sim)]);
        rejects(
            sim,
            &[
                (publish(0x36, TOPIC, ID), 0x81),
                (publish(0x38, TOPIC, b""), 0x81),
                (publish(0x32, TOPIC, b"\0\0"), 0x82),
                (publish(0x30, b"\0\0", b""), 0x82),
                (publish(0x30, b"\0\x02a+", b""), 0x90),
                (publish(0x30, b"\0\x01#", b""), 0x90),
                (publish(0x30, b"\0\x40t", b""), 0x81),
                (frame(0x32, &[TOPIC]), 0x81),
                (b"\x30\x80\x80\x80\x80\x01".into(), 0x81),
            ],
        );
    });
}

/// 5.0 [MQTT-1.5.4-1] [MQTT-1.5.4-2] [MQTT-4.7.3-2]
/// 3.1.1 [MQTT-1.5.3-1] [MQTT-1.5.3-2] [MQTT-4.7.3-2]
#[test]
fn bad_strings() {
    on_both(|sim| {
        for text in
            [&b"\0\x01\xff"[..], b"\0\x02\xc0\xaf", b"\0\x03\xed\xa0\x80", b"\0\x02\xe2\x82", b"\0\x02a\0"]
        {
            let packets = [
                frame(0x30, &[text, no_properties(sim)]),
                frame(0x82, &[ID, no_properties(sim), text, b"\0"]),
                frame(0xA2, &[ID, no_properties(sim), text]),
            ];
            rejects(sim, &packets.map(|packet| (packet, 0x81)));
        }
    });
}

/// 5.0 [MQTT-1.5.5-1] [MQTT-1.5.7-1] [MQTT-3.3.2-8] [MQTT-3.3.2-13] [MQTT-3.3.2-14]
/// 5.0 [MQTT-3.3.2-19]
#[test]
fn bad_properties() {
    on_v5(|sim| {
        let publish = |properties: &[u8]| frame(0x30, &[TOPIC, &[properties.len() as u8], properties]);
        rejects(
            sim,
            &[
                (publish(b"\x26\0\x01k\0\x01\xff"), 0x81),
                (publish(b"\x03\0\x01\0"), 0x81),
                (publish(b"\x08\0\x01\xff"), 0x81),
                (publish(b"\x08\0\x01#"), 0x82),
                (publish(b"\x01\x01\x01\x01"), 0x82),
                (publish(b"\x01\x02"), 0x82),
                (publish(b"\x0b\x01"), 0x82),
                (publish(b"\x11\0\0\0\0"), 0x81),
                (publish(b"\x7f\0"), 0x81),
                (publish(b"\x02\0\0"), 0x81),
                (publish(b"\x23\0\0"), 0x94),
                (publish(b"\x23\0\x41"), 0x94),
                (frame(0x30, &[TOPIC, b"\x20"]), 0x81),
                (frame(0x30, &[TOPIC, b"\x80\0"]), 0x81),
                (b"\xC0\x80\0".into(), 0x81),
                (frame(0x40, &[ID, b"\x05"]), 0x82),
            ],
        );
    });
}

/// 5.0 [MQTT-3.8.3-4] [MQTT-3.8.3-5]
/// 3.1.1 [MQTT-3.8.3-4]
#[test]
fn bad_subscribes() {
    on_both(|sim| {
        let subscribe = |options: u8| frame(0x82, &[ID, no_properties(sim), TOPIC, &[options]]);
        let mut cases = vec![
            (subscribe(3), 0x82),
            (subscribe(0x30), 0x82),
            (subscribe(0x40), 0x81),
            (subscribe(0x80), 0x81),
        ];
        cases.extend([0x82, 0xA2].map(|first| (frame(first, &[ID, no_properties(sim)]), 0x82)));
        cases.push((frame(0x82, &[ID, no_properties(sim), TOPIC]), 0x81));
        cases.push((frame(0x82, &[ID, no_properties(sim), b"\0\x0a$share/g/t", &[NO_LOCAL]]), 0x82));
        rejects(sim, &cases);
    });
}

/// 5.0 [MQTT-3.1.2-3] [MQTT-3.1.4-1]
/// 3.1.1 [MQTT-3.1.2-3] [MQTT-3.1.4-1] [MQTT-3.2.2-6]
#[test]
fn bad_connects() {
    on_both(|sim| {
        let connect = |flags: u8, payload: &[u8]| {
            frame(0x10, &[b"\0\x04MQTT", &[sim.version as u8, flags, 0, 0], no_properties(sim), payload])
        };
        let will = [TOPIC, no_properties(sim), TOPIC, TOPIC].concat();
        let payloads: [(u8, &[u8]); 8] = [
            (0x03, TOPIC),
            (0x0A, TOPIC),
            (0x22, TOPIC),
            (0x1E, &will),
            (0x06, TOPIC),
            (0x82, TOPIC),
            (0x02, b"\0\x01ab"),
            (0x02, b"\0\x01\xff"),
        ];
        for (flags, payload) in payloads {
            let client = sim.socket();
            client.send_bytes(&connect(flags, payload));
            client.expect_refused_with(sim.is_v5().then_some(0x81));
        }
    });
}

#[test]
fn packets_that_only_a_server_sends_are_protocol_errors() {
    on_both(|sim| {
        let packets = [
            frame(0x20, &[b"\0\0", no_properties(sim)]),
            frame(0x90, &[ID, no_properties(sim), b"\0"]),
            frame(0xB0, &[ID, no_properties(sim)]),
            frame(0xD0, &[]),
            frame(0xF0, &[]),
        ];
        rejects(sim, &packets.map(|packet| (packet, 0x82)));
    });
}

/// Every first byte with each kind of body, whole and cut short, in each state of a connection.
#[test]
fn no_packet_in_any_state_causes_a_panic() {
    let bodies: [&[u8]; 6] = [
        b"\0\x01\0\0\x01t\x02",
        b"\0\x02$x\0\x01\0x",
        b"\0\x01\x80\0",
        b"\x04\x05\x11\xff\xff\xff\xff",
        b"\0\x01\0\x01#\x01",
        b"\xff\xff\xff",
    ];
    for version in [V3_1, V3_1_1, V5] {
        let sim = Sim::new(version, 2, Plan::UNLIMITED);
        for (first, body) in (0..=255).flat_map(|first| bodies.map(|body| (first, body))) {
            for packet in [0, 1, 2, body.len()].map(|end| frame(first, &[&body[..end]])) {
                sim.socket().send_bytes(&packet);
                sim.connect(request("fresh")).send_bytes(&packet);
                let busy = sim.connect(request("busy").expiry(9).window(1).will(msg("t", "x").qos(1)));
                busy.subscribe_all(&[("t", 2), ("$share/g/t", 1)], None);
                busy.send_publish(&msg("t", "x").qos(2), 1);
                busy.send_bytes(&packet);
            }
        }
        sim.client().ping();
        assert!(sim.ledger().is_balanced());
    }
}

#[test]
fn damaged_conversations_cause_no_panic() {
    on_both(|sim| {
        let alias = msg("t/a", "x").qos(2).retain().expiry(1).with(Property::TopicAlias, 1);
        let whole = [
            request("a")
                .persistent()
                .window(1)
                .keep_alive(1)
                .with(Property::TopicAliasMaximum, 1)
                .will(msg("t/w", "x").qos(1))
                .to_bytes(sim.version),
            frame(0x82, &[ID, no_properties(sim), b"\0\x03t/#\x02\0\x0c$share/g/t/+\x01"]),
            alias.to_bytes(sim.version, 1),
            [0x50, 0x70, 0x62, 0x40].map(|first| frame(first, &[ID])).concat(),
            frame(0xA2, &[ID, no_properties(sim), b"\0\x03t/#"]),
        ]
        .concat();
        let mut random = fastrand::Rng::with_seed(1883);
        for _ in 0..3000 {
            let mut bytes = whole.clone();
            for _ in 0..random.usize(1..4) {
                bytes[random.usize(..whole.len())] ^= 1 << random.u8(..8);
            }
            let client = sim.socket();
            client.send_bytes(&bytes);
            sim.advance(0.05);
            client.drop_connection();
        }
        sim.client().ping();
    });
}
