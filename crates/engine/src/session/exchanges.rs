//! Open exchanges by packet id. Clients nearly always acknowledge in order, which needs no hash table.

use std::collections::VecDeque;

use hashbrown::HashTable;

use super::InFlight;

#[derive(Default)]
pub(super) struct Exchanges {
    /// The latest, with consecutive packet ids.
    run: VecDeque<InFlight>,
    /// Those that a later one has overtaken, and those from before a gap in the ids.
    others: Option<Box<HashTable<InFlight>>>,
}

impl Exchanges {
    pub const NONE: Self = Self { run: VecDeque::new(), others: None };

    #[inline]
    pub fn len(&self) -> usize {
        self.run.len() + self.others.as_ref().map_or(0, |others| others.len())
    }

    /// What it takes to go through all of them.
    pub fn search_cost(&self) -> usize {
        self.run.len() + self.others.as_ref().map_or(0, |others| others.capacity())
    }

    /// Whether another would need more memory.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.run.len() == self.run.capacity()
            || self.others.as_ref().is_some_and(|others| others.len() == others.capacity())
    }

    #[inline]
    pub fn memory(&self) -> usize {
        self.run.capacity() * size_of::<InFlight>()
            + self.others.as_ref().map_or(0, |others| size_of_val(&**others) + others.allocation_size())
    }

    pub fn iter(&self) -> impl Iterator<Item = &InFlight> {
        self.others.iter().flat_map(|others| others.iter()).chain(&self.run)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut InFlight> {
        self.others.iter_mut().flat_map(|others| others.iter_mut()).chain(&mut self.run)
    }

    #[inline]
    pub fn get(&self, packet_id: u16) -> Option<&InFlight> {
        match self.index_in_run(packet_id) {
            Some(index) => self.run.get(index),
            None => {
                self.others.as_ref()?.find(hash_packet_id(packet_id), |entry| entry.packet_id() == packet_id)
            }
        }
    }

    #[inline]
    pub fn get_mut(&mut self, packet_id: u16) -> Option<&mut InFlight> {
        match self.index_in_run(packet_id) {
            Some(index) => self.run.get_mut(index),
            None => self
                .others
                .as_mut()?
                .find_mut(hash_packet_id(packet_id), |entry| entry.packet_id() == packet_id),
        }
    }

    /// Its packet id must be free.
    #[inline]
    pub fn insert(&mut self, entry: InFlight) {
        if self.run.back().is_some_and(|last| last.packet_id().checked_add(1) != Some(entry.packet_id())) {
            self.move_to_others(self.run.len());
        }
        self.run.push_back(entry);
    }

    #[inline]
    pub fn remove_if(&mut self, packet_id: u16, is_removed: impl Fn(&InFlight) -> bool) -> Option<InFlight> {
        match self.index_in_run(packet_id) {
            Some(0) => {}
            Some(index) => self.move_to_others(index),
            None => return self.remove_other_if(packet_id, is_removed),
        }
        self.run.pop_front_if(|entry| is_removed(entry))
    }

    pub fn shrink(&mut self) {
        self.run.shrink_to_fit();
        self.others.take_if(|others| others.is_empty());
        if let Some(others) = &mut self.others {
            others.shrink_to_fit(hash_entry);
        }
    }

    #[inline]
    fn index_in_run(&self, packet_id: u16) -> Option<usize> {
        Some(usize::from(packet_id.wrapping_sub(self.run.front()?.packet_id())))
            .filter(|index| *index < self.run.len())
    }

    #[inline(never)]
    fn remove_other_if(
        &mut self,
        packet_id: u16,
        is_removed: impl Fn(&InFlight) -> bool,
    ) -> Option<InFlight> {
        let matches = |entry: &InFlight| entry.packet_id() == packet_id && is_removed(entry);
        let (entry, _) = self.others.as_mut()?.find_entry(hash_packet_id(packet_id), matches).ok()?.remove();
        self.others.take_if(|others| others.is_empty());
        Some(entry)
    }

    #[inline(never)]
    fn move_to_others(&mut self, count: usize) {
        let others = self.others.get_or_insert_default();
        for entry in self.run.drain(..count) {
            others.insert_unique(hash_entry(&entry), entry, hash_entry);
        }
    }
}

fn hash_entry(entry: &InFlight) -> u64 {
    hash_packet_id(entry.packet_id())
}

/// Gives consecutive ids different buckets. With 65,535 keys in all, few can collide.
#[inline]
pub(super) fn hash_packet_id(packet_id: u16) -> u64 {
    u64::from(packet_id).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}
