//! How a queue gets its messages back from the store.

use std::sync::Arc;

use super::{Body, MessageId, StoredCopy};
use crate::broker::QueueHandle;
use crate::mail::ShardMessage;
use crate::types::message::{Delivery, DeliveryOptions, Message};
use crate::{Broker, BrokerId, QueueId, Time};

pub struct ReadRequest {
    pub ask: ReadKind,
    pub(crate) broker: Arc<Broker>,
    pub(crate) from: QueueHandle,
    pub(crate) max_memory: u64,
}

pub enum ReadKind {
    /// Works on the copies within `spans` that have not been sent, oldest first, in this order.
    Tail {
        spans: IdRanges,
        /// Delete those that had expired by this time.
        sweep: Option<Time>,
        /// Delete this many.
        discard: u64,
        /// Read up to this many, stopping once they come to `bytes`.
        count: usize,
        bytes: usize,
    },
    /// Reads these copies, in order, stopping once they come to `bytes`.
    InFlight { ids: Vec<MessageId>, bytes: usize },
}

pub enum ReadResponse {
    Tail {
        fetched: Vec<Fetched>,
        expired: u64,
        discarded: u64,
        /// After a sweep: nothing left expires before this. It is in the past if the sweep was cut short.
        next_expiry: Option<Time>,
        /// Nothing was read, as the broker holds too much already.
        is_deferred: bool,
    },
    InFlight(Vec<Fetched>),
}

pub struct Fetched {
    pub message: Message,
    pub copy: StoredCopy,
}

impl Fetched {
    pub(crate) fn into_delivery(self) -> Delivery {
        let StoredCopy { qos, retain, subscription_ids: ids, .. } = self.copy;
        let terms = DeliveryOptions { qos, retain, is_logged: true, ids }.for_message(&self.message.envelope);
        Delivery { message: self.message, terms }
    }
}

impl ReadRequest {
    pub fn queue(&self) -> QueueId {
        self.from.id
    }

    pub fn broker(&self) -> BrokerId {
        self.broker.id()
    }

    /// Whether its broker may hold more. Each queue gets a copy of its own, so one stored message could
    /// otherwise fill the memory.
    pub fn has_memory(&self) -> bool {
        self.broker.memory.bytes() < self.max_memory
    }

    pub fn message(&self, body: &Body, id: MessageId) -> Message {
        body.view(id).to_message(Some(&self.broker.memory))
    }

    pub fn answer(self, reply: ReadResponse) {
        let letter = ShardMessage::ReadResponse(self.from, Box::new(reply));
        self.broker.mailboxes[usize::from(self.from.worker)].deliver(
            [letter],
            self.from.worker,
            &self.broker,
        );
    }
}

/// A set of message ids: one range for each worker that logged them.
///
/// A queue hears from each worker in the order of its ids, but the workers' streams interleave as
/// they please. So no single range could say which of the queue's copies it has heard of.
#[derive(Clone, Debug, Default)]
pub struct IdRanges(Vec<IdRange>);

#[derive(Clone, Copy, Debug)]
struct IdRange {
    /// `None` for the ids from before the server started, which are lower than all others.
    worker: Option<u8>,
    first: MessageId,
    last: MessageId,
}

impl IdRanges {
    pub(crate) fn recovered(last: MessageId) -> Self {
        Self(vec![IdRange { worker: None, first: MessageId::NONE, last }])
    }

    #[inline]
    pub fn contains(&self, id: MessageId) -> bool {
        self.0.iter().any(|span| {
            (span.first..=span.last).contains(&id) && span.worker.is_none_or(|worker| worker == id.worker())
        })
    }

    /// The lowest and the highest id, unless there is none.
    pub fn bounds(&self) -> Option<(MessageId, MessageId)> {
        let open = self.0.iter().filter(|span| span.first <= span.last).map(|span| (span.first, span.last));
        open.reduce(|(first, last), span| (first.min(span.0), last.max(span.1)))
    }

    /// Widens the span of this id's worker to take it in. Ids up to `recovered` are from before the start.
    pub(crate) fn include(&mut self, id: MessageId, recovered: MessageId) {
        match self.range_of(id, recovered) {
            Ok(span) if span.first > span.last => (span.first, span.last) = (id, id),
            Ok(span) => (span.first, span.last) = (span.first.min(id), span.last.max(id)),
            Err(worker) => self.0.push(IdRange { worker, first: id, last: id }),
        }
    }

    /// Narrows the span of this id's worker to start after it.
    pub(crate) fn pass(&mut self, id: MessageId, recovered: MessageId) {
        if let Ok(span) = self.range_of(id, recovered) {
            span.first = MessageId(id.0 + 1);
        }
    }

    fn range_of(&mut self, id: MessageId, recovered: MessageId) -> Result<&mut IdRange, Option<u8>> {
        let worker = (id > recovered).then(|| id.worker());
        self.0.iter_mut().find(|span| span.worker == worker).ok_or(worker)
    }
}
