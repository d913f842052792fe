//! `weirmq status`.

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use serde::Serialize;
use serde_json::Value;
use weirmq_api::ListenerView;

use super::api::{Api, NotRunning, Readiness, ServerArgs};
use super::output;
use crate::terminal::{escaped, print_out};

/// For each request. A server that takes longer over `/readyz` counts as down.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Far more than `/metrics` has.
const MAX_METRICS_BYTES: u64 = 1 << 20;

/// What `--json` prints. A member is `null` if it could not be fetched.
#[derive(Default, Serialize)]
struct Status {
    state: State,
    /// Why it is down or not ready.
    reason: Option<String>,
    url: Option<String>,
    version: Option<String>,
    listeners: Option<Vec<ListenerView>>,
    uptime: Option<u64>,
    brokers: Option<u64>,
    connections: Option<u64>,
    sessions: Option<u64>,
    memory: Option<u64>,
    /// Also `null` if there is no limit.
    max_memory: Option<u64>,
    log_bytes: Option<u64>,
    disk_room_bytes: Option<u64>,
    /// One for each certificate that has expired, soon will, or is not valid yet, and one if ACME is failing.
    certificate_warnings: Option<Vec<String>>,
    /// Also `null` for a single server.
    cluster: Option<ClusterSummary>,
    /// Why a server that answers has not given all of the above.
    details_error: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Ready,
    NotReady,
    #[default]
    Down,
}

#[derive(Serialize)]
struct ClusterSummary {
    /// The node that answers.
    node: String,
    in_touch: bool,
    nodes: usize,
    nodes_up: usize,
    partitions: usize,
    partitions_serving: usize,
    storage_fault: Option<String>,
}

pub fn run(server: ServerArgs) -> Result<()> {
    let is_json = server.is_json();
    let status = match Api::with_optional_token(server, TIMEOUT) {
        Ok(api) => Status::fetch(&api),
        Err(error) if error.is::<NotRunning>() => {
            Status { reason: Some(error.to_string()), ..Status::default() }
        }
        Err(error) => return Err(error),
    };
    if is_json {
        print_out(output::safe_json(&serde_json::to_string_pretty(&status)?));
    } else {
        print_out(status.table());
    }
    match status.state {
        State::Ready => Ok(()),
        state => bail!("the server is {}", state.words()),
    }
}

impl State {
    fn words(self) -> &'static str {
        match self {
            Self::Ready => "ready",
            Self::NotReady => "not ready",
            Self::Down => "down",
        }
    }
}

impl Status {
    fn fetch(api: &Api) -> Self {
        let (state, reason) = match api.readiness() {
            Ok(Readiness::Ready) => (State::Ready, None),
            Ok(Readiness::NotReady(reason)) => (State::NotReady, Some(reason)),
            Err(error) => (State::Down, Some(format!("{error:#}"))),
        };
        let mut status = Self { state, reason, url: Some(api.url().into()), ..Self::default() };
        if state != State::Down {
            status.details_error = status.add_details(api).err().map(|error| format!("{error:#}"));
        }
        status
    }

    fn add_details(&mut self, api: &Api) -> Result<()> {
        let mut server = api.get("/server")?;
        self.version = server["version"].as_str().map(String::from);
        self.listeners = serde_json::from_value(server["listeners"].take()).ok();
        self.memory = server["memory"].as_u64();
        self.max_memory = server["max_memory"].as_u64();
        self.certificate_warnings = server["certificates"].as_array().map(|certificates| {
            let warnings = certificates.iter().map(|one| &one["warning"]).chain([&server["acme_failure"]]);
            warnings.filter_map(|text| text.as_str()).map(String::from).collect()
        });

        let mut metrics = String::new();
        let body = api.metrics()?.into_reader();
        body.take(MAX_METRICS_BYTES).read_to_string(&mut metrics).context("cannot read the metrics")?;
        self.uptime = gauge(&metrics, "weirmq_uptime_seconds");
        self.brokers = gauge(&metrics, "weirmq_brokers");
        self.connections = gauge(&metrics, "weirmq_connections");
        self.sessions = gauge(&metrics, "weirmq_sessions");
        self.log_bytes = gauge(&metrics, "weirmq_log_bytes");
        self.disk_room_bytes = gauge(&metrics, "weirmq_disk_room_bytes");

        if server["node"].is_string() {
            self.cluster = Some(ClusterSummary::new(&api.get("/cluster")?));
            // A node that runs no partition has no log, and so no room to speak of.
            self.disk_room_bytes = self.disk_room_bytes.filter(|_| self.log_bytes != Some(0));
        }
        Ok(())
    }

    /// A line for each thing that is known.
    fn table(&self) -> String {
        let state = match &self.reason {
            Some(reason) => format!("{}: {reason}", self.state.words()),
            None => self.state.words().into(),
        };
        let count = |number: Option<u64>| number.map(|number| number.to_string());
        let uptime = self.uptime.map(|seconds| humantime::format_duration(Duration::from_secs(seconds)));
        let mut rows = vec![
            ("State", Some(state)),
            ("API", self.url.clone()),
            ("Version", self.version.clone()),
            ("Uptime", uptime.map(|uptime| uptime.to_string())),
        ];
        rows.extend(self.listeners.iter().flatten().map(|listener| ("Listener", Some(describe(listener)))));
        rows.extend(
            self.certificate_warnings.iter().flatten().map(|text| ("Certificate", Some(text.clone()))),
        );
        rows.extend([
            ("Brokers", count(self.brokers)),
            ("Connections", count(self.connections)),
            ("Sessions", count(self.sessions)),
            ("Memory", self.memory_use()),
            ("Disk", self.disk_use()),
            ("Cluster", self.cluster.as_ref().map(ClusterSummary::describe)),
            ("No details", self.details_error.clone().filter(|error| Some(error) != self.reason.as_ref())),
        ]);
        let known = rows.into_iter().filter_map(|(name, text)| Some(vec![name.into(), escaped(&text?)]));
        output::layout(known)
    }

    fn memory_use(&self) -> Option<String> {
        let used = self.memory?;
        Some(match self.max_memory {
            Some(limit) => {
                let percent = 100.0 * used as f64 / limit.max(1) as f64;
                format!("{} of {} ({percent:.0}%)", ByteSize(used), ByteSize(limit))
            }
            None => format!("{}, with no limit", ByteSize(used)),
        })
    }

    fn disk_use(&self) -> Option<String> {
        Some(format!(
            "{} in the log, and room for {} more before publishes are refused",
            ByteSize(self.log_bytes?),
            ByteSize(self.disk_room_bytes?)
        ))
    }
}

impl ClusterSummary {
    fn new(cluster: &Value) -> Self {
        let all = |list: &str| cluster[list].as_array().into_iter().flatten();
        Self {
            node: cluster["node"].as_str().unwrap_or_default().into(),
            in_touch: cluster["in_touch"] == true,
            nodes: all("nodes").count(),
            nodes_up: all("nodes").filter(|node| node["state"] == "up").count(),
            partitions: all("partitions").count(),
            partitions_serving: all("partitions").filter(|partition| partition["state"] == "serving").count(),
            storage_fault: cluster["storage"]["fault"].as_str().map(String::from),
        }
    }

    fn describe(&self) -> String {
        let Self { node, in_touch, nodes, nodes_up, partitions, partitions_serving, storage_fault } = self;
        if !in_touch {
            return format!("this is the node {node}; it is out of touch with the cluster");
        }
        format!(
            "this is the node {node}; {nodes_up} of {nodes} nodes up and {partitions_serving} of {partitions} \
             partitions serving{}",
            storage_fault.as_ref().map_or(String::new(), |fault| format!("; {fault}"))
        )
    }
}

fn describe(listener: &ListenerView) -> String {
    let certificate = if listener.mutual_tls { ", and needs a client certificate" } else { "" };
    let only =
        listener.broker.as_ref().map(|name| format!("is for the broker {name}, and ")).unwrap_or_default();
    match &listener.anonymous {
        Some(broker) => format!("{} {only}admits anonymous clients to {broker}{certificate}", listener.url),
        None => format!("{} {only}needs a credential{certificate}", listener.url),
    }
}

/// The value of a metric without labels.
fn gauge(metrics: &str, name: &str) -> Option<u64> {
    metrics.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}
