//! Things in the order in which they expire.

use std::collections::BTreeSet;

use crate::timestamp::Timestamp;

/// What has no time of expiry is not held.
pub(super) struct Expiries<K>(BTreeSet<(Timestamp, K)>);

impl<K> Default for Expiries<K> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<K: Ord> Expiries<K> {
    pub fn insert(&mut self, at: Option<Timestamp>, key: K) {
        if let Some(at) = at {
            self.0.insert((at, key));
        }
    }

    pub fn remove(&mut self, at: Option<Timestamp>, key: K) {
        if let Some(at) = at {
            self.0.remove(&(at, key));
        }
    }

    pub fn pop_due(&mut self, now: Timestamp) -> Option<K> {
        if self.0.first()?.0 > now {
            return None;
        }
        self.0.pop_first().map(|(_, key)| key)
    }
}
