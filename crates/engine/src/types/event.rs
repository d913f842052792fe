//! What the engine asks of the worker that drives it.

use std::sync::Arc;

use super::{BrokerId, ConnectionId, CredentialId, DisconnectReason, Output, Token};

/// Something that the owner of a connection must do at once.
#[derive(Debug)]
pub enum Event {
    /// Write its output now: there is too much to keep until the round ends.
    Flush(Token),
    /// The same for a SUBACK or UNSUBACK. Its client waits for that, and may send its next request at once.
    FlushSubscribeAck(Token),
    /// Read from it again, after [`crate::Flow::Hold`].
    Read(Token),
    /// Nothing has been handled within its keep alive. Read from it once, as a packet may be waiting, and then call
    /// [`crate::Shard::check_keep_alive`].
    KeepAliveDue(Token),
    /// The engine is done with it. Write `output` and close it.
    Close { token: Token, output: Output, reason: DisconnectReason },
    /// Have this token checked, and give the result to [`crate::Shard::handle_reauthentication`].
    Reauthenticate(Reauthentication),
}

/// A new token, which a connected client has sent in AUTH.
#[derive(Debug)]
pub struct Reauthentication {
    /// The one that admitted the client.
    pub authenticator: CredentialId,
    pub client_id: Arc<str>,
    /// The connection holds the same allocation while it waits, which tells it from a later one with its id.
    pub token: Arc<[u8]>,
    pub(crate) connection: ConnectionId,
}

/// Makes a worker call [`crate::Shard::run`] for a broker. Any thread may use it.
#[derive(Clone)]
pub(crate) struct ShardWaker(Arc<dyn Fn(usize, BrokerId) + Send + Sync>);

impl ShardWaker {
    pub fn new(wake: impl Fn(usize, BrokerId) + Send + Sync + 'static) -> Self {
        Self(Arc::new(wake))
    }

    pub fn wake(&self, worker: usize, broker: BrokerId) {
        (self.0)(worker, broker);
    }
}
