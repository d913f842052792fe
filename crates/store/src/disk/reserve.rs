//! The reserve: a file that sets disk space aside for the writes that empty a full disk, such as deletions
//! and compaction.
//!
//! It shrinks only for a write that has just failed for lack of space, and only by what that write needs. So
//! another program that fills the disk cannot take the space.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Disk, File};
use crate::error::{Error, is_out_of_space};

const NAME: &str = "reserve";
/// Released on top of what a write needs, for the file system's rounding and its own metadata.
const SLACK_BYTES: u64 = 8 << 10;
/// How much is written at once where space cannot be allocated without writing.
const FILL_BYTES: u64 = 256 << 10;

pub struct Reserve {
    disk: Arc<dyn Disk>,
    file: Mutex<Option<Box<dyn File>>>,
}

impl Reserve {
    /// Takes over the file that the last run has left. A sparse one holds no space, so it is emptied.
    pub(crate) fn open(disk: Arc<dyn Disk>) -> Result<Arc<Self>, Error> {
        let existing = disk.open(NAME, false).and_then(|file| {
            if file.allocated()? < file.size()? {
                file.resize(0)?;
            }
            Ok(file)
        });
        let file = match existing {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            existing => Some(existing.map_err(disk.io_error(NAME))?),
        };
        Ok(Arc::new(Self { disk, file: Mutex::new(file) }))
    }

    /// The length of its file.
    pub(crate) fn size(&self) -> u64 {
        self.file.lock().as_ref().and_then(|file| file.size().ok()).unwrap_or(0)
    }

    /// The disk space that it really holds.
    pub(crate) fn allocated(&self) -> u64 {
        let file = self.file.lock();
        file.as_ref().and_then(|file| Some(file.size().ok()?.min(file.allocated().ok()?))).unwrap_or(0)
    }

    /// Grows it to `target`, which may take long.
    pub(crate) fn fill(&self, target: u64) -> Result<(), Error> {
        self.try_fill(target).map_err(self.disk.io_error(NAME))
    }

    fn try_fill(&self, target: u64) -> io::Result<()> {
        let mut slot = self.file.lock();
        let file = match &mut *slot {
            Some(file) => file,
            None => slot.insert(self.disk.open(NAME, true)?),
        };
        let before = file.size()?;
        // ZFS reports success without allocating, and older NFS does not support it.
        if before >= target || (file.allocate(target).is_ok() && file.allocated()? >= target) {
            return Ok(());
        }
        file.resize(before)?;
        drop(slot);
        // Random bytes, as a file system that compresses would store zeros in no space.
        let mut bytes = vec![0; FILL_BYTES as usize];
        for _ in (before..target).step_by(bytes.len()) {
            getrandom::fill(&mut bytes).expect("the system has a source of randomness");
            if let Some(file) = &*self.file.lock() {
                let size = file.size()?;
                file.write(size, &bytes[..target.saturating_sub(size).min(FILL_BYTES) as usize])?;
            }
        }
        self.disk.open(NAME, false)?.sync()
    }

    pub(crate) fn shrink_to(&self, target: u64) -> Result<(), Error> {
        self.release(u64::MAX, target).map(drop).map_err(self.disk.io_error(NAME))
    }

    /// Runs `write`, which writes about `bytes`. For as long as that fails for lack of space, the reserve is
    /// shrunk, though not below `floor`, and it is run again.
    pub fn retry_with_space<T>(
        &self,
        bytes: u64,
        floor: u64,
        mut write: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            match write() {
                Err(error) if is_out_of_space(&error) && self.release(bytes + SLACK_BYTES, floor)? => {}
                outcome => return outcome,
            }
        }
    }

    /// Shrinks the file by `bytes`, but not below `floor`. Returns `false` if it had nothing to give.
    fn release(&self, bytes: u64, floor: u64) -> io::Result<bool> {
        let Some(file) = &*self.file.lock() else { return Ok(false) };
        let size = file.size()?;
        if size > floor {
            file.resize(size.saturating_sub(bytes).max(floor))?;
        }
        Ok(size > floor)
    }
}
