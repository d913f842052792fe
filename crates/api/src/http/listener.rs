//! Taking HTTP connections, with or without TLS, within limits.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::Request;
use axum::routing::get;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;
use weirmq_net::OpenSockets;

use super::problem::Problem;
use crate::Api;
use crate::auth::PeerAddress;

/// For the TLS handshake, and for the head of each request.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a client may leave an answer unread. A backup keeps the segments that it has yet to read for
/// that long, unless the disk runs short of space.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_HEAD_BYTES: usize = 64 << 10;
/// After a failure to accept, as when the process has no file descriptor left.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves on a non-blocking socket until the future is dropped. One address may have a quarter of
/// `max_connections`, and at least four.
pub async fn serve(
    api: Arc<Api>,
    socket: std::net::TcpListener,
    tls: Option<Arc<rustls::ServerConfig>>,
    max_connections: usize,
) -> io::Result<()> {
    let routes = crate::routes::router(&api);
    serve_routes(routes, |address| api.is_trusted_proxy(address), socket, tls, max_connections).await
}

/// The same for a node that is yet to join its cluster. It is healthy, and gives `why` for all else.
pub async fn serve_unready(
    why: tokio::sync::watch::Receiver<String>,
    socket: std::net::TcpListener,
    tls: Option<Arc<rustls::ServerConfig>>,
    max_connections: usize,
) -> io::Result<()> {
    let routes = Router::new()
        .route("/healthz", get("ok\n"))
        .fallback(async move || Problem::unavailable(&*why.borrow()));
    serve_routes(routes, |_| true, socket, tls, max_connections).await
}

async fn serve_routes(
    routes: Router,
    is_trusted_proxy: impl Fn(IpAddr) -> bool,
    socket: std::net::TcpListener,
    tls: Option<Arc<rustls::ServerConfig>>,
    max_connections: usize,
) -> io::Result<()> {
    let listener = TcpListener::from_std(socket)?;
    let permits = Arc::new(Semaphore::new(max_connections));
    let sockets = OpenSockets::default();
    loop {
        let permit = Arc::clone(&permits).acquire_owned().await.expect("the semaphore is never closed");
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let limit = if is_trusted_proxy(peer.ip()) { usize::MAX } else { (max_connections / 4).max(4) };
        let Some(ticket) = sockets.take(peer.ip(), limit as u64) else { continue };
        // These fail only on a connection that is already dead.
        let _ = stream
            .set_nodelay(true)
            .and(weirmq_net::enable_tcp_keepalive(&stream))
            .and(socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(STALL_TIMEOUT)));
        let routes = routes.clone();
        let tls = tls.clone().map(TlsAcceptor::from);
        tokio::spawn(async move {
            let _held = (permit, ticket);
            match tls {
                None => serve_connection(stream, peer, routes).await,
                Some(tls) => match timeout(HEAD_TIMEOUT, tls.accept(stream)).await {
                    Ok(Ok(stream)) => serve_connection(stream, peer, routes).await,
                    _ => tracing::debug!(%peer, "did not finish its TLS handshake for HTTP"),
                },
            }
        });
    }
}

/// Answers requests on one connection until it ends.
pub async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    peer: SocketAddr,
    routes: Router,
) {
    let service = routes.map_request(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(PeerAddress(peer));
        request
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
    if let Err(error) = builder
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service))
        .with_upgrades()
        .await
    {
        tracing::debug!(%peer, "an HTTP connection ended: {error}");
    }
}
