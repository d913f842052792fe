//! The port on which the other nodes reach this one, and the routes that only they have.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::routing::post;
use axum::{Json, Router, middleware};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use weirmq_api::cluster::Forwarded;
use weirmq_api::{ACCEPT_PAUSE, Api, ApiResult, BrokerView, PeerAddress, blocking, serve_connection};
use weirmq_engine::BrokerId;
use weirmq_net::{OpenSockets, SocketTicket};

use super::{
    BROKERS_PATH, CLIENT_HEADER, HTTP_MARK, OPERATOR_HEADER, Peers, REFRESH_PATH, REFUSAL_PATH, RefusalReport,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// Connections that have yet to say what they carry, or to finish their TLS handshake.
const MAX_HANDSHAKES_PER_ADDRESS: u64 = 4096;

#[derive(Clone)]
struct Link {
    api: Arc<Api>,
    peers: Peers,
}

/// Serves on a non-blocking socket until the future is dropped.
pub async fn serve_link(api: Arc<Api>, peers: Peers, socket: std::net::TcpListener) -> io::Result<()> {
    let link = Link { api, peers };
    let routes = Router::new()
        .route(REFRESH_PATH, post(refresh))
        .route(REFUSAL_PATH, post(record_refused_connect))
        .route(BROKERS_PATH, post(describe_brokers))
        .with_state(link.clone())
        .fallback_service(weirmq_api::router(&link.api))
        .layer(middleware::map_request(read_forwarding_headers));
    let listener = TcpListener::from_std(socket)?;
    let handshakes = OpenSockets::default();
    loop {
        let Ok((socket, peer)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let Some(ticket) = handshakes.take(peer.ip(), MAX_HANDSHAKES_PER_ADDRESS) else { continue };
        let link = link.clone();
        let routes = routes.clone();
        tokio::spawn(async move {
            let accepted = timeout(HANDSHAKE_TIMEOUT, link.accept(socket, peer, ticket)).await;
            match accepted.unwrap_or_else(|late| Err(late.into())) {
                Ok(Some(stream)) => serve_connection(stream, peer, routes).await,
                Ok(None) => {}
                Err(error) => tracing::debug!(%peer, "was not let onto the link between nodes: {error}"),
            }
        });
    }
}

impl Link {
    /// Gives a connection that carries API requests. A relay link is handed to its own threads instead.
    async fn accept(
        &self,
        mut socket: TcpStream,
        peer: SocketAddr,
        ticket: SocketTicket,
    ) -> io::Result<Option<TlsStream<TcpStream>>> {
        let mut first = [0];
        socket.peek(&mut first).await?;
        if first != [HTTP_MARK] {
            self.peers.relay_links.accept(socket.into_std()?, peer, ticket);
            return Ok(None);
        }
        socket.read_u8().await?;
        socket.set_nodelay(true)?;
        TlsAcceptor::from(Arc::clone(&self.peers.keys.server)).accept(socket).await.map(Some)
    }
}

/// The headers can be trusted, because only a node has the key to this port.
async fn read_forwarding_headers(mut request: Request) -> Request {
    let text = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
    let client = text(CLIENT_HEADER).and_then(|text| text.parse::<SocketAddr>().ok());
    let forwarded = Forwarded { has_operator_token: text(OPERATOR_HEADER) == Some("1") };
    request.extensions_mut().insert(forwarded);
    if let Some(client) = client {
        request.extensions_mut().insert(PeerAddress(client));
    }
    request
}

/// Applies what has changed in the registry, and waits until that has reached a broker's sessions.
async fn refresh(State(link): State<Link>, Json(broker): Json<Option<BrokerId>>) -> ApiResult<Json<()>> {
    let find = || link.peers.broker(broker?);
    // The change may be its deletion.
    let before = find();
    link.peers.refresh_registry().await?;
    let with_new_connectors = link.api.update_connectors();
    link.api.wait_for_policy(find().or(before).into_iter().chain(with_new_connectors)).await;
    Ok(Json(()))
}

async fn record_refused_connect(State(link): State<Link>, Json(report): Json<RefusalReport>) -> Json<()> {
    if let Some(broker) = link.peers.broker(report.broker) {
        link.api.workers.record_refused_connect(broker, report.client_id, report.refused);
    }
    Json(())
}

async fn describe_brokers(
    State(link): State<Link>,
    Json(names): Json<Vec<String>>,
) -> ApiResult<Json<Vec<Option<BrokerView>>>> {
    blocking(move || Ok(Json(weirmq_api::describe_brokers(&link.api.registry.read(), &names)))).await
}
