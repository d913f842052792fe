//! How a listener does TLS.

use std::sync::Arc;

use rustls::crypto::aws_lc_rs::Ticketer;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ServerSessionMemoryCache, WebPkiClientVerifier};
use rustls::{ServerConfig, ServerConnection};

use super::fragments::RECORD_HEADER_BYTES;
use super::resumption::ExpiringSession;
use super::{ClientCas, ServerCertificate, crypto};

/// For TLS 1.2 clients that resume by session id and not by ticket, as BearSSL does. The oldest is forgotten.
const CACHED_SESSIONS: usize = 10_000;

/// TLS 1.2 and 1.3. Each has its own ticket keys and session cache, so a session from one listener, or from before a
/// reload, cannot skip the check of a client certificate.
#[derive(Clone)]
pub struct ListenerTls {
    certificate: Arc<ServerCertificate>,
    client_cas: Option<Arc<ClientCas>>,
    /// For connections that need nothing of their own. With `client_cas`, each needs its own.
    shared: Arc<ServerConfig>,
}

impl ListenerTls {
    /// With `client_cas`, each client must have a certificate that they have signed.
    pub fn new(certificate: Arc<ServerCertificate>, client_cas: Option<Arc<ClientCas>>) -> Self {
        let verifier = client_cas.clone().map_or_else(WebPkiClientVerifier::no_client_auth, |cas| cas as _);
        let mut shared = config(&certificate, verifier);
        shared.ticketer = Ticketer::new().expect("the system has a source of randomness");
        shared.session_storage = ServerSessionMemoryCache::new(CACHED_SESSIONS);
        Self { certificate, client_cas, shared: Arc::new(shared) }
    }

    /// For HTTPS, which has no client certificates.
    pub fn https_config(certificate: Arc<ServerCertificate>) -> Arc<ServerConfig> {
        Self::new(certificate, None).shared
    }

    /// The server's end of a connection whose records hold at most `fragment_bytes` of plain text.
    pub(crate) fn connection(
        &self,
        fragment_bytes: Option<usize>,
    ) -> Result<ServerConnection, rustls::Error> {
        let mut own = match &self.client_cas {
            None if fragment_bytes.is_none() => return ServerConnection::new(Arc::clone(&self.shared)),
            None => ServerConfig::clone(&self.shared),
            Some(cas) => {
                let tickets = Arc::clone(&self.shared.ticketer);
                let cache = Arc::clone(&self.shared.session_storage);
                let session = Arc::new(ExpiringSession::new(Arc::clone(cas), tickets, cache, fragment_bytes));
                let mut own = config(&self.certificate, Arc::clone(&session) as _);
                own.ticketer = Arc::clone(&session) as _;
                own.session_storage = session;
                own
            }
        };
        own.max_fragment_size = fragment_bytes.map(|bytes| bytes + RECORD_HEADER_BYTES);
        ServerConnection::new(Arc::new(own))
    }
}

fn config(certificate: &Arc<ServerCertificate>, verifier: Arc<dyn ClientCertVerifier>) -> ServerConfig {
    let builder = ServerConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions();
    let builder = builder.expect("the default provider supports the default versions");
    builder.with_client_cert_verifier(verifier).with_cert_resolver(Arc::clone(certificate) as _)
}
