//! Keeping this node a member of the cluster, and running the partitions that are assigned to it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;
use weirmq_api::cluster::{ClusterStatus, NodeStatus, PartitionStatus};
use weirmq_engine::Time;
use weirmq_net::NodeId;
use weirmq_registry::partition_of;

use crate::error::{Error, Result};
use crate::membership::{Member, Membership, PartitionAssignment, Stage};
use crate::node::NodeShared;
use crate::runner::PartitionRunner;

const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
/// How long a lease holds, from when its renewal was sent.
const LEASE_TIME: Duration = Duration::from_secs(8);
/// When another node may take over, from when it first saw that renewal. The extra second covers clocks that
/// run at different rates.
const TAKEOVER_TIME: Duration = Duration::from_secs(9);
const SILENT_AFTER: Duration = Duration::from_secs(3);
/// How often the membership is read, and how often while partitions are moving.
const SETTLED_POLL: Duration = Duration::from_millis(250);
const MOVING_POLL: Duration = Duration::from_millis(50);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A node that waits this long for the cluster to settle says that it is ready anyway.
const SETTLING_TIME: Duration = Duration::from_secs(30);
/// How long a node that leaves waits for the others to run its partitions.
const LEAVING_TIME: Duration = Duration::from_secs(10);
/// The membership must stay within one message.
const FAULT_CHARS: usize = 400;

pub(crate) struct Supervisor {
    shared: Arc<NodeShared>,
    me: Member,
    status: watch::Sender<Arc<ClusterStatus>>,
    /// The newest that it has seen.
    membership: Membership,
    /// Its sequence in the stream.
    sequence: u64,
    /// When the last renewal that has been confirmed was sent.
    renewed_at: Option<Time>,
    /// Each node's count of renewals, and since when it has been that.
    renewals_seen: HashMap<NodeId, (u64, Time)>,
    /// By partition.
    slots: Vec<Slot>,
    /// The partitions to run, as of the last membership that this node has written.
    wanted: Vec<usize>,
    /// When this node says that it is ready even if the cluster has not settled.
    settle_by: Option<Time>,
    last_error: Option<String>,
}

#[derive(Default)]
struct Slot {
    runner: Option<PartitionRunner>,
    /// Why the last runner failed, and when.
    fault: Option<(String, Time)>,
}

impl Supervisor {
    pub fn new(shared: Arc<NodeShared>, me: Member) -> (Self, watch::Receiver<Arc<ClusterStatus>>) {
        let count = shared.cluster.config.partitions;
        let (status, receiver) = watch::channel(Arc::new(ClusterStatus {
            me: me.id,
            name: me.name.clone(),
            has_lease: false,
            sync_fault: None,
            is_leaving: false,
            has_settled: false,
            nodes: Vec::new(),
            partitions: vec![PartitionStatus::default(); count],
        }));
        let supervisor = Self {
            shared,
            me,
            status,
            membership: Membership::new(count),
            sequence: 0,
            renewed_at: None,
            renewals_seen: HashMap::new(),
            slots: (0..count).map(|_| Slot::default()).collect(),
            wanted: Vec::new(),
            settle_by: None,
            last_error: None,
        };
        (supervisor, receiver)
    }

    /// Ends once the node has left and others run its partitions, or when its own disk fails.
    pub async fn run(mut self) -> Result<()> {
        let mut leave_by = None;
        loop {
            self.me.is_leaving = self.shared.is_leaving.load(Ordering::Relaxed);
            self.collect_ended_runners()?;
            // A lapse must not wait for an answer that may never come.
            let time_left = self.lease().map_or(LEASE_TIME, |until| until.until(self.shared.now()));
            if let Ok(outcome) = timeout(time_left, self.sync_membership()).await {
                self.last_error = outcome.err().map(|error| error.to_string());
            }
            self.drive_runners();
            self.publish_status();
            let membership = &self.membership;
            let is_idle = self.slots.iter().all(|slot| slot.runner.is_none());
            let is_replaced = membership.member(self.me.id).is_none()
                && (membership.is_settled() || membership.members.iter().all(|member| member.is_leaving));
            let now = self.shared.now();
            let is_overdue = self.me.is_leaving && now >= *leave_by.get_or_insert(now + LEAVING_TIME);
            if self.me.is_leaving && is_idle && (is_replaced || is_overdue || self.lease().is_none()) {
                return Ok(());
            }
            let is_settled = membership.is_settled() && self.last_error.is_none();
            let _ =
                timeout(if is_settled { SETTLED_POLL } else { MOVING_POLL }, self.shared.changed.notified())
                    .await;
        }
    }

    /// When this node's lease ends, while it holds.
    fn lease(&self) -> Option<Time> {
        self.renewed_at.map(|at| at + LEASE_TIME).filter(|&until| self.shared.now() < until)
    }

    fn collect_ended_runners(&mut self) -> Result<()> {
        for (index, slot) in self.slots.iter_mut().enumerate() {
            let Some(outcome) = slot.runner.as_ref().and_then(PartitionRunner::poll) else { continue };
            slot.runner = None;
            let fault = match outcome {
                Ok(()) | Err(Error::LeaseLapsed) => continue,
                Err(Error::Store(
                    error @ (weirmq_store::Error::Io { .. } | weirmq_store::Error::Index(_)),
                )) => return Err(error.into()),
                Err(error) => error.to_string(),
            };
            if slot.fault.as_ref().is_none_or(|(old, _)| *old != fault) {
                tracing::warn!("partition {index} has stopped here: {fault}");
            }
            slot.fault = Some((fault, self.shared.now()));
        }
        Ok(())
    }

    /// Reads the membership, and replaces it if there is anything to change or the lease is due.
    async fn sync_membership(&mut self) -> Result<()> {
        let shared = Arc::clone(&self.shared);
        let stream = &shared.cluster.membership;
        let (sequence, newest) = stream.newest().await?;
        if let Some(bytes) = newest
            && sequence > self.sequence
        {
            let membership = serde_json::from_slice(&bytes)
                .ok()
                .filter(|membership: &Membership| membership.assignments.len() == self.slots.len());
            self.membership = membership.ok_or_else(|| stream.foreign(sequence))?;
            self.sequence = sequence;
        }
        let now = shared.now();
        let lapsed = self.observe_renewals();
        let stages = Vec::from_iter(
            self.slots
                .iter()
                .map(|slot| slot.runner.as_ref().map_or(Stage::Idle, |runner| runner.stage(now))),
        );
        let mut membership = self.membership.clone();
        let wanted = membership.rebalance(&self.me, &lapsed, &stages);
        if membership == self.membership && self.renewed_at.is_some_and(|at| now < at + RENEWAL_INTERVAL) {
            self.wanted = wanted;
            return Ok(());
        }
        self.add_own_report(&mut membership);
        stream
            .try_append(self.sequence, &serde_json::to_vec(&membership).expect("this type always encodes"))
            .await?;
        self.membership = membership;
        self.sequence += 1;
        self.wanted = wanted;
        self.renewed_at = Some(now);
        Ok(())
    }

    /// Notes who has renewed, and gives those whose leases have surely ended.
    fn observe_renewals(&mut self) -> Vec<NodeId> {
        let now = self.shared.now();
        let mut old = std::mem::take(&mut self.renewals_seen);
        // Silence while this node could not write either says little about the others.
        if self.lease().is_none() {
            old.clear();
        }
        for Member { id, renewals, .. } in &self.membership.members {
            let since = old.get(id).filter(|(count, _)| count == renewals).map_or(now, |&(_, since)| since);
            self.renewals_seen.insert(*id, (*renewals, since));
        }
        self.renewals_seen
            .iter()
            .filter(|(_, (_, since))| now >= *since + TAKEOVER_TIME)
            .map(|(&id, _)| id)
            .collect()
    }

    /// Adds this node's renewal and figures.
    fn add_own_report(&self, membership: &mut Membership) {
        if let Some(own) = membership.members.iter_mut().find(|member| member.id == self.me.id) {
            own.renewals += 1;
        }
        let mut connections = vec![0; self.slots.len()];
        for broker in self.shared.registry.auth_index().brokers() {
            connections[partition_of(broker.id(), self.slots.len())] += broker.connections();
        }
        for (index, assignment) in membership.assignments.iter_mut().enumerate() {
            if assignment.owner != Some(self.me.id) {
                continue;
            }
            let Slot { runner, fault } = &self.slots[index];
            assignment.connections = connections[index];
            assignment.log_bytes =
                runner.as_ref().and_then(PartitionRunner::store).map_or(0, |store| store.stats().log_bytes);
            assignment.lag_bytes = runner.as_ref().map_or(0, |runner| runner.partition().journal.backlog());
            assignment.fault = fault
                .as_ref()
                .filter(|_| !assignment.is_serving)
                .map(|(text, _)| text.chars().take(FAULT_CHARS).collect());
        }
    }

    /// Starts and stops runners, and passes the node's lease on to them.
    fn drive_runners(&mut self) {
        let lease = self.lease();
        let now = self.shared.now();
        for (index, slot) in self.slots.iter_mut().enumerate() {
            let lease = lease.filter(|_| self.membership.assignments[index].owner == Some(self.me.id));
            let is_wanted = self.wanted.contains(&index) && !self.me.is_leaving;
            match (&slot.runner, lease) {
                (Some(runner), lease) => {
                    runner.partition().lease.renew(now, lease.unwrap_or(Time(0)));
                    match runner.stage(now) {
                        Stage::Serving if is_wanted => slot.fault = None,
                        Stage::Opening if is_wanted => {}
                        _ => runner.stop(),
                    }
                }
                (None, Some(until))
                    if is_wanted && slot.fault.as_ref().is_none_or(|(_, at)| now >= *at + RETRY_PAUSE) =>
                {
                    slot.runner = Some(PartitionRunner::start(&self.shared, index, until));
                }
                (None, _) => {}
            }
        }
        *self.shared.stores.lock() =
            self.slots.iter().filter_map(|slot| slot.runner.as_ref()?.store().cloned()).collect();
    }

    /// Tells the rest of the node how the cluster stands.
    fn publish_status(&mut self) {
        let old = Arc::clone(&self.status.borrow());
        let now = self.shared.now();
        let membership = &self.membership;
        let has_lease = self.lease().is_some();
        let is_overdue = has_lease && now >= *self.settle_by.get_or_insert(now + SETTLING_TIME);
        let is_silent =
            |id| self.renewals_seen.get(&id).is_some_and(|&(_, since)| now >= since + SILENT_AFTER);
        let nodes = membership.members.iter().cloned().map(
            |Member { id, name, address, version, is_leaving, .. }| NodeStatus {
                id,
                name,
                address,
                version,
                is_leaving,
                is_silent: is_silent(id),
            },
        );
        let partitions = membership.assignments.iter().cloned().map(
            |PartitionAssignment { owner, is_serving, fault, connections, log_bytes, lag_bytes }| {
                PartitionStatus { owner, is_serving, fault, connections, log_bytes, lag_bytes }
            },
        );
        let new = ClusterStatus {
            has_lease,
            sync_fault: self
                .shared
                .cluster
                .sync_check
                .fault()
                .map(|fault| Error::SyncUnverified(fault).to_string()),
            is_leaving: self.me.is_leaving,
            has_settled: old.has_settled || is_overdue || (has_lease && membership.is_settled()),
            nodes: nodes.collect(),
            partitions: partitions.collect(),
            name: old.name.clone(),
            ..*old
        };
        self.shared.metadata.set_cut_off(!has_lease && self.renewed_at.is_some());
        self.log_changes(&old, &new);
        let reachable = |status: &ClusterStatus| {
            Arc::from_iter(status.nodes.iter().filter(|_| status.has_lease).map(|node| node.id))
        };
        let before: Arc<[_]> = reachable(&old);
        let after = reachable(&new);
        if new != *old {
            self.status.send_replace(Arc::new(new));
        }
        if before != after {
            self.shared.workers.retain_relays(&after);
        }
    }

    fn log_changes(&self, old: &ClusterStatus, new: &ClusterStatus) {
        match (old.has_lease, new.has_lease) {
            (true, false) => tracing::error!(
                "this node's lease has lapsed, so it has closed its clients and refuses new ones. {}",
                self.last_error.as_deref().unwrap_or("It has not run for a while")
            ),
            (false, true) if old.has_settled => {
                tracing::info!("this node is in touch with the cluster again")
            }
            _ => {}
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
}
