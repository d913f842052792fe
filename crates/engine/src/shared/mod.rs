//! A shared subscription: one queue of jobs, handed to its members in turn as they have room.

pub(crate) mod former_members;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use weirmq_codec::QoS;

use crate::broker::{QueueHandle, QueueId};
use crate::context::{Context, QueueLabel};
use crate::journal::{MessageId, ReadResponse, RecoveredQueue};
use crate::mail::ShardMessage;
use crate::mail::credit::{ByQoS, Credit};
use crate::policy::acl::Access;
use crate::queue::Queue;
use crate::queue::Spill;
use crate::routing::routes::MemberCounts;
use crate::shared::former_members::FormerMembers;
use crate::types::memory::{Charge, block_bytes};
use crate::types::message::{DeliveryOptions, Message, MessageCow};
use crate::types::time::{TimerHandle, TimerKey};
use crate::{DisconnectReason, DropReason, Drops, Time};

/// How long an expired job that came back may stay in memory, so that one sweep frees many.
const SWEEP_DELAY: Duration = Duration::from_secs(1);

/// Jobs to keep at hand while any member is connected.
const APPETITE: usize = 2048;

/// It lives on the worker of its first member, and knows only the members that are connected.
pub(crate) struct Group {
    pub address: QueueHandle,
    /// With its `$share/GROUP/`.
    pub filter: Arc<str>,
    pub drops: Drops,
    shares: FormerMembers,
    pub spill: Spill,
    pub members: MemberCounts,
    queue: Queue,
    /// Jobs that came back, by number. They go out before the queue.
    returned: BTreeMap<u64, SharedMessage>,
    seats: BTreeMap<QueueId, GroupMember>,
    /// The members with credit for a message published at QoS 0, and for one at QoS 1 or 2.
    ready: ByQoS<BTreeSet<QueueId>>,
    /// The member that was served last.
    turn: QueueId,
    last_job: u64,
    /// A [`GroupMessage::Continue`] is on its way.
    will_continue: bool,
    /// The number of the last job that a member was found not to be allowed, and all such members.
    denied: (u64, BTreeSet<QueueId>),
    alarm: TimerHandle,
    charge: Charge,
}

/// What a member tells its group.
pub(crate) enum GroupMessage {
    /// Replaces all that the member has said before.
    Offer(Box<GroupMember>),
    /// Adds to its credit.
    Credit(QueueId, ByQoS<Credit>),
    /// It has disconnected or unsubscribed.
    Withdraw(QueueId),
    Return(SharedMessage),
    /// From the group itself, when it ran out of fuel.
    Continue,
    /// The last member's subscription has ended.
    Dissolve {
        is_in_log: bool,
    },
}

/// A connected member.
pub(crate) struct GroupMember {
    pub member: QueueHandle,
    pub client_id: Arc<str>,
    /// The jobs that it has been handed since its offer.
    pub jobs: u64,
    pub qos: QoS,
    /// By the QoS at which the member is sent a job.
    pub credit: ByQoS<Credit>,
    /// Credit for jobs from before this offer must not add up to more.
    pub limit: ByQoS<Credit>,
    pub access: Option<Arc<Access>>,
}

pub(crate) struct SharedMessage {
    pub tag: SharedTag,
    pub message: Message,
}

#[derive(Clone, Copy)]
pub(crate) struct SharedTag {
    pub group: QueueHandle,
    /// The group's copy in the log, or [`MessageId::NONE`].
    pub logged: MessageId,
    number: u64,
    queued_at: Time,
}

impl SharedTag {
    pub fn is_logged(self) -> bool {
        self.logged != MessageId::NONE
    }
}

impl SharedMessage {
    fn drop_as(&self, reason: DropReason, filter: &str, cx: &mut Context) {
        cx.journal.done(self.tag.group.id, self.tag.logged);
        cx.count_dropped(QueueLabel(self.tag.group, filter), Some(self.message.view().topic), reason, 1);
    }
}

impl Group {
    pub fn new(address: QueueHandle, filter: &str, members: MemberCounts, cx: &Context) -> Self {
        let filter: Arc<str> = filter.into();
        cx.broker.storage.set_name(address.id, Some(Arc::clone(&filter)));
        let mut group = Self {
            address,
            members,
            drops: Drops::default(),
            shares: FormerMembers::default(),
            spill: Spill::Off,
            queue: Queue::new(address, Arc::clone(&filter), 0),
            filter,
            returned: BTreeMap::new(),
            seats: BTreeMap::new(),
            ready: ByQoS::default(),
            turn: QueueId(0),
            last_job: 0,
            will_continue: false,
            denied: (0, BTreeSet::new()),
            alarm: TimerHandle::OFF,
            charge: Charge::new(&cx.broker.memory),
        };
        group.update_charge();
        group
    }

    /// Brings its charge up to date. Messages are charged by themselves.
    #[inline]
    pub fn update_charge(&mut self) {
        // A tree's nodes have eleven places, and are a little over half full.
        let tree = |len: usize, entry: usize| if len == 0 { 0 } else { (len * 7 / 4).max(11) * entry };
        // The routes have its filter too, and the broker's storage has its name.
        let fixed = size_of::<Self>() + 2 * block_bytes(self.filter.len()) + 160;
        let members = tree(self.seats.len(), size_of::<GroupMember>() + 3 * size_of::<QueueId>())
            + self.shares.memory();
        self.charge.set(
            fixed
                + members
                + self.queue.memory()
                + tree(self.returned.len(), size_of::<(u64, SharedMessage)>()),
        );
    }

    pub fn pending(&self) -> u64 {
        self.queue.len() + self.returned.len() as u64
    }

    pub fn queue(&self) -> &Queue {
        &self.queue
    }

    pub fn connected_members(&self) -> usize {
        self.seats.len()
    }

    /// When the oldest job that no member holds arrived.
    pub fn waits_since(&self) -> Option<Time> {
        self.returned.values().next().map(|job| job.tag.queued_at).or(self.queue.waits_since())
    }

    /// Each member's client id, whether it is connected, and the jobs that it has been handed.
    pub fn shares(&self) -> impl Iterator<Item = (&Arc<str>, bool, u64)> {
        let seated = self.seats.values().map(|seat| (&seat.client_id, true, seat.jobs));
        seated.chain(self.shares.iter().map(|(client_id, jobs)| (client_id, false, jobs)))
    }

    /// Drops the jobs that no member holds, and says how many that is.
    pub fn purge(&mut self, cx: &mut Context) -> u64 {
        let returned = self.returned.len() as u64;
        self.drop_returned(DropReason::Purged, cx, |_| true);
        returned + self.queue.purge(cx)
    }

    /// Comes into line with a new plan.
    pub fn review_queue(&mut self, cx: &mut Context) {
        self.queue.review(cx);
    }

    /// Takes on the jobs that it had when the server last stopped.
    pub fn restore(&mut self, saved: &RecoveredQueue, cx: &mut Context) {
        self.spill = Spill::ALWAYS;
        self.queue.restore(saved, cx);
        self.update_charge();
        self.set_alarm(cx);
    }

    /// Whether it has spilled, and has since caught up.
    pub fn can_stop_spilling(&self) -> bool {
        matches!(self.spill, Spill::After(_)) && self.queue.is_empty()
    }

    pub fn deliver(&mut self, draft: &MessageCow, terms: &DeliveryOptions, cx: &mut Context) {
        if !terms.qos.is_acknowledged() && self.seats.is_empty() {
            return cx.count_dropped(
                QueueLabel(self.address, &self.filter),
                Some(draft.view.topic),
                DropReason::Offline,
                1,
            );
        }
        if terms.is_logged {
            self.spill.review_soon(self.address, &mut self.alarm, cx);
        }
        if self.queue.is_empty() && self.returned.is_empty() && !self.ready[terms.qos].is_empty() {
            let message = draft.owned(&cx.broker.memory).clone();
            let job = self.new_job(message, terms, cx.now);
            if !self.assign(job, cx) {
                self.dispatch(cx);
            }
            return;
        }
        self.queue.push(draft, terms.clone(), &mut self.spill, cx);
        self.set_alarm(cx);
        self.dispatch(cx);
        if !self.members.has_persistent()
            && let Some(cause) = self.queue.overflow(cx)
        {
            self.evict_members(cause, cx);
        }
    }

    /// That ends their sessions, and so the group.
    #[cold]
    fn evict_members(&mut self, cause: DisconnectReason, cx: &mut Context) {
        for GroupMember { member, .. } in std::mem::take(&mut self.seats).into_values() {
            cx.post.send(member.worker, ShardMessage::Evict(member, Box::new(cause)));
        }
        self.ready = ByQoS::default();
    }

    pub fn handle_reply(&mut self, reply: ReadResponse, cx: &mut Context) {
        self.queue.handle_reply(reply, cx);
        self.set_alarm(cx);
        self.dispatch(cx);
    }

    fn set_alarm(&mut self, cx: &mut Context) {
        cx.timers.schedule_by(&mut self.alarm, TimerKey::Group(self.address.slot), self.queue.sweep_at());
    }

    /// Acts on any letter but [`GroupMessage::Dissolve`], which is for [`Self::dissolve`].
    pub fn handle_letter(&mut self, letter: GroupMessage, cx: &mut Context) {
        match letter {
            GroupMessage::Offer(seat) => {
                let member = seat.member.id;
                self.denied.1.remove(&member);
                let jobs =
                    self.seats.get(&member).map_or_else(|| self.shares.take(&seat.client_id), |old| old.jobs);
                self.seats.insert(member, GroupMember { jobs, ..*seat });
                self.queue.set_appetite(APPETITE, cx);
                self.review(member);
            }
            GroupMessage::Credit(member, credit) => {
                let Some(seat) = self.seats.get_mut(&member) else { return };
                for qos in [QoS::AtMostOnce, QoS::AtLeastOnce] {
                    seat.credit[qos] = (seat.credit[qos] + credit[qos]).min(seat.limit[qos]);
                }
                self.review(member);
            }
            GroupMessage::Withdraw(member) => {
                if let Some(seat) = self.seats.remove(&member) {
                    self.shares.keep(seat.client_id, seat.jobs);
                }
                self.review(member);
                if self.seats.is_empty() {
                    self.queue.set_appetite(0, cx);
                    self.drop_returned(DropReason::Offline, cx, |message| {
                        !message.envelope.qos.is_acknowledged()
                    });
                }
            }
            GroupMessage::Return(job)
                if self.seats.is_empty() && !job.message.envelope.qos.is_acknowledged() =>
            {
                job.drop_as(DropReason::Offline, &self.filter, cx);
            }
            GroupMessage::Return(job) => self.take_back(job, cx),
            GroupMessage::Continue => self.will_continue = false,
            GroupMessage::Dissolve { .. } => unreachable!("the shard removes a dissolved group"),
        }
        self.dispatch(cx);
    }

    pub fn dissolve(mut self, cx: &mut Context) {
        cx.broker.storage.set_name(self.address.id, None);
        let copies = self.queue.close(cx) + self.returned.len() as u64;
        cx.count_dropped(QueueLabel(self.address, &self.filter), None, DropReason::SessionEnded, copies);
        cx.timers.cancel(&mut self.alarm, TimerKey::Group(self.address.slot));
    }

    pub fn handle_alarm(&mut self, cx: &mut Context) {
        let (owner, now) = (TimerKey::Group(self.address.slot), cx.now);
        cx.timers.cancel(&mut self.alarm, owner);
        self.queue.sweep(cx);
        self.drop_returned(DropReason::Expired, cx, |message| message.envelope.expires < now);
        let expiries = self.returned.values().map(|job| job.message.envelope.expires + SWEEP_DELAY);
        cx.timers.schedule_by(&mut self.alarm, owner, expiries.fold(self.queue.sweep_at(), Ord::min));
        self.update_charge();
    }

    /// Hands out jobs for as long as a member has credit for the next one.
    fn dispatch(&mut self, cx: &mut Context) {
        while cx.has_fuel() {
            let Some(job) = self.next_job(cx) else { return self.update_charge() };
            if job.message.envelope.expires < cx.now {
                cx.spend(0);
                job.drop_as(DropReason::Expired, &self.filter, cx);
            } else if !self.assign(job, cx) && cx.has_fuel() {
                return self.update_charge();
            }
        }
        self.update_charge();
        if !std::mem::replace(&mut self.will_continue, true) {
            cx.post.send_to_group(self.address, GroupMessage::Continue);
        }
    }

    fn next_job(&mut self, cx: &mut Context) -> Option<SharedMessage> {
        let wanted = |qos| !self.ready[qos].is_empty();
        if let Some(first) =
            self.returned.first_entry().filter(|first| wanted(first.get().message.envelope.qos))
        {
            return Some(first.remove());
        }
        let queued_at = self.queue.waits_since().unwrap_or(cx.now);
        let reliable = wanted(QoS::AtLeastOnce);
        let plain = wanted(QoS::AtMostOnce).then(|| self.queue.pop_plain(!reliable, cx)).flatten();
        let delivery = plain.or_else(|| reliable.then(|| self.queue.pop_reliable(cx)).flatten())?;
        Some(self.new_job(delivery.message, &delivery.terms, queued_at))
    }

    #[inline]
    fn new_job(&mut self, message: Message, terms: &DeliveryOptions, queued_at: Time) -> SharedMessage {
        self.last_job += 1;
        let logged = terms.logged_id(&message.envelope);
        SharedMessage {
            tag: SharedTag { group: self.address, logged, number: self.last_job, queued_at },
            message,
        }
    }

    fn take_back(&mut self, job: SharedMessage, cx: &mut Context) {
        let expired = job.message.envelope.expires + SWEEP_DELAY;
        cx.timers.schedule_by(&mut self.alarm, TimerKey::Group(self.address.slot), expired);
        self.returned.insert(job.tag.number, job);
    }

    /// Gives a job to the next member in turn that may have it. Returns `false` if it has to wait
    /// for one. That may be one that is away, or a member that may not read a backlog could destroy it.
    /// It also waits if the fuel ends first. A job that no member may have is dropped.
    fn assign(&mut self, job: SharedMessage, cx: &mut Context) -> bool {
        let qos = job.message.envelope.qos;
        let Self { ready, seats, denied, .. } = self;
        let in_turn = ready[qos].range((Bound::Excluded(self.turn), Bound::Unbounded));
        let in_turn = in_turn.chain(std::iter::once_with(|| ready[qos].range(..=self.turn)).flatten());
        let mut first_allowed = |members: &mut dyn Iterator<Item = &QueueId>, cx: &mut Context| {
            for member in members {
                let Some(access) = &seats[member].access else { return Poll::Ready(Some(*member)) };
                cx.spend(0);
                if denied.0 == job.tag.number && denied.1.contains(member) {
                    continue;
                }
                let topic = job.message.view().topic;
                cx.spend(access.cost(topic));
                if access.may_receive(topic) {
                    return Poll::Ready(Some(*member));
                }
                if std::mem::replace(&mut denied.0, job.tag.number) != job.tag.number {
                    denied.1.clear();
                }
                denied.1.insert(*member);
                if !cx.has_fuel() {
                    return Poll::Pending;
                }
            }
            Poll::Ready(None)
        };
        let next = match first_allowed(&mut { in_turn }, cx) {
            Poll::Ready(Some(next)) => next,
            outcome => {
                let awaits_absent = qos.is_acknowledged() && seats.len() < self.members.count() as usize;
                let must_wait = outcome.is_pending()
                    || awaits_absent
                    || first_allowed(&mut seats.keys(), cx) != Poll::Ready(None);
                if must_wait {
                    self.take_back(job, cx)
                } else {
                    job.drop_as(DropReason::NotAuthorized, &self.filter, cx)
                }
                return !must_wait;
            }
        };
        self.turn = next;
        let seat = self.seats.get_mut(&next).expect("a ready member has a seat");
        seat.jobs += 1;
        let (member, credit) = (seat.member, &mut seat.credit[seat.qos.min(qos)]);
        *credit = *credit - Credit::for_job(&job.message);
        if !credit.is_available() {
            self.review(member.id);
        }
        cx.spend(0);
        cx.post.send(member.worker, ShardMessage::SharedMessage(member, job));
        true
    }

    /// Brings `ready` up to date with a member's seat.
    fn review(&mut self, member: QueueId) {
        for published in [QoS::AtMostOnce, QoS::AtLeastOnce] {
            match self.seats.get(&member) {
                Some(seat) if seat.credit[seat.qos.min(published)].is_available() => {
                    self.ready[published].insert(member)
                }
                _ => self.ready[published].remove(&member),
            };
        }
    }

    fn drop_returned(&mut self, reason: DropReason, cx: &mut Context, doomed: impl Fn(&Message) -> bool) {
        self.returned
            .extract_if(.., |_, job| doomed(&job.message))
            .for_each(|(_, job)| job.drop_as(reason, &self.filter, cx));
    }
}
