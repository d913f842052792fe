//! The bans. Their *scope* is a broker's id, or [`crate::rows::WHOLE_SERVER`].

use std::collections::BTreeMap;

use hashbrown::HashMap;
use weirmq_engine::BrokerId;

use super::expiries::Expiries;
use crate::rows::{BanRow, BanTarget};
use crate::timestamp::Timestamp;

#[derive(Default)]
pub struct Bans {
    by_scope: HashMap<BrokerId, BTreeMap<String, BanRow>>,
    /// Scope and id.
    expiries: Expiries<(BrokerId, String)>,
}

impl Bans {
    /// By id.
    pub fn of(&self, scope: BrokerId) -> &BTreeMap<String, BanRow> {
        static NONE: BTreeMap<String, BanRow> = BTreeMap::new();
        self.by_scope.get(&scope).unwrap_or(&NONE)
    }

    /// In the form in which the engine checks them.
    pub(super) fn table(&self, scope: BrokerId) -> weirmq_engine::Bans {
        let mut table = weirmq_engine::Bans::default();
        for row in self.of(scope).values() {
            match &row.target {
                BanTarget::Address(range) => table.add_range(*range),
                BanTarget::ClientId(client_id) => table.add_client_id(client_id),
            }
        }
        table
    }

    pub(super) fn insert(&mut self, row: BanRow) {
        let id = row.id();
        self.remove(row.broker, &id);
        self.expiries.insert(row.expires_at, (row.broker, id.clone()));
        self.by_scope.entry(row.broker).or_default().insert(id, row);
    }

    pub(super) fn remove(&mut self, scope: BrokerId, id: &str) -> Option<BanRow> {
        let row = self.by_scope.get_mut(&scope)?.remove(id)?;
        self.expiries.remove(row.expires_at, (scope, id.into()));
        Some(row)
    }

    pub(super) fn remove_broker(&mut self, broker: BrokerId) {
        for (id, row) in self.by_scope.remove(&broker).unwrap_or_default() {
            self.expiries.remove(row.expires_at, (broker, id));
        }
    }

    /// Removes those that have expired, and gives them.
    pub(super) fn expire(&mut self, now: Timestamp) -> Vec<BanRow> {
        let mut expired = Vec::new();
        while let Some((scope, id)) = self.expiries.pop_due(now) {
            expired.push(self.remove(scope, &id).expect("each expiry has its ban"));
        }
        expired
    }
}
