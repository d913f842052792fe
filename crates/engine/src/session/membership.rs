//! A session as a member of shared groups. It offers credit, takes messages, and returns those that it cannot deliver.

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use weirmq_codec::QoS;

use super::Session;
use crate::connection::SendOptions;
use crate::context::Context;
use crate::mail::{Credit, GroupMessage, MAX_SHARED_MESSAGES, MemberOffer, Outbox, SharedMessage, SharedTag};
use crate::policy::Access;
use crate::routing::Grant;
use crate::types::{ByQoS, Delivery, QueueHandle, QueueId, Time, tree_bytes};

/// How long shared messages wait at a member that cannot send them, before they go back to their group.
/// It doubles each time, so that a slow member with other traffic still gets some.
const FIRST_RETURN_DELAY: Duration = Duration::from_millis(100);
const MAX_RETURN_DELAY: Duration = Duration::from_secs(30);

pub(super) struct Memberships {
    groups: BTreeMap<QueueId, Membership>,
    /// The groups that are owed credit.
    owed_groups: Vec<QueueId>,
    /// For which QoS the session offers no credit, because it could not send such messages.
    is_withheld: ByQoS<bool>,
    return_delay: Duration,
    /// The window that its last offers were for.
    offered_window: u16,
}

struct Membership {
    group: QueueHandle,
    grant: Grant,
    /// The group's messages that are waiting or in flight here.
    held: ByQoS<Credit>,
    /// For those that have been finished since the group was last given credit.
    owed: ByQoS<Credit>,
}

/// Shared messages that a member has been given and has yet to send.
#[derive(Default)]
pub(super) struct WaitingShared {
    messages: VecDeque<(SharedTag, Delivery)>,
    /// When they go back to their groups, unless one is sent first.
    return_at: Option<Time>,
}

impl WaitingShared {
    pub fn len(&self) -> usize {
        self.messages.len()
    }

    #[inline]
    pub fn memory(&self) -> usize {
        self.messages.capacity() * size_of::<(SharedTag, Delivery)>()
    }

    pub fn next_qos(&self) -> Option<QoS> {
        self.messages.front().map(|(_, delivery)| delivery.options.qos)
    }

    pub fn return_at(&self) -> Time {
        self.return_at.unwrap_or(Time::NEVER)
    }

    /// The first message, unless that needs room in the window and there is none.
    pub fn pop(&mut self, window_has_room: bool) -> Option<(SharedTag, Delivery)> {
        let first = self
            .messages
            .pop_front_if(|(_, delivery)| window_has_room || !delivery.options.qos.needs_ack())?;
        self.return_at = None;
        Some(first)
    }

    /// Removes the messages of one group, or of all.
    fn take(&mut self, only: Option<QueueId>) -> Vec<(SharedTag, Delivery)> {
        let (taken, left): (Vec<_>, Vec<_>) = take(&mut self.messages)
            .into_iter()
            .partition(|(tag, _)| only.is_none_or(|group| tag.group.id == group));
        if left.is_empty() {
            self.return_at = None;
        }
        self.messages = left.into();
        taken
    }
}

impl Memberships {
    #[inline]
    pub fn memory(&self) -> usize {
        size_of::<Self>() + tree_bytes::<(QueueId, Membership)>(self.groups.len())
    }

    /// The size of the shared messages that it holds.
    pub fn held_bytes(&self) -> usize {
        self.groups.values().flat_map(|membership| *membership.held.both()).map(Credit::bytes).sum()
    }
}

impl Membership {
    fn offer(&mut self, session: MemberIdentity, window: u16, is_withheld: ByQoS<bool>, outbox: &mut Outbox) {
        let limit = Credit::limit(window);
        let credit =
            ByQoS::from_fn(
                |qos| if is_withheld[qos] { Credit::default() } else { limit[qos] - self.held[qos] },
            );
        self.owed = ByQoS::default();
        let offer = MemberOffer {
            session: session.handle,
            client_id: Arc::clone(session.client_id),
            qos: self.grant.options.qos,
            credit,
            limit,
            access: session.access.cloned(),
        };
        outbox.send_to_group(self.group, GroupMessage::Offer(Box::new(offer)));
    }

    /// Stops counting a message as held. One from an earlier membership was never counted.
    fn release(&mut self, delivery: &Delivery) -> Credit {
        let held = &mut self.held[delivery.options.qos];
        let released = Credit::for_message(&delivery.message).min(*held);
        *held = *held - released;
        released
    }
}

/// What a group needs to know of the session that makes an offer.
#[derive(Clone, Copy)]
struct MemberIdentity<'a> {
    handle: QueueHandle,
    client_id: &'a Arc<str>,
    access: Option<&'a Arc<Access>>,
}

impl Session {
    /// Joins a group, or changes the options of its membership.
    pub fn join_group(&mut self, group: QueueHandle, grant: Grant, cx: &mut Context) {
        let window = self.connection.as_ref().map(|connection| connection.window.size());
        let memberships = self.memberships.get_or_insert_with(|| {
            Box::new(Memberships {
                groups: BTreeMap::new(),
                owed_groups: Vec::new(),
                is_withheld: ByQoS::default(),
                return_delay: FIRST_RETURN_DELAY,
                offered_window: window.unwrap_or(0).min(MAX_SHARED_MESSAGES),
            })
        });
        let new = Membership { group, grant, held: ByQoS::default(), owed: ByQoS::default() };
        let membership = memberships.groups.entry(group.id).or_insert(new);
        membership.grant = grant;
        if let Some(window) = window {
            let member = MemberIdentity {
                handle: self.handle,
                client_id: &self.client_id,
                access: self.access.as_ref(),
            };
            membership.offer(member, window, memberships.is_withheld, &mut cx.outbox);
        }
    }

    /// Messages in flight are still finished. Those not yet sent go back to the group.
    pub(super) fn leave_group(&mut self, group: QueueHandle, cx: &mut Context) {
        if let Some(memberships) = &mut self.memberships {
            memberships.groups.remove(&group.id);
        }
        self.memberships.take_if(|memberships| memberships.groups.is_empty());
        cx.outbox.send_to_group(group, GroupMessage::Withdraw(self.handle.id));
        return_to_groups(self.take_waiting_shared(Some(group.id)), &mut cx.outbox);
    }

    /// Takes a message that a group has assigned to it.
    #[inline]
    pub fn handle_shared(&mut self, shared: SharedMessage, cx: &mut Context) {
        let is_connected = self.connection.is_some();
        let Some(membership) = self.membership_in(shared.tag.group).filter(|_| is_connected) else {
            return cx.outbox.return_to_group(shared);
        };
        let options = membership.grant.delivery_options().for_message(&shared.message.envelope);
        let qos = options.qos;
        membership.held[qos] = membership.held[qos] + Credit::for_message(&shared.message);
        let delivery = Delivery { message: shared.message, options };
        if self.backlog.is_none()
            && let Some(mut session) = self.ready_for(qos)
        {
            session.send_delivery(delivery, SendOptions::default(), Some(shared.tag), cx);
        } else {
            self.ensure_backlog().shared.messages.push_back((shared.tag, delivery));
            self.send_backlog(cx);
        }
    }

    /// For a shared message that has been delivered or dropped, which earns credit for another.
    pub(super) fn finish_shared(&mut self, tag: SharedTag, delivery: &Delivery, cx: &mut Context) {
        cx.journal.log_done(tag.group.id, tag.logged);
        let Some(memberships) = &mut self.memberships else { return };
        let Some(membership) = memberships.groups.get_mut(&tag.group.id) else { return };
        if membership.owed == ByQoS::default() {
            memberships.owed_groups.push(tag.group.id);
        }
        let released = membership.release(delivery);
        let owed = &mut membership.owed[delivery.options.qos];
        *owed = *owed + released;
        self.resume_sending_later(cx);
    }

    pub(super) fn send_credit(&mut self, outbox: &mut Outbox) {
        let Some(memberships) = &mut self.memberships else { return };
        for group in memberships.owed_groups.drain(..) {
            if let Some(membership) = memberships.groups.get_mut(&group) {
                outbox.send_to_group(
                    membership.group,
                    GroupMessage::Credit(self.handle.id, take(&mut membership.owed)),
                );
            }
        }
    }

    /// Tells every group how much this member can take now.
    pub(super) fn offer_to_groups(&mut self, cx: &mut Context) {
        let (Some(memberships), Some(connection)) = (&mut self.memberships, &self.connection) else { return };
        let window = connection.window.size();
        memberships.offered_window = window.min(MAX_SHARED_MESSAGES);
        cx.budget.consume(memberships.groups.len() * 256);
        let member =
            MemberIdentity { handle: self.handle, client_id: &self.client_id, access: self.access.as_ref() };
        for membership in memberships.groups.values_mut() {
            membership.offer(member, window, memberships.is_withheld, &mut cx.outbox);
        }
    }

    /// Makes new offers if the window has changed, or if it can again send a QoS for which it has withheld credit.
    pub(super) fn renew_offers(&mut self, cx: &mut Context) {
        let is_blocked = self.blocked_qos();
        let Some(memberships) = &mut self.memberships else { return };
        let is_withheld = ByQoS::from_fn(|qos| memberships.is_withheld[qos] && is_blocked[qos]);
        let window =
            self.connection.as_ref().map(|connection| connection.window.size().min(MAX_SHARED_MESSAGES));
        if is_withheld != memberships.is_withheld
            || window.is_some_and(|window| window != memberships.offered_window)
        {
            memberships.is_withheld = is_withheld;
            self.offer_to_groups(cx);
        }
    }

    /// Sets the time at which the shared messages that could not be sent go back.
    pub(super) fn schedule_shared_return(&mut self, cx: &mut Context) {
        let (Some(memberships), Some(backlog)) = (&self.memberships, &mut self.backlog) else { return };
        if !backlog.shared.messages.is_empty() {
            let return_at = *backlog.shared.return_at.get_or_insert(cx.now + memberships.return_delay);
            self.schedule_by(return_at, &mut cx.timers);
        }
    }

    pub(super) fn return_stuck_shared(&mut self, cx: &mut Context) {
        let Some(backlog) = &mut self.backlog else { return };
        if backlog.shared.return_at.take_if(|at| *at <= cx.now).is_none() {
            return;
        }
        let is_blocked = self.blocked_qos();
        let Some(memberships) = &mut self.memberships else { return };
        memberships.is_withheld = is_blocked;
        memberships.return_delay = (memberships.return_delay * 2).min(MAX_RETURN_DELAY);
        // The new offer must not count these messages as held. It goes before them, or they would come straight back.
        let messages = self.take_waiting_shared(None);
        self.offer_to_groups(cx);
        return_to_groups(messages, &mut cx.outbox);
    }

    /// When the connection ends, returns every shared message but those in a QoS 2 exchange.
    pub(super) fn withdraw_from_groups(&mut self, cx: &mut Context) {
        if let Some(memberships) = &mut self.memberships {
            memberships.is_withheld = ByQoS::default();
            memberships.return_delay = FIRST_RETURN_DELAY;
            for membership in memberships.groups.values() {
                cx.outbox.send_to_group(membership.group, GroupMessage::Withdraw(self.handle.id));
            }
        }
        let unacknowledged = self.in_flight.take_shared_at_qos1();
        return_to_groups(self.release_shared(unacknowledged), &mut cx.outbox);
        return_to_groups(self.take_waiting_shared(None), &mut cx.outbox);
    }

    /// Removes the shared messages that have not been sent, of one group or of all.
    fn take_waiting_shared(&mut self, only: Option<QueueId>) -> Vec<SharedMessage> {
        let Some(backlog) = &mut self.backlog else { return Vec::new() };
        let taken = backlog.shared.take(only);
        self.release_shared(taken)
    }

    fn release_shared(&mut self, messages: Vec<(SharedTag, Delivery)>) -> Vec<SharedMessage> {
        let release = |(tag, delivery): (SharedTag, Delivery)| {
            if let Some(membership) = self.membership_in(tag.group) {
                membership.release(&delivery);
            }
            SharedMessage { tag, message: delivery.message }
        };
        messages.into_iter().map(release).collect()
    }

    fn membership_in(&mut self, group: QueueHandle) -> Option<&mut Membership> {
        self.memberships.as_mut()?.groups.get_mut(&group.id)
    }

    fn blocked_qos(&self) -> ByQoS<bool> {
        ByQoS::from_fn(|qos| !self.can_send(qos))
    }
}

fn return_to_groups(messages: Vec<SharedMessage>, outbox: &mut Outbox) {
    for shared in messages {
        outbox.return_to_group(shared);
    }
}
