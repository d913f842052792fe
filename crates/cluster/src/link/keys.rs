//! Mutual TLS 1.3 between nodes, in which both ends prove that they hold the cluster's one link key.

use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{CipherSuite, ClientConfig, RootCertStore, ServerConfig};

use crate::config::Secrets;
use crate::error::{Error, Result};

/// The name in the certificate that all nodes share.
pub const LINK_NAME: &str = "node.weirmq.invalid";

#[derive(Clone)]
pub(crate) struct LinkKeys {
    pub server: Arc<ServerConfig>,
    pub client: Arc<ClientConfig>,
}

impl LinkKeys {
    pub fn new(secrets: &Secrets) -> Result<Self> {
        Self::build(secrets)
            .map_err(|error| Error::Unusable(format!("the cluster's link key is unusable: {error}")))
    }

    pub fn server_name() -> ServerName<'static> {
        LINK_NAME.try_into().expect("it is a host name")
    }

    fn build(secrets: &Secrets) -> Result<Self, Box<dyn std::error::Error>> {
        let certificate = CertificateDer::from_pem_slice(secrets.link_certificate.as_bytes())?;
        let key = PrivateKeyDer::from_pem_slice(secrets.link_key.as_bytes())?;
        let mut crypto = Arc::unwrap_or_clone(weirmq_net::crypto());
        // Every relayed byte is encrypted, and this is the fastest of them.
        crypto.cipher_suites.sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
        let crypto = Arc::new(crypto);
        let versions = &[&rustls::version::TLS13];
        let mut roots = RootCertStore::empty();
        roots.add(certificate.clone())?;
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.clone().into(), Arc::clone(&crypto)).build()?;
        let server = ServerConfig::builder_with_provider(Arc::clone(&crypto))
            .with_protocol_versions(versions)?
            .with_client_cert_verifier(verifier)
            .with_single_cert(vec![certificate.clone()], key.clone_key())?;
        let client = ClientConfig::builder_with_provider(crypto)
            .with_protocol_versions(versions)?
            .with_root_certificates(roots)
            .with_client_auth_cert(vec![certificate], key)?;
        Ok(Self { server: server.into(), client: client.into() })
    }
}
