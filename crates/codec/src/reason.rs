//! MQTT 5.0 reason codes, and the packets that may carry each.

use crate::{DecodeError, PacketType};

/// A reason code. It displays as number and name: `0x87 Not authorized`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReasonCode(pub u8);

macro_rules! reason_codes {
    ($($constant:ident = $code:literal, $name:literal, $($packet:ident)|+;)+) => {
        impl ReasonCode {
            $(pub const $constant: Self = Self($code);)+

            /// The specification's name for this code.
            pub fn name(self) -> &'static str {
                match self.0 {
                    $($code => $name,)+
                    _ => "Unknown",
                }
            }

            /// Whether the specification lists this code for the packet type.
            pub fn is_allowed_in(self, packet: PacketType) -> bool {
                match self.0 {
                    $($code => matches!(packet, $(PacketType::$packet)|+),)+
                    _ => false,
                }
            }
        }
    };
}

reason_codes! {
    SUCCESS = 0x00, "Success",
        ConnAck | PubAck | PubRec | PubRel | PubComp | SubAck | UnsubAck | Disconnect | Auth;
    GRANTED_QOS_1 = 0x01, "Granted QoS 1", SubAck;
    GRANTED_QOS_2 = 0x02, "Granted QoS 2", SubAck;
    DISCONNECT_WITH_WILL = 0x04, "Disconnect with Will Message", Disconnect;
    NO_MATCHING_SUBSCRIBERS = 0x10, "No matching subscribers", PubAck | PubRec;
    NO_SUBSCRIPTION_EXISTED = 0x11, "No subscription existed", UnsubAck;
    CONTINUE_AUTHENTICATION = 0x18, "Continue authentication", Auth;
    REAUTHENTICATE = 0x19, "Re-authenticate", Auth;
    UNSPECIFIED_ERROR = 0x80, "Unspecified error", ConnAck | PubAck | PubRec | SubAck | UnsubAck | Disconnect;
    MALFORMED_PACKET = 0x81, "Malformed Packet", ConnAck | Disconnect;
    PROTOCOL_ERROR = 0x82, "Protocol Error", ConnAck | Disconnect;
    IMPLEMENTATION_SPECIFIC = 0x83, "Implementation specific error",
        ConnAck | PubAck | PubRec | SubAck | UnsubAck | Disconnect;
    UNSUPPORTED_PROTOCOL_VERSION = 0x84, "Unsupported Protocol Version", ConnAck;
    CLIENT_ID_NOT_VALID = 0x85, "Client Identifier not valid", ConnAck;
    BAD_USER_NAME_OR_PASSWORD = 0x86, "Bad User Name or Password", ConnAck;
    NOT_AUTHORIZED = 0x87, "Not authorized", ConnAck | PubAck | PubRec | SubAck | UnsubAck | Disconnect;
    SERVER_UNAVAILABLE = 0x88, "Server unavailable", ConnAck;
    SERVER_BUSY = 0x89, "Server busy", ConnAck | Disconnect;
    BANNED = 0x8A, "Banned", ConnAck;
    SERVER_SHUTTING_DOWN = 0x8B, "Server shutting down", Disconnect;
    BAD_AUTHENTICATION_METHOD = 0x8C, "Bad authentication method", ConnAck | Disconnect;
    KEEP_ALIVE_TIMEOUT = 0x8D, "Keep Alive timeout", Disconnect;
    SESSION_TAKEN_OVER = 0x8E, "Session taken over", Disconnect;
    TOPIC_FILTER_INVALID = 0x8F, "Topic Filter invalid", SubAck | UnsubAck | Disconnect;
    TOPIC_NAME_INVALID = 0x90, "Topic Name invalid", ConnAck | PubAck | PubRec | Disconnect;
    PACKET_ID_IN_USE = 0x91, "Packet Identifier in use", PubAck | PubRec | SubAck | UnsubAck;
    PACKET_ID_NOT_FOUND = 0x92, "Packet Identifier not found", PubRel | PubComp;
    RECEIVE_MAXIMUM_EXCEEDED = 0x93, "Receive Maximum exceeded", Disconnect;
    TOPIC_ALIAS_INVALID = 0x94, "Topic Alias invalid", Disconnect;
    PACKET_TOO_LARGE = 0x95, "Packet too large", ConnAck | Disconnect;
    MESSAGE_RATE_TOO_HIGH = 0x96, "Message rate too high", Disconnect;
    QUOTA_EXCEEDED = 0x97, "Quota exceeded", ConnAck | PubAck | PubRec | SubAck | Disconnect;
    ADMINISTRATIVE_ACTION = 0x98, "Administrative action", Disconnect;
    PAYLOAD_FORMAT_INVALID = 0x99, "Payload format invalid", ConnAck | PubAck | PubRec | Disconnect;
    RETAIN_NOT_SUPPORTED = 0x9A, "Retain not supported", ConnAck | Disconnect;
    QOS_NOT_SUPPORTED = 0x9B, "QoS not supported", ConnAck | Disconnect;
    USE_ANOTHER_SERVER = 0x9C, "Use another server", ConnAck | Disconnect;
    SERVER_MOVED = 0x9D, "Server moved", ConnAck | Disconnect;
    SHARED_SUBSCRIPTIONS_NOT_SUPPORTED = 0x9E, "Shared Subscriptions not supported", SubAck | Disconnect;
    CONNECTION_RATE_EXCEEDED = 0x9F, "Connection rate exceeded", ConnAck | Disconnect;
    MAXIMUM_CONNECT_TIME = 0xA0, "Maximum connect time", Disconnect;
    SUBSCRIPTION_IDS_NOT_SUPPORTED = 0xA1, "Subscription Identifiers not supported", SubAck | Disconnect;
    WILDCARDS_NOT_SUPPORTED = 0xA2, "Wildcard Subscriptions not supported", SubAck | Disconnect;
}

/// MQTT 3 CONNACK return codes, by number.
const RETURN_CODES: [ReasonCode; 6] = [
    ReasonCode::SUCCESS,
    ReasonCode::UNSUPPORTED_PROTOCOL_VERSION,
    ReasonCode::CLIENT_ID_NOT_VALID,
    ReasonCode::SERVER_UNAVAILABLE,
    ReasonCode::BAD_USER_NAME_OR_PASSWORD,
    ReasonCode::NOT_AUTHORIZED,
];

impl ReasonCode {
    #[inline]
    pub fn is_failure(self) -> bool {
        self.0 >= 0x80
    }

    /// The MQTT 3 CONNACK return code that stands for this one. Without one, the server just closes.
    pub fn return_code(self) -> Option<u8> {
        let nearest = match self {
            Self::SERVER_BUSY | Self::QUOTA_EXCEEDED | Self::CONNECTION_RATE_EXCEEDED => {
                Self::SERVER_UNAVAILABLE
            }
            Self::BANNED => Self::NOT_AUTHORIZED,
            code => code,
        };
        RETURN_CODES.iter().position(|&code| code == nearest).map(|number| number as u8)
    }

    pub(crate) fn from_return_code(number: u8) -> Result<Self, DecodeError> {
        RETURN_CODES.get(usize::from(number)).copied().ok_or(UNDEFINED)
    }

    /// Every code for a failure that this kind of packet may carry.
    pub fn failures_in(packet: PacketType) -> impl Iterator<Item = Self> {
        (0x80..=u8::MAX).map(Self).filter(move |code| code.is_allowed_in(packet))
    }

    pub(crate) fn decode(byte: u8, packet: PacketType) -> Result<Self, DecodeError> {
        Some(Self(byte)).filter(|code| code.is_allowed_in(packet)).ok_or(UNDEFINED)
    }
}

const UNDEFINED: DecodeError = DecodeError::Protocol("the reason code is not defined for this packet");

impl std::fmt::Display for ReasonCode {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "0x{:02X} {}", self.0, self.name())
    }
}
