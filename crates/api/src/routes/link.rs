//! The port on which the other nodes of a cluster reach this one, and the routes that only they have.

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
use weirmq_engine::BrokerId;
use weirmq_net::{ClusterRouter, OpenSockets, SocketTicket};

use super::brokers;
use crate::Api;
use crate::auth::Peer;
use crate::auth::caller::blocking;
use crate::cluster::{HTTP_MARK, Peers, Rebuffed};
use crate::http::listener::{ACCEPT_PAUSE, converse};
use crate::http::problem::Answer;
use crate::shards::Shards;

/// The client of the node that has sent a request on.
pub(crate) const PEER_HEADER: &str = "x-weirmq-peer";
/// `1` if that client has given the node's own operator's token.
pub(crate) const OPERATOR_HEADER: &str = "x-weirmq-operator";
const HANDSHAKE_TIME: Duration = Duration::from_secs(5);
/// From one address, until they have said what they carry or have finished their handshake for HTTP.
const STRANGERS: u64 = 4096;

/// Marks a request that has come from another node. No client can set it.
#[derive(Clone, Copy)]
pub(crate) struct Forwarded {
    pub is_operator: bool,
}

/// Serves on a non-blocking socket until the future is dropped.
pub async fn serve_link(api: Arc<Api>, peers: Peers, socket: std::net::TcpListener) -> io::Result<()> {
    let routes = Router::new()
        .route("/link/settle", post(settle))
        .route("/link/refusal", post(record_refused_connect))
        .route("/link/brokers", post(brokers::show_to_node))
        .with_state(Arc::clone(&api))
        .fallback_service(crate::routes::routes(&api))
        .layer(middleware::map_request(believe));
    let (listener, strangers) = (TcpListener::from_std(socket)?, OpenSockets::default());
    loop {
        let Ok((socket, peer)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let Some(ticket) = strangers.take(peer.ip(), STRANGERS) else { continue };
        let (api, peers, routes) = (Arc::clone(&api), peers.clone(), routes.clone());
        tokio::spawn(async move {
            match timeout(HANDSHAKE_TIME, sort(&api, &peers, socket, ticket))
                .await
                .unwrap_or_else(|late| Err(late.into()))
            {
                Ok(Some(stream)) => converse(stream, peer, routes).await,
                Ok(None) => {}
                Err(error) => tracing::debug!(%peer, "was not let onto the link between nodes: {error}"),
            }
        });
    }
}

/// Gives a connection that carries HTTP, or hands a relay's to the workers.
async fn sort(
    api: &Api,
    peers: &Peers,
    mut socket: TcpStream,
    _ticket: SocketTicket,
) -> io::Result<Option<tokio_rustls::server::TlsStream<TcpStream>>> {
    let mut first = [0];
    socket.peek(&mut first).await?;
    if first != [HTTP_MARK] {
        return api.remote.take_link(socket.into_std()?, peers.keys()).map(|()| None);
    }
    socket.read_u8().await.and(socket.set_nodelay(true))?;
    TlsAcceptor::from(Arc::clone(&peers.keys().server)).accept(socket).await.map(Some)
}

async fn believe(mut request: Request) -> Request {
    let text = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
    let peer = text(PEER_HEADER).and_then(|text| text.parse::<SocketAddr>().ok());
    let forwarded = Forwarded { is_operator: text(OPERATOR_HEADER) == Some("1") };
    request.extensions_mut().insert(forwarded);
    peer.map(|peer| request.extensions_mut().insert(Peer(peer)));
    request
}

/// Takes on what has changed in the directory, and waits until that has reached a broker's sessions.
async fn settle(State(api): State<Arc<Api>>, Json(broker): Json<Option<BrokerId>>) -> Answer<Json<()>> {
    let find = || api.peers.as_ref()?.broker(broker?);
    let (before, registry) = (find(), Arc::clone(&api.registry));
    blocking(move || Ok(registry.refresh()?)).await?;
    if let Some(broker) = find().or(before) {
        Shards { remote: api.remote.clone(), broker }.reviewed().await;
    }
    Ok(Json(()))
}

async fn record_refused_connect(State(api): State<Arc<Api>>, Json(report): Json<Rebuffed>) -> Json<()> {
    let Rebuffed { broker, client_id, refused } = report;
    if let Some(broker) = api.peers.as_ref().and_then(|peers| peers.broker(broker)) {
        api.remote.record_refused_connect(broker, client_id, refused);
    }
    Json(())
}
