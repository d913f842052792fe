//! What the indexer does when it is due: checkpoints, syncs, and working out the room on the disk.

mod cleaner;
mod jobs;
mod relocation;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use weirmq_engine::journal::{DiskRoom, Settlement};
use weirmq_engine::{Partition, Time};

pub(crate) use self::cleaner::Cleaner;
pub(crate) use self::jobs::{Job, JobKind, JobOutcome, JobQueue};
pub(crate) use self::relocation::Relocation;
use crate::clock::Stamp;
use crate::config::Durability;
use crate::disk::{Room, SpaceWarnings, Usage};
use crate::error::Error;
use crate::log::WriteKind;
use crate::pipeline::{Indexer, Shared, StoreStats, WorkItem};

/// A checkpoint is due after this much of the log, which bounds what a start has to replay.
const CHECKPOINT_LOG_BYTES: u64 = 64 << 20;
/// What a checkpoint may add to the index file besides its rows.
const CHECKPOINT_OVERHEAD_BYTES: u64 = 128 << 10;
/// Entries that nobody waits for are synced this often.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Upkeep {
    pub unsaved_log_bytes: u64,
    /// Of batches that have been applied, and still count as the load of their brokers.
    pub unsettled: Vec<Settlement>,
    /// The checkpoint that has been begun must wait until the journal has been indexed up to here.
    checkpoint_needs: u64,
    last_sync: Time,
    last_clock: Stamp,
    /// The size of the largest segment, and the first and last segment when that was found.
    largest_segment: (u64, (u32, u32)),
    warnings: SpaceWarnings,
}

impl Upkeep {
    pub fn new(unsaved_log_bytes: u64, now: Stamp) -> Self {
        Self {
            unsaved_log_bytes,
            unsettled: Vec::new(),
            checkpoint_needs: 0,
            last_sync: now.time,
            last_clock: now,
            largest_segment: (0, (0, 0)),
            warnings: SpaceWarnings::default(),
        }
    }

    /// While checkpoints are behind, applied batches go on counting as load. That pauses the brokers that
    /// cause the work, and no others.
    pub fn settle(&mut self, partition: &Partition, is_behind: bool) {
        if !is_behind {
            self.unsettled.drain(..).for_each(|settlement| partition.journal.settle(settlement));
        }
    }
}

impl Indexer {
    pub(crate) fn consider_checkpoint(&mut self) {
        if self.index.needs_checkpoint() {
            self.index.unload_unchanged();
        }
        let is_due = self.index.needs_checkpoint()
            || self.upkeep.unsaved_log_bytes >= CHECKPOINT_LOG_BYTES
            || self.should_compact();
        if is_due && self.index.unwritten_checkpoint().is_none() && self.has_room_for_checkpoint() {
            self.index.begin_checkpoint(self.shared.log.log_id, self.applied);
            self.upkeep.unsaved_log_bytes = 0;
            self.upkeep.checkpoint_needs = self.deleted_until;
        }
        if let Some(checkpoint) = self.index.unwritten_checkpoint()
            && self.indexed >= self.upkeep.checkpoint_needs
            && checkpoint.disk_bytes() + CHECKPOINT_OVERHEAD_BYTES <= self.room.for_commits
        {
            self.jobs
                .start(Job::Checkpoint(Arc::clone(self.index.file()), Arc::clone(checkpoint)), self.now.time);
        }
    }

    pub(crate) fn has_room_for_checkpoint(&self) -> bool {
        self.index.unsaved_index_bytes() + CHECKPOINT_OVERHEAD_BYTES <= self.room.for_commits
    }

    pub(crate) fn finish_checkpoint(&mut self) -> Result<(), Error> {
        self.index.finish_checkpoint();
        match self.should_compact().then(|| self.index.file().compact(self.index.needed_index_bytes())) {
            Some(Err(Error::Full(_))) | None => Ok(()),
            Some(outcome) => outcome,
        }
    }

    /// Backlog reads wait while the index is compacted, so that needs a quiet moment or a shortage of space.
    fn should_compact(&self) -> bool {
        (self.is_idle() || self.room.is_low())
            && self.index.file().is_worth_compacting(self.index.needed_index_bytes())
    }

    /// Works out the room anew, and tells those who go by it. Returns `true` if a commit that has failed for
    /// lack of space may now succeed.
    pub(crate) fn review_space(&mut self) -> Result<bool, Error> {
        let shared = Arc::clone(&self.shared);
        let Shared { partition, log, .. } = &*shared;
        let Some(measured) = log.unless_deleting(|| self.measure(&shared)) else { return Ok(false) };
        let (room, log_bytes) = measured?;
        self.room = room;
        // The log may already hold batches that the journal counts as yet to come, which errs on the safe side.
        let at = self.indexed + self.pending_commit_bytes();
        let Room { for_new_state, for_draining, capacity, .. } = room;
        partition.journal.set_room(DiskRoom { at, for_new_state, for_draining, capacity });
        let limit = log_bytes + room.for_commits;
        let has_more_room = log.segments().set_size_limit(limit) < limit;

        let reserve = log.reserve.size();
        if reserve > room.reserve_target {
            log.reserve.shrink_to(room.reserve_target)?;
        } else if reserve + log.layout.segment_size() / 16 < room.reserve_target {
            self.jobs.start(Job::FillReserve(room.reserve_target), self.now.time);
        }
        self.upkeep.warnings.review(&room, log.layout, &*log.disk);
        *shared.indexer_stats.lock() = StoreStats {
            log_bytes,
            live_bytes: self.index.live_bytes(),
            room: for_new_state,
            ..StoreStats::default()
        };
        Ok(has_more_room && partition.journal.is_stalled())
    }

    /// Returns the room, and the size of the log that it goes with.
    fn measure(&mut self, Shared { log, max_disk, .. }: &Shared) -> Result<(Room, u64), Error> {
        let segments = log.segments();
        let bounds = (segments.start().segment, segments.end().segment);
        if self.upkeep.largest_segment.1 != bounds {
            self.upkeep.largest_segment = (segments.largest_size().into(), bounds);
        }
        let (log_bytes, newest) = (segments.size(), segments.end().offset);
        drop(segments);
        let usage = Usage {
            log: log_bytes,
            largest_segment: self.upkeep.largest_segment.0.max(newest.into()),
            index: self.index.file().size(),
            unsaved_index: self.index.unsaved_index_bytes(),
            index_rewrite: self.index.index_rewrite_bytes(),
            reserve: log.reserve.held(),
        };
        let space = log.disk.space().map_err(log.disk.io_error(""))?;
        let max_disk = Some(max_disk.load(Ordering::Relaxed)).filter(|&limit| limit != u64::MAX);
        Ok((Room::new(log.layout, &usage, space, max_disk), log_bytes))
    }

    /// The bytes of the engine's that are in the log and have yet to be applied.
    pub(crate) fn pending_commit_bytes(&self) -> u64 {
        let last = self.pending.iter().rev().find_map(|item| match item {
            WorkItem::Record(record) => record.settlement.as_ref(),
            WorkItem::Uncommitted { .. } => None,
        });
        last.map_or(0, |settlement| settlement.end() - self.indexed)
    }

    pub(crate) fn keep_log_synced(&mut self) -> Result<(), Error> {
        let (log, now) = (&self.shared.log, self.now);
        let mut segments = log.segments();
        let jump = now.jump_since(std::mem::replace(&mut self.upkeep.last_clock, now));
        if let Some(jump) = jump {
            tracing::warn!(
                "the clock has been set by {}; deadlines keep their distance",
                humantime::format_duration(jump)
            );
            // The record ties the engine's time to the wall clock as it is now. Without space, the next one does.
            match segments.append(&[], now, WriteKind::Maintenance) {
                Ok(_) | Err(Error::Full(_)) => {}
                Err(error) => return Err(error),
            }
        }
        if log.durability == Durability::Os && segments.needs_spare_at(log.layout.segment_size() / 4) {
            self.jobs.start(Job::PrepareSegment, now.time);
        }
        let is_due = segments.needs_sync_marker() && now.time >= self.upkeep.last_sync + SYNC_INTERVAL;
        if is_due || jump.is_some() {
            self.upkeep.last_sync = now.time;
            self.jobs.start(Job::Sync, now.time);
        }
        Ok(())
    }
}
