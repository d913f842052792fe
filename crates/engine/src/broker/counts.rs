//! How many connections and sessions a broker has, on all workers together.

use std::net::{IpAddr, Ipv6Addr};

use hashbrown::hash_map::{Entry, HashMap};

use crate::{Plan, Quota};

#[derive(Default)]
pub(crate) struct ConnectionCounts {
    pub sessions: u64,
    pub connections: u64,
    /// The most connections since the meter was last read.
    pub peak: u64,
    /// The same, since the server started.
    pub most: u64,
    by_address: HashMap<IpAddr, u64>,
}

/// The seats that a client id has already, which pass to its new connection.
#[derive(Clone, Copy, Default)]
pub(crate) struct Held {
    pub session: bool,
    /// The address of its present connection.
    pub connection: Option<IpAddr>,
}

/// What limits for each address count by. One IPv6 host can use any address of its /64.
pub fn address_key(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => address,
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
    }
}

impl ConnectionCounts {
    /// Seats a connection and its session, or changes nothing.
    pub fn take(&mut self, address: IpAddr, held: Held, plan: &Plan) -> Result<(), Quota> {
        let key = address_key(address);
        if held.connection.is_none() && self.connections >= plan.max_connections {
            return Err(Quota::Connections(plan.max_connections));
        }
        if held.connection.map(address_key) != Some(key)
            && self.by_address.get(&key).copied().unwrap_or(0) >= plan.max_connections_per_address
        {
            return Err(Quota::ConnectionsPerAddress(plan.max_connections_per_address));
        }
        if !held.session && self.sessions >= plan.max_sessions {
            return Err(Quota::Sessions(plan.max_sessions));
        }
        if let Some(old) = held.connection {
            self.free_connection(old);
        }
        self.sessions += u64::from(!held.session);
        self.connections += 1;
        self.peak = self.peak.max(self.connections);
        self.most = self.most.max(self.connections);
        *self.by_address.entry(key).or_default() += 1;
        Ok(())
    }

    pub fn free_connection(&mut self, address: IpAddr) {
        self.connections -= 1;
        if let Entry::Occupied(mut entry) = self.by_address.entry(address_key(address)) {
            *entry.get_mut() -= 1;
            if *entry.get() == 0 {
                entry.remove();
            }
        }
    }
}
