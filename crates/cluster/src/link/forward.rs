//! Having each API request answered by the node that can answer it.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::http::HeaderValue;
use axum::middleware::Next;
use axum::response::Response;
use futures_util::future::{BoxFuture, join_all};
use tokio::time::timeout;
use weirmq_api::cluster::{ClusterNode, ClusterStatus, Destination, Forwarded, NodeStatus, Routing};
use weirmq_api::{ApiResult, BrokerView, Problem};

use super::{BROKERS_PATH, CLIENT_HEADER, OPERATOR_HEADER, Peers, REFRESH_PATH};

/// How long a request waits for a broker that is between two nodes.
const MOVING_TIMEOUT: Duration = Duration::from_secs(5);

impl ClusterNode for Peers {
    fn status(&self) -> Arc<ClusterStatus> {
        Self::status(self)
    }

    fn dispatch(&self, routing: Routing, request: Request, next: Next) -> BoxFuture<'_, ApiResult<Response>> {
        Box::pin(dispatch(self, routing, request, next))
    }

    fn fetch_brokers<'a>(
        &'a self,
        node: &'a NodeStatus,
        names: &'a [String],
    ) -> BoxFuture<'a, Vec<Option<BrokerView>>> {
        Box::pin(async move { self.call(node, BROKERS_PATH, &names).await.unwrap_or_default() })
    }
}

async fn dispatch(peers: &Peers, routing: Routing, request: Request, next: Next) -> ApiResult<Response> {
    // A request is forwarded at most once.
    if request.extensions().get::<Forwarded>().is_none() {
        let is_decided = peers.until(|status| !status.has_lease() || choose_node(status, &routing).is_some());
        let _ = timeout(MOVING_TIMEOUT, is_decided).await;
        let status = peers.status();
        match choose_node(&status, &routing).filter(|_| status.has_lease()) {
            Some(node) if node.id == status.me => {}
            Some(node) => return forward(peers, node, &routing, request).await,
            None => return Err(status.busy().map_or_else(Problem::stopping, Problem::unavailable)),
        }
    }
    if routing.destination == Destination::BrokerNode {
        return Ok(next.run(request).await);
    }
    peers.refresh_registry().await?;
    let response = next.run(request).await;
    // So that the caller finds the change in force on whichever node they turn to next.
    if response.status().is_success() {
        let status = peers.status();
        let others = status.nodes.iter().filter(|node| node.id != status.me && !node.is_silent);
        join_all(others.map(|node| peers.call::<()>(node, REFRESH_PATH, &routing.broker))).await;
    }
    Ok(response)
}

fn choose_node<'a>(status: &'a ClusterStatus, routing: &Routing) -> Option<&'a NodeStatus> {
    match (routing.destination, routing.broker) {
        (Destination::BrokerNode, Some(broker)) => status.node_running(broker),
        // This node can say that there is no such broker.
        (Destination::BrokerNode, None) => status.node(status.me),
        (Destination::Coordinator, _) => status.coordinator(),
    }
}

async fn forward(
    peers: &Peers,
    node: &NodeStatus,
    routing: &Routing,
    mut request: Request,
) -> ApiResult<Response> {
    let headers = request.headers_mut();
    for name in ["x-forwarded-for", "connection", "upgrade"] {
        headers.remove(name);
    }
    headers.insert(CLIENT_HEADER, routing.client.to_string().try_into().expect("an address is ASCII"));
    headers.insert(OPERATOR_HEADER, HeaderValue::from(u16::from(routing.has_operator_token)));
    peers.send(node, request).await.map_err(|error| {
        tracing::debug!("the node at {} did not answer: {error:?}", node.address);
        Problem::unavailable(format_args!(
            "the node {} does not answer, and may or may not have acted; try again shortly",
            node.name
        ))
    })
}
