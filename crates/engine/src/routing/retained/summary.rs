//! What the topics of a block have at each level, so that a search can pass over blocks that cannot match.

use std::hash::BuildHasher;

use weirmq_codec::topic::{self, Filter};

/// Deeper levels are left out, so that a few long topics cannot fill the Bloom filter.
const LEVELS: usize = 16;
const WORDS: usize = 32;

#[derive(Default)]
pub(super) struct Summary {
    /// A Bloom filter of each level's index and text. All bits of one are in the same word.
    levels: [u64; WORDS],
    /// One bit for each number of levels.
    depths: u64,
}

/// What a filter requires of a [`Summary`].
pub(super) struct Probe {
    /// Words and their bits. Those that are not used have no bits.
    levels: [(usize, u64); LEVELS],
    depths: u64,
}

impl Summary {
    pub fn add(&mut self, name: &[u8]) {
        let mut depth = 0;
        for level in topic::levels(name) {
            if depth < LEVELS {
                let (word, bits) = level_bits(depth, level);
                self.levels[word] |= bits;
            }
            depth += 1;
        }
        self.depths |= depth_bit(depth);
    }

    pub fn may_match(&self, probe: &Probe) -> bool {
        self.depths & probe.depths != 0
            && probe.levels.iter().all(|&(word, bits)| self.levels[word] & bits == bits)
    }
}

impl Probe {
    pub fn new(filter: Filter) -> Self {
        let mut levels = [(0, 0); LEVELS];
        let mut depth = 0;
        for level in topic::levels(filter.pattern().as_bytes()) {
            match level {
                b"#" => return Self { levels, depths: !(depth_bit(depth) - 1) },
                b"+" => {}
                _ if depth < LEVELS => levels[depth] = level_bits(depth, level),
                _ => {}
            }
            depth += 1;
        }
        Self { levels, depths: depth_bit(depth) }
    }
}

fn level_bits(index: usize, level: &[u8]) -> (usize, u64) {
    let hash = foldhash::quality::FixedState::default().hash_one((index, level));
    let bit = |shift: u32| 1u64 << ((hash >> shift) % 64);
    (hash as usize % WORDS, bit(8) | bit(16) | bit(24) | bit(32))
}

fn depth_bit(depth: usize) -> u64 {
    1 << depth.min(63)
}
