//! The metadata store of a cluster: a stream of changes, which each node applies to a copy of its own.
//!
//! It is a stream, and not a key-value bucket, because one change may span many rows. From time to time
//! a commit holds all rows, and the stream is trimmed up to it.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use weirmq_registry::rows::USAGE;
use weirmq_registry::{ReplicatedMetadata, RowChange};
use weirmq_store::{MetadataChange, MetadataStore};

use crate::error::{Error, Result};
use crate::storage::NatsStorage;
use crate::streams::{Commit, CommitStream};
use crate::sync_check::SyncCheck;
use crate::{Cluster, RUNTIME};

/// The stream is compacted once its changes weigh twice as much as all rows, and at least this.
const MIN_COMPACTION_BYTES: u64 = 1 << 20;
/// A smaller commit counts as this many bytes, for the time that it takes to read.
const MIN_COMMIT_WEIGHT: u64 = 1024;
/// How long another node's unfinished commit may stand still before it is written over.
const UNFINISHED_COMMIT_WAIT: Duration = Duration::from_secs(1);

/// **This is a stored format,** in JSON.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Record {
    Changes(Vec<MetadataChange>),
    All(BTreeMap<String, String>),
}

impl Record {
    pub fn all(metadata: &MetadataStore) -> Result<Self> {
        Ok(Self::All(rows(metadata, every_key())?))
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("this type always encodes")
    }
}

pub(crate) struct SharedMetadata {
    commits: CommitStream,
    sync_check: SyncCheck,
    storage: Arc<NatsStorage>,
    local: Arc<MetadataStore>,
    position: Mutex<Position>,
    /// What has been applied to `local`, and not yet taken by the registry.
    remote_commits: Mutex<Vec<Vec<RowChange>>>,
    is_cut_off: AtomicBool,
}

#[derive(Default)]
struct Position {
    /// The end of the last commit in the copy.
    applied: u64,
    /// The end of the stream. It is later if a commit is unfinished.
    end: u64,
    /// The size of the last commit of all rows, and the weight of those since.
    all_bytes: u64,
    since_bytes: u64,
}

impl SharedMetadata {
    pub fn new(cluster: &Cluster, local: Arc<MetadataStore>) -> Self {
        Self {
            commits: cluster.streams.metadata.clone(),
            sync_check: cluster.sync_check.clone(),
            storage: Arc::clone(&cluster.storage),
            local,
            position: Mutex::default(),
            remote_commits: Mutex::default(),
            is_cut_off: AtomicBool::new(false),
        }
    }

    /// While the node is cut off from NATS, everything here fails at once instead of waiting.
    pub fn set_cut_off(&self, is_cut_off: bool) {
        self.is_cut_off.store(is_cut_off, Ordering::Relaxed);
    }

    /// Trims the stream if that is due. Losing a race to another node does no harm.
    pub fn compact(&self) -> Result<()> {
        let position = &mut *self.position.lock();
        if position.since_bytes < MIN_COMPACTION_BYTES.max(2 * position.all_bytes) {
            return Ok(());
        }
        self.run(async || {
            self.catch_up(position).await?;
            let bytes = Record::all(&self.local)?.encode();
            self.storage.check_compaction(bytes.len())?;
            let place = position.end + 1;
            let end = self.commits.append(position.end, &bytes, place, &|| self.is_connected()).await?;
            *position = Position { applied: end, end, all_bytes: bytes.len() as u64, since_bytes: 0 };
            self.commits.stream.trim(place).await
        })
    }

    fn is_connected(&self) -> bool {
        !self.is_cut_off.load(Ordering::Relaxed)
    }

    /// It takes a thread, because the caller's may belong to another runtime.
    fn run(&self, work: impl AsyncFnOnce() -> Result<()> + Send) -> Result<()> {
        if !self.is_connected() {
            return Err(Error::LeaseLapsed);
        }
        std::thread::scope(|scope| scope.spawn(|| RUNTIME.block_on(work())).join())
            .expect("nothing here panics")
    }

    async fn catch_up(&self, position: &mut Position) -> Result<()> {
        let should_retry = || self.is_connected();
        loop {
            let (start, end) = self.commits.bounds(&should_retry).await?.into_inner();
            if end <= position.end {
                return Ok(());
            }
            let sequences = start.max(position.applied + 1)..=end;
            match self
                .commits
                .read(sequences, &should_retry, |commit| self.apply(position, start, commit))
                .await
            {
                // The stream has been trimmed during the read, so start again.
                Err(Error::MissingMessage { sequence, .. })
                    if *self.commits.bounds(&should_retry).await?.start() > sequence.max(start) => {}
                Ok(()) if start > position.applied + 1 => {
                    return Err(self.commits.stream.missing(position.applied + 1));
                }
                Ok(()) => {
                    position.end = end;
                    return Ok(());
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Applies another node's commit to the local copy. `start` is where the stream began when this read did.
    fn apply(&self, position: &mut Position, start: u64, commit: Commit) -> Result<()> {
        let size = commit.bytes.len() as u64;
        let changes = match serde_json::from_slice(&commit.bytes)
            .map_err(|_| self.commits.stream.foreign(commit.place))?
        {
            Record::Changes(_) if start > position.applied + 1 => {
                return Err(self.commits.stream.missing(position.applied + 1));
            }
            Record::Changes(changes) => {
                position.since_bytes += size.max(MIN_COMMIT_WEIGHT);
                changes
            }
            Record::All(all) => {
                position.all_bytes = size;
                position.since_bytes = 0;
                let puts = all.into_iter().map(|(key, value)| MetadataChange::Put(key, value));
                [MetadataChange::DeleteRange(every_key())].into_iter().chain(puts).collect()
            }
        };
        let changed = self.compare(&changes)?;
        self.local.commit(changes)?;
        position.applied = commit.end;
        if !changed.is_empty() {
            self.remote_commits.lock().push(changed);
        }
        Ok(())
    }

    /// What changes would do to the copy, apart from usage.
    fn compare(&self, changes: &[MetadataChange]) -> Result<Vec<RowChange>> {
        let mut before = BTreeMap::new();
        let mut after = BTreeMap::new();
        for change in changes {
            let (keys, value) = match change {
                MetadataChange::Put(key, value) => (key.clone()..format!("{key}\0"), Some(value)),
                MetadataChange::Delete(key) => (key.clone()..format!("{key}\0"), None),
                MetadataChange::DeleteRange(keys) => (keys.clone(), None),
            };
            if *keys.start < *USAGE {
                before.extend(rows(&self.local, keys.start.clone()..keys.end.clone().min(USAGE.into()))?);
                after.extract_if(keys.clone(), |_, _| true).for_each(drop);
                if let Some(value) = value {
                    after.insert(keys.start, value.clone());
                }
            }
        }
        let mut changed = Vec::from_iter(after.into_iter().map(|(key, new)| RowChange {
            old: before.remove(&key),
            new: Some(new),
            key,
        }));
        changed.extend(before.into_iter().map(|(key, old)| RowChange { key, old: Some(old), new: None }));
        changed.retain(|row| row.old != row.new);
        Ok(changed)
    }

    async fn append(&self, position: &mut Position, changes: Vec<MetadataChange>) -> Result<()> {
        let bytes = Record::Changes(changes.clone()).encode();
        if changes.iter().all(|change| matches!(change, MetadataChange::Put(..))) {
            self.storage.check_addition(bytes.len())?;
        }
        self.sync_check.wait(|| self.is_connected() && self.sync_check.fault().is_none()).await?;
        let mut last_move = (position.end, Instant::now());
        loop {
            if !self.remote_commits.lock().is_empty() {
                return Err(weirmq_registry::Error::Outdated.into());
            }
            if position.end != last_move.0 {
                last_move = (position.end, Instant::now());
            }
            if position.end > position.applied && last_move.1.elapsed() < UNFINISHED_COMMIT_WAIT {
                tokio::time::sleep(UNFINISHED_COMMIT_WAIT / 20).await;
            } else {
                match self.commits.append(position.end, &bytes, 0, &|| self.is_connected()).await {
                    Err(Error::WriteConflict(_)) => {}
                    outcome => {
                        let end = outcome?;
                        self.local.commit(changes)?;
                        position.applied = end;
                        position.end = end;
                        position.since_bytes += (bytes.len() as u64).max(MIN_COMMIT_WEIGHT);
                        return Ok(());
                    }
                }
            }
            self.catch_up(position).await?;
        }
    }
}

impl ReplicatedMetadata for SharedMetadata {
    fn commit(&self, changes: Vec<MetadataChange>) -> Result<(), weirmq_registry::Error> {
        let position = &mut *self.position.lock();
        Ok(self.run(async || self.append(position, changes).await)?)
    }

    fn fetch(&self) -> Result<(), weirmq_registry::Error> {
        let position = &mut *self.position.lock();
        Ok(self.run(async || self.catch_up(position).await)?)
    }

    fn take_remote_commits(&self) -> Vec<Vec<RowChange>> {
        std::mem::take(&mut self.remote_commits.lock())
    }
}

/// Keys start with an ASCII letter.
fn every_key() -> Range<String> {
    String::new().."\u{7f}".into()
}

fn rows(metadata: &MetadataStore, keys: Range<String>) -> Result<BTreeMap<String, String>> {
    let mut rows = BTreeMap::new();
    metadata.scan(&keys.start..&keys.end, |key, value| {
        rows.insert(key.into(), value.into());
        ControlFlow::Continue(())
    })?;
    Ok(rows)
}
