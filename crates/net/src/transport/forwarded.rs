//! The `X-Forwarded-For` header, with which an HTTP proxy names its client.

use std::net::{IpAddr, SocketAddr};

use tungstenite::http::HeaderMap;

pub(super) const X_FORWARDED_FOR: &str = "x-forwarded-for";

/// Follows the header from the right, for as long as a trusted proxy wrote it. `peer` is the other end of the
/// connection. Its port is kept if the proxy names none.
pub fn forwarded_client(
    peer: SocketAddr,
    headers: &HeaderMap,
    is_trusted: impl Fn(IpAddr) -> bool,
) -> SocketAddr {
    let lines = headers.get_all(X_FORWARDED_FOR);
    // A line is split as bytes, so that what a client has put on the left cannot spoil what the proxy adds.
    let mut hops = lines.iter().rev().flat_map(|line| line.as_bytes().rsplit(|&byte| byte == b','));
    let mut client = peer;
    while is_trusted(client.ip())
        && let Some(hop) = hops.next().and_then(|hop| parse_hop(hop, peer.port()))
    {
        client = SocketAddr::new(hop.ip().to_canonical(), hop.port());
    }
    client
}

fn parse_hop(hop: &[u8], default_port: u16) -> Option<SocketAddr> {
    let text = str::from_utf8(hop).ok()?.trim();
    let with_default_port =
        || Some(SocketAddr::new(text.trim_matches(['[', ']']).parse().ok()?, default_port));
    text.parse().ok().or_else(with_default_port)
}

#[cfg(test)]
mod tests {
    use tungstenite::http::HeaderValue;

    use super::*;

    fn client(peer: &str, lines: &[&[u8]]) -> String {
        let mut headers = HeaderMap::new();
        for line in lines {
            headers.append(X_FORWARDED_FOR, HeaderValue::from_bytes(line).unwrap());
        }
        forwarded_client(peer.parse().unwrap(), &headers, |address| address.is_loopback()).to_string()
    }

    #[test]
    fn only_what_a_trusted_proxy_wrote_counts() {
        assert_eq!(client("192.0.2.9:1", &[b"192.0.2.1"]), "192.0.2.9:1");
        assert_eq!(client("127.0.0.1:1", &[]), "127.0.0.1:1");
        assert_eq!(client("127.0.0.1:1", &[b"192.0.2.1, 192.0.2.2", b"127.0.0.2"]), "192.0.2.2:1");
        assert_eq!(client("127.0.0.1:1", &[b"192.0.2.1, unknown"]), "127.0.0.1:1");
        assert_eq!(client("127.0.0.1:1", &[b"\xff, 192.0.2.2"]), "192.0.2.2:1");
    }

    #[test]
    fn an_address_may_have_a_port_or_brackets() {
        assert_eq!(client("127.0.0.1:1", &[b"192.0.2.1:4660"]), "192.0.2.1:4660");
        assert_eq!(client("127.0.0.1:1", &[b"[2001:db8::1]:4660"]), "[2001:db8::1]:4660");
        assert_eq!(client("127.0.0.1:1", &[b"[2001:db8::1]"]), "[2001:db8::1]:1");
        assert_eq!(client("127.0.0.1:1", &[b"::ffff:192.0.2.1"]), "192.0.2.1:1");
    }
}
