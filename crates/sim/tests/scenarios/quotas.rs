//! Everything that a plan counts is capped, named when it runs out, and given back.

use crate::backlogs::NO_QUEUE_LIMIT;
use crate::prelude::*;

const BOTH: &[weirmq_codec::Version] = &[V5, V3_1_1];

#[test]
fn connections_are_capped_and_a_takeover_needs_no_free_one() {
    run(BOTH, &Plan { max_connections: 3, max_connections_per_address: 2, ..Plan::UNLIMITED }, |sim| {
        let (_a, _b) = (sim.connect(hello("a")), sim.connect(hello("b")));
        sim.attempt(hello("c")).is_refused_for(0x97, 3, "max_connections_per_address");
        let c = sim.connect(hello("c").host(1));
        sim.attempt(hello("d").host(2)).is_refused_for(0x97, 3, "(max_connections)");
        sim.attempt(hello("c")).is_refused_for(0x97, 3, "max_connections_per_address");
        c.ping();
        sim.connect(hello("a"));
        sim.connect(hello("b").host(2)).vanish();
        sim.connect(hello("d"));
        assert_eq!(sim.resource_usage().connections, 3);
    });
}

#[test]
fn sessions_count_whether_or_not_they_are_connected() {
    run(BOTH, &Plan { max_sessions: 2, ..Plan::UNLIMITED }, |sim| {
        sim.absentee("a", "t", 1);
        sim.absentee("b", "t", 1);
        sim.restart(Stop::Kill, 0);
        sim.attempt(hello("c")).is_refused_for(0x97, 3, "max_sessions");
        sim.resume(hello("a"));
        sim.connect(hello("b")).disconnect();
        sim.connect(hello("c"));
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
            (0..8).for_each(|number| client.subscribe(&filter(number), 0));
            client.subscribe_all(&[(&filter(8), 0)], None).fails_with(0x97, "max_storage");
            client.vanish();
        }
    });
}

#[test]
fn reject_delivers_to_no_one_while_any_queue_is_full() {
    run(BOTH, &Plan { max_queued_messages: 3, queue_full: QueueFull::Reject, ..Plan::UNLIMITED }, |sim| {
        for filter in ["t", "$share/g/t"] {
            sim.absentee("away", filter, 1);
            let present = sim.subscriber("t", 1);
            sim.send("t", 1, &numbered(3));
            sim.restart(Stop::Kill, 0);
            assert!(present.is_closed());
            let present = sim.subscriber("t", 1);
            sim.client().is_over_quota(msg("t", "refused").qos(2).retain(), "max_queued_messages");
            assert_eq!(sim.resource_usage().retained, 0);
            sim.resume(hello("away")).receives(&numbered(3));
            sim.send("t", 1, &["again"]);
            present.receives(&["again"]);
            sim.connect(hello("away")).disconnect();
            present.disconnect();
        }
        assert_eq!(sim.dropped(DropReason::QueueFull), 0);
    });
}

#[test]
fn reject_is_exact_under_a_burst_from_several_workers() {
    run(&[V5], &Plan { max_queued_messages: 5, queue_full: QueueFull::Reject, ..Plan::UNLIMITED }, |sim| {
        let reader = sim.subscriber("read", 1);
        sim.absentee("away", "kept", 1);
        for (topic, accepted) in [("read", 120), ("kept", 5)] {
            let publishers = [(); 6].map(|()| sim.client());
            for publisher in &publishers {
                publisher.stop_settling();
                (1..=20).for_each(|id| publisher.send_publish(&msg(topic, "x").qos(1), id));
            }
            sim.world().settle();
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
        sim.client().is_over_quota(retained("c", "refused"), "max_retained_messages");
        sim.connect(hello("w").will(retained("c", "will"))).vanish();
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
        sim.absentee("away", "t", 1);
        sim.send_all([large("state").retain()].into_iter().chain([(); 9].map(|()| large("t"))));
        let before = sim.resource_usage().storage;
        sim.restart(Stop::Shutdown, 0);
        assert_eq!(sim.resource_usage().storage, before);
        sim.send_all([large("t")]);
        sim.client().is_over_quota(large("t"), "max_storage");
        sim.client().is_over_quota(large("other").retain(), "max_storage");
        let live = sim.subscriber("live", 1);
        sim.send_all([large("live"), large("state").retain()]);
        assert_eq!((live.drain().len(), sim.resume(hello("away")).drain().len()), (1, 10));
        assert!(sim.resource_usage().storage < 10_000);
        sim.send_all([large("t")]);
    });
}

#[test]
fn storage_counts_what_the_disk_has_yet_to_see() {
    run(&[V5], &Plan { max_storage: 100_000, ..NO_QUEUE_LIMIT }, |sim| {
        sim.absentee("away", "t", 1);
        let publisher = sim.client();
        sim.world().is_store_frozen = true;
        (1..=50).for_each(|id| publisher.send_publish(&msg("t", [7; 9000]).qos(1), id));
        sim.world().is_store_frozen = false;
        sim.world().settle();
        assert_eq!(publisher.packets().iter().filter(|ack| ack.code() == 0).count(), 11);
        assert!(sim.resource_usage().storage <= 100_000);
    });
}

#[test]
fn traffic_is_metered_both_ways_and_stops_the_broker_for_the_month() {
    run(BOTH, &Plan { monthly_traffic: 10_000, ..Plan::UNLIMITED }, |sim| {
        let (watcher, publisher) = (sim.subscriber("t", 0), sim.client());
        (0..5).for_each(|_| _ = publisher.publish(msg("t", [7; 980]).qos(1)));
        assert_eq!(watcher.drain().len(), 5);
        let (traffic, peak) = (sim.totals().traffic, sim.broker().take_peak());
        assert_eq!((traffic.connections, peak, traffic.published, traffic.publishes_out), (2, 2, 5, 5));
        assert!([traffic.bytes_in, traffic.bytes_out].iter().all(|bytes| (4900..5100).contains(bytes)));

        publisher.is_over_quota(msg("t", [7; 980]).qos(1), "monthly_traffic");
        sim.attempt(hello("late")).is_refused_for(0x97, 3, "monthly_traffic");
        assert!(watcher.subscribe_all(&[("u", 0)], None).code() >= 0x80);
        sim.broker().set_month_bytes(0);
        sim.send("t", 1, &["new month"]);
        watcher.receives(&["new month"]);
    });
}

#[test]
fn a_server_short_of_memory_is_busy_and_recovers() {
    on_both(|sim| {
        sim.world().host.memory.set_budget(1 << 20);
        let (hog, other) = (sim.client(), sim.connect(hello("other")));
        hog.send_bytes(&msg("t", vec![0; 2 << 20]).to_bytes(sim.version, 0)[..3 << 19]);
        sim.attempt(hello("new")).is_refused_for(0x89, 3, "max_memory");
        other.ping();
        sim.connect(hello("other")).is_over_quota(msg("r", "x").qos(1).retain(), "max_memory");
        hog.vanish();
        sim.connect(hello("new"));
    });
}

#[test]
fn a_persistent_session_can_be_drained_while_memory_is_short() {
    on_both(|sim| {
        sim.absentee("away", "t", 1);
        sim.send("t", 1, &numbered(3));
        sim.send_all([msg("state", vec![0; 1 << 20]).retain()]);
        let memory = std::sync::Arc::clone(&sim.world().host.memory);
        memory.set_budget(memory.used());
        sim.attempt(hello("new").lasting()).is_refused_for(0x89, 3, "max_memory");
        sim.resume(hello("away")).receives(&numbered(3));
    });
}

#[test]
fn queues_alone_do_not_spend_the_memory_budget() {
    on_v5(|sim| {
        sim.world().host.memory.set_budget(8 << 20);
        let stuck = [0, 0, 1, 1].map(|qos| sim.subscriber("t", qos));
        stuck.iter().for_each(|client| client.stall(true));
        sim.send_all((0..1000).map(|_| msg("t", [7; 10_000]).qos(1)));
        sim.client();
        stuck.iter().for_each(|client| client.stall(false));
        assert_eq!(stuck[2].drain().len(), 1000);
    });
}

#[test]
fn whatever_a_client_leaves_unfinished_is_given_back() {
    run(BOTH, &Plan::SANDBOX, |sim| {
        let mut most = 0;
        for round in 0..40 {
            let client =
                sim.connect(hello("a").lasting().will(msg(&format!("will/{round}"), [0; 1000]).retain()));
            sim.attempt(hello("b").will(msg("$bad", "x")));
            (0..5).for_each(|_| client.send_publish(&msg("t", [0; 1000]).qos(2).dup(), 7));
            (0..5).for_each(|number| _ = client.publish(msg(&format!("new/{round}/{number}"), "x")));
            client.send_bytes(&[0x30, 0x7f, 0]);
            most = most.max(sim.resource_usage().memory);
        }
        assert!(most < 110_000, "{most}");
        sim.restart(Stop::Kill, 0);
        sim.advance(25.0 * 3600.0);
        assert_eq!(sim.resource_usage(), Default::default());
        assert_eq!(sim.world().host.memory.used(), 0);
    });
}

#[test]
fn a_message_that_many_queues_share_is_charged_to_memory_once() {
    run(&[V5], &Plan::SERVERLESS, |sim| {
        let stuck = sim.connect(hello("stuck").window(1));
        (0..200).for_each(|group| stuck.subscribe(&format!("$share/g{group}/t"), 1));
        sim.send_all([msg("t", "small").qos(1), msg("t", vec![0; 3 << 20]).qos(1)]);
        assert!((3 << 20..4 << 20).contains(&sim.resource_usage().memory), "{:?}", sim.resource_usage());
    });
}

#[test]
fn jobs_that_are_never_acknowledged_cannot_fill_the_memory() {
    run(&[V5], &Plan { max_storage: 1 << 20, max_packet_size: 2 << 20, ..Plan::UNLIMITED }, |sim| {
        let (hoarder, publisher) = (sim.client(), sim.client());
        (0..17).for_each(|group| hoarder.subscribe(&format!("$share/g/{group}"), 1));
        let job = |group: usize| msg(&group.to_string(), vec![0; 1 << 20]).qos(1);
        let taken = (0..16).filter(|&group| publisher.publish(job(group)).unwrap().code() == 0).count();
        assert!(taken >= 15, "{taken}");
        publisher.is_over_quota(job(16), "max_storage");
        assert_eq!(hoarder.drain().len(), taken);
        assert_eq!(publisher.publish(job(16)).unwrap().code(), 0);
    });
}

#[test]
fn one_stored_message_is_not_read_back_for_all_its_queues_at_once() {
    run(&[V5], &Plan { max_storage: 2 << 20, max_packet_size: 2 << 20, ..Plan::UNLIMITED }, |sim| {
        let member = sim.connect(hello("member").lasting());
        (0..40).for_each(|group| member.subscribe(&format!("$share/g{group}/t"), 1));
        member.disconnect();
        sim.send_all([msg("t", vec![0; 1 << 20]).qos(1)]);
        let member = sim.resume(hello("member"));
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
        sim.absentee("away", "t", 1);
        let (present, publisher) =
            (["a", "b", "c"].map(|id| sim.connect(hello(id).lasting()).subscribed("t", 1)), sim.client());
        let is_taken = |_: &usize| {
            present.iter().for_each(|client| _ = client.drain());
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
        let (greedy, filters) = (sim.connect(hello("greedy").lasting()), Vec::from_iter((0..32).map(filter)));
        greedy.subscribe_all(&Vec::from_iter(filters.iter().map(|text| (&**text, 1))), None);
        assert!(sim.resource_usage().storage < 150_000, "{:?}", sim.resource_usage());
        sim.attempt(hello("w").will(msg("t", [0; 5000]))).is_refused_for(0x97, 3, "max_storage");
        sim.connect(hello("w").will(msg("t", "small")));
        let early = greedy.drain().len();
        assert!((10..15).contains(&early), "{early}");
        sim.set_plan(Plan::UNLIMITED);
        sim.advance(61.0);
        assert_eq!(early + greedy.drain().len(), 32);
    });
}
