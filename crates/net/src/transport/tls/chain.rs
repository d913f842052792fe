//! Path validation (RFC 5280, section 6) for the certificates that OpenSSL accepts and `webpki` does not:
//! those of X.509 version 1, those marked as a CA, and those that are themselves trusted.
//!
//! Name constraints and policies are not implemented, so a chain that depends on them is refused.

use rustls::CertificateError;
use rustls::pki_types::{CertificateDer, UnixTime};
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::ParsedExtension;
use x509_parser::oid_registry::OID_X509_EXT_NAME_CONSTRAINTS;
use x509_parser::x509::X509Version;

use super::{crypto, x509};

/// These two are `webpki`'s limits. They bound the work that a stranger's chain can cause.
const MAX_INTERMEDIATES: u32 = 6;
const MAX_SIGNATURE_CHECKS: u32 = 100;

type Result<T = ()> = std::result::Result<T, CertificateError>;

/// The end of a connection that a certificate is presented by.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Client,
    Server,
}

/// Whether a certificate is of a kind that `webpki` never accepts as a leaf.
pub fn is_unknown_to_webpki(leaf: &X509Certificate, trusted: &[CertificateDer]) -> bool {
    leaf.version() == X509Version::V1 || leaf.is_ca() || is_among(leaf, trusted)
}

pub fn verify(
    leaf: &X509Certificate,
    intermediates: &[CertificateDer],
    trusted: &[CertificateDer],
    purpose: Purpose,
    now: UnixTime,
) -> Result {
    check_dates(leaf, now)?;
    check_extensions(leaf, Place::Leaf, purpose)?;
    if is_among(leaf, trusted) {
        return Ok(());
    }
    let intermediates: &Vec<_> = &intermediates.iter().flat_map(|der| x509::parse(der)).collect();
    let trusted: &Vec<_> = &trusted.iter().flat_map(|der| x509::parse(der)).collect();
    Search { intermediates, trusted, purpose, now, checks_left: MAX_SIGNATURE_CHECKS }.find_path(leaf, 0)
}

fn is_among(certificate: &X509Certificate, others: &[CertificateDer]) -> bool {
    others.iter().any(|other| **other == *certificate.as_raw())
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Leaf,
    Intermediate,
    Trusted,
}

struct Search<'a> {
    intermediates: &'a [X509Certificate<'a>],
    trusted: &'a [X509Certificate<'a>],
    purpose: Purpose,
    now: UnixTime,
    checks_left: u32,
}

impl Search<'_> {
    /// Looks for a path from `certificate` to a trusted CA. `depth` is the number of intermediates so far.
    fn find_path(&mut self, certificate: &X509Certificate, depth: u32) -> Result {
        let trusted = self.trusted.iter().map(|issuer| (issuer, Place::Trusted));
        let intermediates = self.intermediates.iter().map(|issuer| (issuer, Place::Intermediate));
        let mut first_error = None;
        for (issuer, place) in trusted.chain(intermediates.filter(|_| depth < MAX_INTERMEDIATES)) {
            if issuer.subject().as_raw() != certificate.issuer().as_raw()
                || issuer.as_raw() == certificate.as_raw()
            {
                continue;
            }
            let Some(checks_left) = self.checks_left.checked_sub(1) else { break };
            self.checks_left = checks_left;
            match self.try_issuer(certificate, issuer, place, depth) {
                Ok(()) => return Ok(()),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or(CertificateError::UnknownIssuer))
    }

    fn try_issuer(
        &mut self,
        certificate: &X509Certificate,
        issuer: &X509Certificate,
        place: Place,
        depth: u32,
    ) -> Result {
        check_signature(certificate, issuer)?;
        check_is_ca(issuer, place, depth)?;
        check_dates(issuer, self.now)?;
        check_extensions(issuer, place, self.purpose)?;
        if place == Place::Trusted { Ok(()) } else { self.find_path(issuer, depth + 1) }
    }
}

fn check_signature(certificate: &X509Certificate, issuer: &X509Certificate) -> Result {
    if certificate.signature_algorithm != certificate.tbs_certificate.signature {
        return Err(CertificateError::BadEncoding);
    }
    let algorithm = x509::fields(certificate.as_raw()).nth(1).ok_or(CertificateError::BadEncoding)?.data;
    let supported = crypto().signature_verification_algorithms.all;
    let mut candidates = supported.iter().filter(|one| *one.signature_alg_id() == *algorithm).peekable();
    if candidates.peek().is_none() {
        return Err(CertificateError::UnsupportedSignatureAlgorithmContext {
            signature_algorithm_id: algorithm.into(),
            supported_algorithms: supported.iter().map(|one| one.signature_alg_id()).collect(),
        });
    }
    let signed = certificate.tbs_certificate.as_ref();
    match x509::is_signed_by(issuer.public_key(), candidates, signed, &certificate.signature_value.data) {
        Some(true) => Ok(()),
        _ => Err(CertificateError::BadSignature),
    }
}

/// Whether a trusted certificate may sign others. An old root does not say that it is a CA, but is its own issuer.
pub fn may_be_trusted_ca(certificate: &X509Certificate) -> bool {
    match certificate.basic_constraints() {
        Ok(Some(constraints)) => constraints.value.ca,
        Ok(None) => certificate.subject().as_raw() == certificate.issuer().as_raw(),
        Err(_) => false,
    }
}

/// `depth` is the number of intermediates between this issuer and the leaf.
fn check_is_ca(issuer: &X509Certificate, place: Place, depth: u32) -> Result {
    let is_ca = match place {
        Place::Trusted => may_be_trusted_ca(issuer),
        _ => issuer.version() == X509Version::V3 && issuer.is_ca(),
    };
    let constraints = issuer.basic_constraints().map_err(|_| CertificateError::BadEncoding)?;
    let max_depth = constraints.and_then(|constraints| constraints.value.path_len_constraint);
    if is_ca && max_depth.is_none_or(|max| depth <= max) {
        Ok(())
    } else {
        Err(CertificateError::UnknownIssuer)
    }
}

fn check_dates(certificate: &X509Certificate, time: UnixTime) -> Result {
    let not_before = x509::unix_time(certificate.validity().not_before);
    let not_after = x509::unix_time(certificate.validity().not_after);
    if time > not_after {
        Err(CertificateError::ExpiredContext { time, not_after })
    } else if time < not_before {
        Err(CertificateError::NotValidYetContext { time, not_before })
    } else {
        Ok(())
    }
}

fn check_extensions(certificate: &X509Certificate, place: Place, purpose: Purpose) -> Result {
    // This fails if an extension appears twice.
    certificate.extensions_map().map_err(|_| CertificateError::BadEncoding)?;
    for extension in certificate.extensions() {
        let is_allowed = match extension.parsed_extension() {
            _ if extension.oid == OID_X509_EXT_NAME_CONSTRAINTS => {
                return Err(CertificateError::UnhandledCriticalExtension);
            }
            ParsedExtension::KeyUsage(usage) if place == Place::Leaf => usage.digital_signature(),
            ParsedExtension::KeyUsage(usage) => usage.key_cert_sign(),
            ParsedExtension::ExtendedKeyUsage(usage) => match purpose {
                Purpose::Client => usage.client_auth,
                Purpose::Server => usage.server_auth,
            },
            ParsedExtension::NSCertType(kind) if place == Place::Leaf => match purpose {
                Purpose::Client => kind.ssl_client(),
                Purpose::Server => kind.ssl_server(),
            },
            ParsedExtension::BasicConstraints(_) | ParsedExtension::SubjectAlternativeName(_) => true,
            ParsedExtension::ParseError { .. } => return Err(CertificateError::BadEncoding),
            _ if extension.critical => return Err(CertificateError::UnhandledCriticalExtension),
            _ => true,
        };
        if !is_allowed {
            return Err(CertificateError::InvalidPurpose);
        }
    }
    Ok(())
}
