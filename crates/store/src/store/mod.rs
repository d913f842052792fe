//! The store as a whole: opening it, running it and closing it.

mod recovery;
mod repair;
mod replay;
mod restore;
mod thread;
mod transfer;

use std::sync::Arc;

pub use self::recovery::Recovered;
pub use self::repair::{Loss, RepairReport, repair};
pub use self::thread::{StoreHandle, StoreThread};
pub use self::transfer::LogBuilder;
use crate::clock::Stamp;
use crate::disk::Reserve;
use crate::error::Error;
use crate::log::{Log, Snapshot};
use crate::pipeline::{Committer, Flusher, Indexer, Shared, StoreStats};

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

/// An open log with its index. Get one from [`Self::open`], call [`Self::restore`] for each broker, and then
/// hand it to [`StoreThread::spawn`] or call [`Self::step`].
///
/// After an error from any method it must not be used again.
pub struct Store {
    shared: Arc<Shared>,
    committer: Committer,
    indexer: Indexer,
    flusher: Flusher,
}

impl Store {
    pub(crate) fn log(&self) -> &Log {
        &self.shared.log
    }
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

    /// Commits what is left in the journal, and leaves a checkpoint so that the next start has nothing to
    /// replay.
    pub fn close(mut self, now: Stamp) -> Result<(), Error> {
        self.step(StorePart::Committer, now)?;
        // Compaction may yet make room for what could not be committed.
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
        match log.sync_and_mark(now) {
            Ok(()) | Err(Error::Full(_)) => {}
            Err(error) => return Err(error),
        }
        // This makes the sync marker itself durable.
        log.sync()?;
        log.remove_spare()
    }
}
