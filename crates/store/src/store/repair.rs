//! Making a damaged log readable again, at the price of what cannot be read.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use weirmq_engine::Partition;
use weirmq_engine::journal::{Entries, Entry};

use super::Store;
use super::recovery::read_format_version;
use crate::clock::{Stamp, format_date};
use crate::config::Options;
use crate::disk::Disk;
use crate::error::Error;
use crate::index::IndexFile;
use crate::log::{
    Gap, LogScan, Position, RECORD_HEADER_BYTES, RecordHeader, SEGMENT_HEADER_BYTES, SegmentHeader,
    segment_name,
};

/// Where damaged files are kept as they were found.
const DAMAGED_FOLDER: &str = "damaged";

#[derive(Default)]
pub struct RepairReport {
    /// Empty if the log was intact, in which case nothing has been changed.
    pub losses: Vec<Loss>,
    /// Untouched copies of the files that were changed.
    pub kept: Vec<PathBuf>,
    /// Messages that could be read, but whose session or group was lost.
    pub orphaned_messages: u64,
    /// Sessions and shared groups that remain, and the messages that they hold.
    pub queues: usize,
    pub messages: u64,
}

/// One part of the log that could not be saved. It displays as a sentence.
pub struct Loss {
    path: PathBuf,
    what: String,
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.path.display(), self.what)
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
    if scan.check(&**disk, checkpoint).is_ok() {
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
    // The index is deleted before the log changes, because it points to what is about to be dropped.
    index_file.clear()?;
    for (number, bytes) in repaired {
        disk.write_whole(&segment_name(number), &bytes)?;
    }
    let (store, recovered) =
        Store::open(Arc::clone(disk), Options::default(), &Partition::new(1, |_, _| {}), wall)?;
    report.orphaned_messages = recovered.orphaned_copies;
    for (_, queue) in store.indexer.index().namespaces().filter(|(_, namespace)| namespace.is_open()) {
        report.queues += 1;
        report.messages += queue.copies.len();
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
        let segment = self.scan.segments.get(&number).filter(|segment| segment.log_id == self.scan.log_id);
        let exists = self.disk.read_whole(&name, &mut old)?;
        if let Some(segment) = segment {
            if !segment.has_header {
                losses.push("its header was damaged, which loses nothing".into());
            }
            let mut from = SEGMENT_HEADER_BYTES.min(old.len());
            for gap in &segment.gaps {
                new.extend(&old[from..gap.bytes.start as usize]);
                from = gap.bytes.end as usize;
                losses.push(describe(gap, &old[gap.bytes.start as usize..from]));
            }
            new.extend(&old[from..]);
            let end = Position { segment: number, offset: segment.size };
            let is_truncated = if is_newest {
                self.checkpoint.is_some_and(|checkpoint| checkpoint > end)
            } else {
                !segment.is_continued()
            };
            if is_truncated && segment.gaps.last().is_none_or(|gap| gap.bytes.end < segment.size) {
                losses.push(format!("all that followed offset {} is gone", segment.size));
            }
        } else {
            losses.push(format!(
                "the file is {}, with all that it held",
                if exists { "unreadable" } else { "missing" }
            ));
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
        self.report.losses.extend(losses.into_iter().map(|what| Loss { path: self.disk.path(&name), what }));
        Ok(Some(rewrite_synced_offsets(new, log_id)))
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

/// Says what damaged bytes seem to have been. They cannot be trusted, so it is only an estimate.
fn describe(gap: &Gap, bytes: &[u8]) -> String {
    let mut messages = 0;
    let mut steps = 0;
    let mut changes = 0;
    for (entry, _) in Entries(bytes.get(RECORD_HEADER_BYTES..).unwrap_or_default()).map_while(Result::ok) {
        match entry {
            Entry::Message { .. } => messages += 1,
            Entry::Sent { .. } | Entry::Done { .. } => steps += 1,
            Entry::Put { .. } | Entry::Delete { .. } | Entry::End { .. } => changes += 1,
        }
    }
    let bounds = [("after", gap.previous), ("before", gap.next)];
    let when: String = bounds
        .into_iter()
        .filter_map(|(word, stamp)| Some(format!(", {word} {}", format_date(stamp?.wall))))
        .collect();
    format!(
        "{} bytes at offset {} were dropped{when}. They seem to have held {messages} messages, {steps} delivery \
         steps and {changes} changes to sessions, subscriptions or wills",
        bytes.len(),
        gap.bytes.start,
    )
}
