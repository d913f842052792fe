//! A session as a member of shared groups: it offers credit, takes jobs and gives back the unfinished.

use std::collections::BTreeMap;
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use weirmq_codec::QoS;

use super::Session;
use crate::broker::{QueueHandle, QueueId};
use crate::connection::{Connection, Sending};
use crate::context::Context;
use crate::mail::credit::{ByQoS, Credit, MAX_JOBS};
use crate::policy::acl::Access;
use crate::routing::routes::Grant;
use crate::session::in_flight::{Kept, Stage};
use crate::shared::{GroupMember, GroupMessage, SharedMessage, SharedTag};
use crate::types::message::Delivery;

/// How long jobs first wait at a member that cannot send them, before others get the chance.
/// It doubles each time, so that a slow member with other traffic still gets some work.
const FIRST_PATIENCE: Duration = Duration::from_millis(100);
const MOST_PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct Memberships {
    groups: BTreeMap<QueueId, Membership>,
    /// Groups that are owed credit.
    owed: Vec<QueueId>,
    /// Kinds of job that the session has stopped asking for, because it could not send them.
    withheld: ByQoS<bool>,
    patience: Duration,
    /// The window that its last offers were for.
    offered_window: u16,
}

impl Memberships {
    #[inline]
    pub fn memory(&self) -> usize {
        // A tree's nodes have eleven places, and are a little over half full.
        size_of::<Self>() + (self.groups.len() * 7 / 4).max(11) * size_of::<(QueueId, Membership)>()
    }

    /// The jobs that it holds.
    pub fn held_bytes(&self) -> usize {
        self.groups.values().flat_map(|membership| membership.held.0).map(Credit::bytes).sum()
    }
}

struct Membership {
    group: QueueHandle,
    grant: Grant,
    /// Its jobs that are waiting or in flight here.
    held: ByQoS<Credit>,
    /// For jobs finished since the last letter.
    owed: ByQoS<Credit>,
}

impl Session {
    /// Joins a group, or changes the terms of membership.
    pub fn join_group(&mut self, group: QueueHandle, grant: Grant, cx: &mut Context) {
        let memberships = self.memberships.get_or_insert_with(|| {
            let withheld = ByQoS::default();
            Box::new(Memberships {
                groups: BTreeMap::new(),
                owed: Vec::new(),
                withheld,
                patience: FIRST_PATIENCE,
                offered_window: self.link.as_ref().map_or(0, |link| link.window.min(MAX_JOBS)),
            })
        });
        let fresh = Membership { group, grant, held: ByQoS::default(), owed: ByQoS::default() };
        let membership = memberships.groups.entry(group.id).or_insert(fresh);
        membership.grant = grant;
        if let Some(link) = &self.link {
            membership.offer(self.address, link, memberships.withheld, self.access.clone(), cx);
        }
    }

    /// Leaves a group. Jobs in flight are still finished; those not yet sent go back.
    pub fn leave_group(&mut self, group: QueueHandle, cx: &mut Context) {
        if let Some(memberships) = &mut self.memberships {
            memberships.groups.remove(&group.id);
        }
        self.memberships.take_if(|memberships| memberships.groups.is_empty());
        cx.post.send_to_group(group, GroupMessage::Withdraw(self.address.id));
        self.return_waiting_jobs(Some(group.id), cx);
    }

    pub fn handle_job(&mut self, job: SharedMessage, cx: &mut Context) {
        let membership = self.memberships.as_mut().and_then(|all| all.groups.get_mut(&job.tag.group.id));
        let Some(membership) = membership.filter(|_| self.link.is_some()) else {
            return cx.post.send_to_group(job.tag.group, GroupMessage::Return(job));
        };
        let terms = membership.grant.terms().for_message(&job.message.envelope);
        membership.held[terms.qos] = membership.held[terms.qos] + Credit::for_job(&job.message);
        let delivery = Delivery { message: job.message, terms };
        if self.waiting.is_none() && self.can_send(delivery.terms.qos) {
            self.send_owned(delivery, Sending::default(), Some(job.tag), cx);
        } else {
            self.waiting().jobs.push_back((job.tag, delivery));
            self.send_waiting(cx);
        }
    }

    /// Notes that a job has been delivered or dropped, which earns credit for another.
    pub(super) fn finish_job(&mut self, tag: SharedTag, job: &Delivery, cx: &mut Context) {
        cx.journal.done(tag.group.id, tag.logged);
        let Some(memberships) = &mut self.memberships else { return };
        let Some(membership) = memberships.groups.get_mut(&tag.group.id) else { return };
        if membership.owed == ByQoS::default() {
            memberships.owed.push(tag.group.id);
        }
        let released = membership.release(job);
        membership.owed[job.terms.qos] = membership.owed[job.terms.qos] + released;
        self.pump_later(cx);
    }

    pub(super) fn send_credit(&mut self, cx: &mut Context) {
        let Some(memberships) = &mut self.memberships else { return };
        for group in memberships.owed.drain(..) {
            if let Some(membership) = memberships.groups.get_mut(&group) {
                cx.post.send_to_group(
                    membership.group,
                    GroupMessage::Credit(self.address.id, take(&mut membership.owed)),
                );
            }
        }
    }

    /// Tells every group how much this member can take now.
    pub(super) fn offer_to_groups(&mut self, cx: &mut Context) {
        let (Some(memberships), Some(link)) = (&mut self.memberships, &self.link) else { return };
        memberships.offered_window = link.window.min(MAX_JOBS);
        cx.spend(memberships.groups.len() * 256);
        for membership in memberships.groups.values_mut() {
            membership.offer(self.address, link, memberships.withheld, self.access.clone(), cx);
        }
    }

    /// Asks again for the kinds of job that were withheld, once they can be sent, and for a window
    /// that has changed.
    pub(super) fn renew_offers(&mut self, cx: &mut Context) {
        let blocked = self.blocked();
        let Some(memberships) = &mut self.memberships else { return };
        let withheld = ByQoS([0, 1].map(|kind| memberships.withheld.0[kind] && blocked.0[kind]));
        let is_resized =
            self.link.as_ref().is_some_and(|link| link.window.min(MAX_JOBS) != memberships.offered_window);
        if std::mem::replace(&mut memberships.withheld, withheld) != withheld || is_resized {
            self.offer_to_groups(cx);
        }
    }

    /// Starts the clock on jobs that could not be sent.
    pub(super) fn watch_jobs(&mut self, cx: &mut Context) {
        let (Some(memberships), Some(waiting)) = (&self.memberships, &mut self.waiting) else { return };
        if !waiting.jobs.is_empty() {
            let recall_at = *waiting.recall_at.get_or_insert(cx.now + memberships.patience);
            self.schedule_by(recall_at, cx);
        }
    }

    pub(super) fn recall_stuck_jobs(&mut self, cx: &mut Context) {
        let blocked = self.blocked();
        let is_due =
            self.waiting.as_mut().and_then(|waiting| waiting.recall_at.take_if(|at| *at <= cx.now)).is_some();
        let Some(memberships) = self.memberships.as_mut().filter(|_| is_due) else { return };
        memberships.withheld = blocked;
        memberships.patience = (memberships.patience * 2).min(MOST_PATIENCE);
        // The offer goes first, so that the jobs do not come straight back, and so must not count them.
        let jobs = self.take_waiting_jobs(None);
        self.offer_to_groups(cx);
        give_back(jobs, cx);
    }

    /// When the connection ends, gives back every job but those in a QoS 2 exchange.
    pub(super) fn withdraw_from_groups(&mut self, cx: &mut Context) {
        if let Some(memberships) = &mut self.memberships {
            (memberships.withheld, memberships.patience) = (ByQoS::default(), FIRST_PATIENCE);
            for membership in memberships.groups.values() {
                cx.post.send_to_group(membership.group, GroupMessage::Withdraw(self.address.id));
            }
        }
        let mut jobs = Vec::new();
        for (packet_id, stage) in
            if self.window.keeps_messages() { self.window.in_order() } else { Vec::new() }
        {
            let is_job = self.window.get(packet_id).and_then(|entry| self.window.kept(entry)?.job).is_some();
            if is_job
                && stage == Stage::AtLeastOnce
                && let Some(Kept { delivery, job: Some(tag) }) =
                    self.window.finish(packet_id, stage).and_then(|(_, kept)| kept)
            {
                jobs.push(self.release_job(tag, delivery));
            }
        }
        give_back(jobs, cx);
        self.return_waiting_jobs(None, cx);
    }

    fn return_waiting_jobs(&mut self, only: Option<QueueId>, cx: &mut Context) {
        give_back(self.take_waiting_jobs(only), cx);
    }

    /// Removes the jobs that have not been sent, of one group or of all.
    fn take_waiting_jobs(&mut self, only: Option<QueueId>) -> Vec<SharedMessage> {
        let Some(waiting) = &mut self.waiting else { return Vec::new() };
        let (taken, left): (Vec<_>, Vec<_>) = take(&mut waiting.jobs)
            .into_iter()
            .partition(|(tag, _)| only.is_none_or(|group| tag.group.id == group));
        waiting.recall_at.take_if(|_| left.is_empty());
        waiting.jobs = left.into();
        taken.into_iter().map(|(tag, delivery)| self.release_job(tag, delivery)).collect()
    }

    fn release_job(&mut self, tag: SharedTag, delivery: Delivery) -> SharedMessage {
        if let Some(membership) = self.memberships.as_mut().and_then(|all| all.groups.get_mut(&tag.group.id))
        {
            membership.release(&delivery);
        }
        SharedMessage { tag, message: delivery.message }
    }

    fn blocked(&self) -> ByQoS<bool> {
        ByQoS([QoS::AtMostOnce, QoS::AtLeastOnce].map(|qos| !self.can_send(qos)))
    }
}

fn give_back(jobs: Vec<SharedMessage>, cx: &mut Context) {
    for job in jobs {
        cx.post.send_to_group(job.tag.group, GroupMessage::Return(job));
    }
}

impl Membership {
    fn offer(
        &mut self,
        member: QueueHandle,
        link: &Connection,
        withheld: ByQoS<bool>,
        access: Option<Arc<Access>>,
        cx: &mut Context,
    ) {
        let limit = Credit::limit(link.window);
        let credit = ByQoS([0, 1].map(|kind| match withheld.0[kind] {
            true => Credit::default(),
            false => limit.0[kind] - self.held.0[kind],
        }));
        self.owed = ByQoS::default();
        let seat = GroupMember {
            member,
            client_id: Arc::clone(&link.client_id),
            jobs: 0,
            qos: self.grant.options.qos,
            credit,
            limit,
            access,
        };
        cx.post.send_to_group(self.group, GroupMessage::Offer(Box::new(seat)));
    }

    /// Stops counting a job as held. One from an earlier membership was never counted.
    fn release(&mut self, job: &Delivery) -> Credit {
        let held = &mut self.held[job.terms.qos];
        let released = Credit::for_job(&job.message).min(*held);
        *held = *held - released;
        released
    }
}
