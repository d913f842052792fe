//! Starting and stopping the workers.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use mio::{Poll, Waker};
use weirmq_engine::Clock;
use weirmq_engine::{Broker, Charge, Gauge, Partition, RefusedConnect, Shard, Time};

use crate::transport::listener::Seats;
use crate::worker::{Command, Connection, Shared, Stage, WAKER, Worker};
use crate::{
    AddressLimiter, AuthService, ClusterRouter, ConnectionSource, LinkKeys, Listener, NodeId, Stream,
    WebRequest,
};

/// How to reach one worker from another thread.
pub(crate) struct Door {
    commands: mpsc::Sender<Command>,
    waker: Waker,
}

impl Door {
    /// A worker that has stopped ignores it.
    pub fn send(&self, command: Command) {
        if self.commands.send(command).is_ok() {
            self.waker.wake().expect("a worker's waker stays open");
        }
    }
}

/// Work to do on a shard, in its broker's turn. It is called until it returns `true`.
pub type ShardTask = Box<dyn FnMut(&mut Shard, Time) -> bool + Send>;

/// How other threads reach the shards.
#[derive(Clone)]
pub struct WorkerPool {
    doors: Arc<[Door]>,
    seats: Arc<Seats>,
    gauge: Arc<Gauge>,
}

/// Where to write a client's WebSocket frames, and to read the server's.
pub struct Tunnel {
    /// It is non-blocking.
    pub socket: UnixStream,
    /// For that and for the client's own socket, to be held for as long as they are.
    pub seats: [Arc<()>; 2],
    /// For the buffers of whoever carries the bytes.
    pub charge: Charge,
}

impl WorkerPool {
    pub fn workers(&self) -> usize {
        self.doors.len()
    }

    /// A worker that has stopped drops the order.
    pub fn submit(&self, worker: usize, broker: &Arc<Broker>, order: ShardTask) {
        self.doors[worker].send(Command::ShardTask(Arc::clone(broker), order));
    }

    /// Lets in a client whose WebSocket upgrade has been answered elsewhere. It is admitted like any other.
    pub fn tunnel(&self, arrival: ConnectionSource, request: Option<Box<WebRequest>>) -> io::Result<Tunnel> {
        let (seats, (socket, inner)) = ([self.seats.take()?, self.seats.take()?], UnixStream::pair()?);
        socket.set_nonblocking(true).and(inner.set_nonblocking(true))?;
        // A stream only reads, writes and shuts down, which is the same on any stream socket.
        let inner = mio::net::TcpStream::from_std(OwnedFd::from(inner).into());
        let stream = Stream::upgraded(inner, request, self.seats.take()?);
        self.doors[0].send(Command::Greet(Box::new(Connection::new(
            stream,
            arrival,
            Stage::Connect,
            &self.gauge,
        ))));
        Ok(Tunnel { socket, seats, charge: Charge::new(&self.gauge) })
    }

    /// Lets in a non-blocking connection on which another node relays a client.
    pub fn take_link(&self, socket: std::net::TcpStream, keys: &LinkKeys) -> io::Result<()> {
        let arrival = ConnectionSource { listener: 0, peer: socket.peer_addr()? };
        let stream = Stream::accept_link(mio::net::TcpStream::from_std(socket), keys, self.seats.take()?)?;
        // Linux gives out even ports for connecting.
        let door = &self.doors[usize::from(arrival.peer.port() / 2) % self.doors.len()];
        door.send(Command::Greet(Box::new(Connection::new(
            stream,
            arrival,
            Stage::RelayHeader,
            &self.gauge,
        ))));
        Ok(())
    }

    /// Adds a refusal to the history of a client id.
    pub fn record_refused_connect(&self, broker: Arc<Broker>, client_id: String, rebuff: RefusedConnect) {
        record_refused_connect(&self.doors, broker, client_id, rebuff);
    }

    /// Waits until the workers run these shards. They are by broker, and then by worker.
    pub fn resume(&self, restored: Vec<Vec<Shard>>) {
        let (pending, done) = mpsc::channel();
        let mut restored: Vec<_> = restored.into_iter().map(Vec::into_iter).collect();
        for door in self.doors.iter() {
            door.send(Command::Resume(
                restored.iter_mut().filter_map(Iterator::next).collect(),
                pending.clone(),
            ));
        }
        drop(pending);
        let _ = done.recv();
    }

    /// Disconnects the clients of a host's brokers, and waits until no worker has any of their shards.
    /// Answers that wait for the log get up to `patience`, and then the lease is ended.
    pub fn release(&self, host: &Arc<Partition>, patience: Duration) {
        let ask = || {
            let (pending, done) = mpsc::channel();
            self.doors.iter().for_each(|door| door.send(Command::Release(Arc::clone(host), pending.clone())));
            done
        };
        host.lease.close();
        if ask().recv_timeout(patience) == Err(mpsc::RecvTimeoutError::Timeout) {
            host.lease.end();
            let _ = ask().recv();
        }
    }

    /// Ends the relays to all other nodes than these.
    pub fn keep_relays(&self, nodes: &Arc<[NodeId]>) {
        self.doors.iter().for_each(|door| door.send(Command::KeepRelays(Arc::clone(nodes))));
    }
}

pub(crate) fn record_refused_connect(
    doors: &[Door],
    broker: Arc<Broker>,
    client_id: String,
    rebuff: RefusedConnect,
) {
    let (home, mut rebuff) = (broker.worker_of(&client_id), Some(rebuff));
    let order = move |shard: &mut Shard, now| {
        rebuff.take().map(|rebuff| shard.record_refused_connect(&client_id, rebuff, now)).is_some()
    };
    doors[home].send(Command::ShardTask(broker, Box::new(order)));
}

/// Workers that are yet to start. Brokers need their [`Partition`] before they do.
pub struct ServerBuilder {
    loops: Vec<(Poll, mpsc::Receiver<Command>)>,
    doors: Arc<[Door]>,
    host: Arc<Partition>,
    seats: Arc<Seats>,
    gauge: Arc<Gauge>,
}

impl ServerBuilder {
    pub fn new(count: usize) -> io::Result<Self> {
        let (mut loops, mut doors) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let (poll, (commands, inbox)) = (Poll::new()?, mpsc::channel());
            doors.push(Door { commands, waker: Waker::new(poll.registry(), WAKER)? });
            loops.push((poll, inbox));
        }
        let doors: Arc<[Door]> = doors.into();
        let to_wake = Arc::clone(&doors);
        let host = Partition::new(count, move |worker, broker| to_wake[worker].send(Command::Wake(broker)));
        Ok(Self { loops, doors, gauge: Gauge::new(&host.memory), host, seats: Arc::default() })
    }

    pub fn host(&self) -> &Arc<Partition> {
        &self.host
    }

    pub fn remote(&self) -> WorkerPool {
        WorkerPool {
            doors: Arc::clone(&self.doors),
            seats: Arc::clone(&self.seats),
            gauge: Arc::clone(&self.gauge),
        }
    }

    /// `restored` holds each recovered broker's shards, in the order of the workers.
    pub fn start(
        self,
        mut listeners: Vec<Listener>,
        gatekeeper: Arc<dyn AuthService>,
        switchboard: Option<Arc<dyn ClusterRouter>>,
        guard: Arc<AddressLimiter>,
        clock: Clock,
        restored: Vec<Vec<Shard>>,
    ) -> io::Result<Server> {
        let mut restored: Vec<_> = restored.into_iter().map(Vec::into_iter).collect();
        self.seats.set_out();
        let shared = Shared {
            doors: Arc::clone(&self.doors),
            gatekeeper,
            switchboard,
            guard,
            seats: self.seats,
            memory: Arc::clone(&self.host.memory),
            gauge: self.gauge,
            clock,
        };
        let mut threads = Vec::new();
        for (index, (poll, inbox)) in self.loops.into_iter().enumerate() {
            // The first worker accepts for all.
            let acceptor = crate::worker::Acceptor::new(std::mem::take(&mut listeners), poll.registry())?;
            let mut worker = Worker::new(index, poll, inbox, acceptor, shared.clone());
            restored.iter_mut().filter_map(Iterator::next).for_each(|shard| worker.resume_lane(shard));
            threads.push(thread::Builder::new().name(format!("worker-{index}")).spawn(move || worker.run())?);
        }
        Ok(Server { doors: self.doors, threads })
    }
}

/// Running workers.
pub struct Server {
    doors: Arc<[Door]>,
    threads: Vec<JoinHandle<()>>,
}

impl Server {
    /// Stops accepting, tells every client, and waits a few seconds at most for the last bytes to leave.
    pub fn stop(self) {
        self.doors.iter().for_each(|door| door.send(Command::Stop));
        for thread in self.threads {
            thread.join().expect("a worker only ends by stopping");
        }
    }
}
