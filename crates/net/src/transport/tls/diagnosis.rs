//! Saying in plain words why a certificate is not accepted.

use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::{CertificateError, OtherError};
use x509_parser::asn1_rs::Tag;
use x509_parser::certificate::X509Certificate;
use x509_parser::public_key::PublicKey;

use super::error::SUPPORTED_KEYS;
use super::{crypto, x509};

/// A subject is a stranger's text, and is cut to this many characters.
const MAX_SUBJECT_CHARS: usize = 100;

/// A certificate with an algorithm that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{subject:?} {problem}")]
struct Unsupported {
    subject: String,
    problem: String,
}

/// Why a certificate was refused, in words that are the same each time.
pub fn describe_certificate_error(error: &CertificateError) -> String {
    let text = match error {
        CertificateError::Other(OtherError(other)) if other.is::<Unsupported>() => return other.to_string(),
        CertificateError::Expired | CertificateError::ExpiredContext { .. } => "it or its CA has expired",
        CertificateError::NotValidYet | CertificateError::NotValidYetContext { .. } => {
            "it or its CA is not valid yet"
        }
        CertificateError::UnknownIssuer => "its issuer is not among the trusted CAs",
        CertificateError::BadSignature => "its signature is wrong, or is of another CA with the same name",
        CertificateError::BadEncoding => "it is malformed",
        CertificateError::InvalidPurpose | CertificateError::InvalidPurposeContext { .. } => {
            "its key usage or extended key usage does not allow this use"
        }
        CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. } => {
            "it is for another host name"
        }
        CertificateError::UnhandledCriticalExtension => "it has a critical extension that is not supported",
        CertificateError::UnsupportedSignatureAlgorithmContext { .. }
        | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => {
            "it is signed with an algorithm that is not supported"
        }
        CertificateError::Other(other) => return format!("it is of a kind that is not supported ({other})"),
        other => return other.to_string(),
    };
    text.into()
}

/// Replaces an error with the name of an algorithm that is its real cause, if there is one. A key that is too
/// short, for one, shows as a wrong signature.
pub fn blame_algorithm(
    error: rustls::Error,
    leaf: &CertificateDer,
    intermediates: &[CertificateDer],
    trusted: &[CertificateDer],
) -> rustls::Error {
    if let rustls::Error::InvalidCertificate(
        CertificateError::Expired | CertificateError::ExpiredContext { .. },
    ) = error
    {
        return error;
    }
    let sent: Vec<_> = [leaf].into_iter().chain(intermediates).flat_map(|der| x509::parse(der)).collect();
    let is_issuer = |ca: &X509Certificate| sent.iter().any(|one| one.issuer() == ca.subject());
    let issuers: Vec<_> = trusted.iter().flat_map(|der| x509::parse(der)).filter(is_issuer).collect();
    let found = sent.iter().chain(&issuers).find_map(|certificate| {
        let problem = unsupported_algorithm(certificate)?;
        let subject = certificate.subject().to_string().chars().take(MAX_SUBJECT_CHARS).collect();
        Some(Unsupported { subject, problem })
    });
    found.map_or(error, |found| CertificateError::Other(OtherError(Arc::new(found))).into())
}

/// What keeps a certificate from being verified, and the fix. It follows the certificate's name.
pub fn unsupported_algorithm(certificate: &X509Certificate) -> Option<String> {
    if let Some(kind) = unsupported_key(certificate) {
        return Some(format!("has {kind}, and needs {SUPPORTED_KEYS}"));
    }
    // The signature of a root is never checked.
    if certificate.subject() == certificate.issuer() {
        return None;
    }
    let algorithm = x509::fields(certificate.as_raw()).nth(1)?.data;
    if crypto().signature_verification_algorithms.all.iter().any(|one| *one.signature_alg_id() == *algorithm)
    {
        return None;
    }
    let (name, option) = match certificate.signature_algorithm.algorithm.to_id_string().as_str() {
        "1.2.840.113549.1.1.4" => ("MD5", "-sha256"),
        "1.2.840.113549.1.1.5" | "1.2.840.10045.4.1" => ("SHA-1", "-sha256"),
        "1.2.840.113549.1.1.14" | "1.2.840.10045.4.3.1" => ("SHA-224", "-sha256"),
        "1.2.840.113549.1.1.10" => {
            ("RSA-PSS with an unusual hash or salt length", "-sha256 -sigopt rsa_pss_saltlen:digest")
        }
        _ => ("an algorithm that is not supported", "-sha256"),
    };
    Some(format!("is signed with {name}, and must be signed again, with OpenSSL's {option}"))
}

/// Describes a certificate's key, if it is of a kind that cannot be used.
pub fn unsupported_key(certificate: &X509Certificate) -> Option<String> {
    let key = certificate.public_key();
    let curve = key.algorithm.parameters.as_ref().filter(|parameters| parameters.tag() == Tag::Oid);
    let curve = curve.and_then(|curve| curve.as_oid().ok()).map(|oid| oid.to_id_string());
    Some(match (key.algorithm.algorithm.to_id_string().as_str(), key.parsed()) {
        (_, Ok(PublicKey::RSA(rsa))) if (2048..=8192).contains(&rsa.key_size()) => return None,
        (_, Ok(PublicKey::RSA(rsa))) => format!("an RSA key of {} bits", rsa.key_size()),
        (_, Ok(PublicKey::EC(_))) => match curve.as_deref() {
            // P-256, P-384 and P-521.
            Some("1.2.840.10045.3.1.7" | "1.3.132.0.34" | "1.3.132.0.35") => return None,
            Some("1.2.840.10045.3.1.1") => "a key on the curve P-192".into(),
            Some("1.3.132.0.33") => "a key on the curve P-224".into(),
            Some("1.3.132.0.10") => "a key on the curve secp256k1".into(),
            Some(oid) if oid.starts_with("1.3.36.3.3.2.8.") => "a key on a Brainpool curve".into(),
            Some(oid) => format!("a key on the curve {oid}"),
            None => "a key with explicit curve parameters".into(),
        },
        (_, Ok(PublicKey::DSA(_))) => "a DSA key".into(),
        // Ed25519.
        ("1.3.101.112", _) => return None,
        ("1.3.101.113", _) => "an Ed448 key".into(),
        ("1.2.840.113549.1.1.10", _) => "a key that is restricted to RSA-PSS".into(),
        (oid, _) => format!("a key of the algorithm {oid}"),
    })
}
