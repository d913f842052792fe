//! What the workers need to know of the cluster.

use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weirmq_engine::{Broker, BrokerId, CredentialId, Refusal, RefusedConnect};

use super::LinkKeys;

/// Identifies one run of one node. A node that restarts has a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

/// Knows which node runs which broker. Workers call it, so it must not block.
pub trait ClusterRouter: Send + Sync {
    fn keys(&self) -> &LinkKeys;
    /// Refuses all new clients while this node is cut off from the cluster, or is leaving it.
    fn check_is_open(&self) -> Result<(), Refusal>;
    /// Where to relay a client whose broker does not run here.
    fn route(&self, broker: BrokerId) -> Result<(NodeId, SocketAddr), Refusal>;
    /// The broker for a client that another node has authenticated and relays here.
    fn broker_for_relayed(&self, broker: BrokerId, credential: CredentialId) -> Result<Arc<Broker>, Refusal>;
    /// Reports a client that was refused here to the node that runs its broker.
    fn report_refusal(&self, broker: BrokerId, client_id: &str, refused: RefusedConnect);
}
