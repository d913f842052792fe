//! Watching a broker's packets, and what becomes of each message.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use hashbrown::HashMap;
use parking_lot::{Mutex, RwLock};
use weirmq_codec::topic::Filter;
use weirmq_codec::{Detail, Frame, MAX_PACKET_BYTES, Packet, PacketType, Version, describe};

use super::{DropReason, clip};
use crate::types::Time;

/// The most traces of one broker at a time. Each costs time for every packet.
pub const MAX_WATCHERS: usize = 8;
/// The most events that wait for one watcher. Further ones are only counted, before any work is spent on them.
const BUFFERED_EVENTS: usize = 1024;
const MAX_TEXT_BYTES: usize = 1024;
/// Open exchanges whose topics are remembered, so that their acknowledgements can be shown with them.
const MAX_EXCHANGES: usize = 16_384;

/// One running trace. Shards add to it, and its owner takes from it.
pub struct Watcher {
    client_id: Option<String>,
    /// The filters of the shared groups that this client is a member of.
    groups: RwLock<Vec<Box<str>>>,
    /// A valid filter.
    filter: Option<String>,
    events: Mutex<Vec<TraceEvent>>,
    waiting: AtomicUsize,
    skipped: AtomicU64,
    is_closed: AtomicBool,
}

pub struct TraceEvent {
    pub at: Time,
    pub kind: TraceKind,
    /// A client id, or the filter of a shared group.
    pub client_id: Box<str>,
    pub topic: Option<Box<str>>,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TraceKind {
    /// A packet from the client.
    In,
    /// A packet for the client, when it is made. It may still have to wait for the disk or the socket.
    Out,
    Routed,
    Refused,
    Queued,
    Delivered,
    Dropped(DropReason),
    Closed,
}

impl Watcher {
    /// With a filter, it sees only what is about a matching topic.
    pub fn new(client_id: Option<String>, filter: Option<Filter>) -> Arc<Self> {
        Arc::new(Self {
            client_id,
            groups: RwLock::default(),
            filter: filter.map(|filter| filter.pattern().into()),
            events: Mutex::default(),
            waiting: AtomicUsize::new(0),
            skipped: AtomicU64::new(0),
            is_closed: AtomicBool::new(false),
        })
    }

    pub fn client_id(&self) -> Option<&str> {
        self.client_id.as_deref()
    }

    /// Has a trace of one client also show what happens in these shared groups, where its messages wait.
    pub fn set_groups(&self, filters: Vec<Box<str>>) {
        *self.groups.write() = filters;
    }

    /// Returns the buffered events, and how many later ones were skipped because the buffer was full.
    pub fn take(&self) -> (Vec<TraceEvent>, u64) {
        let mut events = self.events.lock();
        let skipped = self.skipped.swap(0, Relaxed);
        self.waiting.store(0, Relaxed);
        (std::mem::take(&mut events), skipped)
    }

    /// Ends the trace. Each shard drops it when it next runs.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    fn wants(&self, client_id: &str, topic: Option<&[u8]>) -> bool {
        let matches =
            |pattern: &String| topic.is_some_and(|topic| Filter::from_pattern(pattern).matches(topic));
        let is_its_group = || {
            client_id.starts_with("$share/") && self.groups.read().iter().any(|group| **group == *client_id)
        };
        let is_wanted = self.client_id.as_ref().is_none_or(|wanted| wanted == client_id || is_its_group())
            && self.filter.as_ref().is_none_or(matches);
        let has_room = self.waiting.load(Relaxed) < BUFFERED_EVENTS;
        if is_wanted && !has_room {
            self.skipped.fetch_add(1, Relaxed);
        }
        is_wanted && has_room
    }
}

#[derive(Debug)]
pub struct TooManyWatchers;

/// One shard's watchers.
pub(crate) struct Tracer {
    watchers: Vec<Arc<Watcher>>,
    now: Time,
    /// The topics of open exchanges, by client id, the direction of the PUBLISH, and its packet id.
    exchanges: HashMap<(Arc<str>, TraceKind, u16), Box<[u8]>>,
}

impl Tracer {
    pub(super) fn new(now: Time) -> Self {
        Self { watchers: Vec::new(), now, exchanges: HashMap::new() }
    }

    pub(super) fn set_time(&mut self, now: Time) {
        self.now = now;
    }

    pub(super) fn add(&mut self, watcher: Arc<Watcher>) -> Result<(), TooManyWatchers> {
        self.remove_closed();
        if self.watchers.len() >= MAX_WATCHERS {
            return Err(TooManyWatchers);
        }
        self.watchers.push(watcher);
        Ok(())
    }

    pub(super) fn remove_closed(&mut self) {
        self.watchers.retain(|watcher| !watcher.is_closed.load(Relaxed));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.watchers.is_empty()
    }

    /// Returns `true` if any watcher has taken the event.
    #[cold]
    pub(super) fn event(
        &self,
        kind: TraceKind,
        client_id: &str,
        topic: Option<&[u8]>,
        text: &dyn Fn() -> String,
    ) -> bool {
        let mut is_taken = false;
        for watcher in self.watchers.iter().filter(|watcher| watcher.wants(client_id, topic)) {
            let mut text = text();
            text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
            text.shrink_to_fit();
            let mut events = watcher.events.lock();
            events.push(TraceEvent {
                at: self.now,
                kind,
                client_id: client_id.into(),
                topic: topic.map(clip),
                text,
            });
            watcher.waiting.store(events.len(), Relaxed);
            is_taken = true;
        }
        is_taken
    }

    /// `direction` is [`TraceKind::In`] or [`TraceKind::Out`].
    #[cold]
    pub fn packet(&mut self, direction: TraceKind, client_id: &Arc<str>, packet: &Packet) {
        let text = || describe(packet, Detail::Redacted);
        match packet {
            Packet::Publish(publish) => {
                let is_taken = self.event(direction, client_id, Some(publish.topic), &text);
                if publish.qos.needs_ack() {
                    let topic = Some(publish.topic).filter(|topic| is_taken && topic.len() <= MAX_TEXT_BYTES);
                    self.remember_topic((Arc::clone(client_id), direction, publish.packet_id), topic);
                }
            }
            Packet::Ack(ack) => {
                let opposite = if direction == TraceKind::In { TraceKind::Out } else { TraceKind::In };
                let publish_direction = if ack.kind == PacketType::PubRel { direction } else { opposite };
                let topic = self.topic_of(client_id, publish_direction, ack.packet_id);
                self.event(direction, client_id, topic, &text);
            }
            _ => {
                self.event(direction, client_id, None, &text);
            }
        }
    }

    fn remember_topic(&mut self, exchange: (Arc<str>, TraceKind, u16), topic: Option<&[u8]>) {
        if self.exchanges.len() == MAX_EXCHANGES {
            self.exchanges.clear();
        }
        if let Some(topic) = topic {
            self.exchanges.insert(exchange, topic.into());
        } else if !self.exchanges.is_empty() {
            self.exchanges.remove(&exchange);
        }
    }

    /// Like [`Self::packet`], for an encoded packet on its way to a client.
    #[cold]
    pub fn encoded_packet(&mut self, client_id: &Arc<str>, bytes: &[u8], version: Version) {
        let frame = Frame::split(bytes, MAX_PACKET_BYTES).ok().flatten();
        if let Some(packet) = frame.and_then(|frame| Packet::decode(frame, version).ok()) {
            self.packet(TraceKind::Out, client_id, &packet);
        }
    }

    /// The topic of a PUBLISH that a watcher has seen.
    pub fn topic_of(&self, client_id: &Arc<str>, direction: TraceKind, packet_id: u16) -> Option<&[u8]> {
        if self.exchanges.is_empty() {
            return None;
        }
        self.exchanges.get(&(Arc::clone(client_id), direction, packet_id)).map(|topic| &**topic)
    }
}
