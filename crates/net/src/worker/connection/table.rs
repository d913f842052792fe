//! A worker's connections, by token.

use std::ops::{Index, IndexMut};

use mio::Registry;
use slab::Slab;
use weirmq_engine::{Time, Token};

use super::{Connection, State};
use crate::worker::timers::{Timer, Timers};

/// It keeps one timer for each connection that has a deadline.
#[derive(Default)]
pub(in crate::worker) struct ConnectionTable(Slab<Connection>);

impl ConnectionTable {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn get_mut(&mut self, token: Token) -> Option<&mut Connection> {
        self.0.get_mut(token.0 as usize)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Token, &Connection)> {
        self.0.iter().map(|(index, connection)| (Token(index as u32), connection))
    }

    pub fn tokens_where(&self, predicate: impl Fn(&State) -> bool) -> Vec<Token> {
        self.iter().filter(|(_, connection)| predicate(&connection.state)).map(|(token, _)| token).collect()
    }

    /// Starts to poll a connection. If that fails, it is dropped.
    pub fn insert(&mut self, mut connection: Connection, registry: &Registry) -> Option<Token> {
        if let Err(error) = connection.stream.register(registry, self.0.vacant_key()) {
            tracing::warn!(peer = %connection.source.peer, %error, "cannot watch a new connection");
            return None;
        }
        // It may come from another worker, which has cancelled its timer.
        connection.deadline = Time::NEVER;
        Some(Token(self.0.insert(connection) as u32))
    }

    pub fn set_deadline(&mut self, token: Token, deadline: Time, timers: &mut Timers) {
        let connection = &mut self[token];
        timers.cancel(connection.deadline, Timer::Connection(token.0));
        connection.deadline = deadline;
        if deadline != Time::NEVER {
            timers.insert(deadline, Timer::Connection(token.0));
        }
    }

    pub fn remove(&mut self, token: Token, timers: &mut Timers) -> Connection {
        let connection = self.0.remove(token.0 as usize);
        timers.cancel(connection.deadline, Timer::Connection(token.0));
        connection
    }

    /// Leaves their timers behind, so it is only for a worker that is about to exit.
    pub fn drop_all(&mut self) {
        self.0.clear();
    }
}

impl Index<Token> for ConnectionTable {
    type Output = Connection;

    #[inline]
    fn index(&self, token: Token) -> &Connection {
        &self.0[token.0 as usize]
    }
}

impl IndexMut<Token> for ConnectionTable {
    #[inline]
    fn index_mut(&mut self, token: Token) -> &mut Connection {
        &mut self.0[token.0 as usize]
    }
}
