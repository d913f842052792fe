//! Rate limits for any number of keys.

use std::hash::Hash;
use std::time::Duration;

use hashbrown::HashMap;
use weirmq_engine::{Rate, Schedule, Time};

/// Allows each key `count` events in a period, which by default is a minute. Keys that have their whole
/// allowance again are forgotten.
pub struct KeyedRates<K> {
    schedules: HashMap<K, Schedule>,
    /// The number of keys at which those are next removed.
    sweep_at: usize,
    period: Duration,
}

impl<K> Default for KeyedRates<K> {
    fn default() -> Self {
        Self::with_period(Duration::from_secs(60))
    }
}

impl<K> KeyedRates<K> {
    pub fn with_period(period: Duration) -> Self {
        Self { schedules: HashMap::default(), sweep_at: 0, period }
    }
}

impl<K: Hash + Eq> KeyedRates<K> {
    pub fn get(&self, key: &K) -> Schedule {
        self.schedules.get(key).copied().unwrap_or_default()
    }

    /// Reserves this key's next event and returns its time, unless that would be after `latest`.
    pub fn book(&mut self, key: K, count: u64, now: Time, latest: Time) -> Option<Time> {
        let rate = Rate::new(count, self.period);
        if self.get(&key).next_allowed(rate, now) > latest {
            return None;
        }
        if self.schedules.len() >= self.sweep_at {
            self.schedules.retain(|_, schedule| !schedule.is_clear(now));
            self.sweep_at = (2 * self.schedules.len()).max(1024);
            self.schedules.shrink_to(self.sweep_at);
        }
        Some(self.schedules.entry(key).or_default().book(rate, now))
    }

    /// Whether this key has used up its allowance for now.
    pub fn is_exhausted(&self, key: &K, count: u64, now: Time) -> bool {
        self.get(key).next_allowed(Rate::new(count, self.period), now) > now
    }

    /// Gives back one event that this key has reserved.
    pub fn refund(&mut self, key: &K, count: u64) {
        if let Some(schedule) = self.schedules.get_mut(key) {
            schedule.refund(Rate::new(count, self.period));
        }
    }

    #[cfg(test)]
    pub(super) fn key_count(&self) -> usize {
        self.schedules.len()
    }
}
