//! Saving the state in the index, and loading it from there.

use weirmq_engine::BrokerId;
use weirmq_engine::journal::MessageId;

use super::{OwnerId, State, Summary};
use crate::index::{FACTS, Index, Meta, SUMMARIES};
use crate::log::Place;
use crate::{Error, Position};

/// References and changed facts that may be in memory before a checkpoint is due: about 20 MiB.
const UNSAVED_ITEMS: usize = 200_000;
/// About what one fact or reference takes in the index.
const ROW_BYTES: u64 = 64;

impl State {
    pub fn load(index: Index, meta: Meta) -> Result<Self, Error> {
        let mut state = Self::new(index);
        let Self { owners, live, loader, .. } = &mut state;
        loader.index.for_each(FACTS, |owner, key, (broker, place): (BrokerId, Place)| {
            owners.entry(OwnerId(owner)).or_default().set_fact(broker, key.into(), place);
            live.items += 1;
        })?;
        loader.index.for_each(SUMMARIES, |owner, key, summary: Summary| {
            let key = MessageId(key.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)));
            owners.entry(OwnerId(owner)).or_default().copies.restore(key, summary);
            live.items += u64::from(summary.len);
        })?;
        (live.total, live.by_segment, state.highest_id) =
            (meta.live.values().sum(), meta.live, meta.highest_id);
        Ok(state)
    }

    pub fn has_unsaved(&self) -> bool {
        !self.touched.is_empty() || !self.changed_facts.is_empty()
    }

    /// Whether it holds too much in memory to wait for the next regular checkpoint.
    pub fn must_save(&self) -> bool {
        self.loader.loaded + self.changed_facts.len() >= UNSAVED_ITEMS
    }

    /// A generous estimate of the disk space that the next checkpoint takes.
    pub fn bytes_to_save(&self) -> u64 {
        (self.loader.loaded + self.changed_facts.len()) as u64 * 2 * ROW_BYTES + (64 << 10)
    }

    pub fn index_bytes(&self) -> u64 {
        self.loader.index.size()
    }

    /// Writes what has changed, and frees the chunks in memory. The log must be durable up to
    /// `position`, and every entry before it applied.
    pub fn save(&mut self, log_identity: u64, position: Position) -> Result<(), Error> {
        let meta = Meta::new(log_identity, position, self.highest_id, self.live.by_segment.clone());
        let mut changed: Vec<_> = self.changed_facts.iter().collect();
        changed.sort_unstable();
        self.touched.sort_unstable();
        self.loader.index.commit(&meta, |[facts, summaries, chunks]| {
            for (id, key) in changed {
                let row = self.owners.get(id).and_then(|owner| owner.broker.zip(owner.facts.get(key)));
                facts.set(id.0, key, row.as_ref())?;
            }
            self.touched.iter().try_for_each(|id| self.owners[id].copies.save(id.0, summaries, chunks))
        })?;
        for id in std::mem::take(&mut self.touched) {
            let owner = self.owners.get_mut(&id).expect("an owner stays until it has been saved");
            owner.is_touched = false;
            owner.copies.unload();
            if owner.facts.is_empty() && owner.copies.is_empty() {
                self.owners.remove(&id);
            }
        }
        (self.changed_facts, self.loader.loaded) = (Default::default(), 0);
        Ok(self.loader.index.compact(self.live.items * ROW_BYTES)?)
    }
}
