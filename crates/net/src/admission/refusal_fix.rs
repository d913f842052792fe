//! What the operator can do about a refused connection, for the log and for findings.

use std::borrow::Cow;

use weirmq_codec::ReasonCode;
use weirmq_engine::{
    ClaimedIdentity, DenyReason, HandshakeFailure, Refusal, RefusedConnect, Rejection, RejectionCause,
};

/// One or more sentences. `broker` and `client_id` are for commands that the operator can copy.
pub fn fix_for_refusal(refused: &RefusedConnect, broker: &str, client_id: &str) -> Cow<'static, str> {
    match (&refused.refusal, &refused.identity) {
        (Refusal::Handshake(failure), _) => fix_for_handshake(failure).into(),
        (Refusal::ClientIdOfOtherCredential { owner }, _) => {
            let quoted = shlex::try_quote(client_id).unwrap_or_default();
            let end_of_flags = if client_id.starts_with('-') { "-- " } else { "" };
            format!(
                "Its session belongs to {owner:?}. Log in as that, or use another client id, or free this one with \
                 `weirmq client delete --broker {broker} {end_of_flags}{quoted}`, which drops its queued messages."
            )
            .into()
        }
        (Refusal::Rejected(rejection), _) => fix_for_rejection(rejection).into(),
        (Refusal::BadCredentials | Refusal::TooManyFailedLogins(_), identity) => fix_for_login(identity),
        (refusal, _) => fix_for_connect(refusal).into(),
    }
}

fn fix_for_login(identity: &ClaimedIdentity) -> Cow<'static, str> {
    match identity {
        ClaimedIdentity::User(name) => {
            format!("The username {name:?} exists. Check its password, or give it a new one with `weirmq credential update`.").into()
        }
        ClaimedIdentity::UserOfOtherListener(name) => {
            format!("The role of {name:?} is not among this listener's `roles`. Use another listener, or add it there.").into()
        }
        ClaimedIdentity::UnknownUser(name) => format!(
            "No credential has its username, {name:?}. Check it, with its @broker, against `weirmq credential list`."
        )
        .into(),
        _ => "No credential has its username, which is not shown because it looks like a password. Check that the \
              two are not swapped or joined."
            .into(),
    }
}

fn fix_for_rejection(Rejection { cause, authenticator, detail }: &Rejection) -> String {
    let fix = match cause {
        RejectionCause::MalformedToken => "Have it send the token alone, as its password.",
        RejectionCause::WrongAlgorithm | RejectionCause::UnknownKey | RejectionCause::WrongSignature => {
            "Check that the authenticator has the key with which the issuer signs."
        }
        RejectionCause::TokenExpired => "Have it get a new token before each connection.",
        RejectionCause::TokenNotYetValid => "Check the clocks of the issuer and of this server.",
        RejectionCause::WrongIssuer
        | RejectionCause::WrongAudience
        | RejectionCause::UnusableClaim
        | RejectionCause::OtherSubject => "Correct the token, or the authenticator.",
        RejectionCause::UnknownCa => {
            "Add its CA to the authenticator, or have it send its intermediate certificates too."
        }
        RejectionCause::InvalidCertificate | RejectionCause::CertificateRevoked => {
            "Give it a new certificate."
        }
        RejectionCause::RefusedByHook => "Look in the back end's own log.",
        RejectionCause::BackEndDown => "It can connect again once the back end answers.",
    };
    let separator = if detail.is_empty() { "" } else { ": " };
    format!("It was checked by the authenticator {authenticator}{separator}{detail}. {fix}")
}

fn fix_for_connect(refusal: &Refusal) -> &'static str {
    match refusal {
        Refusal::NotConnect | Refusal::NotMqtt => {
            "Check that it is an MQTT client, and is meant for this port."
        }
        Refusal::InvalidConnect { .. } => "Correct its settings, or update its MQTT library.",
        Refusal::InvalidWill { .. } => "Correct its will, or have it connect without one.",
        Refusal::ConnectTooLarge { .. } => "Give it a smaller will or password.",
        Refusal::EmptyClientId => "Give it a client id.",
        Refusal::ClientIdTooLong => "Give it a shorter client id.",
        Refusal::ControlCharacterInClientId | Refusal::ControlCharacterInUsername => {
            "Look for a line break or a tab at its end, as a file or a command may leave."
        }
        Refusal::AuthenticationMethod => "Have it leave out the Authentication Method, or use JWT.",
        Refusal::UnknownBroker(_) => "Correct the host name that it connects to, or make that broker.",
        Refusal::CertificateOfOtherUser => "Have it send its certificate's username, or none.",
        Refusal::UnknownCertificate => {
            "Add its CA with `weirmq authenticator set NAME x509`, or register its certificate with `weirmq credential \
             create --certificate`."
        }
        Refusal::AnonymousNotAllowed => "It sent no username. Give it a credential.",
        Refusal::OriginNotAllowed(_) => {
            "If that page is yours, add its origin to the listener's allowed_origins, or give it a credential."
        }
        Refusal::Denied(DenyReason::Revoked) => "Give it a new credential.",
        Refusal::Denied(DenyReason::Expired) => {
            "Extend its expiry with `weirmq credential update`, or give it a new credential."
        }
        Refusal::Denied(DenyReason::Pinned) => {
            "Give it the client id that `weirmq credential list` shows, or a credential that is not pinned."
        }
        Refusal::Denied(DenyReason::PinnedToSubject) => {
            "Give it its subject as its client id, or set `pinned` to false in the authenticator."
        }
        Refusal::Denied(DenyReason::Banned) => "`weirmq ban list` shows the ban, which can be lifted.",
        Refusal::Denied(DenyReason::Suspended | DenyReason::Deleted) => "Ask the operator.",
        Refusal::WillNotAuthorized => {
            "Allow the will's topic with `weirmq credential update`, or give the will another topic."
        }
        Refusal::Busy(_) | Refusal::ShuttingDown => "It can connect again once that has passed.",
        _ => match refusal.code() {
            ReasonCode::QUOTA_EXCEEDED => "Use less of that, or raise the limit.",
            ReasonCode::CONNECTION_RATE_EXCEEDED => "Have it slow down, or raise the limit.",
            ReasonCode::PACKET_TOO_LARGE => "Give it a smaller will, or move the broker to a larger plan.",
            ReasonCode::QOS_NOT_SUPPORTED | ReasonCode::RETAIN_NOT_SUPPORTED => {
                "Give it a will without that, or move the broker to a plan that has it."
            }
            _ => "Correct its settings.",
        },
    }
}

fn fix_for_handshake(failure: &HandshakeFailure) -> &'static str {
    match failure {
        HandshakeFailure::UnexpectedTls => {
            "Give it the port of an mqtts or wss listener, or turn its TLS off."
        }
        HandshakeFailure::NoTls => "Turn its TLS on, or give it the port of an mqtt or ws listener.",
        HandshakeFailure::UnexpectedHttp => "Give it the port of a ws or wss listener.",
        HandshakeFailure::NoWebSocket => {
            "Give it the port of an mqtt or mqtts listener, or a ws:// or wss:// URL."
        }
        HandshakeFailure::UnexpectedProxyHeader => {
            "If it is your load balancer, add its address to the listener's trusted_proxies."
        }
        HandshakeFailure::NoProxyHeader => {
            "Turn on the PROXY protocol in the load balancer, or take its address out of trusted_proxies."
        }
        HandshakeFailure::ServerCertificateRejected(_)
        | HandshakeFailure::ClosedDuringTls
        | HandshakeFailure::ClosedAfterTls
        | HandshakeFailure::Tls(_) => {
            "Check that it has the CA that signed the server's certificate, that it connects by a name in that \
             certificate, and that its clock is right. `weirmq check` examines that certificate."
        }
        HandshakeFailure::InvalidServerName => {
            "Give it the host name alone, without a scheme, a port or spaces."
        }
        HandshakeFailure::NoClientCertificate => {
            "Give it a certificate from the listener's client_ca, with its key."
        }
        HandshakeFailure::ClientCertificateRejected(_) => {
            "Correct that in its certificate or in the listener's client_ca. `weirmq check` examines the latter."
        }
        HandshakeFailure::TlsIncompatible(_) => {
            "It needs TLS 1.2 or 1.3, with ECDHE and AES-GCM or ChaCha20, for a key type that the listener has a \
             certificate of. Update its TLS library or settings."
        }
        HandshakeFailure::WebSocket(_) => {
            "It must ask for a WebSocket with the subprotocol mqtt, and send binary frames. A proxy must use \
             HTTP/1.1, pass on the Upgrade and Connection headers, and if it is trusted, set X-Forwarded-For."
        }
        HandshakeFailure::Closed | HandshakeFailure::Timeout(_) | HandshakeFailure::TlsTimeout(_) => {
            "Check its network, and that it is an MQTT client that is meant for this port."
        }
        HandshakeFailure::TooManySockets(_) => {
            "Have fewer of its clients connect at once, or raise the limit."
        }
    }
}
