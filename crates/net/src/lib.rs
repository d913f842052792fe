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

pub use gate::{Applicant, Arrival, Gatekeeper, Verdict, Welcome};
pub use guard::{AddressLimits, Guard, OpenSockets, Rates, SocketTicket};
pub use identity::{
    ClientAuthorities, Identity, IdentityError, crypto, read_certificates, read_key, tidy_pem,
};
pub use link::{LINK_NAME, LinkKeys, NodeId, Switchboard};
pub use listener::{
    Listener, ListenerOptions, Transport, bind, http_connection_limit, raise_open_file_limit,
};
pub use origin::{AllowedOrigins, Origin, OriginPolicy, WebRequest, is_loopback};
pub use server::{Order, Remote, Server, Tunnel, Workers};
pub use stream::{Buffers, Ending, Received, Stream, answer_upgrade};
