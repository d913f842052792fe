//! What a broker holds: storage and memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};

use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::QueueId;

/// What a broker holds just now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holdings {
    pub connections: u64,
    pub sessions: u64,
    pub subscriptions: u64,
    pub retained: u64,
    /// Its live bytes in the log.
    pub storage: u64,
    pub memory: u64,
}

/// A broker's live bytes in the log, as the store reports them.
#[derive(Default)]
pub(crate) struct Storage {
    stored: AtomicU64,
    /// Accepted, and not yet among what the store has reported.
    pub unreported: AtomicU64,
    /// The broker's own facts are under [`QueueId::NONE`].
    pub by_queue: Mutex<HashMap<QueueId, u64>>,
}

impl Storage {
    pub fn bytes(&self) -> u64 {
        // The store adds to `stored` before it takes from `unreported`, so this order misses nothing.
        self.unreported.load(std::sync::atomic::Ordering::Acquire) + self.stored.load(Relaxed)
    }

    pub fn set(&self, queue: QueueId, bytes: u64) {
        let mut by_queue = self.by_queue.lock();
        let old = if bytes == 0 { by_queue.remove(&queue) } else { by_queue.insert(queue, bytes) };
        self.stored.fetch_add(bytes.wrapping_sub(old.unwrap_or(0)), Relaxed);
    }
}

/// The memory that all brokers hold for their clients, by the shards' own reckoning. Unlike the
/// resident size of the process, it goes down as soon as they let go.
pub struct Memory {
    used: AtomicI64,
    budget: AtomicU64,
}

impl Default for Memory {
    fn default() -> Self {
        Self { used: AtomicI64::new(0), budget: AtomicU64::new(u64::MAX) }
    }
}

impl Memory {
    pub fn used(&self) -> u64 {
        self.used.load(Relaxed).max(0) as u64
    }

    pub fn budget(&self) -> u64 {
        self.budget.load(Relaxed)
    }

    pub fn set_budget(&self, bytes: u64) {
        self.budget.store(bytes, Relaxed);
    }

    /// New clients, subscriptions and retained messages are refused.
    pub fn is_spent(&self) -> bool {
        self.used() >= self.budget()
    }

    /// Queues keep as little in memory as they can, so that they alone never spend the budget.
    pub(crate) fn is_tight(&self) -> bool {
        self.used() >= self.budget() / 2
    }
}

/// A broker's memory reaches the server's total in steps of this many bits, so that workers seldom meet there.
const GRAIN_BITS: u32 = 16;

/// The memory that one broker holds. A message's bytes count once, however many queues share them.
pub(crate) struct Gauge {
    bytes: AtomicI64,
    server: Arc<Memory>,
}

impl Gauge {
    pub fn new(server: &Arc<Memory>) -> Arc<Self> {
        Arc::new(Self { bytes: AtomicI64::new(0), server: Arc::clone(server) })
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed).max(0) as u64
    }

    #[inline]
    pub fn add(&self, bytes: i64) {
        let old = self.bytes.fetch_add(bytes, Relaxed);
        let grains = ((old + bytes) >> GRAIN_BITS) - (old >> GRAIN_BITS);
        if grains != 0 {
            self.server.used.fetch_add(grains << GRAIN_BITS, Relaxed);
        }
    }
}

/// A broker that moves to another node is dropped with all that it holds.
impl Drop for Gauge {
    fn drop(&mut self) {
        self.add(-self.bytes.load(Relaxed));
    }
}

/// A message's bytes, as charged to a broker for as long as anything holds them.
pub(crate) struct Charge {
    bytes: i64,
    gauge: Arc<Gauge>,
}

impl Charge {
    /// For the allocation, and for what a job or a retained message keeps beside the bytes.
    const OVERHEAD_BYTES: i64 = 128;

    #[inline]
    pub fn new(size: usize, gauge: &Arc<Gauge>) -> Self {
        let bytes = Self::OVERHEAD_BYTES + size as i64;
        gauge.add(bytes);
        Self { bytes, gauge: Arc::clone(gauge) }
    }
}

impl Drop for Charge {
    #[inline]
    fn drop(&mut self) {
        self.gauge.add(-self.bytes);
    }
}
