//! How a listener does TLS.

use std::sync::{Arc, LazyLock};

use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::Ticketer;
use rustls::pki_types::CertificateDer;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ServerSessionMemoryCache, WebPkiClientVerifier};
use rustls::{NamedGroup, ServerConfig, ServerConnection};

use super::fragments::RECORD_HEADER_BYTES;
use super::hello::Hello;
use super::resumption::ExpiringSession;
use super::{ClientCas, ServerCertificate, crypto};

/// For TLS 1.2 clients that resume by session id and not by ticket, as BearSSL does. The oldest is forgotten.
const CACHED_SESSIONS: usize = 10_000;

/// TLS 1.2 and 1.3. Each has its own ticket keys and session cache, so a session from one listener, or from before a
/// reload, cannot skip the check of a client certificate.
#[derive(Clone)]
pub struct ListenerTls {
    certificate: Arc<ServerCertificate>,
    policy: CertificatePolicy,
    /// For connections that are not asked for a certificate, and need nothing of their own.
    shared: Arc<ServerConfig>,
    /// The tickets and session cache of the connections that are asked.
    asked: Arc<ServerConfig>,
}

/// Which of a listener's clients are asked for a certificate.
#[derive(Clone)]
pub enum CertificatePolicy {
    /// Each must have one that these have signed.
    Required(Arc<ClientCas>),
    /// Those for whose TLS server name this is true, except browsers, which would give up. They may send any or none.
    Optional(Arc<ServerNameTest>),
}

type ServerNameTest = dyn Fn(Option<&str>) -> bool + Send + Sync;

/// What a client's TLS handshake says about it. It is empty without TLS.
#[derive(Clone, Copy, Default)]
pub struct TlsPeer<'a> {
    /// In lower case.
    pub server_name: Option<&'a str>,
    /// Its own certificate first. It has proved that it has that key, if the key is of a supported kind.
    pub chain: &'a [CertificateDer<'static>],
    /// The chain has been verified against the listener's `client_ca`.
    pub is_verified: bool,
}

impl<'a> TlsPeer<'a> {
    pub fn verified_certificate(self) -> Option<&'a [u8]> {
        Some(self.chain.first().filter(|_| self.is_verified)?)
    }
}

impl ListenerTls {
    pub fn new(certificate: Arc<ServerCertificate>, policy: CertificatePolicy) -> Self {
        let [shared, asked] = [(); 2].map(|()| Arc::new(resuming(device_config(&certificate, None, false))));
        Self { certificate, policy, shared, asked }
    }

    /// For HTTPS, which has no client certificates.
    pub fn https_config(certificate: &Arc<ServerCertificate>) -> Arc<ServerConfig> {
        Arc::new(resuming(config(certificate, None, crypto())))
    }

    pub(crate) fn verifies_clients(&self) -> bool {
        matches!(self.policy, CertificatePolicy::Required(_))
    }

    /// The server's end of a connection that has begun with this ClientHello.
    pub(crate) fn connection(&self, hello: &Hello) -> Result<ServerConnection, rustls::Error> {
        let mut own = match &self.policy {
            CertificatePolicy::Required(cas) => self.asking_config(Some(Arc::clone(cas)), hello),
            CertificatePolicy::Optional(asks) if !hello.is_browser && asks(hello.server_name.as_deref()) => {
                self.asking_config(None, hello)
            }
            _ if hello.fragment_bytes.is_none() && !hello.prefers_p384 => {
                return ServerConnection::new(Arc::clone(&self.shared));
            }
            _ => {
                let mut own = device_config(&self.certificate, None, hello.prefers_p384);
                own.ticketer = Arc::clone(&self.shared.ticketer);
                own.session_storage = Arc::clone(&self.shared.session_storage);
                own
            }
        };
        own.max_fragment_size = hello.fragment_bytes.map(|bytes| bytes + RECORD_HEADER_BYTES);
        ServerConnection::new(Arc::new(own))
    }

    fn asking_config(&self, cas: Option<Arc<ClientCas>>, hello: &Hello) -> ServerConfig {
        let tickets = Arc::clone(&self.asked.ticketer);
        let cache = Arc::clone(&self.asked.session_storage);
        let session = Arc::new(ExpiringSession::new(cas, tickets, cache, hello.fragment_bytes));
        let mut own = device_config(&self.certificate, Some(Arc::clone(&session) as _), hello.prefers_p384);
        own.ticketer = Arc::clone(&session) as _;
        own.session_storage = session;
        own
    }
}

/// `rustls` chooses P-384 whenever both sides have it. Most devices list it last, and would pay for it with a second
/// ClientHello and several times the arithmetic. So it is left out unless the client prefers it.
fn device_config(
    certificate: &Arc<ServerCertificate>,
    verifier: Option<Arc<dyn ClientCertVerifier>>,
    prefers_p384: bool,
) -> ServerConfig {
    static WITHOUT_P384: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let mut provider = CryptoProvider::clone(&crypto());
        provider.kx_groups.retain(|group| group.name() != NamedGroup::secp384r1);
        Arc::new(provider)
    });
    let mut config =
        config(certificate, verifier, if prefers_p384 { crypto() } else { Arc::clone(&WITHOUT_P384) });
    // A device has one connection at a time.
    config.send_tls13_tickets = 1;
    config
}

fn config(
    certificate: &Arc<ServerCertificate>,
    verifier: Option<Arc<dyn ClientCertVerifier>>,
    provider: Arc<CryptoProvider>,
) -> ServerConfig {
    let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.expect("the default provider supports the default versions");
    let verifier = verifier.unwrap_or_else(WebPkiClientVerifier::no_client_auth);
    builder.with_client_cert_verifier(verifier).with_cert_resolver(Arc::clone(certificate) as _)
}

/// Gives it ticket keys and a session cache of its own.
fn resuming(mut config: ServerConfig) -> ServerConfig {
    config.ticketer = Ticketer::new().expect("the system has a source of randomness");
    config.session_storage = ServerSessionMemoryCache::new(CACHED_SESSIONS);
    config
}
