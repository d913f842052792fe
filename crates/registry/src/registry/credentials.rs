//! Making, changing and revoking credentials.

use std::sync::{Arc, OnceLock};

use weirmq_engine::{CredentialId, Permissions, Rule, Rules};
use weirmq_store::MetadataChange;

use super::rows::{self, CredentialRow, RuleRow, ServerRow};
use super::{Books, Expiring, Login, hosted_mut};
use crate::error::{Error, Result};
use crate::names::{check_client_id, check_text, check_username, qualify};
use crate::secrets::{Digest, Hashed, random_text};
use crate::timestamp::Timestamp;
use crate::{DEFAULT_BROKER, random_secret};

/// Each is tried for each message, in both directions.
const MAX_RULES: usize = 256;
const MAX_RULE_FILTER_BYTES: usize = 1024;
/// For a broker that an account owns: this many credentials, or ten for each session that its plan allows.
const OWNED_CREDENTIALS: u64 = 1000;
/// For such a broker, all its rules together may have this many bytes for each credential that it may have.
const OWNED_RULE_BYTES: u64 = 1024;

/// A new credential, with the one sight of its password.
pub struct Issued {
    pub username: String,
    /// `None` if it was chosen, or if there is only a certificate.
    pub password: Option<String>,
    pub client_id: String,
}

/// How a new credential's clients prove who they are. With neither, it gets a generated password.
#[derive(Default)]
pub struct Secret {
    pub chosen_password: Option<Hashed>,
    pub certificate: Option<Digest>,
}

/// What can be changed of a credential.
#[derive(Default)]
pub struct Terms {
    pub client_id: Option<String>,
    pub pinned: Option<bool>,
    pub acl: Option<Option<Vec<RuleRow>>>,
    pub max_in_flight: Option<Option<u16>>,
    pub expires_at: Option<Option<Timestamp>>,
    pub temporary: Option<bool>,
}

impl Books {
    pub fn create_credential(
        &mut self,
        broker: &str,
        username: Option<&str>,
        secret: Secret,
        terms: Terms,
    ) -> Result<Issued> {
        let id = self.hosted(broker)?.row.id;
        let username =
            qualify(&username.map_or_else(|| format!("user-{}", random_text(10)), String::from), broker);
        check_username(&username, broker)?;
        let Secret { chosen_password, certificate } = secret;
        let password = (chosen_password.is_none() && certificate.is_none()).then(random_secret);
        let row = terms.apply(CredentialRow {
            broker: id,
            // Random, so that not even a lost directory can give a session to another credential.
            id: CredentialId(getrandom::u64().expect("the system has a source of randomness").max(1)),
            username: username.clone(),
            password: chosen_password
                .or(password.as_ref().map(|text| Hashed::Sha256(Digest::of(text.as_bytes())))),
            certificate,
            client_id: format!("client{}", random_text(12)),
            pinned: false,
            acl: None,
            max_in_flight: None,
            created_at: Timestamp::now(),
            expires_at: None,
            temporary: false,
        })?;
        if self.logins.read().by_username.contains_key(&username) {
            return Err(Error::conflict("username", "a credential with this username exists"));
        }
        if certificate.is_some_and(|digest| self.logins.read().by_certificate.contains_key(&digest)) {
            return Err(Error::conflict("certificate", "another credential has this certificate"));
        }
        self.check_room(broker, &row)?;
        self.directory.commit([rows::put(row.key(), &row)])?;
        let client_id = row.client_id.clone();
        self.install_credential(broker, row)?;
        Ok(Issued { username, password, client_id })
    }

    pub fn credential(&self, broker: &str, username: &str) -> Result<&Arc<Login>> {
        self.hosted(broker)?.credentials.get(&qualify(username, broker)).ok_or(Error::NotFound("credential"))
    }

    pub fn change_credential(&mut self, broker: &str, username: &str, terms: Terms) -> Result<&Arc<Login>> {
        let row = terms.apply(self.credential(broker, username)?.row.clone())?;
        self.check_room(broker, &row)?;
        self.directory.commit([rows::put(row.key(), &row)])?;
        self.install_credential(broker, row)?;
        self.credential(broker, username)
    }

    pub fn revoke_credential(&mut self, broker: &str, username: &str) -> Result<()> {
        let login = Arc::clone(self.credential(broker, username)?);
        self.directory.commit([MetadataChange::Delete(login.row.key())])?;
        self.forget_credential(broker, &login)
    }

    pub(super) fn forget_credential(&mut self, broker: &str, login: &Login) -> Result<()> {
        let hosted = hosted_mut(&mut self.brokers, broker)?;
        hosted.credentials.remove(&login.row.username);
        hosted.usernames.remove(&login.row.id);
        self.logins.write().remove(&login.row);
        expiry(broker, &login.row).inspect(|expiry| _ = self.expiries.remove(expiry));
        login.broker.change_policy(|policy| policy.revoke(login.row.id));
        Ok(())
    }

    /// Credentials are held in memory, so what a stranger can make of them is bounded.
    fn check_room(&self, broker: &str, new: &CredentialRow) -> Result<()> {
        let hosted = self.hosted(broker)?;
        let sessions = self.hosting.plans.get(&hosted.plan).map_or(0, |plan| plan.max_sessions);
        let most = sessions.saturating_mul(10).max(OWNED_CREDENTIALS);
        if hosted.row.owner.is_none() || most == u64::MAX {
            return Ok(());
        }
        let others = hosted.credentials.values().map(|login| &login.row).filter(|row| row.id != new.id);
        let rules = others.clone().chain([new]).flat_map(|row| row.acl.iter().flatten());
        let rule_bytes: usize = rules.map(|rule| size_of::<RuleRow>() + rule.filter.len()).sum();
        if others.count() as u64 >= most {
            Err(Error::Forbidden(format!("this broker may have {most} credentials; revoke some")))
        } else if rule_bytes as u64 > most.saturating_mul(OWNED_RULE_BYTES) {
            Err(Error::Forbidden(
                "this broker's access rules are too large in all; use wildcards or %c".into(),
            ))
        } else {
            Ok(())
        }
    }

    pub(super) fn first_credential(&mut self) -> Result<Option<Issued>> {
        if self.server.has_made_lan_credential || !self.hosted(DEFAULT_BROKER)?.credentials.is_empty() {
            return Ok(None);
        }
        let issued = self.create_credential(DEFAULT_BROKER, None, Secret::default(), Terms::default())?;
        self.server = ServerRow { has_made_lan_credential: true, ..self.server };
        self.directory.commit([rows::put(rows::SERVER_KEY.into(), &self.server)])?;
        Ok(Some(issued))
    }

    /// Puts into effect a credential that is in the directory, new or changed.
    pub(super) fn install_credential(&mut self, broker: &str, row: CredentialRow) -> Result<()> {
        let (hosted, pass) = (hosted_mut(&mut self.brokers, broker)?, pass(&row, Timestamp::now())?);
        let old = hosted.credentials.get(&row.username);
        match old {
            Some(old) => {
                expiry(broker, &old.row).inspect(|expiry| _ = self.expiries.remove(expiry));
                hosted.broker.change_policy(|policy| policy.set_permissions(row.id, pass));
            }
            None => hosted.broker.add_credential(row.id, pass),
        }
        self.expiries.extend(expiry(broker, &row));
        let known = old.map_or_else(OnceLock::new, |old| old.known.clone());
        let login = Arc::new(Login { row, broker: Arc::clone(&hosted.broker), known });
        self.logins.write().add(&login);
        hosted.usernames.insert(login.row.id, login.row.username.clone());
        hosted.credentials.insert(login.row.username.clone(), login);
        Ok(())
    }

    /// Unless it is temporary, it stays listed, so that its owner can see what happened and extend it.
    /// Gives the change that the directory is yet to get.
    pub(super) fn expire_credential(
        &mut self,
        broker: &str,
        username: &str,
        now: Timestamp,
    ) -> Option<MetadataChange> {
        let login = Arc::clone(self.credential(broker, username).ok()?);
        if login.row.temporary {
            return self
                .forget_credential(broker, &login)
                .ok()
                .map(|()| MetadataChange::Delete(login.row.key()));
        }
        let pass = pass(&login.row, now).ok()?;
        login.broker.change_policy(|policy| policy.set_permissions(login.row.id, pass));
        None
    }
}

impl Terms {
    fn apply(self, old: CredentialRow) -> Result<CredentialRow> {
        let row = CredentialRow {
            client_id: self.client_id.unwrap_or(old.client_id),
            pinned: self.pinned.unwrap_or(old.pinned),
            acl: self.acl.unwrap_or(old.acl),
            max_in_flight: self.max_in_flight.unwrap_or(old.max_in_flight),
            expires_at: self.expires_at.unwrap_or(old.expires_at),
            temporary: self.temporary.unwrap_or(old.temporary),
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
        pass(&row, row.created_at).map(|_| row)
    }
}

fn pass(row: &CredentialRow, now: Timestamp) -> Result<Permissions> {
    let rule = |(index, rule): (usize, &RuleRow)| {
        let field = format!("acl[{index}].filter");
        check_text(&field, &rule.filter, MAX_RULE_FILTER_BYTES)?;
        Rule::new(rule.effect, rule.action, &rule.filter).map_err(|error| Error::invalid(field, error))
    };
    let list =
        row.acl.as_ref().map(|acl| acl.iter().enumerate().map(rule).collect::<Result<_>>()).transpose()?;
    Ok(Permissions {
        rules: list.map(|list| Arc::new(Rules { username: row.username.as_str().into(), list })),
        max_in_flight: row.max_in_flight,
        pinned_client_id: row.pinned.then(|| row.client_id.as_str().into()),
        is_expired: row.expires_at.is_some_and(|at| at <= now),
    })
}

fn expiry(broker: &str, row: &CredentialRow) -> Option<(Timestamp, Expiring)> {
    Some((row.expires_at?, Expiring::Credential { broker: broker.into(), username: row.username.clone() }))
}
