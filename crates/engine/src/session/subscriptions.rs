//! A session's own record of its subscriptions. `shard/subscriber.rs` keeps the broker's routes in step with it.

use super::{ReplayKey, Session};
use crate::context::Context;
use crate::journal::{JournalWriter, StateKey, StoredSubscription};
use crate::routing::{Grant, TrieHandle};
use crate::types::{CompactMap, QueueHandle, QueueId, block_bytes};

#[derive(Default)]
pub(crate) struct Subscriptions {
    by_filter: CompactMap<Box<str>, Subscription>,
    /// What the filters take.
    filter_memory: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Subscription {
    pub grant: Grant,
    pub source: Source,
    /// Its latest replay of retained messages, which may have finished.
    pub(super) replay: Option<ReplayKey>,
}

/// Where a subscription's messages come from.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    Route(TrieHandle),
    Group(QueueHandle),
}

impl Subscriptions {
    pub fn len(&self) -> usize {
        self.by_filter.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_filter.is_empty()
    }

    pub fn get(&self, filter: &str) -> Option<&Subscription> {
        self.by_filter.get(filter)
    }

    /// A removal moves the last subscription into the gap. No other index changes.
    pub fn get_index(&self, index: usize) -> Option<(&str, &Subscription)> {
        self.by_filter.get_index(index).map(|(filter, subscription)| (&**filter, subscription))
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&str, &Subscription)> {
        self.by_filter.iter().map(|(filter, subscription)| (&**filter, subscription))
    }

    #[inline]
    pub fn memory(&self) -> usize {
        self.filter_memory + self.by_filter.memory()
    }

    pub fn pop(&mut self) -> Option<(Box<str>, Subscription)> {
        let (filter, subscription) = self.by_filter.pop()?;
        self.filter_memory -= block_bytes(filter.len());
        Some((filter, subscription))
    }

    pub(super) fn get_mut(&mut self, filter: &str) -> Option<&mut Subscription> {
        self.by_filter.get_mut(filter)
    }

    fn insert(&mut self, filter: &str, subscription: Subscription) {
        self.by_filter.insert_new(filter.into(), subscription);
        self.filter_memory += block_bytes(filter.len());
    }

    fn remove(&mut self, filter: &str) -> Option<Subscription> {
        let (_, subscription) = self.by_filter.remove(filter)?;
        self.filter_memory -= block_bytes(filter.len());
        debug_assert!(!self.is_empty() || self.filter_memory == 0);
        Some(subscription)
    }
}

impl Session {
    /// It must have no subscription with this filter.
    pub fn add_subscription(&mut self, filter: &str, grant: Grant, source: Source) {
        self.subscriptions.insert(filter, Subscription { grant, source, replay: None });
    }

    /// If it has a subscription with this filter, changes that and returns it as it was.
    pub fn replace_grant(&mut self, filter: &str, grant: Grant) -> Option<Subscription> {
        let subscription = self.subscriptions.get_mut(filter)?;
        Some(std::mem::replace(subscription, Subscription { grant, ..*subscription }))
    }

    /// Logs a subscription that is new or has changed, if the session is persistent.
    pub fn log_subscription(&self, filter: &str, grant: Grant, source: Source, journal: &mut JournalWriter) {
        if self.is_persistent() {
            let group = if let Source::Group(group) = source { group.id } else { QueueId::NONE };
            let stored = StoredSubscription { options: grant.options.to_byte(), id: grant.id, group };
            journal.put(self.handle.id, StateKey::Subscription(filter), &stored);
        }
    }

    /// Returns the source of the subscription, if there was one. What it has queued is still sent.
    pub fn remove_subscription(&mut self, filter: &str, cx: &mut Context) -> Option<Source> {
        self.stop_replay(filter, cx);
        let source = self.subscriptions.remove(filter)?.source;
        if self.is_persistent() {
            cx.journal.delete(self.handle.id, StateKey::Subscription(filter));
        }
        if let Source::Group(group) = source {
            self.leave_group(group, cx);
        }
        self.update_charge();
        Some(source)
    }

    /// For a session that is ending. The caller must remove their routes.
    pub fn take_subscriptions(&mut self) -> Subscriptions {
        std::mem::take(&mut self.subscriptions)
    }
}
