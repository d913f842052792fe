//! Making, changing and revoking credentials.

use weirmq_engine::CredentialId;
use weirmq_store::MetadataChange;

use super::RegistryWriter;
use crate::error::{Error, Result};
use crate::names::{DEFAULT_BROKER, check_client_id, check_username, qualify};
use crate::rows::{self, CredentialRow, RuleRow, ServerRow};
use crate::secrets::{Digest, HashedPassword, random_secret, random_text};
use crate::state::permissions;
use crate::timestamp::Timestamp;

/// Each is tried for each message, in both directions.
const MAX_RULES: usize = 256;
/// A broker that an account owns may have this many credentials, or ten for each session that its plan allows.
const OWNED_CREDENTIALS: u64 = 1000;
/// For such a broker, all its rules together may have this many bytes for each credential that it may have.
const OWNED_RULE_BYTES: u64 = 1024;

/// A new credential. Only a hash of its password is kept, so this is the one chance to show it.
pub struct IssuedCredential {
    pub username: String,
    /// `None` if it was chosen, or if there is only a certificate.
    pub password: Option<String>,
    pub client_id: String,
}

/// How a new credential's clients prove who they are. With neither, it gets a generated password.
#[derive(Default)]
pub struct CredentialSecret {
    pub chosen_password: Option<HashedPassword>,
    pub certificate: Option<Digest>,
    pub certificate_expires_at: Option<Timestamp>,
}

/// What can be changed of a credential. `None` leaves a field as it is.
#[derive(Default)]
pub struct CredentialUpdate {
    pub client_id: Option<String>,
    pub pinned: Option<bool>,
    pub acl: Option<Option<Vec<RuleRow>>>,
    pub max_in_flight: Option<Option<u16>>,
    pub expires_at: Option<Option<Timestamp>>,
    pub temporary: Option<bool>,
    pub yields_sessions: Option<bool>,
}

impl RegistryWriter<'_> {
    pub fn create_credential(
        &mut self,
        broker: &str,
        username: Option<&str>,
        secret: CredentialSecret,
        update: CredentialUpdate,
    ) -> Result<IssuedCredential> {
        let broker_id = self.brokers().get(broker)?.id();
        let username = username.map_or_else(|| format!("user-{}", random_text(10)), String::from);
        let username = qualify(&username, broker);
        check_username(&username, broker)?;
        let CredentialSecret { chosen_password, certificate, certificate_expires_at } = secret;
        let password = (chosen_password.is_none() && certificate.is_none()).then(random_secret);
        let generated = password.as_ref().map(|text| HashedPassword::Sha256(Digest::of(text.as_bytes())));
        let row = update.apply(CredentialRow {
            broker: broker_id,
            // Random, so that not even a lost metadata store can give a session to another credential.
            id: CredentialId(getrandom::u64().expect("the system has a source of randomness").max(1)),
            username: username.clone(),
            password: chosen_password.or(generated),
            certificate,
            certificate_expires_at,
            client_id: format!("client{}", random_text(12)),
            pinned: false,
            acl: None,
            max_in_flight: None,
            created_at: Timestamp::now(),
            expires_at: None,
            temporary: false,
            yields_sessions: false,
        })?;
        self.credentials().check_is_unique(&row)?;
        let client_id = row.client_id.clone();
        self.save_credential(row)?;
        Ok(IssuedCredential { username, password, client_id })
    }

    pub fn update_credential(
        &mut self,
        broker: &str,
        username: &str,
        update: CredentialUpdate,
    ) -> Result<&CredentialRow> {
        let row = update.apply(self.credential(broker, username)?.row().clone())?;
        self.save_credential(row)?;
        Ok(self.credential(broker, username)?.row())
    }

    pub fn revoke_credential(&mut self, broker: &str, username: &str) -> Result<()> {
        let row = self.credential(broker, username)?.row().clone();
        self.metadata.commit([MetadataChange::Delete(row.key())])?;
        self.apply(|state| state.remove_credential(&row));
        Ok(())
    }

    pub(crate) fn issue_first_credential(&mut self) -> Result<Option<IssuedCredential>> {
        let default = self.brokers().get(DEFAULT_BROKER)?.id();
        if self.server().has_made_lan_credential || !self.credentials().of(default).is_empty() {
            return Ok(None);
        }
        let issued = self.create_credential(
            DEFAULT_BROKER,
            None,
            CredentialSecret::default(),
            CredentialUpdate::default(),
        )?;
        let server = ServerRow { has_made_lan_credential: true, ..*self.server() };
        self.metadata.commit([server.put()])?;
        self.apply(|state| state.set_server(server));
        Ok(Some(issued))
    }

    fn save_credential(&mut self, row: CredentialRow) -> Result<()> {
        self.check_credential_limits(&row)?;
        self.metadata.commit([rows::put(row.key(), &row)])?;
        self.apply(|state| state.set_credential(row))
    }

    /// Credentials are held in memory, so a tenant may make only so many.
    fn check_credential_limits(&self, new: &CredentialRow) -> Result<()> {
        let entry = self.brokers().by_id(new.broker)?;
        let sessions = self.hosting().plans.get(entry.plan()).map_or(0, |plan| plan.max_sessions);
        let limit = sessions.saturating_mul(10).max(OWNED_CREDENTIALS);
        if entry.row().owner.is_none() || limit == u64::MAX {
            return Ok(());
        }
        let rows = self.credentials().of(new.broker).values().map(|credential| credential.row());
        let others = rows.filter(|row| row.id != new.id);
        if others.clone().count() as u64 >= limit {
            return Err(Error::Forbidden(format!("this broker may have {limit} credentials; revoke some")));
        }
        let rules = others.chain([new]).flat_map(|row| row.acl.iter().flatten());
        let rule_bytes: usize = rules.map(|rule| size_of::<RuleRow>() + rule.filter.len()).sum();
        if rule_bytes as u64 > limit.saturating_mul(OWNED_RULE_BYTES) {
            let message = "this broker's access rules are too large in all; use wildcards or %c";
            return Err(Error::Forbidden(message.into()));
        }
        Ok(())
    }
}

impl CredentialUpdate {
    /// Gives the changed row, if that is valid.
    fn apply(self, old: CredentialRow) -> Result<CredentialRow> {
        let row = CredentialRow {
            client_id: self.client_id.unwrap_or(old.client_id),
            pinned: self.pinned.unwrap_or(old.pinned),
            acl: self.acl.unwrap_or(old.acl),
            max_in_flight: self.max_in_flight.unwrap_or(old.max_in_flight),
            expires_at: self.expires_at.unwrap_or(old.expires_at),
            temporary: self.temporary.unwrap_or(old.temporary),
            yields_sessions: self.yields_sessions.unwrap_or(old.yields_sessions),
            ..old
        };
        check_client_id(&row.client_id)?;
        if row.temporary && row.expires_at.is_none() {
            return Err(Error::invalid("expires_in", "a temporary credential needs this or expires_at"));
        }
        if row.max_in_flight == Some(0) {
            return Err(Error::invalid("max_in_flight", "give a number from 1 to 65535"));
        }
        if row.acl.as_ref().is_some_and(|acl| acl.len() > MAX_RULES) {
            return Err(Error::invalid("acl", format_args!("give at most {MAX_RULES} rules")));
        }
        permissions(&row, row.created_at)?;
        Ok(row)
    }
}
