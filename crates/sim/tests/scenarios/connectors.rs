//! Connectors' sessions, which the policy describes, and presence events.

use weirmq_engine::{ConnectorSession, CredentialId, Permissions, QueuedQos0};

use crate::prelude::*;

fn set_connector(sim: &Sim, id: u64, filter: &str, queued_qos0: QueuedQos0) {
    let filters = vec![(filter.into(), QoS::AtLeastOnce)];
    let session =
        ConnectorSession { client_id: "$connector/out".into(), filters, queued_qos0, gets_retained: false };
    sim.change_policy(|policy| policy.set_connector(CredentialId(id), session));
    // This makes the shards, as the connector's task does in a server.
    sim.on_each_shard(|shard, now| shard.run(now));
}

#[test]
fn a_queue_lasts_through_restarts_and_changes_and_ends_with_its_connector() {
    on_each_stop(|sim, how| {
        set_connector(sim, 7, "a", QueuedQos0::None);
        sim.send("a", 1, &["one"]);
        sim.send("a", 0, &["not queued"]);
        assert_eq!((sim.ledger().pending, sim.dropped(DropReason::Offline)), (1, 1));
        set_connector(sim, 7, "b", QueuedQos0::All);
        sim.send("a", 1, &["no longer its topic"]);
        sim.send("b", 0, &["two"]);
        sim.send("b", 2, &["three"]);
        sim.restart(how, 100 * 86_400);
        assert_eq!(sim.ledger().pending, 3);

        sim.change_policy(|policy| policy.remove_connector(CredentialId(7)));
        set_connector(sim, 8, "b", QueuedQos0::None);
        assert_eq!((sim.ledger().pending, sim.resource_usage().sessions), (0, 1));
        sim.change_policy(|policy| policy.remove_connector(CredentialId(8)));
        sim.restart(how, 0);
        assert_eq!(sim.resource_usage().sessions, 0);
    });
}

#[test]
fn a_full_queue_refuses_qos_1_and_only_drops_its_own_copy_of_qos_0() {
    run(&[V5], &Plan { max_queued_messages: 2, ..Plan::UNLIMITED }, |sim| {
        set_connector(sim, 7, "t", QueuedQos0::All);
        let other = sim.subscriber("t", 0);
        sim.send("t", 0, &["one", "two", "three"]);
        other.receives(&["one", "two", "three"]);
        assert_eq!((sim.ledger().pending, sim.dropped(DropReason::Offline)), (2, 1));
        assert_eq!(sim.client().publish(msg("t", "four").qos(1)).unwrap().code(), 0x97);
        other.expect_nothing();
    });
}

#[test]
fn other_subscribers_get_a_message_as_it_was_published() {
    on_v5(|sim| {
        set_connector(sim, 7, "t", QueuedQos0::Retained);
        let other = sim.subscriber("t", 2);
        sim.send_all([msg("t", "state").retain()]);
        let received = other.receives_one("state");
        assert_eq!((received.qos, received.properties.properties().iter().count()), (0, 0));
        assert_eq!(sim.ledger().pending, 1);
    });
}

#[test]
fn presence_events_wait_for_an_offline_session_and_cost_nothing_without_one() {
    on_both(|sim| {
        sim.set_permissions(1, Permissions::default());
        sim.client().disconnect();
        assert_eq!(sim.totals().traffic.published, 0);
        let watcher = || request("watcher").credential(1);
        sim.connect(watcher().persistent()).subscribed("$events/client/disconnected", 1).disconnect();
        sim.connect(request("pump").keep_alive(10));
        sim.advance(16.0);
        let events = sim.resume(watcher()).drain();
        let [own, lost] = texts(&events)[..] else { panic!("{events:?}") };
        assert!(own.contains(r#""client_id":"watcher""#), "{own}");
        assert!(lost.contains(r#""reason":"keep_alive_timeout""#), "{lost}");
        // A session that ends with its connection is gone before its own event.
        sim.connect(request("brief").credential(1)).subscribed("$events/#", 1).disconnect();
        assert_eq!(sim.dropped(DropReason::SessionEnded), 0);
    });
}
