//! Things that belong to a broker, and have a name within it.

use std::collections::BTreeMap;

use hashbrown::HashMap;
use weirmq_engine::BrokerId;

use crate::error::{Error, Result};

pub struct ByBroker<T> {
    /// What they are called in an error.
    kind: &'static str,
    brokers: HashMap<BrokerId, BTreeMap<String, T>>,
    none: BTreeMap<String, T>,
}

impl<T> ByBroker<T> {
    pub(super) fn new(kind: &'static str) -> Self {
        Self { kind, brokers: HashMap::new(), none: BTreeMap::new() }
    }

    /// By name.
    pub fn of(&self, broker: BrokerId) -> &BTreeMap<String, T> {
        self.brokers.get(&broker).unwrap_or(&self.none)
    }

    pub fn get(&self, broker: BrokerId, name: &str) -> Result<&T> {
        self.of(broker).get(name).ok_or(Error::NotFound(self.kind))
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &T> {
        self.brokers.values().flat_map(BTreeMap::values)
    }

    /// Gives the one that it replaces.
    pub(super) fn insert(&mut self, broker: BrokerId, name: String, item: T) -> Option<T> {
        self.brokers.entry(broker).or_default().insert(name, item)
    }

    pub(super) fn remove(&mut self, broker: BrokerId, name: &str) -> Option<T> {
        self.brokers.get_mut(&broker)?.remove(name)
    }

    pub(super) fn remove_broker(&mut self, broker: BrokerId) {
        self.brokers.remove(&broker);
    }
}
