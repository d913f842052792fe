//! The log of a cluster's partition. A replicated stream makes it durable, and local files serve its reads.

use std::collections::VecDeque;

use crate::{Damage, Error, Log, Position, Stamp};

/// Entries that nobody waits for are sent once there are this many bytes of them.
const UNSENT_BYTES: usize = 4 << 20;

/// A sequence of commits that other nodes can read. Each has a *place*, and places only go up.
pub trait Replica: Send {
    /// The place of the next commit.
    fn next_place(&self) -> u64;
    /// Makes entries durable, all or none. `first` is the oldest place that is needed from then on.
    fn commit(&mut self, entries: &[u8], first: u64) -> Result<(), Error>;
    /// Frees the commits before a place, if it can.
    fn trim(&mut self, first: u64);
}

/// Each node divides the stream into segments of its own. That is sound because cleaning only ever
/// removes a prefix of the log, once nothing in it is live.
pub(crate) struct Replicated {
    local: Box<dyn Log>,
    replica: Box<dyn Replica>,
    /// For each local segment, oldest first: the place from which the stream holds its entries.
    places: VecDeque<u64>,
    unsent: Vec<u8>,
}

impl Replicated {
    /// `local` holds all that the stream does.
    pub fn new(local: Box<dyn Log>, replica: Box<dyn Replica>, places: Vec<u64>) -> Result<Self, Error> {
        let mut log = Self { local, replica, places: places.into(), unsent: Vec::new() };
        log.follow_segments().map(|()| log)
    }

    /// Gives a new segment its place. No commit spans two segments.
    fn follow_segments(&mut self) -> Result<(), Error> {
        while self.places.len() as u32 <= self.local.end().segment - self.local.start().segment {
            self.sync()?;
            self.places.push_back(self.replica.next_place());
        }
        Ok(())
    }

    fn send(&mut self) -> Result<(), Error> {
        self.replica.commit(&self.unsent, self.places[0])?;
        self.unsent.clear();
        self.unsent.shrink_to(UNSENT_BYTES / 4);
        Ok(())
    }
}

impl Log for Replicated {
    fn append(&mut self, entries: &[u8], stamp: Stamp) -> Result<Position, Error> {
        let at = self.local.append(entries, stamp)?;
        self.follow_segments()?;
        self.unsent.extend_from_slice(entries);
        if self.unsent.len() >= UNSENT_BYTES {
            self.send()?;
        }
        Ok(at)
    }

    fn sync(&mut self) -> Result<(), Error> {
        if self.unsent.is_empty() { Ok(()) } else { self.send() }
    }

    fn begin_segment(&mut self, stamp: Stamp) -> Result<(), Error> {
        self.local.begin_segment(stamp)?;
        self.follow_segments()
    }

    fn drop_oldest(&mut self, stamp: Stamp) -> Result<(), Error> {
        self.local.drop_oldest(stamp)?;
        self.places.pop_front();
        // The stream states its new beginning before it is trimmed, so that a reader can tell that from a loss.
        self.send()?;
        self.replica.trim(self.places[0]);
        Ok(())
    }

    fn start(&self) -> Position {
        self.local.start()
    }

    fn end(&self) -> Position {
        self.local.end()
    }

    fn size(&self) -> u64 {
        self.local.size()
    }

    fn size_of(&self, segment: u32) -> u32 {
        self.local.size_of(segment)
    }

    fn identity(&self) -> u64 {
        self.local.identity()
    }

    fn read(&mut self, at: Position, out: &mut [u8]) -> Result<(), Error> {
        self.local.read(at, out)
    }

    fn read_record(&mut self, at: Position, entries: &mut Vec<u8>) -> Result<(Position, Position), Error> {
        self.local.read_record(at, entries)
    }

    fn damage_at(&self, at: Position) -> Damage {
        self.local.damage_at(at)
    }
}
