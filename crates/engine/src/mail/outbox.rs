//! The messages that one shard has for each worker, itself included, with flow control between workers.
//! Those for itself are its *incoming* messages, and so are those that it has taken from its mailbox.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{DeliveryBatch, GroupMessage, KEPT_CAPACITY, Mailboxes, ShardMessage, SharedMessage};
use crate::routing::{CopySet, Recipient};
use crate::types::{Gauge, MessageCow, QueueHandle};

/// Publishers pause while another worker has batches of this weight to catch up on.
const PAUSE_AT_WEIGHT: usize = 4 << 20;
/// A worker sends a receipt each time that it has delivered this much.
const RECEIPT_AT_WEIGHT: usize = PAUSE_AT_WEIGHT / 4;

pub(crate) struct Outbox {
    worker: u8,
    /// One for each worker. This shard's own is its inbox: the work that it has yet to do.
    channels: Box<[WorkerChannel]>,
    has_undispatched: bool,
    /// How many channels are lagging.
    lagging: usize,
    /// Batches that this shard has left for itself, which newer messages must not overtake.
    own_batches: usize,
}

#[derive(Default)]
struct WorkerChannel {
    messages: VecDeque<ShardMessage>,
    /// The weight sent to that worker for which no receipt has come.
    unconfirmed: usize,
    /// The weight delivered for that worker since the last receipt.
    to_confirm: usize,
}

impl Outbox {
    pub fn new(worker: u8, workers: usize) -> Self {
        let channels = (0..workers).map(|_| WorkerChannel::default()).collect();
        Self { worker, channels, has_undispatched: false, lagging: 0, own_batches: 0 }
    }

    pub fn send(&mut self, worker: u8, message: ShardMessage) {
        self.has_undispatched |= worker != self.worker;
        self.channels[usize::from(worker)].messages.push_back(message);
    }

    pub fn send_to_self(&mut self, message: ShardMessage) {
        self.send(self.worker, message);
    }

    pub fn send_to_group(&mut self, group: QueueHandle, message: GroupMessage) {
        self.send(group.worker, ShardMessage::ToGroup(group, message));
    }

    pub fn return_to_group(&mut self, shared: SharedMessage) {
        self.send_to_group(shared.tag.group, GroupMessage::Return(shared));
    }

    /// Adds a message to the batch of each worker whose bit is set in `workers`.
    pub fn send_copies(
        &mut self,
        message: &MessageCow,
        copies: &CopySet,
        mut workers: u128,
        gauge: &Arc<Gauge>,
    ) {
        while workers != 0 {
            let worker = workers.trailing_zeros() as u8;
            workers &= workers - 1;
            self.add_to_batch(worker, message, copies.list(), Some(copies.serial()), gauge);
        }
    }

    /// Leaves a message for later, for those of these recipients that are on this worker.
    pub fn defer_copies(&mut self, message: &MessageCow, recipients: &[Recipient], gauge: &Arc<Gauge>) {
        self.add_to_batch(self.worker, message, recipients, None, gauge);
    }

    #[inline]
    fn add_to_batch(
        &mut self,
        worker: u8,
        message: &MessageCow,
        recipients: &[Recipient],
        serial: Option<u64>,
        gauge: &Arc<Gauge>,
    ) {
        let last = self.channels[usize::from(worker)].messages.back();
        if !matches!(last, Some(ShardMessage::Deliveries(batch)) if batch.sender() == self.worker) {
            self.own_batches += usize::from(worker == self.worker);
            self.send(worker, ShardMessage::Deliveries(Box::new(DeliveryBatch::new(self.worker, gauge))));
        }
        let channel = &mut self.channels[usize::from(worker)];
        if let Some(ShardMessage::Deliveries(batch)) = channel.messages.back_mut() {
            let weight = batch.push(message, recipients, serial, worker, gauge);
            if worker != self.worker {
                let unconfirmed = channel.unconfirmed + weight;
                self.set_unconfirmed(worker, unconfirmed);
            }
        }
    }

    /// Records that a batch has been delivered in full.
    pub fn finish(&mut self, batch: &DeliveryBatch) {
        if batch.sender() == self.worker {
            self.own_batches -= 1;
            return;
        }
        let channel = &mut self.channels[usize::from(batch.sender())];
        channel.to_confirm += batch.weight();
        if channel.to_confirm >= RECEIPT_AT_WEIGHT {
            let weight = std::mem::take(&mut channel.to_confirm);
            self.send(batch.sender(), ShardMessage::Receipt { from: self.worker, weight });
        }
    }

    pub fn handle_receipt(&mut self, from: u8, weight: usize) {
        // A deleted broker's shard can be made again, and then find a receipt that was meant for the old one.
        let unconfirmed = self.channels[usize::from(from)].unconfirmed.saturating_sub(weight);
        self.set_unconfirmed(from, unconfirmed);
    }

    #[inline]
    fn set_unconfirmed(&mut self, worker: u8, weight: usize) {
        let channel = &mut self.channels[usize::from(worker)];
        self.lagging -= usize::from(channel.is_lagging());
        channel.unconfirmed = weight;
        self.lagging += usize::from(channel.is_lagging());
        debug_assert_eq!(self.lagging, self.channels.iter().filter(|channel| channel.is_lagging()).count());
    }

    /// Whether publishers must wait for another worker.
    #[inline]
    pub fn is_congested(&self) -> bool {
        self.lagging > 0
    }

    #[inline]
    pub fn has_own_batches(&self) -> bool {
        self.own_batches > 0
    }

    /// Whether [`Self::receive`] has anything to give.
    #[inline]
    pub fn has_incoming(&self) -> bool {
        !self.channels[usize::from(self.worker)].messages.is_empty()
    }

    /// The next message for this shard.
    #[inline]
    pub fn take_incoming(&mut self) -> Option<ShardMessage> {
        let message = self.inbox().pop_front();
        debug_assert!(message.is_some() || self.own_batches == 0, "its own batches are in the inbox");
        message
    }

    /// Puts a batch that is partly delivered back at the front of the inbox.
    pub fn put_back(&mut self, batch: Box<DeliveryBatch>) {
        self.inbox().push_front(ShardMessage::Deliveries(batch));
    }

    #[inline]
    fn inbox(&mut self) -> &mut VecDeque<ShardMessage> {
        &mut self.channels[usize::from(self.worker)].messages
    }

    /// Frees the memory that a burst of messages has made it take.
    pub fn shrink(&mut self) {
        for channel in self.channels.iter_mut().filter(|channel| channel.messages.is_empty()) {
            channel.messages.shrink_to(KEPT_CAPACITY);
        }
    }

    /// Moves what other threads have sent to this shard into the inbox.
    #[inline]
    pub fn collect(&mut self, mailboxes: &Mailboxes) {
        mailboxes.collect(self.worker, self.inbox());
    }

    /// Hands the messages for other shards over to them.
    #[inline]
    pub fn dispatch(&mut self, mailboxes: &Mailboxes) {
        if !std::mem::take(&mut self.has_undispatched) {
            return;
        }
        for (worker, channel) in self.channels.iter_mut().enumerate() {
            if worker != usize::from(self.worker) && !channel.messages.is_empty() {
                mailboxes.deliver(worker as u8, channel.messages.drain(..));
            }
        }
    }
}

impl WorkerChannel {
    fn is_lagging(&self) -> bool {
        self.unconfirmed >= PAUSE_AT_WEIGHT
    }
}
