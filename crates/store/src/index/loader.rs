//! Reading chunks of copies from the index file, and counting the memory that they take.

use std::collections::VecDeque;
use std::sync::Arc;

use weirmq_engine::journal::MessageId;

use super::copies::CopyRef;
use super::file::{Checkpoint, IndexFile, Table, corrupted};
use super::namespace::NamespaceId;
use crate::error::Error;

/// Finding a row costs about as much as decoding this many copies.
const ROW_LOOKUP_WORK: usize = 32;

pub(super) struct ChunkLoader {
    file: Arc<IndexFile>,
    /// The checkpoint that is yet to be written. Its rows are newer than those in the file.
    unwritten: Option<Arc<Checkpoint>>,
    /// The memory of all copies in loaded chunks.
    loaded_bytes: usize,
    /// See [`super::Index::read_work`].
    read_work: usize,
    /// `read_work` when unchanged chunks were last freed.
    read_work_at_unload: usize,
    /// The keys of chunks that have been removed, and still have rows in the file.
    removed: Vec<(NamespaceId, MessageId)>,
}

impl ChunkLoader {
    pub fn new(file: Arc<IndexFile>) -> Self {
        Self {
            file,
            unwritten: None,
            loaded_bytes: 0,
            read_work: 0,
            read_work_at_unload: 0,
            removed: Vec::new(),
        }
    }

    pub fn file(&self) -> &Arc<IndexFile> {
        &self.file
    }

    pub fn unwritten(&self) -> Option<&Arc<Checkpoint>> {
        self.unwritten.as_ref()
    }

    pub fn set_unwritten(&mut self, checkpoint: Option<Arc<Checkpoint>>) {
        self.unwritten = checkpoint;
    }

    pub fn read(&mut self, namespace: NamespaceId, key: MessageId) -> Result<VecDeque<CopyRef>, Error> {
        let name = key.0.to_be_bytes();
        let mut copies: Option<VecDeque<CopyRef>> = None;
        if let Some(checkpoint) = &self.unwritten {
            copies = checkpoint.get(Table::Chunks, namespace.0, &name)?;
        }
        if copies.is_none() {
            copies = self.file.get(Table::Chunks, namespace.0, &name)?;
        }
        let copies = copies.ok_or_else(|| corrupted("a chunk is missing"))?;
        self.add_memory(copies.iter().map(CopyRef::memory).sum());
        self.read_work += ROW_LOOKUP_WORK + copies.len();
        Ok(copies)
    }

    #[inline]
    pub fn read_work(&self) -> usize {
        self.read_work
    }

    pub fn read_work_since_unload(&self) -> usize {
        self.read_work - self.read_work_at_unload
    }

    pub fn note_unload(&mut self) {
        self.read_work_at_unload = self.read_work;
    }

    pub fn loaded_bytes(&self) -> usize {
        self.loaded_bytes
    }

    #[inline]
    pub fn add_memory(&mut self, bytes: usize) {
        self.loaded_bytes += bytes;
    }

    #[inline]
    pub fn release_memory(&mut self, bytes: usize) {
        debug_assert!(self.loaded_bytes >= bytes, "each copy is counted when it is loaded or added");
        self.loaded_bytes -= bytes;
    }

    /// Has the next checkpoint remove a chunk's rows.
    pub fn note_removed(&mut self, namespace: NamespaceId, key: MessageId) {
        self.removed.push((namespace, key));
    }

    /// The memory that the list of removed chunks takes.
    pub fn removed_memory(&self) -> usize {
        size_of_val(&self.removed[..])
    }

    pub fn save_removals(&mut self, checkpoint: &mut Checkpoint) {
        for (namespace, key) in std::mem::take(&mut self.removed) {
            checkpoint.remove(Table::Summaries, namespace.0, &key.0.to_be_bytes());
            checkpoint.remove(Table::Chunks, namespace.0, &key.0.to_be_bytes());
        }
    }
}
