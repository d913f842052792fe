//! The PROXY protocol header, versions 1 and 2, with which a load balancer names its client.

use std::io::{ErrorKind, Read};
use std::net::SocketAddr;

use proxy_header::{ParseConfig, ProxyHeader};

use super::{Buffers, Stream};

/// It leaves room for what balancers add about TLS and their own endpoints.
const MAX_HEADER_BYTES: usize = 4096;

#[derive(Debug, PartialEq)]
pub(crate) enum ProxyOutcome {
    Incomplete,
    /// The client's address, or `None` for the balancer's own connection, such as a health check.
    From(Option<SocketAddr>),
    /// It has sent something else, which is left unread.
    Invalid,
    /// It has closed without sending anything, as a health check does.
    Closed,
}

impl Stream {
    /// Takes the header once all of it is there, and leaves what follows it for the other layers.
    pub(crate) fn read_proxy_header(&mut self, buffers: &mut Buffers) -> ProxyOutcome {
        let buffer = &mut buffers.raw[..MAX_HEADER_BYTES];
        let Some(socket) = self.socket.tcp() else { return ProxyOutcome::Invalid };
        let (outcome, length) = match socket.peek(buffer) {
            Ok(0) => (ProxyOutcome::Closed, 0),
            Ok(count) => parse(&buffer[..count]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => (ProxyOutcome::Incomplete, 0),
            Err(_) => (ProxyOutcome::Closed, 0),
        };
        self.is_readable = outcome != ProxyOutcome::Incomplete;
        match outcome {
            ProxyOutcome::Incomplete if self.has_peer_closed => ProxyOutcome::Invalid,
            ProxyOutcome::From(_) if socket.read_exact(&mut buffer[..length]).is_err() => {
                ProxyOutcome::Closed
            }
            outcome => outcome,
        }
    }
}

/// Returns the outcome, and the length of the header if it is complete.
fn parse(bytes: &[u8]) -> (ProxyOutcome, usize) {
    match ProxyHeader::parse(bytes, ParseConfig { include_tlvs: false, ..ParseConfig::default() }) {
        Ok((header, length)) => {
            let source = header.proxied_address().map(|address| address.source);
            (
                ProxyOutcome::From(source.map(|source| (source.ip().to_canonical(), source.port()).into())),
                length,
            )
        }
        Err(proxy_header::Error::BufferTooShort) if bytes.len() < MAX_HEADER_BYTES => {
            (ProxyOutcome::Incomplete, 0)
        }
        Err(_) => (ProxyOutcome::Invalid, 0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADERS: [&[u8]; 4] = [
        b"PROXY TCP4 192.0.2.7 192.0.2.1 4660 1883\r\n",
        b"PROXY TCP6 ::ffff:192.0.2.7 ::1 4660 1883\r\n",
        b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x07\xc0\0\x02\x01\x12\x34\x07\x5b",
        b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x10\xc0\0\x02\x07\xc0\0\x02\x01\x12\x34\x07\x5b\x04\0\x01x",
    ];

    #[test]
    fn a_header_is_awaited_until_it_is_whole_and_no_longer() {
        for header in HEADERS {
            for length in 0..header.len() {
                assert_eq!(parse(&header[..length]).0, ProxyOutcome::Incomplete, "{length} of {header:?}");
            }
            let expected = (ProxyOutcome::From("192.0.2.7:4660".parse().ok()), header.len());
            assert_eq!(parse(&[header, b"\x10\x0c"].concat()), expected);
        }
        assert_eq!(parse(b"\x10\x0c\0\x04MQTT\x04\x02\0\0\0\0").0, ProxyOutcome::Invalid);
    }

    #[test]
    fn a_mangled_header_never_claims_more_bytes_than_there_are() {
        for header in HEADERS {
            for (at, byte) in (0..header.len()).flat_map(|at| (0..=255).map(move |byte| (at, byte))) {
                let mut mangled = header.to_vec();
                mangled[at] = byte;
                for end in at + 1..=header.len() {
                    assert!(parse(&mangled[..end]).1 <= end);
                }
            }
        }
    }
}
