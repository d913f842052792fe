//! Certificate revocation lists.

use std::sync::Arc;

use aws_lc_rs::digest::{Context, SHA256};
use hashbrown::HashSet;
use rustls::pki_types::CertificateDer;
use time::OffsetDateTime;
use weirmq_engine::CertificateId;
use x509_parser::asn1_rs::FromDer;
use x509_parser::certificate::X509Certificate;
use x509_parser::revocation_list::CertificateRevocationList;
use x509_parser::x509::X509Name;

use super::pem_files::blocks;
use super::{PemError, crypto, x509};

/// The certificates on one or more CRLs.
#[derive(Clone, Default)]
pub struct Revocations {
    pub ids: Arc<HashSet<CertificateId>>,
    /// When the first of the lists is due to be replaced. It stays in force after that.
    pub next_update: Option<OffsetDateTime>,
}

impl Revocations {
    /// Reads every CRL in PEM text. One of `cas` must have signed each.
    pub(super) fn parse(text: &[u8], cas: &[CertificateDer]) -> Result<Self, PemError> {
        let mut blocks = blocks(text)?;
        blocks.retain(|block| block.tag() == "X509 CRL");
        if blocks.is_empty() {
            return Err(PemError::NoCrl);
        }
        let cas = Vec::from_iter(cas.iter().flat_map(|der| x509::parse(der)));
        let mut ids = HashSet::new();
        let mut next_updates = Vec::new();
        for block in &blocks {
            let (_, list) = CertificateRevocationList::from_der(block.contents())
                .map_err(|error| PemError::Damaged(format!("a CRL in it cannot be read: {error}")))?;
            let signer = cas.iter().find(|ca| has_signed(ca, &list, block.contents()));
            let signer = signer.ok_or_else(|| PemError::ForeignCrl(list.issuer().to_string()))?;
            ids.extend(
                list.iter_revoked_certificates().map(|entry| id(signer.subject(), entry.raw_serial())),
            );
            next_updates.extend(list.next_update().map(|time| time.to_datetime()));
        }
        Ok(Self { ids: Arc::new(ids), next_update: next_updates.into_iter().min() })
    }
}

pub(super) fn id_of(certificate: &X509Certificate) -> CertificateId {
    id(certificate.issuer(), certificate.raw_serial())
}

fn id(issuer: &X509Name, serial: &[u8]) -> CertificateId {
    let mut hash = Context::new(&SHA256);
    hash.update(issuer.as_raw());
    hash.update(serial);
    CertificateId(*hash.finish().as_ref().first_chunk().expect("SHA-256 gives 32 bytes"))
}

fn has_signed(ca: &X509Certificate, list: &CertificateRevocationList, der: &[u8]) -> bool {
    let Some(algorithm) = x509::fields(der).nth(1) else { return false };
    let supported = crypto().signature_verification_algorithms.all;
    let candidates = supported.iter().filter(|one| *one.signature_alg_id() == *algorithm.data);
    let (signed, signature) = (list.tbs_cert_list.as_ref(), &list.signature_value.data);
    ca.subject().to_string() == list.issuer().to_string()
        && x509::is_signed_by(ca.public_key(), candidates, signed, signature) == Some(true)
}
