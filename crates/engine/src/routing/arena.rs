//! Values that are linked by index. Unlike a `Vec`, it never copies many of them in order to grow.

use std::ops::{Index, IndexMut};

const BLOCK_BITS: u32 = 12;
const BLOCK_LEN: usize = 1 << BLOCK_BITS;

pub(crate) struct Arena<T> {
    /// All but the last have [`BLOCK_LEN`] values.
    blocks: Vec<Vec<T>>,
    /// Places that may be used again.
    vacant: Vec<u32>,
}

impl<T> Default for Arena<T> {
    fn default() -> Self {
        Self { blocks: Vec::new(), vacant: Vec::new() }
    }
}

impl<T> Arena<T> {
    pub fn insert(&mut self, value: T) -> u32 {
        if let Some(index) = self.vacant.pop() {
            self[index] = value;
            return index;
        }
        if self.blocks.last().is_none_or(|last| last.len() == BLOCK_LEN) {
            // Only the first starts small.
            self.blocks.push(Vec::with_capacity(if self.blocks.is_empty() { 0 } else { BLOCK_LEN }));
        }
        let full = self.blocks.len() - 1;
        self.blocks[full].push(value);
        (full * BLOCK_LEN + self.blocks[full].len() - 1) as u32
    }

    /// Takes a value out. `filler` stays in its place until that is used again.
    pub fn remove(&mut self, index: u32, filler: T) -> T {
        self.vacant.push(index);
        std::mem::replace(&mut self[index], filler)
    }

    /// With its vacant places.
    pub fn memory(&self) -> usize {
        let places =
            self.blocks.last().map_or(0, |last| (self.blocks.len() - 1) * BLOCK_LEN + last.capacity());
        places * size_of::<T>() + self.vacant.capacity() * size_of::<u32>()
    }
}

impl<T> Index<u32> for Arena<T> {
    type Output = T;

    #[inline]
    fn index(&self, index: u32) -> &T {
        &self.blocks[(index >> BLOCK_BITS) as usize][index as usize % BLOCK_LEN]
    }
}

impl<T> IndexMut<u32> for Arena<T> {
    #[inline]
    fn index_mut(&mut self, index: u32) -> &mut T {
        &mut self.blocks[(index >> BLOCK_BITS) as usize][index as usize % BLOCK_LEN]
    }
}
