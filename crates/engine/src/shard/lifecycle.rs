//! How connections and sessions begin and end. Takeover, will delay and session expiry meet here.
//!
//! A session is connected, offline or ended. Every connection ends through [`Shard::close`] and every
//! session through [`Shard::end_session`]. A will is taken out of its session to be published, so it goes
//! out at most once: when its delay is over or its session ends, whichever comes first.

use std::net::SocketAddr;
use std::sync::Arc;

use weirmq_codec::{ConnAck, Packet, ReasonCode};

use super::{
    Admission, InputMode, Shard, check_due_will, connack_properties, describe_connect, resume_input,
};
use crate::broker::is_to_events;
use crate::connection::{ConnectRequest, Connection, InputState};
use crate::observe::{Archive, History, HistoryEvent, RefusedConnect, RefusedTopic, TraceKind};
use crate::policy::{Authorization, Throttle};
use crate::routing::Persistence;
use crate::session::RulesChange;
use crate::types::{ConnectionId, CredentialId, DisconnectReason, Event, QueueId, Refusal, Time, Token};

/// Beginning.
impl Shard {
    /// Gives an authenticated client its session and its CONNACK. This must be the shard on
    /// [`Broker::worker_of`] its client id. A refusal leaves any existing session untouched, and is for the
    /// caller to record.
    pub fn attach(
        &mut self,
        request: &ConnectRequest,
        peer: SocketAddr,
        token: Token,
        now: Time,
    ) -> Result<ConnectionId, Refusal> {
        self.begin(now);
        let properties = connack_properties(request, &self.cx.plan);
        let connack = |session_present| {
            Packet::ConnAck(ConnAck {
                session_present,
                code: ReasonCode::SUCCESS,
                properties: properties.properties(),
            })
        };
        if !request.capabilities.append(&mut Vec::new(), &connack(false)) {
            return Err(DisconnectReason::AnswerTooLarge.into());
        }
        self.cx.accounting.trace(TraceKind::In, &request.client_id, None, || describe_connect(request, peer));
        let authorization = self.admit(request, peer)?;
        self.cx.accounting.count_connect(request.size);
        self.wills.cancel_orphan(&request.client_id, &mut self.cx);

        let throttle = self.take_over(&request.client_id, peer);
        let resumed = self.session_to_resume(request);
        let session_present = resumed.is_some();
        let slot = resumed.unwrap_or_else(|| {
            self.begin_session(self.cx.broker.partition().new_queue_id(), &request.client_id)
        });
        let rules = self.queues.sessions[slot].apply_connect(request, peer, &authorization, &mut self.cx);
        if rules == RulesChange::New || self.review.is_under_way() {
            self.deferred.review_all(slot, &mut self.queues, &mut self.cx);
        }

        let session = &mut self.queues.sessions[slot];
        let id = ConnectionId { slot, token };
        let mut connection = Connection::new(
            id,
            Arc::clone(session.client_id()),
            request,
            session_present,
            throttle,
            &self.cx,
        );
        connection.window.cap(&self.cx.plan, &authorization);
        // What the CONNACK says of the session must still be true after a crash.
        if session.is_persistent() || session_present || self.session_ends.contains(&request.client_id) {
            connection.writer.hold_until_synced(&mut self.cx.journal);
        }
        let sent = connection
            .writer
            .answer(&mut self.cx, |capabilities, out| capabilities.append(out, &connack(session_present)));
        sent.expect("its size has been checked");
        session.connect(connection, &mut self.cx);
        if let Some(topic) = &request.reserved_will_topic {
            let refused = RefusedTopic::new(topic.as_bytes(), &Refusal::ReservedWillTopic);
            session.record(HistoryEvent::PublishRefused(refused), now);
        }
        if let Some(event) = self.presence_event(slot, None) {
            self.publish_due(event);
        }
        Ok(id)
    }

    /// The connection that now has this client id.
    pub fn connection_of(&self, client_id: &str) -> Option<Token> {
        self.queues.sessions.find_connection(client_id).map(|id| id.token)
    }

    /// Records a refused connection under its [`RefusedConnect::history_key`]. This must be the shard on
    /// [`Broker::worker_of`] that key.
    pub fn record_refused_connect(&mut self, key: &str, refused: RefusedConnect, now: Time) {
        self.begin(now);
        self.cx.broker.count_refused_connect(&refused.refusal);
        self.cx.accounting.trace(TraceKind::Refused, key, None, || format!("CONNECT {refused}"));
        let event = HistoryEvent::Refused(Box::new(refused));
        if let Some(slot) = self.queues.sessions.find(key) {
            self.queues.sessions[slot].record(event, now);
        } else {
            let mut history = self.archive.take(key).unwrap_or_default();
            history.add(event, 1, now);
            self.archive_history(key.into(), history);
        }
    }

    fn admit(&mut self, request: &ConnectRequest, peer: SocketAddr) -> Result<Authorization, Refusal> {
        let slot = self.find_unexpired(&request.client_id);
        let session = slot.map(|slot| &self.queues.sessions[slot]);
        let authorization = Admission {
            request,
            address: peer.ip(),
            session,
            wills: &self.wills,
            due: &self.due,
            cx: &self.cx,
        }
        .admit()?;
        if let Some(slot) = slot {
            self.queues.sessions[slot].stop_counting();
        }
        Ok(authorization)
    }

    /// A client's session, after acting on any deadline that has passed without its timer having fired.
    fn find_unexpired(&mut self, client_id: &str) -> Option<u32> {
        let slot = self.queues.sessions.find(client_id)?;
        if self.queues.sessions[slot].current_connection().is_none() {
            self.check_offline_session(slot);
        }
        self.queues.sessions.find(client_id)
    }

    /// Closes any connection that has this client id, and returns its rate state.
    fn take_over(&mut self, client_id: &str, new_peer: SocketAddr) -> Option<Box<Throttle>> {
        let old = self.queues.sessions.find_connection(client_id)?;
        if let Err(reason) = self.handle_last_input(old) {
            return self.close(old, reason);
        }
        let session = &mut self.queues.sessions[old.slot];
        let addresses = [session.peer().unwrap_or(new_peer), new_peer];
        session.record(HistoryEvent::TakenOver(Box::new(addresses)), self.cx.now);
        self.close(old, DisconnectReason::TakenOver)
    }

    fn session_to_resume(&mut self, request: &ConnectRequest) -> Option<u32> {
        let slot = self.find_unexpired(&request.client_id)?;
        let session = &self.queues.sessions[slot];
        let (old_owner, new_owner) = (session.principal().id(), request.login.principal.id());
        let would_leak_events = new_owner == CredentialId::ANONYMOUS
            && old_owner != new_owner
            && session.subscriptions().iter().any(|(filter, _)| is_to_events(filter));
        if request.clean_start
            || would_leak_events
            || self.cx.broker.policy.read().discards_session(old_owner, new_owner)
        {
            self.end_session(slot);
            return None;
        }
        Some(slot)
    }

    pub(super) fn begin_session(&mut self, id: QueueId, client_id: &str) -> u32 {
        self.queues.sessions.insert(id, client_id, self.archive.take(client_id), &self.cx)
    }
}

/// Ending.
impl Shard {
    /// Closes a connection for a reason outside the engine, once its stored input has been acted on.
    pub fn disconnect(&mut self, id: ConnectionId, reason: DisconnectReason, now: Time) {
        self.begin(now);
        self.evict(id, reason);
    }

    /// After [`Event::KeepAliveDue`]: closes the connection, unless a packet has come since.
    pub fn check_keep_alive(&mut self, id: ConnectionId, now: Time) {
        self.begin(now);
        let Some(connection) = self.queues.sessions.connection(id) else { return };
        if connection.input.state() == InputState::Open && connection.keep_alive_deadline() <= now {
            let reason = DisconnectReason::KeepAliveTimeout(connection.negotiated().keep_alive);
            self.close(id, reason);
        } else {
            self.handle_session_timer(id.slot);
        }
    }

    /// Like [`Self::close`], but it acts on the stored input first. That may hold a reason of its own, such as a DISCONNECT.
    pub(super) fn evict(&mut self, id: ConnectionId, reason: DisconnectReason) {
        // Acting on the input could take more memory.
        let own_reason =
            if reason == DisconnectReason::MemoryShortage { None } else { self.handle_last_input(id).err() };
        self.close(id, own_reason.unwrap_or(reason));
    }

    fn handle_last_input(&mut self, id: ConnectionId) -> Result<(), DisconnectReason> {
        if let Some(mut handler) = self.packet_handler(id, InputMode::Closing) {
            handler.handle_stored()?;
        }
        Ok(())
    }

    /// Closes a connection, unless it is closed already. Returns its rate state, for a connection that takes over.
    pub(super) fn close(&mut self, id: ConnectionId, reason: DisconnectReason) -> Option<Box<Throttle>> {
        self.queues.record_drops(&mut self.cx);
        let throttle = self.queues.sessions.connected(id)?.disconnect(reason, &mut self.cx);
        let event = self.presence_event(id.slot, Some(reason));
        if let Some(orphan) = self.queues.sessions[id.slot].settle_will(reason, &mut self.cx) {
            self.wills.add_orphan(orphan, &mut self.cx);
        }
        self.check_offline_session(id.slot);
        if let Some(event) = event {
            self.publish_due(event);
        }
        throttle
    }

    pub(super) fn handle_session_timer(&mut self, slot: u32) {
        let now = self.cx.now;
        let session = &mut self.queues.sessions[slot];
        session.handle_timer(&mut self.cx);
        let Some(mut session) = session.connected() else { return self.check_offline_session(slot) };
        let connection = session.connection();
        // While its input waits, it is the server that is not listening.
        if connection.input.state() != InputState::Open {
            connection.input.restart_keep_alive(now);
        }
        if connection.keep_alive_deadline() <= now {
            return self.cx.effects.push_event(Event::KeepAliveDue(connection.id().token));
        }
        if connection.authentication.expires_at() <= now {
            let id = connection.id();
            self.close(id, DisconnectReason::LoginExpired);
            return;
        }
        if connection.publish_turn() <= now {
            resume_input(connection, &mut self.cx.outbox);
        }
        session.schedule_timer(&mut self.cx);
    }

    /// Ends an offline session or publishes its will, if that is due, and otherwise sets its timer.
    fn check_offline_session(&mut self, slot: u32) {
        if self.queues.sessions[slot].ends_at() <= self.cx.now {
            return self.end_session(slot);
        }
        if self.queues.sessions[slot].will_due_at() <= self.cx.now {
            self.publish_will(slot);
        }
        self.queues.sessions[slot].schedule_timer(&mut self.cx);
    }

    /// The session must be offline.
    pub(super) fn end_session(&mut self, slot: u32) {
        let session = &mut self.queues.sessions[slot];
        if session.route_persistence() == Persistence::Persistent {
            self.session_ends.add(session.client_id(), &mut self.cx.journal);
        }
        session.begin_ending(&mut self.cx);
        self.deferred.remove_all(slot, &mut self.queues, &mut self.cx);
        self.publish_will(slot);
        self.queues.sessions[slot].finish_ending(&mut self.cx);
        self.queues.record_drops(&mut self.cx);
        let session = self.queues.sessions.remove(slot);
        let mut history = Box::new(session.read_history());
        history.set_principal(session.principal().clone());
        self.archive_history(Arc::clone(session.client_id()), history);
    }

    fn publish_will(&mut self, slot: u32) {
        let will = self.queues.sessions[slot].take_will();
        if let Some(due) = will.and_then(|will| check_due_will(will, &self.queues, &mut self.cx)) {
            self.publish_due(due);
        }
    }

    pub(super) fn publish_orphaned_will(&mut self, slot: u32) {
        let will = self.wills.take_orphan(slot, &mut self.cx.timers);
        if let Some(due) = check_due_will(will, &self.queues, &mut self.cx) {
            self.publish_due(due);
        }
    }

    fn archive_history(&mut self, client_id: Arc<str>, history: Box<History>) {
        let cx = &mut self.cx;
        let pool_limit =
            Archive::pool_limit(cx.plan.max_storage, cx.server_memory()) / cx.broker.partition().workers();
        self.archive.insert(client_id, history, pool_limit, &mut cx.budget);
        self.archive.schedule_expiry(cx.now, &mut cx.timers);
    }
}
