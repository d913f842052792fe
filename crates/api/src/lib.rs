//! The HTTP API, with findings and backup.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.
//!
//! | Module | Holds |
//! |---|---|
//! | `routes` | A file for each resource, and the router. `docs/api.md` describes them |
//! | `auth` | Who is calling, and what they may see |
//! | `findings` | What is wrong with a client, in sentences |
//! | `http` | Connections, reading requests, paging and errors |
//! | [`mail`] | The text of each mail |
//! | `shards` | Running a handler's work on the workers |
//! | [`backup`] | Writing and restoring backups |
//! | [`cluster`], `stores` | The two traits through which the API knows a cluster |

mod api;
mod auth;
pub mod backup;
pub mod cluster;
mod findings;
mod http;
pub mod mail;
mod routes;
mod shards;
mod stores;

pub use api::{ACTION_LOG, Api, Site};
pub use auth::throttles::Throttles;
pub use auth::{OperatorToken, PeerAddress};
pub use http::blocking;
pub use http::listener::{ACCEPT_PAUSE, serve, serve_challenges, serve_connection, serve_unready};
pub use http::problem::{ApiResult, Problem};
pub use routes::brokers::{BrokerView, describe_brokers};
pub use routes::openapi::document;
pub use routes::router;
pub use routes::server::ListenerView;
pub use stores::Stores;
