//! Verifying client certificates: with `webpki`, and with [`chain`] for the kinds that `webpki` never accepts.

use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{verify_tls12_signature, verify_tls13_signature, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{
    DigitallySignedStruct, DistinguishedName, Error, PeerMisbehaved, RootCertStore, SignatureScheme,
};
use x509_parser::x509::X509Version;

use super::{CertificateError, chain, crypto, read_certificates, x509};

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
        if parsed.version() != X509Version::V1 && !parsed.is_ca() && !self.trusted.contains(leaf) {
            return Err(refusal);
        }
        let intermediates: Vec<_> = intermediates.iter().flat_map(|der| x509::parse(der)).collect();
        let trusted: Vec<_> = self.trusted.iter().flat_map(|der| x509::parse(der)).collect();
        chain::verify(&parsed, &intermediates, &trusted, now)?;
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let supported = crypto().signature_verification_algorithms;
        if ParsedCertificate::try_from(leaf).is_ok() {
            return verify_tls12_signature(message, leaf, signed, &supported);
        }
        // `rustls` checks a signature against a bare key only for TLS 1.3.
        let scheme = supported.mapping.iter().find(|(scheme, _)| *scheme == signed.scheme);
        let (_, algorithms) = scheme.ok_or(PeerMisbehaved::SignedHandshakeWithUnadvertisedSigScheme)?;
        match x509::is_signed_by(
            x509::parse(leaf)?.public_key(),
            algorithms.iter(),
            message,
            signed.signature(),
        ) {
            Some(true) => Ok(HandshakeSignatureValid::assertion()),
            _ => Err(rustls::CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let supported = crypto().signature_verification_algorithms;
        if ParsedCertificate::try_from(leaf).is_ok() {
            return verify_tls13_signature(message, leaf, signed, &supported);
        }
        verify_tls13_signature_with_raw_key(
            message,
            &x509::parse(leaf)?.public_key().raw.into(),
            signed,
            &supported,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        crypto().signature_verification_algorithms.supported_schemes()
    }
}
