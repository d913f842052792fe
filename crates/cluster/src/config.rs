//! What is settled once, when a cluster is founded. **This is a stored format:** see `docs/cluster.md`.

use serde::{Deserialize, Serialize};
use weirmq_engine::Time;

use crate::commit_stream::Tape;
use crate::error::{Error, Result};
use crate::monitor::MonitorSettings;
use crate::nats::{Access, Nats};
use crate::sync_check::SyncCheck;
use crate::{FORMAT_VERSION, RUNTIME};

const PARTITIONS: usize = 16;
const REPLICAS: usize = 3;
/// Only the newest is read. The others are for whoever looks into a fault.
const ROSTERS_KEPT: i64 = 60;

#[derive(Clone, Serialize, Deserialize)]
pub struct Charter {
    format: u32,
    pub partitions: usize,
    pub secrets: Secrets,
    /// No node may join until it has ended.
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

impl Charter {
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
    pub fn time_at(&self, wall: u64) -> Time {
        Time(wall.saturating_add_signed(self.clock_offset_ms))
    }
}

/// A cluster that this program is connected to.
pub struct Cluster {
    pub charter: Charter,
    pub(crate) roster: Tape,
    pub(crate) directory: Tape,
    /// By partition.
    pub(crate) logs: Vec<Tape>,
    pub(crate) sync_check: SyncCheck,
}

impl Cluster {
    /// Finds the cluster, or founds it with these secrets. After an error that may pass, call it again.
    /// Without `monitors`, NATS's sync setting is accepted whatever it is.
    pub async fn enter(access: Access, monitors: Option<MonitorSettings>, secrets: Secrets) -> Result<Self> {
        let entering = RUNTIME.spawn(async move {
            let nats = access.connect().await?;
            let sync_check = SyncCheck::start(&nats.client, monitors).await?;
            let (cluster, _) = Self::find_or_found(nats, access.replicas, Charter::new(secrets)).await?;
            match cluster.charter.is_restoring {
                true => Err(Error::unanswered(
                    "a whole cluster",
                    "`weirmq restore` is under way. If it was cut short, run it again",
                )),
                false => Ok(Self { sync_check, ..cluster }),
            }
        });
        entering.await.expect("nothing here panics")
    }

    /// With it come the charter's stream, and where that ends.
    pub(crate) async fn find_or_found(
        nats: Nats,
        replicas: Option<usize>,
        draft: Charter,
    ) -> Result<(Self, (Tape, u64))> {
        let (tape, is_single) =
            (Tape::new(&nats, "charter").await, nats.client.server_info().cluster.is_none());
        let replicas = replicas.unwrap_or(if is_single { 1 } else { REPLICAS });
        tape.create(replicas, Some(1)).await?;
        if let (end, Some(bytes)) = tape.newest().await? {
            #[derive(Deserialize)]
            struct Version {
                format: u32,
            }
            let Version { format } = serde_json::from_slice(&bytes).map_err(|_| tape.foreign(end))?;
            if format > FORMAT_VERSION {
                return Err(Error::Newer(format));
            }
            let charter = serde_json::from_slice(&bytes).map_err(|_| tape.foreign(end))?;
            return Ok((Self::new(&nats, charter).await, (tape, end)));
        }
        // Streams are made only here, so one that is lost later is never replaced by an empty one.
        let cluster = Self::new(&nats, draft).await;
        cluster.roster.create(replicas, Some(ROSTERS_KEPT)).await?;
        for stream in cluster.logs.iter().chain([&cluster.directory]) {
            stream.create(replicas, None).await?;
        }
        cluster.sign(&tape, 0).await?;
        if replicas < REPLICAS {
            tracing::warn!(
                "the new cluster's streams have {replicas} of {REPLICAS} replicas, so it stops when a NATS server does"
            );
        }
        Ok((cluster, (tape, 1)))
    }

    pub(crate) async fn sign(&self, tape: &Tape, end: u64) -> Result<()> {
        tape.offer(end, &serde_json::to_vec(&self.charter).expect("this type always encodes")).await
    }

    async fn new(nats: &Nats, charter: Charter) -> Self {
        let mut logs = Vec::new();
        for partition in 0..charter.partitions {
            logs.push(Tape::new(nats, &format!("log_{partition:02}")).await);
        }
        Self {
            charter,
            roster: Tape::new(nats, "roster").await,
            directory: Tape::new(nats, "directory").await,
            logs,
            sync_check: SyncCheck::default(),
        }
    }
}
