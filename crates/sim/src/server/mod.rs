//! The simulated server: its workers and its clock. It drives the shards as `weirmq-net` does in the real one.

mod lifecycle;
mod network;
mod tenant;

use std::collections::BTreeSet;

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use weirmq_engine::{
    Broker, BrokerId, ClaimedIdentity, ConnectRequest, Event, Flow, Ledger, Partition, Plan, Policy,
    RefusedConnect, RejectionCause, Shard, Time, Token,
};
use weirmq_store::{Error, Options, Store};

pub use self::lifecycle::Stop;
pub use self::network::Network;
use self::network::State;
use self::tenant::Tenant;
pub use self::tenant::Work;
use crate::SimDisk;
use crate::logins::{log_in, read_token};

/// The most that one read takes from a socket, as in the real server.
const READ_BYTES: usize = 256 << 10;

pub struct Server {
    pub partition: Arc<Partition>,
    pub now: Time,
    /// The wall clock, in milliseconds since 1970.
    pub wall: u64,
    pub disk: SimDisk,
    pub network: Network,
    /// For the next start.
    pub options: Options,
    /// For the next start too.
    pub retained_cache: usize,
    /// The error that ended the store.
    pub failure: Option<Error>,
    /// While this is set the store is given no turn, like a disk that hangs.
    pub is_store_frozen: bool,
    /// Workers that are given no turn.
    pub frozen_workers: Vec<usize>,
    /// The most output that any one call into the engine has produced.
    pub max_output_per_call: usize,
    /// The first is the broker `default`.
    tenants: Vec<Tenant>,
    store: Option<Store>,
    /// The shards that have been woken, by worker and broker.
    woken: Arc<Mutex<BTreeSet<(usize, BrokerId)>>>,
}

impl Server {
    pub fn new(workers: usize, plan: Plan) -> Self {
        let mut server = Self {
            partition: Partition::new(workers, |_, _| {}),
            now: Time(0),
            wall: 1_800_000_000_000,
            disk: SimDisk::default(),
            network: Network::default(),
            options: Options::default(),
            retained_cache: weirmq_engine::Memory::DEFAULT_RETAINED_CACHE,
            failure: None,
            is_store_frozen: false,
            frozen_workers: Vec::new(),
            max_output_per_call: 0,
            tenants: Vec::new(),
            store: None,
            woken: Arc::default(),
        };
        server.add_broker(plan);
        server.start(workers).expect("an empty disk is usable");
        server
    }

    /// Returns its number as a tenant.
    pub fn add_broker(&mut self, plan: Plan) -> usize {
        let policy = Policy::new(plan);
        let id = BrokerId(self.tenants.len() as u64 + 1);
        let broker = Broker::new(&self.partition, id, &id.0.to_string(), policy.clone());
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

    /// 0 while the server is stopped.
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

    /// A connection from 10.0.0.`address`.
    pub fn open(&mut self, tenant: usize, address: u8) -> usize {
        self.tenants[tenant].work.connections += 1;
        self.network.open(tenant, address)
    }

    pub fn set_stalled(&mut self, socket: usize, is_stalled: bool) {
        self.network.socket(socket).is_stalled = is_stalled;
        self.flush(socket);
    }

    /// Moves the clock on by this many milliseconds, and gives nothing a turn.
    pub fn skip(&mut self, milliseconds: u64) {
        self.wall += milliseconds;
        self.now = Time(self.now.0 + milliseconds);
    }

    /// Moves the clock on, stopping at each deadline on the way.
    pub fn advance(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.now < end {
            let all = self.tenants.iter().flat_map(|tenant| tenant.shards.iter().enumerate());
            let running = all.filter(|(worker, _)| !self.frozen_workers.contains(worker));
            let next = running.map(|(_, shard)| shard.next_deadline()).fold(end, Ord::min).max(self.now);
            self.skip(next.0 - self.now.0);
            self.run_until_idle();
        }
    }

    /// Runs the store and the workers until they are all idle.
    pub fn run_until_idle(&mut self) {
        loop {
            let mut was_busy = self.step_store();
            for worker in 0..self.workers() {
                was_busy |= self.step(worker);
            }
            if !was_busy {
                return;
            }
        }
    }

    /// Gives a worker one short round, and returns whether it had anything to do.
    pub fn step(&mut self, worker: usize) -> bool {
        if self.frozen_workers.contains(&worker) {
            return false;
        }
        let mut was_busy = false;
        for socket in self.network.active() {
            was_busy |= self.serve(worker, socket);
        }
        for tenant in 0..self.tenants.len() {
            let Tenant { broker, shards, .. } = &mut self.tenants[tenant];
            let is_woken = self.woken.lock().expect("no holder panics").remove(&(worker, broker.id()));
            let shard = &mut shards[worker];
            if is_woken || shard.has_work() || shard.next_deadline() <= self.now {
                shard.run(self.now);
                self.tenants[tenant].record_call(worker);
                was_busy = true;
            }
            was_busy |= self.finish_call(tenant, worker);
        }
        was_busy
    }

    /// Passes a socket's input to its shard. Returns whether this worker had anything to do for it.
    fn serve(&mut self, worker: usize, index: usize) -> bool {
        let socket = self.network.socket(index);
        let tenant = socket.tenant;
        let shard = &mut self.tenants[tenant].shards[worker];
        match &mut socket.state {
            State::AwaitingConnect => return self.handle_connect(worker, index),
            State::Attached { worker: home, .. } if *home != worker => return false,
            State::Attached { connection, is_paused: is_paused @ false, .. }
                if !socket.to_server.is_empty() =>
            {
                let bytes: Vec<_> =
                    socket.to_server.drain(..socket.to_server.len().min(READ_BYTES)).collect();
                *is_paused = shard.handle_input(*connection, &bytes, self.now) == Flow::Hold;
            }
            State::Attached { connection, is_paused: is_paused @ false, .. } if socket.has_ended => {
                shard.handle_closed(*connection, self.now);
                *is_paused = true;
                socket.has_ended = false;
            }
            _ => {
                self.network.deactivate(index);
                return false;
            }
        }
        self.tenants[tenant].record_call(worker);
        self.finish_call(tenant, worker);
        true
    }

    /// Attaches or refuses a socket once its CONNECT is complete. Returns whether this worker has done either.
    fn handle_connect(&mut self, worker: usize, index: usize) -> bool {
        let socket = self.network.socket(index);
        let tenant = socket.tenant;
        let Tenant { broker, shards, .. } = &mut self.tenants[tenant];
        let outcome = match ConnectRequest::parse(&socket.to_server) {
            Ok(None) if socket.has_ended => Err(Vec::new()),
            Ok(None) => return false,
            Err((capabilities, refusal)) => Err(capabilities.encode_refusal(&refusal)),
            Ok(Some((mut request, used))) => {
                if request.client_id.is_empty() {
                    request.assign_client_id((index as u128) << 64);
                }
                if broker.worker_of(&request.client_id) != worker {
                    return false;
                }
                socket.to_server.drain(..used);
                let capabilities = request.capabilities;
                request.set_login(log_in(&request));
                let peer = (IpAddr::from([10, 0, 0, socket.address]), 1000).into();
                let shard = &mut shards[worker];
                shard.attach(&request, peer, Token(index as u32), self.now).map_err(|refusal| {
                    let connack = capabilities.encode_refusal(&refusal);
                    let refused = RefusedConnect { peer, refusal, identity: ClaimedIdentity::Unstated };
                    shard.record_refused_connect(&request.client_id, refused, self.now);
                    connack
                })
            }
        };
        match outcome {
            Ok(connection) => {
                socket.state = State::Attached { worker, connection, is_paused: false };
                self.tenants[tenant].record_call(worker);
            }
            Err(connack) => self.network.close(index, &connack.into()),
        }
        self.finish_call(tenant, worker);
        true
    }

    /// Acts on a shard's events and writes its output. Returns whether there was any event.
    fn finish_call(&mut self, tenant: usize, worker: usize) -> bool {
        let mut was_busy = false;
        let mut written = 0;
        let next = |shard: &mut Shard| shard.poll_event().or_else(|| shard.poll_dirty().map(Event::Flush));
        while let Some(event) = next(&mut self.tenants[tenant].shards[worker]) {
            match event {
                Event::Flush(Token(index)) | Event::FlushSubscribeAck(Token(index)) => {
                    written += self.flush(index as usize)
                }
                Event::Read(Token(index)) => self.network.resume_reading(index as usize),
                Event::KeepAliveDue(Token(index)) => {
                    if let State::Attached { connection, .. } = self.network.socket(index as usize).state {
                        self.tenants[tenant].shards[worker].check_keep_alive(connection, self.now);
                    }
                }
                Event::Close { token: Token(index), output, .. } => {
                    self.network.close(index as usize, &output)
                }
                Event::Reauthenticate(request) => {
                    let result = read_token(request.authenticator, &request.token);
                    let shard = &mut self.tenants[tenant].shards[worker];
                    shard.handle_reauthentication(
                        &request,
                        result.ok_or(RejectionCause::MalformedToken),
                        self.now,
                    );
                }
            }
            was_busy = true;
        }
        self.tenants[tenant].shards[worker].end_turn();
        self.max_output_per_call = self.max_output_per_call.max(written);
        was_busy
    }

    /// Writes a connection's output to its socket, and returns the number of bytes.
    fn flush(&mut self, index: usize) -> usize {
        let socket = self.network.socket(index);
        let State::Attached { worker, connection, .. } = socket.state else { return 0 };
        let shard = &mut self.tenants[socket.tenant].shards[worker];
        let Some(output) = shard.output(connection).filter(|_| !socket.is_stalled) else {
            shard.handle_blocked(connection);
            return 0;
        };
        let before = socket.to_client.len();
        for slice in output.slices() {
            socket.to_client.extend(slice);
        }
        let count = socket.to_client.len() - before;
        shard.handle_written(connection, count);
        shard.handle_blocked(connection);
        count
    }
}
