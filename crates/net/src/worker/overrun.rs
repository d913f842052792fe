//! Brokers are scheduled by measured time. One whose turns overrun their slice sits out in proportion.
//!
//! The engine keeps its steps short, but a few cannot be divided, such as copying one large message.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use weirmq_engine::Time;

/// A turn overruns by what it takes beyond this.
pub(super) const LONG_TURN: Duration = Duration::from_micros(750);
/// What a broker may overrun by before it first sits out, so that a rare large message costs it nothing.
const ALLOWANCE: Duration = Duration::from_millis(10);
/// A broker on a plan with a rate limit sits out this many times as long as it has overrun. So the others wait
/// for more than a millisecond under 1% of the time. One without such a limit sits out once as long.
const LIMITED_PLAN_FACTOR: u32 = 125;
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long another broker's turn, or a long turn, is remembered.
const MEMORY: Duration = Duration::from_secs(30);

/// Whether a worker is being shared.
#[derive(Default)]
pub(super) struct Sharing {
    last_lane: Option<u32>,
    shared_until: Option<Time>,
}

impl Sharing {
    /// Notes that this lane has a turn.
    #[inline]
    pub fn note_turn(&mut self, lane: u32, now: Time) {
        if self.last_lane.replace(lane).is_some_and(|last| last != lane) {
            self.shared_until = Some(now + MEMORY);
        }
    }

    /// Whether more than one broker has lately had a turn.
    #[inline]
    pub fn is_shared(&self, now: Time) -> bool {
        self.shared_until.is_some_and(|until| now < until)
    }
}

/// Of one broker on one worker.
#[derive(Default)]
pub(super) struct Overruns {
    measured_until: Option<Time>,
    /// When its overruns will have been made up for.
    clear_at: Option<Time>,
}

impl Overruns {
    /// Whether its turns are measured in CPU time. Reading that takes a system call, so it is only done for a
    /// while after a turn that was long on the clock.
    #[inline]
    pub fn is_measured(&self, now: Time) -> bool {
        self.measured_until.is_some_and(|until| now < until)
    }

    /// Takes a turn that was long on the clock, with its CPU time if that was measured. The clock also counts
    /// time for which the system ran other programs. Returns when the broker may have its next turn, if it must wait.
    pub fn add(&mut self, cpu_time: Option<Duration>, is_limited: bool, now: Time) -> Option<Time> {
        self.measured_until = Some(now + MEMORY);
        let overrun = cpu_time?.checked_sub(LONG_TURN)?;
        let factor = if is_limited { LIMITED_PLAN_FACTOR } else { 1 };
        // Its own turn is no part of making up for it.
        let start = self.clear_at.map_or(now, |clear_at| (clear_at + overrun).max(now));
        let clear_at = (start + overrun * factor).min(now + ALLOWANCE * factor + LONGEST_PAUSE);
        self.clear_at = Some(clear_at);
        clear_at
            .until(now)
            .checked_sub(ALLOWANCE * factor)
            .filter(|pause| !pause.is_zero())
            .map(|pause| now + pause)
    }
}

/// The CPU time of the calling thread.
pub(super) fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of a minute that a broker gets for turns of this length.
    fn share(turn_ms: u64, is_limited: bool) -> f64 {
        let (mut overruns, mut now, mut used) = (Overruns::default(), Time(0), 0);
        while now.0 < 60_000 {
            now.0 += turn_ms;
            used += turn_ms;
            now = overruns.add(Some(Duration::from_millis(turn_ms)), is_limited, now).unwrap_or(now);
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
