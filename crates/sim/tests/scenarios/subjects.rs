//! Clients that an authenticator has admitted, the renewal of their logins by AUTH, and roles.

use std::sync::Arc;

use weirmq_codec::{PropertyList, ReasonCode, Status};
use weirmq_engine::{CertificateId, Permissions, SubjectPermissions};

use crate::prelude::*;

const AUTHENTICATOR: u64 = 7;

fn with_token(client_id: &str, token: &str) -> ConnectBuilder {
    request(client_id).token(AUTHENTICATOR, token)
}

fn renewable(client_id: &str, token: &str) -> ConnectBuilder {
    with_token(client_id, token).with(Property::AuthenticationMethod, "JWT")
}

fn send_auth(client: &Client, code: ReasonCode, method: &str, token: &str) {
    let mut properties = PropertyList::default();
    properties.push(Property::AuthenticationMethod, method);
    properties.push(Property::AuthenticationData, Value::Binary(token.as_bytes()));
    client.send(&Packet::Auth(Status { code, properties: properties.properties() }));
}

fn renew(client: &Client, token: &str) {
    send_auth(client, ReasonCode::REAUTHENTICATE, "JWT", token);
}

fn with_role(name: &str) -> SubjectPermissions {
    SubjectPermissions { role: Some(name.into()), ..Default::default() }
}

#[test]
fn a_session_belongs_to_its_subject_through_new_tokens_and_restarts() {
    on_each_stop(|sim, how| {
        sim.set_authenticator(AUTHENTICATOR, SubjectPermissions::default());
        sim.set_authenticator(8, SubjectPermissions::default());
        sim.connect(with_token("a", "ada,60").persistent()).subscribed("t", 1).disconnect();
        sim.send("t", 1, &["hers"]);
        sim.restart(how, 100);
        for stranger in [with_token("a", "bob,60"), request("a").token(8, "ada,60"), request("a")] {
            sim.try_connect(stranger).expect_refused_with(Some(0x87));
        }
        sim.resume(with_token("a", "ada,90")).receives(&["hers"]);
    });
}

#[test]
fn a_login_that_expires_ends_the_connection_and_keeps_the_session() {
    on_both(|sim| {
        sim.set_authenticator(AUTHENTICATOR, SubjectPermissions::default());
        let watcher = sim.subscriber("will", 0);
        let client = sim.connect(with_token("a", "ada,60").persistent().will(msg("will", "gone")));
        sim.advance(59.0);
        client.ping();
        sim.advance(2.0);
        client.expect_closed_with(0x87);
        watcher.receives(&["gone"]);
        sim.resume(with_token("a", "ada,60"));
    });
}

#[test]
fn rules_from_a_token_hold_for_an_offline_session_after_a_restart() {
    on_each_stop(|sim, how| {
        sim.set_role("any", &["allow all #"]);
        sim.set_authenticator(AUTHENTICATOR, with_role("any"));
        let token = "ada,60,deny subscribe t/secret,allow subscribe t/#";
        sim.connect(with_token("a", token).persistent()).subscribed("t/#", 1).disconnect();
        sim.restart(how, 0);
        sim.send("t/secret", 1, &["hidden"]);
        sim.send("t/open", 1, &["seen"]);
        sim.resume(with_token("a", token)).receives(&["seen"]);
    });
}

#[test]
fn a_changed_role_reaches_connected_credentials_and_subjects() {
    on_v5(|sim| {
        sim.set_role("device", &["allow all d/%u/#"]);
        sim.set_authenticator(AUTHENTICATOR, with_role("device"));
        let role = Some("device".into());
        sim.set_permissions(1, Permissions { username: "bob".into(), role, ..Permissions::default() });
        let clients = [
            (sim.connect(with_token("a", "ada,60")), "ada"),
            (sim.connect(request("b").credential(1)), "bob"),
        ];
        let code = |client: &Client, topic: &str| client.publish(msg(topic, "x").qos(1)).unwrap().code();
        for (client, name) in &clients {
            client.subscribe(&format!("d/{name}/in"), 1);
            assert_eq!([code(client, &format!("d/{name}/out")), code(client, "d/eve/out")], [0x10, 0x87]);
        }
        sim.set_role("device", &["allow publish e/%u"]);
        for (client, name) in &clients {
            sim.send(&format!("d/{name}/in"), 1, &["no longer theirs"]);
            client.expect_nothing();
            assert_eq!(
                [code(client, &format!("d/{name}/out")), code(client, &format!("e/{name}"))],
                [0x87, 0x10]
            );
        }
    });
}

#[test]
fn a_revoked_certificate_or_a_removed_authenticator_disconnects_without_a_will() {
    on_both(|sim| {
        sim.set_authenticator(AUTHENTICATOR, SubjectPermissions::default());
        let watcher = sim.subscriber("will", 0);
        let [ada, bob] = ["ada", "bob"]
            .map(|name| sim.connect(with_token(name, &format!("{name},60")).will(msg("will", name))));
        let revoked = Arc::new([CertificateId([b'a'; 16])].into_iter().collect());
        sim.set_authenticator(AUTHENTICATOR, SubjectPermissions { revoked, ..Default::default() });
        ada.expect_closed_with(0x87);
        bob.ping();
        sim.revoke(AUTHENTICATOR);
        bob.expect_closed_with(0x87);
        watcher.expect_nothing();
    });
}

#[test]
fn a_pinned_subject_cannot_use_another_client_id() {
    on_both(|sim| {
        sim.set_authenticator(AUTHENTICATOR, SubjectPermissions { is_pinned: true, ..Default::default() });
        sim.try_connect(with_token("bob", "ada,60")).expect_refused_for(0x87, 5, "only the subject");
        sim.connect(with_token("ada", "ada,60"));
    });
}

/// 5.0 [MQTT-3.15.2-1] [MQTT-3.15.2-2] [MQTT-3.15.2-3] [MQTT-4.12.0-5]
#[test]
fn auth_renews_a_login_and_its_rules() {
    on_v5(|sim| {
        sim.set_authenticator(AUTHENTICATOR, SubjectPermissions::default());
        let client = sim.connect(renewable("a", "ada,60,allow all old")).subscribed("old", 1);
        assert_eq!(client.connack.string(Property::AuthenticationMethod), Some("JWT"));
        sim.advance(50.0);
        renew(&client, "ada,60,allow all new");
        let answer = client.expect(Auth);
        assert_eq!((answer.code(), answer.string(Property::AuthenticationMethod)), (0, Some("JWT")));
        assert_eq!(answer.properties.properties().iter().count(), 1);

        sim.advance(50.0);
        client.subscribe("new", 1);
        sim.send("old", 1, &["under the old rules"]);
        sim.send("new", 1, &["under the new"]);
        client.receives(&["under the new"]);
        sim.advance(11.0);
        client.expect_closed_with(0x87);
    });
}

/// 5.0 [MQTT-4.12.1-2]
#[test]
fn a_failed_renewal_ends_the_connection() {
    on_v5(|sim| {
        sim.set_authenticator(AUTHENTICATOR, SubjectPermissions::default());
        for token in ["not a token", "bob,60"] {
            let client = sim.connect(renewable("a", "ada,60"));
            renew(&client, token);
            client.expect_closed_with(0x87);
        }
    });
}

#[test]
fn auth_needs_the_method_of_the_connect_and_the_code_for_renewal() {
    on_v5(|sim| {
        sim.set_authenticator(AUTHENTICATOR, SubjectPermissions::default());
        for (connect, code, method) in [
            (with_token("a", "ada,60"), ReasonCode::REAUTHENTICATE, "JWT"),
            (renewable("a", "ada,60"), ReasonCode::REAUTHENTICATE, "SCRAM-SHA-1"),
            (renewable("a", "ada,60"), ReasonCode::SUCCESS, "JWT"),
        ] {
            let client = sim.connect(connect);
            send_auth(&client, code, method, "ada,60");
            client.expect_closed_with(0x82);
        }
    });
}
