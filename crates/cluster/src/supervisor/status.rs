//! Telling the rest of the node, and the log, how the cluster stands.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use weirmq_api::cluster::{ClusterStatus, LeaseStatus, NodeStatus, PartitionStatus};
use weirmq_engine::Time;
use weirmq_net::NodeId;

use super::State;
use super::membership::{Assignment, Member};
use crate::error::Error;
use crate::node::NodeShared;
use crate::streams::PartitionReport;

/// A node that waits this long for the cluster to settle says that it is ready anyway.
const SETTLING_TIME: Duration = Duration::from_secs(30);

pub(super) struct StatusPublisher {
    sender: watch::Sender<Arc<ClusterStatus>>,
    /// When this node says that it is ready even if the cluster has not settled. It is set by the first renewal.
    settle_by: Option<Time>,
}

impl StatusPublisher {
    pub fn new(me: &Member, partitions: usize) -> (Self, watch::Receiver<Arc<ClusterStatus>>) {
        let (sender, receiver) = watch::channel(Arc::new(ClusterStatus {
            me: me.id,
            name: me.name.clone(),
            lease: LeaseStatus::None,
            is_nats_full: false,
            sync_fault: None,
            storage: None,
            is_leaving: false,
            has_settled: false,
            nodes: Vec::new(),
            partitions: vec![PartitionStatus::default(); partitions],
        }));
        (Self { sender, settle_by: None }, receiver)
    }
}

pub(super) fn publish(state: &mut State, shared: &NodeShared, now: Time) {
    let old = Arc::clone(&state.status.sender.borrow());
    let lease = match state.lease.until() {
        Some(until) if now < until => LeaseStatus::Held,
        Some(_) => LeaseStatus::Overdue,
        None => LeaseStatus::None,
    };
    let has_lease = lease == LeaseStatus::Held;
    let has_waited = has_lease && now >= *state.status.settle_by.get_or_insert(now + SETTLING_TIME);
    let State { me, membership, .. } = &*state;
    let is_settled = has_lease && membership.member(me.id).is_some() && membership.is_settled();
    let storage = shared.cluster.storage.status();
    let new = ClusterStatus {
        me: me.id,
        name: me.name.clone(),
        lease,
        is_nats_full: matches!(state.lease.error(), Some(Error::NatsFull(_)))
            || storage.is_some_and(|storage| storage.used_bytes >= storage.limit_bytes),
        sync_fault: shared.cluster.sync_check.fault().map(|fault| Error::SyncUnverified(fault).to_string()),
        storage,
        is_leaving: me.is_leaving,
        has_settled: old.has_settled || has_waited || is_settled,
        nodes: membership.members.iter().map(|member| node_status(member, state, now)).collect(),
        partitions: (0..membership.assignments.len()).map(|index| partition_status(index, state)).collect(),
    };
    shared.metadata.set_cut_off(!has_lease && state.status.settle_by.is_some());
    log_changes(&old, &new, state.lease.error());
    let (before, after) = (relay_targets(&old), relay_targets(&new));
    if new != *old {
        state.status.sender.send_replace(Arc::new(new));
    }
    if before != after {
        shared.workers.retain_relays(&after);
    }
}

fn node_status(member: &Member, state: &State, now: Time) -> NodeStatus {
    let Member { id, name, address, version, is_leaving, is_standby, .. } = member.clone();
    let failed = state.membership.assignments.iter().filter(|assignment| assignment.failed_on.contains(&id));
    NodeStatus {
        id,
        name,
        address,
        version,
        is_leaving,
        is_standby,
        is_silent: state.others.is_silent(id, now),
        failed_partitions: failed.count(),
    }
}

fn partition_status(index: usize, state: &State) -> PartitionStatus {
    let Assignment { owner, is_serving, fault, .. } = state.membership.assignments[index].clone();
    let report = match owner {
        Some(id) if id == state.me.id => Some(&state.reports[index]),
        Some(id) => state.others.report_of(id).and_then(|report| report.partitions.get(&index)),
        None => None,
    };
    let PartitionReport { connections, log_bytes, lag_bytes, .. } = report.copied().unwrap_or_default();
    PartitionStatus { owner, is_serving, fault, connections, log_bytes, lag_bytes }
}

/// The nodes to which clients stay relayed.
fn relay_targets(status: &ClusterStatus) -> Arc<[NodeId]> {
    status.nodes.iter().filter(|_| status.lease != LeaseStatus::None).map(|node| node.id).collect()
}

fn log_changes(old: &ClusterStatus, new: &ClusterStatus, lease_error: Option<&Error>) {
    let why = || lease_error.map_or("it has not run for a while".into(), Error::to_string);
    match new.lease {
        unchanged if unchanged == old.lease => {}
        LeaseStatus::Overdue => tracing::warn!(
            "this node's lease is overdue, so its brokers are paused and it refuses new clients: {}",
            why()
        ),
        LeaseStatus::None => {
            tracing::error!(
                "this node's lease has lapsed, so it has closed its clients and refuses new ones: {}",
                why()
            )
        }
        LeaseStatus::Held if old.has_settled => {
            tracing::info!("this node is in touch with the cluster again")
        }
        LeaseStatus::Held => {}
    }
    if new.is_nats_full && !old.is_nats_full && matches!(lease_error, Some(Error::NatsFull(_))) {
        tracing::error!("{}", why());
    }
    match &new.sync_fault {
        unchanged if *unchanged == old.sync_fault => {}
        Some(fault) => tracing::error!("{fault}"),
        None => tracing::info!("every NATS server is known to sync, so acknowledgements go on"),
    }
    for node in old.nodes.iter().filter(|node| new.node(node.id).is_none()) {
        tracing::info!("the node {} has left the cluster", node.name);
    }
    for node in new.nodes.iter().filter(|node| old.node(node.id).is_none()) {
        tracing::info!("the node {} at {} is in the cluster", node.name, node.address);
    }
}
