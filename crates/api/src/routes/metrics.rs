//! Metrics for Prometheus. No label holds anything of a user's making, so their number is fixed.

use axum::http::header;
use axum::response::IntoResponse;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use utoipa_axum::routes;
use weirmq_engine::{Broker, DisconnectCounts, ResourceUsage, Totals};

use super::Routes;
use crate::auth::caller::Caller;
use crate::cluster::View;
use crate::http::extract::Path;
use crate::http::problem::{Answer, Problem};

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
async fn server_metrics(caller: Caller) -> Answer<impl IntoResponse> {
    let gathered = caller.with_books(|books, _| {
        let mut page = Page::of(books.brokers.values().map(|hosted| &*hosted.broker), books.retired.clone());
        page.gauge("brokers", "Brokers on this server", books.brokers.len() as u64);
        Ok(page)
    });
    let (mut page, api) = (gathered.await?, &caller.api);
    let store = api.stores.stats();
    page.gauge("uptime_seconds", "Time since the start", api.host.uptime(api.now()).as_secs());
    page.gauge("memory_limit_bytes", "The setting max_memory", api.host.memory.budget());
    page.gauge("log_bytes", "The size of the log", store.log_bytes);
    page.gauge("log_live_bytes", "The part of the log that is still needed", store.live_bytes);
    page.gauge("disk_room_bytes", "What can still be stored before publishes are refused", store.room);
    page.counter("commits", "Group commits that an acknowledgement has waited for", store.commits);
    api.peers.iter().for_each(|peers| page.add_cluster(&peers.view()));
    page.finish()
}

/// The same metrics for one broker, without those of the server itself
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/metrics", responses((status = OK, body = String, content_type = "application/openmetrics-text")))]
async fn broker_metrics(caller: Caller, Path(broker): Path<String>) -> Answer<impl IntoResponse> {
    Page::of([&*caller.shards(&broker).await?.broker].into_iter(), Default::default()).finish()
}

struct Page(Registry);

impl Page {
    /// The sums over these brokers, and over what deleted ones had counted.
    fn of<'a>(
        brokers: impl Iterator<Item = &'a Broker>,
        (retired, mut disconnect_counts): (Totals, DisconnectCounts),
    ) -> Self {
        let mut fullest_queue: f64 = 0.0;
        let (resource_usage, totals): (Vec<_>, Vec<_>) = brokers
            .inspect(|broker| fullest_queue = fullest_queue.max(broker.fullest_queue()))
            .inspect(|broker| disconnect_counts.add(&broker.disconnect_counts()))
            .map(|broker| (broker.resource_usage(), broker.totals()))
            .unzip();
        let live: Totals = totals.into_iter().sum();
        let (Totals { traffic, ledger, .. }, mut page) =
            ([live, retired].into_iter().sum(), Self(Registry::with_prefix("weirmq")));
        let held = |figure: fn(&ResourceUsage) -> u64| resource_usage.iter().map(figure).sum();
        page.gauge("connections", "Clients that are connected", held(|one| one.connections));
        page.gauge("sessions", "Sessions, connected or not", held(|one| one.sessions));
        page.gauge("subscriptions", "Subscriptions of all sessions", held(|one| one.subscriptions));
        page.gauge("retained_messages", "Retained messages", held(|one| one.retained));
        page.gauge("storage_bytes", "What counts against max_storage", held(|one| one.storage));
        page.gauge("memory_bytes", "What counts against max_memory", held(|one| one.memory));
        page.gauge("messages_pending", "Copies that are queued or in flight", live.ledger.pending);
        page.0.register(
            "queue_fill_ratio",
            "How full the fullest queue is, from 0 to 1",
            ConstGauge::new(fullest_queue),
        );
        page.counter("connections_accepted", "Connections that have been accepted", traffic.connections);
        page.counter("packets_received", "MQTT packets from clients", traffic.packets_in);
        page.counter("packets_sent", "MQTT packets to clients", traffic.packets_out());
        page.counter("received_bytes", "MQTT bytes from clients", traffic.bytes_in);
        page.counter("sent_bytes", "MQTT bytes to clients", traffic.bytes_out);
        page.counter("messages_published", "Messages taken from publishers", traffic.published);
        page.counter("messages_routed", "Copies made, one for each matching session or group", ledger.routed);
        page.counter("messages_delivered", "Copies acknowledged, or written at QoS 0", ledger.delivered);
        page.family("messages_dropped", "Copies that were not delivered", "reason", ledger.drops.by_name());
        let refused =
            disconnect_counts.refused.into_iter().map(|(code, count)| (format!("0x{code:02X}"), count));
        page.family("connections_refused", "CONNECT packets that were refused", "code", refused);
        page.family(
            "connections_closed",
            "Accepted connections that have ended",
            "cause",
            disconnect_counts.closed.into_iter(),
        );
        page
    }

    fn add_cluster(&mut self, view: &View) {
        let (all, own) =
            (view.partitions.iter(), view.partitions.iter().filter(|one| one.owner == Some(view.me)));
        self.gauge(
            "cluster_in_touch",
            "Whether this node reaches a quorum of the NATS servers",
            view.is_in_touch.into(),
        );
        self.gauge("cluster_nodes", "Nodes in the cluster", view.nodes.len() as u64);
        self.gauge("cluster_partitions", "Partitions of the cluster", all.len() as u64);
        self.gauge(
            "cluster_partitions_serving",
            "Partitions that any node runs",
            all.filter(|one| one.is_serving).count() as u64,
        );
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
        counts.for_each(|(value, count)| _ = family.get_or_create(&[(label, value.into())]).inc_by(count));
        self.0.register(name, help, family);
    }

    fn finish(self) -> Answer<impl IntoResponse> {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.0).map_err(Problem::internal)?;
        Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], text))
    }
}
