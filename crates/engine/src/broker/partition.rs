//! What brokers share: the workers, a journal and the memory budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::RwLock;

use crate::journal::storage::{Storage, StoredSize};
use crate::journal::{Journal, MessageId};
use crate::types::memory::Memory;
use crate::{BrokerId, Lease, QueueId, Time};

/// The most worker threads in one server.
pub const MAX_WORKERS: usize = 128;

type Wake = Arc<dyn Fn(usize, BrokerId) + Send + Sync>;

/// What the engine needs from the server around it. A cluster's node has one for each partition that it runs.
pub struct Partition {
    pub journal: Journal,
    pub lease: Lease,
    pub memory: Arc<Memory>,
    /// Of each broker that exists.
    pub(crate) storage: RwLock<HashMap<BrokerId, Arc<Storage>>>,
    workers: usize,
    wake: Wake,
    /// Ids of queues and messages come from one sequence.
    ids: IdSpace,
    last_id: AtomicU64,
    recovered_id: AtomicU64,
    started_at: AtomicU64,
}

/// The ids that a host gives out. Partitions take turns, so that their logs can be joined into one.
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
        Self::with(workers, Arc::new(wake), Arc::default(), IdSpace::part(0, 1, 0), Time::NEVER)
    }

    /// Another host on the same workers and memory, with a journal and a lease of its own.
    pub fn sibling(&self, ids: IdSpace, until: Time) -> Arc<Self> {
        Self::with(self.workers, Arc::clone(&self.wake), Arc::clone(&self.memory), ids, until)
    }

    fn with(workers: usize, wake: Wake, memory: Arc<Memory>, ids: IdSpace, until: Time) -> Arc<Self> {
        let (journal, storage, recovered_id, started_at) = Default::default();
        let (lease, last_id) = (Lease::new(until), AtomicU64::new(ids.first));
        Arc::new(Self {
            journal,
            lease,
            memory,
            storage,
            workers,
            wake,
            ids,
            last_id,
            recovered_id,
            started_at,
        })
    }

    pub fn workers(&self) -> usize {
        self.workers
    }

    pub(crate) fn wake(&self, worker: usize, broker: BrokerId) {
        (self.wake)(worker, broker);
    }

    pub(crate) fn new_queue_id(&self) -> QueueId {
        QueueId(self.new_message_id(0).0)
    }

    /// Its low digits name the worker.
    #[inline]
    pub(crate) fn new_message_id(&self, worker: u8) -> MessageId {
        let step = self.ids.step;
        MessageId(self.last_id.fetch_add(step, Ordering::Relaxed) + step + u64::from(worker))
    }

    /// Makes all new ids higher than any in the log. It must come before the first shard.
    pub fn resume_after(&self, highest_id: u64, now: Time) {
        self.started_at.store(now.0, Ordering::Relaxed);
        self.recovered_id.store(highest_id, Ordering::Relaxed);
        let IdSpace { first, step } = self.ids;
        self.last_id
            .store(first + highest_id.saturating_sub(first).next_multiple_of(step), Ordering::Relaxed);
    }

    pub fn uptime(&self, now: Time) -> Duration {
        now.until(Time(self.started_at.load(Ordering::Relaxed)))
    }

    /// Takes the store's word for the sizes of some queues.
    pub fn report_storage(&self, sizes: impl Iterator<Item = StoredSize>) {
        let brokers = self.storage.read();
        for size in sizes {
            if let Some(storage) = brokers.get(&size.broker) {
                storage.report(size);
            }
        }
    }

    /// The highest id from before the server started.
    pub fn recovered(&self) -> MessageId {
        MessageId(self.recovered_id.load(Ordering::Relaxed))
    }
}
