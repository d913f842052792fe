//! Messages that wait for one session or shared group: a head in memory, and a tail in the log.

mod ages;
mod tail;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use weirmq_codec::QoS;

use self::ages::Ages;
pub(crate) use self::tail::Spill;
use self::tail::Tail;
use crate::broker::QueueHandle;
use crate::context::{Context, QueueLabel};
use crate::journal::{IdRanges, ReadKind, ReadResponse, RecoveredQueue};
use crate::types::message::{Delivery, DeliveryOptions, MessageCow};
use crate::{DisconnectReason, DropReason, QueueFull, Time, TraceKind};

/// The QoS 0 messages that may wait for one recipient, in bytes. Later ones are dropped.
const PLAIN_BUDGET_BYTES: usize = 8 << 20;
/// The same, once those of a shard come to the plan's `max_storage`, or the server is short of memory.
const TIGHT_PLAIN_BUDGET_BYTES: usize = 64 << 10;
/// The head of one queue. It is large enough that an ordinary burst never touches the disk.
const HEAD_BUDGET_BYTES: usize = 2 << 20;
/// Once the heads of a shard hold this much together, or a quarter of the plan's `max_storage`, each is
/// held to the smaller budget. So is each while the server is short of memory.
const SHARD_BUDGET_BYTES: usize = 32 << 20;
const TIGHT_HEAD_BUDGET_BYTES: usize = 32 << 10;
/// What a message takes in a queue, besides the bytes that it may share.
const ENTRY_BYTES: usize = size_of::<(u64, Delivery)>();
/// A sweep for expired messages reads the whole head, so it runs no more often than this.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Keeps the order of arrival, except that QoS 0 may pass messages that wait for a window.
///
/// A *position* is the number of QoS 1 and 2 messages that came before.
pub(crate) struct Queue {
    owner: QueueHandle,
    name: Arc<str>,
    ages: Ages,
    /// QoS 1 and 2, with their positions.
    head: VecDeque<(u64, Delivery)>,
    head_bytes: usize,
    tail: Option<Box<Tail>>,
    /// QoS 0, with their positions. These are never logged.
    plain: VecDeque<(u64, Delivery)>,
    plain_bytes: usize,
    /// What the lists of subscription identifiers in both take, if none is shared.
    id_memory: usize,
    end: u64,
    sweep_at: Time,
    /// How many messages to have at hand: none while nobody is there to take them.
    appetite: usize,
    /// The length that publishers have been told of.
    depth: u64,
}

impl Queue {
    pub fn new(owner: QueueHandle, name: Arc<str>, appetite: usize) -> Self {
        let (head, plain) = Default::default();
        Self {
            owner,
            name,
            ages: Ages::default(),
            head,
            head_bytes: 0,
            tail: None,
            plain,
            plain_bytes: 0,
            id_memory: 0,
            end: 0,
            sweep_at: Time::NEVER,
            appetite,
            depth: 0,
        }
    }

    /// Takes on the copies that were in the log when the server started.
    pub fn restore(&mut self, saved: &RecoveredQueue, cx: &mut Context) {
        let RecoveredQueue { waiting: count, next_expiry, bytes, .. } = *saved;
        let spans = IdRanges::recovered(cx.broker.host.recovered());
        self.tail =
            (count > 0).then(|| Box::new(Tail { spans, len: count, bytes, next_expiry, ..Tail::default() }));
        (self.end, self.sweep_at) = (count, Time(next_expiry.0.saturating_add(1)));
        cx.ledger.routed += count;
        self.ages.mark(0, 0, cx.now);
    }

    pub fn len(&self) -> u64 {
        self.reliable_len() + self.plain.len() as u64
    }

    /// When its oldest QoS 1 or 2 message arrived, or else when the server started.
    pub fn waits_since(&self) -> Option<Time> {
        self.ages.arrival(self.front()).filter(|_| self.reliable_len() > 0)
    }

    /// Its size, given what the log holds for it.
    pub fn bytes(&self, logged: u64) -> u64 {
        logged.max(self.head_bytes as u64) + self.plain_bytes as u64
    }

    /// What its lists take. Messages are charged by themselves.
    #[inline]
    pub fn memory(&self) -> usize {
        let tail = if self.tail.is_some() { size_of::<Tail>() + 64 } else { 0 };
        (self.head.capacity() + self.plain.capacity()) * ENTRY_BYTES
            + self.id_memory
            + self.ages.memory()
            + tail
    }

    /// The messages that it holds in memory.
    pub fn held_bytes(&self) -> usize {
        self.head_bytes + self.plain_bytes
    }

    /// Its QoS 1 and 2 messages, in memory and in the log.
    #[inline]
    pub fn reliable_bytes(&self) -> u64 {
        self.head_bytes as u64 + self.tail.as_ref().map_or(0, |tail| tail.bytes)
    }

    /// For a queue that is not persistent: why its subscribers must go, if it has outgrown its share.
    ///
    /// It may also take no more of the log than is left. So however many such queues have stalled, they
    /// leave room for what is persistent.
    #[inline]
    pub fn overflow(&self, cx: &Context) -> Option<DisconnectReason> {
        let bytes = self.reliable_bytes();
        let is_over = (cx.plan.queue_full == QueueFull::Reject && bytes > cx.queue_share())
            || self.tail.as_ref().is_some_and(|tail| tail.bytes > cx.storage_left());
        (is_over && self.reliable_len() > 1).then_some(DisconnectReason::FellBehind(bytes))
    }

    /// The QoS of the next QoS 1 or 2 message, unless it has yet to come back from the log.
    pub fn next_qos(&self) -> Option<QoS> {
        self.head.front().map(|(_, delivery)| delivery.terms.qos)
    }

    /// Whether it holds nothing and expects nothing.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.head.is_empty() && self.plain.is_empty() && self.tail.is_none()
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

    /// Adds a message. Returns `false` if a limit drops it, or an older one to make room.
    pub fn push(
        &mut self,
        draft: &MessageCow,
        terms: DeliveryOptions,
        spill: &mut Spill,
        cx: &mut Context,
    ) -> bool {
        let envelope = draft.view.envelope;
        self.note_expiry(envelope.expires, cx.now);
        if !terms.qos.is_acknowledged() {
            return self.push_plain(draft, terms, cx);
        }
        self.ages.mark(self.end, self.front(), cx.now);
        self.trace_push(draft, cx);
        let has_room = self.head_bytes < head_budget(cx);
        if terms.is_logged
            && spill.allows(envelope.id)
            && (self.tail.is_some() || self.appetite == 0 || !has_room)
        {
            cx.spend(0);
            self.tail.get_or_insert_default().add(&draft.view, cx);
        } else {
            if !has_room {
                spill.ask(self.owner, cx);
            }
            cx.spend(draft.view.size());
            self.push_head(
                self.tail_position(),
                Delivery { message: draft.owned(&cx.broker.memory).clone(), terms },
                cx,
            );
        }
        self.end += 1;
        let fits = self.reliable_len() <= self.drop_limit(cx);
        self.tend(false, cx);
        fits
    }

    #[inline]
    fn trace_push(&self, draft: &MessageCow, cx: &Context) {
        cx.trace(TraceKind::Queued, &self.name, Some(draft.view.topic), || format!("behind {}", self.len()));
    }

    fn push_plain(&mut self, draft: &MessageCow, terms: DeliveryOptions, cx: &mut Context) -> bool {
        cx.spend(draft.view.size());
        if self.plain_bytes >= plain_budget(cx) {
            cx.count_dropped(
                QueueLabel(self.owner, &self.name),
                Some(draft.view.topic),
                DropReason::SlowConsumer,
                1,
            );
            return false;
        }
        let delivery = Delivery { message: draft.owned(&cx.broker.memory).clone(), terms };
        self.id_memory += delivery.terms.ids.memory();
        self.plain_bytes += delivery.weight();
        cx.plain_bytes += delivery.weight();
        self.trace_push(draft, cx);
        self.plain.push_back((self.end, delivery));
        true
    }

    /// The next QoS 0 message, if nothing is ahead of it or if it may `pass` what is.
    pub fn pop_plain(&mut self, pass: bool, cx: &mut Context) -> Option<Delivery> {
        let front = self.front();
        let (_, delivery) = self.plain.pop_front_if(|(position, _)| pass || *position <= front)?;
        self.id_memory -= delivery.terms.ids.memory();
        self.plain_bytes -= delivery.weight();
        cx.plain_bytes -= delivery.weight();
        Some(delivery)
    }

    /// The next QoS 1 or 2 message, unless it has yet to come back from the log.
    pub fn pop_reliable(&mut self, cx: &mut Context) -> Option<Delivery> {
        let delivery = self.pop_head(cx);
        if self.tail.is_some() || self.depth > 0 {
            self.tend(false, cx);
        }
        delivery
    }

    /// Says how many messages to keep at hand. With none, nobody is connected, so QoS 0 is dropped.
    pub fn set_appetite(&mut self, appetite: usize, cx: &mut Context) {
        self.appetite = appetite;
        if appetite == 0 {
            self.drop_plain(DropReason::Offline, cx);
        }
        self.tend(false, cx);
    }

    /// Drops all that waits, and says how many that is. The store deletes the tail a part at a time.
    pub fn purge(&mut self, cx: &mut Context) -> u64 {
        let count = self.len() - self.tail.as_ref().map_or(0, |tail| tail.doomed);
        cx.spend((self.head.len() + self.plain.len()) * 128);
        self.drop_plain(DropReason::Purged, cx);
        while let Some(delivery) = self.pop_head(cx) {
            cx.drop_copy(QueueLabel(self.owner, &self.name), &delivery, DropReason::Purged);
        }
        if let Some(tail) = &mut self.tail {
            tail.doomed = tail.len;
        }
        self.tend(false, cx);
        count
    }

    pub fn is_purging(&self) -> bool {
        self.tail.as_ref().is_some_and(|tail| tail.doomed > 0)
    }

    /// Comes into line with a new plan.
    pub fn review(&mut self, cx: &mut Context) {
        self.tend(false, cx);
    }

    /// Frees the messages that have expired.
    pub fn sweep(&mut self, cx: &mut Context) {
        if cx.now < self.sweep_at {
            return;
        }
        let mut soonest = Time::NEVER;
        for lane in [&mut self.head, &mut self.plain] {
            cx.spend(lane.len() * 16);
            lane.retain(|(_, delivery)| {
                let expires = delivery.message.envelope.expires;
                if expires < cx.now {
                    cx.drop_copy(QueueLabel(self.owner, &self.name), delivery, DropReason::Expired);
                    self.id_memory -= delivery.terms.ids.memory();
                } else {
                    soonest = soonest.min(expires);
                }
                expires >= cx.now
            });
            lane.shrink_to(lane.len() * 2);
        }
        let weigh =
            |lane: &VecDeque<(u64, Delivery)>| lane.iter().map(|(_, delivery)| delivery.weight()).sum();
        (cx.head_bytes, cx.plain_bytes) =
            (cx.head_bytes - self.head_bytes, cx.plain_bytes - self.plain_bytes);
        (self.head_bytes, self.plain_bytes) = (weigh(&self.head), weigh(&self.plain));
        (cx.head_bytes, cx.plain_bytes) =
            (cx.head_bytes + self.head_bytes, cx.plain_bytes + self.plain_bytes);
        self.sweep_at = Time::NEVER;
        self.note_expiry(
            soonest.min(self.tail.as_ref().map_or(Time::NEVER, |tail| tail.next_expiry)),
            cx.now,
        );
        self.tend(true, cx);
    }

    /// Takes the answer to the tail's request.
    pub fn handle_reply(&mut self, reply: ReadResponse, cx: &mut Context) {
        let (ReadResponse::Tail { mut fetched, expired, discarded, next_expiry, is_deferred }, Some(tail)) =
            (reply, &mut self.tail)
        else {
            unreachable!("a tail stays until its request is answered");
        };
        cx.count_dropped(QueueLabel(self.owner, &self.name), None, DropReason::Expired, expired);
        // Only a request from before a purge can sweep or fetch what is doomed, and it knew of nothing newer.
        tail.doomed = tail.doomed.saturating_sub(expired);
        let purged = discarded.min(tail.doomed);
        tail.doomed -= purged;
        cx.count_dropped(QueueLabel(self.owner, &self.name), None, DropReason::Purged, purged);
        cx.count_dropped(QueueLabel(self.owner, &self.name), None, DropReason::QueueFull, discarded - purged);
        tail.is_requested = false;
        tail.remove(&fetched, expired + discarded, cx);
        for found in fetched.drain(..fetched.len().min(tail.doomed as usize)) {
            tail.doomed -= 1;
            cx.drop_copy(QueueLabel(self.owner, &self.name), &found.into_delivery(), DropReason::Purged);
        }
        if let Some(next_expiry) = next_expiry {
            tail.next_expiry = next_expiry.min(tail.newest_expiry);
        }
        let first = self.tail_position() - fetched.len() as u64;
        for (found, position) in fetched.into_iter().zip(first..) {
            cx.spend(0);
            self.note_expiry(found.message.envelope.expires, cx.now);
            self.push_head(position, found.into_delivery(), cx);
        }
        if is_deferred && expired + discarded == 0 && !self.is_purging() {
            // The next sweep asks again.
            return self.note_expiry(cx.now, cx.now);
        }
        // A sweep that found much may have been cut short.
        self.tend(expired > 0, cx);
    }

    /// Gives back the memory of a queue that has ended, and says how many copies it held.
    pub fn close(mut self, cx: &mut Context) -> u64 {
        cx.spend((self.head.len() + self.plain.len()) * 128);
        cx.head_bytes -= self.head_bytes;
        cx.plain_bytes -= self.plain_bytes;
        self.set_depth(0, cx);
        self.len()
    }

    /// Enforces the limit on length, and asks the store for whatever the tail needs.
    fn tend(&mut self, may_sweep: bool, cx: &mut Context) {
        let limit = self.drop_limit(cx);
        self.set_depth(if cx.plan.reject_limit().is_some() { self.reliable_len() } else { 0 }, cx);
        while self.reliable_len() > limit
            && let Some(oldest) = self.pop_head(cx)
        {
            cx.drop_copy(QueueLabel(self.owner, &self.name), &oldest, DropReason::QueueFull);
        }
        if self.tail.as_ref().is_some_and(|tail| tail.is_requested) {
            return;
        }
        // A group cannot do this: jobs that it has handed out look unsent in the log.
        if self.appetite == 0 && !self.owner.is_group {
            self.return_head_to_log(cx);
        }
        self.tail.take_if(|tail| tail.len == 0);
        let Some(tail) = &mut self.tail else { return };
        let bytes = head_budget(cx) / 4;
        let is_hungry = tail.doomed == 0 && self.head.len() < self.appetite && self.head_bytes < bytes;
        let sweep = (may_sweep && tail.doomed == 0 && tail.next_expiry < cx.now).then_some(cx.now);
        let discard = tail.len.saturating_sub(limit).max(tail.doomed);
        if is_hungry || sweep.is_some() || discard > 0 {
            (tail.is_requested, tail.newest_expiry) = (true, Time::NEVER);
            let count = if is_hungry { self.appetite } else { 0 };
            cx.journal.request(
                self.owner,
                ReadKind::Tail { spans: tail.spans.clone(), sweep, discard, count, bytes },
                cx.plan.max_memory(),
            );
        }
    }

    /// The length past which it drops its oldest message.
    #[inline]
    fn drop_limit(&self, cx: &Context) -> u64 {
        if cx.plan.queue_full == QueueFull::Reject {
            return u64::MAX;
        }
        let (bytes, share, len) = (self.reliable_bytes(), cx.queue_share(), self.reliable_len());
        let fitting = if bytes > share { (share / bytes.div_ceil(len.max(1))).max(1) } else { u64::MAX };
        cx.plan.max_queued_messages.min(fitting)
    }

    fn set_depth(&mut self, depth: u64, cx: &Context) {
        if std::mem::replace(&mut self.depth, depth) != depth {
            cx.broker.depths.lock().set_waiting(self.owner.id, &self.name, depth);
        }
    }

    fn drop_plain(&mut self, reason: DropReason, cx: &mut Context) {
        cx.count_dropped(QueueLabel(self.owner, &self.name), None, reason, self.plain.len() as u64);
        cx.plain_bytes -= self.plain_bytes;
        self.id_memory -= self.plain.iter().map(|(_, delivery)| delivery.terms.ids.memory()).sum::<usize>();
        (self.plain, self.plain_bytes) = (VecDeque::new(), 0);
    }

    /// Only a lasting session is ever away, and all of its copies are logged.
    fn return_head_to_log(&mut self, cx: &mut Context) {
        while let Some(Delivery { message, .. }) = self.pop_head(cx) {
            self.tail.get_or_insert_default().add(&message.view(), cx);
        }
        self.head = VecDeque::new();
    }

    fn push_head(&mut self, position: u64, delivery: Delivery, cx: &mut Context) {
        self.id_memory += delivery.terms.ids.memory();
        self.head_bytes += delivery.weight();
        cx.head_bytes += delivery.weight();
        self.head.push_back((position, delivery));
    }

    fn pop_head(&mut self, cx: &mut Context) -> Option<Delivery> {
        let (_, delivery) = self.head.pop_front()?;
        self.id_memory -= delivery.terms.ids.memory();
        self.head_bytes -= delivery.weight();
        cx.head_bytes -= delivery.weight();
        Some(delivery)
    }

    fn tail_position(&self) -> u64 {
        self.end - self.tail.as_ref().map_or(0, |tail| tail.len)
    }

    pub fn reliable_len(&self) -> u64 {
        self.head.len() as u64 + self.tail.as_ref().map_or(0, |tail| tail.len)
    }

    fn note_expiry(&mut self, expires: Time, now: Time) {
        if expires < self.sweep_at {
            self.sweep_at = self.sweep_at.min(Time(expires.0 + 1).max(now + SWEEP_INTERVAL));
        }
    }
}

/// What one queue may hold in memory, as things stand.
pub(crate) fn head_budget(cx: &Context) -> usize {
    let is_tight = cx.head_bytes as u64 >= (SHARD_BUDGET_BYTES as u64).min(cx.plan.max_storage / 4);
    if is_tight || cx.broker.host.memory.is_tight() { TIGHT_HEAD_BUDGET_BYTES } else { HEAD_BUDGET_BYTES }
}

fn plain_budget(cx: &Context) -> usize {
    let is_tight = cx.plain_bytes as u64 >= cx.plan.max_storage || cx.broker.host.memory.is_tight();
    if is_tight { TIGHT_PLAIN_BUDGET_BYTES } else { PLAIN_BUDGET_BYTES }
}
