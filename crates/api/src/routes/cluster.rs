//! A cluster's nodes and partitions.

use axum::Json;
use axum::http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_registry::partition_of;

use super::Routes;
use crate::auth::caller::Caller;
use crate::cluster::{ClusterStatus, NodeStatus, PartitionStatus};
use crate::http::problem::{ApiResult, Problem};

pub fn operator_routes() -> Routes {
    Routes::new().routes(routes!(show_cluster))
}

#[derive(Serialize, ToSchema)]
#[schema(as = Cluster)]
struct ClusterView {
    /// The node that answers.
    node: String,
    /// Whether NATS takes its lease renewals. If not, the nodes and owners are as it last saw them.
    in_touch: bool,
    /// Why it is not in touch.
    lease_fault: Option<String>,
    /// Of the NATS server or account with the least room. It is null if no limit is known.
    storage: Option<StorageView>,
    /// While a NATS server is not known to sync, nothing persistent is acknowledged, and this says how to fix it.
    sync_fault: Option<String>,
    /// Oldest first.
    nodes: Vec<NodeView>,
    partitions: Vec<PartitionView>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = ClusterStorage)]
struct StorageView {
    used_bytes: u64,
    limit_bytes: u64,
    /// It is set while new persistent state is refused, and says what to do.
    fault: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Node)]
struct NodeView {
    name: String,
    /// Of its link to the other nodes.
    address: String,
    version: String,
    /// `up`, `leaving`, `silent` while its lease is running out, or `standby` while only other nodes can verify that
    /// NATS syncs.
    state: &'static str,
    /// Changes to accounts, brokers and credentials go through it.
    coordinator: bool,
    partitions: usize,
    /// Those that it could not run. It is not given them again until it restarts, or every other node has failed too.
    failed_partitions: usize,
    /// Of the brokers that it runs, whichever node they came in by.
    connections: u64,
    lag_bytes: u64,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Partition)]
struct PartitionView {
    partition: usize,
    node: Option<String>,
    /// `serving`, `moving`, `failing` while its node cannot run it, or `unknown` while the node that answers is not in
    /// touch.
    state: &'static str,
    /// Why it is failing.
    fault: Option<String>,
    brokers: u64,
    connections: u64,
    log_bytes: u64,
    /// What has been logged and not yet replicated. None of it has been acknowledged.
    lag_bytes: u64,
}

impl NodeView {
    fn new(status: &ClusterStatus, node: &NodeStatus) -> Self {
        let own = || status.partitions.iter().filter(|partition| partition.owner == Some(node.id));
        Self {
            name: node.name.clone(),
            address: node.address.to_string(),
            version: node.version.clone(),
            state: match node {
                NodeStatus { is_silent: true, .. } => "silent",
                NodeStatus { is_leaving: true, .. } => "leaving",
                NodeStatus { is_standby: true, .. } => "standby",
                _ => "up",
            },
            coordinator: status.coordinator() == Some(node),
            partitions: own().count(),
            failed_partitions: node.failed_partitions,
            connections: own().map(|partition| partition.connections).sum(),
            lag_bytes: own().map(|partition| partition.lag_bytes).sum(),
        }
    }
}

impl PartitionView {
    fn new(status: &ClusterStatus, index: usize, brokers: u64) -> Self {
        let PartitionStatus { owner, is_serving, connections, log_bytes, lag_bytes, fault } =
            status.partitions[index].clone();
        Self {
            partition: index,
            node: owner.and_then(|id| status.node(id)).map(|node| node.name.clone()),
            state: match (is_serving, &fault) {
                _ if !status.has_lease() => "unknown",
                (true, _) => "serving",
                (false, None) => "moving",
                (false, Some(_)) => "failing",
            },
            fault,
            brokers,
            connections,
            log_bytes,
            lag_bytes,
        }
    }
}

/// Show the cluster's nodes and partitions
///
/// A single server answers 404.
#[utoipa::path(get, path = "/api/v1/cluster", responses((status = OK, body = ClusterView)))]
async fn show_cluster(caller: Caller) -> ApiResult<Json<ClusterView>> {
    let single = || Problem::new(StatusCode::NOT_FOUND, "this is a single server, started without --cluster");
    let status = caller.api().cluster_status().ok_or_else(single)?;
    let mut brokers = vec![0; status.partitions.len()];
    for broker in caller.api().registry.auth_index().brokers() {
        brokers[partition_of(broker.id(), status.partitions.len())] += 1;
    }
    Ok(Json(ClusterView {
        node: status.name.clone(),
        in_touch: status.has_lease(),
        lease_fault: status.lease_fault().map(|busy| busy.to_string()),
        storage: status.storage.map(|storage| StorageView {
            used_bytes: storage.used_bytes,
            limit_bytes: storage.limit_bytes,
            fault: storage.fault(),
        }),
        sync_fault: status.sync_fault.clone(),
        nodes: status.nodes.iter().map(|node| NodeView::new(&status, node)).collect(),
        partitions: brokers
            .into_iter()
            .enumerate()
            .map(|(index, brokers)| PartitionView::new(&status, index, brokers))
            .collect(),
    }))
}
