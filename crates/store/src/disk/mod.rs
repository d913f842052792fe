//! The file system under the store, and the space left on it. Tests put a simulated [`Disk`] here.

mod data_dir;
mod owner;
mod redb_backend;
mod reserve;
mod scratch;
mod space;

use std::fmt::Debug;
use std::io::{self, ErrorKind};
use std::path::PathBuf;

pub use self::data_dir::DataDir;
pub use self::owner::UserFolder;
pub(crate) use self::redb_backend::{RedbBackend, ReserveShare};
pub use self::reserve::Reserve;
pub use self::scratch::ScratchDir;
pub(crate) use self::space::{Layout, Room, SpaceWarnings, Usage};
pub use self::space::{StreamRoom, StreamStorage};
use crate::error::Error;

/// A data directory. Names are relative to it, with at most one folder.
pub trait Disk: Send + Sync {
    /// The full path, for use in errors and log lines.
    fn path(&self, name: &str) -> PathBuf;
    /// The names of the files in a folder, without the folder.
    fn list(&self, folder: &str) -> io::Result<Vec<String>>;
    fn open(&self, name: &str, create: bool) -> io::Result<Box<dyn File>>;
    fn remove(&self, name: &str) -> io::Result<()>;
    /// Makes the creation and removal of a folder's files durable.
    fn sync_folder(&self, folder: &str) -> io::Result<()>;
    fn space(&self) -> io::Result<Space>;
}

pub trait File: Debug + Send + Sync {
    fn size(&self) -> io::Result<u64>;
    /// The space that it takes on the disk.
    fn allocated(&self) -> io::Result<u64>;
    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()>;
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    fn resize(&self, size: u64) -> io::Result<()>;
    /// Grows it to this size, and reserves the blocks if the file system can do that.
    fn allocate(&self, size: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

/// The space of the whole file system, in bytes.
#[derive(Clone, Copy)]
pub struct Space {
    pub used: u64,
    pub free: u64,
}

/// Helpers whose errors name the file.
impl dyn Disk + '_ {
    /// For `map_err`: turns an I/O error into an [`Error`] with this file's path.
    pub(crate) fn io_error<'a>(&'a self, name: &'a str) -> impl Fn(io::Error) -> Error + 'a {
        move |error| Error::io(self.path(name), error)
    }

    /// Replaces `out` with a file's content. Returns `false`, and leaves `out` alone, if there is no such
    /// file.
    pub(crate) fn read_whole(&self, name: &str, out: &mut Vec<u8>) -> Result<bool, Error> {
        let read = self.open(name, false).and_then(|file| {
            out.resize(file.size()? as usize, 0);
            file.read(0, out)
        });
        match read {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            read => read.map(|()| true).map_err(self.io_error(name)),
        }
    }

    /// Makes or replaces a file, durably.
    pub fn write_whole(&self, name: &str, bytes: &[u8]) -> Result<Box<dyn File>, Error> {
        let file = self.open(name, true).map_err(self.io_error(name))?;
        file.write(0, bytes).and_then(|()| file.resize(bytes.len() as u64)).map_err(self.io_error(name))?;
        let folder = name.split_once('/').map_or("", |(folder, _)| folder);
        let synced = file.sync().and_then(|()| self.sync_folder(folder));
        synced.map_err(|error| Error::Sync { path: self.path(name), error })?;
        Ok(file)
    }

    pub(crate) fn remove_if_exists(&self, name: &str) -> Result<(), Error> {
        match self.remove(name) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(self.io_error(name)(error)),
            _ => Ok(()),
        }
    }
}
