//! What a run measures besides its deliveries.

const MAX_LATENCY_SAMPLES: usize = 10_000_000;

#[derive(Default)]
pub struct Stats {
    /// In nanoseconds.
    latencies: Vec<u64>,
    disconnects: u64,
    /// Subscriptions that churners have begun while messages were being sent.
    subscriptions: usize,
}

impl Stats {
    /// Forgets the latencies and subscriptions so far. Disconnects count over the whole run.
    pub fn end_warmup(&mut self) {
        self.latencies.clear();
        self.subscriptions = 0;
    }

    pub fn has_room_for_latency(&self) -> bool {
        self.latencies.len() < MAX_LATENCY_SAMPLES
    }

    pub fn record_latency(&mut self, nanoseconds: u64) {
        self.latencies.push(nanoseconds);
    }

    pub fn record_disconnect(&mut self) {
        self.disconnects += 1;
    }

    pub fn record_subscription(&mut self) {
        self.subscriptions += 1;
    }

    pub fn disconnects(&self) -> u64 {
        self.disconnects
    }

    pub fn subscriptions(&self) -> usize {
        self.subscriptions
    }

    /// In microseconds.
    pub fn mean_latency(&self) -> Option<u64> {
        self.latencies
            .iter()
            .map(|nanoseconds| nanoseconds / 1000)
            .sum::<u64>()
            .checked_div(self.latencies.len() as u64)
    }

    /// These percentiles of the latency, in microseconds. Each is `None` if there are no samples.
    pub fn latency_percentiles<const N: usize>(&mut self, percents: [usize; N]) -> [Option<u64>; N] {
        self.latencies.sort_unstable();
        let last = self.latencies.len().checked_sub(1);
        percents.map(|percent| Some(self.latencies[last? * percent / 100] / 1000))
    }
}
