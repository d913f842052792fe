//! The result of a search: which sessions and groups get a message, and with what options.

use super::{Persistence, Route};
use crate::journal::{StoredCopy, encode};
use crate::policy::QueuedQos0;
use crate::types::{
    DeliveryOptions, Envelope, MessageRef, QueueHandle, QueueId, SubscriptionIds, WorkBudget,
};

/// Most sessions get one copy. One whose matching subscriptions have different Subscription Identifiers gets a
/// copy for each, because some clients cannot read two identifiers in one packet.
#[derive(Default)]
pub(crate) struct Recipients {
    first: CopySet,
    /// Each session's second copy, then each one's third, and so on.
    further: Vec<CopySet>,
    /// They are in no set, because each gets a message of its own, with its provenance.
    connectors: Vec<Recipient>,
    /// During a search, whether there is one among the first copies.
    has_found_connector: bool,
    /// For [`Self::set_of_one`].
    single: CopySet,
    logged_count: u64,
    persistent: Vec<QueueHandle>,
    is_hidden_by_no_local: bool,
    includes_publisher: bool,
    last_serial: u64,
}

/// At most one copy for each queue. The log knows a copy by its queue and its message id, so each set is logged
/// as a message of its own.
#[derive(Default)]
pub(crate) struct CopySet {
    list: Vec<Recipient>,
    workers: u128,
    encoded: Vec<u8>,
    serial: u64,
}

/// A session or group that gets one copy of a message.
#[derive(Clone)]
pub(crate) struct Recipient {
    pub to: QueueHandle,
    /// The most that the subscriptions behind this copy grant between them.
    pub options: DeliveryOptions,
    /// Only for a connector.
    pub queued_qos0: Option<QueuedQos0>,
    is_persistent: bool,
}

impl Recipient {
    #[inline]
    pub(super) fn new(route: &Route) -> Self {
        let is_logged = route.grant.options.qos.needs_ack() && route.persistence != Persistence::Memory;
        let mut options = DeliveryOptions { is_logged, ..route.grant.delivery_options() };
        if route.queued_qos0.is_some() {
            options.ids = SubscriptionIds::None;
        }
        Self {
            to: route.to,
            options,
            queued_qos0: route.queued_qos0,
            is_persistent: route.persistence == Persistence::Persistent,
        }
    }

    /// The copy gets the higher QoS, and RETAIN if either subscription asks for that.
    fn merge_options(&mut self, other: &Self) {
        self.options.qos = self.options.qos.max(other.options.qos);
        self.options.retain |= other.options.retain;
        self.options.is_logged |= other.options.is_logged;
    }
}

impl CopySet {
    #[inline]
    pub fn list(&self) -> &[Recipient] {
        &self.list
    }

    /// A bit for each worker that has a recipient.
    #[inline]
    pub fn workers(&self) -> u128 {
        self.workers
    }

    /// The copies that must be logged for a message with this envelope, encoded for its entry. There may be none.
    #[inline]
    pub fn logged_copies(&self, envelope: &Envelope) -> &[u8] {
        if envelope.qos.needs_ack() { &self.encoded } else { &[] }
    }

    /// Differs between any two sets of one shard.
    #[inline]
    pub fn serial(&self) -> u64 {
        self.serial
    }

    #[inline]
    fn push(&mut self, recipient: Recipient) {
        self.workers |= 1 << recipient.to.worker;
        self.list.push(recipient);
    }
}

/// Reading.
impl Recipients {
    #[inline]
    pub fn first_set(&self) -> &CopySet {
        &self.first
    }

    #[inline]
    pub fn further_sets(&self) -> &[CopySet] {
        &self.further
    }

    #[inline]
    pub fn connectors(&self) -> &[Recipient] {
        &self.connectors
    }

    /// How many times the message is stored, at most.
    pub fn entry_count(&self) -> usize {
        usize::from(!self.first.list.is_empty()) + self.further.len() + self.connectors.len()
    }

    /// How many sessions and groups get the message.
    #[inline]
    pub fn count(&self) -> usize {
        self.first.list.len() + self.connectors.len()
    }

    pub fn copies(&self) -> impl Iterator<Item = &Recipient> {
        self.sets().flat_map(|set| &set.list).chain(&self.connectors)
    }

    /// How many copies a message with this envelope has in the log.
    #[inline]
    pub fn logged_count(&self, envelope: &Envelope) -> u64 {
        if envelope.qos.needs_ack() { self.logged_count } else { 0 }
    }

    /// About the bytes of the entries that log the copies of this message.
    pub fn entry_bytes(&self, message: &MessageRef) -> usize {
        let further = self.further.iter().filter(|set| !set.logged_copies(&message.envelope).is_empty());
        message.size() * (1 + further.count() + self.connectors.len())
            + self.sets().map(|set| set.encoded.len()).sum::<usize>()
    }

    /// Whether a message with this envelope must be durable before it is acknowledged, because a recipient is persistent.
    #[inline]
    pub fn need_durable(&self, envelope: &Envelope) -> bool {
        envelope.qos.needs_ack() && !self.persistent.is_empty()
    }

    /// The persistent recipients, once for each of their copies at QoS 1 or 2.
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
        self.count() > 0 || self.is_hidden_by_no_local
    }

    fn sets(&self) -> impl Iterator<Item = &CopySet> {
        std::iter::once(&self.first).chain(&self.further)
    }
}

/// Building, by the matcher.
impl Recipients {
    #[inline]
    pub(super) fn clear(&mut self) {
        self.first.list.clear();
        self.first.workers = 0;
        self.further.clear();
        self.connectors.clear();
        self.includes_publisher = false;
        self.is_hidden_by_no_local = false;
    }

    #[inline]
    pub(super) fn first_copies(&self) -> &[Recipient] {
        &self.first.list
    }

    pub(super) fn hide_publisher(&mut self) {
        self.is_hidden_by_no_local = true;
    }

    #[inline]
    pub(super) fn add_first_copy(&mut self, recipient: Recipient, is_publisher: bool) {
        self.includes_publisher |= is_publisher;
        self.has_found_connector |= recipient.queued_qos0.is_some();
        self.first.push(recipient);
    }

    pub(super) fn merge_into_first_copy(&mut self, index: usize, other: &Recipient) {
        self.first.list[index].merge_options(other);
    }

    /// Makes copies for the matches whose identifiers are not those of their sessions' first copies.
    pub(super) fn add_further_copies(&mut self, mut matches: Vec<Recipient>, max_copies: usize) {
        matches.sort_unstable_by_key(|found| (found.to.id, found.options.ids.as_slice().first().copied()));
        matches.dedup_by(|later, earlier| {
            let is_same = later.to == earlier.to && later.options.ids == earlier.options.ids;
            if is_same {
                earlier.merge_options(later);
            }
            is_same
        });
        for of_session in matches.chunk_by(|a, b| a.to == b.to) {
            let (own_copies, left_over) = of_session.split_at(of_session.len().min(max_copies - 1));
            if self.further.len() < own_copies.len() {
                self.further.resize_with(own_copies.len(), CopySet::default);
            }
            for (set, recipient) in self.further.iter_mut().zip(own_copies) {
                set.push(recipient.clone());
            }
            let last = self.further[own_copies.len() - 1].list.last_mut().expect("it has just been added");
            for other in left_over {
                last.merge_options(other);
                for &id in other.options.ids.as_slice() {
                    last.options.ids.push(id);
                }
            }
        }
    }

    /// Works out what follows from the lists of copies.
    #[inline]
    pub(super) fn finish(&mut self, budget: &mut WorkBudget) {
        self.is_hidden_by_no_local &= !self.includes_publisher;
        if self.has_found_connector {
            self.separate_connectors();
        }
        self.encode();
        budget.consume_units(self.logged_count as isize);
    }

    #[cold]
    fn separate_connectors(&mut self) {
        self.has_found_connector = false;
        self.connectors.extend(self.first.list.extract_if(.., |copy| copy.queued_qos0.is_some()));
        self.first.workers = self.first.list.iter().fold(0, |workers, copy| workers | 1 << copy.to.worker);
    }

    /// A set with only this copy, until the next call.
    pub(super) fn set_of_one(&mut self, copy: Recipient) -> &CopySet {
        let set = &mut self.single;
        // With the same serial, a run of messages to another worker names its recipient once.
        if !set.list.first().is_some_and(|old| old.to == copy.to && old.options == copy.options) {
            self.last_serial += 1;
            set.serial = self.last_serial;
            set.workers = 0;
            set.list.clear();
            set.encoded.clear();
            if copy.options.is_logged {
                encode(&StoredCopy::new(copy.to.id, &copy.options, None), &mut set.encoded);
            }
            set.push(copy);
        }
        set
    }

    pub(super) fn exclude(&mut self, is_excluded: impl Fn(QueueId) -> bool) -> u64 {
        let mut count = 0;
        let sets = std::iter::once(&mut self.first).chain(&mut self.further);
        for list in sets.map(|set| &mut set.list).chain([&mut self.connectors]) {
            let excluded =
                list.extract_if(.., |copy| copy.options.qos.needs_ack() && is_excluded(copy.to.id));
            count += excluded.count() as u64;
        }
        if count > 0 {
            self.encode();
        }
        count
    }

    #[inline]
    fn encode(&mut self) {
        self.persistent.clear();
        self.logged_count = 0;
        for set in std::iter::once(&mut self.first).chain(&mut self.further) {
            self.last_serial += 1;
            set.serial = self.last_serial;
            set.encoded.clear();
            for copy in set.list.iter().filter(|copy| copy.options.is_logged) {
                encode(&StoredCopy::new(copy.to.id, &copy.options, None), &mut set.encoded);
                self.logged_count += 1;
                if copy.is_persistent {
                    self.persistent.push(copy.to);
                }
            }
        }
        for copy in self.connectors.iter().filter(|copy| copy.options.is_logged) {
            self.logged_count += 1;
            self.persistent.push(copy.to);
        }
    }

    /// For one that takes the place of `earlier` in its shard.
    pub(super) fn continue_serials_of(&mut self, earlier: &Self) {
        self.last_serial = earlier.last_serial;
    }

    /// Whether it has room for far more recipients than it has, and for more than `kept`.
    #[inline]
    pub(super) fn is_oversized(&self, kept: usize) -> bool {
        self.first.list.capacity() > kept.max(8 * self.count())
    }

    pub(super) fn memory(&self) -> usize {
        let sets =
            self.sets().map(|set| set.list.capacity() * size_of::<Recipient>() + set.encoded.capacity());
        sets.sum::<usize>()
            + self.connectors.capacity() * size_of::<Recipient>()
            + self.persistent.capacity() * size_of::<QueueHandle>()
    }
}
