//! The indexer applies records to the index once they are appended, which may be before they are synced. It
//! also answers read requests and schedules maintenance. No acknowledgement waits for it.
//!
//! Each [`Indexer::step`] does a bounded amount of each kind of work, so that none holds up the others.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use weirmq_engine::Message;
use weirmq_engine::Time;
use weirmq_engine::journal::{DiskRoom, Entries, Fetched, ReadRequest, ReadResponse, Settlement};

use super::Shared;
use super::channel::{AppendedRecord, WorkItem};
use super::read_queue::ReadQueue;
use crate::clock::Stamp;
use crate::disk::Room;
use crate::error::Error;
use crate::index::{ApplyProgress, Index, QueryResult, run_query};
use crate::log::{LogReader, Position};
use crate::maintenance::{
    Checkpointer, CompactionProgress, Compactor, FlusherCommand, IndexerStatus, JobKind, JobQueue,
    SpaceMonitor, SyncTimer, has_room_for_checkpoint,
};

/// The entries and copies that one step applies, which takes a few milliseconds.
const APPLY_BUDGET: usize = 16_384;
/// The work after which a step answers no more requests: a unit for each copy, and for each KiB read.
const ANSWER_BUDGET: usize = 8192;
/// What a request costs even if it finds nothing.
const REQUEST_WORK: usize = 64;
/// The chunks of ended or fragmented queues that one step deals with.
const CHUNKS_PER_STEP: usize = 32;
/// With no new entries for this long, the store counts as idle, and compacts its log and index more thoroughly.
const IDLE_AFTER: Duration = Duration::from_secs(1);

pub(crate) struct Indexer {
    shared: Arc<Shared>,
    index: Index,
    reader: LogReader,
    now: Stamp,
    /// Received, and not yet applied in full.
    pending: VecDeque<WorkItem>,
    /// How far the first pending item has been applied.
    progress: ApplyProgress,
    /// The log position before which every record has been applied.
    applied: Position,
    /// The journal position up to which every batch has been applied.
    indexed: u64,
    /// Batches that have been applied, and still count as load for their brokers.
    unsettled: Vec<Settlement>,
    /// When the engine last logged anything.
    last_traffic: Time,
    requests: ReadQueue,
    jobs: JobQueue,
    checkpointer: Checkpointer,
    compactor: Compactor,
    space: SpaceMonitor,
    sync_timer: SyncTimer,
}

impl Indexer {
    /// `index` must reflect the whole log. Its last checkpoint is `unsaved_log_bytes` behind.
    pub fn new(
        shared: Arc<Shared>,
        index: Index,
        flusher: mpsc::Sender<FlusherCommand>,
        unsaved_log_bytes: u64,
        now: Stamp,
    ) -> Self {
        let log = &shared.log;
        let applied = log.segments().end();
        Self {
            index,
            reader: log.reader(),
            now,
            pending: VecDeque::new(),
            progress: ApplyProgress::default(),
            applied,
            indexed: 0,
            unsettled: Vec::new(),
            last_traffic: now.time,
            requests: ReadQueue::default(),
            jobs: JobQueue::new(flusher),
            checkpointer: Checkpointer::new(log.id, unsaved_log_bytes),
            compactor: Compactor::new(Arc::clone(log)),
            space: SpaceMonitor::new(shared.stream_storage.clone()),
            sync_timer: SyncTimer::new(now),
            shared,
        }
    }

    pub fn index(&self) -> &Index {
        &self.index
    }

    /// For reading what is live before the store runs.
    pub fn index_and_reader(&mut self) -> (&mut Index, &mut LogReader) {
        (&mut self.index, &mut self.reader)
    }

    /// Returns `true` if more work is due at once.
    pub fn step(&mut self, now: Stamp) -> Result<bool, Error> {
        self.now = now;
        self.finish_jobs()?;
        // A record is sent before the log is unlocked, so all records before `end` are received next.
        let end = self.shared.log.segments().end();
        self.receive_items()?;
        let status = self.status();
        self.checkpointer.step(&mut self.index, &mut self.jobs, &status, self.indexed);
        let mut has_more = false;
        if !self.awaits_checkpoint() {
            self.apply_pending()?;
            if self.pending.is_empty() {
                self.applied = end;
            } else {
                has_more = true;
            }
            has_more |= self.answer_requests()?;
            has_more |= self.tidy_chunks()?;
        }
        has_more |= self.update_room()?;
        if !self.awaits_checkpoint() {
            has_more |= self.compact_log()?;
        }
        self.sync_timer.step(&self.shared.log, &mut self.jobs, now)?;
        Ok(has_more)
    }

    /// Applies all that has been committed, and leaves a checkpoint so that the next start has nothing to
    /// replay.
    pub fn close(mut self, now: Stamp) -> Result<(), Error> {
        self.now = now;
        self.shared.log.sync()?;
        self.receive_items()?;
        let log_id = self.shared.log.id;
        self.apply_pending()?;
        while !self.pending.is_empty() {
            if self.index.needs_checkpoint() {
                self.index.save(log_id, self.applied)?;
            }
            self.apply_pending()?;
        }
        self.update_room()?;
        if has_room_for_checkpoint(&self.index, &self.space.room()) {
            let end = self.shared.log.segments().end();
            self.index.save(log_id, end)?;
        }
        Ok(())
    }

    /// Tells the brokers how their sizes in the log have changed. The first call reports all that was
    /// recovered, so the brokers must exist by then. The first step makes that call at the latest.
    pub fn report_sizes(&mut self) {
        self.shared.partition.report_storage(self.index.take_sizes());
    }

    pub fn stop_flusher(&self) {
        self.jobs.stop();
    }

    fn status(&self) -> IndexerStatus {
        IndexerStatus {
            now: self.now.time,
            applied: self.applied,
            room: self.space.room(),
            is_idle: self.now.time >= self.last_traffic + IDLE_AFTER,
        }
    }

    fn finish_jobs(&mut self) -> Result<(), Error> {
        for outcome in self.shared.to_indexer.take_outcomes() {
            self.jobs.finish(&outcome, self.now.time);
            if outcome.kind == JobKind::Checkpoint && !outcome.lacked_space {
                let status = self.status();
                self.checkpointer.finish(&mut self.index, &status)?;
            }
        }
        Ok(())
    }

    fn receive_items(&mut self) -> Result<(), Error> {
        for item in self.shared.to_indexer.take_items() {
            self.compactor.observe(item.entries())?;
            self.pending.push_back(item);
        }
        Ok(())
    }

    /// Whether the index may take no more memory until the flusher has written the last checkpoint.
    fn awaits_checkpoint(&self) -> bool {
        self.index.is_at_memory_limit() && self.jobs.is_running(JobKind::Checkpoint)
    }

    /// Applies pending items in order, as far as [`APPLY_BUDGET`] goes.
    fn apply_pending(&mut self) -> Result<(), Error> {
        let mut budget = APPLY_BUDGET;
        while let Some(item) = self.pending.front() {
            if let WorkItem::Record(record) = item
                && let Some(at) = record.at
            {
                let is_applied = self.index.apply(&record.entries, at, &mut self.progress, &mut budget)?;
                if !is_applied {
                    break;
                }
            }
            self.progress = ApplyProgress::default();
            match self.pending.pop_front().expect("the loop has just seen it") {
                WorkItem::Record(record) => self.finish_record(record),
                WorkItem::Uncommitted { deletions, requests, end } => {
                    for entry in Entries(&deletions) {
                        self.index.apply_deletion(&entry?.0)?;
                    }
                    self.checkpointer.note_unlogged_deletions(end);
                    self.requests.add_uncommitted(requests, end);
                }
            }
        }
        self.report_sizes();
        // While checkpoints are behind, applied batches go on counting as load. That pauses the brokers that
        // cause the work, and no others.
        let is_behind = self.index.needs_checkpoint() && self.jobs.is_running(JobKind::Checkpoint);
        if !is_behind {
            for settlement in self.unsettled.drain(..) {
                self.shared.partition.journal.settle(settlement);
            }
        }
        Ok(())
    }

    /// Does the bookkeeping for a record whose entries have all been applied.
    fn finish_record(&mut self, record: AppendedRecord) {
        let size = record.entries.len() as u64;
        if let Some(at) = record.at {
            self.applied = at.plus(record.entries.len());
            self.checkpointer.note_applied(size);
        }
        if let Some(settlement) = record.settlement {
            self.indexed = settlement.end();
            self.unsettled.push(settlement);
            self.requests.add(record.requests, self.indexed);
            self.compactor.note_commit(size, &self.space.room());
            if size > 0 {
                self.last_traffic = self.now.time;
            }
            self.shared.partition.journal.recycle(record.entries);
        }
    }

    /// Returns `true` if more requests are ready.
    fn answer_requests(&mut self) -> Result<bool, Error> {
        if let Some(early) = self.requests.pop_early_discard() {
            match self.execute_request(&early.request)? {
                // All that it is to discard is in the batch that has not been committed.
                ReadResponse::Tail { discarded: 0, .. } if early.batch_end > self.indexed => {
                    self.requests.block(early)
                }
                response => early.request.respond(response),
            }
        }
        let mut work = 0;
        let read_work_before = self.index.read_work();
        while work + self.index.read_work() - read_work_before < ANSWER_BUDGET
            && let Some(request) = self.requests.pop()
        {
            let response = self.execute_request(&request)?;
            work += work_for(&response);
            request.respond(response);
        }
        Ok(self.requests.has_ready())
    }

    fn execute_request(&mut self, request: &ReadRequest) -> Result<ReadResponse, Error> {
        let QueryResult { response, deletions } = run_query(&mut self.index, &mut self.reader, request)?;
        if !deletions.is_empty() {
            self.compactor.observe(&deletions)?;
            // They go through the journal, so whoever waits for a sync after the response waits for them too.
            let end = self.shared.partition.journal.submit_entries(&deletions);
            self.checkpointer.note_unlogged_deletions(end);
            self.report_sizes();
        }
        Ok(response)
    }

    /// Purges the chunks of ended queues, then joins short chunks. Returns `true` if there may be more to do.
    fn tidy_chunks(&mut self) -> Result<bool, Error> {
        for _ in 0..CHUNKS_PER_STEP {
            if self.index.purge_ended()? {
                continue;
            }
            // Joining loads chunks, so it waits while the index needs to free memory.
            if self.index.needs_checkpoint() || !self.index.defragment()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Measures the room on the disk, and passes it on to the engine, the log and the reserve. Returns `true`
    /// if a commit that has failed for lack of space may now succeed.
    pub fn update_room(&mut self) -> Result<bool, Error> {
        let Shared { partition, log, .. } = &*self.shared;
        let Some(log_bytes) = self.space.measure(log, &self.index, self.shared.max_disk())? else {
            return Ok(false);
        };
        let Room { for_new_state, for_draining, for_commits, before_pause, capacity, .. } = self.space.room();
        // The log may already hold batches beyond this position. They are then counted twice, which is safe.
        let at = self.received_position();
        partition.journal.set_room(DiskRoom { at, for_new_state, for_draining, before_pause, capacity });
        let limit = log_bytes + for_commits;
        let previous_limit = log.segments().replace_size_limit(limit);
        self.space.adjust_reserve(log, &mut self.jobs, self.now.time)?;
        self.shared.set_disk_stats(log_bytes, self.index.live_bytes(), for_new_state);
        Ok(limit > previous_limit && partition.journal.is_stalled())
    }

    /// The journal position after the last committed batch that the indexer has received.
    fn received_position(&self) -> u64 {
        let last = self.pending.iter().rev().find_map(|item| match item {
            WorkItem::Record(record) => record.settlement.as_ref(),
            WorkItem::Uncommitted { .. } => None,
        });
        last.map_or(self.indexed, Settlement::end)
    }

    /// Returns `true` if the compactor has more to do at once.
    fn compact_log(&mut self) -> Result<bool, Error> {
        let status = self.status();
        let unapplied = self.pending.iter().map(WorkItem::entries);
        match self.compactor.step(&mut self.index, &mut self.reader, &mut self.jobs, &status, unapplied)? {
            CompactionProgress::Waiting => return Ok(false),
            CompactionProgress::Working => {}
            CompactionProgress::ReadyToAppend => self.append_relocation()?,
        }
        Ok(true)
    }

    /// The compactor must have observed every record that comes before its own, or it could undo their changes.
    /// So the last of them are received under the log's lock. Most of the work is done before taking it.
    fn append_relocation(&mut self) -> Result<(), Error> {
        self.receive_items()?;
        let encoded = self.compactor.encode_relocation()?;
        let log = Arc::clone(&self.shared.log);
        let mut segments = log.segments();
        self.receive_items()?;
        if let Some((at, entries)) = self.compactor.append_relocation(encoded, &mut segments, self.now)? {
            let record = AppendedRecord { entries, at: Some(at), requests: Vec::new(), settlement: None };
            self.pending.push_back(WorkItem::Record(record));
        }
        Ok(())
    }
}

/// What a response counts against [`ANSWER_BUDGET`].
fn work_for(response: &ReadResponse) -> usize {
    let read = |message: &Message| 1 + message.size() / 1024;
    let copies = |fetched: &[Fetched]| fetched.iter().map(|found| read(&found.message)).sum::<usize>();
    REQUEST_WORK
        + match response {
            ReadResponse::Tail { fetched, expired, discarded, .. } => {
                copies(fetched) + (expired + discarded) as usize
            }
            ReadResponse::InFlight(fetched) => copies(fetched),
            // Each may take a system call of its own.
            ReadResponse::Retained { found, .. } => found.iter().map(|found| 4 + read(&found.message)).sum(),
        }
}
