//! The values that every other module uses.

mod budget;
mod by_qos;
mod compact_map;
mod disconnect;
mod event;
mod exchange;
mod handshake;
mod ids;
mod lazy_box;
mod memory;
mod message;
mod output;
mod provenance;
mod quota;
mod refusal;
mod rejection;
#[cfg(test)]
pub mod testing;
mod time;
mod timers;

pub use self::budget::Progress;
pub(crate) use self::budget::{WORK_PER_CALL, WorkBudget};
pub(crate) use self::by_qos::ByQoS;
pub use self::compact_map::CompactMap;
pub use self::disconnect::{DenyReason, DisconnectReason};
pub(crate) use self::event::ShardWaker;
pub use self::event::{Event, Reauthentication};
pub use self::exchange::{Flight, Stage};
pub use self::handshake::HandshakeFailure;
pub use self::ids::CONNECTOR_PREFIX;
pub(crate) use self::ids::QueueHandle;
pub use self::ids::{
    BrokerId, ConnectionId, CredentialId, MAX_CLIENT_ID_BYTES, MAX_WORKERS, MessageId, QueueId, Token,
};
pub use self::lazy_box::{Empty, LazyBox};
pub(crate) use self::memory::tree_bytes;
pub use self::memory::{Charge, Gauge, Memory, block_bytes, table_bytes};
pub(crate) use self::message::{
    Delivery, DeliveryOptions, Envelope, Layout, MessageCow, MessageRef, SHARE_FROM_BYTES,
};
pub use self::message::{Message, RetainedMessage, SubscriptionIds};
pub use self::output::{Output, Sendable};
pub(crate) use self::output::{borrow_buffer, return_buffer};
pub use self::provenance::Provenance;
pub use self::quota::Quota;
pub use self::refusal::{Busy, Refusal};
pub use self::rejection::{Rejection, RejectionCause};
pub use self::time::WallClock;
pub use self::time::{Clock, Time};
pub(crate) use self::timers::{TimerHandle, TimerKey, Timers};
