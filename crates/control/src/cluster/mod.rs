//! What admission, the registry and the HTTP interface need of a cluster. The crate `cluster` provides it.

mod peers;
mod view;

use weirmq_store::{MetadataChange, Snapshot, StoreHandle, StoreStats};

pub(crate) use self::peers::Rebuffed;
pub use self::peers::{HTTP_MARK, Peers};
pub use self::view::{Node, PartitionStatus, View, partition_of};
use crate::Error;
use crate::backup::BackupError;

/// The directory that all nodes share. Each node reads from a copy of its own.
pub trait Upstream: Send + Sync {
    /// Makes changes durable, and then makes them in the copy. It fails with [`Error::Outdated`]
    /// for as long as there is news, so no change rests on rows that another node has replaced.
    fn commit(&self, changes: Vec<MetadataChange>) -> Result<(), Error>;
    /// Brings the copy up to date.
    fn fetch(&self) -> Result<(), Error>;
    /// What other nodes have changed in the copy since the last call, by commit. Usage is no news.
    fn take_news(&self) -> Vec<Vec<Difference>>;
}

/// One row, before and after.
pub struct Difference {
    pub key: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

/// A single server's store, or those of a node's partitions.
pub trait Stores: Send + Sync {
    fn stats(&self) -> StoreStats;
    fn set_max_disk(&self, max_disk: Option<u64>);
    /// One log with the messages of every broker, on any node.
    fn snapshot(&self) -> Result<Snapshot, BackupError>;
}

impl Stores for StoreHandle {
    fn stats(&self) -> StoreStats {
        Self::stats(self)
    }

    fn set_max_disk(&self, max_disk: Option<u64>) {
        Self::set_max_disk(self, max_disk);
    }

    fn snapshot(&self) -> Result<Snapshot, BackupError> {
        Ok(Self::snapshot(self)?)
    }
}
