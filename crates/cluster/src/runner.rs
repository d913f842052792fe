//! One node's run of one partition: fence, replay, serve, hand over. Each has a thread.

use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use weirmq_engine::{Clock, IdSpace, Partition, Time};
use weirmq_registry::SaveUsage;
use weirmq_store::{LogBuilder, Replica, ScratchDir, StoreHandle, StoreThread};

use crate::RUNTIME;
use crate::commit_stream::CommitStream;
use crate::error::{Error, Result};
use crate::membership::Stage;
use crate::node::NodeShared;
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
    /// `until` is when this node's lease ends, unless it is renewed.
    pub fn start(shared: &Arc<NodeShared>, index: usize, until: Time) -> Self {
        let config = &shared.cluster.config;
        let partition =
            shared.idle.sibling(IdSpace::part(index, config.partitions, config.highest_id), until);
        let (stop, stopped) = mpsc::channel();
        let (finish, outcome) = mpsc::channel();
        let store = Arc::default();
        let run = RunnerThread {
            shared: Arc::clone(shared),
            index,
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

    pub fn stage(&self, now: Time) -> Stage {
        match (self.partition.lease.is_open(now), self.store.get()) {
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
        let stream = &shared.cluster.logs[*index];
        let is_wanted = || partition.lease.is_open(shared.now());
        let end = RUNTIME.block_on(stream.fence(&is_wanted))?;
        let disk = ScratchDir::create(&shared.folder, &format!("partition-{index:02}"))?;
        let mut builder =
            LogBuilder::new(disk, *shared.max_disk.lock(), weirmq_store::Stamp::now(shared.clock))?;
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
        let sync_check = shared.cluster.sync_check.clone();
        let writer = StreamWriter {
            stream: stream.clone(),
            sync_check,
            end,
            partition: Arc::clone(partition),
            clock: shared.clock,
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
            if partition.lease.is_open(Time(0)) {
                partition.lease.end();
            }
            let _ = stop.send(());
        };
        Ok(StoreThread::spawn(store, shared.clock, on_end).expect("a thread can be started"))
    }
}

/// The one writer of a partition's stream, until another node fences it.
struct StreamWriter {
    stream: CommitStream,
    sync_check: SyncCheck,
    end: u64,
    partition: Arc<Partition>,
    clock: Clock,
}

impl StreamWriter {
    /// Gives the new end of the stream.
    async fn append(&self, entries: &[u8], first: u64) -> Result<u64> {
        let now = || self.clock.at(Instant::now());
        let holds = || self.partition.lease.holds(now());
        let is_open = || self.partition.lease.is_open(now());
        self.sync_check.wait(is_open).await?;
        if !holds() {
            return Err(Error::LeaseLapsed);
        }
        let end = self.stream.append(self.end, entries, first, &holds).await?;
        // A server may have restarted with another setting while the write was being retried.
        self.sync_check.wait(|| is_open() && self.sync_check.fault().is_none()).await?;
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
        if let Err(error) = RUNTIME.block_on(self.stream.trim(first)) {
            tracing::warn!("{error}");
        }
    }
}
