//! Connections that no broker has: those on their way in or out, and those that are relayed.

use std::time::{Duration, Instant};

use weirmq_engine::Output;

use super::{Connection, State, Turn, Worker};

/// How long a closing connection's input is discarded. Closing with input unread would send a reset,
/// which can erase the reason code before the client has read it.
pub(super) const LINGER_TIME: Duration = Duration::from_secs(2);

pub(super) struct Closing {
    pub output: Output,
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
            State::Relayed(_) => {
                connection.is_listed = false;
                self.carry(token);
            }
            State::Deciding(..) | State::Admitted(..) | State::Attached(_) => {}
        }
        if let Some(connection) = self.connections.get_mut(token as usize) {
            connection.update_charge();
        }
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
}
