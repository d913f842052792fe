//! The TLS layer.

use std::io::{self, BufRead, IoSlice, Read, Write};

use super::InputEnd;
use crate::transport::tls::{align_handshake_records, read_hello};
use crate::transport::{ListenerTls, TlsPeer};

/// About what `rustls` holds for a connection that is idle: keys, and a small buffer for reading.
const IDLE_BYTES: usize = 7 << 10;
/// The same, during the handshake.
const HANDSHAKE_BYTES: usize = 24 << 10;
/// The most that it holds of an incomplete record or handshake message.
const MAX_PARTIAL_BYTES: usize = 64 << 10;
/// Its buffer for reading grows in steps of this size.
const READ_BUFFER_STEP: usize = 4 << 10;

pub(super) struct Tls {
    state: State,
    /// Records that have been taken from `rustls`, and are sent before those that it holds.
    first_answer: Vec<u8>,
    /// An upper estimate of what is held of an incomplete record or ClientHello. `rustls` does not report it.
    partial_bytes: usize,
    /// About what it has encrypted and not yet sent.
    unsent_bytes: usize,
    /// Its listener has `client_ca`.
    verifies_client: bool,
}

#[expect(clippy::large_enum_variant, reason = "a connection spends its life in the large one")]
enum State {
    /// The settings of the server's end depend on the ClientHello. `received` is what has come of it.
    AwaitingHello {
        listener: ListenerTls,
        received: Vec<u8>,
    },
    Started(rustls::Connection),
}

/// A source with nothing to read.
struct Empty;

impl Read for Empty {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::ErrorKind::WouldBlock.into())
    }
}

impl Tls {
    /// The server's end of a client's connection.
    pub fn accept(listener: &ListenerTls) -> io::Result<Self> {
        let state = State::AwaitingHello { listener: listener.clone(), received: Vec::new() };
        Ok(Self { verifies_client: listener.verifies_clients(), ..Self::in_state(state) })
    }

    pub fn new(connection: impl Into<rustls::Connection>) -> Self {
        let mut connection = connection.into();
        // No limit is needed, because the stream offers more only once all has been sent.
        connection.set_buffer_limit(None);
        Self::in_state(State::Started(connection))
    }

    fn in_state(state: State) -> Self {
        Self { state, first_answer: Vec::new(), partial_bytes: 0, unsent_bytes: 0, verifies_client: false }
    }

    fn connection(&self) -> Option<&rustls::Connection> {
        match &self.state {
            State::AwaitingHello { .. } => None,
            State::Started(connection) => Some(connection),
        }
    }

    fn connection_mut(&mut self) -> Option<&mut rustls::Connection> {
        match &mut self.state {
            State::AwaitingHello { .. } => None,
            State::Started(connection) => Some(connection),
        }
    }

    /// The memory that it holds even when idle.
    pub fn fixed_bytes(&self) -> usize {
        if self.is_handshaking() { HANDSHAKE_BYTES } else { IDLE_BYTES }
    }

    /// The memory that it holds besides that. Small amounts fit into the buffers that it always has.
    pub fn buffered_bytes(&self) -> usize {
        self.partial_bytes / READ_BUFFER_STEP * READ_BUFFER_STEP + self.first_answer.len() + self.unsent_bytes
    }

    /// Appends the plain text in `records` to `out`, also when the stream ends among them.
    pub fn decrypt(&mut self, records: &[u8], out: &mut Vec<u8>) -> Result<(), InputEnd> {
        let start = out.len();
        let was_handshaking = self.is_handshaking();
        let outcome = self.receive(records, out);
        let taken = self.partial_bytes + records.len();
        // Once a record or the handshake is complete, only bytes from this call can be left over.
        self.partial_bytes = match out.len() - start {
            0 if was_handshaking == self.is_handshaking() => taken,
            decrypted => taken.saturating_sub(decrypted).min(records.len()),
        };
        self.partial_bytes = self.partial_bytes.min(MAX_PARTIAL_BYTES);
        if taken > READ_BUFFER_STEP
            && let Some(connection) = self.connection_mut()
        {
            // `rustls` shrinks its buffer only when it is about to read.
            let _ = connection.read_tls(&mut Empty);
        }
        outcome
    }

    fn receive(&mut self, records: &[u8], out: &mut Vec<u8>) -> Result<(), InputEnd> {
        let (listener, received) = match &mut self.state {
            State::Started(connection) => return read_records(connection, records, out),
            State::AwaitingHello { listener, received } => (listener, received),
        };
        received.reserve_exact(records.len());
        received.extend_from_slice(records);
        let Some(hello) = read_hello(received) else { return Ok(()) };
        let received = std::mem::take(received);
        let mut connection = rustls::Connection::from(listener.connection(&hello).map_err(InputEnd::Tls)?);
        connection.set_buffer_limit(None);
        let outcome = read_records(&mut connection, &received, out);
        if let Some(fragment_bytes) = hello.fragment_bytes {
            let mut answer = Vec::new();
            while connection.wants_write() && connection.write_tls(&mut answer).is_ok() {}
            self.first_answer = align_handshake_records(&answer, fragment_bytes);
        }
        self.state = State::Started(connection);
        outcome
    }

    pub fn is_handshaking(&self) -> bool {
        self.connection().is_none_or(|connection| connection.is_handshaking())
    }

    pub fn is_resumed(&self) -> bool {
        self.connection().and_then(|connection| connection.handshake_kind())
            == Some(rustls::HandshakeKind::Resumed)
    }

    pub fn peer(&self) -> TlsPeer<'_> {
        let Some(rustls::Connection::Server(connection)) = self.connection() else {
            return TlsPeer::default();
        };
        // Until the handshake has ended, the client has not proved that a certificate is its own.
        let chain = connection.peer_certificates().filter(|_| !connection.is_handshaking());
        TlsPeer {
            server_name: connection.server_name(),
            chain: chain.unwrap_or_default(),
            is_verified: self.verifies_client,
        }
    }

    pub fn encrypt(&mut self, parts: &[IoSlice]) -> usize {
        let Some(connection) = self.connection_mut() else { return 0 };
        let count = connection.writer().write_vectored(parts).unwrap_or(0);
        self.unsent_bytes += count;
        count
    }

    pub fn has_unsent(&self) -> bool {
        !self.first_answer.is_empty() || self.connection().is_some_and(|connection| connection.wants_write())
    }

    pub fn send(&mut self, socket: &mut impl Write) -> io::Result<usize> {
        let outcome = if self.first_answer.is_empty() {
            self.connection_mut().map_or(Ok(0), |connection| connection.write_tls(socket))
        } else {
            socket
                .write(&self.first_answer)
                .inspect(|&count| super::remove_sent(&mut self.first_answer, count))
        };
        if !self.has_unsent() {
            self.unsent_bytes = 0;
        }
        outcome
    }

    pub fn close(&mut self) {
        if let Some(connection) = self.connection_mut() {
            connection.send_close_notify();
        }
    }
}

fn read_records(
    connection: &mut rustls::Connection,
    mut records: &[u8],
    out: &mut Vec<u8>,
) -> Result<(), InputEnd> {
    while !records.is_empty() {
        connection.read_tls(&mut records).map_err(InputEnd::Socket)?;
        let state = connection.process_new_packets();
        let mut reader = connection.reader();
        while let Ok(chunk @ [_, ..]) = reader.fill_buf() {
            out.extend_from_slice(chunk);
            let count = chunk.len();
            reader.consume(count);
        }
        if state.map_err(InputEnd::Tls)?.peer_has_closed() {
            return Err(InputEnd::Closed);
        }
    }
    Ok(())
}
