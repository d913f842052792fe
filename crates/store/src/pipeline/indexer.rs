//! The part of the store that knows what is where. It applies each record to the state, reads backlogs,
//! and decides on checkpoints and cleaning. No acknowledgement waits for it.
//!
//! Each step does a bounded amount of each kind of work, so none of them holds up the others.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};

use weirmq_engine::Time;
use weirmq_engine::journal::Entries;

use super::Shared;
use super::channel::WorkItem;
use super::read_queue::ReadQueue;
use crate::clock::Stamp;
use crate::disk::Room;
use crate::error::Error;
use crate::index::{ApplyProgress, Index};
use crate::log::{LogReader, Position};
use crate::maintenance::{Cleaner, Job, JobKind, JobQueue, Upkeep};

/// The entries and copies that one step applies, which takes a few milliseconds.
const APPLY_BUDGET: usize = 16_384;
/// The chunks of ended or fragmented queues that one step deals with.
const CHUNKS_PER_STEP: usize = 32;

pub(crate) struct Indexer {
    pub shared: Arc<Shared>,
    pub index: Index,
    pub reader: LogReader,
    pub now: Stamp,
    /// Taken from the inbox, and not yet applied in full.
    pub pending: VecDeque<WorkItem>,
    /// Of the first of those.
    pub progress: ApplyProgress,
    /// Every record before this has been applied.
    pub applied: Position,
    /// The position in the journal up to which every entry has been applied.
    pub indexed: u64,
    /// The state has deletions that only the journal up to this position has too.
    pub deleted_until: u64,
    /// When the engine last logged anything.
    pub last_traffic: Time,
    pub room: Room,
    pub jobs: JobQueue,
    pub requests: ReadQueue,
    pub cleaner: Cleaner,
    pub upkeep: Upkeep,
}

impl Indexer {
    /// The state must hold all that the log does. The index lacks `unsaved_log_bytes` of that.
    pub fn new(
        shared: Arc<Shared>,
        index: Index,
        jobs: mpsc::Sender<Option<Job>>,
        unsaved_log_bytes: u64,
        now: Stamp,
    ) -> Self {
        let (start, end) = {
            let segments = shared.log.segments();
            (segments.start(), segments.end())
        };
        Self {
            reader: shared.log.reader(),
            shared,
            index,
            now,
            pending: VecDeque::new(),
            progress: ApplyProgress::default(),
            applied: end,
            indexed: 0,
            deleted_until: 0,
            last_traffic: now.time,
            room: Room::default(),
            jobs: JobQueue::new(jobs),
            requests: ReadQueue::default(),
            cleaner: Cleaner::new(start),
            upkeep: Upkeep::new(unsaved_log_bytes, now),
        }
    }

    /// Returns `true` if more work is due at once.
    pub fn step(&mut self, now: Stamp) -> Result<bool, Error> {
        self.now = now;
        for outcome in self.shared.to_indexer.take_outcomes() {
            self.jobs.finish(&outcome, now.time);
            if outcome.kind == JobKind::Checkpoint && !outcome.lacked_space {
                self.finish_checkpoint()?;
            }
        }
        // A record is in the inbox before the log is unlocked.
        let end = self.shared.log.segments().end();
        self.take_items()?;
        self.consider_checkpoint();
        let mut has_more = false;
        if !self.awaits_checkpoint() {
            if self.apply_pending()? {
                self.applied = end;
            }
            has_more |= !self.pending.is_empty();
            has_more |= self.answer_requests()?;
            has_more |= self.tidy_chunks()?;
        }
        has_more |= self.review_space()?;
        if !self.awaits_checkpoint() {
            has_more |= self.clean()?;
        }
        self.keep_log_synced()?;
        Ok(has_more)
    }

    /// Applies all that has been committed, and leaves a checkpoint so that the next start has nothing to replay.
    pub fn close(mut self, now: Stamp) -> Result<(), Error> {
        self.now = now;
        self.shared.log.sync()?;
        self.take_items()?;
        let log_id = self.shared.log.log_id;
        while !self.apply_pending()? {
            if self.index.needs_checkpoint() {
                self.index.save(log_id, self.applied)?;
            }
        }
        self.review_space()?;
        if self.has_room_for_checkpoint() {
            let end = self.shared.log.segments().end();
            self.index.save(log_id, end)?;
        }
        Ok(())
    }

    /// Tells the brokers what they have in the log. Those that are to hear of what was recovered must
    /// exist by the first call, which the first step makes at the latest.
    pub fn report_sizes(&mut self) {
        self.shared.partition.report_storage(self.index.take_sizes());
    }

    pub fn stop_flusher(&self) {
        self.jobs.stop();
    }

    pub fn take_items(&mut self) -> Result<(), Error> {
        for item in self.shared.to_indexer.take_items() {
            self.cleaner.observe(item.entries())?;
            self.pending.push_back(item);
        }
        Ok(())
    }

    /// Whether the state may take no more memory until the flusher has written the last checkpoint.
    fn awaits_checkpoint(&self) -> bool {
        self.index.is_at_memory_limit() && self.jobs.is_running(JobKind::Checkpoint)
    }

    /// Returns `true` if nothing is left.
    fn apply_pending(&mut self) -> Result<bool, Error> {
        let mut budget = APPLY_BUDGET;
        while let Some(item) = self.pending.front() {
            if let WorkItem::Record(record) = item
                && let Some(at) = record.at
                && !self.index.apply(&record.entries, at, &mut self.progress, &mut budget)?
            {
                break;
            }
            self.progress = ApplyProgress::default();
            let item = self.pending.pop_front().expect("it has just been applied");
            self.finish_item(item)?;
        }
        self.report_sizes();
        self.upkeep.settle(
            &self.shared.partition,
            self.index.needs_checkpoint() && self.jobs.is_running(JobKind::Checkpoint),
        );
        Ok(self.pending.is_empty())
    }

    fn finish_item(&mut self, item: WorkItem) -> Result<(), Error> {
        let record = match item {
            WorkItem::Record(record) => record,
            WorkItem::Uncommitted { deletions, requests, end } => {
                Entries(&deletions).try_for_each(|entry| self.index.apply_deletion(&entry?.0))?;
                self.deleted_until = self.deleted_until.max(end);
                self.requests.add_uncommitted(requests, end);
                return Ok(());
            }
        };
        let size = record.entries.len() as u64;
        if let Some(at) = record.at {
            self.applied = at.plus(record.entries.len());
            self.upkeep.unsaved_log_bytes += size;
        }
        if let Some(settlement) = record.settlement {
            self.indexed = settlement.end();
            self.upkeep.unsettled.push(settlement);
            self.requests.add(record.requests, self.indexed);
            self.cleaner.note_commit(size, &self.room);
            if size > 0 {
                self.last_traffic = self.now.time;
            }
            self.shared.partition.journal.recycle(record.entries);
        }
        Ok(())
    }

    /// Returns `true` if there may be more to do.
    fn tidy_chunks(&mut self) -> Result<bool, Error> {
        for _ in 0..CHUNKS_PER_STEP {
            if !self.index.purge_ended()? && (self.index.needs_checkpoint() || !self.index.defragment()?) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
