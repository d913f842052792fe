//! Appending records, and keeping track of the segments and how far they are synced. Nothing here syncs, so
//! the lock around it is never held for long.

use std::collections::VecDeque;
use std::sync::Arc;

use super::format::{FIRST_OFFSET, RECORD_HEADER_BYTES, RecordHeader, segment_name};
use super::position::Position;
use super::replication::UnsentEntries;
use super::scan::LogScan;
use crate::clock::Stamp;
use crate::config::Durability;
use crate::disk::{Disk, File, Layout, Reserve};
use crate::error::Error;

/// What a write is for, which decides how much of a full disk it may use.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WriteKind {
    Commit,
    /// The compactor's records, and empty ones. They may use all of the reserve.
    Maintenance,
}

/// The log's segments, of which only the newest is written to. [`super::Log`] holds this behind a lock.
pub(crate) struct Segments {
    disk: Arc<dyn Disk>,
    reserve: Arc<Reserve>,
    layout: Layout,
    log_id: u64,
    /// The oldest segment that the log needs.
    first: u32,
    /// The sizes of the segments from `first` on, except for the newest.
    older: VecDeque<u32>,
    /// The sum of those.
    older_bytes: u64,
    /// The oldest segment whose file exists. Those before `first` have been dropped, and still take space.
    oldest_file: u32,
    /// The size of the files from `oldest_file` up to `first`.
    dropped_bytes: u64,
    newest: Arc<dyn File>,
    newest_size: u32,
    /// How much of the newest is durable. It is 0 while the segment before it is not.
    synced: u32,
    /// The segment before the newest and its synced offset, until all of it has been synced.
    unsynced_previous: Option<(Arc<dyn File>, u32)>,
    /// The next segment, which exists durably and has no record.
    spare: Option<Arc<dyn File>>,
    /// Only in a cluster.
    unsent: Option<UnsentEntries>,
    /// Commits may not make the log larger than this.
    size_limit: u64,
    /// The latest stamp that an append was given, for the next record's header.
    stamp: Stamp,
    /// The last record has entries, so no later header says that it was synced.
    needs_sync_marker: bool,
    /// The message of a failed sync, after which nothing more may be written.
    failure: Option<String>,
}

/// What one sync has to cover.
pub(super) struct PendingSync {
    pub end: Position,
    /// With their numbers, oldest first.
    pub files: Vec<(u32, Arc<dyn File>)>,
    pub unsent: UnsentEntries,
}

impl Segments {
    /// `newest` is durable, and ends at `end`.
    pub(super) fn new(
        disk: Arc<dyn Disk>,
        reserve: Arc<Reserve>,
        layout: Layout,
        scan: &LogScan,
        newest: Box<dyn File>,
        end: Position,
        stamp: Stamp,
    ) -> Self {
        let older: VecDeque<_> =
            scan.segments.range(..end.segment).map(|(_, segment)| segment.size).collect();
        Self {
            disk,
            reserve,
            layout,
            log_id: scan.log_id.expect("an intact log has a header"),
            first: scan.needed.start,
            older_bytes: older.iter().copied().map(u64::from).sum(),
            older,
            oldest_file: scan.needed.start,
            dropped_bytes: 0,
            newest: newest.into(),
            newest_size: end.offset,
            synced: end.offset,
            unsynced_previous: None,
            spare: None,
            unsent: None,
            size_limit: u64::MAX,
            stamp,
            needs_sync_marker: false,
            failure: None,
        }
    }

    /// Where the oldest record is.
    pub fn start(&self) -> Position {
        Position { segment: self.first, offset: FIRST_OFFSET }
    }

    /// Where the next record goes.
    pub fn end(&self) -> Position {
        Position { segment: self.first + self.older.len() as u32, offset: self.newest_size }
    }

    /// All before this is durable.
    pub fn synced(&self) -> Position {
        match self.unsynced_previous {
            Some((_, offset)) => Position { segment: self.end().segment - 1, offset },
            None => Position { offset: self.synced, ..self.end() },
        }
    }

    /// The bytes of the segments from this one on.
    pub fn size_from(&self, segment: u32) -> u64 {
        let before: u64 = (self.first..segment).map(|number| u64::from(self.size_of(number))).sum();
        self.size() - self.dropped_bytes - before
    }

    /// The oldest segment that takes space on the disk.
    pub fn oldest_file(&self) -> u32 {
        self.oldest_file
    }

    /// What its files take on the disk.
    pub fn size(&self) -> u64 {
        self.dropped_bytes + self.older_bytes + u64::from(self.newest_size)
    }

    pub fn size_of(&self, segment: u32) -> u32 {
        self.older.get((segment - self.first) as usize).copied().unwrap_or(self.newest_size)
    }

    pub fn largest_size(&self) -> u32 {
        self.older.iter().copied().fold(self.newest_size, u32::max)
    }

    pub fn needs_sync_marker(&self) -> bool {
        self.needs_sync_marker
    }

    /// Returns the previous limit.
    pub fn replace_size_limit(&mut self, bytes: u64) -> u64 {
        std::mem::replace(&mut self.size_limit, bytes)
    }

    /// Whether the newest segment has reached `bytes`, and the next cannot begin until
    /// [`super::Log::prepare_segment`] has been called.
    pub fn needs_spare_at(&self, bytes: u64) -> bool {
        u64::from(self.newest_size) >= bytes && !self.can_begin_segment()
    }

    /// Writes a record without syncing it, and returns where its entries are. After [`Error::Full`] the
    /// entries have not been added.
    pub fn append(&mut self, entries: &[u8], stamp: Stamp, kind: WriteKind) -> Result<Position, Error> {
        if kind == WriteKind::Commit && self.size() + entries.len() as u64 > self.size_limit {
            return Err(Error::Full(self.disk.path("")));
        }
        // Threads read the clock before they get the lock, so stamps can arrive out of order.
        if stamp.time >= self.stamp.time {
            self.stamp = stamp;
        }
        if self.newest_size >= self.layout.segment_bytes {
            self.begin_segment()?;
        }
        let at = self.write_record(entries, false, kind)?;
        if let Some(unsent) = &mut self.unsent {
            unsent.add(at.segment, entries);
        }
        self.needs_sync_marker = !entries.is_empty();
        Ok(at)
    }

    /// Appends an empty record, from which the next start learns how the engine's time relates to the wall
    /// clock. On a full disk it does nothing, as any later record does the same.
    pub fn record_clock(&mut self, now: Stamp) -> Result<(), Error> {
        match self.append(&[], now, WriteKind::Maintenance) {
            Ok(_) | Err(Error::Full(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Ends the newest segment and switches to the spare. Does nothing if that is not ready.
    ///
    /// The next file exists before this one's last record says so. So recovery can always tell a lost newest
    /// segment from one that was never made.
    pub fn begin_segment(&mut self) -> Result<(), Error> {
        if !self.can_begin_segment() {
            return Ok(());
        }
        self.write_record(&[], true, WriteKind::Maintenance)?;
        self.older.push_back(self.newest_size);
        self.older_bytes += u64::from(self.newest_size);
        let next = self.spare.take().expect("checked above");
        let previous = std::mem::replace(&mut self.newest, next);
        self.unsynced_previous = Some((previous, self.synced));
        self.newest_size = FIRST_OFFSET;
        self.synced = 0;
        Ok(())
    }

    /// At most one segment besides the newest is ever unsynced, which recovery relies on.
    fn can_begin_segment(&self) -> bool {
        self.spare.is_some() && self.unsynced_previous.is_none()
    }

    fn check_no_failure(&self) -> Result<(), Error> {
        self.failure.clone().map_or(Ok(()), |message| Err(Error::AfterFailedSync(message)))
    }

    fn write_record(
        &mut self,
        entries: &[u8],
        is_continued: bool,
        kind: WriteKind,
    ) -> Result<Position, Error> {
        let path = || self.disk.path(&segment_name(self.end().segment));
        self.check_no_failure()?;
        let header =
            RecordHeader { first_segment: self.first, synced: self.synced, is_continued, stamp: self.stamp };
        let header = header.encode(self.log_id, entries);
        let at = self.end().plus(RECORD_HEADER_BYTES);
        let floor = if kind == WriteKind::Commit { self.layout.compaction_floor() } else { 0 };
        let written = self.reserve.retry_with_space(entries.len() as u64, floor, || {
            self.newest.write(self.newest_size.into(), &header)?;
            self.newest.write(at.offset.into(), entries)
        });
        if let Err(error) = written {
            // Part of the record may have been written.
            self.newest.resize(self.newest_size.into()).map_err(|error| Error::Io { path: path(), error })?;
            return Err(Error::io(path(), error));
        }
        self.newest_size = at.plus(entries.len()).offset;
        Ok(at)
    }
}

/// For [`super::Log`], which does the syncing.
impl Segments {
    pub(super) fn replicate(&mut self) {
        self.unsent = Some(UnsentEntries::default());
    }

    pub(super) fn has_unsynced_previous(&self) -> bool {
        self.unsynced_previous.is_some()
    }

    pub(super) fn has_spare(&self) -> bool {
        self.spare.is_some()
    }

    pub(super) fn set_spare(&mut self, file: Arc<dyn File>) {
        self.spare = Some(file);
    }

    pub(super) fn take_spare(&mut self) -> Option<Arc<dyn File>> {
        self.spare.take()
    }

    pub(super) fn begin_sync(&mut self) -> Result<PendingSync, Error> {
        let end = self.end();
        self.check_no_failure()?;
        let previous = self.unsynced_previous.clone().map(|(file, _)| (end.segment - 1, file));
        let newest = (self.synced < self.newest_size).then(|| (end.segment, Arc::clone(&self.newest)));
        let unsent = self.unsent.as_mut().map(std::mem::take).unwrap_or_default();
        Ok(PendingSync { end, files: previous.into_iter().chain(newest).collect(), unsent })
    }

    /// Notes that all before `end` is durable. A segment may have begun meanwhile.
    pub(super) fn finish_sync(&mut self, end: Position) {
        if end.segment == self.end().segment {
            self.unsynced_previous = None;
            self.synced = end.offset;
        } else if let Some((_, synced)) = &mut self.unsynced_previous {
            *synced = end.offset;
        }
    }

    /// Refuses all further writes.
    ///
    /// After a failed sync, the operating system may show bytes that are not on the disk, and the next start
    /// would build on them. With [`Durability::Fsync`] none of them has been acknowledged, so they are cut if
    /// possible.
    pub(super) fn fail_sync(&mut self, error: &Error, durability: Durability) {
        self.failure = Some(error.to_string());
        if durability == Durability::Fsync {
            let _ = self.newest.resize(self.synced.max(FIRST_OFFSET).into());
            if let Some((previous, synced)) = &self.unsynced_previous {
                let _ = previous.resize((*synced).into());
            }
        }
    }

    /// From now on, records state that the log begins at this segment, unless it begins later already.
    pub(super) fn begin_at(&mut self, first: u32) {
        let count = first.saturating_sub(self.first);
        let bytes: u64 = self.older.drain(..count as usize).map(u64::from).sum();
        self.older_bytes -= bytes;
        self.dropped_bytes += bytes;
        self.first += count;
        debug_assert_eq!(self.older_bytes, self.older.iter().copied().map(u64::from).sum::<u64>());
    }

    /// The segments whose files the caller is to delete.
    pub(super) fn take_dropped(&mut self) -> std::ops::Range<u32> {
        self.dropped_bytes = 0;
        let dropped = self.oldest_file..self.first;
        self.oldest_file = self.first;
        dropped
    }
}
