//! What keeps a server's data: its own store, or a cluster.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use tokio::sync::oneshot;
use weirmq_api::cluster::{Peers, Stores};
use weirmq_cluster::Node;
use weirmq_engine::{Clock, Partition, Shard};
use weirmq_net::Server;
use weirmq_registry::{Registry, Saving};
use weirmq_store::{DataDir, MetadataStore, Reserve, Store, StoreThread};

use super::cluster::Joined;
use crate::config::Settings;

pub enum Backing {
    Store { thread: StoreThread, has_ended: oneshot::Receiver<()> },
    Cluster(Box<Node>),
}

/// A backing, and what the rest of the server is made from.
pub struct Opened {
    pub backing: Backing,
    pub registry: Arc<Registry>,
    pub stores: Arc<dyn Stores>,
    pub clock: Clock,
    /// By broker.
    pub shards: Vec<Vec<Shard>>,
    /// The other nodes, and the port on which they reach this one.
    pub link: Option<(Peers, TcpListener)>,
    /// A single server has one.
    pub reserve: Option<Arc<Reserve>>,
}

impl Opened {
    pub fn store(folder: &Arc<DataDir>, settings: &Settings, host: &Arc<Partition>) -> Result<Self> {
        let origin = Instant::now();
        let (mut store, recovered) =
            Store::open(Arc::clone(folder) as _, settings.store, host, weirmq_store::wall_clock())?;
        let (clock, directory) = (Clock::new(origin, recovered.now), MetadataStore::beside(&store)?);
        let (hosting, now) = (settings.hosting.clone(), clock.at(Instant::now()));
        let (registry, shards) =
            Registry::open(directory.into(), host, hosting, &mut store, &recovered, now)?;
        report_recovery(&shards);
        let reserve = Some(Arc::clone(store.reserve()));
        let (ended, has_ended) = oneshot::channel();
        let thread =
            StoreThread::spawn(store, clock, || _ = ended.send(())).context("cannot start the store")?;
        let (registry, stores) = (Arc::new(registry), Arc::new(thread.handle().clone()));
        Ok(Self {
            backing: Backing::Store { thread, has_ended },
            registry,
            stores,
            clock,
            shards,
            link: None,
            reserve,
        })
    }

    pub fn cluster(Joined { node, clock, link, keys }: Joined) -> Self {
        let (registry, stores) = (node.registry(), node.stores());
        let link = Some((Peers::new(node.view(), keys, &registry), link));
        Self {
            backing: Backing::Cluster(Box::new(node)),
            registry,
            stores,
            clock,
            shards: Vec::new(),
            link,
            reserve: None,
        }
    }
}

impl Backing {
    /// Ends if the data can no longer be kept. A store gives its reason when it is stopped.
    pub async fn failure(&mut self) -> Result<()> {
        match self {
            Self::Store { has_ended, .. } => Ok(_ = has_ended.await),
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
                if let Err(error) = registry.meter(Saving::All) {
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
    let (sessions, pending): (usize, u64) =
        (all().map(Shard::session_count).sum(), all().map(|shard| shard.ledger().pending).sum());
    let retained: usize = shards.iter().map(|own| own[0].broker().retained_count()).sum();
    if sessions + retained > 0 {
        tracing::info!(sessions, pending, retained, "recovered");
    }
}
