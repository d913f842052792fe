//! The engine's time. The caller reads the clock and passes the time in.

use std::ops::Add;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant};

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

    pub(crate) fn next_millisecond(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)))
    }
}

/// Converts readings of the monotonic clock to [`Time`].
#[derive(Clone, Copy)]
pub struct Clock {
    origin: Instant,
    at_origin: Time,
}

impl Clock {
    /// A clock that showed `at_origin` at the instant `origin`.
    pub fn new(origin: Instant, at_origin: Time) -> Self {
        Self { origin, at_origin }
    }

    #[inline]
    pub fn at(&self, instant: Instant) -> Time {
        let elapsed = instant.duration_since(self.origin);
        Time(self.at_origin.0 + elapsed.as_secs() * 1000 + u64::from(elapsed.subsec_millis()))
    }
}

/// How far the wall clock is from [`Time`]. The owner of the workers keeps it up to date.
#[derive(Default)]
pub struct WallClock {
    ahead_ms: AtomicI64,
}

impl WallClock {
    /// A smaller difference may only be the time between two readings, and would make the wall clock jitter.
    const MIN_STEP_MS: u64 = 100;

    /// `now` and `unix_ms` are the same instant.
    pub fn adjust(&self, now: Time, unix_ms: u64) {
        let ahead_ms = unix_ms.wrapping_sub(now.0) as i64;
        if ahead_ms.abs_diff(self.ahead_ms.load(Ordering::Relaxed)) >= Self::MIN_STEP_MS {
            self.ahead_ms.store(ahead_ms, Ordering::Relaxed);
        }
    }

    /// Milliseconds since 1970.
    pub(crate) fn at(&self, time: Time) -> u64 {
        time.0.saturating_add_signed(self.ahead_ms.load(Ordering::Relaxed))
    }
}
