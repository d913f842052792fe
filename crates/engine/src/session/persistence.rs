//! What a session has in the log besides its messages, and how it is put together from that.

use std::sync::Arc;

use super::Session;
use crate::context::Context;
use crate::journal::RecoveredQueue;
use crate::journal::state::{Header, Key};
use crate::queue::Spill;
use crate::routing::routes::Persistence;

impl Session {
    /// What its routes should ask of publishers.
    pub fn wanted_keeping(&self) -> Persistence {
        match self.spill {
            _ if self.is_persistent() => Persistence::Persistent,
            Spill::After(_) => Persistence::Spilled,
            Spill::Off | Spill::Asked => Persistence::Memory,
        }
    }

    /// Notes that it has a header in the log, or is about to.
    pub fn enter_log(&mut self, cx: &Context) {
        if !std::mem::replace(&mut self.is_in_log, true) {
            cx.broker.storage.set_name(self.address.id, Some(Arc::clone(&self.client_id)));
        }
    }

    /// Deletes all that it has in the log.
    pub fn leave_log(&mut self, cx: &mut Context) {
        if std::mem::take(&mut self.is_in_log) {
            cx.journal.end(self.address.id);
            cx.broker.storage.set_name(self.address.id, None);
        }
    }

    /// Logs who it is, whether it is connected, and how long it lasts.
    pub fn log_header(&mut self, cx: &mut Context) {
        self.enter_log(cx);
        let left_at = self.link.is_none().then_some(self.left_at);
        let header = Header::Session {
            client_id: &self.client_id,
            credential: self.credential,
            expiry: self.expiry,
            left_at,
        };
        cx.journal.put(self.address.id, Key::Header, &header);
    }

    /// Whether it has spilled, and has since caught up.
    pub fn can_stop_spilling(&self) -> bool {
        self.wanted_keeping() == Persistence::Spilled && self.waiting.is_none()
    }

    /// Takes on the copies that it had when the server last stopped.
    pub fn restore_copies(&mut self, saved: &RecoveredQueue, cx: &mut Context) {
        for &(id, flight) in &saved.in_flight {
            // After a repair, the end of an earlier exchange with this id may be missing.
            if let Some(stage) = self.window.get(flight.packet_id).map(|earlier| earlier.stage) {
                self.window.finish(flight.packet_id, stage);
            }
            self.window.restore(flight.packet_id, flight.stage, id, cx.now);
        }
        self.window.handle_disconnect();
        cx.ledger.routed += self.window.len() as u64;
        if saved.waiting > 0 {
            self.waiting().queue.restore(saved, cx);
        }
    }
}
