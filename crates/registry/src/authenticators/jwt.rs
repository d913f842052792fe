//! Admitting clients by JSON Web Token.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, Validation};
use serde::Deserialize;
use serde_json::{Map, Value};
use weirmq_engine::RejectionCause;
use weirmq_outbound::Dialler;

use super::jwks::{CachedKeys, Jwks};
use super::keys::{Key, MAX_KEYS};
use super::{Admitted, MAX_TOKEN_BYTES, Rejected, acl, invalid_pem, is_usable_name, web_client};
use crate::error::{Error, Result};
use crate::names::check_text;
use crate::rows::AuthenticatorRow;

/// A token shows whoever has it whether a guess of the secret is right.
const MIN_SECRET_BYTES: usize = 16;
const MAX_SETTING_BYTES: usize = 1024;
/// How far the issuer's clock may be ahead, for `nbf`. There is no such allowance for `exp`.
const CLOCK_SKEW: Duration = Duration::from_secs(30);

type Claims = Map<String, Value>;

pub(crate) struct Jwt {
    keys: KeySource,
    issuer: Option<String>,
    audience: Option<String>,
    subject_claim: String,
    needs_expiry: bool,
}

enum KeySource {
    Fixed(Arc<[Key]>),
    Published(Box<Jwks>),
}

/// Whether published keys may still be fetched for this token.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum KeyRefresh {
    Possible,
    Done,
}

pub(crate) enum TokenOutcome {
    Decided(Result<Admitted, Rejected>),
    /// Ask again after [`Jwks::refresh`].
    NeedsKeys,
}

impl Jwt {
    pub(super) fn new(row: &AuthenticatorRow) -> Result<Self> {
        let settings = &row.settings;
        let texts = [
            ("issuer", &settings.issuer),
            ("audience", &settings.audience),
            ("subject_claim", &settings.subject_claim),
        ];
        for (field, text) in texts {
            match text {
                Some(text) => check_text(field, text, MAX_SETTING_BYTES)?,
                None if settings.jwks_url.is_some() && field != "subject_claim" => {
                    let why = "it is needed with jwks_url, because those keys also sign tokens for others";
                    return Err(Error::invalid(field, why));
                }
                None => {}
            }
        }
        Ok(Self {
            keys: KeySource::new(row)?,
            issuer: settings.issuer.clone(),
            audience: settings.audience.clone(),
            subject_claim: settings.subject_claim.clone().unwrap_or_else(|| "sub".into()),
            needs_expiry: settings.allow_no_expiry != Some(true),
        })
    }

    /// The claims of an OpenID Connect ID token, once its signature, issuer, audience and times are right.
    pub async fn id_token_claims(
        token: &str,
        keys: Jwks,
        issuer: &str,
        client_id: &str,
        dialler: &Arc<Dialler>,
    ) -> Result<Claims, String> {
        keys.refresh(dialler, Instant::now()).await;
        let CachedKeys { keys, failure, .. } = keys.cached();
        failure.map_or(Ok(()), Err)?;
        let verifier = Self {
            keys: KeySource::Fixed(Arc::clone(&keys)),
            issuer: Some(issuer.into()),
            audience: Some(client_id.into()),
            subject_claim: "sub".into(),
            needs_expiry: true,
        };
        let refused = |Rejected(cause, detail)| format!("its ID token is refused ({cause:?}) {detail}");
        let mut claims = verifier.decode(token.as_bytes(), &keys).map_err(refused)?;
        if claims.get("iss").and_then(Value::as_str) != Some(issuer) {
            return Err("its ID token is from another issuer".into());
        }
        // Access rules mean nothing here, whatever form they have.
        claims.remove("acl");
        verifier.admit(&claims, "").map_err(refused)?;
        Ok(claims)
    }

    pub fn jwks(&self) -> Option<&Jwks> {
        if let KeySource::Published(jwks) = &self.keys { Some(jwks) } else { None }
    }

    /// `issuer` is [`issuer_of`] the token. It checks a signature, so it must not run on a worker.
    pub fn verify(
        &self,
        token: &[u8],
        issuer: Option<&str>,
        client_id: &str,
        refresh: KeyRefresh,
    ) -> TokenOutcome {
        if let Some(expected) = self.issuer.as_deref().filter(|expected| Some(*expected) != issuer) {
            let found = issuer.map_or("it has no iss".into(), |issuer| format!("its iss is {issuer:?}"));
            let detail = format!("{found}, where {expected:?} is expected");
            return TokenOutcome::Decided(Err(Rejected(RejectionCause::WrongIssuer, detail)));
        }
        let may_fetch = self.jwks().is_some() && refresh == KeyRefresh::Possible;
        let CachedKeys { keys, is_due, failure } = match &self.keys {
            KeySource::Fixed(keys) => CachedKeys { keys: Arc::clone(keys), is_due: false, failure: None },
            KeySource::Published(jwks) => jwks.cached(),
        };
        if is_due && may_fetch {
            return TokenOutcome::NeedsKeys;
        }
        TokenOutcome::Decided(match (self.decode(token, &keys), failure) {
            // An issuer that does not name its keys shows a new one only as a wrong signature.
            (Err(Rejected(RejectionCause::UnknownKey | RejectionCause::WrongSignature, _)), _)
                if may_fetch =>
            {
                return TokenOutcome::NeedsKeys;
            }
            (Err(Rejected(RejectionCause::UnknownKey, _)), Some(why)) => {
                Err(Rejected(RejectionCause::BackEndDown, why))
            }
            (decoded, _) => decoded.and_then(|claims| self.admit(&claims, client_id)),
        })
    }

    /// Checks the algorithm, the signature and the audience.
    fn decode(&self, token: &[u8], keys: &[Key]) -> Result<Claims, Rejected> {
        let header = jsonwebtoken::decode_header(token).map_err(|_| {
            Rejected(
                RejectionCause::WrongAlgorithm,
                "it is unsigned, or its algorithm is not supported".into(),
            )
        })?;
        let id = header.kid.as_deref();
        let mut outcome = Rejected(
            RejectionCause::UnknownKey,
            id.map(|id| format!("its kid is {id:?}")).unwrap_or_default(),
        );
        for key in keys.iter().filter(|key| key.may_be(id)) {
            if !key.is_for(header.alg) {
                if outcome.0 == RejectionCause::UnknownKey {
                    outcome =
                        Rejected(RejectionCause::WrongAlgorithm, format!("its alg is {:?}", header.alg));
                }
                continue;
            }
            match jsonwebtoken::decode(token, &key.material, &self.validation(header.alg)) {
                Ok(data) => return Ok(data.claims),
                Err(error) => match error.kind() {
                    ErrorKind::InvalidSignature => {
                        outcome = Rejected(RejectionCause::WrongSignature, String::new())
                    }
                    ErrorKind::InvalidAudience | ErrorKind::MissingRequiredClaim(_) => {
                        return Err(self.wrong_audience(token));
                    }
                    ErrorKind::InvalidClaimFormat(claim) => {
                        return Err(unusable(format!("its {claim} has the wrong type")));
                    }
                    _ => return Err(Rejected(RejectionCause::MalformedToken, String::new())),
                },
            }
        }
        Err(outcome)
    }

    /// The times are left to [`Self::admit`], because the library has one allowance for both `exp` and `nbf`.
    fn validation(&self, algorithm: Algorithm) -> Validation {
        let mut validation = Validation::new(algorithm);
        validation.validate_exp = false;
        validation.required_spec_claims.clear();
        if let Some(audience) = &self.audience {
            validation.set_audience(&[audience]);
            validation.set_required_spec_claims(&["aud"]);
        }
        validation
    }

    fn wrong_audience(&self, token: &[u8]) -> Rejected {
        let claims: Claims = jsonwebtoken::dangerous::insecure_decode_claims(token).unwrap_or_default();
        let found =
            claims.get("aud").map_or("it has no aud".into(), |audience| format!("its aud is {audience}"));
        let expected = self.audience.as_ref().map_or("none".into(), |audience| format!("{audience:?}"));
        Rejected(RejectionCause::WrongAudience, format!("{found}, where {expected} is expected"))
    }

    fn admit(&self, claims: &Claims, client_id: &str) -> Result<Admitted, Rejected> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let lifetime = match time_claim(claims, "exp")? {
            Some(end) if end <= now => {
                let detail = format!("its exp was {} s ago", (now - end).as_secs());
                return Err(Rejected(RejectionCause::TokenExpired, detail));
            }
            None if self.needs_expiry => {
                return Err(unusable("it has no exp, and allow_no_expiry is not set".into()));
            }
            end => end.map(|end| end - now),
        };
        if let Some(start) = time_claim(claims, "nbf")?.filter(|start| *start > now + CLOCK_SKEW) {
            let detail = format!("its nbf is {} s from now", (start - now).as_secs());
            return Err(Rejected(RejectionCause::TokenNotYetValid, detail));
        }
        let name = match claims.get(&self.subject_claim) {
            Some(Value::String(name)) if is_usable_name(name) => name.clone(),
            Some(Value::Number(number)) if number.is_u64() => number.to_string(),
            _ => {
                return Err(unusable(format!("its {} must be a name of 1 to 256 bytes", self.subject_claim)));
            }
        };
        let rules = acl::read(claims.get("acl"), &name, client_id).map_err(unusable)?;
        Ok(Admitted { name, rules, certificates: Box::default(), lifetime })
    }
}

impl KeySource {
    fn new(row: &AuthenticatorRow) -> Result<Self> {
        let settings = &row.settings;
        if settings.ca.is_some() && settings.jwks_url.is_none() {
            return Err(Error::invalid("ca", "for the type jwt, it applies only to jwks_url"));
        }
        match (&settings.jwks_url, &settings.public_key, &settings.secret) {
            (Some(url), None, None) => {
                let (url, client) = web_client(row, "jwks_url", url)?;
                Ok(Self::Published(Box::new(Jwks::new(url, client))))
            }
            (None, Some(pem), None) => {
                let keys =
                    weirmq_net::parse_public_keys(pem.as_bytes()).map_err(invalid_pem("public_key"))?;
                if keys.len() > MAX_KEYS {
                    return Err(Error::invalid("public_key", format_args!("give at most {MAX_KEYS} keys")));
                }
                Ok(Self::Fixed(keys.iter().map(Key::from_public_key).collect()))
            }
            // As a secret, a public key would let anyone sign.
            (None, None, Some(secret)) if secret.contains("-----BEGIN") => {
                Err(Error::invalid("secret", "this is PEM; give the public key as public_key"))
            }
            (None, None, Some(secret)) => {
                let key = Key::from_secret(secret)
                    .filter(|_| (MIN_SECRET_BYTES..=MAX_SETTING_BYTES).contains(&secret.len()));
                let fix = format_args!(
                    "give {MIN_SECRET_BYTES} to {MAX_SETTING_BYTES} bytes, and best 32 random ones"
                );
                Ok(Self::Fixed([key.ok_or_else(|| Error::invalid("secret", fix))?].into()))
            }
            _ => Err(Error::invalid("jwks_url", "give one of jwks_url, public_key and secret")),
        }
    }
}

/// A token's `iss`, which nothing has verified yet. It says which authenticators the token is meant for.
pub(crate) fn issuer_of(token: &[u8]) -> Result<Option<String>, Rejected> {
    #[derive(Deserialize)]
    struct Issued {
        iss: Option<String>,
    }
    if token.len() > MAX_TOKEN_BYTES {
        return Err(Rejected(RejectionCause::MalformedToken, format!("it has {} bytes", token.len())));
    }
    let claims = jsonwebtoken::dangerous::insecure_decode_claims(token);
    claims.map(|Issued { iss }| iss).map_err(|_| Rejected(RejectionCause::MalformedToken, String::new()))
}

/// As the time since 1970.
fn time_claim(claims: &Claims, name: &str) -> Result<Option<Duration>, Rejected> {
    let read = |value: &Value| {
        let time = value.as_f64().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        time.ok_or_else(|| unusable(format!("its {name} is not a number of seconds since 1970")))
    };
    claims.get(name).map(read).transpose()
}

fn unusable(detail: String) -> Rejected {
    Rejected(RejectionCause::UnusableClaim, detail)
}
