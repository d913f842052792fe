//! Metrics for Prometheus. No label holds anything of a client's or an account's making, so their number is bounded.

use std::collections::BTreeMap;

use axum::http::header;
use axum::response::IntoResponse;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use utoipa_axum::routes;
use weirmq_connectors::{Counts, State, Status};
use weirmq_engine::{Broker, ReasonCounts, ResourceUsage, Totals};
use weirmq_net::CertificateInUse;
use weirmq_registry::RetiredCounts;

use super::Routes;
use super::server::why_not_ready;
use crate::auth::caller::Caller;
use crate::cluster::ClusterStatus;
use crate::http::extract::Path;
use crate::http::problem::{ApiResult, Problem};

const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn routes() -> Routes {
    Routes::new().routes(routes!(broker_metrics))
}

pub fn operator_routes() -> Routes {
    Routes::new().routes(routes!(server_metrics))
}

/// Metrics of the whole server
///
/// In a cluster they are of the node that answers, and of the brokers that it runs.
#[utoipa::path(get, path = "/metrics", responses((status = OK, body = String, content_type = "application/openmetrics-text")))]
async fn server_metrics(caller: Caller) -> ApiResult<impl IntoResponse> {
    let gathered = caller.read(|registry, caller| {
        let brokers = registry.brokers();
        let mut metrics =
            Metrics::of(brokers.all().values().map(|entry| &**entry.broker()), brokers.retired().clone());
        metrics.gauge("brokers", "Brokers on this server", brokers.all().len() as u64);
        let is_failing = caller.api().acme_failure(registry).is_some();
        metrics.gauge(
            "acme_failing",
            "Whether the last attempt to get a certificate has failed",
            is_failing.into(),
        );
        Ok(metrics)
    });
    let mut metrics = gathered.await?;
    let api = caller.api();
    let store = api.stores.stats();
    metrics.gauge("uptime_seconds", "Time since the start", api.partition.uptime(api.now()).as_secs());
    metrics.gauge("ready", "Whether the server takes new clients", why_not_ready(api).is_none().into());
    metrics.gauge("memory_limit_bytes", "The setting max_memory", api.partition.memory.budget());
    metrics.gauge("log_bytes", "The size of the log", store.log_bytes);
    metrics.gauge("log_live_bytes", "The part of the log that is still needed", store.live_bytes);
    metrics.gauge("disk_room_bytes", "What can still be stored before publishes are refused", store.room);
    metrics.counter("commits", "Group commits that an acknowledgement has waited for", store.commits);
    metrics.counter("mail_sent", "Messages that the SMTP server has taken", api.outbox.sent());
    metrics.counter("mail_failures", "Attempts to send mail that have failed", api.outbox.failures());
    metrics.add_connectors(api.connectors.statuses().iter().map(|(_, status)| &**status));
    metrics.add_certificates(&api.site.read().certificates);
    if let Some(status) = api.cluster_status() {
        metrics.add_cluster(&status);
    }
    metrics.finish()
}

/// The same metrics for one broker, without those of the server itself
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/metrics", responses((status = OK, body = String, content_type = "application/openmetrics-text")))]
async fn broker_metrics(caller: Caller, Path(broker): Path<String>) -> ApiResult<impl IntoResponse> {
    let shards = caller.shards(&broker).await?;
    let mut metrics = Metrics::of([&**shards.broker()].into_iter(), RetiredCounts::default());
    let statuses = caller.api().connectors.statuses();
    metrics.add_connectors(
        statuses.iter().filter(|(id, _)| *id == shards.broker().id()).map(|(_, status)| &**status),
    );
    metrics.finish()
}

fn by_code(counts: BTreeMap<u8, u64>) -> impl Iterator<Item = (String, u64)> {
    counts.into_iter().map(|(code, count)| (format!("0x{code:02X}"), count))
}

struct Metrics(Registry);

impl Metrics {
    /// The sums over these brokers, and over what deleted ones had counted.
    fn of<'a>(brokers: impl Iterator<Item = &'a Broker>, retired: RetiredCounts) -> Self {
        let mut reason_counts = ReasonCounts::zeroed();
        reason_counts.add(&retired.reasons);
        let mut fullest_queue: f64 = 0.0;
        let mut resource_usage = Vec::new();
        let mut live = Totals::default();
        for broker in brokers {
            fullest_queue = fullest_queue.max(broker.fullest_queue());
            reason_counts.add(&broker.reason_counts());
            resource_usage.push(broker.resource_usage());
            live = [live, broker.totals()].into_iter().sum();
        }
        let Totals { traffic, ledger, .. } = [live, retired.totals].into_iter().sum();
        let mut metrics = Self(Registry::with_prefix("weirmq"));
        let held = |figure: fn(&ResourceUsage) -> u64| resource_usage.iter().map(figure).sum();
        metrics.gauge("connections", "Clients that are connected", held(|one| one.connections));
        metrics.gauge("sessions", "Sessions, connected or not", held(|one| one.sessions));
        metrics.gauge("subscriptions", "Subscriptions of all sessions", held(|one| one.subscriptions));
        metrics.gauge("retained_messages", "Retained messages", held(|one| one.retained));
        metrics.gauge("storage_bytes", "What counts against max_storage", held(|one| one.storage));
        metrics.gauge("memory_bytes", "What counts against max_memory", held(|one| one.memory));
        metrics.gauge("messages_pending", "Copies that are queued or in flight", live.ledger.pending);
        metrics.0.register(
            "queue_fill_ratio",
            "How full the fullest queue is, from 0 to 1",
            ConstGauge::new(fullest_queue),
        );
        metrics.counter("connections_accepted", "Connections that have been accepted", traffic.connections);
        metrics.counter("packets_received", "MQTT packets from clients", traffic.packets_in);
        metrics.counter("packets_sent", "MQTT packets to clients", traffic.packets_out());
        metrics.counter("received_bytes", "MQTT bytes from clients", traffic.bytes_in);
        metrics.counter("sent_bytes", "MQTT bytes to clients", traffic.bytes_out);
        metrics.counter("messages_published", "Messages taken from publishers", traffic.published);
        metrics.counter(
            "messages_routed",
            "Copies made, one for each matching session or group",
            ledger.routed,
        );
        metrics.counter("messages_delivered", "Copies acknowledged, or written at QoS 0", ledger.delivered);
        metrics.family(
            "messages_dropped",
            "Copies that were not delivered",
            "reason",
            ledger.drops.by_name(),
        );
        metrics.family(
            "connections_refused",
            "Connections that were refused, or failed before their CONNECT",
            "code",
            by_code(reason_counts.refused_connections),
        );
        metrics.family(
            "publishes_refused",
            "Publishes that were refused, whether or not the client could be told",
            "code",
            by_code(reason_counts.refused_publishes),
        );
        metrics.family(
            "connections_closed",
            "Accepted connections that have ended",
            "cause",
            reason_counts.closed_connections.into_iter(),
        );
        metrics
    }

    fn add_connectors<'a>(&mut self, statuses: impl Iterator<Item = &'a Status> + Clone) {
        let by_state = Family::<[(&str, &str); 1], Gauge>::default();
        for state in State::ALL {
            let count = statuses.clone().filter(|status| status.state() == state).count();
            by_state.get_or_create(&[("state", state.name())]).set(count as i64);
        }
        self.0.register("connectors", "Connectors", by_state);
        let queued = statuses.clone().map(Status::queued).sum();
        self.gauge("connector_messages_queued", "Messages that connectors have yet to deliver", queued);
        let sum = |count: fn(Counts) -> u64| statuses.clone().map(|status| count(status.counts())).sum();
        self.counter(
            "connector_messages_delivered",
            "Messages that far sides have taken",
            sum(|one| one.delivered),
        );
        self.counter(
            "connector_messages_received",
            "Messages that bridges have brought in",
            sum(|one| one.received),
        );
        self.counter(
            "connector_dead_letters",
            "Messages that connectors have given up",
            sum(|one| one.dead_letters),
        );
        self.counter(
            "connector_failures",
            "Times that a connector has had to try again",
            sum(|one| one.failures),
        );
    }

    fn add_certificates(&mut self, certificates: &[CertificateInUse]) {
        let family = Family::<[(&str, String); 2], Gauge>::new_with_constructor(|| {
            let gauge = Gauge::default();
            gauge.set(i64::MAX);
            gauge
        });
        for CertificateInUse { role, file, validity } in certificates {
            // The encoder does not escape label values.
            let file =
                file.display().to_string().replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
            let earliest = family.get_or_create(&[("role", role.name().into()), ("file", file)]);
            earliest.set(earliest.get().min(validity.not_after.unix_timestamp()));
        }
        let help = "When the first of the certificates in a file expires";
        self.0.register("certificate_expiry_timestamp_seconds", help, family);
    }

    fn add_cluster(&mut self, status: &ClusterStatus) {
        let all = status.partitions.iter();
        let own = all.clone().filter(|one| one.owner == Some(status.me));
        self.gauge(
            "cluster_in_touch",
            "Whether this node reaches a quorum of the NATS servers",
            status.has_lease().into(),
        );
        self.gauge("cluster_nodes", "Nodes in the cluster", status.nodes.len() as u64);
        self.gauge("cluster_partitions", "Partitions of the cluster", all.len() as u64);
        self.gauge(
            "cluster_partitions_serving",
            "Partitions that any node runs",
            all.filter(|one| one.is_serving && status.has_lease()).count() as u64,
        );
        if let Some(storage) = status.storage {
            self.gauge(
                "cluster_storage_bytes",
                "What NATS stores, where it has the least room",
                storage.used_bytes,
            );
            self.gauge("cluster_storage_limit_bytes", "The limit on that", storage.limit_bytes);
        }
        self.gauge("cluster_partitions_owned", "Partitions that this node has", own.clone().count() as u64);
        self.gauge(
            "cluster_lag_bytes",
            "What this node has logged and not yet replicated",
            own.map(|one| one.lag_bytes).sum(),
        );
    }

    fn gauge(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, ConstGauge::new(i64::try_from(value).unwrap_or(i64::MAX)));
    }

    fn counter(&mut self, name: &str, help: &str, value: u64) {
        self.0.register(name, help, ConstCounter::new(value));
    }

    fn family(
        &mut self,
        name: &str,
        help: &str,
        label: &'static str,
        counts: impl Iterator<Item = (impl Into<String>, u64)>,
    ) {
        let family = Family::<[(&str, String); 1], Counter>::default();
        for (value, count) in counts {
            family.get_or_create(&[(label, value.into())]).inc_by(count);
        }
        self.0.register(name, help, family);
    }

    fn finish(self) -> ApiResult<impl IntoResponse> {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.0).map_err(Problem::internal)?;
        Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], text))
    }
}
