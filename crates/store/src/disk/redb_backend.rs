//! Lets `redb` use a [`File`], and draw on the reserve when the disk is full.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use redb::BackendError;

use super::File;
use super::reserve::Reserve;

/// How much of the reserve a database may use.
pub(crate) struct ReserveShare {
    reserve: Arc<Reserve>,
    floor: AtomicU64,
}

impl ReserveShare {
    /// The database must leave `floor` bytes of the reserve.
    pub fn new(reserve: &Arc<Reserve>, floor: u64) -> Arc<Self> {
        Arc::new(Self { reserve: Arc::clone(reserve), floor: AtomicU64::new(floor) })
    }

    pub fn set_floor(&self, floor: u64) {
        self.floor.store(floor, Ordering::Relaxed);
    }
}

pub(crate) struct RedbBackend {
    file: Arc<dyn File>,
    share: Option<Arc<ReserveShare>>,
}

impl RedbBackend {
    pub fn new(file: Arc<dyn File>, share: Option<Arc<ReserveShare>>) -> Self {
        Self { file, share }
    }

    fn write_with_reserve(&self, bytes: u64, write: impl Fn() -> io::Result<()>) -> Result<(), BackendError> {
        let outcome = match &self.share {
            Some(share) => share.reserve.retry_with_space(bytes, share.floor.load(Ordering::Relaxed), write),
            None => write(),
        };
        Ok(outcome?)
    }
}

impl std::fmt::Debug for RedbBackend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.file.fmt(f)
    }
}

impl redb::StorageBackend for RedbBackend {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.file.size()?)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        Ok(self.file.read(offset, out)?)
    }

    fn set_len(&self, size: u64) -> Result<(), BackendError> {
        self.write_with_reserve(0, || self.file.resize(size))
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(self.file.sync()?)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), BackendError> {
        self.write_with_reserve(bytes.len() as u64, || self.file.write(offset, bytes))
    }
}
