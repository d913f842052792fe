//! SUBSCRIBE and UNSUBSCRIBE, matching, No Local and subscription identifiers.

use crate::prelude::*;

/// 5.0 [MQTT-2.2.1-6] [MQTT-3.8.4-1] [MQTT-3.8.4-2] [MQTT-3.8.4-5] [MQTT-3.8.4-6]
/// 5.0 [MQTT-3.8.4-7] [MQTT-3.9.3-1] [MQTT-3.9.3-2] [MQTT-4.7.1-1] [MQTT-4.7.1-2]
/// 3.1.1 [MQTT-2.3.1-7] [MQTT-3.8.4-1] [MQTT-3.8.4-2] [MQTT-3.8.4-4] [MQTT-3.8.4-5]
/// 3.1.1 [MQTT-3.9.3-1] [MQTT-3.9.3-2] [MQTT-4.7.1-2] [MQTT-4.7.1-3]
#[test]
fn suback_answers_each_filter_in_order() {
    on_both(|sim| {
        let client = sim.client();
        let bad = if sim.is_v5() { 0x8F } else { 0x80 };
        let filters = [("a", 2), ("#/a", 1), ("b/+", 1), ("a#", 0), ("+a", 0), ("", 0), ("a", 0)];
        assert_eq!(client.subscribe_all(&filters, None).codes, [2, bad, 1, bad, bad, bad, 0]);
        sim.send_all([msg("a", "a").qos(2), msg("b/c", "b").qos(2)]);
        assert_eq!(
            client.receives(&["a", "b"]).iter().map(|received| received.qos).collect::<Vec<_>>(),
            [0, 1]
        );
    });
}

/// 5.0 [MQTT-1.5.4-3] [MQTT-4.7.3-4]
/// 3.1.1 [MQTT-1.5.3-3] [MQTT-4.7.3-4]
#[test]
fn topics_are_compared_without_normalising() {
    on_both(|sim| {
        let names =
            ["caf\u{e9}", "cafe\u{301}", "CAF\u{c9}", "\u{feff}caf\u{e9}", "caf\u{e9} ", "/caf\u{e9}"];
        let clients = names.map(|name| sim.subscriber(name, 0));
        sim.send_all(names.map(|name| msg(name, name)));
        for (client, name) in clients.iter().zip(names) {
            assert_eq!(client.receives_one(name).topic, name);
        }
    });
}

/// 3.1.1 [MQTT-3.3.5-2]
#[test]
fn clients_cannot_write_to_dollar_topics() {
    on_both(|sim| {
        let filters = ["#", "+/x", "$SYS/x", "$other/#", "$share/g/#", "$share/g/$SYS/x"];
        let watchers = filters.map(|filter| sim.subscriber(filter, 1));
        let client = sim.client();
        for topic in ["$SYS/x", "$other/x", "$share/g/x", "$"] {
            let codes = [0, 1, 2].map(|qos| {
                client.publish(msg(topic, "forged").qos(qos).retain()).map(|received| received.code())
            });
            let refused = Some(if sim.is_v5() { 0x87 } else { 0 });
            assert_eq!(codes, [None, refused, refused]);
            sim.try_connect(request("w").will(msg(topic, "forged"))).expect_refused_with(Some(0x87));
        }
        watchers.iter().for_each(Client::expect_nothing);
        assert_eq!(sim.broker().retained_count(), 0);
    });
}

/// 5.0 [MQTT-3.3.4-2] [MQTT-3.3.4-4]
/// 3.1.1 [MQTT-3.3.5-1]
#[test]
fn overlapping_subscriptions_give_one_copy_with_the_most_that_any_asks() {
    on_both(|sim| {
        let client = sim.client();
        for (filter, options, id) in
            [("a/#", RETAIN_AS_PUBLISHED, 11), ("a/+", 2, 22), ("+/b", 1, 33), ("c", 1, 44)]
        {
            client.subscribe_all(&[(filter, options)], Some(id));
        }
        sim.send_all([msg("a/b", "x").qos(2).retain()]);
        let received = client.receives_one("x");
        assert_eq!((received.qos, received.retain), (2, sim.is_v5()));
        let ids = received.all(Property::SubscriptionId);
        assert!(
            !sim.is_v5()
                || (ids.len() == 3 && [11, 22, 33].iter().all(|&id| ids.contains(&Value::Number(id))))
        );
    });
}

/// 5.0 [MQTT-3.8.3-3]
#[test]
fn no_local_hides_only_ones_own_messages_on_that_filter() {
    on_v5(|sim| {
        let [first, second] = [(); 2].map(|()| sim.subscriber("chat/#", 2 | NO_LOCAL));
        first.subscribe("chat/echo", 0);
        first.publish(msg("chat/room", "first").qos(1));
        second.publish(msg("chat/room", "second"));
        first.publish(msg("chat/echo", "echo").qos(1));
        assert_eq!(first.receives(&["second", "echo"])[1].qos, 0);
        second.receives(&["first", "echo"]);
        assert_eq!(sim.dropped(DropReason::NoLocal), 2);
    });
}

/// 5.0 [MQTT-3.3.4-3] [MQTT-3.8.4-3]
/// 3.1.1 [MQTT-3.8.4-3]
#[test]
fn subscribing_again_replaces_the_options_and_identifier() {
    on_both(|sim| {
        let client = sim.client();
        client.subscribe_all(&[("t", 2 | NO_LOCAL | RETAIN_AS_PUBLISHED)], Some(1));
        client.subscribe_all(&[("t", 1)], Some(268_435_455));
        client.publish(msg("t", "x").qos(2).retain());
        let received = client.receives_one("x");
        assert_eq!(
            (received.qos, received.retain, received.number(Property::SubscriptionId)),
            (1, false, sim.is_v5().then_some(268_435_455))
        );
        client.subscribe("t", 0);
        let received = client.receives_one("x");
        assert_eq!(
            (received.qos, received.retain, received.number(Property::SubscriptionId)),
            (0, true, None)
        );
    });
}

/// 5.0 [MQTT-3.10.4-1] [MQTT-3.10.4-2] [MQTT-3.10.4-3] [MQTT-3.10.4-4] [MQTT-3.10.4-5]
/// 5.0 [MQTT-3.10.4-6] [MQTT-3.11.3-1] [MQTT-3.11.3-2]
/// 3.1.1 [MQTT-3.10.4-1] [MQTT-3.10.4-2] [MQTT-3.10.4-3] [MQTT-3.10.4-4] [MQTT-3.10.4-5]
/// 3.1.1 [MQTT-3.10.4-6]
#[test]
fn unsubscribe_removes_exact_filters_and_lets_deliveries_finish() {
    on_both(|sim| {
        let client = sim.subscriber("a", 2).subscribed("b/+", 0);
        sim.send("a", 2, &["begun"]);
        let codes = client.unsubscribe(&["#", "a", "b/x", "a"]).codes;
        assert_eq!(codes, if sim.is_v5() { vec![0x11, 0, 0x11, 0x11] } else { vec![] });
        sim.send_all([msg("a", "late"), msg("b/x", "still")]);
        client.receives(&["begun", "still"]);
    });
}

#[test]
fn a_long_subscribe_takes_several_calls_and_keeps_its_place() {
    on_both(|sim| {
        sim.send_all([msg("t/0", "retained").retain()]);
        let client = sim.connect(request("a").persistent());
        let filters = Vec::from_iter((0..3000).map(|n| format!("t/{n}")));
        client.step_manually();
        client.send_subscribe(&Vec::from_iter(filters.iter().map(|text| (&**text, 0))), None);
        client.send_publish(&msg("t/2999", "behind it"), 0);
        let home = sim.broker().worker_of("a");
        sim.server().step(home);
        assert!((1..1000).contains(&sim.broker().route_count()));
        sim.server().run_until_idle();
        let packets = client.packets();
        assert_eq!((packets[0].codes.len(), texts(&packets[1..])), (3000, vec!["retained", "behind it"]));

        client.send_subscribe(&vec![("t", 0); 65_536], None);
        sim.server().run_until_idle();
        client.expect_closed_with(0x97);
    });
}
