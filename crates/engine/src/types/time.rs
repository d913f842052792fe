//! The engine's time and deadlines.

use std::collections::BTreeSet;
use std::ops::Add;
use std::time::Duration;

/// Milliseconds on a clock that never goes back, even across restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Time(pub u64);

impl Time {
    pub const NEVER: Self = Self(u64::MAX);

    /// How long it is from `now` until this time; zero if it has passed.
    pub fn until(self, now: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(now.0))
    }

    pub(crate) fn plus_seconds(self, seconds: u32) -> Self {
        self + Duration::from_secs(seconds.into())
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)))
    }
}

/// Deadlines are rounded up to this many milliseconds, so that neighbours share one wake-up.
const TICK_MS: u64 = 20;

/// Whose deadline it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TimerKey {
    Session(u32),
    Group(u32),
    Orphan(u32),
    Retained,
    Archive,
    RecentTopics,
}

/// An owner's entry in [`Timers`].
#[derive(Debug)]
pub(crate) struct TimerHandle(Time);

impl TimerHandle {
    pub const OFF: Self = Self(Time::NEVER);
}

/// At most one deadline for each owner.
///
/// An alarm is only ever moved earlier. When it rings, its owner works out what is due and sets it
/// again, so traffic that postpones a keep alive never touches this set.
#[derive(Default)]
pub(crate) struct Timers(BTreeSet<(Time, TimerKey)>);

impl Timers {
    #[inline]
    pub fn schedule_by(&mut self, alarm: &mut TimerHandle, owner: TimerKey, deadline: Time) {
        let deadline = Time(deadline.0.checked_next_multiple_of(TICK_MS).unwrap_or(u64::MAX));
        if deadline < alarm.0 {
            self.cancel(alarm, owner);
            self.0.insert((deadline, owner));
            alarm.0 = deadline;
        }
    }

    pub fn cancel(&mut self, alarm: &mut TimerHandle, owner: TimerKey) {
        self.0.remove(&(alarm.0, owner));
        *alarm = TimerHandle::OFF;
    }

    pub fn next_deadline(&self) -> Time {
        self.0.first().map_or(Time::NEVER, |&(deadline, _)| deadline)
    }

    /// An owner whose alarm is ringing. It keeps ringing until it is cancelled.
    pub fn ringing(&self, now: Time) -> Option<TimerKey> {
        self.0.first().filter(|(deadline, _)| *deadline <= now).map(|&(_, owner)| owner)
    }
}
