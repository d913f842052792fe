//! Networking between the nodes of a cluster.

pub(crate) mod router;
