//! What survives a shutdown, a kill and a power cut.

use crate::prelude::*;

#[test]
fn a_session_keeps_its_subscriptions_with_their_options() {
    on_each_stop(|sim, how| {
        let client = sim.connect(request("a").persistent());
        client.subscribe_all(&[("own", 1 | NO_LOCAL), ("flagged", 2 | RETAIN_AS_PUBLISHED)], Some(7));
        client.subscribe("dropped", 1);
        client.unsubscribe(&["dropped"]);
        sim.subscriber("passing", 1);
        sim.restart(how, 1);
        assert_eq!(sim.server().sessions(), 1);
        assert_eq!(sim.broker().route_count(), 2);
        let client = sim.resume(request("a"));
        client.publish(msg("own", "echo").qos(1));
        sim.send_all([
            msg("dropped", "no").qos(1),
            msg("own", "m1").qos(2),
            msg("flagged", "m2").qos(2).retain(),
        ]);
        let received = client.receives(&["m1", "m2"]);
        let options: Vec<_> = received
            .iter()
            .map(|received| (received.qos, received.retain, received.number(Property::SubscriptionId)))
            .collect();
        assert_eq!(options, [(1, false, Some(7)), (2, true, Some(7))]);
    });
}

#[test]
fn queued_messages_keep_their_order_and_every_property() {
    on_each_stop(|sim, how| {
        sim.offline_session("a", "t", 2);
        let rich = msg("t", "rich")
            .qos(2)
            .expiry(100)
            .with(Property::User, Value::Pair("b", "1"))
            .with(Property::ResponseTopic, "answers")
            .with(Property::CorrelationData, Value::Binary(b"\0\xff"))
            .with(Property::User, Value::Pair("a", "2"));
        sim.send_all([rich]);
        sim.send("t", 1, &numbered(1500));
        sim.restart(how, 30);
        assert_eq!((sim.ledger().routed, sim.ledger().pending), (1501, 1501));
        let received = sim.resume(request("a").window(7)).drain();
        assert_eq!(texts(&received[1..]), numbered(1500));
        assert_eq!(received[0].all(Property::User), [Value::Pair("b", "1"), Value::Pair("a", "2")]);
        assert_eq!(received[0].all(Property::CorrelationData), [Value::Binary(b"\0\xff")]);
        assert_eq!(received[0].string(Property::ResponseTopic), Some("answers"));
        assert_eq!((received[0].qos, received[0].number(Property::MessageExpiry)), (2, Some(70)));
    });
}

#[test]
fn exchanges_toward_a_client_carry_on_where_they_were() {
    on_each_stop(|sim, how| {
        let client = sim.connect(request("a").persistent().window(3)).subscribed("t", 2);
        sim.send_all([("m1", 2), ("m2", 1), ("m3", 2), ("m4", 2)].map(|(text, qos)| msg("t", text).qos(qos)));
        let first = client.receives_unacked(&["m1", "m2", "m3"]);
        client.reply(PubRec, first[0].id, 0);
        client.expect_id(PubRel, first[0].id);
        sim.restart(how, 1);
        let client = sim.resume(request("a").window(3));
        client.expect_id(PubRel, first[0].id);
        let again = client.receives_unacked(&["m2", "m3"]);
        assert!(again.iter().zip(&first[1..]).all(|(again, first)| again.dup && again.id == first.id));
        client.reply(PubComp, first[0].id, 0);
        assert!(!client.receives_unacked(&["m4"])[0].dup);
    });
}

#[test]
fn a_qos_2_publish_that_is_repeated_after_a_restart_is_delivered_once() {
    on_each_stop(|sim, how| {
        sim.offline_session("reader", "t", 2);
        let writer = sim.connect(request("writer").persistent());
        writer.send_publish(&msg("t", "m1").qos(2), 9);
        writer.expect_id(PubRec, 9);
        sim.restart(how, 1);
        let writer = sim.resume(request("writer"));
        writer.send_publish(&msg("t", "m1").qos(2).dup(), 9);
        writer.reply(PubRel, 9, 0);
        assert_eq!(writer.expect_id(PubComp, 9).code(), 0);
        sim.restart(how, 1);
        sim.resume(request("writer")).send_publish(&msg("t", "m2").qos(2), 9);
        sim.resume(request("reader")).receives(&["m1", "m2"]);
    });
}

#[test]
fn a_group_keeps_its_queue_and_its_unfinished_shared_messages() {
    on_each_stop(|sim, how| {
        sim.offline_session("away", "$share/g/t", 1);
        let busy = sim.connect(request("busy").persistent().window(1)).subscribed("$share/g/t", 2);
        let _transient = sim.connect(request("passing").window(1)).subscribed("$share/other/t", 1);
        sim.send_all([("m1", 2), ("m2", 1), ("m3", 2)].map(|(text, qos)| msg("t", text).qos(qos)));
        busy.receives_unacked(&["m1"]);
        sim.restart(how, 1);
        assert_eq!(sim.broker().route_count(), 1);
        sim.resume(request("away")).receives(&["m2", "m3"]);
        sim.resume(request("busy")).receives(&["m1"]);
    });
}

#[test]
fn retained_messages_and_their_deletion_survive_a_restart() {
    on_each_stop(|sim, how| {
        let publisher = sim.connect(request("writer"));
        for (topic, text) in [("a", "old"), ("b", "doomed"), ("a", "new"), ("b", "")] {
            publisher.publish(msg(topic, text).qos(1).retain());
        }
        publisher.publish(msg("c", "brief").qos(1).retain().expiry(10));
        sim.restart(how, 5);
        assert_eq!(
            sim.subscriber("#", 1).receives(&["new", "brief"])[1].number(Property::MessageExpiry),
            Some(5)
        );
        sim.connect(request("writer")).subscribed("#", 1 | NO_LOCAL).expect_nothing();
        sim.restart(how, 6);
        assert_eq!(sim.broker().retained_count(), 1);
    });
}

#[test]
fn a_replay_of_retained_messages_carries_on() {
    on_each_stop(|sim, how| {
        sim.send_all(numbered(6).iter().map(|text| msg(text, text).qos(2).retain()));
        let client = sim.connect(request("a").persistent().window(2)).subscribed("#", 2);
        client.receives_unacked(&["m1", "m2"]);
        sim.restart(how, 1);
        assert!(sim.resume(request("a")).receives(&numbered(6)).iter().all(|received| received.retain));
    });
}

#[test]
fn time_runs_on_while_the_server_is_down() {
    on_each_stop(|sim, how| {
        for (id, seconds) in [("short", 50), ("long", 70)] {
            sim.connect(request(id).expiry(seconds)).subscribed("t", 1).disconnect();
        }
        let _connected = sim.connect(request("connected").expiry(5));
        sim.send_all([msg("t", "stale").qos(1).expiry(59), msg("t", "fresh").qos(1).expiry(80)]);
        sim.restart(how, 60);
        // Only a shutdown can record when a connected client left.
        assert_eq!(sim.server().sessions(), if how == Stop::Shutdown { 1 } else { 2 });
        sim.advance(6.0);
        assert_eq!((sim.dropped(DropReason::Expired), sim.server().sessions()), (1, 1));
        sim.resume(request("long")).receives(&["fresh"]);
    });
}

#[test]
fn a_session_that_was_discarded_stays_so() {
    on_each_stop(|sim, how| {
        sim.offline_session("a", "t", 1);
        sim.send("t", 1, &["m1"]);
        let _clean = sim.connect(request("a"));
        sim.restart(how, 1);
        assert_eq!((sim.ledger().routed, sim.server().sessions()), (0, 0));
    });
}

#[test]
fn a_will_is_published_unless_its_client_comes_back_in_time() {
    on_each_stop(|sim, how| {
        let will = |text: &str, delay: u32| msg("t", text).qos(1).with(Property::WillDelay, delay);
        let _connected = [
            sim.connect(request("back").keep_alive(10).will(will("back", 0))),
            sim.connect(request("lost").keep_alive(10).will(will("lost", 0))),
            sim.connect(request("patient").persistent().keep_alive(10).will(will("patient", 5))),
            sim.connect(request("quiet").will(will("quiet", 0))),
        ];
        sim.connect(request("waiting").persistent().will(will("waiting", 103))).drop_connection();
        sim.offline_session("watcher", "t", 1);
        sim.restart(how, 100);
        let watcher = sim.resume(request("watcher"));
        let mut seen = Vec::new();
        sim.connect(request("back"));
        for second in 1..70 {
            sim.advance(1.0);
            seen.extend(watcher.drain().into_iter().map(|received| format!("{} {second}", received.text)));
        }
        assert_eq!(seen, ["waiting 3", "lost 15", "patient 20", "quiet 60"]);
        sim.restart(how, 1);
        sim.advance(100.0);
        sim.resume(request("watcher")).expect_nothing();
    });
}
