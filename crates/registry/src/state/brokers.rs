//! The brokers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::RwLock;
use weirmq_engine::{Broker, BrokerId, BrokerState, Plan, ReasonCounts, Totals};

use super::AuthIndex;
use crate::error::{Error, Result};
use crate::hosting::Hosting;
use crate::rows::BrokerRow;

pub struct Brokers {
    by_name: BTreeMap<String, BrokerEntry>,
    names_by_id: HashMap<BrokerId, String>,
    names_by_owner: NamesByOwner,
    retired: RetiredCounts,
    auth_index: Arc<RwLock<AuthIndex>>,
}

#[derive(Default)]
struct NamesByOwner(HashMap<String, BTreeSet<String>>);

/// A broker's row, and the engine's broker that runs according to it.
pub struct BrokerEntry {
    row: BrokerRow,
    plan: String,
    state: BrokerState,
    broker: Arc<Broker>,
}

/// What brokers had counted when they were deleted or moved, so that the server's counters never go down.
#[derive(Clone, Default)]
pub struct RetiredCounts {
    pub totals: Totals,
    pub reasons: ReasonCounts,
}

impl Brokers {
    pub(super) fn new(auth_index: &Arc<RwLock<AuthIndex>>) -> Self {
        Self {
            by_name: BTreeMap::new(),
            names_by_id: HashMap::new(),
            names_by_owner: NamesByOwner::default(),
            retired: RetiredCounts::default(),
            auth_index: Arc::clone(auth_index),
        }
    }

    /// By name.
    pub fn all(&self) -> &BTreeMap<String, BrokerEntry> {
        &self.by_name
    }

    pub fn get(&self, name: &str) -> Result<&BrokerEntry> {
        self.by_name.get(name).ok_or(Error::NotFound("broker"))
    }

    pub fn contains(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    pub fn by_id(&self, id: BrokerId) -> Result<&BrokerEntry> {
        self.get(self.names_by_id.get(&id).ok_or(Error::NotFound("broker"))?)
    }

    pub fn owned_by(&self, account: &str) -> impl Iterator<Item = &BrokerEntry> + use<'_> {
        self.names_by_owner.0.get(account).into_iter().flatten().map(|name| &self.by_name[name])
    }

    pub fn retired(&self) -> &RetiredCounts {
        &self.retired
    }

    pub(super) fn insert(&mut self, entry: BrokerEntry) {
        let name = entry.row.name.clone();
        self.auth_index.write().add_broker(&name, &entry.broker);
        self.names_by_owner.insert(&entry.row);
        self.names_by_id.insert(entry.id(), name.clone());
        self.by_name.insert(name, entry);
        debug_assert_eq!(self.by_name.len(), self.names_by_id.len());
    }

    /// A broker's id and name never change.
    pub(super) fn update(&mut self, row: BrokerRow, plan_name: String, plan: Plan, state: BrokerState) {
        let entry = self.by_name.get_mut(&row.name).expect("the caller has found it");
        debug_assert!(entry.row.id == row.id);
        self.names_by_owner.remove(&entry.row);
        self.names_by_owner.insert(&row);
        entry.row = row;
        entry.plan = plan_name;
        entry.state = state;
        entry.broker.change_policy(|policy| {
            policy.plan = plan;
            policy.state = state;
        });
    }

    /// A change of policy makes every session check itself, so only brokers that are affected get one.
    pub(super) fn apply_hosting(&mut self, old: &Hosting, new: &Hosting) {
        for entry in self.by_name.values_mut() {
            let plan_name = new.plan_name(&entry.row);
            let plan = &new.plans[plan_name];
            if old.plans.get(&entry.plan) != Some(plan) {
                entry.broker.change_policy(|policy| policy.plan = plan.clone());
            }
            entry.plan = plan_name.into();
        }
    }

    pub(super) fn replace(&mut self, broker: &Arc<Broker>) {
        let name = &self.names_by_id[&broker.id()];
        let entry = self.by_name.get_mut(name).expect("each id has its entry");
        self.retired.add(&entry.broker);
        entry.broker = Arc::clone(broker);
        self.auth_index.write().add_broker(name, broker);
    }

    pub(super) fn remove(&mut self, id: BrokerId) {
        let Some(name) = self.names_by_id.remove(&id) else { return };
        let entry = self.by_name.remove(&name).expect("each id has its entry");
        self.names_by_owner.remove(&entry.row);
        entry.broker.change_policy(|policy| policy.state = BrokerState::Deleted);
        self.auth_index.write().remove_broker(&name);
        self.retired.add(&entry.broker);
    }
}

impl NamesByOwner {
    fn insert(&mut self, row: &BrokerRow) {
        if let Some(owner) = &row.owner {
            self.0.entry_ref(owner).or_default().insert(row.name.clone());
        }
    }

    fn remove(&mut self, row: &BrokerRow) {
        if let Some(owner) = &row.owner
            && let Some(names) = self.0.get_mut(owner)
        {
            names.remove(&row.name);
            if names.is_empty() {
                self.0.remove(owner);
            }
        }
    }
}

impl BrokerEntry {
    pub(super) fn new(row: BrokerRow, plan: String, state: BrokerState, broker: Arc<Broker>) -> Self {
        Self { row, plan, state, broker }
    }

    pub fn id(&self) -> BrokerId {
        self.row.id
    }

    pub fn row(&self) -> &BrokerRow {
        &self.row
    }

    /// The name of the plan in force. For `default`, the configuration may overrule the row.
    pub fn plan(&self) -> &str {
        &self.plan
    }

    /// By its own row, or because its owner is.
    pub fn is_suspended(&self) -> bool {
        self.state == BrokerState::Suspended
    }

    pub fn broker(&self) -> &Arc<Broker> {
        &self.broker
    }
}

impl RetiredCounts {
    fn add(&mut self, broker: &Broker) {
        self.totals = [self.totals, broker.totals()].into_iter().sum();
        self.reasons.add(&broker.reason_counts());
    }
}
