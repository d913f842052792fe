//! Verifying a server's certificate in the program's own clients, as `mosquitto_pub --cafile` does.

use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use super::chain::{self, Purpose};
use super::diagnosis::blame_algorithm;
use super::{CertificateError, crypto, read_certificates, signatures, x509};

/// The CAs in a file. It accepts what [`chain`] does, and a certificate that names its host only in the common name.
#[derive(Debug)]
pub struct ServerCas {
    trusted: Vec<CertificateDer<'static>>,
    webpki: Arc<WebPkiServerVerifier>,
}

impl ServerCas {
    pub fn load(path: &Path) -> Result<Self, CertificateError> {
        Self::new(read_certificates(path)?).map_err(|error| CertificateError::InvalidCa(path.into(), error))
    }

    /// `trusted` must not be empty.
    pub fn new(trusted: Vec<CertificateDer<'static>>) -> Result<Self, Error> {
        let mut roots = RootCertStore::empty();
        for der in &trusted {
            roots.add(der.clone())?;
        }
        let webpki = WebPkiServerVerifier::builder_with_provider(roots.into(), crypto()).build();
        Ok(Self { trusted, webpki: webpki.expect("there is a root, and no revocation list") })
    }
}

impl ServerCertVerifier for ServerCas {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let explain = |error| blame_algorithm(error, leaf, intermediates, &self.trusted);
        let parsed = x509::parse(leaf)?;
        let has_only_common_name = matches!(parsed.subject_alternative_name(), Ok(None));
        if !has_only_common_name && !chain::is_unknown_to_webpki(&parsed, &self.trusted) {
            return self
                .webpki
                .verify_server_cert(leaf, intermediates, name, ocsp_response, now)
                .map_err(explain);
        }
        chain::verify(&parsed, intermediates, &self.trusted, Purpose::Server, now)
            .map_err(|error| explain(error.into()))?;
        if has_only_common_name {
            let mut common_names = parsed.subject().iter_common_name().flat_map(|one| one.as_str());
            if !common_names.any(|one| one.eq_ignore_ascii_case(&name.to_str())) {
                return Err(rustls::CertificateError::NotValidForName.into());
            }
        } else {
            verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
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
        self.webpki.supported_verify_schemes()
    }
}

/// Trusts any certificate, as libpq does unless it is asked to verify.
#[derive(Debug)]
pub struct AnyServer;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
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
