//! The simulated sockets between the clients and the workers.

use std::collections::BTreeSet;
use std::mem::take;

use weirmq_engine::{ConnectionId, Output};

#[derive(Default)]
pub struct Network {
    sockets: Vec<Socket>,
    /// Sockets that may have something for the server to do.
    active: BTreeSet<usize>,
}

#[derive(Default)]
pub(super) struct Socket {
    pub state: State,
    pub to_server: Vec<u8>,
    pub to_client: Vec<u8>,
    /// The client has closed its side.
    pub has_ended: bool,
    /// The client is not reading, and its buffers are full.
    pub is_stalled: bool,
    /// The broker that it is for.
    pub tenant: usize,
    /// The last byte of the client's address.
    pub address: u8,
}

#[derive(Clone, Copy, Default)]
pub(super) enum State {
    #[default]
    AwaitingConnect,
    Attached {
        worker: usize,
        connection: ConnectionId,
        is_paused: bool,
    },
    Closed,
}

/// The clients' side.
impl Network {
    /// How many sockets have ever been opened.
    pub fn socket_count(&self) -> usize {
        self.sockets.len()
    }

    pub fn write(&mut self, socket: usize, bytes: &[u8]) {
        self.sockets[socket].to_server.extend(bytes);
        self.active.insert(socket);
    }

    pub fn read(&mut self, socket: usize) -> Vec<u8> {
        take(&mut self.sockets[socket].to_client)
    }

    /// Closes the client's side.
    pub fn end(&mut self, socket: usize) {
        self.sockets[socket].has_ended = true;
        self.active.insert(socket);
    }

    pub fn is_closed(&self, socket: usize) -> bool {
        matches!(self.sockets[socket].state, State::Closed)
    }

    /// Bytes that the client has written and the server has not read.
    pub fn unread(&self, socket: usize) -> usize {
        self.sockets[socket].to_server.len()
    }
}

/// The server's side.
impl Network {
    pub(super) fn open(&mut self, tenant: usize, address: u8) -> usize {
        self.sockets.push(Socket { tenant, address, ..Socket::default() });
        self.sockets.len() - 1
    }

    pub(super) fn socket(&mut self, index: usize) -> &mut Socket {
        &mut self.sockets[index]
    }

    pub(super) fn active(&self) -> BTreeSet<usize> {
        self.active.clone()
    }

    pub(super) fn deactivate(&mut self, index: usize) {
        self.active.remove(&index);
    }

    pub(super) fn resume_reading(&mut self, index: usize) {
        if let State::Attached { is_paused, .. } = &mut self.sockets[index].state {
            *is_paused = false;
            self.active.insert(index);
        }
    }

    /// Closes a socket after writing this last output to it.
    pub(super) fn close(&mut self, index: usize, output: &Output) {
        let socket = &mut self.sockets[index];
        socket.to_client.extend(output.slices().flatten());
        socket.state = State::Closed;
    }

    pub(super) fn close_all(&mut self) {
        for socket in &mut self.sockets {
            socket.state = State::Closed;
        }
    }
}
