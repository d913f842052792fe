//! Which web pages may connect without a password.
//!
//! A browser lets any page open a WebSocket to any address, also on its user's own machine or network, and
//! presents that user's client certificate. Only the `Origin` header says which page it is.

use std::net::IpAddr;

use tungstenite::http::header::{HOST, HeaderMap, ORIGIN, USER_AGENT};
use tungstenite::http::uri::{Authority, Uri};

/// No longer header names a host, so the rest is not kept.
const MAX_HEADER_BYTES: usize = 300;

/// What a WebSocket upgrade with an `Origin` header has said.
#[derive(Clone, Debug)]
pub struct WebRequest {
    pub origin: String,
    host: String,
    /// Every browser sends a `User-Agent` of this form, and no page can change it.
    is_from_browser: bool,
}

impl WebRequest {
    pub fn from_headers(headers: &HeaderMap) -> Option<Box<Self>> {
        let text = |name| {
            let bytes = headers.get(name)?.as_bytes();
            Some(String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_HEADER_BYTES)]).into_owned())
        };
        Some(Box::new(Self {
            origin: text(ORIGIN)?,
            host: text(HOST).unwrap_or_default(),
            is_from_browser: text(USER_AGENT).is_some_and(|agent| agent.starts_with("Mozilla/")),
        }))
    }
}

/// A scheme, a host and a port. It is kept in the form in which two are compared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    scheme: String,
    host: String,
    port: Option<u16>,
}

impl std::str::FromStr for Origin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let cure =
            r#"give a scheme and a host without a path, such as "https://app.example.com", or "*" for any"#;
        let uri: Uri = text.trim().parse().map_err(|_| cure)?;
        let is_bare = uri.path_and_query().is_none_or(|rest| rest == "/") && !text.contains(['@', '*']);
        let (scheme, host) = uri.scheme_str().zip(uri.host()).filter(|_| is_bare).ok_or(cure)?;
        let scheme = scheme.to_ascii_lowercase();
        let usual_port = [("http", 80), ("https", 443)].into_iter().find(|(name, _)| *name == scheme);
        Ok(Self { host: plain_host(host), port: uri.port_u16().or(usual_port.map(|(_, port)| port)), scheme })
    }
}

/// The setting `allowed_origins`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum AllowedOrigins {
    /// Loopback and the server's own names, on any port.
    #[default]
    Own,
    Listed(Vec<Origin>),
    Any,
}

/// For one listener.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OriginPolicy {
    pub allowed: AllowedOrigins,
    /// The host names and addresses that the server is known to have.
    pub own_names: Vec<String>,
    /// The listener takes connections from this machine only.
    pub is_loopback: bool,
}

impl OriginPolicy {
    pub fn allows(&self, request: &WebRequest) -> bool {
        let Ok(origin) = request.origin.parse::<Origin>() else { return self.allowed == AllowedOrigins::Any };
        let is_own =
            is_loopback(&origin.host) || self.own_names.iter().any(|name| plain_host(name) == origin.host);
        let is_listed = match &self.allowed {
            AllowedOrigins::Own => is_own,
            AllowedOrigins::Listed(origins) => origins.contains(&origin),
            AllowedOrigins::Any => true,
        };
        // Libraries such as paho name the server that they connect to. So does a page whose owner has pointed
        // its name at this server, but that cannot be done with an address, or with a name that TLS vouches for.
        let names_server =
            request.host.parse::<Authority>().is_ok_and(|host| plain_host(host.host()) == origin.host);
        let is_genuine = is_own
            || origin.host.parse::<IpAddr>().is_ok()
            || origin.scheme == "https"
            || !(request.is_from_browser || self.is_loopback);
        is_listed || (names_server && is_genuine)
    }
}

/// In lower case, without the brackets of an IPv6 address or the dot at the end of a full name.
fn plain_host(host: &str) -> String {
    host.trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase()
}

pub fn is_loopback(host: &str) -> bool {
    let host = plain_host(host);
    host == "localhost"
        || host.ends_with(".localhost")
        || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(policy: &OriginPolicy, origin: &str, host: &str, is_from_browser: bool) -> bool {
        policy.allows(&WebRequest { origin: origin.into(), host: host.into(), is_from_browser })
    }

    #[test]
    fn by_default_only_pages_of_this_machine_and_this_server_are_allowed() {
        let policy = OriginPolicy { own_names: vec!["Mqtt.Example.com".into()], ..OriginPolicy::default() };
        for origin in
            ["http://localhost:3000", "http://127.0.0.1", "http://[::1]:80", "https://mqtt.example.com"]
        {
            assert!(allows(&policy, origin, "10.0.0.1:8083", true), "{origin}");
        }
        for origin in
            ["https://example.com", "null", "", "http://localhost.example.com", "http://10.0.0.2", "file://"]
        {
            assert!(!allows(&policy, origin, "10.0.0.1:8083", true), "{origin}");
        }
        assert!(allows(&policy, "http://10.0.0.1:8080", "10.0.0.1:8083", true));
    }

    #[test]
    fn a_library_may_name_the_server_and_a_page_cannot_by_pointing_its_name_there() {
        let (open, local) =
            (OriginPolicy::default(), OriginPolicy { is_loopback: true, ..OriginPolicy::default() });
        assert!(allows(&open, "http://broker.lan:8083", "broker.lan:8083", false));
        assert!(!allows(&open, "http://rebound.example:8083", "rebound.example:8083", true));
        assert!(!allows(&local, "http://rebound.example:8083", "rebound.example:8083", false));
        assert!(allows(&local, "https://proxied.example", "proxied.example", true));
    }

    #[test]
    fn a_list_is_matched_by_scheme_host_and_port() {
        let allowed = AllowedOrigins::Listed(vec![" HTTPS://App.Example.com:443/ ".parse().unwrap()]);
        let policy = OriginPolicy { allowed, ..OriginPolicy::default() };
        assert!(allows(&policy, "https://app.example.com", "127.0.0.1:8083", true));
        assert!(allows(&policy, "http://127.0.0.1:8083", "127.0.0.1:8083", false));
        for origin in ["http://app.example.com", "https://app.example.com:8443", "http://localhost:3000"] {
            assert!(!allows(&policy, origin, "127.0.0.1:8083", true), "{origin}");
        }
        for text in ["app.example.com", "https://app.example.com/page", "https://*.example.com", ""] {
            assert!(text.parse::<Origin>().is_err(), "{text}");
        }
    }
}
