//! The log: an append-only sequence of records, divided into segment files. A record holds the entries of one
//! group commit, and survives a crash whole or not at all.
//!
//! Records without entries are written for what their headers say: how far the log was synced, which segment
//! is the oldest, that the next segment exists, or what the clocks show.

mod format;
mod position;
mod reader;
mod replication;
mod scan;
mod segments;
mod snapshot;

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, MutexGuard};

pub(crate) use self::format::{
    FIRST_OFFSET, RECORD_HEADER_BYTES, RecordHeader, SEGMENT_HEADER_BYTES, SegmentHeader, segment_name,
};
use self::format::{LOG_FOLDER, start_marker_name};
pub(crate) use self::position::{Position, ValuePointer};
pub(crate) use self::reader::LogReader;
pub use self::replication::Replica;
use self::replication::Replication;
pub(crate) use self::scan::{Gap, LogScan, ScannedSegment};
pub(crate) use self::segments::{Segments, WriteKind};
pub use self::snapshot::Snapshot;
use crate::clock::Stamp;
use crate::config::Durability;
use crate::disk::{Disk, Layout, Reserve};
use crate::error::Error;

/// The open log, shared by the store's threads. A record can be appended while another thread syncs.
///
/// Locks are taken in the order of these fields.
pub(crate) struct Log {
    pub disk: Arc<dyn Disk>,
    pub reserve: Arc<Reserve>,
    pub layout: Layout,
    pub durability: Durability,
    /// See [`SegmentHeader::log_id`].
    pub id: u64,
    /// Held while the next segment is being made.
    preparing: Mutex<()>,
    /// Held while segments are being deleted. See [`Self::try_block_deletion`].
    deleting: Mutex<()>,
    /// The segment numbers of the start markers on disk. See [`Self::drop_before`].
    start_markers: Mutex<Vec<u32>>,
    /// Held during a sync, because the operating system reports a failure to only one of two that run at
    /// once.
    syncing: Mutex<Option<Replication>>,
    /// For each snapshot: the first segment that it has yet to read.
    pins: Mutex<Vec<Weak<AtomicU32>>>,
    segments: Mutex<Segments>,
}

/// Segments that are not deleted for as long as this lives, unless the disk runs short of space.
pub(crate) struct PinnedSegments {
    /// The number and size of each.
    pub segments: Vec<(u32, u32)>,
    /// The segments before this one have been read, and may be deleted.
    pub first_unread: Arc<AtomicU32>,
}

impl Log {
    /// Writes the first segment of a new log.
    pub fn create(disk: &dyn Disk) -> Result<(), Error> {
        let log_id = getrandom::u64().expect("the system has a source of randomness");
        disk.write_whole(&segment_name(1), &SegmentHeader::encode(1, log_id)).map(drop)
    }

    /// Opens a log that [`LogScan::check`] has found intact up to `end`. Cuts off the torn tail, makes the
    /// rest durable, and deletes leftover segments.
    pub fn open(
        disk: Arc<dyn Disk>,
        reserve: Arc<Reserve>,
        scan: &LogScan,
        end: Position,
        layout: Layout,
        durability: Durability,
        now: Stamp,
    ) -> Result<Self, Error> {
        let name = segment_name(end.segment);
        let newest = disk.open(&name, false).map_err(disk.io_error(&name))?;
        let torn = scan.segments[&end.segment].size - end.offset;
        if torn > 0 {
            tracing::warn!(
                "cutting {torn} bytes that were never synced from the end of {}",
                disk.path(&name).display()
            );
            newest.resize(end.offset.into()).map_err(disk.io_error(&name))?;
        }
        // After a killed process, what the scan has read may be only in the page cache. That includes the end
        // of the segment before the newest, and a start marker.
        for name in scan.segments.keys().rev().take(2).map(|&number| segment_name(number)) {
            let file = disk.open(&name, false).map_err(disk.io_error(&name))?;
            file.sync().map_err(|error| Error::Sync { path: disk.path(&name), error })?;
        }
        if !scan.start_markers.is_empty() {
            disk.sync_folder(LOG_FOLDER).map_err(disk.io_error(LOG_FOLDER))?;
        }
        for &number in &scan.leftovers {
            disk.remove_if_exists(&segment_name(number))?;
        }
        let segments = Segments::new(Arc::clone(&disk), Arc::clone(&reserve), layout, scan, newest, end, now);
        Ok(Self {
            disk,
            reserve,
            layout,
            durability,
            id: scan.log_id.expect("an intact log has a header"),
            preparing: Mutex::default(),
            deleting: Mutex::default(),
            start_markers: Mutex::new(scan.start_markers.clone()),
            syncing: Mutex::default(),
            pins: Mutex::default(),
            segments: Mutex::new(segments),
        })
    }

    /// From now on, a sync also sends the new entries to a cluster's stream. `sequences` has, for each
    /// segment, the stream sequence at which it begins.
    pub fn replicate(&self, replica: Box<dyn Replica>, sequences: Vec<u64>) {
        let mut replication = self.syncing.lock();
        let mut segments = self.segments();
        *replication = Some(Replication::new(replica, segments.start().segment, sequences));
        segments.replicate();
    }

    pub fn segments(&self) -> MutexGuard<'_, Segments> {
        self.segments.lock()
    }

    pub fn reader(&self) -> LogReader {
        LogReader::new(Arc::clone(&self.disk), self.id)
    }

    /// Makes every record so far durable. After an error, nothing more can be written to the log.
    pub fn sync(&self) -> Result<(), Error> {
        let mut replication = self.syncing.lock();
        let unsynced = self.segments().begin_sync()?;
        let mut outcome = unsynced.files.iter().try_for_each(|(number, file)| {
            file.sync().map_err(|error| Error::Sync { path: self.disk.path(&segment_name(*number)), error })
        });
        if let Some(replication) = &mut *replication {
            outcome = outcome.and_then(|()| replication.send(unsynced.unsent));
        }
        match &outcome {
            Ok(()) => self.segments().finish_sync(unsynced.end),
            Err(error) => self.segments().fail_sync(error, self.durability),
        }
        outcome
    }

    /// Syncs, and appends a sync marker: an empty record whose header says that the records before it were
    /// synced. Without one, damage to the last record could pass for a torn tail.
    pub fn sync_and_mark(&self, now: Stamp) -> Result<(), Error> {
        self.sync()?;
        let mut segments = self.segments();
        if segments.needs_sync_marker() && segments.synced() == segments.end() {
            segments.append(&[], now, WriteKind::Maintenance)?;
        }
        Ok(())
    }

    /// Creates the spare segment, and does the syncs that must come before it can be begun.
    pub fn prepare_segment(&self) -> Result<(), Error> {
        let _preparing = self.preparing.lock();
        if self.segments().has_unsynced_previous() {
            self.sync()?;
        }
        let next = {
            let segments = self.segments();
            if segments.has_spare() {
                return Ok(());
            }
            segments.end().segment + 1
        };
        let name = segment_name(next);
        let header = SegmentHeader::encode(next, self.id);
        // A file of this name that an earlier run has left may still hold records.
        self.disk.remove_if_exists(&name)?;
        let created = self.reserve.retry_with_space(SEGMENT_HEADER_BYTES as u64, 0, || {
            let file = self.disk.open(&name, true)?;
            file.write(0, &header).map(|()| file)
        });
        let file = created.map_err(self.disk.io_error(&name))?;
        let synced = file.sync().and_then(|()| self.disk.sync_folder(LOG_FOLDER));
        synced.map_err(|error| Error::Sync { path: self.disk.path(&name), error })?;
        self.segments().set_spare(file.into());
        Ok(())
    }

    /// Deletes the spare segment, if there is one.
    pub fn remove_spare(&self) -> Result<(), Error> {
        let mut segments = self.segments();
        if segments.take_spare().is_some() {
            self.disk.remove_if_exists(&segment_name(segments.end().segment + 1))?;
        }
        Ok(())
    }

    /// Deletes the segments before `first`, which must hold nothing live. With `respects_snapshots`, it keeps
    /// those that a snapshot has yet to read.
    ///
    /// The log's new start is made durable first, so that recovery can tell this from a loss of segments. It
    /// goes in a record's header or, if no record fits on the disk, in a start marker: the name of an empty
    /// file.
    pub fn drop_before(&self, first: u32, respects_snapshots: bool, now: Stamp) -> Result<(), Error> {
        // What the compactor has copied out of those segments must be durable before they are given up.
        self.sync()?;
        let (first, is_logged) = {
            let pins = self.pins.lock();
            let mut segments = self.segments();
            let first = if respects_snapshots { first.min(first_pinned(&pins)) } else { first };
            segments.begin_at(first);
            let is_logged = match segments.append(&[], now, WriteKind::Maintenance) {
                Ok(_) => true,
                Err(Error::Full(_)) => false,
                Err(error) => return Err(error),
            };
            (segments.start().segment, is_logged)
        };
        self.sync()?;
        if let Some(replication) = &mut *self.syncing.lock() {
            replication.begin_at(first)?;
        }
        let mut markers = self.start_markers.lock();
        if is_logged {
            for number in markers.drain(..) {
                self.disk.remove_if_exists(&start_marker_name(number))?;
            }
        } else {
            markers.push(first);
            self.disk.write_whole(&start_marker_name(first), &[])?;
        }
        drop(markers);
        let _deleting = self.deleting.lock();
        let dropped = self.segments().take_dropped();
        for number in dropped {
            self.disk.remove_if_exists(&segment_name(number))?;
        }
        Ok(())
    }

    /// No segment is deleted while the guard is held. `None` if a deletion is under way.
    pub fn try_block_deletion(&self) -> Option<MutexGuard<'_, ()>> {
        self.deleting.try_lock()
    }

    /// Pins the present segments for a snapshot, and syncs them.
    pub fn pin(&self, now: Stamp) -> Result<PinnedSegments, Error> {
        // A snapshot has no start markers, so a record must say where the log starts.
        if !self.start_markers.lock().is_empty() {
            self.segments().append(&[], now, WriteKind::Maintenance)?;
        }
        let pinned = {
            let mut pins = self.pins.lock();
            let segments = self.segments();
            let numbers = segments.start().segment..=segments.end().segment;
            let pin = Arc::new(AtomicU32::new(*numbers.start()));
            pins.retain(|pin| pin.strong_count() > 0);
            pins.push(Arc::downgrade(&pin));
            PinnedSegments {
                segments: numbers.map(|number| (number, segments.size_of(number))).collect(),
                first_unread: pin,
            }
        };
        self.sync().map(|()| pinned)
    }

    /// The first segment that any snapshot has yet to read, or `u32::MAX`.
    pub fn first_pinned(&self) -> u32 {
        first_pinned(&self.pins.lock())
    }
}

fn first_pinned(pins: &[Weak<AtomicU32>]) -> u32 {
    pins.iter().filter_map(Weak::upgrade).map(|pin| pin.load(Ordering::Relaxed)).min().unwrap_or(u32::MAX)
}
