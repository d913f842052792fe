//! Worker threads, listeners, TLS and WebSocket: sockets in, engine calls out.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.

mod identity;
mod listener;
mod server;
mod stream;
mod worker;

pub use identity::{Identity, IdentityError, crypto, read_certificates, read_key};
pub use listener::{Listener, Transport, bind, raise_open_file_limit};
pub use server::{Arrival, Gatekeeper, Server, Workers};
pub use stream::{Buffers, Ending, Received, Stream};
