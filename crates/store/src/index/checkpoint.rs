//! Saving the state in the index, and loading it from there.

use std::mem::take;
use std::sync::Arc;

use weirmq_engine::BrokerId;
use weirmq_engine::journal::MessageId;

use super::Index;
use super::copies::{ChunkSummary, CopyRef};
use super::file::{Checkpoint, CheckpointMeta, IndexFile, Table};
use super::namespace::{NamespaceId, StateRecordRef};
use crate::error::Error;
use crate::log::{Position, ValuePointer};

/// A checkpoint is due once what it would free takes this much memory.
const CHECKPOINT_MEMORY_BYTES: usize = 12 << 20;
/// About what one fact or reference takes in the index.
const ROW_BYTES: u64 = 64;

impl Index {
    pub fn load(index_file: Arc<IndexFile>, meta: CheckpointMeta) -> Result<Self, Error> {
        let mut index = Self::new(Arc::clone(&index_file));
        let Self { namespaces, live, .. } = &mut index;
        index_file.for_each(
            Table::StateRecords,
            |namespace, key, (broker, pointer): (BrokerId, ValuePointer)| {
                let state_record = StateRecordRef { pointer, is_in_index: true, is_dirty: false };
                namespaces.entry(NamespaceId(namespace)).or_default().set_state_record(
                    broker,
                    key,
                    state_record,
                );
                live.items += 1;
            },
        )?;
        index_file.for_each(Table::Summaries, |namespace, key, summary: ChunkSummary| {
            let key = MessageId(key.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)));
            namespaces.entry(NamespaceId(namespace)).or_default().copies.restore(key, summary);
            live.items += u64::from(summary.len);
        })?;
        live.total = meta.live.values().sum();
        live.by_segment = meta.live;
        index.highest_id = meta.highest_id;
        Ok(index)
    }

    pub fn file(&self) -> &Arc<IndexFile> {
        &self.loader.index_file
    }

    /// About what the index needs for all that is live.
    pub fn needed_index_bytes(&self) -> u64 {
        self.live.items * ROW_BYTES
    }

    /// The memory that the next checkpoint frees.
    fn unsaved_memory(&self) -> usize {
        let lists = size_of_val(&self.loader.removed[..]) + size_of_val(&self.touched[..]);
        self.loader.loaded_bytes + self.state_record_bytes + 4 * lists
    }

    pub fn needs_checkpoint(&self) -> bool {
        self.unsaved_memory() >= CHECKPOINT_MEMORY_BYTES
    }

    /// Whether it must not grow further before a checkpoint.
    pub fn is_at_memory_limit(&self) -> bool {
        self.unsaved_memory() >= CHECKPOINT_MEMORY_BYTES * 3 / 2
    }

    /// A checkpoint writes its rows before it frees the old ones, and the next has gathered by then.
    pub fn index_rewrite_bytes(&self) -> u64 {
        2 * self.needed_index_bytes().min(CHECKPOINT_MEMORY_BYTES as u64)
    }

    /// A generous estimate of what the checkpoints that are yet to be written add to the index file.
    pub fn unsaved_index_bytes(&self) -> u64 {
        let unwritten = self.loader.unwritten.as_ref().map_or(0, |checkpoint| checkpoint.disk_bytes());
        unwritten + (self.loader.loaded_bytes * 2 / 3 + self.state_record_bytes * 2) as u64
    }

    /// Frees the chunks that have only been read, if there are many.
    pub fn unload_unchanged(&mut self) {
        if (self.loader.reads - self.reads_at_unload) * size_of::<CopyRef>() < CHECKPOINT_MEMORY_BYTES / 4 {
            return;
        }
        self.reads_at_unload = self.loader.reads;
        for id in &self.touched {
            if let Some(namespace) = self.namespaces.get_mut(id) {
                namespace.copies.unload_unchanged(&mut self.loader);
            }
        }
    }

    /// The checkpoint that has been begun and not yet written.
    pub fn unwritten_checkpoint(&self) -> Option<&Arc<Checkpoint>> {
        self.loader.unwritten.as_ref()
    }

    /// Moves all that has changed into a checkpoint, and frees the chunks in memory. Every entry before
    /// `position` must have been applied, and the last checkpoint written.
    pub fn begin_checkpoint(&mut self, log_id: u64, position: Position) {
        debug_assert!(self.loader.unwritten.is_none());
        let mut checkpoint = Checkpoint::default();
        for (id, key) in take(&mut self.removed_state_records) {
            checkpoint.remove(Table::StateRecords, id.0, &key);
        }
        for (namespace, key) in take(&mut self.loader.removed) {
            checkpoint.remove(Table::Summaries, namespace, &key.0.to_be_bytes());
            checkpoint.remove(Table::Chunks, namespace, &key.0.to_be_bytes());
        }
        for id in take(&mut self.touched) {
            let Some(namespace) = self.namespaces.get_mut(&id) else { continue };
            namespace.is_touched = false;
            namespace.save_state_records(id, &mut checkpoint);
            namespace.copies.save(id.0, &mut checkpoint, &mut self.loader);
            if namespace.copies.short_chunks().is_some() {
                self.fragmented.push(id);
            }
        }
        self.fragmented.sort_unstable();
        self.fragmented.dedup();
        debug_assert_eq!(self.loader.loaded_bytes, 0);
        self.state_record_bytes = 0;
        let meta = CheckpointMeta::new(log_id, position, self.highest_id, self.live.by_segment.clone());
        self.loader.unwritten = Some(Arc::new(checkpoint.finish(&meta)));
    }

    /// Notes that the checkpoint is in the index.
    pub fn finish_checkpoint(&mut self) {
        self.loader.unwritten = None;
    }

    /// Writes a checkpoint on this thread. The log must be durable. Without space for it, the state stays
    /// in memory, and this returns `false`.
    pub fn save(&mut self, log_id: u64, position: Position) -> Result<bool, Error> {
        if !self.write_checkpoint()? {
            return Ok(false);
        }
        self.begin_checkpoint(log_id, position);
        self.write_checkpoint()
    }

    fn write_checkpoint(&mut self) -> Result<bool, Error> {
        match self.loader.unwritten.as_ref().map(|checkpoint| self.loader.index_file.commit(checkpoint)) {
            Some(Err(Error::Full(_))) => Ok(false),
            outcome => outcome.transpose().map(|_| {
                self.finish_checkpoint();
                true
            }),
        }
    }
}
