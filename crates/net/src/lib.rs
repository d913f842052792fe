//! Worker threads, listeners, TLS and WebSocket: sockets in, engine calls out.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.

mod admission;
mod relay;
mod transport;
mod worker;

pub use admission::auth::{AuthRequest, AuthResult, AuthService, Authenticated, ConnectionSource};
pub use admission::limits::{AddressLimiter, AddressLimits, KeyedRates, OpenSockets, SocketTicket};
pub use admission::origin::{AllowedOrigins, Origin, OriginPolicy, WebRequest, is_loopback};
pub use relay::router::{ClusterRouter, LINK_NAME, LinkKeys, NodeId};
pub use transport::certificates::{
    CertificateError, ClientCas, ServerCertificate, crypto, read_certificates, read_key, tidy_pem,
};
pub use transport::listener::{
    Listener, ListenerOptions, Transport, bind, http_connection_limit, raise_open_file_limit,
};
pub use transport::stream::{Buffers, InputEnd, Received, Stream, answer_upgrade};
pub use worker::server::{Server, ServerBuilder, ShardTask, Tunnel, WorkerPool};
