//! The accounts' keys: login links, sign-ins and API tokens.

use std::collections::BTreeMap;
use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::RwLock;

use super::AuthIndex;
use super::expiries::Expiries;
use crate::rows::KeyRow;
use crate::timestamp::Timestamp;

pub struct Keys {
    /// By account, and then by id.
    by_account: HashMap<String, BTreeMap<String, Arc<KeyRow>>>,
    /// Account and id.
    expiries: Expiries<(String, String)>,
    auth_index: Arc<RwLock<AuthIndex>>,
}

impl Keys {
    pub(super) fn new(auth_index: &Arc<RwLock<AuthIndex>>) -> Self {
        Self { by_account: HashMap::new(), expiries: Expiries::default(), auth_index: Arc::clone(auth_index) }
    }

    pub fn of(&self, account: &str) -> impl Iterator<Item = &KeyRow> + Clone + use<'_> {
        self.by_account.get(account).into_iter().flat_map(BTreeMap::values).map(|key| &**key)
    }

    pub(super) fn insert(&mut self, key: Arc<KeyRow>) {
        self.auth_index.write().add_key(&key);
        self.expiries.insert(key.expires_at, (key.account.clone(), key.id.clone()));
        self.by_account.entry_ref(&key.account).or_default().insert(key.id.clone(), key);
    }

    /// Gives the keys that it has removed.
    pub(super) fn remove(&mut self, account: &str, picks: impl Fn(&KeyRow) -> bool) -> Vec<Arc<KeyRow>> {
        let Some(keys) = self.by_account.get_mut(account) else { return Vec::new() };
        let removed = Vec::from_iter(keys.extract_if(.., |_, key| picks(key)).map(|(_, key)| key));
        if keys.is_empty() {
            self.by_account.remove(account);
        }
        for key in &removed {
            self.auth_index.write().remove_key(key);
            self.expiries.remove(key.expires_at, (key.account.clone(), key.id.clone()));
        }
        removed
    }

    /// Removes those that have expired, and gives the keys of their rows.
    pub(super) fn expire(&mut self, now: Timestamp) -> Vec<String> {
        let mut row_keys = Vec::new();
        while let Some((account, id)) = self.expiries.pop_due(now) {
            row_keys.extend(self.remove(&account, |key| key.id == id).iter().map(|key| key.key()));
        }
        row_keys
    }
}
