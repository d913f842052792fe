//! A temporary directory, for a node's working copies of what a cluster keeps in its streams.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use super::data_dir::DataDir;
use super::{Disk, File, Space, UserFolder};
use crate::error::Error;

/// Its files are worth nothing after a crash, so none is ever synced. It is deleted when it is dropped.
pub struct ScratchDir(Arc<DataDir>);

#[derive(Debug)]
struct UnsyncedFile(Box<dyn File>);

impl ScratchDir {
    /// Makes a new folder within `parent`, with a name that starts with `stem`.
    pub fn create(parent: &Path, stem: &str) -> Result<Arc<dyn Disk>, Error> {
        let suffix = getrandom::u64().expect("the system has a source of randomness");
        let path = parent.join(format!("{stem}-{suffix:016x}"));
        // The data directory's owner must be able to delete what a killed node of root's has left.
        UserFolder::create_all(&path).map_err(|error| Error::io(path.clone(), error))?;
        Ok(Arc::new(Self(DataDir::lock(&path)?)))
    }
}

impl Drop for ScratchDir {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_dir_all(self.path("")) {
            tracing::warn!("cannot delete {}: {error}", self.path("").display());
        }
    }
}

impl Disk for ScratchDir {
    fn path(&self, name: &str) -> PathBuf {
        self.0.path(name)
    }

    fn list(&self, folder: &str) -> io::Result<Vec<String>> {
        self.0.list(folder)
    }

    fn open(&self, name: &str, create: bool) -> io::Result<Box<dyn File>> {
        Ok(Box::new(UnsyncedFile(self.0.open(name, create)?)))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.0.remove(name)
    }

    fn sync_folder(&self, _: &str) -> io::Result<()> {
        Ok(())
    }

    fn space(&self) -> io::Result<Space> {
        self.0.space()
    }
}

impl File for UnsyncedFile {
    fn size(&self) -> io::Result<u64> {
        self.0.size()
    }

    fn allocated(&self) -> io::Result<u64> {
        self.0.allocated()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        self.0.read(offset, out)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.write(offset, bytes)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.0.resize(size)
    }

    fn allocate(&self, size: u64) -> io::Result<()> {
        self.0.allocate(size)
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}
