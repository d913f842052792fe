//! Client ids and address ranges that may not connect.

use std::collections::BTreeSet;
use std::net::IpAddr;

use hashbrown::HashSet;
use ipnet::IpNet;

#[derive(Clone, Default)]
pub struct Bans {
    client_ids: HashSet<Box<str>>,
    ranges: HashSet<IpNet>,
    /// The prefix lengths among `ranges`. Checking an address takes one look-up for each.
    prefix_lengths: BTreeSet<u8>,
}

impl Bans {
    pub fn add_client_id(&mut self, client_id: &str) {
        self.client_ids.insert(client_id.into());
    }

    pub fn add_range(&mut self, range: IpNet) {
        self.ranges.insert(range.trunc());
        self.prefix_lengths.insert(range.prefix_len());
    }

    pub fn cover(&self, client_id: &str, address: Option<IpAddr>) -> bool {
        let around = |length: &u8| IpNet::new(address?, *length).ok().map(|range| range.trunc());
        self.client_ids.contains(client_id)
            || self.prefix_lengths.iter().filter_map(around).any(|range| self.ranges.contains(&range))
    }
}
