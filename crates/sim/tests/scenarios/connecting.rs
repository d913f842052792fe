//! CONNECT and CONNACK, client ids, takeover and keep alive.

use crate::prelude::*;

/// 5.0 [MQTT-3.1.3-5] [MQTT-3.1.4-5] [MQTT-3.2.0-1] [MQTT-3.2.2-1] [MQTT-3.2.2-2]
/// 5.0 [MQTT-3.2.2-8] [MQTT-3.12.4-1]
/// 3.1.1 [MQTT-3.1.3-5] [MQTT-3.1.4-4] [MQTT-3.2.0-1] [MQTT-3.2.2-1] [MQTT-3.12.4-1]
/// 3.1.1 [MQTT-7.0.0-2]
#[test]
fn a_plain_client_is_accepted_and_answered() {
    on_both(|sim| {
        for id in ["a", "0123456789abcdefghijXYZ", "kitchen/sensor #1 é"] {
            let client = sim.connect(request(id));
            assert!(!client.connack.session_present);
            client.ping();
        }
    });
}

/// 5.0 [MQTT-3.1.2-28] [MQTT-3.2.2-20] [MQTT-3.2.2-22] [MQTT-4.12.0-6]
#[test]
fn connack_announces_the_limits_and_nothing_else() {
    on_v5(|sim| {
        let connack = sim.connect(request("a").keep_alive(65_535)).connack;
        let limits = [
            (Property::ReceiveMaximum, 1024),
            (Property::TopicAliasMaximum, 64),
            (Property::MaximumPacketSize, 16 << 20),
        ];
        assert_eq!(
            connack.properties,
            limits.map(|(property, number)| (property, Value::Number(number))).into_iter().collect()
        );
    });
}

/// 5.0 [MQTT-3.1.3-6] [MQTT-3.1.3-7] [MQTT-3.2.2-16]
#[test]
fn an_empty_client_id_is_assigned_one_that_can_be_resumed() {
    on_v5(|sim| {
        let [first, second] = [(); 2].map(|()| sim.connect(request("").persistent()));
        let id = first.connack.string(Property::AssignedClientId).unwrap();
        assert_ne!(Some(id), second.connack.string(Property::AssignedClientId));
        first.expect_nothing();
        assert!(sim.connect(request(id).persistent()).connack.session_present);
    });
}

/// 3.1.1 [MQTT-3.1.3-6] [MQTT-3.1.3-8] [MQTT-3.1.3-9] [MQTT-3.2.2-4] [MQTT-3.2.2-5]
#[test]
fn an_empty_client_id_needs_a_clean_session_on_3_1_1() {
    run(&[V3_1_1], &Plan::UNLIMITED, |sim| {
        let clients = [sim.connect(request("")), sim.connect(request(""))];
        clients.iter().for_each(Client::ping);
        sim.try_connect(request("").resume()).expect_refused_with(Some(0x85));
        sim.try_connect(request("").version(V3_1)).expect_refused_with(Some(0x85));
    });
}

/// 5.0 [MQTT-3.1.3-8] [MQTT-3.1.4-2] [MQTT-3.2.2-6] [MQTT-3.2.2-7] [MQTT-3.14.0-1]
#[test]
fn identities_with_control_characters_are_refused() {
    on_both(|sim| {
        for id in ["a\nb", "\u{1b}[2J", "a\u{7f}", "a\u{85}", &"x".repeat(1025)] {
            sim.try_connect(request(id)).expect_refused_with(Some(0x85));
        }
        sim.try_connect(request("a").username("me\r\n")).expect_refused_with(Some(0x86));
        sim.connect(request(&"x".repeat(1024)));
    });
}

/// 5.0 [MQTT-3.1.2-1] [MQTT-3.1.2-2]
/// 3.1.1 [MQTT-3.1.2-1] [MQTT-3.1.2-2]
#[test]
fn other_protocols_are_refused() {
    on_both(|sim| {
        let mut level = request("a").to_bytes(sim.version);
        let mut name = request("a").to_bytes(sim.version);
        level[8] = 6;
        name[7] = b'X';
        for (bytes, code) in
            [(&level[..], Some(0x84)), (&name, None), (b"GET / HTTP/1.1", None), (b"\xC0", None)]
        {
            let client = sim.socket();
            client.send_bytes(bytes);
            client.expect_refused_with(code);
        }
    });
}

/// 5.0 [MQTT-3.1.0-2] [MQTT-3.2.0-2] [MQTT-3.14.4-1] [MQTT-3.14.4-2] [MQTT-4.13.2-1]
/// 3.1.1 [MQTT-3.1.0-2]
#[test]
fn a_second_connect_ends_the_connection() {
    on_both(|sim| {
        let client = sim.client();
        client.send_bytes(
            &[request("b").to_bytes(sim.version), Packet::PingReq.to_bytes(sim.version)].concat(),
        );
        client.expect_closed_with(0x82);
        assert_eq!(client.packets().len(), 0);
    });
}

/// 5.0 [MQTT-3.1.4-6]
/// 3.1.1 [MQTT-3.1.4-5]
#[test]
fn what_follows_a_refused_connect_is_ignored() {
    on_both(|sim| {
        let watcher = sim.subscriber("#", 0);
        let client = sim.socket();
        let refused = request("\n").will(msg("will", "gone")).to_bytes(sim.version);
        client.send_bytes(&[refused, msg("t", "smuggled").to_bytes(sim.version, 0)].concat());
        client.expect_refused_with(Some(0x85));
        watcher.expect_nothing();
    });
}

/// 5.0 [MQTT-4.12.0-1] [MQTT-4.12.0-4]
#[test]
fn an_unknown_authentication_method_is_refused() {
    on_v5(|sim| {
        sim.try_connect(request("a").with(Property::AuthenticationMethod, "SCRAM-SHA-1"))
            .expect_refused_with(Some(0x8C))
    });
}

/// 5.0 [MQTT-3.1.3-2] [MQTT-3.1.4-3] [MQTT-3.14.2-1] [MQTT-3.14.2-2] [MQTT-3.14.2-4]
/// 3.1.1 [MQTT-3.1.3-2] [MQTT-3.1.4-2]
#[test]
fn a_client_id_is_taken_over() {
    on_both(|sim| {
        let old = sim.connect(request("a").expiry(9));
        let other = sim.connect(request("A"));
        let new = sim.connect(request("a"));
        assert!(old.is_closed());
        for disconnect in old.packets() {
            assert_eq!((disconnect.code(), disconnect.properties.properties().iter().count()), (0x8E, 1));
        }
        new.expect_nothing();
        other.expect_nothing();
    });
}

/// 5.0 [MQTT-3.1.2-22]
/// 3.1.1 [MQTT-3.1.2-24]
#[test]
fn silence_for_one_and_a_half_keep_alives_ends_the_connection() {
    on_both(|sim| {
        for keep_alive in [1, 10, 65_535] {
            let client = sim.connect(request("a").keep_alive(keep_alive));
            let unlimited = sim.client();
            let allowed = f64::from(keep_alive) * 1.5;
            sim.advance(allowed - 0.1);
            client.publish(msg("t", "any packet will do"));
            sim.advance(allowed - 0.1);
            client.expect_nothing();
            sim.advance(0.2);
            client.expect_closed_with(0x8D);
            unlimited.ping();
        }
    });
}

/// 5.0 [MQTT-4.2-1]
/// 3.1.1 [MQTT-7.1.1-1]
#[test]
fn packets_may_be_cut_anywhere() {
    on_both(|sim| {
        let watcher = sim.subscriber("t", 1);
        let payload = "x".repeat(200);
        let stream = [
            request("a").to_bytes(sim.version),
            msg("t", &payload).qos(1).to_bytes(sim.version, 3),
            vec![0xC0, 0],
        ]
        .concat();
        for size in [1, 2, 7, stream.len()] {
            let client = sim.socket();
            for chunk in stream.chunks(size) {
                client.send_bytes(chunk);
            }
            assert_eq!(
                client.packets().iter().map(|received| received.kind).collect::<Vec<_>>(),
                [ConnAck, PubAck, PingResp]
            );
            watcher.receives(&[&payload]);
        }
    });
}

#[test]
fn all_three_versions_exchange_messages() {
    on_v5(|sim| {
        let clients =
            [V3_1, V3_1_1, V5].map(|v| sim.connect(request(&v.to_string()).version(v)).subscribed("t", 2));
        for (sender, qos) in clients.iter().flat_map(|sender| [0, 1, 2].map(|qos| (sender, qos))) {
            sender.publish(msg("t", "hi").qos(qos).expiry(5).with(Property::User, Value::Pair("k", "v")));
            for client in &clients {
                assert_eq!(client.receives_one("hi").qos, qos);
            }
        }
    });
}

#[test]
fn a_bridge_gets_no_local_and_retain_as_published() {
    run(&[V3_1, V3_1_1], &Plan::UNLIMITED, |sim| {
        let bridge = sim.connect(request("bridge").bridge()).subscribed("#", 0);
        bridge.publish(msg("t", "echo"));
        sim.send_all([msg("t", "kept").retain()]);
        assert!(bridge.receives_one("kept").retain);
    });
}
