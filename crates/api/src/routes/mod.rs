//! The HTTP interface. `docs/api.md` describes it, and the OpenAPI document is made from these files.

mod account;
mod accounts;
mod bans;
mod brokers;
mod clients;
mod cluster;
mod credentials;
mod explain;
mod forward;
mod groups;
pub(crate) mod link;
mod messages;
mod metrics;
pub(crate) mod openapi;
mod plans;
pub(crate) mod portal;
mod queues;
pub(crate) mod server;
mod sign_in;
mod tokens;
mod trace;
mod tunnel;

use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::Response;
use axum::routing::get;
use axum::{Json, Router, middleware};
use utoipa_axum::router::OpenApiRouter;

use crate::http::problem::Problem;
use crate::{Api, auth};

const MAX_BODY_BYTES: usize = 1 << 20;

/// Routes by who may call them.
struct Tiers {
    open: Routes,
    /// Any account. One with `{broker}` in its path is for those who may see that broker.
    guarded: Routes,
    operator: Routes,
}

impl Tiers {
    fn new() -> Self {
        let join = |parts: Vec<Routes>| parts.into_iter().fold(Routes::new(), Routes::merge);
        let guarded = vec![
            server::routes(),
            account::routes(),
            tokens::routes(),
            plans::routes(),
            brokers::routes(),
            credentials::routes(),
            bans::routes(),
            clients::routes(),
            groups::routes(),
            explain::routes(),
            trace::routes(),
            metrics::routes(),
            messages::routes(),
        ];
        let operator = vec![
            server::operator_routes(),
            accounts::operator_routes(),
            bans::operator_routes(),
            cluster::operator_routes(),
            metrics::operator_routes(),
        ];
        Self {
            open: server::open_routes().merge(sign_in::open_routes()),
            guarded: join(guarded),
            operator: join(operator),
        }
    }
}

pub(crate) fn routes(api: &Arc<Api>) -> Router {
    let (Tiers { open, guarded, operator }, document) = (Tiers::new(), Json(Arc::new(openapi::document())));
    let direct = middleware::from_fn_with_state(Arc::clone(api), forward::direct);
    Router::from(operator)
        .route_layer(middleware::from_fn(auth::admit_operator))
        .merge(guarded)
        .route_layer(direct.clone())
        .route_layer(middleware::from_fn_with_state(Arc::clone(api), auth::authenticate))
        .merge(Router::from(open).route_layer(direct))
        .route("/api/v1/openapi.json", get(async || document))
        .route("/mqtt", get(tunnel::open))
        .fallback(portal::serve)
        .method_not_allowed_fallback(async || {
            Problem::new(StatusCode::METHOD_NOT_ALLOWED, "this route has no such method")
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::map_response(keep_private))
        .with_state(Arc::clone(api))
}

/// Answers hold secrets and other people's text, so they are neither to be cached nor guessed at.
async fn keep_private(mut response: Response) -> Response {
    response.headers_mut().entry(header::CACHE_CONTROL).or_insert(HeaderValue::from_static("no-store"));
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

type Routes = OpenApiRouter<Arc<Api>>;
