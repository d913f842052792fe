use std::time::Instant;

use weirmq_engine::Time;

/// Turns the system's monotonic clock into the engine's time. All workers share one origin.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    origin: Instant,
}

impl Clock {
    pub fn start() -> Self {
        Self { origin: Instant::now() }
    }

    #[inline]
    pub fn at(&self, instant: Instant) -> Time {
        let elapsed = instant.duration_since(self.origin);
        Time(elapsed.as_secs() * 1000 + u64::from(elapsed.subsec_millis()))
    }
}
