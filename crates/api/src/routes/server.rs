//! The server as a whole: health, addresses and backup.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use serde::{Deserialize, Serialize};
use tokio_util::io::{ReaderStream, SyncIoBridge};
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_net::CertificateInUse;
use weirmq_registry::{RegistryState, Timestamp};

use super::Routes;
use crate::Api;
use crate::auth::caller::Caller;
use crate::backup::Backup;
use crate::http::blocking;
use crate::http::problem::{ApiResult, Problem};

const CHUNK_BYTES: usize = 256 << 10;

pub fn open_routes() -> Routes {
    Routes::new().routes(routes!(health)).routes(routes!(readiness))
}

pub fn routes() -> Routes {
    Routes::new().routes(routes!(show_server))
}

pub fn operator_routes() -> Routes {
    Routes::new().routes(routes!(back_up))
}

#[derive(Serialize, ToSchema)]
#[schema(as = Server)]
struct ServerView {
    version: &'static str,
    workers: usize,
    /// In a cluster, the name of the node that answers. Workers, listeners and memory are its own.
    node: Option<String>,
    listeners: Vec<ListenerView>,
    /// With this, the TLS server name `BROKER.DOMAIN` chooses a broker.
    broker_domain: Option<String>,
    /// In PEM: the certificate that clients of a listener with `own_ca` must trust.
    ca_certificate: Option<String>,
    /// Where that is on the server. This and the next three are for the operator alone.
    ca_file: Option<String>,
    /// The bytes held for clients, which count against `max_memory`.
    memory: Option<u64>,
    max_memory: Option<u64>,
    /// The certificates that the server has loaded from files, or has got by ACME.
    certificates: Option<Vec<CertificateView>>,
    /// For the operator: why the last attempt to get a certificate by ACME has failed, if it has.
    acme_failure: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Certificate)]
struct CertificateView {
    #[schema(pattern = "^(server|client_ca|own_ca|acme)$")]
    role: &'static str,
    /// For `acme`, the type of its key.
    file: String,
    subject: String,
    expires_at: Timestamp,
    expired: bool,
    /// What to do, if it has expired, soon will, or is not valid yet.
    warning: Option<String>,
}

impl CertificateView {
    fn new(certificate: &CertificateInUse) -> Self {
        let now = Timestamp::now().0;
        Self {
            role: certificate.role.name(),
            file: certificate.file.display().to_string(),
            subject: certificate.validity.subject.clone(),
            expires_at: Timestamp(certificate.validity.not_after),
            expired: certificate.validity.is_expired(now),
            warning: certificate.warning(now),
        }
    }
}

/// One address at which clients find a listener.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[schema(as = Listener)]
pub struct ListenerView {
    pub url: String,
    /// The broker of all its clients, whose usernames then need no `@broker`.
    pub broker: Option<String>,
    /// The broker that anonymous clients join.
    pub anonymous: Option<String>,
    /// Its certificate is from the server's own CA.
    pub own_ca: bool,
    /// Clients need a certificate.
    pub mutual_tls: bool,
}

/// Whether the server runs
#[utoipa::path(get, path = "/healthz", responses((status = OK, body = String)))]
async fn health() -> &'static str {
    "ok\n"
}

/// Whether the server takes new clients
#[utoipa::path(get, path = "/readyz", responses((status = OK, body = String), (status = SERVICE_UNAVAILABLE, body = Problem)))]
async fn readiness(State(api): State<Arc<Api>>) -> ApiResult<&'static str> {
    match why_not_ready(&api) {
        Some(why) => Err(Problem::unavailable(why)),
        None => Ok("ok\n"),
    }
}

pub(super) fn why_not_ready(api: &Api) -> Option<String> {
    let cluster = api.cluster_status();
    if let Some(busy) = cluster.as_ref().and_then(|status| status.busy()) {
        return Some(busy.to_string());
    }
    let why = if cluster.is_some_and(|status| !status.has_settled) {
        "this node is taking on its share of the partitions"
    } else if api.stores.stats().is_stalled {
        "the disk has no space for commits"
    } else if api.partition.journal.is_overloaded() {
        "the disk is too far behind"
    } else if api.partition.memory.is_spent() {
        "the server is short of memory (max_memory)"
    } else {
        return None;
    };
    Some(why.into())
}

/// The server's version, addresses and memory
#[utoipa::path(get, path = "/api/v1/server", responses((status = OK, body = ServerView)))]
async fn show_server(caller: Caller) -> ApiResult<Json<ServerView>> {
    caller.read(|registry, caller| Ok(Json(describe_server(registry, caller)))).await
}

fn describe_server(registry: &RegistryState, caller: &Caller) -> ServerView {
    let api = caller.api();
    let is_operator = caller.is_operator();
    let acme_failure = api.acme_failure(registry).filter(|_| is_operator);
    let site = api.site.read();
    let may_see = |name: &String| {
        is_operator || registry.brokers().get(name).is_ok_and(|entry| caller.may_see(entry.row()))
    };
    ServerView {
        version: env!("CARGO_PKG_VERSION"),
        workers: api.partition.workers(),
        node: api.cluster_status().map(|status| status.name.clone()),
        listeners: site
            .listeners
            .iter()
            .filter(|listener| listener.broker.as_ref().is_none_or(may_see))
            .cloned()
            .collect(),
        broker_domain: registry.hosting().broker_domain.clone(),
        acme_failure,
        ca_certificate: site.ca_certificate.clone(),
        ca_file: site.ca_file.as_ref().filter(|_| is_operator).map(|path| path.display().to_string()),
        memory: is_operator.then(|| api.partition.memory.used()),
        max_memory: Some(api.partition.memory.budget()).filter(|&bytes| is_operator && bytes != u64::MAX),
        certificates: is_operator.then(|| site.certificates.iter().map(CertificateView::new).collect()),
    }
}

/// A backup of the whole server
///
/// An archive that a failure has cut short lacks its manifest, and does not restore.
#[utoipa::path(get, path = "/api/v1/backup", responses((status = OK, content_type = "application/x-tar")))]
async fn back_up(caller: Caller) -> ApiResult<impl IntoResponse> {
    // A backup holds the operator's own token.
    caller.forbid_api_token("take a backup")?;
    caller.audit("began a backup");
    let api = Arc::clone(caller.api());
    let backup =
        blocking(move || Backup::take(&api.registry, &*api.stores).map_err(Problem::internal)).await?;
    let (reader, writer) = tokio::io::duplex(CHUNK_BYTES);
    let writer = SyncIoBridge::new(writer);
    tokio::task::spawn_blocking(move || {
        if let Err(error) = backup.write(&caller.api().data_dir, writer) {
            tracing::warn!("a backup was not finished: {error}");
        }
    });
    Ok((
        [(header::CONTENT_TYPE, "application/x-tar")],
        Body::from_stream(ReaderStream::with_capacity(reader, CHUNK_BYTES)),
    ))
}
