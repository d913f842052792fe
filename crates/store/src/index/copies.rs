//! One queue's references to messages, in the order of their ids.
//!
//! They are held in chunks. A chunk is in memory from when it is touched until the next checkpoint,
//! so a backlog of any length costs only a summary for each chunk. A new message goes into a chunk that is
//! in memory or starts a new one, so adding to a queue does not read that queue back.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weirmq_engine::Time;
use weirmq_engine::journal::{MessageId, StoredCopy};

use super::ENTRY_OVERHEAD_BYTES;
use super::file::{Checkpoint, IndexFile, Table, corrupted};
use crate::error::Error;
use crate::log::ValuePointer;

const CHUNK_COPIES: usize = 256;
/// A slow queue gets a short chunk from each checkpoint. This many of them are joined into one.
const JOIN_FROM_CHUNKS: usize = 8;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CopyRef {
    pub id: MessageId,
    /// Of the message's body.
    pub pointer: ValuePointer,
    /// Its share of the log's live bytes.
    pub live_bytes: u32,
    pub expires: Option<Time>,
    pub copy: StoredCopy,
}

impl CopyRef {
    /// What its queue is charged. With only its `live_bytes`, a backlog would look smaller for each other
    /// subscriber that has long since acknowledged it.
    fn charge(&self) -> u64 {
        u64::from(ENTRY_OVERHEAD_BYTES + self.pointer.length) + self.copy.subscription_ids.memory() as u64
    }

    /// With the spare capacity of its chunk.
    #[inline]
    fn memory(&self) -> usize {
        size_of::<Self>() * 3 / 2 + self.copy.subscription_ids.memory()
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct ChunkSummary {
    pub len: u32,
    pub in_flight: u32,
    /// The charges of all.
    bytes: u64,
    last: MessageId,
    /// Of those that are not in flight.
    pub next_expiry: Time,
}

/// It holds the ids from its key up to the next chunk's key, and is never empty.
struct Chunk {
    key: MessageId,
    content: Content,
    is_in_index: bool,
    is_dirty: bool,
}

enum Content {
    Loaded(VecDeque<CopyRef>),
    Stored(ChunkSummary),
}

/// Reads chunks from the index, and counts what they take in memory.
pub(crate) struct ChunkLoader {
    pub index_file: Arc<IndexFile>,
    /// The checkpoint that has yet to be written. Its rows are newer than those in the index.
    pub unwritten: Option<Arc<Checkpoint>>,
    pub loaded_bytes: usize,
    /// How many references have been read from the index.
    pub reads: usize,
    /// Chunks that are gone, and still in the index, with their owners.
    pub removed: Vec<(u64, MessageId)>,
}

#[derive(Default)]
pub(crate) struct CopyList {
    chunks: VecDeque<Chunk>,
    /// The charges of all its references.
    pub bytes: u64,
}

impl CopyList {
    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    pub fn len(&self) -> u64 {
        self.chunks.iter().map(|chunk| chunk.len() as u64).sum()
    }

    /// What it takes while no chunk is loaded.
    pub fn memory(&self) -> usize {
        self.chunks.capacity() * size_of::<Chunk>()
    }

    /// Chunks must come in the order of their keys.
    pub fn restore(&mut self, key: MessageId, summary: ChunkSummary) {
        self.bytes += summary.bytes;
        let chunk = Chunk { key, content: Content::Stored(summary), is_in_index: true, is_dirty: false };
        self.add_chunk(self.chunks.len(), chunk);
    }

    pub fn summaries(&self) -> impl Iterator<Item = ChunkSummary> {
        self.chunks.iter().map(Chunk::summary)
    }

    /// Adds a reference, and returns any that it replaces.
    #[inline]
    pub fn insert(
        &mut self,
        namespace: u64,
        new: CopyRef,
        loader: &mut ChunkLoader,
    ) -> Result<Option<CopyRef>, Error> {
        let found = self.chunk_of(new.id);
        let Some(at) = found.filter(|&at| self.chunks[at].should_take(new.id)) else {
            loader.loaded_bytes += new.memory();
            self.bytes += new.charge();
            self.add_chunk(found.map_or(0, |at| at + 1), Chunk::new([new].into()));
            return Ok(None);
        };
        let references = self.chunks[at].load(namespace, true, loader)?;
        loader.loaded_bytes += new.memory();
        self.bytes += new.charge();
        match find(references, new.id) {
            Ok(index) => {
                loader.loaded_bytes -= references[index].memory();
                self.bytes -= references[index].charge();
                return Ok(Some(std::mem::replace(&mut references[index], new)));
            }
            Err(index) => references.insert(index, new),
        }
        if references.len() >= 2 * CHUNK_COPIES {
            let upper = references.split_off(CHUNK_COPIES);
            self.add_chunk(at + 1, Chunk::new(upper));
        }
        Ok(None)
    }

    /// With `will_change`, the chunk is written at the next checkpoint.
    #[inline]
    pub fn get(
        &mut self,
        namespace: u64,
        id: MessageId,
        will_change: bool,
        loader: &mut ChunkLoader,
    ) -> Result<Option<&mut CopyRef>, Error> {
        let Some(at) = self.chunk_of(id).filter(|&at| self.chunks[at].may_hold(id)) else { return Ok(None) };
        let references = self.chunks[at].load(namespace, will_change, loader)?;
        Ok(find(references, id).ok().map(|index| &mut references[index]))
    }

    #[inline]
    pub fn remove(
        &mut self,
        namespace: u64,
        id: MessageId,
        loader: &mut ChunkLoader,
    ) -> Result<Option<CopyRef>, Error> {
        let Some(at) = self.chunk_of(id).filter(|&at| self.chunks[at].may_hold(id)) else { return Ok(None) };
        let references = self.chunks[at].load(namespace, true, loader)?;
        let Some(removed) = find(references, id).ok().and_then(|index| references.remove(index)) else {
            return Ok(None);
        };
        loader.loaded_bytes -= removed.memory();
        self.bytes -= removed.charge();
        if references.is_empty() {
            self.remove_chunk(namespace, at, loader)?;
        }
        Ok(Some(removed))
    }

    /// Removes the first chunk, and returns its references.
    pub fn pop_chunk(
        &mut self,
        namespace: u64,
        loader: &mut ChunkLoader,
    ) -> Result<VecDeque<CopyRef>, Error> {
        let references = self.remove_chunk(namespace, 0, loader)?;
        loader.loaded_bytes -= references.iter().map(CopyRef::memory).sum::<usize>();
        self.bytes -= total_charge(&references);
        Ok(references)
    }

    /// Visits references from `first` on. A chunk that is not in memory is visited, skipped or made the end
    /// of the visit, as `wanted` says of its summary.
    pub fn visit(
        &mut self,
        namespace: u64,
        first: MessageId,
        loader: &mut ChunkLoader,
        mut wanted: impl FnMut(&ChunkSummary) -> ControlFlow<(), bool>,
        mut each: impl FnMut(&CopyRef) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let start = self.chunk_of(first).unwrap_or(0);
        for chunk in self.chunks.range_mut(start..) {
            if let Content::Stored(summary) = &chunk.content {
                match wanted(summary) {
                    ControlFlow::Break(()) => break,
                    ControlFlow::Continue(false) => continue,
                    ControlFlow::Continue(true) => {}
                }
            }
            let references = chunk.load(namespace, false, loader)?;
            let from = references.partition_point(|reference| reference.id < first);
            if references.range(from..).try_for_each(&mut each).is_break() {
                break;
            }
        }
        Ok(())
    }

    /// Adds what has changed to a checkpoint, and frees all chunks in memory.
    pub fn save(&mut self, namespace: u64, checkpoint: &mut Checkpoint, loader: &mut ChunkLoader) {
        for chunk in &mut self.chunks {
            if let (true, Content::Loaded(references)) = (chunk.is_dirty, &chunk.content) {
                let name = chunk.key.0.to_be_bytes();
                checkpoint.set(Table::Summaries, namespace, &name, &chunk.summary());
                checkpoint.set(Table::Chunks, namespace, &name, references);
                chunk.is_in_index = true;
                chunk.is_dirty = false;
            }
        }
        self.unload_unchanged(loader);
    }

    pub fn unload_unchanged(&mut self, loader: &mut ChunkLoader) {
        for chunk in &mut self.chunks {
            if let (false, Content::Loaded(references)) = (chunk.is_dirty, &chunk.content) {
                loader.loaded_bytes -= references.iter().map(CopyRef::memory).sum::<usize>();
                chunk.content = Content::Stored(chunk.summary());
            }
        }
    }

    /// How many chunks at its end would fit into one, if that is enough to be worth joining them.
    pub fn short_chunks(&self) -> Option<usize> {
        let totals = self.chunks.iter().rev().scan(0, |total, chunk| {
            *total += chunk.len();
            Some(*total)
        });
        Some(totals.take_while(|&total| total <= CHUNK_COPIES).count())
            .filter(|&count| count >= JOIN_FROM_CHUNKS)
    }

    pub fn join_short_chunks(&mut self, namespace: u64, loader: &mut ChunkLoader) -> Result<(), Error> {
        let Some(count) = self.short_chunks() else { return Ok(()) };
        let first = self.chunks.len() - count;
        self.chunks.range_mut(first..).try_for_each(|chunk| chunk.load(namespace, true, loader).map(drop))?;
        for _ in 1..count {
            let mut next = self.remove_chunk(namespace, first + 1, loader)?;
            self.chunks[first].load(namespace, true, loader)?.append(&mut next);
        }
        Ok(())
    }

    /// The last chunk whose key is not above this id.
    #[inline]
    fn chunk_of(&self, id: MessageId) -> Option<usize> {
        match self.chunks.back() {
            Some(last) if last.key <= id => Some(self.chunks.len() - 1),
            _ => self.chunks.partition_point(|chunk| chunk.key <= id).checked_sub(1),
        }
    }

    fn add_chunk(&mut self, at: usize, chunk: Chunk) {
        if self.chunks.len() == self.chunks.capacity() {
            self.chunks.reserve_exact(1 + self.chunks.len() / 4);
        }
        self.chunks.insert(at, chunk);
    }

    fn remove_chunk(
        &mut self,
        namespace: u64,
        at: usize,
        loader: &mut ChunkLoader,
    ) -> Result<VecDeque<CopyRef>, Error> {
        let references = std::mem::take(self.chunks[at].load(namespace, true, loader)?);
        let chunk = self.chunks.remove(at).expect("it has just been loaded");
        if chunk.is_in_index {
            loader.removed.push((namespace, chunk.key));
        }
        if self.chunks.capacity() > 4 * (self.chunks.len() + 1) {
            self.chunks.shrink_to(2 * self.chunks.len());
        }
        Ok(references)
    }
}

impl Chunk {
    fn new(references: VecDeque<CopyRef>) -> Self {
        Self {
            key: references[0].id,
            content: Content::Loaded(references),
            is_in_index: false,
            is_dirty: true,
        }
    }

    fn len(&self) -> usize {
        match &self.content {
            Content::Loaded(references) => references.len(),
            Content::Stored(summary) => summary.len as usize,
        }
    }

    /// For an id at or above its key.
    #[inline]
    fn may_hold(&self, id: MessageId) -> bool {
        match &self.content {
            Content::Loaded(references) => references.back().is_some_and(|last| id <= last.id),
            Content::Stored(summary) => id <= summary.last,
        }
    }

    /// Whether an id at or above its key goes into it, rather than into a new chunk.
    #[inline]
    fn should_take(&self, id: MessageId) -> bool {
        matches!(&self.content, Content::Loaded(references) if references.len() < CHUNK_COPIES)
            || self.may_hold(id)
    }

    fn summary(&self) -> ChunkSummary {
        let references = match &self.content {
            Content::Loaded(references) => references,
            Content::Stored(summary) => return *summary,
        };
        let waiting = || references.iter().filter(|reference| reference.copy.flight.is_none());
        ChunkSummary {
            len: references.len() as u32,
            in_flight: (references.len() - waiting().count()) as u32,
            bytes: total_charge(references),
            last: references.back().map_or(MessageId::NONE, |last| last.id),
            next_expiry: waiting().filter_map(|reference| reference.expires).min().unwrap_or(Time::NEVER),
        }
    }

    #[inline]
    fn load(
        &mut self,
        namespace: u64,
        will_change: bool,
        loader: &mut ChunkLoader,
    ) -> Result<&mut VecDeque<CopyRef>, Error> {
        if let Content::Stored(_) = self.content {
            self.content = Content::Loaded(loader.read(namespace, self.key)?);
        }
        self.is_dirty |= will_change;
        match &mut self.content {
            Content::Loaded(references) => Ok(references),
            Content::Stored(_) => unreachable!("it has just been loaded"),
        }
    }
}

impl ChunkLoader {
    fn read(&mut self, namespace: u64, key: MessageId) -> Result<VecDeque<CopyRef>, Error> {
        let name = key.0.to_be_bytes();
        let unwritten =
            self.unwritten.as_ref().map(|checkpoint| checkpoint.get(Table::Chunks, namespace, &name));
        let references: VecDeque<CopyRef> = match unwritten.transpose()?.flatten() {
            Some(references) => references,
            None => self
                .index_file
                .get(Table::Chunks, namespace, &name)?
                .ok_or_else(|| corrupted("a chunk is missing"))?,
        };
        self.loaded_bytes += references.iter().map(CopyRef::memory).sum::<usize>();
        // Finding a row costs about as much as decoding this many references.
        self.reads += 32 + references.len();
        Ok(references)
    }
}

fn total_charge(references: &VecDeque<CopyRef>) -> u64 {
    references.iter().map(CopyRef::charge).sum()
}

/// Nearly every copy is added at the back, marked as sent there, and removed from the front.
#[inline]
fn find(references: &VecDeque<CopyRef>, id: MessageId) -> Result<usize, usize> {
    match (references.front(), references.back()) {
        (Some(first), _) if first.id == id => Ok(0),
        (_, Some(last)) if last.id < id => Err(references.len()),
        (_, Some(last)) if last.id == id => Ok(references.len() - 1),
        _ => references.binary_search_by_key(&id, |reference| reference.id),
    }
}
