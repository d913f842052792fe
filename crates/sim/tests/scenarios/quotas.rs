//! Everything that a plan counts is capped, named when it runs out, and given back.

use crate::backlogs::NO_QUEUE_LIMIT;
use crate::prelude::*;

const BOTH: &[weirmq_codec::Version] = &[V5, V3_1_1];

#[test]
fn connections_are_capped_and_a_takeover_needs_no_free_one() {
    run(BOTH, &Plan { max_connections: 3, max_connections_per_address: 2, ..Plan::UNLIMITED }, |sim| {
        let _a = sim.connect(request("a"));
        let _b = sim.connect(request("b"));
        sim.try_connect(request("c")).expect_refused_for(0x97, 3, "max_connections_per_address");
        let c = sim.connect(request("c").host(1));
        sim.try_connect(request("d").host(2)).expect_refused_for(0x97, 3, "(max_connections)");
        sim.try_connect(request("c")).expect_refused_for(0x97, 3, "max_connections_per_address");
        c.ping();
        sim.connect(request("a"));
        sim.connect(request("b").host(2)).drop_connection();
        sim.connect(request("d"));
        assert_eq!(sim.resource_usage().connections, 3);
    });
}

#[test]
fn sessions_count_whether_or_not_they_are_connected() {
    run(BOTH, &Plan { max_sessions: 2, ..Plan::UNLIMITED }, |sim| {
        sim.offline_session("a", "t", 1);
        sim.offline_session("b", "t", 1);
        sim.restart(Stop::Kill, 0);
        sim.try_connect(request("c")).expect_refused_for(0x97, 3, "max_sessions");
        sim.resume(request("a"));
        sim.connect(request("b")).disconnect();
        sim.connect(request("c"));
    });
}

#[test]
fn subscriptions_are_capped_in_number_and_in_size() {
    run(BOTH, &Plan { max_subscriptions: 2, ..Plan::UNLIMITED }, |sim| {
        let client = sim.client();
        let suback = client.subscribe_all(&[("a", 0), ("b", 0), ("c", 0), ("a", 1)], None);
        assert_eq!(suback.codes, [0, 0, if sim.is_v5() { 0x97 } else { 0x80 }, 1]);
        client.unsubscribe(&["b"]);
        client.subscribe("c", 0);
    });
    run(&[V5], &Plan { max_storage: 1 << 20, ..Plan::UNLIMITED }, |sim| {
        for _ in 0..2 {
            let client = sim.client();
            let filter = |number: usize| format!("{number}{}", "x".repeat(60_000));
            for number in 0..8 {
                client.subscribe(&filter(number), 0);
            }
            client.subscribe_all(&[(&filter(8), 0)], None).expect_failure(0x97, "max_storage");
            client.drop_connection();
        }
    });
}

#[test]
fn reject_delivers_to_no_one_while_any_queue_is_full() {
    run(BOTH, &Plan { max_queued_messages: 3, queue_full: QueueFull::Reject, ..Plan::UNLIMITED }, |sim| {
        for filter in ["t", "$share/g/t"] {
            sim.offline_session("away", filter, 1);
            let present = sim.subscriber("t", 1);
            sim.send("t", 1, &numbered(3));
            sim.restart(Stop::Kill, 0);
            assert!(present.is_closed());
            let present = sim.subscriber("t", 1);
            sim.client().expect_over_quota(msg("t", "refused").qos(2).retain(), "max_queued_messages");
            assert_eq!(sim.resource_usage().retained, 0);
            sim.resume(request("away")).receives(&numbered(3));
            sim.send("t", 1, &["again"]);
            present.receives(&["again"]);
            sim.connect(request("away")).disconnect();
            present.disconnect();
        }
        assert_eq!(sim.dropped(DropReason::QueueFull), 0);
    });
}

#[test]
fn reject_is_exact_under_a_burst_from_several_workers() {
    run(&[V5], &Plan { max_queued_messages: 5, queue_full: QueueFull::Reject, ..Plan::UNLIMITED }, |sim| {
        let reader = sim.subscriber("read", 1);
        sim.offline_session("away", "kept", 1);
        for (topic, accepted) in [("read", 120), ("kept", 5)] {
            let publishers = [(); 6].map(|()| sim.client());
            for publisher in &publishers {
                publisher.step_manually();
                for id in 1..=20 {
                    publisher.send_publish(&msg(topic, "x").qos(1), id);
                }
            }
            sim.server().run_until_idle();
            sim.advance(5.0);
            let codes: Vec<_> = publishers.iter().flat_map(Client::packets).map(|ack| ack.code()).collect();
            assert_eq!((codes.len(), codes.iter().filter(|&&code| code == 0).count()), (120, accepted));
        }
        assert_eq!((reader.drain().len(), sim.ledger().pending), (120, 5));
    });
}

#[test]
fn retained_messages_are_capped_and_can_still_be_replaced_or_cleared() {
    run(BOTH, &Plan { max_retained_messages: 2, ..Plan::UNLIMITED }, |sim| {
        let retained = |topic, payload| msg(topic, payload).qos(1).retain();
        sim.send_all([retained("a", "1"), retained("b", "1")]);
        let watcher = sim.subscriber("c", 1);
        sim.client().expect_over_quota(retained("c", "refused"), "max_retained_messages");
        sim.connect(request("w").will(retained("c", "will"))).drop_connection();
        sim.send_all([retained("a", "2"), retained("b", ""), retained("c", "1")]);
        watcher.receives(&["will", "1"]);
        sim.subscriber("#", 1).receives(&["2", "1"]);
    });
}

#[test]
fn retained_messages_age_out_across_a_restart_and_a_change_of_plan() {
    on_each_stop(|sim, how| {
        sim.send_all([msg("old", "old").qos(1).retain()]);
        sim.advance(50.0);
        sim.send_all([msg("new", "new").qos(1).retain()]);
        sim.set_plan(Plan { max_retained_age: 60, ..Plan::UNLIMITED });
        sim.restart(how, 11);
        assert_eq!(sim.subscriber("#", 1).receives_one("new").number(Property::MessageExpiry), None);
        sim.advance(50.0);
        assert_eq!((sim.resource_usage().retained, sim.resource_usage().storage), (0, 0));
    });
}

#[test]
fn storage_is_capped_across_a_restart_and_comes_back_by_draining() {
    run(BOTH, &Plan { max_storage: 100_000, ..NO_QUEUE_LIMIT }, |sim| {
        let large = |topic| msg(topic, [7; 9000]).qos(1);
        sim.offline_session("away", "t", 1);
        sim.send_all([large("state").retain()].into_iter().chain([(); 9].map(|()| large("t"))));
        let before = sim.resource_usage().storage;
        sim.restart(Stop::Shutdown, 0);
        assert_eq!(sim.resource_usage().storage, before);
        sim.send_all([large("t")]);
        sim.client().expect_over_quota(large("t"), "max_storage");
        sim.client().expect_over_quota(large("other").retain(), "max_storage");
        let live = sim.subscriber("live", 1);
        sim.send_all([large("live"), large("state").retain()]);
        assert_eq!((live.drain().len(), sim.resume(request("away")).drain().len()), (1, 10));
        assert!(sim.resource_usage().storage < 10_000);
        sim.send_all([large("t")]);
    });
}

#[test]
fn storage_counts_what_the_disk_has_yet_to_see() {
    run(&[V5], &Plan { max_storage: 100_000, ..NO_QUEUE_LIMIT }, |sim| {
        sim.offline_session("away", "t", 1);
        let publisher = sim.client();
        sim.server().is_store_frozen = true;
        for id in 1..=50 {
            publisher.send_publish(&msg("t", [7; 9000]).qos(1), id);
        }
        sim.server().is_store_frozen = false;
        sim.server().run_until_idle();
        assert_eq!(publisher.packets().iter().filter(|ack| ack.code() == 0).count(), 11);
        assert!(sim.resource_usage().storage <= 100_000);
    });
}

#[test]
fn traffic_is_metered_both_ways_and_stops_the_broker_for_the_month() {
    run(BOTH, &Plan { monthly_traffic: 10_000, ..Plan::UNLIMITED }, |sim| {
        let watcher = sim.subscriber("t", 0);
        let publisher = sim.client();
        for _ in 0..5 {
            publisher.publish(msg("t", [7; 980]).qos(1));
        }
        assert_eq!(watcher.drain().len(), 5);
        let traffic = sim.totals().traffic;
        let peak = sim.broker().take_peak();
        assert_eq!((traffic.connections, peak, traffic.published, traffic.publishes_out), (2, 2, 5, 5));
        assert!([traffic.bytes_in, traffic.bytes_out].iter().all(|bytes| (4900..5100).contains(bytes)));

        publisher.expect_over_quota(msg("t", [7; 980]).qos(1), "monthly_traffic");
        sim.try_connect(request("late")).expect_refused_for(0x97, 3, "monthly_traffic");
        assert!(watcher.subscribe_all(&[("u", 0)], None).code() >= 0x80);
        sim.broker().set_month_bytes(0);
        sim.send("t", 1, &["new month"]);
        watcher.receives(&["new month"]);
    });
}

#[test]
fn a_server_short_of_memory_is_busy_and_recovers() {
    on_both(|sim| {
        sim.server().partition.memory.set_budget(1 << 20);
        let sender = sim.client();
        let other = sim.connect(request("other"));
        sender.send_bytes(&msg("t", vec![0; 2 << 20]).to_bytes(sim.version, 0)[..3 << 19]);
        sim.try_connect(request("new")).expect_refused_for(0x89, 3, "max_memory");
        other.ping();
        sim.connect(request("other")).expect_over_quota(msg("r", "x").qos(1).retain(), "max_memory");
        sender.drop_connection();
        sim.connect(request("new"));
    });
}

#[test]
fn a_persistent_session_can_be_drained_while_memory_is_short() {
    on_both(|sim| {
        sim.offline_session("away", "t", 1);
        sim.send("t", 1, &numbered(3));
        sim.send_all([msg("state", vec![0; 1 << 20]).retain()]);
        let memory = std::sync::Arc::clone(&sim.server().partition.memory);
        memory.set_budget(memory.used());
        sim.try_connect(request("new").persistent()).expect_refused_for(0x89, 3, "max_memory");
        sim.resume(request("away")).receives(&numbered(3));
    });
}

#[test]
fn queues_alone_do_not_spend_the_memory_budget() {
    on_v5(|sim| {
        sim.server().partition.memory.set_budget(8 << 20);
        let stuck = [0, 0, 1, 1].map(|qos| sim.subscriber("t", qos));
        for client in &stuck {
            client.stall(true);
        }
        sim.send_all((0..1000).map(|_| msg("t", [7; 10_000]).qos(1)));
        sim.client();
        for client in &stuck {
            client.stall(false);
        }
        assert_eq!(stuck[2].drain().len(), 1000);
    });
}

#[test]
fn whatever_a_client_leaves_unfinished_is_given_back() {
    run(BOTH, &Plan::SANDBOX, |sim| {
        let mut most = 0;
        for round in 0..40 {
            let client = sim
                .connect(request("a").persistent().will(msg(&format!("will/{round}"), [0; 1000]).retain()));
            sim.try_connect(request("b").will(msg("$bad", "x")));
            for _ in 0..5 {
                client.send_publish(&msg("t", [0; 1000]).qos(2).dup(), 7);
            }
            for number in 0..5 {
                client.publish(msg(&format!("new/{round}/{number}"), "x"));
            }
            client.send_bytes(&[0x30, 0x7f, 0]);
            most = most.max(sim.resource_usage().memory);
        }
        assert!(most < 110_000, "{most}");
        sim.restart(Stop::Kill, 0);
        sim.advance(25.0 * 3600.0);
        assert_eq!(sim.resource_usage(), Default::default());
        assert_eq!(sim.server().partition.memory.used(), 0);
    });
}

#[test]
fn a_message_that_many_queues_share_is_charged_to_memory_once() {
    run(&[V5], &Plan::SERVERLESS, |sim| {
        let stuck = sim.connect(request("stuck").window(1));
        for group in 0..200 {
            stuck.subscribe(&format!("$share/g{group}/t"), 1);
        }
        sim.send_all([msg("t", "small").qos(1), msg("t", vec![0; 3 << 20]).qos(1)]);
        assert!((3 << 20..4 << 20).contains(&sim.resource_usage().memory), "{:?}", sim.resource_usage());
    });
}

#[test]
fn shared_messages_that_are_never_acknowledged_cannot_fill_the_memory() {
    run(&[V5], &Plan { max_storage: 1 << 20, max_packet_size: 2 << 20, ..Plan::UNLIMITED }, |sim| {
        let member = sim.client();
        let publisher = sim.client();
        for group in 0..17 {
            member.subscribe(&format!("$share/g/{group}"), 1);
        }
        let message = |group: usize| msg(&group.to_string(), vec![0; 1 << 20]).qos(1);
        let taken = (0..16).filter(|&group| publisher.publish(message(group)).unwrap().code() == 0).count();
        assert!(taken >= 15, "{taken}");
        publisher.expect_over_quota(message(16), "max_storage");
        assert_eq!(member.drain().len(), taken);
        assert_eq!(publisher.publish(message(16)).unwrap().code(), 0);
    });
}

#[test]
fn one_stored_message_is_not_read_back_for_all_its_queues_at_once() {
    run(&[V5], &Plan { max_storage: 2 << 20, max_packet_size: 2 << 20, ..Plan::UNLIMITED }, |sim| {
        let member = sim.connect(request("member").persistent());
        for group in 0..40 {
            member.subscribe(&format!("$share/g{group}/t"), 1);
        }
        member.disconnect();
        sim.send_all([msg("t", vec![0; 1 << 20]).qos(1)]);
        let member = sim.resume(request("member"));
        assert!(sim.resource_usage().memory < 18 << 20, "{:?}", sim.resource_usage());
        let mut arrived = 0;
        for _ in 0..5 {
            arrived += member.drain().len();
            sim.advance(1.1);
        }
        assert_eq!(arrived, 40);
    });
}

#[test]
fn a_backlog_is_charged_in_full_when_others_have_taken_their_copies() {
    run(&[V5], &Plan { max_storage: 100_000, ..NO_QUEUE_LIMIT }, |sim| {
        sim.offline_session("away", "t", 1);
        let present = ["a", "b", "c"].map(|id| sim.connect(request(id).persistent()).subscribed("t", 1));
        let publisher = sim.client();
        let is_taken = |_: &usize| {
            for client in &present {
                client.drain();
            }
            publisher.publish(msg("t", [7; 9000]).qos(1)).unwrap().code() == 0
        };
        assert_eq!((0..50).filter(is_taken).count(), 11);
    });
}

#[test]
fn replays_and_wills_keep_to_the_storage_and_the_traffic() {
    run(&[V5], &Plan { max_storage: 100_000, monthly_traffic: 500_000, ..Plan::UNLIMITED }, |sim| {
        sim.send_all([msg("a/b/c/d/e", [7; 40_000]).qos(1).retain()]);
        let filter = |bits: usize| {
            Vec::from_iter((0..5).map(|n| if bits >> n & 1 == 1 { "+" } else { &"abcde"[n..=n] })).join("/")
        };
        let greedy = sim.connect(request("greedy").persistent());
        let filters = Vec::from_iter((0..32).map(filter));
        greedy.subscribe_all(&Vec::from_iter(filters.iter().map(|text| (&**text, 1))), None);
        assert!(sim.resource_usage().storage < 150_000, "{:?}", sim.resource_usage());
        sim.try_connect(request("w").will(msg("t", [0; 5000]))).expect_refused_for(0x97, 3, "max_storage");
        sim.connect(request("w").will(msg("t", "small")));
        let early = greedy.drain().len();
        assert!((10..15).contains(&early), "{early}");
        sim.set_plan(Plan::UNLIMITED);
        sim.advance(61.0);
        assert_eq!(early + greedy.drain().len(), 32);
    });
}
