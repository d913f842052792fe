//! The lengths of a broker's queues, as publishers on every worker see them.
//!
//! Only `queue_full = "reject"` needs this: a publish must know that all its recipients have room
//! before any of them gets it.

use hashbrown::hash_map::{Entry, HashMap};

use crate::QueueId;

#[derive(Default)]
pub(crate) struct Depths(HashMap<QueueId, Depth>);

#[derive(Clone, Copy, Default, PartialEq)]
struct Depth {
    waiting: u64,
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

impl Depths {
    /// The least room that any of these queues has.
    pub fn room(&self, queues: impl Iterator<Item = QueueId>, limit: u64) -> Room {
        let room = |queue| match self.0.get(&queue).copied().unwrap_or_default() {
            Depth { waiting, .. } if waiting >= limit => Room::None,
            Depth { waiting, reserved } if waiting + reserved >= limit => Room::Unsure,
            _ => Room::Enough,
        };
        queues.map(room).max().unwrap_or(Room::Enough)
    }

    pub fn reserve(&mut self, queue: QueueId) {
        self.0.entry(queue).or_default().reserved += 1;
    }

    /// Notes that a copy has reached its queue.
    pub fn release(&mut self, queue: QueueId) {
        self.change(queue, |depth| depth.reserved -= 1);
    }

    pub fn set_waiting(&mut self, queue: QueueId, waiting: u64) {
        self.change(queue, |depth| depth.waiting = waiting);
    }

    fn change(&mut self, queue: QueueId, change: impl FnOnce(&mut Depth)) {
        let mut entry = match self.0.entry(queue) {
            Entry::Occupied(entry) => entry,
            vacant => vacant.insert(Depth::default()),
        };
        change(entry.get_mut());
        if *entry.get() == Depth::default() {
            entry.remove();
        }
    }
}
