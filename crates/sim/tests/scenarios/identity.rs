//! Which credential owns a session, and bans and suspension.

use weirmq_engine::Permissions;

use crate::prelude::*;

#[test]
fn a_client_id_alone_neither_resumes_nor_evicts_a_session() {
    on_both(|sim| {
        sim.set_permissions(1, Permissions::default());
        sim.set_permissions(2, Permissions::default());
        let watcher = sim.subscriber("will", 0);
        for (owner, stranger) in [(1, 2), (1, 0)] {
            let id = format!("{owner}{stranger}");
            let intrude =
                || {
                    for attempt in [request(&id), request(&id).persistent()] {
                        sim.try_connect(attempt.credential(stranger).will(msg("will", "x")))
                            .expect_refused_for(0x87, 5, "another credential");
                    }
                };
            let client = sim.connect(request(&id).credential(owner).persistent()).subscribed(&id, 1);
            intrude();
            client.ping();
            client.disconnect();
            sim.send(&id, 1, &["mine"]);
            intrude();
            sim.resume(request(&id).credential(owner)).receives(&["mine"]);
        }
        watcher.expect_nothing();
        sim.restart(Stop::PowerCut, 0);
        sim.try_connect(request("12").credential(2)).expect_refused_for(0x87, 5, "another credential");
    });
}

#[test]
fn another_credential_cannot_cancel_a_will_that_a_restart_has_orphaned() {
    on_v5(|sim| {
        sim.set_permissions(1, Permissions::default());
        sim.connect(request("a").credential(1).will(msg("will", "gone")));
        sim.restart(Stop::Shutdown, 0);
        let watcher = sim.subscriber("will", 0);
        sim.try_connect(request("a")).expect_refused_for(0x87, 5, "another credential");
        sim.advance(61.0);
        watcher.receives(&["gone"]);
    });
}

#[test]
fn expiry_ends_the_connection_publishes_the_will_and_frees_the_session() {
    on_both(|sim| {
        sim.set_permissions(1, Permissions::default());
        sim.set_permissions(2, Permissions::default());
        let watcher = sim.subscriber("will", 0);
        let client = sim.connect(request("a").credential(1).persistent().will(msg("will", "gone")));
        sim.set_permissions(1, Permissions { is_expired: true, ..Permissions::default() });
        client.expect_closed_with(0x87);
        watcher.receives(&["gone"]);
        sim.try_connect(request("a").credential(1)).expect_refused_for(0x86, 4, "expired");
        sim.resume(request("a").credential(2));
    });
}

#[test]
fn an_anonymous_device_keeps_its_session_when_it_is_given_a_credential() {
    on_both(|sim| {
        sim.grant(1, &["deny all t/secret", "allow all #"]);
        sim.offline_session("a", "t/#", 1);
        sim.send_all([msg("t/secret", "denied").qos(1), msg("t/open", "queued").qos(1)]);
        sim.resume(request("a").credential(1)).receives(&["queued"]);
        sim.try_connect(request("a")).expect_refused_for(0x87, 5, "another credential");

        let anonymous = sim.connect(request("b").persistent());
        sim.resume(request("b").credential(1));
        anonymous.expect_closed_with(0x8E);
    });
}

#[test]
fn a_device_does_not_inherit_a_session_that_yields() {
    on_both(|sim| {
        for credential in [1, 2] {
            sim.set_permissions(credential, Permissions { yields_sessions: true, ..Permissions::default() });
        }
        sim.set_permissions(3, Permissions::default());
        sim.connect(request("a").credential(1).persistent()).subscribed("#", 1).disconnect();
        sim.resume(request("a").credential(2)).disconnect();
        sim.send_all([msg("door", "unlock").qos(1)]);
        let device = sim.connect(request("a").credential(3).persistent());
        assert!(!device.connack.session_present);
        device.expect_nothing();
    });
}

#[test]
fn a_pinned_credential_has_one_client_id() {
    on_both(|sim| {
        sim.set_permissions(1, Permissions::default());
        let [own, other] = ["own", "other"].map(|id| sim.connect(request(id).credential(1)));
        sim.set_permissions(
            1,
            Permissions { pinned_client_id: Some("own".into()), ..Permissions::default() },
        );
        other.expect_closed_with(0x87);
        own.ping();
        sim.try_connect(request("other").credential(1)).expect_refused_for(0x87, 5, "pinned");
    });
}

#[test]
fn a_ban_on_a_range_reaches_just_the_addresses_in_it() {
    on_both(|sim| {
        let watcher = sim.subscriber("will", 0);
        let clients = [7, 8, 15, 16]
            .map(|host| sim.connect(request(&format!("h{host}")).host(host).will(msg("will", "x"))));
        sim.change_policy(|policy| policy.bans.add_range("10.0.0.9/29".parse().unwrap()));
        assert_eq!(clients.each_ref().map(Client::is_closed), [false, true, true, false]);
        clients[1].expect_closed_with(0x98);
        watcher.expect_nothing();
        sim.try_connect(request("h7").host(8)).expect_refused_for(0x8A, 5, "banned");
        clients[0].ping();
    });
}

#[test]
fn suspending_ends_the_connections_and_keeps_the_data() {
    on_both(|sim| {
        let client = sim.connect(request("a").persistent()).subscribed("t", 1);
        sim.send_all([msg("t", "kept").qos(1).retain()]);
        sim.set_state(BrokerState::Suspended);
        client.expect_closed_with(0x98);
        sim.restart(Stop::Kill, 0);
        sim.try_connect(request("a").persistent()).expect_refused_for(0x8A, 5, "suspended");
        sim.set_state(BrokerState::Open);
        sim.resume(request("a")).receives(&["kept"]);
        sim.subscriber("t", 0).receives(&["kept"]);
    });
}

#[test]
fn a_policy_change_reaches_more_sessions_than_one_call_can() {
    on_v5(|sim| {
        sim.set_permissions(1, Permissions::default());
        let clients: Vec<_> = (0..3000)
            .map(|number| sim.connect(request(&number.to_string()).credential(number % 2)))
            .collect();
        sim.revoke(1);
        assert!(clients.iter().zip(0..).all(|(client, number)| client.is_closed() == (number % 2 == 1)));
    });
}
