//! Checking a peer's signature of the handshake, with a certificate of any X.509 version.

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{verify_tls12_signature, verify_tls13_signature, verify_tls13_signature_with_raw_key};
use rustls::pki_types::CertificateDer;
use rustls::server::ParsedCertificate;
use rustls::{DigitallySignedStruct, Error, PeerMisbehaved};

use super::{crypto, x509};

pub fn verify_tls12(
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
    match x509::is_signed_by(x509::parse(leaf)?.public_key(), algorithms.iter(), message, signed.signature())
    {
        Some(true) => Ok(HandshakeSignatureValid::assertion()),
        _ => Err(rustls::CertificateError::BadSignature.into()),
    }
}

pub fn verify_tls13(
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
