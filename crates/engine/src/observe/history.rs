//! What has happened to one client id: a short list in which repeats are folded into a count.

use std::mem::discriminant;
use std::net::SocketAddr;
use std::time::Duration;

use weirmq_codec::{QoS, ReasonCode, Version};

use super::{DropReason, Drops};
use crate::policy::Principal;
use crate::types::{DisconnectReason, MAX_CLIENT_ID_BYTES, Refusal, Time, block_bytes};

const MAX_RECORDS: usize = 24;
/// A repeat that comes later than this starts a record of its own, so that a count covers one episode.
const FOLD_WITHIN: Duration = Duration::from_secs(10 * 60);
pub const HISTORY_TIME: Duration = Duration::from_secs(24 * 60 * 60);
/// Topics and filters are cut short after this many bytes.
const MAX_TEXT_BYTES: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct History {
    /// In the order of their last occurrence.
    pub records: Vec<HistoryRecord>,
    /// That of its last session, once that has ended.
    principal: Option<Principal>,
    dropped: Option<Box<Drops>>,
    /// The heap memory of the events.
    text_bytes: u32,
}

#[derive(Clone, Debug)]
pub struct HistoryRecord {
    /// With the details of its last occurrence.
    pub event: HistoryEvent,
    pub count: u64,
    pub first: Time,
    pub last: Time,
}

#[derive(Clone, Debug, PartialEq)]
pub enum HistoryEvent {
    Connected(SocketAddr, ConnectionParams),
    Refused(Box<RefusedConnect>),
    Disconnected(DisconnectReason),
    /// The old connection's address, and the new one's.
    TakenOver(Box<[SocketAddr; 2]>),
    /// A persistent session's Session Expiry Interval, in seconds, has passed.
    SessionExpired(u32),
    /// A Clean Start, or a DISCONNECT with a session expiry of 0, has ended a persistent session.
    SessionDiscarded,
    /// An operator has ended its session.
    SessionDeleted,
    /// This includes a subscription that new rules or a new plan have ended.
    SubscriptionRefused(Box<RefusedTopic>),
    NoLocalOnShared(Box<str>),
    /// A subscription with Retain Handling 1, on a session that is new each time.
    RetainHandlingWithoutEffect(Box<str>),
    /// The plan's `max_qos` has lowered a subscription from the first QoS to the second.
    SubscriptionLowered(Box<str>, QoS, QoS),
    PublishRefused(Box<RefusedTopic>),
    Dropped(DropReason),
    /// A subscription has lowered a message on this topic from the first QoS to the second.
    MessageLowered(Box<str>, QoS, QoS),
    /// It has this small window, and was sent more QoS 0 messages than that in a second.
    Qos0Burst(u16),
    /// A client from before MQTT 5 got its own message back.
    Echo,
    /// Its publishes have filled the server's Receive Maximum.
    ReceiveMaximumReached(u16),
    /// It has published beyond the server's Receive Maximum.
    Overran(u16),
    /// A limit of this many publishes a second has slowed it.
    Slowed(u32, RateKey),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RateKey {
    /// `client_messages_per_second`
    Client,
    /// `messages_per_second`
    Broker,
}

/// What was agreed in CONNECT and CONNACK.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ConnectionParams {
    pub version: Version,
    pub clean_start: bool,
    pub session_present: bool,
    pub keep_alive: u16,
    /// In seconds; `u32::MAX` is for ever.
    pub session_expiry: u32,
    pub receive_maximum: u16,
    /// Its Receive Maximum, capped by `max_in_flight`. Before MQTT 5, the window may widen up to this.
    pub window: u16,
    pub max_packet_size: u32,
}

/// A connection that was refused, or that failed before its CONNECT.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct RefusedConnect {
    pub peer: SocketAddr,
    pub refusal: Refusal,
    pub identity: ClaimedIdentity,
}

/// Who a refused client said that it was.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum ClaimedIdentity {
    /// It did not get as far as saying.
    Unstated,
    Anonymous,
    /// It has sent a token or a certificate, and no username.
    Unnamed,
    /// No credential has this username.
    UnknownUser(Box<str>),
    /// Its username is not kept, as it looks like a password in the wrong field.
    MisplacedPassword,
    User(Box<str>),
    /// Its credential's role is not among those of the listener.
    UserOfOtherListener(Box<str>),
}

impl ClaimedIdentity {
    /// The name is cut short if it is long.
    pub fn unknown_user(username: &str) -> Self {
        Self::UnknownUser(clip(username.as_bytes()))
    }

    /// The name is cut short if it is long.
    pub fn user(username: &str) -> Self {
        Self::User(clip(username.as_bytes()))
    }

    pub fn username(&self) -> Option<&str> {
        match self {
            Self::UnknownUser(name) | Self::User(name) | Self::UserOfOtherListener(name) => Some(name),
            Self::Unstated | Self::Unnamed | Self::Anonymous | Self::MisplacedPassword => None,
        }
    }
}

impl RefusedConnect {
    /// The name under which it is recorded: its client id, or else its address.
    pub fn history_key(&self, client_id: &str) -> String {
        let is_valid =
            (1..=MAX_CLIENT_ID_BYTES).contains(&client_id.len()) && !client_id.contains(char::is_control);
        if is_valid { client_id.into() } else { self.peer.ip().to_string() }
    }

    /// The code of its CONNACK on MQTT 5.0. `None` if it failed before its CONNECT.
    pub fn code(&self) -> Option<ReasonCode> {
        (!matches!(self.refusal, Refusal::Handshake(_))).then(|| self.refusal.code())
    }
}

impl std::fmt::Display for RefusedConnect {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "from {}", self.peer)?;
        match &self.identity {
            ClaimedIdentity::Unstated | ClaimedIdentity::Unnamed => {}
            ClaimedIdentity::Anonymous => write!(f, " without a username")?,
            ClaimedIdentity::UnknownUser(name) => write!(f, " with the unknown username {name:?}")?,
            ClaimedIdentity::MisplacedPassword => write!(f, " with an unknown username")?,
            ClaimedIdentity::User(name) | ClaimedIdentity::UserOfOtherListener(name) => {
                write!(f, " as {name:?}")?
            }
        }
        if let Some(code) = self.code() {
            write!(f, ": {code}")?;
        }
        write!(f, ": {}", self.refusal)
    }
}

/// A filter or a topic that was refused.
#[derive(Clone, Debug, PartialEq)]
pub struct RefusedTopic {
    /// The topic name or filter, cut short if it is long.
    pub topic: Box<str>,
    pub refusal: Refusal,
}

impl RefusedTopic {
    pub(crate) fn new(topic: &[u8], refusal: &Refusal) -> Box<Self> {
        Box::new(Self { topic: clip(topic), refusal: refusal.clone() })
    }
}

impl HistoryEvent {
    /// The reason code that the server sent for it, if any.
    pub fn code(&self) -> Option<ReasonCode> {
        match self {
            Self::Refused(refused) => refused.code(),
            Self::SubscriptionRefused(refused) | Self::PublishRefused(refused) => {
                Some(refused.refusal.code())
            }
            Self::Disconnected(reason) => reason.reason_code(),
            _ => None,
        }
    }

    /// The heap memory that it holds.
    fn memory(&self) -> u32 {
        let bytes = match self {
            Self::Refused(refused) => {
                let username = refused.identity.username().map_or(0, str::len);
                size_of::<RefusedConnect>() + refused.refusal.memory() + username
            }
            Self::SubscriptionRefused(refused) | Self::PublishRefused(refused) => {
                size_of::<RefusedTopic>() + refused.topic.len() + refused.refusal.memory()
            }
            Self::TakenOver(addresses) => size_of_val(&**addresses),
            Self::NoLocalOnShared(text)
            | Self::RetainHandlingWithoutEffect(text)
            | Self::SubscriptionLowered(text, ..)
            | Self::MessageLowered(text, ..) => text.len(),
            _ => 0,
        };
        block_bytes(bytes) as u32
    }

    fn is_repeat_of(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Connected(a, these), Self::Connected(b, those)) => a.ip() == b.ip() && these == those,
            (Self::Refused(a), Self::Refused(b)) => a.refusal == b.refusal && a.identity == b.identity,
            (
                Self::Disconnected(DisconnectReason::Decode(_)),
                Self::Disconnected(DisconnectReason::Decode(_)),
            ) => self.code() == other.code(),
            (Self::SubscriptionRefused(a), Self::SubscriptionRefused(b))
            | (Self::PublishRefused(a), Self::PublishRefused(b)) => a.refusal == b.refusal,
            (Self::Disconnected(_) | Self::Dropped(_) | Self::Slowed(..), _) => self == other,
            _ => discriminant(self) == discriminant(other),
        }
    }
}

impl History {
    pub fn principal(&self) -> Option<&Principal> {
        self.principal.as_ref()
    }

    pub(crate) fn set_principal(&mut self, principal: Principal) {
        self.principal = Some(principal);
    }

    pub(crate) fn add(&mut self, event: HistoryEvent, count: u64, now: Time) {
        self.add_within(MAX_RECORDS, event, count, now);
    }

    /// For a server that is short of memory: a new record takes the place of the oldest.
    pub(crate) fn add_without_growing(&mut self, event: HistoryEvent, count: u64, now: Time) {
        self.add_within(self.records.len().max(2), event, count, now);
    }

    fn add_within(&mut self, most_records: usize, event: HistoryEvent, count: u64, now: Time) {
        if let HistoryEvent::Dropped(reason) = event {
            self.dropped.get_or_insert_default().add(reason, count);
        }
        let is_repeat =
            |record: &HistoryRecord| now <= record.last + FOLD_WITHIN && event.is_repeat_of(&record.event);
        let (before, first) = match self.records.iter().rposition(is_repeat).map(|index| self.remove(index)) {
            Some(old) => (old.count, old.first),
            None => (0, now),
        };
        if self.records.len() >= most_records {
            self.remove(0);
        }
        self.records.reserve_exact(1);
        self.text_bytes += event.memory();
        self.records.push(HistoryRecord { event, count: before + count, first, last: now });
    }

    fn remove(&mut self, index: usize) -> HistoryRecord {
        let record = self.records.remove(index);
        self.text_bytes -= record.event.memory();
        record
    }

    /// Copies for this client that were dropped, for as long as it has had a history.
    pub fn dropped(&self) -> Drops {
        self.dropped.as_deref().copied().unwrap_or_default()
    }

    pub fn last_connection_params(&self) -> Option<ConnectionParams> {
        self.records.iter().rev().find_map(|record| match record.event {
            HistoryEvent::Connected(_, params) => Some(params),
            _ => None,
        })
    }

    /// When it can be forgotten, if nothing more happens.
    pub(crate) fn stale_at(&self) -> Time {
        self.records.last().map_or(Time(0), |record| record.last + HISTORY_TIME)
    }

    pub(crate) fn has_only_refusals(&self) -> bool {
        self.records.iter().all(|record| matches!(record.event, HistoryEvent::Refused(_)))
    }

    /// The memory that it holds.
    #[inline]
    pub(crate) fn memory(&self) -> usize {
        let dropped = if self.dropped.is_some() { size_of::<Drops>() } else { 0 };
        let principal = self.principal.as_ref().map_or(0, Principal::memory);
        size_of::<Self>()
            + dropped
            + principal
            + block_bytes(size_of_val(&self.records[..]))
            + self.text_bytes as usize
    }
}

/// Makes text of a client's topic or filter, and cuts it short if it is long.
pub(crate) fn clip(text: &[u8]) -> Box<str> {
    let kept = String::from_utf8_lossy(&text[..text.len().min(MAX_TEXT_BYTES)]);
    if text.len() > MAX_TEXT_BYTES { format!("{kept}...").into() } else { kept.into() }
}
