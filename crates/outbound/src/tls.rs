//! The client's end of TLS.

use std::sync::{Arc, LazyLock};

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use weirmq_net::{PemError, ServerCas, crypto, parse_certificates};

use crate::dialler::DialError;

/// A connection, with or without TLS.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Whom a client trusts. By default, that is the system's CAs.
#[derive(Clone, Default)]
pub struct ClientTls {
    cas: Option<Arc<ServerCas>>,
}

impl ClientTls {
    /// Trusts only the CAs in this PEM text, if there is any.
    pub fn trusting(pem: Option<&str>) -> Result<Self, PemError> {
        let Some(pem) = pem else { return Ok(Self::default()) };
        let cas = ServerCas::new(parse_certificates(pem.as_bytes())?)
            .map_err(|error| PemError::Damaged(format!("a certificate in it cannot be a CA: {error}")))?;
        Ok(Self { cas: Some(Arc::new(cas)) })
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

    fn config(&self) -> ClientConfig {
        let builder = ClientConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions();
        let builder = builder.expect("the default provider supports the default versions");
        let builder = match &self.cas {
            Some(cas) => builder.dangerous().with_custom_certificate_verifier(Arc::clone(cas) as _),
            None => builder.with_root_certificates(Arc::clone(&SYSTEM_CAS)),
        };
        builder.with_no_client_auth()
    }
}

/// With none, every server is refused as having an unknown issuer.
static SYSTEM_CAS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(store)
});
