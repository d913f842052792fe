//! What the registry needs of a cluster.

use weirmq_engine::BrokerId;
use weirmq_store::MetadataChange;

use crate::Error;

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

/// Broker ids count up, so the brokers spread evenly. **This is part of a stored format.**
pub fn partition_of(broker: BrokerId, partitions: usize) -> usize {
    (broker.0 % partitions as u64) as usize
}
