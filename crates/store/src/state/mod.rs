//! What is live in the log, and where: the outcome of applying every entry in order.

mod checkpoint;
mod copies;

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use hashbrown::{HashMap, HashSet};
use weirmq_engine::journal::{Body, Entries, Entry, HEADER_KEY, MessageId, StoredCopy, retained_key};
use weirmq_engine::{BrokerId, QueueId};

use self::copies::{Copies, Loader};
pub(crate) use self::copies::{Reference, Summary};
use crate::index::Index;
use crate::log::Place;
use crate::{Error, Position};

/// At least what an entry takes besides its value, when the cleaner writes it again. If live bytes
/// were underestimated, the cleaner would chase dead ones that are not there.
const OVERHEAD_BYTES: u32 = 40;

pub(crate) struct State {
    pub owners: HashMap<OwnerId, Owner>,
    pub highest_id: u64,
    /// Entries may come before the header of their queue, which cleaning has moved forward.
    pub is_replaying: bool,
    live: Live,
    loader: Loader,
    /// Queues that have ended and still have copies to let go of.
    ended: Vec<OwnerId>,
    changed_facts: HashSet<(OwnerId, Box<[u8]>)>,
    /// Owners with chunks in memory, or with chunks to remove from the index.
    touched: Vec<OwnerId>,
    /// Owners whose size the engine has yet to hear of.
    resized: Vec<OwnerId>,
    /// Scratch space for the copies of one entry.
    copies: Vec<StoredCopy>,
}

/// A queue or a broker, as one number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct OwnerId(u64);

impl OwnerId {
    #[inline]
    pub fn of_queue(queue: QueueId) -> Self {
        Self(queue.0 << 1)
    }

    pub fn new(broker: BrokerId, queue: QueueId) -> Self {
        if queue == QueueId::NONE { Self(broker.0 << 1 | 1) } else { Self::of_queue(queue) }
    }

    pub fn queue(self) -> Option<QueueId> {
        (self.0 & 1 == 0).then_some(QueueId(self.0 >> 1))
    }
}

#[derive(Default)]
pub(crate) struct Owner {
    /// Known from its first fact.
    pub broker: Option<BrokerId>,
    pub facts: HashMap<Box<[u8]>, Place>,
    /// Of a queue: it has a header, and has not ended.
    pub is_open: bool,
    has_ended: bool,
    copies: Copies,
    fact_bytes: u64,
    is_touched: bool,
    is_resized: bool,
}

impl Owner {
    pub fn summaries(&self) -> impl Iterator<Item = Summary> {
        self.copies.summaries()
    }
}

/// The bytes that the log would need for what is live, by the segment that now holds it.
#[derive(Default)]
struct Live {
    by_segment: BTreeMap<u32, u64>,
    total: u64,
    /// Facts and references.
    items: u64,
}

impl Live {
    #[inline]
    fn add(&mut self, place: Place, weight: u32) {
        *self.by_segment.entry(place.at.segment).or_default() += u64::from(weight);
        self.total += u64::from(weight);
        self.items += 1;
    }

    #[inline]
    fn remove(&mut self, place: Place, weight: u32) {
        self.items -= 1;
        // The copies of a queue that has ended do not keep a segment from being dropped.
        if let Some(bytes) = self.by_segment.get_mut(&place.at.segment) {
            *bytes -= u64::from(weight);
            self.total -= u64::from(weight);
        }
    }
}

fn fact_weight(key: &[u8], place: Place) -> u32 {
    OVERHEAD_BYTES + key.len() as u32 + place.length
}

impl State {
    pub fn new(index: Index) -> Self {
        let (owners, live, ended, changed_facts, touched, resized, copies) = Default::default();
        let loader = Loader { index, loaded: 0 };
        Self {
            owners,
            highest_id: 0,
            is_replaying: true,
            live,
            loader,
            ended,
            changed_facts,
            touched,
            resized,
            copies,
        }
    }

    pub fn live_bytes(&self) -> u64 {
        self.live.total
    }

    pub fn live_bytes_in(&self, segment: u32) -> u64 {
        self.live.by_segment.get(&segment).copied().unwrap_or(0)
    }

    /// The live bytes of each owner that may have changed since the last call.
    pub fn take_sizes(&mut self) -> impl Iterator<Item = (BrokerId, QueueId, u64)> {
        self.resized.drain(..).filter_map(|id| {
            let owner = self.owners.get_mut(&id)?;
            owner.is_resized = false;
            let bytes = if owner.has_ended { 0 } else { owner.fact_bytes + owner.copies.bytes };
            Some((owner.broker?, id.queue().unwrap_or(QueueId::NONE), bytes))
        })
    }

    /// Has [`Self::take_sizes`] give every owner.
    pub fn resize_all(&mut self) {
        self.owners.iter_mut().for_each(|(&id, owner)| owner.resize(id, &mut self.resized));
    }

    pub fn forget_segments_before(&mut self, first: u32) {
        let kept = self.live.by_segment.split_off(&first);
        self.live.total -= std::mem::replace(&mut self.live.by_segment, kept).values().sum::<u64>();
    }

    /// Applies the entries of a record, which are at this position.
    pub fn apply(&mut self, entries: &[u8], at: Position) -> Result<(), Error> {
        let place = |value: &[u8]| Place::new(at.of(value, entries), value);
        for entry in Entries(entries) {
            match entry? {
                (Entry::Message { broker, id, is_retained, copies }, Some((body, bytes))) => {
                    let place = place(bytes);
                    self.add_copies(id, &body, place, copies)?;
                    if is_retained {
                        self.put(broker, QueueId::NONE, retained_key(body.topic).into(), place);
                    }
                }
                (Entry::Message { .. }, None) => unreachable!("a message is read with its body"),
                (Entry::Sent { queue, id, flight }, _) => {
                    if let Some(reference) = self.reference(queue, id, true)? {
                        reference.copy.flight = Some(flight);
                    }
                }
                (Entry::Done { queue, id }, _) => self.remove_copy(queue, id)?,
                (Entry::Put { broker, queue, key, value }, _) => {
                    self.put(broker, queue, key.into(), place(value))
                }
                (Entry::Delete { broker, queue, key }, _) => self.delete(OwnerId::new(broker, queue), key),
                (Entry::End { queue }, _) => self.end(OwnerId::of_queue(queue)),
            }
        }
        Ok(())
    }

    pub fn fact(&self, owner: OwnerId, key: &[u8]) -> Option<Place> {
        self.owners.get(&owner)?.facts.get(key).copied()
    }

    /// An open queue's reference to a message.
    #[inline]
    pub fn reference(
        &mut self,
        queue: QueueId,
        id: MessageId,
        will_change: bool,
    ) -> Result<Option<&mut Reference>, Error> {
        let Some((owner, copies, loader)) = self.copies_of(queue) else { return Ok(None) };
        Ok(copies.get(owner, id, will_change, loader)?)
    }

    /// See [`Copies::visit`].
    pub fn visit(
        &mut self,
        queue: QueueId,
        first: MessageId,
        wanted: impl FnMut(&Summary) -> bool,
        each: impl FnMut(&Reference) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let Some((owner, copies, loader)) = self.copies_of(queue) else { return Ok(()) };
        Ok(copies.visit(owner, first, loader, wanted, each)?)
    }

    /// The copies of a queue whose header has not been seen, unless its end has been.
    pub fn ownerless_copies(&self, id: OwnerId) -> u64 {
        let owner = &self.owners[&id];
        if owner.has_ended { 0 } else { owner.summaries().map(|summary| u64::from(summary.len)).sum() }
    }

    /// Deletes a queue's facts. Its copies are left to [`Self::reap`], as there may be millions.
    pub fn end(&mut self, id: OwnerId) {
        let Some(owner) = self.owners.get_mut(&id) else { return };
        (owner.is_open, owner.has_ended) = (false, true);
        for (key, place) in std::mem::take(&mut owner.facts) {
            self.live.remove(place, fact_weight(&key, place));
            self.changed_facts.insert((id, key));
        }
        owner.touch(id, &mut self.touched);
        owner.resize(id, &mut self.resized);
        self.ended.push(id);
    }

    /// Lets go of one chunk of a queue that has ended, and says whether there was any such queue.
    pub fn reap(&mut self) -> Result<bool, Error> {
        let Some(&id) = self.ended.last() else { return Ok(false) };
        let Some(owner) = self.owners.get_mut(&id).filter(|owner| !owner.copies.is_empty()) else {
            return Ok(self.ended.pop().is_some());
        };
        owner.touch(id, &mut self.touched);
        for reference in owner.copies.pop_chunk(id.0, &mut self.loader)? {
            self.live.remove(reference.place, reference.weight);
        }
        Ok(true)
    }

    #[inline]
    fn add_copies(&mut self, id: MessageId, body: &Body, place: Place, encoded: &[u8]) -> Result<(), Error> {
        self.highest_id = self.highest_id.max(id.0);
        let mut copies = std::mem::take(&mut self.copies);
        StoredCopy::all(encoded).try_for_each(|copy| copy.map(|copy| copies.push(copy)))?;
        let weight =
            OVERHEAD_BYTES + (place.length + encoded.len() as u32).div_ceil(copies.len().max(1) as u32);
        for copy in copies.drain(..) {
            if self.is_replaying {
                self.highest_id = self.highest_id.max(copy.queue.0);
                self.owners.entry(OwnerId::of_queue(copy.queue)).or_default();
            }
            let Some((owner, queue, loader)) = self.copies_of(copy.queue) else { continue };
            if let Some(old) =
                queue.insert(owner, Reference { id, place, weight, expires: body.expires, copy }, loader)?
            {
                self.live.remove(old.place, old.weight);
            }
            self.live.add(place, weight);
        }
        self.copies = copies;
        Ok(())
    }

    #[inline]
    fn remove_copy(&mut self, queue: QueueId, id: MessageId) -> Result<(), Error> {
        let Some((owner, copies, loader)) = self.copies_of(queue) else { return Ok(()) };
        if let Some(old) = copies.remove(owner, id, loader)? {
            self.live.remove(old.place, old.weight);
        }
        Ok(())
    }

    /// A publisher can name a queue just after it has ended. Such a queue has no copies to offer.
    #[inline]
    fn copies_of(&mut self, queue: QueueId) -> Option<(u64, &mut Copies, &mut Loader)> {
        let id = OwnerId::of_queue(queue);
        let owner = self.owners.get_mut(&id).filter(|owner| owner.is_open || self.is_replaying)?;
        owner.touch(id, &mut self.touched);
        owner.resize(id, &mut self.resized);
        Some((id.0, &mut owner.copies, &mut self.loader))
    }

    fn put(&mut self, broker: BrokerId, queue: QueueId, key: Box<[u8]>, place: Place) {
        self.highest_id = self.highest_id.max(queue.0);
        let id = OwnerId::new(broker, queue);
        self.changed_facts.insert((id, key.clone()));
        self.live.add(place, fact_weight(&key, place));
        let key_bytes = key.len() as u32;
        let owner = self.owners.entry(id).or_default();
        owner.resize(id, &mut self.resized);
        if let Some(old) = owner.set_fact(broker, key, place) {
            self.live.remove(old, fact_weight(&[], old) + key_bytes);
        }
    }

    fn delete(&mut self, id: OwnerId, key: &[u8]) {
        let Some(owner) = self.owners.get_mut(&id) else { return };
        if let Some((key, old)) = owner.facts.remove_entry(key) {
            owner.fact_bytes -= u64::from(fact_weight(&key, old));
            owner.resize(id, &mut self.resized);
            self.live.remove(old, fact_weight(&key, old));
            self.changed_facts.insert((id, key));
        }
    }
}

impl Owner {
    fn set_fact(&mut self, broker: BrokerId, key: Box<[u8]>, place: Place) -> Option<Place> {
        self.broker = Some(broker);
        self.is_open |= *key == *HEADER_KEY;
        let weight = fact_weight(&key, place);
        let old = self.facts.insert(key, place);
        self.fact_bytes += u64::from(if old.is_some() { place.length } else { weight });
        self.fact_bytes -= old.map_or(0, |old| old.length.into());
        old
    }

    #[inline]
    fn resize(&mut self, id: OwnerId, resized: &mut Vec<OwnerId>) {
        if !std::mem::replace(&mut self.is_resized, true) {
            resized.push(id);
        }
    }

    #[inline]
    fn touch(&mut self, id: OwnerId, touched: &mut Vec<OwnerId>) {
        if !std::mem::replace(&mut self.is_touched, true) {
            touched.push(id);
        }
    }
}
