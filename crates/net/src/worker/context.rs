//! What a worker lends to each of its parts, and the changes of a connection's state that they all make.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Registry};
use weirmq_engine::{
    Broker, ClaimedIdentity, Clock, ConnectRequest, Output, Refusal, RefusedConnect, Time, Token,
};

use super::connection::{Attached, Closing, Connection, ConnectionTable, Handshake, LINGER_TIME, State};
use super::pool::WorkerPool;
use super::ready_channels::ReadyChannels;
use super::scheduler::Scheduler;
use super::timers::Timers;
use crate::admission::AuthService;
use crate::transport::Buffers;

/// The public fields are public so that they can be borrowed together. Each guards its own state.
pub(super) struct Context {
    pub connections: ConnectionTable,
    pub scheduler: Scheduler,
    pub timers: Timers,
    pub buffers: Buffers,
    index: usize,
    pool: WorkerPool,
    auth: Arc<dyn AuthService>,
    poll: Poll,
    ready_channels: Arc<ReadyChannels>,
    clock: Clock,
    now: Time,
    is_stopping: bool,
}

/// The worker's surroundings.
impl Context {
    pub fn new(index: usize, poll: Poll, pool: WorkerPool, auth: Arc<dyn AuthService>, clock: Clock) -> Self {
        Self {
            connections: ConnectionTable::default(),
            scheduler: Scheduler::new(index),
            timers: Timers::default(),
            buffers: Buffers::default(),
            ready_channels: ReadyChannels::new(pool.clone(), index),
            index,
            pool,
            auth,
            poll,
            clock,
            now: clock.at(Instant::now()),
            is_stopping: false,
        }
    }

    /// This worker's index in the pool.
    pub fn index(&self) -> usize {
        self.index
    }

    pub fn pool(&self) -> &WorkerPool {
        &self.pool
    }

    pub fn auth(&self) -> &dyn AuthService {
        &*self.auth
    }

    pub fn registry(&self) -> &Registry {
        self.poll.registry()
    }

    pub fn ready_channels(&self) -> &Arc<ReadyChannels> {
        &self.ready_channels
    }

    /// Waits for events. It fails only if a signal has interrupted it.
    #[inline]
    pub fn poll(&mut self, events: &mut Events, timeout: Option<Duration>) -> Result<(), Interrupted> {
        match self.poll.poll(events, timeout) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Err(Interrupted),
            result => result.expect("polling fails only on a bad descriptor"),
        }
        Ok(())
    }

    /// The time at the last [`Self::read_clock`].
    #[inline]
    pub fn now(&self) -> Time {
        self.now
    }

    #[inline]
    pub fn read_clock(&mut self) -> Instant {
        let instant = Instant::now();
        self.now = self.clock.at(instant);
        instant
    }

    #[inline]
    pub fn is_stopping(&self) -> bool {
        self.is_stopping
    }

    pub fn set_stopping(&mut self) {
        self.is_stopping = true;
    }
}

pub(super) struct Interrupted;

/// Connections.
impl Context {
    /// `None` if the connection cannot be polled, and has been dropped.
    pub fn insert(&mut self, connection: Connection) -> Option<Token> {
        let token = self.connections.insert(connection, self.poll.registry())?;
        self.connections[token].stream.set_waker(|| self.ready_channels.waker_for(token));
        Some(token)
    }

    /// Has a connection served in its broker's next turn, or in that of the unattached connections.
    #[inline]
    pub fn enqueue(&mut self, token: Token) {
        let connection = &mut self.connections[token];
        if connection.is_queued() {
            return;
        }
        connection.set_queued(true);
        match connection.state {
            State::Admitted(task, _) => self.scheduler.enqueue_for_task(task, token, false),
            State::Attached(Attached { task, is_subscribing, owes_many_acks, .. }) => {
                self.scheduler.enqueue_for_task(task, token, is_subscribing || owes_many_acks);
            }
            State::Handshake(_) | State::Relayed(_) | State::Closing(_) => {
                self.scheduler.enqueue_unattached(token);
            }
            // The socket is left alone until the result has come.
            State::Authenticating(..) => {}
        }
    }

    /// Returns the old state. If the connection was queued in that state, the entry is now stale, and is
    /// skipped when its turn comes.
    pub fn set_state(&mut self, token: Token, state: State, deadline: Time) -> State {
        self.set_deadline(token, deadline);
        let connection = &mut self.connections[token];
        connection.set_queued(false);
        let old = std::mem::replace(&mut connection.state, state);
        connection.update_charge();
        old
    }

    /// Leaves a placeholder, which the caller must replace with the next state.
    pub fn take_state(&mut self, token: Token) -> State {
        self.set_state(token, State::Handshake(Handshake::default()), Time::NEVER)
    }

    pub fn set_deadline(&mut self, token: Token, deadline: Time) {
        self.connections.set_deadline(token, deadline, &mut self.timers);
    }

    /// Refuses a client that has been authenticated, and closes the connection. The refusal is logged, and
    /// recorded in the client's broker if that runs on this node.
    pub fn refuse(
        &mut self,
        token: Token,
        broker: Option<Arc<Broker>>,
        request: &ConnectRequest,
        refusal: Refusal,
    ) {
        let connack = request.capabilities.encode_refusal(&refusal);
        let names = request.names();
        let identity = match names.username {
            Some(username) => ClaimedIdentity::User(username.into()),
            None => ClaimedIdentity::Anonymous,
        };
        let refused = RefusedConnect { peer: self.connections[token].source.peer, refusal, identity };
        let key = self.log_refusal(broker.as_deref(), names.client_id, &refused);
        if let Some(broker) = broker {
            self.pool.record_refused_connect(broker, key, refused);
        }
        self.close(token, connack.into());
    }

    /// Returns the [`RefusedConnect::history_key`].
    pub fn log_refusal(&self, broker: Option<&Broker>, client_id: &str, refused: &RefusedConnect) -> String {
        let key = refused.history_key(client_id);
        self.pool.refusal_log().write(broker.map(Broker::name), &key, refused, self.now);
        key
    }

    /// Closes a connection gracefully, after sending `output`.
    pub fn close(&mut self, token: Token, output: Output) {
        self.set_state(token, State::Closing(Box::new(Closing::new(output))), self.now + LINGER_TIME);
        self.connections[token].stream.expect_input();
        self.enqueue(token);
    }

    /// Dropping the result closes the socket at once.
    pub fn remove(&mut self, token: Token) -> Connection {
        self.connections.remove(token, &mut self.timers)
    }
}
