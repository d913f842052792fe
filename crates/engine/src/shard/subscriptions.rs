//! A session's subscriptions: which it may have, and adding and removing them.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use weirmq_codec::topic::{self, Filter};
use weirmq_codec::{QoS, ReasonCode, RetainHandling};

use super::Shard;
use super::leftovers::EndedSubscriptions;
use crate::QueueId;
use crate::broker::QueueHandle;
use crate::journal::Growth;
use crate::journal::state::{Key, StoredSubscription};
use crate::observe::history::clip;
use crate::routing::retained::Cursor;
use crate::routing::routes::{Grant, MemberCounts, Persistence, Route, Routes};
use crate::session::{Source, Subscription};
use crate::shared::{Group, GroupMessage};
use crate::types::memory::{Charge, block_bytes};
use crate::{HistoryEvent, Quota, Refusal, RefusedTopic};

/// Changing one subscription costs about as much as moving this many bytes, and this many for each of its levels.
const CHANGE_BYTES: usize = 1024;
const LEVEL_BYTES: usize = 256;
/// A session that ends removes this many of its subscriptions at once, however little fuel is left.
const REMOVED_AT_ONCE: usize = 4;
/// A broker's subscriptions may take as much memory as its `max_storage`, and at least this much.
const LEAST_SUBSCRIPTION_BYTES: u64 = 1 << 20;

impl Shard {
    /// Whether the plan and the session's access rules allow a filter.
    pub(super) fn check_filter(&mut self, slot: u32, filter: Filter) -> Result<(), Refusal> {
        let plan = &self.cx.plan;
        if filter.is_shared() && !plan.shared_subscriptions {
            let reason = "the plan does not allow shared subscriptions (shared_subscriptions)";
            return Err(Refusal::new(ReasonCode::SHARED_SUBSCRIPTIONS_NOT_SUPPORTED, reason));
        }
        if !plan.wildcards && filter.pattern().contains(['+', '#']) {
            let reason = "the plan does not allow + or # in a filter (wildcards)";
            return Err(Refusal::new(ReasonCode::WILDCARDS_NOT_SUPPORTED, reason));
        }
        let Some(access) = &self.queues[slot].access else { return Ok(()) };
        self.cx.spend(access.cost(filter.pattern().as_bytes()) * 16);
        if access.may_subscribe(filter.pattern()) {
            Ok(())
        } else {
            Err(Refusal::denied("subscribing to this filter"))
        }
    }

    pub(super) fn check_room(&self, slot: u32, text: &str, grant: Grant) -> Result<(), Quota> {
        self.cx.check_traffic()?;
        let (subscriptions, plan, broker) =
            (&self.queues[slot].subscriptions, &self.cx.plan, &self.cx.broker);
        let most_bytes = plan.max_storage.max(LEAST_SUBSCRIPTION_BYTES);
        let lacks_disk =
            |growth| self.queues[slot].is_persistent() && !self.cx.journal.has_room_for(text.len(), growth);
        if let Some(existing) = subscriptions.get(text) {
            if existing.grant != grant && lacks_disk(Growth::Draining) { Err(Quota::Disk) } else { Ok(()) }
        } else if subscriptions.len() as u64 >= plan.max_subscriptions {
            Err(Quota::Subscriptions(plan.max_subscriptions))
        } else if broker.subscription_bytes.load(Ordering::Relaxed) + weight(text) > most_bytes {
            Err(Quota::SubscriptionBytes(most_bytes))
        } else if broker.host.memory.is_spent() {
            Err(Quota::Memory)
        } else if lacks_disk(Growth::New) {
            Err(Quota::Disk)
        } else {
            Ok(())
        }
    }

    /// Ends the subscriptions that would now be refused, and lowers those above the plan's QoS.
    pub(super) fn review_subscriptions(&mut self, slot: u32) {
        let (session, plan) = (&self.queues[slot], &self.cx.plan);
        if session.access.is_none()
            && plan.wildcards
            && plan.shared_subscriptions
            && plan.max_qos == QoS::ExactlyOnce
        {
            return;
        }
        self.check_subscriptions(slot, usize::MAX);
    }

    /// Does that for up to the first `count` of them, and leaves those for which there is no fuel for later.
    /// It goes backward, as a removal moves the last subscription into the gap.
    pub(super) fn check_subscriptions(&mut self, slot: u32, count: usize) {
        let max_qos = self.cx.plan.max_qos;
        for index in (0..count.min(self.queues[slot].subscriptions.len())).rev() {
            let session = &self.queues[slot];
            if !self.cx.has_fuel() {
                self.leftovers.unchecked.insert(session.address.id, (slot, index + 1));
                return;
            }
            let (text, own) =
                session.subscriptions.get_index(index).expect("only later ones have been removed");
            let (text, mut grant) = (text.clone(), own.grant);
            self.cx.spend(4 * text.len());
            let filter = Filter::parse(&text).expect("it was parsed when subscribing");
            if let Err(refusal) = self.check_filter(slot, filter) {
                self.queues[slot].note(
                    HistoryEvent::SubscriptionRefused(RefusedTopic::new(text.as_bytes(), &refusal)),
                    self.cx.now,
                );
                self.unsubscribe(slot, &text);
            } else if grant.options.qos > max_qos {
                self.queues[slot].note(
                    HistoryEvent::SubscriptionLowered(clip(text.as_bytes()), grant.options.qos, max_qos),
                    self.cx.now,
                );
                (grant.options.qos, grant.options.retain_handling) = (max_qos, RetainHandling::Never);
                self.subscribe(slot, &text, filter, grant);
            }
        }
    }

    /// Adds a subscription, or replaces its options. Every worker sees it once this returns.
    pub(super) fn subscribe(&mut self, slot: u32, text: &str, filter: Filter, grant: Grant) {
        self.cx.spend(change_cost(text));
        let broker = Arc::clone(&self.cx.broker);
        let mut routes = broker.routes.write();
        // Devices repeat their subscriptions at each connection, which need not be logged again.
        let mut is_changed = true;
        let existing = self.queues[slot].subscriptions.get_mut(text).map(|subscription| {
            is_changed = std::mem::replace(&mut subscription.grant, grant) != grant;
            subscription.source
        });
        if let Some(Source::Route(handle)) = existing.filter(|_| is_changed) {
            routes.change(handle).grant = grant;
        }
        let source =
            existing.unwrap_or_else(|| self.add_subscription(slot, text, filter, grant, None, &mut routes));
        let (has_retained, version) = {
            let retained = broker.retained.read();
            (retained.len() > 0, retained.version())
        };
        let session = &mut self.queues[slot];
        if session.is_persistent() && is_changed {
            let group = if let Source::Group(group) = source { group.id } else { QueueId::NONE };
            let stored = StoredSubscription { options: grant.options.to_byte(), id: grant.id, group };
            self.cx.journal.put(session.address.id, Key::Subscription(text), &stored);
        }
        match (source, grant.options.retain_handling) {
            (Source::Group(group), _) => session.join_group(group, grant, &mut self.cx),
            (_, RetainHandling::Never) => session.update_replay(text, grant),
            (_, RetainHandling::IfNew) if existing.is_some() => session.update_replay(text, grant),
            _ if has_retained => session.start_replay(text, Cursor::default(), version, &mut self.cx),
            _ => session.stop_replay(text, &mut self.cx),
        }
        session.update_charge();
        // A queue's header must be in the journal before any publisher can name the queue.
        self.cx.journal.submit();
    }

    /// A group that this founds gets the id `group`, or else a new one.
    pub(super) fn add_subscription(
        &mut self,
        slot: u32,
        text: &str,
        filter: Filter,
        grant: Grant,
        group: Option<QueueId>,
        routes: &mut Routes,
    ) -> Source {
        let (to, persistence) = (self.queues[slot].address, self.queues[slot].persistence);
        let source = if filter.is_shared() {
            let address =
                routes.join(text, filter.pattern(), |members| self.found_group(text, group, members));
            if persistence == Persistence::Persistent {
                self.change_group(text, routes, |group| group.members.add_persistent());
            }
            Source::Group(address)
        } else {
            Source::Route(routes.add(filter.pattern(), Route { to, grant, persistence }))
        };
        let subscriptions = &mut self.queues[slot].subscriptions;
        if subscriptions.is_empty() {
            subscriptions.reserve_exact(1);
        }
        subscriptions.insert(text.into(), Subscription::new(grant, source));
        self.cx.broker.subscription_bytes.fetch_add(weight(text), Ordering::Relaxed);
        self.cx.broker.subscriptions.fetch_add(1, Ordering::Relaxed);
        self.queues[slot].filter_memory += block_bytes(text.len());
        source
    }

    fn found_group(&mut self, filter: &str, id: Option<QueueId>, members: MemberCounts) -> QueueHandle {
        let (id, slot) = (
            id.unwrap_or_else(|| self.cx.broker.host.new_queue_id()),
            self.queues.groups.vacant_key() as u32,
        );
        let address = QueueHandle { id, slot, worker: self.cx.worker, is_group: true };
        self.queues.groups.insert(Group::new(address, filter, members, &self.cx));
        address
    }

    /// Removes a subscription, and says whether there was one. What it has queued is still sent.
    pub(super) fn unsubscribe(&mut self, slot: u32, text: &str) -> bool {
        let session = &mut self.queues[slot];
        session.stop_replay(text, &mut self.cx);
        let Some(subscription) = session.subscriptions.swap_remove(text) else { return false };
        session.filter_memory -= block_bytes(text.len());
        if session.is_persistent() {
            self.cx.journal.delete(session.address.id, Key::Subscription(text));
        }
        if let Source::Group(group) = subscription.source {
            session.leave_group(group, &mut self.cx);
        }
        session.update_charge();
        let was_persistent = session.persistence == Persistence::Persistent;
        self.remove_route(text, subscription.source, was_persistent);
        true
    }

    /// For a session that ends. What there is no fuel for is left for later.
    pub(super) fn unsubscribe_all(&mut self, slot: u32) {
        for removed in 0.. {
            let session = &mut self.queues[slot];
            let Some((filter, _)) = session.subscriptions.last() else { return };
            if removed >= REMOVED_AT_ONCE && !self.cx.has_fuel() {
                let _charge = Charge::of(session.subscription_memory(), &self.cx.broker.memory);
                let subscriptions = std::mem::take(&mut session.subscriptions);
                let was_persistent = session.persistence == Persistence::Persistent;
                return self.leftovers.ended.push_back(EndedSubscriptions {
                    subscriptions,
                    was_persistent,
                    _charge,
                });
            }
            let filter = filter.clone();
            self.unsubscribe(slot, &filter);
        }
    }

    /// The half of removing a subscription that is not its session's.
    pub(super) fn remove_route(&mut self, text: &str, source: Source, was_persistent: bool) {
        self.cx.spend(change_cost(text));
        self.cx.broker.subscription_bytes.fetch_sub(weight(text), Ordering::Relaxed);
        self.cx.broker.subscriptions.fetch_sub(1, Ordering::Relaxed);
        let mut routes = self.cx.broker.routes.write();
        match source {
            Source::Route(handle) => routes.remove(handle),
            Source::Group(group) => {
                // Once the group is gone another worker can found its successor, which the log must show later.
                self.cx.journal.submit();
                if let Some(last) = routes.leave(text, was_persistent) {
                    self.cx.post.send_to_group(group, GroupMessage::Dissolve { is_in_log: last.has_header });
                }
            }
        }
    }
}

fn change_cost(text: &str) -> usize {
    CHANGE_BYTES + 8 * text.len() + LEVEL_BYTES * topic::levels(text.as_bytes()).count()
}

/// What a subscription counts for against `max_storage`: about the most memory that it takes, in its session
/// and in the trie.
fn weight(text: &str) -> u64 {
    let group = if text.starts_with("$share/") { 1024 } else { 0 };
    (128 + group + 2 * text.len() + 80 * topic::levels(text.as_bytes()).count()) as u64
}
