//! The lengths of a broker's queues, as publishers on every worker see them.
//!
//! Only `max_queued_messages` with `queue_full = "reject"` needs this: a publish must know that all its recipients have room
//! before any of them gets it.

use std::sync::Arc;

use hashbrown::hash_map::{Entry, HashMap};

use crate::QueueId;

#[derive(Default)]
pub(crate) struct QueueLengths(HashMap<QueueId, Depth>);

#[derive(Default)]
struct Depth {
    waiting: u64,
    /// Known while any message waits.
    name: Option<Arc<str>>,
    /// Copies on their way to the queue.
    reserved: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Room {
    Enough,
    /// It depends on whether the copies on their way are sent or have to wait.
    Unsure,
    None,
}

impl QueueLengths {
    pub fn room(&self, queue: QueueId, limit: u64) -> Room {
        match self.0.get(&queue) {
            Some(depth) if depth.waiting >= limit => Room::None,
            Some(depth) if depth.waiting + depth.reserved >= limit => Room::Unsure,
            _ => Room::Enough,
        }
    }

    pub fn longest(&self) -> u64 {
        self.0.values().map(|depth| depth.waiting).max().unwrap_or(0)
    }

    pub fn name_of(&self, queue: QueueId) -> Option<&str> {
        self.0.get(&queue)?.name.as_deref()
    }

    pub fn reserve(&mut self, queue: QueueId) {
        self.0.entry(queue).or_default().reserved += 1;
    }

    /// Notes that a copy has reached its queue.
    pub fn release(&mut self, queue: QueueId) {
        self.change(queue, |depth| depth.reserved -= 1);
    }

    pub fn set_waiting(&mut self, queue: QueueId, name: &Arc<str>, waiting: u64) {
        self.change(queue, |depth| {
            depth.waiting = waiting;
            depth.name.get_or_insert_with(|| Arc::clone(name));
        });
    }

    fn change(&mut self, queue: QueueId, change: impl FnOnce(&mut Depth)) {
        let mut entry = match self.0.entry(queue) {
            Entry::Occupied(entry) => entry,
            vacant => vacant.insert(Depth::default()),
        };
        change(entry.get_mut());
        if let Depth { waiting: 0, reserved: 0, .. } = entry.get() {
            entry.remove();
        }
    }
}
