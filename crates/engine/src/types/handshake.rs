//! How a connection fails before its CONNECT has come.

use serde::{Deserialize, Serialize};

/// Such a client gets no CONNACK, so only the operator reads this text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum HandshakeFailure {
    // The client and the listener speak different protocols.
    #[error("it speaks TLS, and this listener does not")]
    UnexpectedTls,
    #[error("it does not speak TLS, which this listener needs")]
    NoTls,
    #[error("it speaks HTTP or WebSocket, and this listener does not")]
    UnexpectedHttp,
    #[error("it sends MQTT without WebSocket, which this listener needs")]
    NoWebSocket,
    #[error("it sends a PROXY protocol header, and is not among the listener's trusted_proxies")]
    UnexpectedProxyHeader,
    #[error("it is among the listener's trusted_proxies, and sent no valid PROXY protocol header")]
    NoProxyHeader,

    // TLS. Each text is the TLS library's.
    #[error("it rejected the server's certificate with the TLS alert {0}")]
    ServerCertificateRejected(Box<str>),
    #[error(
        "it sent no client certificate, which this listener needs, or has none with a key that the listener supports"
    )]
    NoClientCertificate,
    #[error("its client certificate was not accepted: {0}")]
    ClientCertificateRejected(Box<str>),
    #[error("it offers no TLS version, cipher suite or protocol that the server has: {0}")]
    TlsIncompatible(Box<str>),
    #[error("the server name (SNI) that it sent in TLS is not a host name")]
    InvalidServerName,
    #[error("its TLS handshake failed: {0}")]
    Tls(Box<str>),
    #[error("it closed the connection during the TLS handshake")]
    ClosedDuringTls,
    #[error("it finished the TLS handshake, and closed the connection without a CONNECT")]
    ClosedAfterTls,

    #[error("WebSocket failed: {0}")]
    WebSocket(Box<str>),
    #[error("it closed the connection before it had sent a whole CONNECT")]
    Closed,
    #[error("it did not finish its TLS handshake within {0} s")]
    TlsTimeout(u64),
    #[error("it did not send a whole CONNECT within {0} s")]
    Timeout(u64),
    #[error("its address has {0} connections that have not logged in (unauthenticated_sockets)")]
    TooManySockets(u64),
}

impl HandshakeFailure {
    /// The heap memory that it holds.
    pub(super) fn memory(&self) -> usize {
        match self {
            Self::ServerCertificateRejected(text)
            | Self::ClientCertificateRejected(text)
            | Self::TlsIncompatible(text)
            | Self::Tls(text)
            | Self::WebSocket(text) => text.len(),
            _ => 0,
        }
    }
}
