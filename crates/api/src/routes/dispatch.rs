//! Which node of a cluster must answer each route.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::rejection::RawPathParamsRejection;
use axum::extract::{MatchedPath, RawPathParams, Request, State};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;

use crate::Api;
use crate::auth::caller::Caller;
use crate::auth::{ClientAddress, PeerAddress};
use crate::cluster::{Destination, Routing};
use crate::http::problem::ApiResult;

/// Middleware that hands a request to the cluster, unless this node can answer it in any case.
pub(super) async fn dispatch(
    State(api): State<Arc<Api>>,
    ClientAddress(address): ClientAddress,
    route: MatchedPath,
    params: Result<RawPathParams, RawPathParamsRejection>,
    request: Request,
    next: Next,
) -> ApiResult<Response> {
    let (Some(cluster), Some(destination)) = (&api.cluster, destination(request.method(), route.as_str()))
    else {
        return Ok(next.run(request).await);
    };
    let name = params.iter().flatten().find(|(key, _)| *key == "broker").map(|(_, name)| name);
    let PeerAddress(peer) = *request.extensions().get().expect("the listener names the peer");
    let routing = Routing {
        destination,
        broker: name.and_then(|name| Some(api.registry.auth_index().broker(name)?.id())),
        client: SocketAddr::new(address, peer.port()),
        has_operator_token: request.extensions().get::<Caller>().is_some_and(|caller| caller.key().is_none()),
    };
    cluster.dispatch(routing, request, next).await
}

/// `None` if any node can answer from its own copy of the registry.
fn destination(method: &Method, route: &str) -> Option<Destination> {
    let is_in_registry = |rest: &str| match rest.split('/').nth(1) {
        None
        | Some("credentials" | "roles" | "authenticators" | "bans" | "members" | "invitations" | "audit") => {
            true
        }
        // Only the node that runs one knows its state, and can test it.
        Some("connectors") => !matches!(*method, Method::GET | Method::HEAD | Method::POST),
        Some(_) => false,
    };
    match route.strip_prefix("/api/v1/brokers/{broker}") {
        Some(rest) if !is_in_registry(rest) => Some(Destination::BrokerNode),
        _ if method.is_safe() => None,
        _ => Some(Destination::Coordinator),
    }
}
