//! Finding a cluster's streams in NATS, or founding them.

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use serde::Deserialize;

use crate::config::{ClusterConfig, Founding};
use crate::error::{Error, Result};
use crate::identity::IdentityFile;
use crate::monitor::{MonitorSettings, Monitors};
use crate::nats::{Connections, NatsAccess};
use crate::storage::NatsStorage;
use crate::streams::{CommitStream, LeaseStream, ReplayBudget};
use crate::sync_check::SyncCheck;
use crate::{FORMAT_VERSION, RUNTIME, upgrade};

const REPLICAS: usize = 3;
/// Only the newest is read. The others are for whoever looks into a fault.
const MEMBERSHIPS_KEPT: i64 = 10;
/// How many streams are made at once.
const CONCURRENT_CREATIONS: usize = 4;

/// A cluster that a node is connected to.
pub struct Cluster {
    pub(crate) streams: ClusterStreams,
    pub(crate) identity: IdentityFile,
    pub(crate) sync_check: SyncCheck,
    pub(crate) storage: Arc<NatsStorage>,
}

/// The stream that holds a cluster's [`ClusterConfig`].
pub(crate) struct ConfigStream {
    pub commits: CommitStream,
    connections: Connections,
    budget: ReplayBudget,
}

pub(crate) struct ClusterStreams {
    pub config: ClusterConfig,
    /// The sequence at which `config` was read or written.
    config_sequence: u64,
    pub config_stream: ConfigStream,
    pub leases: LeaseStream,
    pub membership: CommitStream,
    pub metadata: CommitStream,
    /// By partition.
    pub logs: Vec<CommitStream>,
}

impl Cluster {
    /// Finds the cluster. It founds one only if `folder` has never belonged to any. After a transient error, call it
    /// again.
    pub async fn connect(
        access: NatsAccess,
        monitors: Option<MonitorSettings>,
        founding: Founding,
        folder: PathBuf,
    ) -> Result<Self> {
        RUNTIME.spawn(Self::join(access, monitors, founding, folder)).await.expect("nothing here panics")
    }

    async fn join(
        access: NatsAccess,
        monitors: Option<MonitorSettings>,
        founding: Founding,
        folder: PathBuf,
    ) -> Result<Self> {
        let mut identity = IdentityFile::read(folder)?;
        let connections = access.connect_all().await?;
        let requires_sync = monitors.as_ref().is_some_and(|settings| settings.requires_sync);
        let monitors = Monitors::connect(monitors).await?;
        let sync_check =
            SyncCheck::start(&connections.data.client, monitors.clone().filter(|_| requires_sync)).await?;
        let config_stream = ConfigStream::new(connections.clone()).await;
        let mut streams = if identity.has_belonged_to_a_cluster() {
            let found = identity.expect_config(&config_stream).await?;
            config_stream.open(found).await
        } else {
            config_stream.open_or_found(ClusterConfig::new(&founding), founding.replicas).await?
        };
        if streams.config.is_restoring {
            let why = "`weirmq restore` is under way. If it was cut short, run it again";
            return Err(Error::unanswered("a whole cluster", why));
        }
        identity.adopt(&streams, &founding.secrets).await?;
        let replicas = streams.replicas().await?;
        if streams.config.format < FORMAT_VERSION {
            upgrade::from_format_1(&mut streams, replicas).await?;
        }
        let partitions = streams.config.partitions;
        if founding.partitions.is_some_and(|wanted| wanted != partitions) {
            tracing::warn!("cluster.partitions has no effect: this cluster was founded with {partitions}");
        }
        identity.save(&streams)?;
        let storage = NatsStorage::start(connections.data, monitors, partitions, replicas).await;
        Ok(Self { streams, identity, sync_check, storage })
    }
}

impl ConfigStream {
    pub async fn new(connections: Connections) -> Self {
        let budget = ReplayBudget::new(&connections.replay);
        Self {
            commits: CommitStream::new(&connections.control, &budget, "charter").await,
            connections,
            budget,
        }
    }

    /// The configuration with its sequence, unless NATS has none.
    pub async fn read(&self) -> Result<Option<(u64, ClusterConfig)>> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        let (sequence, bytes) = match self.commits.newest().await {
            Ok((sequence, Some(bytes))) => (sequence, bytes),
            Ok((_, None)) | Err(Error::NoStream(_)) => return Ok(None),
            Err(error) => return Err(error),
        };
        let foreign = |_| self.commits.stream.foreign(sequence);
        let Version { format } = serde_json::from_slice(&bytes).map_err(foreign)?;
        if format > FORMAT_VERSION {
            return Err(Error::NewerFormat(format));
        }
        Ok(Some((sequence, serde_json::from_slice(&bytes).map_err(foreign)?)))
    }

    pub async fn open_or_found(
        self,
        proposed: ClusterConfig,
        replicas: Option<usize>,
    ) -> Result<ClusterStreams> {
        let is_single = self.connections.data.client.server_info().cluster.is_none();
        let replicas = replicas.unwrap_or(if is_single { 1 } else { REPLICAS });
        self.commits.create(replicas, Some(1)).await?;
        if let Some(found) = self.read().await? {
            return Ok(self.open(found).await);
        }
        // Streams are made only here, so one that is lost later is never replaced by an empty one.
        let mut streams = self.open((0, proposed)).await;
        streams.leases.create(replicas).await?;
        streams.membership.create(replicas, Some(MEMBERSHIPS_KEPT)).await?;
        streams.metadata.create(replicas, None).await?;
        let creations = Vec::from_iter(streams.logs.iter().map(|log| log.create(replicas, None)));
        futures_util::stream::iter(creations).buffered(CONCURRENT_CREATIONS).try_collect::<()>().await?;
        streams.write_config().await?;
        tracing::info!(
            "NATS had no cluster, so a new one with {} partitions has been founded",
            streams.logs.len()
        );
        if replicas < REPLICAS {
            tracing::warn!(
                "the new cluster's streams have {replicas} of {REPLICAS} replicas, so it stops when a NATS server does"
            );
        }
        Ok(streams)
    }

    async fn open(self, (config_sequence, config): (u64, ClusterConfig)) -> ClusterStreams {
        let Self { connections: Connections { data, control, .. }, budget, .. } = &self;
        let mut logs = Vec::new();
        for partition in 0..config.partitions {
            logs.push(CommitStream::new(data, budget, &format!("log_{partition:02}")).await);
        }
        ClusterStreams {
            config,
            config_sequence,
            leases: LeaseStream::new(control).await,
            membership: CommitStream::new(control, budget, "roster").await,
            metadata: CommitStream::new(data, budget, "directory").await,
            logs,
            config_stream: self,
        }
    }
}

impl ClusterStreams {
    pub async fn replicas(&self) -> Result<usize> {
        Ok(self.membership.stream.info().await?.config.num_replicas)
    }

    /// Stores [`Self::config`], unless another program has changed it since it was read.
    pub async fn write_config(&mut self) -> Result<()> {
        let bytes = serde_json::to_vec(&self.config).expect("this type always encodes");
        self.config_stream.commits.try_append(self.config_sequence, &bytes).await?;
        self.config_sequence += 1;
        Ok(())
    }
}
