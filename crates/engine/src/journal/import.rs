//! Making the entries for a new log from the state of another server.

use hashbrown::HashMap;
use serde::Serialize;
use weirmq_codec::SubscriptionOptions;
use weirmq_codec::topic::Filter;

use super::{Body, Entry, Header, Owned, StateKey, StoredCopy, StoredSubscription, encode};
use crate::policy::Principal;
use crate::types::{BrokerId, MAX_WORKERS, MessageId, QueueId, Time};

/// It gives out ids from the start, so the log must have nothing else.
pub struct Importer {
    broker: BrokerId,
    last_id: u64,
    /// By the whole filter.
    groups: HashMap<String, QueueId>,
    entries: Vec<u8>,
}

pub struct ImportedSession<'a> {
    pub client_id: &'a str,
    pub principal: &'a Principal,
    /// In seconds, and not 0.
    pub expiry: u32,
    /// With `None`, its expiry runs from the server's first start.
    pub left_at: Option<Time>,
}

impl Importer {
    pub fn new(broker: BrokerId) -> Self {
        Self { broker, last_id: 0, groups: HashMap::new(), entries: Vec::new() }
    }

    pub fn add_session(&mut self, session: ImportedSession) -> QueueId {
        let ImportedSession { client_id, principal, expiry, left_at } = session;
        let queue = QueueId(self.next_id());
        let header = Header::Session { client_id, credential: principal.id(), expiry, left_at };
        self.put(queue, StateKey::Header, Owned(header, principal));
        queue
    }

    /// `text` must be a valid filter, and `id` is 0 for no Subscription Identifier.
    pub fn add_subscription(&mut self, queue: QueueId, text: &str, options: SubscriptionOptions, id: u32) {
        let is_shared = Filter::parse(text).is_ok_and(|filter| filter.is_shared());
        let group = if is_shared { self.group(text) } else { QueueId::NONE };
        self.put(
            queue,
            StateKey::Subscription(text),
            StoredSubscription { options: options.to_byte(), id, group },
        );
    }

    /// A QoS 2 publish from the session's client that awaits its PUBREL.
    pub fn add_received(&mut self, queue: QueueId, packet_id: u16) {
        self.put(queue, StateKey::Received(packet_id), ());
    }

    /// Each queue gets its copy after those that it has. With an origin, it is its topic's retained message.
    pub fn add_message(&mut self, body: &Body, copies: &[StoredCopy]) {
        let mut encoded = Vec::new();
        copies.iter().for_each(|copy| encode(copy, &mut encoded));
        let id = MessageId(self.next_id());
        let entry =
            Entry::Message { broker: self.broker, id, is_retained: body.origin.is_some(), copies: &encoded };
        encode(&(entry, body), &mut self.entries);
    }

    /// The entries since the last call, once they have this many bytes.
    pub fn take_entries(&mut self, min_bytes: usize) -> Option<Vec<u8>> {
        (self.entries.len() >= min_bytes).then(|| std::mem::take(&mut self.entries))
    }

    fn group(&mut self, text: &str) -> QueueId {
        if let Some(&known) = self.groups.get(text) {
            return known;
        }
        let group = QueueId(self.next_id());
        self.put(group, StateKey::Header, Header::Group);
        self.groups.insert(text.into(), group);
        group
    }

    /// An id's low bits are a worker's number.
    fn next_id(&mut self) -> u64 {
        self.last_id += MAX_WORKERS as u64;
        self.last_id
    }

    fn put(&mut self, queue: QueueId, key: StateKey, value: impl Serialize) {
        let (mut key_bytes, mut value_bytes) = (Vec::new(), Vec::new());
        encode(&key, &mut key_bytes);
        encode(&value, &mut value_bytes);
        encode(
            &Entry::Put { broker: self.broker, queue, key: &key_bytes, value: &value_bytes },
            &mut self.entries,
        );
    }
}
