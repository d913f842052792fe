//! Backlogs on disk, and getting the space back.

use weirmq_store::MIN_DISK_BYTES;

use crate::prelude::*;

/// A log with next to nothing in it.
const EMPTY_BYTES: u64 = 16 << 10;

/// So that one queue can fill the disk.
pub const NO_QUEUE_LIMIT: Plan = Plan { max_queued_bytes: Some(u64::MAX), ..Plan::UNLIMITED };

fn log_bytes(sim: &Sim) -> u64 {
    sim.server().disk.size("log/")
}

fn padded(count: usize, bytes: usize) -> Vec<String> {
    (0..count).map(|number| format!("{number} {}", "x".repeat(bytes))).collect()
}

#[track_caller]
fn expect_space_freed(sim: &Sim) {
    for _ in 0..3 {
        sim.advance(1.0);
    }
    assert!(log_bytes(sim) < EMPTY_BYTES, "{} bytes are left", log_bytes(sim));
}

#[test]
fn the_backlog_of_a_transient_session_or_group_spills_and_comes_back_in_order() {
    for filter in ["t", "$share/g/t"] {
        on_v5(|sim| {
            let slow = sim.connect(request("slow").window(2)).subscribed(filter, 1);
            let payloads = padded(600, 10_000);
            sim.send("t", 1, &payloads[..100]);
            assert!(log_bytes(sim) < EMPTY_BYTES, "a short backlog stays in memory");
            sim.send("t", 1, &payloads[100..]);
            assert!(log_bytes(sim) > 3 << 20);
            slow.receives(&payloads);
            expect_space_freed(sim);
            sim.send("t", 1, &payloads[..100]);
            assert!(log_bytes(sim) < EMPTY_BYTES, "it has stopped spilling");
            slow.receives(&payloads[..100]);
        });
    }
}

#[test]
fn a_payload_is_stored_once_however_many_wait_for_it() {
    on_v5(|sim| {
        for number in 0..50 {
            sim.offline_session(&format!("a{number}"), "t", 1);
        }
        let payloads = padded(10, 100_000);
        sim.send("t", 1, &payloads);
        assert!(log_bytes(sim) < 1_100_000);
        for number in 0..50 {
            sim.resume(request(&format!("a{number}"))).receives(&payloads);
            sim.advance(1.0);
            assert!(log_bytes(sim) < 2_200_000, "compaction does not multiply it either");
        }
        expect_space_freed(sim);
    });
}

#[test]
fn space_comes_back_after_draining_expiry_and_deletion() {
    let ways: [fn(&Sim); 4] = [
        |sim| {
            sim.resume(request("a")).drain();
        },
        |sim| sim.advance(101.0),
        |sim| {
            sim.connect(request("a"));
        },
        |sim| {
            sim.connect(request("a").resume().expiry(1)).drop_connection();
            sim.advance(2.0);
        },
    ];
    for way in ways {
        on_v5(|sim| {
            sim.offline_session("a", "t", 1);
            sim.send_all(padded(1500, 500).iter().map(|text| msg("t", text).qos(1).expiry(100)));
            sim.advance(2.0);
            assert!(log_bytes(sim) > 750_000);
            way(sim);
            expect_space_freed(sim);
            assert_eq!(sim.ledger().pending, 0);
        });
    }
}

#[test]
fn an_abandoned_session_does_not_pin_the_log_while_traffic_flows() {
    on_v5(|sim| {
        sim.offline_session("abandoned", "old", 1);
        sim.send("old", 1, &numbered(3));
        let reader = sim.connect(request("reader").persistent()).subscribed("t", 1);
        let payloads = padded(50, 1000);
        for _ in 0..100 {
            sim.send("t", 1, &payloads);
            reader.receives(&payloads);
            assert!(log_bytes(sim) < 500_000);
        }
        sim.restart(Stop::PowerCut, 1);
        sim.resume(request("abandoned")).receives(&numbered(3));
    });
}

#[test]
fn a_queue_on_disk_drops_its_oldest_at_the_limit() {
    run(
        &[V5],
        &Plan { max_queued_messages: 10, queue_full: QueueFull::DropOldest, ..Plan::UNLIMITED },
        |sim| {
            sim.offline_session("a", "t", 1);
            sim.send("t", 1, &numbered(30));
            assert_eq!(sim.dropped(DropReason::QueueFull), 20);
            sim.restart(Stop::Shutdown, 1);
            sim.resume(request("a")).receives(&numbered(30)[20..]);
        },
    );
}

/// 3.1.1 [MQTT-4.8.0-2]
#[test]
fn a_full_disk_refuses_persistent_publishes_and_is_emptied_by_draining() {
    for is_by_setting in [true, false] {
        run(&[V5], &NO_QUEUE_LIMIT, |sim| {
            if is_by_setting {
                sim.server().options.max_disk = Some(MIN_DISK_BYTES);
            } else {
                sim.server().disk.set_faults(Faults { capacity: Some(MIN_DISK_BYTES), ..Faults::default() });
            }
            sim.restart(Stop::Shutdown, 0);
            sim.offline_session("a", "t", 1);
            let writer = sim.client();
            let payloads = padded(3000, 4000);
            let answer = |text: &String| writer.publish(msg("t", text).qos(1)).unwrap();
            let kept = payloads.iter().position(|text| answer(text).code() == 0x97).unwrap();
            assert!(kept > 1200 && sim.server().disk.size("") <= MIN_DISK_BYTES, "{kept}");
            assert!(answer(&payloads[0]).string(Property::ReasonString).unwrap().contains("max_disk"));
            let old = sim.connect(request("old").version(V3_1_1));
            old.send_publish(&msg("t", &payloads[0]).qos(1), 1);
            assert!(old.is_closed() && old.packets().is_empty());
            let live = sim.subscriber("live", 1);
            sim.send("live", 1, &["m1"]);
            live.receives(&["m1"]);

            sim.restart(Stop::PowerCut, 1);
            sim.resume(request("a").window(50)).receives(&payloads[..kept]);
            expect_space_freed(sim);
            assert_eq!(sim.client().publish(msg("t", &payloads[0]).qos(1)).unwrap().code(), 0);
        });
    }
}

#[test]
fn a_disk_that_something_else_has_filled_is_emptied_with_the_reserve() {
    on_v5(|sim| {
        sim.offline_session("a", "t", 1);
        let payloads = padded(1000, 1000);
        sim.send("t", 1, &payloads);
        let capacity = Some(sim.server().disk.size(""));
        sim.server().disk.set_faults(Faults { capacity, ..Faults::default() });
        sim.advance(2.0);
        assert_eq!(sim.client().publish(msg("t", "more").qos(1)).unwrap().code(), 0x97);
        sim.resume(request("a")).receives(&payloads);
        expect_space_freed(sim);
        assert_eq!(sim.client().publish(msg("t", "more").qos(1)).unwrap().code(), 0);
    });
}

#[test]
fn with_no_space_at_all_answers_wait_until_there_is_some() {
    on_v5(|sim| {
        let client = sim.connect(request("a").persistent());
        client.step_manually();
        client.send_subscribe(&[("t", 1)], None);
        let home = sim.broker().worker_of("a");
        sim.server().step(home);
        sim.server().disk.set_faults(Faults { capacity: Some(0), ..Faults::default() });
        sim.advance(5.0);
        client.expect_nothing();
        assert!(sim.server().store().stats().is_stalled);
        sim.try_connect(request("b").persistent()).expect_refused_for(0x89, 3, "disk");
        sim.server().disk.set_faults(Faults::default());
        sim.advance(1.0);
        client.expect(SubAck);
    });
}
