//! URLs of MQTT listeners, such as `mqtts://broker.example.com:8883`.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use anyhow::{Context, Result};
use serde::Deserialize;
use weirmq_net::Transport;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Endpoint {
    pub transport: Transport,
    /// A name or an address, without brackets.
    pub host: String,
    pub port: u16,
    /// Empty, or starting with a slash.
    pub path: String,
}

impl Endpoint {
    pub fn new(transport: Transport, host: &str, port: u16) -> Self {
        Self { transport, host: host.trim_matches(['[', ']']).into(), port, path: String::new() }
    }

    /// The addresses of the host, IPv4 first; at least one.
    pub fn resolve(&self) -> Result<Vec<SocketAddr>> {
        let found = (self.host.as_str(), self.port).to_socket_addrs();
        let mut addresses: Vec<_> = found
            .with_context(|| format!("cannot find the host {:?}; check its spelling", self.host))?
            .collect();
        addresses.sort_by_key(SocketAddr::is_ipv6);
        anyhow::ensure!(!addresses.is_empty(), "the host {:?} has no address", self.host);
        Ok(addresses)
    }
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong =
            |what: &str| format!("{text:?} {what}; write it like mqtt://127.0.0.1:1883 or wss://[::]:8084");
        let uri: http::Uri = text.trim().parse().map_err(|_| wrong("is not a URL"))?;
        let scheme = uri.scheme_str().unwrap_or_default();
        let transport =
            Transport::ALL.into_iter().find(|transport| transport.scheme().eq_ignore_ascii_case(scheme));
        let transport =
            transport.ok_or_else(|| wrong("must start with mqtt://, mqtts://, ws:// or wss://"))?;
        let host = uri.host().filter(|host| !host.is_empty()).ok_or_else(|| wrong("names no host"))?;
        let port = match uri.authority().and_then(|authority| authority.as_str().strip_prefix(host)) {
            None => return Err("a URL here cannot hold a username or password".into()),
            Some("") => transport.default_port(),
            Some(_) => uri.port_u16().ok_or_else(|| wrong("needs a port from 0 to 65535"))?,
        };
        let path =
            uri.path_and_query().map(|path| path.as_str()).filter(|path| *path != "/").unwrap_or_default();
        Ok(Self { path: path.into(), ..Self::new(transport, host, port) })
    }
}

impl TryFrom<String> for Endpoint {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { transport, host, port, path } = self;
        let (open, close) = if host.contains(':') { ("[", "]") } else { ("", "") };
        write!(f, "{transport}://{open}{host}{close}:{port}{path}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_read_as_people_write_them() {
        for (text, meant) in [
            ("mqtt://localhost", "mqtt://localhost:1883"),
            (" MQTTS://[::1]:1/ ", "mqtts://[::1]:1"),
            ("ws://0.0.0.0:80", "ws://0.0.0.0:80"),
            ("wss://example.com/mqtt?key=1", "wss://example.com:8084/mqtt?key=1"),
        ] {
            assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), meant);
        }
    }

    #[test]
    fn a_wrong_url_says_what_is_wrong() {
        for (text, hint) in [
            ("127.0.0.1:1883", "must start with"),
            ("tcp://a:1", "must start with"),
            ("mqtt://a:70000", "port"),
            ("mqtt://:1883", "host"),
            ("mqtt://user:secret@a", "username"),
        ] {
            let error = text.parse::<Endpoint>().unwrap_err();
            assert!(error.contains(hint) && !error.contains("secret"), "{text}: {error}");
        }
    }
}
