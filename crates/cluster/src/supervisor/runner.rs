//! One node's run of one partition: fence, replay, serve, hand over. Each has a thread.

use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use parking_lot::Mutex;
use weirmq_engine::{IdSpace, Partition, Time};
use weirmq_registry::SaveUsage;
use weirmq_store::{Disk, LogBuilder, MIN_DISK_BYTES, Replica, ScratchDir, StoreHandle, StoreThread};

use super::membership::Stage;
use crate::RUNTIME;
use crate::error::{Error, Result};
use crate::node::NodeShared;
use crate::storage::PartitionStorage;
use crate::streams::{CommitStream, MESSAGE_OVERHEAD_BYTES};
use crate::sync_check::SyncCheck;

/// How long a hand-over waits for the last acknowledgements.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(4);

pub(crate) struct PartitionRunner {
    partition: Arc<Partition>,
    /// Set once it serves.
    store: Arc<OnceLock<StoreHandle>>,
    stop: mpsc::Sender<()>,
    outcome: mpsc::Receiver<Result<()>>,
}

impl PartitionRunner {
    /// `until` is when this node's lease runs out, unless it is renewed. With `may_decline`, another node could take
    /// the partition, so it is not replayed onto a disk that it would fill.
    pub fn start(shared: &Arc<NodeShared>, index: usize, until: Time, may_decline: bool) -> Self {
        let config = &shared.cluster.streams.config;
        let partition =
            shared.idle.sibling(IdSpace::part(index, config.partitions, config.highest_id), until);
        let (stop, stopped) = mpsc::channel();
        let (finish, outcome) = mpsc::channel();
        let store = Arc::default();
        let run = RunnerThread {
            shared: Arc::clone(shared),
            index,
            may_decline,
            partition: Arc::clone(&partition),
            store: Arc::clone(&store),
            stop: stop.clone(),
        };
        let work = move || {
            let _ = finish.send(run.serve(&stopped));
            run.shared.changed.notify_one();
        };
        thread::Builder::new()
            .name(format!("partition-{index}"))
            .spawn(work)
            .expect("a thread can be started");
        Self { partition, store, stop, outcome }
    }

    pub fn partition(&self) -> &Partition {
        &self.partition
    }

    pub fn stage(&self) -> Stage {
        match (self.partition.lease.is_open(), self.store.get()) {
            (false, _) => Stage::Stopping,
            (true, None) => Stage::Opening,
            (true, Some(_)) => Stage::Serving,
        }
    }

    pub fn store(&self) -> Option<&StoreHandle> {
        self.store.get()
    }

    pub fn stop(&self) {
        self.partition.lease.close();
        let _ = self.stop.send(());
    }

    /// Gives its outcome once it has ended.
    pub fn poll(&self) -> Option<Result<()>> {
        self.outcome.try_recv().ok()
    }
}

struct RunnerThread {
    shared: Arc<NodeShared>,
    index: usize,
    may_decline: bool,
    partition: Arc<Partition>,
    store: Arc<OnceLock<StoreHandle>>,
    stop: mpsc::Sender<()>,
}

impl RunnerThread {
    fn serve(&self, stopped: &mpsc::Receiver<()>) -> Result<()> {
        let Self { shared, index, partition, .. } = self;
        let store = self.open();
        if let Ok(store) = &store {
            self.store.get_or_init(|| store.handle().clone());
            shared.changed.notify_one();
            let _ = stopped.recv();
        }
        shared.workers.release(partition, HANDOVER_TIMEOUT);
        let outcome = store.and_then(|store| Ok(store.stop()?));
        if self.store.get().is_some()
            && partition.lease.holds(shared.now())
            && let Err(error) = shared.registry.record_usage(SaveUsage::Yes)
        {
            tracing::warn!("the latest usage is lost: {error}");
        }
        partition.lease.end();
        // Requests in the journal hold their brokers, which hold the partition, so it would never be freed.
        drop(partition.journal.take());
        shared.registry.write().stop_partition(*index, &shared.idle)?;
        outcome
    }

    fn open(&self) -> Result<StoreThread> {
        let Self { shared, index, partition, .. } = self;
        let began = Instant::now();
        let cluster = &shared.cluster;
        let stream = &cluster.streams.logs[*index];
        let is_wanted = || partition.lease.is_open();
        let max_disk = *shared.max_disk.lock();
        let disk = ScratchDir::create(&shared.folder, &format!("partition-{index:02}"))?;
        let size = RUNTIME.block_on(stream.size(&is_wanted));
        // A fence would hide that the stream has gone back.
        RUNTIME.block_on(cluster.identity.check_log(&stream.stream))?;
        let _claim = shared.disk_claims.claim(size?, &*disk, max_disk, self.may_decline)?;
        let end = RUNTIME.block_on(stream.fence(&is_wanted))?;
        let storage = cluster.storage.for_partition();
        let stamp = weirmq_store::Stamp::now(shared.clock);
        let mut builder = LogBuilder::new(disk, max_disk, Some(Arc::clone(&storage) as _), stamp)?;
        let first = RUNTIME.block_on(stream.replay(end, &is_wanted, |commit| {
            if !is_wanted() {
                return Err(Error::LeaseLapsed);
            }
            // An empty commit is a fence.
            if !commit.bytes.is_empty() {
                builder.add(commit.place, &commit.bytes)?;
            }
            Ok(())
        }))?;
        let writer = StreamWriter {
            commits: stream.clone(),
            sync_check: cluster.sync_check.clone(),
            storage,
            end,
            partition: Arc::clone(partition),
        };
        let (mut store, recovered) =
            builder.resume(Box::new(writer), first, partition, weirmq_store::wall_clock())?;
        shared.registry.refresh()?;
        shared.registry.write().start_partition(
            *index,
            partition,
            &mut store,
            &recovered,
            &shared.workers,
            shared.now(),
        )?;
        tracing::debug!(messages = end - first, "took over partition {index} in {:.2?}", began.elapsed());
        let partition = Arc::clone(partition);
        let stop = self.stop.clone();
        // Once the store has ended, nothing that waits for it will ever be answered.
        let on_end = move || {
            if partition.lease.is_open() {
                partition.lease.end();
            }
            let _ = stop.send(());
        };
        Ok(StoreThread::spawn(store, shared.clock, on_end).expect("a thread can be started"))
    }
}

/// The disk space that the partitions which are being replayed are about to take.
#[derive(Default)]
pub(crate) struct DiskClaims(Mutex<u64>);

struct DiskClaim<'a> {
    claims: &'a DiskClaims,
    bytes: u64,
}

impl DiskClaims {
    fn claim(
        &self,
        log_bytes: u64,
        disk: &dyn Disk,
        max_disk: Option<u64>,
        may_decline: bool,
    ) -> Result<DiskClaim<'_>> {
        // Besides the log there are the index and the reserve.
        let bytes = log_bytes + log_bytes / 4 + MIN_DISK_BYTES / 2;
        let mut claimed = self.0.lock();
        let free = disk.space().map_or(u64::MAX, |space| space.free).saturating_sub(*claimed);
        let limit = max_disk.unwrap_or(u64::MAX);
        if may_decline && (bytes > free || log_bytes > limit) {
            return Err(Error::NoDiskRoom { needed: ByteSize(bytes), room: ByteSize(free.min(limit)) });
        }
        *claimed += bytes;
        Ok(DiskClaim { claims: self, bytes })
    }
}

impl Drop for DiskClaim<'_> {
    fn drop(&mut self) {
        *self.claims.0.lock() -= self.bytes;
    }
}

/// The one writer of a partition's stream, until another node fences it.
struct StreamWriter {
    commits: CommitStream,
    sync_check: SyncCheck,
    storage: Arc<PartitionStorage>,
    end: u64,
    partition: Arc<Partition>,
}

impl StreamWriter {
    /// Gives the new end of the stream. It goes on while the lease is overdue, as a new owner's fence would stop it.
    async fn append(&self, entries: &[u8], first: u64) -> Result<u64> {
        let lease = &self.partition.lease;
        self.sync_check.wait(|| lease.is_open()).await?;
        if lease.has_ended() {
            return Err(Error::LeaseLapsed);
        }
        let bytes = entries.len() as u64 + MESSAGE_OVERHEAD_BYTES;
        self.storage.record_sent(bytes);
        let end = self.commits.append(self.end, entries, first, &|| !lease.has_ended()).await?;
        self.storage.record_stored(bytes);
        // A server may have restarted with another setting while the write was being retried.
        self.sync_check.wait(|| lease.is_open() && !self.sync_check.has_unsynced_server()).await?;
        Ok(end)
    }
}

impl Replica for StreamWriter {
    fn next_sequence(&self) -> u64 {
        self.end + 1
    }

    fn commit(&mut self, entries: &[u8], first: u64) -> Result<(), weirmq_store::Error> {
        let outcome = RUNTIME.block_on(self.append(entries, first));
        self.end = outcome.map_err(|error| weirmq_store::Error::Unreplicated(error.to_string()))?;
        Ok(())
    }

    fn trim(&mut self, first: u64) {
        // After a failure, the next trim deletes these messages too.
        if let Err(error) = RUNTIME.block_on(self.commits.stream.trim(first)) {
            tracing::warn!("{error}");
        }
    }
}
