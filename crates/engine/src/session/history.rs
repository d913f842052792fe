//! What a session records in its client's history.

use weirmq_codec::{QoS, ReasonCode, Version};

use super::{ConnectedSession, Session};
use crate::context::Context;
use crate::observe::{
    Accounting, ConnectionParams, DropReason, History, HistoryEvent, RefusedTopic, TraceKind, clip,
};
use crate::routing::Recipients;
use crate::types::{DisconnectReason, MessageRef, Refusal, Time};

/// A window up to this size was chosen to protect a small device. The Mosquitto clients state 20 by default.
const SMALL_WINDOW: u16 = 16;

pub(super) struct SessionHistory {
    /// `None` until something happens besides its first connection, so that quiet sessions cost little.
    recorded: Option<Box<History>>,
    /// That connection, once it has ended and while nothing is recorded.
    first_visit: Option<Box<Visit>>,
    /// The low bits of the second in which [`HistoryEvent::MessageLowered`] was last recorded.
    lowered_second: u32,
    /// How many more messages have been lowered in that second.
    lowered_unrecorded: u32,
}

/// A connection that has ended. The session has its address, and the time of its end.
struct Visit {
    params: ConnectionParams,
    connected_at: Time,
    ending: Ending,
}

/// The usual reasons for which a connection ends, which take far less memory than a [`DisconnectReason`].
#[derive(Clone, Copy)]
enum Ending {
    Disconnected(ReasonCode),
    ConnectionLost,
    KeepAliveTimeout,
}

impl Visit {
    /// `None` if the reason is not a usual one.
    fn new(params: ConnectionParams, connected_at: Time, reason: DisconnectReason) -> Option<Self> {
        let ending = match reason {
            DisconnectReason::Disconnected(code) => Ending::Disconnected(code),
            DisconnectReason::ConnectionLost => Ending::ConnectionLost,
            DisconnectReason::KeepAliveTimeout(_) => Ending::KeepAliveTimeout,
            _ => return None,
        };
        Some(Self { params, connected_at, ending })
    }

    fn reason(&self) -> DisconnectReason {
        match self.ending {
            Ending::Disconnected(code) => DisconnectReason::Disconnected(code),
            Ending::ConnectionLost => DisconnectReason::ConnectionLost,
            Ending::KeepAliveTimeout => DisconnectReason::KeepAliveTimeout(self.params.keep_alive),
        }
    }
}

impl SessionHistory {
    pub fn new(recorded: Option<Box<History>>) -> Self {
        Self { recorded, first_visit: None, lowered_second: 0, lowered_unrecorded: 0 }
    }

    #[inline]
    pub fn memory(&self) -> usize {
        self.recorded.as_ref().map_or(0, |history| history.memory())
            + self.first_visit.as_ref().map_or(0, |_| size_of::<Visit>())
    }

    pub fn forget_if_stale(&mut self, now: Time) {
        self.recorded.take_if(|history| history.stale_at() <= now);
    }
}

impl Session {
    pub fn record(&mut self, event: HistoryEvent, now: Time) {
        self.record_many(event, 1, now);
    }

    pub fn record_many(&mut self, event: HistoryEvent, count: u64, now: Time) {
        let history = self.history.recorded.take().unwrap_or_else(|| Box::new(self.read_history()));
        self.history.first_visit = None;
        let history = self.history.recorded.insert(history);
        if self.charge.is_budget_spent() {
            history.add_without_growing(event, count, now);
        } else {
            history.add(event, count, now);
        }
        self.update_charge();
    }

    /// `None` if nothing has happened besides its first connection.
    pub fn recorded_history(&self) -> Option<&History> {
        self.history.recorded.as_deref()
    }

    /// A copy of its history, with all that has yet to be recorded there.
    pub fn read_history(&self) -> History {
        let Some(recorded) = self.recorded_history() else {
            let mut history = History::default();
            if let (Some(visit), Some(peer)) = (&self.history.first_visit, self.peer) {
                history.add(HistoryEvent::Connected(peer, visit.params), 1, visit.connected_at);
                history.add(HistoryEvent::Disconnected(visit.reason()), 1, self.left_at);
            } else if let Some((event, at)) = self.connection_event() {
                history.add(event, 1, at);
            }
            return history;
        };
        let mut history = recorded.clone();
        if let Some(record) = history
            .records
            .iter_mut()
            .rfind(|record| matches!(record.event, HistoryEvent::MessageLowered(..)))
        {
            record.count += u64::from(self.history.lowered_unrecorded);
        }
        history
    }

    /// Whether its client gets a new session with each connection, as far as its history shows.
    pub fn is_new_each_time(&self) -> bool {
        let mut records = self.history.recorded.iter().flat_map(|history| &history.records);
        let is_clean_start =
            self.connection.as_ref().is_some_and(|connection| connection.negotiated().clean_start);
        !self.is_persistent()
            || (is_clean_start && records.any(|record| record.event == HistoryEvent::SessionDiscarded))
    }

    fn connection_event(&self) -> Option<(HistoryEvent, Time)> {
        let connection = self.connection.as_ref()?;
        let negotiated = connection.negotiated();
        let params = ConnectionParams {
            version: connection.version(),
            clean_start: negotiated.clean_start,
            session_present: negotiated.session_present,
            keep_alive: negotiated.keep_alive,
            session_expiry: self.expiry,
            receive_maximum: connection.window.receive_maximum(),
            window: connection.window.max_size(),
            max_packet_size: connection.writer.capabilities().max_packet_size,
        };
        Some((HistoryEvent::Connected(self.peer?, params), negotiated.connected_at))
    }

    pub(super) fn record_connection(&mut self) {
        if self.history.recorded.is_some()
            && let Some((event, at)) = self.connection_event()
        {
            self.record(event, at);
        }
    }

    /// Must come before a new connection replaces the address of the last.
    pub(super) fn record_first_visit(&mut self) {
        if self.history.first_visit.is_some() {
            self.history = SessionHistory::new(Some(Box::new(self.read_history())));
        }
    }

    pub(super) fn record_disconnection(&mut self, reason: DisconnectReason, now: Time) {
        match self.connection_event().filter(|_| self.history.recorded.is_none()) {
            Some((HistoryEvent::Connected(_, params), at))
                if let Some(visit) = Visit::new(params, at, reason) =>
            {
                self.history.first_visit = Some(Box::new(visit));
            }
            _ => self.record(HistoryEvent::Disconnected(reason), now),
        }
    }

    /// This can happen with every message, so it is recorded once a second and only counted in between.
    #[inline]
    pub(super) fn record_lowered(&mut self, message: &MessageRef, qos: QoS, now: Time) {
        let second = (now.0 / 1024) as u32;
        if self.history.lowered_second == second {
            self.history.lowered_unrecorded += 1;
        } else {
            self.record_first_lowered(message, qos, second, now);
        }
    }

    #[cold]
    fn record_first_lowered(&mut self, message: &MessageRef, qos: QoS, second: u32, now: Time) {
        let history = SessionHistory::new(Some(Box::new(self.read_history())));
        self.history = SessionHistory { lowered_second: second, ..history };
        self.record(HistoryEvent::MessageLowered(clip(message.topic), message.envelope.qos, qos), now);
    }

    /// For an exchange that has ended with its message dropped, or while somebody is watching.
    #[cold]
    pub(super) fn record_finished(
        &self,
        packet_id: u16,
        dropped: Option<DropReason>,
        accounting: &mut Accounting,
    ) {
        let tracer = accounting.tracer();
        let topic = tracer
            .and_then(|tracer| tracer.topic_of(&self.client_id, TraceKind::Out, packet_id))
            .map(Vec::from);
        let topic = topic.as_deref();
        match dropped {
            None => accounting
                .trace(TraceKind::Delivered, &self.client_id, topic, || format!("#{packet_id} acknowledged")),
            Some(reason) => accounting.count_dropped(self.label(), topic, reason, 1),
        }
    }

    /// Accounts for a message that the session has published and also subscribes to.
    pub fn record_own_message(&mut self, topic: &[u8], recipients: &Recipients, cx: &mut Context) {
        if recipients.is_hidden_by_no_local() {
            cx.accounting.count_routed(1);
            cx.accounting.count_dropped(self.label(), Some(topic), DropReason::NoLocal, 1);
        } else if self.connection.as_ref().is_some_and(|connection| connection.version() != Version::V5) {
            self.record(HistoryEvent::Echo, cx.now);
        }
    }

    pub fn record_refused_publish(&mut self, topic: &[u8], refusal: &Refusal, cx: &mut Context) {
        cx.budget.consume(1024);
        cx.accounting.trace(TraceKind::Refused, &self.client_id, Some(topic), || {
            format!("{}: {refusal}", refusal.code())
        });
        self.record(HistoryEvent::PublishRefused(RefusedTopic::new(topic, refusal)), cx.now);
    }
}

impl ConnectedSession<'_> {
    #[inline]
    pub(super) fn record_qos0_sent(&mut self, topic: &[u8], cx: &Context) {
        if self.connection().window.size() <= SMALL_WINDOW || cx.accounting.is_traced() {
            self.count_qos0_burst(topic, cx);
        }
    }

    #[inline(never)]
    fn count_qos0_burst(&mut self, topic: &[u8], cx: &Context) {
        cx.accounting.trace(TraceKind::Delivered, &self.client_id, Some(topic), || "at QoS 0".into());
        let sent_this_second = self.connection().count_qos0(cx.now);
        let window = self.connection().window.size();
        if window <= SMALL_WINDOW && sent_this_second == window.max(4) + 1 {
            self.record(HistoryEvent::Qos0Burst(window), cx.now);
        }
    }
}
