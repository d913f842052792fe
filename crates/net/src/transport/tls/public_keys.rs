//! Reading the public keys that verify tokens.

use x509_parser::asn1_rs::FromDer;
use x509_parser::public_key::{self, RSAPublicKey};
use x509_parser::x509::SubjectPublicKeyInfo;

use super::pem_files::{CERTIFICATE_LABELS, blocks, certificate};
use super::{PemError, x509};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyKind {
    Rsa,
    P256,
    P384,
    Ed25519,
}

pub struct PublicKey {
    pub kind: KeyKind,
    /// For RSA, a PKCS#1 structure. Otherwise the point.
    pub bytes: Vec<u8>,
}

/// Every public key in PEM text, also those of certificates; at least one.
pub fn parse_public_keys(text: &[u8]) -> Result<Vec<PublicKey>, PemError> {
    let damaged = || PemError::Damaged("a public key in it cannot be read".into());
    let mut keys = Vec::new();
    for block in blocks(text)? {
        keys.push(match block.tag() {
            "PUBLIC KEY" => {
                from_info(&SubjectPublicKeyInfo::from_der(block.contents()).map_err(|_| damaged())?.1)?
            }
            "RSA PUBLIC KEY" => {
                let (_, key) = RSAPublicKey::from_der(block.contents()).map_err(|_| damaged())?;
                PublicKey { kind: rsa_kind(&key)?, bytes: block.contents().into() }
            }
            label if CERTIFICATE_LABELS.contains(&label) => {
                from_info(x509::parse(&certificate(&block)?).map_err(|_| damaged())?.public_key())?
            }
            _ => continue,
        });
    }
    if keys.is_empty() { Err(PemError::NoPublicKey) } else { Ok(keys) }
}

fn from_info(info: &SubjectPublicKeyInfo) -> Result<PublicKey, PemError> {
    let curve = info.algorithm.parameters.as_ref().and_then(|parameters| parameters.as_oid().ok());
    let curve = curve.map(|oid| oid.to_id_string());
    let kind = match (info.parsed(), curve.as_deref()) {
        (Ok(public_key::PublicKey::RSA(key)), _) => rsa_kind(&key)?,
        (Ok(public_key::PublicKey::EC(_)), Some("1.2.840.10045.3.1.7")) => KeyKind::P256,
        (Ok(public_key::PublicKey::EC(_)), Some("1.3.132.0.34")) => KeyKind::P384,
        _ if info.algorithm.algorithm.to_id_string() == "1.3.101.112" => KeyKind::Ed25519,
        _ => return Err(PemError::UnsupportedTokenKey),
    };
    Ok(PublicKey { kind, bytes: info.subject_public_key.data.to_vec() })
}

fn rsa_kind(key: &RSAPublicKey) -> Result<KeyKind, PemError> {
    if (2048..=8192).contains(&key.key_size()) {
        Ok(KeyKind::Rsa)
    } else {
        Err(PemError::UnsupportedTokenKey)
    }
}
