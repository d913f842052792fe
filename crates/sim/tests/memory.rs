//! The memory gauge, against what the allocator has really handed out.

use std::alloc::System;

use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use weirmq_codec::Property;
use weirmq_engine::Plan;
use weirmq_sim::{Client, Sim, Stop, V5, msg, request};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// What an empty server holds, which no gauge counts.
const UNCOUNTED_BYTES: f64 = 1.5e6;
/// The bound on the store's cache of its index, and on its changes since the last checkpoint.
const INDEX_CACHE_BYTES: f64 = 17e6;
/// The workload that fills that cache. It is large enough that growth beyond it would show.
const FILLS_INDEX_CACHE: &str = "messages in flight";

type Workload = fn(&Sim);

const WORKLOADS: [(&str, Workload); 12] = [
    ("offline sessions", |sim| {
        for n in 0..32_000 {
            sim.offline_session(&format!("device-{n}"), &format!("d/{n}/set"), 1);
        }
    }),
    ("connections with wills", |sim| {
        for n in 0..5000 {
            sim.connect(request(&format!("device-{n}")).will(msg("gone", [0; 1000])));
        }
    }),
    ("deep filters", |sim| {
        subscribe(&sim.client(), (0..2000).map(|n| format!("{n}{}", "/+/level".repeat(40))))
    }),
    ("persistent subscriptions", |sim| {
        subscribe(
            &sim.connect(request("a").persistent()),
            (0..30_000).map(|n| format!("site/{}/device/{n}", n % 100)),
        );
    }),
    ("shared groups", |sim| subscribe(&sim.client(), (0..5000).map(|n| format!("$share/g{n}/t")))),
    ("retained messages", |sim| {
        sim.send_all((0..20_000).map(|n| msg(&format!("state/{n}"), [0; 200]).retain()))
    }),
    ("unfinished packets", |sim| {
        for _ in 0..10 {
            sim.client().send_bytes(&msg("t", vec![0; 2 << 20]).to_bytes(V5, 0)[..1 << 20]);
        }
    }),
    ("topic aliases", |sim| {
        for client in (0..10).map(|_| sim.client()) {
            let topic = |alias: u32| format!("{alias}{}", "x".repeat(20_000));
            for alias in 1..=64 {
                client.publish(msg(&topic(alias), "").with(Property::TopicAlias, alias));
            }
        }
    }),
    ("stalled subscribers", |sim| {
        for n in 0..10 {
            sim.subscriber(&format!("t/{n}"), 0).stall(true);
        }
        sim.send_all((0..30_000).map(|n| msg(&format!("t/{}", n % 10), [0; 300])));
    }),
    ("queues behind a full window", |sim| {
        for n in 0..20 {
            sim.connect(request(&format!("c{n}")).window(1)).subscribed("t", 1);
        }
        sim.send_all((0..5000).map(|_| msg("t", "x").qos(1)));
    }),
    ("messages in flight", |sim| {
        for n in 0..80 {
            sim.connect(request(&format!("c{n}")).persistent()).subscribed("t", 1);
        }
        sim.send_all((0..5000).map(|_| msg("t", "x").qos(1)));
    }),
    ("histories", |sim| {
        for n in 0..20_000 {
            sim.try_connect(request(&format!("stranger-{n}")).credential(7));
        }
    }),
];

fn subscribe(client: &Client, filters: impl Iterator<Item = String>) {
    for some in Vec::from_iter(filters).chunks(1000) {
        client.subscribe_all(&Vec::from_iter(some.iter().map(|filter| (&**filter, 1))), None);
    }
}

fn allocated() -> f64 {
    let stats = ALLOCATOR.stats();
    stats.bytes_allocated as f64 - stats.bytes_deallocated as f64
}

/// The server's own allocations are what killing it frees. The simulated disk and sockets stay.
fn gauge_and_allocations(sim: &Sim) -> (f64, f64) {
    sim.advance(2.0);
    let gauge = sim.server().partition.memory.used() as f64;
    let before = allocated();
    sim.stop(Stop::Kill);
    (gauge, before - allocated())
}

/// It is one test, because all threads share the allocator.
#[test]
fn the_gauge_follows_real_allocations_also_after_a_restart() {
    let mut misses = Vec::new();
    for (name, workload) in WORKLOADS {
        let sim = Sim::new(V5, 2, Plan::UNLIMITED);
        workload(&sim);
        let running = gauge_and_allocations(&sim);
        assert!(running.1 > 2.0 * UNCOUNTED_BYTES, "{name} takes too little to tell: {running:?}");
        let uncounted = if name == FILLS_INDEX_CACHE { INDEX_CACHE_BYTES } else { UNCOUNTED_BYTES };
        sim.server().start(2).unwrap();
        for (when, (gauge, real)) in [("running", running), ("restarted", gauge_and_allocations(&sim))] {
            let line = format!("{name}, {when}: the gauge shows {gauge} of {real} bytes");
            println!("{line}");
            if real > 1.1 * gauge + uncounted || gauge > 1.5 * real {
                misses.push(line);
            }
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}
