//! Saving the index to its file, and loading it from there.
//!
//! A checkpoint is taken in two steps. [`Index::begin_checkpoint`] encodes the changed rows in memory, on the
//! indexer's thread. The flusher writes them, after which [`Index::finish_checkpoint`] is called.

use std::mem::take;
use std::sync::Arc;

use weirmq_engine::BrokerId;
use weirmq_engine::journal::MessageId;

use super::Index;
use super::copies::{ChunkSummary, CopyList, CopyRef};
use super::file::{Checkpoint, CheckpointMeta, IndexFile, Table};
use super::live::LiveBytes;
use super::namespace::{Namespace, NamespaceId, StateRecordRef};
use crate::error::Error;
use crate::log::{Position, ValuePointer};

/// A checkpoint is due once what it would free takes this much memory.
const CHECKPOINT_MEMORY_BYTES: usize = 12 << 20;
/// About what one state record or copy takes in the file.
const ROW_BYTES: u64 = 64;

/// What a state record's row takes in a checkpoint, besides its key.
const STATE_RECORD_ROW_BYTES: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SaveOutcome {
    Saved,
    /// The changes stay in memory.
    NoSpace,
}

/// What the next checkpoint has to look at. The [`ChunkLoader`](super::loader::ChunkLoader) lists removed
/// chunks.
#[derive(Default)]
pub(super) struct UnsavedChanges {
    /// Namespaces with changed state records, or with chunks in memory.
    touched: Vec<NamespaceId>,
    /// State records that have been deleted, and still have a row in the file.
    removed_state_records: Vec<(NamespaceId, Box<[u8]>)>,
    /// About what the changed and removed state records take in a checkpoint.
    state_record_bytes: usize,
}

impl UnsavedChanges {
    #[inline]
    pub fn touch(&mut self, id: NamespaceId, namespace: &mut Namespace) {
        if !namespace.is_touched {
            namespace.is_touched = true;
            self.touched.push(id);
        }
    }

    /// Counts a state record that has become dirty.
    pub fn add_state_record(&mut self, key: &[u8]) {
        self.state_record_bytes += STATE_RECORD_ROW_BYTES + key.len();
    }

    pub fn remove_state_record(&mut self, id: NamespaceId, key: Box<[u8]>, removed: StateRecordRef) {
        let row_bytes = STATE_RECORD_ROW_BYTES + key.len();
        if removed.is_dirty {
            debug_assert!(self.state_record_bytes >= row_bytes, "each dirty state record has been counted");
            self.state_record_bytes -= row_bytes;
        }
        if removed.is_in_file {
            self.state_record_bytes += row_bytes;
            self.removed_state_records.push((id, key));
        }
    }
}

impl Index {
    /// Loads the last checkpoint, ready for replay from `meta.position`. Chunks stay in the file until
    /// needed.
    pub fn load(file: Arc<IndexFile>, meta: CheckpointMeta) -> Result<Self, Error> {
        let mut index = Self::new(Arc::clone(&file));
        let mut items = 0;
        file.for_each(Table::StateRecords, |id, key, (broker, pointer): (BrokerId, ValuePointer)| {
            let saved = StateRecordRef { pointer, is_in_file: true, is_dirty: false };
            index.namespaces.entry(NamespaceId(id)).or_default().set_state_record(broker, key, saved);
            items += 1;
        })?;
        file.for_each(Table::Summaries, |id, name, summary: ChunkSummary| {
            // The name of a chunk's row is its key in big-endian.
            let key = MessageId(name.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)));
            index.namespaces.entry(NamespaceId(id)).or_default().copies.restore(key, summary);
            items += u64::from(summary.len);
        })?;
        index.live = LiveBytes::restore(meta.live, items);
        index.highest_id = meta.highest_id;
        Ok(index)
    }

    pub fn file(&self) -> &Arc<IndexFile> {
        self.loader.file()
    }

    /// About how large the file has to be for all that is live.
    pub fn needed_index_bytes(&self) -> u64 {
        self.live.items() * ROW_BYTES
    }

    /// The memory that the next checkpoint frees.
    fn unsaved_memory(&self) -> usize {
        let lists = self.loader.removed_memory() + size_of_val(&self.unsaved.touched[..]);
        self.loader.loaded_bytes() + self.unsaved.state_record_bytes + 4 * lists
    }

    pub fn needs_checkpoint(&self) -> bool {
        self.unsaved_memory() >= CHECKPOINT_MEMORY_BYTES
    }

    /// Whether no more entries may be applied until a checkpoint has freed memory.
    pub fn is_at_memory_limit(&self) -> bool {
        self.unsaved_memory() >= CHECKPOINT_MEMORY_BYTES * 3 / 2
    }

    /// How much the file may grow while compaction moves all that it points to. A checkpoint writes its new
    /// rows before it frees the old ones, and by then the next checkpoint has built up.
    pub fn index_rewrite_bytes(&self) -> u64 {
        2 * self.needed_index_bytes().min(CHECKPOINT_MEMORY_BYTES as u64)
    }

    /// A generous estimate of what the checkpoints that are yet to be written add to the index file.
    pub fn unsaved_index_bytes(&self) -> u64 {
        let unwritten = self.loader.unwritten().map_or(0, |checkpoint| checkpoint.disk_bytes());
        unwritten + (self.loader.loaded_bytes() * 2 / 3 + self.unsaved.state_record_bytes * 2) as u64
    }

    /// Frees the chunks that have only been read, if there are many.
    pub fn unload_unchanged(&mut self) {
        if self.loader.read_work_since_unload() * size_of::<CopyRef>() < CHECKPOINT_MEMORY_BYTES / 4 {
            return;
        }
        self.loader.note_unload();
        for id in &self.unsaved.touched {
            if let Some(namespace) = self.namespaces.get_mut(id) {
                namespace.copies.unload_unchanged(&mut self.loader);
            }
        }
    }

    /// The checkpoint that has been begun and not yet written.
    pub fn unwritten_checkpoint(&self) -> Option<&Arc<Checkpoint>> {
        self.loader.unwritten()
    }

    /// Moves all that has changed into a checkpoint, and frees the chunks in memory. Every entry before
    /// `position` must have been applied, and the last checkpoint written.
    pub fn begin_checkpoint(&mut self, log_id: u64, position: Position) {
        debug_assert!(self.loader.unwritten().is_none());
        let mut checkpoint = Checkpoint::default();
        for (id, key) in take(&mut self.unsaved.removed_state_records) {
            checkpoint.remove(Table::StateRecords, id.0, &key);
        }
        self.loader.save_removals(&mut checkpoint);
        for id in take(&mut self.unsaved.touched) {
            let Some(namespace) = self.namespaces.get_mut(&id) else { continue };
            namespace.is_touched = false;
            namespace.save_state_records(id, &mut checkpoint);
            namespace.copies.save(id, &mut checkpoint, &mut self.loader);
            namespace.copies.reset_if(CopyList::is_empty);
            if namespace.copies.short_chunks().is_some() {
                self.fragmented.push(id);
            }
        }
        self.fragmented.sort_unstable();
        self.fragmented.dedup();
        debug_assert_eq!(self.loader.loaded_bytes(), 0);
        self.unsaved.state_record_bytes = 0;
        let meta = CheckpointMeta::new(log_id, position, self.highest_id, self.live.by_segment().clone());
        self.loader.set_unwritten(Some(Arc::new(checkpoint.finish(&meta))));
    }

    /// Notes that the checkpoint has been written to the file.
    pub fn finish_checkpoint(&mut self) {
        self.loader.set_unwritten(None);
    }

    /// Takes a checkpoint and writes it on this thread. The log must be durable up to `position`.
    pub fn save(&mut self, log_id: u64, position: Position) -> Result<SaveOutcome, Error> {
        if self.write_checkpoint()? == SaveOutcome::NoSpace {
            return Ok(SaveOutcome::NoSpace);
        }
        self.begin_checkpoint(log_id, position);
        self.write_checkpoint()
    }

    /// Writes the checkpoint that has been begun, if there is one.
    fn write_checkpoint(&mut self) -> Result<SaveOutcome, Error> {
        if let Some(checkpoint) = self.loader.unwritten() {
            match self.file().commit(checkpoint) {
                Ok(()) => self.finish_checkpoint(),
                Err(Error::Full(_)) => return Ok(SaveOutcome::NoSpace),
                Err(error) => return Err(error),
            }
        }
        Ok(SaveOutcome::Saved)
    }
}
