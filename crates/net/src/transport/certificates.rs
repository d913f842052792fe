//! Certificates and keys: those that a TLS listener presents, those that it trusts, and reading them from PEM.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLock;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use rustls::{InconsistentKeys, RootCertStore, ServerConfig};

/// A certificate chain and its key. Replacing them affects later handshakes only.
#[derive(Debug)]
pub struct ServerCertificate(RwLock<Arc<CertifiedKey>>);

/// Each message names the file and what to do about it.
#[derive(Debug, thiserror::Error)]
pub enum CertificateError {
    #[error("cannot read {0}: {1}. Check the path, and that this user may read the file")]
    Unreadable(PathBuf, io::Error),
    #[error(
        "{0} is not PEM text. If it is DER or PKCS#12, convert it with openssl; if UTF-16, save it as UTF-8"
    )]
    NotText(PathBuf),
    #[error("{0} is cut short or damaged ({1}). Copy it again, whole")]
    Damaged(PathBuf, pem::Error),
    #[error("{0} holds no certificate. Give a PEM file with BEGIN CERTIFICATE in it")]
    NoCertificate(PathBuf),
    #[error("{0} holds a certificate that cannot be read ({1}). Give the CA's X.509 certificate")]
    InvalidCa(PathBuf, rustls::Error),
    #[error("{0} holds no private key. Give a PEM file with a PKCS#1, SEC1 or PKCS#8 key")]
    NoKey(PathBuf),
    #[error("{0} is protected by a passphrase. Remove it with `openssl pkey -in FILE -out plain.pem`")]
    Encrypted(PathBuf),
    #[error("the key in {key} does not belong to the first certificate in {cert}. Give a matching pair")]
    Mismatch { cert: PathBuf, key: PathBuf },
    #[error(
        "{cert} and {key} cannot be used ({error}). Use an X.509 version 3 certificate with an RSA \
         (2048 to 8192 bits), P-256, P-384, P-521 or Ed25519 key"
    )]
    Unusable { cert: PathBuf, key: PathBuf, error: rustls::Error },
}

impl ServerCertificate {
    /// Reads a pair of PEM files, and checks that they belong together.
    pub fn load(cert: &Path, key: &Path) -> Result<Self, CertificateError> {
        Self::new(read_certificates(cert)?, read_key(key)?).map_err(|error| {
            let cert = cert.into();
            let key = key.into();
            match error {
                rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch) => {
                    CertificateError::Mismatch { cert, key }
                }
                error => CertificateError::Unusable { cert, key, error },
            }
        })
    }

    pub fn new(
        chain: Vec<CertificateDer<'static>>,
        key: PrivateKeyDer<'static>,
    ) -> Result<Self, rustls::Error> {
        let pair = CertifiedKey::from_der(chain, key, &crypto())?;
        Ok(Self(RwLock::new(Arc::new(pair))))
    }

    pub fn replace(&self, new: Self) {
        *self.0.write() = new.0.into_inner();
    }

    /// TLS 1.2 and 1.3 with this certificate. With `client_cas`, each client must have one that they have signed.
    pub fn server_config(self: &Arc<Self>, client_cas: Option<ClientCas>) -> Arc<ServerConfig> {
        let builder = ServerConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions();
        let builder = builder.expect("the default provider supports the default versions");
        let verifier = client_cas.map_or_else(WebPkiClientVerifier::no_client_auth, |cas| cas.0);
        Arc::new(builder.with_client_cert_verifier(verifier).with_cert_resolver(Arc::clone(self) as _))
    }
}

/// The CAs whose signatures a listener accepts on client certificates.
#[derive(Clone)]
pub struct ClientCas(Arc<dyn ClientCertVerifier>);

impl ClientCas {
    pub fn load(path: &Path) -> Result<Self, CertificateError> {
        let mut roots = RootCertStore::empty();
        for certificate in read_certificates(path)? {
            roots.add(certificate).map_err(|error| CertificateError::InvalidCa(path.into(), error))?;
        }
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), crypto()).build();
        Ok(Self(verifier.expect("there is a root, and no revocation list")))
    }
}

impl ResolvesServerCert for ServerCertificate {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        Some(Arc::clone(&self.0.read()))
    }
}

/// The one provider of cryptography for all TLS in the program.
pub fn crypto() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

/// Every certificate in a PEM file; at least one.
pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, CertificateError> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(read_pem(path)?.as_bytes()).collect();
    let chain = chain.map_err(|error| CertificateError::Damaged(path.into(), error))?;
    if chain.is_empty() { Err(CertificateError::NoCertificate(path.into())) } else { Ok(chain) }
}

/// The first private key in a PEM file.
pub fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>, CertificateError> {
    let text = read_pem(path)?;
    if text.contains("BEGIN ENCRYPTED") || text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(CertificateError::Encrypted(path.into()));
    }
    PrivateKeyDer::from_pem_slice(text.as_bytes()).map_err(|error| match error {
        pem::Error::NoItemsFound => CertificateError::NoKey(path.into()),
        error => CertificateError::Damaged(path.into(), error),
    })
}

/// PEM text without the byte order marks and indentation that editors and pasting leave in it.
pub fn tidy_pem(text: &str) -> String {
    text.lines().flat_map(|line| [line.trim_start_matches('\u{feff}').trim(), "\n"]).collect()
}

fn read_pem(path: &Path) -> Result<String, CertificateError> {
    let text = std::fs::read_to_string(path).map_err(|error| match error.kind() {
        io::ErrorKind::InvalidData => CertificateError::NotText(path.into()),
        _ => CertificateError::Unreadable(path.into(), error),
    })?;
    Ok(tidy_pem(&text))
}

/// How a listener does TLS.
#[derive(Clone)]
pub struct ListenerTls(pub Arc<ServerConfig>);
