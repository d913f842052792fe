//! Admitting any certificate from a broker's CA.

use rustls::pki_types::CertificateDer;
use weirmq_engine::RejectionCause;
use weirmq_net::{Device, DeviceCas, DeviceRefusal, SubjectField};

use super::{Admitted, Rejected, invalid_pem, is_usable_name};
use crate::error::{Error, Result};
use crate::rows::AuthenticatorSettings;
use crate::timestamp::Timestamp;

/// Each login looks at all of them.
const MAX_CAS: usize = 64;

pub(crate) struct X509 {
    cas: DeviceCas,
    field: SubjectField,
}

impl X509 {
    pub(super) fn new(settings: &AuthenticatorSettings) -> Result<Self> {
        let ca =
            settings.ca.as_ref().ok_or_else(|| Error::invalid("ca", "give the CA's certificate, in PEM"))?;
        let mut cas = DeviceCas::parse(ca.as_bytes()).map_err(invalid_pem("ca"))?;
        if cas.certificates().len() > MAX_CAS {
            return Err(Error::invalid("ca", format_args!("give at most {MAX_CAS} certificates")));
        }
        if let Some(crl) = &settings.crl {
            cas = cas.with_crl(crl.as_bytes()).map_err(invalid_pem("crl"))?;
        }
        Ok(Self { cas, field: settings.subject.unwrap_or_default() })
    }

    pub(super) fn cas(&self) -> &DeviceCas {
        &self.cas
    }

    /// It checks several signatures, so it must not run on a worker.
    pub fn verify(&self, chain: &[CertificateDer]) -> Result<Admitted, Rejected> {
        let Device { name, ids, not_after } =
            self.cas.verify(chain, self.field).map_err(|refusal| match refusal {
                DeviceRefusal::UnknownCa(detail) => Rejected(RejectionCause::UnknownCa, detail),
                DeviceRefusal::Invalid(detail) => Rejected(RejectionCause::InvalidCertificate, detail),
                DeviceRefusal::Revoked(detail) => Rejected(RejectionCause::CertificateRevoked, detail),
            })?;
        if !is_usable_name(&name) {
            let detail = "its name is empty, is over 256 bytes or has a control character";
            return Err(Rejected(RejectionCause::InvalidCertificate, detail.into()));
        }
        let lifetime = (not_after - Timestamp::now().0).try_into().unwrap_or_default();
        Ok(Admitted { name, rules: None, certificates: ids, lifetime: Some(lifetime) })
    }
}
