//! Making, changing and deleting authenticators.

use weirmq_net::{Validity, public_pem};
use weirmq_outbound::{Reach, parse_web_url};

use super::draft::Draft;
use super::{Author, RegistryWriter};
use crate::authenticators::{Authenticator, invalid_pem};
use crate::error::{Error, Result};
use crate::names::check_item_name;
use crate::rows::{AuthenticatorRow, AuthenticatorSettings, AuthenticatorType};
use crate::rules::uses_client_id;
use crate::secrets::random_id;
use crate::timestamp::Timestamp;

impl RegistryWriter<'_> {
    pub fn set_authenticator(
        &mut self,
        broker: &str,
        name: &str,
        settings: AuthenticatorSettings,
        author: Author,
    ) -> Result<()> {
        self.change_broker(broker, |draft| draft.set_authenticator(name, settings, author))
    }

    pub fn delete_authenticator(&mut self, broker: &str, name: &str) -> Result<()> {
        self.change_broker(broker, |draft| {
            draft.authenticators.get(name).ok_or(Error::NotFound("authenticator"))?;
            draft.authenticators.remove(name);
            Ok(())
        })
    }
}

impl Draft<'_> {
    /// One that is replaced keeps its id, and so its subjects keep their sessions.
    pub fn set_authenticator(
        &mut self,
        name: &str,
        mut settings: AuthenticatorSettings,
        author: Author,
    ) -> Result<()> {
        check_item_name(name)?;
        normalize(&mut settings)?;
        // A hook is told the client id, and so can refuse one that is not the device's own.
        let needs_pin = uses_client_id(self.rules_of(settings.role.as_deref())?)
            && settings.kind != AuthenticatorType::Http;
        settings.roles().try_for_each(|role| self.rules_of(Some(role)).map(drop))?;
        settings.pinned.get_or_insert(needs_pin);

        let old = self.authenticators.get(name);
        let accepts_the_same =
            old.is_some_and(|old| what_is_accepted(&old.settings) == what_is_accepted(&settings));
        let is_operators = match old {
            Some(old) if accepts_the_same => old.is_operators,
            // The operator does not vouch for an account's URL by changing something else.
            Some(old) if old.settings.address() == settings.address() => {
                old.is_operators && author == Author::Operator
            }
            _ => author == Author::Operator,
        };
        let row = AuthenticatorRow {
            broker: self.broker.id,
            id: old.map_or_else(random_id, |old| old.id),
            name: name.into(),
            settings,
            generation: old.map_or(0, |old| old.generation.wrapping_add((!accepts_the_same).into())),
            is_operators,
            created_at: old.map_or_else(Timestamp::now, |old| old.created_at),
        };
        let checked = Authenticator::new(row, None)?;
        if !accepts_the_same {
            self.check_is_usable_now(&checked)?;
        }
        self.authenticators.set(name, checked.row().clone());
        Ok(())
    }

    /// These checks depend on the time and the configuration, and so do not apply to a stored row.
    fn check_is_usable_now(&self, authenticator: &Authenticator) -> Result<()> {
        let row = authenticator.row();
        if let Some(Ok(url)) = row.settings.address().map(parse_web_url) {
            let field = if row.settings.url.is_some() { "url" } else { "jwks_url" };
            let allowed = &self.state.hosting().egress_allow;
            let checked = Reach::new(row.is_operators).check_host(url.host().unwrap_or_default(), allowed);
            checked.map_err(|error| Error::invalid(field, error))?;
        }
        let Some(cas) = authenticator.cas() else { return Ok(()) };
        let now = Timestamp::now().0;
        let problem = |validity: Validity| {
            let expiry = validity.problem(now).filter(|_| validity.is_expired(now));
            Some(format!("the certificate {:?} {}", validity.subject, expiry.or(validity.unsupported)?))
        };
        // One that can still admit devices is enough, as the others may be there for the sake of a CRL.
        let problems: Option<Vec<_>> =
            cas.certificates().iter().map(|der| problem(Validity::of(der)?)).collect();
        problems.map_or(Ok(()), |problems| Err(Error::invalid("ca", &problems[0])))
    }
}

/// So that the same file compares equal however it was saved, and no private key in it is stored.
fn normalize(settings: &mut AuthenticatorSettings) -> Result<()> {
    for (field, text) in
        [("ca", &mut settings.ca), ("crl", &mut settings.crl), ("public_key", &mut settings.public_key)]
    {
        if let Some(text) = text {
            *text = public_pem(text.as_bytes()).map_err(invalid_pem(field))?;
        }
    }
    let texts = [
        &mut settings.url,
        &mut settings.jwks_url,
        &mut settings.issuer,
        &mut settings.audience,
        &mut settings.subject_claim,
    ];
    for text in texts.into_iter().flatten() {
        *text = text.trim().into();
    }
    settings.subject_roles.take_if(|roles| roles.is_empty());
    settings.headers.take_if(|headers| headers.is_empty());
    settings
        .subject
        .take_if(|field| *field == Default::default() && settings.kind == AuthenticatorType::X509);
    settings.allow_no_expiry.take_if(|is_allowed| !*is_allowed);
    Ok(())
}

/// Without what the broker's policy applies to connected clients by itself.
fn what_is_accepted(settings: &AuthenticatorSettings) -> AuthenticatorSettings {
    AuthenticatorSettings { role: None, subject_roles: None, pinned: None, crl: None, ..settings.clone() }
}
