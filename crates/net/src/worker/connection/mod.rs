//! One client's connection, and the states that it goes through.

mod closing;
mod failure;
mod handshake;
mod table;

use std::sync::Arc;

use weirmq_engine::{Charge, ConnectionId, Gauge, Time};

pub(super) use self::closing::{Closing, ClosingProgress, LINGER_TIME};
pub(super) use self::failure::Protocol;
pub(super) use self::handshake::{
    Admitted, HANDSHAKE_TIMEOUT, Handshake, HandshakeProgress, PendingClient, Stage,
};
pub(super) use self::table::ConnectionTable;
use super::tokens::TaskId;
use crate::admission::{AuthTicket, ConnectionSource, SocketTicket};
use crate::relay::Relay;
use crate::transport::Stream;

/// The worker's side of a connection. The engine keeps the MQTT side.
pub(super) struct Connection {
    pub stream: Stream,
    pub source: ConnectionSource,
    pub state: State,
    /// Counts it among its address's unauthenticated sockets, until it is attached or relayed.
    socket_ticket: Option<Box<SocketTicket>>,
    /// It is in the scheduler's queue for its state, and must not be added again.
    is_queued: bool,
    /// When its present state times out, or [`Time::NEVER`].
    deadline: Time,
    charge: Charge,
}

/// ```text
/// Handshake -> [Authenticating] -+-> Admitted -> Attached -+-> Closing
///                                +-> Relayed --------------+
/// ```
///
/// A refusal leads straight to `Closing`. `Admitted` and `Attached` connections are served in their broker's
/// turn. The others are *unattached*, and share one turn.
pub(super) enum State {
    /// Its CONNECT has not come in full.
    Handshake(Handshake),
    /// The authentication service has deferred its answer.
    Authenticating(AuthTicket, Box<PendingClient>),
    /// It is attached in its broker's next turn.
    Admitted(TaskId, Box<Admitted>),
    Attached(Attached),
    /// Its broker runs on another node.
    Relayed(Box<Relay>),
    Closing(Box<Closing>),
}

/// A connection that a shard knows of.
#[derive(Clone, Copy)]
pub(super) struct Attached {
    pub task: TaskId,
    pub id: ConnectionId,
    /// The engine wants no input for now.
    pub is_read_paused: bool,
    /// Its input has ended, and the engine has been told.
    pub has_input_ended: bool,
    /// Its socket has room again, or its last write stopped at the limit for one step.
    pub needs_flush: bool,
    /// Its last input has been answered with a SUBACK or UNSUBACK.
    pub is_subscribing: bool,
    /// It had many messages in flight after its last write.
    pub owes_many_acks: bool,
}

impl Connection {
    pub fn new(stream: Stream, source: ConnectionSource, stage: Stage, gauge: &Arc<Gauge>) -> Self {
        Self {
            stream,
            source,
            state: State::Handshake(Handshake::new(stage)),
            socket_ticket: None,
            is_queued: false,
            deadline: Time::NEVER,
            charge: Charge::new(gauge),
        }
    }

    pub fn hold_socket_ticket(&mut self, ticket: SocketTicket) {
        self.socket_ticket = Some(Box::new(ticket));
    }

    pub fn release_socket_ticket(&mut self) {
        self.socket_ticket = None;
    }

    #[inline]
    pub fn is_queued(&self) -> bool {
        self.is_queued
    }

    #[inline]
    pub fn set_queued(&mut self, is_queued: bool) {
        self.is_queued = is_queued;
    }

    /// Whether it must be served after an event. `is_unblocked` says that its stream has room again.
    #[inline]
    pub fn has_work_after_event(&mut self, is_unblocked: bool) -> bool {
        if let State::Attached(attached) = &mut self.state {
            attached.needs_flush |= is_unblocked;
        }
        is_unblocked || self.stream.is_readable()
    }

    pub fn charged_bytes(&self) -> usize {
        self.charge.bytes()
    }

    /// Releases its charge. [`Self::update_charge`] charges this gauge from now on.
    pub fn charge_to(&mut self, gauge: &Arc<Gauge>) {
        self.charge = Charge::new(gauge);
    }

    /// Charges for the memory that it holds now. The engine charges for its own side.
    #[inline]
    pub fn update_charge(&mut self) {
        let own = match &self.state {
            State::Attached(_) => 0,
            state => size_of::<Self>() + state.memory(),
        };
        self.charge.set(own + self.stream.memory());
    }
}

impl State {
    /// The broker task that serves it, unless it is unattached.
    pub fn task(&self) -> Option<TaskId> {
        match *self {
            Self::Admitted(task, _) | Self::Attached(Attached { task, .. }) => Some(task),
            Self::Handshake(_) | Self::Authenticating(..) | Self::Relayed(_) | Self::Closing(_) => None,
        }
    }

    fn memory(&self) -> usize {
        match self {
            Self::Handshake(handshake) => handshake.memory(),
            Self::Authenticating(_, client) => client.memory(),
            Self::Admitted(_, admitted) => admitted.client.memory(),
            Self::Attached(_) => 0,
            Self::Relayed(relay) => relay.memory(),
            Self::Closing(closing) => closing.output().memory(),
        }
    }
}

impl Attached {
    pub fn new(task: TaskId, id: ConnectionId) -> Self {
        Self {
            task,
            id,
            is_read_paused: false,
            has_input_ended: false,
            needs_flush: false,
            is_subscribing: false,
            owes_many_acks: false,
        }
    }
}
