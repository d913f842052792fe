//! Whether messages are being sent, and when each is due in a run with a fixed rate.

use std::time::{Duration, Instant};

pub struct Pacer {
    /// The start of the run, from which the times in payloads count.
    epoch: Instant,
    /// When sending began. `None` before that and after it has stopped.
    sending_since: Option<Instant>,
    /// Messages sent at the fixed rate.
    sent: u64,
}

impl Pacer {
    pub fn new() -> Self {
        Self { epoch: Instant::now(), sending_since: None, sent: 0 }
    }

    pub fn start(&mut self) {
        self.sending_since = Some(Instant::now());
    }

    pub fn stop(&mut self) {
        self.sending_since = None;
    }

    pub fn is_sending(&self) -> bool {
        self.sending_since.is_some()
    }

    /// When the next message is due at `rate` messages a second. `None` unless messages are being sent.
    pub fn next_due(&self, rate: usize) -> Option<Instant> {
        Some(self.sending_since? + Duration::from_secs_f64(self.sent as f64 / rate as f64))
    }

    /// Which of this many publishers sends the next message. They take turns.
    pub fn next_publisher(&self, publishers: usize) -> usize {
        self.sent as usize % publishers
    }

    pub fn record_sent(&mut self) {
        self.sent += 1;
    }

    /// A time as payloads carry it: in nanoseconds from the start of the run.
    pub fn timestamp(&self, time: Instant) -> u64 {
        (time - self.epoch).as_nanos() as u64
    }
}
