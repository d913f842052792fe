//! Rates that slow a sender down instead of refusing it.

use std::time::Duration;

use crate::Time;

const NANOS_PER_MS: u64 = 1_000_000;

/// So many events in a period, with one period's worth allowed at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    count: u64,
    period_nanos: u64,
}

/// Books a turn for each event, so that those who have to wait are served in the order of their coming.
#[derive(Clone, Copy, Debug, Default)]
pub struct Schedule {
    /// When all that is booked will have been earned, in nanoseconds of [`Time`].
    earned_at: u64,
}

impl Rate {
    /// A `count` of `u64::MAX` is no limit.
    pub fn new(count: u64, period: Duration) -> Self {
        Self { count: count.max(1), period_nanos: period.as_nanos() as u64 }
    }

    pub(crate) fn per_second(count: u64) -> Self {
        Self::new(count, Duration::from_secs(1))
    }
}

impl Schedule {
    /// When the next event may happen. It is no later than `now` if it need not wait.
    pub fn next_turn(mut self, rate: Rate, now: Time) -> Time {
        self.book(rate, now)
    }

    /// Takes the next turn, and says when it is.
    pub fn book(&mut self, rate: Rate, now: Time) -> Time {
        self.earned_at = self.earned_at.max(now.0 * NANOS_PER_MS) + rate.period_nanos / rate.count;
        Time(self.earned_at.saturating_sub(rate.period_nanos).div_ceil(NANOS_PER_MS))
    }

    /// Gives back a turn.
    pub fn refund(&mut self, rate: Rate) {
        self.earned_at = self.earned_at.saturating_sub(rate.period_nanos / rate.count);
    }

    /// Whether it is as good as new.
    pub fn is_clear(self, now: Time) -> bool {
        self.earned_at <= now.0 * NANOS_PER_MS
    }
}

/// What a connection needs on a plan that limits its publishing.
#[derive(Default)]
pub(crate) struct Throttle {
    pub schedule: Schedule,
    /// Set while a publish that has been counted waits. It may not go before this time.
    pub turn: Option<Time>,
}
