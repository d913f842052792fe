//! Each queue's share of its broker's storage.

use crate::prelude::*;

const SMALL: Plan = Plan { max_storage: 1 << 20, ..Plan::UNLIMITED };

fn large(topic: &str) -> MessageBuilder {
    msg(topic, [7; 10_000]).qos(1)
}

/// How many the broker takes before it refuses one.
fn fill(publisher: &Client, topic: &str) -> usize {
    (0..1000).take_while(|_| publisher.publish(large(topic)).unwrap().code() == 0).count()
}

#[test]
fn only_the_sandbox_drops_what_it_has_acknowledged() {
    for (name, plan) in Plan::BUILT_IN {
        let messages_per_second = u64::MAX;
        let client_messages_per_second = u64::MAX;
        let sim = Sim::new(V5, 1, Plan { messages_per_second, client_messages_per_second, ..plan });
        sim.offline_session("away", "t", 1);
        sim.send("t", 1, &numbered(12_000));
        assert_eq!(sim.resume(request("away")).drain().len(), if name == "sandbox" { 1000 } else { 12_000 });
    }
}

#[test]
fn a_full_persistent_queue_is_named_and_refuses_only_its_own_topics() {
    for (filter, name) in [("t", r#"client "away""#), ("$share/g/t", r#"shared group "$share/g/t""#)] {
        run(&[V5], &SMALL, |sim| {
            sim.offline_session("away", filter, 1);
            sim.offline_session("other", "u", 1);
            let kept = fill(&sim.client(), "t");
            assert_eq!(kept, 52);
            assert!(sim.broker().fullest_queue() > 0.98);
            sim.restart(Stop::Kill, 0);
            for words in [name, "max_queued_bytes"] {
                sim.client().expect_over_quota(large("t"), words);
            }
            sim.connect(request("old").version(V3_1_1)).expect_over_quota(large("t"), "");
            assert!(fill(&sim.client(), "u") >= 40);
            assert_eq!(sim.resume(request("away")).drain().len(), kept);
            assert_eq!(sim.client().publish(large("t")).unwrap().code(), 0);
            assert_eq!(sim.ledger().drops.total(), 0);
        });
    }
}

#[test]
fn the_share_holds_for_a_burst_that_the_store_has_yet_to_see() {
    run(&[V5], &SMALL, |sim| {
        sim.offline_session("away", "t", 1);
        let publishers = [(); 4].map(|()| sim.client());
        sim.server().is_store_frozen = true;
        for publisher in &publishers {
            for id in 1..=40 {
                publisher.send_publish(&large("t"), id);
            }
        }
        sim.server().is_store_frozen = false;
        sim.advance(1.0);
        let codes = Vec::from_iter(publishers.iter().flat_map(Client::packets).map(|ack| ack.code()));
        assert_eq!((codes.len(), codes.iter().filter(|&&code| code == 0).count()), (160, 52));
    });
}

#[test]
fn an_empty_queue_takes_a_message_that_is_larger_than_its_share() {
    run(&[V5], &Plan { max_queued_bytes: Some(1000), ..Plan::UNLIMITED }, |sim| {
        sim.offline_session("away", "t", 1);
        assert_eq!(fill(&sim.client(), "t"), 1);
    });
}

#[test]
fn a_stalled_subscriber_that_is_not_persistent_is_disconnected_and_its_publishers_carry_on() {
    for filter in ["t", "$share/g/t"] {
        run(&[V5, V3_1_1], &SMALL, |sim| {
            let stuck = sim.connect(request("stuck").window(1)).subscribed(filter, 1);
            let healthy = sim.connect(request("healthy").persistent()).subscribed("t", 1);
            let publisher = sim.client();
            for _ in 0..300 {
                assert_eq!(publisher.publish(large("t")).unwrap().code(), 0);
                assert_eq!(healthy.drain().len(), 1);
            }
            stuck.expect_closed_with(0x97);
            assert!(sim.resource_usage().storage < 1000);
        });
    }
}

#[test]
fn many_stalled_subscribers_leave_room_for_a_persistent_one() {
    run(&[V5], &SMALL, |sim| {
        let stuck = Vec::from_iter(
            (0..8).map(|n| sim.connect(request(&format!("s{n}")).window(1)).subscribed("t", 1)),
        );
        let healthy = sim.connect(request("healthy").persistent()).subscribed("t", 1);
        let publisher = sim.client();
        for _ in 0..300 {
            assert_eq!(publisher.publish(large("t")).unwrap().code(), 0);
            assert_eq!(healthy.drain().len(), 1);
        }
        for client in &stuck {
            client.expect_closed_with(0x97);
        }
    });
}

#[test]
fn drop_oldest_keeps_a_queue_to_its_share() {
    run(&[V5], &Plan { queue_full: QueueFull::DropOldest, ..SMALL }, |sim| {
        sim.offline_session("away", "t", 1);
        assert_eq!(fill(&sim.client(), "t"), 1000);
        let left = sim.resume(request("away")).drain().len();
        assert!((50..=52).contains(&left), "{left}");
    });
}

#[test]
fn drop_oldest_drops_nothing_after_a_restart_that_fitted_before_it() {
    run(&[V5], &Plan { queue_full: QueueFull::DropOldest, ..SMALL }, |sim| {
        let slow = sim.connect(request("slow").persistent().window(30)).subscribed("t", 1);
        sim.send_all((0..70).map(|_| large("t")));
        assert_eq!(slow.unacked().len(), 30);
        sim.restart(Stop::Kill, 1);
        sim.send_all([large("t")]);
        assert_eq!(sim.resume(request("slow")).drain().len(), 71);
    });
}

#[test]
fn several_abandoned_sessions_leave_room_for_a_healthy_one() {
    run(&[V5], &SMALL, |sim| {
        for id in ["a", "b", "c"] {
            sim.offline_session(id, "t", 1);
        }
        let healthy = sim.connect(request("healthy").persistent()).subscribed("u", 1);
        let publisher = sim.client();
        assert!(fill(&publisher, "t") >= 30);
        publisher.expect_over_quota(large("t"), "the queue of the client");
        for _ in 0..200 {
            assert_eq!(publisher.publish(large("u")).unwrap().code(), 0);
            assert_eq!(healthy.drain().len(), 1);
        }
    });
}

#[test]
fn a_will_passes_over_a_full_queue_and_reaches_the_others() {
    for plan in [Plan { max_queued_messages: 4, ..SMALL }, Plan { max_queued_bytes: Some(41_000), ..SMALL }] {
        run(&[V5], &plan, |sim| {
            sim.offline_session("away", "#", 1);
            assert_eq!(fill(&sim.client(), "t"), 4);
            let healthy = sim.connect(request("healthy").persistent()).subscribed("status", 1);
            for _ in 0..5 {
                sim.connect(request("device").will(large("status").retain())).drop_connection();
                assert_eq!(healthy.drain().len(), 1);
            }
            let kept = sim.resume(request("away")).drain().len() as u64;
            assert!((5..=6).contains(&kept) && sim.dropped(DropReason::QueueFull) == 9 - kept, "{kept}");
            assert_eq!(sim.resource_usage().retained, 1);
        });
    }
}
