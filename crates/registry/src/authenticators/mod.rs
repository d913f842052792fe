//! Authenticators: they admit clients that have no record of their own, by certificate, by token or by a hook.

mod acl;
mod hook;
mod jwks;
mod jwt;
mod keys;
mod x509;

use std::sync::Arc;
use std::time::Duration;

use http::Uri;
use serde_json::Value;
use weirmq_engine::{
    CertificateId, Login, Principal, Rejection, RejectionCause, RuleList, Subject, SubjectPermissions,
};
use weirmq_net::{DeviceCas, PemError};
use weirmq_outbound::{ClientTls, HttpClient, Reach, parse_web_url};

pub(crate) use self::hook::{Hook, HookRequest};
pub(crate) use self::jwks::Jwks;
pub(crate) use self::jwt::{Jwt, KeyRefresh, TokenOutcome, issuer_of};
pub(crate) use self::x509::X509;
use crate::error::{Error, Result};
use crate::names::MAX_USERNAME_BYTES;
use crate::rows::{AuthenticatorRow, AuthenticatorSettings, AuthenticatorType};

/// The longest token, also as the password for a hook.
pub(crate) const MAX_TOKEN_BYTES: usize = 16 << 10;

/// An authenticator's row, and what has been made from it.
pub struct Authenticator {
    row: AuthenticatorRow,
    method: Method,
}

#[derive(Clone)]
pub(crate) enum Method {
    X509(Arc<X509>),
    Jwt(Arc<Jwt>),
    Http(Arc<Hook>),
}

/// What an authenticator has learnt of a client that it admits.
pub(crate) struct Admitted {
    name: String,
    rules: Option<RuleList>,
    certificates: Box<[CertificateId]>,
    lifetime: Option<Duration>,
}

/// Why it does not admit one, with a phrase for the operator.
pub(crate) struct Rejected(pub RejectionCause, pub String);

impl Authenticator {
    /// Fails if the settings are not usable. `old` is the authenticator that it replaces, whose cached keys and
    /// connections are kept if they still apply.
    pub(crate) fn new(row: AuthenticatorRow, old: Option<&Self>) -> Result<Self> {
        check_members(&row.settings)?;
        let same = old.filter(|old| (old.row.id, old.row.generation) == (row.id, row.generation));
        let method = match (row.settings.kind, same) {
            (AuthenticatorType::X509, _) => Method::X509(Arc::new(X509::new(&row.settings)?)),
            (_, Some(same)) => same.method.clone(),
            (AuthenticatorType::Jwt, None) => Method::Jwt(Arc::new(Jwt::new(&row)?)),
            (AuthenticatorType::Http, None) => Method::Http(Arc::new(Hook::new(&row)?)),
        };
        Ok(Self { row, method })
    }

    pub fn row(&self) -> &AuthenticatorRow {
        &self.row
    }

    pub(crate) fn method(&self) -> &Method {
        &self.method
    }

    /// Only an x509 authenticator has them.
    pub fn cas(&self) -> Option<&DeviceCas> {
        if let Method::X509(x509) = &self.method { Some(x509.cas()) } else { None }
    }

    /// Why this node's last request to its URL failed, if it did.
    pub fn last_failure(&self) -> Option<String> {
        match &self.method {
            Method::X509(_) => None,
            Method::Jwt(jwt) => jwt.jwks()?.last_failure(),
            Method::Http(hook) => hook.last_failure(),
        }
    }

    pub(crate) fn permissions(&self) -> SubjectPermissions {
        let subject_roles = self.row.settings.subject_roles.iter().flatten();
        SubjectPermissions {
            subject_roles: subject_roles
                .map(|(name, role)| (name.as_str().into(), role.as_str().into()))
                .collect(),
            role: self.row.settings.role.as_deref().map(Arc::from),
            is_pinned: self.is_pinned(),
            generation: self.row.generation,
            revoked: self.cas().map(|cas| Arc::clone(&cas.revocations().ids)).unwrap_or_default(),
        }
    }

    pub(crate) fn is_pinned(&self) -> bool {
        self.row.settings.pinned == Some(true)
    }

    /// Puts the outcome of its method into the engine's terms.
    pub(crate) fn conclude(&self, outcome: Result<Admitted, Rejected>) -> Result<Login, Rejection> {
        let Admitted { name, rules, certificates, lifetime } = outcome.map_err(|why| self.rejection(why))?;
        let subject = Subject { authenticator: self.row.id, name: name.into(), rules, certificates };
        Ok(Login {
            principal: Principal::Subject(Arc::new(subject)),
            generation: self.row.generation,
            lifetime,
        })
    }

    pub(crate) fn rejection(&self, Rejected(cause, detail): Rejected) -> Rejection {
        Rejection { cause, authenticator: self.row.name.as_str().into(), detail: printable(&detail).into() }
    }
}

/// Refuses a member that is for another type.
fn check_members(settings: &AuthenticatorSettings) -> Result<()> {
    let (name, own): (_, &[&str]) = match settings.kind {
        AuthenticatorType::X509 => ("x509", &["crl", "subject", "subject_roles"]),
        AuthenticatorType::Jwt => (
            "jwt",
            &["issuer", "audience", "jwks_url", "public_key", "secret", "subject_claim", "allow_no_expiry"],
        ),
        AuthenticatorType::Http => ("http", &["url", "headers"]),
    };
    let Ok(Value::Object(members)) = serde_json::to_value(settings) else { unreachable!("it is a struct") };
    let is_known = |member: &str| own.contains(&member) || ["type", "role", "pinned", "ca"].contains(&member);
    match members.iter().find(|(member, value)| !value.is_null() && !is_known(member)) {
        Some((member, _)) => {
            Err(Error::invalid(member, format_args!("it does not apply to the type {name}")))
        }
        None => Ok(()),
    }
}

/// The URL in the member `field`, and a client for it.
fn web_client(row: &AuthenticatorRow, field: &str, url: &str) -> Result<(Uri, HttpClient)> {
    let url = parse_web_url(url).map_err(|fix| Error::invalid(field, fix))?;
    let tls = ClientTls::trusting(row.settings.ca.as_deref()).map_err(invalid_pem("ca"))?;
    Ok((url, HttpClient::new(Reach::new(row.is_operators), tls)))
}

pub(crate) fn invalid_pem(field: &str) -> impl Fn(PemError) -> Error {
    move |error| Error::invalid(field, format_args!("the text {error}"))
}

fn is_usable_name(name: &str) -> bool {
    (1..=MAX_USERNAME_BYTES).contains(&name.len()) && !name.contains(char::is_control)
}

/// A detail may quote a stranger's certificate or token, and ends up in the log.
fn printable(detail: &str) -> String {
    const MAX_CHARS: usize = 400;
    detail
        .chars()
        .take(MAX_CHARS)
        .map(|c| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c })
        .collect()
}
