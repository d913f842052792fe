//! A set of brokers that share one journal, one lease and one sequence of ids.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::RwLock;

use super::Lease;
use crate::journal::{Journal, Storage, StoredSize};
use crate::types::{BrokerId, MAX_WORKERS, Memory, MessageId, QueueId, ShardWaker, Time, WallClock};

/// A single server has one partition for all its brokers. A cluster's node runs several, on the same workers
/// and with the same memory budget.
pub struct Partition {
    pub journal: Arc<Journal>,
    pub lease: Lease,
    pub memory: Arc<Memory>,
    pub wall_clock: Arc<WallClock>,
    /// For each broker that exists.
    storage: RwLock<HashMap<BrokerId, Arc<Storage>>>,
    workers: usize,
    /// How many of them have more to do than their last time slice allowed.
    busy_workers: Arc<AtomicUsize>,
    waker: ShardWaker,
    /// Ids of queues and messages come from one sequence.
    ids: IdSpace,
    last_id: AtomicU64,
    recovered_id: AtomicU64,
    started_at: AtomicU64,
}

/// The ids that a partition gives out. Those of different partitions interleave, so that their logs can be
/// joined into one.
#[derive(Clone, Copy)]
pub struct IdSpace {
    first: u64,
    step: u64,
}

impl IdSpace {
    /// One of `count` spaces that share no id, and have none up to `floor`.
    pub fn part(index: usize, count: usize, floor: u64) -> Self {
        let step = (count * MAX_WORKERS) as u64;
        Self { first: floor.next_multiple_of(step) + (index * MAX_WORKERS) as u64, step }
    }
}

impl Partition {
    /// `wake(worker, broker)` must lead that worker to call [`crate::Shard::run`] for the broker.
    pub fn new(workers: usize, wake: impl Fn(usize, BrokerId) + Send + Sync + 'static) -> Arc<Self> {
        assert!((1..=MAX_WORKERS).contains(&workers), "the configuration bounds the number of workers");
        Self::build(
            workers,
            Arc::default(),
            ShardWaker::new(wake),
            Arc::default(),
            Arc::default(),
            IdSpace::part(0, 1, 0),
            Time::NEVER,
        )
    }

    /// Another partition on the same workers and memory, whose lease lasts until `lease_until`.
    pub fn sibling(&self, ids: IdSpace, lease_until: Time) -> Arc<Self> {
        Self::build(
            self.workers,
            Arc::clone(&self.busy_workers),
            self.waker.clone(),
            Arc::clone(&self.memory),
            Arc::clone(&self.wall_clock),
            ids,
            lease_until,
        )
    }

    fn build(
        workers: usize,
        busy_workers: Arc<AtomicUsize>,
        waker: ShardWaker,
        memory: Arc<Memory>,
        wall_clock: Arc<WallClock>,
        ids: IdSpace,
        lease_until: Time,
    ) -> Arc<Self> {
        Arc::new(Self {
            journal: Arc::new(Journal::new(waker.clone())),
            lease: Lease::new(lease_until),
            memory,
            wall_clock,
            storage: RwLock::default(),
            workers,
            busy_workers,
            waker,
            ids,
            last_id: AtomicU64::new(ids.first),
            recovered_id: AtomicU64::new(0),
            started_at: AtomicU64::new(0),
        })
    }

    /// A worker calls this each time that it becomes busy, or stops being so.
    pub fn report_busy(&self, is_busy: bool) {
        if is_busy {
            self.busy_workers.fetch_add(1, Ordering::Relaxed);
        } else {
            self.busy_workers.fetch_sub(1, Ordering::Relaxed);
        }
    }

    pub fn are_all_workers_busy(&self) -> bool {
        self.busy_workers.load(Ordering::Relaxed) == self.workers
    }

    pub fn workers(&self) -> usize {
        self.workers
    }

    pub(super) fn waker(&self) -> &ShardWaker {
        &self.waker
    }

    pub(super) fn add_broker(&self, broker: BrokerId, storage: Arc<Storage>) {
        self.storage.write().insert(broker, storage);
    }

    pub(super) fn remove_broker(&self, broker: BrokerId) {
        self.storage.write().remove(&broker);
    }

    pub(crate) fn new_queue_id(&self) -> QueueId {
        QueueId(self.new_message_id(0).0)
    }

    /// The id's low bits are the worker's number.
    #[inline]
    pub(crate) fn new_message_id(&self, worker: u8) -> MessageId {
        let step = self.ids.step;
        MessageId(self.last_id.fetch_add(step, Ordering::Relaxed) + step + u64::from(worker))
    }

    /// Makes all new ids higher than any in the log. It must be called before the first shard is made.
    pub fn resume_after(&self, highest_id: u64, now: Time) {
        self.started_at.store(now.0, Ordering::Relaxed);
        self.recovered_id.store(highest_id, Ordering::Relaxed);
        let IdSpace { first, step } = self.ids;
        self.last_id
            .store(first + highest_id.saturating_sub(first).next_multiple_of(step), Ordering::Relaxed);
    }

    /// The highest id from before the server started.
    pub fn last_recovered_id(&self) -> MessageId {
        MessageId(self.recovered_id.load(Ordering::Relaxed))
    }

    pub fn uptime(&self, now: Time) -> Duration {
        now.until(Time(self.started_at.load(Ordering::Relaxed)))
    }

    /// Called by the store with the new sizes of the queues that have changed.
    pub fn report_storage(&self, sizes: impl Iterator<Item = StoredSize>) {
        let brokers = self.storage.read();
        for size in sizes {
            if let Some(storage) = brokers.get(&size.broker) {
                storage.report(size);
            }
        }
    }
}
