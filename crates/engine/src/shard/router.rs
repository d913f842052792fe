//! What happens to a message once it is taken, whoever it is from: quota, log, retained store, recipients.

use std::sync::Arc;

use super::capacity::{Patience, PublishBlocked};
use super::{Queues, Shard};
use crate::broker::QueueId;
use crate::context::{Context, FUEL};
use crate::journal::state::Key;
use crate::journal::{Body, Origin};
use crate::mail::WIDE_RECIPIENTS;
use crate::observe::recent::RECENT;
use crate::routing::matcher::{Recipient, SuspendedSearch};
use crate::routing::retained::Retained;
use crate::routing::routes::Routes;
use crate::types::memory::Charge;
use crate::types::message::{MessageCow, MessageRef};
use crate::types::time::TimerKey;
use crate::{DropReason, TopicSearch, TraceKind};

/// What leaving a copy for later costs, as bytes moved. One call can then leave some 32,000, which the
/// broker's other clients wait behind.
const DEFERRED_COPY_BYTES: usize = 8;
/// A search gets this much fuel however little the call has left, so that no ordinary one is ever suspended.
const LEAST_SEARCH_FUEL: isize = FUEL / 2;

/// Who a message is from.
pub(super) struct Sender {
    /// An operator's is empty.
    pub client_id: Arc<str>,
    /// What a trace says of a message that has not come in a PUBLISH.
    pub origin: &'static str,
    /// The session and packet id of a QoS 2 publish, if they must be logged together with it.
    pub exchange: Option<(QueueId, u16)>,
    pub patience: Patience,
}

impl Shard {
    /// Leaves the recipients of a topic in the matcher. If that takes more than one call's fuel, it returns
    /// `false`, and must be called again with the same `search`.
    #[inline(always)]
    pub(super) fn find_recipients(
        &mut self,
        topic: &[u8],
        publisher: QueueId,
        routes: &Routes,
        search: &mut TopicSearch,
    ) -> bool {
        if search.0.is_none() && self.matcher.turn_to(routes, topic, publisher, self.cx.now) {
            return true;
        }
        if !self.search(topic, publisher, routes, search) {
            return false;
        }
        let had_recipients = !self.matcher.recipients.is_empty() || self.matcher.hidden_by_no_local;
        self.recent.note(topic, had_recipients, || !self.cx.broker.host.memory.is_tight(), self.cx.now);
        self.cx.timers.schedule_by(&mut self.recent_alarm, TimerKey::RecentTopics, self.cx.now + RECENT);
        true
    }

    /// Like [`Self::find_recipients`], for a topic that has not been published.
    #[inline]
    pub(super) fn search(
        &mut self,
        topic: &[u8],
        publisher: QueueId,
        routes: &Routes,
        search: &mut TopicSearch,
    ) -> bool {
        let held = search.0.take().map(|suspended| {
            let SuspendedSearch { matcher, turn, charge } = *suspended;
            self.matcher.resume(matcher);
            self.matcher.turn_to(routes, topic, publisher, self.cx.now);
            (turn, charge)
        });
        let given = self.cx.fuel.max(LEAST_SEARCH_FUEL);
        let mut fuel = given;
        let is_complete = self.matcher.search(routes, &mut fuel);
        self.cx.fuel -= given - fuel;
        self.cx.spend(4 * topic.len());
        if !is_complete {
            let broker = &self.cx.broker;
            let matcher = self.matcher.suspend();
            let held =
                held.or_else(|| Some((broker.route_turns.suspend_search()?, Charge::new(&broker.memory))));
            search.0 = held.map(|(turn, mut charge)| {
                charge.set(matcher.memory());
                Box::new(SuspendedSearch { matcher, turn, charge })
            });
        }
        is_complete
    }

    /// Tells any watchers who the recipients just found are. What becomes of each copy follows.
    #[inline]
    fn trace_routing(&self, publisher: &str, message: &MessageRef, origin: &str) {
        self.cx.trace(TraceKind::Routed, publisher, Some(message.topic), || {
            match self.matcher.recipients.len() {
                0 => format!("{origin}no subscription matches"),
                1 => format!("{origin}to 1 subscriber"),
                count => format!("{origin}to {count} subscribers"),
            }
        });
    }

    /// Logs, retains and routes a message, to all the recipients just found or to none.
    ///
    /// The caller still holds the routes, so each subscription gets a retained message either live
    /// or from its replay.
    pub(super) fn distribute(
        &mut self,
        mut message: MessageRef,
        sender: Sender,
    ) -> Result<(), PublishBlocked> {
        let (logs_copies, retain) = (self.logs_copies(&message), message.envelope.retain);
        let is_counted = retain && self.cx.plan.max_retained_messages != u64::MAX;
        let broker = is_counted.then(|| Arc::clone(&self.cx.broker));
        let _turn = broker.as_ref().map(|broker| broker.retaining.lock());
        self.check_queue_shares(&message, sender.patience)?;
        let growth = self.check_storage(&message, sender.patience)?;
        message.envelope.is_reserved = self.check_places(&message, sender.patience, true)?;
        if sender.patience == Patience::SizesAreCurrent {
            self.anticipate_sizes(&message);
        }
        self.trace_routing(&sender.client_id, &message, sender.origin);
        if growth > 0 {
            self.cx.journal.charge(growth);
        }
        if let Some((session, packet_id)) = sender.exchange {
            self.cx.journal.put(session, Key::Received(packet_id), &());
        }
        if logs_copies || retain {
            message.envelope.id = self.cx.new_message_id();
            self.cx.spend(message.size() + self.matcher.copies.len());
        }
        let draft = MessageCow::new(message);
        if retain {
            self.retain(&draft, sender.client_id, logs_copies);
        } else if logs_copies {
            self.cx.journal.message(
                message.envelope.id,
                &Body::new(&message, None),
                false,
                &self.matcher.copies,
            );
        }
        self.route(&draft);
        Ok(())
    }

    /// Stores or clears a retained message, and logs that together with its copies.
    fn retain(&mut self, draft: &MessageCow, publisher: Arc<str>, logs_copies: bool) {
        let (message, cx) = (&draft.view, &mut self.cx);
        cx.spend(1024);
        let is_durable = !message.payload.is_empty();
        if is_durable || logs_copies {
            let copies = if logs_copies { &self.matcher.copies[..] } else { &[] };
            let origin = is_durable.then_some(Origin { client_id: &publisher, at: cx.now });
            cx.journal.message(message.envelope.id, &Body::new(message, origin), is_durable, copies);
        }
        let mut retained = cx.broker.retained.write();
        if is_durable {
            retained.set(draft.owned(&cx.broker.memory).clone(), publisher, cx.now);
            cx.timers.schedule_by(&mut self.retained_alarm, TimerKey::Retained, retained.next_expired());
        } else if retained.remove(message.topic) {
            cx.journal.delete(QueueId::NONE, Key::Retained(message.topic));
        }
        // Under the lock, so that the log has a topic's changes in the order in which they were made.
        cx.journal.submit();
    }

    /// Deletes the retained message on the topic that `choose` gives, and says whether it gave one.
    pub(super) fn delete_retained_at(&mut self, choose: impl FnOnce(&Retained) -> Option<Box<[u8]>>) -> bool {
        let cx = &mut self.cx;
        cx.spend(1024);
        let mut retained = cx.broker.retained.write();
        let Some(topic) = choose(&retained) else { return false };
        retained.remove(&topic);
        cx.journal.delete(QueueId::NONE, Key::Retained(&topic));
        cx.journal.submit();
        true
    }

    #[inline(always)]
    pub(super) fn route(&mut self, draft: &MessageCow) {
        let Self { matcher, queues, cx, .. } = self;
        cx.traffic.published += 1;

        let later =
            matcher.recipients.len() >= WIDE_RECIPIENTS || cx.post.has_own_batches() || !cx.has_fuel();
        if later || matcher.workers & !(1 << cx.worker) != 0 {
            cx.spend(draft.view.size() + matcher.recipients.len() * DEFERRED_COPY_BYTES);
            cx.post.send_copies(draft, matcher, later, &cx.broker.memory);
        }
        if !later {
            let mut recipients = matcher.recipients.iter();
            while let Some(recipient) = recipients.next() {
                if recipient.to.worker == cx.worker {
                    queues.deliver(draft, recipient, cx);
                    if cx.fuel < -FUEL {
                        return cx.post.defer_copies(draft, recipients.as_slice(), &cx.broker.memory);
                    }
                }
            }
        }
    }
}

impl Queues {
    /// Gives a copy to a session or group on this worker.
    #[inline]
    pub(super) fn deliver(&mut self, draft: &MessageCow, recipient: &Recipient, cx: &mut Context) {
        let (to, terms) = (recipient.to, recipient.terms.for_message(&draft.view.envelope));
        cx.ledger.routed += 1;
        if let Some(session) = self.session(to.slot, to.id) {
            session.deliver(draft, &terms, cx);
        } else if let Some(group) = self.group(to) {
            group.deliver(draft, &terms, cx);
        } else {
            cx.spend(0);
            cx.ledger.drops.add(DropReason::SessionEnded, 1);
        }
        if draft.view.envelope.is_reserved && recipient.terms.qos.is_acknowledged() {
            cx.broker.depths.lock().release(to.id);
        }
    }
}
