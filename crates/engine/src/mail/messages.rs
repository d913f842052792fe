//! What shards send each other.

use std::sync::Arc;

use weirmq_codec::QoS;

use super::{Credit, DeliveryBatch};
use crate::journal::ReadResponse;
use crate::policy::Access;
use crate::types::{ByQoS, ConnectionId, DisconnectReason, Message, MessageId, QueueHandle, QueueId, Time};

/// A piece of work for a shard, from another shard, from the store or from itself. A shard handles them in order.
pub(crate) enum ShardMessage {
    /// Published messages, with their recipients on this shard.
    Deliveries(Box<DeliveryBatch>),
    /// The shard on worker `from` has delivered batches of this total weight.
    Receipt {
        from: u8,
        weight: usize,
    },
    ToGroup(QueueHandle, GroupMessage),
    /// From a shared group, for the member that it has chosen.
    ToMember(QueueHandle, SharedMessage),
    /// From the store, for the session or group that asked.
    ReadResponse(QueueHandle, Box<ReadResponse>),
    /// Make publishers log their messages for this session or group, whose backlog has outgrown its memory.
    StartSpilling(QueueHandle),
    /// Disconnect this session, unless it has become persistent.
    Evict(QueueHandle, Box<DisconnectReason>),
    /// Continue with the input that this connection has stored.
    ResumeInput(ConnectionId),
    /// Continue sending this session's backlog.
    ResumeSending(QueueHandle),
}

/// What a shared group is told, mostly by its members.
pub(crate) enum GroupMessage {
    /// Replaces all that the member has said before.
    Offer(Box<MemberOffer>),
    /// Adds to a member's credit.
    Credit(QueueId, ByQoS<Credit>),
    /// The member has disconnected or unsubscribed.
    Withdraw(QueueId),
    /// A member gives back a message that it has not delivered.
    Return(SharedMessage),
    /// From the group itself, when the work budget ran out.
    Continue,
    /// The last member's subscription has ended.
    Dissolve { is_in_log: bool },
}

/// What a connected member of a shared group can take.
pub(crate) struct MemberOffer {
    pub session: QueueHandle,
    pub client_id: Arc<str>,
    /// The QoS of its subscription.
    pub qos: QoS,
    /// By the QoS at which the member is sent a message.
    pub credit: ByQoS<Credit>,
    /// The most credit that it can have. Credit that returns from before this offer could otherwise exceed it.
    pub limit: ByQoS<Credit>,
    pub access: Option<Arc<Access>>,
}

/// A message of a shared group. One member gets it.
pub(crate) struct SharedMessage {
    pub tag: SharedTag,
    pub message: Message,
}

/// What is needed to finish a shared message, or to give it back to its group.
#[derive(Clone, Copy)]
pub(crate) struct SharedTag {
    pub group: QueueHandle,
    /// The group's copy in the log, or [`MessageId::NONE`].
    pub logged: MessageId,
    /// Its place in the group's order.
    pub number: u64,
    pub queued_at: Time,
}

impl SharedTag {
    pub fn is_logged(self) -> bool {
        self.logged != MessageId::NONE
    }
}
