//! Works out which sessions and groups get a message.

use hashbrown::HashSet;
use hashbrown::hash_map::{Entry, HashMap};

use super::{Persistence, Route, Routes, SearchState};
use crate::journal::{StoredCopy, encode};
use crate::types::{
    DeliveryOptions, Envelope, Progress, QueueHandle, QueueId, Time, WorkBudget, table_bytes,
};

/// Scratch space for up to this many recipients is kept however little of it is used.
const KEPT_CAPACITY: usize = 1024;
/// Up to this many recipients, a duplicate is found faster without a hash table.
const FEW_RECIPIENTS: usize = 8;

/// Searches for a topic's recipients, and caches the result for a run of messages on that topic.
#[derive(Default)]
pub(crate) struct Matcher {
    recipients: Recipients,
    query: Option<Query>,
    is_complete: bool,
    search: SearchState,
    /// The index in the list of each of the first recipients. It is filled only once a second filter matches.
    indexes: HashMap<QueueId, usize>,
}

/// The result of a search.
#[derive(Default)]
pub(crate) struct Recipients {
    list: Vec<Recipient>,
    workers: u128,
    encoded_copies: Vec<u8>,
    logged_count: u64,
    persistent: Vec<QueueHandle>,
    is_hidden_by_no_local: bool,
    includes_publisher: bool,
    serial: u64,
}

/// A session or group that gets one copy of a message.
#[derive(Clone)]
pub(crate) struct Recipient {
    pub to: QueueHandle,
    /// The most that its matching subscriptions grant between them.
    pub options: DeliveryOptions,
}

/// What a result depends on, besides the topic.
#[derive(Clone, Copy, PartialEq)]
struct Query {
    generation: u64,
    publisher: QueueId,
    /// Changes every eight seconds. Only a search adds a topic to the recent ones, so a cached result must expire.
    period: u64,
}

impl Matcher {
    /// Valid once [`Self::begin`] or [`Self::search`] has returned [`Progress::Done`].
    #[inline]
    pub fn recipients(&self) -> &Recipients {
        &self.recipients
    }

    /// Sets the topic to search for. It is done at once if the result is cached; otherwise call [`Self::search`].
    #[inline(always)]
    pub fn begin(&mut self, routes: &Routes, topic: &[u8], publisher: QueueId, now: Time) -> Progress {
        let query = Some(Query { generation: routes.generation(), publisher, period: now.0 >> 13 });
        if self.query == query && self.search.name() == topic {
            return Progress::done_if(self.is_complete);
        }
        if self.query != query {
            self.query = query;
            self.search.forget();
        }
        self.restart(topic);
        Progress::Unfinished
    }

    #[inline]
    fn restart(&mut self, topic: &[u8]) {
        let list = &self.recipients.list;
        if list.capacity() > KEPT_CAPACITY.max(8 * list.len()) {
            self.query = self.suspend().query;
        }
        self.search.begin(topic);
        self.recipients.clear();
        self.indexes.clear();
        self.is_complete = false;
    }

    #[inline(never)]
    pub fn search(&mut self, routes: &Routes, budget: &mut WorkBudget) -> Progress {
        if !routes.trie().descend(&mut self.search, budget).is_done() {
            return Progress::Unfinished;
        }
        let publisher = self.query.map_or(QueueId::NONE, |query| query.publisher);
        while self.search.has_candidates() {
            if budget.is_exhausted() {
                return Progress::Unfinished;
            }
            let found = routes.trie().next_candidate(&mut self.search);
            budget.consume_units(1 + found.len() as isize);
            // A session has at most one subscription with each filter, so the first filter has no duplicates.
            let may_overlap = !self.recipients.list.is_empty();
            for (_, route) in found {
                self.add(route, publisher, may_overlap);
            }
        }
        let recipients = &mut self.recipients;
        if recipients.logged_count > 0 {
            recipients.encode_copies();
            budget.consume_units((recipients.encoded_copies.len() / 8) as isize);
        }
        recipients.is_hidden_by_no_local &= !recipients.includes_publisher;
        recipients.serial += 1;
        self.is_complete = true;
        Progress::Done
    }

    /// Takes some QoS 1 and 2 recipients out of the result, for one message only. Returns how many.
    pub fn exclude(&mut self, is_excluded: impl Fn(QueueId) -> bool) -> u64 {
        let recipients = &mut self.recipients;
        let removed = recipients.list.extract_if(.., |recipient| {
            recipient.options.qos.is_acknowledged() && is_excluded(recipient.to.id)
        });
        let excluded: HashSet<_> = removed.map(|recipient| recipient.to.id).collect();
        if !excluded.is_empty() {
            recipients.persistent.retain(|queue| !excluded.contains(&queue.id));
            recipients.encode_copies();
            recipients.serial += 1;
            self.forget();
        }
        excluded.len() as u64
    }

    /// A session gets one copy, with the highest QoS, every identifier, and RETAIN if any subscription asks.
    #[inline]
    fn add(&mut self, &Route { to, grant, persistence }: &Route, publisher: QueueId, may_overlap: bool) {
        if grant.options.no_local && to.id == publisher {
            self.recipients.is_hidden_by_no_local = true;
            return;
        }
        let earlier = if may_overlap { self.index_of(to.id) } else { None };
        let recipients = &mut self.recipients;
        recipients.workers |= 1 << to.worker;
        recipients.includes_publisher |= to.id == publisher;
        let is_logged = grant.options.qos.is_acknowledged() && persistence != Persistence::Memory;
        let was_logged = earlier.is_some_and(|index| recipients.list[index].options.is_logged);
        if is_logged && !was_logged {
            recipients.logged_count += 1;
            if persistence == Persistence::Persistent {
                recipients.persistent.push(to);
            }
        }
        let options = DeliveryOptions { is_logged, ..grant.delivery_options() };
        let Some(index) = earlier else {
            recipients.list.push(Recipient { to, options });
            return;
        };
        let merged = &mut recipients.list[index].options;
        merged.qos = merged.qos.max(options.qos);
        merged.retain |= options.retain;
        merged.is_logged |= is_logged;
        for &id in options.ids.as_slice() {
            merged.ids.push(id);
        }
    }

    /// Where this recipient is in the list. If it is not there, the caller must add it.
    fn index_of(&mut self, id: QueueId) -> Option<usize> {
        let list = &self.recipients.list;
        if list.len() <= FEW_RECIPIENTS {
            return list.iter().position(|recipient| recipient.to.id == id);
        }
        let indexed = self.indexes.len();
        self.indexes.extend(list[indexed..].iter().map(|recipient| recipient.to.id).zip(indexed..));
        match self.indexes.entry(id) {
            Entry::Occupied(entry) => Some(*entry.get()),
            Entry::Vacant(entry) => {
                entry.insert(list.len());
                None
            }
        }
    }

    /// Takes out the search with its memory, and leaves an empty matcher.
    pub fn suspend(&mut self) -> Self {
        let suspended = std::mem::take(self);
        self.recipients.serial = suspended.recipients.serial;
        suspended
    }

    pub fn resume(&mut self, mut suspended: Self) {
        suspended.recipients.serial = self.recipients.serial;
        *self = suspended;
    }

    /// Stops the result from being used for the next message.
    pub fn forget(&mut self) {
        self.query = None;
    }

    pub fn memory(&self) -> usize {
        self.recipients.list.capacity() * size_of::<Recipient>()
            + self.recipients.persistent.capacity() * size_of::<QueueHandle>()
            + self.recipients.encoded_copies.capacity()
            + table_bytes::<(QueueId, usize)>(self.indexes.capacity())
            + self.search.memory()
    }
}

impl Recipients {
    #[inline]
    pub fn list(&self) -> &[Recipient] {
        &self.list
    }

    /// A bit for each worker that has a recipient.
    #[inline]
    pub fn workers(&self) -> u128 {
        self.workers
    }

    /// The recipients that need a QoS 1 or 2 message logged, encoded for its entry.
    #[inline]
    pub fn encoded_copies(&self) -> &[u8] {
        &self.encoded_copies
    }

    /// How many recipients are in [`Self::encoded_copies`].
    pub fn logged_count(&self) -> u64 {
        self.logged_count
    }

    /// Whether a message with this envelope must be logged for any of them.
    #[inline]
    pub fn need_logged(&self, envelope: &Envelope) -> bool {
        envelope.qos.is_acknowledged() && !self.encoded_copies.is_empty()
    }

    /// Whether it must also be durable before it is acknowledged, because one of them is persistent.
    #[inline]
    pub fn need_durable(&self, envelope: &Envelope) -> bool {
        envelope.qos.is_acknowledged() && !self.persistent.is_empty()
    }

    /// The persistent recipients that subscribe at QoS 1 or 2.
    pub fn persistent(&self) -> &[QueueHandle] {
        &self.persistent
    }

    /// Whether the publisher's session matches, but only through subscriptions with No Local.
    #[inline]
    pub fn is_hidden_by_no_local(&self) -> bool {
        self.is_hidden_by_no_local
    }

    #[inline]
    pub fn includes_publisher(&self) -> bool {
        self.includes_publisher
    }

    /// Whether any subscription matches, even if No Local hides it.
    #[inline]
    pub fn has_matches(&self) -> bool {
        !self.list.is_empty() || self.is_hidden_by_no_local
    }

    /// Differs between any two results of one shard.
    #[inline]
    pub fn serial(&self) -> u64 {
        self.serial
    }

    #[inline]
    fn clear(&mut self) {
        self.list.clear();
        self.persistent.clear();
        self.encoded_copies.clear();
        self.workers = 0;
        self.logged_count = 0;
        self.includes_publisher = false;
        self.is_hidden_by_no_local = false;
    }

    fn encode_copies(&mut self) {
        self.encoded_copies.clear();
        self.logged_count = 0;
        for Recipient { to, options } in self.list.iter().filter(|recipient| recipient.options.is_logged) {
            encode(&StoredCopy::new(to.id, options, None), &mut self.encoded_copies);
            self.logged_count += 1;
        }
    }
}
