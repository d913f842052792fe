//! What is fixed when a cluster is created. **This is a stored format:** see `docs/cluster.md`.

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::{Deserialize, Serialize};
use weirmq_engine::Time;
use weirmq_net::LinkKeys;

use crate::commit_stream::CommitStream;
use crate::error::{Error, Result};
use crate::monitor::MonitorSettings;
use crate::nats::{Nats, NatsAccess};
use crate::sync_check::SyncCheck;
use crate::{FORMAT_VERSION, RUNTIME};

const PARTITIONS: usize = 16;
const REPLICAS: usize = 3;
/// Only the newest is read. The others are for whoever looks into a fault.
const MEMBERSHIPS_KEPT: i64 = 60;

#[derive(Clone, Serialize, Deserialize)]
pub struct ClusterConfig {
    format: u32,
    pub partitions: usize,
    pub secrets: Secrets,
    /// No node may join while a restore is filling the streams.
    pub(crate) is_restoring: bool,
    /// From a restored server: its highest id, and how far its time was ahead of the wall clock.
    pub(crate) highest_id: u64,
    pub(crate) clock_offset_ms: i64,
}

/// Certificates and keys are in PEM.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secrets {
    pub operator_token: String,
    pub ca_certificate: String,
    pub ca_key: String,
    pub link_certificate: String,
    pub link_key: String,
}

impl Secrets {
    pub(crate) fn link_keys(&self) -> Result<LinkKeys> {
        let unusable = |error: &dyn std::fmt::Display| Error::Unusable(error.to_string());
        let certificate = CertificateDer::from_pem_slice(self.link_certificate.as_bytes())
            .map_err(|error| unusable(&error))?;
        let key =
            PrivateKeyDer::from_pem_slice(self.link_key.as_bytes()).map_err(|error| unusable(&error))?;
        LinkKeys::new(certificate, key).map_err(|error| unusable(&error))
    }
}

impl ClusterConfig {
    pub(crate) fn new(secrets: Secrets) -> Self {
        Self {
            format: FORMAT_VERSION,
            partitions: PARTITIONS,
            secrets,
            is_restoring: false,
            highest_id: 0,
            clock_offset_ms: 0,
        }
    }

    /// The engine's time at this reading of the wall clock. It is the same on all nodes whose clocks agree.
    pub(crate) fn time_at(&self, wall: u64) -> Time {
        Time(wall.saturating_add_signed(self.clock_offset_ms))
    }
}

/// A cluster that this program is connected to.
pub struct Cluster {
    pub(crate) config: ClusterConfig,
    pub(crate) membership: CommitStream,
    pub(crate) metadata: CommitStream,
    /// By partition.
    pub(crate) logs: Vec<CommitStream>,
    pub(crate) sync_check: SyncCheck,
}

impl Cluster {
    /// Finds the cluster, or creates it with these secrets. After a transient error, call it again.
    /// Without `monitors`, NATS's sync setting is accepted whatever it is.
    pub async fn connect(
        access: NatsAccess,
        monitors: Option<MonitorSettings>,
        secrets: Secrets,
    ) -> Result<Self> {
        let connecting = RUNTIME.spawn(async move {
            let nats = access.connect().await?;
            let sync_check = SyncCheck::start(&nats.client, monitors).await?;
            let (cluster, _) =
                Self::open_or_create(nats, access.replicas, ClusterConfig::new(secrets)).await?;
            if cluster.config.is_restoring {
                let why = "`weirmq restore` is under way. If it was cut short, run it again";
                return Err(Error::unanswered("a whole cluster", why));
            }
            Ok(Self { sync_check, ..cluster })
        });
        connecting.await.expect("nothing here panics")
    }

    /// With it come the stream of its config, and where that ends.
    pub(crate) async fn open_or_create(
        nats: Nats,
        replicas: Option<usize>,
        proposed: ClusterConfig,
    ) -> Result<(Self, (CommitStream, u64))> {
        let stream = CommitStream::new(&nats, "charter").await;
        let is_single = nats.client.server_info().cluster.is_none();
        let replicas = replicas.unwrap_or(if is_single { 1 } else { REPLICAS });
        stream.create(replicas, Some(1)).await?;
        if let (end, Some(bytes)) = stream.newest().await? {
            #[derive(Deserialize)]
            struct Version {
                format: u32,
            }
            let Version { format } = serde_json::from_slice(&bytes).map_err(|_| stream.foreign(end))?;
            if format > FORMAT_VERSION {
                return Err(Error::NewerFormat(format));
            }
            let config = serde_json::from_slice(&bytes).map_err(|_| stream.foreign(end))?;
            return Ok((Self::new(&nats, config).await, (stream, end)));
        }
        // Streams are made only here, so one that is lost later is never replaced by an empty one.
        let cluster = Self::new(&nats, proposed).await;
        cluster.membership.create(replicas, Some(MEMBERSHIPS_KEPT)).await?;
        for data in cluster.logs.iter().chain([&cluster.metadata]) {
            data.create(replicas, None).await?;
        }
        cluster.write_config(&stream, 0).await?;
        if replicas < REPLICAS {
            tracing::warn!(
                "the new cluster's streams have {replicas} of {REPLICAS} replicas, so it stops when a NATS server does"
            );
        }
        Ok((cluster, (stream, 1)))
    }

    pub(crate) async fn write_config(&self, stream: &CommitStream, end: u64) -> Result<()> {
        stream.try_append(end, &serde_json::to_vec(&self.config).expect("this type always encodes")).await
    }

    async fn new(nats: &Nats, config: ClusterConfig) -> Self {
        let mut logs = Vec::new();
        for partition in 0..config.partitions {
            logs.push(CommitStream::new(nats, &format!("log_{partition:02}")).await);
        }
        Self {
            config,
            membership: CommitStream::new(nats, "roster").await,
            metadata: CommitStream::new(nats, "directory").await,
            logs,
            sync_check: SyncCheck::default(),
        }
    }
}
