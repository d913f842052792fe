//! Automatic certificates, by ACME (RFC 8555).
//!
//! One node orders them and writes them to the metadata store. Every node serves what is there.

mod order;
mod renewal;

use std::path::Path;

use anyhow::Result;
use rcgen::{CertificateParams, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::CertifiedKey;
use weirmq_net::{CertificateInUse, CertificateRole, ServerCertificate, Validity};
use weirmq_registry::rows::AcmeCertificate;

pub use self::renewal::keep_renewing;

/// What listeners present. Until the first certificate has been issued, that is one that no client trusts.
pub fn load(issued: &[AcmeCertificate]) -> Result<(ServerCertificate, Vec<CertificateInUse>)> {
    let mut identities = Vec::new();
    let mut in_use = Vec::new();
    for certificate in issued {
        let (identity, validity) = parse(certificate)?;
        identities.push(identity);
        let file = certificate.key_type.as_str().into();
        in_use.push(CertificateInUse { role: CertificateRole::Acme, file, validity });
    }
    if identities.is_empty() {
        identities.push(placeholder()?);
    }
    Ok((ServerCertificate::new(identities), in_use))
}

fn parse(certificate: &AcmeCertificate) -> Result<(CertifiedKey, Validity)> {
    let chain = weirmq_net::parse_certificates(certificate.chain.as_bytes())?;
    let validity = Validity::of(&chain[0]).ok_or_else(|| anyhow::anyhow!("its dates cannot be read"))?;
    let key = weirmq_net::parse_key(certificate.key.as_bytes())?;
    Ok((weirmq_net::identity(chain, key, Path::new("the CA's answer"), Path::new("the order"))?, validity))
}

/// Its name tells whoever looks at it why it is refused.
fn placeholder() -> Result<CertifiedKey> {
    let key = KeyPair::generate()?;
    let mut params = CertificateParams::default();
    params.distinguished_name.push(rcgen::DnType::CommonName, "WeirMQ is waiting for its certificate");
    let chain = vec![params.self_signed(&key)?.into()];
    Ok(CertifiedKey::from_der(
        chain,
        PrivateKeyDer::Pkcs8(key.serialize_der().into()),
        &weirmq_net::crypto(),
    )?)
}
