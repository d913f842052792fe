//! How many connections, sessions and subscriptions a broker has, on all workers together.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hashbrown::hash_map::{Entry, HashMap};
use weirmq_codec::topic::{self, Filter};

use crate::policy::Plan;
use crate::types::Quota;

#[derive(Default)]
pub(crate) struct ConnectionCounts {
    sessions: u64,
    connections: u64,
    /// The most connections at once, since [`Self::take_recent_peak`] and since the server started.
    recent_peak: u64,
    peak: u64,
    by_address: HashMap<IpAddr, u64>,
}

/// What is counted for a client id already. Its new connection inherits these places.
#[derive(Clone, Copy)]
pub(crate) struct AlreadyCounted {
    pub has_session: bool,
    /// The address of its present connection.
    pub connection: Option<IpAddr>,
}

/// The key under which limits for each address count this one. One IPv6 host can use any address of its /64.
pub fn address_key(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => address,
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
    }
}

impl ConnectionCounts {
    pub fn sessions(&self) -> u64 {
        self.sessions
    }

    pub fn connections(&self) -> u64 {
        self.connections
    }

    pub fn peak(&self) -> u64 {
        self.peak
    }

    pub fn take_recent_peak(&mut self) -> u64 {
        std::mem::replace(&mut self.recent_peak, self.connections)
    }

    /// Counts a new connection and its session. If the plan has no room for them, nothing changes.
    pub fn add_connection(
        &mut self,
        address: IpAddr,
        counted: AlreadyCounted,
        plan: &Plan,
    ) -> Result<(), Quota> {
        let key = address_key(address);
        if counted.connection.is_none() && self.connections >= plan.max_connections {
            return Err(Quota::Connections(plan.max_connections));
        }
        if counted.connection.map(address_key) != Some(key)
            && self.by_address.get(&key).copied().unwrap_or(0) >= plan.max_connections_per_address
        {
            return Err(Quota::ConnectionsPerAddress(plan.max_connections_per_address));
        }
        if !counted.has_session && self.sessions >= plan.max_sessions {
            return Err(Quota::Sessions(plan.max_sessions));
        }
        if let Some(old) = counted.connection {
            self.remove_connection(old);
        }
        if !counted.has_session {
            self.sessions += 1;
        }
        self.connections += 1;
        self.recent_peak = self.recent_peak.max(self.connections);
        self.peak = self.peak.max(self.connections);
        *self.by_address.entry(key).or_default() += 1;
        Ok(())
    }

    pub fn remove_connection(&mut self, address: IpAddr) {
        self.connections -= 1;
        if let Entry::Occupied(mut entry) = self.by_address.entry(address_key(address)) {
            *entry.get_mut() -= 1;
            if *entry.get() == 0 {
                entry.remove();
            }
        }
        debug_assert_eq!(self.connections == 0, self.by_address.is_empty());
    }

    /// Counts a session from the log or a connector's, whatever the plan allows.
    pub fn add_session(&mut self) {
        self.sessions += 1;
    }

    pub fn remove_session(&mut self) {
        self.sessions -= 1;
        debug_assert!(self.connections <= self.sessions, "each connection has a session");
    }
}

#[derive(Default)]
pub(crate) struct SubscriptionCounts {
    count: AtomicU64,
    /// What they count for against `max_storage`.
    bytes: AtomicU64,
    /// Those under `$events`.
    to_events: AtomicU64,
}

impl SubscriptionCounts {
    pub fn count(&self) -> u64 {
        self.count.load(Relaxed)
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub fn has_any_to_events(&self) -> bool {
        self.to_events.load(Relaxed) > 0
    }

    pub fn add(&self, filter: &str, bytes: u64) {
        if is_to_events(filter) {
            self.to_events.fetch_add(1, Relaxed);
        }
        self.count.fetch_add(1, Relaxed);
        self.bytes.fetch_add(bytes, Relaxed);
    }

    pub fn remove(&self, filter: &str, bytes: u64) {
        if is_to_events(filter) {
            self.to_events.fetch_sub(1, Relaxed);
        }
        let count_before = self.count.fetch_sub(1, Relaxed);
        let bytes_before = self.bytes.fetch_sub(bytes, Relaxed);
        debug_assert!(count_before > 0 && bytes_before >= bytes, "only what was added is removed");
    }
}

/// Whether a subscription, shared or not, is to topics under `$events`.
pub(crate) fn is_to_events(filter: &str) -> bool {
    filter.starts_with('$')
        && Filter::parse(filter).is_ok_and(|filter| topic::is_event(filter.pattern().as_bytes()))
}
