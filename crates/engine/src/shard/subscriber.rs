//! Which subscriptions a session may have, and keeping the broker's routes in step with those that it has.

use std::sync::Arc;

use weirmq_codec::RetainHandling;
use weirmq_codec::topic::{self, Filter};

use super::{GroupTable, change_group};
use crate::context::Context;
use crate::journal::Growth;
use crate::mail::GroupMessage;
use crate::observe::{HistoryEvent, RefusedTopic, clip};
use crate::policy::OutsideRules;
use crate::policy::QueuedQos0;
use crate::routing::{Cursor, Grant, Persistence, Route, Routes};
use crate::session::{Session, Source};
use crate::types::{QueueId, Quota, Refusal};

/// Changing one subscription costs about as much as moving this many bytes, and this many for each of its levels.
const CHANGE_BYTES: usize = 1024;
const LEVEL_BYTES: usize = 256;
/// A broker's subscriptions may take as much memory as its `max_storage`, and at least this much.
const MIN_SUBSCRIPTION_BYTES: u64 = 1 << 20;

/// One session, with what is needed to change its subscriptions.
pub(super) struct Subscriber<'a> {
    session: &'a mut Session,
    groups: &'a mut GroupTable,
    cx: &'a mut Context,
}

impl<'a> Subscriber<'a> {
    pub fn new(session: &'a mut Session, groups: &'a mut GroupTable, cx: &'a mut Context) -> Self {
        Self { session, groups, cx }
    }

    /// Whether the plan and the session's access rules allow a filter.
    pub fn check_filter(&mut self, filter: Filter) -> Result<(), Refusal> {
        if self.session.is_anonymous() && topic::is_event(filter.pattern().as_bytes()) {
            return Err(Refusal::EventsNeedLogin);
        }
        if filter.is_shared() && !self.cx.plan.shared_subscriptions {
            return Err(Refusal::SharedSubscriptionsNotInPlan);
        }
        if !self.cx.plan.wildcards && filter.pattern().contains(['+', '#']) {
            return Err(Refusal::WildcardsNotInPlan);
        }
        let is_checked = self.cx.plan.outside_rules == OutsideRules::Refuse;
        let Some(access) = self.session.access().filter(|_| is_checked) else { return Ok(()) };
        self.cx.budget.consume(access.cost(filter.pattern().as_bytes()) * 16);
        if access.may_subscribe(filter.pattern()) { Ok(()) } else { Err(Refusal::SubscribeNotAuthorized) }
    }

    /// Whether the plan, the memory and the disk have room for a subscription.
    pub fn check_room(&self, text: &str, grant: Grant) -> Result<(), Quota> {
        let cx = &*self.cx;
        cx.check_traffic()?;
        let subscriptions = self.session.subscriptions();
        let max_bytes = cx.plan.max_storage.max(MIN_SUBSCRIPTION_BYTES);
        let lacks_disk =
            |growth| self.session.is_persistent() && !cx.journal.has_room_for(text.len(), growth);
        if let Some(existing) = subscriptions.get(text) {
            if existing.grant != grant && lacks_disk(Growth::Draining) { Err(Quota::Disk) } else { Ok(()) }
        } else if subscriptions.len() as u64 >= cx.plan.max_subscriptions {
            Err(Quota::Subscriptions(cx.plan.max_subscriptions))
        } else if cx.broker.subscription_counts.bytes() + counted_bytes(text) > max_bytes {
            Err(Quota::SubscriptionBytes(max_bytes))
        } else if cx.server_memory().is_spent() {
            Err(Quota::Memory)
        } else if lacks_disk(Growth::New) {
            Err(Quota::Disk)
        } else {
            Ok(())
        }
    }

    /// Adds a subscription, or replaces its options. Every worker sees it once this returns.
    pub fn subscribe(&mut self, text: &str, filter: Filter, grant: Grant) {
        self.cx.budget.consume(change_cost(text));
        let broker = Arc::clone(&self.cx.broker);
        let mut routes = broker.routes.write();
        let old = self.session.replace_grant(text, grant);
        let source = old.map_or_else(|| self.add(text, filter, grant, None, &mut routes), |old| old.source);
        // Devices repeat their subscriptions at each connection, which need not be logged again.
        if old.is_none_or(|old| old.grant != grant) {
            if old.is_some()
                && let Source::Route(handle) = source
            {
                *routes.change(handle) = self.route(grant);
            }
            self.session.log_subscription(text, grant, source, &mut self.cx.journal);
        }
        let retained = broker.retained.read();
        let retained_version = (retained.len() > 0).then(|| retained.version());
        drop(retained);
        match (source, grant.options.retain_handling, retained_version) {
            (Source::Group(group), ..) => self.session.join_group(group, grant, self.cx),
            (_, RetainHandling::Never, _) => self.session.update_replay(text, grant),
            (_, RetainHandling::IfNew, _) if old.is_some() => self.session.update_replay(text, grant),
            (.., Some(version)) => self.session.start_replay(text, Cursor::default(), version, self.cx),
            (.., None) => self.session.stop_replay(text, self.cx),
        }
        self.session.update_charge();
        // A queue's header must be in the journal before the routes are unlocked and any publisher can name it.
        self.cx.journal.submit();
    }

    /// Adds a subscription from the log. If it is shared, its group has the id `group`.
    pub fn recover(&mut self, text: &str, filter: Filter, grant: Grant, group: QueueId) -> Source {
        let broker = Arc::clone(&self.cx.broker);
        let source = self.add(text, filter, grant, Some(group), &mut broker.routes.write());
        if let Source::Group(group) = source {
            self.session.join_group(group, grant, self.cx);
        }
        source
    }

    /// A group that this creates gets the id `group_id`, or else a new one.
    fn add(
        &mut self,
        text: &str,
        filter: Filter,
        grant: Grant,
        group_id: Option<QueueId>,
        routes: &mut Routes,
    ) -> Source {
        let source = if filter.is_shared() {
            let group = routes.join(text, filter.pattern(), |members| {
                let id = group_id.unwrap_or_else(|| self.cx.broker.partition().new_queue_id());
                self.groups.insert(id, text, members, self.cx)
            });
            if self.session.route_persistence() == Persistence::Persistent {
                change_group(text, routes, &mut self.cx.journal, |entry| entry.members.add_persistent());
            }
            Source::Group(group)
        } else {
            Source::Route(routes.add(filter.pattern(), self.route(grant)))
        };
        self.session.add_subscription(text, grant, source);
        self.cx.broker.subscription_counts.add(text, counted_bytes(text));
        source
    }

    fn route(&self, grant: Grant) -> Route {
        let queued_qos0 = self.session.is_connector().then(|| QueuedQos0::from_subscription_id(grant.id));
        Route { to: self.session.handle(), grant, persistence: self.session.route_persistence(), queued_qos0 }
    }

    /// Returns `true` if there was such a subscription.
    pub fn unsubscribe(&mut self, text: &str) -> bool {
        let Some(source) = self.session.remove_subscription(text, self.cx) else { return false };
        remove_route(text, source, self.session.route_persistence(), self.cx);
        true
    }

    /// Ends the subscription at this index if it would now be refused, or lowers it to the plan's QoS.
    pub fn review(&mut self, index: usize) {
        if self.session.is_connector() {
            return;
        }
        let (text, subscription) =
            self.session.subscriptions().get_index(index).expect("the caller has checked the index");
        let text: Box<str> = text.into();
        let mut grant = subscription.grant;
        let max_qos = self.cx.plan.max_qos;
        self.cx.budget.consume(4 * text.len());
        let filter = Filter::parse(&text).expect("it was parsed when subscribing");
        if let Err(refusal) = self.check_filter(filter) {
            self.session.record(
                HistoryEvent::SubscriptionRefused(RefusedTopic::new(text.as_bytes(), &refusal)),
                self.cx.now,
            );
            self.unsubscribe(&text);
        } else if grant.options.qos > max_qos {
            self.session.record(
                HistoryEvent::SubscriptionLowered(clip(text.as_bytes()), grant.options.qos, max_qos),
                self.cx.now,
            );
            grant.options.qos = max_qos;
            grant.options.retain_handling = RetainHandling::Never;
            self.subscribe(&text, filter, grant);
        }
    }
}

/// The part of removing a subscription that lies outside its session. `persistence` is that of the session's routes.
pub(super) fn remove_route(text: &str, source: Source, persistence: Persistence, cx: &mut Context) {
    cx.budget.consume(change_cost(text));
    cx.broker.subscription_counts.remove(text, counted_bytes(text));
    let mut routes = cx.broker.routes.write();
    match source {
        Source::Route(handle) => routes.remove(handle),
        Source::Group(group) => {
            // Once the group is gone, another worker can create a new one with its filter. The log must show that later.
            cx.journal.submit();
            if let Some(ended) = routes.leave(text, persistence == Persistence::Persistent) {
                cx.outbox.send_to_group(group, GroupMessage::Dissolve { is_in_log: ended.has_header });
            }
        }
    }
}

fn change_cost(text: &str) -> usize {
    CHANGE_BYTES + 8 * text.len() + LEVEL_BYTES * topic::levels(text.as_bytes()).count()
}

/// What a subscription counts for against `max_storage`: about the most memory that it takes, in its session
/// and in the trie.
fn counted_bytes(text: &str) -> u64 {
    let group = if text.starts_with("$share/") { 1024 } else { 0 };
    (128 + group + 2 * text.len() + 80 * topic::levels(text.as_bytes()).count()) as u64
}
