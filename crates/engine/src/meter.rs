//! What a broker uses: traffic, storage and memory.

use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};

use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::QueueId;

/// What has passed through a broker over some time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Connections accepted.
    pub connections: u64,
    pub published: u64,
    pub delivered: u64,
    /// MQTT bytes, without those of TCP, TLS and WebSocket.
    pub bytes_in: u64,
    pub bytes_out: u64,
}

impl Traffic {
    pub fn bytes(&self) -> u64 {
        self.bytes_in + self.bytes_out
    }
}

impl std::ops::AddAssign for Traffic {
    fn add_assign(&mut self, more: Self) {
        self.connections += more.connections;
        self.published += more.published;
        self.delivered += more.delivered;
        self.bytes_in += more.bytes_in;
        self.bytes_out += more.bytes_out;
    }
}

/// What a broker holds just now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holdings {
    pub connections: u64,
    pub sessions: u64,
    pub retained: u64,
    /// Its live bytes in the log.
    pub storage: u64,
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

    pub(crate) fn add(&self, bytes: i64) {
        self.used.fetch_add(bytes, Relaxed);
    }
}
