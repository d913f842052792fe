//! The jobs that the indexer has given to the flusher.

use std::sync::mpsc;
use std::time::Duration;

use weirmq_engine::Time;

use crate::flusher::{Job, JobKind, JobOutcome};

/// How long after a job has found no space another of its kind may start.
pub(super) const RETRY_DELAY: Duration = Duration::from_millis(200);

pub(super) struct Jobs {
    queue: mpsc::Sender<Option<Job>>,
    /// By kind: from when one may start. That is never while one is under way.
    ready_at: [Time; JobKind::COUNT],
}

impl Jobs {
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
