//! How much room the disk has, and the reserve that keeps the store working when it has none.

use crate::{Disk, Error, Space};

const RESERVE: &str = "reserve";
const WARN_FROM_PERCENT: u64 = 80;
/// The warning is given again only after use has dropped below this.
const CALM_BELOW_PERCENT: u64 = 75;

/// New messages stop short of the end of the space. What is left, and then the reserve file, takes
/// the acknowledgements and the cleaning by which a full disk is emptied.
pub(crate) struct Budget {
    pub max_disk: Option<u64>,
    pub segment_bytes: u32,
    /// The bytes of new messages that fit.
    pub room: u64,
    /// What the file system has left, without the reserve.
    pub free: u64,
    has_reserve: bool,
    is_warning: bool,
    is_full: bool,
}

impl Budget {
    pub fn new(disk: &dyn Disk, max_disk: Option<u64>) -> Result<Self, Error> {
        // A start on a full disk needs the space. The first review takes it back if it can.
        disk.remove_if_there(RESERVE)?;
        let Space { used, free } = disk.space().map_err(disk.fail(""))?;
        let capacity = (used + free).min(max_disk.unwrap_or(u64::MAX));
        let segment_bytes = (capacity / 32).clamp(64 << 10, 8 << 20) as u32;
        Ok(Self {
            max_disk,
            segment_bytes,
            room: 0,
            free,
            has_reserve: false,
            is_warning: false,
            is_full: false,
        })
    }

    /// Whether new messages are being refused, or are about to be.
    pub fn is_tight(&self) -> bool {
        self.is_full
    }

    /// Works out the room anew, given the bytes of the log and the index.
    pub fn review(&mut self, disk: &dyn Disk, own_bytes: u64) -> Result<(), Error> {
        let Space { used, free } = disk.space().map_err(disk.fail(""))?;
        let (segment, reserve) = (u64::from(self.segment_bytes), self.reserve_bytes());
        self.free = free;
        let allowed = self.max_disk.unwrap_or(u64::MAX).saturating_sub(own_bytes);
        let available = allowed.min(free + if self.has_reserve { reserve } else { 0 });
        self.room = available.saturating_sub(reserve + segment);
        if available < reserve + segment / 2 {
            self.release_reserve(disk)?;
        } else if self.room > 0 && !self.has_reserve {
            // Where a file system cannot allocate ahead, the margin alone has to do.
            self.has_reserve = true;
            if let Err(error) = disk.open(RESERVE, true).and_then(|file| file.allocate(reserve)) {
                tracing::debug!(%error, "cannot allocate the reserve");
            }
        }
        let of_limit = self.max_disk.map_or(0, |limit| (own_bytes + reserve) * 100 / limit);
        self.report(disk, (used * 100 / (used + free).max(1)).max(of_limit));
        Ok(())
    }

    /// Gives the reserve's space to the log, and says whether there was any.
    pub fn release_reserve(&mut self, disk: &dyn Disk) -> Result<bool, Error> {
        let had_reserve = std::mem::take(&mut self.has_reserve);
        if had_reserve {
            disk.remove_if_there(RESERVE)?;
        }
        Ok(had_reserve)
    }

    /// Enough to copy one segment forward while another fills with acknowledgements.
    fn reserve_bytes(&self) -> u64 {
        2 * u64::from(self.segment_bytes) + (256 << 10)
    }

    fn report(&mut self, disk: &dyn Disk, percent: u64) {
        let folder = || disk.path("").display().to_string();
        let was_warning = self.is_warning;
        self.is_warning = percent >= if was_warning { CALM_BELOW_PERCENT } else { WARN_FROM_PERCENT };
        if self.is_warning && !was_warning {
            tracing::warn!(
                "the disk space for {} is over {WARN_FROM_PERCENT}% full ({percent}%). Drain or delete \
                 backlogs, free space, or raise max_disk",
                folder(),
            );
        }
        let (was_full, segment) = (self.is_full, u64::from(self.segment_bytes));
        self.is_full = self.room < if was_full { segment } else { segment / 4 };
        match (was_full, self.is_full) {
            (false, true) => tracing::error!(
                "the disk space for {} is full. Publishes that must be stored are refused with 0x97 until \
                 backlogs drain or space is freed",
                folder(),
            ),
            (true, false) => tracing::info!("the disk has room again"),
            _ => {}
        }
    }
}
