//! How much room the disk has, and for what.
//!
//! As the disk fills, new state is refused first. What is left after that takes acknowledgements and
//! deletions. The last part is for compaction alone, so that compaction can always give space back.

use super::{Disk, Space};
use crate::error::Error;

const WARN_FROM_PERCENT: u64 = 80;
/// The warning is given again only after use has dropped below this.
const CLEAR_WARNING_BELOW_PERCENT: u64 = 75;
/// New state is refused once only this fraction of the capacity is left besides the reserve. That margin
/// grows with the disk, because on a full disk the whole log is rewritten each time a sixth of it has filled
/// with dead entries.
const MARGIN_DIVISOR: u64 = 64;
/// The part of the reserve that is for the metadata store and for the log's empty records.
const SMALL_WRITES_BYTES: u64 = 256 << 10;

/// The sizes of segments and of the reserve. They are fixed at the start, from the disk's capacity.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    /// A segment takes no more records once it has this many bytes.
    pub segment_bytes: u32,
}

impl Layout {
    pub fn new(
        disk: &dyn Disk,
        max_disk: Option<u64>,
        stream: Option<&dyn StreamStorage>,
    ) -> Result<Self, Error> {
        let Space { used, free } = disk.space().map_err(disk.io_error(""))?;
        let limits = max_disk.into_iter().chain(stream.and_then(StreamStorage::even_share));
        let capacity = limits.fold(used + free, u64::min);
        Ok(Self { segment_bytes: (capacity / 32).clamp(64 << 10, 8 << 20) as u32 })
    }

    pub fn segment_size(self) -> u64 {
        self.segment_bytes.into()
    }

    /// Enough to copy one segment forward while another fills with acknowledgements.
    pub fn reserve_bytes(self) -> u64 {
        2 * self.segment_size() + SMALL_WRITES_BYTES
    }

    /// What a change to the metadata store that deletes nothing must leave of the reserve.
    pub fn addition_floor(self) -> u64 {
        self.reserve_bytes() - SMALL_WRITES_BYTES
    }

    /// What commits and checkpoints must leave of the reserve, so that compaction can still write.
    pub fn compaction_floor(self) -> u64 {
        self.segment_size() + self.segment_size() / 2
    }
}

/// What the store's files take, in bytes.
pub(crate) struct Usage {
    pub log: u64,
    pub largest_segment: u64,
    pub index: u64,
    /// What the next checkpoint may add to the index.
    pub unsaved_index: u64,
    /// What the index may grow by when compaction has moved all that it refers to.
    pub index_rewrite: u64,
    pub reserve: u64,
}

/// By how many bytes the files may grow, for each purpose.
#[derive(Clone, Copy, Default)]
pub(crate) struct Room {
    /// New messages, sessions, subscriptions and wills.
    pub for_new_state: u64,
    /// What existing sessions must log in order to take their messages.
    pub for_draining: u64,
    /// Any commit or checkpoint, including acknowledgements and deletions.
    pub for_commits: u64,
    pub for_compaction: u64,
    /// See [`weirmq_engine::journal::DiskRoom::before_pause`].
    pub before_pause: u64,
    /// What the store could hold if it were empty.
    pub capacity: u64,
    /// Compaction starts early once this many bytes of the log are dead.
    pub for_dead_bytes: u64,
    /// Under a quarter of the capacity is left for new state.
    pub is_low: bool,
    /// The size that the reserve should have now.
    pub reserve_target: u64,
    percent_used: u64,
}

impl Room {
    pub fn new(layout: Layout, usage: &Usage, Space { used, free }: Space, max_disk: Option<u64>) -> Self {
        let files = usage.log + usage.index;
        let within_limit = max_disk.unwrap_or(u64::MAX).saturating_sub(files);
        let available = within_limit.min(free + usage.reserve);
        let capacity = files + available;
        let margin = layout.segment_size().max(capacity / MARGIN_DIVISOR);
        let set_aside = layout.reserve_bytes()
            + usage.unsaved_index
            + usage.largest_segment.saturating_sub(layout.segment_size());
        let percent_of_limit = max_disk.map_or(0, |limit| (files + layout.reserve_bytes()) * 100 / limit);
        let for_new_state = available.saturating_sub(set_aside + margin + usage.index_rewrite);
        let for_commits = available.saturating_sub(layout.compaction_floor());
        Self {
            for_new_state,
            for_draining: available.saturating_sub(set_aside + margin / 2),
            for_commits,
            for_compaction: available,
            before_pause: u64::MAX,
            capacity,
            for_dead_bytes: for_commits / 2,
            is_low: for_new_state < capacity / 4,
            reserve_target: layout
                .reserve_bytes()
                .min(within_limit.saturating_sub(layout.segment_size() / 2))
                .min(usage.reserve + free.saturating_sub(SMALL_WRITES_BYTES / 2)),
            percent_used: (used * 100 / (used + free).max(1)).max(percent_of_limit),
        }
    }

    /// The room of a log that must also fit into its replicated stream.
    pub fn within(self, stream: StreamRoom) -> Self {
        Self {
            for_new_state: self.for_new_state.min(stream.for_new_state),
            for_draining: self.for_draining.min(stream.for_draining),
            for_commits: self.for_commits.min(stream.for_commits),
            for_compaction: self.for_compaction.min(stream.for_compaction),
            before_pause: stream.before_pause,
            capacity: self.capacity.min(stream.capacity),
            for_dead_bytes: self.for_dead_bytes.min(stream.for_dead_bytes),
            is_low: self.is_low || stream.is_low,
            ..self
        }
    }
}

/// The storage that a cluster's partition shares with the others.
pub trait StreamStorage: Send + Sync {
    /// About what each partition could hold if all were equally full. `None` if it is not known.
    fn even_share(&self) -> Option<u64>;
    /// The room for a log of this size. `None` if it is not known.
    fn room(&self, log_bytes: u64) -> Option<StreamRoom>;
}

/// By how many bytes a partition's stream may grow. The fields are those of `Room`.
#[derive(Clone, Copy, Debug)]
pub struct StreamRoom {
    pub for_new_state: u64,
    pub for_draining: u64,
    pub for_commits: u64,
    pub for_compaction: u64,
    pub before_pause: u64,
    pub capacity: u64,
    pub for_dead_bytes: u64,
    pub is_low: bool,
}

/// Logs when the disk is nearly full, when it is full, and when that is over.
#[derive(Default)]
pub(crate) struct SpaceWarnings {
    is_warning: bool,
    is_full: bool,
}

impl SpaceWarnings {
    pub fn update(&mut self, room: &Room, layout: Layout, disk: &dyn Disk) {
        let folder = || disk.path("").display().to_string();
        let percent = room.percent_used;
        let was_warning = self.is_warning;
        let threshold = if was_warning { CLEAR_WARNING_BELOW_PERCENT } else { WARN_FROM_PERCENT };
        self.is_warning = percent >= threshold;
        if self.is_warning && !was_warning {
            tracing::warn!(
                "the disk space for {} is over {WARN_FROM_PERCENT}% full ({percent}%). Drain or delete \
                 backlogs, free space, or raise max_disk",
                folder(),
            );
        }
        let was_full = self.is_full;
        let needed = if was_full { layout.segment_size() } else { layout.segment_size() / 4 };
        self.is_full = room.for_new_state < needed;
        match (was_full, self.is_full) {
            (false, true) => tracing::error!(
                "the disk space for {} is full. New persistent messages, sessions, subscriptions and wills are \
                 refused with 0x97 until backlogs drain or space is freed",
                folder(),
            ),
            (true, false) => tracing::info!("the disk has room again"),
            _ => {}
        }
    }
}
