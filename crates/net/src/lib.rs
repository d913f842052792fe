//! Worker threads, listeners, TLS and WebSocket: sockets in, engine calls out.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.

mod gate;
mod guard;
mod identity;
mod link;
mod listener;
mod origin;
mod server;
mod stream;
mod worker;

pub use gate::{AuthRequest, AuthResult, AuthService, Authenticated, ConnectionSource};
pub use guard::{AddressLimiter, AddressLimits, KeyedRates, OpenSockets, SocketTicket};
pub use identity::{
    CertificateError, ClientCas, ServerCertificate, crypto, read_certificates, read_key, tidy_pem,
};
pub use link::{ClusterRouter, LINK_NAME, LinkKeys, NodeId};
pub use listener::{
    Listener, ListenerOptions, Transport, bind, http_connection_limit, raise_open_file_limit,
};
pub use origin::{AllowedOrigins, Origin, OriginPolicy, WebRequest, is_loopback};
pub use server::{Server, ServerBuilder, ShardTask, Tunnel, WorkerPool};
pub use stream::{Buffers, InputEnd, Received, Stream, answer_upgrade};
