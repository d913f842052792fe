//! Where the registry's rows are kept: a single server's metadata store, or a node's copy of its cluster's.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use weirmq_engine::BrokerId;
use weirmq_store::{MetadataChange, MetadataStore};

use crate::error::Result;
use crate::rows;

#[derive(Clone)]
pub struct Metadata {
    local: Arc<MetadataStore>,
    replicated: Option<Arc<dyn ReplicatedMetadata>>,
}

/// All that the registry knows of a cluster: rows that all nodes share, of which each has a local copy.
pub trait ReplicatedMetadata: Send + Sync {
    /// Makes changes durable in the cluster, and then makes them in the local copy.
    ///
    /// It fails with [`crate::Error::Outdated`] until [`Self::take_remote_commits`] has been called for all
    /// earlier commits, so no change rests on rows that another node has replaced.
    fn commit(&self, changes: Vec<MetadataChange>) -> Result<()>;
    /// Brings the local copy up to date.
    fn fetch(&self) -> Result<()>;
    /// What other nodes have changed in the local copy since the last call, by commit. Usage is left out.
    fn take_remote_commits(&self) -> Vec<Vec<RowChange>>;
}

/// One row's JSON, before and after a commit.
pub struct RowChange {
    pub key: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

/// Broker ids count up, so the brokers spread evenly. **This is part of a stored format.**
pub fn partition_of(broker: BrokerId, partitions: usize) -> usize {
    (broker.0 % partitions as u64) as usize
}

impl Metadata {
    pub fn single(store: MetadataStore) -> Self {
        Self { local: Arc::new(store), replicated: None }
    }

    pub fn replicated(local: Arc<MetadataStore>, replicated: Arc<dyn ReplicatedMetadata>) -> Self {
        Self { local, replicated: Some(replicated) }
    }

    pub fn is_replicated(&self) -> bool {
        self.replicated.is_some()
    }

    /// For reading only.
    pub fn local(&self) -> &Arc<MetadataStore> {
        &self.local
    }

    /// All the rows whose keys begin with `prefix`. It waits for a commit that is under way.
    pub(crate) fn read<T: DeserializeOwned>(&self, prefix: &str) -> Result<Vec<T>> {
        rows::read(&self.local, prefix)
    }

    /// Makes all the changes durable, or none.
    pub(crate) fn commit(&self, changes: impl IntoIterator<Item = MetadataChange>) -> Result<()> {
        match &self.replicated {
            Some(replicated) => replicated.commit(changes.into_iter().collect()),
            None => Ok(self.local.commit(changes)?),
        }
    }

    pub(crate) fn fetch(&self) -> Result<()> {
        self.replicated.as_ref().map_or(Ok(()), |replicated| replicated.fetch())
    }

    pub(crate) fn take_remote_commits(&self) -> Vec<Vec<RowChange>> {
        self.replicated.as_ref().map_or_else(Vec::new, |replicated| replicated.take_remote_commits())
    }
}
