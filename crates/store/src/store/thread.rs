//! The threads that run the store.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use weirmq_engine::Clock;
use weirmq_engine::journal::{Journal, Urgency};

use super::Store;
use crate::clock::Stamp;
use crate::error::Error;
use crate::log::Snapshot;
use crate::pipeline::{Committer, Flusher, Indexer, Shared, StoreStats};

/// How often an idle indexer looks for work that has become due.
const INDEXER_TICK: Duration = Duration::from_millis(200);
/// How often a commit that found no space is tried again.
const COMMIT_RETRY_DELAY: Duration = Duration::from_millis(20);
/// After a commit of this size, the committer pauses so that the next batch can grow. Under load that saves
/// syncs and wake-ups.
const BUSY_COMMIT_BYTES: u64 = 8 << 10;
const BUSY_PAUSE: Duration = Duration::from_micros(500);
/// While no worker runs out of work, acknowledgements that come later lower no throughput, and syncs cost CPU time.
/// The committer then makes up to this many further pauses.
const SATURATED_PAUSES: u32 = 7;
/// How long entries that nothing waits for are left to gather into a larger batch.
const GATHER_TIME: Duration = Duration::from_millis(2);

/// A running store. Its thread is the committer's, which starts the other two and outlives them.
pub struct StoreThread {
    handle: StoreHandle,
    thread: JoinHandle<Result<(), Error>>,
}

/// How other threads reach the store.
#[derive(Clone)]
pub struct StoreHandle {
    shared: Arc<Shared>,
    clock: Clock,
    is_stopping: Arc<AtomicBool>,
}

impl StoreThread {
    /// `on_end` is called when the store ends, whether it was stopped or has failed.
    pub fn spawn(mut store: Store, clock: Clock, on_end: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        store.indexer.report_sizes();
        let handle = StoreHandle { shared: Arc::clone(&store.shared), clock, is_stopping: Arc::default() };
        let thread_handle = handle.clone();
        let thread = thread::Builder::new().name("store-commit".into()).spawn(move || {
            let outcome = thread_handle.run(&mut store).and_then(|()| store.close(Stamp::now(clock)));
            on_end();
            outcome
        })?;
        Ok(Self { handle, thread })
    }

    pub fn handle(&self) -> &StoreHandle {
        &self.handle
    }

    /// Makes all that has been submitted durable, or returns the error that ended the store earlier.
    pub fn stop(self) -> Result<(), Error> {
        self.handle.request_stop();
        self.thread.join().expect("the store does not panic")
    }
}

impl StoreHandle {
    pub fn set_max_disk(&self, max_disk: Option<u64>) {
        self.shared.set_max_disk(max_disk);
    }

    pub fn stats(&self) -> StoreStats {
        self.shared.stats()
    }

    /// Blocks until the log has been synced.
    pub fn snapshot(&self) -> Result<Snapshot, Error> {
        Snapshot::take(&self.shared.log, Stamp::now(self.clock))
    }

    fn request_stop(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.shared.partition.journal.interrupt();
        self.shared.to_indexer.interrupt();
    }

    fn is_running(&self) -> bool {
        !self.is_stopping.load(Ordering::Relaxed)
    }

    /// Runs the parts until the store is stopped or one of them fails, and returns the first failure.
    fn run(&self, store: &mut Store) -> Result<(), Error> {
        let Store { committer, indexer, flusher, .. } = store;
        let failure = Mutex::new(None);
        let finish = |outcome: Result<(), Error>| {
            if let Err(error) = outcome {
                failure.lock().get_or_insert(error);
            }
            self.request_stop();
        };
        thread::scope(|scope| {
            let named = |name: &str| thread::Builder::new().name(name.into());
            let index = || {
                finish(self.run_indexer(indexer));
                indexer.stop_flusher();
            };
            named("store-index").spawn_scoped(scope, index).expect("a thread can be started");
            named("store-flush")
                .spawn_scoped(scope, || finish(self.run_flusher(flusher)))
                .expect("a thread can be started");
            finish(self.run_committer(committer));
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn run_committer(&self, committer: &mut Committer) -> Result<(), Error> {
        let journal = &self.shared.partition.journal;
        journal.set_committer(Waker::from(Arc::new(Unparker(thread::current()))));
        let mut is_saturated = false;
        while self.is_running() {
            if committer.has_uncommitted() {
                thread::sleep(COMMIT_RETRY_DELAY);
            } else {
                wait_for_batch(journal);
            }
            committer.collect();
            let before = committer.committed_bytes();
            committer.commit(Stamp::now(self.clock))?;
            if is_saturated && self.can_commit_wait() {
                // One long pause interrupts a worker less often than several short ones.
                thread::sleep(BUSY_PAUSE * (1 + SATURATED_PAUSES));
            } else {
                if committer.committed_bytes() - before >= BUSY_COMMIT_BYTES {
                    thread::sleep(BUSY_PAUSE);
                }
                for _ in (0..SATURATED_PAUSES).take_while(|_| self.can_commit_wait()) {
                    thread::sleep(BUSY_PAUSE);
                }
            }
            is_saturated = self.can_commit_wait();
        }
        Ok(())
    }

    /// Whether more entries have come, no shard waits for the store to catch up, and every worker is busy. So a single
    /// client that waits for each acknowledgement is not held up.
    fn can_commit_wait(&self) -> bool {
        let partition = &self.shared.partition;
        partition.journal.backlog() > 0 && !partition.journal.is_watched() && partition.are_all_workers_busy()
    }

    fn run_indexer(&self, indexer: &mut Indexer) -> Result<(), Error> {
        while self.is_running() {
            if !indexer.step(Stamp::now(self.clock))? {
                self.shared.to_indexer.wait(INDEXER_TICK);
            }
        }
        Ok(())
    }

    fn run_flusher(&self, flusher: &mut Flusher) -> Result<(), Error> {
        while let Some(job) = flusher.wait_for_job() {
            flusher.run(job, Stamp::now(self.clock))?;
        }
        Ok(())
    }
}

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Blocks until the journal's open batch should be taken. The journal must have an [`Unparker`] for this
/// thread.
fn wait_for_batch(journal: &Journal) {
    while journal.urgency() == Urgency::Idle {
        thread::park();
    }
    let deadline = Instant::now() + GATHER_TIME;
    while journal.urgency() == Urgency::Soon
        && let Some(left) = deadline.checked_duration_since(Instant::now())
    {
        thread::park_timeout(left);
    }
}
