//! The HTTP API, with findings and backup.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.

mod api;
mod auth;
pub mod backup;
pub mod cluster;
mod findings;
mod http;
mod routes;
mod shards;

pub use api::{ACTION_LOG, Api, Site};
pub use auth::Token;
pub use auth::throttles::Throttles;
pub use http::listener::{serve, serve_unready};
pub use routes::link::serve_link;
pub use routes::openapi::document;
pub use routes::server::ListenerView;
