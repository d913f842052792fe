//! One thread's event loop.
//!
//! Work is divided into *turns*: one for each broker with something to do, and one for the lobby,
//! which holds the connections that no broker has. Turns go round in slices, and the loop polls
//! between them, so that one broker's flood is not another's latency. See [`overrun`] for turns that
//! take longer than a slice.

mod acceptor;
mod attached;
mod handover;
mod handshakes;
mod memory;
mod overrun;
mod relays;
pub(crate) mod server;
mod unattached;

use std::collections::{BTreeSet, VecDeque};
use std::io::ErrorKind;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use mio::{Events, Poll};
use slab::Slab;
use weirmq_engine::Clock;
use weirmq_engine::{
    Broker, BrokerId, Charge, ConnectionId, DisconnectReason, Gauge, Memory, Partition, Shard, Time,
};

pub(crate) use self::acceptor::Acceptor;
use self::attached::Lane;
use self::handover::Pending;
pub(crate) use self::handshakes::Stage;
use self::handshakes::{Admitted, Candidate, Greeting};
use self::memory::MemoryWatch;
use self::overrun::Sharing;
use self::relays::{RELAY_BYTES, Relay};
use self::unattached::Closing;
use crate::admission::auth::Case;
use crate::transport::listener::Seats;
use crate::worker::server::Door;
use crate::{
    AddressLimiter, AuthResult, AuthService, Buffers, ClusterRouter, ConnectionSource, NodeId, ShardTask,
    SocketTicket, Stream,
};

/// How long a turn lasts if others may be waiting.
const SLICE: Duration = Duration::from_micros(250);
const EVENTS_PER_POLL: usize = 4096;
/// How long a stop waits for last answers, which a disk that has failed would hold back for ever.
const STOP_TIME: Duration = Duration::from_secs(4);

pub(crate) const WAKER: mio::Token = mio::Token(usize::MAX);
const LISTENERS: mio::Token = mio::Token(usize::MAX - 1);

/// What another thread asks of a worker.
pub(crate) enum Command {
    /// A new connection, to take through its handshakes.
    Greet(Box<Connection>),
    /// An admitted client whose session belongs here.
    Adopt(Box<Connection>, Box<Admitted>),
    /// The gatekeeper's slow answer.
    Decide(Case, AuthResult),
    ShardTask(Arc<Broker>, ShardTask),
    /// This broker's shard has mail.
    Wake(BrokerId),
    /// Shards of a partition that this node has taken over.
    Resume(Vec<Shard>, Pending),
    Release(Arc<Partition>, Pending),
    /// These are the nodes that clients may still be relayed to.
    KeepRelays(Arc<[NodeId]>),
    /// The server is at `max_memory`. Being woken is all that it takes.
    WatchMemory,
    Stop,
}

/// What all workers have in common.
#[derive(Clone)]
pub(crate) struct Shared {
    pub doors: Arc<[Door]>,
    pub gatekeeper: Arc<dyn AuthService>,
    pub switchboard: Option<Arc<dyn ClusterRouter>>,
    pub guard: Arc<AddressLimiter>,
    pub seats: Arc<Seats>,
    pub memory: Arc<Memory>,
    /// For connections that no broker has.
    pub gauge: Arc<Gauge>,
    pub clock: Clock,
}

pub(crate) struct Worker {
    index: usize,
    poll: Poll,
    inbox: mpsc::Receiver<Command>,
    acceptor: Acceptor,
    shared: Shared,
    /// CONNECTs put to the gatekeeper.
    cases: u64,
    now: Time,
    buffers: Buffers,
    relay_buffers: Buffers,
    connections: Slab<Connection>,
    lanes: Slab<Lane>,
    lane_of: HashMap<BrokerId, u32>,
    /// Connections without a broker that have something to do.
    lobby: VecDeque<u32>,
    lobby_has_turn: bool,
    turns: VecDeque<Turn>,
    timers: BTreeSet<(Time, Timer)>,
    sharing: Sharing,
    memory_watch: MemoryWatch,
    stopping: bool,
}

pub(crate) struct Connection {
    stream: Stream,
    arrival: ConnectionSource,
    /// Counts it against its address until it is attached.
    ticket: Option<Box<SocketTicket>>,
    state: State,
    /// Listed in the lobby or in its lane.
    is_listed: bool,
    /// When its time in the lobby is up.
    deadline: Time,
    charge: Charge,
}

enum State {
    /// In the lobby, until its CONNECT has come.
    Greeting(Greeting),
    /// Waiting for the gatekeeper.
    Deciding(Case, Box<Candidate>),
    /// Waiting for its broker's turn.
    Admitted(u32, Box<Admitted>),
    Attached(Attached),
    /// Its broker runs on another node. It stays in the lobby.
    Relayed(Box<Relay>),
    /// In the lobby again.
    Closing(Box<Closing>),
}

#[derive(Clone, Copy)]
struct Attached {
    lane: u32,
    link: ConnectionId,
    /// The engine wants no input for now.
    is_held: bool,
    /// Its input has ended, and the engine knows.
    has_ended: bool,
    /// The socket has room again after being full.
    is_unblocked: bool,
}

#[derive(Clone, Copy)]
enum Turn {
    Lobby,
    Lane(u32),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Connection(u32),
    Lane(u32),
    /// A lane that has been sitting out may have turns again.
    Return(u32),
    Accept,
    GiveUp,
}

impl Worker {
    pub fn new(
        index: usize,
        poll: Poll,
        inbox: mpsc::Receiver<Command>,
        acceptor: Acceptor,
        shared: Shared,
    ) -> Self {
        Self {
            index,
            poll,
            inbox,
            acceptor,
            now: shared.clock.at(Instant::now()),
            shared,
            cases: 0,
            buffers: Buffers::default(),
            relay_buffers: Buffers::with_size(RELAY_BYTES),
            connections: Slab::new(),
            lanes: Slab::new(),
            lane_of: HashMap::new(),
            lobby: VecDeque::new(),
            lobby_has_turn: false,
            turns: VecDeque::new(),
            timers: BTreeSet::new(),
            sharing: Sharing::default(),
            memory_watch: MemoryWatch::default(),
            stopping: false,
        }
    }

    pub fn run(mut self) {
        let mut events = Events::with_capacity(EVENTS_PER_POLL);
        let mut unfinished = None;
        while !(self.stopping && self.connections.is_empty()) {
            let is_busy = unfinished.is_some() || !self.turns.is_empty();
            let next_timer = self.timers.first().map(|(deadline, _)| deadline.until(self.now));
            match self.poll.poll(&mut events, if is_busy { Some(Duration::ZERO) } else { next_timer }) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                result => result.expect("polling fails only on a bad descriptor"),
            }
            let slice_end = self.tick() + SLICE;
            self.handle_events(&events);
            self.fire_timers();
            self.watch_memory();
            if self.stopping && self.connections.is_empty() {
                break;
            }
            // The turn that used up the last slice goes behind those that have just woken.
            self.turns.extend(unfinished);
            unfinished = self.take_turns(slice_end);
        }
        self.lanes.iter_mut().for_each(|(_, lane)| lane.shard.end_round());
    }

    /// Reads the clock.
    #[inline]
    fn tick(&mut self) -> Instant {
        let instant = Instant::now();
        self.now = self.shared.clock.at(instant);
        instant
    }

    /// Works until `slice_end`, and returns the turn that this cut short.
    fn take_turns(&mut self, slice_end: Instant) -> Option<Turn> {
        while let Some(turn) = self.turns.pop_front() {
            let has_more = match turn {
                Turn::Lobby => self.run_lobby(slice_end),
                Turn::Lane(lane) => self.take_turn(lane, slice_end),
            };
            if has_more {
                return Some(turn);
            }
            if !self.turns.is_empty() && self.tick() >= slice_end {
                break;
            }
        }
        None
    }

    fn handle_events(&mut self, events: &Events) {
        let mut has_commands = false;
        for event in events {
            match event.token() {
                WAKER => has_commands = true,
                LISTENERS => self.wake_acceptor(),
                mio::Token(token) => {
                    let Some(connection) = self.connections.get_mut(token) else {
                        self.handle_link_event(token, event);
                        continue;
                    };
                    let unblocked = connection.stream.handle_event(event);
                    if let State::Attached(attached) = &mut connection.state {
                        attached.is_unblocked |= unblocked;
                    }
                    if unblocked || connection.stream.is_readable() {
                        self.list(token as u32);
                    }
                }
            }
        }
        while has_commands && let Ok(command) = self.inbox.try_recv() {
            match command {
                Command::Greet(connection) => self.greet(*connection),
                Command::Adopt(connection, admitted) => self.adopt(*connection, admitted),
                Command::Decide(case, verdict) => self.handle_verdict(case, verdict),
                Command::ShardTask(broker, order) => self.take_order(&broker, order),
                Command::Wake(broker) => {
                    if let Some(&lane) = self.lane_of.get(&broker) {
                        self.wake_lane(lane);
                    }
                }
                Command::Resume(shards, _pending) => {
                    shards.into_iter().for_each(|shard| self.resume_lane(shard))
                }
                Command::Release(host, pending) => self.release(&host, &pending),
                Command::KeepRelays(nodes) => self.keep_relays(&nodes),
                Command::WatchMemory => {}
                Command::Stop => self.stop(),
            }
        }
    }

    fn fire_timers(&mut self) {
        while let Some(&(deadline, timer)) = self.timers.first().filter(|(deadline, _)| *deadline <= self.now)
        {
            self.timers.remove(&(deadline, timer));
            match timer {
                Timer::Connection(token) => self.time_out(token),
                Timer::Lane(lane) => self.handle_lane_timer(lane),
                Timer::Return(lane) => self.end_sitting_out(lane),
                Timer::Accept => self.wake_acceptor(),
                Timer::GiveUp => return self.connections.clear(),
            }
        }
    }

    /// Puts a connection in line for attention, with its broker or in the lobby.
    #[inline]
    fn list(&mut self, token: u32) {
        let connection = &mut self.connections[token as usize];
        if std::mem::replace(&mut connection.is_listed, true) {
            return;
        }
        match connection.state {
            State::Admitted(lane, _) | State::Attached(Attached { lane, .. }) => {
                self.lanes[lane as usize].ready.push_back(token);
                self.schedule_lane(lane);
            }
            State::Greeting(_) | State::Relayed(_) | State::Closing(_) => {
                self.lobby.push_back(token);
                self.schedule_lobby();
            }
            State::Deciding(..) => {}
        }
    }

    /// Moves a connection on. An entry for it in its old line becomes stale, and is skipped there.
    fn set_state(&mut self, token: u32, state: State, deadline: Time) -> State {
        self.set_deadline(token, deadline);
        let connection = &mut self.connections[token as usize];
        connection.is_listed = false;
        let old = std::mem::replace(&mut connection.state, state);
        connection.update_charge();
        old
    }

    fn set_deadline(&mut self, token: u32, deadline: Time) {
        let connection = &mut self.connections[token as usize];
        self.timers.remove(&(connection.deadline, Timer::Connection(token)));
        connection.deadline = deadline;
        if deadline != Time::NEVER {
            self.timers.insert((deadline, Timer::Connection(token)));
        }
    }

    fn tokens_where(&self, picks: impl Fn(&State) -> bool) -> Vec<u32> {
        let picked = self.connections.iter().filter(|(_, connection)| picks(&connection.state));
        picked.map(|(token, _)| token as u32).collect()
    }

    fn remove(&mut self, token: u32) -> Connection {
        let connection = self.connections.remove(token as usize);
        self.timers.remove(&(connection.deadline, Timer::Connection(token)));
        connection
    }

    fn stop(&mut self) {
        self.stopping = true;
        self.timers.insert((self.now + STOP_TIME, Timer::GiveUp));
        self.acceptor.close();
        for token in self.tokens_where(|_| true) {
            match self.connections[token as usize].state {
                State::Greeting(_) | State::Deciding(..) => drop(self.remove(token)),
                State::Attached(_) => self.shut_out(token, DisconnectReason::ShuttingDown),
                State::Relayed(_) => self.wind_down_relay(token),
                // The first is refused in its turn, and the second ends by itself.
                State::Admitted(..) | State::Closing(_) => {}
            }
        }
    }
}
