//! The three parts of a running store. The [`Committer`] writes records and sends them to the [`Indexer`],
//! which hands slow jobs to the [`Flusher`] and gets their outcomes back.

mod channel;
mod committer;
mod flusher;
mod indexer;
mod read_queue;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use weirmq_engine::Partition;

use self::channel::IndexerChannel;
pub(crate) use self::committer::Committer;
pub(crate) use self::flusher::Flusher;
pub(crate) use self::indexer::Indexer;
use crate::disk::StreamStorage;
use crate::log::Log;

/// What the three parts, and the store's handles on other threads, have in common.
pub(crate) struct Shared {
    pub partition: Arc<Partition>,
    pub log: Arc<Log>,
    pub to_indexer: IndexerChannel,
    /// `None` outside a cluster.
    stream_storage: Option<Arc<dyn StreamStorage>>,
    /// `u64::MAX` is no limit.
    max_disk: AtomicU64,
    commits: AtomicU64,
    /// The fields of the stats that the indexer sets.
    disk_stats: Mutex<StoreStats>,
}

impl Shared {
    pub fn new(
        partition: Arc<Partition>,
        log: Arc<Log>,
        max_disk: Option<u64>,
        stream_storage: Option<Arc<dyn StreamStorage>>,
    ) -> Self {
        Self {
            partition,
            log,
            stream_storage,
            to_indexer: IndexerChannel::default(),
            max_disk: AtomicU64::new(max_disk.unwrap_or(u64::MAX)),
            commits: AtomicU64::new(0),
            disk_stats: Mutex::default(),
        }
    }

    fn count_awaited_commit(&self) {
        self.commits.fetch_add(1, Ordering::Relaxed);
    }

    fn set_disk_stats(&self, log_bytes: u64, live_bytes: u64, room: u64) {
        *self.disk_stats.lock() = StoreStats { log_bytes, live_bytes, room, ..StoreStats::default() };
    }

    fn max_disk(&self) -> Option<u64> {
        Some(self.max_disk.load(Ordering::Relaxed)).filter(|&limit| limit != u64::MAX)
    }
    pub fn stats(&self) -> StoreStats {
        let commits = self.commits.load(Ordering::Relaxed);
        StoreStats { commits, is_stalled: self.partition.journal.is_stalled(), ..*self.disk_stats.lock() }
    }

    pub fn set_max_disk(&self, max_disk: Option<u64>) {
        self.max_disk.store(max_disk.unwrap_or(u64::MAX), Ordering::Relaxed);
        self.to_indexer.interrupt();
    }
}

/// The store's figures, for metrics.
#[derive(Clone, Copy, Debug, Default)]
pub struct StoreStats {
    pub log_bytes: u64,
    pub live_bytes: u64,
    /// The bytes of new messages that fit.
    pub room: u64,
    /// Group commits that an acknowledgement has waited for.
    pub commits: u64,
    /// Commits are failing for lack of space.
    pub is_stalled: bool,
}
