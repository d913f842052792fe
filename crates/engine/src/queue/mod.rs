//! Messages that wait for one session or shared group: a head in memory, and a tail in the log.

mod ages;
mod list;
mod spill;
mod tail;

use std::sync::Arc;
use std::time::Duration;

use weirmq_codec::QoS;

use self::ages::Ages;
use self::list::MessageList;
pub(crate) use self::spill::Spill;
use self::tail::{Tail, TailNeeds};
use crate::broker::Broker;
use crate::context::Context;
use crate::journal::{ReadResponse, RecoveredQueue, STORED_OVERHEAD_BYTES};
use crate::observe::{Accounting, DropReason, Forecast, QueueLabel, TraceKind, TrialMessage};
use crate::policy::QueueFull;
use crate::types::{ByQoS, Delivery, DeliveryOptions, DisconnectReason, MessageCow, QueueHandle, Time};

/// The QoS 0 messages that may wait in one queue, in bytes. Later ones are dropped.
const QOS0_BUDGET_BYTES: usize = 8 << 20;
/// That budget, once the QoS 0 messages of a shard come to `max_storage`, or the server is short of memory.
const TIGHT_QOS0_BUDGET_BYTES: usize = 64 << 10;
/// The head of one queue. It is large enough that an ordinary burst never touches the disk.
const HEAD_BUDGET_BYTES: usize = 2 << 20;
/// That budget, once the heads of a shard come to [`SHARD_HEADS_BYTES`] or a quarter of `max_storage`, or the
/// server is short of memory.
const TIGHT_HEAD_BUDGET_BYTES: usize = 32 << 10;
const SHARD_HEADS_BYTES: u64 = 32 << 20;
/// A sweep for expired messages reads the whole head, so it runs no more often than this.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Keeps the order of arrival, except that QoS 0 may overtake messages that wait for room in a window.
///
/// A message's *position* is the number of QoS 1 and 2 messages that came before it.
pub(crate) struct Queue {
    owner: QueueHandle,
    name: Arc<str>,
    ages: Ages,
    /// The oldest QoS 1 and 2 messages.
    head: MessageList,
    /// The rest of them.
    tail: Option<Box<Tail>>,
    /// These are never logged.
    qos0: MessageList,
    end: u64,
    sweep_at: Time,
    /// How many messages to keep in the head. It is 0 while no subscriber is connected.
    prefetch: usize,
    /// The length that the broker's `QueueLengths` has for it.
    published_len: u64,
}

/// What became of a message that was pushed.
#[derive(PartialEq)]
pub(crate) enum PushOutcome {
    Queued,
    /// A limit has dropped it, or an older message to make room for it.
    DroppedOne,
}

/// Reading.
impl Queue {
    pub fn len(&self) -> u64 {
        self.qos12_len() + self.qos0.len() as u64
    }

    pub fn qos12_len(&self) -> u64 {
        self.head.len() as u64 + self.tail_len()
    }

    /// The size of its QoS 1 and 2 messages, in memory and in the log.
    #[inline]
    pub fn qos12_bytes(&self) -> u64 {
        self.head.bytes() as u64 + self.tail.as_ref().map_or(0, |tail| tail.bytes())
    }

    /// Whether it holds nothing, and expects nothing from the store.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.head.is_empty() && self.qos0.is_empty() && self.tail.is_none()
    }

    /// When its oldest QoS 1 or 2 message arrived, or when the server started if that was later.
    pub fn waits_since(&self) -> Option<Time> {
        if self.qos12_len() > 0 { self.ages.arrival(self.front()) } else { None }
    }

    /// Its size, given the bytes that the log holds for it.
    pub fn bytes(&self, logged: u64) -> u64 {
        logged.max(self.head.bytes() as u64) + self.qos0.bytes() as u64
    }

    /// What its lists take. Messages have their own charges.
    #[inline]
    pub fn memory(&self) -> usize {
        let tail = if self.tail.is_some() { size_of::<Tail>() + 64 } else { 0 };
        self.head.memory() + self.qos0.memory() + self.ages.memory() + tail
    }

    /// The size of the messages that it holds in memory.
    pub fn held_bytes(&self) -> usize {
        self.head.bytes() + self.qos0.bytes()
    }

    /// For a queue that is not persistent: why its subscribers must be disconnected, if it has outgrown its share.
    ///
    /// It may also take no more of the log than is left. So however many such queues have stalled, they
    /// leave room for what is persistent.
    #[inline]
    pub fn overflow(&self, cx: &Context) -> Option<DisconnectReason> {
        (self.qos12_len() > 1 && self.is_over_share_with(0, cx))
            .then(|| DisconnectReason::FellBehind(self.qos12_bytes()))
    }

    /// What its limits would do if this message were pushed. `None` if it would simply be queued.
    pub fn forecast(&self, message: TrialMessage, is_persistent: bool, cx: &Context) -> Option<Forecast> {
        if !message.qos.needs_ack() {
            return (self.qos0.bytes() >= qos0_budget(cx))
                .then_some(Forecast::Dropped(DropReason::SlowConsumer));
        }
        let len = self.qos12_len();
        let added = match message.payload_bytes {
            Some(bytes) => (message.topic.len() + bytes) as u64 + STORED_OVERHEAD_BYTES,
            None => self.qos12_bytes() / len.max(1),
        };
        if !is_persistent && len > 0 && self.is_over_share_with(added, cx) {
            Some(Forecast::Overflows)
        } else {
            (len + 1 > drop_limit(len + 1, self.qos12_bytes() + added, cx))
                .then_some(Forecast::ReplacesOldest)
        }
    }

    /// Of its QoS 1 and 2 messages, each with its topic and properties. It is 0 if there are none.
    pub fn mean_message_size(&self) -> usize {
        let overhead =
            (self.head.len() * size_of::<Delivery>()) as u64 + self.tail_len() * STORED_OVERHEAD_BYTES;
        (self.qos12_bytes().saturating_sub(overhead) / self.qos12_len().max(1)) as usize
    }

    /// The QoS of the next QoS 1 or 2 message, unless that has yet to be read back from the log.
    pub fn next_qos(&self) -> Option<QoS> {
        self.head.front().map(|(_, delivery)| delivery.options.qos)
    }

    /// The position of the first QoS 1 or 2 message that waits.
    pub fn front(&self) -> u64 {
        self.head.front().map_or(self.tail_position(), |&(position, _)| position)
    }

    /// The position that the next message will get.
    pub fn end(&self) -> u64 {
        self.end
    }

    /// When [`Self::sweep`] has work to do.
    pub fn sweep_at(&self) -> Time {
        self.sweep_at
    }

    pub fn is_purging(&self) -> bool {
        self.tail.as_ref().is_some_and(|tail| tail.pending_purge() > 0)
    }

    fn tail_len(&self) -> u64 {
        self.tail.as_ref().map_or(0, |tail| tail.len())
    }

    fn tail_position(&self) -> u64 {
        self.end - self.tail_len()
    }

    fn label(&self) -> QueueLabel<'_> {
        QueueLabel { handle: self.owner, name: &self.name }
    }

    #[inline]
    fn is_over_share_with(&self, added_bytes: u64, cx: &Context) -> bool {
        (cx.plan.queue_full == QueueFull::Reject && self.qos12_bytes() + added_bytes > cx.queue_share())
            || self.tail.as_ref().is_some_and(|tail| tail.bytes() + added_bytes > cx.storage_left())
    }

    #[inline]
    fn drop_limit(&self, cx: &Context) -> u64 {
        drop_limit(self.qos12_len(), self.qos12_bytes(), cx)
    }
}

/// Changing.
impl Queue {
    pub fn new(owner: QueueHandle, name: Arc<str>, prefetch: usize) -> Self {
        Self {
            owner,
            name,
            ages: Ages::default(),
            head: MessageList::default(),
            tail: None,
            qos0: MessageList::default(),
            end: 0,
            sweep_at: Time::NEVER,
            prefetch,
            published_len: 0,
        }
    }

    /// Takes on the copies that were in the log when the server started.
    pub fn recover(&mut self, queue: &RecoveredQueue, cx: &mut Context) {
        if queue.waiting > 0 {
            self.tail = Some(Box::new(Tail::recover(queue, cx.broker.partition().last_recovered_id())));
        }
        self.end = queue.waiting;
        self.sweep_at = queue.next_expiry.next_millisecond();
        cx.accounting.count_routed(queue.waiting);
        self.ages.mark(0, 0, cx.now);
    }

    pub fn push(
        &mut self,
        message: &MessageCow,
        options: DeliveryOptions,
        spill: &mut Spill,
        cx: &mut Context,
    ) -> PushOutcome {
        let envelope = message.view.envelope;
        self.schedule_sweep(envelope.expires, cx.now);
        if !options.qos.needs_ack() {
            return self.push_qos0(message, options, cx);
        }
        self.ages.mark(self.end, self.front(), cx.now);
        self.trace_push(message, &cx.accounting);
        let head_has_room = self.head.bytes() < head_budget(cx);
        let may_stay_in_log = options.is_logged && spill.allows(envelope.id);
        if may_stay_in_log && (self.tail.is_some() || self.prefetch == 0 || !head_has_room) {
            cx.budget.consume_step();
            self.tail.get_or_insert_default().add(&message.view, cx.broker.partition().last_recovered_id());
        } else {
            if !head_has_room {
                spill.request(self.owner, &mut cx.outbox);
            }
            cx.budget.consume(message.view.size());
            let delivery = Delivery { message: message.to_owned(cx.broker.gauge()).clone(), options };
            self.head.push(self.tail_position(), delivery, &mut cx.queue_memory);
        }
        self.end += 1;
        let fits = self.qos12_len() <= self.drop_limit(cx);
        self.enforce_limits(cx);
        if fits { PushOutcome::Queued } else { PushOutcome::DroppedOne }
    }

    fn push_qos0(&mut self, message: &MessageCow, options: DeliveryOptions, cx: &mut Context) -> PushOutcome {
        cx.budget.consume(message.view.size());
        if self.qos0.bytes() >= qos0_budget(cx) {
            cx.accounting.count_dropped(self.label(), Some(message.view.topic), DropReason::SlowConsumer, 1);
            return PushOutcome::DroppedOne;
        }
        self.trace_push(message, &cx.accounting);
        let delivery = Delivery { message: message.to_owned(cx.broker.gauge()).clone(), options };
        self.qos0.push(self.end, delivery, &mut cx.queue_memory);
        PushOutcome::Queued
    }

    #[inline]
    fn trace_push(&self, message: &MessageCow, accounting: &Accounting) {
        accounting.trace(TraceKind::Queued, &self.name, Some(message.view.topic), || {
            format!("behind {}", self.len())
        });
    }

    /// The next message among the kinds that the subscriber has room for. QoS 0 overtakes the others only
    /// while there is no room for those.
    #[inline]
    pub fn pop(&mut self, has_room: ByQoS<bool>, cx: &mut Context) -> Option<Delivery> {
        let takes_acknowledged = has_room[QoS::AtLeastOnce];
        if has_room[QoS::AtMostOnce]
            && let Some(&(position, _)) = self.qos0.front()
            && (!takes_acknowledged || position <= self.front())
        {
            return self.qos0.pop(&mut cx.queue_memory);
        }
        if !takes_acknowledged {
            return None;
        }
        let delivery = self.head.pop(&mut cx.queue_memory);
        if self.tail.is_some() || self.published_len > 0 {
            self.enforce_limits(cx);
        }
        delivery
    }

    /// Sets how many messages to keep in memory. 0 means that nobody is connected, so QoS 0 is dropped.
    pub fn set_prefetch(&mut self, prefetch: usize, cx: &mut Context) {
        self.prefetch = prefetch;
        if prefetch == 0 {
            self.drop_qos0(DropReason::Offline, cx);
        }
        self.enforce_limits(cx);
    }

    /// Drops all that waits, and returns how many messages that is. The store deletes the tail in several steps.
    pub fn purge(&mut self, cx: &mut Context) -> u64 {
        let count = self.len() - self.tail.as_ref().map_or(0, |tail| tail.pending_purge());
        cx.budget.consume((self.head.len() + self.qos0.len()) * 128);
        self.drop_qos0(DropReason::Purged, cx);
        while let Some(delivery) = self.head.pop(&mut cx.queue_memory) {
            cx.drop_copy(self.label(), &delivery, DropReason::Purged);
        }
        if let Some(tail) = &mut self.tail {
            tail.purge();
        }
        self.enforce_limits(cx);
        count
    }

    /// Drops the messages that have expired.
    pub fn sweep(&mut self, cx: &mut Context) {
        if cx.now < self.sweep_at {
            return;
        }
        let label = QueueLabel { handle: self.owner, name: &self.name };
        let in_head = self.head.drop_expired(label, cx);
        let in_qos0 = self.qos0.drop_expired(label, cx);
        let in_tail = self.tail.as_ref().map_or(Time::NEVER, |tail| tail.next_expiry());
        self.sweep_at = Time::NEVER;
        self.schedule_sweep(in_head.min(in_qos0).min(in_tail), cx.now);
        self.maintain(Some(cx.now), cx);
    }

    /// Takes the store's response to the tail's request.
    pub fn handle_response(&mut self, response: ReadResponse, cx: &mut Context) {
        let ReadResponse::Tail { mut fetched, expired, discarded, next_expiry, is_deferred } = response
        else {
            unreachable!("a queue makes no other kind of request");
        };
        let tail = self.tail.as_mut().expect("a tail stays until its request is answered");
        let purged = tail.finish_request(expired, discarded, next_expiry);
        let fetched_but_purged = tail.remove_fetched(&fetched, cx.broker.partition().last_recovered_id());
        cx.accounting.count_dropped(self.label(), None, DropReason::Expired, expired);
        cx.accounting.count_dropped(self.label(), None, DropReason::Purged, purged);
        cx.accounting.count_dropped(self.label(), None, DropReason::QueueFull, discarded - purged);
        for copy in fetched.drain(..fetched_but_purged) {
            cx.drop_copy(self.label(), &copy.into_delivery(), DropReason::Purged);
        }
        let first_position = self.tail_position() - fetched.len() as u64;
        for (copy, position) in fetched.into_iter().zip(first_position..) {
            cx.budget.consume_step();
            self.schedule_sweep(copy.message.envelope.expires, cx.now);
            self.head.push(position, copy.into_delivery(), &mut cx.queue_memory);
        }
        if is_deferred && expired + discarded == 0 && !self.is_purging() {
            // The next sweep asks again.
            self.schedule_sweep(cx.now, cx.now);
            return;
        }
        // A sweep that found anything may have been cut short.
        self.maintain((expired > 0).then_some(cx.now), cx);
    }

    /// Frees a queue that has ended, and returns how many copies it held.
    pub fn close(mut self, cx: &mut Context) -> u64 {
        let count = self.len();
        cx.budget.consume((self.head.len() + self.qos0.len()) * 128);
        self.head.clear(&mut cx.queue_memory);
        self.qos0.clear(&mut cx.queue_memory);
        self.publish_len(0, &cx.broker);
        count
    }

    /// Applies the plan's limits, and asks the store to refill the head if that is needed.
    pub fn enforce_limits(&mut self, cx: &mut Context) {
        self.maintain(None, cx);
    }

    /// [`Self::enforce_limits`], which with `sweep` also has the store delete what has expired in the tail.
    fn maintain(&mut self, sweep: Option<Time>, cx: &mut Context) {
        let max_len = self.drop_limit(cx);
        let len_for_publishers = if cx.plan.reject_limit().is_some() { self.qos12_len() } else { 0 };
        self.publish_len(len_for_publishers, &cx.broker);
        while self.qos12_len() > max_len
            && let Some(oldest) = self.head.pop(&mut cx.queue_memory)
        {
            cx.drop_copy(self.label(), &oldest, DropReason::QueueFull);
        }
        if self.tail.as_ref().is_some_and(|tail| tail.is_requested()) {
            return;
        }
        // A group cannot do this: the messages that its members hold look unsent in the log.
        if self.prefetch == 0 && !self.owner.is_group {
            self.move_head_to_tail(cx);
        }
        self.tail.take_if(|tail| tail.len() == 0);
        let Some(tail) = &mut self.tail else { return };
        let bytes = head_budget(cx) / 4;
        let needs_refill = self.head.len() < self.prefetch && self.head.bytes() < bytes;
        let count = if needs_refill { self.prefetch } else { 0 };
        if let Some(request) = tail.start_request(TailNeeds { count, bytes, max_len, sweep }) {
            cx.journal.request(self.owner, request, cx.plan.max_memory());
        }
    }

    fn publish_len(&mut self, len: u64, broker: &Broker) {
        if len != self.published_len {
            self.published_len = len;
            broker.queue_lengths.lock().set_waiting(self.owner.id, &self.name, len);
        }
    }

    fn drop_qos0(&mut self, reason: DropReason, cx: &mut Context) {
        cx.accounting.count_dropped(self.label(), None, reason, self.qos0.len() as u64);
        self.qos0.clear(&mut cx.queue_memory);
    }

    /// Only a persistent session is ever offline, and all of its copies are in the log.
    fn move_head_to_tail(&mut self, cx: &mut Context) {
        let recovered = cx.broker.partition().last_recovered_id();
        while let Some(Delivery { message, .. }) = self.head.pop(&mut cx.queue_memory) {
            self.tail.get_or_insert_default().add(&message.view(), recovered);
        }
        self.head.clear(&mut cx.queue_memory);
    }

    fn schedule_sweep(&mut self, expires: Time, now: Time) {
        if expires < self.sweep_at {
            self.sweep_at = self.sweep_at.min(expires.next_millisecond().max(now + SWEEP_INTERVAL));
        }
    }
}

/// The length past which a queue with this many messages and bytes drops its oldest message.
#[inline]
fn drop_limit(len: u64, bytes: u64, cx: &Context) -> u64 {
    if cx.plan.queue_full == QueueFull::Reject {
        return u64::MAX;
    }
    let share = cx.queue_share();
    if bytes <= share {
        return cx.plan.max_queued_messages;
    }
    let mean_size = bytes.div_ceil(len.max(1));
    cx.plan.max_queued_messages.min((share / mean_size).max(1))
}

/// The bytes of QoS 1 and 2 messages that one queue may hold in memory just now.
pub(crate) fn head_budget(cx: &Context) -> usize {
    let all_heads = cx.queue_memory.bytes(QoS::AtLeastOnce) as u64;
    let is_tight =
        all_heads >= SHARD_HEADS_BYTES.min(cx.plan.max_storage / 4) || cx.server_memory().is_tight();
    if is_tight { TIGHT_HEAD_BUDGET_BYTES } else { HEAD_BUDGET_BYTES }
}

fn qos0_budget(cx: &Context) -> usize {
    let all_qos0 = cx.queue_memory.bytes(QoS::AtMostOnce) as u64;
    let is_tight = all_qos0 >= cx.plan.max_storage || cx.server_memory().is_tight();
    if is_tight { TIGHT_QOS0_BUDGET_BYTES } else { QOS0_BUDGET_BYTES }
}
