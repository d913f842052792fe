//! What the API needs of a cluster. The crate `weirmq-cluster` provides it.

mod status;

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use futures_util::future::BoxFuture;
use weirmq_engine::BrokerId;

pub use self::status::{ClusterStatus, LeaseStatus, NodeStatus, PartitionStatus, StorageStatus};
use crate::http::problem::ApiResult;
use crate::routes::brokers::BrokerView;

/// This server as a node of a cluster.
pub trait ClusterNode: Send + Sync {
    fn status(&self) -> Arc<ClusterStatus>;

    /// Has a request answered on the node that `routing` names. If that is this one, `next` answers it.
    fn dispatch(&self, routing: Routing, request: Request, next: Next) -> BoxFuture<'_, ApiResult<Response>>;

    /// What [`crate::describe_brokers`] gives on another node. It is empty if that does not answer.
    fn fetch_brokers<'a>(
        &'a self,
        node: &'a NodeStatus,
        names: &'a [String],
    ) -> BoxFuture<'a, Vec<Option<BrokerView>>>;
}

/// Where a request must be answered, and what that node needs to know of its client.
pub struct Routing {
    pub destination: Destination,
    /// The broker that the path names, if it exists.
    pub broker: Option<BrokerId>,
    pub client: SocketAddr,
    /// The client has given this node's operator token. Each node may have a `WEIRMQ_ADMIN_TOKEN` of its own.
    pub has_operator_token: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Destination {
    /// The node that runs the broker, for what is about its clients or messages.
    BrokerNode,
    /// For a change to the registry.
    Coordinator,
}

/// An extension that marks a request as sent on by another node. No client can set it.
#[derive(Clone, Copy)]
pub struct Forwarded {
    /// See [`Routing::has_operator_token`].
    pub has_operator_token: bool,
}
