//! What a request may say of a credential, and what that comes to for the registry.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use weirmq_net::Validity;
use weirmq_registry::rows::{CredentialRow, RuleRow};
use weirmq_registry::{
    CredentialUpdate, DeviceCertificate, Digest, HashedPassword, NewPassword, Pin, Timestamp,
};

use crate::auth::caller::Caller;
use crate::http::extract::nullable;
use crate::http::problem::{ApiResult, Problem};

/// A whole credential. A new one gets what is left out of `username`, `password` and `client_id` generated. One that
/// is replaced keeps its client id unless another is given, and its password and certificate unless either is given.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = NewCredential)]
pub struct CredentialSpec {
    /// Outside the broker `default`, `@` and the broker's name are added.
    pub username: Option<String>,
    pub password: Option<String>,
    /// A client certificate in PEM that has not expired. With it, no password is generated.
    pub certificate: Option<String>,
    /// In place of `certificate`, as an export has it.
    pub certificate_sha256: Option<Digest>,
    pub client_id: Option<String>,
    /// Whether no other client id may be used. Unless stated, it is `true` if `client_id` is given or a rule uses `%c`.
    pub pinned: Option<bool>,
    /// Its rules come after those in `acl`.
    pub role: Option<String>,
    /// Without it or a role, everything in the broker is allowed. With only an empty list, nothing is.
    pub acl: Option<Vec<RuleRow>>,
    /// Lowers the plan's `max_in_flight`.
    pub max_in_flight: Option<u16>,
    pub expires_at: Option<Timestamp>,
    /// In seconds from now.
    pub expires_in: Option<u64>,
    /// Remove it when it expires. Otherwise it stays listed, and can be extended.
    pub temporary: Option<bool>,
    /// Let any other credential take over its sessions. That is for a tool that stands in for devices.
    pub yields_sessions: Option<bool>,
}

/// What is left out stays, and `null` takes something away. A new password or certificate disconnects its clients,
/// which keep their sessions.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CredentialChange {
    #[serde(default, deserialize_with = "nullable")]
    #[schema(value_type = Option<String>)]
    pub password: Option<Option<String>>,
    /// Replace the password with a generated one, which the answer has.
    generate_password: Option<bool>,
    /// In PEM.
    #[serde(default, deserialize_with = "nullable")]
    #[schema(value_type = Option<String>)]
    certificate: Option<Option<String>>,
    client_id: Option<String>,
    /// It becomes `true` if `client_id` is given, unless stated.
    pinned: Option<bool>,
    #[serde(default, deserialize_with = "nullable")]
    #[schema(value_type = Option<String>)]
    role: Option<Option<String>>,
    #[serde(default, deserialize_with = "nullable")]
    #[schema(value_type = Option<Vec<RuleRow>>)]
    acl: Option<Option<Vec<RuleRow>>>,
    #[serde(default, deserialize_with = "nullable")]
    #[schema(value_type = Option<u16>)]
    max_in_flight: Option<Option<u16>>,
    #[serde(default, deserialize_with = "nullable")]
    #[schema(value_type = Option<Timestamp>)]
    expires_at: Option<Option<Timestamp>>,
    /// In seconds from now.
    expires_in: Option<u64>,
}

impl CredentialSpec {
    /// `hashed` is the hash of its `password`, and `old` the credential that it replaces.
    pub fn into_update(
        self,
        hashed: Option<HashedPassword>,
        old: Option<&CredentialRow>,
        caller: &Caller,
    ) -> ApiResult<CredentialUpdate> {
        let certificate = match (&self.certificate, self.certificate_sha256) {
            (Some(_), Some(_)) => {
                return Err(Problem::invalid("certificate_sha256", "give either this or certificate"));
            }
            (Some(pem), None) => Some(read_certificate(pem, old)?),
            (None, Some(digest)) => Some(match old.filter(|old| old.certificate == Some(digest)) {
                Some(old) => DeviceCertificate { digest, expires_at: old.certificate_expires_at },
                None => DeviceCertificate { digest, expires_at: None },
            }),
            (None, None) => None,
        };
        let is_new_certificate = check_may_tie(certificate, old, caller)?;
        // An export has no passwords, so with the certificate that it names, the password stays too.
        let replaces_secrets = hashed.is_some() || self.certificate.is_some() || is_new_certificate;
        Ok(CredentialUpdate {
            password: replaces_secrets.then(|| hashed.map_or(NewPassword::None, NewPassword::Chosen)),
            certificate: replaces_secrets.then_some(certificate),
            pinned: Some(
                self.pinned
                    .or(self.client_id.is_some().then_some(true))
                    .map_or(Pin::IfRulesUseClientId, Pin::Stated),
            ),
            client_id: self.client_id,
            acl: Some(self.acl),
            role: Some(self.role),
            max_in_flight: Some(self.max_in_flight),
            expires_at: Some(self.expires_at),
            temporary: Some(self.temporary.unwrap_or_default()),
            yields_sessions: Some(self.yields_sessions.unwrap_or_default()),
            made_by: Some(caller.account().into()),
            is_imported: false,
        })
    }
}

impl CredentialChange {
    /// `hashed` is the hash of its `password`.
    pub fn into_update(
        self,
        hashed: Option<HashedPassword>,
        old: &CredentialRow,
        caller: &Caller,
    ) -> ApiResult<CredentialUpdate> {
        let password = match (self.password, self.generate_password) {
            (Some(_), Some(true)) => {
                return Err(Problem::invalid("generate_password", "give either this or password"));
            }
            (Some(_), _) => Some(hashed.map_or(NewPassword::None, NewPassword::Chosen)),
            (None, generates) => (generates == Some(true)).then_some(NewPassword::Generated),
        };
        let read = |pem: Option<String>| pem.map(|pem| read_certificate(&pem, Some(old))).transpose();
        let certificate = self.certificate.map(read).transpose()?;
        check_may_tie(certificate.flatten(), Some(old), caller)?;
        Ok(CredentialUpdate {
            password,
            certificate,
            pinned: self.pinned.or(self.client_id.is_some().then_some(true)).map(Pin::Stated),
            client_id: self.client_id,
            acl: self.acl,
            role: self.role,
            max_in_flight: self.max_in_flight,
            expires_at: Timestamp::expiry(self.expires_at.flatten(), self.expires_in)?
                .map(Some)
                .or(self.expires_at),
            ..Default::default()
        })
    }
}

/// A certificate is public, so an account could name another's device and draw it into its own broker. Gives whether
/// the credential would get a certificate that it does not have.
fn check_may_tie(
    certificate: Option<DeviceCertificate>,
    old: Option<&CredentialRow>,
    caller: &Caller,
) -> ApiResult<bool> {
    let is_new = certificate.is_some_and(|new| old.is_none_or(|old| old.certificate != Some(new.digest)));
    if is_new {
        caller.require_operator("tie a certificate to a credential; use an x509 authenticator")?;
    }
    Ok(is_new)
}

/// The SHA-256 and the expiry of the first certificate in PEM text.
fn read_certificate(pem: &str, old: Option<&CredentialRow>) -> ApiResult<DeviceCertificate> {
    let chain = weirmq_net::parse_certificates(pem.as_bytes())
        .map_err(|error| Problem::invalid("certificate", format_args!("the text {error}")))?;
    let validity =
        Validity::of(&chain[0]).ok_or_else(|| Problem::invalid("certificate", "its dates are invalid"))?;
    let now = Timestamp::now().0;
    let is_new = old.is_none_or(|old| old.certificate != Some(Digest::of(&chain[0])));
    if let Some(problem) = validity.problem(now).filter(|_| is_new && validity.is_expired(now)) {
        return Err(Problem::invalid("certificate", format_args!("it {problem}; give the device a new one")));
    }
    if let Some(problem) = &validity.unsupported {
        return Err(Problem::invalid("certificate", format_args!("it {problem}")));
    }
    let mut others = chain[1..].iter().filter_map(|der| Validity::of(der));
    if others.any(|other| other.issuer == validity.subject && other.subject != validity.subject) {
        return Err(Problem::invalid(
            "certificate",
            "the chain is in the wrong order; put the device's own certificate first",
        ));
    }
    Ok(DeviceCertificate { digest: Digest::of(&chain[0]), expires_at: Some(Timestamp(validity.not_after)) })
}
