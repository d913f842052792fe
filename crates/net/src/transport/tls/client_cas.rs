//! Verifying client certificates: with `webpki`, and with [`chain`] for the kinds that `webpki` never accepts.

use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme};

use super::chain::{self, Purpose};
use super::{CertificateError, crypto, read_certificates, signatures, x509};

/// The CAs whose signatures a listener accepts on client certificates, and the devices that it trusts directly.
#[derive(Debug)]
pub struct ClientCas {
    trusted: Vec<CertificateDer<'static>>,
    subjects: Vec<DistinguishedName>,
    /// `None` if none of the trusted certificates may sign others.
    webpki: Option<Arc<dyn ClientCertVerifier>>,
}

impl ClientCas {
    pub fn load(path: &Path) -> Result<Self, CertificateError> {
        let invalid = |error: Error| CertificateError::InvalidCa(path.into(), error);
        let trusted = read_certificates(path)?;
        let mut subjects = Vec::new();
        let mut roots = RootCertStore::empty();
        for der in &trusted {
            let certificate = x509::parse(der).map_err(|error| invalid(error.into()))?;
            subjects.push(certificate.subject().as_raw().to_vec().into());
            // `webpki` would let any of them sign, even a device's certificate.
            if chain::may_be_trusted_ca(&certificate) {
                roots.add(der.clone()).map_err(invalid)?;
            }
        }
        let webpki = (!roots.is_empty()).then(|| {
            let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), crypto()).build();
            verifier.expect("there is a root, and no revocation list")
        });
        Ok(Self { trusted, subjects, webpki })
    }

    pub fn certificates(&self) -> &[CertificateDer<'static>] {
        &self.trusted
    }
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
        let refusal =
            match self.webpki.as_ref().map(|webpki| webpki.verify_client_cert(leaf, intermediates, now)) {
                Some(Ok(verified)) => return Ok(verified),
                Some(Err(error)) => error,
                None => rustls::CertificateError::UnknownIssuer.into(),
            };
        let parsed = x509::parse(leaf)?;
        // For any other certificate, the refusal is final.
        if !chain::is_unknown_to_webpki(&parsed, &self.trusted) {
            return Err(refusal);
        }
        chain::verify(&parsed, intermediates, &self.trusted, Purpose::Client, now)?;
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        signatures::verify_tls12(message, leaf, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        signatures::verify_tls13(message, leaf, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        crypto().signature_verification_algorithms.supported_schemes()
    }
}
