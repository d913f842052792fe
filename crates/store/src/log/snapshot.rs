//! The log as it stood at one moment, for a backup.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::format::{LOG_FOLDER, segment_name, segment_number};
use super::{Log, PinnedSegments};
use crate::clock::Stamp;
use crate::disk::Disk;
use crate::error::Error;

/// The log only grows at its end, so a snapshot is a list of lengths. The store deletes no segment that it
/// has yet to read, unless the disk runs short of space.
pub struct Snapshot {
    disk: Arc<dyn Disk>,
    pinned: PinnedSegments,
}

impl Snapshot {
    /// The snapshot holds all that has been acknowledged.
    pub(crate) fn take(log: &Log, now: Stamp) -> Result<Self, Error> {
        Ok(Self { disk: Arc::clone(&log.disk), pinned: log.pin(now)? })
    }

    /// Each segment's name in the data directory, and its bytes.
    pub fn into_segments(self) -> impl Iterator<Item = Result<(String, Vec<u8>), Error>> {
        let Self { disk, pinned: PinnedSegments { segments, first_unread } } = self;
        segments.into_iter().map(move |(number, size)| {
            let name = segment_name(number);
            let mut bytes = vec![0; size as usize];
            match disk.open(&name, false).and_then(|file| file.read(0, &mut bytes)) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Err(Error::SnapshotCompacted),
                read => read.map_err(disk.io_error(&name))?,
            }
            first_unread.store(number + 1, Ordering::Relaxed);
            Ok((name, bytes))
        })
    }

    /// Whether this is a name that [`Self::into_segments`] could give.
    pub fn is_segment(name: &str) -> bool {
        let number = name.strip_prefix(LOG_FOLDER).and_then(|rest| segment_number(rest.strip_prefix('/')?));
        number.is_some_and(|number| segment_name(number) == name)
    }
}
