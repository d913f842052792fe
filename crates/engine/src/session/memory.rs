//! What a session holds in memory. It is measured from the capacities of its parts.

use super::{Session, Subscription};
use crate::connection::connect::Will;
use crate::types::memory::{block_bytes, table_bytes};

/// Its place among the sessions, by slot and by name, and its timer.
const SESSION_BYTES: usize = size_of::<Session>() + 80;
/// What the network layer holds for any connection. That charges for its own buffers.
const CONNECTION_BYTES: usize = 256;
/// A charge changes in steps of this size, so that workers seldom meet at the broker's gauge.
const GRAIN_BYTES: usize = 128;

impl Session {
    /// Brings its charge up to date. Messages that it holds are charged by themselves.
    #[inline]
    pub fn update_charge(&mut self) {
        self.charge.set(self.memory());
    }

    pub fn is_charged_in_full(&self) -> bool {
        self.charge.bytes() >= self.memory()
    }

    #[inline]
    fn memory(&self) -> usize {
        let bytes = SESSION_BYTES
            + block_bytes(self.client_id.len())
            + self.subscription_memory()
            + self.history.as_ref().map_or(0, |history| history.weight())
            + self.will.as_deref().map_or(0, Will::memory)
            + self.window.memory()
            + table_bytes::<u16>(self.received.capacity())
            + self.waiting.as_ref().map_or(0, |waiting| waiting.memory())
            + self.memberships.as_ref().map_or(0, |memberships| memberships.memory())
            + self.link.as_ref().map_or(0, |link| CONNECTION_BYTES + link.memory());
        bytes.next_multiple_of(GRAIN_BYTES)
    }

    #[inline]
    pub fn subscription_memory(&self) -> usize {
        let capacity = self.subscriptions.capacity();
        self.filter_memory
            + capacity * size_of::<(u64, Box<str>, Subscription)>()
            + table_bytes::<usize>(capacity)
    }

    /// About what would be freed if its connection ended, messages included. Input counts half, so that a client
    /// in the middle of a packet ranks below one that has left as much unread.
    pub fn buffered_bytes(&self) -> usize {
        let Some(link) = &self.link else { return 0 };
        let queued =
            self.waiting.as_ref().map_or(0, |waiting| waiting.queue.memory() + waiting.queue.held_bytes());
        let jobs = self.memberships.as_ref().map_or(0, |memberships| memberships.held_bytes());
        let exchanges = self.window.memory() + table_bytes::<u16>(self.received.capacity());
        (link.memory() - link.input.capacity() / 2)
            + link.output.shared_bytes()
            + queued
            + jobs
            + if self.is_persistent() { 0 } else { exchanges }
    }
}
