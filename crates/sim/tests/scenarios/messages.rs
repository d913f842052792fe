//! Message properties, expiry and topic aliases.

use crate::prelude::*;

/// 5.0 [MQTT-3.3.2-4] [MQTT-3.3.2-15] [MQTT-3.3.2-16] [MQTT-3.3.2-17] [MQTT-3.3.2-18]
/// 5.0 [MQTT-3.3.2-20]
#[test]
fn properties_arrive_whole_and_in_order_by_every_path() {
    let properties = [
        (Property::User, Value::Pair("k", "2")),
        (Property::PayloadFormat, Value::Number(1)),
        (Property::ContentType, Value::Text("text/plain")),
        (Property::User, Value::Pair("a", "ğ")),
        (Property::ResponseTopic, Value::Text("reply")),
        (Property::CorrelationData, Value::Binary(b"\0\xff")),
        (Property::User, Value::Pair("k", "1")),
    ];
    on_v5(|sim| {
        for payload in ["small".into(), "large".repeat(5000)] {
            sim.connect(request("away").persistent()).subscribed("t", 1 | NO_RETAINED).disconnect();
            let live = [sim.subscriber("t", NO_RETAINED), sim.subscriber("$share/g/t", 1)];
            let message = properties
                .iter()
                .fold(msg("t", &payload), |message, &(property, value)| message.with(property, value));
            sim.send_all([message.qos(1).retain().with(Property::TopicAlias, 1)]);
            for client in
                live.into_iter().chain([sim.connect(request("away").persistent()), sim.subscriber("t", 1)])
            {
                assert_eq!(client.receives_one(&payload).properties, properties.into_iter().collect());
                client.disconnect();
            }
        }
    });
}

/// 5.0 [MQTT-3.3.2-5] [MQTT-3.3.2-6]
#[test]
fn expiry_counts_down_and_frees_messages_without_traffic() {
    on_v5(|sim| {
        for (id, filter) in [("own", "#"), ("shared", "$share/g/#")] {
            sim.connect(request(id).persistent()).subscribed(filter, 1).disconnect();
        }
        let live = sim.subscriber("a", 1);
        sim.send_all(
            [msg("a", "long").expiry(60), msg("b", "short").expiry(5), msg("c", "endless")]
                .map(|m| m.qos(1).retain()),
        );
        assert_eq!(live.receives_one("long").number(Property::MessageExpiry), Some(60));
        sim.advance(4.9);
        assert_eq!(sim.ledger().pending, 6);
        sim.advance(15.1);
        assert_eq!((sim.ledger().pending, sim.dropped(DropReason::Expired)), (4, 2));
        assert_eq!(sim.broker().retained_count(), 2);
        for client in [
            sim.connect(request("own").persistent()),
            sim.connect(request("shared").persistent()),
            sim.subscriber("#", 1),
        ] {
            let received = client.receives(&["long", "endless"]);
            assert_eq!([0, 1].map(|n| received[n].number(Property::MessageExpiry)), [Some(40), None]);
        }
    });
}

#[test]
fn a_message_expires_behind_a_full_window() {
    on_v5(|sim| {
        let client = sim.connect(request("a").window(1)).subscribed("t", 1);
        sim.send_all(
            [msg("t", "first"), msg("t", "stale").expiry(0), msg("t", "last").expiry(u32::MAX)]
                .map(|m| m.qos(1)),
        );
        sim.advance(0.001);
        assert_eq!(client.receives(&["first", "last"])[1].number(Property::MessageExpiry), Some(u32::MAX));
    });
}

/// 5.0 [MQTT-4.3.3-7] [MQTT-4.3.3-13]
#[test]
fn an_exchange_that_has_begun_outlives_the_expiry() {
    on_v5(|sim| {
        let client = sim.connect(request("a").persistent()).subscribed("t", 2);
        let publisher = sim.client();
        publisher.send_publish(&msg("t", "x").qos(2).expiry(1), 5);
        client.drop_connection();
        sim.advance(10.0);
        assert_eq!(
            sim.connect(request("a").persistent()).receives_one("x").number(Property::MessageExpiry),
            Some(0)
        );
        publisher.reply(PubRel, 5, 0);
        assert_eq!(publisher.expect_id(PubComp, 5).code(), 0);
    });
}

/// 5.0 [MQTT-3.3.2-7] [MQTT-3.3.2-12]
#[test]
fn a_clients_aliases_last_for_its_connection() {
    on_v5(|sim| {
        let watcher = sim.subscriber("#", 0);
        let client = sim.connect(request("a").persistent());
        for alias in [1, 64] {
            for (sent, meant) in [("a", "a"), ("", "a"), ("b", "b"), ("", "b")] {
                client.publish(msg(sent, "x").with(Property::TopicAlias, alias));
                assert_eq!(watcher.receives_one("x").topic, meant);
            }
        }
        let client = sim.connect(request("a").persistent());
        client.publish(msg("", "x").with(Property::TopicAlias, 1));
        client.expect_closed_with(0x82);
    });
}

/// 5.0 [MQTT-3.1.2-26] [MQTT-3.1.2-27] [MQTT-3.3.2-11]
#[test]
fn the_server_uses_as_many_aliases_as_it_is_offered() {
    on_v5(|sim| {
        let clients = [0, 2, 9].map(|most| {
            sim.connect(request(&format!("c{most}")).with(Property::TopicAliasMaximum, most))
                .subscribed("#", 0)
        });
        let topics: Vec<_> = (0..300).map(|n| format!("topic/{}", n % 3 + n / 150 * 3)).collect();
        sim.send_all(topics.iter().map(|topic| msg(topic, topic)));
        let by_alias = clients.map(|client| {
            let received = client.receives(&topics);
            assert!(received.iter().all(|received| received.topic == received.text));
            received[240..].iter().filter(|received| received.uses_alias).count()
        });
        assert!(matches!(by_alias, [0, 30..=40, 60]), "{by_alias:?}");
    });
}

#[test]
fn an_alias_never_makes_a_message_too_large() {
    on_v5(|sim| {
        let client = sim
            .connect(request("a").with(Property::TopicAliasMaximum, 1).with(Property::MaximumPacketSize, 50))
            .subscribed("topic", 0);
        let payloads = ["x".repeat(40), "short".into(), "y".repeat(42)];
        sim.send("topic", 0, &payloads);
        assert_eq!(
            client.receives(&payloads).iter().map(|received| received.uses_alias).collect::<Vec<_>>(),
            [false, false, true]
        );
    });
}
