//! Verifying client certificates: with `webpki`, and with [`chain`] for the kinds that `webpki` never accepts.

use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::{CertificateDer, TrustAnchor, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{DistinguishedName, Error, RootCertStore};

use super::chain::{self, Purpose};
use super::diagnosis::blame_algorithm;
use super::{CertificateError, crypto, read_certificates, x509};

/// The CAs whose signatures a listener accepts on client certificates, and the devices that it trusts directly.
#[derive(Debug)]
pub struct ClientCas {
    trusted: Vec<CertificateDer<'static>>,
    subjects: Vec<DistinguishedName>,
    /// Those of the trusted certificates that may sign others, each with its expiry.
    roots: Vec<(TrustAnchor<'static>, UnixTime)>,
    /// For all of `roots`. `None` if there are none.
    webpki: Option<Arc<dyn ClientCertVerifier>>,
}

impl ClientCas {
    pub fn load(path: &Path) -> Result<Self, CertificateError> {
        Self::new(read_certificates(path)?).map_err(|error| CertificateError::InvalidCa(path.into(), error))
    }

    pub(super) fn new(trusted: Vec<CertificateDer<'static>>) -> Result<Self, Error> {
        let mut subjects = Vec::new();
        let mut store = RootCertStore::empty();
        let mut expiries = Vec::new();
        for der in &trusted {
            let certificate = x509::parse(der)?;
            subjects.push(certificate.subject().as_raw().to_vec().into());
            // `webpki` would let any of them sign, even a device's certificate.
            if chain::may_be_trusted_ca(&certificate) {
                store.add(der.clone())?;
                expiries.push(x509::unix_time(certificate.validity().not_after));
            }
        }
        let roots = store.roots.iter().cloned().zip(expiries).collect();
        Ok(Self { trusted, subjects, roots, webpki: webpki_verifier(store) })
    }

    pub fn certificates(&self) -> &[CertificateDer<'static>] {
        &self.trusted
    }

    pub(super) fn subjects(&self) -> &[DistinguishedName] {
        &self.subjects
    }

    pub(super) fn verify(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<(), Error> {
        self.find_path(leaf, intermediates, now)
            .map_err(|error| blame_algorithm(error, leaf, intermediates, &self.trusted))
    }

    fn find_path(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<(), Error> {
        let Err(refusal) = self.verify_with_webpki(leaf, intermediates, now) else { return Ok(()) };
        let parsed = x509::parse(leaf)?;
        if !chain::is_unknown_to_webpki(&parsed, &self.trusted) {
            return Err(refusal);
        }
        Ok(chain::verify(&parsed, intermediates, &self.trusted, Purpose::Client, now)?)
    }

    fn verify_with_webpki(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<(), Error> {
        let webpki = self.webpki.as_ref().ok_or(rustls::CertificateError::UnknownIssuer)?;
        webpki.verify_client_cert(leaf, intermediates, now)?;
        // `webpki` ignores a root's dates, so if any root has expired, the chain must also hold without it.
        let current = self.roots.iter().filter(|(_, not_after)| now <= *not_after);
        if current.clone().count() < self.roots.len() {
            let without_expired = webpki_verifier(current.map(|(root, _)| root.clone()).collect());
            if without_expired
                .is_none_or(|webpki| webpki.verify_client_cert(leaf, intermediates, now).is_err())
            {
                return Err(rustls::CertificateError::Expired.into());
            }
        }
        Ok(())
    }
}

/// `None` if there are no roots.
fn webpki_verifier(roots: RootCertStore) -> Option<Arc<dyn ClientCertVerifier>> {
    WebPkiClientVerifier::builder_with_provider(roots.into(), crypto()).build().ok()
}
