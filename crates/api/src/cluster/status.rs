//! The cluster as this node last saw it.

use std::net::SocketAddr;

use weirmq_engine::{BrokerId, Busy};
use weirmq_net::NodeId;
use weirmq_registry::partition_of;

#[derive(Clone, PartialEq)]
pub struct ClusterStatus {
    /// This and `name` are of this node.
    pub me: NodeId,
    pub name: String,
    /// This node has lately reached a quorum of the NATS servers. If not, the rest is out of date.
    pub has_lease: bool,
    /// Why NATS cannot be trusted with what is to be acknowledged, and how to fix that.
    pub sync_fault: Option<String>,
    pub is_leaving: bool,
    /// Since it joined, there has been a moment when every node had its share of partitions, and ran them.
    pub has_settled: bool,
    /// Oldest first.
    pub nodes: Vec<NodeStatus>,
    pub partitions: Vec<PartitionStatus>,
}

#[derive(Clone, PartialEq)]
pub struct NodeStatus {
    pub id: NodeId,
    pub name: String,
    pub address: SocketAddr,
    pub version: String,
    pub is_leaving: bool,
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
        self.nodes.iter().find(|node| !node.is_leaving)
    }

    pub fn is_coordinator(&self) -> bool {
        self.has_lease && self.coordinator().is_some_and(|node| node.id == self.me)
    }

    /// Why this node takes no new clients, if it does not.
    pub fn busy(&self) -> Option<Busy> {
        if self.is_leaving {
            Some(Busy::NodeLeaving)
        } else if !self.has_lease {
            Some(Busy::NoQuorum)
        } else if self.sync_fault.is_some() {
            Some(Busy::SyncUnverified)
        } else {
            None
        }
    }
}
