//! What a plan announces, the features that it withholds, and changing it under running clients.

use weirmq_engine::Permissions;

use crate::prelude::*;

const BOTH: &[weirmq_codec::Version] = &[V5, V3_1_1];
const BARE: Plan = Plan {
    max_qos: QoS::AtLeastOnce,
    retain: false,
    wildcards: false,
    shared_subscriptions: false,
    ..Plan::UNLIMITED
};

/// 5.0 [MQTT-3.2.2-9]
#[test]
fn connack_announces_what_is_lower_than_a_client_would_assume() {
    let wanted = [
        Property::MaximumQoS,
        Property::RetainAvailable,
        Property::WildcardsAvailable,
        Property::SharedSubscriptionsAvailable,
        Property::SessionExpiry,
    ];
    let announced =
        |sim: &Sim, expiry| wanted.map(|one| sim.connect(request("a").expiry(expiry)).connack.number(one));
    run(&[V5], &Plan { max_session_expiry: 60, ..BARE }, |sim| {
        assert_eq!(announced(sim, 61), [1, 0, 0, 0, 60].map(Some));
        assert_eq!(announced(sim, 60)[4], None);
    });
    on_v5(|sim| assert_eq!(announced(sim, u32::MAX), [None; 5]));
}

/// 5.0 [MQTT-3.2.2-12] [MQTT-3.2.2-13]
/// 3.1.1 [MQTT-3.8.3-2]
#[test]
fn features_that_are_not_in_the_plan_are_refused() {
    run(BOTH, &BARE, |sim| {
        let watcher = sim.client();
        let suback = watcher.subscribe_all(&[("t", 2), ("t/+", 0), ("$share/g/t", 0)], None);
        assert_eq!(suback.codes, if sim.is_v5() { [1, 0xA2, 0x9E] } else { [1, 0x80, 0x80] });
        for (message, code) in [(msg("t", "x").qos(2), 0x9B), (msg("t", "x").retain(), 0x9A)] {
            let publisher = sim.client();
            publisher.send_publish(&message, 1);
            publisher.expect_closed_with(code);
            sim.try_connect(request("w").will(message)).expect_refused_with(sim.is_v5().then_some(code));
        }
        watcher.expect_nothing();
    });
}

#[test]
fn a_will_is_held_to_the_packet_size() {
    run(&[V5], &Plan { max_packet_size: 100, ..Plan::UNLIMITED }, |sim| {
        sim.try_connect(request("w").will(msg("t", [0; 100]))).expect_refused_for(0x95, 0, "max_packet_size");
    });
}

#[test]
fn max_in_flight_caps_the_window_and_a_credential_can_only_lower_it() {
    run(BOTH, &Plan { max_in_flight: 3, ..Plan::UNLIMITED }, |sim| {
        sim.set_permissions(1, Permissions { max_in_flight: Some(2), ..Permissions::default() });
        sim.set_permissions(2, Permissions { max_in_flight: Some(9), ..Permissions::default() });
        let clients =
            [0, 1, 2].map(|id| sim.connect(request(&format!("c{id}")).credential(id)).subscribed("t", 1));
        sim.send("t", 1, &numbered(10));
        assert_eq!(clients.each_ref().map(|client| client.unacked().len()), [3, 2, 3]);
        sim.set_plan(Plan { max_in_flight: 5, ..Plan::UNLIMITED });
        assert_eq!(clients.each_ref().map(|client| client.unacked().len()), [2, 0, 2]);
    });
}

#[test]
fn max_session_expiry_ends_every_kind_of_session() {
    run(BOTH, &Plan { max_session_expiry: 60, ..Plan::UNLIMITED }, |sim| {
        sim.offline_session("a", "t", 1);
        sim.connect(request("b").persistent()).disconnect_with(0, sim.is_v5().then_some(u32::MAX));
        sim.advance(59.0);
        assert_eq!(sim.resource_usage().sessions, 2);
        sim.advance(2.0);
        assert_eq!(sim.resource_usage().sessions, 0);

        sim.set_plan(Plan { max_session_expiry: 0, ..Plan::UNLIMITED });
        sim.offline_session("a", "t", 1);
        assert_eq!(sim.resource_usage().sessions, 0);
    });
}

#[test]
fn disconnect_mode_counts_qos_1_and_2_together() {
    let plan = Plan {
        receive_maximum: 3,
        receive_maximum_exceeded: ReceiveMaximumAction::Disconnect,
        ..Plan::UNLIMITED
    };
    let burst = |sim: &Sim, kinds: &[u8]| -> Vec<u8> {
        kinds
            .iter()
            .zip(1..)
            .flat_map(|(&qos, id)| msg("t", "x").qos(qos).to_bytes(sim.version, id))
            .collect()
    };
    run(&[V5], &plan, |sim| {
        sim.offline_session("keeper", "t", 1);
        let polite = sim.client();
        for _ in 0..5 {
            polite.send_bytes(&burst(sim, &[1, 0, 1, 0, 1]));
            assert_eq!(polite.packets().len(), 3);
        }
        assert!(!polite.is_closed());
        for kinds in [[1, 1, 1, 1], [2, 1, 2, 1], [1, 1, 1, 2]] {
            let greedy = sim.client();
            greedy.send_bytes(&burst(sim, &kinds));
            greedy.expect_closed_with(0x93);
        }
    });
    run(&[V3_1_1], &plan, |sim| {
        let uninformed = sim.client();
        uninformed.send_bytes(&burst(sim, &[1; 9]));
        assert_eq!((uninformed.packets().len(), uninformed.is_closed()), (9, false));
    });
}

#[test]
fn only_clients_that_were_told_of_more_must_reconnect_after_a_change() {
    on_v5(|sim| {
        let new = sim.client();
        let old = sim.connect(request("old").version(V3_1_1));
        sim.set_plan(Plan {
            max_connections: 1,
            max_storage: 1 << 20,
            receive_maximum: 2000,
            ..Plan::UNLIMITED
        });
        new.ping();
        sim.set_plan(Plan::UNLIMITED);
        new.expect_closed_with(0x98);
        old.ping();
    });
}

#[test]
fn what_is_stored_is_adjusted_to_a_smaller_plan() {
    on_each_stop(|sim, how| {
        let device =
            sim.connect(request("device").persistent()).subscribed("exact", 2).subscribed("wild/#", 2);
        device.disconnect();
        sim.offline_session("gone", "other", 1);
        sim.send("exact", 2, &numbered(5));
        sim.set_plan(Plan {
            max_queued_messages: 2,
            queue_full: QueueFull::DropOldest,
            max_session_expiry: 100,
            ..BARE
        });
        sim.restart(how, 0);
        sim.send("wild/x", 1, &["unsubscribed"]);
        sim.resume(request("device")).receives_unacked(&numbered(5)[3..]);
        let device = sim.resume(request("device"));
        assert!(device.receives(&numbered(5)[3..]).iter().all(|message| message.qos == 1));
        sim.advance(101.0);
        assert!(!sim.connect(request("gone").persistent()).connack.session_present);
    });
}

#[test]
fn a_backlog_can_be_sent_at_qos_0() {
    on_v5(|sim| {
        sim.offline_session("device", "t", 2);
        sim.send("t", 2, &numbered(300));
        sim.set_plan(Plan { max_qos: QoS::AtMostOnce, ..Plan::UNLIMITED });
        assert!(
            sim.resume(request("device")).receives(&numbered(300)).iter().all(|message| message.qos == 0)
        );
        sim.restart(Stop::Shutdown, 0);
        sim.resume(request("device")).expect_nothing();
    });
}
