//! The bytes of a segment file. **This is a stored format:** see `docs/formats.md`.

use std::ops::Range;

use weirmq_engine::Time;

use crate::clock::Stamp;
use crate::config::FORMAT_VERSION;

pub const LOG_FOLDER: &str = "log";
pub const SEGMENT_HEADER_BYTES: usize = 28;
pub const RECORD_HEADER_BYTES: usize = 44;
/// Where the first record of a segment is.
pub const FIRST_OFFSET: u32 = SEGMENT_HEADER_BYTES as u32;
const SIGNATURE: [u8; 8] = *b"WEIRMQLG";
/// The bit of a record's flags for [`RecordHeader::is_continued`].
const CONTINUED: u32 = 1;
/// Where a record's checksum is in its header. The length of the entries follows it.
const CHECKSUM_FIELD: Range<usize> = 8..12;

pub fn segment_name(number: u32) -> String {
    format!("{LOG_FOLDER}/{number:010}.log")
}

pub fn segment_number(file_name: &str) -> Option<u32> {
    file_name.strip_suffix(".log").filter(|digits| digits.len() == 10)?.parse().ok()
}

/// An empty file that says that the log begins at this segment.
pub fn start_marker_name(number: u32) -> String {
    format!("{LOG_FOLDER}/{number:010}.first")
}

pub fn start_marker_number(file_name: &str) -> Option<u32> {
    file_name.strip_suffix(".first")?.parse().ok()
}

pub struct SegmentHeader {
    pub version: u32,
    pub number: u32,
    /// Random, and the same throughout one log. Each record starts with it, which lets a reader find
    /// records after damage, while no client can forge one in a payload.
    pub log_id: u64,
}

impl SegmentHeader {
    pub fn encode(number: u32, log_id: u64) -> Vec<u8> {
        let fields =
            [&SIGNATURE[..], &FORMAT_VERSION.to_le_bytes(), &number.to_le_bytes(), &log_id.to_le_bytes()]
                .concat();
        [&fields[..], &crc32fast::hash(&fields).to_le_bytes()].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields = Fields(bytes);
        let signature = fields.take()?;
        let header = Self { version: fields.u32()?, number: fields.u32()?, log_id: fields.u64()? };
        let checksum = fields.u32()?;
        (signature == SIGNATURE && checksum == crc32fast::hash(&bytes[..SEGMENT_HEADER_BYTES - 4]))
            .then_some(header)
    }
}

#[derive(Clone, Copy)]
pub struct RecordHeader {
    /// The oldest segment that the log still needs.
    pub first_segment: u32,
    /// This segment was durable up to here when the record was written. It is 0 if the segment before
    /// this one was not yet durable either.
    pub synced: u32,
    /// It is the last of its segment, and the next segment exists.
    pub is_continued: bool,
    pub stamp: Stamp,
}

impl RecordHeader {
    pub fn encode(&self, log_id: u64, entries: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(RECORD_HEADER_BYTES);
        bytes.extend(log_id.to_le_bytes());
        // The checksum is filled in last.
        bytes.extend(0u32.to_le_bytes());
        let flags = if self.is_continued { CONTINUED } else { 0 };
        for number in [entries.len() as u32, self.first_segment, self.synced, flags] {
            bytes.extend(number.to_le_bytes());
        }
        bytes.extend(self.stamp.time.0.to_le_bytes());
        bytes.extend(self.stamp.wall.to_le_bytes());
        let checksum = checksum(&bytes, entries);
        bytes[CHECKSUM_FIELD].copy_from_slice(&checksum.to_le_bytes());
        bytes
    }

    /// The length of the entries that a header declares.
    pub fn declared_length(header: &[u8]) -> Option<usize> {
        Some(Fields(header.get(CHECKSUM_FIELD.end..)?).u32()? as usize)
    }

    /// The record at the start of `bytes` and its entries, if it is whole and of this log.
    pub fn decode(bytes: &[u8], log_id: u64) -> Option<(Self, &[u8])> {
        let (header, rest) = bytes.split_at_checked(RECORD_HEADER_BYTES)?;
        let entries = rest.get(..Self::declared_length(header)?)?;
        Some((Self::check(header, entries, log_id)?, entries))
    }

    /// Decodes a header, if it is of this log and its checksum matches these entries.
    pub fn check(header: &[u8], entries: &[u8], log_id: u64) -> Option<Self> {
        let mut fields = Fields(header);
        if fields.u64()? != log_id || fields.u32()? != checksum(header, entries) {
            return None;
        }
        let _length = fields.u32()?;
        let first_segment = fields.u32()?;
        let synced = fields.u32()?;
        let flags = fields.u32()?;
        let stamp = Stamp { time: Time(fields.u64()?), wall: fields.u64()? };
        Some(Self { first_segment, synced, is_continued: flags & CONTINUED != 0, stamp })
    }
}

/// Covers all of a record that follows the checksum.
fn checksum(header: &[u8], entries: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&header[CHECKSUM_FIELD.end..]);
    hasher.update(entries);
    hasher.finalize()
}

/// Reads little-endian fields, one after another.
pub struct Fields<'a>(pub &'a [u8]);

impl Fields<'_> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*field)
    }

    fn u32(&mut self) -> Option<u32> {
        self.take().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Option<u64> {
        self.take().map(u64::from_le_bytes)
    }
}
