//! Keeping this node a member of the cluster, and running the partitions that are assigned to it.
//!
//! The supervisor is several loops on one task, so that none waits for another's answer from NATS. `own_lease` and
//! `other_leases` have those for leases. Here one keeps the membership, and one starts and stops the partitions.

mod membership;
mod other_leases;
mod own_lease;
mod runner;
mod slot;
mod status;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use weirmq_api::cluster::ClusterStatus;
use weirmq_engine::Time;
use weirmq_net::NodeId;
use weirmq_registry::partition_of;

use self::membership::{LocalState, Stage};
pub(crate) use self::membership::{Member, Membership};
use self::other_leases::OtherLeases;
use self::own_lease::OwnLease;
pub(crate) use self::runner::DiskClaims;
use self::slot::Slot;
use self::status::StatusPublisher;
use crate::error::{Error, Result};
use crate::node::NodeShared;
use crate::streams::{PartitionReport, Report};

const DRIVE_INTERVAL: Duration = Duration::from_millis(100);
/// How often the membership is read when no notice says that it has changed.
const MEMBERSHIP_POLL: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// How often it is checked that NATS has lost nothing.
const LOSS_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// A node that alone cannot verify NATS's sync setting for this long gives up its partitions.
const STANDBY_AFTER: Duration = Duration::from_secs(10);
/// How long a node that leaves waits for the others to run its partitions.
const LEAVING_TIME: Duration = Duration::from_secs(10);

pub(crate) struct Supervisor {
    shared: Arc<NodeShared>,
    state: Mutex<State>,
    /// Wake the loop that keeps the membership, and the one that renews the lease.
    sync_now: Notify,
    renew_now: Notify,
}

struct State {
    /// Its id is that of the lease's term, once the partitions have been driven.
    me: Member,
    lease: OwnLease,
    others: OtherLeases,
    /// The newest that it has seen.
    membership: Membership,
    /// Its sequence in the stream.
    sequence: u64,
    /// By partition.
    slots: Vec<Slot>,
    /// The partitions to run. One is added only once NATS has confirmed a membership that says so.
    wanted: Vec<usize>,
    /// By partition, as of the last renewal.
    reports: Vec<PartitionReport>,
    sync_fault_since: Option<Time>,
    status: StatusPublisher,
}

/// A membership that this node wants to write.
struct Proposal {
    /// The node's id when it was made.
    by: NodeId,
    after_sequence: u64,
    membership: Membership,
    wanted: Vec<usize>,
}

impl Supervisor {
    /// The id in `me` is replaced.
    pub fn new(shared: Arc<NodeShared>, me: Member) -> (Self, watch::Receiver<Arc<ClusterStatus>>) {
        let count = shared.cluster.streams.logs.len();
        let lease = OwnLease::new(shared.now());
        let me = Member { id: lease.id(), ..me };
        let (status, receiver) = StatusPublisher::new(&me, count);
        let state = State {
            me,
            lease,
            others: OtherLeases::default(),
            membership: Membership::new(count),
            sequence: 0,
            slots: (0..count).map(|_| Slot::default()).collect(),
            wanted: Vec::new(),
            reports: vec![PartitionReport::default(); count],
            sync_fault_since: None,
            status,
        };
        (
            Self { shared, state: Mutex::new(state), sync_now: Notify::new(), renew_now: Notify::new() },
            receiver,
        )
    }

    /// Ends once the node has left and others run its partitions, when its own disk fails, or when NATS has lost data.
    pub async fn run(self) -> Result<()> {
        let outcome = tokio::select! {
            outcome = self.drive_until_left() => outcome,
            error = self.keep_lease() => Err(error),
            error = self.watch_for_loss() => Err(error),
            never = self.keep_membership() => match never {},
            never = self.watch_other_leases() => match never {},
            never = self.follow_notices() => match never {},
        };
        self.state.lock().slots.iter_mut().for_each(Slot::abandon);
        self.shared.metadata.set_cut_off(true);
        self.shared.save_identity();
        outcome
    }

    async fn watch_for_loss(&self) -> Error {
        let cluster = &self.shared.cluster;
        loop {
            sleep(LOSS_CHECK_INTERVAL).await;
            if let Err(error @ Error::DataLost(_)) = cluster.identity.check(&cluster.streams).await {
                return error;
            }
        }
    }

    /// What this node tells the others with a renewal.
    fn report(&self) -> Report {
        let logs = &self.shared.cluster.streams.logs;
        let mut connections = vec![0; logs.len()];
        for broker in self.shared.registry.auth_index().brokers() {
            connections[partition_of(broker.id(), logs.len())] += broker.connections();
        }
        let state = &mut *self.state.lock();
        let serving = state.slots.iter().enumerate().filter_map(|(index, slot)| {
            let runner = slot.runner()?;
            let report = PartitionReport {
                connections: connections[index],
                log_bytes: runner.store()?.stats().log_bytes,
                lag_bytes: runner.partition().journal.backlog(),
                end: logs[index].stream.highest_known(),
            };
            Some((index, report))
        });
        let report = Report {
            membership: state.sequence,
            has_sync_fault: state.sync_fault_since.is_some(),
            partitions: serving.collect(),
        };
        state.reports =
            (0..logs.len()).map(|index| report.partitions.get(&index).copied().unwrap_or_default()).collect();
        report
    }
}

/// Starting and stopping partitions. Nothing here waits for NATS.
impl Supervisor {
    async fn drive_until_left(&self) -> Result<()> {
        let mut leave_by = None;
        let mut last_seen = None;
        loop {
            {
                let now = self.shared.now();
                let state = &mut *self.state.lock();
                self.drive(state, now)?;
                if state.me.is_leaving
                    && state.has_left(now >= *leave_by.get_or_insert(now + LEAVING_TIME), now)
                {
                    return Ok(());
                }
                let stages = Vec::from_iter(state.slots.iter().map(|slot| slot.stage(now)));
                let seen = Some((state.me.clone(), state.lease.holds(now), stages));
                if seen != last_seen {
                    last_seen = seen;
                    self.sync_now.notify_one();
                }
            }
            let _ = timeout(DRIVE_INTERVAL, self.shared.changed.notified()).await;
        }
    }

    fn drive(&self, state: &mut State, now: Time) -> Result<()> {
        let shared = &self.shared;
        state.lease.give_up_if_due(shared.cluster.streams.leases.is_connected(), now);
        if state.me.id != state.lease.id() {
            state.me.id = state.lease.id();
            state.wanted.clear();
        }
        state.me.is_leaving = shared.is_leaving.load(Ordering::Relaxed);
        state.update_standby(shared.cluster.sync_check.fault().is_some(), now);

        let State { me, membership, wanted, lease, slots, .. } = state;
        for (index, slot) in slots.iter_mut().enumerate() {
            slot.collect(index, now)?;
            match lease.until().filter(|_| membership.assignments[index].owner == Some(me.id)) {
                Some(until) if wanted.contains(&index) && !me.is_leaving => {
                    slot.run(shared, index, until, membership.has_other_candidate(index, me.id));
                }
                Some(until) => slot.hand_over(until),
                None => slot.abandon(),
            }
        }
        *shared.stores.lock() =
            state.slots.iter().filter_map(|slot| slot.runner()?.store().cloned()).collect();
        status::publish(state, shared, now);
        Ok(())
    }
}

/// Keeping the membership.
impl Supervisor {
    async fn keep_membership(&self) -> Infallible {
        loop {
            match self.sync_membership().await {
                Ok(()) => drop(timeout(MEMBERSHIP_POLL, self.sync_now.notified()).await),
                Err(error) if error.is_transient() => sleep(RETRY_PAUSE).await,
                Err(error) => {
                    tracing::error!("{error}");
                    sleep(MEMBERSHIP_POLL).await;
                }
            }
        }
    }

    /// Reads the membership, and replaces it if there is anything to change.
    async fn sync_membership(&self) -> Result<()> {
        let streams = &self.shared.cluster.streams;
        let (sequence, newest) = streams.membership.newest().await?;
        if let Some(bytes) = newest.filter(|_| sequence > self.state.lock().sequence) {
            let membership = Membership::decode(&bytes, streams.logs.len());
            let membership = membership.ok_or_else(|| streams.membership.stream.foreign(sequence))?;
            self.state.lock().set_membership(membership, sequence, self.shared.now());
            self.shared.changed.notify_one();
        }
        let Some(proposal) = self.state.lock().propose(self.shared.now()) else { return Ok(()) };
        self.shared.changed.notify_one();
        streams.membership.try_append(proposal.after_sequence, &proposal.membership.encode()).await?;
        let mut state = self.state.lock();
        state.set_membership(proposal.membership, proposal.after_sequence + 1, self.shared.now());
        if proposal.by == state.me.id {
            state.wanted = proposal.wanted;
        }
        self.shared.changed.notify_one();
        // The renewal's notice tells the others.
        self.renew_now.notify_one();
        Ok(())
    }
}

impl State {
    fn set_membership(&mut self, membership: Membership, sequence: u64, now: Time) {
        let others = membership.members.iter().filter(|member| member.lock != self.me.lock);
        self.others.set_members(&Vec::from_iter(others.map(|member| member.id)), now);
        self.membership = membership;
        self.sequence = sequence;
    }

    /// `None` if there is nothing to change, or no lease to do it with.
    fn propose(&mut self, now: Time) -> Option<Proposal> {
        if !self.lease.holds(now) || self.me.id != self.lease.id() {
            return None;
        }
        let local = Vec::from_iter(self.slots.iter().zip(&self.reports).map(|(slot, report)| LocalState {
            stage: slot.stage(now),
            connections: report.connections,
            fault: slot.fault(),
        }));
        let mut membership = self.membership.clone();
        let wanted = membership.rebalance(&self.me, &self.others.revoked(), &local);
        // The write may be stored without being confirmed, so what it lets go of must not start meanwhile.
        self.wanted.retain(|index| wanted.contains(index));
        let has_changes = membership != self.membership || wanted.len() > self.wanted.len();
        has_changes.then_some(Proposal { by: self.me.id, after_sequence: self.sequence, membership, wanted })
    }

    fn update_standby(&mut self, has_sync_fault: bool, now: Time) {
        self.sync_fault_since = has_sync_fault.then(|| self.sync_fault_since.unwrap_or(now));
        self.me.is_standby = self.sync_fault_since.is_some_and(|since| now >= since + STANDBY_AFTER)
            && self.others.has_node_without_sync_fault(now);
    }

    /// For a node that is leaving.
    fn has_left(&self, is_overdue: bool, now: Time) -> bool {
        let membership = &self.membership;
        let is_idle = self
            .slots
            .iter()
            .all(|slot| !matches!(slot.stage(now), Stage::Stopping | Stage::Opening | Stage::Serving));
        let is_replaced = membership.member(self.me.id).is_none()
            && (membership.is_settled() || membership.members.iter().all(|member| member.is_leaving));
        is_idle && (is_replaced || is_overdue || !self.lease.holds(now))
    }
}
