//! Between a cluster and a single server's one log: backups, and restoring them.

use std::path::Path;
use std::sync::Arc;

use weirmq_engine::Partition;
use weirmq_registry::cluster::partition_of;
use weirmq_store::{DataDir, Disk, LogBuilder, MetadataStore, Options, ScratchDir, Snapshot, Store};

use crate::commit_stream::Tape;
use crate::error::{Error, Result};
use crate::metadata::Record;
use crate::node::Shared;
use crate::{Access, Charter, Cluster, RUNTIME, Secrets};

/// About the size of the commits that a restore writes.
const COMMIT_BYTES: usize = 400 << 10;
/// Reads of a stream that its owner trims faster than it can be read.
const TRIES: usize = 10;

/// Reads every partition's stream, each as it stands at one moment, into one log.
pub(crate) fn join_logs(shared: &Shared) -> Result<Snapshot> {
    let draft = |stem| {
        Ok::<_, Error>(LogBuilder::new(
            ScratchDir::create(&shared.folder, stem)?,
            None,
            weirmq_store::Stamp::now(shared.clock),
        )?)
    };
    let (mut whole, host) = (draft("backup")?, Partition::new(1, |_, _| {}));
    for tape in &shared.cluster.logs {
        let read = || {
            let (mut part, end) = (draft("backup-part")?, *RUNTIME.block_on(tape.bounds(&|| true))?.end());
            RUNTIME
                .block_on(tape.replay(end, &|| true, |commit| Ok(part.add(commit.place, &commit.bytes)?)))
                .map(|_| part)
        };
        let part = (1..TRIES)
            .map(|_| read())
            .find(|outcome| !matches!(outcome, Err(Error::Overtaken(_))))
            .unwrap_or_else(read)?;
        let mut entries = Vec::new();
        part.open(&host, weirmq_store::wall_clock())?.0.export(|_, entry| {
            entries.extend_from_slice(entry);
            if entries.len() < COMMIT_BYTES { Ok(()) } else { whole.add(0, &std::mem::take(&mut entries)) }
        })?;
        whole.add(0, &entries)?;
    }
    Ok(whole.open(&host, weirmq_store::wall_clock())?.0.snapshot(weirmq_store::Stamp::now(shared.clock))?)
}

/// Founds a cluster with all that a single server's data directory holds.
pub fn restore(data_dir: &Path, access: &Access, secrets: Secrets) -> Result<()> {
    let (disk, host, wall): (Arc<dyn Disk>, _, _) =
        (DataDir::lock(data_dir)?, Partition::new(1, |_, _| {}), weirmq_store::wall_clock());
    let (mut store, recovered) = Store::open(Arc::clone(&disk), Options::default(), &host, wall)?;
    let mut charter = Charter::new(secrets);
    (charter.is_restoring, charter.highest_id) = (true, host.last_recovered_id().0);
    charter.clock_offset_ms = recovered.now.0 as i64 - wall as i64;

    let nats = RUNTIME.block_on(access.connect())?;
    let (mut cluster, (charters, signed)) =
        RUNTIME.block_on(Cluster::find_or_found(nats, access.replicas, charter.clone()))?;
    if !cluster.charter.is_restoring {
        let cure = "this NATS account has a cluster already. Restore before any node has started, into another account \
                    or after deleting the streams WEIRMQ_*";
        return Err(Error::Unfit(cure.into()));
    }
    let mut logs = cluster.logs.iter().map(Filling::begin).collect::<Result<Vec<_>>>()?;
    let count = logs.len();
    store.export(|broker, entry| {
        let log = &mut logs[partition_of(broker, count)];
        log.bytes.extend_from_slice(entry);
        let sent = if log.bytes.len() < COMMIT_BYTES { Ok(()) } else { log.send() };
        sent.map_err(|error| weirmq_store::Error::Unreplicated(error.to_string()))
    })?;
    let mut directory = Filling::begin(&cluster.directory)?;
    directory.bytes = Record::all(&MetadataStore::open(disk)?)?.encode();
    logs.into_iter().chain([directory]).try_for_each(Filling::finish)?;
    charter.is_restoring = false;
    cluster.charter = charter;
    RUNTIME.block_on(cluster.sign(&charters, signed))
}

/// A stream that is being restored. What a restore that was cut short has left in it is trimmed off.
struct Filling {
    tape: Tape,
    first: u64,
    end: u64,
    bytes: Vec<u8>,
}

impl Filling {
    fn begin(tape: &Tape) -> Result<Self> {
        let end = RUNTIME.block_on(tape.fence(&|| true))?;
        Ok(Self { tape: tape.clone(), first: end + 1, end, bytes: Vec::new() })
    }

    fn send(&mut self) -> Result<()> {
        self.end = RUNTIME.block_on(self.tape.append(
            self.end,
            &std::mem::take(&mut self.bytes),
            self.first,
            &|| true,
        ))?;
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        self.send()?;
        RUNTIME.block_on(self.tape.trim(self.first))
    }
}
