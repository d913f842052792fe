//! A session's header in the log, whether publishers log for it, and how it is recovered.

use std::sync::Arc;

use super::{InFlightWindow, Session, Source};
use crate::broker::Broker;
use crate::context::Context;
use crate::journal::{Header, Owned, RecoveredQueue, StateKey};
use crate::policy::Principal;
use crate::queue::Spill;
use crate::routing::Persistence;
use crate::types::Time;

pub(super) struct LogState {
    pub spill: Spill,
    /// What its routes now ask of publishers.
    routes: Persistence,
    has_header: bool,
}

impl LogState {
    pub const NEW: Self = Self { spill: Spill::Off, routes: Persistence::Memory, has_header: false };

    pub fn has_header(&self) -> bool {
        self.has_header
    }
}

impl Session {
    /// What its routes ask of publishers. A DISCONNECT that lowers its expiry to 0 does not change this.
    pub fn route_persistence(&self) -> Persistence {
        self.log.routes
    }

    fn wanted_persistence(&self) -> Persistence {
        if self.is_persistent() {
            Persistence::Persistent
        } else if let Spill::After(_) = self.log.spill {
            Persistence::Spilled
        } else {
            Persistence::Memory
        }
    }

    /// Brings its routes and groups up to date with whether it is persistent or spills.
    pub(super) fn update_routes(&mut self, cx: &mut Context) {
        let wanted = self.wanted_persistence();
        let old = std::mem::replace(&mut self.log.routes, wanted);
        if wanted == old || self.subscriptions.is_empty() {
            return;
        }
        // Its header must be in the journal before any publisher can name it.
        cx.journal.submit();
        cx.budget.consume(self.subscriptions.len() * 256);
        let mut routes = cx.broker.routes.write();
        for (filter, subscription) in self.subscriptions.iter() {
            match subscription.source {
                Source::Route(handle) => routes.change(handle).persistence = wanted,
                // A session can stop being persistent, but cannot become so after its first connection.
                Source::Group(_) if old == Persistence::Persistent => {
                    routes.change_group(filter, |group| group.members.remove_persistent());
                }
                Source::Group(_) => {}
            }
        }
    }

    /// Has publishers start or stop logging for a session that is not persistent.
    pub fn set_spill(&mut self, spill: Spill, cx: &mut Context) {
        self.log.spill = spill;
        if !self.log.has_header {
            self.log_header(cx);
        }
        self.update_routes(cx);
    }

    /// Whether it has spilled, and has since caught up.
    pub(super) fn can_stop_spilling(&self) -> bool {
        self.wanted_persistence() == Persistence::Spilled && self.backlog.is_none()
    }

    /// Logs whose it is, whether it is connected, and when it expires.
    pub(super) fn log_header(&mut self, cx: &mut Context) {
        self.set_has_header(&cx.broker);
        let header = Header::Session {
            client_id: &self.client_id,
            credential: self.principal.id(),
            expiry: self.expiry,
            left_at: self.connection.is_none().then_some(self.left_at),
        };
        cx.journal.put(self.handle.id, StateKey::Header, &Owned(header, &self.principal));
    }

    fn set_has_header(&mut self, broker: &Broker) {
        if !self.log.has_header {
            self.log.has_header = true;
            broker.storage.set_name(self.handle.id, Some(Arc::clone(&self.client_id)));
        }
    }

    /// Deletes all that it has in the log.
    pub(super) fn leave_log(&mut self, cx: &mut Context) {
        if self.log.has_header {
            self.log.has_header = false;
            cx.journal.delete_queue(self.handle.id);
            cx.broker.storage.set_name(self.handle.id, None);
        }
    }

    /// Takes on the fields of its header in the log. `left_at` is `None` if it was connected when the server stopped,
    /// and for a connector's session that is new.
    pub fn recover_header(
        &mut self,
        principal: Principal,
        expiry: u32,
        left_at: Option<Time>,
        cx: &mut Context,
    ) {
        self.principal = principal;
        self.expiry = expiry;
        self.left_at = left_at.unwrap_or(cx.now);
        self.log.routes = Persistence::Persistent;
        self.log.spill = Spill::ALWAYS;
        self.set_has_header(&cx.broker);
        if left_at.is_none() {
            // Its expiry runs from now, and must not begin again at the next restart.
            self.log_header(cx);
        }
    }

    /// Takes on the copies that it had when the server last stopped.
    pub fn recover_copies(&mut self, recovered: &RecoveredQueue, cx: &mut Context) {
        for &(id, flight) in &recovered.in_flight {
            self.in_flight.recover(flight, id, cx.now);
        }
        self.in_flight.handle_disconnect();
        self.in_flight.reset_if(InFlightWindow::is_unused);
        cx.accounting.count_routed(self.in_flight.len() as u64);
        if recovered.waiting > 0 {
            self.ensure_backlog().queue.recover(recovered, cx);
        }
    }
}
