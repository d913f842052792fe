//! The TLS layer.

use std::io::{self, BufRead, IoSlice, Write};

use super::Ending;

pub(super) struct Tls(rustls::Connection);

impl Tls {
    pub fn new(connection: impl Into<rustls::Connection>) -> Self {
        let mut connection = connection.into();
        // The stream offers more only once the last lot has been sent.
        connection.set_buffer_limit(None);
        Self(connection)
    }

    /// Appends the plain text in `records` to `out`, also when the stream ends among them.
    pub fn decrypt(&mut self, mut records: &[u8], out: &mut Vec<u8>) -> Result<(), Ending> {
        while !records.is_empty() {
            self.0.read_tls(&mut records).map_err(Ending::Socket)?;
            let state = self.0.process_new_packets();
            let mut reader = self.0.reader();
            while let Ok(chunk @ [_, ..]) = reader.fill_buf() {
                out.extend_from_slice(chunk);
                let count = chunk.len();
                reader.consume(count);
            }
            if state.map_err(Ending::Tls)?.peer_has_closed() {
                return Err(Ending::Closed);
            }
        }
        Ok(())
    }

    pub fn is_handshaking(&self) -> bool {
        self.0.is_handshaking()
    }

    pub fn peer_certificate(&self) -> Option<&[u8]> {
        Some(self.0.peer_certificates()?.first()?)
    }

    pub fn encrypt(&mut self, parts: &[IoSlice]) -> usize {
        self.0.writer().write_vectored(parts).unwrap_or(0)
    }

    pub fn has_unsent(&self) -> bool {
        self.0.wants_write()
    }

    pub fn send(&mut self, socket: &mut impl Write) -> io::Result<usize> {
        self.0.write_tls(socket)
    }

    pub fn close(&mut self) {
        self.0.send_close_notify();
    }
}
