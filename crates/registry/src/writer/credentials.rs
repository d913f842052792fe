//! Making, changing and revoking credentials.

use super::RegistryWriter;
use super::draft::Draft;
use crate::error::{Error, Result};
use crate::names::{DEFAULT_BROKER, check_client_id, check_username, qualify};
use crate::rows::{CredentialRow, RuleRow, ServerRow};
use crate::rules::{self, uses_client_id};
use crate::secrets::{Digest, HashedPassword, random_id, random_secret, random_text};
use crate::timestamp::Timestamp;

/// A credential that has been made or changed. Only a hash of its password is kept, so this is the one chance to
/// show that.
pub struct IssuedCredential {
    pub username: String,
    /// `None` unless one has just been generated.
    pub password: Option<String>,
    pub client_id: String,
}

/// What can be set of a credential. `None` leaves a field as it is.
#[derive(Default)]
pub struct CredentialUpdate {
    pub password: Option<NewPassword>,
    pub certificate: Option<Option<DeviceCertificate>>,
    pub client_id: Option<String>,
    pub pinned: Option<Pin>,
    pub acl: Option<Option<Vec<RuleRow>>>,
    pub role: Option<Option<String>>,
    pub max_in_flight: Option<Option<u16>>,
    pub expires_at: Option<Option<Timestamp>>,
    pub temporary: Option<bool>,
    pub yields_sessions: Option<bool>,
    /// The account that makes it temporary.
    pub made_by: Option<String>,
    /// Devices already have its username, which so need not follow the rules for new ones.
    pub is_imported: bool,
}

/// Two hashes of one password.
pub(crate) struct Rehashed {
    pub username: String,
    pub old: HashedPassword,
    pub new: HashedPassword,
}

pub enum NewPassword {
    Chosen(HashedPassword),
    Generated,
    None,
}

#[derive(Clone, Copy)]
pub struct DeviceCertificate {
    pub digest: Digest,
    pub expires_at: Option<Timestamp>,
}

/// Whether a credential allows only its own client id.
#[derive(Clone, Copy)]
pub enum Pin {
    Stated(bool),
    /// Otherwise any device with the credential could take another's client id, and so its topics.
    IfRulesUseClientId,
}

impl RegistryWriter<'_> {
    /// With neither a password nor a certificate, it gets a generated password.
    pub fn create_credential(
        &mut self,
        broker: &str,
        username: Option<&str>,
        update: CredentialUpdate,
    ) -> Result<IssuedCredential> {
        let username = username.map_or_else(|| format!("user-{}", random_text(10)), String::from);
        if self.credential(broker, &username).is_ok() {
            return Err(Error::conflict("username", "a credential with this username exists"));
        }
        self.set_credential(broker, &username, update)
    }

    /// Makes or changes one.
    pub fn set_credential(
        &mut self,
        broker: &str,
        username: &str,
        update: CredentialUpdate,
    ) -> Result<IssuedCredential> {
        self.change_broker(broker, |draft| draft.set_credential(username, update))
    }

    pub fn revoke_credential(&mut self, broker: &str, username: &str) -> Result<()> {
        let username = self.credential(broker, username)?.row().username.clone();
        self.change_broker(broker, |draft| {
            draft.credentials.remove(&username);
            Ok(())
        })
    }

    /// No client is disconnected. A credential whose password has been changed meanwhile stays as it is.
    pub(crate) fn replace_hashes(&mut self, broker: &str, all: &[Rehashed]) -> Result<()> {
        self.change_broker(broker, |draft| {
            for Rehashed { username, old, new } in all {
                if let Some(row) =
                    draft.credentials.get(username).filter(|row| row.password.as_ref() == Some(old))
                {
                    let row = CredentialRow { password: Some(new.clone()), ..row.clone() };
                    draft.credentials.set(username, row);
                }
            }
            Ok(())
        })
    }

    pub(crate) fn issue_first_credential(&mut self) -> Result<Option<IssuedCredential>> {
        let default = self.brokers().get(DEFAULT_BROKER)?.id();
        let has_logins =
            !self.credentials().of(default).is_empty() || !self.authenticators().of(default).is_empty();
        if self.server().has_made_lan_credential || has_logins {
            return Ok(None);
        }
        let issued = self.create_credential(DEFAULT_BROKER, None, CredentialUpdate::default())?;
        let server = ServerRow { has_made_lan_credential: true, ..*self.server() };
        self.metadata.commit([server.put()])?;
        self.apply(|state| state.set_server(server));
        Ok(Some(issued))
    }
}

impl Draft<'_> {
    pub fn set_credential(&mut self, username: &str, update: CredentialUpdate) -> Result<IssuedCredential> {
        let username = qualify(username, &self.broker.name);
        if self.credentials.is_changed(&username) {
            return Err(Error::invalid("username", "it is given twice, with and without its @broker"));
        }
        let old = self.credentials.get(&username);
        let mut row = match old {
            Some(old) => old.clone(),
            None if update.is_imported => self.new_credential(&username),
            None => check_username(&username, &self.broker.name).map(|()| self.new_credential(&username))?,
        };
        let password = set_secrets(&mut row, update.password, update.certificate)?;
        if old.is_some_and(|old| (&old.password, old.certificate) != (&row.password, row.certificate)) {
            row.generation = row.generation.wrapping_add(1);
        }
        let mut row = CredentialRow {
            client_id: update.client_id.unwrap_or(row.client_id),
            acl: update.acl.unwrap_or(row.acl),
            role: update.role.unwrap_or(row.role),
            max_in_flight: update.max_in_flight.unwrap_or(row.max_in_flight),
            expires_at: update.expires_at.unwrap_or(row.expires_at),
            temporary: update.temporary.unwrap_or(row.temporary),
            yields_sessions: update.yields_sessions.unwrap_or(row.yields_sessions),
            ..row
        };
        row.made_by = update.made_by.or(row.made_by).filter(|_| row.temporary);
        let role_rules = self.rules_of(row.role.as_deref())?;
        row.pinned = match update.pinned {
            None => row.pinned,
            Some(Pin::Stated(is_pinned)) => is_pinned,
            Some(Pin::IfRulesUseClientId) => {
                uses_client_id(row.acl.as_deref().unwrap_or_default()) || uses_client_id(role_rules)
            }
        };
        check(&row)?;
        let issued =
            IssuedCredential { username: row.username.clone(), password, client_id: row.client_id.clone() };
        self.credentials.set(&username, row);
        Ok(issued)
    }

    fn new_credential(&self, username: &str) -> CredentialRow {
        CredentialRow {
            broker: self.broker.id,
            id: random_id(),
            username: username.into(),
            password: None,
            certificate: None,
            certificate_expires_at: None,
            client_id: format!("client{}", random_text(12)),
            pinned: false,
            acl: None,
            role: None,
            generation: 0,
            max_in_flight: None,
            created_at: Timestamp::now(),
            expires_at: None,
            temporary: false,
            yields_sessions: false,
            made_by: None,
        }
    }
}

/// Gives the password if it has generated one.
fn set_secrets(
    row: &mut CredentialRow,
    password: Option<NewPassword>,
    certificate: Option<Option<DeviceCertificate>>,
) -> Result<Option<String>> {
    let is_new = row.password.is_none() && row.certificate.is_none();
    if let Some(certificate) = certificate {
        row.certificate = certificate.map(|certificate| certificate.digest);
        row.certificate_expires_at = certificate.and_then(|certificate| certificate.expires_at);
    }
    let mut generated = None;
    match password.or((is_new && row.certificate.is_none()).then_some(NewPassword::Generated)) {
        Some(NewPassword::Chosen(hashed)) => row.password = Some(hashed),
        Some(NewPassword::Generated) => {
            let text = generated.insert(random_secret());
            row.password = Some(HashedPassword::Sha256(Digest::of(text.as_bytes())));
        }
        Some(NewPassword::None) => row.password = None,
        None => {}
    }
    if row.password.is_none() && row.certificate.is_none() {
        return Err(Error::invalid("password", "a credential needs a password or a certificate"));
    }
    Ok(generated)
}

fn check(row: &CredentialRow) -> Result<()> {
    check_client_id(&row.client_id)?;
    if row.temporary && row.expires_at.is_none() {
        return Err(Error::invalid("expires_in", "a temporary credential needs this or expires_at"));
    }
    if row.max_in_flight == Some(0) {
        return Err(Error::invalid("max_in_flight", "give a number from 1 to 65535"));
    }
    row.acl.as_deref().map_or(Ok(()), |acl| rules::compile(acl).map(drop))
}
