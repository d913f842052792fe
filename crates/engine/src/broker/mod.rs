//! What a broker's shards share, and the names of things in it.

pub(crate) mod counts;
pub(crate) mod lease;
pub(crate) mod partition;
pub(crate) mod queue_lengths;
use std::hash::BuildHasher;
use std::mem::replace;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use weirmq_codec::topic::Filter;

use crate::broker::counts::ConnectionCounts;
use crate::broker::queue_lengths::QueueLengths;
use crate::journal::Growth;
use crate::journal::storage::Storage;
use crate::mail::Mailbox;
use crate::observe::totals::Report;
use crate::routing::matcher::RouteTurns;
use crate::routing::retained::{Cursor, Retained, RetainedMessage, Step};
use crate::routing::routes::Routes;
use crate::types::memory::Gauge;
use crate::{DisconnectCounts, Partition, Permissions, Policy, ResourceUsage, Schedule, Time, Totals};

/// Names a broker. It is never used again, unlike the broker's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BrokerId(pub u64);

impl BrokerId {
    /// The broker `default`.
    pub const DEFAULT: Self = Self(1);
}

/// One isolated space of client ids, topics and retained messages.
///
/// Code that holds several of `routes`, `retaining` and `retained` takes them in that order. Nothing
/// else is locked while any other lock is held.
pub struct Broker {
    id: BrokerId,
    pub(crate) host: Arc<Partition>,
    pub(crate) policy: RwLock<Policy>,
    /// Goes up with each change that sessions must be reviewed for.
    pub(crate) policy_version: AtomicU64,
    pub(crate) routes: RwLock<Routes>,
    pub(crate) route_turns: RouteTurns,
    /// Held from counting the retained messages to adding one, on a plan that limits them.
    pub(crate) retaining: Mutex<()>,
    pub(crate) retained: RwLock<Retained>,
    pub(crate) seats: Mutex<ConnectionCounts>,
    pub(crate) depths: Mutex<QueueLengths>,
    /// For `messages_per_second`.
    pub(crate) schedule: Mutex<Schedule>,
    pub(crate) storage: Arc<Storage>,
    pub(crate) memory: Arc<Gauge>,
    pub(crate) subscription_bytes: AtomicU64,
    pub(crate) subscriptions: AtomicU64,
    /// By worker, once that has a shard.
    pub(crate) reports: Box<[Mutex<Option<Box<Report>>>]>,
    pub(crate) disconnect_counts: Mutex<DisconnectCounts>,
    /// What counts against `monthly_traffic`.
    pub(crate) month_bytes: AtomicU64,
    /// One for each worker.
    pub(crate) mailboxes: Box<[Mailbox]>,
}

impl Broker {
    pub fn new(host: &Arc<Partition>, id: BrokerId, policy: Policy) -> Arc<Self> {
        let memory = Gauge::new(&host.memory);
        let storage = Arc::new(Storage::new(&memory));
        host.storage.write().insert(id, Arc::clone(&storage));
        Arc::new(Self {
            id,
            host: Arc::clone(host),
            retained: RwLock::new(Retained::new(policy.plan.max_retained_age, &memory)),
            policy: RwLock::new(policy),
            policy_version: AtomicU64::new(1),
            routes: RwLock::new(Routes::new(&memory)),
            route_turns: RouteTurns::default(),
            retaining: Mutex::default(),
            seats: Mutex::default(),
            depths: Mutex::default(),
            schedule: Mutex::default(),
            storage,
            memory,
            subscription_bytes: AtomicU64::new(0),
            subscriptions: AtomicU64::new(0),
            reports: (0..host.workers()).map(|_| Mutex::default()).collect(),
            disconnect_counts: Mutex::default(),
            month_bytes: AtomicU64::new(0),
            mailboxes: (0..host.workers()).map(|_| Mailbox::default()).collect(),
        })
    }

    pub fn id(&self) -> BrokerId {
        self.id
    }

    pub fn host(&self) -> &Arc<Partition> {
        &self.host
    }

    /// An empty broker with the same id and policy, on another host.
    pub fn successor(&self, host: &Arc<Partition>) -> Arc<Self> {
        let policy = self.policy.read().clone();
        Self::new(host, self.id, policy)
    }

    pub fn knows(&self, credential: CredentialId) -> bool {
        credential == CredentialId::ANONYMOUS || self.policy.read().passes.contains_key(&credential)
    }

    /// What memory that is held for its clients is charged to.
    pub fn gauge(&self) -> &Arc<Gauge> {
        &self.memory
    }

    /// It applies to new connections at once. Each shard then reviews the sessions that it has.
    pub fn change_policy(&self, change: impl FnOnce(&mut Policy)) {
        let mut policy = self.policy.write();
        let old_rate = policy.plan.messages_per_second;
        change(&mut policy);
        let (rate, age) = (policy.plan.messages_per_second, policy.plan.max_retained_age);
        drop(policy);
        if rate != old_rate {
            *self.schedule.lock() = Schedule::default();
        }
        self.retained.write().set_max_age(age);
        self.policy_version.fetch_add(1, Ordering::Release);
        (0..self.host.workers()).for_each(|worker| self.host.wake(worker, self.id));
    }

    /// Adds a new credential, which no session needs reviewing for.
    pub fn add_credential(&self, credential: CredentialId, pass: Permissions) {
        self.policy.write().set_permissions(credential, pass);
    }

    /// Without the load averages, which take some work to bring up to date.
    pub fn totals(&self) -> Totals {
        self.reports.iter().filter_map(|report| report.lock().as_deref().map(Report::read_counts)).sum()
    }

    pub(crate) fn totals_with_load(&self, now: Time) -> Totals {
        self.reports
            .iter()
            .filter_map(|report| report.lock().as_deref().copied())
            .map(|report| report.read(now))
            .sum()
    }

    pub fn disconnect_counts(&self) -> DisconnectCounts {
        self.disconnect_counts.lock().clone()
    }

    pub fn connections(&self) -> u64 {
        self.seats.lock().connections
    }

    /// The most connections that it has had at once since the last call.
    pub fn take_peak(&self) -> u64 {
        let ConnectionCounts { peak, connections, .. } = &mut *self.seats.lock();
        replace(peak, *connections)
    }

    /// Says how much of the month's traffic has been used. The broker counts on from there.
    pub fn set_month_bytes(&self, bytes: u64) {
        self.month_bytes.store(bytes, Ordering::Relaxed);
    }

    pub fn resource_usage(&self) -> ResourceUsage {
        let (retained, storage) = (self.retained_count() as u64, self.storage.bytes());
        let ConnectionCounts { connections, sessions, .. } = *self.seats.lock();
        ResourceUsage {
            connections,
            sessions,
            subscriptions: self.subscriptions.load(Ordering::Relaxed),
            retained,
            storage,
            memory: self.memory.bytes(),
        }
    }

    /// The bytes of messages that one of its persistent queues may hold just now.
    pub fn queue_share(&self) -> u64 {
        let (plan, journal) = (&self.policy.read().plan, &self.host.journal);
        let left = plan.max_storage.saturating_sub(self.storage.bytes()).min(journal.room(Growth::New));
        plan.persistent_queue_limit(journal.capacity(), left)
    }

    /// How full the fullest queue in the log is, from 0 to 1, by the limit that it is nearest to.
    pub fn fullest_queue(&self) -> f64 {
        let limit = self.policy.read().plan.max_queued_messages;
        let by_count = self.depths.lock().longest() as f64 / limit as f64;
        (self.storage.most_queued() as f64 / self.queue_share().max(1) as f64).max(by_count).min(1.0)
    }

    /// The retained messages that match, in the order of their topics, from `first` on.
    pub fn retained<'a>(
        &'a self,
        filter: Filter<'a>,
        first: &[u8],
    ) -> impl Iterator<Item = RetainedMessage> + 'a {
        let mut cursor = Cursor(first.into());
        // It is locked for one step at a time, so a long search holds up no publisher.
        std::iter::from_fn(move || {
            loop {
                match self.retained.read().step(filter, &mut cursor) {
                    Step::Match(found) => {
                        cursor.pass(found.message.view().topic);
                        return Some(found.clone());
                    }
                    Step::Miss => {}
                    Step::End => return None,
                }
            }
        })
    }

    /// The worker that holds this client's session, and so must hold its connection.
    pub fn worker_of(&self, client_id: &str) -> usize {
        let hash = foldhash::quality::FixedState::with_seed(self.id.0).hash_one(client_id);
        (hash % self.host.workers() as u64) as usize
    }

    /// Subscriptions now routed to; a shared group counts once.
    pub fn route_count(&self) -> usize {
        self.routes.read().len()
    }

    pub fn retained_count(&self) -> usize {
        self.retained.read().len()
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.host.storage.write().remove(&self.id);
    }
}

/// Names a session or a shared group. It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QueueId(pub u64);

impl QueueId {
    pub const NONE: Self = Self(0);
}

/// Names the credential that a client logged in with. It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CredentialId(pub u64);

impl CredentialId {
    pub const ANONYMOUS: Self = Self(0);
}

/// Where a session or shared group lives. Slots are reused, so the holder of one checks the id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueueHandle {
    pub id: QueueId,
    pub slot: u32,
    pub worker: u8,
    pub is_group: bool,
}
