//! The lengths of a broker's queues, as publishers on every worker see them.
//!
//! Only `max_queued_messages` with `queue_full = "reject"` needs this: a publish must know that all its recipients have room
//! before any of them gets it.

use std::sync::Arc;

use hashbrown::hash_map::{Entry, HashMap};

use crate::types::QueueId;

#[derive(Default)]
pub(crate) struct QueueLengths(HashMap<QueueId, Length>);

#[derive(Default)]
struct Length {
    waiting: u64,
    /// Its client id or filter. It is set while any message waits.
    name: Option<Arc<str>>,
    /// Copies on their way to the queue.
    reserved: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum QueueRoom {
    Enough,
    /// It depends on whether the copies on their way are sent or have to wait.
    Unsure,
    Full,
}

impl QueueLengths {
    pub fn room(&self, queue: QueueId, limit: u64) -> QueueRoom {
        match self.0.get(&queue) {
            Some(length) if length.waiting >= limit => QueueRoom::Full,
            Some(length) if length.waiting + length.reserved >= limit => QueueRoom::Unsure,
            _ => QueueRoom::Enough,
        }
    }

    pub fn longest(&self) -> u64 {
        self.0.values().map(|length| length.waiting).max().unwrap_or(0)
    }

    pub fn name_of(&self, queue: QueueId) -> Option<&str> {
        self.0.get(&queue)?.name.as_deref()
    }

    pub fn reserve(&mut self, queue: QueueId) {
        self.0.entry(queue).or_default().reserved += 1;
    }

    /// Ends a reservation, because the copy has reached its queue.
    pub fn release(&mut self, queue: QueueId) {
        self.change(queue, |length| length.reserved -= 1);
    }

    pub fn set_waiting(&mut self, queue: QueueId, name: &Arc<str>, waiting: u64) {
        self.change(queue, |length| {
            length.waiting = waiting;
            length.name.get_or_insert_with(|| Arc::clone(name));
        });
    }

    fn change(&mut self, queue: QueueId, change: impl FnOnce(&mut Length)) {
        let mut entry = match self.0.entry(queue) {
            Entry::Occupied(entry) => entry,
            vacant => vacant.insert(Length::default()),
        };
        change(entry.get_mut());
        if let Length { waiting: 0, reserved: 0, .. } = entry.get() {
            entry.remove();
        }
    }
}
