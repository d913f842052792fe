//! Working out who gets a message.

use std::sync::Arc;

use hashbrown::HashSet;
use hashbrown::hash_map::{Entry, HashMap};

use crate::Time;
use crate::broker::{QueueHandle, QueueId};
use crate::journal::{StoredCopy, encode};
use crate::routing::routes::{Persistence, Route, Routes};
use crate::routing::trie::SearchState;
use crate::types::memory::{Charge, table_bytes};
use crate::types::message::DeliveryOptions;

/// Scratch space for up to this many recipients is kept however little of it is used.
const KEPT_CAPACITY: usize = 1024;

/// A session or group that gets one copy of a message.
#[derive(Clone)]
pub(crate) struct Recipient {
    pub to: QueueHandle,
    /// The most that its matching subscriptions grant between them.
    pub terms: DeliveryOptions,
}

/// It remembers the answer for a run of messages on one topic.
#[derive(Default)]
pub(crate) struct Matcher {
    pub recipients: Vec<Recipient>,
    /// A bit for each worker with a recipient.
    pub workers: u128,
    /// The recipients that need a QoS 1 or 2 message logged, encoded for its entry.
    pub copies: Vec<u8>,
    /// How many those are.
    pub copy_count: u64,
    /// The persistent ones among them.
    pub persistent: Vec<QueueHandle>,
    /// The publisher's session matches, but only through subscriptions with No Local.
    pub hidden_by_no_local: bool,
    /// The publisher's session is among the recipients.
    pub echoes: bool,
    /// Differs between any two answers, and is never 0.
    pub serial: u64,
    asked: Option<Question>,
    is_complete: bool,
    trail: SearchState,
    /// Where each of the first recipients is. It is needed only once a second filter matches.
    places: HashMap<QueueId, usize>,
}

/// What an answer depends on, besides the topic.
#[derive(Clone, Copy, PartialEq)]
struct Question {
    generation: u64,
    publisher: QueueId,
    /// A topic is searched for at least every eight seconds, as only a search shows that it is still in use.
    period: u64,
}

impl Matcher {
    /// Whether it has the answer for this topic. If not, [`Self::search`] works toward that.
    #[inline(always)]
    pub fn turn_to(&mut self, routes: &Routes, topic: &[u8], publisher: QueueId, now: Time) -> bool {
        let question = Some(Question { generation: routes.generation(), publisher, period: now.0 >> 13 });
        if self.asked == question && self.trail.name() == topic {
            return self.is_complete;
        }
        if std::mem::replace(&mut self.asked, question) != question {
            self.trail.forget();
        }
        self.begin(topic);
        false
    }

    #[inline]
    fn begin(&mut self, topic: &[u8]) {
        if self.recipients.capacity() > KEPT_CAPACITY.max(8 * self.recipients.len()) {
            *self = Self { serial: self.serial, asked: self.asked, ..Self::default() };
        }
        self.trail.turn_to(topic);
        self.recipients.clear();
        self.persistent.clear();
        self.copies.clear();
        self.places.clear();
        self.workers = 0;
        self.copy_count = 0;
        self.echoes = false;
        self.hidden_by_no_local = false;
        self.is_complete = false;
    }

    /// Searches until it has the answer or has used up `fuel`. Returns `true` if it has the answer.
    #[inline(never)]
    pub fn search(&mut self, routes: &Routes, fuel: &mut isize) -> bool {
        if !routes.trie().descend(&mut self.trail, fuel) {
            return false;
        }
        let publisher = self.asked.map_or(QueueId::NONE, |question| question.publisher);
        while self.trail.has_candidates() {
            if *fuel <= 0 {
                return false;
            }
            let found = routes.trie().next_candidate(&mut self.trail);
            *fuel -= 1 + found.len() as isize;
            // A session has at most one subscription with each filter.
            let may_overlap = !self.recipients.is_empty();
            found.iter().for_each(|(_, route)| self.add(route, publisher, may_overlap));
        }
        if self.copy_count > 0 {
            self.encode_copies();
            *fuel -= (self.copies.len() / 8) as isize;
        }
        self.hidden_by_no_local &= !self.echoes;
        self.serial += 1;
        self.is_complete = true;
        true
    }

    fn encode_copies(&mut self) {
        self.copies.clear();
        self.copy_count = 0;
        for Recipient { to, terms } in self.recipients.iter().filter(|recipient| recipient.terms.is_logged) {
            encode(&StoredCopy::new(to.id, terms, None), &mut self.copies);
            self.copy_count += 1;
        }
    }

    /// Takes some QoS 1 and 2 recipients out of the answer, for one message only. Returns how many.
    pub fn exclude(&mut self, is_excluded: impl Fn(QueueId) -> bool) -> u64 {
        let goes =
            |recipient: &mut Recipient| recipient.terms.qos.is_acknowledged() && is_excluded(recipient.to.id);
        let excluded: HashSet<_> =
            self.recipients.extract_if(.., goes).map(|recipient| recipient.to.id).collect();
        if !excluded.is_empty() {
            self.persistent.retain(|queue| !excluded.contains(&queue.id));
            self.encode_copies();
            self.serial += 1;
            self.forget();
        }
        excluded.len() as u64
    }

    /// One copy for each session: the highest QoS, every identifier, and RETAIN if any asks.
    #[inline]
    fn add(&mut self, &Route { to, grant, persistence }: &Route, publisher: QueueId, may_overlap: bool) {
        if grant.options.no_local && to.id == publisher {
            self.hidden_by_no_local = true;
            return;
        }
        self.workers |= 1 << to.worker;
        self.echoes |= to.id == publisher;
        let is_logged = grant.options.qos.is_acknowledged() && persistence != Persistence::Memory;
        let terms = DeliveryOptions { is_logged, ..grant.terms() };
        let earlier = may_overlap.then(|| self.place_of(to.id)).flatten();
        let was_logged = earlier.is_some_and(|place| self.recipients[place].terms.is_logged);
        if is_logged && !was_logged {
            self.copy_count += 1;
            self.persistent.extend((persistence == Persistence::Persistent).then_some(to));
        }
        let Some(place) = earlier else { return self.recipients.push(Recipient { to, terms }) };
        let kept = &mut self.recipients[place].terms;
        kept.qos = kept.qos.max(terms.qos);
        kept.retain |= terms.retain;
        kept.is_logged |= is_logged;
        terms.ids.as_slice().iter().for_each(|&id| kept.ids.push(id));
    }

    /// Where this recipient is. If it is new, the caller must add it.
    fn place_of(&mut self, id: QueueId) -> Option<usize> {
        let Self { recipients, places, .. } = self;
        if recipients.len() <= 8 {
            return recipients.iter().position(|recipient| recipient.to.id == id);
        }
        let listed = places.len();
        places.extend(recipients[listed..].iter().map(|recipient| recipient.to.id).zip(listed..));
        match places.entry(id) {
            Entry::Occupied(entry) => Some(*entry.get()),
            Entry::Vacant(entry) => {
                entry.insert(recipients.len());
                None
            }
        }
    }

    /// Whether any recipient needs a QoS 1 or 2 message to be durable before it is acknowledged.
    #[inline]
    pub fn is_persistent(&self) -> bool {
        !self.persistent.is_empty()
    }

    /// Takes out the search, and leaves a matcher that has none.
    pub fn suspend(&mut self) -> Self {
        let fresh = Self { serial: self.serial, ..Self::default() };
        std::mem::replace(self, fresh)
    }

    pub fn resume(&mut self, suspended: Self) {
        *self = Self { serial: self.serial, ..suspended };
    }

    /// Makes the next question need a search.
    pub fn forget(&mut self) {
        self.asked = None;
    }

    pub fn free_memory(&mut self) {
        drop(self.suspend());
    }

    pub fn memory(&self) -> usize {
        self.recipients.capacity() * size_of::<Recipient>()
            + self.persistent.capacity() * size_of::<QueueHandle>()
            + self.copies.capacity()
            + table_bytes::<(QueueId, usize)>(self.places.capacity())
            + self.trail.memory()
    }
}

/// Holds a search for a topic's recipients that was too long for one call, until the next.
#[derive(Default)]
pub struct TopicSearch(pub(crate) Option<Box<SuspendedSearch>>);

pub(crate) struct SuspendedSearch {
    pub matcher: Matcher,
    pub turn: Turn,
    pub charge: Charge,
}

/// A change of routes makes a suspended search start again. So that both get done, the two take turns:
/// changes wait while any search is suspended, and no search is suspended anew while a change waits.
#[derive(Default)]
pub(crate) struct RouteTurns {
    searches: Arc<()>,
    changes: Arc<()>,
}

/// Counts as one suspended search or waiting change, until it is dropped.
pub(crate) struct Turn(#[expect(dead_code, reason = "only the count of clones matters")] Arc<()>);

impl RouteTurns {
    /// `None` while a change waits.
    pub fn suspend_search(&self) -> Option<Turn> {
        (Arc::strong_count(&self.changes) == 1).then(|| Turn(Arc::clone(&self.searches)))
    }

    /// `None` if a change may go ahead. Otherwise the caller holds this until it tries again.
    pub fn wait_to_change(&self) -> Option<Turn> {
        (Arc::strong_count(&self.searches) > 1).then(|| Turn(Arc::clone(&self.changes)))
    }
}
