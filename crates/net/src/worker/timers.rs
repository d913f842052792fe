//! A worker's deadlines.

use std::collections::BTreeSet;
use std::time::Duration;

use weirmq_engine::Time;

use super::tokens::TaskId;

#[derive(Default)]
pub(super) struct Timers(BTreeSet<(Time, Timer)>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    /// The deadline of the unattached connection with this token.
    Connection(u32),
    /// The next deadline of this task's shard.
    Shard(TaskId),
    /// A task that was suspended for overrunning its turns may run again.
    ResumeTask(TaskId),
    ResumeAccepting,
    /// A worker that is stopping drops the connections that remain.
    StopDeadline,
}

impl Timers {
    pub fn insert(&mut self, deadline: Time, timer: Timer) {
        self.0.insert((deadline, timer));
    }

    pub fn cancel(&mut self, deadline: Time, timer: Timer) {
        self.0.remove(&(deadline, timer));
    }

    #[inline]
    pub fn time_until_next(&self, now: Time) -> Option<Duration> {
        self.0.first().map(|(deadline, _)| deadline.until(now))
    }

    #[inline]
    pub fn pop_expired(&mut self, now: Time) -> Option<Timer> {
        let &(deadline, timer) = self.0.first()?;
        if deadline > now {
            return None;
        }
        self.0.pop_first();
        Some(timer)
    }
}
