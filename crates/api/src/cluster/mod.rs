//! What admission, the registry and the HTTP interface need of a cluster. The crate `cluster` provides it.

mod peers;
mod view;

use weirmq_store::{Snapshot, StoreHandle, StoreStats};

pub(crate) use self::peers::Rebuffed;
pub use self::peers::{HTTP_MARK, Peers};
pub use self::view::{Node, PartitionStatus, View};
use crate::backup::BackupError;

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
