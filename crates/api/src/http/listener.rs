//! Taking HTTP connections, with or without TLS, within limits.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::http::Request;
use axum::routing::get;
use axum::{Extension, Router};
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
use weirmq_net::{ConnectionSource, OpenSockets};

use super::problem::Problem;
use crate::Api;
use crate::auth::{PeerAddress, ServerName};

/// For the first byte, for the TLS handshake, and for the head of each request.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a client may leave an answer unread. A backup keeps the segments that it has yet to read for
/// that long, unless the disk runs short of space.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_HEAD_BYTES: usize = 64 << 10;
/// Enough of a misdirected CONNECT to name its client.
const PEEK_BYTES: usize = 512;
const CHALLENGE_CONNECTIONS: usize = 64;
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
    serve_routes(crate::routes::router(&api), Some(api), socket, tls, max_connections).await
}

/// The same for the port on which a CA checks the server's names. It sends all else to the portal.
pub async fn serve_challenges(api: Arc<Api>, socket: std::net::TcpListener) -> io::Result<()> {
    serve_routes(crate::routes::acme::router(&api), Some(api), socket, None, CHALLENGE_CONNECTIONS).await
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
    serve_routes(routes, None, socket, tls, max_connections).await
}

/// `api` is `None` on a node that is yet to join its cluster.
async fn serve_routes(
    routes: Router,
    api: Option<Arc<Api>>,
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
        let is_trusted_proxy = api.as_ref().is_none_or(|api| api.is_trusted_proxy(peer.ip()));
        let limit = if is_trusted_proxy { usize::MAX } else { (max_connections / 4).max(4) };
        let Some(ticket) = sockets.take(peer.ip(), limit as u64) else { continue };
        // These fail only on a connection that is already dead.
        let _ = stream
            .set_nodelay(true)
            .and(weirmq_net::enable_tcp_keepalive(&stream))
            .and(socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(STALL_TIMEOUT)));
        let routes = routes.clone();
        let tls = tls.clone().map(TlsAcceptor::from);
        let api = api.clone();
        tokio::spawn(async move {
            let _held = (permit, ticket);
            let mut first_bytes = [0; PEEK_BYTES];
            let Ok(Ok(count)) = timeout(HEAD_TIMEOUT, stream.peek(&mut first_bytes)).await else { return };
            if let Some(api) = api {
                let source = ConnectionSource { listener: api.site.read().websocket_listener, peer };
                api.workers.record_if_not_http(source, tls.is_some(), &first_bytes[..count]);
            }
            match tls {
                None => serve_connection(stream, peer, routes).await,
                Some(tls) => match timeout(HEAD_TIMEOUT, tls.accept(stream)).await {
                    Ok(Ok(stream)) => {
                        let name = ServerName(stream.get_ref().1.server_name().map(Box::from));
                        serve_connection(
                            stream,
                            peer,
                            Router::new().fallback_service(routes).layer(Extension(name)),
                        )
                        .await;
                    }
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
