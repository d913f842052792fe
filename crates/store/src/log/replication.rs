//! The log of a cluster's partition. A replicated stream makes it durable, and local files serve its reads.

use std::collections::VecDeque;

use crate::error::Error;

/// A stream of commits that other nodes can read. Each has a sequence number, and those only go up.
pub trait Replica: Send {
    /// The sequence of the next commit.
    fn next_sequence(&self) -> u64;
    /// Makes entries durable, all or none. `first` is the oldest sequence that is needed from then on.
    fn commit(&mut self, entries: &[u8], first: u64) -> Result<(), Error>;
    /// Frees the commits before a sequence, if it can.
    fn trim(&mut self, first: u64);
}

/// Entries that have been appended locally and not yet sent, by segment. No commit spans two segments.
#[derive(Default)]
pub(super) struct UnsentEntries(Vec<(u32, Vec<u8>)>);

impl UnsentEntries {
    pub fn add(&mut self, segment: u32, entries: &[u8]) {
        match self.0.last_mut() {
            Some((last, bytes)) if *last == segment => bytes.extend_from_slice(entries),
            _ if entries.is_empty() => {}
            _ => self.0.push((segment, entries.into())),
        }
    }
}

/// Maps local segments to the stream. Each node divides the stream into segments of its own, which is sound
/// because compaction only ever removes a prefix of the log, once nothing in it is live.
pub(super) struct Replication {
    replica: Box<dyn Replica>,
    first_segment: u32,
    /// For each local segment from `first_segment` on, the sequence from which the stream holds its entries.
    sequences: VecDeque<u64>,
}

impl Replication {
    /// The local log must hold all that the stream does.
    pub fn new(replica: Box<dyn Replica>, first_segment: u32, sequences: Vec<u64>) -> Self {
        Self { replica, first_segment, sequences: sequences.into() }
    }

    pub fn send(&mut self, unsent: UnsentEntries) -> Result<(), Error> {
        for (segment, entries) in unsent.0 {
            self.extend_to(segment);
            self.replica.commit(&entries, self.sequences[0])?;
        }
        Ok(())
    }

    /// Trims the stream up to a segment. All entries of earlier segments must have been sent.
    pub fn begin_at(&mut self, segment: u32) -> Result<(), Error> {
        self.extend_to(segment);
        self.sequences.drain(..(segment - self.first_segment) as usize);
        self.first_segment = segment;
        // The new start is committed before the stream is trimmed, so that a reader can tell that from a
        // loss.
        self.replica.commit(&[], self.sequences[0])?;
        self.replica.trim(self.sequences[0]);
        Ok(())
    }

    /// Assigns the next sequence to each segment up to this one that has none yet.
    fn extend_to(&mut self, segment: u32) {
        let count = self.sequences.len().max((segment - self.first_segment) as usize + 1);
        self.sequences.resize(count, self.replica.next_sequence());
    }
}
