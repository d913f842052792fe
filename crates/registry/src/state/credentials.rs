//! The credentials of all brokers.

use std::collections::BTreeMap;
use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::RwLock;
use weirmq_engine::{Broker, BrokerId, CredentialId, Permissions};

use super::expiries::Expiries;
use super::{AuthIndex, Credential};
use crate::error::{Error, Result};
use crate::rows::CredentialRow;
use crate::rules;
use crate::secrets::Digest;
use crate::timestamp::Timestamp;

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

    /// A certificate identifies one credential on the whole server.
    pub(crate) fn holder_of(&self, certificate: &Digest) -> Option<CredentialId> {
        Some(self.auth_index.read().credential_of_certificate(certificate)?.row().id)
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
fn permissions(row: &CredentialRow, now: Timestamp) -> Result<Permissions> {
    Ok(Permissions {
        username: row.username.as_str().into(),
        rules: row.acl.as_deref().map(rules::compile).transpose()?,
        role: row.role.as_deref().map(Arc::from),
        max_in_flight: row.max_in_flight,
        pinned_client_id: row.pinned.then(|| row.client_id.as_str().into()),
        generation: row.generation,
        is_expired: row.expires_at.is_some_and(|at| at <= now),
        yields_sessions: row.yields_sessions,
    })
}

fn expiry_key(row: &CredentialRow) -> (BrokerId, String) {
    (row.broker, row.username.clone())
}
