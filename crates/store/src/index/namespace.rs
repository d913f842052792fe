//! A queue or a broker, with the facts and copies that it has in the log.

use hashbrown::hash_map::{EntryRef, HashMap};
use weirmq_engine::journal::HEADER_KEY;
use weirmq_engine::{BrokerId, QueueId, block_bytes, table_bytes};

use super::OVERHEAD_BYTES;
use super::copies::Copies;
use super::file::{Checkpoint, Table};
use crate::log::Place;

/// An owner's place in the table of all owners, and the broker's record of its size, with spare capacity.
const OWNER_BYTES: usize = (size_of::<(OwnerId, Owner)>() + 48) * 3 / 2;

/// A queue or a broker, as one number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct OwnerId(pub(super) u64);

impl OwnerId {
    #[inline]
    pub fn of_queue(queue: QueueId) -> Self {
        Self(queue.0 << 1)
    }

    pub fn new(broker: BrokerId, queue: QueueId) -> Self {
        if queue == QueueId::NONE { Self(broker.0 << 1 | 1) } else { Self::of_queue(queue) }
    }

    pub fn queue(self) -> Option<QueueId> {
        (self.0 & 1 == 0).then_some(QueueId(self.0 >> 1))
    }
}

#[derive(Default)]
pub(crate) struct Owner {
    /// Known from its first fact.
    pub broker: Option<BrokerId>,
    /// Of a queue: it has a header, and has not ended.
    pub is_open: bool,
    pub copies: Copies,
    facts: HashMap<Box<[u8]>, Fact>,
    fact_bytes: u64,
    key_memory: usize,
    /// It is listed for the next checkpoint.
    pub(super) is_touched: bool,
    /// It is listed for the next report of sizes.
    pub(super) is_resized: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Fact {
    pub place: Place,
    pub is_in_index: bool,
    pub is_dirty: bool,
}

/// What a fact counts for among the live bytes.
pub(super) fn fact_weight(key: &[u8], place: Place) -> u32 {
    OVERHEAD_BYTES + key.len() as u32 + place.length
}

impl Owner {
    pub fn is_empty(&self) -> bool {
        self.facts.is_empty() && self.copies.is_empty()
    }

    /// Its live bytes in the log.
    pub fn bytes(&self) -> u64 {
        self.fact_bytes + self.copies.bytes
    }

    /// What it takes in memory, without chunks that are loaded.
    pub fn memory(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        OWNER_BYTES
            + table_bytes::<(Box<[u8]>, Fact)>(self.facts.capacity())
            + self.key_memory
            + self.copies.memory()
    }

    pub fn fact(&self, key: &[u8]) -> Option<Place> {
        self.facts.get(key).map(|fact| fact.place)
    }

    pub fn facts(&self) -> impl Iterator<Item = (&[u8], Place)> {
        self.facts.iter().map(|(key, fact)| (&**key, fact.place))
    }

    /// Returns the fact that it replaces.
    pub(super) fn set_fact(&mut self, broker: BrokerId, key: &[u8], mut fact: Fact) -> Option<Fact> {
        self.broker = Some(broker);
        self.is_open |= key == HEADER_KEY;
        self.fact_bytes += u64::from(fact_weight(key, fact.place));
        match self.facts.entry_ref(key) {
            EntryRef::Occupied(mut entry) => {
                fact.is_in_index |= entry.get().is_in_index;
                self.fact_bytes -= u64::from(fact_weight(key, entry.get().place));
                Some(entry.insert(fact))
            }
            EntryRef::Vacant(entry) => {
                entry.insert_with_key(key.into(), fact);
                self.key_memory += block_bytes(key.len());
                None
            }
        }
    }

    pub(super) fn remove_fact(&mut self, key: &[u8]) -> Option<(Box<[u8]>, Fact)> {
        let (key, fact) = self.facts.remove_entry(key)?;
        self.fact_bytes -= u64::from(fact_weight(&key, fact.place));
        self.key_memory -= block_bytes(key.len());
        if self.facts.len() * 8 < self.facts.capacity() {
            self.facts.shrink_to(self.facts.len() * 2);
        }
        Some((key, fact))
    }

    pub(super) fn take_facts(&mut self) -> impl Iterator<Item = (Box<[u8]>, Fact)> + use<> {
        self.fact_bytes = 0;
        self.key_memory = 0;
        std::mem::take(&mut self.facts).into_iter()
    }

    pub(super) fn save_facts(&mut self, id: OwnerId, checkpoint: &mut Checkpoint) {
        let Some(broker) = self.broker else { return };
        for (key, fact) in self.facts.iter_mut().filter(|(_, fact)| fact.is_dirty) {
            checkpoint.set(Table::Facts, id.0, key, &(broker, fact.place));
            fact.is_in_index = true;
            fact.is_dirty = false;
        }
    }
}
