//! Writing as root in another user's folder, as `sudo weirmq restore` does in the service's data directory.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

const ROOT: u32 = 0;

/// A folder of another user, opened by root. What is made through it gets that user and the folder's group.
///
/// That user can put links in the folder at any moment, to have root read, overwrite or give away a file
/// that is elsewhere. So names are looked up in the open folder, no symbolic link is followed, and owners
/// are changed on open files, never by path.
pub struct UserFolder {
    handle: File,
    user: u32,
    group: u32,
}

impl UserFolder {
    /// `None` unless this process is root's and the folder is another user's. `path` itself may be a
    /// symbolic link, as systemd makes one for a service with `DynamicUser=`.
    pub fn open(path: &Path) -> io::Result<Option<Self>> {
        if !rustix::process::geteuid().is_root() {
            return Ok(None);
        }
        let handle = File::open(path)?;
        let metadata = handle.metadata()?;
        Ok((metadata.uid() != ROOT).then(|| Self { handle, user: metadata.uid(), group: metadata.gid() }))
    }

    /// Like [`fs::create_dir_all`], but each folder that root makes gets the owner of the one that it is in.
    pub fn create_all(path: &Path) -> io::Result<()> {
        let is_missing = |folder: &&Path| !folder.as_os_str().is_empty() && !folder.exists();
        let missing: Vec<_> = path.ancestors().take_while(is_missing).collect();
        for folder in missing.into_iter().rev() {
            if let Some(name) = folder.file_name()
                && let Some(parent) = Self::open(&folder.with_file_name("."))?
            {
                parent.create_subfolder(name, 0o777)?;
            } else {
                fs::create_dir_all(folder)?;
            }
        }
        Ok(())
    }

    /// Gives away a file or folder that the caller has just made here by path, and has open as `file`.
    pub fn give_new_entry(&self, name: &OsStr, file: &File) -> io::Result<()> {
        let here = rustix::fs::statat(&self.handle, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let opened = rustix::fs::fstat(file)?;
        if (here.st_dev, here.st_ino) != (opened.st_dev, opened.st_ino) {
            return Err(refused_link(name));
        }
        self.give(file)
    }

    pub(super) fn subfolder(&self, name: &OsStr) -> io::Result<Self> {
        let handle = self.open_entry(name, OFlags::RDONLY | OFlags::DIRECTORY)?;
        Ok(Self { handle, user: self.user, group: self.group })
    }

    /// Does nothing if it exists.
    pub(super) fn create_subfolder(&self, name: &OsStr, mode: u32) -> io::Result<()> {
        match rustix::fs::mkdirat(&self.handle, name, Mode::from_raw_mode(mode)) {
            Ok(()) => self.give(&self.subfolder(name)?.handle),
            Err(Errno::EXIST) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Opens a file for reading and writing. A new one is readable by its owner only, and an existing one
    /// keeps its owner.
    pub(super) fn open_file(&self, name: &OsStr, create: bool) -> io::Result<File> {
        if create {
            match self.open_entry(name, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL) {
                Ok(file) => return self.give(&file).map(|()| file),
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                Err(error) => return Err(error),
            }
        }
        let file = self.open_entry(name, OFlags::RDWR)?;
        let metadata = file.metadata()?;
        let is_hard_link_to_anothers_file = metadata.nlink() > 1 && metadata.uid() != self.user;
        if is_hard_link_to_anothers_file { Err(refused_link(name)) } else { Ok(file) }
    }

    pub(super) fn remove_file(&self, name: &OsStr) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(&self.handle, name, AtFlags::empty())?)
    }

    pub(super) fn set_mode(&self, mode: u32) -> io::Result<()> {
        Ok(rustix::fs::fchmod(&self.handle, Mode::from_raw_mode(mode))?)
    }

    fn open_entry(&self, name: &OsStr, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        match rustix::fs::openat(&self.handle, name, flags, Mode::from_raw_mode(0o600)) {
            Ok(descriptor) => Ok(descriptor.into()),
            Err(_) if self.is_symbolic_link(name) => Err(refused_link(name)),
            Err(error) => Err(error.into()),
        }
    }

    fn is_symbolic_link(&self, name: &OsStr) -> bool {
        let found = rustix::fs::statat(&self.handle, name, AtFlags::SYMLINK_NOFOLLOW);
        found.is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Symlink)
    }

    fn give(&self, file: &File) -> io::Result<()> {
        // Some file systems choose the owner themselves, and would refuse a change: FAT, or NFS with
        // `root_squash`.
        if file.metadata()?.uid() != ROOT {
            return Ok(());
        }
        fchown(file, Some(self.user), Some(self.group)).map_err(|error| {
            io::Error::other(format!(
                "root cannot give it to the directory's owner, user {} ({error}). Run this as that user",
                self.user
            ))
        })
    }
}

fn refused_link(name: &OsStr) -> io::Error {
    io::Error::other(format!(
        "{} is a link, which root does not follow in another user's directory. Run this as that user, with \
         `sudo -u USER`",
        name.display()
    ))
}
