//! Links: TLS connections between the nodes of a cluster.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use mio::net::TcpStream;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection};
use socket2::{SockRef, TcpKeepalive};

use crate::transport::{FdPermit, Stream, crypto};

/// The name in the certificate that all nodes share.
pub const LINK_NAME: &str = "node.weirmq.invalid";

/// A machine that has vanished is noticed within about a minute, even if its client has no keep alive.
const TCP_KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(30))
    .with_interval(Duration::from_secs(10))
    .with_retries(3);

/// Mutual TLS 1.3, in which both ends prove that they hold the cluster's one link key.
#[derive(Clone)]
pub struct LinkKeys {
    pub server: Arc<ServerConfig>,
    pub client: Arc<ClientConfig>,
}

impl LinkKeys {
    pub fn new(
        certificate: CertificateDer<'static>,
        key: PrivateKeyDer<'static>,
    ) -> Result<Self, rustls::Error> {
        let versions = &[&rustls::version::TLS13];
        let mut roots = RootCertStore::empty();
        roots.add(certificate.clone())?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone().into(), crypto()).build();
        let server = ServerConfig::builder_with_provider(crypto())
            .with_protocol_versions(versions)?
            .with_client_cert_verifier(verifier.expect("there is a root, and no revocation list"))
            .with_single_cert(vec![certificate.clone()], key.clone_key())?;
        let client = ClientConfig::builder_with_provider(crypto())
            .with_protocol_versions(versions)?
            .with_root_certificates(roots)
            .with_client_auth_cert(vec![certificate], key)?;
        Ok(Self { server: server.into(), client: client.into() })
    }
}

/// Returns at once. The connection and its handshake complete as the stream is read and written.
pub(crate) fn open_link(address: SocketAddr, keys: &LinkKeys, permit: FdPermit) -> io::Result<Stream> {
    let name = LINK_NAME.try_into().expect("it is a host name");
    let tls = ClientConnection::new(Arc::clone(&keys.client), name).map_err(io::Error::other)?;
    link_stream(TcpStream::connect(address)?, tls.into(), permit)
}

pub(crate) fn accept_link(socket: TcpStream, keys: &LinkKeys, permit: FdPermit) -> io::Result<Stream> {
    let tls = ServerConnection::new(Arc::clone(&keys.server)).map_err(io::Error::other)?;
    link_stream(socket, tls.into(), permit)
}

fn link_stream(socket: TcpStream, tls: rustls::Connection, permit: FdPermit) -> io::Result<Stream> {
    SockRef::from(&socket).set_tcp_keepalive(&TCP_KEEPALIVE)?;
    Ok(Stream::requiring_close_notify(socket, tls, permit))
}
