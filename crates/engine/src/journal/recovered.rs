//! What the store finds in the log at a start, for [`crate::Recovery`].

use crate::types::{Flight, MessageId, QueueId, Time};

pub struct StateRecord {
    pub key: Box<[u8]>,
    pub value: Box<[u8]>,
}

pub struct RecoveredQueue {
    pub id: QueueId,
    pub records: Vec<StateRecord>,
    /// In the order of their ids.
    pub in_flight: Vec<(MessageId, Flight)>,
    /// Copies that have not been sent. They stay in the store.
    pub waiting: u64,
    /// The bytes of the copies that wait.
    pub bytes: u64,
    /// No copy that waits expires before this.
    pub next_expiry: Time,
}
