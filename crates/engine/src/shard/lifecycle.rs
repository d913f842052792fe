//! How connections and sessions begin and end. Takeover, will delay and session expiry meet here.
//!
//! A session is connected, away or ended. Every connection ends through [`Shard::close`] and every
//! session through [`Shard::end_session`], and a will is taken out of its session to be published.
//! So it goes out at most once: when its delay is over or its session ends, whichever comes first.

use std::hash::BuildHasher;
use std::net::SocketAddr;
use std::sync::Arc;

use weirmq_codec::{ConnAck, Packet, Property, ReasonCode, Status};

use super::{ConnectionId, Shard};
use crate::QueueId;
use crate::broker::QueueHandle;
use crate::connection::{Connection, Intake};
use crate::policy::rate::Throttle;
use crate::queue::Spill;
use crate::routing::routes::Persistence;
use crate::session::Session;
use crate::{ConnectRequest, DisconnectReason, HistoryEvent, Refusal, Time, Token};

impl Shard {
    /// Gives an admitted client its session and its CONNACK. This must be the shard on
    /// [`crate::Broker::worker_of`] its client id. A refusal leaves any existing session untouched.
    pub fn attach(
        &mut self,
        hello: ConnectRequest,
        peer: SocketAddr,
        token: Token,
        now: Time,
    ) -> Result<ConnectionId, Refusal> {
        self.begin(now);
        let limits = self.announce_limits(&hello);
        let connack = |session_present| {
            Packet::ConnAck(ConnAck {
                session_present,
                code: ReasonCode::SUCCESS,
                properties: limits.properties(),
            })
        };
        if !hello.dialect.append(&mut Vec::new(), &connack(false)) {
            return Err(self.refuse_hello(&hello, peer, DisconnectReason::AnswerTooLarge.into()));
        }
        self.trace_hello(&hello, peer);
        let pass =
            self.admit(&hello, peer.ip()).map_err(|refusal| self.refuse_hello(&hello, peer, refusal))?;
        self.cx.traffic.packets_in += 1;
        self.cx.traffic.connections += 1;
        self.cx.traffic.bytes_in += hello.size as u64;
        self.cancel_orphan(&hello.client_id);
        self.last_throttle = None;
        let resumed = self.claim_session(&hello, peer);
        let slot = resumed
            .unwrap_or_else(|| self.begin_session(&hello.client_id, self.cx.broker.host.new_queue_id()));
        self.replace_will(slot, hello.will.clone(), hello.credential);
        let session = &mut self.queues[slot];
        session.expiry = hello.session_expiry.min(self.cx.plan.max_session_expiry);
        (session.credential, session.peer, session.has_seat) = (hello.credential, Some(peer), true);
        let has_new_rules = session.set_rules(&pass);
        let is_persistent = session.is_persistent();
        if is_persistent {
            session.spill = Spill::ALWAYS;
        }
        self.update_routes(slot);
        if has_new_rules || self.review.is_under_way() {
            self.review_subscriptions(slot);
        }
        let id = ConnectionId { slot, token };
        let mut link = Connection::new(
            id,
            Arc::clone(&self.queues[slot].client_id),
            &hello,
            resumed.is_some(),
            &self.cx,
        );
        link.cap_window(&pass, &self.cx);
        link.throttle = self
            .last_throttle
            .take()
            .map(|old| Box::new(Throttle { schedule: old.schedule, ..Throttle::default() }));
        if is_persistent || resumed.is_some() || self.endings.is_pending(&hello.client_id) {
            link.hold_output(&mut self.cx);
        }
        let sent = link.answer(&mut self.cx, |dialect, out| dialect.append(out, &connack(resumed.is_some())));
        sent.expect("its size has been checked");
        self.queues[slot].connect(link, &mut self.cx);
        Ok(id)
    }

    /// The connection that now has this client id.
    pub fn connection_of(&self, client_id: &str) -> Option<Token> {
        self.link_of(client_id).map(|link| link.token)
    }

    /// Closes a connection for a cause outside the engine, once its stored input has been acted on.
    pub fn disconnect(&mut self, link: ConnectionId, cause: DisconnectReason, now: Time) {
        self.begin(now);
        self.evict(link, cause);
    }

    /// Takes the client id from any connection that has it, and returns the session to resume.
    fn claim_session(&mut self, hello: &ConnectRequest, peer: SocketAddr) -> Option<u32> {
        if let Some(old) = self.link_of(&hello.client_id) {
            self.consume_last(old);
            if let Some(session) = self.queues.connected(old) {
                session.note(
                    HistoryEvent::TakenOver(Box::new([session.peer.unwrap_or(peer), peer])),
                    self.cx.now,
                );
                self.close(old.slot, DisconnectReason::TakenOver);
            }
        }
        // A deadline may have passed without its alarm having had its turn.
        self.act_on_absence(self.find(&hello.client_id)?);
        let slot = self.find(&hello.client_id)?;
        if hello.clean_start {
            self.end_session(slot);
            return None;
        }
        Some(slot)
    }

    pub(super) fn evict(&mut self, link: ConnectionId, cause: DisconnectReason) {
        // Acting on its input could take more memory.
        if self.queues.connected(link).is_some() && cause != DisconnectReason::MemoryShortage {
            self.consume_last(link);
        }
        if self.queues.connected(link).is_some() {
            self.close(link.slot, cause);
        }
    }

    /// Applies a client's DISCONNECT, and returns the cause with which to close.
    pub(super) fn handle_disconnect(&mut self, slot: u32, status: Status) -> DisconnectReason {
        let session = &mut self.queues[slot];
        if let Some(expiry) = status.properties.number(Property::SessionExpiry) {
            if !session.is_persistent() && expiry > 0 {
                return DisconnectReason::Protocol("DISCONNECT may not raise a Session Expiry Interval of 0");
            }
            session.expiry = expiry.min(self.cx.plan.max_session_expiry);
        }
        DisconnectReason::Disconnected(status.code)
    }

    pub(super) fn close(&mut self, slot: u32, cause: DisconnectReason) {
        self.file_drops();
        let session = &mut self.queues[slot];
        // A takeover has been noted with its addresses.
        if cause != DisconnectReason::TakenOver {
            session.note(HistoryEvent::Disconnected(cause), self.cx.now);
        }
        if let Some(mut link) = session.disconnect(&mut self.cx) {
            self.last_throttle = link.throttle.take();
            if let Some(peer) = session.peer.filter(|_| link.has_seat) {
                self.cx.broker.seats.lock().free_connection(peer.ip());
            }
            link.close(cause, &mut self.cx);
        }
        self.settle_will(slot, cause);
        self.act_on_absence(slot);
    }

    pub(super) fn handle_session_alarm(&mut self, slot: u32) {
        let session = &mut self.queues[slot];
        session.handle_alarm(&mut self.cx);
        if let (true, address) = (session.can_stop_spilling(), session.address) {
            self.set_spilling(address, false);
        }
        let session = &mut self.queues[slot];
        let Some(link) = &mut session.link else { return self.act_on_absence(slot) };
        if link.intake != Intake::Open {
            // The server is the one that is not listening.
            link.last_heard = self.cx.now;
        }
        if link.silent_at() <= self.cx.now {
            let cause = DisconnectReason::KeepAliveTimeout(link.keep_alive);
            return self.close(slot, cause);
        }
        let (id, has_turn) = (link.id, link.turn() <= self.cx.now);
        session.set_alarm(&mut self.cx);
        if has_turn {
            self.resume(id);
        }
    }

    /// Does what is due for a session that is away, and sets its alarm for the rest.
    pub(super) fn act_on_absence(&mut self, slot: u32) {
        if self.queues[slot].ends_at() <= self.cx.now {
            return self.end_session(slot);
        }
        if self.queues[slot].will_at() <= self.cx.now {
            self.publish_will(slot);
        }
        self.queues[slot].set_alarm(&mut self.cx);
    }

    pub(super) fn begin_session(&mut self, client_id: &str, id: QueueId) -> u32 {
        let sessions = &mut self.queues.sessions;
        let slot = sessions.vacant_key() as u32;
        let address = QueueHandle { id, slot, worker: self.cx.worker, is_group: false };
        let mut session = Session::new(address, client_id.into(), &self.cx);
        session.history = self.archive.take(client_id);
        sessions.insert(session);
        let hash = |&slot: &u32| self.hasher.hash_one(&*sessions[slot as usize].client_id);
        self.names.insert_unique(hash(&slot), slot, hash);
        slot
    }

    pub(super) fn end_session(&mut self, slot: u32) {
        let session = &mut self.queues[slot];
        if session.persistence == Persistence::Persistent {
            self.endings.add(&session.client_id, &mut self.cx.journal);
            let has_expired = session.is_persistent() && session.ends_at() <= self.cx.now;
            session.note(
                if has_expired {
                    HistoryEvent::SessionExpired(session.expiry)
                } else {
                    HistoryEvent::SessionDiscarded
                },
                self.cx.now,
            );
        }
        // One entry deletes all its facts, so none is deleted on its own.
        session.expiry = 0;
        session.leave_log(&mut self.cx);
        self.unsubscribe_all(slot);
        self.publish_will(slot);
        self.queues[slot].end(&mut self.cx);
        self.file_drops();
        let session = self.queues.sessions.remove(slot as usize);
        let name = self.names.find_entry(self.hasher.hash_one(&*session.client_id), |&other| other == slot);
        name.expect("every session is listed by name").remove();
        if !self.review.is_deleted {
            self.archive.file(Arc::clone(&session.client_id), Box::new(session.read_history()), &mut self.cx);
        }
        self.cx.broker.seats.lock().sessions -= u64::from(session.has_seat);
    }

    pub(super) fn find(&self, client_id: &str) -> Option<u32> {
        let is_it = |&slot: &u32| *self.queues[slot].client_id == *client_id;
        self.names.find(self.hasher.hash_one(client_id), is_it).copied()
    }

    pub(super) fn link_of(&self, client_id: &str) -> Option<ConnectionId> {
        self.queues[self.find(client_id)?].link.as_ref().map(|link| link.id)
    }
}
