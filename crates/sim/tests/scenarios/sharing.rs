//! Shared subscriptions as a work queue.

use crate::prelude::*;

const GROUP: &str = "$share/g/jobs/#";

fn publish_to_group(sim: &Sim, qos: u8, payloads: &[impl AsRef<str>]) {
    sim.send("jobs/a", qos, payloads);
}

#[test]
fn members_take_turns_whoever_publishes() {
    on_both(|sim| {
        let workers = [sim.subscriber(GROUP, 1), sim.subscriber(GROUP, 0)];
        for (payload, qos) in numbered(6).iter().zip([0, 1, 2].repeat(2)) {
            publish_to_group(sim, qos, &[payload]);
        }
        workers[0].receives(&["m1", "m3", "m5"]);
        workers[1].receives(&["m2", "m4", "m6"]);
    });
}

/// 5.0 [MQTT-4.8.2-3]
#[test]
fn each_group_gets_one_copy_on_its_members_options_and_no_retained_messages() {
    on_v5(|sim| {
        sim.send_all([msg("jobs/old", "stored").retain()]);
        let members = [0, 1, 2].map(|qos| {
            let client = sim.client();
            client.subscribe_all(&[(&format!("$share/g{qos}/jobs/#"), qos)], Some(u32::from(qos) + 1));
            client
        });
        publish_to_group(sim, 2, &["x"]);
        for (member, qos) in members.iter().zip(0..) {
            let received = member.receives_one("x");
            assert_eq!(
                (&*received.topic, received.qos, received.number(Property::SubscriptionId)),
                ("jobs/a", qos, Some(u32::from(qos) + 1))
            );
        }
    });
}

#[test]
fn no_shared_message_waits_behind_a_full_window() {
    on_v5(|sim| {
        let stuck = sim.connect(request("stuck").window(1)).subscribed(GROUP, 1);
        let quick = sim.subscriber(GROUP, 1);
        publish_to_group(sim, 1, &numbered(10));
        stuck.receives_unacked(&["m1"]);
        quick.receives(&numbered(10)[1..]);
    });
}

#[test]
fn shared_messages_leave_a_member_whose_window_is_full_of_other_messages() {
    on_v5(|sim| {
        let busy = sim.connect(request("busy").window(1)).subscribed(GROUP, 1).subscribed("own", 1);
        let quick = sim.subscriber(GROUP, 1);
        sim.send("own", 1, &["own"]);
        publish_to_group(sim, 1, &numbered(3));
        sim.advance(0.2);
        quick.receives(&["m2", "m3", "m1"]);
        busy.receives(&["own"]);
        publish_to_group(sim, 1, &numbered(2));
        busy.receives(&["m1"]);
    });
}

#[test]
fn a_slow_member_with_its_own_backlog_still_gets_shared_messages() {
    on_v5(|sim| {
        let member = sim.connect(request("a").window(1)).subscribed(GROUP, 1).subscribed("own", 1);
        sim.send("own", 1, &numbered(100));
        publish_to_group(sim, 1, &["job"]);
        let mut seen = (0..10).map(|_| {
            let message = member.expect(Publish);
            sim.advance(0.5);
            member.ack(&message);
            message.text
        });
        assert!(seen.any(|text| text == "job"));
    });
}

#[test]
fn a_member_holds_at_most_1024_shared_messages() {
    on_v5(|sim| {
        let first = sim.subscriber(GROUP, 1);
        publish_to_group(sim, 1, &numbered(1030));
        first.receives_unacked(&numbered(1024));
        publish_to_group(sim, 0, &["passes"]);
        first.receives_unacked(&["passes"]);
        sim.subscriber(GROUP, 1).receives(&numbered(1030)[1024..]);
    });
}

#[test]
fn the_queue_lasts_while_any_members_session_does() {
    on_v5(|sim| {
        sim.connect(request("a").expiry(60)).subscribed(GROUP, 1).disconnect();
        publish_to_group(sim, 1, &numbered(3));
        publish_to_group(sim, 0, &["dropped"]);
        let newcomer = sim.subscriber(GROUP, 1);
        newcomer.receives(&numbered(3));
        newcomer.unsubscribe(&[GROUP]);
        publish_to_group(sim, 1, &["abandoned"]);
        sim.advance(61.0);
        sim.subscriber(GROUP, 1).expect_nothing();
        assert_eq!([DropReason::Offline, DropReason::SessionEnded].map(|reason| sim.dropped(reason)), [1, 1]);
    });
}

#[test]
fn unacknowledged_qos_1_returns_to_the_front_when_the_connection_ends() {
    on_v5(|sim| {
        let first = sim.connect(request("a").persistent().window(2)).subscribed(GROUP, 1);
        publish_to_group(sim, 1, &numbered(4));
        first.receives_unacked(&["m1", "m2"]);
        first.drop_connection();
        sim.subscriber(GROUP, 1).receives(&numbered(4));
        sim.connect(request("a").persistent()).expect_nothing();
    });
}

/// 5.0 [MQTT-4.8.2-4] [MQTT-4.8.2-5]
#[test]
fn qos_2_under_way_never_moves() {
    on_both(|sim| {
        let first = sim.connect(request("a").persistent()).subscribed(GROUP, 2);
        publish_to_group(sim, 2, &["job"]);
        let other = sim.subscriber(GROUP, 2);
        first.drop_connection();
        assert!(sim.connect(request("a").persistent()).receives_unacked(&["job"])[0].dup);
        sim.connect(request("a"));
        other.expect_nothing();
        assert_eq!(sim.dropped(DropReason::SessionEnded), 1);
    });
}

/// 5.0 [MQTT-4.8.2-6]
#[test]
fn a_refused_shared_message_is_not_passed_on() {
    on_v5(|sim| {
        let first = sim.subscriber(GROUP, 1);
        publish_to_group(sim, 1, &["bad"]);
        let other = sim.subscriber(GROUP, 1);
        first.reply(PubAck, first.expect(Publish).id, 0x80);
        first.drop_connection();
        other.expect_nothing();
    });
}

/// 5.0 [MQTT-4.8.2-1] [MQTT-4.8.2-2]
#[test]
fn a_share_needs_a_plain_name_and_a_filter() {
    on_v5(|sim| {
        let filters = ["$share//t", "$share/+/t", "$share/a#/t", "$share/g", "$share/g/", "$share/g/#/t"];
        assert_eq!(sim.client().subscribe_all(&filters.map(|filter| (filter, 0)), None).codes, [0x8F; 6]);
    });
}
