//! Log compaction: the compactor copies what is live in the oldest segment to the end of the log, then drops
//! that segment.
//!
//! Only the oldest segment can go. Any other may hold the deletion of something in an earlier segment, which
//! replay would then bring back. A queue is ordered by message id, so moving a message does not reorder it.

use std::sync::Arc;

use weirmq_engine::Time;

use super::IndexerStatus;
use super::jobs::{Job, JobQueue, RETRY_DELAY};
use super::relocation::Relocation;
use crate::clock::Stamp;
use crate::config::Durability;
use crate::disk::Room;
use crate::error::Error;
use crate::index::Index;
use crate::log::{FIRST_OFFSET, Log, LogReader, Position, Segments, WriteKind};

/// One relocation reads this much of the old log. To keep up under load, it reads twice what was committed
/// since the last one if that is more.
const MIN_RELOCATION_BYTES: u64 = 512 << 10;
/// The copies that one step looks up.
const LOOKUP_BUDGET: usize = 32_768;
/// How many segments' worth of dead bytes are tolerated under load, so that a few long-lived state records
/// are not copied all the time.
const BUSY_SLACK_SEGMENTS: u64 = 4;

pub(crate) struct Compactor {
    log: Arc<Log>,
    /// The next record to clean. The segments before its segment can be dropped.
    next: Position,
    /// The segments before this one are to be compacted, even if the reason for starting has passed.
    target_segment: u32,
    /// The relocation that is being put together.
    relocation: Option<Relocation>,
    /// The relocation that has been appended. Until it has been applied, the index points to the old records.
    appended: Option<AppendedRelocation>,
    /// The end of the last record that the compactor wrote.
    last_write: Position,
    committed_since_relocation: u64,
    /// The bytes committed while new state was being refused, since the whole log was last compacted.
    committed_while_full: u64,
    retry_at: Time,
}

#[derive(Clone, Copy)]
struct AppendedRelocation {
    /// Where the log ended after it.
    log_end: Position,
    /// The record after those that it replaces.
    source_end: Position,
}

pub(crate) enum CompactionProgress {
    /// There is nothing to clean, or it waits for space, for the flusher or for the index.
    Waiting,
    Working,
    /// The caller must now use [`Compactor::encode_relocation`] and [`Compactor::append_relocation`].
    ReadyToAppend,
}

pub(crate) struct EncodedRelocation {
    entries: Vec<u8>,
    /// The relocation's version when these were encoded.
    version: u64,
}

impl Compactor {
    pub fn new(log: Arc<Log>) -> Self {
        let start = log.segments().start();
        Self {
            log,
            next: start,
            target_segment: start.segment,
            relocation: None,
            appended: None,
            last_write: start,
            committed_since_relocation: 0,
            committed_while_full: 0,
            retry_at: Time(0),
        }
    }

    /// Must be called with all entries on their way to the index. See [`Relocation::observe`].
    pub fn observe(&mut self, entries: &[u8]) -> Result<(), Error> {
        self.relocation.as_mut().map_or(Ok(()), |relocation| relocation.observe(entries))
    }

    pub fn note_commit(&mut self, bytes: u64, room: &Room) {
        self.committed_since_relocation += bytes;
        if room.for_new_state == 0 {
            self.committed_while_full += bytes;
        } else {
            self.committed_while_full = 0;
        }
    }

    /// Does a bounded amount of compaction. `unapplied` are the entries that the indexer has received and not
    /// yet applied.
    pub fn step<'a>(
        &mut self,
        index: &mut Index,
        reader: &mut LogReader,
        jobs: &mut JobQueue,
        status: &IndexerStatus,
        unapplied: impl Iterator<Item = &'a [u8]> + Clone,
    ) -> Result<CompactionProgress, Error> {
        self.skip_dead_segments(index, status.applied);
        let segment = self.next.segment;
        index.forget_segments_before(segment);
        reader.close_segments_before(segment);
        // A backup keeps its segments, but never at the price of refused publishes.
        let respects_snapshots = !status.room.is_low;
        let first_pinned = if respects_snapshots { self.log.first_pinned() } else { u32::MAX };
        if self.log.segments().oldest_file() < segment.min(first_pinned) {
            jobs.start(Job::DropBefore { segment, respects_snapshots }, status.now);
        }

        if let Some(relocation) = &mut self.relocation {
            let is_checked = relocation.check_copies(index, LOOKUP_BUDGET)?;
            return Ok(if is_checked {
                CompactionProgress::ReadyToAppend
            } else {
                CompactionProgress::Working
            });
        }
        if self.appended.is_some() || segment >= first_pinned || status.now < self.retry_at {
            return Ok(CompactionProgress::Waiting);
        }
        if segment >= self.target_segment {
            self.update_target(index, status, unapplied.clone().map(|entries| entries.len() as u64).sum());
        }
        if segment >= self.target_segment {
            return Ok(CompactionProgress::Waiting);
        }
        let Some(mut relocation) = self.begin_relocation(index, reader, jobs, status)? else {
            return Ok(CompactionProgress::Waiting);
        };
        for entries in unapplied {
            relocation.observe(entries)?;
        }
        self.relocation = Some(relocation);
        Ok(CompactionProgress::Working)
    }

    /// Encodes the relocation that is ready, so that the log need not be locked for that.
    pub fn encode_relocation(&self) -> Result<EncodedRelocation, Error> {
        let relocation = self.relocation.as_ref().expect("a relocation is ready");
        Ok(EncodedRelocation { entries: relocation.encode()?, version: relocation.version() })
    }

    /// Appends the relocation that is ready, and returns the position and entries of its record, which the
    /// caller must apply to the index. `None` if nothing was live, or if the disk is full.
    pub fn append_relocation(
        &mut self,
        encoded: EncodedRelocation,
        segments: &mut Segments,
        now: Stamp,
    ) -> Result<Option<(Position, Vec<u8>)>, Error> {
        let relocation = self.relocation.take().expect("a relocation is ready");
        let entries =
            if relocation.version() == encoded.version { encoded.entries } else { relocation.encode()? };
        let mut record = None;
        if !entries.is_empty() {
            match segments.append(&entries, now, WriteKind::Maintenance) {
                Ok(at) => record = Some((at, entries)),
                Err(Error::Full(_)) => {
                    self.retry_at = now.time + RETRY_DELAY;
                    return Ok(None);
                }
                Err(error) => return Err(error),
            }
            self.last_write = segments.end();
        }
        self.appended =
            Some(AppendedRelocation { log_end: segments.end(), source_end: relocation.source_end() });
        Ok(record)
    }

    /// Moves `next` past the records that have been relocated, and past the segments that hold nothing live.
    fn skip_dead_segments(&mut self, index: &Index, applied: Position) {
        if let Some(appended) = self.appended
            && applied >= appended.log_end
        {
            self.next = appended.source_end;
            self.appended = None;
        }
        let mut segment = self.next.segment;
        while segment < applied.segment && index.live_bytes_in(segment) == 0 {
            segment += 1;
        }
        if segment > self.next.segment {
            self.next = Position { segment, offset: FIRST_OFFSET };
            self.relocation = None;
            self.appended = None;
        }
    }

    /// Decides whether to clean the next segment, the whole log, or nothing.
    ///
    /// Compaction waits until over half the log is dead, so that less is copied than was written. It starts
    /// earlier once the dead bytes come to half of the space that is left.
    fn update_target(&mut self, index: &Index, status: &IndexerStatus, unapplied_bytes: u64) {
        let segment_bytes = self.log.layout.segment_size();
        let segments = self.log.segments();
        let size = segments.size_from(self.next.segment);
        let newest = segments.end().segment;
        drop(segments);
        let live = index.live_bytes();
        // What has yet to be applied is not known to be live, but must not count as dead.
        let dead = size.saturating_sub(live + unapplied_bytes);
        let slack = if status.is_idle { segment_bytes / 16 } else { segment_bytes * BUSY_SLACK_SEGMENTS };
        let half_room = status.room.for_dead_bytes.max(segment_bytes / 4);
        // Live bytes are an overestimate, which can hide dead ones. But on a full disk, all that is committed
        // either is dead or makes something dead. So the whole log is compacted before the room for draining is
        // gone.
        if self.committed_while_full > (status.room.for_draining / 2).max(segment_bytes / 8) {
            self.committed_while_full = 0;
            self.target_segment = newest + 1;
        } else if dead > live.max(slack).min(half_room) {
            self.target_segment = self.next.segment + 1;
        }
    }

    /// Reads the next part of the oldest segment. `None` if something else must happen first.
    fn begin_relocation(
        &mut self,
        index: &Index,
        reader: &mut LogReader,
        jobs: &mut JobQueue,
        status: &IndexerStatus,
    ) -> Result<Option<Relocation>, Error> {
        let Position { segment, offset } = self.next;
        let segment_bytes = self.log.layout.segment_size();
        let segments = self.log.segments();
        let is_newest = segment == segments.end().segment;
        let needs_spare = segments.needs_spare_at(segment_bytes);
        let is_synced = segments.synced() >= self.last_write;
        let needed = index.live_bytes_in(segment).min((segments.size_of(segment) - offset).into());
        drop(segments);
        // Copying only part of a segment would use up space and free none.
        if needed > status.room.for_compaction && !is_newest {
            return Ok(None);
        }
        let prerequisite = if is_newest {
            Some(Job::EndSegment)
        } else if needs_spare {
            Some(Job::PrepareSegment)
        } else if !is_synced && self.log.durability != Durability::Os {
            // A commit's sync has to write all that is unsynced, so the compactor leaves little of its own.
            Some(Job::Sync)
        } else {
            None
        };
        if let Some(job) = prerequisite {
            jobs.start(job, status.now);
            return Ok(None);
        }
        // The index tells what is live in a segment only once all of it has been applied.
        if status.applied.segment <= segment {
            return Ok(None);
        }

        let committed = std::mem::take(&mut self.committed_since_relocation);
        // A large record can take a segment past its size, and compacting that segment then needs more room.
        let max_bytes = if status.room.is_low { segment_bytes / 16 } else { segment_bytes };
        let bytes = (2 * committed).max(MIN_RELOCATION_BYTES).min(max_bytes);
        let covers_segment = offset == FIRST_OFFSET && needed <= bytes;
        if covers_segment && let Some(relocation) = Relocation::from_state_records(reader, index, segment)? {
            return Ok(Some(relocation));
        }
        let end = Position { segment: segment + 1, offset: 0 };
        Relocation::read(reader, index, self.next, end, bytes as usize).map(Some)
    }
}
