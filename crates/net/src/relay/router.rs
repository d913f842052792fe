//! What the workers need to know of the cluster.

use std::pin::Pin;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weirmq_engine::{Broker, BrokerId, Login, Refusal, RefusedConnect};

use crate::transport::Channel;

/// Identifies one membership of one node. A node that restarts or rejoins has a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

/// Gives `None` if the other node cannot be reached.
pub type OpeningChannel = Pin<Box<dyn Future<Output = Option<Channel>> + Send>>;

/// Knows which node runs which broker. Workers call it, so it must not block.
pub trait ClusterRouter: Send + Sync {
    /// Refuses all new clients while this node is cut off from the cluster, or is leaving it.
    fn check_is_open(&self) -> Result<(), Refusal>;
    /// Starts to open a channel to the node that runs a broker. A worker polls the result, outside any runtime.
    fn open_channel(&self, broker: BrokerId) -> Result<(NodeId, OpeningChannel), Refusal>;
    /// The broker for a client that another node has authenticated and relays here.
    fn broker_for_relayed(&self, broker: BrokerId, login: &Login) -> Result<Arc<Broker>, Refusal>;
    /// Reports a client that was refused here to the node that runs its broker.
    fn report_refusal(&self, broker: BrokerId, client_id: &str, refused: RefusedConnect);
}
