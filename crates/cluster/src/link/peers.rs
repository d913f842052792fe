//! Reaching the other nodes.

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
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use tower::util::ServiceFn;
use weirmq_api::cluster::{ClusterStatus, LeaseStatus, NodeStatus};
use weirmq_api::{ApiResult, blocking};
use weirmq_engine::{Broker, BrokerId, Busy, Login, Refusal, RefusedConnect};
use weirmq_net::{ClusterRouter, NodeId, OpeningChannel, WorkerPool};
use weirmq_registry::Registry;

use super::relay::RelayLinks;
use super::{HTTP_MARK, LinkKeys, REFUSAL_PATH, RefusalReport};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// For a call that the other node answers from memory.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_ANSWER_BYTES: usize = 4 << 20;
/// Less than the other end lets a connection idle.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// Refusals on their way to other nodes. Past it, they are left out of the histories there.
const MAX_REPORTS: usize = 64;

type Dialing = Pin<Box<dyn Future<Output = io::Result<TokioIo<TcpStream>>> + Send>>;
type Dialer = ServiceFn<fn(Uri) -> Dialing>;

/// The cluster as the API and the workers use it: through [`weirmq_api::cluster::ClusterNode`] and
/// [`ClusterRouter`].
#[derive(Clone)]
pub struct Peers {
    status: watch::Receiver<Arc<ClusterStatus>>,
    pub(super) keys: LinkKeys,
    pub(super) relay_links: Arc<RelayLinks>,
    client: Client<HttpsConnector<Dialer>, Body>,
    registry: Arc<Registry>,
    runtime: tokio::runtime::Handle,
    reports: Arc<Semaphore>,
}

impl Peers {
    /// It must be made on the runtime that serves HTTP.
    pub(crate) fn new(
        status: watch::Receiver<Arc<ClusterStatus>>,
        keys: LinkKeys,
        registry: Arc<Registry>,
        workers: WorkerPool,
    ) -> Self {
        let name = FixedServerNameResolver::new(LinkKeys::server_name());
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config((*keys.client).clone())
            .https_only()
            .with_server_name_resolver(name)
            .enable_http1()
            .wrap_connector(tower::service_fn(dial as _));
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build(connector);
        Self {
            status,
            relay_links: Arc::new(RelayLinks::new(keys.clone(), workers)),
            keys,
            client,
            registry,
            runtime: tokio::runtime::Handle::current(),
            reports: Arc::new(Semaphore::new(MAX_REPORTS)),
        }
    }

    pub fn status(&self) -> Arc<ClusterStatus> {
        Arc::clone(&self.status.borrow())
    }

    /// Ends once the status meets the condition, or the node has stopped.
    pub fn until<F: Fn(&ClusterStatus) -> bool>(&self, condition: F) -> impl Future<Output = ()> + use<F> {
        let mut status = self.status.clone();
        async move {
            let _ = status.wait_for(|status| condition(status)).await;
        }
    }

    /// Sends a request on. The exchange ends when that node is no longer in the cluster.
    pub(super) async fn send(
        &self,
        node: &NodeStatus,
        mut request: Request<Body>,
    ) -> io::Result<Response<Body>> {
        let id = node.id;
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        *request.uri_mut() = format!("https://{}{path}", node.address).parse().map_err(io::Error::other)?;
        let mut has_gone = Box::pin(
            self.until(move |status| status.lease == LeaseStatus::None || status.node(id).is_none()),
        );
        let response = tokio::select! {
            response = self.client.request(request) => response.map_err(io::Error::other)?,
            () = &mut has_gone => return Err(io::Error::other("it has left the cluster")),
        };
        // If the node goes, the body ends in an error, so that it cannot pass for whole. `None` marks its proper end.
        let cut =
            futures_util::stream::once(has_gone).map(|()| Some(Err(axum::Error::new("the node has gone"))));
        Ok(response.map(|body| {
            let data = Body::new(body).into_data_stream().map(Some).chain(futures_util::stream::iter([None]));
            let both = futures_util::stream::select(data, cut);
            Body::from_stream(both.take_while(|item| future::ready(item.is_some())).filter_map(future::ready))
        }))
    }

    /// Calls one of the routes that only nodes can reach. `None` if it does not answer in time.
    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        node: &NodeStatus,
        path: &str,
        input: &impl Serialize,
    ) -> Option<T> {
        let body = Body::from(serde_json::to_vec(input).expect("these types always encode"));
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
        timeout(ANSWER_TIMEOUT, exchange).await.ok().flatten()
    }

    pub(super) fn broker(&self, id: BrokerId) -> Option<Arc<Broker>> {
        self.registry.auth_index().broker_by_id(id).cloned()
    }

    pub(super) async fn refresh_registry(&self) -> ApiResult<()> {
        let registry = Arc::clone(&self.registry);
        blocking(move || Ok(registry.refresh()?)).await
    }
}

fn dial(uri: Uri) -> Dialing {
    Box::pin(async move {
        let address = uri.authority().map_or("", |authority| authority.as_str());
        let mut socket = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
        socket.set_nodelay(true)?;
        socket.write_u8(HTTP_MARK).await.map(|()| TokioIo::new(socket))
    })
}

impl ClusterRouter for Peers {
    fn check_is_open(&self) -> Result<(), Refusal> {
        self.status.borrow().busy().map_or(Ok(()), |busy| Err(busy.into()))
    }

    fn open_channel(&self, broker: BrokerId) -> Result<(NodeId, OpeningChannel), Refusal> {
        let status = self.status();
        let node = status.node_running(broker).filter(|node| node.id != status.me);
        let node = node.ok_or(Busy::BrokerMoving)?;
        Ok((node.id, self.relay_links.open_channel(node.id, node.address)))
    }

    fn broker_for_relayed(&self, broker: BrokerId, login: &Login) -> Result<Arc<Broker>, Refusal> {
        // Whichever node is behind, 0x86 would make a device give up on a password that may be right.
        let known = self.broker(broker).filter(|broker| broker.knows(login));
        known.ok_or(Busy::CredentialNotReplicated.into())
    }

    fn report_refusal(&self, broker: BrokerId, client_id: &str, refused: RefusedConnect) {
        let Some(node) = self.status().node_running(broker).cloned() else { return };
        let Ok(permit) = Arc::clone(&self.reports).try_acquire_owned() else { return };
        let peers = self.clone();
        let report = RefusalReport { broker, client_id: client_id.into(), refused };
        self.runtime.spawn(async move {
            peers.call::<()>(&node, REFUSAL_PATH, &report).await;
            drop(permit);
        });
    }
}
