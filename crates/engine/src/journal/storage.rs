//! What a broker has in the log, and what it has on the way there.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use hashbrown::hash_map::{Entry, HashMap};
use parking_lot::Mutex;

use crate::types::{BrokerId, Charge, Gauge, QueueHandle, QueueId};

/// About what the store counts for each copy or retained message, besides its bytes.
pub(crate) const STORED_OVERHEAD_BYTES: u64 = 48;

/// The store's figures for one queue, or for a broker's own state records under [`QueueId::NONE`].
#[derive(Clone, Copy, Debug)]
pub struct StoredSize {
    pub broker: BrokerId,
    pub queue: QueueId,
    /// Its live bytes in the log.
    pub bytes: u64,
    /// The part of those that is messages in the queue.
    pub queued: u64,
    /// The memory that the index holds for it.
    pub memory: u64,
}

/// What a submission adds to its broker's figures until the store has indexed it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Unindexed {
    /// Counts against `max_storage`.
    pub bytes: u64,
    /// Counts toward pausing the broker while the store is behind.
    pub load: u64,
}

pub(crate) struct Storage {
    stored: AtomicU64,
    /// Accepted, and not yet among what the store has reported.
    unreported: AtomicU64,
    load: AtomicU64,
    queues: Mutex<Queues>,
}

struct Queues {
    by_id: HashMap<QueueId, QueueSize>,
    index_memory: Charge,
}

#[derive(Default)]
struct QueueSize {
    bytes: u64,
    queued: u64,
    memory: u64,
    /// The client id of a persistent session, or the filter of a group.
    name: Option<Arc<str>>,
}

impl Storage {
    pub fn new(gauge: &Arc<Gauge>) -> Self {
        let queues = Queues { by_id: HashMap::new(), index_memory: Charge::new(gauge) };
        Self {
            stored: AtomicU64::new(0),
            unreported: AtomicU64::new(0),
            load: AtomicU64::new(0),
            queues: Mutex::new(queues),
        }
    }

    pub fn bytes(&self) -> u64 {
        // The store adds to `stored` before it takes from `unreported`, so this order misses nothing.
        self.unreported.load(Ordering::Acquire) + self.stored.load(Ordering::Relaxed)
    }

    /// The load that this broker has put on the store, and that the store has yet to index.
    pub fn load(&self) -> u64 {
        self.load.load(Ordering::Acquire)
    }

    pub fn add_unreported(&self, bytes: u64) {
        self.unreported.fetch_add(bytes, Ordering::Relaxed);
    }

    pub fn add_load(&self, load: u64) {
        self.load.fetch_add(load, Ordering::Relaxed);
    }

    /// Stops counting a submission whose effect the store has now reported.
    pub fn settle(&self, indexed: Unindexed) {
        self.unreported.fetch_sub(indexed.bytes, Ordering::Release);
        self.load.fetch_sub(indexed.load, Ordering::Release);
    }

    pub fn report(&self, size: StoredSize) {
        let mut queues = self.queues.lock();
        let (old_bytes, old_memory) = queues.change(size.queue, |queue| {
            let old = (queue.bytes, queue.memory);
            queue.bytes = size.bytes;
            queue.queued = size.queued;
            queue.memory = size.memory;
            old
        });
        let total = queues.index_memory.bytes() as u64 + size.memory - old_memory;
        queues.index_memory.set(total as usize);
        self.stored.fetch_add(size.bytes.wrapping_sub(old_bytes), Ordering::Relaxed);
    }

    /// Lets a publisher on any worker name this queue in a refusal.
    pub fn set_name(&self, queue: QueueId, name: Option<Arc<str>>) {
        self.queues.lock().change(queue, |queue| queue.name = name);
    }

    pub fn name_of(&self, queue: QueueId) -> Option<Arc<str>> {
        self.queues.lock().by_id.get(&queue)?.name.clone()
    }

    pub fn bytes_of(&self, queue: QueueId) -> u64 {
        self.queues.lock().by_id.get(&queue).map_or(0, |queue| queue.bytes)
    }

    pub fn queued_in(&self, queue: QueueId) -> u64 {
        self.queues.lock().by_id.get(&queue).map_or(0, |queue| queue.queued)
    }

    /// The queue among these that has the most bytes of messages, with those bytes. `handles` must not be empty.
    pub fn fullest_of(&self, handles: &[QueueHandle]) -> (QueueHandle, u64) {
        let queues = self.queues.lock();
        let queued = |handle: &QueueHandle| queues.by_id.get(&handle.id).map_or(0, |queue| queue.queued);
        let sizes = handles.iter().map(|handle| (*handle, queued(handle)));
        sizes.max_by_key(|&(_, bytes)| bytes).expect("the caller has a queue")
    }

    /// The most bytes of messages that any queue has.
    pub fn most_queued(&self) -> u64 {
        self.queues.lock().by_id.values().map(|queue| queue.queued).max().unwrap_or(0)
    }

    /// Counts a message for these queues until the store next reports their sizes.
    pub fn anticipate(&self, handles: &[QueueHandle], bytes: u64) {
        let mut queues = self.queues.lock();
        for handle in handles {
            if let Some(queue) = queues.by_id.get_mut(&handle.id) {
                queue.queued += bytes;
            }
        }
    }
}

impl Queues {
    fn change<T>(&mut self, id: QueueId, change: impl FnOnce(&mut QueueSize) -> T) -> T {
        let mut entry = match self.by_id.entry(id) {
            Entry::Occupied(entry) => entry,
            vacant => vacant.insert(QueueSize::default()),
        };
        let outcome = change(entry.get_mut());
        if let QueueSize { bytes: 0, memory: 0, name: None, .. } = entry.get() {
            entry.remove();
            if self.by_id.len() * 8 < self.by_id.capacity() {
                self.by_id.shrink_to(self.by_id.len() * 2);
            }
        }
        outcome
    }
}
