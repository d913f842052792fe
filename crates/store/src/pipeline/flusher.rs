//! The part of the store that does the slow writes and syncs that nobody waits for.

use std::sync::{Arc, mpsc};

use super::Shared;
use crate::clock::Stamp;
use crate::error::Error;
use crate::maintenance::{Job, JobOutcome};

pub(crate) struct Flusher {
    pub shared: Arc<Shared>,
    /// `None` asks its thread to end.
    pub jobs: mpsc::Receiver<Option<Job>>,
}

impl Flusher {
    /// Does the next job, if there is one. Returns `true` if there was.
    pub fn step(&self, now: Stamp) -> Result<bool, Error> {
        let Ok(Some(job)) = self.jobs.try_recv() else { return Ok(false) };
        self.run(job, now).map(|()| true)
    }

    pub fn run(&self, job: Job, now: Stamp) -> Result<(), Error> {
        let (log, kind) = (&self.shared.log, job.kind());
        let outcome = match job {
            Job::Sync => log.sync_and_mark(now),
            Job::PrepareSegment => log.prepare_segment(),
            Job::EndSegment => log.prepare_segment().and_then(|()| log.segments().begin_segment()),
            Job::Checkpoint(index_file, checkpoint) => {
                log.sync().and_then(|()| index_file.commit(&checkpoint))
            }
            Job::DropBefore { segment, respects_snapshots } => {
                log.drop_before(segment, respects_snapshots, now)
            }
            Job::FillReserve(bytes) => log.reserve.fill(bytes),
        };
        let lacked_space = match outcome {
            Ok(()) => false,
            Err(Error::Full(_)) => true,
            Err(error) => return Err(error),
        };
        self.shared.to_indexer.report(JobOutcome { kind, lacked_space });
        Ok(())
    }
}
