//! Checks each delivery against the stamp that its publisher put in the payload.

use super::scenario::{Audience, Workload};

/// The first bytes of every payload.
#[derive(Clone, Copy)]
pub struct Stamp {
    pub publisher: u32,
    pub sequence: u32,
    /// When it was due to be sent, in nanoseconds from the start of the run.
    pub due: u64,
}

impl Stamp {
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

pub struct Tally {
    audience: Audience,
    subscribers: usize,
    /// A bit for each sequence number, for each publisher and copy that is due.
    seen: Vec<Vec<u64>>,
    /// The highest sequence number so far, for each publisher and subscriber.
    highest: Vec<u32>,
    pub delivered: u64,
    pub repeated: u64,
    pub reordered: u64,
    /// Deliveries that were damaged, never sent, or meant for someone else.
    pub stray: u64,
}

impl Tally {
    pub fn new(workload: &Workload) -> Self {
        Self::with_sizes(workload.audience, workload.publishers, workload.subscribers)
    }

    fn with_sizes(audience: Audience, publishers: usize, subscribers: usize) -> Self {
        let streams = if audience == Audience::ItsPartner { publishers } else { publishers * subscribers };
        let seen = vec![Vec::new(); if audience == Audience::Everyone { streams } else { publishers }];
        Self {
            audience,
            subscribers,
            seen,
            highest: vec![0; streams],
            delivered: 0,
            repeated: 0,
            reordered: 0,
            stray: 0,
        }
    }

    /// Counts a message that was really sent, and says whether this delivery was still owed.
    pub fn record(&mut self, stamp: Stamp, seat: usize) -> bool {
        let publisher = stamp.publisher as usize;
        let stream = match self.audience {
            Audience::ItsPartner if seat != publisher => {
                self.stray += 1;
                return false;
            }
            Audience::ItsPartner => publisher,
            _ => publisher * self.subscribers + seat,
        };
        let seen = &mut self.seen[if self.audience == Audience::Everyone { stream } else { publisher }];
        let (word, bit) = (stamp.sequence as usize / 64, 1 << (stamp.sequence % 64));
        if seen.len() <= word {
            seen.resize(word + 1, 0);
        }
        if seen[word] & bit != 0 {
            self.repeated += 1;
            return false;
        }
        seen[word] |= bit;
        self.reordered += u64::from(stamp.sequence < self.highest[stream]);
        self.highest[stream] = self.highest[stream].max(stamp.sequence);
        self.delivered += 1;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Delivered, repeated, reordered and stray, for one publisher's (sequence, seat) deliveries.
    fn count(audience: Audience, deliveries: &[(u32, usize)]) -> [u64; 4] {
        let mut tally = Tally::with_sizes(audience, 1, 2);
        for &(sequence, seat) in deliveries {
            let stamp = Stamp::read(&Stamp { publisher: 0, sequence, due: 9 }.to_bytes()).unwrap();
            tally.record(stamp, seat);
        }
        [tally.delivered, tally.repeated, tally.reordered, tally.stray]
    }

    #[test]
    fn each_kind_of_fault_is_counted_as_itself() {
        assert_eq!(count(Audience::ItsPartner, &[(0, 0), (70, 0), (1, 0), (70, 0), (2, 1)]), [3, 1, 1, 1]);
        assert_eq!(count(Audience::Everyone, &[(0, 0), (0, 1), (1, 1)]), [3, 0, 0, 0]);
        assert_eq!(count(Audience::AnyOne, &[(1, 0), (0, 1), (1, 1)]), [2, 1, 0, 0]);
    }
}
