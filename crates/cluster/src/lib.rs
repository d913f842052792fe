//! A cluster on NATS JetStream: replicated logs, leases and the shared metadata store.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.
//!
//! NATS does all replication and consensus. Everything here rests on one operation: appending to a
//! stream on the condition that it ends where the writer thinks. `docs/cluster.md` gives the promises.
//!
//! | Module | Holds |
//! |---|---|
//! | `node` | [`Node`]: how a node starts and leaves |
//! | `link` | What nodes send each other: forwarded API requests, and relayed clients |
//! | `supervisor` | Leases, which node has which partition, and running the partitions of this one |
//! | `metadata` | The registry's rows, shared by all nodes |
//! | `backup` | Backups of a cluster, and restoring into one |
//! | `cluster`, `config`, `upgrade` | Founding or finding the cluster's streams, and those of an earlier format |
//! | `identity` | What a node remembers of its cluster, to notice what NATS has lost |
//! | `streams` | The one operation above, for commits of any size and for leases |
//! | `storage`, `sync_check` | The room that NATS has, and making sure that it syncs |
//! | `nats`, `monitor` | Connecting to NATS |

mod backup;
mod cluster;
mod config;
mod error;
mod identity;
mod link;
mod metadata;
mod monitor;
mod nats;
mod node;
mod storage;
mod streams;
mod supervisor;
mod sync_check;
mod upgrade;

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};

pub use backup::restore;
pub use cluster::Cluster;
pub use config::{DEFAULT_PARTITIONS, Founding, MAX_PARTITIONS, Secrets};
pub use error::Error;
pub use link::{LINK_NAME, Peers, serve_link};
pub use monitor::{MonitorSettings, MonitorUrl};
pub use nats::{NatsAccess, NatsUrl};
pub use node::{Node, NodeIdentity, NodeParts};

/// The version of the format that this program writes to NATS. It also reads all earlier ones.
const FORMAT_VERSION: u32 = 2;

/// NATS has a thread of its own, so that no load on HTTP can cost a node its lease.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let built = Builder::new_multi_thread().worker_threads(1).thread_name("cluster").enable_all().build();
    built.expect("a thread can be started")
});

fn random() -> u64 {
    getrandom::u64().expect("the system has a source of randomness")
}
