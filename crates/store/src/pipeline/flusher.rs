//! The flusher does the slow writes and syncs that no acknowledgement waits for.

use std::sync::{Arc, mpsc};

use super::Shared;
use crate::clock::Stamp;
use crate::error::Error;
use crate::maintenance::{FlusherCommand, Job, JobOutcome};

pub(crate) struct Flusher {
    shared: Arc<Shared>,
    commands: mpsc::Receiver<FlusherCommand>,
}

impl Flusher {
    pub fn new(shared: Arc<Shared>, commands: mpsc::Receiver<FlusherCommand>) -> Self {
        Self { shared, commands }
    }

    /// Does the next job without waiting for one. Returns `false` if there is none.
    pub fn step(&self, now: Stamp) -> Result<bool, Error> {
        let Ok(FlusherCommand::Run(job)) = self.commands.try_recv() else { return Ok(false) };
        self.run(job, now)?;
        Ok(true)
    }

    /// Blocks until there is a job. `None` once the indexer has stopped.
    pub fn wait_for_job(&self) -> Option<Job> {
        match self.commands.recv() {
            Ok(FlusherCommand::Run(job)) => Some(job),
            Ok(FlusherCommand::Stop) | Err(_) => None,
        }
    }

    /// Does a job, and sends its outcome to the indexer. Only a lack of space is not fatal.
    pub fn run(&self, job: Job, now: Stamp) -> Result<(), Error> {
        let log = &self.shared.log;
        let kind = job.kind();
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
        self.shared.to_indexer.send_outcome(JobOutcome { kind, lacked_space });
        Ok(())
    }
}
