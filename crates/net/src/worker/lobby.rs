//! Connections that no broker has: those on their way in, and those on their way out.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weirmq_engine::{Broker, Dialect, Hello, Output, Refusal, Time};

use super::{Command, Connection, State, Turn, Worker};
use crate::{Arrival, Ending, Received, Stream};

/// The time from accepting a connection to the end of its CONNECT, with TLS and WebSocket handshakes.
const GREETING_TIME: Duration = Duration::from_secs(10);
/// How long a closing connection's input is discarded. Closing with input unread would send a reset,
/// which can erase the reason code before the client has read it.
const LINGER_TIME: Duration = Duration::from_secs(2);

/// A client that may join a broker.
pub(crate) struct Admitted {
    pub(super) broker: Arc<Broker>,
    pub(super) hello: Hello,
    /// What it sent after its CONNECT, and whether that was the last.
    pub(super) input: Vec<u8>,
    pub(super) ending: Option<Ending>,
}

pub(super) struct Closing {
    output: Output,
    has_sent_all: bool,
    input_ended: bool,
}

impl Worker {
    pub(super) fn schedule_lobby(&mut self) {
        if !std::mem::replace(&mut self.lobby_has_turn, true) {
            self.turns.push_back(Turn::Lobby);
        }
    }

    /// Works until `slice_end`, and says whether there is more to do.
    pub(super) fn run_lobby(&mut self, slice_end: Instant) -> bool {
        loop {
            let may_accept_more = self.accept();
            if let Some(token) = self.lobby.pop_front() {
                self.attend(token);
            } else if !may_accept_more {
                self.lobby_has_turn = false;
                return false;
            }
            if self.tick() >= slice_end {
                return true;
            }
        }
    }

    fn attend(&mut self, token: u32) {
        let Some(connection) = self.connections.get_mut(token as usize) else { return };
        match connection.state {
            State::Greeting(_) => {
                connection.is_listed = false;
                self.read_greeting(token);
            }
            State::Closing(_) => {
                connection.is_listed = false;
                self.linger(token);
            }
            State::Admitted(..) | State::Attached(_) => {}
        }
    }

    pub(super) fn greet(&mut self, stream: Stream, arrival: Arrival) {
        if !self.stopping {
            self.insert(stream, arrival, State::Greeting(Vec::new()), self.now + GREETING_TIME);
        }
    }

    pub(super) fn adopt(&mut self, stream: Stream, arrival: Arrival, admitted: Box<Admitted>) {
        let state = State::Admitted(self.lane_for(&admitted.broker), admitted);
        if let Some(token) = self.insert(stream, arrival, state, Time::NEVER) {
            self.list(token);
        }
    }

    fn insert(&mut self, mut stream: Stream, arrival: Arrival, state: State, deadline: Time) -> Option<u32> {
        let token = self.connections.vacant_key();
        if let Err(error) = stream.register(self.poll.registry(), token) {
            tracing::warn!(peer = %arrival.peer, %error, "cannot watch a new connection");
            return None;
        }
        let placeholder = State::Greeting(Vec::new());
        self.connections.insert(Connection {
            stream,
            arrival,
            state: placeholder,
            is_listed: false,
            deadline: Time::NEVER,
        });
        self.set_state(token as u32, state, deadline);
        Some(token as u32)
    }

    fn read_greeting(&mut self, token: u32) {
        let connection = &mut self.connections[token as usize];
        let State::Greeting(input) = &mut connection.state else { return };
        let Received { bytes, ending } = connection.stream.read(&mut self.buffers);
        input.extend_from_slice(bytes);
        connection.stream.flush();
        match (Hello::parse(input), ending) {
            (Ok(Some((hello, used))), ending) => {
                let input = input.split_off(used);
                self.admit(token, hello, input, ending);
            }
            (Err((dialect, refusal)), _) => self.refuse(token, dialect, &refusal),
            (Ok(None), Some(ending)) => {
                tracing::debug!(peer = %connection.arrival.peer, "ended before CONNECT: {ending}");
                self.close(token, Output::default());
            }
            (Ok(None), None) if connection.stream.is_readable() => self.list(token),
            (Ok(None), None) => {}
        }
    }

    /// Finds a client's broker, and sends it on to the worker that holds its session.
    fn admit(&mut self, token: u32, mut hello: Hello, input: Vec<u8>, ending: Option<Ending>) {
        let broker = match self.gatekeeper.admit(&hello, &self.connections[token as usize].arrival) {
            Ok(broker) => broker,
            Err(refusal) => return self.refuse(token, hello.dialect, &refusal),
        };
        if hello.client_id.is_empty() {
            let mut random = [0; 16];
            getrandom::fill(&mut random).expect("the system has a source of randomness");
            hello.assign_client_id(u128::from_le_bytes(random));
        }
        let home = broker.worker_of(&hello.client_id);
        let admitted = Box::new(Admitted { broker, hello, input, ending });
        if home == self.index {
            let lane = self.lane_for(&admitted.broker);
            self.set_state(token, State::Admitted(lane, admitted), Time::NEVER);
            return self.list(token);
        }
        let Connection { mut stream, arrival, .. } = self.remove(token);
        stream.deregister(self.poll.registry()).expect("it was registered here");
        self.doors[home].send(Command::Adopt(stream, arrival, admitted));
    }

    pub(super) fn refuse(&mut self, token: u32, dialect: Dialect, refusal: &Refusal) {
        let peer = self.connections[token as usize].arrival.peer;
        tracing::debug!(%peer, "refused with {}: {}", refusal.code, refusal.reason);
        self.close(token, dialect.refuse(refusal).into());
    }

    /// Starts to close a connection, once `output` has been sent.
    pub(super) fn close(&mut self, token: u32, output: Output) {
        let closing = Closing { output, has_sent_all: false, input_ended: false };
        self.set_state(token, State::Closing(Box::new(closing)), self.now + LINGER_TIME);
        self.connections[token as usize].stream.expect_input();
        self.list(token);
    }

    fn linger(&mut self, token: u32) {
        let Connection { stream, state: State::Closing(closing), .. } = &mut self.connections[token as usize]
        else {
            return;
        };
        while let count @ 1.. = stream.write(closing.output.slices()) {
            closing.output.advance(count);
        }
        // With room to spare, all the output that the stream will ever take has gone.
        closing.has_sent_all = closing.has_sent_all || (stream.flush() && stream.finish());
        if stream.is_readable() && !closing.input_ended {
            closing.input_ended = !stream.discard(&mut self.buffers);
        }
        if stream.is_broken() || (closing.has_sent_all && closing.input_ended) {
            self.remove(token);
        } else if stream.is_readable() && !closing.input_ended {
            self.list(token);
        }
    }

    pub(super) fn time_out(&mut self, token: u32) {
        let connection = self.remove(token);
        if let State::Greeting(_) = connection.state {
            tracing::debug!(peer = %connection.arrival.peer, "sent no CONNECT within {GREETING_TIME:?}");
        }
    }
}
