//! Positions in the log, and pointers to the values there.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Position {
    pub segment: u32,
    pub offset: u32,
}

impl Position {
    /// The position of `part`, which is a slice of `whole`, given that `whole` is at this position.
    #[inline]
    pub fn of(self, part: &[u8], whole: &[u8]) -> Self {
        self.plus(part.as_ptr().addr() - whole.as_ptr().addr())
    }

    #[inline]
    pub fn plus(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes as u32, ..self }
    }
}

/// Where a message's body or a state record's value is. Its own checksum lets it be read without the rest of
/// its record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ValuePointer {
    pub at: Position,
    pub length: u32,
    #[serde(with = "postcard::fixint::le")]
    checksum: u32,
}

impl ValuePointer {
    #[inline]
    pub fn new(at: Position, value: &[u8]) -> Self {
        Self { at, length: value.len() as u32, checksum: crc32fast::hash(value) }
    }
}
