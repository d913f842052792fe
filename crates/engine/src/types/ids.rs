//! The ids of brokers, queues, credentials, messages and connections.

use serde::{Deserialize, Serialize};

/// The most worker threads in one server.
pub const MAX_WORKERS: usize = 128;
pub const MAX_CLIENT_ID_BYTES: usize = 1024;
/// A connector's client id is this and its name.
pub const CONNECTOR_PREFIX: &str = "$connector/";

/// Identifies a broker. It is never used again, unlike the broker's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BrokerId(pub u64);

impl BrokerId {
    /// The broker `default`.
    pub const DEFAULT: Self = Self(1);
}

/// Identifies a *queue*: a session or a shared group. It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QueueId(pub u64);

impl QueueId {
    pub const NONE: Self = Self(0);
}

/// Where a session or shared group lives. Slots are reused, so a look-up also compares the id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueueHandle {
    pub id: QueueId,
    pub slot: u32,
    pub worker: u8,
    pub is_group: bool,
}

/// Identifies the credential or the authenticator that admitted a client, or a connector. It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CredentialId(pub u64);

impl CredentialId {
    pub const ANONYMOUS: Self = Self(0);
}

/// Identifies a logged message. Ids only go up, and a queue's order is that of its ids.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MessageId(pub u64);

impl MessageId {
    /// Stands for a message that is not in the log.
    pub const NONE: Self = Self(0);

    /// The worker that logged it, if that was since the server started.
    pub(crate) fn worker(self) -> u8 {
        (self.0 % MAX_WORKERS as u64) as u8
    }
}

/// The number by which the worker knows a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token(pub u32);

/// Identifies a connection to its shard, from [`crate::Shard::attach`] until [`crate::Event::Close`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectionId {
    /// The slot of its session.
    pub(crate) slot: u32,
    pub(crate) token: Token,
}
