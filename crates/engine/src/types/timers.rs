//! A shard's deadlines.

use std::collections::BTreeSet;

use super::Time;

/// Deadlines are rounded up to this many milliseconds, so that close ones share a wake-up.
const TICK_MS: u64 = 20;

/// What a timer belongs to. The numbers are slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TimerKey {
    Session(u32),
    Group(u32),
    OrphanedWill(u32),
    Retained,
    Archive,
    RecentTopics,
}

/// Remembers the deadline that [`Timers`] has for one key.
#[derive(Debug)]
pub(crate) struct TimerHandle(Time);

impl TimerHandle {
    pub const OFF: Self = Self(Time::NEVER);
}

/// At most one deadline for each key.
///
/// A timer is only ever moved earlier. When it fires, its owner works out what is due and schedules it
/// again. So traffic, which only postpones a keep alive, never touches this set.
#[derive(Default)]
pub(crate) struct Timers(BTreeSet<(Time, TimerKey)>);

impl Timers {
    /// Makes the timer fire at `deadline`, unless it will fire sooner.
    #[inline]
    pub fn schedule_by(&mut self, timer: &mut TimerHandle, key: TimerKey, deadline: Time) {
        let deadline = Time(deadline.0.checked_next_multiple_of(TICK_MS).unwrap_or(u64::MAX));
        if deadline < timer.0 {
            self.cancel(timer, key);
            self.0.insert((deadline, key));
            timer.0 = deadline;
        }
    }

    pub fn cancel(&mut self, timer: &mut TimerHandle, key: TimerKey) {
        let was_scheduled = self.0.remove(&(timer.0, key));
        debug_assert_eq!(was_scheduled, timer.0 != Time::NEVER, "a handle belongs to one key");
        *timer = TimerHandle::OFF;
    }

    pub fn next_deadline(&self) -> Time {
        self.0.first().map_or(Time::NEVER, |&(deadline, _)| deadline)
    }

    /// A timer whose deadline has passed. It stays due until it is cancelled.
    pub fn first_due(&self, now: Time) -> Option<TimerKey> {
        self.0.first().filter(|(deadline, _)| *deadline <= now).map(|&(_, key)| key)
    }
}
