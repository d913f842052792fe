//! The seeded simulation. `SEEDS=7..8` repeats one run, and a wider range searches further.

use std::ops::Range;
use std::panic::catch_unwind;

use weirmq_sim::{Stop, simulate, simulate_with_costly_brokers};
use weirmq_store::Durability;

fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("SEEDS") else { return usual };
    let (first, end) = text.split_once("..").expect("write SEEDS like 0..1000");
    first.parse().unwrap()..end.parse().unwrap()
}

fn search(seeds: Range<u64>, durability: Durability, stops: &[Stop]) {
    for seed in seeds {
        let arrivals = catch_unwind(|| simulate(seed, durability, stops));
        let arrivals = arrivals.unwrap_or_else(|_| panic!("repeat this with SEEDS={seed}..{}", seed + 1));
        assert!(arrivals > 100, "seed {seed} tests too little: {arrivals} messages arrived");
    }
}

#[test]
fn the_guarantees_hold_through_kills_and_power_cuts() {
    search(seeds(0..48), Durability::Fsync, &[Stop::Shutdown, Stop::Kill, Stop::PowerCut, Stop::PowerCut]);
}

#[test]
fn without_syncs_the_guarantees_hold_through_kills() {
    search(seeds(100..108), Durability::Os, &[Stop::Kill]);
}

#[test]
fn the_guarantees_hold_beside_costly_brokers_on_a_disk_that_fills() {
    let mut full_disks = 0;
    for seed in seeds(200..208) {
        let outcome = catch_unwind(|| simulate_with_costly_brokers(seed));
        let (arrivals, has_been_full) =
            outcome.unwrap_or_else(|_| panic!("repeat this with SEEDS={seed}..{}", seed + 1));
        assert!(arrivals > 50, "seed {seed} tests too little: {arrivals} messages arrived");
        full_disks += usize::from(has_been_full);
    }
    assert!(full_disks > 0, "the disk never filled");
}

/// `os` is the same code with the sync before each acknowledgement removed.
#[test]
fn the_simulation_catches_a_removed_sync() {
    let failures =
        (0..5).filter_map(|seed| catch_unwind(|| simulate(seed, Durability::Os, &[Stop::PowerCut])).err());
    let messages: Vec<_> = failures.map(|failure| *failure.downcast::<String>().unwrap()).collect();
    assert!(messages.iter().any(|message| message.starts_with("acknowledged and lost")), "{messages:?}");
}
