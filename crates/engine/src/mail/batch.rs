//! Published messages on their way to the recipients on one worker.

use std::ops::Range;
use std::sync::Arc;

use crate::routing::Recipient;
use crate::types::{Charge, Envelope, Gauge, Layout, Message, MessageCow, Progress, SHARE_FROM_BYTES};

/// From this many recipients, the cache miss for each session is most of the cost of a copy. So a run of such
/// messages on one topic goes to each recipient whole, while its session is in the cache.
pub(crate) const WIDE_RECIPIENTS: usize = 64;
/// The most messages in such a run.
const RUN_MESSAGES: usize = 32;
/// What one copy adds to a batch's weight, besides the message's bytes.
const COPY_WEIGHT: usize = 32;

/// Messages with their recipients, packed so that most need no allocation.
pub(crate) struct DeliveryBatch {
    sender: u8,
    /// The bytes of the [`Payload::Packed`] items.
    bodies: Vec<u8>,
    items: Vec<BatchItem>,
    recipients: Vec<Recipient>,
    /// The [`CopySet::serial`] of the last item's recipients. A message with the same shares their list.
    last_serial: Option<u64>,
    weight: usize,
    next: Position,
    charge: Charge,
}

struct BatchItem {
    payload: Payload,
    recipients: Range<usize>,
}

enum Payload {
    Packed(Envelope, Layout, Range<usize>),
    /// One large message, or a run of small ones for many recipients.
    Owned(Vec<Message>),
}

/// The next copy to deliver.
#[derive(Default, PartialEq)]
struct Position {
    item: usize,
    recipient: usize,
    message: usize,
}

impl DeliveryBatch {
    pub(super) fn new(sender: u8, gauge: &Arc<Gauge>) -> Self {
        Self {
            sender,
            bodies: Vec::new(),
            items: Vec::new(),
            recipients: Vec::new(),
            last_serial: None,
            weight: 0,
            next: Position::default(),
            charge: Charge::new(gauge),
        }
    }

    /// The worker that made it.
    pub(super) fn sender(&self) -> u8 {
        self.sender
    }

    /// A measure of the work of delivering it, in bytes.
    pub(super) fn weight(&self) -> usize {
        self.weight
    }

    /// Adds a message for those of its recipients that are on `worker`, and returns the weight that this adds.
    /// `serial` is given if `all` is a whole result of a search.
    pub(super) fn push(
        &mut self,
        message: &MessageCow,
        all: &[Recipient],
        serial: Option<u64>,
        worker: u8,
        gauge: &Arc<Gauge>,
    ) -> usize {
        let has_same_recipients = serial.is_some() && serial == self.last_serial;
        self.last_serial = serial;
        let last = self.items.last_mut().filter(|_| has_same_recipients);
        let recipients = match &last {
            Some(last) => last.recipients.clone(),
            None => {
                let start = self.recipients.len();
                self.recipients.extend(all.iter().filter(|recipient| recipient.to.worker == worker).cloned());
                start..self.recipients.len()
            }
        };
        let size = message.view.size();
        let weight = size + recipients.len() * COPY_WEIGHT;
        self.weight += weight;
        let is_small = size < SHARE_FROM_BYTES;
        // Once delivery has begun, some recipients may have had the last run already.
        let has_begun = self.next != Position::default();
        if is_small && recipients.len() < WIDE_RECIPIENTS {
            let start = self.bodies.len();
            let layout = message.view.pack(&mut self.bodies);
            let payload = Payload::Packed(message.view.envelope, layout, start..start + size);
            self.items.push(BatchItem { payload, recipients });
        } else if let Some(BatchItem { payload: Payload::Owned(run), .. }) = last
            && is_small
            && run.len() < RUN_MESSAGES
            && !has_begun
        {
            run.push(message.to_owned(gauge).clone());
        } else {
            let payload = Payload::Owned(vec![message.to_owned(gauge).clone()]);
            self.items.push(BatchItem { payload, recipients });
        }
        let lists = self.items.capacity() * size_of::<BatchItem>()
            + self.recipients.capacity() * size_of::<Recipient>();
        self.charge.set(self.bodies.capacity() + lists);
        weight
    }

    /// Passes each copy to `deliver`, and stops early if that returns `false`.
    pub fn deliver(&mut self, mut deliver: impl FnMut(&MessageCow, &Recipient) -> bool) -> Progress {
        while let Some(item) = self.items.get(self.next.item) {
            let single: MessageCow;
            let run: Vec<MessageCow>;
            let messages = match &item.payload {
                Payload::Packed(envelope, layout, range) => {
                    single = MessageCow::borrowed(layout.unpack(*envelope, &self.bodies[range.clone()]));
                    std::slice::from_ref(&single)
                }
                Payload::Owned(messages) => {
                    run = messages.iter().map(MessageCow::from_owned).collect();
                    &run
                }
            };
            for recipient in &self.recipients[item.recipients.clone()][self.next.recipient..] {
                for message in &messages[self.next.message..] {
                    self.next.message += 1;
                    if !deliver(message, recipient) {
                        return Progress::Unfinished;
                    }
                }
                self.next.recipient += 1;
                self.next.message = 0;
            }
            self.next = Position { item: self.next.item + 1, recipient: 0, message: 0 };
        }
        Progress::Done
    }
}
