//! The log as files on a local disk.

use std::collections::VecDeque;
use std::sync::Arc;

use super::format::{RECORD_HEADER_BYTES, RecordHeader, SEGMENT_HEADER_BYTES, SegmentHeader, segment_name};
use super::survey::Survey;
use crate::{Damage, Disk, Error, File, Log, Position, Stamp};

const FIRST_OFFSET: u32 = SEGMENT_HEADER_BYTES as u32;
/// Older segments that are kept open for reading.
const OPEN_SEGMENTS: usize = 4;

pub(crate) struct Segments {
    disk: Arc<dyn Disk>,
    identity: u64,
    /// A segment takes no more records once it has this many bytes.
    segment_bytes: u32,
    first: u32,
    /// The sizes of all segments but the newest.
    older: VecDeque<u32>,
    older_bytes: u64,
    newest: Box<dyn File>,
    /// The size of the newest, and how much of it is durable.
    size: u32,
    synced: u32,
    /// Whether what is not synced has not been acknowledged either.
    acknowledges_synced_only: bool,
    readers: VecDeque<(u32, Box<dyn File>)>,
}

impl Segments {
    /// Writes the first segment of a new log.
    pub fn create(disk: &dyn Disk) -> Result<(), Error> {
        let identity = getrandom::u64().expect("the system has a source of randomness");
        disk.write_whole(&segment_name(1), &SegmentHeader::encode(1, identity)).map(drop)
    }

    /// Takes up a log that has been found whole up to `end`, and cuts off what follows.
    pub fn open(
        disk: Arc<dyn Disk>,
        survey: &Survey,
        end: Position,
        segment_bytes: u32,
        acknowledges_synced_only: bool,
    ) -> Result<Self, Error> {
        let name = segment_name(end.segment);
        let newest = disk.open(&name, false).map_err(disk.fail(&name))?;
        let torn = survey.segments[&end.segment].size - end.offset;
        if torn > 0 {
            tracing::warn!(
                "cutting {torn} bytes that were never synced from the end of {}",
                disk.path(&name).display()
            );
            newest.resize(end.offset.into()).map_err(disk.fail(&name))?;
        }
        // After a killed process, what has just been read may still be in memory only. That includes
        // the marker at the end of the segment before the newest.
        for name in survey.segments.keys().rev().take(2).map(|&number| segment_name(number)) {
            let file = disk.open(&name, false).map_err(disk.fail(&name))?;
            file.sync().map_err(|error| Error::Sync { path: disk.path(&name), error })?;
        }
        survey.leftovers.iter().try_for_each(|&number| disk.remove_if_there(&segment_name(number)))?;
        let older: VecDeque<_> =
            survey.segments.range(..end.segment).map(|(_, segment)| segment.size).collect();
        Ok(Self {
            identity: survey.identity.expect("a whole log has a header"),
            segment_bytes,
            first: survey.needed.start,
            older_bytes: older.iter().copied().map(u64::from).sum(),
            older,
            newest,
            size: end.offset,
            synced: end.offset,
            acknowledges_synced_only,
            readers: VecDeque::new(),
            disk,
        })
    }

    fn write_record(
        &mut self,
        entries: &[u8],
        first_segment: u32,
        is_continued: bool,
        stamp: Stamp,
    ) -> Result<Position, Error> {
        let header = RecordHeader { first_segment, synced: self.synced, is_continued, stamp }
            .encode(self.identity, entries);
        let at = Position { offset: self.size + RECORD_HEADER_BYTES as u32, ..self.end() };
        let written = self
            .newest
            .write(self.size.into(), &header)
            .and_then(|()| self.newest.write(at.offset.into(), entries));
        if let Err(error) = written {
            let name = segment_name(at.segment);
            self.newest
                .resize(self.size.into())
                .map_err(|error| Error::Io { path: self.disk.path(&name), error })?;
            return Err(self.disk.fail(&name)(error));
        }
        self.size = at.offset + entries.len() as u32;
        Ok(at)
    }

    fn file(&mut self, number: u32) -> std::io::Result<&dyn File> {
        if number == self.end().segment {
            return Ok(&*self.newest);
        }
        let open = self
            .readers
            .iter()
            .position(|(open, _)| *open == number)
            .and_then(|index| self.readers.remove(index));
        self.readers.truncate(OPEN_SEGMENTS - 1);
        self.readers.push_front(match open {
            Some(reader) => reader,
            None => (number, self.disk.open(&segment_name(number), false)?),
        });
        Ok(&*self.readers[0].1)
    }
}

impl Log for Segments {
    fn append(&mut self, entries: &[u8], stamp: Stamp) -> Result<Position, Error> {
        if self.size >= self.segment_bytes {
            self.begin_segment(stamp)?;
        }
        self.write_record(entries, self.first, false, stamp)
    }

    fn sync(&mut self) -> Result<(), Error> {
        if self.synced < self.size
            && let Err(error) = self.newest.sync()
        {
            // The system may now show these bytes without having them on disk, and a later start
            // would build on them. If this fails too, there is nothing more to try.
            if self.acknowledges_synced_only {
                let _ = self.newest.resize(self.synced.into());
            }
            return Err(Error::Sync { path: self.disk.path(&segment_name(self.end().segment)), error });
        }
        self.synced = self.size;
        Ok(())
    }

    fn start(&self) -> Position {
        Position { segment: self.first, offset: FIRST_OFFSET }
    }

    fn end(&self) -> Position {
        Position { segment: self.first + self.older.len() as u32, offset: self.size }
    }

    fn size(&self) -> u64 {
        self.older_bytes + u64::from(self.size)
    }

    fn size_of(&self, number: u32) -> u32 {
        self.older.get((number - self.first) as usize).copied().unwrap_or(self.size)
    }

    fn identity(&self) -> u64 {
        self.identity
    }

    fn read(&mut self, at: Position, out: &mut [u8]) -> Result<(), Error> {
        self.file(at.segment).and_then(|file| file.read(at.offset.into(), out)).map_err(|error| {
            let path = self.disk.path(&segment_name(at.segment));
            match error.kind() {
                std::io::ErrorKind::NotFound => Error::Damaged(Damage::Missing(path)),
                std::io::ErrorKind::UnexpectedEof => Error::Damaged(self.damage_at(at)),
                _ => Error::Io { path, error },
            }
        })
    }

    fn read_record(&mut self, at: Position, entries: &mut Vec<u8>) -> Result<(Position, Position), Error> {
        let mut header = [0; RECORD_HEADER_BYTES];
        self.read(at, &mut header)?;
        let entries_at = Position { offset: at.offset + RECORD_HEADER_BYTES as u32, ..at };
        let room = self.size_of(at.segment).saturating_sub(entries_at.offset) as usize;
        entries.resize(RecordHeader::declared_length(&header).unwrap_or_default().min(room), 0);
        self.read(entries_at, entries)?;
        let header = RecordHeader::check(&header, entries, self.identity)
            .ok_or_else(|| Error::Damaged(self.damage_at(at)))?;
        let next = match header.is_continued {
            true => Position { segment: at.segment + 1, offset: FIRST_OFFSET },
            false => Position { offset: entries_at.offset + entries.len() as u32, ..at },
        };
        Ok((entries_at, next))
    }

    /// The next file exists before this one says so, and has no record until then. So a missing
    /// newest segment can always be told from one that was never made.
    fn begin_segment(&mut self, stamp: Stamp) -> Result<(), Error> {
        // A marker that outlived the records before it would make their loss look like damage.
        self.sync()?;
        let next = self.end().segment + 1;
        let file = self.disk.write_whole(&segment_name(next), &SegmentHeader::encode(next, self.identity))?;
        self.write_record(&[], self.first, true, stamp)?;
        self.sync()?;
        self.older.push_back(self.size);
        self.older_bytes += u64::from(self.size);
        (self.newest, self.size, self.synced) = (file, FIRST_OFFSET, FIRST_OFFSET);
        Ok(())
    }

    fn drop_oldest(&mut self, stamp: Stamp) -> Result<(), Error> {
        self.sync()?;
        self.write_record(&[], self.first + 1, false, stamp)?;
        self.sync()?;
        let oldest = self.first;
        self.older_bytes -= u64::from(self.older.pop_front().expect("the oldest segment is not the newest"));
        self.first += 1;
        self.readers.retain(|(number, _)| *number != oldest);
        self.disk.remove_if_there(&segment_name(oldest))
    }

    fn damage_at(&self, at: Position) -> Damage {
        Damage::Corrupt { path: self.disk.path(&segment_name(at.segment)), offset: at.offset }
    }
}
