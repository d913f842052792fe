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
use crate::auth::Peer;

/// For the TLS handshake, and for the head of each request.
const HEAD_TIME: Duration = Duration::from_secs(10);
/// How long a client may leave an answer unread. A backup keeps the segments that it has yet to read for
/// that long, unless the disk runs short of space.
const STALL_TIME: Duration = Duration::from_secs(60);
const MAX_HEAD_BYTES: usize = 64 << 10;
pub(crate) const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves on a non-blocking socket until the future is dropped. One address may have a quarter of
/// `most_connections`, and at least four.
pub async fn serve(
    api: Arc<Api>,
    socket: std::net::TcpListener,
    tls: Option<Arc<rustls::ServerConfig>>,
    most_connections: usize,
) -> io::Result<()> {
    let routes = crate::routes::routes(&api);
    serve_routes(routes, |address| api.is_trusted_proxy(address), socket, tls, most_connections).await
}

/// The same for a node that is yet to join its cluster. It is healthy, and gives `why` for all else.
pub async fn serve_unready(
    why: tokio::sync::watch::Receiver<String>,
    socket: std::net::TcpListener,
    tls: Option<Arc<rustls::ServerConfig>>,
    most_connections: usize,
) -> io::Result<()> {
    let routes = Router::new()
        .route("/healthz", get("ok\n"))
        .fallback(async move || Problem::unavailable(&*why.borrow()));
    serve_routes(routes, |_| true, socket, tls, most_connections).await
}

async fn serve_routes(
    routes: Router,
    is_trusted_proxy: impl Fn(IpAddr) -> bool,
    socket: std::net::TcpListener,
    tls: Option<Arc<rustls::ServerConfig>>,
    most_connections: usize,
) -> io::Result<()> {
    let listener = TcpListener::from_std(socket)?;
    let (seats, sockets) = (Arc::new(Semaphore::new(most_connections)), OpenSockets::default());
    loop {
        let seat = Arc::clone(&seats).acquire_owned().await.expect("the semaphore is never closed");
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let limit = if is_trusted_proxy(peer.ip()) { usize::MAX } else { (most_connections / 4).max(4) };
        let Some(ticket) = sockets.take(peer.ip(), limit as u64) else { continue };
        // These fail only on a connection that is already dead.
        let _ = stream
            .set_nodelay(true)
            .and(socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(STALL_TIME)));
        let (routes, tls) = (routes.clone(), tls.clone().map(TlsAcceptor::from));
        tokio::spawn(async move {
            let _held = (seat, ticket);
            match tls {
                None => converse(stream, peer, routes).await,
                Some(tls) => match timeout(HEAD_TIME, tls.accept(stream)).await {
                    Ok(Ok(stream)) => converse(stream, peer, routes).await,
                    _ => tracing::debug!(%peer, "did not finish its TLS handshake for HTTP"),
                },
            }
        });
    }
}

pub(crate) async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    peer: SocketAddr,
    routes: Router,
) {
    let service = routes.map_request(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(Peer(peer));
        request
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIME).max_buf_size(MAX_HEAD_BYTES);
    if let Err(error) = builder
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service))
        .with_upgrades()
        .await
    {
        tracing::debug!(%peer, "an HTTP connection ended: {error}");
    }
}
