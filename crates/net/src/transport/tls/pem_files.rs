//! Reading certificates and keys from PEM, and naming what a file holds instead when that fails.

use std::path::Path;

use pem::Pem;
use rustls::pki_types::pem::{PemObject, SectionKind};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_parser::asn1_rs::{Class, FromDer, Tag};
use x509_parser::certificate::X509Certificate;
use x509_parser::revocation_list::CertificateRevocationList;
use x509_parser::x509::SubjectPublicKeyInfo;

use super::{CertificateError, PemError, x509};

pub(super) const CERTIFICATE_LABELS: [&str; 3] = ["CERTIFICATE", "X509 CERTIFICATE", "TRUSTED CERTIFICATE"];

/// Every certificate in a PEM file; at least one.
pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, CertificateError> {
    read(path, parse_certificates)
}

/// The first private key in a PEM file.
pub fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>, CertificateError> {
    read(path, parse_key)
}

fn read<T>(path: &Path, parse: fn(&[u8]) -> Result<T, PemError>) -> Result<T, CertificateError> {
    let bytes = std::fs::read(path).map_err(|error| CertificateError::Unreadable(path.into(), error))?;
    parse(&bytes).map_err(|error| CertificateError::Content(path.into(), error))
}

/// PEM text in its plain form, without any private key that stands beside the other blocks.
pub fn public_pem(text: &[u8]) -> Result<String, PemError> {
    let (private, public): (Vec<_>, Vec<_>) =
        blocks(text)?.into_iter().partition(|block| block.tag().ends_with("PRIVATE KEY"));
    match (&public[..], &private[..]) {
        ([], []) => Err(PemError::NotPem),
        ([], _) => Err(PemError::OnlyPrivateKey),
        _ => Ok(pem::encode_many_config(
            &public,
            pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF),
        )),
    }
}

/// Every certificate in PEM text; at least one. None is skipped: one that is damaged is an error.
pub fn parse_certificates(text: &[u8]) -> Result<Vec<CertificateDer<'static>>, PemError> {
    let blocks = blocks(text)?;
    let has = |label_end| blocks.iter().any(|block| block.tag().ends_with(label_end));
    if has("PKCS7") {
        return Err(PemError::Pkcs7);
    }
    let certificates = blocks.iter().filter(|block| CERTIFICATE_LABELS.contains(&block.tag()));
    let certificates: Vec<_> = certificates.map(certificate).collect::<Result<_, _>>()?;
    if !certificates.is_empty() {
        return Ok(certificates);
    }
    Err(PemError::NoCertificate(if has("REQUEST") {
        ", but a certificate signing request (CSR). Give the certificate that the CA made from it"
    } else if has("PRIVATE KEY") {
        ", but a private key. Check that the certificate and the key are not swapped"
    } else if has("PUBLIC KEY") {
        ", but a public key. Give the certificate"
    } else {
        ". Give PEM text with BEGIN CERTIFICATE in it"
    }))
}

pub(super) fn certificate(block: &Pem) -> Result<CertificateDer<'static>, PemError> {
    let (trust_settings, certificate) = X509Certificate::from_der(block.contents())
        .map_err(|error| PemError::Damaged(format!("a certificate in it is not X.509: {error}")))?;
    // OpenSSL appends its trust settings to a TRUSTED CERTIFICATE. Their field [0] lists the rejected uses.
    if x509::fields(trust_settings)
        .any(|field| field.class() == Class::ContextSpecific && field.tag() == Tag(0))
    {
        return Err(PemError::Rejected);
    }
    Ok(certificate.as_raw().to_vec().into())
}

/// The first private key in PEM text.
pub fn parse_key(text: &[u8]) -> Result<PrivateKeyDer<'static>, PemError> {
    let blocks = blocks(text)?;
    let mut unencrypted = blocks.iter().filter(|block| block.headers().get("DEK-Info").is_none());
    let key = unencrypted.find_map(|block| {
        let der = block.contents().to_vec();
        match block.tag() {
            "PRIVATE KEY" => Some(PrivateKeyDer::Pkcs8(der.into())),
            "RSA PRIVATE KEY" => Some(PrivateKeyDer::Pkcs1(der.into())),
            "EC PRIVATE KEY" => Some(PrivateKeyDer::Sec1(der.into())),
            _ => None,
        }
    });
    let has = |label_end| blocks.iter().any(|block| block.tag().ends_with(label_end));
    key.ok_or_else(|| {
        if count(text, b"ENCRYPTED") > 0 {
            return PemError::Encrypted;
        }
        PemError::NoKey(if has("OPENSSH PRIVATE KEY") {
            " for TLS, but an OpenSSH key. Convert a copy with `ssh-keygen -p -m PKCS8 -f FILE`"
        } else if has("DSA PRIVATE KEY") {
            " that is supported, but a DSA key. Use an RSA or ECDSA key"
        } else if has("PUBLIC KEY") {
            ", but a public key. Give the private one"
        } else if has("REQUEST") {
            ", but a certificate signing request (CSR). Give the key with which that was made"
        } else if has("CERTIFICATE") {
            ", but a certificate. Check that the certificate and the key are not swapped"
        } else {
            ". Give a PEM file with a PKCS#1, SEC1 or PKCS#8 key"
        })
    })
}

/// All the blocks of PEM text, whatever stands around them.
pub(super) fn blocks(text: &[u8]) -> Result<Vec<Pem>, PemError> {
    let blocks = match pem::parse_many(text) {
        Ok(blocks) => blocks,
        Err(pem::PemError::InvalidHeader(_)) => blocks_with_blank_lines(text),
        Err(_) if count(text, b"Proc-Type: 4,ENCRYPTED") > 0 => return Err(PemError::Encrypted),
        Err(error) => return Err(PemError::Damaged(error.to_string())),
    };
    // The readers pass over a block that lacks its first or last line.
    let expected = count(text, b"--BEGIN").max(count(text, b"--END"));
    if blocks.len() < expected {
        return Err(PemError::Damaged(format!("{} of its {expected} PEM blocks can be read", blocks.len())));
    }
    // So they do over a part that was appended in another encoding.
    if count(text, b"-\0B\0E\0G\0I\0N\0") > 0 {
        return Err(PemError::Utf16);
    }
    match other_format(text) {
        Some(error) if blocks.is_empty() => Err(error),
        _ => Ok(blocks),
    }
}

/// The `pem` crate takes a blank line within a block for the end of its headers. The reader of `rustls` skips it.
fn blocks_with_blank_lines(text: &[u8]) -> Vec<Pem> {
    let sections = <(SectionKind, Vec<u8>)>::pem_slice_iter(text).map_while(Result::ok);
    let blocks = sections.map(|(kind, der)| {
        let label = match kind {
            SectionKind::Certificate => "CERTIFICATE",
            SectionKind::Crl => "X509 CRL",
            SectionKind::PublicKey => "PUBLIC KEY",
            SectionKind::PrivateKey => "PRIVATE KEY",
            SectionKind::RsaPrivateKey => "RSA PRIVATE KEY",
            SectionKind::EcPrivateKey => "EC PRIVATE KEY",
            _ => "OTHER",
        };
        Pem::new(label, der)
    });
    blocks.collect()
}

fn other_format(bytes: &[u8]) -> Option<PemError> {
    if bytes.trim_ascii().is_empty() {
        return Some(PemError::Empty);
    }
    let first = x509::fields(bytes).next().filter(|_| bytes[0] == 0x30)?;
    Some(match (first.tag(), first.data) {
        (Tag::Integer, [3]) => PemError::Pkcs12,
        (Tag::Integer, _) => PemError::Der("pkey"),
        (Tag::Oid, _) => PemError::Der("pkcs7 -print_certs"),
        _ if x509::parse(bytes).is_ok() => PemError::Der("x509"),
        _ if CertificateRevocationList::from_der(bytes).is_ok() => PemError::Der("crl"),
        _ if SubjectPublicKeyInfo::from_der(bytes).is_ok() => PemError::Der("pkey -pubin"),
        _ => return None,
    })
}

fn count(text: &[u8], part: &[u8]) -> usize {
    text.windows(part.len()).filter(|window| *window == part).count()
}
