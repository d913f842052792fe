//! Relay links: a few HTTP/2 connections to each node, on which each relayed client has a [`Channel`].
//!
//! Threads of their own run the connections. The workers read and write the channels.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use h2::client::SendRequest;
use h2::{Ping, PingPong};
use http::{Request, Response};
use parking_lot::Mutex;
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};
use tokio::time::{sleep, timeout};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use weirmq_net::{Channel, NodeId, OpeningChannel, SocketTicket, WorkerPool};

use super::LinkKeys;

/// The most threads, and the most links to one node unless those are full.
const MAX_PARALLELISM: usize = 8;
/// The largest window that HTTP/2 allows.
const LINK_WINDOW_BYTES: u32 = (1 << 31) - 1;
/// With no more channels than this, the link's window stays open even if all of theirs are full.
const CHANNELS_PER_LINK: usize = (LINK_WINDOW_BYTES / Channel::WINDOW_BYTES) as usize;
const BUFFER_BYTES: usize = 256 << 10;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(4);
const PING_INTERVAL: Duration = Duration::from_secs(2);
/// A link that takes longer to answer is closed, with all its channels.
const PING_TIMEOUT: Duration = Duration::from_secs(10);
const CHANNEL_URI: &str = "https://node.weirmq.invalid/link/relay";

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The client's and the server's builder have these methods, and no trait in common. The other end is a node, so
/// the limits that defend against floods of resets are lifted: a fleet that disconnects at once looks like one.
macro_rules! configure {
    ($builder:expr) => {
        $builder
            .initial_window_size(Channel::WINDOW_BYTES)
            .initial_connection_window_size(LINK_WINDOW_BYTES)
            .max_frame_size(Channel::WINDOW_BYTES)
            .max_pending_accept_reset_streams(usize::MAX)
            .max_local_error_reset_streams(None)
    };
}

pub(super) struct RelayLinks {
    runtime: &'static Runtime,
    keys: LinkKeys,
    workers: WorkerPool,
    outgoing: Mutex<HashMap<NodeId, Vec<Link>>>,
}

#[derive(Clone)]
struct Link {
    /// It gives `None` if the link could not be made.
    opener: Shared<BoxFuture<'static, Option<SendRequest<Bytes>>>>,
    /// Each channel holds a clone.
    users: Arc<()>,
    is_closed: Arc<AtomicBool>,
}

impl RelayLinks {
    pub fn new(keys: LinkKeys, workers: WorkerPool) -> Self {
        static RUNTIME: OnceLock<Runtime> = OnceLock::new();
        let runtime = RUNTIME.get_or_init(|| {
            let threads = workers.workers().min(MAX_PARALLELISM);
            let built =
                Builder::new_multi_thread().worker_threads(threads).thread_name("relay").enable_all().build();
            built.expect("a thread can be started")
        });
        Self { runtime, keys, workers, outgoing: Mutex::default() }
    }

    pub fn open_channel(&self, node: NodeId, address: SocketAddr) -> OpeningChannel {
        let Link { opener, users, is_closed } = self.least_used_link(node, address);
        Box::pin(async move {
            let request = Request::post(CHANNEL_URI).body(()).expect("the URI is valid");
            let sent = opener.await?.send_request(request, false);
            // A link that has used up its stream ids goes on serving the channels that it has.
            let (response, sender) = sent.inspect_err(|_| is_closed.store(true, Ordering::Relaxed)).ok()?;
            Some(Channel::new(sender, response.await.ok()?.into_body(), users))
        })
    }

    /// Serves a link that another node has opened. The ticket is held until that node has proved itself.
    pub fn accept(&self, socket: std::net::TcpStream, peer: SocketAddr, ticket: SocketTicket) {
        let acceptor = TlsAcceptor::from(Arc::clone(&self.keys.server));
        let workers = self.workers.clone();
        self.runtime.spawn(async move {
            if let Err(error) = serve(socket, peer, ticket, acceptor, workers).await {
                tracing::debug!(%peer, "a relay link from another node has ended: {error}");
            }
        });
    }

    fn least_used_link(&self, node: NodeId, address: SocketAddr) -> Link {
        let mut outgoing = self.outgoing.lock();
        outgoing.retain(|_, links| {
            links.retain(|link| !link.is_closed.load(Ordering::Relaxed));
            !links.is_empty()
        });
        let links = outgoing.entry(node).or_default();
        let channels = |link: &Link| Arc::strong_count(&link.users) - 1;
        let limit = if links.len() < self.runtime.metrics().num_workers() { 1 } else { CHANNELS_PER_LINK };
        if let Some(link) =
            links.iter().min_by_key(|link| channels(link)).filter(|link| channels(link) < limit)
        {
            return link.clone();
        }
        let link = self.dial(address);
        links.push(link.clone());
        link
    }

    fn dial(&self, address: SocketAddr) -> Link {
        let connector = TlsConnector::from(Arc::clone(&self.keys.client));
        let (opened, opener) = tokio::sync::oneshot::channel();
        let link = Link {
            opener: opener.map(Result::ok).boxed().shared(),
            users: Arc::default(),
            is_closed: Arc::default(),
        };
        let is_closed = Arc::clone(&link.is_closed);
        let run = async move {
            let handshake = async {
                let socket = buffered(TcpStream::connect(address).await?)?;
                let mut stream = connector.connect(LinkKeys::server_name(), socket).await?;
                stream.get_mut().1.set_buffer_limit(Some(BUFFER_BYTES));
                Ok::<_, BoxError>(configure!(h2::client::Builder::new()).handshake(stream).await?)
            };
            let (opener, mut connection) = timeout(HANDSHAKE_TIMEOUT, handshake).await??;
            let pings = connection.ping_pong().expect("it is taken once");
            let _ = opened.send(opener);
            tokio::select! {
                // The other node has stopped, which the membership reports.
                _ = connection => Ok(()),
                outcome = keep_pinging(pings) => outcome,
            }
        };
        self.runtime.spawn(async move {
            let outcome = run.await;
            is_closed.store(true, Ordering::Relaxed);
            if let Err(error) = outcome {
                tracing::warn!("no client can be relayed to the node at {address}: {error}");
            }
        });
        link
    }
}

async fn serve(
    socket: std::net::TcpStream,
    peer: SocketAddr,
    ticket: SocketTicket,
    acceptor: TlsAcceptor,
    workers: WorkerPool,
) -> Result<(), BoxError> {
    let handshake = async {
        let mut stream = acceptor.accept(buffered(TcpStream::from_std(socket)?)?).await?;
        stream.get_mut().1.set_buffer_limit(Some(BUFFER_BYTES));
        Ok::<_, BoxError>(configure!(h2::server::Builder::new()).handshake(stream).await?)
    };
    let mut connection = timeout(HANDSHAKE_TIMEOUT, handshake).await??;
    drop(ticket);
    let pings = connection.ping_pong().expect("it is taken once");
    let accept_channels = async {
        let users = Arc::default();
        let mut count = 0;
        while let Some(accepted) = connection.accept().await {
            let (request, mut responder) = accepted?;
            // It fails if the client has gone already.
            if let Ok(sender) = responder.send_response(Response::new(()), false) {
                count += 1;
                let channel = Channel::new(sender, request.into_body(), Arc::clone(&users));
                workers.accept_channel(count % workers.workers(), channel, peer);
            }
        }
        Ok(())
    };
    tokio::select! {
        outcome = accept_channels => outcome,
        outcome = keep_pinging(pings) => outcome,
    }
}

/// `rustls` alone would make a system call for each record.
fn buffered(socket: TcpStream) -> std::io::Result<BufReader<TcpStream>> {
    socket.set_nodelay(true)?;
    Ok(BufReader::with_capacity(BUFFER_BYTES, socket))
}

/// It ends with the connection, and fails when the other node does not answer.
async fn keep_pinging(mut pings: PingPong) -> Result<(), BoxError> {
    loop {
        sleep(PING_INTERVAL).await;
        match timeout(PING_TIMEOUT, pings.ping(Ping::opaque())).await {
            Ok(Ok(_)) => {}
            Ok(Err(_)) => return Ok(()),
            Err(_) => return Err(format!("it has not answered for {} s", PING_TIMEOUT.as_secs()).into()),
        }
    }
}
