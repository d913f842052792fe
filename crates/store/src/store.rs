//! The store as a whole. It has three parts, which a server runs on a thread each: the committer, the
//! indexer and the flusher.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use weirmq_engine::Partition;

use crate::committer::Committer;
use crate::flusher::Flusher;
use crate::inbox::Inbox;
use crate::indexer::Indexer;
use crate::log::Log;
use crate::{Error, Reserve, Snapshot, Stamp};

/// The lowest `max_disk` that leaves room for the index, the reserve and a few segments.
pub const MIN_DISK_BYTES: u64 = 8 << 20;

/// What an acknowledgement waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Durability {
    /// The disk. It survives a power cut.
    #[default]
    Fsync,
    /// The operating system, which is asked to sync once a second. It survives a killed process.
    Os,
    /// A cluster's stream. Entries that nobody waits for go there at once too, as the node's own files die with it.
    #[serde(skip)]
    Replicated,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    pub durability: Durability,
    /// A limit on the log, the index and the reserve together.
    pub max_disk: Option<u64>,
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

/// One of the store's threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StorePart {
    Committer,
    Indexer,
    Flusher,
}

impl StorePart {
    pub const ALL: [Self; 3] = [Self::Committer, Self::Indexer, Self::Flusher];
}

/// What the parts have in common.
pub(crate) struct Shared {
    pub host: Arc<Partition>,
    pub log: Arc<Log>,
    pub inbox: Inbox,
    /// `u64::MAX` is no limit.
    pub max_disk: AtomicU64,
    pub commits: AtomicU64,
    /// Those that the indexer knows.
    pub figures: Mutex<StoreStats>,
}

impl Shared {
    pub fn stats(&self) -> StoreStats {
        let commits = self.commits.load(Ordering::Relaxed);
        StoreStats { commits, is_stalled: self.host.journal.is_stalled(), ..*self.figures.lock() }
    }

    pub fn set_max_disk(&self, max_disk: Option<u64>) {
        self.max_disk.store(max_disk.unwrap_or(u64::MAX), Ordering::Relaxed);
        self.inbox.interrupt();
    }
}

/// After an error from any method it must not be used again.
pub struct Store {
    pub(crate) shared: Arc<Shared>,
    pub(crate) committer: Committer,
    pub(crate) indexer: Indexer,
    pub(crate) flusher: Flusher,
}

impl Store {
    pub fn stats(&self) -> StoreStats {
        self.shared.stats()
    }

    pub fn set_max_disk(&self, max_disk: Option<u64>) {
        self.shared.set_max_disk(max_disk);
    }

    pub fn reserve(&self) -> &Arc<Reserve> {
        &self.shared.log.reserve
    }

    pub fn snapshot(&self, now: Stamp) -> Result<Snapshot, Error> {
        Snapshot::take(&self.shared.log, now)
    }

    /// Lets one part work a little on this thread. Returns `true` if any part may have more to do at once.
    pub fn step(&mut self, part: StorePart, now: Stamp) -> Result<bool, Error> {
        match part {
            StorePart::Committer => {
                self.committer.collect();
                self.committer.commit(now)
            }
            StorePart::Indexer => self.indexer.step(now),
            StorePart::Flusher => self.flusher.step(now),
        }
    }

    /// Commits the rest, and leaves a checkpoint so that the next start has nothing to replay.
    pub fn close(mut self, now: Stamp) -> Result<(), Error> {
        self.step(StorePart::Committer, now)?;
        // Cleaning may yet make room for what could not be committed.
        while self.committer.has_uncommitted() {
            let mut has_worked = false;
            for part in [StorePart::Indexer, StorePart::Flusher, StorePart::Committer] {
                has_worked |= self.step(part, now)?;
            }
            if !has_worked {
                return Err(Error::Full(self.shared.log.disk.path("")));
            }
        }
        self.indexer.close(now)?;
        let log = &self.shared.log;
        match log.sync_and_seal(now) {
            Ok(()) | Err(Error::Full(_)) => log.sync().and_then(|()| log.remove_spare()),
            failure => failure,
        }
    }
}
