//! Networking between the nodes of a cluster.
//!
//! A client may connect to any node. That node authenticates it, and if another node runs its broker, *relays* it:
//! it opens a *link* to that node, sends a [`RelayHeader`], and then forwards bytes both ways.

mod forward;
mod header;
mod link;
mod router;

pub(crate) use self::forward::{RELAY_READ_BYTES, Relay, RelayEnd};
pub(crate) use self::header::RelayHeader;
pub use self::link::{LINK_NAME, LinkKeys};
pub(crate) use self::link::{accept_link, open_link};
pub use self::router::{ClusterRouter, NodeId};
