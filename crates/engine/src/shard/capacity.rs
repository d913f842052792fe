//! Whether there is room for a message: in the plan, on the disk, in memory, and in each recipient's queue.

use weirmq_codec::ReasonCode;

use super::Shard;
use crate::broker::queue_lengths::Room;
use crate::broker::{QueueHandle, QueueId};
use crate::journal::Growth;
use crate::journal::storage::STORED_OVERHEAD_BYTES;
use crate::observe::history::clip;
use crate::types::message::MessageRef;
use crate::{QueueFull, Quota, Refusal};

/// Why a message has gone to no one.
pub(super) enum PublishBlocked {
    Quota(Quota),
    /// With the queue, and its name if that is still known.
    FullQueue(Quota, QueueHandle, Option<Box<str>>),
    /// Whether a queue has a place will be known in a moment. Only for a sender that may wait.
    Unsure,
    /// Whether there is room will be known once the store has reported sizes. Only for a sender that may wait.
    SizesUnknown,
}

impl From<Quota> for PublishBlocked {
    fn from(quota: Quota) -> Self {
        Self::Quota(quota)
    }
}

impl PublishBlocked {
    /// The limit and what to tell the sender, unless that only has to wait.
    pub fn refusal(self) -> Option<(Quota, Refusal)> {
        match self {
            Self::Quota(quota) | Self::FullQueue(quota, _, None) => Some((quota, quota.into())),
            Self::FullQueue(quota, queue, Some(name)) => {
                let kind = if queue.is_group { "shared group" } else { "client" };
                let reason = format_args!("the queue of the {kind} {name:?} is full: {quota}");
                Some((quota, Refusal::new(ReasonCode::QUOTA_EXCEEDED, reason)))
            }
            Self::Unsure | Self::SizesUnknown => None,
        }
    }
}

/// What a sender can do about a message for which there may be no room.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Patience {
    /// It can wait for anything.
    Full,
    /// It can wait, and has waited for the store's sizes already.
    SizesAreCurrent,
    None,
    /// Nobody is there to be refused. See [`Shard::skip_overfull_queues`].
    Will,
}

impl Patience {
    pub fn may_wait(self) -> bool {
        matches!(self, Self::Full | Self::SizesAreCurrent)
    }
}

impl Shard {
    /// Whether any of the recipients just found needs this message logged.
    #[inline]
    pub(super) fn logs_copies(&self, message: &MessageRef) -> bool {
        message.envelope.qos.is_acknowledged() && !self.matcher.copies.is_empty()
    }

    /// Whether any of them is persistent. Only such a queue has its publishers refused. Any other is
    /// given up when it has no room.
    #[inline]
    fn persists_copies(&self, message: &MessageRef) -> bool {
        message.envelope.qos.is_acknowledged() && self.matcher.is_persistent()
    }

    /// The checks that a will is spared, as it was taken with its connection.
    pub(super) fn check_new_message(&self, message: &MessageRef) -> Result<(), Quota> {
        self.cx.check_traffic()?;
        // An empty message is let through, as it may clear a retained one.
        if self.cx.broker.memory.bytes() >= self.cx.plan.max_memory() && !message.payload.is_empty() {
            return Err(Quota::BrokerMemory(self.cx.plan.max_memory()));
        }
        let takes_room =
            self.persists_copies(message) || (message.envelope.retain && !message.payload.is_empty());
        let bytes = message.size() + self.matcher.copies.len();
        if takes_room && !self.cx.journal.has_room_for(bytes, Growth::New) {
            Err(Quota::Disk)
        } else {
            Ok(())
        }
    }

    /// Says by how much a message makes the broker's storage grow, if that is limited. One that
    /// replaces a retained message of its own size always fits.
    pub(super) fn check_storage(
        &self,
        message: &MessageRef,
        patience: Patience,
    ) -> Result<u64, PublishBlocked> {
        let (plan, broker, size) = (&self.cx.plan, &self.cx.broker, message.size() as u64);
        let mut growth = 0;
        if message.envelope.retain && !message.payload.is_empty() {
            let retained = broker.retained.read();
            growth = match retained.get(message.topic) {
                Some(old) => size.saturating_sub(old.message.size() as u64),
                None if retained.len() as u64 >= plan.max_retained_messages => {
                    return Err(Quota::Retained(plan.max_retained_messages).into());
                }
                None => size + STORED_OVERHEAD_BYTES,
            };
            // Its own packet is about to be freed.
            let memory = &broker.host.memory;
            if growth > 0 && memory.used().saturating_sub(size + size / 8) >= memory.budget() {
                return Err(Quota::Memory.into());
            }
        }
        if plan.max_storage == u64::MAX {
            return Ok(0);
        }
        let copy_bytes = size + STORED_OVERHEAD_BYTES;
        // Each queue is charged for its copy, but the bytes are stored once, so one copy has to fit.
        let needed = growth + if self.persists_copies(message) { copy_bytes } else { 0 };
        if needed == 0 || broker.storage.bytes() + needed <= plan.max_storage {
            return Ok(
                growth + if self.logs_copies(message) { self.matcher.copy_count * copy_bytes } else { 0 }
            );
        }
        // What the store has yet to index may free enough.
        if self.awaits_sizes(patience) {
            Err(PublishBlocked::SizesUnknown)
        } else {
            Err(Quota::Storage(plan.max_storage).into())
        }
    }

    /// Refuses a message that would take a persistent queue past its share. An empty queue takes any one.
    pub(super) fn check_queue_shares(
        &self,
        message: &MessageRef,
        patience: Patience,
    ) -> Result<(), PublishBlocked> {
        if patience == Patience::Will
            || self.cx.plan.queue_full != QueueFull::Reject
            || !self.persists_copies(message)
        {
            return Ok(());
        }
        let storage = &self.cx.broker.storage;
        let size = message.size() as u64 + STORED_OVERHEAD_BYTES;
        // If it fits in no queue, it is the storage that is full.
        let limit = if self.cx.storage_left() < size {
            self.cx.queue_share()
        } else {
            self.cx.persistent_queue_limit()
        };
        // An entry can be this many times smaller than what a queue is charged for it.
        let unindexed = 2 * self.cx.journal.unindexed_bytes();
        if storage.bytes() + unindexed + size <= limit {
            return Ok(());
        }
        let (fullest, queued) = storage.fullest_of(&self.matcher.persistent);
        if queued + unindexed + size <= limit {
            return Ok(());
        }
        if self.awaits_sizes(patience) {
            return Err(PublishBlocked::SizesUnknown);
        }
        if queued > 0 && queued + size > limit {
            let name = storage.name_of(fullest.id).map(|name| clip(name.as_bytes()));
            return Err(PublishBlocked::FullQueue(Quota::QueueBytes(limit), fullest, name));
        }
        Ok(())
    }

    /// For a will. It may take a queue a quarter past its limits. It passes over any that is fuller, and still
    /// goes to the other recipients. Returns how many it has passed over.
    pub(super) fn skip_overfull_queues(&mut self, message: &MessageRef) -> u64 {
        let cx = &self.cx;
        if cx.plan.queue_full != QueueFull::Reject || !message.envelope.qos.is_acknowledged() {
            return 0;
        }
        let widen = |limit: u64| limit.saturating_add(limit.div_ceil(4));
        let (most_bytes, most_messages) = (widen(cx.queue_share()), cx.plan.reject_limit().map(widen));
        if most_messages.is_none() && cx.broker.storage.bytes() < most_bytes {
            return 0;
        }
        self.matcher.exclude(|queue| {
            cx.broker.storage.queued_in(queue) >= most_bytes
                || most_messages.is_some_and(|most| cx.broker.depths.lock().room(queue, most) == Room::None)
        })
    }

    /// Makes a message count for its queues at once, for the other publishers that have waited with its own.
    pub(super) fn anticipate_sizes(&self, message: &MessageRef) {
        if self.persists_copies(message) {
            self.cx
                .broker
                .storage
                .anticipate(&self.matcher.persistent, message.size() as u64 + STORED_OVERHEAD_BYTES);
        }
    }

    fn awaits_sizes(&self, patience: Patience) -> bool {
        patience == Patience::Full
            && self.cx.journal.unindexed_bytes() > 0
            && !self.cx.broker.host.journal.is_overloaded()
    }

    /// Refuses a message while any recipient's queue is at `max_queued_messages`. With `reserve`, it books a
    /// place in each, and says whether it has.
    pub(super) fn check_places(
        &self,
        message: &MessageRef,
        patience: Patience,
        reserve: bool,
    ) -> Result<bool, PublishBlocked> {
        let Some(limit) = self.cx.plan.reject_limit().filter(|_| message.envelope.qos.is_acknowledged())
        else {
            return Ok(false);
        };
        let reliable =
            self.matcher.recipients.iter().filter(|recipient| recipient.terms.qos.is_acknowledged());
        let queues = reliable.map(|recipient| recipient.to);
        let mut depths = self.cx.broker.depths.lock();
        match queues.clone().map(|queue| (depths.room(queue.id, limit), queue)).max_by_key(|&(room, _)| room)
        {
            Some((Room::None, queue)) if patience != Patience::Will => {
                let name = depths.name_of(queue.id).map(|name| clip(name.as_bytes()));
                Err(PublishBlocked::FullQueue(Quota::Queue(limit), queue, name))
            }
            Some((Room::Unsure, _)) if patience.may_wait() => Err(PublishBlocked::Unsure),
            _ if reserve => {
                queues.map(|queue| queue.id).for_each(|id: QueueId| depths.reserve(id));
                Ok(true)
            }
            _ => Ok(false),
        }
    }
}
