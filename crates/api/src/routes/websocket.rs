//! MQTT over WebSocket on the HTTP port, so that one open port is enough for the portal.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{self, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;
use weirmq_net::{ConnectionSource, Tunnel, WebRequest};

use crate::Api;
use crate::auth::{ServerName, client_address};
use crate::http::problem::{ApiResult, Problem};

/// How long the client has to close its end once the worker has.
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);
/// About what carrying one connection takes: a buffer in each direction, those of HTTP, and any of TLS.
const TUNNEL_BYTES: usize = 40 << 10;

/// A cookie counts for nothing here: the client logs in with its CONNECT, as on any listener.
pub(crate) async fn open(State(api): State<Arc<Api>>, mut request: Request) -> ApiResult<Response> {
    let source = ConnectionSource {
        listener: api.site.read().websocket_listener,
        peer: client_address(&api, request.extensions(), request.headers()),
    };
    let upgrade = hyper::upgrade::on(&mut request);
    let web_request = WebRequest::from_headers(request.headers());
    let server_name = request.extensions_mut().remove().and_then(|ServerName(name)| name);
    let response = weirmq_net::answer_upgrade(&request.map(drop)).map_err(|why| {
        api.workers.record_failed_upgrade(source, why.clone());
        Problem::new(StatusCode::BAD_REQUEST, format_args!("this path serves MQTT over WebSocket: {why}"))
    })?;
    let tunnel = api
        .workers
        .tunnel(source, web_request, server_name)
        .map_err(|error| Problem::new(StatusCode::SERVICE_UNAVAILABLE, error))?;
    tokio::spawn(async move {
        if let Err(error) = copy_both_ways(upgrade, tunnel).await {
            tracing::debug!(peer = %source.peer, "a WebSocket on the HTTP port ended: {error}");
        }
    });
    Ok(response.map(|()| Body::empty()))
}

async fn copy_both_ways(
    upgrade: OnUpgrade,
    Tunnel { socket, permits: _permits, mut charge }: Tunnel,
) -> io::Result<()> {
    charge.set(TUNNEL_BYTES);
    let (mut from_client, mut to_client) = io::split(TokioIo::new(upgrade.await.map_err(io::Error::other)?));
    let (mut from_worker, mut to_worker) = UnixStream::from_std(socket)?.into_split();
    // Dropping `to_worker` tells the worker that the input has ended, however that came.
    let mut inward = tokio::spawn(async move { io::copy(&mut from_client, &mut to_worker).await });
    let outcome = io::copy(&mut from_worker, &mut to_client).await;
    let _ = timeout(LINGER_TIMEOUT, async { (to_client.shutdown().await, (&mut inward).await) }).await;
    inward.abort();
    outcome.map(drop)
}
