//! Access rules, on every path that a message can take.

use crate::prelude::*;

const EVERYTHING: &[&str] = &["allow all #"];
const NO_SECRETS: &[&str] = &["deny all t/secret", "allow all t/#"];

#[test]
fn a_denied_publish_reaches_no_one() {
    on_both(|sim| {
        sim.grant(1, &["allow publish own/%c/#", "allow subscribe #"]);
        let watcher = sim.subscriber("#", 2);
        let device = sim.connect(request("me").credential(1));
        for qos in [0, 1, 2] {
            let answer = device.publish(msg("own/you/x", "denied").qos(qos).retain());
            assert!(answer.is_none_or(|answer| answer.code() == if sim.is_v5() { 0x87 } else { 0 }));
        }
        device.publish(msg("own/me/x", "allowed"));
        watcher.receives(&["allowed"]);
        assert_eq!(sim.resource_usage().retained, 0);
    });
}

#[test]
fn an_empty_list_of_rules_allows_nothing() {
    on_both(|sim| {
        sim.grant(1, &[]);
        let watcher = sim.subscriber("#", 0);
        let client = sim.connect(request("a").credential(1));
        let refused = if sim.is_v5() { 0x87 } else { 0x80 };
        assert_eq!(client.subscribe_all(&[("#", 0), ("t", 0), ("$share/g/t", 0)], None).codes, [refused; 3]);
        client.publish(msg("t", "x"));
        watcher.expect_nothing();
    });
}

#[test]
fn a_filter_allowed_in_part_gets_only_that_part_live_queued_or_retained() {
    on_both(|sim| {
        sim.grant(1, NO_SECRETS);
        let both =
            |qos| [msg("t/secret", "secret").qos(qos).retain(), msg("t/open", "open").qos(qos).retain()];
        sim.send_all(both(1));
        let client = sim.connect(request("a").credential(1).persistent()).subscribed("#", 2);
        client.receives(&["open"]);
        sim.send_all([0, 1, 2].into_iter().flat_map(both));
        client.receives(&["open"; 3]);
        client.disconnect();
        sim.send_all(both(1));
        assert_eq!(sim.dropped(DropReason::NotAuthorized), 5);
        sim.restart(Stop::Kill, 0);
        sim.send_all(both(1));
        sim.resume(request("a").credential(1)).receives(&["open"; 2]);
    });
}

#[test]
fn a_shared_message_goes_to_a_member_that_may_have_it() {
    on_v5(|sim| {
        sim.grant(1, NO_SECRETS);
        let limited = sim.connect(request("limited").credential(1)).subscribed("$share/g/t/#", 1);
        let trusted = sim.connect(request("trusted").persistent().window(1)).subscribed("$share/g/t/#", 1);
        sim.send("t/secret", 1, &numbered(4));
        limited.expect_nothing();
        trusted.receives(&numbered(4));
        trusted.disconnect();
        sim.send("t/secret", 1, &["awaited"]);
        sim.resume(request("trusted")).receives(&["awaited"]);
        sim.connect(request("trusted")).disconnect();
        sim.send_all([msg("t/secret", "nobody's").qos(1), msg("t/open", "open").qos(1)]);
        limited.receives(&["open"]);
        assert_eq!(sim.dropped(DropReason::NotAuthorized), 1);
    });
}

#[test]
fn narrower_rules_reach_subscriptions_and_queued_messages_at_once() {
    on_v5(|sim| {
        sim.grant(1, EVERYTHING);
        let client =
            sim.connect(request("a").credential(1).window(1)).subscribed("t/#", 1).subscribed("u", 1);
        sim.send_all(
            [("t/open", "first"), ("t/secret", "secret"), ("u", "u"), ("t/open", "last")]
                .map(|(t, p)| msg(t, p).qos(1)),
        );
        sim.grant(1, NO_SECRETS);
        assert_eq!(sim.broker().route_count(), 1);
        client.receives(&["first", "last"]);
    });
}

#[test]
fn an_inherited_session_is_checked_against_its_new_credential() {
    for is_connected in [true, false] {
        on_each_stop(|sim, how| {
            sim.grant(1, EVERYTHING);
            let old = sim
                .connect(request("a").credential(1).persistent().window(2))
                .subscribed("t/#", 2)
                .subscribed("u", 2);
            let sent = [("t/secret", 2), ("t/open", 2), ("t/secret", 1), ("u", 1), ("t/open", 1)];
            sim.send_all(sent.map(|(topic, qos)| msg(topic, topic).qos(qos)));
            old.receives_unacked(&["t/secret", "t/open"]);
            if !is_connected {
                old.drop_connection();
            }
            sim.revoke(1);
            if is_connected {
                old.expect_closed_with(0x87);
            }
            sim.restart(how, 0);
            sim.send("t/open", 1, &["during the rotation"]);
            sim.try_connect(request("a").credential(1).persistent()).expect_refused_for(0x86, 4, "revoked");
            sim.grant(2, NO_SECRETS);
            sim.resume(request("a").credential(2)).receives(&["t/open", "t/open", "during the rotation"]);
            assert_eq!((sim.dropped(DropReason::NotAuthorized), sim.ledger().pending), (3, 0));
            assert_eq!(sim.broker().route_count(), 1);
        });
    }
}

#[test]
fn what_a_revoked_client_has_waiting_is_not_published() {
    run(&[V5], &Plan { client_messages_per_second: 1, ..Plan::UNLIMITED }, |sim| {
        sim.grant(1, EVERYTHING);
        let watcher = sim.subscriber("t", 0);
        let client = sim.connect(request("a").credential(1));
        for text in &numbered(5) {
            client.publish(msg("t", text));
        }
        sim.revoke(1);
        sim.advance(10.0);
        watcher.receives(&numbered(1));
    });
}

#[test]
fn a_will_is_checked_when_it_is_given_and_again_when_it_is_released() {
    let ban_id = |sim: &Sim| sim.change_policy(|policy| policy.bans.add_client_id("a"));
    let changes: [fn(&Sim); 4] = [|sim| sim.revoke(1), ban_id, |sim| sim.grant(1, NO_SECRETS), |_| {}];
    for (change, is_published) in changes.into_iter().zip([false, false, false, true]) {
        for state in ["connected", "delayed", "orphaned"] {
            on_v5(|sim| {
                let will = msg("t/secret", "gone").qos(1).retain().with(Property::WillDelay, 10);
                sim.grant(1, NO_SECRETS);
                sim.try_connect(request("a").credential(1).will(will.clone()))
                    .expect_refused_for(0x87, 5, "will");
                sim.grant(1, EVERYTHING);
                let client = sim.connect(request("a").credential(1).persistent().will(will));
                match state {
                    "delayed" => client.drop_connection(),
                    "orphaned" => sim.restart(Stop::Shutdown, 0),
                    _ => {}
                }
                change(sim);
                client.drop_connection();
                sim.advance(100.0);
                assert_eq!(sim.resource_usage().retained, u64::from(is_published), "{state}");
            });
        }
    }
}

#[test]
fn retained_messages_outlive_their_credential() {
    on_v5(|sim| {
        sim.grant(1, EVERYTHING);
        sim.connect(request("a").credential(1)).publish(msg("t", "kept").qos(1).retain());
        sim.revoke(1);
        sim.restart(Stop::PowerCut, 0);
        sim.subscriber("t", 0).receives(&["kept"]);
    });
}
