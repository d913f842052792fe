//! The HTTP API, with findings and backup.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.

pub mod backup;
pub mod cluster;
mod findings;
mod http;

pub use http::{
    ACTION_LOG, Api, ListenerView, Site, Throttles, Token, document, serve, serve_link, serve_unready,
};
