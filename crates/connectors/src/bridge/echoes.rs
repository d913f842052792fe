//! Knowing the bridge's own messages when a far broker without No Local sends them back.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use hashbrown::HashMap;

/// A message is remembered for at least this long, and at most twice as long.
const PERIOD: Duration = Duration::from_secs(30);
const MAX_PER_PERIOD: usize = 50_000;

pub(super) struct Echoes {
    hasher: RandomState,
    /// For this period and the one before: how many of each message are expected, by its hash.
    expected: [HashMap<u64, u32>; 2],
    period_began: Instant,
}

impl Echoes {
    pub fn new() -> Self {
        Self { hasher: RandomState::new(), expected: Default::default(), period_began: Instant::now() }
    }

    pub fn expect(&mut self, topic: &str, payload: &[u8]) {
        self.forget_old();
        *self.expected[0].entry(self.hasher.hash_one((topic, payload))).or_default() += 1;
    }

    /// Whether such a message was expected. It no longer is.
    pub fn take(&mut self, topic: &str, payload: &[u8]) -> bool {
        self.forget_old();
        let hash = self.hasher.hash_one((topic, payload));
        let mut counts = self.expected.iter_mut().rev().filter_map(|period| period.get_mut(&hash));
        counts.find(|count| **count > 0).map(|count| *count -= 1).is_some()
    }

    fn forget_old(&mut self) {
        let age = self.period_began.elapsed();
        if age >= PERIOD || self.expected[0].len() >= MAX_PER_PERIOD {
            let last = std::mem::take(&mut self.expected[0]);
            self.expected[1] = if age < 2 * PERIOD { last } else { HashMap::new() };
            self.period_began = Instant::now();
        }
    }
}
