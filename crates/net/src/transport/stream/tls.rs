//! The TLS layer.

use std::io::{self, BufRead, IoSlice, Read, Write};

use super::InputEnd;
use crate::transport::ListenerTls;

/// About what `rustls` holds for a connection that is idle: keys, and a small buffer for reading.
const IDLE_BYTES: usize = 7 << 10;
/// The same, during the handshake.
const HANDSHAKE_BYTES: usize = 24 << 10;
/// The most that it holds of an incomplete record or handshake message.
const MAX_PARTIAL_BYTES: usize = 64 << 10;
/// Its buffer for reading grows in steps of this size.
const READ_BUFFER_STEP: usize = 4 << 10;

pub(super) struct Tls {
    connection: rustls::Connection,
    /// An upper estimate of what `rustls` holds of an incomplete record. It does not report that itself.
    partial_bytes: usize,
    /// About what it has encrypted and not yet sent.
    unsent_bytes: usize,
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
        rustls::ServerConnection::new(listener.0.clone()).map(Self::new).map_err(io::Error::other)
    }

    pub fn new(connection: impl Into<rustls::Connection>) -> Self {
        let mut connection = connection.into();
        // No limit is needed, because the stream offers more only once all has been sent.
        connection.set_buffer_limit(None);
        Self { connection, partial_bytes: 0, unsent_bytes: 0 }
    }

    /// The memory that it holds even when idle.
    pub fn fixed_bytes(&self) -> usize {
        if self.is_handshaking() { HANDSHAKE_BYTES } else { IDLE_BYTES }
    }

    /// The memory that it holds besides that. Small amounts fit into the buffers that it always has.
    pub fn buffered_bytes(&self) -> usize {
        self.partial_bytes / READ_BUFFER_STEP * READ_BUFFER_STEP + self.unsent_bytes
    }

    /// Appends the plain text in `records` to `out`, also when the stream ends among them.
    pub fn decrypt(&mut self, records: &[u8], out: &mut Vec<u8>) -> Result<(), InputEnd> {
        let start = out.len();
        let was_handshaking = self.is_handshaking();
        let outcome = self.read_records(records, out);
        let taken = self.partial_bytes + records.len();
        // Once a record or the handshake is complete, only bytes from this call can be left over.
        self.partial_bytes = match out.len() - start {
            0 if was_handshaking == self.is_handshaking() => taken,
            decrypted => taken.saturating_sub(decrypted).min(records.len()),
        };
        self.partial_bytes = self.partial_bytes.min(MAX_PARTIAL_BYTES);
        if taken > READ_BUFFER_STEP {
            // `rustls` shrinks its buffer only when it is about to read.
            let _ = self.connection.read_tls(&mut Empty);
        }
        outcome
    }

    fn read_records(&mut self, mut records: &[u8], out: &mut Vec<u8>) -> Result<(), InputEnd> {
        while !records.is_empty() {
            self.connection.read_tls(&mut records).map_err(InputEnd::Socket)?;
            let state = self.connection.process_new_packets();
            let mut reader = self.connection.reader();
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

    pub fn is_handshaking(&self) -> bool {
        self.connection.is_handshaking()
    }

    pub fn peer_certificate(&self) -> Option<&[u8]> {
        Some(self.connection.peer_certificates()?.first()?)
    }

    pub fn encrypt(&mut self, parts: &[IoSlice]) -> usize {
        let count = self.connection.writer().write_vectored(parts).unwrap_or(0);
        self.unsent_bytes += count;
        count
    }

    pub fn has_unsent(&self) -> bool {
        self.connection.wants_write()
    }

    pub fn send(&mut self, socket: &mut impl Write) -> io::Result<usize> {
        let outcome = self.connection.write_tls(socket);
        if !self.has_unsent() {
            self.unsent_bytes = 0;
        }
        outcome
    }

    pub fn close(&mut self) {
        self.connection.send_close_notify();
    }
}
