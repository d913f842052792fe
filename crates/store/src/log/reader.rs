//! Reading records and values back from the log's files.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use super::format::{FIRST_OFFSET, RECORD_HEADER_BYTES, RecordHeader, segment_name};
use super::position::{Position, ValuePointer};
use crate::disk::{Disk, File};
use crate::error::{Damage, Error};

/// How many segment files a reader keeps open.
const OPEN_SEGMENTS: usize = 4;
/// Two values with at most this many bytes between them are read in one call, which costs less than two.
const GAP_BYTES: u32 = 4 << 10;
/// One call takes no further values once it reads this much.
const RUN_BYTES: u32 = 1 << 20;

/// It opens the segment files for itself, so it never waits for a commit.
pub(crate) struct LogReader {
    disk: Arc<dyn Disk>,
    log_id: u64,
    /// With their segment numbers, most recently used first.
    files: VecDeque<(u32, Box<dyn File>)>,
}

/// Where a record's entries are, and where the next record is.
pub(crate) struct RecordSpan {
    pub entries_at: Position,
    pub next: Position,
}

impl LogReader {
    pub fn new(disk: Arc<dyn Disk>, log_id: u64) -> Self {
        Self { disk, log_id, files: VecDeque::new() }
    }

    /// An open file would keep its space after it has been deleted.
    pub fn close_segments_before(&mut self, first: u32) {
        self.files.retain(|(number, _)| *number >= first);
    }

    /// Appends the entries of the record at `at` to `out`.
    pub fn read_record(&mut self, at: Position, out: &mut Vec<u8>) -> Result<RecordSpan, Error> {
        let mut header = [0; RECORD_HEADER_BYTES];
        self.read(at, &mut header)?;
        let entries_at = at.plus(RECORD_HEADER_BYTES);
        let length = RecordHeader::declared_length(&header).unwrap_or_default();
        // A damaged length must not decide how much is allocated.
        if length > RUN_BYTES as usize {
            let size = self
                .file(at.segment)
                .and_then(|file| file.size())
                .map_err(|error| self.read_error(at, error))?;
            if u64::from(entries_at.offset) + length as u64 > size {
                return Err(self.damage_at(at));
            }
        }
        let start = out.len();
        out.resize(start + length, 0);
        self.read(entries_at, &mut out[start..])?;
        let header =
            RecordHeader::check(&header, &out[start..], self.log_id).ok_or_else(|| self.damage_at(at))?;
        let next = if header.is_continued {
            Position { segment: at.segment + 1, offset: FIRST_OFFSET }
        } else {
            entries_at.plus(length)
        };
        Ok(RecordSpan { entries_at, next })
    }

    /// Calls `each` with the value at each pointer, in order, after verifying its checksum. Values that are
    /// close together are read together.
    pub fn read_values(
        &mut self,
        mut pointers: &[ValuePointer],
        mut each: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut bytes = Vec::new();
        while let [first, ..] = pointers {
            let start = first.at;
            let mut end = start.offset;
            let mut count = 0;
            for pointer in pointers {
                let is_near = pointer.at.segment == start.segment
                    && (end..=end + GAP_BYTES).contains(&pointer.at.offset);
                if !is_near || end - start.offset >= RUN_BYTES {
                    break;
                }
                end = pointer.at.offset + pointer.length;
                count += 1;
            }
            let (run, rest) = pointers.split_at(count);
            bytes.resize((end - start.offset) as usize, 0);
            self.read(start, &mut bytes)?;
            for pointer in run {
                let value = &bytes[(pointer.at.offset - start.offset) as usize..][..pointer.length as usize];
                if ValuePointer::new(pointer.at, value) != *pointer {
                    return Err(self.damage_at(pointer.at));
                }
                each(value)?;
            }
            pointers = rest;
        }
        Ok(())
    }

    fn read(&mut self, at: Position, out: &mut [u8]) -> Result<(), Error> {
        self.file(at.segment)
            .and_then(|file| file.read(at.offset.into(), out))
            .map_err(|error| self.read_error(at, error))
    }

    fn file(&mut self, number: u32) -> io::Result<&dyn File> {
        let open = self
            .files
            .iter()
            .position(|(open, _)| *open == number)
            .and_then(|index| self.files.remove(index));
        self.files.truncate(OPEN_SEGMENTS - 1);
        self.files.push_front(match open {
            Some(file) => file,
            None => (number, self.disk.open(&segment_name(number), false)?),
        });
        Ok(&*self.files[0].1)
    }

    fn read_error(&self, at: Position, error: io::Error) -> Error {
        let path = self.disk.path(&segment_name(at.segment));
        match error.kind() {
            ErrorKind::NotFound => Error::Damaged(Damage::Missing(path)),
            ErrorKind::UnexpectedEof => self.damage_at(at),
            _ => Error::Io { path, error },
        }
    }

    fn damage_at(&self, at: Position) -> Error {
        Error::Damaged(Damage::Corrupt { path: self.disk.path(&segment_name(at.segment)), offset: at.offset })
    }
}
