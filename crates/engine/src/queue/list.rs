//! The messages that a queue holds in memory.

use std::collections::VecDeque;

use crate::context::{Context, QueueMemory};
use crate::observe::{DropReason, QueueLabel};
use crate::types::{Delivery, Time};

/// Messages with their positions in the queue, oldest first.
#[derive(Default)]
pub(super) struct MessageList {
    entries: VecDeque<(u64, Delivery)>,
    /// The sum of [`Delivery::memory`].
    bytes: usize,
    /// What their lists of subscription identifiers take, if none is shared.
    id_memory: usize,
}

impl MessageList {
    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// What the list itself takes. Messages have their own charges.
    #[inline]
    pub fn memory(&self) -> usize {
        self.entries.capacity() * size_of::<(u64, Delivery)>() + self.id_memory
    }

    #[inline]
    pub fn front(&self) -> Option<&(u64, Delivery)> {
        self.entries.front()
    }

    #[inline]
    pub fn push(&mut self, position: u64, delivery: Delivery, total: &mut QueueMemory) {
        self.id_memory += delivery.options.ids.memory();
        self.bytes += delivery.memory();
        total.add(&delivery);
        self.entries.push_back((position, delivery));
    }

    #[inline]
    pub fn pop(&mut self, total: &mut QueueMemory) -> Option<Delivery> {
        let (_, delivery) = self.entries.pop_front()?;
        self.id_memory -= delivery.options.ids.memory();
        self.bytes -= delivery.memory();
        total.remove(&delivery);
        debug_assert!(!self.is_empty() || (self.bytes == 0 && self.id_memory == 0));
        Some(delivery)
    }

    /// Removes every message, and frees the list's own memory.
    pub fn clear(&mut self, total: &mut QueueMemory) {
        while self.pop(total).is_some() {}
        self.entries = VecDeque::new();
    }

    /// Drops the messages that have expired, and returns the soonest expiry among the rest.
    pub fn drop_expired(&mut self, queue: QueueLabel, cx: &mut Context) -> Time {
        let mut soonest = Time::NEVER;
        cx.budget.consume(self.entries.len() * 16);
        self.entries.retain(|(_, delivery)| {
            let expires = delivery.message.envelope.expires;
            if expires >= cx.now {
                soonest = soonest.min(expires);
                return true;
            }
            self.id_memory -= delivery.options.ids.memory();
            self.bytes -= delivery.memory();
            cx.queue_memory.remove(delivery);
            cx.drop_copy(queue, delivery, DropReason::Expired);
            false
        });
        self.entries.shrink_to(self.entries.len() * 2);
        debug_assert_eq!(
            self.bytes,
            self.entries.iter().map(|(_, delivery)| delivery.memory()).sum::<usize>()
        );
        soonest
    }
}
