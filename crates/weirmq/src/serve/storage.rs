//! What keeps a server's data: its own store, or a cluster.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use tokio::sync::oneshot;
use weirmq_api::Stores;
use weirmq_cluster::{Node, Peers};
use weirmq_engine::{Clock, Partition, Shard};
use weirmq_net::Server;
use weirmq_registry::{Metadata, Registry, SaveUsage};
use weirmq_store::{DataDir, MetadataStore, Reserve, Store, StoreThread};

use super::cluster::JoinedNode;
use crate::config::Settings;

pub enum Storage {
    Store { thread: StoreThread, has_ended: oneshot::Receiver<()> },
    Cluster(Box<Node>),
}

/// The storage, and what the rest of the server is made from.
pub struct OpenedStorage {
    pub storage: Storage,
    pub registry: Arc<Registry>,
    pub stores: Arc<dyn Stores>,
    pub clock: Clock,
    /// By broker.
    pub shards: Vec<Vec<Shard>>,
    /// The other nodes, and the port on which they reach this one.
    pub link: Option<(Peers, TcpListener)>,
    /// The disk space that a single server keeps for emergencies.
    pub reserve: Option<Arc<Reserve>>,
}

impl OpenedStorage {
    pub fn store(folder: &Arc<DataDir>, settings: &Settings, partition: &Arc<Partition>) -> Result<Self> {
        let origin = Instant::now();
        let (mut store, recovered) =
            Store::open(Arc::clone(folder) as _, settings.store, partition, weirmq_store::wall_clock())?;
        let clock = Clock::new(origin, recovered.now);
        let metadata = Metadata::single(MetadataStore::open_with_store(&store)?);
        let hosting = settings.hosting.clone();
        let now = clock.at(Instant::now());
        let (registry, shards) = Registry::open(metadata, partition, hosting, &mut store, &recovered, now)?;
        report_recovery(&shards);
        let reserve = Some(Arc::clone(store.reserve()));
        let (ended, has_ended) = oneshot::channel();
        let on_end = || {
            let _ = ended.send(());
        };
        let thread = StoreThread::spawn(store, clock, on_end).context("cannot start the store")?;
        let registry = Arc::new(registry);
        let stores = Arc::new(thread.handle().clone());
        Ok(Self {
            storage: Storage::Store { thread, has_ended },
            registry,
            stores,
            clock,
            shards,
            link: None,
            reserve,
        })
    }

    pub fn cluster(JoinedNode { node, link }: JoinedNode) -> Result<Self> {
        Ok(Self {
            registry: node.registry(),
            stores: node.stores(),
            clock: node.clock(),
            shards: Vec::new(),
            link: Some((node.peers()?, link)),
            reserve: None,
            storage: Storage::Cluster(Box::new(node)),
        })
    }
}

impl Storage {
    /// Ends if the data can no longer be kept. A store gives its reason when it is stopped.
    pub async fn failure(&mut self) -> Result<()> {
        match self {
            Self::Store { has_ended, .. } => {
                let _ = has_ended.await;
                Ok(())
            }
            Self::Cluster(node) => Ok(node.ended().await?),
        }
    }

    /// Disconnects every client, and leaves all that has been acknowledged durable or with another node.
    pub async fn stop(self, server: Server, registry: &Registry) -> Result<()> {
        let stop_workers = async || tokio::task::spawn_blocking(|| server.stop()).await;
        match self {
            Self::Store { thread, .. } => {
                stop_workers().await?;
                thread.stop()?;
                if let Err(error) = registry.record_usage(SaveUsage::Yes) {
                    tracing::warn!("the latest usage is lost: {error}");
                }
                Ok(())
            }
            Self::Cluster(mut node) => {
                node.leave();
                let outcome = node.ended().await;
                stop_workers().await?;
                Ok(outcome?)
            }
        }
    }
}

fn report_recovery(shards: &[Vec<Shard>]) {
    let all = || shards.iter().flatten();
    let sessions: usize = all().map(Shard::session_count).sum();
    let pending: u64 = all().map(|shard| shard.ledger().pending).sum();
    let retained: usize = shards.iter().map(|own| own[0].broker().retained_count()).sum();
    if sessions + retained > 0 {
        tracing::info!(sessions, pending, retained, "recovered");
    }
}
