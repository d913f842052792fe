//! Reading X.509 certificates of any version. `rustls` reads only version 3.

use std::time::Duration;

use rustls::CertificateError;
use rustls::pki_types::{SignatureVerificationAlgorithm, UnixTime};
use x509_parser::asn1_rs::{Any, FromDer};
use x509_parser::certificate::X509Certificate;
use x509_parser::time::ASN1Time;
use x509_parser::x509::SubjectPublicKeyInfo;

pub fn parse(der: &[u8]) -> Result<X509Certificate<'_>, CertificateError> {
    match X509Certificate::from_der(der) {
        Ok(([], certificate)) => Ok(certificate),
        _ => Err(CertificateError::BadEncoding),
    }
}

pub fn unix_time(time: ASN1Time) -> UnixTime {
    UnixTime::since_unix_epoch(Duration::from_secs(time.timestamp().max(0) as u64))
}

/// The fields of a DER sequence, up to the first that is malformed.
pub fn fields(sequence: &[u8]) -> impl Iterator<Item = Any<'_>> {
    let mut rest = Any::from_der(sequence).map_or(&[][..], |(_, sequence)| sequence.data);
    std::iter::from_fn(move || {
        let (after, field) = Any::from_der(rest).ok()?;
        rest = after;
        Some(field)
    })
}

/// Checks a signature with the first of `algorithms` that is for this kind of key. `None` if none is.
pub fn is_signed_by<'a>(
    key: &SubjectPublicKeyInfo,
    mut algorithms: impl Iterator<Item = &'a &'static dyn SignatureVerificationAlgorithm>,
    message: &[u8],
    signature: &[u8],
) -> Option<bool> {
    let key_algorithm = fields(key.raw).next()?.data;
    let algorithm = algorithms.find(|algorithm| *algorithm.public_key_alg_id() == *key_algorithm)?;
    Some(algorithm.verify_signature(&key.subject_public_key.data, message, signature).is_ok())
}
