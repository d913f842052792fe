//! Getting space back: copy what is live in the oldest segment forward, then drop that segment.
//!
//! Only the oldest can go. Any other may hold the deletion of something in a segment before it,
//! which would then be live again. Order comes from ids, so moving a message changes nothing.

use std::sync::Arc;
use std::time::Duration;

use weirmq_engine::Time;

use super::jobs::{Job, RETRY_DELAY};
use super::relocation::Relocation;
use crate::config::Durability;
use crate::disk::Room;
use crate::error::Error;
use crate::log::{FIRST_OFFSET, Position, WriteKind};
use crate::pipeline::{AppendedRecord, Indexer, WorkItem};

/// What is read for one record of live entries. To keep up, it is twice what was committed since the last if
/// that is more.
const MIN_RELOCATION_BYTES: u64 = 512 << 10;
/// The copies that one step looks up.
const LOOKUP_BUDGET: usize = 32_768;
/// Dead segments to put up with under load, so that a few long-lived facts are not copied all the time.
const BUSY_SLACK_SEGMENTS: u64 = 4;
/// With no entries for this long, the store has time to tidy up thoroughly.
const IDLE_AFTER: Duration = Duration::from_secs(1);

pub(crate) struct Cleaner {
    /// The next record to clean. The segments before its segment can be dropped.
    next: Position,
    /// What `next` becomes once the state has all that came before `appended`. Until then it still refers
    /// to the old records.
    relocated_until: Option<Position>,
    /// The segments before this are to be cleaned, whatever has become of the reason.
    until: u32,
    relocation: Option<Relocation>,
    /// Where the log ended after the last relocation.
    appended: Position,
    /// The end of the last record of its own.
    written: Position,
    committed_since_relocation: u64,
    /// What has been committed while new state was refused, since the whole log was last cleaned.
    committed_while_full: u64,
    retry_at: Time,
}

impl Cleaner {
    pub fn new(start: Position) -> Self {
        Self {
            next: start,
            relocated_until: None,
            until: start.segment,
            relocation: None,
            appended: start,
            written: start,
            committed_since_relocation: 0,
            committed_while_full: 0,
            retry_at: Time(0),
        }
    }

    /// It must be shown all entries on their way to the state.
    pub fn observe(&mut self, entries: &[u8]) -> Result<(), Error> {
        self.relocation.as_mut().map_or(Ok(()), |relocation| relocation.observe(entries))
    }

    pub fn note_commit(&mut self, bytes: u64, room: &Room) {
        self.committed_since_relocation += bytes;
        self.committed_while_full =
            if room.for_new_state == 0 { self.committed_while_full + bytes } else { 0 };
    }
}

impl Indexer {
    pub(crate) fn is_idle(&self) -> bool {
        self.now.time >= self.last_traffic + IDLE_AFTER
    }

    /// Cleans a little. Returns `true` if there is more to do at once.
    pub(crate) fn clean(&mut self) -> Result<bool, Error> {
        self.pass_dead_segments();
        // A backup keeps its segments, but never at the price of refused publishes.
        let respects_snapshots = !self.room.is_low();
        let first_kept = if respects_snapshots { self.shared.log.first_pinned() } else { u32::MAX };
        let segment = self.cleaner.next.segment;
        if self.shared.log.segments().oldest_file() < segment.min(first_kept) {
            self.jobs.start(Job::DropBefore { segment, respects_snapshots }, self.now.time);
        }
        match &mut self.cleaner.relocation {
            Some(relocation) => {
                if relocation.check_copies(&mut self.index, LOOKUP_BUDGET)? {
                    self.append_relocation()?;
                }
                Ok(true)
            }
            None if self.cleaner.relocated_until.is_some() => Ok(false),
            None if segment >= first_kept || self.now.time < self.cleaner.retry_at => Ok(false),
            None => self.begin_relocation(),
        }
    }

    /// Moves on past the segments that hold nothing live any more.
    fn pass_dead_segments(&mut self) {
        if self.applied >= self.cleaner.appended {
            self.cleaner.next = self.cleaner.relocated_until.take().unwrap_or(self.cleaner.next);
        }
        let first = self.cleaner.next.segment;
        let mut segment = first;
        while segment < self.applied.segment && self.index.live_bytes_in(segment) == 0 {
            segment += 1;
        }
        if segment > first {
            self.cleaner.next = Position { segment, offset: FIRST_OFFSET };
            self.cleaner.relocation = None;
            self.cleaner.relocated_until = None;
        }
        self.index.forget_segments_before(segment);
        self.reader.close_segments_before(segment);
    }

    fn begin_relocation(&mut self) -> Result<bool, Error> {
        let log = Arc::clone(&self.shared.log);
        let Position { segment, offset } = self.cleaner.next;
        if segment >= self.cleaner.until && !self.plan_cleaning() {
            return Ok(false);
        }
        let segments = log.segments();
        let is_newest = segment == segments.end().segment;
        let lacks_segment = segments.needs_spare_at(log.layout.segment_size());
        let is_synced = segments.synced() >= self.cleaner.written;
        let needed = self.index.live_bytes_in(segment).min((segments.size_of(segment) - offset).into());
        drop(segments);
        // Half a segment that has been copied would use up space and free none.
        if needed > self.room.for_cleaning && !is_newest {
            return Ok(false);
        }
        let job = match log.durability {
            _ if is_newest => Some(Job::EndSegment),
            _ if lacks_segment => Some(Job::PrepareSegment),
            // A commit's sync has to write all that is unsynced, so the cleaner leaves it little.
            Durability::Fsync | Durability::Replicated if !is_synced => Some(Job::Sync),
            _ => None,
        };
        if let Some(job) = job {
            self.jobs.start(job, self.now.time);
            return Ok(false);
        }
        if self.applied.segment <= segment {
            return Ok(false);
        }
        let committed = std::mem::take(&mut self.cleaner.committed_since_relocation);
        // A record can take a segment past its size, and cleaning that segment then needs more room.
        let most = log.layout.segment_size() / if self.room.is_low() { 16 } else { 1 };
        let bytes = (2 * committed).max(MIN_RELOCATION_BYTES).min(most) as usize;
        let end = Position { segment: segment + 1, offset: 0 };
        let is_whole = offset == FIRST_OFFSET && needed <= bytes as u64;
        let shortcut =
            is_whole.then(|| Relocation::from_state_records(&mut self.reader, &self.index, segment));
        let mut relocation = match shortcut.transpose()?.flatten() {
            Some(relocation) => relocation,
            None => Relocation::read(&mut self.reader, &self.index, self.cleaner.next, end, bytes)?,
        };
        self.pending.iter().try_for_each(|item| relocation.observe(item.entries()))?;
        self.cleaner.relocation = Some(relocation);
        Ok(true)
    }

    /// Decides whether to clean the next segment, or the whole log.
    ///
    /// It waits until over half the log is dead, which keeps the copying below the writing. It starts
    /// earlier once the dead bytes come to half of the space that is left.
    fn plan_cleaning(&mut self) -> bool {
        let log = &self.shared.log;
        let segment_bytes = log.layout.segment_size();
        let (size, newest) = {
            let segments = log.segments();
            (segments.size_from(self.cleaner.next.segment), segments.end().segment)
        };
        // What has yet to be applied is not known to be live, and must not count as dead.
        let unapplied: usize = self.pending.iter().map(|item| item.entries().len()).sum();
        let live = self.index.live_bytes();
        let dead = size.saturating_sub(live + unapplied as u64);
        let slack = if self.is_idle() { segment_bytes / 16 } else { segment_bytes * BUSY_SLACK_SEGMENTS };
        let half_margin = (self.room.for_commits / 2).max(segment_bytes / 4);
        // Live bytes are an overestimate, which can hide dead ones. But on a full disk, all that is committed
        // either is dead or makes something dead. So it is cleaned before the room for draining has gone.
        if self.cleaner.committed_while_full > (self.room.for_draining / 2).max(segment_bytes / 8) {
            self.cleaner.committed_while_full = 0;
            self.cleaner.until = newest + 1;
        } else if dead > live.max(slack).min(half_margin) {
            self.cleaner.until = self.cleaner.next.segment + 1;
        }
        self.cleaner.next.segment < self.cleaner.until
    }

    fn append_relocation(&mut self) -> Result<(), Error> {
        let log = Arc::clone(&self.shared.log);
        // Most of the work is done before the log is locked.
        self.take_items()?;
        let relocation = self.cleaner.relocation.as_ref().expect("the caller has one");
        let (mut entries, version) = (relocation.encode()?, relocation.version);
        let mut segments = log.segments();
        self.take_items()?;
        let relocation = self.cleaner.relocation.take().expect("the caller has one");
        if relocation.version != version {
            entries = relocation.encode()?;
        }
        if !entries.is_empty() {
            let at = match segments.append(&entries, self.now, WriteKind::Maintenance) {
                Err(Error::Full(_)) => {
                    self.cleaner.retry_at = self.now.time + RETRY_DELAY;
                    return Ok(());
                }
                appended => appended?,
            };
            self.cleaner.written = segments.end();
            let record = AppendedRecord { entries, at: Some(at), requests: Vec::new(), settlement: None };
            self.pending.push_back(WorkItem::Record(record));
        }
        self.cleaner.appended = segments.end();
        self.cleaner.relocated_until = Some(relocation.next);
        Ok(())
    }
}
