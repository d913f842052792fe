//! When certificates expire, and what the operator is told about it.

use std::path::PathBuf;

use time::{Duration, OffsetDateTime};

use super::diagnosis::unsupported_algorithm;
use super::x509;

/// A certificate is expiring for this long before its end, or for the last third of a shorter life.
const WARNING_PERIOD: Duration = Duration::days(30);

/// Whom a certificate is for, and from when until when.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Validity {
    pub subject: String,
    pub issuer: String,
    /// An algorithm with which it is never accepted, and the fix. It follows the subject in a sentence.
    pub unsupported: Option<String>,
    pub not_before: OffsetDateTime,
    pub not_after: OffsetDateTime,
}

impl Validity {
    /// `None` if this is not an X.509 certificate in DER.
    pub fn of(der: &[u8]) -> Option<Self> {
        let certificate = x509::parse(der).ok()?;
        let validity = certificate.validity();
        Some(Self {
            subject: certificate.subject().to_string(),
            issuer: certificate.issuer().to_string(),
            unsupported: unsupported_algorithm(&certificate),
            not_before: OffsetDateTime::from_unix_timestamp(validity.not_before.timestamp()).ok()?,
            not_after: OffsetDateTime::from_unix_timestamp(validity.not_after.timestamp()).ok()?,
        })
    }

    pub fn is_expired(&self, now: OffsetDateTime) -> bool {
        now > self.not_after
    }

    /// It says "expired on ...", or the like. `None` if the certificate is valid, and not near its end.
    pub fn problem(&self, now: OffsetDateTime) -> Option<String> {
        let (what, at) = if self.is_expired(now) {
            ("expired on", self.not_after)
        } else if now < self.not_before {
            ("is not valid until", self.not_before)
        } else if self.not_after - now < WARNING_PERIOD.min((self.not_after - self.not_before) / 3) {
            ("expires on", self.not_after)
        } else {
            return None;
        };
        Some(format!("{what} {} at {:02}:{:02} UTC", at.date(), at.hour(), at.minute()))
    }
}

/// A certificate that the server has loaded from a file, or has got by ACME.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CertificateInUse {
    pub role: CertificateRole,
    /// For [`CertificateRole::Acme`], the type of its key.
    pub file: PathBuf,
    pub validity: Validity,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CertificateRole {
    /// Part of a chain that a listener presents.
    Server,
    ClientCa,
    OwnCa,
    /// One that a listener presents, and that the server renews itself.
    Acme,
}

impl CertificateRole {
    /// As the API and the metrics write it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Server => "server",
            Self::ClientCa => "client_ca",
            Self::OwnCa => "own_ca",
            Self::Acme => "acme",
        }
    }
}

impl CertificateInUse {
    /// What is wrong with its dates or algorithms, and the fix.
    pub fn warning(&self, now: OffsetDateTime) -> Option<String> {
        let (what, fix) = match self.role {
            CertificateRole::Server => {
                ("server certificate", "Renew it: clients refuse one that is out of date")
            }
            CertificateRole::ClientCa => ("client CA", "Renew it, and reload the server"),
            CertificateRole::OwnCa => ("server's own CA", "Renew it, or delete its folder to get a new one"),
            // It is renewed when the warning would begin, and a renewal that fails has its own.
            CertificateRole::Acme if !self.validity.is_expired(now) => return None,
            CertificateRole::Acme => ("automatic certificate", "Its renewal has failed; see the log"),
        };
        let name = match self.role {
            CertificateRole::Acme => format!("the {what} for {}", self.file.display()),
            _ => format!("the {what} {:?} in {}", self.validity.subject, self.file.display()),
        };
        let Some(problem) = self.validity.problem(now) else {
            return self.validity.unsupported.as_ref().map(|problem| format!("{name} {problem}"));
        };
        let fix = if now < self.validity.not_before { "Check this machine's clock" } else { fix };
        Some(format!("{name} {problem}. {fix}"))
    }
}
