//! How many messages a group has given to members that are not connected now.

use std::sync::Arc;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use crate::types::table_bytes;

/// Members that connect with a new client id each time must not pile up.
const MAX_KEPT: usize = 64;

#[derive(Default)]
pub(super) struct FormerMembers(IndexMap<Arc<str>, u64, RandomState>);

impl FormerMembers {
    pub fn add(&mut self, client_id: Arc<str>, messages: u64) {
        if self.0.len() == MAX_KEPT {
            self.0.shift_remove_index(0);
        }
        self.0.insert(client_id, messages);
    }

    pub fn take(&mut self, client_id: &str) -> u64 {
        self.0.shift_remove(client_id).unwrap_or(0)
    }

    /// Without the client ids, which sessions or histories mostly hold too.
    pub fn memory(&self) -> usize {
        table_bytes::<(usize, u64, Arc<str>, u64)>(self.0.capacity())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Arc<str>, u64)> {
        self.0.iter().map(|(client_id, &messages)| (client_id, messages))
    }
}
