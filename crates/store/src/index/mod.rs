//! What is live in the log, and where: the outcome of applying every entry in order.

mod apply;
mod checkpoint;
mod copies;
mod file;
mod namespace;

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use hashbrown::HashMap;
use weirmq_engine::journal::MessageId;
use weirmq_engine::{QueueId, StoredSize};

pub(crate) use self::apply::ApplyProgress;
use self::copies::{ChunkLoader, CopyList};
pub(crate) use self::copies::{ChunkSummary, CopyRef};
pub(crate) use self::file::{Checkpoint, CheckpointMeta, IndexFile, corrupted};
use self::namespace::state_record_live_bytes;
pub(crate) use self::namespace::{Namespace, NamespaceId};
use crate::error::Error;
use crate::log::ValuePointer;

/// At least what an entry takes besides its value, when the cleaner writes it again. If live bytes
/// were underestimated, the cleaner would look for dead ones that are not there.
pub(crate) const ENTRY_OVERHEAD_BYTES: u32 = 40;

/// The most items that [`Index::state_records_if_few`] looks through, and the most bytes that it gives.
const MAX_SEARCHED_ITEMS: u64 = 65_536;
const MAX_FOUND_BYTES: u64 = 512 << 10;

pub(crate) struct LiveStateRecord<'a> {
    pub namespace: NamespaceId,
    pub broker: weirmq_engine::BrokerId,
    pub key: &'a [u8],
    pub pointer: ValuePointer,
}

pub(crate) struct Index {
    pub namespaces: HashMap<NamespaceId, Namespace>,
    pub highest_id: u64,
    /// Entries may come before the header of their queue, which cleaning has moved forward.
    pub is_replaying: bool,
    live: LiveBytes,
    loader: ChunkLoader,
    /// Queues that have ended and still have copies to let go of.
    ended: Vec<NamespaceId>,
    /// Queues with short chunks to join.
    fragmented: Vec<NamespaceId>,
    /// Owners with changed facts, or with chunks in memory.
    touched: Vec<NamespaceId>,
    /// Facts that are gone, and still in the index.
    removed_state_records: Vec<(NamespaceId, Box<[u8]>)>,
    /// About what the changed and removed facts take in a checkpoint.
    state_record_bytes: usize,
    /// [`Self::index_reads`] when unchanged chunks were last freed.
    reads_at_unload: usize,
    /// Owners whose size the engine has yet to hear of.
    resized: Vec<NamespaceId>,
    /// The same, for queues that have ended.
    ended_sizes: Vec<StoredSize>,
}

/// The bytes that the log would need for what is live, by the segment that now holds it.
#[derive(Default)]
struct LiveBytes {
    by_segment: BTreeMap<u32, u64>,
    total: u64,
    /// Facts and references.
    items: u64,
}

impl LiveBytes {
    #[inline]
    fn add(&mut self, pointer: ValuePointer, live_bytes: u32) {
        *self.by_segment.entry(pointer.at.segment).or_default() += u64::from(live_bytes);
        self.total += u64::from(live_bytes);
        self.items += 1;
    }

    #[inline]
    fn remove(&mut self, pointer: ValuePointer, live_bytes: u32) {
        self.items -= 1;
        // The copies of a queue that has ended do not keep a segment from being dropped.
        if let Some(bytes) = self.by_segment.get_mut(&pointer.at.segment) {
            *bytes -= u64::from(live_bytes);
            self.total -= u64::from(live_bytes);
        }
    }
}

impl Index {
    pub fn new(index_file: Arc<IndexFile>) -> Self {
        Self {
            namespaces: HashMap::new(),
            highest_id: 0,
            is_replaying: true,
            live: LiveBytes::default(),
            loader: ChunkLoader {
                index_file,
                unwritten: None,
                loaded_bytes: 0,
                reads: 0,
                removed: Vec::new(),
            },
            ended: Vec::new(),
            fragmented: Vec::new(),
            touched: Vec::new(),
            removed_state_records: Vec::new(),
            state_record_bytes: 0,
            reads_at_unload: 0,
            resized: Vec::new(),
            ended_sizes: Vec::new(),
        }
    }

    pub fn live_bytes(&self) -> u64 {
        self.live.total
    }

    pub fn live_bytes_in(&self, segment: u32) -> u64 {
        self.live.by_segment.get(&segment).copied().unwrap_or(0)
    }

    /// The live facts in a segment, if nothing else is live there and they can be found quickly.
    pub fn state_records_if_few(&self, segment: u32) -> Option<Vec<LiveStateRecord<'_>>> {
        let live_bytes = self.live_bytes_in(segment);
        if self.live.items > MAX_SEARCHED_ITEMS || live_bytes > MAX_FOUND_BYTES {
            return None;
        }
        let mut state_records = Vec::new();
        for (&namespace, own) in &self.namespaces {
            for (key, pointer) in own.state_records().filter(|(_, pointer)| pointer.at.segment == segment) {
                state_records.push(LiveStateRecord { namespace, broker: own.broker?, key, pointer });
            }
        }
        let weights = state_records
            .iter()
            .map(|state_record| u64::from(state_record_live_bytes(state_record.key, state_record.pointer)));
        (weights.sum::<u64>() == live_bytes).then_some(state_records)
    }

    pub fn has_live_bytes_before(&self, segment: u32) -> bool {
        self.live.by_segment.range(..segment).any(|(_, &bytes)| bytes > 0)
    }

    pub fn forget_segments_before(&mut self, first: u32) {
        self.live.total -=
            self.live.by_segment.extract_if(..first, |_, _| true).map(|(_, bytes)| bytes).sum::<u64>();
    }

    /// Goes up with the work of reading chunks from the index, by about one for each reference.
    pub fn index_reads(&self) -> usize {
        self.loader.reads
    }

    /// The size of each owner that may have changed since the last call.
    pub fn take_sizes(&mut self) -> impl Iterator<Item = StoredSize> {
        let open = self.resized.drain(..).filter_map(|id| {
            let namespace = self.namespaces.get_mut(&id)?;
            namespace.is_resized = false;
            let (queue, bytes, memory) = (id.queue(), namespace.bytes(), namespace.memory() as u64);
            let broker = namespace.broker.filter(|_| namespace.is_open || queue.is_none())?;
            Some(StoredSize {
                broker,
                queue: queue.unwrap_or(QueueId::NONE),
                bytes,
                queued: namespace.copies.bytes,
                memory,
            })
        });
        self.ended_sizes.drain(..).chain(open)
    }

    /// Has [`Self::take_sizes`] give every owner, and no queue that has ended.
    pub fn mark_all_resized(&mut self) {
        self.ended_sizes = Vec::new();
        self.resized = self.namespaces.keys().copied().collect();
        self.namespaces.values_mut().for_each(|namespace| namespace.is_resized = true);
    }

    pub fn state_record(&self, namespace: NamespaceId, key: &[u8]) -> Option<ValuePointer> {
        self.namespaces.get(&namespace)?.state_record(key)
    }

    /// An open queue's reference to a message.
    #[inline]
    pub fn reference(&mut self, queue: QueueId, id: MessageId) -> Result<Option<&CopyRef>, Error> {
        let Some((namespace, copies, loader)) = self.copies_of(queue) else { return Ok(None) };
        Ok(copies.get(namespace, id, false, loader)?.map(|reference| &*reference))
    }

    /// See [`CopyList::visit`].
    pub fn visit(
        &mut self,
        queue: QueueId,
        first: MessageId,
        wanted: impl FnMut(&ChunkSummary) -> ControlFlow<(), bool>,
        each: impl FnMut(&CopyRef) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let Some((namespace, copies, loader)) = self.copies_of(queue) else { return Ok(()) };
        copies.visit(namespace, first, loader, wanted, each)
    }

    /// Lets go of one chunk of a queue that has ended. Returns `false` if there is no such queue.
    pub fn purge_ended(&mut self) -> Result<bool, Error> {
        let Some(&id) = self.ended.last() else { return Ok(false) };
        match self.namespaces.get_mut(&id).filter(|namespace| !namespace.is_open) {
            Some(namespace) if !namespace.copies.is_empty() => {
                for reference in namespace.copies.pop_chunk(id.0, &mut self.loader)? {
                    self.live.remove(reference.pointer, reference.live_bytes);
                }
            }
            Some(_) => {
                self.namespaces.remove(&id);
                self.ended.pop();
            }
            // A record that was applied in part before a checkpoint has put its header back for a moment.
            None => drop(self.ended.pop()),
        }
        if self.ended.is_empty() && self.namespaces.len() * 8 < self.namespaces.capacity() {
            self.namespaces.shrink_to(self.namespaces.len() * 2);
        }
        Ok(true)
    }

    /// Joins the short chunks of one queue. Returns `false` if no queue needs that.
    pub fn defragment(&mut self) -> Result<bool, Error> {
        let Some(queue) = self.fragmented.pop().and_then(NamespaceId::queue) else { return Ok(false) };
        if let Some((namespace, copies, loader)) = self.copies_of(queue) {
            copies.join_short_chunks(namespace, loader)?;
        }
        Ok(true)
    }

    /// A publisher can name a queue just after it has ended. Such a queue has no copies to offer.
    #[inline]
    fn copies_of(&mut self, queue: QueueId) -> Option<(u64, &mut CopyList, &mut ChunkLoader)> {
        let id = NamespaceId::of_queue(queue);
        let namespace =
            self.namespaces.get_mut(&id).filter(|namespace| namespace.is_open || self.is_replaying)?;
        list(id, &mut namespace.is_touched, &mut self.touched);
        list(id, &mut namespace.is_resized, &mut self.resized);
        Some((id.0, &mut namespace.copies, &mut self.loader))
    }
}

/// Adds an owner to a list, unless its flag for that list says that it is there.
#[inline]
pub(crate) fn list(id: NamespaceId, is_listed: &mut bool, list: &mut Vec<NamespaceId>) {
    if !std::mem::replace(is_listed, true) {
        list.push(id);
    }
}
