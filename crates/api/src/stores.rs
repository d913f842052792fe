//! The stores of messages, as the API sees them.

use weirmq_store::{Snapshot, StoreHandle, StoreStats};

/// A single server's store, or those of a node's partitions.
pub trait Stores: Send + Sync {
    fn stats(&self) -> StoreStats;
    fn set_max_disk(&self, max_disk: Option<u64>);
    /// One log with the messages of every broker, on any node.
    fn snapshot(&self) -> Result<Snapshot, weirmq_registry::Error>;
}

impl Stores for StoreHandle {
    fn stats(&self) -> StoreStats {
        Self::stats(self)
    }

    fn set_max_disk(&self, max_disk: Option<u64>) {
        Self::set_max_disk(self, max_disk);
    }

    fn snapshot(&self) -> Result<Snapshot, weirmq_registry::Error> {
        Ok(Self::snapshot(self)?)
    }
}
