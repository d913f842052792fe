//! Sizes, depths and caps, and that everything is given back.

use weirmq_engine::MAX_CONNECT_BYTES;

use crate::prelude::*;

fn with_packet_limit(id: &str, bytes: u32) -> ConnectBuilder {
    request(id).with(Property::MaximumPacketSize, bytes)
}

/// 5.0 [MQTT-3.1.2-24] [MQTT-3.1.2-25]
#[test]
fn the_clients_packet_limit_is_exact_for_live_queued_resent_and_retained_messages() {
    on_v5(|sim| {
        // With one letter of topic, a PUBLISH at QoS 1 has eight bytes besides its payload.
        let fits = "y".repeat(92);
        let over = "n".repeat(93);
        let live = sim.connect(with_packet_limit("live", 100).window(1)).subscribed("+", 1);
        sim.connect(request("queued").persistent()).subscribed("+", 1).disconnect();
        let resent = sim.connect(request("resent").persistent()).subscribed("+", 1);
        sim.send_all(
            [msg("a", &over), msg("b", &fits), msg("c", &over)].map(|message| message.qos(1).retain()),
        );
        resent.receives_unacked(&[&over, &fits, &over]);
        let later =
            ["queued", "resent"].map(|id| sim.connect(with_packet_limit(id, 100).persistent().window(1)));
        let retained = sim.connect(with_packet_limit("retained", 100).window(1)).subscribed("+", 1);
        for client in later.iter().chain([&live, &retained]) {
            assert_eq!(client.receives_one(&fits).size, 100);
        }
        assert_eq!((sim.dropped(DropReason::TooLarge), sim.ledger().pending), (8, 0));
    });
}

/// 5.0 [MQTT-3.2.2-19] [MQTT-3.4.2-2] [MQTT-3.4.2-3] [MQTT-3.5.2-2] [MQTT-3.5.2-3]
/// 5.0 [MQTT-3.6.2-2] [MQTT-3.6.2-3] [MQTT-3.7.2-2] [MQTT-3.7.2-3] [MQTT-3.9.2-1]
/// 5.0 [MQTT-3.9.2-2] [MQTT-3.11.2-1] [MQTT-3.11.2-2] [MQTT-3.14.2-3] [MQTT-3.1.2-29]
#[test]
fn reason_strings_give_way_to_a_small_limit_and_to_a_client_that_declines_them() {
    on_v5(|sim| {
        for client_request in
            [with_packet_limit("a", 20), request("a").with(Property::RequestProblemInformation, 0)]
        {
            let client = sim.connect(client_request.clone()).subscribed("t", 2);
            let mut answers = Vec::from([1, 2].map(|qos| client.publish(msg("$x", "").qos(qos)).unwrap()));
            client.reply(PubRel, 9, 0);
            answers.extend([
                client.expect(PubComp),
                client.subscribe_all(&[("#/a", 0)], None),
                client.unsubscribe(&["#/a"]),
            ]);
            sim.send("t", 2, &["x"]);
            client.reply(PubRec, client.expect(Publish).id, 0);
            client.send_bytes(&[0, 0]);
            answers.extend([client.expect(PubRel), client.expect(Disconnect)]);
            answers.push(sim.try_connect(client_request.username("\n")).expect(ConnAck));
            assert_eq!(
                answers.iter().map(Received::code).collect::<Vec<_>>(),
                [0x87, 0x87, 0x92, 0x8F, 0x8F, 0, 0x81, 0x86]
            );
            assert!(answers.iter().all(|received| received.properties.properties().is_empty()));
        }
    });
}

#[test]
fn a_limit_too_small_for_connack_is_refused_and_evicts_nobody() {
    on_v5(|sim| {
        let owner = sim.connect(request("a"));
        sim.try_connect(with_packet_limit("a", 10)).expect_refused_with(Some(0x83));
        sim.try_connect(with_packet_limit("a", 1)).expect_refused_with(None);
        owner.expect_nothing();
    });
}

#[test]
fn a_packet_over_the_limit_is_refused_on_its_header() {
    run(&[V5, V3_1_1], &Plan { max_packet_size: 100, ..Plan::UNLIMITED }, |sim| {
        let watcher = sim.subscriber("t", 0);
        let client = sim.client();
        let payload = "x".repeat(100 - msg("t", "").to_bytes(sim.version, 0).len());
        client.publish(msg("t", &payload));
        watcher.receives(&[&payload]);
        client.send_bytes(&[0x30, 99]);
        client.expect_closed_with(0x95);
    });
}

#[test]
fn connect_has_a_limit_of_its_own() {
    on_both(|sim| {
        sim.connect(request("a").will(msg("t", vec![0; 65_535])).username(&"u".repeat(60_000)));
        let long = request("a").will(msg("t", vec![0; 65_535])).username(&"u".repeat(65_535));
        let client = sim.socket();
        assert!(long.to_bytes(sim.version).len() > MAX_CONNECT_BYTES);
        client.send_bytes(&long.to_bytes(sim.version)[..20]);
        client.expect_refused_with(sim.is_v5().then_some(0x95));
    });
}

/// 5.0 [MQTT-4.7.3-3]
/// 3.1.1 [MQTT-4.7.3-3]
#[test]
fn topics_may_have_128_levels_and_65535_bytes() {
    let scenario = || {
        on_both(|sim| {
            let deepest = "/".repeat(127);
            let longest = "x".repeat(65_535);
            sim.send_all([msg(&deepest, "deep").retain()]);
            let client = sim.subscriber(&["+"; 128].join("/"), 0).subscribed(&longest, 0);
            sim.send_all([msg(&deepest, "live"), msg(&longest, "long")]);
            client.receives(&["deep", "live", "long"]);
            let codes = client.subscribe_all(&[(&"/".repeat(128), 0), (&"/".repeat(65_535), 0)], None).codes;
            assert_eq!(codes, [if sim.is_v5() { 0x8F } else { 0x80 }; 2]);
            client.publish(msg(&"/".repeat(128), "x"));
            client.expect_closed_with(0x90);
        });
    };
    std::thread::Builder::new().stack_size(256 << 10).spawn(scenario).unwrap().join().unwrap();
}

#[test]
fn a_full_queue_drops_its_oldest_message() {
    run(
        &[V5, V3_1_1],
        &Plan { max_queued_messages: 3, queue_full: QueueFull::DropOldest, ..Plan::UNLIMITED },
        |sim| {
            for (id, filter) in [("own", "t"), ("shared", "$share/g/t")] {
                sim.connect(request(id).persistent()).subscribed(filter, 1).disconnect();
            }
            sim.send("t", 1, &numbered(5));
            assert_eq!((sim.dropped(DropReason::QueueFull), sim.ledger().pending), (4, 6));
            for id in ["own", "shared"] {
                sim.connect(request(id).persistent()).receives(&["m3", "m4", "m5"]);
            }
        },
    );
}

#[test]
fn a_client_that_never_reads_its_answers_is_disconnected() {
    on_v5(|sim| {
        let client = sim.client();
        client.stall(true);
        let publishes = msg("$x", "").qos(1).to_bytes(V5, 1).repeat(10_000);
        client.send_bytes(&publishes);
        assert!(!client.is_closed());
        for _ in 0..8 {
            client.send_bytes(&publishes);
        }
        client.expect_closed_with(0x97);
    });
}

#[test]
fn every_way_of_disconnecting_frees_everything() {
    let exits: [fn(&Sim, &Client); 5] = [
        |_, client| client.disconnect(),
        |_, client| client.drop_connection(),
        |_, client| client.send_bytes(&[0xFF, 0]),
        |sim, _| sim.advance(16.0),
        |sim, _| sim.connect(request("a")).disconnect(),
    ];
    on_v5(|sim| {
        for (exit, expiry) in exits.iter().flat_map(|exit| [(exit, 0), (exit, 30)]) {
            sim.try_connect(request("bad").will(msg("#", "x"))).expect_refused_with(Some(0x90));
            let will = msg("will", "x").retain().expiry(5).with(Property::WillDelay, 10);
            let client = sim.connect(request("a").expiry(expiry).keep_alive(10).window(2).will(will));
            for n in 0..50 {
                client.subscribe_all(&[(&format!("t/{n}/#"), 2), (&format!("$share/g{n}/t/#"), 1)], None);
                client.send_publish(&msg(&format!("t/{n}"), "x").qos(2).retain().expiry(50), n % 5 + 1);
            }
            assert!(sim.ledger().pending > 10);
            exit(sim, &client);
            sim.advance(60.0);
            let server = sim.server();
            let left = (
                server.sessions(),
                server.broker(0).route_count(),
                server.broker(0).retained_count(),
                server.ledger(0).pending,
            );
            assert_eq!(left, (0, 0, 0, 0));
            drop(server);
            // Its history is kept for a day.
            sim.advance(86_400.0);
            assert!(!sim.server().has_timers());
        }
    });
}
