//! What each kind of entry does to the state.

use weirmq_engine::journal::{Entries, Entry, MessageId, StoredCopy, retained_key};
use weirmq_engine::{BrokerId, QueueId, StoredSize, Time};

use super::copies::Reference;
use super::namespace::{Fact, OwnerId, fact_weight};
use super::{OVERHEAD_BYTES, State, list};
use crate::error::Error;
use crate::log::{Place, Position};

/// What a fact's row takes in a checkpoint besides its key.
const FACT_ROW_BYTES: usize = 64;
/// A unit of work is an entry, a copy, or a checksum over this many bytes.
const BYTES_PER_UNIT: usize = 1024;

/// How far the entries of a record have been applied.
#[derive(Default)]
pub(crate) struct Progress {
    offset: usize,
    /// Of the entry at `offset`, if only some of its copies have been added.
    message: Option<PartialMessage>,
}

struct PartialMessage {
    place: Place,
    weight: u32,
    /// The bytes of its copies that have been added.
    done: usize,
}

impl State {
    /// Applies more of a record's entries, which are at this position, taking the work done from `budget`.
    /// Returns `true` once all have been applied.
    pub fn apply(
        &mut self,
        entries: &[u8],
        at: Position,
        progress: &mut Progress,
        budget: &mut usize,
    ) -> Result<bool, Error> {
        let place = |value: &[u8]| Place::new(at.of(value, entries), value);
        let mut rest = Entries(&entries[progress.offset..]);
        while *budget > 0 {
            let Some(entry) = rest.next() else { break };
            let reads = self.loader.reads;
            match entry? {
                (Entry::Message { broker, id, is_retained, copies }, Some((body, bytes))) => {
                    let mut message = match progress.message.take() {
                        Some(message) => message,
                        None => PartialMessage::new(place(bytes), copies)?,
                    };
                    if !self.add_copies(id, body.expires, copies, &mut message, budget)? {
                        progress.message = Some(message);
                        return Ok(false);
                    }
                    if is_retained {
                        self.put(broker, QueueId::NONE, &retained_key(body.topic), message.place);
                    }
                }
                (Entry::Message { .. }, None) => unreachable!("a message is read with its body"),
                (Entry::Sent { queue, id, flight }, _) => {
                    if let Some((owner, copies, loader)) = self.copies_of(queue)
                        && let Some(reference) = copies.get(owner, id, true, loader)?
                    {
                        reference.copy.flight = Some(flight);
                    }
                }
                (Entry::Put { broker, queue, key, value }, _) => self.put(broker, queue, key, place(value)),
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
            Entry::Delete { broker, queue, key } => self.delete(OwnerId::new(broker, queue), key),
            Entry::End { queue } => self.end(OwnerId::of_queue(queue)),
            Entry::Message { .. } | Entry::Sent { .. } | Entry::Put { .. } => {}
        }
        Ok(())
    }

    /// Deletes a queue's facts. Its copies are left to [`Self::reap`], as there may be millions.
    pub fn end(&mut self, id: OwnerId) {
        let Some(owner) = self.owners.get_mut(&id) else { return };
        owner.is_open = false;
        if let Some((broker, queue)) = owner.broker.zip(id.queue()).filter(|_| !self.is_replaying) {
            self.ended_sizes.push(StoredSize { broker, queue, bytes: 0, queued: 0, memory: 0 });
        }
        // Chunks that are in memory must be saved if a checkpoint comes before they have been reaped.
        list(id, &mut owner.is_touched, &mut self.touched);
        owner.take_facts().for_each(|(key, fact)| self.forget_fact(id, key, fact));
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
        let PartialMessage { place, weight, .. } = *message;
        while message.done < copies.len() {
            if *budget == 0 {
                return Ok(false);
            }
            let (copy, rest) = StoredCopy::split_first(&copies[message.done..])?;
            let reads = self.loader.reads;
            if self.is_replaying {
                self.highest_id = self.highest_id.max(copy.queue.0);
                self.owners.entry(OwnerId::of_queue(copy.queue)).or_default();
            }
            if let Some((owner, queue, loader)) = self.copies_of(copy.queue) {
                if let Some(old) =
                    queue.insert(owner, Reference { id, place, weight, expires, copy }, loader)?
                {
                    self.live.remove(old.place, old.weight);
                }
                self.live.add(place, weight);
            }
            message.done = copies.len() - rest.len();
            *budget = budget.saturating_sub(1 + self.loader.reads - reads);
        }
        Ok(true)
    }

    #[inline]
    fn remove_copy(&mut self, queue: QueueId, id: MessageId) -> Result<(), Error> {
        let Some((owner, copies, loader)) = self.copies_of(queue) else { return Ok(()) };
        if let Some(old) = copies.remove(owner, id, loader)? {
            self.live.remove(old.place, old.weight);
        }
        Ok(())
    }

    fn put(&mut self, broker: BrokerId, queue: QueueId, key: &[u8], place: Place) {
        self.highest_id = self.highest_id.max(queue.0);
        let id = OwnerId::new(broker, queue);
        let owner = self.owners.entry(id).or_default();
        list(id, &mut owner.is_touched, &mut self.touched);
        list(id, &mut owner.is_resized, &mut self.resized);
        self.live.add(place, fact_weight(key, place));
        let old = owner.set_fact(broker, key, Fact { place, is_in_index: false, is_dirty: true });
        if let Some(old) = old {
            self.live.remove(old.place, fact_weight(key, old.place));
        }
        if old.is_none_or(|old| !old.is_dirty) {
            self.unsaved_fact_bytes += FACT_ROW_BYTES + key.len();
        }
    }

    fn delete(&mut self, id: OwnerId, key: &[u8]) {
        let Some(owner) = self.owners.get_mut(&id) else { return };
        if let Some((key, fact)) = owner.remove_fact(key) {
            list(id, &mut owner.is_resized, &mut self.resized);
            self.forget_fact(id, key, fact);
        }
    }

    fn forget_fact(&mut self, id: OwnerId, key: Box<[u8]>, fact: Fact) {
        self.live.remove(fact.place, fact_weight(&key, fact.place));
        if fact.is_dirty {
            self.unsaved_fact_bytes -= FACT_ROW_BYTES + key.len();
        }
        if fact.is_in_index {
            self.unsaved_fact_bytes += FACT_ROW_BYTES + key.len();
            self.removed_facts.push((id, key));
        }
    }
}

impl PartialMessage {
    #[inline]
    fn new(place: Place, copies: &[u8]) -> Result<Self, Error> {
        let count = StoredCopy::all(copies).try_fold(0u32, |count, copy| copy.map(|_| count + 1))?;
        let weight = OVERHEAD_BYTES + (place.length + copies.len() as u32).div_ceil(count.max(1));
        Ok(Self { place, weight, done: 0 })
    }
}
