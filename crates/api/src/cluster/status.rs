//! The cluster as this node last saw it.

use std::fmt;
use std::net::SocketAddr;

use bytesize::ByteSize;
use weirmq_engine::{BrokerId, Busy};
use weirmq_net::NodeId;
use weirmq_registry::partition_of;

#[derive(Clone, PartialEq)]
pub struct ClusterStatus {
    /// This and `name` are of this node.
    pub me: NodeId,
    pub name: String,
    /// Unless it is held, the nodes and partitions are out of date.
    pub lease: LeaseStatus,
    /// NATS has reached its storage limit, and takes no write at all.
    pub is_nats_full: bool,
    /// `None` if the limit is not known.
    pub storage: Option<StorageStatus>,
    /// Why NATS cannot be trusted with what is to be acknowledged, and how to fix that.
    pub sync_fault: Option<String>,
    pub is_leaving: bool,
    /// Since it joined, there has been a moment when every node had its share of partitions, and ran them.
    pub has_settled: bool,
    /// Oldest first.
    pub nodes: Vec<NodeStatus>,
    pub partitions: Vec<PartitionStatus>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum LeaseStatus {
    Held,
    /// The node's brokers are paused, and their clients are still connected.
    Overdue,
    None,
}

/// Of the NATS server or account that has the least room.
#[derive(Clone, Copy, PartialEq)]
pub struct StorageStatus {
    pub used_bytes: u64,
    pub limit_bytes: u64,
    /// What is left is kept for acknowledgements, deletions and leases.
    pub is_full: bool,
}

impl StorageStatus {
    /// What being full means, and what to do about it.
    pub fn fault(&self) -> Option<String> {
        self.is_full.then(|| {
            format!(
                "the storage of NATS is full ({self}). New persistent messages, sessions, subscriptions and wills are \
                 refused with 0x97. Drain or delete backlogs, or raise max_file_store or the NATS account's limit"
            )
        })
    }
}

impl fmt::Display for StorageStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}", ByteSize(self.used_bytes), ByteSize(self.limit_bytes))
    }
}

#[derive(Clone, PartialEq)]
pub struct NodeStatus {
    pub id: NodeId,
    pub name: String,
    pub address: SocketAddr,
    pub version: String,
    pub is_leaving: bool,
    /// It takes no partition, as it cannot verify that NATS syncs.
    pub is_standby: bool,
    /// How many partitions it has tried and could not run.
    pub failed_partitions: usize,
    /// It has missed some renewals of its lease.
    pub is_silent: bool,
}

/// Its figures are from its owner's last renewal.
#[derive(Clone, Default, PartialEq)]
pub struct PartitionStatus {
    pub owner: Option<NodeId>,
    pub is_serving: bool,
    pub connections: u64,
    pub log_bytes: u64,
    /// Waiting to be replicated.
    pub lag_bytes: u64,
    /// Why its owner could not run it at the last try.
    pub fault: Option<String>,
}

impl ClusterStatus {
    pub fn has_lease(&self) -> bool {
        self.lease == LeaseStatus::Held
    }

    pub fn node(&self, id: NodeId) -> Option<&NodeStatus> {
        self.nodes.iter().find(|node| node.id == id)
    }

    pub fn partition(&self, broker: BrokerId) -> &PartitionStatus {
        &self.partitions[partition_of(broker, self.partitions.len())]
    }

    /// The node that runs a broker just now.
    pub fn node_running(&self, broker: BrokerId) -> Option<&NodeStatus> {
        let partition = self.partition(broker);
        self.node(partition.owner.filter(|_| partition.is_serving)?)
    }

    /// The node that takes requests to change the registry, so that they are made one after another.
    pub fn coordinator(&self) -> Option<&NodeStatus> {
        self.nodes.iter().find(|node| !node.is_leaving && !node.is_standby)
    }

    pub fn is_coordinator(&self) -> bool {
        self.has_lease() && self.coordinator().is_some_and(|node| node.id == self.me)
    }

    /// Why this node takes no new clients, if it does not.
    pub fn busy(&self) -> Option<Busy> {
        if self.is_leaving {
            Some(Busy::NodeLeaving)
        } else {
            self.lease_fault().or(self.sync_fault.as_ref().map(|_| Busy::SyncUnverified))
        }
    }

    pub fn lease_fault(&self) -> Option<Busy> {
        (!self.has_lease()).then_some(if self.is_nats_full { Busy::NatsFull } else { Busy::NoQuorum })
    }
}
