//! What the shards of a broker share, and what the brokers of a partition share.

mod counts;
mod lease;
mod partition;
mod queue_lengths;
mod reads;

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

pub use self::counts::address_key;
pub(crate) use self::counts::{AlreadyCounted, ConnectionCounts, SubscriptionCounts, is_to_events};
pub use self::lease::Lease;
pub use self::partition::{IdSpace, Partition};
pub(crate) use self::queue_lengths::{QueueLengths, QueueRoom};
pub use self::reads::free_retained_caches;
use crate::journal::{Growth, Storage};
use crate::mail::Mailboxes;
use crate::observe::{Accounting, ReasonCounts, ShardReport, Totals};
use crate::policy::{Login, Permissions, Plan, Policy, Rate, Schedule};
use crate::routing::{Retained, Routes, SearchPermits};
use crate::types::{BrokerId, CredentialId, DisconnectReason, Gauge, Refusal, Time};

/// How far ahead of `messages_per_second` a publish that cannot wait may go. Others then wait that much longer.
const MAX_RATE_DEBT: Duration = Duration::from_secs(2);

/// One isolated space of client ids, topics and retained messages.
///
/// Code that holds several of `routes`, `retained_quota` and `retained` takes them in that order. Nothing
/// else is locked while any other lock is held.
pub struct Broker {
    id: BrokerId,
    name: Box<str>,
    partition: Arc<Partition>,
    pub(crate) policy: RwLock<Policy>,
    /// Goes up with each change that sessions must be reviewed for.
    policy_version: AtomicU64,
    pub(crate) routes: RwLock<Routes>,
    pub(crate) search_permits: SearchPermits,
    /// On a plan that limits retained messages, it is held from counting them until one has been added.
    pub(crate) retained_quota: Mutex<()>,
    pub(crate) retained: RwLock<Retained>,
    pub(crate) connection_counts: Mutex<ConnectionCounts>,
    pub(crate) subscription_counts: SubscriptionCounts,
    pub(crate) queue_lengths: Mutex<QueueLengths>,
    pub(crate) storage: Arc<Storage>,
    pub(crate) mailboxes: Mailboxes,
    /// For `messages_per_second`.
    publish_schedule: Mutex<Schedule>,
    gauge: Arc<Gauge>,
    /// One for each worker, filled once that has a shard.
    reports: Box<[Mutex<Option<Box<ShardReport>>>]>,
    reason_counts: Mutex<ReasonCounts>,
    /// What counts against `monthly_traffic`.
    month_bytes: AtomicU64,
}

/// What a broker holds just now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ResourceUsage {
    pub connections: u64,
    pub sessions: u64,
    pub subscriptions: u64,
    pub retained: u64,
    /// Its live bytes in the log.
    pub storage: u64,
    pub memory: u64,
}

impl Broker {
    pub fn new(partition: &Arc<Partition>, id: BrokerId, name: &str, policy: Policy) -> Arc<Self> {
        let gauge = Gauge::new(&partition.memory);
        let storage = Arc::new(Storage::new(&gauge));
        partition.add_broker(id, Arc::clone(&storage));
        Arc::new(Self {
            id,
            name: name.into(),
            partition: Arc::clone(partition),
            retained: RwLock::new(Retained::new(policy.plan.max_retained_age, &gauge)),
            policy: RwLock::new(policy),
            policy_version: AtomicU64::new(1),
            routes: RwLock::new(Routes::new(&gauge)),
            search_permits: SearchPermits::default(),
            retained_quota: Mutex::default(),
            connection_counts: Mutex::default(),
            subscription_counts: SubscriptionCounts::default(),
            queue_lengths: Mutex::default(),
            storage,
            mailboxes: Mailboxes::new(id, partition.workers(), partition.waker().clone()),
            publish_schedule: Mutex::default(),
            gauge,
            reports: (0..partition.workers()).map(|_| Mutex::default()).collect(),
            reason_counts: Mutex::default(),
            month_bytes: AtomicU64::new(0),
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn id(&self) -> BrokerId {
        self.id
    }

    #[inline]
    pub fn partition(&self) -> &Arc<Partition> {
        &self.partition
    }

    /// The memory that is held for its clients is charged here.
    #[inline]
    pub fn gauge(&self) -> &Arc<Gauge> {
        &self.gauge
    }

    /// An empty broker with the same id and policy, in another partition.
    pub fn successor(&self, partition: &Arc<Partition>) -> Arc<Self> {
        let policy = self.policy.read().clone();
        Self::new(partition, self.id, &self.name, policy)
    }

    /// The worker that holds this client's session, and so must hold its connection.
    pub fn worker_of(&self, client_id: &str) -> usize {
        let hash = foldhash::quality::FixedState::with_seed(self.id.0).hash_one(client_id);
        (hash % self.partition.workers() as u64) as usize
    }
}

/// The policy.
impl Broker {
    /// The limits that are in force.
    pub fn plan(&self) -> Plan {
        self.policy.read().plan.clone()
    }

    /// Whether it has the credential or authenticator of a login, as that was when the login was checked.
    pub fn knows(&self, login: &Login) -> bool {
        self.policy.read().generation(login.principal.id()) == Some(login.generation)
    }

    /// The change applies to new connections at once. Each shard then reviews the sessions that it has.
    pub fn change_policy(&self, change: impl FnOnce(&mut Policy)) {
        let mut policy = self.policy.write();
        let old_rate = policy.plan.messages_per_second;
        change(&mut policy);
        let has_new_rate = policy.plan.messages_per_second != old_rate;
        let max_retained_age = policy.plan.max_retained_age;
        drop(policy);
        if has_new_rate {
            *self.publish_schedule.lock() = Schedule::default();
        }
        self.retained.write().set_max_age(max_retained_age);
        self.policy_version.fetch_add(1, Ordering::Release);
        for worker in 0..self.partition.workers() {
            self.partition.waker().wake(worker, self.id);
        }
    }

    /// Adds a new credential, for which no session needs a review.
    pub fn add_credential(&self, credential: CredentialId, permissions: Permissions) {
        self.policy.write().set_permissions(credential, permissions);
    }

    #[inline]
    pub(crate) fn policy_version(&self) -> u64 {
        self.policy_version.load(Ordering::Acquire)
    }

    /// Counts a publish against a `messages_per_second` of `limit`, and returns when it may go.
    pub(crate) fn book_publish(&self, limit: u64, now: Time) -> Time {
        if limit == u64::MAX { now } else { self.publish_schedule.lock().book(Rate::per_second(limit), now) }
    }

    /// Counts a publish that cannot wait, unless it would have had to wait too long.
    pub(crate) fn book_immediate_publish(&self, limit: u64, now: Time) -> Result<(), DisconnectReason> {
        let rate = Rate::per_second(limit);
        let mut schedule = self.publish_schedule.lock();
        if schedule.next_allowed(rate, now) > now + MAX_RATE_DEBT {
            return Err(DisconnectReason::RateExceeded(limit, "messages_per_second"));
        }
        schedule.book(rate, now);
        Ok(())
    }
}

/// Figures.
impl Broker {
    /// Without the load averages, which take some work to bring up to date.
    pub fn totals(&self) -> Totals {
        self.reports.iter().filter_map(|report| report.lock().as_deref().map(ShardReport::read_counts)).sum()
    }

    pub(crate) fn totals_with_load(&self, now: Time) -> Totals {
        let reports = self.reports.iter().filter_map(|report| report.lock().as_deref().copied());
        reports.map(|report| report.read(now)).sum()
    }

    /// Publishes one shard's latest counters.
    pub(crate) fn report(&self, worker: u8, accounting: &mut Accounting, now: Time) {
        let new_bytes = accounting.take_unreported_bytes();
        if new_bytes > 0 {
            self.month_bytes.fetch_add(new_bytes, Ordering::Relaxed);
        }
        let mut report = self.reports[usize::from(worker)].lock();
        report.get_or_insert_default().update(accounting.traffic(), accounting.ledger(), now);
    }

    pub fn reason_counts(&self) -> ReasonCounts {
        self.reason_counts.lock().clone()
    }

    pub(crate) fn count_disconnect(&self, reason: DisconnectReason) {
        debug_assert!(DisconnectReason::NAMES.contains(&reason.name()));
        *self.reason_counts.lock().closed_connections.entry(reason.name()).or_default() += 1;
    }

    pub(crate) fn count_refused_connect(&self, refusal: &Refusal) {
        *self.reason_counts.lock().refused_connections.entry(refusal.code().0).or_default() += 1;
    }

    pub(crate) fn count_refused_publish(&self, refusal: &Refusal) {
        *self.reason_counts.lock().refused_publishes.entry(refusal.code().0).or_default() += 1;
    }

    pub fn connections(&self) -> u64 {
        self.connection_counts.lock().connections()
    }

    /// The most connections that it has had at once since the last call.
    pub fn take_peak(&self) -> u64 {
        self.connection_counts.lock().take_recent_peak()
    }

    pub(crate) fn month_bytes(&self) -> u64 {
        self.month_bytes.load(Ordering::Relaxed)
    }

    /// Sets how much of the month's traffic has been used. The broker counts on from there.
    pub fn set_month_bytes(&self, bytes: u64) {
        self.month_bytes.store(bytes, Ordering::Relaxed);
    }

    pub fn resource_usage(&self) -> ResourceUsage {
        let retained = self.retained_count() as u64;
        let counts = self.connection_counts.lock();
        ResourceUsage {
            connections: counts.connections(),
            sessions: counts.sessions(),
            subscriptions: self.subscription_counts.count(),
            retained,
            storage: self.storage.bytes(),
            memory: self.gauge.bytes(),
        }
    }

    /// The bytes of messages that one of its persistent queues may hold just now.
    pub fn queue_share(&self) -> u64 {
        let plan = &self.policy.read().plan;
        let journal = &self.partition.journal;
        let left = plan.max_storage.saturating_sub(self.storage.bytes()).min(journal.room(Growth::New));
        plan.persistent_queue_limit(journal.capacity(), left)
    }

    /// How full the fullest queue in the log is, from 0 to 1, by the limit that it is nearest to.
    pub fn fullest_queue(&self) -> f64 {
        let limit = self.policy.read().plan.max_queued_messages;
        let by_count = self.queue_lengths.lock().longest() as f64 / limit as f64;
        let by_bytes = self.storage.most_queued() as f64 / self.queue_share().max(1) as f64;
        by_bytes.max(by_count).min(1.0)
    }

    /// The subscriptions that are routed to. A shared group counts once.
    pub fn route_count(&self) -> usize {
        self.routes.read().len()
    }

    pub fn retained_count(&self) -> usize {
        self.retained.read().len()
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.partition.remove_broker(self.id);
    }
}
