//! Why an authenticator has not admitted a client.

use serde::{Deserialize, Serialize};
use weirmq_codec::ReasonCode;

/// The client reads this text too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum RejectionCause {
    #[error("the token is missing, or is not a signed JWT of up to 16 KiB")]
    MalformedToken,
    #[error("the token is signed with an algorithm that the key is not for")]
    WrongAlgorithm,
    #[error("the token is signed with an unknown key")]
    UnknownKey,
    #[error("the token's signature is wrong")]
    WrongSignature,
    #[error("the token has expired")]
    TokenExpired,
    #[error("the token is not valid yet")]
    TokenNotYetValid,
    #[error("the token has the wrong issuer")]
    WrongIssuer,
    #[error("the token has the wrong audience")]
    WrongAudience,
    #[error("a claim of the token is missing or unusable")]
    UnusableClaim,
    #[error("the new token is for another subject")]
    OtherSubject,
    #[error("the client certificate is not from this broker's CA")]
    UnknownCa,
    #[error("the client certificate is not valid")]
    InvalidCertificate,
    #[error("the client certificate has been revoked")]
    CertificateRevoked,
    #[error("the authentication back end has refused this login")]
    RefusedByHook,
    #[error("the authentication back end is down; try again shortly")]
    BackEndDown,
}

/// An authenticator's refusal of one client.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rejection {
    pub cause: RejectionCause,
    /// The name of the authenticator.
    pub authenticator: Box<str>,
    /// A phrase for the operator alone, which may be empty. It holds no secret.
    pub detail: Box<str>,
}

impl RejectionCause {
    pub(super) fn connack_code(self) -> ReasonCode {
        match self {
            Self::BackEndDown => ReasonCode::SERVER_UNAVAILABLE,
            Self::UnknownCa | Self::InvalidCertificate | Self::CertificateRevoked => {
                ReasonCode::NOT_AUTHORIZED
            }
            _ => ReasonCode::BAD_USER_NAME_OR_PASSWORD,
        }
    }
}
