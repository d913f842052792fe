//! Working out why a connection has ended before its CONNECT.

use rustls::{AlertDescription, PeerIncompatible, PeerMisbehaved};
use weirmq_engine::HandshakeFailure;

use crate::transport::{InputEnd, Stream, describe_certificate_error};

/// What a client speaks, going by its first bytes.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::worker) enum Protocol {
    Mqtt,
    Tls,
    Http,
    ProxyHeader,
    Other,
}

impl Protocol {
    /// `None` if there are no bytes.
    pub fn of(start: &[u8]) -> Option<Self> {
        let is_any = |prefixes: &[&[u8]]| prefixes.iter().any(|prefix| start.starts_with(prefix));
        Some(match start {
            [] => return None,
            [0x10, ..] => Self::Mqtt,
            [0x16] | [0x16, 0x03, ..] => Self::Tls,
            _ if is_any(&[b"PROXY ", b"\r\n\r\n\0"]) => Self::ProxyHeader,
            _ if is_any(&[b"GET ", b"HEAD ", b"POST ", b"OPTIONS "]) => Self::Http,
            _ => Self::Other,
        })
    }

    /// The failure of a client that sends this where a CONNECT is expected.
    pub fn in_place_of_connect(self) -> Option<HandshakeFailure> {
        match self {
            Self::Tls => Some(HandshakeFailure::UnexpectedTls),
            Self::Http => Some(HandshakeFailure::UnexpectedHttp),
            Self::ProxyHeader => Some(HandshakeFailure::UnexpectedProxyHeader),
            Self::Mqtt | Self::Other => None,
        }
    }
}

/// `protocol` is that of the first bytes on the socket, and `has_input` says whether any have passed the layers.
pub(super) fn diagnose(
    ending: InputEnd,
    protocol: Protocol,
    has_input: bool,
    stream: &Stream,
) -> HandshakeFailure {
    match (protocol, ending) {
        (Protocol::ProxyHeader, _) => HandshakeFailure::UnexpectedProxyHeader,
        (Protocol::Tls, _) if !stream.has_tls() => HandshakeFailure::UnexpectedTls,
        (Protocol::Mqtt | Protocol::Http, _) if stream.has_tls() => HandshakeFailure::NoTls,
        (_, InputEnd::MqttBeforeUpgrade(_)) => HandshakeFailure::NoWebSocket,
        (_, InputEnd::WebSocket(text)) => HandshakeFailure::WebSocket(text.into()),
        (_, InputEnd::Tls(error)) => diagnose_tls(error),
        _ if stream.is_tls_handshaking() => HandshakeFailure::ClosedDuringTls,
        _ if stream.has_tls() && !has_input => HandshakeFailure::ClosedAfterTls,
        _ => HandshakeFailure::Closed,
    }
}

fn diagnose_tls(error: rustls::Error) -> HandshakeFailure {
    use rustls::Error;
    match error {
        Error::AlertReceived(
            alert @ (AlertDescription::BadCertificate
            | AlertDescription::UnsupportedCertificate
            | AlertDescription::CertificateRevoked
            | AlertDescription::CertificateExpired
            | AlertDescription::CertificateUnknown
            | AlertDescription::UnknownCA),
        ) => HandshakeFailure::ServerCertificateRejected(format!("{alert:?}").into()),
        Error::NoCertificatesPresented => HandshakeFailure::NoClientCertificate,
        Error::InvalidCertificate(error) => {
            HandshakeFailure::ClientCertificateRejected(describe_certificate_error(&error).into())
        }
        Error::PeerMisbehaved(PeerMisbehaved::ServerNameMustContainOneHostName) => {
            HandshakeFailure::InvalidServerName
        }
        // That extension came with TLS 1.2, and `rustls` looks for it before it looks at the version.
        Error::PeerIncompatible(
            PeerIncompatible::SignatureAlgorithmsExtensionRequired | PeerIncompatible::Tls12NotOffered,
        ) => HandshakeFailure::TlsIncompatible(
            "it speaks TLS 1.1 or older, or names no signature algorithms".into(),
        ),
        Error::PeerIncompatible(reason) => HandshakeFailure::TlsIncompatible(format!("{reason:?}").into()),
        Error::NoApplicationProtocol => {
            HandshakeFailure::TlsIncompatible("its ALPN names do not include mqtt".into())
        }
        error => HandshakeFailure::Tls(error.to_string().into()),
    }
}
