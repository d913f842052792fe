//! The slow writes and syncs that the indexer hands to the flusher.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use weirmq_engine::Time;

use crate::index::{Checkpoint, IndexFile};

/// How long after a job has found no space another of its kind may start.
pub(super) const RETRY_DELAY: Duration = Duration::from_millis(200);

pub(crate) enum Job {
    /// Syncs the log, and appends a sync marker.
    Sync,
    /// Creates the file of the next segment.
    PrepareSegment,
    /// Ends the newest segment, so that it can be compacted.
    EndSegment,
    /// Syncs the log, then writes a checkpoint to the index file.
    Checkpoint(Arc<IndexFile>, Arc<Checkpoint>),
    /// See [`crate::log::Log::drop_before`].
    DropBefore { segment: u32, respects_snapshots: bool },
    /// Grows the reserve to this size.
    FillReserve(u64),
}

impl Job {
    pub fn kind(&self) -> JobKind {
        match self {
            Self::Sync => JobKind::Sync,
            Self::PrepareSegment | Self::EndSegment => JobKind::Segment,
            Self::Checkpoint(..) => JobKind::Checkpoint,
            Self::DropBefore { .. } => JobKind::Drop,
            Self::FillReserve(_) => JobKind::Reserve,
        }
    }
}

pub(crate) enum FlusherCommand {
    Run(Job),
    Stop,
}

/// At most one job of each kind is under way.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum JobKind {
    Sync,
    Segment,
    Checkpoint,
    Drop,
    Reserve,
}

impl JobKind {
    pub const COUNT: usize = 5;
}

pub(crate) struct JobOutcome {
    pub kind: JobKind,
    /// It has failed for lack of space, and may be tried again.
    pub lacked_space: bool,
}

/// The indexer's end of the flusher's queue.
pub(crate) struct JobQueue {
    flusher: mpsc::Sender<FlusherCommand>,
    /// When the next job of each kind may start. It is [`Time::NEVER`] while one is under way.
    ready_at: [Time; JobKind::COUNT],
}

impl JobQueue {
    pub fn new(flusher: mpsc::Sender<FlusherCommand>) -> Self {
        Self { flusher, ready_at: [Time(0); JobKind::COUNT] }
    }

    pub fn is_running(&self, kind: JobKind) -> bool {
        self.ready_at[kind as usize] == Time::NEVER
    }

    /// Does nothing if one of its kind is under way or has just failed.
    pub fn start(&mut self, job: Job, now: Time) {
        let ready_at = &mut self.ready_at[job.kind() as usize];
        if *ready_at <= now {
            *ready_at = Time::NEVER;
            // Sending fails only if the flusher has failed, and then the store is stopping anyway.
            let _ = self.flusher.send(FlusherCommand::Run(job));
        }
    }

    /// Makes the flusher's thread end once it has done the jobs that it has.
    pub fn stop(&self) {
        let _ = self.flusher.send(FlusherCommand::Stop);
    }

    pub fn finish(&mut self, outcome: &JobOutcome, now: Time) {
        self.ready_at[outcome.kind as usize] = if outcome.lacked_space { now + RETRY_DELAY } else { now };
    }
}
