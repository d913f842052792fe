//! Why a connection ends.

use weirmq_codec::{DecodeError, PacketType, QoS, ReasonCode};

use super::{Quota, RejectionCause};

/// The text is what the client reads as the reason string, and the operator in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DisconnectReason {
    #[error("the client sent DISCONNECT {0}")]
    Disconnected(ReasonCode),
    #[error("the connection ended without DISCONNECT")]
    ConnectionLost,
    #[error("{0}")]
    Transport(&'static str),
    #[error(transparent)]
    Decode(#[from] DecodeError),
    #[error("protocol error: a connected client may not send {0}")]
    Unexpected(PacketType),
    #[error("protocol error: {0}")]
    Protocol(&'static str),
    #[error("topic alias {alias} is over the limit of {limit} (topic_alias_maximum)")]
    AliasOutOfRange { alias: u16, limit: u16 },
    #[error("protocol error: topic alias {0} has not been set on this connection")]
    AliasUnknown(u16),
    #[error("more than {0} publishes are unacknowledged (receive_maximum)")]
    ReceiveMaximumExceeded(u16),
    #[error("the answer would be over the client's Maximum Packet Size")]
    AnswerTooLarge,
    #[error("a packet has more than {0} topic filters")]
    TooManyFilters(usize),
    #[error("the client keeps sending without reading the answers")]
    AnswersUnread,
    #[error(
        "this client has fallen {0} bytes of messages behind, which is all that its queue may hold (max_queued_bytes, \
         or the storage that is left)"
    )]
    FellBehind(u64),
    #[error("the server is short of memory, and this connection held the most in its buffers (max_memory)")]
    MemoryShortage,
    #[error("the connection is ending, and what it has sent would take too long to route")]
    InputTooCostly,
    #[error(transparent)]
    Quota(#[from] Quota),
    #[error("the plan allows QoS {} at most (max_qos)", *.0 as u8)]
    QosNotSupported(QoS),
    #[error("the plan does not allow retained messages (retain)")]
    RetainNotSupported,
    #[error("this is too far over {0} publishes a second to wait ({1})")]
    RateExceeded(u64, &'static str),
    #[error(transparent)]
    Denied(#[from] DenyReason),
    #[error("the token, certificate or login with which it connected has expired")]
    LoginExpired,
    #[error("re-authentication has failed: {0}")]
    ReauthenticationFailed(RejectionCause),
    #[error("an operator has ended this connection")]
    Kicked,
    #[error("the broker's plan has changed; connect again to get its limits")]
    PlanChanged,
    #[error("nothing was received for 1.5 times the keep alive of {0} s")]
    KeepAliveTimeout(u16),
    #[error("another connection took over this client id")]
    TakenOver,
    #[error("the server is shutting down")]
    ShuttingDown,
    #[error("the broker is moving to another node; connect again")]
    HandedOver,
    #[error("this node has lost touch with the cluster; connect again")]
    LeaseLapsed,
    #[error("a node that carried this connection has stopped; connect again")]
    NodeLost,
}

/// Why a broker's policy does not let a client be connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
pub enum DenyReason {
    #[error("the broker has been deleted")]
    Deleted,
    #[error("the credential has been revoked")]
    Revoked,
    #[error("this client id or address is banned")]
    Banned,
    #[error("the broker is suspended")]
    Suspended,
    #[error("the credential has expired")]
    Expired,
    #[error("the credential is pinned to another client id")]
    Pinned,
    #[error("the credential's password or certificate has been changed")]
    SecretChanged,
    #[error("its authenticator has been removed")]
    AuthenticatorRemoved,
    #[error("its authenticator has been changed; connect again")]
    AuthenticatorChanged,
    #[error("its client certificate has been revoked")]
    CertificateRevoked,
    #[error("its authenticator allows only the subject as the client id")]
    PinnedToSubject,
    #[error("client ids that begin with $connector/ are reserved for connectors")]
    ReservedClientId,
    #[error("the connector has been deleted")]
    ConnectorDeleted,
}

impl DenyReason {
    pub(super) fn connack_code(self) -> ReasonCode {
        match self {
            Self::Revoked | Self::Expired | Self::SecretChanged | Self::AuthenticatorRemoved => {
                ReasonCode::BAD_USER_NAME_OR_PASSWORD
            }
            Self::ReservedClientId => ReasonCode::CLIENT_ID_NOT_VALID,
            Self::Deleted
            | Self::ConnectorDeleted
            | Self::Pinned
            | Self::PinnedToSubject
            | Self::CertificateRevoked => ReasonCode::NOT_AUTHORIZED,
            // Its login was checked just before the change, and may well be right.
            Self::AuthenticatorChanged => ReasonCode::SERVER_BUSY,
            Self::Banned | Self::Suspended => ReasonCode::BANNED,
        }
    }

    fn disconnect_code(self) -> ReasonCode {
        match self {
            Self::Deleted | Self::Banned | Self::Suspended | Self::AuthenticatorChanged => {
                ReasonCode::ADMINISTRATIVE_ACTION
            }
            _ => ReasonCode::NOT_AUTHORIZED,
        }
    }
}

impl DisconnectReason {
    /// All that [`Self::name`] can return.
    pub const NAMES: [&str; 10] = [
        "client",
        "lost",
        "keep_alive_timeout",
        "taken_over",
        "shutdown",
        "operator",
        "login_expired",
        "quota",
        "packet_too_large",
        "protocol_error",
    ];

    /// Its label in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Disconnected(_) => "client",
            Self::ConnectionLost => "lost",
            Self::KeepAliveTimeout(_) => "keep_alive_timeout",
            Self::TakenOver => "taken_over",
            Self::ShuttingDown | Self::HandedOver | Self::LeaseLapsed | Self::NodeLost => "shutdown",
            Self::Denied(_) | Self::Kicked | Self::PlanChanged => "operator",
            Self::LoginExpired | Self::ReauthenticationFailed(_) => "login_expired",
            Self::RateExceeded(..) => "quota",
            _ if self.reason_code() == Some(ReasonCode::QUOTA_EXCEEDED) => "quota",
            Self::Decode(DecodeError::TooLarge { .. }) => "packet_too_large",
            _ => "protocol_error",
        }
    }

    /// The code of the DISCONNECT that an MQTT 5.0 client gets, unless it ended the connection itself.
    pub fn reason_code(self) -> Option<ReasonCode> {
        Some(match self {
            Self::Disconnected(_) | Self::ConnectionLost | Self::Transport(_) => return None,
            Self::Decode(error) => error.reason_code(),
            Self::Unexpected(_) | Self::Protocol(_) | Self::AliasUnknown(_) => ReasonCode::PROTOCOL_ERROR,
            Self::AliasOutOfRange { .. } => ReasonCode::TOPIC_ALIAS_INVALID,
            Self::ReceiveMaximumExceeded(_) => ReasonCode::RECEIVE_MAXIMUM_EXCEEDED,
            Self::AnswerTooLarge => ReasonCode::IMPLEMENTATION_SPECIFIC,
            Self::AnswersUnread
            | Self::TooManyFilters(_)
            | Self::Quota(_)
            | Self::FellBehind(_)
            | Self::MemoryShortage
            | Self::InputTooCostly => ReasonCode::QUOTA_EXCEEDED,
            Self::QosNotSupported(_) => ReasonCode::QOS_NOT_SUPPORTED,
            Self::RetainNotSupported => ReasonCode::RETAIN_NOT_SUPPORTED,
            Self::RateExceeded(..) => ReasonCode::MESSAGE_RATE_TOO_HIGH,
            Self::Denied(reason) => reason.disconnect_code(),
            Self::ReauthenticationFailed(RejectionCause::BackEndDown) => ReasonCode::SERVER_BUSY,
            Self::LoginExpired | Self::ReauthenticationFailed(_) => ReasonCode::NOT_AUTHORIZED,
            Self::Kicked | Self::PlanChanged => ReasonCode::ADMINISTRATIVE_ACTION,
            Self::KeepAliveTimeout(_) => ReasonCode::KEEP_ALIVE_TIMEOUT,
            Self::TakenOver => ReasonCode::SESSION_TAKEN_OVER,
            Self::ShuttingDown | Self::HandedOver | Self::LeaseLapsed | Self::NodeLost => {
                ReasonCode::SERVER_SHUTTING_DOWN
            }
        })
    }
}
