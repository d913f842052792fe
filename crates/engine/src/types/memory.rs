//! The memory that is held for clients: the server's budget, each broker's gauge, and charges to those.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, AtomicUsize, Ordering::Relaxed};

/// The memory that all brokers have been charged for. Unlike the resident size of the process, it goes
/// down as soon as they free something.
pub struct Memory {
    used: AtomicI64,
    budget: AtomicU64,
    retained_cache: AtomicUsize,
}

impl Default for Memory {
    fn default() -> Self {
        Self {
            used: AtomicI64::new(0),
            budget: AtomicU64::new(u64::MAX),
            retained_cache: Self::DEFAULT_RETAINED_CACHE.into(),
        }
    }
}

impl Memory {
    pub const DEFAULT_RETAINED_CACHE: usize = 32 << 20;

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed).max(0) as u64
    }

    pub fn budget(&self) -> u64 {
        self.budget.load(Relaxed)
    }

    pub fn set_budget(&self, bytes: u64) {
        self.budget.store(bytes, Relaxed);
    }

    /// The most bytes of retained messages that one broker keeps in memory.
    pub(crate) fn retained_cache(&self) -> usize {
        self.retained_cache.load(Relaxed)
    }

    pub fn set_retained_cache(&self, bytes: usize) {
        self.retained_cache.store(bytes, Relaxed);
    }

    /// From here on, new clients, subscriptions and retained messages are refused.
    pub fn is_spent(&self) -> bool {
        self.used() >= self.budget()
    }

    /// From here on, even a client with a persistent session is refused.
    pub(crate) fn is_overdrawn(&self) -> bool {
        self.used() >= self.budget().saturating_add(self.budget() / 8)
    }

    /// From here on, queues keep as little in memory as they can, so that they alone never spend the budget.
    pub fn is_tight(&self) -> bool {
        self.used() >= self.budget() / 2
    }
}

/// A gauge updates the server's total in steps of 4 KiB, so that workers seldom contend for that.
const GRAIN_BITS: u32 = 12;

/// The memory that one broker holds, or the connections of one worker. A message's bytes count once,
/// however many queues share them.
pub struct Gauge {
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

    pub(crate) fn server(&self) -> &Memory {
        &self.server
    }

    #[inline]
    fn add(&self, bytes: i64) {
        let old = self.bytes.fetch_add(bytes, Relaxed);
        let grains = ((old + bytes) >> GRAIN_BITS) - (old >> GRAIN_BITS);
        if grains != 0 {
            self.server.used.fetch_add(grains << GRAIN_BITS, Relaxed);
        }
    }
}

/// Bytes that count against a gauge until this is dropped. It lives in the value that holds them.
pub struct Charge {
    bytes: usize,
    gauge: Arc<Gauge>,
}

impl Charge {
    /// A charge of no bytes yet.
    #[inline]
    pub fn new(gauge: &Arc<Gauge>) -> Self {
        Self { bytes: 0, gauge: Arc::clone(gauge) }
    }

    #[inline]
    pub fn of(bytes: usize, gauge: &Arc<Gauge>) -> Self {
        let mut charge = Self::new(gauge);
        charge.set(bytes);
        charge
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn gauge(&self) -> &Arc<Gauge> {
        &self.gauge
    }

    #[inline]
    pub fn set(&mut self, bytes: usize) {
        if bytes != self.bytes {
            self.gauge.add(bytes as i64 - self.bytes as i64);
            self.bytes = bytes;
        }
    }

    /// Whether the server has no memory for more.
    #[inline]
    pub(crate) fn is_budget_spent(&self) -> bool {
        self.gauge.server.is_spent()
    }

    pub fn grow(&mut self, bytes: usize) {
        self.set(self.bytes + bytes);
    }

    pub fn shrink(&mut self, bytes: usize) {
        self.set(self.bytes - bytes);
    }
}

impl Drop for Charge {
    #[inline]
    fn drop(&mut self) {
        self.set(0);
    }
}

/// About what the allocator takes for a block of this size.
#[inline]
pub const fn block_bytes(size: usize) -> usize {
    // Small blocks come in classes that are up to a quarter apart.
    if size < 8 << 10 { (size + size / 8).next_multiple_of(16) } else { size }
}

/// About what a `BTreeMap` takes for this many entries of type `T`. Its nodes have room for eleven, and
/// are a little over half full.
#[inline]
pub(crate) fn tree_bytes<T>(len: usize) -> usize {
    if len == 0 { 0 } else { (len * 7 / 4).max(11) * size_of::<T>() }
}

/// About what a hash table takes that has room for this many values of type `T`.
#[inline]
pub const fn table_bytes<T>(capacity: usize) -> usize {
    (capacity + capacity.div_ceil(7)) * (size_of::<T>() + 1)
}
