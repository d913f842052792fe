//! Starting and stopping the workers.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use mio::{Poll, Waker};
use weirmq_engine::{Broker, Hello, Host, Refusal, Shard};
use weirmq_store::Clock;

use crate::Listener;

use crate::worker::{Command, WAKER, Worker};

/// Decides which broker a client joins. Every listener and transport goes through it.
pub trait Gatekeeper: Send + Sync {
    fn admit(&self, hello: &Hello, arrival: &Arrival) -> Result<Arc<Broker>, Refusal>;
}

/// Where a connection came from.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// Its place in the list given to [`Workers::start`].
    pub listener: usize,
    pub peer: SocketAddr,
}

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

/// Workers that are yet to start. Brokers need their [`Host`] before they do.
pub struct Workers {
    loops: Vec<(Poll, mpsc::Receiver<Command>)>,
    doors: Arc<[Door]>,
    host: Arc<Host>,
}

impl Workers {
    pub fn new(count: usize) -> io::Result<Self> {
        let (mut loops, mut doors) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let (poll, (commands, inbox)) = (Poll::new()?, mpsc::channel());
            doors.push(Door { commands, waker: Waker::new(poll.registry(), WAKER)? });
            loops.push((poll, inbox));
        }
        let doors: Arc<[Door]> = doors.into();
        let to_wake = Arc::clone(&doors);
        let host = Host::new(count, move |worker, broker| to_wake[worker].send(Command::Wake(broker)));
        Ok(Self { loops, doors, host })
    }

    pub fn host(&self) -> &Arc<Host> {
        &self.host
    }

    /// `restored` holds each recovered broker's shards, in the order of the workers.
    pub fn start(
        self,
        mut listeners: Vec<Listener>,
        gatekeeper: Arc<dyn Gatekeeper>,
        clock: Clock,
        restored: Vec<Vec<Shard>>,
    ) -> io::Result<Server> {
        let mut restored: Vec<_> = restored.into_iter().map(Vec::into_iter).collect();
        let mut threads = Vec::new();
        for (index, (poll, inbox)) in self.loops.into_iter().enumerate() {
            // The first worker accepts for all.
            let acceptor = crate::worker::Acceptor::new(std::mem::take(&mut listeners), poll.registry())?;
            let (doors, gatekeeper) = (Arc::clone(&self.doors), Arc::clone(&gatekeeper));
            let mut worker = Worker::new(index, poll, inbox, doors, acceptor, gatekeeper, clock);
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
