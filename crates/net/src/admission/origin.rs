//! Which web pages may connect without a password.
//!
//! A browser lets any page open a WebSocket to any address, also on its user's own machine or network, and
//! presents that user's client certificate. Only the `Origin` header says which page it is.

use std::net::IpAddr;

use tungstenite::http::uri::{Authority, Uri};

use crate::transport::WebRequest;

/// A scheme, a host and a port. It is normalized, so that two can be compared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    scheme: String,
    host: String,
    port: Option<u16>,
}

impl std::str::FromStr for Origin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let hint =
            r#"give a scheme and a host without a path, such as "https://app.example.com", or "*" for any"#;
        let uri: Uri = text.trim().parse().map_err(|_| hint)?;
        let is_bare = uri.path_and_query().is_none_or(|rest| rest == "/") && !text.contains(['@', '*']);
        let (scheme, host) = uri.scheme_str().zip(uri.host()).filter(|_| is_bare).ok_or(hint)?;
        let scheme = scheme.to_ascii_lowercase();
        let default_port = match scheme.as_str() {
            "http" => Some(80),
            "https" => Some(443),
            _ => None,
        };
        Ok(Self { host: normalize_host(host), port: uri.port_u16().or(default_port), scheme })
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

/// Which origins one listener allows.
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
        let is_own = is_loopback(&origin.host)
            || self.own_names.iter().any(|name| normalize_host(name) == origin.host);
        let is_listed = match &self.allowed {
            AllowedOrigins::Own => is_own,
            AllowedOrigins::Listed(origins) => origins.contains(&origin),
            AllowedOrigins::Any => true,
        };
        // Libraries such as paho give the server that they connect to as their origin. So does a page that
        // uses DNS rebinding, but that cannot be done with an address, or with a name that TLS vouches for.
        let names_server =
            request.host.parse::<Authority>().is_ok_and(|host| normalize_host(host.host()) == origin.host);
        let cannot_be_rebinding = is_own
            || origin.host.parse::<IpAddr>().is_ok()
            || origin.scheme == "https"
            || !(request.is_from_browser || self.is_loopback);
        is_listed || (names_server && cannot_be_rebinding)
    }
}

/// In lower case, without the brackets of an IPv6 address or the dot at the end of a full name.
fn normalize_host(host: &str) -> String {
    host.trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase()
}

pub fn is_loopback(host: &str) -> bool {
    let host = normalize_host(host);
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
    fn a_library_may_name_the_server_but_dns_rebinding_is_refused() {
        let open = OriginPolicy::default();
        let local = OriginPolicy { is_loopback: true, ..OriginPolicy::default() };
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
