//! How messages are read back from the store.

use std::sync::Arc;

use super::{Body, StoredCopy, Undecodable};
use crate::types::{
    BrokerId, Charge, Delivery, DeliveryOptions, Gauge, Message, MessageId, QueueHandle, QueueId,
    RetainedMessage, Time, block_bytes,
};

pub struct ReadRequest {
    pub kind: ReadKind,
    pub(super) requester: Arc<dyn Requester>,
    pub(super) queue: QueueHandle,
    /// No tail and no retained message is read while the broker holds this much memory. Resends ignore it.
    pub(super) max_memory: u64,
}

/// The broker that has made a request.
pub(crate) trait Requester: Send + Sync {
    fn broker_id(&self) -> BrokerId;

    /// Messages that are read back are charged here.
    fn memory_gauge(&self) -> &Arc<Gauge>;

    fn cached_retained(&self, wanted: &WantedRetained) -> Option<RetainedMessage>;
    fn cache_retained(&self, read: &[RetainedMessage]);
    fn receive(&self, queue: QueueHandle, response: ReadResponse);
}

pub enum ReadKind {
    /// Works on the copies within `ranges` that have not been sent, oldest first. It sweeps, then discards, then reads.
    Tail {
        ranges: IdRanges,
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
    /// Reads the retained messages that these topics have now. It is charged, as it may have to wait for long.
    Retained(Vec<WantedRetained>, Charge),
}

impl ReadKind {
    pub(crate) fn retained(wanted: Vec<WantedRetained>, gauge: &Arc<Gauge>) -> Self {
        let topics: usize = wanted.iter().map(|one| block_bytes(one.topic.len())).sum();
        let bytes = size_of::<ReadRequest>() + wanted.capacity() * size_of::<WantedRetained>() + topics;
        Self::Retained(wanted, Charge::of(bytes, gauge))
    }
}

pub struct WantedRetained {
    pub topic: Box<[u8]>,
    pub(crate) version: u64,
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
    Retained {
        /// In any order.
        found: Vec<RetainedMessage>,
        /// It has only what was cached, as the broker holds too much already.
        is_deferred: bool,
    },
}

pub struct Fetched {
    pub message: Message,
    pub copy: StoredCopy,
}

impl Fetched {
    pub(crate) fn into_delivery(self) -> Delivery {
        let StoredCopy { qos, retain, subscription_ids: ids, .. } = self.copy;
        // An import can log a copy at QoS 0.
        let granted = DeliveryOptions { qos, retain, is_logged: true, ids };
        Delivery {
            options: DeliveryOptions { is_logged: true, ..granted.for_message(&self.message.envelope) },
            message: self.message,
        }
    }
}

impl ReadRequest {
    pub fn queue(&self) -> QueueId {
        self.queue.id
    }

    pub fn broker(&self) -> BrokerId {
        self.requester.broker_id()
    }

    /// Whether its broker may hold more. Each queue gets a copy of its own, so one stored message could
    /// otherwise fill the memory.
    pub fn has_memory(&self) -> bool {
        self.requester.memory_gauge().bytes() < self.max_memory
    }

    pub fn message(&self, body: &Body, id: MessageId) -> Message {
        body.view(id).to_message(Some(self.requester.memory_gauge()))
    }

    /// Another request may have had it read since this one was made.
    pub fn cached_retained(&self, wanted: &WantedRetained) -> Option<RetainedMessage> {
        self.requester.cached_retained(wanted)
    }

    pub fn decode_retained(
        &self,
        wanted: &WantedRetained,
        body: &[u8],
    ) -> Result<RetainedMessage, Undecodable> {
        let (body, origin) = Body::decode_retained(body)?;
        Ok(RetainedMessage {
            message: self.message(&body, MessageId::NONE),
            publisher: origin.client_id.into(),
            stored_at: origin.at,
            version: wanted.version,
        })
    }

    pub fn cache_retained(&self, read: &[RetainedMessage]) {
        self.requester.cache_retained(read);
    }

    pub fn respond(self, response: ReadResponse) {
        self.requester.receive(self.queue, response);
    }
}

/// A set of message ids: one range for each worker that logged them.
///
/// A queue gets each worker's messages in the order of their ids, but those of different workers
/// interleave in any way. So no single range could describe the copies that have reached it.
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
        self.0.iter().any(|range| {
            (range.first..=range.last).contains(&id)
                && range.worker.is_none_or(|worker| worker == id.worker())
        })
    }

    /// The lowest and the highest id, unless there is none.
    pub fn bounds(&self) -> Option<(MessageId, MessageId)> {
        let open =
            self.0.iter().filter(|range| range.first <= range.last).map(|range| (range.first, range.last));
        open.reduce(|(first, last), range| (first.min(range.0), last.max(range.1)))
    }

    /// Widens the range of this id's worker to include it. Ids up to `recovered` are from before the start.
    pub(crate) fn include(&mut self, id: MessageId, recovered: MessageId) {
        let worker = (id > recovered).then(|| id.worker());
        match self.0.iter_mut().find(|range| range.worker == worker) {
            Some(range) if range.first > range.last => *range = IdRange { worker, first: id, last: id },
            Some(range) => {
                range.first = range.first.min(id);
                range.last = range.last.max(id);
            }
            None => self.0.push(IdRange { worker, first: id, last: id }),
        }
    }

    /// Narrows the range of this id's worker to start after it.
    pub(crate) fn remove_through(&mut self, id: MessageId, recovered: MessageId) {
        let worker = (id > recovered).then(|| id.worker());
        if let Some(range) = self.0.iter_mut().find(|range| range.worker == worker) {
            range.first = MessageId(id.0 + 1);
        }
    }
}
