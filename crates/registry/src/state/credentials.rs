//! The credentials of all brokers.

use std::collections::BTreeMap;
use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::RwLock;
use weirmq_engine::{Broker, BrokerId, CredentialId, ExampleTopics, Permissions, Rule, Rules};

use super::expiries::Expiries;
use super::{AuthIndex, Credential};
use crate::error::{Error, Result};
use crate::names::check_text;
use crate::rows::{CredentialRow, RuleRow};
use crate::timestamp::Timestamp;

const MAX_RULE_FILTER_BYTES: usize = 1024;

/// Usernames here are whole, with their `@broker`.
pub struct Credentials {
    by_broker: HashMap<BrokerId, BrokerCredentials>,
    /// Broker and username.
    expiries: Expiries<(BrokerId, String)>,
    auth_index: Arc<RwLock<AuthIndex>>,
}

#[derive(Default)]
struct BrokerCredentials {
    by_username: BTreeMap<String, Arc<Credential>>,
    usernames_by_id: HashMap<CredentialId, String>,
}

impl Credentials {
    pub(super) fn new(auth_index: &Arc<RwLock<AuthIndex>>) -> Self {
        Self { by_broker: HashMap::new(), expiries: Expiries::default(), auth_index: Arc::clone(auth_index) }
    }

    /// By username.
    pub fn of(&self, broker: BrokerId) -> &BTreeMap<String, Arc<Credential>> {
        static NONE: BTreeMap<String, Arc<Credential>> = BTreeMap::new();
        self.by_broker.get(&broker).map_or(&NONE, |own| &own.by_username)
    }

    pub(super) fn get(&self, broker: BrokerId, username: &str) -> Result<&Arc<Credential>> {
        self.of(broker).get(username).ok_or(Error::NotFound("credential"))
    }

    pub fn username(&self, broker: BrokerId, id: CredentialId) -> Option<&String> {
        self.by_broker.get(&broker)?.usernames_by_id.get(&id)
    }

    /// A username or a certificate identifies one credential on the whole server.
    pub(crate) fn check_is_unique(&self, new: &CredentialRow) -> Result<()> {
        let index = self.auth_index.read();
        if index.credential(&new.username).is_some() {
            return Err(Error::conflict("username", "a credential with this username exists"));
        }
        if new.certificate.is_some_and(|digest| index.credential_of_certificate(&digest).is_some()) {
            return Err(Error::conflict("certificate", "another credential has this certificate"));
        }
        Ok(())
    }

    /// Adds or changes one, in the broker's policy too.
    pub(super) fn insert(&mut self, broker: &Arc<Broker>, row: CredentialRow) -> Result<()> {
        let permissions = permissions(&row, Timestamp::now())?;
        let own = self.by_broker.entry(row.broker).or_default();
        let credential = Arc::new(match own.by_username.get(&row.username) {
            Some(old) => {
                self.expiries.remove(old.row().expires_at, expiry_key(&row));
                broker.change_policy(|policy| policy.set_permissions(row.id, permissions));
                old.successor(row, broker)
            }
            None => {
                broker.add_credential(row.id, permissions);
                Credential::new(row, broker)
            }
        });
        self.auth_index.write().add_credential(&credential);
        let row = credential.row();
        self.expiries.insert(row.expires_at, expiry_key(row));
        own.usernames_by_id.insert(row.id, row.username.clone());
        own.by_username.insert(row.username.clone(), credential);
        Ok(())
    }

    /// Revokes one. A later credential that has taken the same username stays.
    pub(super) fn remove(&mut self, row: &CredentialRow) {
        let Some(own) = self.by_broker.get_mut(&row.broker) else { return };
        let Some(credential) =
            own.by_username.get(&row.username).filter(|held| held.row().id == row.id).cloned()
        else {
            return;
        };
        own.by_username.remove(&row.username);
        own.usernames_by_id.remove(&row.id);
        self.unindex(credential.row());
        credential.broker().change_policy(|policy| policy.revoke(row.id));
    }

    pub(super) fn remove_broker(&mut self, broker: BrokerId) {
        for credential in self.by_broker.remove(&broker).unwrap_or_default().by_username.values() {
            self.unindex(credential.row());
        }
    }

    /// Sends the clients of a broker's credentials to its successor.
    pub(super) fn move_to(&mut self, successor: &Arc<Broker>) {
        let Some(own) = self.by_broker.get_mut(&successor.id()) else { return };
        for credential in own.by_username.values_mut() {
            *credential = Arc::new(credential.successor(credential.row().clone(), successor));
            self.auth_index.write().add_credential(credential);
        }
    }

    /// Ends those that have expired. The temporary ones are removed, and the keys of their rows given. The
    /// others stay listed, so that their owner can see what happened and extend them.
    pub(super) fn expire(&mut self, now: Timestamp) -> Vec<String> {
        let mut row_keys = Vec::new();
        while let Some((broker, username)) = self.expiries.pop_due(now) {
            let credential = Arc::clone(self.get(broker, &username).expect("each expiry has its credential"));
            let row = credential.row();
            if row.temporary {
                self.remove(row);
                row_keys.push(row.key());
            } else if let Ok(permissions) = permissions(row, now) {
                credential.broker().change_policy(|policy| policy.set_permissions(row.id, permissions));
            }
        }
        row_keys
    }

    fn unindex(&mut self, row: &CredentialRow) {
        self.auth_index.write().remove_credential(row);
        self.expiries.remove(row.expires_at, expiry_key(row));
    }
}

/// What a credential allows, in the form in which the engine checks it. Fails if a rule is invalid.
pub(crate) fn permissions(row: &CredentialRow, now: Timestamp) -> Result<Permissions> {
    let parse = |(index, rule): (usize, &RuleRow)| {
        let field = format!("acl[{index}].filter");
        check_text(&field, &rule.filter, MAX_RULE_FILTER_BYTES)?;
        Rule::new(rule.effect, rule.action, &rule.filter).map_err(|error| Error::invalid(field, error))
    };
    let list =
        row.acl.as_ref().map(|acl| acl.iter().enumerate().map(parse).collect::<Result<_>>()).transpose()?;
    let username: Arc<str> = row.username.as_str().into();
    Ok(Permissions {
        rules: list.map(|list| Arc::new(Rules { username: Arc::clone(&username), list })),
        username,
        max_in_flight: row.max_in_flight,
        pinned_client_id: row.pinned.then(|| row.client_id.as_str().into()),
        is_expired: row.expires_at.is_some_and(|at| at <= now),
        yields_sessions: row.yields_sessions,
    })
}

impl CredentialRow {
    /// For a client with its `client_id`.
    pub fn example_topics(&self) -> Result<ExampleTopics> {
        Ok(ExampleTopics::new(permissions(self, self.created_at)?.rules, &self.client_id))
    }
}

fn expiry_key(row: &CredentialRow) -> (BrokerId, String) {
    (row.broker, row.username.clone())
}
