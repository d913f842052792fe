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

pub(crate) use self::apply::Progress;
use self::copies::{Copies, Loader};
pub(crate) use self::copies::{Reference, Summary};
pub(crate) use self::file::{Checkpoint, Index, Meta, corrupted};
use self::namespace::fact_weight;
pub(crate) use self::namespace::{Owner, OwnerId};
use crate::error::Error;
use crate::log::Place;

/// At least what an entry takes besides its value, when the cleaner writes it again. If live bytes
/// were underestimated, the cleaner would look for dead ones that are not there.
pub(crate) const OVERHEAD_BYTES: u32 = 40;

/// The most items that [`State::few_facts_that_fill`] looks through, and the most bytes that it gives.
const FEW_ITEMS: u64 = 65_536;
const FEW_BYTES: u64 = 512 << 10;

pub(crate) struct LiveFact<'a> {
    pub owner: OwnerId,
    pub broker: weirmq_engine::BrokerId,
    pub key: &'a [u8],
    pub place: Place,
}

pub(crate) struct State {
    pub owners: HashMap<OwnerId, Owner>,
    pub highest_id: u64,
    /// Entries may come before the header of their queue, which cleaning has moved forward.
    pub is_replaying: bool,
    live: Live,
    loader: Loader,
    /// Queues that have ended and still have copies to let go of.
    ended: Vec<OwnerId>,
    /// Queues with short chunks to join.
    fragmented: Vec<OwnerId>,
    /// Owners with changed facts, or with chunks in memory.
    touched: Vec<OwnerId>,
    /// Facts that are gone, and still in the index.
    removed_facts: Vec<(OwnerId, Box<[u8]>)>,
    /// About what the changed and removed facts take in a checkpoint.
    unsaved_fact_bytes: usize,
    /// [`Self::index_reads`] when unchanged chunks were last freed.
    reads_at_unload: usize,
    /// Owners whose size the engine has yet to hear of.
    resized: Vec<OwnerId>,
    /// The same, for queues that have ended.
    ended_sizes: Vec<StoredSize>,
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

impl State {
    pub fn new(index: Arc<Index>) -> Self {
        Self {
            owners: HashMap::new(),
            highest_id: 0,
            is_replaying: true,
            live: Live::default(),
            loader: Loader { index, unwritten: None, loaded_bytes: 0, reads: 0, removed: Vec::new() },
            ended: Vec::new(),
            fragmented: Vec::new(),
            touched: Vec::new(),
            removed_facts: Vec::new(),
            unsaved_fact_bytes: 0,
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
    pub fn few_facts_that_fill(&self, segment: u32) -> Option<Vec<LiveFact<'_>>> {
        let live_bytes = self.live_bytes_in(segment);
        if self.live.items > FEW_ITEMS || live_bytes > FEW_BYTES {
            return None;
        }
        let mut facts = Vec::new();
        for (&owner, own) in &self.owners {
            for (key, place) in own.facts().filter(|(_, place)| place.at.segment == segment) {
                facts.push(LiveFact { owner, broker: own.broker?, key, place });
            }
        }
        let weights = facts.iter().map(|fact| u64::from(fact_weight(fact.key, fact.place)));
        (weights.sum::<u64>() == live_bytes).then_some(facts)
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
            let owner = self.owners.get_mut(&id)?;
            owner.is_resized = false;
            let (queue, bytes, memory) = (id.queue(), owner.bytes(), owner.memory() as u64);
            let broker = owner.broker.filter(|_| owner.is_open || queue.is_none())?;
            Some(StoredSize {
                broker,
                queue: queue.unwrap_or(QueueId::NONE),
                bytes,
                queued: owner.copies.bytes,
                memory,
            })
        });
        self.ended_sizes.drain(..).chain(open)
    }

    /// Has [`Self::take_sizes`] give every owner, and no queue that has ended.
    pub fn resize_all(&mut self) {
        self.ended_sizes = Vec::new();
        self.resized = self.owners.keys().copied().collect();
        self.owners.values_mut().for_each(|owner| owner.is_resized = true);
    }

    pub fn fact(&self, owner: OwnerId, key: &[u8]) -> Option<Place> {
        self.owners.get(&owner)?.fact(key)
    }

    /// An open queue's reference to a message.
    #[inline]
    pub fn reference(&mut self, queue: QueueId, id: MessageId) -> Result<Option<&Reference>, Error> {
        let Some((owner, copies, loader)) = self.copies_of(queue) else { return Ok(None) };
        Ok(copies.get(owner, id, false, loader)?.map(|reference| &*reference))
    }

    /// See [`Copies::visit`].
    pub fn visit(
        &mut self,
        queue: QueueId,
        first: MessageId,
        wanted: impl FnMut(&Summary) -> ControlFlow<(), bool>,
        each: impl FnMut(&Reference) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let Some((owner, copies, loader)) = self.copies_of(queue) else { return Ok(()) };
        copies.visit(owner, first, loader, wanted, each)
    }

    /// Lets go of one chunk of a queue that has ended. Returns `false` if there is no such queue.
    pub fn reap(&mut self) -> Result<bool, Error> {
        let Some(&id) = self.ended.last() else { return Ok(false) };
        match self.owners.get_mut(&id).filter(|owner| !owner.is_open) {
            Some(owner) if !owner.copies.is_empty() => {
                for reference in owner.copies.pop_chunk(id.0, &mut self.loader)? {
                    self.live.remove(reference.place, reference.weight);
                }
            }
            Some(_) => {
                self.owners.remove(&id);
                self.ended.pop();
            }
            // A record that was applied in part before a checkpoint has put its header back for a moment.
            None => drop(self.ended.pop()),
        }
        if self.ended.is_empty() && self.owners.len() * 8 < self.owners.capacity() {
            self.owners.shrink_to(self.owners.len() * 2);
        }
        Ok(true)
    }

    /// Joins the short chunks of one queue. Returns `false` if no queue needs that.
    pub fn defragment(&mut self) -> Result<bool, Error> {
        let Some(queue) = self.fragmented.pop().and_then(OwnerId::queue) else { return Ok(false) };
        if let Some((owner, copies, loader)) = self.copies_of(queue) {
            copies.join_short_chunks(owner, loader)?;
        }
        Ok(true)
    }

    /// A publisher can name a queue just after it has ended. Such a queue has no copies to offer.
    #[inline]
    fn copies_of(&mut self, queue: QueueId) -> Option<(u64, &mut Copies, &mut Loader)> {
        let id = OwnerId::of_queue(queue);
        let owner = self.owners.get_mut(&id).filter(|owner| owner.is_open || self.is_replaying)?;
        list(id, &mut owner.is_touched, &mut self.touched);
        list(id, &mut owner.is_resized, &mut self.resized);
        Some((id.0, &mut owner.copies, &mut self.loader))
    }
}

/// Adds an owner to a list, unless its flag for that list says that it is there.
#[inline]
pub(crate) fn list(id: OwnerId, is_listed: &mut bool, list: &mut Vec<OwnerId>) {
    if !std::mem::replace(is_listed, true) {
        list.push(id);
    }
}
