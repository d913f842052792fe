//! Checks each delivery against the header that its publisher put in the payload.

use super::scenario::{Topology, Workload};

/// The first bytes of every payload.
#[derive(Clone, Copy)]
pub struct PayloadHeader {
    pub publisher: u32,
    pub sequence: u32,
    /// When it was due to be sent, in nanoseconds from the start of the run.
    pub due: u64,
}

impl PayloadHeader {
    pub const BYTES: usize = 16;

    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        (u128::from(self.publisher) << 96 | u128::from(self.sequence) << 64 | u128::from(self.due))
            .to_be_bytes()
    }

    pub fn read(payload: &[u8]) -> Option<Self> {
        let bits = u128::from_be_bytes(*payload.first_chunk()?);
        Some(Self { publisher: (bits >> 96) as u32, sequence: (bits >> 64) as u32, due: bits as u64 })
    }
}

pub struct DeliveryChecker {
    topology: Topology,
    subscribers: usize,
    /// For each stream that should have every message, a bit for each sequence number that has arrived.
    /// The members of a shared group count as one stream.
    seen: Vec<Vec<u64>>,
    /// The highest sequence number so far, for each publisher and subscriber.
    highest: Vec<u32>,
    counts: Counts,
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub delivered: u64,
    pub repeated: u64,
    pub reordered: u64,
    /// Deliveries that were damaged, never sent, or meant for someone else.
    pub stray: u64,
}

/// What a delivery was counted as.
#[derive(PartialEq)]
pub enum Outcome {
    Delivered,
    Repeated,
    Stray,
}

impl DeliveryChecker {
    pub fn new(workload: &Workload) -> Self {
        Self::with_sizes(workload.topology, workload.publishers, workload.subscribers)
    }

    fn with_sizes(topology: Topology, publishers: usize, subscribers: usize) -> Self {
        let streams = if topology == Topology::Pairs { publishers } else { publishers * subscribers };
        let seen = vec![Vec::new(); if topology == Topology::Broadcast { streams } else { publishers }];
        Self { topology, subscribers, seen, highest: vec![0; streams], counts: Counts::default() }
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    pub fn record_stray(&mut self) {
        self.counts.stray += 1;
    }

    /// Counts the delivery of a message that was really sent.
    pub fn record(&mut self, header: PayloadHeader, subscriber: usize) -> Outcome {
        let publisher = header.publisher as usize;
        let stream = match self.topology {
            Topology::Pairs if subscriber != publisher => {
                self.record_stray();
                return Outcome::Stray;
            }
            Topology::Pairs => publisher,
            _ => publisher * self.subscribers + subscriber,
        };
        let seen = &mut self.seen[if self.topology == Topology::Broadcast { stream } else { publisher }];
        let word = header.sequence as usize / 64;
        let bit = 1 << (header.sequence % 64);
        if seen.len() <= word {
            seen.resize(word + 1, 0);
        }
        if seen[word] & bit != 0 {
            self.counts.repeated += 1;
            return Outcome::Repeated;
        }
        seen[word] |= bit;
        self.counts.reordered += u64::from(header.sequence < self.highest[stream]);
        self.highest[stream] = self.highest[stream].max(header.sequence);
        self.counts.delivered += 1;
        Outcome::Delivered
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Delivered, repeated, reordered and stray, for one publisher's (sequence, subscriber) deliveries.
    fn count(topology: Topology, deliveries: &[(u32, usize)]) -> [u64; 4] {
        let mut checker = DeliveryChecker::with_sizes(topology, 1, 2);
        for &(sequence, subscriber) in deliveries {
            let header =
                PayloadHeader::read(&PayloadHeader { publisher: 0, sequence, due: 9 }.to_bytes()).unwrap();
            checker.record(header, subscriber);
        }
        let counts = checker.counts();
        [counts.delivered, counts.repeated, counts.reordered, counts.stray]
    }

    #[test]
    fn each_kind_of_fault_is_counted_as_itself() {
        assert_eq!(count(Topology::Pairs, &[(0, 0), (70, 0), (1, 0), (70, 0), (2, 1)]), [3, 1, 1, 1]);
        assert_eq!(count(Topology::Broadcast, &[(0, 0), (0, 1), (1, 1)]), [3, 0, 0, 0]);
        assert_eq!(count(Topology::SharedGroup, &[(1, 0), (0, 1), (1, 1)]), [2, 1, 0, 0]);
    }
}
