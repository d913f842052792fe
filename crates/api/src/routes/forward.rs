//! In a cluster, sending each request to the node that can answer it.
//!
//! What is about a broker's clients or messages goes to the node that runs it. A change to the
//! directory goes to the coordinator. Any node can answer the rest from its own copy.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{MatchedPath, RawPathParams, Request, State};
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use futures_util::future::join_all;

use super::link::{Forwarded, OPERATOR_HEADER, PEER_HEADER};
use crate::Api;
use crate::auth::caller::{Caller, blocking};
use crate::auth::{Address, Peer};
use crate::cluster::{Node, Peers, View};
use crate::http::problem::{Answer, Problem};

/// How long a request waits for a broker that is between two nodes.
const MOVING_TIME: Duration = Duration::from_secs(5);

#[derive(Debug, PartialEq)]
enum Target {
    Anywhere,
    Runner,
    Coordinator,
}

fn target(method: &Method, route: &str) -> Target {
    let is_in_directory = |rest: &str| matches!(rest.split('/').nth(1), None | Some("credentials" | "bans"));
    match route.strip_prefix("/api/v1/brokers/{broker}") {
        Some(rest) if !is_in_directory(rest) => Target::Runner,
        _ if method.is_safe() => Target::Anywhere,
        _ => Target::Coordinator,
    }
}

pub(crate) async fn direct(
    State(api): State<Arc<Api>>,
    Address(address): Address,
    route: MatchedPath,
    params: Result<RawPathParams, axum::extract::rejection::RawPathParamsRejection>,
    request: Request,
    next: Next,
) -> Answer<Response> {
    let target = target(request.method(), route.as_str());
    let Some(peers) = api.peers.as_ref().filter(|_| target != Target::Anywhere) else {
        return Ok(next.run(request).await);
    };
    let name = params.iter().flatten().find(|(key, _)| *key == "broker").map(|(_, name)| name);
    let broker = name.and_then(|name| Some(api.registry.logins().read().brokers.get(name)?.id()));
    let choose = |view: &View| match (&target, broker) {
        (Target::Runner, Some(broker)) => view.runner_of(broker).cloned(),
        (Target::Runner, None) => view.node(view.me).cloned(),
        _ => view.coordinator().cloned(),
    };
    if request.extensions().get::<Forwarded>().is_none() {
        let _ = tokio::time::timeout(
            MOVING_TIME,
            peers.until(|view| !view.is_in_touch || choose(view).is_some()),
        )
        .await;
        let view = peers.view();
        match choose(&view).filter(|_| view.is_in_touch) {
            Some(node) if node.id == view.me => {}
            Some(node) => return forward(peers, &node, address, request).await,
            None => return Err(view.busy().map_or_else(Problem::stopping, Problem::unavailable)),
        }
    }
    if target == Target::Runner {
        return Ok(next.run(request).await);
    }
    let registry = Arc::clone(&api.registry);
    blocking(move || Ok(registry.refresh()?)).await?;
    let response = next.run(request).await;
    // So that the caller finds the change in force on whichever node they turn to next.
    if response.status().is_success() {
        let view = peers.view();
        let others = view.nodes.iter().filter(|node| node.id != view.me && !node.is_silent);
        join_all(others.map(|node| peers.ask::<()>(node, "/link/settle", &broker))).await;
    }
    Ok(response)
}

async fn forward(
    peers: &Peers,
    node: &Node,
    address: std::net::IpAddr,
    mut request: Request,
) -> Answer<Response> {
    let Peer(peer) = *request.extensions().get().expect("the listener names the peer");
    // Each node may have a WEIRMQ_ADMIN_TOKEN of its own.
    let has_own_token = request.extensions().get::<Caller>().is_some_and(|caller| caller.key.is_none());
    let (headers, peer) = (request.headers_mut(), SocketAddr::new(address, peer.port()));
    for name in ["x-forwarded-for", "connection", "upgrade"] {
        headers.remove(name);
    }
    headers.insert(PEER_HEADER, peer.to_string().try_into().expect("an address is ASCII"));
    headers.insert(OPERATOR_HEADER, HeaderValue::from(u16::from(has_own_token)));
    peers.send(node, request).await.map_err(|error| {
        tracing::debug!("the node at {} did not answer: {error:?}", node.address);
        let detail = format_args!(
            "the node {} does not answer, and may or may not have acted; try again shortly",
            node.name
        );
        Problem::new(StatusCode::SERVICE_UNAVAILABLE, detail)
    })
}
