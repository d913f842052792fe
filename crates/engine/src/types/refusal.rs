//! Why a CONNECT, a PUBLISH or a subscription is refused.

use serde::{Deserialize, Serialize};
use weirmq_codec::topic::TopicError;
use weirmq_codec::{DecodeError, ReasonCode};

use super::{DenyReason, DisconnectReason, HandshakeFailure, MAX_CLIENT_ID_BYTES, Quota, Rejection};

/// Its text is the reason string that the client gets, and what the operator reads in a finding.
///
/// It is serialized to tell a broker's node of a CONNECT that another node has refused. The variants that
/// are skipped never arise there.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Refusal {
    #[error(transparent)]
    Handshake(#[from] HandshakeFailure),

    // What is wrong with a CONNECT packet.
    /// The code and text of a [`DecodeError`].
    #[error("{text}")]
    InvalidConnect { code: u8, text: Box<str> },
    #[error("its will cannot be published: {text}")]
    InvalidWill { code: u8, text: Box<str> },
    #[error("the first packet is not CONNECT")]
    NotConnect,
    /// Its code has no equivalent before MQTT 5, so the other protocol gets no CONNACK.
    #[error("{}", DecodeError::ProtocolName)]
    NotMqtt,
    #[error("a CONNECT of {bytes} bytes is over the limit of {limit}")]
    ConnectTooLarge { bytes: u32, limit: u32 },
    #[error("an empty client id needs MQTT 5, or 3.1.1 with a clean session")]
    EmptyClientId,
    #[error("the client id is longer than {MAX_CLIENT_ID_BYTES} bytes")]
    ClientIdTooLong,
    #[error("the client id holds a control character")]
    ControlCharacterInClientId,
    #[error("the username holds a control character")]
    ControlCharacterInUsername,
    #[error("the only Authentication Method is JWT, and only for a broker with a JWT authenticator")]
    AuthenticationMethod,

    // Authentication.
    #[error("unknown username or wrong password")]
    BadCredentials,
    #[error("the client certificate belongs to another username; leave the username out")]
    CertificateOfOtherUser,
    #[error("no credential has this client certificate")]
    UnknownCertificate,
    #[error("{}", .0.cause)]
    Rejected(Box<Rejection>),
    #[error("there is no broker {0:?}, which the listener or the TLS server name has chosen")]
    UnknownBroker(Box<str>),
    #[error("this listener does not admit anonymous clients")]
    AnonymousNotAllowed,
    #[error("a page from {0:?} may not connect without a password (allowed_origins)")]
    OriginNotAllowed(Box<str>),
    #[error(
        "this address is over {0} failed logins a minute (failed_logins_per_minute); check the username and password"
    )]
    TooManyFailedLogins(u64),
    #[error("this address is over {0} connections a minute (connections_per_minute)")]
    TooManyConnects(u64),

    // Authorization.
    #[error(transparent)]
    Denied(#[from] DenyReason),
    /// The owner's username is for the operator, and is not told to the client.
    #[error("this client id belongs to another credential")]
    ClientIdOfOtherCredential { owner: Box<str> },
    #[error("the client's access rules do not allow publishing to the will's topic")]
    WillNotAuthorized,
    #[error("the client's access rules do not allow publishing to this topic")]
    PublishNotAuthorized,
    #[error("the client's access rules do not allow subscribing to this filter")]
    SubscribeNotAuthorized,
    #[error("anonymous clients may not subscribe to $events")]
    EventsNeedLogin,
    #[error("topics under $SYS, $share and $events are reserved for the server")]
    ReservedTopic,
    #[error(
        "its will is never published, because topics under $SYS, $share and $events are reserved for the server"
    )]
    ReservedWillTopic,

    // Limits.
    #[error(transparent)]
    Quota(#[from] Quota),
    /// `name` is a client id or a shared filter, cut short if it is long.
    #[error("the queue of the {} {name:?} is full: {quota}", if *.is_group { "shared group" } else { "client" })]
    QueueFull { quota: Quota, is_group: bool, name: Box<str> },
    #[error("the plan does not allow shared subscriptions (shared_subscriptions)")]
    SharedSubscriptionsNotInPlan,
    #[error("the plan does not allow + or # in a filter (wildcards)")]
    WildcardsNotInPlan,
    #[error("{0}; try again shortly")]
    Busy(#[from] Busy),
    #[error("{}", DisconnectReason::ShuttingDown)]
    ShuttingDown,

    // The protocol.
    #[error("no QoS 2 publish with this id is open")]
    UnknownPacketId,
    #[error(transparent)]
    #[serde(skip)]
    InvalidFilter(#[from] TopicError),
    /// Something for which a connected client would be disconnected.
    #[error(transparent)]
    #[serde(skip)]
    Violation(#[from] DisconnectReason),
}

/// Why the server cannot take something now that it will take later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Busy {
    #[error("the disk is too far behind")]
    DiskBehind,
    #[error("the broker is behind with publishing wills")]
    WillsBehind,
    #[error("the server is short of memory (max_memory)")]
    MemoryShort,
    #[error("too many logins are waiting to be checked")]
    LoginsBehind,
    #[error("the broker is moving to another node")]
    BrokerMoving,
    #[error("the node that runs this broker does not answer")]
    NodeUnreachable,
    #[error("the nodes do not yet agree on this credential")]
    CredentialNotReplicated,
    #[error("this node has yet to join its cluster")]
    NodeJoining,
    #[error("this node is leaving the cluster")]
    NodeLeaving,
    #[error("this node cannot reach a quorum of the NATS servers")]
    NoQuorum,
    #[error("the storage of NATS is full, so this node cannot renew its lease (max_file_store)")]
    NatsFull,
    #[error("a NATS server is not known to sync what it acknowledges (sync_interval)")]
    SyncUnverified,
}

impl Refusal {
    /// The MQTT 5.0 reason code.
    pub fn code(&self) -> ReasonCode {
        match self {
            Self::Handshake(_) => ReasonCode::UNSPECIFIED_ERROR,
            Self::InvalidConnect { code, .. } | Self::InvalidWill { code, .. } => ReasonCode(*code),
            Self::NotConnect | Self::NotMqtt => ReasonCode::PROTOCOL_ERROR,
            Self::ConnectTooLarge { .. } => ReasonCode::PACKET_TOO_LARGE,
            Self::EmptyClientId | Self::ClientIdTooLong | Self::ControlCharacterInClientId => {
                ReasonCode::CLIENT_ID_NOT_VALID
            }
            Self::ControlCharacterInUsername | Self::BadCredentials | Self::CertificateOfOtherUser => {
                ReasonCode::BAD_USER_NAME_OR_PASSWORD
            }
            Self::AuthenticationMethod => ReasonCode::BAD_AUTHENTICATION_METHOD,
            Self::Rejected(rejection) => rejection.cause.connack_code(),
            Self::UnknownCertificate
            | Self::UnknownBroker(_)
            | Self::AnonymousNotAllowed
            | Self::OriginNotAllowed(_)
            | Self::ClientIdOfOtherCredential { .. }
            | Self::WillNotAuthorized
            | Self::PublishNotAuthorized
            | Self::SubscribeNotAuthorized
            | Self::EventsNeedLogin
            | Self::ReservedTopic
            | Self::ReservedWillTopic => ReasonCode::NOT_AUTHORIZED,
            Self::TooManyFailedLogins(_) | Self::TooManyConnects(_) => ReasonCode::CONNECTION_RATE_EXCEEDED,
            Self::Denied(reason) => reason.connack_code(),
            Self::Quota(_) | Self::QueueFull { .. } => ReasonCode::QUOTA_EXCEEDED,
            Self::SharedSubscriptionsNotInPlan => ReasonCode::SHARED_SUBSCRIPTIONS_NOT_SUPPORTED,
            Self::WildcardsNotInPlan => ReasonCode::WILDCARDS_NOT_SUPPORTED,
            Self::Busy(_) => ReasonCode::SERVER_BUSY,
            Self::ShuttingDown => ReasonCode::SERVER_UNAVAILABLE,
            Self::UnknownPacketId => ReasonCode::PACKET_ID_NOT_FOUND,
            Self::InvalidFilter(_) => ReasonCode::TOPIC_FILTER_INVALID,
            Self::Violation(reason) => reason.reason_code().unwrap_or(ReasonCode::UNSPECIFIED_ERROR),
        }
    }

    /// Whether it can arise before the client's username has been read.
    pub fn precedes_username(&self) -> bool {
        matches!(
            self,
            Self::Handshake(_)
                | Self::NotConnect
                | Self::NotMqtt
                | Self::ConnectTooLarge { .. }
                | Self::InvalidConnect { .. }
        )
    }

    /// The heap memory that it holds.
    pub(crate) fn memory(&self) -> usize {
        match self {
            Self::Handshake(failure) => failure.memory(),
            Self::Rejected(rejection) => {
                size_of::<Rejection>() + rejection.authenticator.len() + rejection.detail.len()
            }
            Self::InvalidConnect { text, .. }
            | Self::InvalidWill { text, .. }
            | Self::OriginNotAllowed(text)
            | Self::UnknownBroker(text)
            | Self::ClientIdOfOtherCredential { owner: text }
            | Self::QueueFull { name: text, .. } => text.len(),
            _ => 0,
        }
    }
}
