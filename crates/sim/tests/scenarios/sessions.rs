//! Clean Start, session expiry and resending.

use crate::prelude::*;

/// 5.0 [MQTT-3.1.2-5] [MQTT-3.1.2-6] [MQTT-3.1.2-23] [MQTT-3.2.2-3]
/// 3.1.1 [MQTT-3.1.2-4] [MQTT-3.1.2-5] [MQTT-3.2.2-2] [MQTT-3.2.2-3] [MQTT-4.1.0-1]
#[test]
fn a_persistent_session_keeps_its_subscriptions_and_queues_qos_1_and_2() {
    on_both(|sim| {
        let client = sim.connect(request("a").persistent()).subscribed("t", 2);
        assert!(!client.connack.session_present);
        client.disconnect();
        sim.send_all([1, 0, 2].map(|qos| msg("t", qos.to_string()).qos(qos)));
        let client = sim.connect(request("a").persistent());
        assert!(client.connack.session_present);
        sim.send("t", 1, &["live"]);
        assert!(client.receives(&["1", "2", "live"]).iter().all(|received| !received.dup));
        assert_eq!(sim.dropped(DropReason::Offline), 1);
    });
}

/// 5.0 [MQTT-3.1.2-4] [MQTT-3.1.4-4]
/// 3.1.1 [MQTT-3.1.2-6] [MQTT-3.1.4-3]
#[test]
fn clean_start_discards_the_session() {
    on_both(|sim| {
        sim.connect(request("a").persistent()).subscribed("t", 1).disconnect();
        sim.send("t", 1, &["queued"]);
        let client = sim.connect(request("a"));
        sim.send("t", 1, &["live"]);
        client.expect_nothing();
        assert!(
            !client.connack.session_present
                && !sim.connect(request("a").persistent()).connack.session_present
        );
        assert_eq!(sim.dropped(DropReason::SessionEnded), 1);
    });
}

/// 5.0 [MQTT-4.1.0-1] [MQTT-4.1.0-2]
/// 3.1.1 [MQTT-4.1.0-2]
#[test]
fn expiry_counts_from_the_disconnect_and_needs_no_traffic() {
    on_v5(|sim| {
        let mut client = sim.connect(request("a").expiry(10));
        for _ in 0..2 {
            sim.advance(1000.0);
            client.disconnect();
            sim.advance(9.9);
            client = sim.connect(request("a").resume().expiry(10));
            assert!(client.connack.session_present);
        }
        client.disconnect();
        sim.advance(10.1);
        assert_eq!(sim.server().sessions(), 0);
    });
}

#[test]
fn some_sessions_never_expire() {
    on_both(|sim| {
        sim.connect(request("a").resume().expiry(u32::MAX)).disconnect();
        sim.advance(f64::from(u32::MAX) * 2.0);
        assert!(sim.connect(request("a").resume()).connack.session_present);
    });
}

#[test]
fn disconnect_can_change_the_expiry_but_not_from_0() {
    on_v5(|sim| {
        for (first, then, survives) in [(60, 0, false), (1, 60, true), (0, 60, false)] {
            let client = sim.connect(request("a").expiry(first));
            client.disconnect_with(0, Some(then));
            assert_eq!(client.take(Disconnect).map(|received| received.code()), (first == 0).then_some(0x82));
            sim.advance(5.0);
            assert_eq!(sim.connect(request("a").resume()).connack.session_present, survives);
        }
    });
}

/// 5.0 [MQTT-3.3.1-1] [MQTT-4.3.3-6] [MQTT-4.4.0-1] [MQTT-4.4.0-2]
/// 3.1.1 [MQTT-3.3.1-1] [MQTT-4.4.0-1] [MQTT-4.6.0-1]
#[test]
fn unfinished_exchanges_are_resumed_where_they_stood() {
    on_both(|sim| {
        let client = sim.connect(request("a").persistent()).subscribed("t", 2);
        sim.send_all(
            [1, 2, 1, 2, 1, 2].into_iter().zip(numbered(6)).map(|(qos, text)| msg("t", text).qos(qos)),
        );
        let unacked = client.receives_unacked(&numbered(6));
        client.reply(PubAck, unacked[2].id, 0x80);
        client.reply(PubRec, unacked[3].id, 0);
        client.ack(&unacked[4]);
        client.drop_connection();
        let client = sim.connect(request("a").persistent());
        let again: Vec<_> = client
            .packets()
            .iter()
            .map(|received| (received.kind, received.id, received.dup, received.text.clone()))
            .collect();
        let resent = |n: usize| (Publish, unacked[n].id, true, unacked[n].text.clone());
        assert_eq!(again, [(PubRel, unacked[3].id, false, String::new()), resent(0), resent(1), resent(5)]);
    });
}

#[test]
fn an_open_qos_2_publish_survives_a_reconnect() {
    on_both(|sim| {
        let watcher = sim.subscriber("t", 2);
        for _ in 0..2 {
            let client = sim.connect(request("a").persistent());
            client.send_publish(&msg("t", "once").qos(2), 5);
            client.expect_id(PubRec, 5);
        }
        watcher.receives(&["once"]);
    });
}

#[test]
fn a_session_is_resumed_on_another_version() {
    on_v5(|sim| {
        let client = sim.connect(request("a").persistent());
        client.subscribe_all(&[("t", 1)], Some(7));
        sim.send_all([msg("t", "x").qos(1).with(Property::ContentType, "text/plain")]);
        sim.connect(request("a").persistent().version(V3_1_1)).receives_unacked(&["x"]);
        let received = sim.connect(request("a").persistent()).receives_one("x");
        assert_eq!(
            (received.number(Property::SubscriptionId), received.string(Property::ContentType)),
            (Some(7), Some("text/plain"))
        );
    });
}
