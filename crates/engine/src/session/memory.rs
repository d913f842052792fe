//! What a session holds in memory. It is measured from the capacities of its parts.

use super::Session;
use crate::connection::{Connection, Will};
use crate::policy::Access;
use crate::types::block_bytes;

/// The session itself, its places in the session table, and its timer.
const SESSION_BYTES: usize = size_of::<Session>() + 80;
/// The connection itself, and what the network layer holds for any. That charges for its own buffers.
const CONNECTION_BYTES: usize = block_bytes(size_of::<Connection>()) + 256;
/// Its access rules themselves belong to its credential, role or subject.
const ACCESS_BYTES: usize = 16 + size_of::<Access>();
/// A charge changes in steps of this size, so that workers seldom contend for the broker's gauge.
const GRAIN_BYTES: usize = 128;

impl Session {
    /// Brings its charge up to date. Messages that it holds have their own charges.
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
            + self.principal.memory()
            + self.access.as_ref().map_or(0, |_| ACCESS_BYTES)
            + self.subscriptions.memory()
            + self.history.memory()
            + self.will.as_deref().map_or(0, Will::memory)
            + self.in_flight.box_memory()
            + self.in_flight.memory()
            + self.received.memory()
            + self.backlog.as_ref().map_or(0, |backlog| backlog.memory())
            + self.memberships.as_ref().map_or(0, |memberships| memberships.memory())
            + self.connection.as_ref().map_or(0, |connection| CONNECTION_BYTES + connection.memory());
        bytes.next_multiple_of(GRAIN_BYTES)
    }

    /// About what would be freed if its connection ended, messages included. Input counts half, so that a client
    /// in the middle of a packet ranks below one that has left as much unread.
    pub fn buffered_bytes(&self) -> usize {
        let Some(connection) = &self.connection else { return 0 };
        let buffers =
            connection.memory() - connection.input.capacity() / 2 + connection.writer.output().shared_bytes();
        let queued = self.queue().map_or(0, |queue| queue.memory() + queue.held_bytes());
        let shared = self.memberships.as_ref().map_or(0, |memberships| memberships.held_bytes());
        let exchanges =
            if self.is_persistent() { 0 } else { self.in_flight.memory() + self.received.memory() };
        let retained = self.backlog.as_ref().map_or(0, |backlog| backlog.replays.held_bytes());
        buffers + queued + retained + shared + exchanges
    }

    /// Frees the memory that its parts do not need just now.
    pub(super) fn shrink(&mut self) {
        self.backlog.take_if(|backlog| backlog.is_empty());
        self.in_flight.shrink();
        // Within a connection its packet ids must go on from the last.
        self.in_flight
            .reset_if(|window| window.is_unused() || (window.len() == 0 && self.connection.is_none()));
        self.received.shrink();
        self.update_charge();
    }
}
