//! The retained messages that are in memory as well as in the log.

use std::hash::{BuildHasher, BuildHasherDefault, Hasher};

use indexmap::IndexMap;

use crate::types::{Memory, Message, block_bytes};

/// A message's place in the map, with spare capacity, and the header of its allocation.
const OVERHEAD_BYTES: usize = size_of::<(u64, u64, Message)>() + 48;
/// Up to this size, a new message is cached while there is any room.
const SMALL_BYTES: usize = 256;

/// By version. When it is full, messages leave at random, so that a replay of more than fits still finds some.
#[derive(Default)]
pub(super) struct Cache {
    messages: IndexMap<u64, Message, BuildHasherDefault<VersionHasher>>,
    bytes: usize,
}

impl Cache {
    /// Without the messages, which have their own charges.
    pub fn memory(&self) -> usize {
        self.messages.capacity() * (size_of::<(u64, u64, Message)>() + 10)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn get(&self, version: u64) -> Option<&Message> {
        self.messages.get(&version)
    }

    /// Whether to keep a message that nobody has asked for yet. Most of the room is left for those that are read.
    pub fn has_room_for_new(&self, size: usize, server: &Memory) -> bool {
        let limit = limit(server);
        self.bytes + weight(size) <= if size <= SMALL_BYTES { limit } else { limit / 16 }
    }

    /// Others leave to make room for it.
    pub fn insert(&mut self, version: u64, message: &Message, server: &Memory) {
        let (limit, weight) = (limit(server), weight(message.size()));
        if weight > server.retained_cache() || self.messages.contains_key(&version) {
            return;
        }
        // Once the limit has fallen, it shrinks a little with each call.
        let target = limit.max(self.bytes.saturating_sub(weight));
        while self.bytes + weight > target && !self.messages.is_empty() {
            self.evict_one(version);
        }
        if self.bytes + weight <= target {
            self.bytes += weight;
            self.messages.insert(version, message.clone());
        }
    }

    /// Gives up a message if it is over its limit, as when the server has become short of memory.
    pub fn trim(&mut self, seed: u64, server: &Memory) {
        if self.bytes > limit(server) {
            self.evict_one(seed);
        }
    }

    /// It must not be empty.
    fn evict_one(&mut self, seed: u64) {
        let random = seed.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32;
        let (&version, _) =
            self.messages.get_index(random as usize % self.messages.len()).expect("it is in range");
        self.remove(version);
    }

    /// Returns `true` if it had the message.
    pub fn remove(&mut self, version: u64) -> bool {
        let Some(message) = self.messages.swap_remove(&version) else { return false };
        self.bytes -= weight(message.size());
        if self.messages.len() * 8 < self.messages.capacity() {
            self.messages.shrink_to(self.messages.len() * 2);
        }
        true
    }
}

/// Neighbouring topics mostly have neighbouring versions. It puts each eight of those into neighbouring buckets, which
/// saves a replay most of its cache misses.
#[derive(Default)]
struct VersionHasher(u64);

impl Hasher for VersionHasher {
    fn write(&mut self, _: &[u8]) {
        unreachable!("a version is a u64");
    }

    #[inline]
    fn write_u64(&mut self, version: u64) {
        // The table takes its buckets from the low bits, and its tags from the high ones.
        let place = version % 8;
        self.0 = (foldhash::fast::FixedState::default().hash_one(version / 8) << 3 | place) ^ (place << 61);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

fn limit(server: &Memory) -> usize {
    if server.is_tight() { 0 } else { server.retained_cache() }
}

fn weight(size: usize) -> usize {
    OVERHEAD_BYTES + block_bytes(size)
}
