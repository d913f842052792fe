//! The HTTP interface. `docs/api.md` describes it, and the OpenAPI document is made from these files.

mod account;
mod accounts;
mod auth;
mod bans;
mod brokers;
mod caller;
mod clients;
mod cluster;
mod cookies;
mod credentials;
mod explain;
mod extract;
mod forward;
mod groups;
mod link;
mod listener;
mod messages;
mod metrics;
mod openapi;
mod page;
mod passwords;
mod plans;
mod portal;
mod problem;
mod queues;
mod server;
mod shards;
mod sign_in;
mod throttles;
mod tokens;
mod trace;
mod tunnel;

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
use utoipa_axum::router::OpenApiRouter;
use weirmq_engine::Clock;
use weirmq_engine::{Partition, Time};
use weirmq_net::{AddressLimiter, WorkerPool};

pub use self::auth::Token;
pub use self::link::serve_link;
pub use self::listener::{serve, serve_unready};
pub use self::openapi::document;
use self::problem::Problem;
pub use self::server::ListenerView;
pub use self::throttles::Throttles;
use crate::cluster::{Peers, Stores};
use weirmq_registry::Registry;
use weirmq_registry::moment::Timestamp;
use weirmq_registry::registry::rows::KeyRow;
use weirmq_registry::secrets::Digest;

/// The target under which the operator's actions are logged.
pub const ACTION_LOG: &str = "actions";
const MAX_BODY_BYTES: usize = 1 << 20;

/// What the handlers work with.
pub struct Api {
    pub registry: Arc<Registry>,
    pub host: Arc<Partition>,
    pub remote: WorkerPool,
    pub stores: Arc<dyn Stores>,
    /// In a cluster.
    pub peers: Option<Peers>,
    pub guard: Arc<AddressLimiter>,
    pub clock: Clock,
    pub token: Token,
    pub data_dir: PathBuf,
    pub site: RwLock<Site>,
    pub throttles: Throttles,
    pub portal: portal::Files,
}

/// What a reload can change.
#[derive(Default)]
pub struct Site {
    /// Where people reach the portal, without a slash at its end.
    pub url: String,
    pub listeners: Vec<ListenerView>,
    /// The place of `/mqtt` in [`weirmq_registry::Hosting::anonymous`].
    pub own_listener: usize,
    /// The certificate of the server's own authority, if any listener uses that.
    pub ca_file: Option<PathBuf>,
    pub ca_certificate: Option<String>,
    pub trusted_proxies: Vec<IpNet>,
}

impl Site {
    /// The secret is in the fragment, which no proxy logs and no link preview uses up.
    pub fn login_link(&self, secret: &str) -> String {
        format!("{}/login#{secret}", self.url)
    }

    fn is_https(&self) -> bool {
        self.url.starts_with("https:")
    }
}

impl Api {
    fn now(&self) -> Time {
        self.clock.at(Instant::now())
    }

    fn find_key(&self, secret: &str) -> Option<Arc<KeyRow>> {
        let key = self.registry.logins().read().keys.get(&Digest::of(secret.as_bytes())).cloned();
        key.filter(|key| key.expires_at.is_none_or(|at| at > Timestamp::now()))
    }

    fn is_trusted_proxy(&self, address: IpAddr) -> bool {
        self.site.read().trusted_proxies.iter().any(|range| range.contains(&address))
    }
}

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

fn routes(api: &Arc<Api>) -> Router {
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
