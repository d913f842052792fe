//! Starting and stopping the workers.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use mio::Poll;
use weirmq_engine::{Clock, Gauge, Partition, Shard};

use super::Worker;
use super::acceptor::Acceptor;
use super::context::Context;
use super::handle::{Command, WorkerHandle};
use super::handshakes::Handshakes;
use super::logins::Logins;
use super::memory::MemoryWatch;
use super::pool::WorkerPool;
use super::relays::Relays;
use crate::admission::{AddressLimiter, AuthService};
use crate::relay::ClusterRouter;
use crate::transport::Listener;

/// Workers that have not started yet. Brokers are created first, and need the [`Partition`] from here.
pub struct ServerBuilder {
    event_sources: Vec<(Poll, mpsc::Receiver<Command>)>,
    pool: WorkerPool,
    partition: Arc<Partition>,
}

impl ServerBuilder {
    pub fn new(workers: usize) -> io::Result<Self> {
        let mut event_sources = Vec::new();
        let mut handles = Vec::new();
        for _ in 0..workers {
            let poll = Poll::new()?;
            let (handle, inbox) = WorkerHandle::new(poll.registry())?;
            handles.push(handle);
            event_sources.push((poll, inbox));
        }
        let handles: Arc<[WorkerHandle]> = handles.into();
        let to_wake = Arc::clone(&handles);
        let partition =
            Partition::new(workers, move |worker, broker| to_wake[worker].send(Command::Wake(broker)));
        let pool = WorkerPool::new(handles, Gauge::new(&partition.memory));
        Ok(Self { event_sources, pool, partition })
    }

    pub fn partition(&self) -> &Arc<Partition> {
        &self.partition
    }

    pub fn pool(&self) -> WorkerPool {
        self.pool.clone()
    }

    /// `router` is `None` outside a cluster. `restored` holds each recovered broker's shards, in the order of
    /// the workers.
    pub fn start(
        self,
        mut listeners: Vec<Listener>,
        auth: Arc<dyn AuthService>,
        router: Option<Arc<dyn ClusterRouter>>,
        limiter: Arc<AddressLimiter>,
        clock: Clock,
        restored: Vec<Vec<Shard>>,
    ) -> io::Result<Server> {
        let Self { event_sources, pool, partition } = self;
        pool.fd_budget().set_from_file_limit();
        let workers = event_sources.into_iter().zip(pool.group_by_worker(restored));
        let mut threads = Vec::new();
        for (index, ((poll, inbox), shards)) in workers.enumerate() {
            let logins = Logins::new(pool.clone(), index);
            let mut worker = Worker {
                inbox,
                // The first worker takes all the listeners, and accepts for the others.
                acceptor: Acceptor::new(std::mem::take(&mut listeners), poll.registry())?,
                handshakes: Handshakes::new(Arc::clone(&limiter), logins),
                relays: Relays::new(router.clone()),
                memory_watch: MemoryWatch::new(Arc::clone(&partition.memory)),
                partition: Arc::clone(&partition),
                cx: Context::new(index, poll, pool.clone(), Arc::clone(&auth), clock),
                handover: Default::default(),
            };
            worker.cx.scheduler.add_recovered(shards);
            threads.push(thread::Builder::new().name(format!("worker-{index}")).spawn(move || worker.run())?);
        }
        Ok(Server { pool, threads })
    }
}

/// Running workers.
pub struct Server {
    pool: WorkerPool,
    threads: Vec<JoinHandle<()>>,
}

impl Server {
    /// Stops accepting, disconnects every client, and waits a few seconds at most for the last bytes to leave.
    pub fn stop(self) {
        self.pool.broadcast(|| Command::Stop);
        for thread in self.threads {
            thread.join().expect("a worker only ends by stopping");
        }
    }
}
