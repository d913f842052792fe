//! Keeping this node in the roster, and running the partitions that the roster gives it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;
use weirmq_api::cluster::{Node, PartitionStatus, View};
use weirmq_engine::Time;
use weirmq_net::NodeId;

use crate::error::{Error, Result};
use crate::membership::{Member, Roster, Seat, Stage};
use crate::node::Shared;
use crate::runner::Term;

const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
/// From when a renewal was sent.
const LEASE_TIME: Duration = Duration::from_secs(8);
/// From when another node first saw that renewal. The difference covers clocks that run at different rates.
const TAKEOVER_TIME: Duration = Duration::from_secs(9);
const SILENT_AFTER: Duration = Duration::from_secs(3);
/// How often the roster is read, and how often while partitions are moving.
const CALM_POLL: Duration = Duration::from_millis(250);
const BUSY_POLL: Duration = Duration::from_millis(50);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A node that waits this long for the cluster to settle says that it is ready anyway.
const SETTLING_TIME: Duration = Duration::from_secs(30);
/// How long a node that leaves waits for the others to run its partitions.
const LEAVING_TIME: Duration = Duration::from_secs(10);
/// The roster must stay within one message.
const FAULT_CHARS: usize = 400;

pub(crate) struct Supervisor {
    shared: Arc<Shared>,
    me: Member,
    view: watch::Sender<Arc<View>>,
    /// The newest that it has seen, and its place.
    roster: (u64, Roster),
    /// When the last renewal that has been confirmed was sent.
    renewed_at: Option<Time>,
    /// Each node's count of renewals, and since when it has been that.
    heard: HashMap<NodeId, (u64, Time)>,
    /// By partition.
    slots: Vec<Slot>,
    /// As of the last roster that this node has written.
    wanted: Vec<usize>,
    settle_by: Option<Time>,
    trouble: Option<String>,
}

#[derive(Default)]
struct Slot {
    term: Option<Term>,
    /// Why the last term failed, and when.
    fault: Option<(String, Time)>,
}

impl Supervisor {
    pub fn new(shared: Arc<Shared>, me: Member) -> (Self, watch::Receiver<Arc<View>>) {
        let count = shared.cluster.charter.partitions;
        let (view, receiver) = watch::channel(Arc::new(View {
            me: me.id,
            name: me.name.clone(),
            is_in_touch: false,
            sync_fault: None,
            is_leaving: false,
            has_settled: false,
            nodes: Vec::new(),
            partitions: vec![PartitionStatus::default(); count],
        }));
        let (renewed_at, heard, wanted, settle_by, trouble) = Default::default();
        let (roster, slots) = ((0, Roster::new(count)), (0..count).map(|_| Slot::default()).collect());
        (Self { shared, me, view, roster, renewed_at, heard, slots, wanted, settle_by, trouble }, receiver)
    }

    /// Ends once the node has left and others run its partitions, or when its own disk fails.
    pub async fn run(mut self) -> Result<()> {
        let mut leave_by = None;
        loop {
            self.me.is_leaving = self.shared.is_leaving.load(Ordering::Relaxed);
            self.reap()?;
            // A lapse must not wait for an answer that may never come.
            let patience = self.lease().map_or(LEASE_TIME, |until| until.until(self.shared.now()));
            if let Ok(outcome) = timeout(patience, self.confer()).await {
                self.trouble = outcome.err().map(|error| error.to_string());
            }
            self.steer();
            self.publish();
            let (_, roster) = &self.roster;
            let is_idle = self.slots.iter().all(|slot| slot.term.is_none());
            let is_relieved = roster.member(self.me.id).is_none()
                && (roster.is_settled() || roster.members.iter().all(|member| member.is_leaving));
            let now = self.shared.now();
            let is_overdue = self.me.is_leaving && now >= *leave_by.get_or_insert(now + LEAVING_TIME);
            if self.me.is_leaving && is_idle && (is_relieved || is_overdue || self.lease().is_none()) {
                return Ok(());
            }
            let is_calm = roster.is_settled() && self.trouble.is_none();
            let _ =
                timeout(if is_calm { CALM_POLL } else { BUSY_POLL }, self.shared.changed.notified()).await;
        }
    }

    /// When this node's lease ends, while it holds.
    fn lease(&self) -> Option<Time> {
        self.renewed_at.map(|at| at + LEASE_TIME).filter(|&until| self.shared.now() < until)
    }

    fn reap(&mut self) -> Result<()> {
        for (index, slot) in self.slots.iter_mut().enumerate() {
            let Some(outcome) = slot.term.as_ref().and_then(Term::poll) else { continue };
            slot.term = None;
            let fault = match outcome {
                Ok(()) | Err(Error::Lapsed) => continue,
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

    /// Reads the roster, and replaces it if there is anything to change or the lease is due.
    async fn confer(&mut self) -> Result<()> {
        let shared = Arc::clone(&self.shared);
        let (tape, (place, bytes)) = (&shared.cluster.roster, shared.cluster.roster.newest().await?);
        if let Some(bytes) = bytes.filter(|_| place > self.roster.0) {
            let roster = serde_json::from_slice(&bytes)
                .ok()
                .filter(|roster: &Roster| roster.seats.len() == self.slots.len());
            self.roster = (place, roster.ok_or_else(|| tape.foreign(place))?);
        }
        let (now, lapsed) = (shared.now(), self.listen());
        let stages = Vec::from_iter(
            self.slots.iter().map(|slot| slot.term.as_ref().map_or(Stage::Idle, |term| term.stage(now))),
        );
        let mut roster = self.roster.1.clone();
        let wanted = roster.revise(&self.me, &lapsed, &stages);
        if roster == self.roster.1 && self.renewed_at.is_some_and(|at| now < at + RENEWAL_INTERVAL) {
            self.wanted = wanted;
            return Ok(());
        }
        self.report(&mut roster);
        tape.offer(self.roster.0, &serde_json::to_vec(&roster).expect("this type always encodes")).await?;
        (self.roster, self.wanted, self.renewed_at) = ((self.roster.0 + 1, roster), wanted, Some(now));
        Ok(())
    }

    /// Notes who has renewed, and gives those whose leases have surely ended.
    fn listen(&mut self) -> Vec<NodeId> {
        let (now, mut old) = (self.shared.now(), std::mem::take(&mut self.heard));
        // Silence while this node could not write either says little about the others.
        if self.lease().is_none() {
            old.clear();
        }
        for Member { id, renewals, .. } in &self.roster.1.members {
            let since = old.get(id).filter(|(count, _)| count == renewals).map_or(now, |&(_, since)| since);
            self.heard.insert(*id, (*renewals, since));
        }
        self.heard.iter().filter(|(_, (_, since))| now >= *since + TAKEOVER_TIME).map(|(&id, _)| id).collect()
    }

    /// Adds this node's renewal and figures.
    fn report(&self, roster: &mut Roster) {
        roster.members.iter_mut().filter(|member| member.id == self.me.id).for_each(|own| own.renewals += 1);
        let connections = self.shared.registry.connections(self.slots.len());
        let all = roster.seats.iter_mut().zip(&self.slots).zip(connections);
        for ((seat, Slot { term, fault }), connections) in
            all.filter(|((seat, _), _)| seat.owner == Some(self.me.id))
        {
            seat.connections = connections;
            seat.log_bytes = term.as_ref().and_then(Term::store).map_or(0, |store| store.stats().log_bytes);
            seat.lag_bytes = term.as_ref().map_or(0, |term| term.host.journal.backlog());
            seat.fault = fault
                .as_ref()
                .filter(|_| !seat.is_serving)
                .map(|(text, _)| text.chars().take(FAULT_CHARS).collect());
        }
    }

    /// Renews, starts and stops terms.
    fn steer(&mut self) {
        let (lease, now) = (self.lease(), self.shared.now());
        for (index, slot) in self.slots.iter_mut().enumerate() {
            let lease = lease.filter(|_| self.roster.1.seats[index].owner == Some(self.me.id));
            let is_wanted = self.wanted.contains(&index) && !self.me.is_leaving;
            match (&slot.term, lease) {
                (Some(term), lease) => {
                    term.host.lease.renew(now, lease.unwrap_or(Time(0)));
                    match term.stage(now) {
                        Stage::Serving if is_wanted => slot.fault = None,
                        Stage::Opening if is_wanted => {}
                        _ => term.stop(),
                    }
                }
                (None, Some(until))
                    if is_wanted && slot.fault.as_ref().is_none_or(|(_, at)| now >= *at + RETRY_PAUSE) =>
                {
                    slot.term = Some(Term::begin(&self.shared, index, until));
                }
                (None, _) => {}
            }
        }
        *self.shared.stores.lock() =
            self.slots.iter().filter_map(|slot| slot.term.as_ref()?.store().cloned()).collect();
    }

    /// Tells the rest of the node.
    fn publish(&mut self) {
        let (old, now, (_, roster)) = (Arc::clone(&self.view.borrow()), self.shared.now(), &self.roster);
        let is_in_touch = self.lease().is_some();
        let is_overdue = is_in_touch && now >= *self.settle_by.get_or_insert(now + SETTLING_TIME);
        let is_silent = |id| self.heard.get(&id).is_some_and(|&(_, since)| now >= since + SILENT_AFTER);
        let nodes = roster.members.iter().cloned().map(
            |Member { id, name, address, version, is_leaving, .. }| Node {
                id,
                name,
                address,
                version,
                is_leaving,
                is_silent: is_silent(id),
            },
        );
        let partitions = roster.seats.iter().cloned().map(
            |Seat { owner, is_serving, fault, connections, log_bytes, lag_bytes }| PartitionStatus {
                owner,
                is_serving,
                fault,
                connections,
                log_bytes,
                lag_bytes,
            },
        );
        let new = View {
            is_in_touch,
            sync_fault: self
                .shared
                .cluster
                .sync_check
                .fault()
                .map(|fault| Error::SyncUnverified(fault).to_string()),
            is_leaving: self.me.is_leaving,
            has_settled: old.has_settled || is_overdue || (is_in_touch && roster.is_settled()),
            nodes: nodes.collect(),
            partitions: partitions.collect(),
            name: old.name.clone(),
            ..*old
        };
        self.shared.directory.is_cut_off.store(!is_in_touch && self.renewed_at.is_some(), Ordering::Relaxed);
        self.log_changes(&old, &new);
        let reachable =
            |view: &View| Arc::from_iter(view.nodes.iter().filter(|_| view.is_in_touch).map(|node| node.id));
        let (before, after): (Arc<[_]>, Arc<[_]>) = (reachable(&old), reachable(&new));
        if new != *old {
            self.view.send_replace(Arc::new(new));
        }
        if before != after {
            self.shared.remote.keep_relays(&after);
        }
    }

    fn log_changes(&self, old: &View, new: &View) {
        match (old.is_in_touch, new.is_in_touch) {
            (true, false) => tracing::error!(
                "this node's lease has lapsed, so it has closed its clients and refuses new ones. {}",
                self.trouble.as_deref().unwrap_or("It has not run for a while")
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
        let only_in = |one: &View, other: &View| {
            Vec::from_iter(one.nodes.iter().filter(|node| other.node(node.id).is_none()).cloned())
        };
        only_in(old, new)
            .iter()
            .for_each(|node| tracing::info!("the node {} has left the cluster", node.name));
        only_in(new, old)
            .iter()
            .for_each(|node| tracing::info!("the node {} at {} is in the cluster", node.name, node.address));
    }
}
