//! SUBSCRIBE and UNSUBSCRIBE.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use weirmq_codec::topic::{self, Filter};
use weirmq_codec::{
    Packet, PacketType, Property, QoS, ReasonCode, RetainHandling, SubAck, Subscribe, Unsubscribe,
};

use super::Shard;
use crate::QueueId;
use crate::broker::Address;
use crate::group::{Group, GroupLetter};
use crate::journal::facts::{Key, StoredSubscription};
use crate::retained::Cursor;
use crate::routes::Keeping;
use crate::routes::{Grant, Route, Routes};
use crate::session::{Source, Subscription};
use crate::{Cause, Quota, Refusal};

/// Changing one subscription costs about as much as moving this many bytes.
const CHANGE_BYTES: usize = 2048;
/// A broker's subscriptions may take as much memory as its `max_storage`, and at least this much.
const LEAST_SUBSCRIPTION_BYTES: u64 = 1 << 20;

impl Shard {
    pub(super) fn handle_subscribe(&mut self, slot: u32, packet: &Subscribe) -> Result<(), Cause> {
        if packet.filters.iter().any(|(text, options)| options.no_local && text.starts_with("$share/")) {
            return Err(Cause::Protocol("No Local is not allowed on a shared subscription"));
        }
        let id = packet.properties.number(Property::SubscriptionId).unwrap_or(0);
        let bridge = self.queues[slot].link().bridge;
        let outcomes = packet.filters.iter().map(|&(text, mut options)| {
            let filter = parse(text)?;
            self.check_filter(slot, filter)?;
            self.check_room(slot, text)?;
            options.qos = options.qos.min(self.cx.plan.max_qos);
            options.no_local |= bridge && !filter.is_shared();
            options.retain_as_published |= bridge;
            self.subscribe(slot, text, filter, Grant { options, id });
            Ok(ReasonCode(options.qos as u8))
        });
        let outcomes = outcomes.collect();
        self.answer_filters(slot, PacketType::SubAck, packet.packet_id, outcomes)?;
        self.queues[slot].pump(&mut self.cx);
        Ok(())
    }

    pub(super) fn handle_unsubscribe(&mut self, slot: u32, packet: &Unsubscribe) -> Result<(), Cause> {
        let outcomes = packet.filters.iter().map(|&text| {
            parse(text)?;
            Ok(if self.unsubscribe(slot, text) {
                ReasonCode::SUCCESS
            } else {
                ReasonCode::NO_SUBSCRIPTION_EXISTED
            })
        });
        let outcomes = outcomes.collect();
        self.answer_filters(slot, PacketType::UnsubAck, packet.packet_id, outcomes)
    }

    /// Whether the plan and the session's access rules allow a filter.
    fn check_filter(&mut self, slot: u32, filter: Filter) -> Result<(), Refusal> {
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
        self.cx.spend(access.rules.list.len() * 256);
        if access.may_subscribe(filter.pattern()) {
            Ok(())
        } else {
            Err(Refusal::denied("subscribing to this filter"))
        }
    }

    fn check_room(&self, slot: u32, text: &str) -> Result<(), Quota> {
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
            let filter = parse(&text).expect("it was parsed when subscribing");
            if self.check_filter(slot, filter).is_err() {
                self.unsubscribe(slot, &text);
            } else if grant.options.qos > max_qos {
                (grant.options.qos, grant.options.retain_handling) = (max_qos, RetainHandling::Never);
                self.subscribe(slot, &text, filter, grant);
            }
        }
    }

    /// Sends one code for each filter. The reason string explains the first that failed.
    fn answer_filters(
        &mut self,
        slot: u32,
        kind: PacketType,
        packet_id: u16,
        outcomes: Vec<Result<ReasonCode, Refusal>>,
    ) -> Result<(), Cause> {
        let codes: Vec<_> =
            outcomes.iter().map(|outcome| outcome.as_ref().map_or_else(|no| no.code, |code| *code)).collect();
        let failure =
            outcomes.iter().zip(1..).find_map(|(outcome, number)| Some((outcome.as_ref().err()?, number)));
        let reason = failure
            .map(|(refusal, number)| format!("filter {number}: {}", refusal.reason))
            .unwrap_or_default();
        let session = &mut self.queues[slot];
        if session.is_lasting() {
            session.link().hold_output(&mut self.cx);
        }
        session.link().answer(&mut self.cx, |dialect, out| {
            dialect.explain(out, &reason, |properties| {
                Packet::SubAck(SubAck { kind, packet_id, properties, codes: codes.clone() })
            })
        })
    }

    /// Adds a subscription, or replaces its options. Every worker sees it once this returns.
    fn subscribe(&mut self, slot: u32, text: &str, filter: Filter, grant: Grant) {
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
            let address = routes.join(text, filter.pattern(), || self.found_group(text, group));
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
        self.cx.other_bytes += weight(text) as i64;
        source
    }

    fn found_group(&mut self, filter: &str, id: Option<QueueId>) -> Address {
        let (id, slot) = (
            id.unwrap_or_else(|| self.cx.broker.host.new_queue_id()),
            self.queues.groups.vacant_key() as u32,
        );
        let address = Address { id, slot, worker: self.cx.worker, is_group: true };
        self.queues.groups.insert(Group::new(address, filter));
        address
    }

    /// Removes a subscription, and says whether there was one. What it has queued is still sent.
    pub(super) fn unsubscribe(&mut self, slot: u32, text: &str) -> bool {
        self.cx.spend(CHANGE_BYTES);
        let session = &mut self.queues[slot];
        session.stop_replay(text, &mut self.cx);
        let Some(subscription) = session.subscriptions.swap_remove(text) else { return false };
        self.cx.broker.subscription_bytes.fetch_sub(weight(text), Ordering::Relaxed);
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

fn parse(text: &str) -> Result<Filter<'_>, Refusal> {
    Filter::parse(text).map_err(|error| Refusal::new(ReasonCode::TOPIC_FILTER_INVALID, error))
}

/// About the most memory that a subscription takes, in its session and in the trie.
fn weight(text: &str) -> u64 {
    (128 + 2 * text.len() + 80 * topic::levels(text.as_bytes()).count()) as u64
}
