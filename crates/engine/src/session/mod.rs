//! One client's session state. The shard decides when a session begins and ends.

mod backlog;
mod connected;
mod exchanges;
mod forecast;
mod history;
mod in_flight;
mod inbound;
mod membership;
mod memory;
mod outbound;
mod permissions;
mod persistence;
mod read_ahead;
mod replay;
mod resend;
mod subscriptions;
mod system;
mod will;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use self::backlog::{Backlog, Next};
pub(crate) use self::connected::ConnectedSession;
use self::exchanges::hash_packet_id;
use self::history::SessionHistory;
use self::in_flight::InFlight;
use self::in_flight::{InFlightWindow, KeptMessage, SMALL_TABLE_LEN};
pub(crate) use self::inbound::Readiness;
use self::inbound::ReceivedIds;
use self::membership::{Memberships, WaitingShared};
pub(crate) use self::permissions::RulesChange;
use self::persistence::LogState;
use self::replay::{ReplayKey, Replays};
use self::resend::Resends;
pub(crate) use self::subscriptions::{Source, Subscriptions};
pub(crate) use self::system::is_system_filter;
pub(crate) use self::will::DetachedWill;
use crate::connection::{ConnectRequest, Connection, Will};
use crate::context::Context;
use crate::observe::{DropReason, History, HistoryEvent, QueueLabel};
use crate::policy::{Access, Authorization, Plan, Principal};
use crate::queue::{Queue, Spill};
use crate::routing::Persistence;
use crate::types::{
    Charge, CredentialId, Flight, LazyBox, QueueHandle, Stage, Time, TimerHandle, TimerKey, Timers,
};

/// How often a connected session frees the memory that a burst has made it take.
const SHRINK_INTERVAL: Duration = Duration::from_secs(60);
/// A queue keeps twice its client's window of messages in memory, within these bounds.
const MIN_PREFETCH: usize = 64;
const MAX_PREFETCH: usize = 4096;

/// A session is *persistent* if it outlives its connection, and *offline* while it has none.
pub(crate) struct Session {
    handle: QueueHandle,
    client_id: Arc<str>,
    principal: Principal,
    /// Its principal's access rules, if that has any. They stay when the principal is revoked.
    access: Option<Arc<Access>>,
    /// Where it last connected from, if that was since the server started.
    peer: Option<SocketAddr>,
    /// It is among the broker's counted sessions. A session that replaces it inherits that place.
    is_counted: bool,
    /// An operator is ending it.
    is_deleted: bool,
    /// The Session Expiry Interval, in seconds; `u32::MAX` is for ever.
    expiry: u32,
    connection: Option<Box<Connection>>,
    /// When its last connection ended.
    left_at: Time,
    will: Option<Box<Will>>,
    subscriptions: Subscriptions,
    received: ReceivedIds,
    in_flight: LazyBox<InFlightWindow>,
    /// `None` when nothing waits. Only then may a new message be sent at once.
    backlog: Option<Box<Backlog>>,
    memberships: Option<Box<Memberships>>,
    log: LogState,
    history: SessionHistory,
    /// A [`ShardMessage::ResumeSending`] is on its way.
    will_resume_sending: bool,
    timer: TimerHandle,
    charge: Charge,
}

/// Reading.
impl Session {
    #[inline]
    pub fn handle(&self) -> QueueHandle {
        self.handle
    }

    #[inline]
    pub fn client_id(&self) -> &Arc<str> {
        &self.client_id
    }

    pub fn label(&self) -> QueueLabel<'_> {
        QueueLabel { handle: self.handle, name: &self.client_id }
    }

    pub fn principal(&self) -> &Principal {
        &self.principal
    }

    pub fn is_anonymous(&self) -> bool {
        self.principal.id() == CredentialId::ANONYMOUS
    }

    #[inline]
    pub fn is_connector(&self) -> bool {
        self.principal.is_connector()
    }

    pub fn peer(&self) -> Option<SocketAddr> {
        self.peer
    }

    pub fn expiry(&self) -> u32 {
        self.expiry
    }

    #[inline]
    pub fn is_persistent(&self) -> bool {
        self.expiry > 0
    }

    /// `None` while it is offline.
    #[inline]
    pub fn current_connection(&self) -> Option<&Connection> {
        self.connection.as_deref()
    }

    pub fn subscriptions(&self) -> &Subscriptions {
        &self.subscriptions
    }

    pub fn in_flight(&self) -> &InFlightWindow {
        &self.in_flight
    }

    pub fn queue(&self) -> Option<&Queue> {
        self.backlog.as_ref().map(|backlog| &backlog.queue)
    }

    /// The copies that wait to be sent.
    pub fn queued(&self) -> u64 {
        self.backlog.as_ref().map_or(0, |backlog| backlog.len())
    }

    /// The copies that it holds, in flight or waiting.
    pub fn pending(&self) -> u64 {
        self.in_flight.len() as u64 + self.queued()
    }

    /// When it ends, if it is offline and stays so.
    pub fn ends_at(&self) -> Time {
        if self.expiry == u32::MAX { Time::NEVER } else { self.left_at.plus_seconds(self.expiry) }
    }

    fn max_expiry(&self, plan: &Plan) -> u32 {
        if self.is_connector() { u32::MAX } else { plan.max_session_expiry }
    }

    fn prefetch(&self) -> usize {
        let Some(connection) = &self.connection else { return 0 };
        (usize::from(connection.window.max_size()) * 2).clamp(MIN_PREFETCH, MAX_PREFETCH)
    }
}

/// From its beginning to its end.
impl Session {
    /// `history` is that of its client id from earlier sessions.
    pub fn new(
        handle: QueueHandle,
        client_id: Arc<str>,
        history: Option<Box<History>>,
        cx: &Context,
    ) -> Self {
        Self {
            handle,
            client_id,
            principal: Principal::ANONYMOUS,
            access: None,
            peer: None,
            is_counted: true,
            is_deleted: false,
            expiry: 0,
            connection: None,
            left_at: cx.now,
            will: None,
            subscriptions: Subscriptions::default(),
            received: ReceivedIds::default(),
            in_flight: LazyBox::default(),
            backlog: None,
            memberships: None,
            log: LogState::NEW,
            history: SessionHistory::new(history),
            will_resume_sending: false,
            timer: TimerHandle::OFF,
            charge: Charge::new(cx.broker.gauge()),
        }
    }

    /// Leaves its places in the broker's counts to a new connection with its client id.
    pub fn stop_counting(&mut self) {
        self.is_counted = false;
        if let Some(connection) = &mut self.connection {
            connection.stop_counting();
        }
    }

    /// Takes on what an admitted CONNECT asks for. [`Self::connect`] follows.
    pub fn apply_connect(
        &mut self,
        request: &ConnectRequest,
        peer: SocketAddr,
        authorization: &Authorization,
        cx: &mut Context,
    ) -> RulesChange {
        self.record_first_visit();
        self.principal = request.login.principal.clone();
        self.peer = Some(peer);
        self.is_counted = true;
        self.expiry = request.session_expiry.min(self.max_expiry(&cx.plan));
        self.replace_will(request.will.clone(), cx);
        if self.is_persistent() {
            self.log.spill = Spill::ALWAYS;
        }
        self.update_routes(cx);
        self.set_rules(authorization)
    }

    /// Takes a connection that has been given its CONNACK, and starts sending on it.
    pub fn connect(&mut self, connection: Connection, cx: &mut Context) {
        let mut session = ConnectedSession::new(self, connection);
        session.record_connection();
        session.schedule_system_topics(cx);
        if session.is_persistent() || session.log.has_header() {
            session.log_header(cx);
        }
        let prefetch = session.prefetch();
        if let Some(backlog) = &mut session.backlog {
            backlog.queue.set_prefetch(prefetch, cx);
        }
        session.start_resending(cx);
        self.offer_to_groups(cx);
        self.resume_sending(cx);
        self.schedule_timer(cx);
        self.update_charge();
    }

    /// Gives up whatever cannot wait for the next connection.
    fn go_offline(&mut self, cx: &mut Context) {
        self.left_at = cx.now;
        cx.budget.consume(self.in_flight.len() * 256);
        self.withdraw_from_groups(cx);
        self.in_flight.handle_disconnect();
        if self.is_persistent() {
            self.log_header(cx);
            if let Some(backlog) = &mut self.backlog {
                backlog.handle_offline(cx);
            }
        }
        self.shrink();
    }

    /// Has its history say that an operator ended it, once it ends.
    pub fn mark_deleted(&mut self) {
        self.is_deleted = true;
    }

    /// The first step in ending an offline session: it stops being persistent and leaves the log. The shard then
    /// removes its subscriptions, publishes its will, and calls [`Self::finish_ending`].
    pub fn begin_ending(&mut self, cx: &mut Context) {
        debug_assert!(self.connection.is_none());
        if self.is_deleted {
            self.record(HistoryEvent::SessionDeleted, cx.now);
        } else if self.route_persistence() == Persistence::Persistent {
            let event = if self.is_persistent() && self.ends_at() <= cx.now {
                HistoryEvent::SessionExpired(self.expiry)
            } else {
                HistoryEvent::SessionDiscarded
            };
            self.record(event, cx.now);
        }
        // One entry deletes all its state records, so none need be deleted on its own.
        self.expiry = 0;
        self.leave_log(cx);
    }

    /// Accounts for all that it still holds.
    pub fn finish_ending(&mut self, cx: &mut Context) {
        // A client that has sent PUBREC has the message, whether or not the exchange is finished.
        let received = self.in_flight.count_at(Stage::Released) as u64;
        cx.accounting.count_delivered(received);
        cx.accounting.count_dropped(self.label(), None, DropReason::SessionEnded, self.pending() - received);
        if let Some(backlog) = self.backlog.take() {
            backlog.queue.close(cx);
        }
        cx.timers.cancel(&mut self.timer, TimerKey::Session(self.handle.slot));
        if self.is_counted {
            cx.broker.connection_counts.lock().remove_session();
        }
    }

    /// Drops what it has queued, and the QoS 1 messages that it is due to resend. Returns how many that is.
    pub fn purge(&mut self, cx: &mut Context) -> u64 {
        let mut count = self.backlog.as_mut().map_or(0, |backlog| backlog.queue.purge(cx));
        for Flight { packet_id, stage } in self.in_flight.in_order() {
            if stage == Stage::AtLeastOnce
                && self.in_flight.get(packet_id).is_some_and(|entry| entry.needs_resend())
            {
                self.finish_exchange(packet_id, stage, Some(DropReason::Purged), cx);
                count += 1;
            }
        }
        self.resume_sending_later(cx);
        count
    }

    /// Its backlog, which is made if it has none.
    fn ensure_backlog(&mut self) -> &mut Backlog {
        let prefetch = self.prefetch();
        self.backlog
            .get_or_insert_with(|| Box::new(Backlog::new(self.handle, Arc::clone(&self.client_id), prefetch)))
    }
}

/// Its timer.
impl Session {
    /// Does the housekeeping that is due, and leaves the timer off.
    pub fn handle_timer(&mut self, cx: &mut Context) {
        cx.timers.cancel(&mut self.timer, TimerKey::Session(self.handle.slot));
        if let Some(backlog) = &mut self.backlog {
            backlog.queue.sweep(cx);
            backlog.replays.handle_timer(cx.now);
            // A replay may have been waiting for memory, or for the next month's traffic.
            self.resume_sending_later(cx);
        }
        self.return_stuck_shared(cx);
        if let Some(mut session) = self.connected() {
            session.refresh_system_topics(cx);
            session.history.forget_if_stale(cx.now);
        }
        self.shrink();
        if self.can_stop_spilling() {
            self.set_spill(Spill::Off, cx);
        }
    }

    /// Sets the timer for the soonest of its deadlines.
    pub fn schedule_timer(&mut self, cx: &mut Context) {
        let mut deadline = self.backlog.as_ref().map_or(Time::NEVER, |backlog| backlog.deadline());
        if let Some(connection) = &self.connection {
            deadline = deadline
                .min(connection.keep_alive_deadline())
                .min(connection.authentication.expires_at())
                .min(connection.system_topics_at())
                .min(cx.now + SHRINK_INTERVAL);
            // A publish that its rates now allow may still wait for something else, which then resumes it.
            if connection.publish_turn() > cx.now {
                deadline = deadline.min(connection.publish_turn());
            }
        } else {
            deadline = deadline.min(self.ends_at()).min(self.will_due_at());
        }
        self.schedule_by(deadline, &mut cx.timers);
    }

    fn schedule_by(&mut self, deadline: Time, timers: &mut Timers) {
        timers.schedule_by(&mut self.timer, TimerKey::Session(self.handle.slot), deadline);
    }
}
