//! The jobs that the indexer has given to the flusher.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use weirmq_engine::Time;

use crate::index::{Checkpoint, IndexFile};

/// How long after a job has found no space another of its kind may start.
pub(crate) const RETRY_DELAY: Duration = Duration::from_millis(200);

pub(crate) struct JobQueue {
    queue: mpsc::Sender<Option<Job>>,
    /// By kind: from when one may start. That is never while one is under way.
    ready_at: [Time; JobKind::COUNT],
}

impl JobQueue {
    pub fn new(queue: mpsc::Sender<Option<Job>>) -> Self {
        Self { queue, ready_at: [Time(0); JobKind::COUNT] }
    }

    pub fn is_running(&self, kind: JobKind) -> bool {
        self.ready_at[kind as usize] == Time::NEVER
    }

    /// Does nothing if one of its kind is under way or has just failed.
    pub fn start(&mut self, job: Job, now: Time) {
        let ready_at = &mut self.ready_at[job.kind() as usize];
        if *ready_at <= now {
            *ready_at = Time::NEVER;
            // A flusher that has gone has failed, which ends the store.
            let _ = self.queue.send(Some(job));
        }
    }

    /// Has the flusher's thread end, after the jobs that it has.
    pub fn stop(&self) {
        let _ = self.queue.send(None);
    }

    pub fn finish(&mut self, outcome: &JobOutcome, now: Time) {
        self.ready_at[outcome.kind as usize] = if outcome.lacked_space { now + RETRY_DELAY } else { now };
    }
}

pub(crate) enum Job {
    Sync,
    PrepareSegment,
    /// Ends the newest segment, so that it can be cleaned.
    EndSegment,
    Checkpoint(Arc<IndexFile>, Arc<Checkpoint>),
    DropBefore {
        segment: u32,
        respects_snapshots: bool,
    },
    FillReserve(u64),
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
