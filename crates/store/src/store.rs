//! The store's work, one step at a time: commit, answer, tidy.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use weirmq_engine::journal::{Batch, Request};
use weirmq_engine::{Host, Time};

use crate::space::Budget;
use crate::state::State;
use crate::{Disk, Error, Log, Position, Stamp};

/// The lowest `max_disk` that leaves room for the index, the reserve and a few segments.
pub const MIN_DISK_BYTES: u64 = 8 << 20;
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(1);
/// Requests and chunks of ended queues that one step deals with, so that commits are not held up.
const CHORES_PER_STEP: usize = 32;

/// What an acknowledgement waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Durability {
    /// The disk. It survives a power cut.
    #[default]
    Fsync,
    /// The operating system, which is asked to sync once a second. It survives a killed process.
    Os,
    /// A cluster's stream. Entries that nobody waits for go there at once too, as the node's own files die with it.
    #[serde(skip)]
    Replicated,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    pub durability: Durability,
    /// A limit on the log, the index and the reserve together.
    pub max_disk: Option<u64>,
}

/// What the store says of itself, for metrics.
#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    pub log_bytes: u64,
    pub live_bytes: u64,
    /// The bytes of new messages that fit.
    pub room: u64,
    /// Group commits that an acknowledgement has waited for.
    pub commits: u64,
}

/// After an error from any method it must not be used again.
pub struct Store {
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) host: Arc<Host>,
    pub(crate) durability: Durability,
    pub(crate) log: Box<dyn Log>,
    pub(crate) state: State,
    pub(crate) budget: Budget,
    pub(crate) now: Stamp,
    pub(crate) progress: Progress,
}

/// Where the store's recurring work has got to.
pub(crate) struct Progress {
    /// Taken from the journal, and not yet committed.
    batch: Batch,
    requests: VecDeque<Request>,
    /// The next record to clean, while the oldest segment is being cleaned.
    pub cleaning: Option<Position>,
    /// Each [`crate::Snapshot`] holds a clone, and nothing is cleaned meanwhile.
    pub pins: Arc<()>,
    pub commits: u64,
    /// When the engine last logged anything.
    pub last_traffic: Time,
    last_checkpoint: Time,
    last_record: Stamp,
    /// The last record has entries, so none yet states that it was synced.
    is_unsealed: bool,
    /// Not even the reserve has made room for the last write.
    is_stalled: bool,
}

impl Progress {
    pub fn new(now: Stamp) -> Self {
        Self {
            batch: Batch::default(),
            requests: VecDeque::new(),
            cleaning: None,
            pins: Arc::default(),
            commits: 0,
            last_traffic: now.time,
            last_checkpoint: now.time,
            last_record: now,
            is_unsealed: false,
            is_stalled: false,
        }
    }
}

impl Store {
    /// Waits up to `patience` for the engine to submit anything, unless something is in hand.
    pub fn wait(&mut self, patience: Duration) {
        if self.progress.batch.is_empty() {
            self.host.journal.take(&mut self.progress.batch, patience);
        }
    }

    pub fn is_stalled(&self) -> bool {
        self.progress.is_stalled
    }

    pub fn figures(&self) -> Figures {
        Figures {
            log_bytes: self.log.size(),
            live_bytes: self.state.live_bytes(),
            room: self.budget.room,
            commits: self.progress.commits,
        }
    }

    pub fn set_max_disk(&mut self, max_disk: Option<u64>) {
        self.budget.max_disk = max_disk;
    }

    /// Tells the brokers what they have in the log. Those that are to hear of what was recovered must
    /// exist by the first call, which the first step makes at the latest.
    pub fn report_sizes(&mut self) {
        self.host.report_storage(self.state.take_sizes());
    }

    /// Commits what has been submitted and does some other work. Says whether more is due at once.
    pub fn step(&mut self, now: Stamp) -> Result<bool, Error> {
        self.now = now;
        self.wait(Duration::ZERO);
        let outcome = self.work();
        let was_stalled =
            std::mem::replace(&mut self.progress.is_stalled, matches!(outcome, Err(Error::Full(_))));
        match outcome {
            Err(error @ Error::Full(_)) => {
                if !was_stalled {
                    tracing::error!("{error}. Acknowledgements that need the disk are waiting");
                }
                self.host.journal.set_room(0);
                Ok(false)
            }
            outcome => outcome.and_then(|has_more| self.review_space().map(|()| has_more)),
        }
    }

    /// Commits the rest, and leaves a checkpoint so that the next start has nothing to replay.
    pub fn close(mut self, now: Stamp) -> Result<(), Error> {
        self.now = now;
        for _ in 0..2 {
            self.wait(Duration::ZERO);
            self.commit()?;
        }
        self.checkpoint()?;
        self.log.sync()
    }

    /// Ends a start. The record ties the engine's time to the wall clock as it is now.
    pub(crate) fn begin(&mut self) -> Result<(), Error> {
        self.append(&[])?;
        self.log.sync()?;
        self.state.save(self.log.identity(), self.log.end())?;
        self.review_space()
    }

    fn work(&mut self) -> Result<bool, Error> {
        let committed = self.commit()?;
        for _ in 0..CHORES_PER_STEP {
            let Some(request) = self.progress.requests.pop_front() else { break };
            match self.prepare_reply(&request) {
                Ok(reply) => request.answer(reply),
                Err(error) => {
                    self.progress.requests.push_front(request);
                    return Err(error);
                }
            }
        }
        let mut is_reaping = true;
        for _ in 0..CHORES_PER_STEP {
            is_reaping = is_reaping && self.state.reap()?;
        }
        if let Some(jump) = self.now.jump_since(self.progress.last_record) {
            tracing::warn!(
                "the clock has been set by {}; deadlines keep their distance",
                humantime::format_duration(jump)
            );
            self.append(&[])?;
            self.log.sync()?;
        }
        let is_due =
            self.state.has_unsaved() && self.now.time >= self.progress.last_checkpoint + CHECKPOINT_INTERVAL;
        if is_due || self.state.must_save() {
            self.checkpoint()?;
        }
        Ok(self.clean(committed)? || is_reaping || !self.progress.requests.is_empty())
    }

    /// One group commit: one record, and one sync if an acknowledgement waits. Returns its size.
    fn commit(&mut self) -> Result<usize, Error> {
        let mut batch = std::mem::take(&mut self.progress.batch);
        let outcome = self.commit_batch(&mut batch);
        self.progress.batch = batch;
        outcome
    }

    fn commit_batch(&mut self, batch: &mut Batch) -> Result<usize, Error> {
        let size = batch.entries.len();
        let at = (size > 0).then(|| self.append(&batch.entries)).transpose()?;
        match self.durability {
            Durability::Fsync if batch.is_awaited() => self.log.sync()?,
            Durability::Replicated => self.log.sync()?,
            Durability::Fsync | Durability::Os => {}
        }
        self.progress.commits += u64::from(batch.is_awaited());
        self.host.journal.confirm(batch, &self.host);
        if let Some(at) = at {
            self.state.apply(&batch.entries, at)?;
            self.progress.last_traffic = self.now.time;
        }
        self.report_sizes();
        batch.settle_charges();
        batch.entries.clear();
        self.progress.requests.extend(batch.requests.drain(..));
        Ok(size)
    }

    /// Appends and applies entries of the store's own making.
    pub(crate) fn write(&mut self, entries: &[u8]) -> Result<(), Error> {
        if entries.is_empty() {
            return Ok(());
        }
        let at = self.append(entries)?;
        self.state.apply(entries, at)?;
        self.report_sizes();
        Ok(())
    }

    fn append(&mut self, entries: &[u8]) -> Result<Position, Error> {
        let at = self.with_reserve(|log, now| log.append(entries, now))?;
        (self.progress.last_record, self.progress.is_unsealed) = (self.now, !entries.is_empty());
        Ok(at)
    }

    /// Writes to the log, and tries again with the reserve's space if there is no other.
    pub(crate) fn with_reserve<T>(
        &mut self,
        write: impl Fn(&mut dyn Log, Stamp) -> Result<T, Error>,
    ) -> Result<T, Error> {
        match write(&mut *self.log, self.now) {
            Err(Error::Full(_)) if self.budget.release_reserve(&*self.disk)? => {
                write(&mut *self.log, self.now)
            }
            outcome => outcome,
        }
    }

    fn checkpoint(&mut self) -> Result<(), Error> {
        self.log.sync()?;
        self.review_space()?;
        // The index does not survive a failed write, and the log can do without a checkpoint for a while.
        if self.budget.free >= self.state.bytes_to_save() || self.budget.release_reserve(&*self.disk)? {
            self.state.save(self.log.identity(), self.log.end())?;
        } else if self.state.must_save() {
            return Err(Error::Full(self.disk.path("")));
        }
        self.progress.last_checkpoint = self.now.time;
        // Without a record after it, damage to the last one could pass for a torn tail.
        if self.progress.is_unsealed {
            self.append(&[])?;
        }
        Ok(())
    }

    fn review_space(&mut self) -> Result<(), Error> {
        self.budget.review(&*self.disk, self.log.size() + self.state.index_bytes())?;
        self.host.journal.set_room(self.budget.room);
        Ok(())
    }
}
