//! The index: what is live in the log, and where. It is the result of applying every entry in order.
//!
//! State records and copies are grouped by [`Namespace`]: the queue or broker that they belong to. The index
//! holds pointers into the log, never values. It is saved by checkpoints, and can always be rebuilt from the
//! log.
//!
//! `apply.rs` changes it, `query.rs` serves read requests from it, and `checkpoint.rs` saves it to the
//! [`IndexFile`] and loads it from there.

mod apply;
mod checkpoint;
mod copies;
mod file;
mod live;
mod loader;
mod namespace;
mod query;
mod sizes;

use std::ops::ControlFlow;
use std::sync::Arc;

use self::namespace::Namespaces;
use weirmq_engine::journal::MessageId;
use weirmq_engine::{BrokerId, QueueId, StoredSize};

pub(crate) use self::apply::ApplyProgress;
pub(crate) use self::checkpoint::SaveOutcome;
use self::checkpoint::UnsavedChanges;
use self::copies::{Access, CopyList, CopyRef};
pub(crate) use self::copies::{ChunkAction, ChunkSummary};
pub(crate) use self::file::{Checkpoint, CheckpointMeta, IndexFile};
use self::live::LiveBytes;
use self::loader::ChunkLoader;
use self::namespace::state_record_live_bytes;
pub(crate) use self::namespace::{Namespace, NamespaceId};
pub(crate) use self::query::{QueryResult, run_query};
use self::sizes::SizeChanges;
use crate::error::Error;
use crate::log::ValuePointer;

/// The most state records and copies that [`Index::state_records_if_few`] searches through.
const MAX_SEARCHED_ITEMS: u64 = 65_536;
/// The most live bytes that it returns.
const MAX_FOUND_BYTES: u64 = 512 << 10;

pub(crate) struct LiveStateRecord<'a> {
    pub namespace: NamespaceId,
    pub broker: BrokerId,
    pub key: &'a [u8],
    pub pointer: ValuePointer,
}

pub(crate) struct Index {
    namespaces: Namespaces,
    /// The index in `namespaces` of the last queue that was looked up. Entries for one queue often come in a row.
    last_queue: usize,
    /// The highest queue or message id in the log. The engine carries on above it after a restart.
    highest_id: u64,
    /// During replay, a copy may come before its queue's header, because compaction moves headers forward.
    is_replaying: bool,
    live: LiveBytes,
    loader: ChunkLoader,
    unsaved: UnsavedChanges,
    sizes: SizeChanges,
    /// Queues that have ended, and whose copies are yet to be purged.
    ended: Vec<NamespaceId>,
    /// Queues with short chunks to join.
    fragmented: Vec<NamespaceId>,
}

impl Index {
    /// An empty index, ready for replay. Call [`Self::finish_replay`] once the whole log has been applied.
    pub fn new(file: Arc<IndexFile>) -> Self {
        Self {
            namespaces: Namespaces::default(),
            last_queue: 0,
            highest_id: 0,
            is_replaying: true,
            live: LiveBytes::default(),
            loader: ChunkLoader::new(file),
            unsaved: UnsavedChanges::default(),
            sizes: SizeChanges::default(),
            ended: Vec::new(),
            fragmented: Vec::new(),
        }
    }

    /// Ends each queue whose header never came, and returns how many copies those queues had.
    pub fn finish_replay(&mut self) -> u64 {
        let orphans: Vec<_> = self
            .namespaces()
            .filter(|(id, namespace)| id.queue().is_some() && !namespace.is_open())
            .map(|(id, namespace)| (id, namespace.copies.len()))
            .collect();
        let mut orphaned_copies = 0;
        for (id, copies) in orphans {
            orphaned_copies += copies;
            self.end_queue(id);
        }
        self.is_replaying = false;
        orphaned_copies
    }

    pub fn highest_id(&self) -> u64 {
        self.highest_id
    }

    pub fn namespace(&self, id: NamespaceId) -> Option<&Namespace> {
        self.namespaces.get(&id)
    }

    pub fn namespaces(&self) -> impl Iterator<Item = (NamespaceId, &Namespace)> {
        self.namespaces.iter().map(|(&id, namespace)| (id, namespace))
    }

    pub fn live_bytes(&self) -> u64 {
        self.live.total()
    }

    pub fn live_bytes_in(&self, segment: u32) -> u64 {
        self.live.by_segment().get(&segment).copied().unwrap_or(0)
    }

    /// The live state records in a segment, if nothing else is live there and they can be found quickly.
    pub fn state_records_if_few(&self, segment: u32) -> Option<Vec<LiveStateRecord<'_>>> {
        let live_bytes = self.live_bytes_in(segment);
        if self.live.items() > MAX_SEARCHED_ITEMS || live_bytes > MAX_FOUND_BYTES {
            return None;
        }
        let mut found = Vec::new();
        let mut found_bytes = 0;
        for (id, namespace) in self.namespaces() {
            for (key, pointer) in
                namespace.state_records().filter(|(_, pointer)| pointer.at.segment == segment)
            {
                found.push(LiveStateRecord { namespace: id, broker: namespace.broker()?, key, pointer });
                found_bytes += u64::from(state_record_live_bytes(key, pointer));
            }
        }
        (found_bytes == live_bytes).then_some(found)
    }

    pub fn has_live_bytes_before(&self, segment: u32) -> bool {
        self.live.by_segment().range(..segment).any(|(_, &bytes)| bytes > 0)
    }

    pub fn forget_segments_before(&mut self, first: u32) {
        self.live.forget_segments_before(first);
    }

    /// A running count of the work spent on reading chunks from the file, about one unit for each copy.
    /// Callers charge its increase to their work budget.
    pub fn read_work(&self) -> usize {
        self.loader.read_work()
    }

    /// The size of each queue and broker that may have changed since the last call.
    pub fn take_sizes(&mut self) -> impl Iterator<Item = StoredSize> {
        self.sizes.take(&mut self.namespaces)
    }

    /// Makes the next [`Self::take_sizes`] a full report.
    pub fn mark_all_resized(&mut self) {
        self.sizes.mark_all_resized(&mut self.namespaces);
    }

    pub fn state_record(&self, namespace: NamespaceId, key: &[u8]) -> Option<ValuePointer> {
        self.namespaces.get(&namespace)?.state_record(key)
    }

    /// Looks up an open queue's copy of a message.
    #[inline]
    pub fn find_copy(&mut self, queue: QueueId, id: MessageId) -> Result<Option<&CopyRef>, Error> {
        let Some((namespace, copies, loader)) = self.copies_of(queue) else { return Ok(None) };
        Ok(copies.get(namespace, id, Access::Read, loader)?.map(|found| &*found))
    }

    /// See [`CopyList::visit`].
    pub fn visit(
        &mut self,
        queue: QueueId,
        first: MessageId,
        choose: impl FnMut(&ChunkSummary) -> ChunkAction,
        each: impl FnMut(&CopyRef) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let Some((namespace, copies, loader)) = self.copies_of(queue) else { return Ok(()) };
        copies.visit(namespace, first, loader, choose, each)
    }

    /// Purges one chunk of a queue that has ended. Returns `false` if nothing is left to purge.
    pub fn purge_ended(&mut self) -> Result<bool, Error> {
        let Some(&id) = self.ended.last() else { return Ok(false) };
        match self.namespaces.get_mut(&id).filter(|namespace| !namespace.is_open()) {
            Some(namespace) if !namespace.copies.is_empty() => {
                for copy_ref in namespace.copies.pop_chunk(id, &mut self.loader)? {
                    self.live.remove(copy_ref.pointer, copy_ref.live_bytes);
                }
            }
            Some(_) => {
                self.namespaces.swap_remove(&id);
                self.ended.pop();
            }
            // Replay has put the queue's header back for now: the checkpoint was taken partway through a
            // record, which is being applied again.
            None => {
                self.ended.pop();
            }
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

    /// A queue's copies, for reading or changing. `None` if the queue is not open, as when a message is
    /// published to it just after it has ended.
    #[inline]
    fn copies_of(&mut self, queue: QueueId) -> Option<(NamespaceId, &mut CopyList, &mut ChunkLoader)> {
        let id = NamespaceId::of_queue(queue);
        if self.namespaces.get_index(self.last_queue).is_none_or(|(&last, _)| last != id) {
            self.last_queue = self.namespaces.get_index_of(&id)?;
        }
        let namespace = &mut self.namespaces[self.last_queue];
        if !namespace.is_open() && !self.is_replaying {
            return None;
        }
        self.unsaved.touch(id, namespace);
        self.sizes.mark_resized(id, namespace);
        Some((id, &mut namespace.copies, &mut self.loader))
    }
}
