//! The second step of recovery: applying the log's records to the index.

use std::sync::Arc;

use crate::error::Error;
use crate::index::{ApplyProgress, CheckpointMeta, Index, IndexFile, SaveOutcome};
use crate::log::{Log, Position};

/// The entries and copies that are replayed between two checks of the index's memory.
const REPLAY_BUDGET: usize = 16_384;

/// An index to which the whole log has been applied.
pub(super) struct Replay {
    pub index: Index,
    /// The bytes of entries applied since the last checkpoint.
    pub unsaved_log_bytes: u64,
    /// See [`super::Recovered::orphaned_copies`].
    pub orphaned_copies: u64,
    is_rebuilt: bool,
    /// A checkpoint has failed for lack of space, so no more are tried.
    is_disk_full: bool,
}

impl Replay {
    /// Loads the checkpoint, and applies the records after it. `None` if the checkpoint refers to segments
    /// that compaction has dropped since, which is not a fault.
    pub fn from_checkpoint(
        log: &Log,
        index_file: &Arc<IndexFile>,
        meta: CheckpointMeta,
    ) -> Result<Option<Self>, Error> {
        let start = log.segments().start();
        let position = meta.position;
        if position < start {
            return Ok(None);
        }
        let mut replay = Self::run(log, Index::load(Arc::clone(index_file), meta)?, position)?;
        while replay.index.has_live_bytes_before(start.segment) {
            // The copies of ended queues may still point there. If anything else does, the disk was full: a
            // segment was dropped because of deletions that the crash then kept from reaching the log.
            if !replay.index.purge_ended()? {
                return Ok(None);
            }
        }
        replay.index.forget_segments_before(start.segment);
        Ok(Some(replay))
    }

    /// Deletes the index file, and rebuilds the index from the whole log.
    pub fn from_start(log: &Log, index_file: &Arc<IndexFile>) -> Result<Self, Error> {
        index_file.clear()?;
        let start = log.segments().start();
        let mut replay = Self::run(log, Index::new(Arc::clone(index_file)), start)?;
        replay.is_rebuilt = true;
        Ok(replay)
    }

    /// Checkpoints a rebuilt index, so that the next start does not report the file as lost.
    pub fn save_if_rebuilt(&mut self, log: &Log) -> Result<(), Error> {
        if self.is_rebuilt {
            let end = log.segments().end();
            self.save(log, end)?;
        }
        Ok(())
    }

    /// Applies the records from `at` to the end, with a checkpoint whenever the index takes too much memory.
    fn run(log: &Log, index: Index, mut at: Position) -> Result<Self, Error> {
        let mut replay =
            Self { index, unsaved_log_bytes: 0, orphaned_copies: 0, is_rebuilt: false, is_disk_full: false };
        let mut reader = log.reader();
        let mut entries = Vec::new();
        let end = log.segments().end();
        while at < end {
            entries.clear();
            let span = reader.read_record(at, &mut entries)?;
            let mut progress = ApplyProgress::default();
            let mut is_applied = false;
            while !is_applied {
                let mut budget = REPLAY_BUDGET;
                is_applied = replay.index.apply(&entries, span.entries_at, &mut progress, &mut budget)?;
                while replay.index.purge_ended()? {}
                if replay.index.needs_checkpoint() {
                    replay.save(log, at)?;
                }
            }
            replay.unsaved_log_bytes += entries.len() as u64;
            at = span.next;
        }
        replay.orphaned_copies = replay.index.finish_replay();
        Ok(replay)
    }

    fn save(&mut self, log: &Log, position: Position) -> Result<(), Error> {
        if self.is_disk_full {
            return Ok(());
        }
        match self.index.save(log.id, position)? {
            SaveOutcome::Saved => self.unsaved_log_bytes = 0,
            SaveOutcome::NoSpace => self.is_disk_full = true,
        }
        Ok(())
    }
}
