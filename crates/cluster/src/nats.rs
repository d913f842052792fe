//! Connecting to NATS.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs, UdpSocket};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use async_nats::jetstream::{Context, ContextBuilder};
use async_nats::{Client, ConnectErrorKind, ConnectOptions, Event, ServerAddr};
use percent_encoding::percent_decode_str;
use semver::Version;

use crate::error::{Error, Result};

/// Earlier versions do not sync their Raft log, whatever `sync_interval` says.
pub(crate) const OLDEST_VERSION: Version = Version::new(2, 10, 23);
/// For one request. A longer wait would only delay the retry that finds a new leader.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// It covers TCP, TLS and the login, which are four round trips. A node that leaves a frozen server may try that one
/// again first, and must still be in time to renew its lease.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A server that has frozen is left for another after three of these.
const PING_INTERVAL: Duration = Duration::from_secs(1);
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);

/// `nats://` or `tls://`, perhaps with `USER:PASSWORD@` or `TOKEN@`. It displays without those.
#[derive(Clone, PartialEq)]
pub struct NatsUrl(ServerAddr);

impl FromStr for NatsUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let address = text.trim().parse::<ServerAddr>().ok();
        let address = address
            .filter(|address| matches!(address.scheme(), "nats" | "tls") && !address.host().is_empty());
        address
            .map(Self)
            .ok_or("write a NATS server's address like nats://10.0.0.1:4222, or tls://10.0.0.1:4222")
    }
}

impl fmt::Debug for NatsUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}:{}", self.0.scheme(), self.0.host(), self.0.port())
    }
}

impl NatsUrl {
    pub fn is_secure(&self) -> bool {
        self.0.tls_required()
    }

    pub(crate) fn has_login(&self) -> bool {
        self.0.username().is_some()
    }

    /// This machine's address on the way to that server. Nothing is sent.
    pub fn local_address(&self) -> io::Result<IpAddr> {
        let mut found = Vec::from_iter((self.0.host(), self.0.port()).to_socket_addrs()?);
        found.sort();
        let server = found.first().ok_or(io::ErrorKind::NotFound)?;
        let any: IpAddr =
            if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect(server).and_then(|()| Ok(socket.local_addr()?.ip()))
    }
}

/// How to reach NATS, and as whom.
#[derive(Clone)]
pub struct NatsAccess {
    pub urls: Vec<NatsUrl>,
    /// The text of a `.creds` file, or an NKey seed.
    pub credentials: Option<String>,
    /// With it, TLS is required. Without it, the system's CAs are trusted if a server asks for TLS.
    pub tls: Option<Arc<rustls::ClientConfig>>,
}

#[derive(Clone)]
pub(crate) struct Nats {
    pub client: Client,
    pub jetstream: Context,
}

/// A node's connections. Each kind of traffic has its own, so that none waits behind another.
#[derive(Clone)]
pub(crate) struct Connections {
    /// For commits.
    pub data: Nats,
    /// For leases and the membership.
    pub control: Nats,
    /// For reading streams.
    pub replay: Nats,
}

impl NatsAccess {
    pub(crate) async fn connect_all(&self) -> Result<Connections> {
        let (data, control, replay) =
            tokio::try_join!(self.connect("data"), self.connect("lease"), self.connect("replay"))?;
        Ok(Connections { data, control, replay })
    }

    /// Reads the credentials without connecting.
    pub fn check(&self) -> Result<()> {
        self.options().map(drop)
    }

    fn options(&self) -> Result<ConnectOptions> {
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let login = self.urls.iter().find_map(|url| Some((url.0.username()?, url.0.password())));
        let options = match login {
            Some((user, Some(password))) => {
                ConnectOptions::with_user_and_password(decoded(user), decoded(password))
            }
            Some((token, None)) => ConnectOptions::with_token(decoded(token)),
            None => ConnectOptions::new(),
        };
        let options = match self.credentials.as_deref().map(str::trim) {
            Some(seed) if seed.starts_with("SU") && !seed.contains('\n') => options.nkey(seed.into()),
            Some(text) => options.credentials(&format!("{text}\n")).map_err(|error| {
                Error::Unusable(format!(
                    "cluster.credentials is neither a NATS .creds file nor a user's NKey seed ({error})"
                ))
            })?,
            None => options,
        };
        Ok(match &self.tls {
            Some(tls) => options.tls_client_config((**tls).clone()).require_tls(true),
            None => options,
        })
    }

    /// The connection comes back by itself afterwards, to any of the servers.
    pub(crate) async fn connect(&self, purpose: &'static str) -> Result<Nats> {
        let options = self
            .options()?
            .name(format!("weirmq {purpose}"))
            .connection_timeout(CONNECT_TIMEOUT)
            .ping_interval(PING_INTERVAL)
            .reconnect_delay_callback(|attempts| RECONNECT_PAUSE * attempts.saturating_sub(1).min(5) as u32)
            .event_callback(move |event| async move {
                match event {
                    Event::Disconnected => {
                        tracing::warn!("the {purpose} connection to NATS has ended; reconnecting")
                    }
                    Event::ServerError(error) => tracing::warn!("NATS says: {error}"),
                    event => tracing::debug!("NATS: {event}"),
                }
            });
        let servers = Vec::from_iter(self.urls.iter().map(|url| url.0.clone()));
        let client = options.connect(servers).await.map_err(|error| match error.kind() {
            ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => Error::Unusable(format!(
                "NATS has refused this node ({error}). Check the user and password in the URL, or cluster.credentials"
            )),
            _ => Error::unanswered(format_args!("taken a connection at {:?}", self.urls), error),
        })?;
        let info = client.server_info();
        if !is_new_enough(&info.version) {
            return Err(Error::Unusable(format!(
                "NATS {} cannot sync before it acknowledges. Use {OLDEST_VERSION} or later, with `sync_interval: always`",
                info.version
            )));
        }
        if !info.jetstream && info.cluster.is_none() {
            return Err(Error::Unusable(
                "this NATS server has no JetStream. Add `jetstream {}` to its configuration".into(),
            ));
        }
        Ok(Nats { jetstream: ContextBuilder::new().timeout(ANSWER_TIMEOUT).build(client.clone()), client })
    }
}

pub(crate) fn is_new_enough(version: &str) -> bool {
    Version::parse(version).is_ok_and(|version| version >= OLDEST_VERSION)
}

#[test]
fn versions_before_2_10_23_are_too_old() {
    assert!(["2.10.23", "2.10.27", "2.11.0-beta.1", "3.0.0"].into_iter().all(is_new_enough));
    assert!(!["2.9.25", "2.10.9", "2.10.22", "2.10.23-RC.1", ""].into_iter().any(is_new_enough));
}
