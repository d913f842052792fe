//! The HTTP interface. `docs/api.md` describes it, and the OpenAPI document is made from these files.

mod auth;
mod bans;
mod brokers;
mod clients;
mod credentials;
mod explain;
mod extract;
mod groups;
mod listener;
mod messages;
mod metrics;
mod page;
mod plans;
mod problem;
mod queues;
mod server;
mod shards;
mod trace;

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::Response;
use axum::routing::get;
use axum::{Json, Router, middleware};
use ipnet::IpNet;
use parking_lot::RwLock;
use utoipa::OpenApi;
use utoipa::openapi::path::Operation;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Ref, RefOr, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;
use weirmq_engine::{Host, Time};
use weirmq_net::{Guard, Remote};
use weirmq_store::{Clock, StoreHandle};

pub use self::auth::Token;
pub use self::listener::serve;
use self::problem::Problem;
pub use self::server::ListenerView;
use crate::Registry;

/// The target under which the operator's actions are logged.
pub const ACTION_LOG: &str = "actions";
const MAX_BODY_BYTES: usize = 1 << 20;

/// What the handlers work with.
pub struct Api {
    pub registry: Arc<Registry>,
    pub host: Arc<Host>,
    pub remote: Remote,
    pub store: StoreHandle,
    pub guard: Arc<Guard>,
    pub clock: Clock,
    pub token: Token,
    pub data_dir: PathBuf,
    pub site: RwLock<Site>,
}

/// What a reload can change.
#[derive(Default)]
pub struct Site {
    pub listeners: Vec<ListenerView>,
    /// The certificate of the server's own authority, if any listener uses that.
    pub ca_file: Option<PathBuf>,
    pub trusted_proxies: Vec<IpNet>,
}

impl Api {
    fn now(&self) -> Time {
        self.clock.at(Instant::now())
    }

    fn is_trusted_proxy(&self, address: IpAddr) -> bool {
        self.site.read().trusted_proxies.iter().any(|range| range.contains(&address))
    }
}

#[derive(OpenApi)]
#[openapi(
    info(title = "WeirMQ", description = "Brokers, credentials and their use, on one WeirMQ server"),
    components(schemas(Problem))
)]
struct Outline;

fn routes(api: &Arc<Api>) -> Router {
    let parts = [
        server::routes(),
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
    let (guarded, mut document) = parts
        .into_iter()
        .fold(OpenApiRouter::with_openapi(Outline::openapi()), OpenApiRouter::merge)
        .split_for_parts();
    describe_guard(&mut document);
    let (open, open_document) = server::open_routes().split_for_parts();
    document.merge(open_document);
    describe_statuses(&mut document);
    let document = Json(Arc::new(document));
    guarded
        .route_layer(middleware::from_fn_with_state(Arc::clone(api), auth::authenticate))
        .merge(open)
        .route("/api/v1/openapi.json", get(async || document))
        .fallback(async || {
            Problem::new(StatusCode::NOT_FOUND, "there is no such route; see /api/v1/openapi.json")
        })
        .method_not_allowed_fallback(async || {
            Problem::new(StatusCode::METHOD_NOT_ALLOWED, "this route has no such method")
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::map_response(keep_private))
        .with_state(Arc::clone(api))
}

/// Adds what all guarded routes have in common: the token, and problem details.
fn describe_guard(document: &mut utoipa::openapi::OpenApi) {
    let scheme = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", scheme);
    let content = Content::new(Some(Ref::from_schema_name("Problem")));
    let problem = ResponseBuilder::new()
        .description("What went wrong")
        .content("application/problem+json", content)
        .build();
    for operation in operations(document) {
        operation.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
        operation.responses.responses.insert("default".into(), problem.clone().into());
    }
}

/// OpenAPI wants a description of each answer. Where a route gives none, its status says it all.
fn describe_statuses(document: &mut utoipa::openapi::OpenApi) {
    for (status, answer) in operations(document).flat_map(|operation| &mut operation.responses.responses) {
        if let (Ok(status), RefOr::T(answer)) = (status.parse::<StatusCode>(), answer) {
            answer.description = status.canonical_reason().unwrap_or_default().into();
        }
    }
}

fn operations(document: &mut utoipa::openapi::OpenApi) -> impl Iterator<Item = &mut Operation> {
    let items = document.paths.paths.values_mut();
    items.flat_map(|item| [&mut item.get, &mut item.post, &mut item.patch, &mut item.delete]).flatten()
}

/// Answers hold secrets and other people's text, so they are neither to be cached nor guessed at.
async fn keep_private(mut response: Response) -> Response {
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

type Routes = OpenApiRouter<Arc<Api>>;
