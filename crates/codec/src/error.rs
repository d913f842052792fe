//! Decoding errors, and their reason codes.

use crate::{
    Property, ReasonCode,
    topic::{DisallowedCharacter, TopicError},
};

/// Why bytes are not a legal packet. The text is fit for a reason string.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("malformed packet: {0}")]
    Malformed(&'static str),
    #[error("protocol error: {0}")]
    Protocol(&'static str),
    #[error("malformed packet: {0} is not allowed in this packet")]
    MisplacedProperty(Property),
    #[error("protocol error: {0} appears twice")]
    RepeatedProperty(Property),
    #[error("protocol error: {0} cannot be {1}")]
    PropertyValue(Property, u32),
    #[error("malformed packet: {0} holds {1}")]
    PropertyCharacter(Property, DisallowedCharacter),
    #[error("invalid topic name: {0}")]
    Topic(TopicError),
    #[error("the protocol name is not MQTT")]
    ProtocolName,
    #[error(
        "protocol level {0} is not supported; use 3 with the protocol name MQIsdp, or 4 (3.1.1) or 5 with MQTT"
    )]
    ProtocolLevel(u8),
    #[error("a packet of {bytes} bytes is over the limit of {limit} (max_packet_size)")]
    TooLarge { bytes: u32, limit: u32 },
}

impl DecodeError {
    /// The MQTT 5.0 code for the CONNACK or DISCONNECT that reports this error.
    pub fn reason_code(self) -> ReasonCode {
        match self {
            Self::Malformed(_) | Self::MisplacedProperty(_) | Self::PropertyCharacter(..) => {
                ReasonCode::MALFORMED_PACKET
            }
            Self::PropertyValue(Property::TopicAlias, _) => ReasonCode::TOPIC_ALIAS_INVALID,
            Self::Protocol(_) | Self::RepeatedProperty(_) | Self::PropertyValue(..) => {
                ReasonCode::PROTOCOL_ERROR
            }
            Self::Topic(_) => ReasonCode::TOPIC_NAME_INVALID,
            Self::ProtocolName | Self::ProtocolLevel(_) => ReasonCode::UNSUPPORTED_PROTOCOL_VERSION,
            Self::TooLarge { .. } => ReasonCode::PACKET_TOO_LARGE,
        }
    }
}
