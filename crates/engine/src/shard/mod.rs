//! One broker on one worker. All work on sessions and groups comes through here.
//!
//! [`Shard`] owns the parts and coordinates them. The path of a PUBLISH is `packets/publish.rs`, then
//! `router.rs`, then each recipient's `Session::deliver`.

mod admin;
mod admission;
mod connector_copies;
mod connectors;
mod deferred;
mod dispatch;
mod due;
mod lifecycle;
mod packets;
mod paused;
mod presence;
mod queues;
mod quota_check;
mod reauthentication;
mod recovery;
mod review;
mod router;
mod session_ends;
mod slots;
mod subscriber;
mod views;
mod wills;

use std::sync::Arc;

use hashbrown::HashMap;

pub use self::admin::{Admin, KickOutcome, Publication, QueueName};
use self::admission::{Admission, connack_properties, describe_connect};
use self::deferred::DeferredSubscriptions;
use self::due::{DueKind, DueMessage, DueMessages};
use self::packets::{InputMode, PacketHandler};
use self::paused::{PausedConnections, resume_input};
use self::queues::{Client, GroupTable, Queues, SessionTable, change_group};
use self::quota_check::{PublishBlocked, QuotaCheck, WaitPolicy};
pub use self::recovery::Recovery;
use self::review::PolicyReview;
use self::router::{Router, Sender};
use self::session_ends::UnsyncedSessionEnds;
use self::slots::Slots;
use self::subscriber::{Subscriber, remove_route};
pub use self::views::{
    ClientRef, ClientView, ConnectionView, GroupRef, GroupView, MemberView, QueueFill, SessionView, ShardView,
};
use self::wills::{Wills, check_due_will};
use crate::broker::Broker;
use crate::connection::{Connection, InputState};
use crate::context::Context;
use crate::observe::{Archive, Ledger};
use crate::policy::{ConnectorSession, Plan};
use crate::session::Session;
use crate::types::{
    Charge, ConnectionId, CredentialId, DisconnectReason, Event, Sendable, Time, Token, WORK_PER_CALL,
    WorkBudget,
};

/// The sessions and shared groups of one broker that live on one worker.
///
/// The worker drives it in rounds:
///
/// 1. Pass on what has happened: [`Self::attach`], [`Self::handle_input`], [`Self::handle_closed`].
/// 2. Call [`Self::run`] if the partition was told to wake this shard, if [`Self::has_work`], or at
///    [`Self::next_deadline`].
/// 3. For each connection from [`Self::poll_dirty`], write [`Self::output`]. Report what was written with
///    [`Self::handle_written`], and a socket that took only part of it with [`Self::handle_blocked`].
///
/// After every call, act on all of [`Self::poll_event`]. Call [`Self::end_turn`] before leaving the
/// shard for a while. Each call does a bounded amount of work and leaves the rest to `run`.
pub struct Shard {
    queues: Queues,
    router: Router,
    wills: Wills,
    due: DueMessages,
    /// The policy's connectors, as their sessions were last updated.
    connectors: Option<Arc<HashMap<CredentialId, ConnectorSession>>>,
    paused: PausedConnections,
    session_ends: UnsyncedSessionEnds,
    deferred: DeferredSubscriptions,
    review: PolicyReview,
    archive: Archive,
    /// For the memory that belongs to no session or group.
    charge: Charge,
    cx: Context,
}

/// Whether to go on reading from a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Read,
    /// Not until [`Event::Read`].
    Hold,
}

/// Running.
impl Shard {
    pub fn new(broker: Arc<Broker>, worker: usize) -> Self {
        Self {
            queues: Queues::default(),
            router: Router::new(),
            wills: Wills::default(),
            due: DueMessages::default(),
            connectors: None,
            paused: PausedConnections::default(),
            session_ends: UnsyncedSessionEnds::default(),
            deferred: DeferredSubscriptions::default(),
            review: PolicyReview::default(),
            archive: Archive::new(broker.gauge()),
            charge: Charge::new(broker.gauge()),
            cx: Context::new(broker, worker as u8),
        }
    }

    pub fn broker(&self) -> &Arc<Broker> {
        &self.cx.broker
    }

    pub fn plan(&self) -> &Plan {
        &self.cx.plan
    }

    /// Acts on what has become durable, on deadlines, on a change of policy, on work left over from earlier
    /// calls, and on messages from other workers.
    pub fn run(&mut self, now: Time) {
        self.begin(now);
        self.release_sync_waiters();
        self.paused.resume_after_store(&mut self.queues.sessions, &mut self.cx);
        self.handle_timers();
        self.continue_review();
        if self.has_deferred_work() {
            self.continue_deferred_work();
        }
        self.handle_messages();
        self.queues.record_drops(&mut self.cx);
    }

    pub fn has_work(&self) -> bool {
        self.cx.outbox.has_incoming()
            || self.cx.journal.has_ready_waiter()
            || self.paused.must_poll_store()
            || self.review.is_under_way()
            || self.has_deferred_work()
    }

    pub fn next_deadline(&self) -> Time {
        self.cx.timers.next_deadline()
    }

    /// How much of its work budget the last call has used, in units of about 12 ns. A call stops at 4,096, once
    /// the step that it is in has ended.
    pub fn work_done(&self) -> usize {
        (WORK_PER_CALL - self.cx.budget.left()) as usize
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        let event = self.cx.effects.pop_event()?;
        if let Event::Close { .. } = event {
            self.submit();
        }
        Some(event)
    }

    /// Hands over all that this shard has for the store and for other workers, and publishes its figures.
    pub fn end_turn(&mut self) {
        self.submit();
        self.queues.record_drops(&mut self.cx);
        self.cx.report_totals();
        self.cx.accounting.remove_closed_watchers();
        self.cx.outbox.shrink();
        self.queues.shrink();
        if self.queues.sessions.is_empty() && self.charge.bytes() > 0 {
            self.router.shrink();
        }
        self.charge.set(self.queues.vacant_memory() + self.router.memory());
    }

    /// What an operator can do to it.
    pub fn admin(&mut self, now: Time) -> Admin<'_> {
        self.begin(now);
        Admin::new(self)
    }

    /// What an operator can see of it.
    pub fn view(&self) -> ShardView<'_> {
        ShardView::new(&self.queues, &self.archive, &self.router, &self.cx)
    }

    /// Starts a call from outside.
    #[inline]
    fn begin(&mut self, now: Time) {
        self.cx.now = now;
        self.cx.budget = WorkBudget::new(WORK_PER_CALL);
        self.cx.accounting.set_time(now);
        self.cx.outbox.collect(&self.cx.broker.mailboxes);
        let version = self.cx.broker.policy_version();
        if version != self.review.version() {
            self.begin_review(version);
        }
    }

    fn publish_due(&mut self, due: DueMessage) {
        self.due.publish(due, &mut self.router, &mut self.queues, &mut self.cx);
    }

    /// The journal comes first, so that the log has every cause before its effects on other workers.
    #[inline]
    fn submit(&mut self) {
        self.cx.journal.submit();
        self.cx.outbox.dispatch(&self.cx.broker.mailboxes);
    }
}

/// Input.
impl Shard {
    /// Takes the next bytes from a connection. They need not end on a packet boundary.
    pub fn handle_input(&mut self, id: ConnectionId, bytes: &[u8], now: Time) -> Flow {
        self.begin(now);
        // What other workers sent before these bytes were read may be what made the client send them.
        self.handle_messages();
        let Some(mut handler) = self.packet_handler(id, InputMode::Normal) else { return Flow::Hold };
        handler.receive(bytes).unwrap_or_else(|reason| {
            self.close(id, reason);
            Flow::Hold
        })
    }

    /// For a connection that has no more input. What it has already sent is still acted on.
    pub fn handle_closed(&mut self, id: ConnectionId, now: Time) {
        self.begin(now);
        let Some(connection) = self.queues.sessions.connection(id) else { return };
        connection.input.end();
        if connection.input.state() == InputState::Open {
            self.close(id, DisconnectReason::ConnectionLost);
        }
    }

    #[inline]
    fn packet_handler(&mut self, id: ConnectionId, mode: InputMode) -> Option<PacketHandler<'_>> {
        let client = self.queues.client(id)?;
        Some(PacketHandler::new(client, &mut self.router, &mut self.paused, &mut self.cx, mode))
    }
}

/// Output.
impl Shard {
    /// The output that has been made since [`Self::begin_flush`]. It is charged only once a write has left it over.
    pub fn unflushed_bytes(&self) -> usize {
        self.cx.effects.unflushed_bytes()
    }

    /// How many connections have been given a PUBLISH since [`Self::begin_flush`].
    pub fn unflushed_recipients(&self) -> usize {
        self.cx.effects.recipients()
    }

    /// Returns [`Self::dirty_count`].
    pub fn begin_flush(&mut self) -> usize {
        self.cx.effects.begin_flush();
        self.dirty_count()
    }

    /// How many connections [`Self::poll_dirty`] has to give, at most.
    pub fn dirty_count(&self) -> usize {
        self.cx.effects.dirty_count()
    }

    /// A connection that has been given output since it was last returned from here.
    pub fn poll_dirty(&mut self) -> Option<Token> {
        loop {
            let id = self.cx.effects.pop_dirty()?;
            if let Some(connection) = self.queues.sessions.connection(id) {
                connection.writer.clear_dirty();
                return Some(id.token);
            }
        }
    }

    /// The bytes to write to a connection.
    ///
    /// This first hands over the shard's entries and messages. So whatever a client does on seeing these bytes
    /// comes, on every worker, after all that led to them.
    pub fn output(&mut self, id: ConnectionId) -> Option<Sendable<'_>> {
        self.submit();
        Some(self.queues.sessions.connection(id)?.writer.sendable())
    }

    /// The DISCONNECT for a client whose shard is about to be dropped. It is empty if other output is waiting,
    /// as it might then land in the middle of a packet.
    pub fn final_disconnect(&mut self, id: ConnectionId, reason: DisconnectReason) -> Vec<u8> {
        match self.queues.sessions.connection(id) {
            Some(Connection { writer, .. }) if writer.output().is_empty() => {
                writer.capabilities().encode_disconnect(reason)
            }
            _ => Vec::new(),
        }
    }

    /// Returns how many messages the client now has in flight.
    pub fn handle_written(&mut self, id: ConnectionId, count: usize) -> u16 {
        let Some(mut session) = self.queues.sessions.connected(id) else { return 0 };
        session.handle_written(count, &mut self.cx);
        session.in_flight().occupied()
    }

    /// For a connection that takes no more of its output for now.
    pub fn handle_blocked(&mut self, id: ConnectionId) {
        if let Some(mut session) = self.queues.sessions.connected(id) {
            session.connection().writer.handle_blocked();
            session.update_charge();
        }
    }

    /// About the memory that closing this connection would free.
    pub fn buffered_bytes(&mut self, id: ConnectionId) -> usize {
        self.queues.sessions.connected(id).map_or(0, |session| session.buffered_bytes())
    }
}

/// Checks, which take time in proportion to the sessions.
impl Shard {
    /// This shard's part of the broker's ledger.
    pub fn ledger(&self) -> Ledger {
        debug_assert_eq!(self.queues.held_bytes(), self.cx.queue_memory.total_bytes());
        Ledger { pending: self.queues.pending(), ..*self.cx.accounting.ledger() }
    }

    /// Whether every session has been charged for all that it holds. That is so whenever the shard is at rest.
    pub fn is_charged_in_full(&self) -> bool {
        self.queues.sessions.iter().all(Session::is_charged_in_full)
    }

    pub fn session_count(&self) -> usize {
        self.queues.sessions.len()
    }
}
