//! The room that NATS has, and sharing it out among the partitions.
//!
//! When a NATS server reaches its limit, every write fails: lease renewals too, and the commits that would free
//! space. So each kind of write stops at a percentage of the limit, and leaves the rest to the more important ones.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use weirmq_api::cluster::StorageStatus;
use weirmq_store::{StreamRoom, StreamStorage};

use crate::error::{Error, Result};
use crate::monitor::Monitors;
use crate::nats::Nats;

/// New messages, sessions, subscriptions and wills are refused from here.
const FULL_PERCENT: u64 = 80;
/// What has been admitted before that may go this far.
const NEW_STATE_PERCENT: u64 = 82;
/// What sessions must log in order to take their messages.
const DRAINING_PERCENT: u64 = 87;
/// Acknowledgements and deletions, and changes to the metadata that delete nothing.
const COMMITS_PERCENT: u64 = 91;
/// The rest is for leases, fences and deletions from the metadata.
const COMPACTION_PERCENT: u64 = 96;
const WARNING_PERCENT: u64 = 65;

const MEASURE_INTERVAL: Duration = Duration::from_millis(500);
/// A partition that has used half of its allowance has it measured sooner, but not more often than this.
const MIN_MEASURE_INTERVAL: Duration = Duration::from_millis(10);
/// For an account that had no limit at the last look.
const ACCOUNT_INTERVAL: Duration = Duration::from_secs(60);
/// After this long without an answer, the room counts as unknown.
const STALE_AFTER: Duration = Duration::from_secs(30);
/// A partition counts as active for this long after a commit.
const ACTIVE_TIME: Duration = Duration::from_secs(2);

pub(crate) struct NatsStorage {
    partitions: usize,
    /// Of the server or account with the least room. `None` if no limit is known.
    usage: Mutex<Option<StorageStatus>>,
    /// Of the partitions that run on this node.
    shares: Mutex<Vec<Weak<PartitionStorage>>>,
    measure_now: Arc<Notify>,
}

/// One partition's part of the room. Once it has written that, its publishers wait for the next measurement. So all
/// partitions together admit no more than is left, and none refuses while there is room.
pub(crate) struct PartitionStorage {
    storage: Arc<NatsStorage>,
    /// The bytes that it has begun to write, and those that NATS has acknowledged.
    sent: AtomicU64,
    stored: AtomicU64,
    last_write: Mutex<Option<Instant>>,
    allowance: Mutex<Allowance>,
}

#[derive(Clone, Copy)]
struct Allowance {
    /// Of the room for new state.
    fraction: f64,
    /// What it had stored when the last measurement began, which that therefore includes.
    measured: u64,
}

/// What `/jsz` says.
#[derive(Deserialize)]
struct Jsz {
    #[serde(default)]
    config: JszConfig,
    #[serde(default)]
    storage: u64,
}

#[derive(Default, Deserialize)]
struct JszConfig {
    max_storage: i64,
}

/// Asks NATS how much it holds.
struct Meter {
    nats: Nats,
    monitors: Option<Arc<Monitors>>,
    replicas: usize,
    account: Option<StorageStatus>,
    next_account_query: Instant,
}

impl NatsStorage {
    /// It keeps measuring for as long as it exists.
    pub async fn start(
        nats: Nats,
        monitors: Option<Arc<Monitors>>,
        partitions: usize,
        replicas: usize,
    ) -> Arc<Self> {
        let has_monitors = monitors.is_some();
        let mut meter = Meter { nats, monitors, replicas, account: None, next_account_query: Instant::now() };
        let usage = meter.measure().await;
        if usage.is_none() && !has_monitors {
            tracing::warn!(
                "without cluster.monitor the storage limit of NATS is unknown, and all brokers stop if it is reached"
            );
        }
        log_change(None, usage);
        let storage = Self::new(partitions, usage);
        tokio::spawn(keep_measuring(Arc::downgrade(&storage), Arc::clone(&storage.measure_now), meter));
        storage
    }

    fn new(partitions: usize, usage: Option<StorageStatus>) -> Arc<Self> {
        Arc::new(Self {
            partitions,
            usage: Mutex::new(usage),
            shares: Mutex::default(),
            measure_now: Arc::default(),
        })
    }

    pub fn status(&self) -> Option<StorageStatus> {
        *self.usage.lock()
    }

    pub fn for_partition(self: &Arc<Self>) -> Arc<PartitionStorage> {
        let share = Arc::new(PartitionStorage {
            storage: Arc::clone(self),
            sent: AtomicU64::new(0),
            stored: AtomicU64::new(0),
            last_write: Mutex::default(),
            allowance: Mutex::new(Allowance { fraction: 1.0 / self.partitions as f64, measured: 0 }),
        });
        self.shares.lock().push(Arc::downgrade(&share));
        share
    }

    /// For a change to the metadata that deletes nothing, and for a restore.
    pub fn check_addition(&self, bytes: usize) -> Result<()> {
        self.check_room(bytes, COMMITS_PERCENT)
    }

    /// For a snapshot of the metadata, after which its stream is trimmed.
    pub fn check_compaction(&self, bytes: usize) -> Result<()> {
        self.check_room(bytes, COMPACTION_PERCENT)
    }

    fn check_room(&self, bytes: usize, percent: u64) -> Result<()> {
        match self.status() {
            Some(usage) if left(usage, percent) < bytes as u64 => Err(Error::NatsFull(usage.to_string())),
            _ => Ok(()),
        }
    }

    /// The running partitions, each with what it has stored so far.
    fn running(&self) -> Vec<(Arc<PartitionStorage>, u64)> {
        let mut shares = self.shares.lock();
        shares.retain(|share| share.strong_count() > 0);
        let with_stored = |share: Arc<PartitionStorage>| {
            let stored = share.stored.load(Ordering::Relaxed);
            (share, stored)
        };
        shares.iter().filter_map(Weak::upgrade).map(with_stored).collect()
    }

    /// A node has the fraction of the room that its partitions are of all. Most of that goes to the active ones.
    fn share_out(&self, usage: Option<StorageStatus>, running: &[(Arc<PartitionStorage>, u64)]) {
        let weight_of = |share: &PartitionStorage| {
            let is_active = share.last_write.lock().is_some_and(|at| at.elapsed() < ACTIVE_TIME);
            if is_active { running.len() as f64 } else { 1.0 }
        };
        let weights = Vec::from_iter(running.iter().map(|(share, _)| weight_of(share)));
        let per_weight = running.len() as f64 / self.partitions as f64 / weights.iter().sum::<f64>();
        *self.usage.lock() = usage;
        for ((share, measured), weight) in running.iter().zip(weights) {
            *share.allowance.lock() = Allowance { fraction: weight * per_weight, measured: *measured };
        }
    }
}

impl PartitionStorage {
    pub fn record_sent(&self, bytes: u64) {
        self.sent.fetch_add(bytes, Ordering::Relaxed);
        *self.last_write.lock() = Some(Instant::now());
    }

    pub fn record_stored(&self, bytes: u64) {
        self.stored.fetch_add(bytes, Ordering::Relaxed);
        if self.room(0).is_some_and(|room| room.before_pause < self.unmeasured_bytes()) {
            self.storage.measure_now.notify_one();
        }
    }

    fn unmeasured_bytes(&self) -> u64 {
        self.sent.load(Ordering::Relaxed).saturating_sub(self.allowance.lock().measured)
    }
}

impl StreamStorage for PartitionStorage {
    fn even_share(&self) -> Option<u64> {
        Some(self.storage.status()?.limit_bytes / self.storage.partitions as u64)
    }

    fn room(&self, log_bytes: u64) -> Option<StreamRoom> {
        let unmeasured = self.unmeasured_bytes();
        let fraction = self.allowance.lock().fraction;
        let usage = self.storage.status()?;
        let up_to = |percent| left(usage, percent).saturating_sub(unmeasured);
        let allowed = (left(usage, NEW_STATE_PERCENT) as f64 * fraction) as u64;
        let capacity = usage.limit_bytes / 100 * FULL_PERCENT;
        // Like one log on one disk, all logs together tolerate dead bytes up to half of the room.
        let part_of_all = (log_bytes as f64 / usage.used_bytes.max(1) as f64).min(1.0);
        Some(StreamRoom {
            for_new_state: if usage.is_full { 0 } else { up_to(NEW_STATE_PERCENT) },
            before_pause: if usage.is_full { u64::MAX } else { allowed.saturating_sub(unmeasured) },
            for_draining: up_to(DRAINING_PERCENT),
            for_commits: up_to(COMMITS_PERCENT),
            for_compaction: up_to(COMPACTION_PERCENT),
            capacity,
            for_dead_bytes: (left(usage, NEW_STATE_PERCENT) as f64 * part_of_all / 2.0) as u64,
            is_low: left(usage, FULL_PERCENT) < capacity / 4,
        })
    }
}

impl Meter {
    /// The usage of the server or account with the least room, of those that answer.
    async fn measure(&mut self) -> Option<StorageStatus> {
        let ask_servers = async {
            let Some(monitors) = &self.monitors else { return Vec::new() };
            monitors.ask::<Jsz>("jsz").await.found
        };
        let ask_account = async {
            let is_due = self.account.is_some() || Instant::now() >= self.next_account_query;
            if is_due { self.nats.jetstream.query_account().await.ok() } else { None }
        };
        let (servers, account) = tokio::join!(ask_servers, ask_account);
        if let Some(account) = account {
            self.next_account_query = Instant::now() + ACCOUNT_INTERVAL;
            // Usage counts every replica. So does the limit, unless it is that of a tier.
            let replicas = self.replicas as u64;
            self.account = match account.tiers.get(&format!("R{replicas}")) {
                Some(tier) => usage(tier.storage / replicas, tier.limits.max_storage.unwrap_or(0)),
                None => usage(
                    account.storage / replicas,
                    account.limits.max_storage.unwrap_or(0) / replicas as i64,
                ),
            };
        }
        let servers =
            servers.into_iter().filter_map(|server| usage(server.storage, server.config.max_storage));
        servers.chain(self.account).min_by_key(|&usage| (left(usage, FULL_PERCENT), left(usage, 100)))
    }
}

async fn keep_measuring(storage: Weak<NatsStorage>, measure_now: Arc<Notify>, mut meter: Meter) {
    let mut answered_at = Instant::now();
    loop {
        sleep(MIN_MEASURE_INTERVAL).await;
        let _ = timeout(MEASURE_INTERVAL, measure_now.notified()).await;
        let Some(storage) = storage.upgrade() else { return };
        let running = storage.running();
        let usage = meter.measure().await;
        if usage.is_some() || answered_at.elapsed() > STALE_AFTER {
            answered_at = Instant::now();
            log_change(storage.status(), usage);
            storage.share_out(usage, &running);
        }
    }
}

/// `None` if there is no limit, as on a server without JetStream.
fn usage(used_bytes: u64, limit: i64) -> Option<StorageStatus> {
    let limit_bytes = u64::try_from(limit).ok().filter(|&limit| limit > 0)?;
    Some(StorageStatus { used_bytes, limit_bytes, is_full: used_bytes >= limit_bytes / 100 * FULL_PERCENT })
}

/// The bytes that are left below a percentage of the limit.
fn left(usage: StorageStatus, percent: u64) -> u64 {
    (usage.limit_bytes / 100 * percent).saturating_sub(usage.used_bytes)
}

fn log_change(old: Option<StorageStatus>, new: Option<StorageStatus>) {
    let Some(new) = new else { return };
    let was_full = old.is_some_and(|old| old.is_full);
    let is_high = |usage| left(usage, WARNING_PERCENT) == 0;
    match new.fault() {
        Some(fault) if !was_full => tracing::error!("{fault}"),
        None if was_full => tracing::info!("NATS has room again"),
        None if is_high(new) && !old.is_some_and(is_high) => tracing::warn!(
            "the storage of NATS is filling up ({new}). New persistent messages are refused from {FULL_PERCENT}%"
        ),
        _ => {}
    }
}

#[test]
fn the_partitions_together_admit_no_more_than_is_left() {
    const LIMIT: u64 = 100_000_000;
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let used = random.u64(..LIMIT);
        let own = random.usize(1..=16);
        let storage = NatsStorage::new(16, None);
        let shares = Vec::from_iter((0..own).map(|_| storage.for_partition()));
        shares.iter().filter(|_| random.bool()).for_each(|share| share.record_sent(0));
        storage.share_out(usage(used, LIMIT as i64), &storage.running());

        let admitted = |share: &Arc<PartitionStorage>| {
            share.room(0).map(|room| room.for_new_state.min(room.before_pause)).unwrap()
        };
        let total: u64 = shares.iter().map(admitted).sum();
        let expected = if used < 80_000_000 { (82_000_000 - used) * own as u64 / 16 } else { 0 };
        assert!(total.abs_diff(expected) <= 16, "{total} of {expected}");
        shares[0].record_sent(admitted(&shares[0]));
        assert_eq!(admitted(&shares[0]), 0);
    }
}
