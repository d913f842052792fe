//! What each kind of entry does to the state.

use weirmq_engine::journal::{Entries, Entry, MessageId, StoredCopy, retained_key};
use weirmq_engine::{BrokerId, QueueId, StoredSize, Time};

use super::copies::CopyRef;
use super::namespace::{NamespaceId, StateRecordRef, state_record_live_bytes};
use super::{ENTRY_OVERHEAD_BYTES, Index, list};
use crate::error::Error;
use crate::log::{Position, ValuePointer};

/// What a fact's row takes in a checkpoint besides its key.
const STATE_RECORD_ROW_BYTES: usize = 64;
/// A unit of work is an entry, a copy, or a checksum over this many bytes.
const BYTES_PER_UNIT: usize = 1024;

/// How far the entries of a record have been applied.
#[derive(Default)]
pub(crate) struct ApplyProgress {
    offset: usize,
    /// Of the entry at `offset`, if only some of its copies have been added.
    message: Option<PartialMessage>,
}

struct PartialMessage {
    pointer: ValuePointer,
    live_bytes: u32,
    /// The bytes of its copies that have been added.
    done: usize,
}

impl Index {
    /// Applies more of a record's entries, which are at this position, taking the work done from `budget`.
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
            let reads = self.loader.reads;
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
                        && let Some(reference) = copies.get(namespace, id, true, loader)?
                    {
                        reference.copy.flight = Some(flight);
                    }
                }
                (Entry::Put { broker, queue, key, value }, _) => self.put(broker, queue, key, pointer(value)),
                (deletion, _) => self.apply_deletion(&deletion)?,
            }
            let offset = entries.len() - rest.0.len();
            let work = 1 + (offset - progress.offset) / BYTES_PER_UNIT + self.loader.reads - reads;
            *budget = budget.saturating_sub(work);
            progress.offset = offset;
        }
        Ok(progress.offset == entries.len())
    }

    /// Does nothing for any other kind of entry. A deletion may be applied more than once.
    #[inline]
    pub fn apply_deletion(&mut self, entry: &Entry) -> Result<(), Error> {
        match *entry {
            Entry::Done { queue, id } => return self.remove_copy(queue, id),
            Entry::Delete { broker, queue, key } => self.delete(NamespaceId::new(broker, queue), key),
            Entry::End { queue } => self.end(NamespaceId::of_queue(queue)),
            Entry::Message { .. } | Entry::Sent { .. } | Entry::Put { .. } => {}
        }
        Ok(())
    }

    /// Deletes a queue's facts. Its copies are left to [`Self::purge_ended`], as there may be millions.
    pub fn end(&mut self, id: NamespaceId) {
        let Some(namespace) = self.namespaces.get_mut(&id) else { return };
        namespace.is_open = false;
        if let Some((broker, queue)) = namespace.broker.zip(id.queue()).filter(|_| !self.is_replaying) {
            self.ended_sizes.push(StoredSize { broker, queue, bytes: 0, queued: 0, memory: 0 });
        }
        // Chunks that are in memory must be saved if a checkpoint comes before they have been reaped.
        list(id, &mut namespace.is_touched, &mut self.touched);
        namespace
            .take_state_records()
            .for_each(|(key, state_record)| self.forget_state_record(id, key, state_record));
        self.ended.push(id);
    }

    /// Returns `false` if the budget ends first.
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
        while message.done < copies.len() {
            if *budget == 0 {
                return Ok(false);
            }
            let (copy, rest) = StoredCopy::split_first(&copies[message.done..])?;
            let reads = self.loader.reads;
            if self.is_replaying {
                self.highest_id = self.highest_id.max(copy.queue.0);
                self.namespaces.entry(NamespaceId::of_queue(copy.queue)).or_default();
            }
            if let Some((namespace, queue, loader)) = self.copies_of(copy.queue) {
                if let Some(old) =
                    queue.insert(namespace, CopyRef { id, pointer, live_bytes, expires, copy }, loader)?
                {
                    self.live.remove(old.pointer, old.live_bytes);
                }
                self.live.add(pointer, live_bytes);
            }
            message.done = copies.len() - rest.len();
            *budget = budget.saturating_sub(1 + self.loader.reads - reads);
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
        list(id, &mut namespace.is_touched, &mut self.touched);
        list(id, &mut namespace.is_resized, &mut self.resized);
        self.live.add(pointer, state_record_live_bytes(key, pointer));
        let old = namespace.set_state_record(
            broker,
            key,
            StateRecordRef { pointer, is_in_index: false, is_dirty: true },
        );
        if let Some(old) = old {
            self.live.remove(old.pointer, state_record_live_bytes(key, old.pointer));
        }
        if old.is_none_or(|old| !old.is_dirty) {
            self.state_record_bytes += STATE_RECORD_ROW_BYTES + key.len();
        }
    }

    fn delete(&mut self, id: NamespaceId, key: &[u8]) {
        let Some(namespace) = self.namespaces.get_mut(&id) else { return };
        if let Some((key, state_record)) = namespace.remove_state_record(key) {
            list(id, &mut namespace.is_resized, &mut self.resized);
            self.forget_state_record(id, key, state_record);
        }
    }

    fn forget_state_record(&mut self, id: NamespaceId, key: Box<[u8]>, state_record: StateRecordRef) {
        self.live.remove(state_record.pointer, state_record_live_bytes(&key, state_record.pointer));
        if state_record.is_dirty {
            self.state_record_bytes -= STATE_RECORD_ROW_BYTES + key.len();
        }
        if state_record.is_in_index {
            self.state_record_bytes += STATE_RECORD_ROW_BYTES + key.len();
            self.removed_state_records.push((id, key));
        }
    }
}

impl PartialMessage {
    #[inline]
    fn new(pointer: ValuePointer, copies: &[u8]) -> Result<Self, Error> {
        let count = StoredCopy::all(copies).try_fold(0u32, |count, copy| copy.map(|_| count + 1))?;
        let live_bytes = ENTRY_OVERHEAD_BYTES + (pointer.length + copies.len() as u32).div_ceil(count.max(1));
        Ok(Self { pointer, live_bytes, done: 0 })
    }
}
