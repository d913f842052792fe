//! Between a cluster and a single server's one log: backups, and restoring them.

use std::path::Path;
use std::sync::Arc;

use bytesize::ByteSize;
use weirmq_engine::Partition;
use weirmq_registry::partition_of;
use weirmq_store::{DataDir, Disk, LogBuilder, MetadataStore, Options, ScratchDir, Snapshot, Store};

use crate::cluster::{ClusterStreams, ConfigStream};
use crate::config::{ClusterConfig, Founding};
use crate::error::{Error, Result};
use crate::metadata::Record;
use crate::monitor::{MonitorSettings, Monitors};
use crate::nats::Nats;
use crate::node::NodeShared;
use crate::storage::NatsStorage;
use crate::streams::CommitStream;
use crate::{NatsAccess, RUNTIME};

/// About the size of the commits that a restore writes.
const COMMIT_BYTES: usize = 400 << 10;
/// How often a stream is read again because its owner has trimmed it during the read.
const TRIES: usize = 10;

/// Reads every partition's stream, each as it stands at one moment, into one log.
pub(crate) fn merge_logs(shared: &NodeShared) -> Result<Snapshot> {
    let new_log = |stem| {
        Ok::<_, Error>(LogBuilder::new(
            ScratchDir::create(&shared.folder, stem)?,
            None,
            None,
            weirmq_store::Stamp::now(shared.clock),
        )?)
    };
    let mut whole = new_log("backup")?;
    let partition = Partition::new(1, |_, _| {});
    for stream in &shared.cluster.streams.logs {
        let read = || {
            let mut part = new_log("backup-part")?;
            let end = *RUNTIME.block_on(stream.bounds(&|| true))?.end();
            RUNTIME
                .block_on(stream.replay(end, &|| true, |commit| Ok(part.add(commit.place, &commit.bytes)?)))
                .map(|_| part)
        };
        let part = (1..TRIES)
            .map(|_| read())
            .find(|outcome| !matches!(outcome, Err(Error::WriteConflict(_))))
            .unwrap_or_else(read)?;
        let mut entries = Vec::new();
        part.open(&partition, weirmq_store::wall_clock())?.0.export(|_, entry| {
            entries.extend_from_slice(entry);
            if entries.len() < COMMIT_BYTES { Ok(()) } else { whole.add(0, &std::mem::take(&mut entries)) }
        })?;
        whole.add(0, &entries)?;
    }
    Ok(whole
        .open(&partition, weirmq_store::wall_clock())?
        .0
        .snapshot(weirmq_store::Stamp::now(shared.clock))?)
}

/// Creates a cluster with all that a single server's data directory holds. With `monitors`, it first makes sure
/// that NATS has room for it.
pub fn restore(
    data_dir: &Path,
    access: &NatsAccess,
    monitors: Option<MonitorSettings>,
    founding: &Founding,
) -> Result<()> {
    let disk: Arc<dyn Disk> = DataDir::lock(data_dir)?;
    let partition = Partition::new(1, |_, _| {});
    let wall = weirmq_store::wall_clock();
    let (mut store, recovered) = Store::open(Arc::clone(&disk), Options::default(), &partition, wall)?;
    let mut config = ClusterConfig::new(founding);
    config.restored_at = Some(wall);
    config.is_restoring = true;
    config.highest_id = partition.last_recovered_id().0;
    config.clock_offset_ms = recovered.now.0 as i64 - wall as i64;

    let connections = RUNTIME.block_on(access.connect_all())?;
    let mut cluster = RUNTIME.block_on(async {
        let stream = ConfigStream::new(connections.clone()).await;
        stream.open_or_found(config.clone(), founding.replicas).await
    })?;
    if !cluster.config.is_restoring {
        let fix = "this NATS account has a cluster already. Restore before any node has started, into another account \
                    or after deleting the streams WEIRMQ_*";
        return Err(Error::Unusable(fix.into()));
    }
    let rows = Record::all(&MetadataStore::open(disk)?)?.encode();
    let mut size = rows.len();
    store.export(|_, entry| {
        size += entry.len();
        Ok(())
    })?;
    RUNTIME.block_on(make_room(&cluster, connections.data, monitors, size))?;
    let mut logs = cluster.logs.iter().map(RestoredStream::begin).collect::<Result<Vec<_>>>()?;
    let count = logs.len();
    store.export(|broker, entry| {
        let log = &mut logs[partition_of(broker, count)];
        log.bytes.extend_from_slice(entry);
        let sent = if log.bytes.len() < COMMIT_BYTES { Ok(()) } else { log.send() };
        sent.map_err(|error| weirmq_store::Error::Unreplicated(error.to_string()))
    })?;
    let mut metadata = RestoredStream::begin(&cluster.metadata)?;
    metadata.bytes = rows;
    logs.into_iter().chain([metadata]).try_for_each(RestoredStream::finish)?;
    // A restore that was cut short has already fixed the format and the number of partitions.
    cluster.config =
        ClusterConfig { is_restoring: false, format: cluster.config.format, partitions: count, ..config };
    RUNTIME.block_on(cluster.write_config())
}

/// Deletes what a restore that was cut short has left, and fails if there is no room for `size` bytes after that.
async fn make_room(
    cluster: &ClusterStreams,
    nats: Nats,
    monitors: Option<MonitorSettings>,
    size: usize,
) -> Result<()> {
    for commits in cluster.logs.iter().chain([&cluster.metadata]) {
        commits.stream.trim(commits.bounds(&|| true).await?.end() + 1).await?;
    }
    let monitors = Monitors::connect(monitors).await?;
    let storage = NatsStorage::start(nats, monitors, cluster.logs.len(), cluster.replicas().await?).await;
    storage.check_addition(size).map_err(|error| {
        Error::Unusable(format!("the backup needs {}, and with that {error}", ByteSize(size as u64)))
    })
}

/// A stream that is being restored.
struct RestoredStream {
    commits: CommitStream,
    first: u64,
    end: u64,
    bytes: Vec<u8>,
}

impl RestoredStream {
    fn begin(stream: &CommitStream) -> Result<Self> {
        let end = RUNTIME.block_on(stream.fence(&|| true))?;
        Ok(Self { commits: stream.clone(), first: end + 1, end, bytes: Vec::new() })
    }

    fn send(&mut self) -> Result<()> {
        self.end = RUNTIME.block_on(self.commits.append(
            self.end,
            &std::mem::take(&mut self.bytes),
            self.first,
            &|| true,
        ))?;
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        self.send()?;
        RUNTIME.block_on(self.commits.stream.trim(self.first))
    }
}
