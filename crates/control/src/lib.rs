//! Who may connect, and the HTTP interface.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.

mod admission;
pub mod http;

pub use admission::Admission;
