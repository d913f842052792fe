//! What an operator can see of a broker's clients and groups.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use weirmq_codec::{QoS, SubscriptionOptions, Version};

use super::Shard;
use crate::queue::Queue;
use crate::session::Session;
use crate::{CredentialId, Drops, History, HistoryRecord, QueueFull, QueueId, Time};

/// The slots that one call looks at. One with many subscriptions or messages in flight counts as more.
const SLOTS_PER_CALL: usize = 256;

/// A client id that has a session or a history. Looking at it costs little until [`Self::view`].
#[derive(Clone, Copy)]
pub struct ClientRef<'a> {
    pub client_id: &'a Arc<str>,
    session: Option<&'a Session>,
    history: Option<&'a History>,
    shard: &'a Shard,
}

pub struct ClientView {
    pub client_id: Arc<str>,
    pub session: Option<SessionView>,
    pub history: History,
}

pub struct SessionView {
    pub credential: CredentialId,
    /// Where it last connected from, if that was since the server started.
    pub peer: Option<SocketAddr>,
    pub connection: Option<ConnectionView>,
    /// In seconds; `u32::MAX` is for ever.
    pub session_expiry: u32,
    /// For one that is away and does expire.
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
    /// Jobs that no member holds.
    pub queued: u64,
    pub oldest_queued: Option<Duration>,
    pub storage: u64,
    pub fill: QueueFill,
    pub drops: Drops,
    /// The connected members, and the last few that have left.
    pub shares: Vec<MemberView>,
}

pub struct MemberView {
    pub client_id: Arc<str>,
    pub is_connected: bool,
    /// The jobs that it has been handed, also those that it gave back.
    pub jobs: u64,
}

impl<'a> ClientRef<'a> {
    pub fn subscriptions(self) -> impl Iterator<Item = (&'a str, SubscriptionOptions)> {
        let all = self.session.into_iter().flat_map(|session| &session.subscriptions);
        all.map(|(filter, subscription)| (&**filter, subscription.grant.options))
    }

    /// All but a first connection that nothing has followed.
    pub fn records(self) -> &'a [HistoryRecord] {
        self.history.map_or(&[], |history| &history.records)
    }

    pub fn is_connected(self) -> bool {
        self.session.is_some_and(|session| session.link.is_some())
    }

    pub fn queued(self) -> u64 {
        self.session.map_or(0, |session| session.pending() - session.window().len() as u64)
    }

    pub fn storage(self) -> u64 {
        let Some(session) = self.session else { return 0 };
        let logged = self.shard.logged_bytes(session.address.id);
        session.queue().map_or(logged, |queue| queue.bytes(logged))
    }

    pub fn may_receive(self, topic: &str) -> bool {
        self.session
            .and_then(|session| session.access.as_ref())
            .is_none_or(|access| access.may_receive(topic.as_bytes()))
    }

    pub fn may_publish(self, topic: &str) -> bool {
        self.session
            .and_then(|session| session.access.as_ref())
            .is_none_or(|access| access.may_publish(topic.as_bytes()))
    }

    pub fn connection(self, now: Time) -> Option<ConnectionView> {
        let session = self.session?;
        session.link.as_ref().map(|link| ConnectionView {
            version: link.dialect.version,
            keep_alive: link.keep_alive,
            receive_maximum: link.receive_maximum,
            max_window: link.max_window,
            window: link.window,
            is_window_full: !session.has_room(link, QoS::AtLeastOnce),
            oldest_in_flight: session.window().oldest(now),
            ack_time: session.window().ack_time(),
            is_congested: link.is_congested(),
        })
    }

    pub fn view(self, now: Time) -> ClientView {
        let history = self
            .session
            .map(Session::read_history)
            .or(self.history.filter(|_| self.session.is_none()).cloned());
        let session = self.session.map(|session| SessionView {
            credential: session.credential,
            peer: session.peer,
            connection: self.connection(now),
            session_expiry: session.expiry,
            expires_in: Some(session.ends_at())
                .filter(|&at| session.link.is_none() && at != Time::NEVER)
                .map(|at| at.until(now)),
            subscriptions: self.subscriptions().map(|(filter, options)| (filter.into(), options)).collect(),
            in_flight: session.window().len() as u64,
            queued: self.queued(),
            oldest_queued: session.queue().and_then(Queue::waits_since).map(|since| now.until(since)),
            storage: self.storage(),
            fill: self.shard.fill_of(session.address.id, session.queue(), session.is_persistent()),
        });
        ClientView { client_id: Arc::clone(self.client_id), session, history: history.unwrap_or_default() }
    }
}

impl Shard {
    pub fn client(&self, client_id: &str) -> Option<ClientRef<'_>> {
        match self.find(client_id) {
            Some(slot) => Some(self.refer(&self.queues[slot])),
            None => self.archive.get(client_id).map(|filed| self.refer_to_filed(filed)),
        }
    }

    /// Shows some clients, from the slot `next` on, and says whether those were the last. With
    /// `include_gone`, the last call also shows those that only have a history.
    pub fn scan_clients(
        &self,
        next: &mut usize,
        include_gone: bool,
        mut each: impl FnMut(ClientRef),
    ) -> bool {
        let (sessions, mut work) = (&self.queues.sessions, 0);
        while work < SLOTS_PER_CALL && *next < sessions.capacity() {
            if let Some(session) = sessions.get(*next) {
                work += session.subscriptions.len() / 4 + session.window().len() / 64;
                each(self.refer(session));
            }
            (*next, work) = (*next + 1, work + 1);
        }
        let is_done = *next >= sessions.capacity();
        if is_done && include_gone {
            self.archive.iter().for_each(|filed| each(self.refer_to_filed(filed)));
        }
        is_done
    }

    /// Like [`Self::scan_clients`].
    pub fn scan_groups(&self, next: &mut usize, now: Time, mut each: impl FnMut(GroupView)) -> bool {
        let (groups, first) = (&self.queues.groups, std::mem::replace(next, *next + SLOTS_PER_CALL));
        // One without members is about to be dissolved.
        for group in
            (first..*next).filter_map(|slot| groups.get(slot)).filter(|group| group.members.count() > 0)
        {
            let share = |(client_id, is_connected, jobs)| MemberView {
                client_id: Arc::clone(client_id),
                is_connected,
                jobs,
            };
            each(GroupView {
                filter: Arc::clone(&group.filter),
                members: group.members.count(),
                connected_members: group.connected_members(),
                queued: group.pending(),
                oldest_queued: group.waits_since().map(|since| now.until(since)),
                storage: group.queue().bytes(self.logged_bytes(group.address.id)),
                fill: self.fill_of(group.address.id, Some(group.queue()), group.members.has_persistent()),
                drops: group.drops,
                shares: group.shares().map(share).collect(),
            });
        }
        *next >= groups.capacity()
    }

    fn refer<'a>(&'a self, session: &'a Session) -> ClientRef<'a> {
        ClientRef {
            client_id: &session.client_id,
            session: Some(session),
            history: session.history.as_deref(),
            shard: self,
        }
    }

    fn refer_to_filed<'a>(&'a self, (client_id, history): (&'a Arc<str>, &'a History)) -> ClientRef<'a> {
        ClientRef { client_id, session: None, history: Some(history), shard: self }
    }

    fn fill_of(&self, id: QueueId, queue: Option<&Queue>, is_persistent: bool) -> QueueFill {
        QueueFill {
            bytes: self.cx.broker.storage.queued_in(id).max(queue.map_or(0, Queue::reliable_bytes)),
            max_bytes: if is_persistent { self.cx.persistent_queue_limit() } else { self.cx.queue_share() },
            messages: queue.map_or(0, Queue::reliable_len),
            max_messages: self.cx.plan.max_queued_messages,
            when_full: self.cx.plan.queue_full,
            is_persistent,
        }
    }

    fn logged_bytes(&self, queue: QueueId) -> u64 {
        self.cx.broker.storage.bytes_of(queue)
    }
}
