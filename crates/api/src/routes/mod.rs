//! The routes. `docs/api.md` describes them, and the OpenAPI document is made from these files.

mod account;
mod accounts;
pub(crate) mod acme;
mod apply;
mod audit;
mod authenticators;
mod bans;
pub(crate) mod brokers;
mod clients;
mod cluster;
mod connector_trials;
mod connectors;
mod credential_spec;
mod credentials;
mod dispatch;
mod email;
mod explain;
mod groups;
mod invitations;
mod members;
mod messages;
mod metrics;
pub(crate) mod openapi;
mod plans;
pub(crate) mod portal;
mod queues;
mod retained;
mod roles;
pub(crate) mod server;
mod sign_in;
mod sign_up;
mod sso;
mod tokens;
mod trace;
mod usage;
mod websocket;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::handler::Handler;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::Response;
use axum::routing::get;
use axum::{Json, Router, middleware};
use utoipa_axum::router::OpenApiRouter;

use crate::http::problem::Problem;
use crate::{Api, auth};

const MAX_BODY_BYTES: usize = 1 << 20;

/// Routes by who may call them.
struct RouteGroups {
    open: Routes,
    /// Any account. One with `{broker}` in its path is for those who may see that broker, and
    /// for a change its owner and admins.
    authenticated: Routes,
    operator: Routes,
}

impl RouteGroups {
    fn new() -> Self {
        let join = |parts: Vec<Routes>| parts.into_iter().fold(Routes::new(), Routes::merge);
        let authenticated = vec![
            server::routes(),
            account::routes(),
            email::routes(),
            sso::routes(),
            tokens::routes(),
            plans::routes(),
            brokers::routes(),
            members::routes(),
            invitations::routes(),
            usage::routes(),
            audit::routes(),
            credentials::routes(),
            roles::routes(),
            authenticators::routes(),
            connectors::routes(),
            connector_trials::routes(),
            apply::routes(),
            bans::routes(),
            clients::routes(),
            groups::routes(),
            explain::routes(),
            trace::routes(),
            metrics::routes(),
            messages::routes(),
            retained::routes(),
        ];
        let operator = vec![
            server::operator_routes(),
            accounts::operator_routes(),
            bans::operator_routes(),
            cluster::operator_routes(),
            metrics::operator_routes(),
        ];
        let open = vec![
            server::open_routes(),
            sign_in::open_routes(),
            sign_up::open_routes(),
            email::open_routes(),
            sso::open_routes(),
            invitations::open_routes(),
        ];
        Self { open: join(open), authenticated: join(authenticated), operator: join(operator) }
    }
}

/// All routes. Each request must have a [`crate::PeerAddress`].
pub fn router(api: &Arc<Api>) -> Router {
    let RouteGroups { open, authenticated, operator } = RouteGroups::new();
    let document = Json(Arc::new(openapi::document()));
    let dispatch = middleware::from_fn_with_state(Arc::clone(api), dispatch::dispatch);
    let save_audit_log = middleware::from_fn_with_state(Arc::clone(api), audit::save_before_answering);
    Router::from(operator)
        .route_layer(middleware::from_fn(auth::require_operator))
        .merge(authenticated)
        .route_layer(save_audit_log.clone())
        .route_layer(dispatch.clone())
        .route_layer(middleware::from_fn_with_state(Arc::clone(api), auth::authenticate))
        .merge(Router::from(open).route_layer(save_audit_log).route_layer(dispatch))
        .route("/api/v1/openapi.json", get(async || document))
        .route("/mqtt", get(websocket::open))
        .route(acme::PATH, get(acme::answer))
        .fallback(fallback)
        .method_not_allowed_fallback(async || {
            Problem::new(StatusCode::METHOD_NOT_ALLOWED, "this route has no such method")
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::map_response(add_security_headers))
        .with_state(Arc::clone(api))
}

/// MQTT libraries differ in the path that they ask for, so a WebSocket is served on any that has no route.
async fn fallback(State(api): State<Arc<Api>>, request: Request) -> Response {
    if request.headers().contains_key(header::SEC_WEBSOCKET_KEY) {
        websocket::open.call(request, api).await
    } else {
        portal::serve.call(request, api).await
    }
}

/// Answers hold secrets and other people's text, so they are neither to be cached nor guessed at.
async fn add_security_headers(mut response: Response) -> Response {
    response.headers_mut().entry(header::CACHE_CONTROL).or_insert(HeaderValue::from_static("no-store"));
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

type Routes = OpenApiRouter<Arc<Api>>;
