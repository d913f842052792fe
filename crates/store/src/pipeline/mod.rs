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
pub(crate) use self::channel::{AppendedRecord, WorkItem};
pub(crate) use self::committer::Committer;
pub(crate) use self::flusher::Flusher;
pub(crate) use self::indexer::Indexer;
use crate::log::Log;

/// What the parts have in common.
pub(crate) struct Shared {
    pub partition: Arc<Partition>,
    pub log: Arc<Log>,
    pub to_indexer: IndexerChannel,
    /// `u64::MAX` is no limit.
    pub max_disk: AtomicU64,
    pub commits: AtomicU64,
    /// Those that the indexer knows.
    pub indexer_stats: Mutex<StoreStats>,
}

impl Shared {
    pub fn stats(&self) -> StoreStats {
        let commits = self.commits.load(Ordering::Relaxed);
        StoreStats { commits, is_stalled: self.partition.journal.is_stalled(), ..*self.indexer_stats.lock() }
    }

    pub fn set_max_disk(&self, max_disk: Option<u64>) {
        self.max_disk.store(max_disk.unwrap_or(u64::MAX), Ordering::Relaxed);
        self.to_indexer.interrupt();
    }
}

/// What the store says of itself, for metrics.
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
