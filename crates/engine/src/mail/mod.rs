//! How a broker's shards reach each other: letters, posted in batches.

pub(crate) mod credit;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use crate::broker::{QueueHandle, QueueId};
use crate::connection::SHARE_FROM_BYTES;
use crate::journal::ReadResponse;
use crate::routing::matcher::{Matcher, Recipient};
use crate::shared::{GroupMessage, SharedMessage};
use crate::types::memory::{Charge, Gauge};
use crate::types::message::{Envelope, Layout, Message, MessageCow};
use crate::{Broker, ConnectionId, DisconnectReason};

/// Publishers pause while another worker has this much of their work to catch up on.
const PAUSE_AT_WEIGHT: usize = 4 << 20;
/// A worker confirms its progress each time it has done this much.
const RECEIPT_AT_WEIGHT: usize = PAUSE_AT_WEIGHT / 4;
/// What one copy weighs, besides the message's bytes.
const COPY_WEIGHT: usize = 32;
/// From this many recipients, going from one to the next is most of the cost of a copy. So a run of such
/// messages on one topic goes to each recipient whole, while its session is in the cache.
pub(crate) const WIDE_RECIPIENTS: usize = 64;
/// The most messages in such a run.
const RUN_MESSAGES: usize = 32;

/// An empty list of letters keeps room for this many.
const KEPT_LETTERS: usize = 2048;

/// A piece of work for a shard, from another or from itself. A shard does them in order.
pub(crate) enum ShardMessage {
    Deliveries(Box<Batch>),
    Receipt {
        from: u8,
        weight: usize,
    },
    ToGroup(QueueHandle, GroupMessage),
    SharedMessage(QueueHandle, SharedMessage),
    /// From the store, to a session or group.
    ReadResponse(QueueHandle, Box<ReadResponse>),
    /// Have publishers log for this session or group.
    Spill(QueueHandle),
    /// Disconnect this session, unless it has become persistent.
    Evict(QueueHandle, Box<DisconnectReason>),
    /// Carry on with the input that this connection has stored.
    Consume(ConnectionId),
    /// Carry on sending what waits for this session.
    Pump(u32, QueueId),
}

/// Where letters wait for one shard.
#[derive(Default)]
pub(crate) struct Mailbox {
    letters: Mutex<VecDeque<ShardMessage>>,
    /// Lets the owner look for mail without taking the lock.
    flagged: AtomicBool,
}

impl Mailbox {
    /// Adds letters, and wakes the worker unless it has been woken for earlier ones.
    pub fn deliver(&self, new: impl IntoIterator<Item = ShardMessage>, worker: u8, broker: &Broker) {
        let mut letters = self.letters.lock();
        letters.extend(new);
        let was_flagged = self.flagged.swap(true, Ordering::Release);
        drop(letters);
        if !was_flagged {
            broker.host.wake(worker.into(), broker.id());
        }
    }
}

/// One shard's end of the mail.
pub(crate) struct Outbox {
    worker: u8,
    /// One for each worker. This shard's own holds the work that it has yet to do.
    lanes: Box<[Lane]>,
    unposted: bool,
    /// Lanes with too much unconfirmed.
    lagging: usize,
    /// Batches that this shard has left for itself, which newer messages must not overtake.
    own_batches: usize,
}

#[derive(Default)]
struct Lane {
    letters: VecDeque<ShardMessage>,
    /// Sent that way and not yet confirmed.
    unconfirmed: usize,
    /// Received from there, done, and not yet confirmed.
    to_confirm: usize,
}

impl Outbox {
    pub fn new(worker: u8, workers: usize) -> Self {
        let lanes = (0..workers).map(|_| Lane::default()).collect();
        Self { worker, lanes, unposted: false, lagging: 0, own_batches: 0 }
    }

    pub fn send(&mut self, worker: u8, letter: ShardMessage) {
        self.unposted |= worker != self.worker;
        self.lanes[usize::from(worker)].letters.push_back(letter);
    }

    pub fn send_to_self(&mut self, letter: ShardMessage) {
        self.send(self.worker, letter);
    }

    pub fn send_to_group(&mut self, group: QueueHandle, letter: GroupMessage) {
        self.send(group.worker, ShardMessage::ToGroup(group, letter));
    }

    /// Adds the message to the batch for each worker with recipients, this one only if `to_self`.
    pub fn send_copies(&mut self, draft: &MessageCow, matcher: &Matcher, to_self: bool, gauge: &Arc<Gauge>) {
        let mut workers = matcher.workers & !(u128::from(!to_self) << self.worker);
        while workers != 0 {
            let worker = workers.trailing_zeros() as u8;
            workers &= workers - 1;
            self.add_to_batch(worker, draft, &matcher.recipients, matcher.serial, gauge);
        }
    }

    /// Leaves a message for later, for those of these recipients that are on this worker.
    pub fn defer_copies(&mut self, draft: &MessageCow, recipients: &[Recipient], gauge: &Arc<Gauge>) {
        self.add_to_batch(self.worker, draft, recipients, 0, gauge);
    }

    /// `serial` is that of the match that has given just these recipients, or else 0.
    #[inline]
    fn add_to_batch(
        &mut self,
        worker: u8,
        draft: &MessageCow,
        recipients: &[Recipient],
        serial: u64,
        gauge: &Arc<Gauge>,
    ) {
        let last = self.lanes[usize::from(worker)].letters.back();
        if !matches!(last, Some(ShardMessage::Deliveries(batch)) if batch.from == self.worker) {
            self.own_batches += usize::from(worker == self.worker);
            self.send(worker, ShardMessage::Deliveries(Box::new(Batch::new(self.worker, gauge))));
        }
        let lane = &mut self.lanes[usize::from(worker)];
        if let Some(ShardMessage::Deliveries(batch)) = lane.letters.back_mut() {
            let weight = batch.push(draft, recipients, serial, worker, gauge);
            if worker != self.worker {
                self.lagging -= usize::from(lane.is_lagging());
                lane.unconfirmed += weight;
                self.lagging += usize::from(lane.is_lagging());
            }
        }
    }

    /// Notes that a batch has been delivered in full.
    pub fn finish(&mut self, batch: &Batch) {
        if batch.from == self.worker {
            self.own_batches -= 1;
            return;
        }
        let lane = &mut self.lanes[usize::from(batch.from)];
        lane.to_confirm += batch.weight;
        if lane.to_confirm >= RECEIPT_AT_WEIGHT {
            let weight = std::mem::take(&mut lane.to_confirm);
            self.send(batch.from, ShardMessage::Receipt { from: self.worker, weight });
        }
    }

    pub fn handle_receipt(&mut self, from: u8, weight: usize) {
        let lane = &mut self.lanes[usize::from(from)];
        self.lagging -= usize::from(lane.is_lagging());
        // A deleted broker's shard can be made anew, and find a receipt that was meant for the old one.
        lane.unconfirmed = lane.unconfirmed.saturating_sub(weight);
        self.lagging += usize::from(lane.is_lagging());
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

    /// The letters that this shard has yet to act on.
    #[inline]
    pub fn inbox(&mut self) -> &mut VecDeque<ShardMessage> {
        &mut self.lanes[usize::from(self.worker)].letters
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.lanes[usize::from(self.worker)].letters.is_empty()
    }

    /// Gives back what a burst of letters has made it take.
    pub fn shrink(&mut self) {
        for lane in self.lanes.iter_mut().filter(|lane| lane.letters.is_empty()) {
            lane.letters.shrink_to(KEPT_LETTERS);
        }
    }

    /// Moves what other shards have posted into the inbox.
    #[inline]
    pub fn collect(&mut self, broker: &Broker) {
        let mailbox = &broker.mailboxes[usize::from(self.worker)];
        if mailbox.flagged.load(Ordering::Acquire) {
            let mut letters = mailbox.letters.lock();
            mailbox.flagged.store(false, Ordering::Relaxed);
            self.inbox().append(&mut letters);
            letters.shrink_to(KEPT_LETTERS);
        }
    }

    /// Hands the letters for other shards over to them.
    #[inline]
    pub fn dispatch(&mut self, broker: &Broker) {
        if !std::mem::take(&mut self.unposted) {
            return;
        }
        for (worker, (lane, mailbox)) in self.lanes.iter_mut().zip(&broker.mailboxes).enumerate() {
            if worker != usize::from(self.worker) && !lane.letters.is_empty() {
                mailbox.deliver(lane.letters.drain(..), worker as u8, broker);
            }
        }
    }
}

impl Lane {
    fn is_lagging(&self) -> bool {
        self.unconfirmed >= PAUSE_AT_WEIGHT
    }
}

/// Messages with their recipients on one worker, packed so that most need no allocation.
pub(crate) struct Batch {
    from: u8,
    bodies: Vec<u8>,
    parcels: Vec<BatchItem>,
    recipients: Vec<Recipient>,
    /// The match that the last parcel's recipients came from.
    last_match: u64,
    weight: usize,
    /// How far delivery has got: whole parcels, whole recipients of the next, and messages of its run.
    done: (usize, usize, usize),
    charge: Charge,
}

struct BatchItem {
    body: Body,
    recipients: Range<usize>,
}

enum Body {
    Packed(Envelope, Layout, Range<usize>),
    /// One large message, or a run of small ones for many recipients.
    Shared(Vec<Message>),
}

impl Batch {
    fn new(from: u8, gauge: &Arc<Gauge>) -> Self {
        Self {
            from,
            bodies: Vec::new(),
            parcels: Vec::new(),
            recipients: Vec::new(),
            last_match: 0,
            weight: 0,
            done: (0, 0, 0),
            charge: Charge::new(gauge),
        }
    }

    /// Adds a message for its recipients on `worker`, and returns its weight.
    fn push(
        &mut self,
        draft: &MessageCow,
        all: &[Recipient],
        serial: u64,
        worker: u8,
        gauge: &Arc<Gauge>,
    ) -> usize {
        // Some recipients may have had the last parcel already.
        let is_begun = self.done != (0, 0, 0);
        let is_same_match = std::mem::replace(&mut self.last_match, serial) == serial && serial != 0;
        let last = self.parcels.last_mut().filter(|_| is_same_match);
        let recipients = last.as_ref().map(|last| last.recipients.clone()).unwrap_or_else(|| {
            let start = self.recipients.len();
            self.recipients.extend(all.iter().filter(|r| r.to.worker == worker).cloned());
            start..self.recipients.len()
        });
        let (start, size) = (self.bodies.len(), draft.view.size());
        let weight = size + recipients.len() * COPY_WEIGHT;
        self.weight += weight;
        let is_small = size < SHARE_FROM_BYTES;
        if is_small && recipients.len() < WIDE_RECIPIENTS {
            let body =
                Body::Packed(draft.view.envelope, draft.view.pack(&mut self.bodies), start..start + size);
            self.parcels.push(BatchItem { body, recipients });
        } else if let Some(BatchItem { body: Body::Shared(run), .. }) = last
            && is_small
            && run.len() < RUN_MESSAGES
            && !is_begun
        {
            run.push(draft.owned(gauge).clone());
        } else {
            self.parcels.push(BatchItem { body: Body::Shared(vec![draft.owned(gauge).clone()]), recipients });
        }
        let lists = self.parcels.capacity() * size_of::<BatchItem>()
            + self.recipients.capacity() * size_of::<Recipient>();
        self.charge.set(self.bodies.capacity() + lists);
        weight
    }

    /// Passes copies to `deliver` until it returns `false`, and says whether none is left.
    pub fn deliver(&mut self, mut deliver: impl FnMut(&MessageCow, &Recipient) -> bool) -> bool {
        while let Some(parcel) = self.parcels.get(self.done.0) {
            let (one, run): (MessageCow, Vec<MessageCow>);
            let drafts = match &parcel.body {
                Body::Packed(envelope, layout, at) => {
                    one = MessageCow::new(layout.unpack(*envelope, &self.bodies[at.clone()]));
                    std::slice::from_ref(&one)
                }
                Body::Shared(messages) => {
                    run = messages.iter().map(MessageCow::of).collect();
                    &run
                }
            };
            for recipient in &self.recipients[parcel.recipients.clone()][self.done.1..] {
                for draft in &drafts[self.done.2..] {
                    self.done.2 += 1;
                    if !deliver(draft, recipient) {
                        return false;
                    }
                }
                self.done = (self.done.0, self.done.1 + 1, 0);
            }
            self.done = (self.done.0 + 1, 0, 0);
        }
        true
    }
}
