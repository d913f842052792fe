//! Persistent sessions that have ended, until that is durable.

use std::collections::VecDeque;
use std::sync::Arc;

use hashbrown::HashMap;

use crate::journal::{JournalWriter, SubmissionSeq, SyncWaiter};

/// A CONNACK to such a client waits for the sync. Otherwise it could say that there is no session, and a
/// crash could then bring that session back.
#[derive(Default)]
pub(super) struct UnsyncedSessionEnds {
    latest_by_client_id: HashMap<Arc<str>, SubmissionSeq>,
    in_order: VecDeque<(SubmissionSeq, Arc<str>)>,
}

impl UnsyncedSessionEnds {
    pub fn add(&mut self, client_id: &Arc<str>, journal: &mut JournalWriter) {
        self.latest_by_client_id.insert(Arc::clone(client_id), journal.next_seq());
        self.in_order.push_back((journal.next_seq(), Arc::clone(client_id)));
        journal.wait_for_sync(SyncWaiter::SessionEnd);
    }

    pub fn contains(&self, client_id: &str) -> bool {
        self.latest_by_client_id.contains_key(client_id)
    }

    /// For each [`SyncWaiter::SessionEnd`].
    pub fn remove_oldest(&mut self) {
        if let Some((seq, client_id)) = self.in_order.pop_front()
            && self.latest_by_client_id.get(&client_id) == Some(&seq)
        {
            self.latest_by_client_id.remove(&client_id);
        }
    }
}
