//! What each kind of entry does to the index.

use weirmq_engine::journal::{Entries, Entry, MessageId, StoredCopy, retained_key};
use weirmq_engine::{BrokerId, QueueId, Time};

use super::Index;
use super::copies::{Access, CopyRef};
use super::live::ENTRY_OVERHEAD_BYTES;
use super::namespace::{NamespaceId, StateRecordRef, state_record_live_bytes};
use crate::error::Error;
use crate::log::{Position, ValuePointer};

/// A unit of work is an entry, a copy, or a checksum over this many bytes.
const BYTES_PER_UNIT: usize = 1024;

/// How far the entries of a record have been applied.
#[derive(Default)]
pub(crate) struct ApplyProgress {
    offset: usize,
    /// Set if the entry at `offset` is a message, and only some of its copies have been added.
    message: Option<PartialMessage>,
}

struct PartialMessage {
    pointer: ValuePointer,
    /// Each copy's share of the message's size.
    live_bytes: u32,
    /// How far its encoded copies have been read.
    copies_offset: usize,
}

impl Index {
    /// Continues to apply a record's entries, which start at `at` in the log, until `budget` is used up.
    /// Returns `true` once all have been applied.
    pub fn apply(
        &mut self,
        entries: &[u8],
        at: Position,
        progress: &mut ApplyProgress,
        budget: &mut usize,
    ) -> Result<bool, Error> {
        let pointer = |value: &[u8]| ValuePointer::new(at.of(value, entries), value);
        let mut rest = Entries(&entries[progress.offset..]);
        while *budget > 0 {
            let Some(entry) = rest.next() else { break };
            let work_before = self.loader.read_work();
            match entry? {
                (Entry::Message { broker, id, is_retained, copies }, Some((body, bytes))) => {
                    let mut message = match progress.message.take() {
                        Some(message) => message,
                        None => PartialMessage::new(pointer(bytes), copies)?,
                    };
                    if !self.add_copies(id, body.expires, copies, &mut message, budget)? {
                        progress.message = Some(message);
                        return Ok(false);
                    }
                    if is_retained {
                        self.put(broker, QueueId::NONE, &retained_key(body.topic), message.pointer);
                    }
                }
                (Entry::Message { .. }, None) => unreachable!("a message is read with its body"),
                (Entry::Sent { queue, id, flight }, _) => {
                    if let Some((namespace, copies, loader)) = self.copies_of(queue)
                        && let Some(copy_ref) = copies.get(namespace, id, Access::Write, loader)?
                    {
                        copy_ref.copy.flight = Some(flight);
                    }
                }
                (Entry::Put { broker, queue, key, value }, _) => self.put(broker, queue, key, pointer(value)),
                (deletion, _) => self.apply_deletion(&deletion)?,
            }
            let offset = entries.len() - rest.0.len();
            let work =
                1 + (offset - progress.offset) / BYTES_PER_UNIT + self.loader.read_work() - work_before;
            *budget = budget.saturating_sub(work);
            progress.offset = offset;
        }
        Ok(progress.offset == entries.len())
    }

    /// Applies a `Done`, `Delete` or `End` entry, and ignores the others. Applying a deletion twice is
    /// harmless.
    #[inline]
    pub fn apply_deletion(&mut self, entry: &Entry) -> Result<(), Error> {
        match *entry {
            Entry::Done { queue, id } => return self.remove_copy(queue, id),
            Entry::Delete { broker, queue, key } => self.delete(NamespaceId::new(broker, queue), key),
            Entry::End { queue } => self.end_queue(NamespaceId::of_queue(queue)),
            Entry::Message { .. } | Entry::Sent { .. } | Entry::Put { .. } => {}
        }
        Ok(())
    }

    /// Deletes a queue's state records. Its copies are left to [`Self::purge_ended`], as there may be
    /// millions.
    pub(super) fn end_queue(&mut self, id: NamespaceId) {
        let Some(namespace) = self.namespaces.get_mut(&id) else { return };
        if !self.is_replaying
            && let Some(broker) = namespace.broker()
            && let Some(queue) = id.queue()
        {
            self.sizes.mark_ended(broker, queue);
        }
        // Chunks that are in memory must be saved if a checkpoint comes before they have been purged.
        self.unsaved.touch(id, namespace);
        for (key, state_record) in namespace.close() {
            self.forget_state_record(id, key, state_record);
        }
        self.ended.push(id);
    }

    /// Adds a message's remaining copies to their queues. Returns `false` if the budget runs out first.
    #[inline]
    fn add_copies(
        &mut self,
        id: MessageId,
        expires: Option<Time>,
        copies: &[u8],
        message: &mut PartialMessage,
        budget: &mut usize,
    ) -> Result<bool, Error> {
        self.highest_id = self.highest_id.max(id.0);
        let PartialMessage { pointer, live_bytes, .. } = *message;
        while message.copies_offset < copies.len() {
            if *budget == 0 {
                return Ok(false);
            }
            let (copy, rest) = StoredCopy::split_first(&copies[message.copies_offset..])?;
            let work_before = self.loader.read_work();
            if self.is_replaying {
                self.highest_id = self.highest_id.max(copy.queue.0);
                self.namespaces.entry(NamespaceId::of_queue(copy.queue)).or_default();
            }
            if let Some((namespace, list, loader)) = self.copies_of(copy.queue) {
                let new = CopyRef { id, pointer, live_bytes, expires, copy };
                // A copy that exists already has been moved by the compactor, or is being replayed.
                if let Some(old) = list.insert(namespace, new, loader)? {
                    self.live.remove(old.pointer, old.live_bytes);
                }
                self.live.add(pointer, live_bytes);
            }
            message.copies_offset = copies.len() - rest.len();
            *budget = budget.saturating_sub(1 + self.loader.read_work() - work_before);
        }
        Ok(true)
    }

    #[inline]
    fn remove_copy(&mut self, queue: QueueId, id: MessageId) -> Result<(), Error> {
        let Some((namespace, copies, loader)) = self.copies_of(queue) else { return Ok(()) };
        if let Some(old) = copies.remove(namespace, id, loader)? {
            self.live.remove(old.pointer, old.live_bytes);
        }
        Ok(())
    }

    fn put(&mut self, broker: BrokerId, queue: QueueId, key: &[u8], pointer: ValuePointer) {
        self.highest_id = self.highest_id.max(queue.0);
        let id = NamespaceId::new(broker, queue);
        let namespace = self.namespaces.entry(id).or_default();
        self.unsaved.touch(id, namespace);
        self.sizes.mark_resized(id, namespace);
        self.live.add(pointer, state_record_live_bytes(key, pointer));
        let new = StateRecordRef { pointer, is_in_file: false, is_dirty: true };
        let old = namespace.set_state_record(broker, key, new);
        if let Some(old) = old {
            self.live.remove(old.pointer, state_record_live_bytes(key, old.pointer));
        }
        if old.is_none_or(|old| !old.is_dirty) {
            self.unsaved.add_state_record(key);
        }
    }

    fn delete(&mut self, id: NamespaceId, key: &[u8]) {
        let Some(namespace) = self.namespaces.get_mut(&id) else { return };
        if let Some((key, state_record)) = namespace.remove_state_record(key) {
            self.sizes.mark_resized(id, namespace);
            self.forget_state_record(id, key, state_record);
        }
    }

    fn forget_state_record(&mut self, id: NamespaceId, key: Box<[u8]>, state_record: StateRecordRef) {
        self.live.remove(state_record.pointer, state_record_live_bytes(&key, state_record.pointer));
        self.unsaved.remove_state_record(id, key, state_record);
    }
}

impl PartialMessage {
    #[inline]
    fn new(pointer: ValuePointer, copies: &[u8]) -> Result<Self, Error> {
        let count = StoredCopy::all(copies).try_fold(0u32, |count, copy| copy.map(|_| count + 1))?;
        let live_bytes = ENTRY_OVERHEAD_BYTES + (pointer.length + copies.len() as u32).div_ceil(count.max(1));
        Ok(Self { pointer, live_bytes, copies_offset: 0 })
    }
}
