//! What other threads can ask of the workers.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::io::DuplexStream;
use tokio::sync::oneshot;
use weirmq_engine::{
    Broker, Charge, ConnectRequest, Gauge, HandshakeFailure, Partition, RefusedConnect, Shard, Time,
};

use super::connection::{Admitted, Connection, PendingClient, Protocol, Stage};
use super::handle::{Command, WorkerHandle};
use super::scheduler::ShardTask;
use crate::admission::{ConnectionSource, RefusalLog};
use crate::relay::NodeId;
use crate::transport::{Channel, FdBudget, FdPermit, Pipe, Stream, WebRequest};

/// A handle to all the workers. Other threads reach the shards through it, and so does each worker.
#[derive(Clone)]
pub struct WorkerPool {
    handles: Arc<[WorkerHandle]>,
    fd_budget: Arc<FdBudget>,
    refusal_log: Arc<RefusalLog>,
    /// For the memory of connections that are attached to no broker.
    gauge: Arc<Gauge>,
}

/// The HTTP server's end of a socket pair to a worker. It copies a client's WebSocket frames both ways.
pub struct Tunnel {
    /// Non-blocking.
    pub socket: UnixStream,
    /// For `socket` and for the client's own socket. Hold them for as long as those are open.
    pub permits: [FdPermit; 2],
    /// For the buffers that the copying needs.
    pub charge: Charge,
}

impl WorkerPool {
    pub(super) fn new(handles: Arc<[WorkerHandle]>, gauge: Arc<Gauge>) -> Self {
        Self { handles, fd_budget: Arc::default(), refusal_log: Arc::default(), gauge }
    }

    /// The number of workers.
    pub fn workers(&self) -> usize {
        self.handles.len()
    }

    /// Runs a task on one of a broker's shards. It is dropped if the worker has stopped, or if the broker's
    /// lease is not open.
    pub fn submit(&self, worker: usize, broker: &Arc<Broker>, task: ShardTask) {
        self.send(worker, Command::RunOnShard(Arc::clone(broker), task));
    }

    /// Calls `step` on one of a broker's shards until it gives something. `None` if the task has been dropped.
    pub async fn run_until<T: Send + 'static>(
        &self,
        worker: usize,
        broker: &Arc<Broker>,
        mut step: impl FnMut(&mut Shard, Time) -> Option<T> + Send + 'static,
    ) -> Option<T> {
        let (sender, outcome) = oneshot::channel();
        let mut sender = Some(sender);
        let task = move |shard: &mut Shard, now| {
            let Some(value) = step(shard, now) else { return false };
            if let Some(sender) = sender.take() {
                // The caller may have gone.
                let _ = sender.send(value);
            }
            true
        };
        self.submit(worker, broker, Box::new(task));
        outcome.await.ok()
    }

    /// Waits until all that a shard has logged is durable. `None` if that shard has stopped.
    pub async fn wait_for_sync(&self, worker: usize, broker: &Arc<Broker>) -> Option<()> {
        let (sender, synced) = oneshot::channel();
        let mut notify = Some(|| {
            // The caller may have gone.
            let _ = sender.send(());
        });
        self.run_until(worker, broker, move |shard, now| {
            notify.take().map(|notify| shard.admin(now).after_sync(notify))
        })
        .await?;
        synced.await.ok()
    }

    /// Takes a client whose WebSocket upgrade the HTTP server has answered. It is admitted like any other.
    pub fn tunnel(
        &self,
        source: ConnectionSource,
        request: Option<Box<WebRequest>>,
        server_name: Option<Box<str>>,
    ) -> io::Result<Tunnel> {
        let permits = [self.fd_budget.acquire()?, self.fd_budget.acquire()?];
        let (http_end, worker_end) = UnixStream::pair()?;
        http_end.set_nonblocking(true)?;
        worker_end.set_nonblocking(true)?;
        // A `Stream` only reads, writes and shuts down, which work alike on TCP and Unix sockets.
        let worker_end = mio::net::TcpStream::from_std(OwnedFd::from(worker_end).into());
        let stream = Stream::upgraded(worker_end, request, server_name, self.fd_budget.acquire()?);
        self.start_handshake(0, Connection::new(stream, source, Stage::Connect, &self.gauge));
        Ok(Tunnel { socket: http_end, permits, charge: Charge::new(&self.gauge) })
    }

    /// Logs and records that the HTTP server has rejected a client's WebSocket upgrade.
    pub fn record_failed_upgrade(&self, source: ConnectionSource, why: String) {
        self.send(0, Command::RecordHttpFailure(source, HandshakeFailure::WebSocket(why.into()), Vec::new()));
    }

    /// Logs and records a client of the HTTP port whose first bytes show that it is meant for another port.
    pub fn record_if_not_http(&self, source: ConnectionSource, has_tls: bool, first_bytes: &[u8]) {
        let failure = match Protocol::of(first_bytes) {
            Some(Protocol::Mqtt) => HandshakeFailure::NoWebSocket,
            Some(Protocol::Tls) if !has_tls => HandshakeFailure::UnexpectedTls,
            _ => return,
        };
        self.send(0, Command::RecordHttpFailure(source, failure, first_bytes.into()));
    }

    /// Gives a worker a channel on which the node at `peer` relays a client.
    pub fn accept_channel(&self, worker: usize, channel: Channel, peer: SocketAddr) {
        let source = ConnectionSource { listener: 0, peer };
        let stream = Stream::over_channel(channel);
        self.start_handshake(worker, Connection::new(stream, source, Stage::RelayHeader, &self.gauge));
    }

    /// Connects a connector to its session, and gives its end of the connection. The CONNACK comes first.
    pub fn attach_connector(&self, broker: &Arc<Broker>, request: ConnectRequest) -> DuplexStream {
        let (pipe, other_end) = Pipe::new();
        let source = ConnectionSource { listener: 0, peer: (Ipv4Addr::UNSPECIFIED, 0).into() };
        let connection = Connection::new(Stream::over_pipe(pipe), source, Stage::Connect, &self.gauge);
        let worker = broker.worker_of(&request.client_id);
        let client =
            PendingClient { request, connect_bytes: Vec::new(), later_input: Vec::new(), ending: None };
        let admitted = Admitted { broker: Arc::clone(broker), client };
        self.send(worker, Command::Adopt(Box::new(connection), Box::new(admitted)));
        other_end
    }

    /// Adds a refusal to the history under its [`RefusedConnect::history_key`].
    pub fn record_refused_connect(&self, broker: Arc<Broker>, key: String, refused: RefusedConnect) {
        let worker = broker.worker_of(&key);
        let mut refused = Some(refused);
        let task = move |shard: &mut Shard, now| {
            if let Some(refused) = refused.take() {
                shard.record_refused_connect(&key, refused, now);
            }
            true
        };
        self.send(worker, Command::RunOnShard(broker, Box::new(task)));
    }

    /// Gives recovered shards to the workers, and waits until they have them. `restored` holds each broker's
    /// shards, in the order of the workers.
    pub fn resume(&self, restored: Vec<Vec<Shard>>) {
        let (guard, done) = mpsc::channel();
        for (worker, shards) in self.group_by_worker(restored).into_iter().enumerate() {
            self.send(worker, Command::Resume(shards, guard.clone()));
        }
        drop(guard);
        let _ = done.recv();
    }

    /// Disconnects the clients of a partition's brokers, and waits until no worker has any of their shards.
    /// Acknowledgements that wait for the log get up to `timeout`, and then the lease is ended.
    pub fn release(&self, partition: &Arc<Partition>, timeout: Duration) {
        let request_release = || {
            let (guard, done) = mpsc::channel();
            self.broadcast(|| Command::Release(Arc::clone(partition), guard.clone()));
            done
        };
        partition.lease.close();
        if request_release().recv_timeout(timeout) == Err(mpsc::RecvTimeoutError::Timeout) {
            partition.lease.end();
            let _ = request_release().recv();
        }
    }

    /// Ends every relay except those to these nodes.
    pub fn retain_relays(&self, nodes: &Arc<[NodeId]>) {
        self.broadcast(|| Command::KeepRelays(Arc::clone(nodes)));
    }

    pub fn fd_budget(&self) -> &Arc<FdBudget> {
        &self.fd_budget
    }

    pub(super) fn refusal_log(&self) -> &RefusalLog {
        &self.refusal_log
    }

    pub(super) fn gauge(&self) -> &Arc<Gauge> {
        &self.gauge
    }

    pub(super) fn send(&self, worker: usize, command: Command) {
        self.handles[worker].send(command);
    }

    pub(super) fn broadcast(&self, command: impl Fn() -> Command) {
        for handle in self.handles.iter() {
            handle.send(command());
        }
    }

    pub(super) fn start_handshake(&self, worker: usize, connection: Connection) {
        self.send(worker, Command::StartHandshake(Box::new(connection)));
    }

    /// Turns a list of shards for each broker into a list for each worker.
    pub(super) fn group_by_worker(&self, by_broker: Vec<Vec<Shard>>) -> Vec<Vec<Shard>> {
        let mut by_broker: Vec<_> = by_broker.into_iter().map(Vec::into_iter).collect();
        (0..self.workers()).map(|_| by_broker.iter_mut().filter_map(Iterator::next).collect()).collect()
    }
}
