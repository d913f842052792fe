//! The bound on the work that one call into a shard does.

/// The units of work in one call: one for each packet, each copy of a message, and each 64 bytes moved.
/// They come to about 50 microseconds, which is how finely brokers can take turns on a worker.
pub(crate) const WORK_PER_CALL: isize = 4096;
const BYTES_PER_UNIT: usize = 64;

/// The units of work that are left. It goes below zero when a step that cannot be divided costs more.
pub(crate) struct WorkBudget {
    left: isize,
}

/// The outcome of one call that does part of a longer task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Progress {
    Done,
    /// It has stopped early, mostly because the work budget ran out. A later call continues it.
    Unfinished,
}

impl WorkBudget {
    #[inline]
    pub fn new(units: isize) -> Self {
        Self { left: units }
    }

    #[inline]
    pub fn left(&self) -> isize {
        self.left
    }

    #[inline]
    pub fn is_exhausted(&self) -> bool {
        self.left <= 0
    }

    /// Pays for one step that costs about as much as moving this many bytes.
    #[inline]
    pub fn consume(&mut self, bytes: usize) {
        self.left -= 1 + (bytes / BYTES_PER_UNIT) as isize;
    }

    /// Pays for one step that moves no bytes.
    #[inline]
    pub fn consume_step(&mut self) {
        self.left -= 1;
    }

    #[inline]
    pub fn consume_units(&mut self, units: isize) {
        self.left -= units;
    }
}

impl Progress {
    #[inline]
    pub fn done_if(is_done: bool) -> Self {
        if is_done { Self::Done } else { Self::Unfinished }
    }

    #[inline]
    pub fn is_done(self) -> bool {
        self == Self::Done
    }
}
