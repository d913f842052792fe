//! Deciding when to checkpoint the index, and when to compact its file.

use std::sync::Arc;

use super::IndexerStatus;
use super::jobs::{Job, JobQueue};
use crate::disk::Room;
use crate::error::Error;
use crate::index::Index;

/// A checkpoint is due after this much of the log, which bounds what a start has to replay.
const CHECKPOINT_LOG_BYTES: u64 = 64 << 20;
/// What a checkpoint may add to the index file besides its rows.
const CHECKPOINT_OVERHEAD_BYTES: u64 = 128 << 10;

pub(crate) struct Checkpointer {
    log_id: u64,
    /// The bytes of entries applied since the last checkpoint began.
    unsaved_log_bytes: u64,
    /// The journal position after the last deletion that was applied to the index before it was logged.
    deletions_end: u64,
    /// `deletions_end` when the last checkpoint began. It is not written until the log has those deletions,
    /// or a crash could leave the index file ahead of the log.
    write_after: u64,
}

impl Checkpointer {
    pub fn new(log_id: u64, unsaved_log_bytes: u64) -> Self {
        Self { log_id, unsaved_log_bytes, deletions_end: 0, write_after: 0 }
    }

    pub fn note_applied(&mut self, bytes: u64) {
        self.unsaved_log_bytes += bytes;
    }

    /// Notes that the index reflects deletions which the log has only once the journal is committed up to
    /// `end`.
    pub fn note_unlogged_deletions(&mut self, end: u64) {
        self.deletions_end = self.deletions_end.max(end);
    }

    /// Begins a checkpoint if one is due, and hands it to the flusher once it may be written. Every batch up
    /// to the journal position `indexed` has been committed and applied.
    pub fn step(&mut self, index: &mut Index, jobs: &mut JobQueue, status: &IndexerStatus, indexed: u64) {
        if index.needs_checkpoint() {
            // Freeing the chunks that were only read may be enough.
            index.unload_unchanged();
        }
        let is_due = index.needs_checkpoint()
            || self.unsaved_log_bytes >= CHECKPOINT_LOG_BYTES
            || should_compact(index, status);
        if is_due && index.unwritten_checkpoint().is_none() && has_room_for_checkpoint(index, &status.room) {
            index.begin_checkpoint(self.log_id, status.applied);
            self.unsaved_log_bytes = 0;
            self.write_after = self.deletions_end;
        }
        if let Some(checkpoint) = index.unwritten_checkpoint()
            && indexed >= self.write_after
            && checkpoint.disk_bytes() + CHECKPOINT_OVERHEAD_BYTES <= status.room.for_commits
        {
            jobs.start(Job::Checkpoint(Arc::clone(index.file()), Arc::clone(checkpoint)), status.now);
        }
    }

    /// Call this when the flusher has written the checkpoint. It compacts the file if that is due.
    pub fn finish(&self, index: &mut Index, status: &IndexerStatus) -> Result<(), Error> {
        index.finish_checkpoint();
        if !should_compact(index, status) {
            return Ok(());
        }
        match index.file().compact(index.needed_index_bytes()) {
            Err(Error::Full(_)) => Ok(()),
            outcome => outcome,
        }
    }
}

pub(crate) fn has_room_for_checkpoint(index: &Index, room: &Room) -> bool {
    index.unsaved_index_bytes() + CHECKPOINT_OVERHEAD_BYTES <= room.for_commits
}

/// Read requests wait while the file is compacted, so that is done only when idle or low on space.
fn should_compact(index: &Index, status: &IndexerStatus) -> bool {
    (status.is_idle || status.room.is_low) && index.file().is_worth_compacting(index.needed_index_bytes())
}
