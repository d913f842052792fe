//! A broker whose turns overrun their slice is suspended for a time in proportion to the overrun.
//!
//! The engine keeps its steps short, but a few cannot be divided, such as copying one large message.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use weirmq_engine::Time;

use crate::worker::tokens::TaskId;

/// A turn overruns by what it takes beyond this.
pub(in crate::worker) const LONG_TURN: Duration = Duration::from_micros(750);
/// What a broker may overrun by before it is first suspended, so that a rare large message costs it nothing.
const ALLOWANCE: Duration = Duration::from_millis(10);
/// A broker whose plan has a rate limit is suspended for this many times its overrun, so that it holds up the
/// others for less than 1% of the time. For a broker without such a limit, the factor is 1.
const RATE_LIMITED_FACTOR: u32 = 125;
const MAX_SUSPENSION: Duration = Duration::from_secs(1);
/// How long another broker's turn, or a long turn, is remembered.
const REMEMBER_FOR: Duration = Duration::from_secs(30);

/// Tracks whether several brokers are competing for a worker.
#[derive(Default)]
pub(super) struct Contention {
    last_task: Option<TaskId>,
    contended_until: Option<Time>,
}

impl Contention {
    #[inline]
    pub fn record_turn(&mut self, task: TaskId, now: Time) {
        if self.last_task.is_some_and(|last| last != task) {
            self.contended_until = Some(now + REMEMBER_FOR);
        }
        self.last_task = Some(task);
    }

    /// Whether more than one broker has lately had a turn.
    #[inline]
    pub fn is_contended(&self, now: Time) -> bool {
        self.contended_until.is_some_and(|until| now < until)
    }
}

/// The overruns of one broker on one worker.
#[derive(Default)]
pub(super) struct Overruns {
    measured_until: Option<Time>,
    /// When enough time will have passed to repay all of them.
    repaid_at: Option<Time>,
}

impl Overruns {
    /// Whether its turns are measured in CPU time. Reading that takes a system call, so it is only done for a
    /// while after a turn that was long on the clock.
    #[inline]
    pub fn is_measured(&self, now: Time) -> bool {
        self.measured_until.is_some_and(|until| now < until)
    }

    /// Records a turn that was long on the clock. Only its CPU time counts, since the clock also runs while the
    /// system runs other programs. If the broker must be suspended, returns until when.
    pub fn add(&mut self, cpu_time: Option<Duration>, is_rate_limited: bool, now: Time) -> Option<Time> {
        self.measured_until = Some(now + REMEMBER_FOR);
        let overrun = cpu_time?.checked_sub(LONG_TURN)?;
        let factor = if is_rate_limited { RATE_LIMITED_FACTOR } else { 1 };
        // The time that this turn has taken does not repay earlier overruns.
        let start = self.repaid_at.map_or(now, |repaid_at| (repaid_at + overrun).max(now));
        let repaid_at = (start + overrun * factor).min(now + ALLOWANCE * factor + MAX_SUSPENSION);
        self.repaid_at = Some(repaid_at);
        let suspension = repaid_at.until(now).saturating_sub(ALLOWANCE * factor);
        (!suspension.is_zero()).then(|| now + suspension)
    }
}

/// The CPU time of the calling thread.
pub(super) fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of a minute that a broker gets for turns of this length.
    fn share(turn_ms: u64, is_rate_limited: bool) -> f64 {
        let mut overruns = Overruns::default();
        let mut now = Time(0);
        let mut used = 0;
        while now.0 < 60_000 {
            now.0 += turn_ms;
            used += turn_ms;
            now = overruns.add(Some(Duration::from_millis(turn_ms)), is_rate_limited, now).unwrap_or(now);
        }
        used as f64 / now.0 as f64
    }

    #[test]
    fn long_turns_get_a_bounded_share_of_the_time() {
        assert!((0.005..0.012).contains(&share(5, true)), "{}", share(5, true));
        assert!((0.45..0.65).contains(&share(10, false)), "{}", share(10, false));
    }

    #[test]
    fn a_rare_long_turn_and_one_that_the_system_has_stretched_cost_nothing() {
        let mut overruns = Overruns::default();
        for second in (0..100).step_by(2) {
            let now = Time(second * 1000);
            assert_eq!(overruns.add(Some(Duration::from_millis(8)), true, now), None);
            assert_eq!(overruns.add(Some(Duration::from_micros(200)), true, now), None);
        }
    }
}
