//! Reaching the other nodes.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;
use std::{future, io};

use axum::body::Body;
use axum::http::{Method, Request, Response, Uri, header};
use futures_util::StreamExt;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::RwLock;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use tower::util::ServiceFn;
use weirmq_engine::{Broker, BrokerId, Busy, CredentialId, Refusal, RefusedConnect};
use weirmq_net::{ClusterRouter, LINK_NAME, LinkKeys, NodeId};
use weirmq_registry::Registry;
use weirmq_registry::registry::Logins;

use super::{Node, View};

/// A connection between nodes that starts with this byte carries HTTP. A relay's starts with TLS itself.
pub const HTTP_MARK: u8 = b'H';
const CONNECT_TIME: Duration = Duration::from_secs(3);
/// For a question that the other node answers from memory.
const ANSWER_TIME: Duration = Duration::from_secs(2);
const MAX_ANSWER_BYTES: usize = 4 << 20;
/// Less than the other end lets a connection idle.
const IDLE_TIME: Duration = Duration::from_secs(5);
/// Refusals on their way to other nodes. Past it, they are left out of the histories there.
const MAX_REPORTS: usize = 64;

type Dialing = Pin<Box<dyn Future<Output = io::Result<TokioIo<TcpStream>>> + Send>>;
type Dialer = ServiceFn<fn(Uri) -> Dialing>;

#[derive(Clone)]
pub struct Peers {
    view: watch::Receiver<Arc<View>>,
    keys: LinkKeys,
    client: Client<HttpsConnector<Dialer>, Body>,
    logins: Arc<RwLock<Logins>>,
    runtime: tokio::runtime::Handle,
    reports: Arc<Semaphore>,
}

/// A refused CONNECT, for the node that runs its broker.
#[derive(Serialize, Deserialize)]
pub(crate) struct Rebuffed {
    pub broker: BrokerId,
    pub client_id: String,
    pub refused: RefusedConnect,
}

impl Peers {
    /// It must be made on the runtime that serves HTTP.
    pub fn new(view: watch::Receiver<Arc<View>>, keys: LinkKeys, registry: &Registry) -> Self {
        let name = FixedServerNameResolver::new(LINK_NAME.try_into().expect("it is a host name"));
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config((*keys.client).clone())
            .https_only()
            .with_server_name_resolver(name)
            .enable_http1()
            .wrap_connector(tower::service_fn(dial as _));
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIME)
            .build(connector);
        let (runtime, reports) = (tokio::runtime::Handle::current(), Arc::new(Semaphore::new(MAX_REPORTS)));
        Self { view, keys, client, logins: Arc::clone(registry.logins()), runtime, reports }
    }

    pub fn view(&self) -> Arc<View> {
        Arc::clone(&self.view.borrow())
    }

    /// Ends once the view is so, or the node has stopped.
    pub fn until<F: Fn(&View) -> bool>(&self, is_so: F) -> impl Future<Output = ()> + use<F> {
        let mut view = self.view.clone();
        async move { _ = view.wait_for(|view| is_so(view)).await }
    }

    /// Sends a request on. The exchange ends when that node is no longer in the cluster.
    pub(crate) async fn send(&self, node: &Node, mut request: Request<Body>) -> io::Result<Response<Body>> {
        let (id, path) = (node.id, request.uri().path_and_query().map_or("/", |path| path.as_str()));
        *request.uri_mut() = format!("https://{}{path}", node.address).parse().map_err(io::Error::other)?;
        let mut has_gone = Box::pin(self.until(move |view| !view.is_in_touch || view.node(id).is_none()));
        let response = tokio::select! {
            response = self.client.request(request) => response.map_err(io::Error::other)?,
            () = &mut has_gone => return Err(io::Error::other("it has left the cluster")),
        };
        // An error, so that what was cut short cannot pass for whole.
        let cut =
            futures_util::stream::once(has_gone).map(|()| Some(Err(axum::Error::new("the node has gone"))));
        Ok(response.map(|body| {
            let data = Body::new(body).into_data_stream().map(Some).chain(futures_util::stream::iter([None]));
            let both = futures_util::stream::select(data, cut);
            Body::from_stream(both.take_while(|item| future::ready(item.is_some())).filter_map(future::ready))
        }))
    }

    /// Calls one of the routes that only nodes can reach. `None` if it does not answer in time.
    pub(crate) async fn ask<T: DeserializeOwned>(
        &self,
        node: &Node,
        path: &str,
        question: &impl Serialize,
    ) -> Option<T> {
        let body = Body::from(serde_json::to_vec(question).expect("these types always encode"));
        let request = Request::builder()
            .method(Method::POST)
            .uri(path)
            .header(header::CONTENT_TYPE, "application/json")
            .body(body)
            .expect("the path is valid");
        let exchange = async {
            let response =
                self.send(node, request).await.ok().filter(|response| response.status().is_success())?;
            serde_json::from_slice(&axum::body::to_bytes(response.into_body(), MAX_ANSWER_BYTES).await.ok()?)
                .ok()
        };
        timeout(ANSWER_TIME, exchange).await.ok().flatten()
    }

    pub(crate) fn broker(&self, id: BrokerId) -> Option<Arc<Broker>> {
        self.logins.read().brokers_by_id.get(&id).cloned()
    }
}

fn dial(uri: Uri) -> Dialing {
    Box::pin(async move {
        let address = uri.authority().map_or("", |authority| authority.as_str());
        let mut socket = timeout(CONNECT_TIME, TcpStream::connect(address)).await??;
        socket.set_nodelay(true)?;
        socket.write_u8(HTTP_MARK).await.map(|()| TokioIo::new(socket))
    })
}

impl ClusterRouter for Peers {
    fn keys(&self) -> &LinkKeys {
        &self.keys
    }

    fn check_is_open(&self) -> Result<(), Refusal> {
        self.view.borrow().busy().map_or(Ok(()), |busy| Err(busy.into()))
    }

    fn route(&self, broker: BrokerId) -> Result<(NodeId, SocketAddr), Refusal> {
        let view = self.view.borrow();
        let node = view.runner_of(broker).filter(|node| node.id != view.me);
        node.map(|node| (node.id, node.address)).ok_or(Busy::BrokerMoving.into())
    }

    fn receive(&self, broker: BrokerId, credential: CredentialId) -> Result<Arc<Broker>, Refusal> {
        // Whichever node is behind, 0x86 would make a device give up on a password that may be right.
        let known = self.broker(broker).filter(|broker| broker.has_credential(credential));
        known.ok_or(Busy::CredentialNotReplicated.into())
    }

    fn report(&self, broker: BrokerId, client_id: &str, refused: RefusedConnect) {
        let (Some(node), Ok(permit)) =
            (self.view().runner_of(broker).cloned(), Arc::clone(&self.reports).try_acquire_owned())
        else {
            return;
        };
        let peers = self.clone();
        let report = Rebuffed { broker, client_id: client_id.into(), refused };
        self.runtime
            .spawn(async move { (peers.ask::<()>(&node, "/link/refusal", &report).await, drop(permit)) });
    }
}
