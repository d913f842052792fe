//! The log: an append-only sequence of records, divided into segments.

pub(crate) mod format;
mod replicated;
mod segments;
pub(crate) mod survey;

use serde::{Deserialize, Serialize};

pub use self::replicated::Replica;
pub(crate) use self::replicated::Replicated;
pub(crate) use self::segments::Segments;
use crate::{Damage, Error, Stamp};

/// All that the store needs of a log. A record is a run of whole entries, kept whole or not at all.
pub trait Log: Send {
    /// Adds a record, and returns where its entries are. After [`Error::Full`] nothing has been added.
    fn append(&mut self, entries: &[u8], stamp: Stamp) -> Result<Position, Error>;
    /// Makes every record so far durable. An error is final.
    fn sync(&mut self) -> Result<(), Error>;
    /// Where the oldest record is.
    fn start(&self) -> Position;
    /// Where the next record goes.
    fn end(&self) -> Position;
    /// The bytes that it takes up.
    fn size(&self) -> u64;
    /// The bytes of one segment.
    fn size_of(&self, segment: u32) -> u32;
    /// Tells this log from any other.
    fn identity(&self) -> u64;
    /// Fills `out` from within one segment, without checking it.
    fn read(&mut self, at: Position, out: &mut [u8]) -> Result<(), Error>;
    /// Replaces `entries` with those of the record at `at`, and says where they and the next record are.
    fn read_record(&mut self, at: Position, entries: &mut Vec<u8>) -> Result<(Position, Position), Error>;
    /// Ends the newest segment, so that it can be dropped in its turn.
    fn begin_segment(&mut self, stamp: Stamp) -> Result<(), Error>;
    /// Deletes the oldest segment, which is not the newest, once all after it is durable.
    fn drop_oldest(&mut self, stamp: Stamp) -> Result<(), Error>;
    /// Words for bytes at this position that fail their check.
    fn damage_at(&self, at: Position) -> Damage;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub segment: u32,
    pub offset: u32,
}

impl Position {
    /// The position of `part`, given that `whole`, which holds it, is here.
    #[inline]
    pub(crate) fn of(self, part: &[u8], whole: &[u8]) -> Self {
        Self { offset: self.offset + (part.as_ptr().addr() - whole.as_ptr().addr()) as u32, ..self }
    }
}

/// Where a value is in the log. Its own checksum lets it be read without the rest of its record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Place {
    pub at: Position,
    pub length: u32,
    #[serde(with = "postcard::fixint::le")]
    checksum: u32,
}

impl Place {
    #[inline]
    pub fn new(at: Position, value: &[u8]) -> Self {
        Self { at, length: value.len() as u32, checksum: crc32fast::hash(value) }
    }
}

/// A read goes on past unwanted bytes up to this many, which costs less than another call.
const GAP_BYTES: u32 = 4 << 10;
const RUN_BYTES: u32 = 1 << 20;

/// Calls `each` with the value at each place, in order. Neighbours are read together.
pub(crate) fn read_places(
    log: &mut dyn Log,
    mut places: &[Place],
    mut each: impl FnMut(&[u8]) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut bytes = Vec::new();
    while let [first, ..] = places {
        let (start, mut end) = (first.at, first.at.offset);
        let follows = |place: &&Place| {
            let is_near =
                (end..=end + GAP_BYTES).contains(&place.at.offset) && end - start.offset < RUN_BYTES;
            let follows = is_near && place.at.segment == start.segment;
            if follows {
                end = place.at.offset + place.length;
            }
            follows
        };
        let (run, rest) = places.split_at(places.iter().take_while(follows).count());
        bytes.resize((end - start.offset) as usize, 0);
        log.read(start, &mut bytes)?;
        for place in run {
            let value = &bytes[(place.at.offset - start.offset) as usize..][..place.length as usize];
            if Place::new(place.at, value) != *place {
                return Err(Error::Damaged(log.damage_at(place.at)));
            }
            each(value)?;
        }
        places = rest;
    }
    Ok(())
}
