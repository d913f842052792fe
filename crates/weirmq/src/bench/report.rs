//! The result of a run.

use comfy_table::{CellAlignment, Table, presets};
use indicatif::HumanCount;
use serde::Serialize;

use super::pool::ClientPool;
use super::publisher::Publisher;
use super::sample::Sample;
use super::scenario::{Scenario, Workload};
use crate::client::Target;

/// Figures that were not measured are `null`.
#[derive(Serialize)]
pub struct Report {
    scenario: Scenario,
    url: String,
    protocol: String,
    publishers: usize,
    subscribers: usize,
    qos: u8,
    payload_bytes: usize,
    seconds: f64,
    connects_per_s: u64,
    /// Deliveries in the measured time. The counts below cover the whole run.
    msgs_per_s: u64,
    msgs_per_cpu_s: Option<u64>,
    /// Of one core.
    cpu_percent: Option<u64>,
    subscriptions_per_s: Option<u64>,
    rss_bytes_per_connection: Option<u64>,
    latency_mean_us: Option<u64>,
    latency_p50_us: Option<u64>,
    latency_p90_us: Option<u64>,
    latency_p99_us: Option<u64>,
    latency_max_us: Option<u64>,
    sent: u64,
    refused: u64,
    delivered: u64,
    lost: u64,
    repeated: u64,
    reordered: u64,
    stray: u64,
    disconnects: u64,
}

/// Taken at four points of a run.
pub struct Samples {
    /// Before connecting.
    pub unloaded: Sample,
    pub connected: Sample,
    /// At the start of the measured time.
    pub start: Sample,
    pub end: Sample,
}

impl Report {
    /// `measured` is the number of deliveries in the measured time.
    pub fn new(
        workload: &Workload,
        target: &Target,
        pool: &mut ClientPool,
        measured: u64,
        samples: Samples,
    ) -> Self {
        let Samples { unloaded, connected, start, end } = samples;
        let seconds = (end.at - start.at).as_secs_f64();
        let connections = pool.connections() as f64;
        let cpu_seconds = end.cpu_seconds_since(&start);
        let growth = unloaded
            .process
            .zip(end.process)
            .map(|(before, after)| after.resident_bytes - before.resident_bytes);
        let [latency_p50_us, latency_p90_us, latency_p99_us, latency_max_us] =
            pool.stats().latency_percentiles([50, 90, 99, 100]);
        let latency_mean_us = pool.stats().mean_latency();
        let subscriptions = pool.stats().subscriptions();
        let disconnects = pool.stats().disconnects();
        let counts = pool.counts();
        let total = |count: &dyn Fn(&Publisher) -> u64| pool.publishers().iter().map(count).sum();
        Self {
            scenario: workload.scenario,
            url: target.endpoint.to_string(),
            protocol: target.version.to_string(),
            publishers: workload.publishers,
            subscribers: workload.subscribers,
            qos: workload.qos as u8,
            payload_bytes: workload.payload,
            seconds,
            connects_per_s: (connections / (connected.at - unloaded.at).as_secs_f64()) as u64,
            msgs_per_s: (measured as f64 / seconds) as u64,
            msgs_per_cpu_s: cpu_seconds
                .filter(|cpu| *cpu > 0.0 && measured > 0)
                .map(|cpu| (measured as f64 / cpu) as u64),
            cpu_percent: cpu_seconds.map(|cpu| (100.0 * cpu / seconds).round() as u64),
            subscriptions_per_s: (subscriptions > 0).then(|| (subscriptions as f64 / seconds) as u64),
            rss_bytes_per_connection: growth
                .filter(|_| workload.scenario == Scenario::Idle)
                .map(|bytes| (bytes / connections) as u64),
            latency_mean_us,
            latency_p50_us,
            latency_p90_us,
            latency_p99_us,
            latency_max_us,
            sent: total(&|publisher| publisher.sent.into()),
            refused: total(&|publisher| publisher.refused.into()),
            delivered: counts.delivered,
            lost: total(&|publisher| publisher.undelivered(workload)),
            repeated: counts.repeated,
            reordered: counts.reordered,
            stray: counts.stray,
            disconnects,
        }
    }

    pub fn is_correct(&self) -> bool {
        self.lost + self.repeated + self.reordered + self.stray + self.disconnects == 0
    }

    pub fn table(&self) -> String {
        let rows = [
            ("Connections a second", Some(self.connects_per_s)),
            ("Messages a second", Some(self.msgs_per_s)),
            ("Messages a CPU-second", self.msgs_per_cpu_s),
            ("CPU, % of one core", self.cpu_percent),
            ("Subscriptions a second", self.subscriptions_per_s),
            ("Bytes a connection", self.rss_bytes_per_connection),
            ("Mean latency, µs", self.latency_mean_us),
            ("Median latency, µs", self.latency_p50_us),
            ("90th percentile, µs", self.latency_p90_us),
            ("99th percentile, µs", self.latency_p99_us),
            ("Highest latency, µs", self.latency_max_us),
            ("Sent", Some(self.sent)),
            ("Refused", Some(self.refused)),
            ("Delivered", Some(self.delivered)),
            ("Lost", Some(self.lost)),
            ("Repeated", Some(self.repeated)),
            ("Reordered", Some(self.reordered)),
            ("Stray", Some(self.stray)),
            ("Disconnects", Some(self.disconnects)),
        ];
        let Self { url, protocol, publishers, subscribers, qos, payload_bytes, seconds, .. } = self;
        format!(
            "{url}, MQTT {protocol}: {publishers} publishing, {subscribers} subscribing, QoS {qos}, \
             {payload_bytes} B, {seconds:.1} s\n{}",
            figure_table(&rows)
        )
    }
}

/// Figures that were not measured are left out.
pub fn figure_table(rows: &[(&str, Option<u64>)]) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    table.add_rows(
        rows.iter().filter_map(|&(name, value)| Some([name.into(), HumanCount(value?).to_string()])),
    );
    for column in table.column_iter_mut().skip(1) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table.trim_fmt()
}
