//! Counting the sockets that each address has open.

use std::net::IpAddr;
use std::sync::Arc;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use parking_lot::Mutex;
use weirmq_engine::address_key;

/// An address has an entry only while it has a socket open. Clones share the counts.
#[derive(Clone, Default)]
pub struct OpenSockets(Arc<Mutex<HashMap<IpAddr, u64>>>);

/// Counts as one open socket until it is dropped.
pub struct SocketTicket {
    sockets: OpenSockets,
    key: IpAddr,
}

impl OpenSockets {
    /// `None` if the address already has `limit` sockets open.
    pub fn take(&self, address: IpAddr, limit: u64) -> Option<SocketTicket> {
        let key = address_key(address);
        let mut counts = self.0.lock();
        if counts.get(&key).copied().unwrap_or(0) >= limit {
            return None;
        }
        *counts.entry(key).or_default() += 1;
        Some(SocketTicket { sockets: self.clone(), key })
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }
}

impl Drop for SocketTicket {
    fn drop(&mut self) {
        match self.sockets.0.lock().entry(self.key) {
            Entry::Occupied(mut count) if *count.get() > 1 => *count.get_mut() -= 1,
            Entry::Occupied(count) => {
                count.remove();
            }
            Entry::Vacant(_) => debug_assert!(false, "every ticket is counted"),
        }
    }
}
