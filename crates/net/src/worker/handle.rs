//! Commands to a worker from other threads.

use std::io;
use std::sync::{Arc, mpsc};

use mio::{Registry, Waker};
use weirmq_engine::{Broker, BrokerId, HandshakeFailure, Partition, Shard};

use super::connection::{Admitted, Connection};
use super::scheduler::ShardTask;
use super::tokens::WAKER;
use crate::admission::{AuthResult, AuthTicket, ConnectionSource};
use crate::relay::NodeId;

/// How to reach one worker from another thread.
pub(super) struct WorkerHandle {
    commands: mpsc::Sender<Command>,
    waker: Waker,
}

pub(super) enum Command {
    /// A new connection, to take through its handshake.
    StartHandshake(Box<Connection>),
    /// A client of the HTTP port has failed. The bytes are the start of its CONNECT, if it has sent that.
    RecordHttpFailure(ConnectionSource, HandshakeFailure, Vec<u8>),
    /// An admitted client whose session belongs to this worker.
    Adopt(Box<Connection>, Box<Admitted>),
    /// A result that the authentication service had deferred.
    AuthCompleted(AuthTicket, AuthResult),
    RunOnShard(Arc<Broker>, ShardTask),
    /// This broker's shard has work from another thread.
    Wake(BrokerId),
    /// The recovered shards of a partition that this node has taken over.
    Resume(Vec<Shard>, CompletionGuard),
    /// Disconnect a partition's clients and drop its shards.
    Release(Arc<Partition>, CompletionGuard),
    /// End every relay except those to these nodes.
    KeepRelays(Arc<[NodeId]>),
    /// Its `ReadyChannels` are no longer empty.
    PollChannels,
    /// The server is at `max_memory`. A worker checks that whenever it wakes, so this only has to wake it.
    CheckMemory,
    Stop,
}

/// The sender of a command waits until every clone of this has been dropped. Nothing is sent on it.
pub(super) type CompletionGuard = mpsc::Sender<()>;

impl WorkerHandle {
    /// Returns the handle, and the inbox for the worker that polls `registry`.
    pub fn new(registry: &Registry) -> io::Result<(Self, mpsc::Receiver<Command>)> {
        let (commands, inbox) = mpsc::channel();
        Ok((Self { commands, waker: Waker::new(registry, WAKER)? }, inbox))
    }

    /// If the worker has stopped, the command is dropped.
    pub fn send(&self, command: Command) {
        if self.commands.send(command).is_ok() {
            self.waker.wake().expect("a worker's waker stays open");
        }
    }
}
