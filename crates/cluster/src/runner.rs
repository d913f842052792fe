//! One node's run of one partition: fence, replay, serve, hand over. Each has a thread.

use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use weirmq_engine::{Clock, IdSpace, Partition, Time};
use weirmq_registry::Saving;
use weirmq_store::{LogBuilder, Replica, ScratchDir, StoreHandle, StoreThread};

use crate::RUNTIME;
use crate::commit_stream::Tape;
use crate::error::{Error, Result};
use crate::membership::Stage;
use crate::node::Shared;
use crate::sync_check::SyncCheck;

/// How long a hand-over waits for the last acknowledgements.
const HANDOVER_TIME: Duration = Duration::from_secs(4);

pub(crate) struct Term {
    pub host: Arc<Partition>,
    /// There once it serves.
    store: Arc<OnceLock<StoreHandle>>,
    stop: mpsc::Sender<()>,
    outcome: mpsc::Receiver<Result<()>>,
}

impl Term {
    pub fn begin(shared: &Arc<Shared>, partition: usize, until: Time) -> Self {
        let charter = &shared.cluster.charter;
        let host =
            shared.idle.sibling(IdSpace::part(partition, charter.partitions, charter.highest_id), until);
        let ((stop, stopped), (finish, outcome), store) = (mpsc::channel(), mpsc::channel(), Arc::default());
        let run = Run {
            shared: Arc::clone(shared),
            partition,
            host: Arc::clone(&host),
            store: Arc::clone(&store),
            stop: stop.clone(),
        };
        let work = move || {
            let _ = finish.send(run.serve(&stopped));
            run.shared.changed.notify_one();
        };
        thread::Builder::new()
            .name(format!("partition-{partition}"))
            .spawn(work)
            .expect("a thread can be started");
        Self { host, store, stop, outcome }
    }

    pub fn stage(&self, now: Time) -> Stage {
        match (self.host.lease.is_open(now), self.store.get()) {
            (false, _) => Stage::Stopping,
            (true, None) => Stage::Opening,
            (true, Some(_)) => Stage::Serving,
        }
    }

    pub fn store(&self) -> Option<&StoreHandle> {
        self.store.get()
    }

    pub fn stop(&self) {
        self.host.lease.close();
        let _ = self.stop.send(());
    }

    /// Gives its outcome once it has ended.
    pub fn poll(&self) -> Option<Result<()>> {
        self.outcome.try_recv().ok()
    }
}

struct Run {
    shared: Arc<Shared>,
    partition: usize,
    host: Arc<Partition>,
    store: Arc<OnceLock<StoreHandle>>,
    stop: mpsc::Sender<()>,
}

impl Run {
    fn serve(&self, stopped: &mpsc::Receiver<()>) -> Result<()> {
        let Self { shared, partition, host, .. } = self;
        let store = self.open();
        if let Ok(store) = &store {
            self.store.get_or_init(|| store.handle().clone());
            shared.changed.notify_one();
            let _ = stopped.recv();
        }
        shared.remote.release(host, HANDOVER_TIME);
        let outcome = store.and_then(|store| Ok(store.stop()?));
        if self.store.get().is_some() && host.lease.holds(shared.now()) {
            shared
                .registry
                .meter(Saving::All)
                .unwrap_or_else(|error| tracing::warn!("the latest usage is lost: {error}"));
        }
        host.lease.end();
        // Requests in it hold their brokers, which hold the host.
        drop(host.journal.take());
        shared.registry.give_up(*partition, &shared.idle)?;
        outcome
    }

    fn open(&self) -> Result<StoreThread> {
        let (Self { shared, partition, host, .. }, began) = (self, Instant::now());
        let (tape, is_wanted) = (&shared.cluster.logs[*partition], || host.lease.is_open(shared.now()));
        let end = RUNTIME.block_on(tape.fence(&is_wanted))?;
        let disk = ScratchDir::create(&shared.folder, &format!("partition-{partition:02}"))?;
        let mut draft =
            LogBuilder::new(disk, *shared.max_disk.lock(), weirmq_store::Stamp::now(shared.clock))?;
        let first =
            RUNTIME.block_on(tape.replay(end, &is_wanted, |commit| match commit.bytes.is_empty() {
                _ if !is_wanted() => Err(Error::Lapsed),
                true => Ok(()),
                false => Ok(draft.add(commit.place, &commit.bytes)?),
            }))?;
        let sync_check = shared.cluster.sync_check.clone();
        let writer =
            Writer { tape: tape.clone(), sync_check, end, host: Arc::clone(host), clock: shared.clock };
        let (mut store, recovered) =
            draft.resume(Box::new(writer), first, host, weirmq_store::wall_clock())?;
        shared.registry.refresh()?;
        shared.registry.take_over(*partition, host, &mut store, &recovered, &shared.remote, shared.now())?;
        tracing::debug!(messages = end - first, "took over partition {partition} in {:.2?}", began.elapsed());
        let (host, stop) = (Arc::clone(host), self.stop.clone());
        // Once the store has ended, nothing that waits for it will ever be answered.
        let on_end = move || {
            if host.lease.is_open(Time(0)) {
                host.lease.end();
            }
            let _ = stop.send(());
        };
        Ok(StoreThread::spawn(store, shared.clock, on_end).expect("a thread can be started"))
    }
}

/// The one writer of a partition's stream, until another node fences it.
struct Writer {
    tape: Tape,
    sync_check: SyncCheck,
    end: u64,
    host: Arc<Partition>,
    clock: Clock,
}

impl Writer {
    /// Gives the new end of the stream.
    async fn append(&self, entries: &[u8], first: u64) -> Result<u64> {
        let now = || self.clock.at(Instant::now());
        let holds = || self.host.lease.holds(now());
        let is_open = || self.host.lease.is_open(now());
        self.sync_check.wait(is_open).await?;
        if !holds() {
            return Err(Error::Lapsed);
        }
        let end = self.tape.append(self.end, entries, first, &holds).await?;
        // A server may have restarted with another setting while the write was being retried.
        self.sync_check.wait(|| is_open() && self.sync_check.fault().is_none()).await?;
        Ok(end)
    }
}

impl Replica for Writer {
    fn next_place(&self) -> u64 {
        self.end + 1
    }

    fn commit(&mut self, entries: &[u8], first: u64) -> Result<(), weirmq_store::Error> {
        let outcome = RUNTIME.block_on(self.append(entries, first));
        self.end = outcome.map_err(|error| weirmq_store::Error::Unreplicated(error.to_string()))?;
        Ok(())
    }

    fn trim(&mut self, first: u64) {
        // The next time makes up for it.
        RUNTIME.block_on(self.tape.trim(first)).unwrap_or_else(|error| tracing::warn!("{error}"));
    }
}
