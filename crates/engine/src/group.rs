//! A shared subscription: one queue of jobs, handed to its members in turn as they have room.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::Duration;

use weirmq_codec::QoS;

use crate::DropReason;
use crate::broker::{Address, QueueId};
use crate::context::Context;
use crate::credit::{ByQoS, Credit};
use crate::mail::Letter;
use crate::message::{Delivery, Draft, Message, Terms};
use crate::queue::Queue;
use crate::time::{Alarm, Owner};

/// How long an expired job that came back may stay in memory, so that one sweep frees many.
const SWEEP_DELAY: Duration = Duration::from_secs(1);

/// It lives on the worker of its first member, and knows only the members that are connected.
pub(crate) struct Group {
    pub address: Address,
    queue: Queue,
    /// Jobs that came back, by number. They go out before the queue.
    returned: BTreeMap<u64, Message>,
    seats: BTreeMap<QueueId, Seat>,
    /// The members with credit for a message published at QoS 0, and for one at QoS 1 or 2.
    ready: ByQoS<BTreeSet<QueueId>>,
    /// The member that was served last.
    turn: QueueId,
    last_job: u64,
    /// A [`GroupLetter::Continue`] is on its way.
    will_continue: bool,
    alarm: Alarm,
}

/// What a member tells its group.
pub(crate) enum GroupLetter {
    /// Replaces all that the member has said before.
    Offer(Seat),
    /// Adds to its credit.
    Credit(QueueId, ByQoS<Credit>),
    /// It has disconnected or unsubscribed.
    Withdraw(QueueId),
    Return(Job),
    /// From the group itself, when it ran out of fuel.
    Continue,
    /// The last member's subscription has ended.
    Dissolve,
}

/// A connected member.
pub(crate) struct Seat {
    pub member: Address,
    pub qos: QoS,
    /// By the QoS at which the member is sent a job.
    pub credit: ByQoS<Credit>,
    /// Credit for jobs from before this offer must not add up to more.
    pub limit: ByQoS<Credit>,
}

pub(crate) struct Job {
    pub tag: JobTag,
    pub message: Message,
}

#[derive(Clone, Copy)]
pub(crate) struct JobTag {
    pub group: Address,
    number: u64,
}

impl Group {
    pub fn new(address: Address) -> Self {
        Self {
            address,
            queue: Queue::default(),
            returned: BTreeMap::new(),
            seats: BTreeMap::new(),
            ready: ByQoS::default(),
            turn: QueueId(0),
            last_job: 0,
            will_continue: false,
            alarm: Alarm::OFF,
        }
    }

    pub fn pending(&self) -> u64 {
        self.queue.len() + self.returned.len() as u64
    }

    pub fn deliver(&mut self, draft: &Draft, terms: Terms, cx: &mut Context) {
        if !terms.qos.is_acknowledged() && self.seats.is_empty() {
            return cx.ledger.count_dropped(DropReason::Offline, 1);
        }
        let message = draft.owned().clone();
        if self.pending() == 0 && !self.ready[terms.qos].is_empty() {
            return self.assign(None, message, cx);
        }
        self.queue.push(Delivery { message, terms }, cx);
        cx.timers.ring_by(&mut self.alarm, Owner::Group(self.address.slot), self.queue.sweep_at());
        self.dispatch(cx);
    }

    /// Acts on any letter but [`GroupLetter::Dissolve`], which is for [`Self::dissolve`].
    pub fn handle_letter(&mut self, letter: GroupLetter, cx: &mut Context) {
        match letter {
            GroupLetter::Offer(seat) => {
                let member = seat.member.id;
                self.seats.insert(member, seat);
                self.review(member);
            }
            GroupLetter::Credit(member, credit) => {
                let Some(seat) = self.seats.get_mut(&member) else { return };
                for qos in [QoS::AtMostOnce, QoS::AtLeastOnce] {
                    seat.credit[qos] = (seat.credit[qos] + credit[qos]).min(seat.limit[qos]);
                }
                self.review(member);
            }
            GroupLetter::Withdraw(member) => {
                self.seats.remove(&member);
                self.review(member);
                if self.seats.is_empty() {
                    self.queue.handle_offline(cx);
                    self.drop_returned(DropReason::Offline, cx, |message| {
                        !message.envelope.qos.is_acknowledged()
                    });
                }
            }
            GroupLetter::Return(job)
                if self.seats.is_empty() && !job.message.envelope.qos.is_acknowledged() =>
            {
                cx.ledger.count_dropped(DropReason::Offline, 1);
            }
            GroupLetter::Return(Job { tag, message }) => {
                let expired = message.envelope.expires + SWEEP_DELAY;
                cx.timers.ring_by(&mut self.alarm, Owner::Group(self.address.slot), expired);
                self.returned.insert(tag.number, message);
            }
            GroupLetter::Continue => self.will_continue = false,
            GroupLetter::Dissolve => unreachable!("the shard removes a dissolved group"),
        }
        self.dispatch(cx);
    }

    pub fn dissolve(mut self, cx: &mut Context) {
        cx.ledger.count_dropped(DropReason::SessionEnded, self.pending());
        cx.timers.cancel(&mut self.alarm, Owner::Group(self.address.slot));
    }

    pub fn handle_alarm(&mut self, cx: &mut Context) {
        let (owner, now) = (Owner::Group(self.address.slot), cx.now);
        cx.timers.cancel(&mut self.alarm, owner);
        self.queue.sweep(cx);
        self.drop_returned(DropReason::Expired, cx, |message| message.envelope.expires < now);
        let expiries = self.returned.values().map(|message| message.envelope.expires + SWEEP_DELAY);
        cx.timers.ring_by(&mut self.alarm, owner, expiries.fold(self.queue.sweep_at(), Ord::min));
    }

    /// Hands out jobs for as long as a member has credit for the next one.
    fn dispatch(&mut self, cx: &mut Context) {
        while cx.has_fuel() {
            let Some((number, message)) = self.next_job() else { return };
            if message.envelope.expires < cx.now {
                cx.spend(0);
                cx.ledger.count_dropped(DropReason::Expired, 1);
            } else {
                self.assign(number, message, cx);
            }
        }
        if !std::mem::replace(&mut self.will_continue, true) {
            cx.post.send_to_group(self.address, GroupLetter::Continue);
        }
    }

    fn next_job(&mut self) -> Option<(Option<u64>, Message)> {
        let wanted = |qos| !self.ready[qos].is_empty();
        if let Some(first) = self.returned.first_entry().filter(|first| wanted(first.get().envelope.qos)) {
            let (number, message) = first.remove_entry();
            return Some((Some(number), message));
        }
        let reliable = wanted(QoS::AtLeastOnce);
        let plain = wanted(QoS::AtMostOnce).then(|| self.queue.pop_plain(!reliable)).flatten();
        let delivery = plain.or_else(|| reliable.then(|| self.queue.pop_reliable()).flatten())?;
        Some((None, delivery.message))
    }

    /// Gives a job to the next member in turn. The caller has seen that one is ready for it.
    fn assign(&mut self, number: Option<u64>, message: Message, cx: &mut Context) {
        let ready = &self.ready[message.envelope.qos];
        let next = ready.range((Bound::Excluded(self.turn), Bound::Unbounded)).next().or(ready.first());
        self.turn = *next.expect("a member is ready");
        let seat = self.seats.get_mut(&self.turn).expect("a ready member has a seat");
        let (member, credit) = (seat.member, &mut seat.credit[seat.qos.min(message.envelope.qos)]);
        *credit = *credit - Credit::for_job(&message);
        if !credit.is_available() {
            self.review(member.id);
        }
        self.last_job += 1;
        let tag = JobTag { group: self.address, number: number.unwrap_or(self.last_job) };
        cx.spend(0);
        cx.post.send(member.worker, Letter::Job(member, Job { tag, message }));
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
        let before = self.returned.len();
        self.returned.retain(|_, message| !doomed(message));
        cx.ledger.count_dropped(reason, (before - self.returned.len()) as u64);
    }
}
