//! Which brokers there are, who may connect to them, what is wrong with a client, and the HTTP interface.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.

pub mod auth;
pub mod cluster;
pub mod error;
pub mod names;
pub mod registry;
pub mod secrets;
pub mod timestamp;

pub use auth::Admission;
pub use error::Error;
pub use names::{DEFAULT_BROKER, OPERATOR, SANDBOX_BROKER, check_name, parse_range};
pub use registry::rows::USAGE as USAGE_KEYS;
pub use registry::{AccountRules, Hosting, Issued, Registry, Rows, Saving};
pub use secrets::random_secret;
