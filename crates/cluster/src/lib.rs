//! A cluster on NATS JetStream: replicated logs, leases and the shared directory.
//!
//! Internal to WeirMQ: the supported surface is the `weirmq` binary.
//!
//! NATS does all replication and consensus. Everything here rests on one operation: appending to a
//! stream on the condition that it ends where the writer thinks. `docs/cluster.md` gives the promises.

mod backup;
mod commit_stream;
mod config;
mod error;
mod membership;
mod metadata;
mod monitor;
mod nats;
mod node;
mod runner;
mod supervisor;
mod sync_check;

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};

pub use backup::restore;
pub use config::{Charter, Cluster, Secrets};
pub use error::Error;
pub use monitor::{MonitorSettings, MonitorUrl};
pub use nats::{Access, NatsUrl};
pub use node::{Identity, Node, Parts};

/// The version of what this program writes to NATS. It reads all up to it.
const FORMAT_VERSION: u32 = 1;

/// NATS has a thread of its own, so that no load on HTTP can cost a node its lease.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let built = Builder::new_multi_thread().worker_threads(1).thread_name("cluster").enable_all().build();
    built.expect("a thread can be started")
});

fn random() -> u64 {
    getrandom::u64().expect("the system has a source of randomness")
}
