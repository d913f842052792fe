//! How a queue gets its messages back from the store.

use std::sync::Arc;

use super::{Body, MessageId, StoredCopy};
use crate::broker::Address;
use crate::mail::Letter;
use crate::types::message::{Delivery, Message, Terms};
use crate::{Broker, BrokerId, QueueId, Time};

pub struct Request {
    pub ask: Ask,
    pub(crate) broker: Arc<Broker>,
    pub(crate) from: Address,
    pub(crate) max_memory: u64,
}

pub enum Ask {
    /// Works on the copies within `spans` that have not been sent, oldest first, in this order.
    Tail {
        spans: Spans,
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

pub enum Reply {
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
        let terms = Terms { qos, retain, is_logged: true, ids }.for_message(&self.message.envelope);
        Delivery { message: self.message, terms }
    }
}

impl Request {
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

    pub fn answer(self, reply: Reply) {
        let letter = Letter::Reply(self.from, Box::new(reply));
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
pub struct Spans(Vec<Span>);

#[derive(Clone, Copy, Debug)]
struct Span {
    /// `None` for the ids from before the server started, which are lower than all others.
    worker: Option<u8>,
    first: MessageId,
    last: MessageId,
}

impl Spans {
    pub(crate) fn recovered(last: MessageId) -> Self {
        Self(vec![Span { worker: None, first: MessageId::NONE, last }])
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
        match self.span_of(id, recovered) {
            Ok(span) if span.first > span.last => (span.first, span.last) = (id, id),
            Ok(span) => (span.first, span.last) = (span.first.min(id), span.last.max(id)),
            Err(worker) => self.0.push(Span { worker, first: id, last: id }),
        }
    }

    /// Narrows the span of this id's worker to start after it.
    pub(crate) fn pass(&mut self, id: MessageId, recovered: MessageId) {
        if let Ok(span) = self.span_of(id, recovered) {
            span.first = MessageId(id.0 + 1);
        }
    }

    fn span_of(&mut self, id: MessageId, recovered: MessageId) -> Result<&mut Span, Option<u8>> {
        let worker = (id > recovered).then(|| id.worker());
        self.0.iter_mut().find(|span| span.worker == worker).ok_or(worker)
    }
}
