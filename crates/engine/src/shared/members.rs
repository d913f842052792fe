//! The connected members of a shared group, and whose turn it is.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::Arc;

use foldhash::fast::FixedState;
use indexmap::IndexMap;
use weirmq_codec::QoS;

use super::FormerMembers;
use crate::mail::{Credit, MemberOffer, SharedMessage};
use crate::types::{ByQoS, Message, QueueHandle, QueueId, WorkBudget, tree_bytes};

type Connected = IndexMap<QueueId, GroupMember, FixedState>;

pub(super) struct Members {
    connected: Connected,
    /// The members with credit for a message, by the QoS at which that was published.
    ready: ByQoS<BTreeSet<QueueId>>,
    last_served: QueueId,
    /// Some member has had access rules.
    are_rules_possible: bool,
    denials: Denials,
    former: FormerMembers,
}

struct GroupMember {
    /// Its latest offer, with the credit as it is now.
    offer: MemberOffer,
    /// How many messages it has been given.
    assigned: u64,
}

/// The members whose access rules deny one message, so that a search for a member can resume in the next call.
#[derive(Default)]
struct Denials {
    message_number: u64,
    members: BTreeSet<QueueId>,
}

pub(super) enum Assignment {
    To(QueueHandle),
    /// No member can take it now, or the work budget ran out.
    Later,
    /// The access rules of every member deny it.
    NobodyAllowed,
}

enum Search {
    Found(QueueId),
    NotFound,
    OutOfBudget,
}

impl Members {
    pub fn new() -> Self {
        Self {
            connected: Connected::default(),
            ready: ByQoS::default(),
            last_served: QueueId::NONE,
            are_rules_possible: false,
            denials: Denials::default(),
            former: FormerMembers::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.connected.len()
    }

    pub fn is_empty(&self) -> bool {
        self.connected.is_empty()
    }

    /// Whether any member has credit for a message that was published at this QoS.
    pub fn has_credit(&self, qos: QoS) -> bool {
        !self.ready[qos].is_empty()
    }

    #[inline]
    pub fn memory(&self) -> usize {
        self.connected.capacity() * size_of::<(GroupMember, [u64; 4])>()
            + tree_bytes::<[QueueId; 2]>(self.connected.len())
            + self.former.memory()
    }

    /// Each member's client id, whether it is connected, and how many messages it has been given.
    pub fn statistics(&self) -> impl Iterator<Item = (&Arc<str>, bool, u64)> {
        let connected =
            self.connected.values().map(|member| (&member.offer.client_id, true, member.assigned));
        connected.chain(self.former.iter().map(|(client_id, assigned)| (client_id, false, assigned)))
    }

    /// Whether a member that may read this topic has credit for a message that was published at this QoS.
    pub fn can_take(&self, topic: &[u8], qos: QoS) -> bool {
        let may_read = |id: &QueueId| {
            self.connected[id].offer.access.as_ref().is_none_or(|access| access.may_receive(topic))
        };
        self.ready[qos].iter().any(may_read)
    }

    pub fn handle_offer(&mut self, offer: MemberOffer) {
        let id = offer.session.id;
        self.are_rules_possible |= offer.access.is_some();
        // Its access rules may be new.
        self.denials.members.remove(&id);
        let assigned = match self.connected.get(&id) {
            Some(old) => old.assigned,
            None => self.former.take(&offer.client_id),
        };
        self.connected.insert(id, GroupMember { offer, assigned });
        self.update_ready(id);
    }

    /// Returns `false` if the member has left.
    pub fn add_credit(&mut self, id: QueueId, more: ByQoS<Credit>) -> bool {
        let Some(GroupMember { offer, .. }) = self.connected.get_mut(&id) else { return false };
        offer.credit = ByQoS::from_fn(|qos| (offer.credit[qos] + more[qos]).min(offer.limit[qos]));
        self.update_ready(id);
        true
    }

    pub fn remove(&mut self, id: QueueId) {
        if let Some(member) = self.connected.swap_remove(&id) {
            self.former.add(member.offer.client_id, member.assigned);
        }
        self.update_ready(id);
    }

    pub fn remove_all(&mut self) -> impl Iterator<Item = QueueHandle> + use<> {
        self.ready = ByQoS::default();
        std::mem::take(&mut self.connected).into_values().map(|member| member.offer.session)
    }

    /// Chooses the next member in turn that has credit and may read the message, and takes that credit.
    ///
    /// `subscribed` counts the offline members too. A QoS 1 or 2 message waits for those. Otherwise one connected
    /// member that may not read the topic could have the whole backlog dropped.
    pub fn assign(&mut self, shared: &SharedMessage, subscribed: u32, budget: &mut WorkBudget) -> Assignment {
        let qos = shared.message.envelope.qos;
        if !self.are_rules_possible {
            let ready = &self.ready[qos];
            let next = ready.range(QueueId(self.last_served.0 + 1)..).next().or_else(|| ready.first());
            if let Some(&id) = next {
                return Assignment::To(self.take_credit(id, &shared.message));
            }
        }
        let Self { connected, ready, denials, last_served, .. } = self;
        let after = ready[qos].range((Bound::Excluded(*last_served), Bound::Unbounded));
        let before = std::iter::once_with(|| ready[qos].range(..=*last_served)).flatten();
        match denials.first_allowed(after.chain(before), connected, shared, budget) {
            Search::Found(id) => Assignment::To(self.take_credit(id, &shared.message)),
            Search::OutOfBudget => Assignment::Later,
            Search::NotFound if qos.needs_ack() && connected.len() < subscribed as usize => Assignment::Later,
            Search::NotFound => match denials.first_allowed(connected.keys(), connected, shared, budget) {
                Search::NotFound => Assignment::NobodyAllowed,
                Search::Found(_) | Search::OutOfBudget => Assignment::Later,
            },
        }
    }

    fn take_credit(&mut self, id: QueueId, message: &Message) -> QueueHandle {
        self.last_served = id;
        let member = self.connected.get_mut(&id).expect("a ready member is connected");
        member.assigned += 1;
        let session = member.offer.session;
        let credit = &mut member.offer.credit[member.offer.qos.min(message.envelope.qos)];
        *credit = *credit - Credit::for_message(message);
        if !credit.is_available() {
            self.update_ready(id);
        }
        session
    }

    fn update_ready(&mut self, id: QueueId) {
        let offer = self.connected.get(&id).map(|member| &member.offer);
        for published in [QoS::AtMostOnce, QoS::AtLeastOnce] {
            if offer.is_some_and(|offer| offer.credit[offer.qos.min(published)].is_available()) {
                self.ready[published].insert(id);
            } else {
                self.ready[published].remove(&id);
            }
        }
    }
}

impl Denials {
    fn first_allowed<'a>(
        &mut self,
        candidates: impl Iterator<Item = &'a QueueId>,
        members: &Connected,
        shared: &SharedMessage,
        budget: &mut WorkBudget,
    ) -> Search {
        for &id in candidates {
            let Some(access) = &members[&id].offer.access else { return Search::Found(id) };
            budget.consume_step();
            if self.message_number == shared.tag.number && self.members.contains(&id) {
                continue;
            }
            let topic = shared.message.view().topic;
            budget.consume(access.cost(topic));
            if access.may_receive(topic) {
                return Search::Found(id);
            }
            if self.message_number != shared.tag.number {
                self.message_number = shared.tag.number;
                self.members.clear();
            }
            self.members.insert(id);
            if budget.is_exhausted() {
                return Search::OutOfBudget;
            }
        }
        Search::NotFound
    }
}
