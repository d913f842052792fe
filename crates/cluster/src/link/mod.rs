//! The link between nodes: one port on each, which carries HTTP, and relays of MQTT clients.

mod forward;
mod keys;
mod peers;
mod relay;
mod server;

use serde::{Deserialize, Serialize};
use weirmq_engine::{BrokerId, RefusedConnect};

pub use self::keys::LINK_NAME;
pub(crate) use self::keys::LinkKeys;
pub use self::peers::Peers;
pub use self::server::serve_link;

/// A connection that starts with this byte carries API requests. A relay link starts with TLS itself.
const HTTP_MARK: u8 = b'H';

/// On a forwarded request: the address of its client.
const CLIENT_HEADER: &str = "x-weirmq-peer";
/// `1` if that client has given the operator token of the node that has forwarded it.
const OPERATOR_HEADER: &str = "x-weirmq-operator";

// The routes that only nodes can reach.
const REFRESH_PATH: &str = "/link/settle";
const REFUSAL_PATH: &str = "/link/refusal";
const BROKERS_PATH: &str = "/link/brokers";

/// A refused CONNECT, for the node that runs its broker.
#[derive(Serialize, Deserialize)]
struct RefusalReport {
    broker: BrokerId,
    client_id: String,
    refused: RefusedConnect,
}
