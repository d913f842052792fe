//! The certificates that a listener presents, and the choice among them for each client.

use std::path::Path;
use std::sync::Arc;

use parking_lot::RwLock;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{NamedGroup, SignatureScheme};

use super::diagnosis::unsupported_key;
use super::{CertificateError, crypto, read_certificates, read_key, x509};

/// One or more certificate chains with their keys, such as one for ECDSA and one for RSA. Replacing them affects
/// later handshakes only.
#[derive(Debug)]
pub struct ServerCertificate(RwLock<Vec<Arc<CertifiedKey>>>);

impl ServerCertificate {
    /// A client gets the first of these that it supports.
    pub fn new(identities: impl IntoIterator<Item = CertifiedKey>) -> Self {
        Self(RwLock::new(identities.into_iter().map(Arc::new).collect()))
    }

    pub fn replace(&self, new: Self) {
        *self.0.write() = new.0.into_inner();
    }
}

impl ResolvesServerCert for ServerCertificate {
    fn resolve(&self, hello: ClientHello) -> Option<Arc<CertifiedKey>> {
        let identities = self.0.read();
        let signer = |identity: &CertifiedKey| identity.key.choose_scheme(hello.signature_schemes());
        // `rustls` has already left out the signature schemes that none of the client's cipher suites can use.
        let mut usable =
            identities.iter().filter_map(|identity| Some((identity, signer(identity)?.scheme())));
        let best =
            usable.clone().find(|(_, scheme)| has_curve_for(&hello, *scheme)).or_else(|| usable.next());
        // If none is usable, `rustls` tells the client what the two sides lack in common.
        best.map(|(identity, _)| identity).or(identities.first()).cloned()
    }
}

/// In TLS 1.2 an ECDSA scheme names only the hash. The curves that a client can verify are its supported groups.
fn has_curve_for(hello: &ClientHello, scheme: SignatureScheme) -> bool {
    let curve = match scheme {
        SignatureScheme::ECDSA_NISTP256_SHA256 => NamedGroup::secp256r1,
        SignatureScheme::ECDSA_NISTP384_SHA384 => NamedGroup::secp384r1,
        SignatureScheme::ECDSA_NISTP521_SHA512 => NamedGroup::secp521r1,
        _ => return true,
    };
    hello.named_groups().is_none_or(|groups| groups.contains(&curve))
}

/// Reads a certificate chain of any X.509 version and its key, and checks that they belong together.
pub fn read_identity(cert: &Path, key: &Path) -> Result<CertifiedKey, CertificateError> {
    identity(read_certificates(cert)?, read_key(key)?, cert, key)
}

/// Checks that a chain and a key belong together. `cert` and `key` are what an error calls them.
pub fn identity(
    chain: Vec<CertificateDer<'static>>,
    private_key: PrivateKeyDer<'static>,
    cert: &Path,
    key: &Path,
) -> Result<CertifiedKey, CertificateError> {
    let private_key = crypto().key_provider.load_private_key(private_key);
    let (cert, key) = (cert.into(), key.into());
    let unsupported = x509::parse(&chain[0]).ok().and_then(|leaf| unsupported_key(&leaf));
    let Ok(private_key) = private_key else {
        return Err(match unsupported {
            Some(kind) => CertificateError::UnsupportedKey { cert, kind },
            None => CertificateError::UnusableKey { cert, key },
        });
    };
    let public_key = private_key.public_key();
    let is_its_certificate = |der: &CertificateDer| {
        x509::parse(der).is_ok_and(|certificate| Some(certificate.public_key().raw) == public_key.as_deref())
    };
    match chain.iter().position(is_its_certificate) {
        Some(0) => Ok(CertifiedKey::new(chain, Arc::clone(&private_key))),
        Some(index) => Err(CertificateError::WrongOrder { cert, key, number: index + 1 }),
        None => Err(match unsupported {
            Some(kind) => CertificateError::UnsupportedKey { cert, kind },
            None => CertificateError::Mismatch { cert, key },
        }),
    }
}
