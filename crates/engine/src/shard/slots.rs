//! A slab that gives back its memory, and knows how much of that is vacant.

use std::ops::{Index, IndexMut};

use slab::Slab;

pub(super) struct Slots<T> {
    values: Slab<T>,
    /// The most slots that have been in use since it last shrank.
    used: usize,
    /// It is not worth trying to shrink until it has fewer values than this.
    shrink_below: usize,
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self { values: Slab::new(), used: 0, shrink_below: 0 }
    }
}

impl<T> Slots<T> {
    pub fn len(&self) -> usize {
        self.values.len()
    }

    /// Every slot in use is below this.
    pub fn end(&self) -> u32 {
        self.values.capacity() as u32
    }

    #[inline]
    pub fn get(&self, slot: u32) -> Option<&T> {
        self.values.get(slot as usize)
    }

    #[inline]
    pub fn get_mut(&mut self, slot: u32) -> Option<&mut T> {
        self.values.get_mut(slot as usize)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.values.iter().map(|(_, value)| value)
    }

    /// Adds the value that `make` returns when given its slot.
    pub fn insert_with(&mut self, make: impl FnOnce(u32) -> T) -> u32 {
        let entry = self.values.vacant_entry();
        let slot = entry.key() as u32;
        entry.insert(make(slot));
        slot
    }

    pub fn remove(&mut self, slot: u32) -> T {
        self.values.remove(slot as usize)
    }

    /// Only vacant slots at the end can be freed.
    pub fn shrink(&mut self) {
        let len = self.values.len();
        self.shrink_below = self.shrink_below.max(len.div_ceil(4));
        if len < self.shrink_below || (len == 0 && self.values.capacity() > 0) {
            self.shrink_below = len.div_ceil(4);
            self.values.shrink_to_fit();
            self.used = self.values.capacity();
        }
        self.used = self.used.max(len);
    }

    pub fn vacant_memory(&self) -> usize {
        self.used.saturating_sub(self.values.len()) * size_of::<T>()
    }
}

impl<T> Index<u32> for Slots<T> {
    type Output = T;

    #[inline]
    fn index(&self, slot: u32) -> &T {
        &self.values[slot as usize]
    }
}

impl<T> IndexMut<u32> for Slots<T> {
    #[inline]
    fn index_mut(&mut self, slot: u32) -> &mut T {
        &mut self.values[slot as usize]
    }
}
