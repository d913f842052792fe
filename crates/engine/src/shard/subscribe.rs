//! A session's subscriptions: which it may have, and adding and removing them.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use weirmq_codec::topic::{self, Filter};
use weirmq_codec::{QoS, ReasonCode, RetainHandling};

use super::Shard;
use crate::QueueId;
use crate::broker::Address;
use crate::group::{Group, GroupLetter};
use crate::history::clip;
use crate::journal::facts::{Key, StoredSubscription};
use crate::retained::Cursor;
use crate::routes::{Grant, Keeping, Members, Route, Routes};
use crate::session::{Source, Subscription};
use crate::{Denial, Note, Quota, Refusal};

/// Changing one subscription costs about as much as moving this many bytes.
const CHANGE_BYTES: usize = 2048;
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
        self.cx.spend(access.cost() * 16);
        if access.may_subscribe(filter.pattern()) {
            Ok(())
        } else {
            Err(Refusal::denied("subscribing to this filter"))
        }
    }

    pub(super) fn check_room(&self, slot: u32, text: &str) -> Result<(), Quota> {
        self.cx.check_traffic()?;
        let (subscriptions, plan, broker) =
            (&self.queues[slot].subscriptions, &self.cx.plan, &self.cx.broker);
        let most_bytes = plan.max_storage.max(LEAST_SUBSCRIPTION_BYTES);
        if subscriptions.contains_key(text) {
            Ok(())
        } else if subscriptions.len() as u64 >= plan.max_subscriptions {
            Err(Quota::Subscriptions(plan.max_subscriptions))
        } else if broker.subscription_bytes.load(Ordering::Relaxed) + weight(text) > most_bytes {
            Err(Quota::SubscriptionBytes(most_bytes))
        } else if broker.host.memory.is_spent() {
            Err(Quota::Memory)
        } else {
            Ok(())
        }
    }

    /// Ends the subscriptions that would now be refused, and lowers those above the plan's QoS.
    pub(super) fn review_subscriptions(&mut self, slot: u32) {
        let (session, plan) = (&self.queues[slot], &self.cx.plan);
        let max_qos = plan.max_qos;
        if session.access.is_none()
            && plan.wildcards
            && plan.shared_subscriptions
            && max_qos == QoS::ExactlyOnce
        {
            return;
        }
        let all: Vec<_> = session.subscriptions.iter().map(|(text, own)| (text.clone(), own.grant)).collect();
        for (text, mut grant) in all {
            let filter = Filter::parse(&text).expect("it was parsed when subscribing");
            if let Err(refusal) = self.check_filter(slot, filter) {
                self.queues[slot]
                    .note(Note::SubscriptionRefused(Denial::new(text.as_bytes(), &refusal)), self.cx.now);
                self.unsubscribe(slot, &text);
            } else if grant.options.qos > max_qos {
                self.queues[slot].note(
                    Note::SubscriptionLowered(clip(text.as_bytes()), grant.options.qos, max_qos),
                    self.cx.now,
                );
                (grant.options.qos, grant.options.retain_handling) = (max_qos, RetainHandling::Never);
                self.subscribe(slot, &text, filter, grant);
            }
        }
    }

    /// Adds a subscription, or replaces its options. Every worker sees it once this returns.
    pub(super) fn subscribe(&mut self, slot: u32, text: &str, filter: Filter, grant: Grant) {
        self.cx.spend(CHANGE_BYTES);
        let broker = Arc::clone(&self.cx.broker);
        let mut routes = broker.routes.write();
        let existing = self.queues[slot].subscriptions.get_mut(text).map(|subscription| {
            subscription.grant = grant;
            subscription.source
        });
        if let Some(Source::Route(handle)) = existing {
            routes.change(handle).grant = grant;
        }
        let source =
            existing.unwrap_or_else(|| self.add_subscription(slot, text, filter, grant, None, &mut routes));
        let (has_retained, version) = {
            let retained = broker.retained.read();
            (retained.len() > 0, retained.version())
        };
        let session = &mut self.queues[slot];
        if session.is_lasting() {
            let group = if let Source::Group(group) = source { group.id } else { QueueId::NONE };
            let stored = StoredSubscription { options: grant.options.to_byte(), id: grant.id, group };
            self.cx.scribe.put(session.address.id, Key::Subscription(text), &stored);
        }
        match (source, grant.options.retain_handling) {
            (Source::Group(group), _) => session.join_group(group, grant, &mut self.cx),
            (_, RetainHandling::Never) => session.update_replay(text, grant),
            (_, RetainHandling::IfNew) if existing.is_some() => session.update_replay(text, grant),
            _ if has_retained => session.start_replay(text, Cursor::default(), version, &mut self.cx),
            _ => session.stop_replay(text, &mut self.cx),
        }
        // A queue's header must be in the journal before any publisher can name the queue.
        self.cx.scribe.submit();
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
        let (to, keeping) = (self.queues[slot].address, self.queues[slot].keeping);
        let source = if filter.is_shared() {
            let address =
                routes.join(text, filter.pattern(), |members| self.found_group(text, group, members));
            if keeping == Keeping::Lasting {
                self.change_group(text, routes, |group| group.lasting_members += 1);
            }
            Source::Group(address)
        } else {
            Source::Route(routes.add(filter.pattern(), Route { to, grant, keeping }))
        };
        let subscriptions = &mut self.queues[slot].subscriptions;
        if subscriptions.is_empty() {
            subscriptions.reserve_exact(1);
        }
        subscriptions.insert(text.into(), Subscription::new(grant, source));
        self.cx.broker.subscription_bytes.fetch_add(weight(text), Ordering::Relaxed);
        self.cx.broker.subscriptions.fetch_add(1, Ordering::Relaxed);
        self.cx.other_bytes += weight(text) as i64;
        source
    }

    fn found_group(&mut self, filter: &str, id: Option<QueueId>, members: Members) -> Address {
        let (id, slot) = (
            id.unwrap_or_else(|| self.cx.broker.host.new_queue_id()),
            self.queues.groups.vacant_key() as u32,
        );
        let address = Address { id, slot, worker: self.cx.worker, is_group: true };
        self.queues.groups.insert(Group::new(address, filter, members));
        address
    }

    /// Removes a subscription, and says whether there was one. What it has queued is still sent.
    pub(super) fn unsubscribe(&mut self, slot: u32, text: &str) -> bool {
        self.cx.spend(CHANGE_BYTES);
        let session = &mut self.queues[slot];
        session.stop_replay(text, &mut self.cx);
        let Some(subscription) = session.subscriptions.swap_remove(text) else { return false };
        self.cx.broker.subscription_bytes.fetch_sub(weight(text), Ordering::Relaxed);
        self.cx.broker.subscriptions.fetch_sub(1, Ordering::Relaxed);
        self.cx.other_bytes -= weight(text) as i64;
        if session.is_lasting() {
            self.cx.scribe.delete(session.address.id, Key::Subscription(text));
        }
        match subscription.source {
            Source::Route(handle) => self.cx.broker.routes.write().remove(handle),
            Source::Group(group) => {
                session.leave_group(group, &mut self.cx);
                let mut routes = self.cx.broker.routes.write();
                // Once the group is gone another worker can found its successor, which the log must show later.
                self.cx.scribe.submit();
                if let Some(last) = routes.leave(text, session.keeping == Keeping::Lasting) {
                    self.cx.post.send_to_group(group, GroupLetter::Dissolve { is_in_log: last.has_header });
                }
            }
        }
        true
    }
}

/// About the most memory that a subscription takes, in its session and in the trie.
fn weight(text: &str) -> u64 {
    let group = if text.starts_with("$share/") { 1024 } else { 0 };
    (128 + group + 2 * text.len() + 80 * topic::levels(text.as_bytes()).count()) as u64
}
