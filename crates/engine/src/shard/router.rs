//! What happens to a message once it is taken, whoever it is from: quotas, the log, the retained store, its recipients.

use std::sync::Arc;

use weirmq_codec::PropertyList;

use super::connector_copies::{ConnectorCopies, queue_if_wanted};
use super::{PublishBlocked, Queues, QuotaCheck, WaitPolicy};
use crate::broker::QueueRoom;
use crate::context::Context;
use crate::journal::{Body, Origin, StateKey};
use crate::mail::WIDE_RECIPIENTS;
use crate::observe::{RecentTopics, TraceKind};
use crate::policy::QueueFull;
use crate::routing::{CopySet, Matcher, Recipients, Retained, Routes, SuspendedSearch, TopicSearch};
use crate::types::{
    Charge, Envelope, MessageCow, MessageId, MessageRef, Progress, QueueId, TimerHandle, TimerKey,
    WORK_PER_CALL, WorkBudget,
};

/// What leaving a copy for later costs, as bytes moved. One call can then leave some 32,000, which the
/// broker's other clients wait behind.
const DEFERRED_COPY_BYTES: usize = 8;
/// A search gets this much work however little the call has left, so that no ordinary one is ever suspended.
const MIN_SEARCH_WORK: isize = WORK_PER_CALL / 2;

/// [`Self::find_recipients`] comes first. The other methods act on the recipients that it has found.
pub(super) struct Router {
    matcher: Matcher,
    recent: RecentTopics,
    retained_timer: TimerHandle,
    connector_copies: ConnectorCopies,
    /// Scratch space for the forwarded properties of one incoming PUBLISH.
    properties: PropertyList,
}

/// Who a message is from.
pub(super) struct Sender {
    /// An operator's is empty.
    pub client_id: Arc<str>,
    /// What a trace says of a message that has not come in a PUBLISH.
    pub trace_prefix: &'static str,
    /// The session and packet id of a QoS 2 publish, if they must be logged together with it.
    pub exchange: Option<(QueueId, u16)>,
    pub wait: WaitPolicy,
}

/// Searching.
impl Router {
    pub fn new() -> Self {
        Self {
            matcher: Matcher::default(),
            recent: RecentTopics::new(),
            retained_timer: TimerHandle::OFF,
            connector_copies: ConnectorCopies::default(),
            properties: PropertyList::default(),
        }
    }

    #[inline]
    pub fn recipients(&self) -> &Recipients {
        self.matcher.recipients()
    }

    /// While it is unfinished, it must be called again with the same `search`.
    #[inline(always)]
    pub fn find_recipients(
        &mut self,
        message: &MessageRef,
        publisher: QueueId,
        routes: &Routes,
        search: &mut TopicSearch,
        cx: &mut Context,
    ) -> Progress {
        if !search.is_suspended() && self.matcher.begin(routes, message, publisher, cx.now).is_done() {
            return Progress::Done;
        }
        let progress = self.search(message, publisher, routes, search, cx);
        if progress.is_done() {
            let has_matches = self.matcher.recipients().has_matches();
            self.recent.record(
                message.topic,
                has_matches,
                &cx.broker.partition().memory,
                cx.now,
                &mut cx.timers,
            );
        }
        progress
    }

    /// Like [`Self::find_recipients`], for a topic that is not really published and so does not become a recent one.
    pub fn preview_recipients(
        &mut self,
        message: &MessageRef,
        routes: &Routes,
        search: &mut TopicSearch,
        cx: &mut Context,
    ) -> Progress {
        let is_cached =
            !search.is_suspended() && self.matcher.begin(routes, message, QueueId::NONE, cx.now).is_done();
        if !is_cached && !self.search(message, QueueId::NONE, routes, search, cx).is_done() {
            return Progress::Unfinished;
        }
        // A later publish on this topic must search again, which makes it a recent one.
        self.matcher.forget();
        Progress::Done
    }

    #[inline]
    fn search(
        &mut self,
        message: &MessageRef,
        publisher: QueueId,
        routes: &Routes,
        search: &mut TopicSearch,
        cx: &mut Context,
    ) -> Progress {
        let mut held_permit = None;
        if let Some(suspended) = search.take() {
            self.matcher.resume(suspended.matcher);
            held_permit = Some(suspended.permit);
            // This starts it again if the routes have changed. Either way it is unfinished.
            let _ = self.matcher.begin(routes, message, publisher, cx.now);
        }
        let granted = cx.budget.left().max(MIN_SEARCH_WORK);
        let mut budget = WorkBudget::new(granted);
        let progress = self.matcher.search(routes, &mut budget);
        cx.budget.consume_units(granted - budget.left());
        cx.budget.consume(4 * message.topic.len());
        if !progress.is_done() {
            let matcher = self.matcher.suspend();
            // Without a permit the search is given up, and starts again after the change that waits.
            if let Some(permit) = held_permit.or_else(|| cx.broker.search_permits.suspend_search()) {
                let _charge = Charge::of(matcher.memory(), cx.broker.gauge());
                search.set(SuspendedSearch { matcher, permit, _charge });
            }
        }
        progress
    }

    /// For a will or an event, which may take a queue a quarter past its limits. Takes any fuller queue out of the recipients,
    /// so that the message still goes to the others. Returns how many it has taken out.
    pub fn skip_overfull_queues(&mut self, envelope: &Envelope, cx: &Context) -> u64 {
        if cx.plan.queue_full != QueueFull::Reject || !envelope.qos.needs_ack() {
            return 0;
        }
        let widen = |limit: u64| limit.saturating_add(limit.div_ceil(4));
        let max_bytes = widen(cx.queue_share());
        let max_messages = cx.plan.reject_limit().map(widen);
        if max_messages.is_none() && cx.broker.storage.bytes() < max_bytes {
            return 0;
        }
        self.matcher.exclude(|queue| {
            cx.broker.storage.queued_in(queue) >= max_bytes
                || max_messages
                    .is_some_and(|limit| cx.broker.queue_lengths.lock().room(queue, limit) == QueueRoom::Full)
        })
    }
}

/// Distributing.
impl Router {
    #[inline]
    pub fn quota_check<'a>(
        &'a self,
        message: &'a MessageRef,
        wait: WaitPolicy,
        cx: &'a Context,
    ) -> QuotaCheck<'a> {
        QuotaCheck { message, recipients: self.recipients(), wait, cx }
    }

    /// Logs, retains and routes a message, to all of its recipients or to none.
    ///
    /// The caller still holds the routes' lock, so each subscription gets a retained message either live
    /// or from its replay.
    pub fn distribute(
        &mut self,
        mut message: MessageRef,
        sender: Sender,
        queues: &mut Queues,
        cx: &mut Context,
    ) -> Result<(), PublishBlocked> {
        let retain = message.envelope.retain;
        let counts_retained = retain && cx.plan.max_retained_messages != u64::MAX;
        let broker = counts_retained.then(|| Arc::clone(&cx.broker));
        let _retained_quota = broker.as_ref().map(|broker| broker.retained_quota.lock());
        let quota_check = self.quota_check(&message, sender.wait, cx);
        quota_check.check_queue_bytes()?;
        let growth = quota_check.check_storage()?;
        let is_reserved = quota_check.reserve_places()?;
        quota_check.anticipate_sizes();
        message.envelope.is_reserved = is_reserved;

        let recipients = self.matcher.recipients();
        cx.accounting.trace(TraceKind::Routed, &sender.client_id, Some(message.topic), || {
            match recipients.count() {
                0 => format!("{}no subscription matches", sender.trace_prefix),
                1 => format!("{}to 1 subscriber", sender.trace_prefix),
                count => format!("{}to {count} subscribers", sender.trace_prefix),
            }
        });
        if growth > 0 {
            cx.journal.add_unreported_storage(growth);
        }
        if let Some((session, packet_id)) = sender.exchange {
            cx.journal.put(session, StateKey::Received(packet_id), &());
        }
        cx.accounting.count_published();
        if !recipients.connectors().is_empty() {
            self.send_to_connectors(message, &sender.client_id, queues, cx);
        }
        let recipients = self.matcher.recipients();
        // The first set comes last, because storing a retained message submits all that has been logged with it.
        for copies in recipients.further_sets() {
            log_and_route(message, copies, queues, cx);
        }
        if !retain {
            log_and_route(message, recipients.first_set(), queues, cx);
            return Ok(());
        }
        message.envelope.id = cx.new_message_id();
        let message = MessageCow::borrowed(message);
        self.retain(&message, sender.client_id, cx);
        route_copies(&message, self.recipients().first_set(), queues, cx);
        Ok(())
    }

    /// Logs and routes the copies for the connectors among the recipients. It checks no quota.
    #[inline(never)]
    pub fn send_to_connectors(
        &mut self,
        message: MessageRef,
        publisher: &str,
        queues: &mut Queues,
        cx: &mut Context,
    ) {
        for index in 0..self.recipients().connectors().len() {
            let mut copy = self.recipients().connectors()[index].clone();
            let mut message = self.connector_copies.stamp(message, publisher, cx);
            queue_if_wanted(&mut message, &mut copy, cx);
            let copies = self.matcher.set_of_one(copy);
            let logged = copies.logged_copies(&message.envelope);
            cx.budget.consume(256 + message.size());
            if logged.is_empty() {
                message.envelope.id = MessageId::NONE;
            } else {
                cx.journal.log_message(message.envelope.id, &Body::new(&message, None), false, logged);
            }
            route_copies(&MessageCow::borrowed(message), copies, queues, cx);
        }
        self.connector_copies.shrink();
    }

    /// The short path, for a message that needs neither the log nor any check, and goes to no connector.
    #[inline(always)]
    pub fn route(&self, message: &MessageCow, queues: &mut Queues, cx: &mut Context) {
        cx.accounting.count_published();
        let recipients = self.matcher.recipients();
        if !recipients.further_sets().is_empty() {
            route_further_copies(message, recipients, queues, cx);
        }
        route_copies(message, recipients.first_set(), queues, cx);
    }
}

fn log_and_route(mut message: MessageRef, copies: &CopySet, queues: &mut Queues, cx: &mut Context) {
    let logged = copies.logged_copies(&message.envelope);
    if !logged.is_empty() {
        message.envelope.id = cx.new_message_id();
        cx.budget.consume(message.size() + logged.len());
        cx.journal.log_message(message.envelope.id, &Body::new(&message, None), false, logged);
    }
    route_copies(&MessageCow::borrowed(message), copies, queues, cx);
}

#[cold]
fn route_further_copies(
    message: &MessageCow,
    recipients: &Recipients,
    queues: &mut Queues,
    cx: &mut Context,
) {
    for copies in recipients.further_sets() {
        route_copies(message, copies, queues, cx);
    }
}

/// Gives a message to its recipients on this worker, and sends it to the workers that have the others.
#[inline(always)]
fn route_copies(message: &MessageCow, copies: &CopySet, queues: &mut Queues, cx: &mut Context) {
    // The copies for this worker then go through its inbox too. No message may overtake those that are there.
    let is_deferred =
        copies.list().len() >= WIDE_RECIPIENTS || cx.outbox.has_own_batches() || cx.budget.is_exhausted();
    let workers = if is_deferred { copies.workers() } else { copies.workers() & !(1 << cx.worker) };
    if is_deferred || workers != 0 {
        cx.budget.consume(message.view.size() + copies.list().len() * DEFERRED_COPY_BYTES);
        cx.outbox.send_copies(message, copies, workers, cx.broker.gauge());
    }
    if is_deferred {
        return;
    }
    let mut rest = copies.list().iter();
    while let Some(recipient) = rest.next() {
        if recipient.to.worker == cx.worker {
            queues.deliver(message, recipient, cx);
            if cx.budget.left() < -WORK_PER_CALL {
                return cx.outbox.defer_copies(message, rest.as_slice(), cx.broker.gauge());
            }
        }
    }
}

/// Retained messages.
impl Router {
    /// Stores or clears a retained message, and logs that together with its copies.
    fn retain(&mut self, message: &MessageCow, publisher: Arc<str>, cx: &mut Context) {
        let view = &message.view;
        let is_stored = !view.payload.is_empty();
        let copies = self.matcher.recipients().first_set().logged_copies(&view.envelope);
        cx.budget.consume(1024 + view.size() + copies.len());
        if is_stored || !copies.is_empty() {
            let origin = is_stored.then_some(Origin { client_id: &publisher, at: cx.now });
            cx.journal.log_message(view.envelope.id, &Body::new(view, origin), is_stored, copies);
        }
        let mut retained = cx.broker.retained.write();
        if is_stored {
            retained.set(message, publisher, cx.now);
            cx.timers.schedule_by(
                &mut self.retained_timer,
                TimerKey::Retained,
                retained.next_deadline(cx.now),
            );
        } else if retained.remove(view.topic) {
            cx.journal.delete(QueueId::NONE, StateKey::Retained(view.topic));
        }
        // Under the lock, so that the log has a topic's changes in the order in which they were made.
        cx.journal.submit();
    }

    /// Deletes the retained message on the topic that `choose` returns, and returns that topic.
    pub fn delete_retained(
        &mut self,
        choose: impl FnOnce(&Retained) -> Option<Box<[u8]>>,
        cx: &mut Context,
    ) -> Option<Box<[u8]>> {
        cx.budget.consume(1024);
        let mut retained = cx.broker.retained.write();
        let topic = choose(&retained)?;
        retained.remove(&topic);
        cx.journal.delete(QueueId::NONE, StateKey::Retained(&topic));
        cx.journal.submit();
        Some(topic)
    }

    /// Deletes one retained message that has expired, and frees those that were kept only for their subscribers.
    pub fn handle_retained_timer(&mut self, cx: &mut Context) {
        let now = cx.now;
        self.delete_retained(|retained| retained.expired(now), cx);
        cx.broker.retained.write().release_unused();
        cx.timers.cancel(&mut self.retained_timer, TimerKey::Retained);
        self.schedule_retained_timer(cx);
    }

    pub fn schedule_retained_timer(&mut self, cx: &mut Context) {
        cx.timers.schedule_by(
            &mut self.retained_timer,
            TimerKey::Retained,
            cx.broker.retained.read().next_deadline(cx.now),
        );
    }
}

/// Its own memory.
impl Router {
    pub fn recent_topics(&self) -> &RecentTopics {
        &self.recent
    }

    pub fn recent_topics_mut(&mut self) -> &mut RecentTopics {
        &mut self.recent
    }

    /// An empty list.
    pub fn take_scratch_properties(&mut self) -> PropertyList {
        self.properties.clear();
        std::mem::take(&mut self.properties)
    }

    pub fn return_scratch_properties(&mut self, list: PropertyList) {
        self.properties = list;
    }

    pub fn memory(&self) -> usize {
        self.matcher.memory() + self.recent.memory()
    }

    pub fn shrink(&mut self) {
        drop(self.matcher.suspend());
    }
}
