//! The services that a shard lends to its sessions and groups.

use std::collections::VecDeque;
use std::sync::Arc;

use weirmq_codec::{PropertyList, QoS};

use crate::broker::Broker;
use crate::journal::{Growth, JournalWriter};
use crate::mail::Outbox;
use crate::observe::{Accounting, DropReason, QueueLabel};
use crate::policy::ActivePlan;
use crate::types::{
    ByQoS, ConnectionId, Delivery, Event, Memory, MessageId, Quota, Time, Timers, WorkBudget,
};

/// Bundles the parts, each of which keeps its own state private. A function that needs only one part takes that.
pub(crate) struct Context {
    pub broker: Arc<Broker>,
    pub worker: u8,
    /// The time that was passed to the present call.
    pub now: Time,
    pub plan: ActivePlan,
    pub budget: WorkBudget,
    pub accounting: Accounting,
    pub effects: Effects,
    pub journal: JournalWriter,
    pub outbox: Outbox,
    pub timers: Timers,
    pub queue_memory: QueueMemory,
}

impl Context {
    pub fn new(broker: Arc<Broker>, worker: u8) -> Self {
        let partition = broker.partition();
        let plan = broker.policy.read().plan.clone();
        Self {
            worker,
            now: Time(0),
            plan: ActivePlan::new(plan),
            budget: WorkBudget::new(0),
            accounting: Accounting::default(),
            effects: Effects::default(),
            journal: JournalWriter::new(
                Arc::clone(&partition.journal),
                Arc::clone(&broker.storage),
                Arc::<Broker>::clone(&broker),
                worker,
            ),
            outbox: Outbox::new(worker, partition.workers()),
            timers: Timers::default(),
            queue_memory: QueueMemory::default(),
            broker,
        }
    }

    /// The memory of the whole server.
    #[inline]
    pub fn server_memory(&self) -> &Memory {
        &self.broker.partition().memory
    }

    #[inline]
    pub fn new_message_id(&self) -> MessageId {
        self.broker.partition().new_message_id(self.worker)
    }

    pub fn check_traffic(&self) -> Result<(), Quota> {
        let used = self.broker.month_bytes() + self.accounting.unreported_bytes();
        if used < self.plan.monthly_traffic { Ok(()) } else { Err(Quota::Traffic(self.plan.monthly_traffic)) }
    }

    /// Whether the plan and the disk have room for another copy in the log.
    pub fn may_log_more(&self) -> bool {
        self.broker.storage.bytes() < self.plan.max_storage
            && !self.journal.is_behind()
            && self.journal.has_room_for(0, Growth::New)
    }

    /// The bytes of messages that one queue may hold.
    #[inline]
    pub fn queue_share(&self) -> u64 {
        self.plan.queue_share(self.journal.disk_capacity())
    }

    #[inline]
    pub fn persistent_queue_limit(&self) -> u64 {
        self.plan.persistent_queue_limit(self.journal.disk_capacity(), self.storage_left())
    }

    /// The bytes that still fit, both in the plan and on the disk.
    pub fn storage_left(&self) -> u64 {
        self.plan.max_storage.saturating_sub(self.broker.storage.bytes()).min(self.journal.room(Growth::New))
    }

    /// Publishes this shard's latest counters to the broker.
    pub fn report_totals(&mut self) {
        self.broker.report(self.worker, &mut self.accounting, self.now);
    }

    /// Counts a copy as dropped, and deletes it from the log if it is there.
    pub fn drop_copy(&mut self, queue: QueueLabel, delivery: &Delivery, reason: DropReason) {
        self.journal.log_done(queue.handle.id, delivery.logged_id());
        self.accounting.count_dropped(queue, Some(delivery.message.view().topic), reason, 1);
    }
}

/// What the worker has yet to do for this shard's connections.
#[derive(Default)]
pub(crate) struct Effects {
    events: VecDeque<Event>,
    /// Connections with output to write at the end of the round.
    dirty: VecDeque<ConnectionId>,
    /// The bytes of PUBLISH packets that have been encoded since [`Self::begin_flush`].
    unflushed_bytes: usize,
    /// How many connections those are for.
    recipients: usize,
    /// Scratch space for the properties of the PUBLISH that is being encoded.
    properties: PropertyList,
}

impl Effects {
    pub fn push_event(&mut self, event: Event) {
        self.events.push_back(event);
    }

    #[inline]
    pub fn pop_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    #[inline]
    pub fn push_dirty(&mut self, connection: ConnectionId) {
        self.dirty.push_back(connection);
    }

    #[inline]
    pub fn pop_dirty(&mut self) -> Option<ConnectionId> {
        self.dirty.pop_front()
    }

    pub fn dirty_count(&self) -> usize {
        self.dirty.len()
    }

    #[inline]
    pub fn add_unflushed(&mut self, bytes: usize) {
        self.unflushed_bytes += bytes;
    }

    pub fn unflushed_bytes(&self) -> usize {
        self.unflushed_bytes
    }

    #[inline]
    pub fn add_recipients(&mut self, count: usize) {
        self.recipients += count;
    }

    pub fn recipients(&self) -> usize {
        self.recipients
    }

    pub fn begin_flush(&mut self) {
        self.unflushed_bytes = 0;
        self.recipients = 0;
    }

    /// An empty list, whose memory is used again for each packet.
    #[inline]
    pub fn scratch_properties(&mut self) -> &mut PropertyList {
        self.properties.clear();
        &mut self.properties
    }
}

/// The bytes of messages that all queues of a shard hold in memory.
#[derive(Default)]
pub(crate) struct QueueMemory(ByQoS<usize>);

impl QueueMemory {
    /// QoS 1 and 2 are counted together.
    #[inline]
    pub fn bytes(&self, qos: QoS) -> usize {
        self.0[qos]
    }

    pub fn total_bytes(&self) -> usize {
        self.0.both().iter().sum()
    }

    #[inline]
    pub fn add(&mut self, delivery: &Delivery) {
        self.0[delivery.options.qos] += delivery.memory();
    }

    #[inline]
    pub fn remove(&mut self, delivery: &Delivery) {
        self.0[delivery.options.qos] -= delivery.memory();
    }
}
