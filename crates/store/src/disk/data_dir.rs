//! The [`Disk`] of a real directory.

use std::fs::{self, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Disk, File, Space, UserFolder};
use crate::error::Error;

const LOCK_FILE: &str = "lock";

/// A real data directory, locked against other processes for as long as this lives.
///
/// What root makes in another user's data directory belongs to that user.
pub struct DataDir {
    root: PathBuf,
    /// Set if this process is root's and the directory is another user's.
    user_folder: Option<UserFolder>,
    _lock: fs::File,
}

impl DataDir {
    /// Makes the directory if there is none.
    pub fn lock(root: &Path) -> Result<Arc<Self>, Error> {
        let failed = |error| Error::io(root.into(), error);
        let is_new = !root.exists();
        fs::create_dir_all(root).map_err(failed)?;
        if is_new {
            fs::File::open(root.join("..")).and_then(|parent| parent.sync_all()).map_err(failed)?;
        }
        let user_folder = UserFolder::open(root).map_err(failed)?;
        let lock = match &user_folder {
            Some(folder) => folder.open_file(LOCK_FILE.as_ref(), true),
            None => private_file(&root.join(LOCK_FILE), true),
        };
        let lock = lock.map_err(failed)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Error::Locked(root.into()),
            TryLockError::Error(error) => failed(error),
        })?;
        Ok(Arc::new(Self { root: root.into(), user_folder, _lock: lock }))
    }

    /// Lets every user read a file in one of its folders.
    pub fn make_public(&self, folder: &str, file: &str) -> io::Result<()> {
        let file = match &self.user_folder {
            Some(root) => {
                let folder = root.subfolder(folder.as_ref())?;
                folder.set_mode(0o755)?;
                folder.open_file(file.as_ref(), false)?
            }
            None => {
                fs::set_permissions(self.path(folder), Permissions::from_mode(0o755))?;
                private_file(&self.path(folder).join(file), false)?
            }
        };
        file.set_permissions(Permissions::from_mode(0o644))
    }
}

/// Opens a file for reading and writing. A new one is readable by its owner only.
fn private_file(path: &Path, create: bool) -> io::Result<fs::File> {
    fs::File::options().read(true).write(true).create(create).truncate(false).mode(0o600).open(path)
}

impl Disk for DataDir {
    fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    fn list(&self, folder: &str) -> io::Result<Vec<String>> {
        match fs::read_dir(self.path(folder)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            entries => entries?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect(),
        }
    }

    fn open(&self, name: &str, create: bool) -> io::Result<Box<dyn File>> {
        if create
            && let Some((folder, _)) = name.split_once('/')
            && !self.path(folder).exists()
        {
            match &self.user_folder {
                Some(root) => root.create_subfolder(folder.as_ref(), 0o700)?,
                None => fs::DirBuilder::new().mode(0o700).create(self.path(folder))?,
            }
            self.sync_folder("")?;
        }
        Ok(Box::new(match (&self.user_folder, name.split_once('/')) {
            (Some(root), Some((folder, file))) => {
                root.subfolder(folder.as_ref())?.open_file(file.as_ref(), create)?
            }
            (Some(root), None) => root.open_file(name.as_ref(), create)?,
            (None, _) => private_file(&self.path(name), create)?,
        }))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        match (&self.user_folder, name.split_once('/')) {
            (Some(root), Some((folder, file))) => root.subfolder(folder.as_ref())?.remove_file(file.as_ref()),
            (Some(root), None) => root.remove_file(name.as_ref()),
            (None, _) => fs::remove_file(self.path(name)),
        }
    }

    fn sync_folder(&self, folder: &str) -> io::Result<()> {
        fs::File::open(self.path(folder))?.sync_all()
    }

    fn space(&self) -> io::Result<Space> {
        let stats = rustix::fs::statvfs(&self.root)?;
        Ok(Space {
            used: (stats.f_blocks - stats.f_bfree) * stats.f_frsize,
            free: stats.f_bavail * stats.f_frsize,
        })
    }
}

impl File for fs::File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn allocated(&self) -> io::Result<u64> {
        Ok(self.metadata()?.blocks() * 512)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(out, offset)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    fn allocate(&self, size: u64) -> io::Result<()> {
        Ok(rustix::fs::fallocate(self, rustix::fs::FallocateFlags::empty(), 0, size)?)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}
