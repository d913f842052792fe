//! MQTT 3.1, 3.1.1 and 5.0 packets to and from bytes, and the rules for topics.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.
//!
//! [`Frame::split`] finds one packet in a byte stream and [`Packet::decode`] checks it. Decoded
//! packets borrow from the input, and decoding takes time linear in its length.

mod connect;
mod describe;
mod error;
mod frame;
mod packet;
mod properties;
mod publish;
mod reason;
mod subscribe;
pub mod topic;
mod wire;

pub use connect::{ConnAck, Connect, ConnectNames, Will};
pub use describe::{Detail, describe};
pub use error::DecodeError;
pub use frame::{Frame, PacketType};
pub use packet::{Packet, Status};
pub use properties::{Kind, Properties, Property, PropertyList, Value};
pub use publish::{Ack, Publish, PublishHead};
pub use reason::ReasonCode;
pub use subscribe::{RetainHandling, SubAck, Subscribe, SubscriptionOptions, Unsubscribe};

/// The largest packet that MQTT can frame, in bytes.
pub const MAX_PACKET_BYTES: usize = wire::MAX_VARINT as usize + 5;

/// A protocol version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    V3_1 = 3,
    V3_1_1 = 4,
    V5 = 5,
}

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::V3_1 => "3.1",
            Self::V3_1_1 => "3.1.1",
            Self::V5 => "5.0",
        })
    }
}

/// A quality of service level.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum QoS {
    #[default]
    AtMostOnce = 0,
    AtLeastOnce = 1,
    ExactlyOnce = 2,
}

impl QoS {
    /// The level with this number, if there is one.
    #[inline]
    pub fn new(level: u8) -> Option<Self> {
        match level {
            0 => Some(Self::AtMostOnce),
            1 => Some(Self::AtLeastOnce),
            2 => Some(Self::ExactlyOnce),
            _ => None,
        }
    }

    /// Whether a message at this level has a packet id and counts against Receive Maximum.
    #[inline]
    pub fn needs_ack(self) -> bool {
        self != Self::AtMostOnce
    }
}
