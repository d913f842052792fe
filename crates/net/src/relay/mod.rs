//! Relaying clients between the nodes of a cluster.
//!
//! A client may connect to any node. That node authenticates it, and if another node runs its broker, *relays* it:
//! it opens a [`crate::Channel`] to that node, sends a [`RelayHeader`], and then forwards bytes both ways.

mod forward;
mod header;
mod router;

pub(crate) use self::forward::{Relay, RelayEnd};
pub(crate) use self::header::RelayHeader;
pub use self::router::{ClusterRouter, NodeId, OpeningChannel};
