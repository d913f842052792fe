//! Saving the state in the index, and loading it from there.

use std::mem::take;
use std::sync::Arc;

use weirmq_engine::BrokerId;
use weirmq_engine::journal::MessageId;

use super::State;
use super::copies::{Reference, Summary};
use super::file::{Checkpoint, Index, Meta, Table};
use super::namespace::{Fact, OwnerId};
use crate::error::Error;
use crate::log::{Place, Position};

/// A checkpoint is due once what it would free takes this much memory.
const UNSAVED_BYTES: usize = 12 << 20;
/// About what one fact or reference takes in the index.
const ROW_BYTES: u64 = 64;

impl State {
    pub fn load(index: Arc<Index>, meta: Meta) -> Result<Self, Error> {
        let mut state = Self::new(Arc::clone(&index));
        let Self { owners, live, .. } = &mut state;
        index.for_each(Table::Facts, |owner, key, (broker, place): (BrokerId, Place)| {
            let fact = Fact { place, is_in_index: true, is_dirty: false };
            owners.entry(OwnerId(owner)).or_default().set_fact(broker, key, fact);
            live.items += 1;
        })?;
        index.for_each(Table::Summaries, |owner, key, summary: Summary| {
            let key = MessageId(key.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)));
            owners.entry(OwnerId(owner)).or_default().copies.restore(key, summary);
            live.items += u64::from(summary.len);
        })?;
        live.total = meta.live.values().sum();
        live.by_segment = meta.live;
        state.highest_id = meta.highest_id;
        Ok(state)
    }

    pub fn index(&self) -> &Arc<Index> {
        &self.loader.index
    }

    /// About what the index needs for all that is live.
    pub fn needed_index_bytes(&self) -> u64 {
        self.live.items * ROW_BYTES
    }

    /// The memory that the next checkpoint frees.
    fn unsaved_memory(&self) -> usize {
        let lists = size_of_val(&self.loader.removed[..]) + size_of_val(&self.touched[..]);
        self.loader.loaded_bytes + self.unsaved_fact_bytes + 4 * lists
    }

    pub fn needs_checkpoint(&self) -> bool {
        self.unsaved_memory() >= UNSAVED_BYTES
    }

    /// Whether it must not grow further before a checkpoint.
    pub fn is_at_memory_limit(&self) -> bool {
        self.unsaved_memory() >= UNSAVED_BYTES * 3 / 2
    }

    /// A checkpoint writes its rows before it frees the old ones, and the next has gathered by then.
    pub fn index_rewrite_bytes(&self) -> u64 {
        2 * self.needed_index_bytes().min(UNSAVED_BYTES as u64)
    }

    /// A generous estimate of what the checkpoints that are yet to be written add to the index file.
    pub fn unsaved_index_bytes(&self) -> u64 {
        let unwritten = self.loader.unwritten.as_ref().map_or(0, |checkpoint| checkpoint.disk_bytes());
        unwritten + (self.loader.loaded_bytes * 2 / 3 + self.unsaved_fact_bytes * 2) as u64
    }

    /// Frees the chunks that have only been read, if there are many.
    pub fn unload_unchanged(&mut self) {
        if (self.loader.reads - self.reads_at_unload) * size_of::<Reference>() < UNSAVED_BYTES / 4 {
            return;
        }
        self.reads_at_unload = self.loader.reads;
        for id in &self.touched {
            if let Some(owner) = self.owners.get_mut(id) {
                owner.copies.unload_unchanged(&mut self.loader);
            }
        }
    }

    /// The checkpoint that has been begun and not yet written.
    pub fn unwritten_checkpoint(&self) -> Option<&Arc<Checkpoint>> {
        self.loader.unwritten.as_ref()
    }

    /// Moves all that has changed into a checkpoint, and frees the chunks in memory. Every entry before
    /// `position` must have been applied, and the last checkpoint written.
    pub fn begin_checkpoint(&mut self, log_identity: u64, position: Position) {
        debug_assert!(self.loader.unwritten.is_none());
        let mut checkpoint = Checkpoint::default();
        for (id, key) in take(&mut self.removed_facts) {
            checkpoint.remove(Table::Facts, id.0, &key);
        }
        for (owner, key) in take(&mut self.loader.removed) {
            checkpoint.remove(Table::Summaries, owner, &key.0.to_be_bytes());
            checkpoint.remove(Table::Chunks, owner, &key.0.to_be_bytes());
        }
        for id in take(&mut self.touched) {
            let Some(owner) = self.owners.get_mut(&id) else { continue };
            owner.is_touched = false;
            owner.save_facts(id, &mut checkpoint);
            owner.copies.save(id.0, &mut checkpoint, &mut self.loader);
            if owner.copies.short_chunks().is_some() {
                self.fragmented.push(id);
            }
        }
        self.fragmented.sort_unstable();
        self.fragmented.dedup();
        debug_assert_eq!(self.loader.loaded_bytes, 0);
        self.unsaved_fact_bytes = 0;
        let meta = Meta::new(log_identity, position, self.highest_id, self.live.by_segment.clone());
        self.loader.unwritten = Some(Arc::new(checkpoint.finish(&meta)));
    }

    /// Notes that the checkpoint is in the index.
    pub fn finish_checkpoint(&mut self) {
        self.loader.unwritten = None;
    }

    /// Writes a checkpoint on this thread. The log must be durable. Without space for it, the state stays
    /// in memory, and this returns `false`.
    pub fn save(&mut self, log_identity: u64, position: Position) -> Result<bool, Error> {
        if !self.write_checkpoint()? {
            return Ok(false);
        }
        self.begin_checkpoint(log_identity, position);
        self.write_checkpoint()
    }

    fn write_checkpoint(&mut self) -> Result<bool, Error> {
        match self.loader.unwritten.as_ref().map(|checkpoint| self.loader.index.commit(checkpoint)) {
            Some(Err(Error::Full(_))) => Ok(false),
            outcome => outcome.transpose().map(|_| {
                self.finish_checkpoint();
                true
            }),
        }
    }
}
