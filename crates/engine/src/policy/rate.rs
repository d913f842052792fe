//! Rates that slow a sender down instead of refusing it.

use std::time::Duration;

use crate::types::Time;

const NANOS_PER_MS: u64 = 1_000_000;

/// A number of events in a period. A whole period's worth may come at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    count: u64,
    period_nanos: u64,
}

/// Books a time for each event, so that senders that have to wait are served in the order in which they came.
/// This is the generic cell rate algorithm.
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
    pub fn next_allowed(mut self, rate: Rate, now: Time) -> Time {
        self.book(rate, now)
    }

    /// Books an event, and returns the time at which it may happen.
    pub fn book(&mut self, rate: Rate, now: Time) -> Time {
        self.earned_at = self.earned_at.max(now.0 * NANOS_PER_MS) + rate.period_nanos / rate.count;
        Time(self.earned_at.saturating_sub(rate.period_nanos).div_ceil(NANOS_PER_MS))
    }

    /// Cancels one booking.
    pub fn refund(&mut self, rate: Rate) {
        self.earned_at = self.earned_at.saturating_sub(rate.period_nanos / rate.count);
    }

    /// Whether no past event counts against it any more.
    pub fn is_clear(self, now: Time) -> bool {
        self.earned_at <= now.0 * NANOS_PER_MS
    }
}

/// The rate state of one connection, on a plan that limits publishing.
#[derive(Default)]
pub(crate) struct Throttle {
    /// For `client_messages_per_second`.
    schedule: Schedule,
    /// Set while a publish that has been counted waits. It may not go before this time.
    not_before: Option<Time>,
}

impl Throttle {
    /// Counts a publish against the client's own rate, and returns when it may go.
    pub fn book(&mut self, per_second: u64, now: Time) -> Time {
        self.schedule.book(Rate::per_second(per_second), now)
    }

    pub fn not_before(&self) -> Option<Time> {
        self.not_before
    }

    pub fn set_not_before(&mut self, not_before: Time) {
        self.not_before = Some(not_before);
    }

    pub fn take_not_before(&mut self) -> Option<Time> {
        self.not_before.take()
    }
}
