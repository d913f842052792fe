//! Verifying client certificates: with `webpki`, and with [`chain`] for the kinds that `webpki` never accepts.

use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, TrustAnchor, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme};

use super::chain::{self, Purpose};
use super::diagnosis::blame_algorithm;
use super::{CertificateError, crypto, read_certificates, signatures, x509};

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
        let invalid = |error: Error| CertificateError::InvalidCa(path.into(), error);
        let trusted = read_certificates(path)?;
        let mut subjects = Vec::new();
        let mut store = RootCertStore::empty();
        let mut expiries = Vec::new();
        for der in &trusted {
            let certificate = x509::parse(der).map_err(|error| invalid(error.into()))?;
            subjects.push(certificate.subject().as_raw().to_vec().into());
            // `webpki` would let any of them sign, even a device's certificate.
            if chain::may_be_trusted_ca(&certificate) {
                store.add(der.clone()).map_err(invalid)?;
                expiries.push(x509::unix_time(certificate.validity().not_after));
            }
        }
        let roots = store.roots.iter().cloned().zip(expiries).collect();
        Ok(Self { trusted, subjects, roots, webpki: webpki_verifier(store) })
    }

    pub fn certificates(&self) -> &[CertificateDer<'static>] {
        &self.trusted
    }

    fn verify(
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

impl ClientCertVerifier for ClientCas {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.subjects
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify(leaf, intermediates, now)
            .map_err(|error| blame_algorithm(error, leaf, intermediates, &self.trusted))?;
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        signatures::verify_tls12(message, leaf, signed)
            .map_err(|error| blame_algorithm(error, leaf, &[], &[]))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        signatures::verify_tls13(message, leaf, signed)
            .map_err(|error| blame_algorithm(error, leaf, &[], &[]))
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        crypto().signature_verification_algorithms.supported_schemes()
    }
}
