//! What the store finds in the log at a start, for [`crate::Shard::restore`].

use super::{Flight, MessageId};
use crate::{QueueId, Time};

#[derive(Default)]
pub struct SavedBroker {
    pub facts: Vec<Fact>,
    pub queues: Vec<SavedQueue>,
}

pub struct Fact {
    pub key: Box<[u8]>,
    pub value: Box<[u8]>,
}

pub struct SavedQueue {
    pub id: QueueId,
    pub facts: Vec<Fact>,
    /// In the order of their ids.
    pub in_flight: Vec<(MessageId, Flight)>,
    /// Copies that have not been sent. They stay in the store.
    pub waiting: u64,
    /// None of those expires before this.
    pub next_expiry: Time,
}
