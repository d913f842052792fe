//! A broker's own CAs, against which a client's certificate is verified after its CONNECT has chosen that broker.

use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::{CertificateError, Error};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;
use weirmq_engine::CertificateId;
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::GeneralName;

use super::diagnosis::unsupported_key;
use super::revocation::id_of;
use super::{ClientCas, PemError, Revocations, describe_certificate_error, parse_certificates, x509};

/// No path has more, so a longer chain is a mistake or an attack.
const MAX_CHAIN_LENGTH: usize = 10;

pub struct DeviceCas {
    cas: ClientCas,
    revocations: Revocations,
}

/// The part of a certificate that names its device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SubjectField {
    /// The common name. Of several, the last.
    #[default]
    Cn,
    /// The first DNS name among the subject alternative names, or else the first URI or e-mail address.
    San,
}

/// A certificate that has been accepted.
pub struct Device {
    pub name: String,
    /// Its own id and those of its CAs.
    pub ids: Box<[CertificateId]>,
    pub not_after: OffsetDateTime,
}

/// Each has a phrase for the operator.
pub enum DeviceRefusal {
    UnknownCa(String),
    Invalid(String),
    Revoked(String),
}

impl DeviceCas {
    /// Reads the CAs in PEM text.
    pub fn parse(text: &[u8]) -> Result<Self, PemError> {
        let cas = ClientCas::new(parse_certificates(text)?)
            .map_err(|error| PemError::Damaged(format!("a certificate in it cannot be a CA: {error}")))?;
        Ok(Self { cas, revocations: Revocations::default() })
    }

    /// Adds the CRLs in PEM text.
    pub fn with_crl(self, text: &[u8]) -> Result<Self, PemError> {
        Ok(Self { revocations: Revocations::parse(text, self.certificates())?, ..self })
    }

    pub fn certificates(&self) -> &[CertificateDer<'static>] {
        self.cas.certificates()
    }

    pub fn revocations(&self) -> &Revocations {
        &self.revocations
    }

    /// `chain` is a [`super::TlsPeer::chain`].
    pub fn verify(&self, chain: &[CertificateDer], field: SubjectField) -> Result<Device, DeviceRefusal> {
        let invalid = |text: &str| DeviceRefusal::Invalid(text.into());
        let (leaf_der, intermediates) = chain.split_first().ok_or_else(|| invalid("there is none"))?;
        let leaf = x509::parse(leaf_der).map_err(|_| invalid("it is not an X.509 certificate"))?;
        if chain.len() > MAX_CHAIN_LENGTH {
            return Err(DeviceRefusal::Invalid(format!(
                "its chain has over {MAX_CHAIN_LENGTH} certificates"
            )));
        }
        // The handshake has gone on without proof that the client has such a key.
        if let Some(kind) = unsupported_key(&leaf) {
            return Err(DeviceRefusal::Invalid(format!("it has {kind}")));
        }
        self.cas.verify(leaf_der, intermediates, UnixTime::now()).map_err(|error| match error {
            Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
                DeviceRefusal::UnknownCa(format!("its issuer is {:?}", leaf.issuer().to_string()))
            }
            Error::InvalidCertificate(error) => DeviceRefusal::Invalid(describe_certificate_error(&error)),
            error => DeviceRefusal::Invalid(error.to_string()),
        })?;
        let issuers =
            Vec::from_iter(intermediates.iter().chain(self.certificates()).flat_map(|der| x509::parse(der)));
        let path = with_issuers(&leaf, &issuers);
        if let Some(revoked) = path.iter().find(|one| self.revocations.ids.contains(&id_of(one))) {
            let (subject, serial) = (revoked.subject().to_string(), revoked.raw_serial_as_string());
            return Err(DeviceRefusal::Revoked(format!(
                "the CRL lists {subject:?}, with the serial number {serial}"
            )));
        }
        let name = name_in(&leaf, field).ok_or_else(|| match field {
            SubjectField::Cn => invalid("it has no common name"),
            SubjectField::San => invalid("it has no DNS name, URI or e-mail address as an alternative name"),
        })?;
        Ok(Device {
            name: name.into(),
            ids: path.into_iter().map(id_of).collect(),
            not_after: leaf.validity().not_after.to_datetime(),
        })
    }
}

/// The leaf, and every certificate that by its name may be on a path from that.
fn with_issuers<'a>(
    leaf: &'a X509Certificate<'a>,
    others: &'a [X509Certificate<'a>],
) -> Vec<&'a X509Certificate<'a>> {
    let mut path = vec![leaf];
    let mut others = Vec::from_iter(others);
    let mut next = 0;
    while let Some(&certificate) = path.get(next) {
        path.extend(others.extract_if(.., |other| other.subject().as_raw() == certificate.issuer().as_raw()));
        next += 1;
    }
    path
}

fn name_in<'a>(certificate: &'a X509Certificate, field: SubjectField) -> Option<&'a str> {
    if field == SubjectField::Cn {
        return certificate.subject().iter_common_name().last()?.as_str().ok();
    }
    let names = &certificate.subject_alternative_name().ok()??.value.general_names;
    let ranked = names.iter().filter_map(|name| match name {
        GeneralName::DNSName(text) => Some((0, *text)),
        GeneralName::URI(text) | GeneralName::RFC822Name(text) => Some((1, *text)),
        _ => None,
    });
    ranked.min_by_key(|(rank, _)| *rank).map(|(_, text)| text)
}
