//! Works out which sessions and groups get a message.

use hashbrown::hash_map::{Entry, HashMap};

use super::{CopySet, Recipient, Recipients, Route, Routes, SearchState};
use crate::types::{MessageRef, Progress, QueueId, Time, WorkBudget, table_bytes};

/// Scratch space for up to this many recipients is kept however little of it is used.
const KEPT_CAPACITY: usize = 1024;
/// Up to this many recipients, a duplicate is found faster without a hash table.
const FEW_RECIPIENTS: usize = 8;
/// The most copies of one message for one session. Each is logged by itself, so a large message has fewer: as many
/// as fit into [`MAX_COPIES_BYTES`], but at least [`MIN_COPIES`]. The last copy has all the identifiers that are left.
const MAX_COPIES: usize = 32;
const MIN_COPIES: usize = 4;
const MAX_COPIES_BYTES: usize = 16 << 20;

/// Searches for a topic's recipients, and caches the result for a run of messages on that topic.
#[derive(Default)]
pub(crate) struct Matcher {
    recipients: Recipients,
    query: Option<Query>,
    is_complete: bool,
    search: SearchState,
    /// The index in the list of each of the first recipients. It is filled only once a second filter matches.
    indexes: HashMap<QueueId, usize>,
    /// Matches whose Subscription Identifier is not that of their session's first copy.
    further_matches: Vec<Recipient>,
}

/// What a result depends on, besides the topic.
#[derive(Clone, Copy, PartialEq)]
struct Query {
    generation: u64,
    publisher: QueueId,
    max_copies: usize,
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
    pub fn begin(
        &mut self,
        routes: &Routes,
        message: &MessageRef,
        publisher: QueueId,
        now: Time,
    ) -> Progress {
        let topic = message.topic;
        let max_copies = max_copies_per_session(message.payload.len());
        let query =
            Some(Query { generation: routes.generation(), publisher, max_copies, period: now.0 >> 13 });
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
        if self.recipients.is_oversized(KEPT_CAPACITY) {
            self.query = self.suspend().query;
        }
        self.search.begin(topic);
        self.recipients.clear();
        self.indexes.clear();
        self.further_matches.clear();
        self.is_complete = false;
    }

    #[inline(never)]
    pub fn search(&mut self, routes: &Routes, budget: &mut WorkBudget) -> Progress {
        if !routes.trie().search(&mut self.search, budget).is_done() {
            return Progress::Unfinished;
        }
        let publisher = self.query.map_or(QueueId::NONE, |query| query.publisher);
        while self.search.has_matches() {
            if budget.is_exhausted() {
                return Progress::Unfinished;
            }
            let found = routes.trie().next_match(&mut self.search);
            budget.consume_units(1 + found.len() as isize);
            // A session has at most one subscription with each filter, so the first filter has no duplicates.
            let may_overlap = self.recipients.count() > 0;
            for (_, route) in found {
                self.add(route, publisher, may_overlap);
            }
        }
        if !self.further_matches.is_empty() {
            budget.consume_units(4 * self.further_matches.len() as isize);
            let max_copies = self.query.map_or(MAX_COPIES, |query| query.max_copies);
            self.recipients.add_further_copies(std::mem::take(&mut self.further_matches), max_copies);
        }
        self.recipients.finish(budget);
        self.is_complete = true;
        Progress::Done
    }

    /// Takes some QoS 1 and 2 copies out of the result, for one message only. Returns how many.
    pub fn exclude(&mut self, is_excluded: impl Fn(QueueId) -> bool) -> u64 {
        let count = self.recipients.exclude(is_excluded);
        if count > 0 {
            self.forget();
        }
        count
    }

    /// See [`Recipients::set_of_one`].
    pub fn set_of_one(&mut self, copy: Recipient) -> &CopySet {
        self.recipients.set_of_one(copy)
    }

    /// A session gets one copy for each Subscription Identifier, and one for all its subscriptions that have none.
    #[inline]
    fn add(&mut self, route: &Route, publisher: QueueId, may_overlap: bool) {
        let id = route.to.id;
        let is_publisher = id == publisher;
        if is_publisher && route.grant.options.no_local {
            return self.recipients.hide_publisher();
        }
        let recipient = Recipient::new(route);
        match if may_overlap { self.index_of(id) } else { None } {
            None => self.recipients.add_first_copy(recipient, is_publisher),
            Some(index) if self.recipients.first_copies()[index].options.ids == recipient.options.ids => {
                self.recipients.merge_into_first_copy(index, &recipient);
            }
            Some(_) => self.further_matches.push(recipient),
        }
    }

    /// Where this recipient is in the list. If it is not there, the caller must add it.
    fn index_of(&mut self, id: QueueId) -> Option<usize> {
        let list = self.recipients.first_copies();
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
        self.recipients.continue_serials_of(&suspended.recipients);
        suspended
    }

    pub fn resume(&mut self, mut suspended: Self) {
        suspended.recipients.continue_serials_of(&self.recipients);
        *self = suspended;
    }

    /// Stops the result from being used for the next message.
    pub fn forget(&mut self) {
        self.query = None;
    }

    pub fn memory(&self) -> usize {
        self.recipients.memory()
            + self.further_matches.capacity() * size_of::<Recipient>()
            + table_bytes::<(QueueId, usize)>(self.indexes.capacity())
            + self.search.memory()
    }
}

#[inline]
fn max_copies_per_session(payload_bytes: usize) -> usize {
    if payload_bytes <= MAX_COPIES_BYTES / MAX_COPIES {
        MAX_COPIES
    } else {
        (MAX_COPIES_BYTES / payload_bytes).max(MIN_COPIES)
    }
}
