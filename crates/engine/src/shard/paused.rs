//! Connections whose next packet waits for another worker or for the store.

use std::mem::take;

use super::SessionTable;
use crate::connection::{Connection, InputState};
use crate::context::Context;
use crate::mail::{Outbox, ShardMessage};
use crate::types::ConnectionId;

/// A connection that waits for a sync, or for a rate limit, is not listed here. The journal writer
/// or its session's timer resumes it.
#[derive(Default)]
pub(super) struct PausedConnections {
    for_workers: Vec<ConnectionId>,
    for_store: Vec<ConnectionId>,
    /// One of the latter needs the sizes of queues to include all that has been logged so far.
    needs_sizes: bool,
    /// The position in the journal up to which they wait for those sizes, or 0.
    sizes_position: u64,
    must_poll_store: bool,
}

impl PausedConnections {
    pub fn must_poll_store(&self) -> bool {
        self.must_poll_store
    }

    /// Until no other worker is lagging.
    pub fn wait_for_workers(&mut self, id: ConnectionId) {
        self.for_workers.push(id);
    }

    /// Until the store has caught up.
    pub fn wait_for_store(&mut self, id: ConnectionId) {
        self.for_store.push(id);
        self.must_poll_store = true;
    }

    /// Until the store has also indexed all that has been logged so far.
    pub fn wait_for_sizes(&mut self, id: ConnectionId) {
        self.wait_for_store(id);
        self.needs_sizes = true;
    }

    pub fn resume_after_receipt(&mut self, sessions: &mut SessionTable, outbox: &mut Outbox) {
        if outbox.is_congested() {
            return;
        }
        for id in take(&mut self.for_workers) {
            if let Some(connection) = sessions.connection(id) {
                resume_input(connection, outbox);
            }
        }
    }

    pub fn resume_after_store(&mut self, sessions: &mut SessionTable, cx: &mut Context) {
        if self.for_store.is_empty() {
            return;
        }
        self.must_poll_store = false;
        cx.journal.submit();
        if take(&mut self.needs_sizes) {
            self.sizes_position = cx.journal.submitted_position();
        }
        if !cx.journal.poll_caught_up(self.sizes_position) {
            return;
        }
        let has_waited_for_sizes = take(&mut self.sizes_position) > 0;
        for id in take(&mut self.for_store) {
            if let Some(connection) = sessions.connection(id) {
                connection.input.set_has_waited_for_sizes(has_waited_for_sizes);
                resume_input(connection, &mut cx.outbox);
            }
        }
    }
}

/// If a connection is paused, has it try again after the shard's other work.
pub(super) fn resume_input(connection: &mut Connection, outbox: &mut Outbox) {
    if let InputState::Paused { .. } = connection.input.state() {
        connection.input.set_state(InputState::Queued);
        outbox.send_to_self(ShardMessage::ResumeInput(connection.id()));
    }
}
