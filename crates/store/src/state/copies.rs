//! One queue's references to messages, in the order of their ids.
//!
//! They are held in chunks. A chunk is in memory from when it is touched until the next checkpoint,
//! so a backlog of any length costs only a summary for each chunk.

use std::collections::{BTreeMap, VecDeque};
use std::ops::ControlFlow;

use serde::{Deserialize, Serialize};
use weirmq_engine::Time;
use weirmq_engine::journal::{MessageId, StoredCopy};

use crate::index::{self, Index, Rows};
use crate::log::Place;

const CHUNK_COPIES: usize = 512;
/// A chunk in the index is read back to be added to only while it is shorter than this. A slow queue
/// then neither rewrites a long chunk at each checkpoint nor leaves a trail of tiny ones.
const REOPEN_BELOW: u32 = 64;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Reference {
    pub id: MessageId,
    /// Of the message's body.
    pub place: Place,
    /// Its share of the log's live bytes.
    pub weight: u32,
    pub expires: Option<Time>,
    pub copy: StoredCopy,
}

impl Reference {
    /// What its queue is charged. With only its `weight`, a backlog would look smaller for each other
    /// subscriber that has long since acknowledged it.
    fn charge(&self) -> u64 {
        u64::from(super::OVERHEAD_BYTES + self.place.length)
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub len: u32,
    pub in_flight: u32,
    /// The charges of all.
    bytes: u64,
    last: MessageId,
    /// Of those that are not in flight.
    pub next_expiry: Time,
}

struct Chunk {
    /// As it is in the index, if it is there.
    stored: Option<Summary>,
    loaded: Option<VecDeque<Reference>>,
    is_dirty: bool,
}

/// Lets chunks be read from the index, and counts the references that are in memory.
pub(crate) struct Loader {
    pub index: Index,
    pub loaded: usize,
}

#[derive(Default)]
pub(crate) struct Copies {
    /// Each holds ids from its key up to the next chunk's key. None is empty.
    chunks: BTreeMap<MessageId, Chunk>,
    /// Keys of chunks that are gone, and still in the index.
    removed: Vec<MessageId>,
    /// The charges of all its references.
    pub bytes: u64,
}

type Outcome<T> = Result<T, redb::Error>;

impl Copies {
    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    pub fn restore(&mut self, key: MessageId, summary: Summary) {
        self.bytes += summary.bytes;
        self.chunks.insert(key, Chunk { stored: Some(summary), loaded: None, is_dirty: false });
    }

    pub fn summaries(&self) -> impl Iterator<Item = Summary> {
        self.chunks.values().map(Chunk::summary)
    }

    /// Adds a reference, and returns any that it replaces.
    #[inline]
    pub fn insert(&mut self, owner: u64, new: Reference, loader: &mut Loader) -> Outcome<Option<Reference>> {
        loader.loaded += 1;
        self.bytes += new.charge();
        let found = self.chunks.range_mut(..=new.id).next_back();
        let Some((&key, chunk)) = found.filter(|(_, chunk)| chunk.should_take(new.id)) else {
            self.chunks.insert(new.id, Chunk::new([new].into()));
            return Ok(None);
        };
        chunk.is_dirty = true;
        let references = chunk.load(owner, key, loader)?;
        match find(references, new.id) {
            Ok(index) => {
                loader.loaded -= 1;
                self.bytes -= references[index].charge();
                return Ok(Some(std::mem::replace(&mut references[index], new)));
            }
            Err(index) => references.insert(index, new),
        }
        if references.len() >= 2 * CHUNK_COPIES {
            let upper = references.split_off(CHUNK_COPIES);
            self.chunks.insert(upper[0].id, Chunk::new(upper));
        }
        Ok(None)
    }

    /// With `will_change`, the chunk is written at the next checkpoint.
    #[inline]
    pub fn get(
        &mut self,
        owner: u64,
        id: MessageId,
        will_change: bool,
        loader: &mut Loader,
    ) -> Outcome<Option<&mut Reference>> {
        let Some((&key, chunk)) = self.chunks.range_mut(..=id).next_back() else { return Ok(None) };
        chunk.is_dirty |= will_change;
        let references = chunk.load(owner, key, loader)?;
        Ok(find(references, id).ok().map(|index| &mut references[index]))
    }

    #[inline]
    pub fn remove(&mut self, owner: u64, id: MessageId, loader: &mut Loader) -> Outcome<Option<Reference>> {
        let Some((&key, chunk)) = self.chunks.range_mut(..=id).next_back() else { return Ok(None) };
        chunk.is_dirty = true;
        let references = chunk.load(owner, key, loader)?;
        let removed = find(references, id).ok().and_then(|index| references.remove(index));
        loader.loaded -= usize::from(removed.is_some());
        self.bytes -= removed.as_ref().map_or(0, Reference::charge);
        if references.is_empty() {
            self.removed.extend(self.chunks.remove(&key).and_then(|chunk| chunk.stored).map(|_| key));
        }
        Ok(removed)
    }

    /// Removes the first chunk, and returns its references.
    pub fn pop_chunk(&mut self, owner: u64, loader: &mut Loader) -> Outcome<VecDeque<Reference>> {
        let Some(mut first) = self.chunks.first_entry() else { return Ok(VecDeque::new()) };
        let key = *first.key();
        let references = std::mem::take(first.get_mut().load(owner, key, loader)?);
        self.removed.extend(first.remove().stored.map(|_| key));
        loader.loaded -= references.len();
        self.bytes -= weigh(&references);
        Ok(references)
    }

    /// Visits references from `first` on. A chunk that is not in memory is skipped unless `wanted`
    /// says otherwise of its summary.
    pub fn visit(
        &mut self,
        owner: u64,
        first: MessageId,
        loader: &mut Loader,
        mut wanted: impl FnMut(&Summary) -> bool,
        mut each: impl FnMut(&Reference) -> ControlFlow<()>,
    ) -> Outcome<()> {
        let start = self.chunks.range(..=first).next_back().map_or(first, |(&key, _)| key);
        for (&key, chunk) in self.chunks.range_mut(start..) {
            if chunk.loaded.is_some() || wanted(&chunk.summary()) {
                let references = chunk.load(owner, key, loader)?;
                let from = references.partition_point(|reference| reference.id < first);
                if references.range(from..).try_for_each(&mut each).is_break() {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Writes what has changed. Call [`Self::unload`] once that has been committed.
    pub fn save(&self, owner: u64, summaries: &mut Rows, chunks: &mut Rows) -> Outcome<()> {
        for key in &self.removed {
            summaries.set(owner, &key.0.to_be_bytes(), None::<&()>)?;
            chunks.set(owner, &key.0.to_be_bytes(), None::<&()>)?;
        }
        for (key, chunk) in self.chunks.iter().filter(|(_, chunk)| chunk.is_dirty) {
            summaries.set(owner, &key.0.to_be_bytes(), Some(&chunk.summary()))?;
            chunks.set(owner, &key.0.to_be_bytes(), chunk.loaded.as_ref())?;
        }
        Ok(())
    }

    pub fn unload(&mut self) {
        self.removed = Vec::new();
        for chunk in self.chunks.values_mut().filter(|chunk| chunk.loaded.is_some()) {
            *chunk = Chunk { stored: Some(chunk.summary()), loaded: None, is_dirty: false };
        }
    }
}

impl Chunk {
    fn new(references: VecDeque<Reference>) -> Self {
        Self { stored: None, loaded: Some(references), is_dirty: true }
    }

    /// Whether an id at or above its key goes into it, rather than into a new chunk.
    #[inline]
    fn should_take(&self, id: MessageId) -> bool {
        match (&self.loaded, self.stored) {
            (Some(references), _) => {
                references.len() < CHUNK_COPIES || references.back().is_some_and(|last| id <= last.id)
            }
            (None, stored) => stored.is_some_and(|summary| summary.len < REOPEN_BELOW || id <= summary.last),
        }
    }

    fn summary(&self) -> Summary {
        let Some(references) = &self.loaded else {
            return self.stored.expect("a chunk is in memory or in the index");
        };
        let waiting = || references.iter().filter(|reference| reference.copy.flight.is_none());
        Summary {
            len: references.len() as u32,
            in_flight: (references.len() - waiting().count()) as u32,
            bytes: weigh(references),
            last: references.back().map_or(MessageId::NONE, |last| last.id),
            next_expiry: waiting().filter_map(|reference| reference.expires).min().unwrap_or(Time::NEVER),
        }
    }

    #[inline]
    fn load(&mut self, owner: u64, key: MessageId, loader: &mut Loader) -> Outcome<&mut VecDeque<Reference>> {
        if self.loaded.is_none() {
            let row: Option<VecDeque<_>> = loader.index.get(index::CHUNKS, owner, &key.0.to_be_bytes())?;
            let references = row.ok_or_else(|| index::corrupted("a chunk is missing"))?;
            loader.loaded += references.len();
            self.loaded = Some(references);
        }
        Ok(self.loaded.get_or_insert_default())
    }
}

fn weigh(references: &VecDeque<Reference>) -> u64 {
    references.iter().map(Reference::charge).sum()
}

/// Nearly every copy is added at the back, marked as sent there, and removed from the front.
#[inline]
fn find(references: &VecDeque<Reference>, id: MessageId) -> Result<usize, usize> {
    match (references.front(), references.back()) {
        (Some(first), _) if first.id == id => Ok(0),
        (_, Some(last)) if last.id < id => Err(references.len()),
        (_, Some(last)) if last.id == id => Ok(references.len() - 1),
        _ => references.binary_search_by_key(&id, |reference| reference.id),
    }
}
