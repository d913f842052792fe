//! Which brokers there are, who may connect to them, what is wrong with a client, and the HTTP interface.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.

mod admission;
pub mod backup;
pub mod cluster;
mod error;
mod findings;
pub mod http;
mod moment;
mod names;
mod registry;
mod secrets;

pub use admission::Admission;
pub use error::Error;
pub use names::{DEFAULT_BROKER, OPERATOR, SANDBOX_BROKER, check_name, parse_range};
pub use registry::rows::USAGE as USAGE_KEYS;
pub use registry::{AccountRules, Hosting, Issued, Registry, Rows, Saving};
pub use secrets::random_secret;
