//! Background work that no acknowledgement waits for: checkpoints, compaction, periodic syncs and keeping track
//! of disk space.
//!
//! The indexer owns these parts and steps them on its thread. They hand their slow writes and syncs to the
//! flusher as a [`Job`].

mod checkpointer;
mod compactor;
mod jobs;
mod relocation;
mod space_monitor;
mod sync_timer;

use weirmq_engine::Time;

pub(crate) use self::checkpointer::{Checkpointer, has_room_for_checkpoint};
pub(crate) use self::compactor::{CompactionProgress, Compactor};
pub(crate) use self::jobs::{FlusherCommand, Job, JobKind, JobOutcome, JobQueue};
pub(crate) use self::relocation::{Relocation, entries_with_bytes};
pub(crate) use self::space_monitor::SpaceMonitor;
pub(crate) use self::sync_timer::SyncTimer;
use crate::disk::Room;
use crate::log::Position;

/// What the maintenance parts need to know of the indexer.
pub(crate) struct IndexerStatus {
    pub now: Time,
    /// Every record before this has been applied to the index.
    pub applied: Position,
    pub room: Room,
    /// The engine has logged nothing for a while.
    pub is_idle: bool,
}
