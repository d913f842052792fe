//! One queue's copies of messages, in the order of their ids.
//!
//! They are held in chunks. A chunk stays in memory from when it is used until the next checkpoint, so a
//! backlog of any length costs only one summary for each chunk. A new copy goes into a chunk that is in
//! memory or starts a new one, so appending to a queue never reads the file.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use serde::{Deserialize, Serialize};
use weirmq_engine::journal::{MessageId, StoredCopy};
use weirmq_engine::{Empty, Time};

use super::file::{Checkpoint, Table};
use super::live::ENTRY_OVERHEAD_BYTES;
use super::loader::ChunkLoader;
use super::namespace::NamespaceId;
use crate::error::Error;
use crate::log::ValuePointer;

/// A chunk with this many copies takes no higher ids. One that grows to twice as many is split.
const CHUNK_COPIES: usize = 256;
/// Each checkpoint leaves a slow queue with a short chunk. Once there are this many, they are joined.
const JOIN_FROM_CHUNKS: usize = 8;

/// What the index knows of one queue's copy of a message.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CopyRef {
    pub id: MessageId,
    /// Where the message's body is.
    pub pointer: ValuePointer,
    /// Its share of the message's size, which is divided among all the copies.
    pub live_bytes: u32,
    pub expires: Option<Time>,
    pub copy: StoredCopy,
}

impl CopyRef {
    /// What its queue is charged: the whole message. Charging only `live_bytes` would make a backlog look
    /// smaller for each other subscriber, even one that acknowledged the message long ago.
    pub fn charge(&self) -> u64 {
        u64::from(ENTRY_OVERHEAD_BYTES + self.pointer.length) + self.copy.subscription_ids.memory() as u64
    }

    /// Its size in memory, including its share of the chunk's spare capacity.
    #[inline]
    pub(super) fn memory(&self) -> usize {
        size_of::<Self>() * 3 / 2 + self.copy.subscription_ids.memory()
    }
}

/// What stays in memory of a chunk that is not loaded.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct ChunkSummary {
    pub len: u32,
    pub in_flight: u32,
    /// The total charge of its copies.
    bytes: u64,
    last: MessageId,
    /// The earliest expiry among the copies that are not in flight.
    pub next_expiry: Time,
}

/// A chunk holds the ids from its key up to the next chunk's key, and is never empty.
struct Chunk {
    key: MessageId,
    content: Content,
    /// The index file has rows for its key, which must be removed with it.
    is_in_file: bool,
    /// It has changed since the last checkpoint.
    is_dirty: bool,
}

enum Content {
    Loaded(VecDeque<CopyRef>),
    Stored(ChunkSummary),
}

/// Why a chunk is loaded.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    Read,
    /// The next checkpoint writes the chunk.
    Write,
}

/// What [`CopyList::visit`] does with a chunk that is not in memory.
pub(crate) enum ChunkAction {
    Load,
    Skip,
    Stop,
}

#[derive(Default)]
pub(crate) struct CopyList {
    chunks: VecDeque<Chunk>,
    bytes: u64,
}

impl Empty for CopyList {
    const EMPTY: &'static Self = &Self { chunks: VecDeque::new(), bytes: 0 };
}

impl CopyList {
    /// The total charge of its copies.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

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

    /// Adds a chunk that is in the index file. Chunks must come in the order of their keys.
    pub(super) fn restore(&mut self, key: MessageId, summary: ChunkSummary) {
        self.bytes += summary.bytes;
        let chunk = Chunk { key, content: Content::Stored(summary), is_in_file: true, is_dirty: false };
        self.add_chunk(self.chunks.len(), chunk);
    }

    pub fn summaries(&self) -> impl Iterator<Item = ChunkSummary> {
        self.chunks.iter().map(Chunk::summary)
    }

    /// Adds a copy, and returns the one with the same id that it replaces.
    #[inline]
    pub(super) fn insert(
        &mut self,
        namespace: NamespaceId,
        new: CopyRef,
        loader: &mut ChunkLoader,
    ) -> Result<Option<CopyRef>, Error> {
        let found = self.chunk_of(new.id);
        let Some(at) = found.filter(|&at| self.chunks[at].should_take(new.id)) else {
            loader.add_memory(new.memory());
            self.bytes += new.charge();
            self.add_chunk(found.map_or(0, |at| at + 1), Chunk::new([new].into()));
            return Ok(None);
        };
        let copies = self.chunks[at].load(namespace, Access::Write, loader)?;
        loader.add_memory(new.memory());
        self.bytes += new.charge();
        match find(copies, new.id) {
            Ok(index) => {
                loader.release_memory(copies[index].memory());
                self.bytes -= copies[index].charge();
                return Ok(Some(std::mem::replace(&mut copies[index], new)));
            }
            Err(index) => copies.insert(index, new),
        }
        if copies.len() >= 2 * CHUNK_COPIES {
            let upper = copies.split_off(CHUNK_COPIES);
            self.add_chunk(at + 1, Chunk::new(upper));
        }
        Ok(None)
    }

    #[inline]
    pub(super) fn get(
        &mut self,
        namespace: NamespaceId,
        id: MessageId,
        access: Access,
        loader: &mut ChunkLoader,
    ) -> Result<Option<&mut CopyRef>, Error> {
        let Some(at) = self.chunk_of(id).filter(|&at| self.chunks[at].may_hold(id)) else { return Ok(None) };
        let copies = self.chunks[at].load(namespace, access, loader)?;
        Ok(find(copies, id).ok().map(|index| &mut copies[index]))
    }

    #[inline]
    pub(super) fn remove(
        &mut self,
        namespace: NamespaceId,
        id: MessageId,
        loader: &mut ChunkLoader,
    ) -> Result<Option<CopyRef>, Error> {
        let Some(at) = self.chunk_of(id).filter(|&at| self.chunks[at].may_hold(id)) else { return Ok(None) };
        let copies = self.chunks[at].load(namespace, Access::Write, loader)?;
        let Some(removed) = find(copies, id).ok().and_then(|index| copies.remove(index)) else {
            return Ok(None);
        };
        loader.release_memory(removed.memory());
        self.bytes -= removed.charge();
        if copies.is_empty() {
            self.remove_chunk(namespace, at, loader)?;
        }
        Ok(Some(removed))
    }

    /// Removes the first chunk, and returns its copies.
    pub(super) fn pop_chunk(
        &mut self,
        namespace: NamespaceId,
        loader: &mut ChunkLoader,
    ) -> Result<VecDeque<CopyRef>, Error> {
        let copies = self.remove_chunk(namespace, 0, loader)?;
        loader.release_memory(copies.iter().map(CopyRef::memory).sum());
        self.bytes -= total_charge(&copies);
        Ok(copies)
    }

    /// Calls `each` with the copies from the id `first` on, until it breaks. For a chunk that is not in
    /// memory, `choose` decides from its summary whether to load it.
    pub(super) fn visit(
        &mut self,
        namespace: NamespaceId,
        first: MessageId,
        loader: &mut ChunkLoader,
        mut choose: impl FnMut(&ChunkSummary) -> ChunkAction,
        mut each: impl FnMut(&CopyRef) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let start = self.chunk_of(first).unwrap_or(0);
        for chunk in self.chunks.range_mut(start..) {
            if let Content::Stored(summary) = &chunk.content {
                match choose(summary) {
                    ChunkAction::Stop => break,
                    ChunkAction::Skip => continue,
                    ChunkAction::Load => {}
                }
            }
            let copies = chunk.load(namespace, Access::Read, loader)?;
            let from = copies.partition_point(|copy_ref| copy_ref.id < first);
            if copies.range(from..).try_for_each(&mut each).is_break() {
                break;
            }
        }
        Ok(())
    }

    /// Adds what has changed to a checkpoint, and frees all chunks in memory.
    pub(super) fn save(
        &mut self,
        namespace: NamespaceId,
        checkpoint: &mut Checkpoint,
        loader: &mut ChunkLoader,
    ) {
        for chunk in &mut self.chunks {
            if chunk.is_dirty
                && let Content::Loaded(copies) = &chunk.content
            {
                let name = chunk.key.0.to_be_bytes();
                checkpoint.set(Table::Summaries, namespace.0, &name, &chunk.summary());
                checkpoint.set(Table::Chunks, namespace.0, &name, copies);
                chunk.is_in_file = true;
                chunk.is_dirty = false;
            }
        }
        self.unload_unchanged(loader);
        debug_assert_eq!(self.bytes, self.summaries().map(|summary| summary.bytes).sum::<u64>());
    }

    pub(super) fn unload_unchanged(&mut self, loader: &mut ChunkLoader) {
        for chunk in &mut self.chunks {
            if !chunk.is_dirty
                && let Content::Loaded(copies) = &chunk.content
            {
                loader.release_memory(copies.iter().map(CopyRef::memory).sum());
                chunk.content = Content::Stored(chunk.summary());
            }
        }
    }

    /// How many chunks at its end would fit into one, if that is enough to be worth joining them.
    pub(super) fn short_chunks(&self) -> Option<usize> {
        let mut count = 0;
        let mut total = 0;
        for chunk in self.chunks.iter().rev() {
            total += chunk.len();
            if total > CHUNK_COPIES {
                break;
            }
            count += 1;
        }
        (count >= JOIN_FROM_CHUNKS).then_some(count)
    }

    pub(super) fn join_short_chunks(
        &mut self,
        namespace: NamespaceId,
        loader: &mut ChunkLoader,
    ) -> Result<(), Error> {
        let Some(count) = self.short_chunks() else { return Ok(()) };
        let first = self.chunks.len() - count;
        for chunk in self.chunks.range_mut(first..) {
            chunk.load(namespace, Access::Write, loader)?;
        }
        for _ in 1..count {
            let mut next = self.remove_chunk(namespace, first + 1, loader)?;
            self.chunks[first].load(namespace, Access::Write, loader)?.append(&mut next);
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
        namespace: NamespaceId,
        at: usize,
        loader: &mut ChunkLoader,
    ) -> Result<VecDeque<CopyRef>, Error> {
        let copies = std::mem::take(self.chunks[at].load(namespace, Access::Write, loader)?);
        let chunk = self.chunks.remove(at).expect("it has just been loaded");
        if chunk.is_in_file {
            loader.note_removed(namespace, chunk.key);
        }
        if self.chunks.capacity() > 4 * (self.chunks.len() + 1) {
            self.chunks.shrink_to(2 * self.chunks.len());
        }
        Ok(copies)
    }
}

impl Chunk {
    fn new(copies: VecDeque<CopyRef>) -> Self {
        Self { key: copies[0].id, content: Content::Loaded(copies), is_in_file: false, is_dirty: true }
    }

    fn len(&self) -> usize {
        match &self.content {
            Content::Loaded(copies) => copies.len(),
            Content::Stored(summary) => summary.len as usize,
        }
    }

    /// Whether an id, which must be at or above the chunk's key, is within the ids that it holds.
    #[inline]
    fn may_hold(&self, id: MessageId) -> bool {
        match &self.content {
            Content::Loaded(copies) => copies.back().is_some_and(|last| id <= last.id),
            Content::Stored(summary) => id <= summary.last,
        }
    }

    /// Whether an id at or above its key goes into it, rather than into a new chunk.
    #[inline]
    fn should_take(&self, id: MessageId) -> bool {
        matches!(&self.content, Content::Loaded(copies) if copies.len() < CHUNK_COPIES) || self.may_hold(id)
    }

    fn summary(&self) -> ChunkSummary {
        let copies = match &self.content {
            Content::Loaded(copies) => copies,
            Content::Stored(summary) => return *summary,
        };
        let waiting = || copies.iter().filter(|copy_ref| copy_ref.copy.flight.is_none());
        ChunkSummary {
            len: copies.len() as u32,
            in_flight: (copies.len() - waiting().count()) as u32,
            bytes: total_charge(copies),
            last: copies.back().map_or(MessageId::NONE, |last| last.id),
            next_expiry: waiting().filter_map(|copy_ref| copy_ref.expires).min().unwrap_or(Time::NEVER),
        }
    }

    #[inline]
    fn load(
        &mut self,
        namespace: NamespaceId,
        access: Access,
        loader: &mut ChunkLoader,
    ) -> Result<&mut VecDeque<CopyRef>, Error> {
        if let Content::Stored(_) = self.content {
            self.content = Content::Loaded(loader.read(namespace, self.key)?);
        }
        self.is_dirty |= access == Access::Write;
        match &mut self.content {
            Content::Loaded(copies) => Ok(copies),
            Content::Stored(_) => unreachable!("it has just been loaded"),
        }
    }
}

fn total_charge(copies: &VecDeque<CopyRef>) -> u64 {
    copies.iter().map(CopyRef::charge).sum()
}

/// A binary search with shortcuts: nearly every copy is added at the back, marked as sent there, and removed
/// from the front.
#[inline]
fn find(copies: &VecDeque<CopyRef>, id: MessageId) -> Result<usize, usize> {
    match (copies.front(), copies.back()) {
        (Some(first), _) if first.id == id => Ok(0),
        (_, Some(last)) if last.id < id => Err(copies.len()),
        (_, Some(last)) if last.id == id => Ok(copies.len() - 1),
        _ => copies.binary_search_by_key(&id, |copy_ref| copy_ref.id),
    }
}
