//! Entries in the order of their topics. They are kept in blocks, which takes little memory and lets a search
//! pass over many at once.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};

use slab::Slab;
use weirmq_codec::topic::Filter;

use super::cursor::Place;
use super::summary::{Probe, Summary};
use super::{Cursor, CursorStep, RetainedEntry};
use crate::types::{block_bytes, tree_bytes};

/// A block that has more entries than this is split.
const BLOCK_LEN: usize = 128;
/// A block's capacity grows by this many entries at a time.
const GROWTH: usize = 8;
/// The most blocks that one step passes over.
const BLOCKS_PER_STEP: usize = 32;

#[derive(Default)]
pub(super) struct Table {
    /// The index of each block by its key. A block has the topics from its key up to the next block's key.
    order: BTreeMap<Box<[u8]>, usize>,
    /// None is empty.
    blocks: Slab<Box<Block>>,
    len: usize,
    /// What the blocks and their keys take.
    block_memory: usize,
}

#[derive(Default)]
struct Block {
    entries: Vec<RetainedEntry>,
    summary: Summary,
    /// How many topics the summary has that are no longer here.
    removed: usize,
}

impl Table {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Without what the entries point to.
    pub fn memory(&self) -> usize {
        self.block_memory
            + tree_bytes::<(Box<[u8]>, usize)>(self.order.len())
            + self.blocks.capacity() * 2 * size_of::<usize>()
    }

    pub fn iter(&self) -> impl Iterator<Item = &RetainedEntry> {
        self.order.values().flat_map(|&block| &self.blocks[block].entries)
    }

    pub fn get(&self, topic: &[u8]) -> Option<&RetainedEntry> {
        let block = &self.blocks[self.block_of(topic)?.1];
        Some(&block.entries[block.find(topic).ok()?])
    }

    /// Returns the entry that it replaces.
    pub fn insert(&mut self, entry: RetainedEntry) -> Option<RetainedEntry> {
        let Some((_, block)) = self.block_of(&entry.topic) else {
            self.len += 1;
            self.add_block(Box::default(), vec![entry]);
            return None;
        };
        let block = &mut self.blocks[block];
        let index = match block.find(&entry.topic) {
            Ok(index) => return Some(std::mem::replace(&mut block.entries[index], entry)),
            Err(index) => index,
        };
        self.len += 1;
        self.block_memory -= block.memory();
        if block.entries.len() == block.entries.capacity() {
            block.entries.reserve_exact(GROWTH);
        }
        block.summary.add(&entry.topic);
        block.entries.insert(index, entry);
        let upper = (block.entries.len() > BLOCK_LEN).then(|| block.split());
        self.block_memory += block.memory();
        if let Some(upper) = upper {
            self.add_block(upper[0].topic.clone(), upper);
        }
        None
    }

    pub fn remove(&mut self, topic: &[u8]) -> Option<RetainedEntry> {
        let (_, block) = self.block_of(topic)?;
        let block = &mut self.blocks[block];
        let entry = block.entries.remove(block.find(topic).ok()?);
        self.len -= 1;
        block.removed += 1;
        if block.removed > block.entries.len() {
            self.rebuild_block_of(topic);
        }
        if self.len == 0 {
            self.blocks = Slab::new();
        }
        Some(entry)
    }

    /// Looks at one topic. After a mismatch it also passes over blocks in which nothing can match.
    pub fn step(&self, filter: Filter, cursor: &mut Cursor) -> CursorStep<'_> {
        let Some(place) = self.next_in_block(cursor).or_else(|| self.first_from(cursor.topic())) else {
            return CursorStep::End;
        };
        cursor.last_found = place;
        let entry = &self.blocks[place.block].entries[place.index];
        if filter.matches(&entry.topic) {
            return CursorStep::Match(entry);
        }
        // Without a `+`, the cursor has gone straight to where any matches are.
        let may_match = cursor.skip_mismatches(filter.pattern().as_bytes(), &entry.topic)
            && (!filter.pattern().contains('+') || self.skip_blocks(filter, cursor));
        if may_match { CursorStep::Miss } else { CursorStep::End }
    }

    /// Returns `false` if no block is left.
    fn skip_blocks(&self, filter: Filter, cursor: &mut Cursor) -> bool {
        let probe = Probe::new(filter);
        let start = self.block_of(cursor.topic()).map_or(Unbounded, |(key, _)| Included(key));
        let mut blocks = self.order.range::<[u8], _>((start, Unbounded)).enumerate();
        let found = blocks.find(|(passed, (_, block))| {
            *passed == BLOCKS_PER_STEP || self.blocks[**block].summary.may_match(&probe)
        });
        let Some((_, (key, _))) = found else { return false };
        if **key > *cursor.topic() {
            cursor.set(&[key]);
        }
        true
    }

    /// Saves the search, while the cursor has only moved past its last entry and that is still in its place.
    #[inline]
    fn next_in_block(&self, cursor: &Cursor) -> Option<Place> {
        let Place { block, index } = cursor.last_found;
        let [last, _next, ..] = self.blocks.get(block)?.entries.get(index..)? else { return None };
        cursor.is_just_past(&last.topic).then_some(Place { block, index: index + 1 })
    }

    fn first_from(&self, topic: &[u8]) -> Option<Place> {
        if let Some((_, block)) = self.block_of(topic) {
            let (Ok(index) | Err(index)) = self.blocks[block].find(topic);
            if index < self.blocks[block].entries.len() {
                return Some(Place { block, index });
            }
        }
        let (_, &block) = self.order.range::<[u8], _>((Excluded(topic), Unbounded)).next()?;
        Some(Place { block, index: 0 })
    }

    /// The key and the index of the block to which a topic belongs.
    fn block_of(&self, topic: &[u8]) -> Option<(&[u8], usize)> {
        let (key, &block) = self.order.range::<[u8], _>((Unbounded, Included(topic))).next_back()?;
        Some((key, block))
    }

    /// For a block that has lost half of its entries. It is joined with the one before it, if both are small.
    fn rebuild_block_of(&mut self, topic: &[u8]) {
        let Some((mut key, mut entries)) = self.take_block_if(topic, usize::MAX) else { return };
        if entries.is_empty() {
            return;
        }
        if let Some((lower_key, mut lower)) =
            self.take_block_if(topic, (BLOCK_LEN / 2).saturating_sub(entries.len()))
        {
            lower.append(&mut entries);
            (key, entries) = (lower_key, lower);
        }
        self.add_block(key, entries);
    }

    /// Takes out the block to which a topic belongs, unless that has more than `max_len` entries.
    fn take_block_if(&mut self, topic: &[u8], max_len: usize) -> Option<(Box<[u8]>, Vec<RetainedEntry>)> {
        let (key, _) =
            self.block_of(topic).filter(|&(_, block)| self.blocks[block].entries.len() <= max_len)?;
        let (key, block) = self.order.remove_entry(&Box::<[u8]>::from(key))?;
        let block = self.blocks.remove(block);
        self.block_memory -= block.memory() + block_bytes(key.len());
        Some((key, block.entries))
    }

    fn add_block(&mut self, key: Box<[u8]>, entries: Vec<RetainedEntry>) {
        let block = Box::new(Block::new(entries));
        self.block_memory += block.memory() + block_bytes(key.len());
        self.order.insert(key, self.blocks.insert(block));
    }
}

impl Block {
    fn new(mut entries: Vec<RetainedEntry>) -> Self {
        entries.shrink_to_fit();
        let mut summary = Summary::default();
        entries.iter().for_each(|entry| summary.add(&entry.topic));
        Self { entries, summary, removed: 0 }
    }

    fn find(&self, topic: &[u8]) -> Result<usize, usize> {
        self.entries.binary_search_by(|entry| (*entry.topic).cmp(topic))
    }

    /// Keeps the lower half of its entries, and returns the upper.
    fn split(&mut self) -> Vec<RetainedEntry> {
        let upper = self.entries.split_off(BLOCK_LEN / 2);
        *self = Self::new(std::mem::take(&mut self.entries));
        upper
    }

    fn memory(&self) -> usize {
        block_bytes(size_of::<Self>()) + block_bytes(self.entries.capacity() * size_of::<RetainedEntry>())
    }
}
