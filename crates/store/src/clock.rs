//! The engine's time, and how it carries on across a restart.
//!
//! It starts as the wall clock's milliseconds since 1970, and then follows the monotonic clock. Each
//! record of the log holds both, so a start can add the time that the server was down. A wall clock
//! that is set while the server runs therefore moves no deadline.

use std::time::{Duration, Instant, SystemTime};

use weirmq_engine::{Clock, Time};

/// The start of 2020. A wall clock that shows less has not been set since the machine started.
const EARLIEST_WALL_MS: u64 = 1_577_836_800_000;
/// A smaller change of the wall clock is not worth a record.
const JUMP_MS: u64 = 2000;

/// A reading of both clocks: the engine's time and the wall clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub time: Time,
    /// Milliseconds since 1970.
    pub wall: u64,
}

impl Stamp {
    /// Reads the real clocks.
    pub fn now(clock: Clock) -> Self {
        Self { time: clock.at(Instant::now()), wall: wall_clock() }
    }

    /// The time at a start, given the last stamp in the log and the wall clock now.
    pub(crate) fn resume(last: Option<Self>, wall: u64) -> Self {
        let Some(last) = last else { return Self { time: Time(wall), wall } };
        if wall + JUMP_MS < last.wall || (last.wall < EARLIEST_WALL_MS && wall >= EARLIEST_WALL_MS) {
            tracing::warn!(
                "the clock shows {} and showed {} when the server last ran, so the time in between is \
                 unknown. It is not counted against any deadline",
                format_date(wall),
                format_date(last.wall),
            );
            return Self { time: last.time, wall };
        }
        Self { time: Time(last.time.0 + wall.saturating_sub(last.wall)), wall }
    }

    /// By how much the wall clock has been set forward or back since `earlier`, if it has.
    pub(crate) fn jump_since(self, earlier: Self) -> Option<Duration> {
        let expected_wall = earlier.wall + self.time.0.saturating_sub(earlier.time.0);
        let jump = self.wall.abs_diff(expected_wall);
        (jump >= JUMP_MS).then(|| Duration::from_secs(jump / 1000))
    }
}

pub(crate) fn format_date(wall: u64) -> impl std::fmt::Display {
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_millis(wall))
}

/// The wall clock, in milliseconds since 1970.
pub fn wall_clock() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}
