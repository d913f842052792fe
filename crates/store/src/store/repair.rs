//! Making a damaged log readable again, at the price of what cannot be read.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use weirmq_engine::Partition;
use weirmq_engine::journal::is_retained_key;

use super::Store;
use super::recovery::read_format_version;
use crate::clock::{Stamp, format_date};
use crate::config::Options;
use crate::disk::Disk;
use crate::error::Error;
use crate::index::IndexFile;
use crate::log::{
    Gap, LogScan, Position, RECORD_HEADER_BYTES, RecordHeader, SEGMENT_HEADER_BYTES, ScannedSegment,
    SegmentHeader, segment_name,
};

/// Where damaged files are kept as they were found.
const DAMAGED_FOLDER: &str = "damaged";

/// It has no count of lost messages, as none can be known: bytes that fail their checksum may decode as
/// anything, and nothing tells which of their messages had been delivered already.
#[derive(Default)]
pub struct RepairReport {
    /// Empty if no damage was found, in which case nothing has been changed.
    pub losses: Vec<Loss>,
    /// If no damage was found: the unreadable bytes at the log's end, which the next start cuts off.
    pub torn_tail: Option<Loss>,
    /// Untouched copies of the files that were changed.
    pub kept: Vec<PathBuf>,
    /// Messages that could be read, but whose session or group was lost.
    pub orphaned_messages: u64,
    /// Sessions and shared groups that remain, and the messages that they hold.
    pub queues: usize,
    pub messages: u64,
    /// Retained messages that remain.
    pub retained_messages: usize,
}

impl RepairReport {
    /// Whether all the damage was to segment headers, which hold nothing else.
    pub fn has_kept_every_record(&self) -> bool {
        self.losses.iter().all(|loss| matches!(loss.kind, LossKind::Header))
    }
}

/// One part of the log that could not be saved. It displays as a sentence.
pub struct Loss {
    path: PathBuf,
    kind: LossKind,
}

enum LossKind {
    Header,
    /// Bytes that are in no valid record.
    Unreadable(Gap),
    /// The file was once longer than this, or its last record is unreadable.
    Shortened {
        readable_bytes: u32,
    },
    /// The file has no header or record of this log.
    UnreadableFile,
    MissingFile,
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.path.display())?;
        match &self.kind {
            LossKind::Header => return f.write_str("its header is damaged, which loses nothing"),
            LossKind::Unreadable(Gap { bytes, previous, next }) => {
                write!(f, "{} bytes at offset {} are unreadable", bytes.len(), bytes.start)?;
                if let Some(stamp) = previous {
                    write!(f, ", written after {}", format_date(stamp.wall))?;
                }
                if let Some(stamp) = next {
                    write!(f, ", written before {}", format_date(stamp.wall))?;
                }
            }
            LossKind::Shortened { readable_bytes } => {
                write!(f, "it is cut short, with nothing readable from offset {readable_bytes} on")?;
            }
            LossKind::UnreadableFile => f.write_str("the whole file is unreadable")?,
            LossKind::MissingFile => f.write_str("the file is missing")?,
        }
        f.write_str(". What was there is unknown")
    }
}

/// Drops each record that fails its checksum, fills in for missing segments and rebuilds the index.
/// It can be run again if it is interrupted.
pub fn repair(disk: &Arc<dyn Disk>, wall: u64) -> Result<RepairReport, Error> {
    read_format_version(&**disk)?;
    let scan = LogScan::run(&**disk)?;
    let mut report = RepairReport::default();
    let index_file = IndexFile::new(disk, None);
    let checkpoint = index_file.read_meta(scan.log_id).ok().map(|meta| meta.position);
    if let Ok(end) = scan.check(&**disk, checkpoint) {
        let segment = &scan.segments[&end.segment];
        report.torn_tail = segment.gaps.first().map(|gap| Loss {
            path: disk.path(&segment_name(end.segment)),
            kind: LossKind::Unreadable(Gap {
                bytes: end.offset..segment.size,
                previous: gap.previous,
                next: None,
            }),
        });
        return Ok(report);
    }
    let stamp = scan.last_stamp().unwrap_or(Stamp::resume(None, wall));
    let mut repairer = Repairer { disk: &**disk, scan: &scan, checkpoint, stamp, report: &mut report };
    let mut repaired = Vec::new();
    for number in scan.needed.clone() {
        if let Some(bytes) = repairer.repair_segment(number)? {
            repaired.push((number, bytes));
        }
    }
    // The log shows only that a segment follows its last one. The checkpoint may show that there were more.
    for number in scan.needed.end..=checkpoint.map_or(0, |checkpoint| checkpoint.segment) {
        let kind =
            if scan.leftovers.contains(&number) { LossKind::UnreadableFile } else { LossKind::MissingFile };
        report.losses.push(Loss { path: disk.path(&segment_name(number)), kind });
    }
    // The index is deleted before the log changes, because it points to what is about to be dropped.
    index_file.clear()?;
    for (number, bytes) in repaired {
        disk.write_whole(&segment_name(number), &bytes)?;
    }
    let (store, recovered) =
        Store::open(Arc::clone(disk), Options::default(), &Partition::new(1, |_, _| {}), wall)?;
    report.orphaned_messages = recovered.orphaned_copies;
    for (id, namespace) in store.indexer.index().namespaces() {
        if id.queue().is_none() {
            report.retained_messages +=
                namespace.state_records().filter(|(key, _)| is_retained_key(key)).count();
        } else if namespace.is_open() {
            report.queues += 1;
            report.messages += namespace.copies.len();
        }
    }
    store.close(Stamp { time: recovered.now, wall })?;
    Ok(report)
}

struct Repairer<'a> {
    disk: &'a dyn Disk,
    scan: &'a LogScan,
    /// The position of the index's last checkpoint, up to which the log once reached.
    checkpoint: Option<Position>,
    /// For the records that it adds.
    stamp: Stamp,
    report: &'a mut RepairReport,
}

impl Repairer<'_> {
    /// Returns a segment's new content, unless it needs no change. It keeps a copy of the old file.
    fn repair_segment(&mut self, number: u32) -> Result<Option<Vec<u8>>, Error> {
        let name = segment_name(number);
        // If no segment has a readable id, any number will do for a new one.
        let log_id = self.scan.log_id.unwrap_or(self.stamp.wall);
        let is_newest = number + 1 == self.scan.needed.end;
        let mut old = Vec::new();
        let mut losses = Vec::new();
        let mut new = SegmentHeader::encode(number, log_id);
        let is_of_this_log = |segment: &&ScannedSegment| segment.log_id == Some(log_id);
        let segment = self.scan.segments.get(&number).filter(is_of_this_log);
        let exists = self.disk.read_whole(&name, &mut old)?;
        if let Some(segment) = segment {
            if !segment.has_header {
                losses.push(LossKind::Header);
            }
            let mut from = SEGMENT_HEADER_BYTES.min(old.len());
            for gap in &segment.gaps {
                new.extend(&old[from..gap.bytes.start as usize]);
                from = gap.bytes.end as usize;
                losses.push(LossKind::Unreadable(gap.clone()));
            }
            new.extend(&old[from..]);
            if self.is_shortened(number, segment) {
                let last_gap = segment.gaps.last().filter(|gap| gap.bytes.end == segment.size);
                let readable_bytes = last_gap.map_or(segment.size, |gap| gap.bytes.start);
                losses.push(LossKind::Shortened { readable_bytes });
            }
        } else {
            losses.push(if exists { LossKind::UnreadableFile } else { LossKind::MissingFile });
        }
        if losses.is_empty() {
            return Ok(None);
        }
        if exists {
            let copies = self.disk.list(DAMAGED_FOLDER).map_err(self.disk.io_error(DAMAGED_FOLDER))?.len();
            let kept = format!("{DAMAGED_FOLDER}/{number:010}.log.{}", copies + 1);
            self.disk.write_whole(&kept, &old)?;
            self.report.kept.push(self.disk.path(&kept));
        }
        // Every segment but the newest must end with a record that leads to the next.
        if !is_newest && !segment.is_some_and(|segment| segment.is_continued()) {
            let continuation = RecordHeader {
                first_segment: self.scan.needed.start,
                synced: 0,
                is_continued: true,
                stamp: self.stamp,
            };
            new.extend(continuation.encode(log_id, &[]));
        }
        self.report.losses.extend(losses.into_iter().map(|kind| Loss { path: self.disk.path(&name), kind }));
        Ok(Some(rewrite_synced_offsets(new, log_id)))
    }

    fn is_shortened(&self, number: u32, segment: &ScannedSegment) -> bool {
        if number + 1 < self.scan.needed.end {
            return !segment.is_continued();
        }
        let end = Position { segment: number, offset: segment.size };
        self.checkpoint.is_some_and(|checkpoint| checkpoint > end)
            || segment.last.is_some_and(|last| last.synced > segment.size)
    }
}

/// Sets each record's synced offset to its own new offset, as dropping bytes has moved the records.
fn rewrite_synced_offsets(mut segment: Vec<u8>, log_id: u64) -> Vec<u8> {
    let mut at = SEGMENT_HEADER_BYTES;
    while let Some((header, entries)) = RecordHeader::decode(&segment[at..], log_id) {
        let length = entries.len();
        let rewritten = RecordHeader { synced: at as u32, ..header }.encode(log_id, entries);
        segment[at..at + RECORD_HEADER_BYTES].copy_from_slice(&rewritten);
        at += RECORD_HEADER_BYTES + length;
    }
    segment
}
