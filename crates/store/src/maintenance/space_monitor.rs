//! Measuring the room on the disk, and keeping the reserve at its size.

use std::sync::Arc;

use weirmq_engine::Time;

use super::jobs::{Job, JobQueue};
use crate::disk::{Room, SpaceWarnings, StreamStorage, Usage};
use crate::error::Error;
use crate::index::Index;
use crate::log::Log;

#[derive(Default)]
pub(crate) struct SpaceMonitor {
    room: Room,
    /// In a cluster, the room is also limited by this.
    stream_storage: Option<Arc<dyn StreamStorage>>,
    /// The size of the largest segment. Finding it takes a pass over all, so it is cached.
    largest_segment: u64,
    /// The first and the last segment when `largest_segment` was found.
    cached_for: (u32, u32),
    warnings: SpaceWarnings,
}

impl SpaceMonitor {
    pub fn new(stream_storage: Option<Arc<dyn StreamStorage>>) -> Self {
        Self { stream_storage, ..Self::default() }
    }

    /// The room as last measured.
    #[inline]
    pub fn room(&self) -> Room {
        self.room
    }

    /// Updates [`Self::room`], and returns the size of the log that it is based on. While segments are being
    /// deleted the figures would not add up, so it does nothing and returns `None`.
    pub fn measure(&mut self, log: &Log, index: &Index, max_disk: Option<u64>) -> Result<Option<u64>, Error> {
        let Some(_no_deletion) = log.try_block_deletion() else { return Ok(None) };
        let segments = log.segments();
        let bounds = (segments.start().segment, segments.end().segment);
        if self.cached_for != bounds {
            self.largest_segment = segments.largest_size().into();
            self.cached_for = bounds;
        }
        let log_bytes = segments.size();
        let newest_bytes = segments.end().offset;
        drop(segments);
        let usage = Usage {
            log: log_bytes,
            largest_segment: self.largest_segment.max(newest_bytes.into()),
            index: index.file().size(),
            unsaved_index: index.unsaved_index_bytes(),
            index_rewrite: index.index_rewrite_bytes(),
            reserve: log.reserve.allocated(),
        };
        let space = log.disk.space().map_err(log.disk.io_error(""))?;
        let on_disk = Room::new(log.layout, &usage, space, max_disk);
        self.warnings.update(&on_disk, log.layout, &*log.disk);
        let in_stream = self.stream_storage.as_ref().and_then(|storage| storage.room(log_bytes));
        self.room = in_stream.map_or(on_disk, |in_stream| on_disk.within(in_stream));
        Ok(Some(log_bytes))
    }

    /// Shrinks the reserve to its target, or has the flusher fill it if it is well below.
    pub fn adjust_reserve(&self, log: &Log, jobs: &mut JobQueue, now: Time) -> Result<(), Error> {
        let size = log.reserve.size();
        let target = self.room.reserve_target;
        if size > target {
            log.reserve.shrink_to(target)?;
        } else if size + log.layout.segment_size() / 16 < target {
            jobs.start(Job::FillReserve(target), now);
        }
        Ok(())
    }
}
