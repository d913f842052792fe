//! The client's end of TLS.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::ServerName;
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use weirmq_net::{AnyServer, PemError, ServerCas, crypto, identity, parse_certificates, parse_key};

use crate::dialler::DialError;

/// A connection, with or without TLS.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Whom a client trusts, and who it is. By default, it trusts the system's CAs and has no certificate.
#[derive(Clone, Default)]
pub struct ClientTls {
    verifier: Option<Arc<dyn ServerCertVerifier>>,
    identity: Option<Arc<SingleCertAndKey>>,
}

impl ClientTls {
    /// Trusts only the CAs in this PEM text, if there is any.
    pub fn trusting(pem: Option<&str>) -> Result<Self, PemError> {
        let Some(pem) = pem else { return Ok(Self::default()) };
        let cas = ServerCas::new(parse_certificates(pem.as_bytes())?)
            .map_err(|error| PemError::Damaged(format!("a certificate in it cannot be a CA: {error}")))?;
        Ok(Self { verifier: Some(Arc::new(cas)), identity: None })
    }

    /// Both are in PEM. The error says what is wrong.
    pub fn with_identity(self, certificate: &str, key: &str) -> Result<Self, String> {
        let chain =
            parse_certificates(certificate.as_bytes()).map_err(|error| format!("its certificate {error}"))?;
        let key = parse_key(key.as_bytes()).map_err(|error| format!("the text {error}"))?;
        let identity = identity(chain, key, Path::new("certificate"), Path::new("key"))
            .map_err(|error| error.to_string())?;
        Ok(Self { identity: Some(Arc::new(identity.into())), ..self })
    }

    /// It then encrypts, and trusts any server.
    pub fn without_verification(self) -> Self {
        Self { verifier: Some(Arc::new(AnyServer)), ..self }
    }

    pub async fn handshake<S: Stream>(&self, host: &str, stream: S) -> Result<TlsStream<S>, DialError> {
        let failed = |why: &dyn std::fmt::Display| DialError::Tls(host.into(), why.to_string());
        let name =
            ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).map_err(|error| failed(&error))?;
        TlsConnector::from(Arc::new(self.config()))
            .connect(name, stream)
            .await
            .map_err(|error| failed(&error))
    }

    pub fn config(&self) -> ClientConfig {
        let builder = ClientConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions();
        let builder = builder.expect("the default provider supports the default versions");
        let builder = match &self.verifier {
            Some(verifier) => builder.dangerous().with_custom_certificate_verifier(Arc::clone(verifier)),
            None => builder.with_root_certificates(Arc::clone(&SYSTEM_CAS)),
        };
        match &self.identity {
            Some(identity) => builder.with_client_cert_resolver(Arc::clone(identity) as _),
            None => builder.with_no_client_auth(),
        }
    }
}

/// With none, every server is refused as having an unknown issuer.
static SYSTEM_CAS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(store)
});
