//! What all brokers share: the workers, the journal and the memory budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::RwLock;

use crate::journal::{Journal, MessageId};
use crate::meter::{Memory, Storage};
use crate::{BrokerId, QueueId, Time};

/// The most worker threads in one server.
pub const MAX_WORKERS: usize = 128;

/// What the engine needs from the server around it.
pub struct Host {
    pub journal: Journal,
    pub memory: Arc<Memory>,
    /// Of each broker that exists.
    pub(crate) storage: RwLock<HashMap<BrokerId, Arc<Storage>>>,
    workers: usize,
    wake: Box<dyn Fn(usize, BrokerId) + Send + Sync>,
    /// Ids of queues and messages come from one sequence.
    last_id: AtomicU64,
    recovered_id: AtomicU64,
    started_at: AtomicU64,
}

impl Host {
    /// `wake(worker, broker)` must lead that worker to call [`crate::Shard::run`] for the broker.
    pub fn new(workers: usize, wake: impl Fn(usize, BrokerId) + Send + Sync + 'static) -> Arc<Self> {
        assert!((1..=MAX_WORKERS).contains(&workers), "the configuration bounds the number of workers");
        let (journal, memory, storage, last_id, recovered_id, started_at) = Default::default();
        Arc::new(Self {
            journal,
            memory,
            storage,
            workers,
            wake: Box::new(wake),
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
        let step = MAX_WORKERS as u64;
        MessageId(self.last_id.fetch_add(step, Ordering::Relaxed) + step + u64::from(worker))
    }

    /// Makes all new ids higher than any in the log. It must come before the first shard.
    pub fn resume_after(&self, highest_id: u64, now: Time) {
        self.started_at.store(now.0, Ordering::Relaxed);
        self.recovered_id.store(highest_id, Ordering::Relaxed);
        self.last_id.store(highest_id.next_multiple_of(MAX_WORKERS as u64), Ordering::Relaxed);
    }

    pub fn uptime(&self, now: Time) -> Duration {
        now.until(Time(self.started_at.load(Ordering::Relaxed)))
    }

    /// Takes the store's word for the live bytes of some queues, or of a broker's own facts.
    pub fn report_storage(&self, sizes: impl Iterator<Item = (BrokerId, QueueId, u64)>) {
        let brokers = self.storage.read();
        for (broker, queue, bytes) in sizes {
            if let Some(storage) = brokers.get(&broker) {
                storage.set(queue, bytes);
            }
        }
    }

    /// The highest id from before the server started.
    pub(crate) fn recovered(&self) -> MessageId {
        MessageId(self.recovered_id.load(Ordering::Relaxed))
    }
}
