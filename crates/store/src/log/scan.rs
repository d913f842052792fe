//! The first step of recovery: reading every segment to its end, and telling a torn tail from damage. Nothing
//! is written here.

use std::collections::BTreeMap;
use std::ops::Range;

use super::format::{
    Fields, LOG_FOLDER, RECORD_HEADER_BYTES, RecordHeader, SEGMENT_HEADER_BYTES, SegmentHeader, segment_name,
    segment_number, start_marker_number,
};
use super::position::Position;
use crate::clock::Stamp;
use crate::config::FORMAT_VERSION;
use crate::disk::Disk;
use crate::error::{Damage, Error};

/// What was found in the log's files.
pub struct LogScan {
    /// The segments that belong to the log, by number.
    pub segments: BTreeMap<u32, ScannedSegment>,
    /// Segments that a crash has left over: compacted and not yet deleted, or begun and never synced.
    pub leftovers: Vec<u32>,
    pub start_markers: Vec<u32>,
    /// The segments that the log must have, whether or not they were found.
    pub needed: Range<u32>,
    pub log_id: Option<u64>,
}

pub struct ScannedSegment {
    pub size: u32,
    pub has_header: bool,
    /// Bytes after the header that are in no valid record.
    pub gaps: Vec<Gap>,
    /// The last valid record.
    pub last: Option<RecordHeader>,
    pub log_id: Option<u64>,
}

#[derive(Clone)]
pub struct Gap {
    pub bytes: Range<u32>,
    /// When the valid record before it in the segment was written.
    pub previous: Option<Stamp>,
    /// When the valid record after it in the segment was written.
    pub next: Option<Stamp>,
}

impl LogScan {
    pub fn run(disk: &dyn Disk) -> Result<Self, Error> {
        let mut segments = BTreeMap::new();
        let mut bytes = Vec::new();
        let names = disk.list(LOG_FOLDER).map_err(disk.io_error(LOG_FOLDER))?;
        for number in names.iter().filter_map(|name| segment_number(name)) {
            let name = segment_name(number);
            disk.read_whole(&name, &mut bytes)?;
            if let Some(SegmentHeader { version, .. }) = SegmentHeader::decode(&bytes)
                && version > FORMAT_VERSION
            {
                return Err(Error::Newer { path: disk.path(&name), version });
            }
            segments.insert(number, ScannedSegment::scan(number, &bytes));
        }
        let mut leftovers = Vec::new();
        // A power cut can keep the first records of a new segment and still tear the end of the previous one.
        // If nothing in the new one shows that it was synced, it is part of the torn tail.
        while let Some((&newest, segment)) = segments.last_key_value()
            && segment.shows_no_sync()
            && segments.get(&newest.wrapping_sub(1)).is_some_and(|previous| !previous.is_finished())
        {
            segments.remove(&newest);
            leftovers.push(newest);
        }
        let start_markers: Vec<_> = names.iter().filter_map(|name| start_marker_number(name)).collect();
        // The log starts at the highest segment that any record or start marker names as the first.
        let in_records = segments.values().filter_map(|segment| Some(segment.last?.first_segment));
        let stated = in_records.chain(start_markers.iter().copied()).max();
        let first = stated.or(segments.keys().next().copied()).unwrap_or(1);
        let newest = match segments.last_key_value() {
            // Its last record says that the next segment exists, so that one has been lost.
            Some((&number, segment)) if segment.is_finished() => number + 1,
            Some((&number, _)) => number,
            None => first,
        };
        let end = newest.max(first) + 1;
        let needed = segments.split_off(&first);
        leftovers.extend(segments.into_keys());
        let log_id = needed.values().rev().find_map(|segment| segment.log_id);
        Ok(Self { segments: needed, leftovers, start_markers, needed: first..end, log_id })
    }

    /// When the last valid record was written. `None` if the log has no record.
    pub fn last_stamp(&self) -> Option<Stamp> {
        self.segments.values().rev().find_map(|segment| Some(segment.last?.stamp))
    }

    /// Returns where the log ends once a torn tail is cut, or the first damage.
    ///
    /// Unreadable bytes are a torn tail only if nothing shows that they were ever synced. Three things can
    /// show that: a later segment, a later record's header, and `checkpoint`, the position of the index's
    /// last checkpoint.
    pub fn check(&self, disk: &dyn Disk, checkpoint: Option<Position>) -> Result<Position, Damage> {
        let mut end = Position { segment: self.needed.start, offset: 0 };
        for number in self.needed.clone() {
            let path = disk.path(&segment_name(number));
            let Some(segment) = self.segments.get(&number) else { return Err(Damage::Missing(path)) };
            if !segment.has_header || segment.log_id != self.log_id {
                return Err(Damage::Corrupt { path, offset: 0 });
            }
            let offset = segment.gaps.first().map_or(segment.size, |gap| gap.bytes.start);
            end = Position { segment: number, offset };
            let is_newest = number + 1 == self.needed.end;
            let is_intact = if is_newest {
                segment.last.is_none_or(|last| last.synced <= offset)
                    && checkpoint.is_none_or(|checkpoint| checkpoint <= end)
            } else {
                segment.is_finished()
            };
            if !is_intact {
                return Err(if offset < segment.size {
                    Damage::Corrupt { path, offset }
                } else {
                    Damage::Truncated { path, offset }
                });
            }
        }
        Ok(end)
    }
}

impl ScannedSegment {
    fn scan(number: u32, bytes: &[u8]) -> Self {
        let header = SegmentHeader::decode(bytes).filter(|header| header.number == number);
        // If the header is damaged, the first record also has the log's id.
        let log_id = header.as_ref().map(|header| header.log_id).or_else(|| {
            let records = bytes.get(SEGMENT_HEADER_BYTES..)?;
            Fields(records).u64().filter(|&log_id| RecordHeader::decode(records, log_id).is_some())
        });
        let mut segment = Self {
            size: bytes.len() as u32,
            has_header: header.is_some(),
            gaps: Vec::new(),
            last: None,
            log_id,
        };
        let decode = |at: usize| RecordHeader::decode(&bytes[at..], log_id?);
        let mut at = SEGMENT_HEADER_BYTES;
        while at < bytes.len() {
            if let Some((record, entries)) = decode(at) {
                segment.last = Some(record);
                at += RECORD_HEADER_BYTES + entries.len();
                continue;
            }
            // Every record starts with the log's id, so look for that to find the next valid one.
            let wanted = log_id.unwrap_or_default().to_le_bytes();
            let mut candidates = memchr::memmem::find_iter(&bytes[at..], &wanted).map(|found| at + found);
            let next = candidates.find_map(|start| Some((start, decode(start)?.0.stamp)));
            let end = next.map_or(bytes.len(), |(start, _)| start);
            segment.gaps.push(Gap {
                bytes: at as u32..end as u32,
                previous: segment.last.map(|last| last.stamp),
                next: next.map(|(_, stamp)| stamp),
            });
            at = end;
        }
        segment
    }

    /// Whether it has no gaps, and its last record says that the next segment exists.
    fn is_finished(&self) -> bool {
        self.gaps.is_empty() && self.is_continued()
    }

    /// Whether nothing in it shows that it was ever synced. A header is synced before any record is added, so
    /// a segment with records and no header has been damaged, and does not count.
    fn shows_no_sync(&self) -> bool {
        let is_empty = self.size as usize <= SEGMENT_HEADER_BYTES;
        is_empty || (self.has_header && self.last.is_none_or(|last| last.synced == 0))
    }

    pub fn is_continued(&self) -> bool {
        self.last.is_some_and(|last| last.is_continued)
    }
}
