//! The workers, the clock and the sockets: what the network layer is to the real server.

mod lifecycle;
mod tenant;

use std::collections::BTreeSet;
use std::mem::take;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use weirmq_engine::{
    Broker, BrokerId, ConnectRequest, ConnectionId, CredentialId, Event, Flow, Ledger, Output, Partition,
    Plan, Policy, Shard, Time, Token,
};
use weirmq_store::{Error, Options, Store};

pub use self::lifecycle::Stop;
use self::tenant::Tenant;
pub use self::tenant::Work;
use crate::SimDisk;

/// The most that one read takes from a socket, as in the real server.
const READ_BYTES: usize = 256 << 10;

pub struct World {
    pub host: Arc<Partition>,
    pub now: Time,
    /// The wall clock, in milliseconds since 1970.
    pub wall: u64,
    pub disk: SimDisk,
    /// For the next start.
    pub options: Options,
    /// The error that ended the store.
    pub failure: Option<Error>,
    pub is_store_frozen: bool,
    /// Workers that are given no turn.
    pub frozen: Vec<usize>,
    /// The most output that any one call into the engine has produced.
    pub most_output_per_call: usize,
    /// The first is the broker `default`.
    tenants: Vec<Tenant>,
    store: Option<Store>,
    woken: Arc<Mutex<BTreeSet<(usize, BrokerId)>>>,
    sockets: Vec<Socket>,
    /// Sockets that may have something for the server to do.
    active: BTreeSet<usize>,
}

#[derive(Default)]
struct Socket {
    state: State,
    to_server: Vec<u8>,
    to_client: Vec<u8>,
    /// The client has closed its side.
    has_ended: bool,
    /// The client is not reading, and its buffers are full.
    is_stalled: bool,
    /// The broker that it is for.
    tenant: usize,
    /// The last byte of its address.
    host: u8,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Greeting,
    Attached {
        worker: usize,
        link: ConnectionId,
        is_held: bool,
    },
    Closed,
}

impl World {
    pub fn new(workers: usize, plan: Plan) -> Self {
        let mut world = Self {
            host: Partition::new(workers, |_, _| {}),
            now: Time(0),
            wall: 1_800_000_000_000,
            disk: SimDisk::default(),
            options: Options::default(),
            failure: None,
            is_store_frozen: false,
            frozen: Vec::new(),
            most_output_per_call: 0,
            tenants: Vec::new(),
            store: None,
            woken: Arc::default(),
            sockets: Vec::new(),
            active: BTreeSet::new(),
        };
        world.add_broker(plan);
        world.start(workers).expect("an empty disk is usable");
        world
    }

    /// Returns its number as a tenant.
    pub fn add_broker(&mut self, plan: Plan) -> usize {
        let policy = Policy::new(plan);
        let broker = Broker::new(&self.host, BrokerId(self.tenants.len() as u64 + 1), policy.clone());
        let shards = (0..self.workers()).map(|worker| Shard::new(Arc::clone(&broker), worker)).collect();
        self.tenants.push(Tenant { broker, policy, shards, work: Work::default() });
        self.tenants.len() - 1
    }

    pub fn broker(&self, tenant: usize) -> &Arc<Broker> {
        &self.tenants[tenant].broker
    }

    pub fn work(&self, tenant: usize) -> Work {
        self.tenants[tenant].work
    }

    /// None while the server is stopped.
    pub fn workers(&self) -> usize {
        self.tenants.first().map_or(0, |tenant| tenant.shards.len())
    }

    /// A client id whose session in the broker `default` lives on this worker.
    pub fn id_on(&self, worker: usize, stem: &str) -> String {
        let mut ids = (0..).map(|number| format!("{stem}{number}"));
        ids.find(|id| self.broker(0).worker_of(id) == worker).expect("the ids never end")
    }

    pub fn ledger(&self, tenant: usize) -> Ledger {
        self.tenants[tenant].shards.iter().map(Shard::ledger).sum()
    }

    pub fn sessions(&self) -> usize {
        self.shards().map(Shard::session_count).sum()
    }

    /// Whether any worker is waiting for a deadline.
    pub fn has_timers(&self) -> bool {
        self.shards().any(|shard| shard.next_deadline() != Time::NEVER)
    }

    pub fn is_charged_in_full(&self) -> bool {
        self.shards().all(Shard::is_charged_in_full)
    }

    fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.tenants.iter().flat_map(|tenant| &tenant.shards)
    }

    pub fn connections(&self) -> usize {
        self.sockets.len()
    }

    /// A connection from 10.0.0.`host`.
    pub fn open(&mut self, tenant: usize, host: u8) -> usize {
        self.tenants[tenant].work.connections += 1;
        self.sockets.push(Socket { tenant, host, ..Socket::default() });
        self.sockets.len() - 1
    }

    pub fn write(&mut self, socket: usize, bytes: &[u8]) {
        self.sockets[socket].to_server.extend(bytes);
        self.active.insert(socket);
    }

    pub fn read(&mut self, socket: usize) -> Vec<u8> {
        take(&mut self.sockets[socket].to_client)
    }

    pub fn end(&mut self, socket: usize) {
        self.sockets[socket].has_ended = true;
        self.active.insert(socket);
    }

    pub fn set_stalled(&mut self, socket: usize, is_stalled: bool) {
        self.sockets[socket].is_stalled = is_stalled;
        self.flush(socket);
    }

    pub fn is_closed(&self, socket: usize) -> bool {
        matches!(self.sockets[socket].state, State::Closed)
    }

    /// Bytes that the client has written and the server has not read.
    pub fn unread(&self, socket: usize) -> usize {
        self.sockets[socket].to_server.len()
    }

    /// Moves the clock on by this many milliseconds, and gives nothing a turn.
    pub fn skip(&mut self, milliseconds: u64) {
        (self.wall, self.now) = (self.wall + milliseconds, Time(self.now.0 + milliseconds));
    }

    /// Moves the clock on, stopping at each deadline on the way.
    pub fn advance(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.now < end {
            let all = self.tenants.iter().flat_map(|tenant| tenant.shards.iter().enumerate());
            let running = all.filter(|(worker, _)| !self.frozen.contains(worker));
            let next = running.map(|(_, shard)| shard.next_deadline()).fold(end, Ord::min).max(self.now);
            self.skip(next.0 - self.now.0);
            self.settle();
        }
    }

    /// Runs the store and the workers until they are all idle.
    pub fn settle(&mut self) {
        while self.step_store() | ((0..self.workers()).filter(|&worker| self.step(worker)).count() > 0) {}
    }

    /// Gives a worker one short round, and says whether it had anything to do.
    pub fn step(&mut self, worker: usize) -> bool {
        if self.frozen.contains(&worker) {
            return false;
        }
        let mut was_busy = false;
        for socket in self.active.clone() {
            was_busy |= self.serve(worker, socket);
        }
        for tenant in 0..self.tenants.len() {
            let Tenant { broker, shards, .. } = &mut self.tenants[tenant];
            let is_woken = self.woken.lock().expect("no holder panics").remove(&(worker, broker.id()));
            let shard = &mut shards[worker];
            if is_woken || shard.has_work() || shard.next_deadline() <= self.now {
                shard.run(self.now);
                self.tenants[tenant].note_call(worker);
                was_busy = true;
            }
            was_busy |= self.finish_call(tenant, worker);
        }
        was_busy
    }

    fn serve(&mut self, worker: usize, index: usize) -> bool {
        let socket = &mut self.sockets[index];
        let tenant = socket.tenant;
        let shard = &mut self.tenants[tenant].shards[worker];
        match &mut socket.state {
            State::Greeting => return self.greet(worker, index),
            State::Attached { worker: home, .. } if *home != worker => return false,
            State::Attached { link, is_held: is_held @ false, .. } if !socket.to_server.is_empty() => {
                let bytes: Vec<_> =
                    socket.to_server.drain(..socket.to_server.len().min(READ_BYTES)).collect();
                *is_held = shard.handle_input(*link, &bytes, self.now) == Flow::Hold;
            }
            State::Attached { link, is_held: is_held @ false, .. } if socket.has_ended => {
                shard.handle_closed(*link, self.now);
                *is_held = true;
                socket.has_ended = false;
            }
            _ => {
                self.active.remove(&index);
                return false;
            }
        }
        self.tenants[tenant].note_call(worker);
        self.finish_call(tenant, worker);
        true
    }

    fn greet(&mut self, worker: usize, index: usize) -> bool {
        let socket = &mut self.sockets[index];
        let tenant = socket.tenant;
        let Tenant { broker, shards, .. } = &mut self.tenants[tenant];
        let outcome = match ConnectRequest::parse(&socket.to_server) {
            Ok(None) if socket.has_ended => Err(Vec::new()),
            Ok(None) => return false,
            Err((capabilities, refusal)) => Err(capabilities.encode_refusal(&refusal)),
            Ok(Some((mut hello, used))) => {
                if hello.client_id.is_empty() {
                    hello.assign_client_id((index as u128) << 64);
                }
                if broker.worker_of(&hello.client_id) != worker {
                    return false;
                }
                socket.to_server.drain(..used);
                let capabilities = hello.capabilities;
                // A username that is a number stands for having logged in with that credential.
                hello.credential =
                    CredentialId(hello.username.as_ref().and_then(|name| name.parse().ok()).unwrap_or(0));
                let peer = (IpAddr::from([10, 0, 0, socket.host]), 1000).into();
                shards[worker]
                    .attach(hello, peer, Token(index as u32), self.now)
                    .map_err(|refusal| capabilities.encode_refusal(&refusal))
            }
        };
        match outcome {
            Ok(link) => {
                socket.state = State::Attached { worker, link, is_held: false };
                self.tenants[tenant].note_call(worker);
            }
            Err(connack) => self.close(index, &connack.into()),
        }
        self.finish_call(tenant, worker);
        true
    }

    /// Acts on a shard's events and writes its output. Says whether there was any.
    fn finish_call(&mut self, tenant: usize, worker: usize) -> bool {
        let mut was_busy = false;
        let mut written = 0;
        let next = |shard: &mut Shard| shard.poll_event().or_else(|| shard.poll_dirty().map(Event::Flush));
        while let Some(event) = next(&mut self.tenants[tenant].shards[worker]) {
            match event {
                Event::Flush(Token(index)) => written += self.flush(index as usize),
                Event::Read(Token(index)) => {
                    if let State::Attached { is_held, .. } = &mut self.sockets[index as usize].state {
                        *is_held = false;
                        self.active.insert(index as usize);
                    }
                }
                Event::Close { token: Token(index), output, .. } => self.close(index as usize, &output),
            }
            was_busy = true;
        }
        self.tenants[tenant].shards[worker].end_round();
        self.most_output_per_call = self.most_output_per_call.max(written);
        was_busy
    }

    fn flush(&mut self, index: usize) -> usize {
        let socket = &mut self.sockets[index];
        let State::Attached { worker, link, .. } = socket.state else { return 0 };
        let shard = &mut self.tenants[socket.tenant].shards[worker];
        let Some(output) = shard.output(link).filter(|_| !socket.is_stalled) else {
            shard.handle_blocked(link);
            return 0;
        };
        let before = socket.to_client.len();
        output.slices().for_each(|slice| socket.to_client.extend(slice));
        let count = socket.to_client.len() - before;
        shard.handle_written(link, count);
        shard.handle_blocked(link);
        count
    }

    fn close(&mut self, index: usize, output: &Output) {
        let socket = &mut self.sockets[index];
        output.slices().for_each(|slice| socket.to_client.extend(slice));
        socket.state = State::Closed;
    }
}
