//! The writes to the log that no commit triggers: the periodic sync, and a record when the wall clock is set.

use std::time::Duration;

use weirmq_engine::Time;

use super::jobs::{Job, JobQueue};
use crate::clock::Stamp;
use crate::config::Durability;
use crate::error::Error;
use crate::log::Log;

/// Entries that nobody waits for are synced this often.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct SyncTimer {
    last_sync: Time,
    /// Both clocks at the last step.
    last_step: Stamp,
}

impl SyncTimer {
    pub fn new(now: Stamp) -> Self {
        Self { last_sync: now.time, last_step: now }
    }

    pub fn step(&mut self, log: &Log, jobs: &mut JobQueue, now: Stamp) -> Result<(), Error> {
        let mut segments = log.segments();
        let jump = now.jump_since(self.last_step);
        self.last_step = now;
        if let Some(jump) = jump {
            tracing::warn!(
                "the clock has been set by {}; deadlines keep their distance",
                humantime::format_duration(jump)
            );
            segments.record_clock(now)?;
        }
        // In this mode the committer should never wait for a sync, so the next segment is made well ahead.
        if log.durability == Durability::Os && segments.needs_spare_at(log.layout.segment_size() / 4) {
            jobs.start(Job::PrepareSegment, now.time);
        }
        let is_due = segments.needs_sync_marker() && now.time >= self.last_sync + SYNC_INTERVAL;
        if is_due || jump.is_some() {
            self.last_sync = now.time;
            jobs.start(Job::Sync, now.time);
        }
        Ok(())
    }
}
