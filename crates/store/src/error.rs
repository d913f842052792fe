//! The store's errors.

use std::io;
use std::path::PathBuf;

use weirmq_engine::journal::Undecodable;

use crate::config::FORMAT_VERSION;

/// Each message says what happened, where, and what to do.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("another server is using {0}. Stop it, or give this one its own --data-dir")]
    Locked(PathBuf),
    #[error(
        "{path} is in data format {version}, and this program reads up to format {FORMAT_VERSION}. \
         Run the newer WeirMQ that wrote it; nothing has been changed"
    )]
    Newer { path: PathBuf, version: u32 },
    #[error(
        "{0}. Nothing has been deleted. Restore the data directory from a copy, or run `weirmq repair` \
         to keep what can be read"
    )]
    Damaged(Damage),
    #[error("there is no space to write {0}. Free some on that disk")]
    Full(PathBuf),
    #[error(
        "syncing {path} failed: {error}. A failed sync cannot be retried safely, so the server stops \
         without acknowledging what it covered. Check the disk, then start again"
    )]
    Sync { path: PathBuf, error: io::Error },
    /// Another thread's sync has failed. This holds that error's message.
    #[error("{0}")]
    AfterFailedSync(String),
    #[error("cannot use {path}: {error}. Check the disk, and that this user may read and write there")]
    Io { path: PathBuf, error: io::Error },
    #[error(
        "cannot use {path}: {error}. Check that its disk has room; if it is damaged, restore it from a backup"
    )]
    MetadataStore { path: PathBuf, error: redb::Error },
    #[error("the index has failed: {0}. It is rebuilt from the log if need be; start again")]
    Index(#[from] redb::Error),
    #[error("{0}, although its checksum holds. Please report this as a bug, and keep the data directory")]
    Undecodable(#[from] Undecodable),
    #[error(
        "the disk ran short of space, so part of the log was compacted before the backup had read it. \
         Take the backup again, over a faster connection or after freeing space"
    )]
    SnapshotCompacted,
    /// A cluster's streams have no room for a change. This holds the whole message.
    #[error("{0}")]
    StreamsFull(String),
    /// A cluster's stream has not accepted a commit.
    #[error("{0}")]
    Unreplicated(String),
}

/// Part of the log that was once synced and cannot be read now.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Damage {
    #[error("{0} is missing")]
    Missing(PathBuf),
    #[error("{path} is damaged at offset {offset}")]
    Corrupt { path: PathBuf, offset: u32 },
    #[error("{path} has been cut short at offset {offset}")]
    Truncated { path: PathBuf, offset: u32 },
}

impl Error {
    pub(crate) fn io(path: PathBuf, error: io::Error) -> Self {
        if is_out_of_space(&error) { Self::Full(path) } else { Self::Io { path, error } }
    }
}

pub(crate) fn is_out_of_space(error: &io::Error) -> bool {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge)
}
