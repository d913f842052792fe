//! Whether there is room for a message: in the plan, on the disk, in memory, and in each recipient's queue.

use crate::broker::{QueueLengths, QueueRoom};
use crate::context::Context;
use crate::journal::{Growth, STORED_OVERHEAD_BYTES};
use crate::observe::clip;
use crate::policy::QueueFull;
use crate::routing::Recipients;
use crate::types::{MessageRef, QueueHandle, Quota, Refusal};

/// One message, with the recipients that have just been found for it.
pub(super) struct QuotaCheck<'a> {
    pub message: &'a MessageRef<'a>,
    pub recipients: &'a Recipients,
    pub wait: WaitPolicy,
    pub cx: &'a Context,
}

/// Why a message has gone to no one. Only a sender that may wait gets any but the first.
pub(super) enum PublishBlocked {
    /// The limit, and what to tell the sender.
    Refused(Quota, Box<Refusal>),
    /// The store must catch up first.
    StoreBehind,
    /// Whether there is room will be known once the store has reported the sizes of the queues.
    SizesUnknown,
    /// Whether a queue has a place will be known once the copies on their way to it have arrived.
    LengthUnknown,
}

/// What a sender can do about a message for which there may be no room.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum WaitPolicy {
    /// It can wait for anything.
    Any,
    /// It can wait, but has waited for the store's sizes already.
    NotForSizes,
    Never,
    /// It is a will or an event, so nobody is there to be refused. See [`Router::skip_overfull_queues`].
    Will,
}

impl From<Quota> for PublishBlocked {
    fn from(quota: Quota) -> Self {
        Self::Refused(quota, Box::new(quota.into()))
    }
}

impl PublishBlocked {
    /// `name` is `None` if the queue has just ended.
    fn full_queue(quota: Quota, queue: QueueHandle, name: Option<&str>) -> Self {
        let Some(name) = name else { return quota.into() };
        Self::Refused(
            quota,
            Box::new(Refusal::QueueFull { quota, is_group: queue.is_group, name: clip(name.as_bytes()) }),
        )
    }
}

impl QuotaCheck<'_> {
    /// The checks that a will is spared, as it was taken with its connection.
    pub fn check_new_message(&self) -> Result<(), Quota> {
        let Self { message, cx, .. } = self;
        cx.check_traffic()?;
        // An empty message is let through, as it may clear a retained one.
        if cx.broker.gauge().bytes() >= cx.plan.max_memory() && !message.payload.is_empty() {
            return Err(Quota::BrokerMemory(cx.plan.max_memory()));
        }
        let bytes = self.recipients.entry_bytes(message);
        if (self.has_persistent_copies() || self.is_retained())
            && !cx.journal.has_room_for(bytes, Growth::New)
        {
            return Err(Quota::Disk);
        }
        Ok(())
    }

    /// Returns by how much the message makes the broker's storage grow, if that is limited. One that
    /// replaces a retained message of its own size always fits.
    pub fn check_storage(&self) -> Result<u64, PublishBlocked> {
        let retained_growth = if self.is_retained() { self.check_retained()? } else { 0 };
        let limit = self.cx.plan.max_storage;
        if limit == u64::MAX {
            return Ok(0);
        }
        // Each queue is charged for its copy, but the queues share the stored bytes, so only those have to fit.
        let entries = self.recipients.entry_count() as u64;
        let needed =
            retained_growth + if self.has_persistent_copies() { entries * self.copy_bytes() } else { 0 };
        if needed == 0 || self.cx.broker.storage.bytes() + needed <= limit {
            let copies = self.recipients.logged_count(&self.message.envelope);
            return Ok(retained_growth + copies * self.copy_bytes());
        }
        // What the store has yet to index may free enough.
        if self.may_wait_for_sizes() {
            Err(PublishBlocked::SizesUnknown)
        } else {
            Err(Quota::Storage(limit).into())
        }
    }

    /// Returns by how much the retained messages grow.
    fn check_retained(&self) -> Result<u64, Quota> {
        let size = self.message.size() as u64;
        let limit = self.cx.plan.max_retained_messages;
        let retained = self.cx.broker.retained.read();
        let growth = match retained.get(self.message.topic) {
            Some(old) => size.saturating_sub(old.size() as u64),
            None if retained.len() as u64 >= limit => return Err(Quota::Retained(limit)),
            None => self.copy_bytes(),
        };
        // The memory of its own packet is about to be freed.
        let memory = self.cx.server_memory();
        if growth > 0 && memory.used().saturating_sub(size + size / 8) >= memory.budget() {
            return Err(Quota::Memory);
        }
        Ok(growth)
    }

    /// Refuses a message that would take a persistent queue past its limit in bytes. An empty queue takes any one.
    pub fn check_queue_bytes(&self) -> Result<(), PublishBlocked> {
        let cx = self.cx;
        if self.wait == WaitPolicy::Will
            || cx.plan.queue_full != QueueFull::Reject
            || !self.has_persistent_copies()
        {
            return Ok(());
        }
        let storage = &cx.broker.storage;
        let size = self.copy_bytes();
        // If it fits in no queue, it is the storage that is full, which another check reports.
        let limit = if cx.storage_left() < size { cx.queue_share() } else { cx.persistent_queue_limit() };
        // A queue can be charged for up to twice the size of an entry.
        let unindexed = 2 * cx.journal.unindexed_bytes();
        if storage.bytes() + unindexed + size <= limit {
            return Ok(());
        }
        let (fullest, queued) = storage.fullest_of(self.recipients.persistent());
        if queued + unindexed + size <= limit {
            return Ok(());
        }
        if self.may_wait_for_sizes() {
            return Err(PublishBlocked::SizesUnknown);
        }
        if queued > 0 && queued + size > limit {
            return Err(PublishBlocked::full_queue(
                Quota::QueueBytes(limit),
                fullest,
                storage.name_of(fullest.id).as_deref(),
            ));
        }
        Ok(())
    }

    /// Refuses a message while any recipient's queue is at `max_queued_messages`.
    pub fn check_queue_lengths(&self) -> Result<(), PublishBlocked> {
        match self.length_limit() {
            Some(limit) => self.check_lengths_in(&self.cx.broker.queue_lengths.lock(), limit),
            None => Ok(()),
        }
    }

    /// [`Self::check_queue_lengths`], which also reserves a place in each queue. Returns `false` if the plan
    /// needs no reservation.
    pub fn reserve_places(&self) -> Result<bool, PublishBlocked> {
        let Some(limit) = self.length_limit() else { return Ok(false) };
        let mut lengths = self.cx.broker.queue_lengths.lock();
        self.check_lengths_in(&lengths, limit)?;
        for queue in self.acknowledging_queues() {
            lengths.reserve(queue.id);
        }
        Ok(true)
    }

    /// Makes the message count for its queues at once. Other publishers may have waited for the same sizes.
    pub fn anticipate_sizes(&self) {
        if self.wait == WaitPolicy::NotForSizes && self.has_persistent_copies() {
            self.cx.broker.storage.anticipate(self.recipients.persistent(), self.copy_bytes());
        }
    }

    fn check_lengths_in(&self, lengths: &QueueLengths, limit: u64) -> Result<(), PublishBlocked> {
        let rooms = self.acknowledging_queues().map(|queue| (lengths.room(queue.id, limit), queue));
        match rooms.max_by_key(|&(room, _)| room) {
            Some((QueueRoom::Full, queue)) if self.wait != WaitPolicy::Will => {
                Err(PublishBlocked::full_queue(Quota::Queue(limit), queue, lengths.name_of(queue.id)))
            }
            Some((QueueRoom::Unsure, _))
                if matches!(self.wait, WaitPolicy::Any | WaitPolicy::NotForSizes) =>
            {
                Err(PublishBlocked::LengthUnknown)
            }
            _ => Ok(()),
        }
    }

    fn length_limit(&self) -> Option<u64> {
        self.cx.plan.reject_limit().filter(|_| self.message.envelope.qos.needs_ack())
    }

    /// The recipients that subscribe at QoS 1 or 2.
    fn acknowledging_queues(&self) -> impl Iterator<Item = QueueHandle> {
        self.recipients
            .copies()
            .filter(|recipient| recipient.options.qos.needs_ack())
            .map(|recipient| recipient.to)
    }

    /// Only a persistent queue has its publishers refused. Any other is disconnected when it has no room.
    #[inline]
    fn has_persistent_copies(&self) -> bool {
        self.recipients.need_durable(&self.message.envelope)
    }

    fn is_retained(&self) -> bool {
        self.message.envelope.retain && !self.message.payload.is_empty()
    }

    fn copy_bytes(&self) -> u64 {
        self.message.size() as u64 + STORED_OVERHEAD_BYTES
    }

    fn may_wait_for_sizes(&self) -> bool {
        self.wait == WaitPolicy::Any
            && self.cx.journal.unindexed_bytes() > 0
            && !self.cx.journal.is_overloaded()
    }
}
