//! What an operator can see of a broker's clients and groups.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use weirmq_codec::{QoS, SubscriptionOptions, Version};

use super::{QueueName, Queues, Router};
use crate::context::Context;
use crate::observe::{
    Archive, DropReason, Drops, Forecast, History, HistoryRecord, RecentTopic, TrialMessage, WaitReason,
};
use crate::policy::{ClientIdentity, Principal, PublishFlags, QueueFull, QueuedQos0};
use crate::queue::Queue;
use crate::session::Session;
use crate::shared::Group;
use crate::types::{DenyReason, Progress, QueueId, Refusal, Time};

/// The slots that one call looks at. A session with many subscriptions or messages in flight counts as several.
const SLOTS_PER_CALL: u32 = 256;

/// From [`Shard::view`].
#[derive(Clone, Copy)]
pub struct ShardView<'a> {
    queues: &'a Queues,
    archive: &'a Archive,
    router: &'a Router,
    cx: &'a Context,
}

/// A client id that has a session or a history. Looking at it costs little until [`Self::view`].
#[derive(Clone, Copy)]
pub struct ClientRef<'a> {
    pub client_id: &'a Arc<str>,
    session: Option<&'a Session>,
    history: Option<&'a History>,
    cx: &'a Context,
}

/// A shared group. Looking at it costs little until [`Self::view`].
#[derive(Clone, Copy)]
pub struct GroupRef<'a> {
    group: &'a Group,
    cx: &'a Context,
}

pub struct ClientView {
    pub client_id: Arc<str>,
    pub session: Option<SessionView>,
    pub history: History,
}

pub struct SessionView {
    pub principal: Principal,
    /// Why its principal could not connect to it now.
    pub denied: Option<DenyReason>,
    /// Where it last connected from, if that was since the server started.
    pub peer: Option<SocketAddr>,
    pub connection: Option<ConnectionView>,
    /// In seconds; `u32::MAX` is for ever.
    pub session_expiry: u32,
    /// For one that is offline and does expire.
    pub expires_in: Option<Duration>,
    pub subscriptions: Vec<(Box<str>, SubscriptionOptions)>,
    pub in_flight: u64,
    pub queued: u64,
    /// Of the oldest QoS 1 or 2 message in its queue.
    pub oldest_queued: Option<Duration>,
    /// The bytes that it takes in the log, or in memory where they are only there.
    pub storage: u64,
    pub fill: QueueFill,
}

/// How near a queue is to its limits.
#[derive(Clone, Copy, Debug)]
pub struct QueueFill {
    /// Of its QoS 1 and 2 messages.
    pub bytes: u64,
    pub max_bytes: u64,
    pub messages: u64,
    pub max_messages: u64,
    pub when_full: QueueFull,
    pub is_persistent: bool,
}

#[derive(Clone, Copy)]
pub struct ConnectionView {
    pub version: Version,
    pub keep_alive: u16,
    pub receive_maximum: u16,
    /// The same, capped by `max_in_flight`.
    pub max_window: u16,
    /// As it is now. Only before MQTT 5 can it be below that.
    pub window: u16,
    pub is_window_full: bool,
    /// How long its oldest message in flight has been unacknowledged.
    pub oldest_in_flight: Option<Duration>,
    /// How long its acknowledgements have lately taken.
    pub ack_time: Option<Duration>,
    /// Its socket is so full that nothing more is sent.
    pub is_congested: bool,
}

pub struct GroupView {
    /// With its `$share/GROUP/`.
    pub filter: Arc<str>,
    pub members: u32,
    pub connected_members: usize,
    /// The messages that no member holds.
    pub queued: u64,
    pub oldest_queued: Option<Duration>,
    pub storage: u64,
    pub fill: QueueFill,
    pub drops: Drops,
    /// The connected members, and the last few that have left.
    pub member_stats: Vec<MemberView>,
}

pub struct MemberView {
    pub client_id: Arc<str>,
    pub is_connected: bool,
    /// How many messages it has been given, including those that it returned.
    pub messages: u64,
}

impl<'a> ShardView<'a> {
    pub(super) fn new(queues: &'a Queues, archive: &'a Archive, router: &'a Router, cx: &'a Context) -> Self {
        Self { queues, archive, router, cx }
    }

    pub fn client(self, client_id: &str) -> Option<ClientRef<'a>> {
        match self.queues.sessions.find(client_id) {
            Some(slot) => Some(self.with_session(&self.queues.sessions[slot])),
            None => self
                .archive
                .get(client_id)
                .map(|(client_id, history)| self.without_session(client_id, history)),
        }
    }

    /// Shows some clients, from `next_slot` on. With `include_gone`, the last call also shows those that
    /// only have a history.
    pub fn scan_clients(
        self,
        next_slot: &mut u32,
        include_gone: bool,
        mut each: impl FnMut(ClientRef),
    ) -> Progress {
        let sessions = &self.queues.sessions;
        let mut work = 0;
        while *next_slot < sessions.end_of_slots() {
            if work >= SLOTS_PER_CALL as usize {
                return Progress::Unfinished;
            }
            if let Some(session) = sessions.at(*next_slot) {
                work += session.subscriptions().len() / 4 + session.in_flight().len() / 64;
                each(self.with_session(session));
            }
            *next_slot += 1;
            work += 1;
        }
        if include_gone {
            for (client_id, history) in self.archive.iter() {
                each(self.without_session(client_id, history));
            }
        }
        Progress::Done
    }

    /// Like [`Self::scan_clients`].
    pub fn scan_groups(self, next_slot: &mut u32, mut each: impl FnMut(GroupRef)) -> Progress {
        let slots = *next_slot..*next_slot + SLOTS_PER_CALL;
        *next_slot = slots.end;
        for group in slots.filter_map(|slot| self.queues.groups.at(slot)) {
            // One without members is about to be dissolved.
            if group.member_counts().count() > 0 {
                each(GroupRef { group, cx: self.cx });
            }
        }
        Progress::done_if(*next_slot >= self.queues.groups.end_of_slots())
    }

    /// Why a client could not publish this if it connected as this principal now.
    pub fn check_publisher(
        self,
        client_id: &str,
        principal: &Principal,
        topic: &str,
        qos: QoS,
        retain: bool,
    ) -> Result<(), Refusal> {
        let address = self.client(client_id).and_then(|client| client.session?.peer()).map(|peer| peer.ip());
        let client = ClientIdentity { principal, generation: None, client_id, address };
        let authorization = self.cx.broker.policy.read().authorize(client)?;
        if authorization.may_publish(client_id, topic.as_bytes(), PublishFlags { qos, retain }) {
            Ok(())
        } else {
            Err(Refusal::PublishNotAuthorized)
        }
    }

    pub fn recent_topics(self, now: Time) -> Vec<RecentTopic> {
        self.router.recent_topics().list(now)
    }

    /// Whether the store has yet to delete messages that have been purged from this queue.
    pub fn is_purging(self, queue: QueueName) -> bool {
        let Queues { sessions, groups } = self.queues;
        let queue = match queue {
            QueueName::Client(client_id) => sessions.find(client_id).and_then(|slot| sessions[slot].queue()),
            QueueName::Group(filter) => {
                groups.find(filter, self.cx).and_then(|slot| groups.at(slot)).map(Group::queue)
            }
        };
        queue.is_some_and(Queue::is_purging)
    }

    fn with_session(self, session: &'a Session) -> ClientRef<'a> {
        ClientRef {
            client_id: session.client_id(),
            session: Some(session),
            history: session.recorded_history(),
            cx: self.cx,
        }
    }

    fn without_session(self, client_id: &'a Arc<str>, history: &'a History) -> ClientRef<'a> {
        ClientRef { client_id, session: None, history: Some(history), cx: self.cx }
    }
}

impl<'a> ClientRef<'a> {
    pub fn subscriptions(self) -> impl Iterator<Item = (&'a str, SubscriptionOptions)> {
        let all = self.session.into_iter().flat_map(|session| session.subscriptions().iter());
        all.map(|(filter, subscription)| (filter, subscription.grant.options))
    }

    /// For a connector: which of its copies at QoS 0 are queued.
    pub fn queued_qos0(self) -> Option<QueuedQos0> {
        let (_, subscription) =
            self.session.filter(|session| session.is_connector())?.subscriptions().get_index(0)?;
        Some(QueuedQos0::from_subscription_id(subscription.grant.id))
    }

    /// Its history, which is empty if nothing has happened besides its first connection.
    pub fn records(self) -> &'a [HistoryRecord] {
        self.history.map_or(&[], |history| &history.records)
    }

    pub fn is_connected(self) -> bool {
        self.session.is_some_and(|session| session.current_connection().is_some())
    }

    pub fn queued(self) -> u64 {
        self.session.map_or(0, Session::queued)
    }

    /// Those that are queued or in flight.
    pub fn pending(self) -> u64 {
        self.session.map_or(0, Session::pending)
    }

    pub fn storage(self) -> u64 {
        let Some(session) = self.session else { return 0 };
        let logged = self.cx.broker.storage.bytes_of(session.handle().id);
        session.queue().map_or(logged, |queue| queue.bytes(logged))
    }

    /// That of its present or last session. `None` if it has only been refused.
    pub fn principal(self) -> Option<Principal> {
        self.session.map(Session::principal).or(self.history.and_then(History::principal)).cloned()
    }

    /// For a message that matches one of its own subscriptions.
    pub fn forecast(self, message: TrialMessage) -> Forecast {
        self.session
            .map_or(Forecast::Dropped(DropReason::SessionEnded), |session| session.forecast(message, self.cx))
    }

    /// Why it would drop a message that a shared group gave it.
    pub fn would_drop(self, message: TrialMessage) -> Option<DropReason> {
        self.session?.would_drop(message)
    }

    /// Why it could not send a message that a shared group gave it now. Those go before its own queue.
    pub fn shared_wait_reason(self, message: TrialMessage) -> Option<WaitReason> {
        self.session?.wait_reason(message).filter(|&reason| reason != WaitReason::Backlog)
    }

    /// Of the messages in its queue, or 0.
    pub fn mean_message_size(self) -> usize {
        self.session.and_then(Session::queue).map_or(0, Queue::mean_message_size)
    }

    pub fn connection(self, now: Time) -> Option<ConnectionView> {
        let session = self.session?;
        let connection = session.current_connection()?;
        Some(ConnectionView {
            version: connection.version(),
            keep_alive: connection.negotiated().keep_alive,
            receive_maximum: connection.window.receive_maximum(),
            max_window: connection.window.max_size(),
            window: connection.window.size(),
            is_window_full: !session.window_has_room(&connection.window, QoS::AtLeastOnce),
            oldest_in_flight: session.in_flight().oldest(now),
            ack_time: session.in_flight().ack_time(),
            is_congested: connection.writer.is_congested(),
        })
    }

    pub fn view(self, now: Time) -> ClientView {
        let history = match self.session {
            Some(session) => session.read_history(),
            None => self.history.cloned().unwrap_or_default(),
        };
        let session = self.session.map(|session| self.session_view(session, now));
        ClientView { client_id: Arc::clone(self.client_id), session, history }
    }

    fn session_view(self, session: &Session, now: Time) -> SessionView {
        let expires = !self.is_connected() && session.ends_at() != Time::NEVER;
        SessionView {
            principal: session.principal().clone(),
            denied: self.cx.broker.policy.read().authorize(session.identity()).err(),
            peer: session.peer(),
            connection: self.connection(now),
            session_expiry: session.expiry(),
            expires_in: expires.then(|| session.ends_at().until(now)),
            subscriptions: self.subscriptions().map(|(filter, options)| (filter.into(), options)).collect(),
            in_flight: session.in_flight().len() as u64,
            queued: session.queued(),
            oldest_queued: session.queue().and_then(Queue::waits_since).map(|since| now.until(since)),
            storage: self.storage(),
            fill: queue_fill(session.handle().id, session.queue(), session.is_persistent(), self.cx),
        }
    }
}

impl<'a> GroupRef<'a> {
    /// With its `$share/GROUP/`.
    pub fn filter(self) -> &'a Arc<str> {
        self.group.filter()
    }

    /// The messages that no member holds.
    pub fn queued(self) -> u64 {
        self.group.pending()
    }

    pub fn oldest_queued(self, now: Time) -> Option<Duration> {
        self.group.waits_since().map(|since| now.until(since))
    }

    pub fn storage(self) -> u64 {
        self.group.queue().bytes(self.cx.broker.storage.bytes_of(self.group.handle().id))
    }

    pub fn fill(self) -> QueueFill {
        let group = self.group;
        queue_fill(group.handle().id, Some(group.queue()), group.member_counts().has_persistent(), self.cx)
    }

    pub fn forecast(self, message: TrialMessage) -> Forecast {
        self.group.forecast(message, self.cx)
    }

    /// Of the messages in its queue, or 0.
    pub fn mean_message_size(self) -> usize {
        self.group.queue().mean_message_size()
    }

    pub fn view(self, now: Time) -> GroupView {
        let group = self.group;
        let member = |(client_id, is_connected, messages)| MemberView {
            client_id: Arc::clone(client_id),
            is_connected,
            messages,
        };
        GroupView {
            filter: Arc::clone(group.filter()),
            members: group.member_counts().count(),
            connected_members: group.connected_members(),
            queued: self.queued(),
            oldest_queued: self.oldest_queued(now),
            storage: self.storage(),
            fill: self.fill(),
            drops: group.drops(),
            member_stats: group.member_statistics().map(member).collect(),
        }
    }
}

fn queue_fill(id: QueueId, queue: Option<&Queue>, is_persistent: bool, cx: &Context) -> QueueFill {
    QueueFill {
        bytes: cx.broker.storage.queued_in(id).max(queue.map_or(0, Queue::qos12_bytes)),
        max_bytes: if is_persistent { cx.persistent_queue_limit() } else { cx.queue_share() },
        messages: queue.map_or(0, Queue::qos12_len),
        max_messages: cx.plan.max_queued_messages,
        when_full: cx.plan.queue_full,
        is_persistent,
    }
}
