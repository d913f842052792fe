//! Which broker to connect to, over what, and as whom.

use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ArgAction, Args};
use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use weirmq_codec::{Connect, Version};
use weirmq_net::{Stream, Transport};

use super::{PacketStream, parse_field};
use crate::CommandLineError;
use crate::endpoint::Endpoint;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Args)]
#[command(next_help_heading = "Broker", disable_help_flag = true)]
pub struct TargetArgs {
    /// The broker's host name or address
    #[arg(short, long, default_value = "localhost")]
    host: String,
    /// Its port [default: 1883, or 8883 with --cafile]
    #[arg(short, long)]
    port: Option<u16>,
    /// In place of those two: mqtt://, mqtts://, ws:// or wss://HOST[:PORT]. A path is the
    /// WebSocket's path, or else the topic
    #[arg(short = 'L', long, conflicts_with_all = ["host", "port"])]
    url: Option<Endpoint>,
    #[arg(short, long, value_parser = parse_field)]
    username: Option<String>,
    #[arg(short = 'P', long, visible_alias = "pw", env = "WEIRMQ_PASSWORD", hide_env_values = true, value_parser = parse_field)]
    password: Option<String>,
    /// 5, 311 or 31 [default: 5]
    #[arg(short = 'V', long, value_name = "VERSION", value_parser = parse_version)]
    protocol_version: Option<Version>,
    /// Use TLS, and trust the CAs in this PEM file [default for TLS: the system's]
    #[arg(long, value_name = "FILE")]
    cafile: Option<PathBuf>,
    /// A client certificate for TLS
    #[arg(long, value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,
    /// Its private key
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
    /// Print help
    #[arg(long, action = ArgAction::Help)]
    help: Option<bool>,
}

fn parse_version(text: &str) -> Result<Version, &'static str> {
    match text.trim_start_matches("mqttv") {
        "5" | "5.0" => Ok(Version::V5),
        "311" | "3.1.1" => Ok(Version::V3_1_1),
        "31" | "3.1" => Ok(Version::V3_1),
        _ => Err("give 5, 311 or 31"),
    }
}

pub struct Target {
    pub endpoint: Endpoint,
    pub version: Version,
    addresses: Vec<SocketAddr>,
    tls: Option<Arc<ClientConfig>>,
    username: Option<String>,
    password: Option<String>,
}

impl Target {
    pub fn new(args: &TargetArgs) -> Result<Self> {
        Self::with_defaults(args, Version::V5, weirmq_net::crypto())
    }

    /// `version` applies unless the arguments name one.
    pub fn with_defaults(args: &TargetArgs, version: Version, crypto: Arc<CryptoProvider>) -> Result<Self> {
        let version = args.protocol_version.unwrap_or(version);
        let wants_tls = args.cafile.is_some() || args.cert.is_some();
        let transport = if wants_tls || args.port == Some(8883) { Transport::Tls } else { Transport::Tcp };
        let named = || Endpoint::new(transport, &args.host, args.port.unwrap_or(transport.default_port()));
        let endpoint = args.url.clone().unwrap_or_else(named);
        if wants_tls && !endpoint.transport.is_secure() {
            return Err(CommandLineError(
                "--cafile and --cert need a URL that starts with mqtts:// or wss://".into(),
            )
            .into());
        }
        if args.password.is_some() && args.username.is_none() && version != Version::V5 {
            return Err(CommandLineError("before MQTT 5 a password needs a username".into()).into());
        }
        Ok(Self {
            version,
            addresses: endpoint.resolve()?,
            tls: endpoint.transport.is_secure().then(|| mqtt_tls_config(args, crypto)).transpose()?,
            username: args.username.clone(),
            password: args.password.clone(),
            endpoint,
        })
    }

    /// The topic in a URL such as `mqtt://host/some/topic`.
    pub fn topic(&self) -> Option<&str> {
        self.endpoint.path.strip_prefix('/').filter(|_| !self.endpoint.transport.is_websocket())
    }

    /// A clean CONNECT with the credentials.
    pub fn connect_packet<'a>(&'a self, client_id: &'a str) -> Connect<'a> {
        let username = self.username.as_deref();
        let password = self.password.as_deref().map(str::as_bytes);
        Connect { username, password, ..Connect::new(self.version, client_id) }
    }

    /// Opens a connection and registers it. Its handshakes go on as it is read and written.
    pub fn connect(&self, registry: &mio::Registry, token: usize) -> Result<PacketStream> {
        let socket = self.open_socket()?;
        socket.set_nonblocking(true)?;
        self.begin(mio::net::TcpStream::from_std(socket), self.tls.clone(), registry, token)
    }

    /// TLS settings for one device, which resumes only its own sessions, or none.
    pub fn device_tls(&self, resumes: bool) -> Option<Arc<ClientConfig>> {
        let mut config = ClientConfig::clone(self.tls.as_ref()?);
        config.resumption = if resumes { Resumption::in_memory_sessions(16) } else { Resumption::disabled() };
        Some(Arc::new(config))
    }

    /// The first of its addresses that takes a connection.
    pub fn working_address(&self) -> Result<SocketAddr> {
        Ok(self.open_socket()?.peer_addr()?)
    }

    /// The socket need not be connected yet.
    pub fn begin(
        &self,
        socket: mio::net::TcpStream,
        tls: Option<Arc<ClientConfig>>,
        registry: &mio::Registry,
        token: usize,
    ) -> Result<PacketStream> {
        let tls = tls.map(|config| -> Result<_> {
            Ok(ClientConnection::new(config, ServerName::try_from(self.endpoint.host.clone())?)?)
        });
        let path = if self.endpoint.path.is_empty() { "/mqtt" } else { "" };
        let websocket = self.endpoint.transport.is_websocket().then(|| format!("{}{path}", self.endpoint));
        let mut stream = Stream::connect(socket, tls.transpose()?, websocket.as_deref())?;
        stream.register(registry, token)?;
        Ok(PacketStream::new(stream))
    }

    fn open_socket(&self) -> Result<TcpStream> {
        let mut attempt = TcpStream::connect_timeout(&self.addresses[0], CONNECT_TIMEOUT);
        for address in &self.addresses[1..] {
            attempt =
                attempt.or_else(|first| TcpStream::connect_timeout(address, CONNECT_TIMEOUT).or(Err(first)));
        }
        attempt.with_context(|| format!("cannot connect to {}", self.endpoint))
    }
}

/// The CA certificates in a file, or else the system's.
pub fn trusted_cas(cafile: Option<&Path>) -> Result<Vec<CertificateDer<'static>>> {
    let found = match cafile {
        Some(path) => weirmq_net::read_certificates(path)?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    ensure!(!found.is_empty(), "there is no CA to trust; name one with --cafile");
    Ok(found)
}

/// `identity` is a certificate and its key.
pub fn tls_config(
    cafile: Option<&Path>,
    identity: Option<(&Path, &Path)>,
    crypto: Arc<CryptoProvider>,
) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted_cas(cafile)?);
    let builder = ClientConfig::builder_with_provider(crypto).with_safe_default_protocol_versions()?;
    let builder = builder.with_root_certificates(roots);
    Ok(match identity {
        Some((cert, key)) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(
            weirmq_net::read_identity(cert, key)?,
        ))),
        None => builder.with_no_client_auth(),
    })
}

fn mqtt_tls_config(args: &TargetArgs, crypto: Arc<CryptoProvider>) -> Result<Arc<ClientConfig>> {
    let mut config =
        tls_config(args.cafile.as_deref(), args.cert.as_deref().zip(args.key.as_deref()), crypto)?;
    if let Some(cafile) = &args.cafile {
        config.dangerous().set_certificate_verifier(Arc::new(weirmq_net::ServerCas::load(cafile)?));
    }
    Ok(Arc::new(config))
}
