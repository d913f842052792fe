//! Reading every segment to the end, and telling a torn tail from damage. Nothing is written here.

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

/// The state of the log's files.
pub struct LogScan {
    /// Those that belong to the log, by number.
    pub segments: BTreeMap<u32, ScannedSegment>,
    /// Files that a crash has left over: cleaned and not yet deleted, or begun and never synced.
    pub leftovers: Vec<u32>,
    pub start_markers: Vec<u32>,
    /// The numbers that the log must have.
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

pub struct Gap {
    pub bytes: Range<u32>,
    /// Of the valid records on either side, within the segment.
    pub after: Option<Stamp>,
    pub before: Option<Stamp>,
}

impl LogScan {
    pub fn run(disk: &dyn Disk) -> Result<Self, Error> {
        let (mut segments, mut bytes) = (BTreeMap::new(), Vec::new());
        let names = disk.list(LOG_FOLDER).map_err(disk.io_error(LOG_FOLDER))?;
        for number in names.iter().filter_map(|name| segment_number(name)) {
            let name = segment_name(number);
            disk.read_whole(&name, &mut bytes)?;
            if let Some(SegmentHeader { version, .. }) =
                SegmentHeader::decode(&bytes).filter(|h| h.version > FORMAT_VERSION)
            {
                return Err(Error::Newer { path: disk.path(&name), version });
            }
            segments.insert(number, ScannedSegment::scan(number, &bytes));
        }
        let mut leftovers = Vec::new();
        // A segment belongs to the log once the one before it is whole. Until a record says that it is, a
        // power cut can have torn that one while keeping records of this.
        while let Some((&newest, segment)) = segments.last_key_value()
            && segment.shows_no_sync()
            && segments.get(&newest.wrapping_sub(1)).is_some_and(|previous| !previous.is_finished())
        {
            leftovers.extend(segments.pop_last().map(|(number, _)| number));
        }
        let start_markers: Vec<_> = names.iter().filter_map(|name| start_marker_number(name)).collect();
        let stated = segments.values().filter_map(|segment| Some(segment.last?.first_segment));
        let stated = stated.chain(start_markers.iter().copied()).max();
        let first = stated.or(segments.keys().next().copied()).unwrap_or(1);
        let newest =
            segments.last_key_value().map(|(newest, segment)| newest + u32::from(segment.is_finished()));
        let end = newest.unwrap_or(first).max(first) + 1;
        let needed = segments.split_off(&first);
        leftovers.extend(segments.into_keys());
        let log_id = needed.values().rev().find_map(|segment| segment.log_id);
        Ok(Self { segments: needed, leftovers, start_markers, needed: first..end, log_id })
    }

    pub fn last_stamp(&self) -> Option<Stamp> {
        self.segments.values().rev().find_map(|segment| Some(segment.last?.stamp))
    }

    /// Where the log ends once a torn tail is cut. `indexed` is a position known to have been synced.
    ///
    /// Bytes that cannot be read are a torn tail only if nothing shows that they were ever synced.
    pub fn check(&self, disk: &dyn Disk, indexed: Option<Position>) -> Result<Position, Damage> {
        let mut end = Position { segment: self.needed.start, offset: 0 };
        for number in self.needed.clone() {
            let path = disk.path(&segment_name(number));
            let Some(segment) = self.segments.get(&number) else { return Err(Damage::Missing(path)) };
            if !segment.has_header || segment.log_id != self.log_id {
                return Err(Damage::Corrupt { path, offset: 0 });
            }
            let offset = segment.gaps.first().map_or(segment.size, |gap| gap.bytes.start);
            end = Position { segment: number, offset };
            let is_whole = match number + 1 == self.needed.end {
                true => {
                    segment.last.is_none_or(|last| last.synced <= offset)
                        && indexed.is_none_or(|indexed| indexed <= end)
                }
                false => segment.is_finished(),
            };
            if !is_whole {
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
        // Without a header, the first record is the other place that holds the log's identity.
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
            let wanted = log_id.unwrap_or_default().to_le_bytes();
            let mut candidates = memchr::memmem::find_iter(&bytes[at..], &wanted).map(|found| at + found);
            let next = candidates.find_map(|start| Some((start, decode(start)?.0.stamp)));
            let end = next.map_or(bytes.len(), |(start, _)| start);
            let (after, before) = (segment.last.map(|last| last.stamp), next.map(|(_, stamp)| stamp));
            segment.gaps.push(Gap { bytes: at as u32..end as u32, after, before });
            at = end;
        }
        segment
    }

    /// Whether it is whole, and ends with the record that names the next.
    fn is_finished(&self) -> bool {
        self.gaps.is_empty() && self.is_continued()
    }

    /// A segment's header is synced before it gets any record, so one with records and no header is damaged.
    fn shows_no_sync(&self) -> bool {
        let is_empty = self.size as usize <= SEGMENT_HEADER_BYTES;
        is_empty || (self.has_header && self.last.is_none_or(|last| last.synced == 0))
    }

    pub fn is_continued(&self) -> bool {
        self.last.is_some_and(|last| last.is_continued)
    }
}
