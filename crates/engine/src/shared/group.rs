//! A shared group: one queue, whose messages go to its members in turn as they have credit.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::{Assignment, Members};
use crate::broker::Broker;
use crate::context::Context;
use crate::journal::{ReadResponse, RecoveredQueue};
use crate::mail::{GroupMessage, ShardMessage, SharedMessage, SharedTag};
use crate::observe::{DropReason, Drops, Forecast, QueueLabel, TrialMessage, WaitReason};
use crate::queue::{Queue, Spill};
use crate::routing::MemberCounts;
use crate::types::{
    ByQoS, Charge, DeliveryOptions, Envelope, Message, MessageCow, Progress, QueueHandle, Time, TimerHandle,
    TimerKey, Timers, block_bytes, tree_bytes,
};

/// How long a returned message may stay in memory after it has expired, so that one sweep frees many.
const SWEEP_DELAY: Duration = Duration::from_secs(1);
/// Messages to keep in memory while any member is connected.
const PREFETCH: usize = 2048;

/// It lives on the worker of its first member. Members on any worker reach it with [`GroupMessage`]s.
pub(crate) struct Group {
    handle: QueueHandle,
    /// With its `$share/GROUP/`.
    filter: Arc<str>,
    drops: Drops,
    spill: Spill,
    /// All members, including those that are offline.
    member_counts: MemberCounts,
    members: Members,
    queue: Queue,
    /// Messages that members have given back or could not take, by number. They go out before the queue.
    returned: BTreeMap<u64, SharedMessage>,
    last_number: u64,
    /// A [`GroupMessage::Continue`] is on its way.
    will_continue: bool,
    timer: TimerHandle,
    charge: Charge,
}

/// Reading.
impl Group {
    #[inline]
    pub fn handle(&self) -> QueueHandle {
        self.handle
    }

    pub fn filter(&self) -> &Arc<str> {
        &self.filter
    }

    pub fn drops(&self) -> Drops {
        self.drops
    }

    pub fn member_counts(&self) -> &MemberCounts {
        &self.member_counts
    }

    pub fn connected_members(&self) -> usize {
        self.members.len()
    }

    /// Each member's client id, whether it is connected, and how many messages it has been given.
    pub fn member_statistics(&self) -> impl Iterator<Item = (&Arc<str>, bool, u64)> {
        self.members.statistics()
    }

    pub fn queue(&self) -> &Queue {
        &self.queue
    }

    /// The messages that no member holds.
    pub fn pending(&self) -> u64 {
        self.queue.len() + self.returned.len() as u64
    }

    /// When the oldest of those arrived.
    pub fn waits_since(&self) -> Option<Time> {
        self.returned.values().next().map(|shared| shared.tag.queued_at).or(self.queue.waits_since())
    }

    /// What [`Self::deliver`] would do with a message.
    pub fn forecast(&self, message: TrialMessage, cx: &Context) -> Forecast {
        let needs_ack = message.qos.needs_ack();
        let wait = if self.members.is_empty() {
            if !needs_ack {
                return Forecast::Dropped(DropReason::Offline);
            }
            WaitReason::Offline
        } else if !self.members.can_take(message.topic.as_bytes(), message.qos) {
            WaitReason::WindowFull
        } else if needs_ack && self.queue.qos12_len() > 0 {
            WaitReason::Backlog
        } else {
            return Forecast::Sent;
        };
        self.queue
            .forecast(message, self.member_counts.has_persistent(), cx)
            .unwrap_or(Forecast::Queued(wait))
    }

    /// Whether it has spilled, and has since caught up.
    pub fn can_stop_spilling(&self) -> bool {
        matches!(self.spill, Spill::After(_)) && self.queue.is_empty()
    }

    fn label(&self) -> QueueLabel<'_> {
        QueueLabel { handle: self.handle, name: &self.filter }
    }

    fn timer_key(&self) -> TimerKey {
        TimerKey::Group(self.handle.slot)
    }
}

/// Changing.
impl Group {
    pub fn new(handle: QueueHandle, filter: &str, member_counts: MemberCounts, broker: &Broker) -> Self {
        let filter: Arc<str> = filter.into();
        broker.storage.set_name(handle.id, Some(Arc::clone(&filter)));
        let mut group = Self {
            handle,
            member_counts,
            members: Members::new(),
            drops: Drops::default(),
            spill: Spill::Off,
            queue: Queue::new(handle, Arc::clone(&filter), 0),
            filter,
            returned: BTreeMap::new(),
            last_number: 0,
            will_continue: false,
            timer: TimerHandle::OFF,
            charge: Charge::new(broker.gauge()),
        };
        group.update_charge();
        group
    }

    /// Takes on the messages that it had when the server last stopped.
    pub fn recover(&mut self, queue: &RecoveredQueue, cx: &mut Context) {
        self.spill = Spill::ALWAYS;
        self.queue.recover(queue, cx);
        self.update_charge();
        self.schedule_by(self.queue.sweep_at(), &mut cx.timers);
    }

    pub fn set_spill(&mut self, spill: Spill) {
        self.spill = spill;
    }

    pub fn add_drops(&mut self, reason: DropReason, copies: u64) {
        self.drops.add(reason, copies);
    }

    /// Drops the messages that no member holds, and returns how many that is.
    pub fn purge(&mut self, cx: &mut Context) -> u64 {
        let returned = self.returned.len() as u64;
        self.drop_returned(DropReason::Purged, cx, |_| true);
        returned + self.queue.purge(cx)
    }

    /// Applies a plan that has changed.
    pub fn enforce_limits(&mut self, cx: &mut Context) {
        self.queue.enforce_limits(cx);
        self.update_charge();
    }

    /// Takes a published message. Returns it with its member if the caller must deliver it on this worker.
    #[inline]
    pub fn deliver(
        &mut self,
        message: &MessageCow,
        options: &DeliveryOptions,
        cx: &mut Context,
    ) -> Option<(QueueHandle, SharedMessage)> {
        if !options.qos.needs_ack() && self.members.is_empty() {
            cx.accounting.count_dropped(self.label(), Some(message.view.topic), DropReason::Offline, 1);
            return None;
        }
        if options.is_logged {
            self.spill.schedule_recheck(self.handle, &mut self.timer, cx);
        }
        if !(self.queue.is_empty() && self.returned.is_empty() && self.members.has_credit(options.qos)) {
            self.enqueue(message, options, cx);
            return None;
        }
        let shared = self.tag(message.to_owned_for_one(cx.broker.gauge()), options, cx.now);
        match self.members.assign(&shared, self.member_counts.count(), &mut cx.budget) {
            // It must not overtake one that waits in the inbox.
            Assignment::To(member) if member.worker == cx.worker && !cx.outbox.has_incoming() => {
                return Some((member, shared));
            }
            assignment => {
                if !self.carry_out(assignment, shared, cx).is_done() {
                    self.dispatch(cx);
                }
            }
        }
        None
    }

    #[inline(never)]
    fn enqueue(&mut self, message: &MessageCow, options: &DeliveryOptions, cx: &mut Context) {
        self.queue.push(message, options.clone(), &mut self.spill, cx);
        self.schedule_by(self.queue.sweep_at(), &mut cx.timers);
        self.dispatch(cx);
        if !self.member_counts.has_persistent()
            && let Some(reason) = self.queue.overflow(cx)
        {
            // That ends their sessions, and so the group.
            for member in self.members.remove_all() {
                cx.outbox.send(member.worker, ShardMessage::Evict(member, Box::new(reason)));
            }
        }
    }

    pub fn handle_response(&mut self, response: ReadResponse, cx: &mut Context) {
        self.queue.handle_response(response, cx);
        self.schedule_by(self.queue.sweep_at(), &mut cx.timers);
        self.dispatch(cx);
    }

    /// Acts on any message but [`GroupMessage::Dissolve`], for which the shard calls [`Self::dissolve`].
    pub fn handle_message(&mut self, message: GroupMessage, cx: &mut Context) {
        match message {
            GroupMessage::Offer(offer) => {
                self.members.handle_offer(*offer);
                self.queue.set_prefetch(PREFETCH, cx);
            }
            GroupMessage::Credit(member, credit) => {
                if !self.members.add_credit(member, credit) {
                    return;
                }
            }
            GroupMessage::Withdraw(member) => {
                self.members.remove(member);
                if self.members.is_empty() {
                    self.queue.set_prefetch(0, cx);
                    self.drop_returned(DropReason::Offline, cx, |envelope| !envelope.qos.needs_ack());
                }
            }
            GroupMessage::Return(shared) => {
                if self.members.is_empty() && !shared.message.envelope.qos.needs_ack() {
                    drop_shared(&shared, self.label(), DropReason::Offline, cx);
                } else {
                    self.keep_returned(shared, &mut cx.timers);
                }
            }
            GroupMessage::Continue => self.will_continue = false,
            GroupMessage::Dissolve { .. } => unreachable!("the shard removes a dissolved group"),
        }
        self.dispatch(cx);
    }

    pub fn dissolve(mut self, cx: &mut Context) {
        cx.broker.storage.set_name(self.handle.id, None);
        let key = self.timer_key();
        cx.timers.cancel(&mut self.timer, key);
        let copies = self.queue.close(cx) + self.returned.len() as u64;
        let label = QueueLabel { handle: self.handle, name: &self.filter };
        cx.accounting.count_dropped(label, None, DropReason::SessionEnded, copies);
    }

    pub fn handle_timer(&mut self, cx: &mut Context) {
        let key = self.timer_key();
        cx.timers.cancel(&mut self.timer, key);
        self.queue.sweep(cx);
        let now = cx.now;
        self.drop_returned(DropReason::Expired, cx, |envelope| envelope.expires < now);
        let expiries = self.returned.values().map(|shared| shared.message.envelope.expires + SWEEP_DELAY);
        self.schedule_by(expiries.fold(self.queue.sweep_at(), Ord::min), &mut cx.timers);
        self.update_charge();
    }

    /// Sends out messages for as long as a member has credit for the next one.
    fn dispatch(&mut self, cx: &mut Context) {
        while !cx.budget.is_exhausted() {
            let Some(shared) = self.next_message(cx) else { return self.update_charge() };
            if shared.message.envelope.expires < cx.now {
                cx.budget.consume_step();
                drop_shared(&shared, self.label(), DropReason::Expired, cx);
            } else if !self.assign(shared, cx).is_done() && !cx.budget.is_exhausted() {
                return self.update_charge();
            }
        }
        self.update_charge();
        if !self.will_continue {
            self.will_continue = true;
            cx.outbox.send_to_group(self.handle, GroupMessage::Continue);
        }
    }

    fn next_message(&mut self, cx: &mut Context) -> Option<SharedMessage> {
        let has_credit = ByQoS::from_fn(|qos| self.members.has_credit(qos));
        if let Some(first) = self.returned.first_entry()
            && has_credit[first.get().message.envelope.qos]
        {
            return Some(first.remove());
        }
        let queued_at = self.queue.waits_since().unwrap_or(cx.now);
        let delivery = self.queue.pop(has_credit, cx)?;
        Some(self.tag(delivery.message, &delivery.options, queued_at))
    }

    #[inline]
    fn tag(&mut self, message: Message, options: &DeliveryOptions, queued_at: Time) -> SharedMessage {
        self.last_number += 1;
        let logged = options.logged_id(&message.envelope);
        SharedMessage {
            tag: SharedTag { group: self.handle, logged, number: self.last_number, queued_at },
            message,
        }
    }

    /// Sends a message to a member, or drops it if no member may read it. It is unfinished if it has to wait.
    fn assign(&mut self, shared: SharedMessage, cx: &mut Context) -> Progress {
        let assignment = self.members.assign(&shared, self.member_counts.count(), &mut cx.budget);
        self.carry_out(assignment, shared, cx)
    }

    fn carry_out(&mut self, assignment: Assignment, shared: SharedMessage, cx: &mut Context) -> Progress {
        match assignment {
            Assignment::To(member) => {
                cx.budget.consume_step();
                cx.outbox.send(member.worker, ShardMessage::ToMember(member, shared));
            }
            Assignment::NobodyAllowed => drop_shared(&shared, self.label(), DropReason::NotAuthorized, cx),
            Assignment::Later => {
                self.keep_returned(shared, &mut cx.timers);
                return Progress::Unfinished;
            }
        }
        Progress::Done
    }

    fn keep_returned(&mut self, shared: SharedMessage, timers: &mut Timers) {
        self.schedule_by(shared.message.envelope.expires + SWEEP_DELAY, timers);
        self.returned.insert(shared.tag.number, shared);
    }

    fn drop_returned(
        &mut self,
        reason: DropReason,
        cx: &mut Context,
        is_dropped: impl Fn(&Envelope) -> bool,
    ) {
        let label = QueueLabel { handle: self.handle, name: &self.filter };
        for (_, shared) in self.returned.extract_if(.., |_, shared| is_dropped(&shared.message.envelope)) {
            drop_shared(&shared, label, reason, cx);
        }
    }

    fn schedule_by(&mut self, deadline: Time, timers: &mut Timers) {
        let key = self.timer_key();
        timers.schedule_by(&mut self.timer, key, deadline);
    }

    /// Messages have their own charges.
    #[inline]
    fn update_charge(&mut self) {
        // The routes have its filter too, and the broker's storage has its name.
        let fixed = size_of::<Self>() + 2 * block_bytes(self.filter.len()) + 160;
        let returned = tree_bytes::<(u64, SharedMessage)>(self.returned.len());
        self.charge.set(fixed + self.members.memory() + self.queue.memory() + returned);
    }
}

fn drop_shared(shared: &SharedMessage, group: QueueLabel, reason: DropReason, cx: &mut Context) {
    cx.journal.log_done(group.handle.id, shared.tag.logged);
    cx.accounting.count_dropped(group, Some(shared.message.view().topic), reason, 1);
}
