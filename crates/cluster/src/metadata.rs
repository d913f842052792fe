//! The shared directory: a stream of changes, which each node applies to a copy of its own.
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
use weirmq_registry::USAGE_KEYS;
use weirmq_registry::cluster::{Difference, Upstream};
use weirmq_store::{MetadataChange, MetadataStore};

use crate::RUNTIME;
use crate::commit_stream::{Commit, Tape};
use crate::error::{Error, Result};
use crate::sync_check::SyncCheck;

/// Changes are left to pile up to twice the size of all rows, and at least to this. Each also counts
/// as a KiB, for the time that it takes to read.
const SLACK_BYTES: u64 = 1 << 20;
/// How long another node's unfinished commit may stand still before it is written over.
const COURTESY: Duration = Duration::from_secs(1);

/// **This is a stored format,** in JSON.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Record {
    Changes(Vec<MetadataChange>),
    All(BTreeMap<String, String>),
}

impl Record {
    pub fn all(directory: &MetadataStore) -> Result<Self> {
        Ok(Self::All(rows(directory, every_key())?))
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("this type always encodes")
    }
}

pub(crate) struct SharedDirectory {
    tape: Tape,
    sync_check: SyncCheck,
    copy: Arc<MetadataStore>,
    reader: Mutex<Reader>,
    news: Mutex<Vec<Vec<Difference>>>,
    /// While the node is out of touch, nothing waits for NATS.
    pub is_cut_off: AtomicBool,
}

#[derive(Default)]
struct Reader {
    /// The end of the last commit in the copy.
    applied: u64,
    /// The end of the stream. It is later if a commit is unfinished.
    end: u64,
    /// The size of the last commit of all rows, and the weight of those since.
    all_bytes: u64,
    since_bytes: u64,
}

impl SharedDirectory {
    pub fn new(tape: Tape, sync_check: SyncCheck, copy: Arc<MetadataStore>) -> Self {
        let (reader, news, is_cut_off) = Default::default();
        Self { tape, sync_check, copy, reader, news, is_cut_off }
    }

    /// Trims the stream if that is due. Losing a race to another node does no harm.
    pub fn compact(&self) -> Result<()> {
        let reader = &mut *self.reader.lock();
        if reader.since_bytes < SLACK_BYTES.max(2 * reader.all_bytes) {
            return Ok(());
        }
        self.run(async || {
            self.catch_up(reader).await?;
            let (bytes, place) = (Record::all(&self.copy)?.encode(), reader.end + 1);
            let end = self.tape.append(reader.end, &bytes, place, &|| self.is_in_touch()).await?;
            *reader = Reader { applied: end, end, all_bytes: bytes.len() as u64, since_bytes: 0 };
            self.tape.trim(place).await
        })
    }

    fn is_in_touch(&self) -> bool {
        !self.is_cut_off.load(Ordering::Relaxed)
    }

    /// It takes a thread, because the caller's may belong to another runtime.
    fn run(&self, work: impl AsyncFnOnce() -> Result<()> + Send) -> Result<()> {
        if !self.is_in_touch() {
            return Err(Error::Lapsed);
        }
        std::thread::scope(|scope| scope.spawn(|| RUNTIME.block_on(work())).join())
            .expect("nothing here panics")
    }

    async fn catch_up(&self, reader: &mut Reader) -> Result<()> {
        let resolve = || self.is_in_touch();
        loop {
            let (start, end) = self.tape.bounds(&resolve).await?.into_inner();
            if end <= reader.end {
                return Ok(());
            }
            let sequences = start.max(reader.applied + 1)..=end;
            match self.tape.read(sequences, &resolve, |commit| self.take(reader, start, commit)).await {
                Err(Error::Missing { sequence, .. })
                    if *self.tape.bounds(&resolve).await?.start() > sequence.max(start) => {}
                Ok(()) if start > reader.applied + 1 => return Err(self.tape.missing(reader.applied + 1)),
                outcome => return outcome.map(|()| reader.end = end),
            }
        }
    }

    /// `start` is where the stream began when this read did.
    fn take(&self, reader: &mut Reader, start: u64, commit: Commit) -> Result<()> {
        let size = commit.bytes.len() as u64;
        let changes =
            match serde_json::from_slice(&commit.bytes).map_err(|_| self.tape.foreign(commit.place))? {
                Record::Changes(_) if start > reader.applied + 1 => {
                    return Err(self.tape.missing(reader.applied + 1));
                }
                Record::Changes(changes) => {
                    reader.since_bytes += size.max(1024);
                    changes
                }
                Record::All(all) => {
                    (reader.all_bytes, reader.since_bytes) = (size, 0);
                    let puts = all.into_iter().map(|(key, value)| MetadataChange::Put(key, value));
                    [MetadataChange::DeleteRange(every_key())].into_iter().chain(puts).collect()
                }
            };
        let news = self.compare(&changes)?;
        self.copy.commit(changes)?;
        reader.applied = commit.end;
        self.news.lock().extend((!news.is_empty()).then_some(news));
        Ok(())
    }

    /// What changes would do to the copy, apart from usage.
    fn compare(&self, changes: &[MetadataChange]) -> Result<Vec<Difference>> {
        let (mut before, mut after) = (BTreeMap::new(), BTreeMap::new());
        for change in changes {
            let (keys, value) = match change {
                MetadataChange::Put(key, value) => (key.clone()..format!("{key}\0"), Some(value)),
                MetadataChange::Delete(key) => (key.clone()..format!("{key}\0"), None),
                MetadataChange::DeleteRange(keys) => (keys.clone(), None),
            };
            if *keys.start < *USAGE_KEYS {
                before.extend(rows(&self.copy, keys.start.clone()..keys.end.clone().min(USAGE_KEYS.into()))?);
                after.extract_if(keys.clone(), |_, _| true).for_each(drop);
                after.extend(value.map(|value| (keys.start, value.clone())));
            }
        }
        let mut news = Vec::from_iter(after.into_iter().map(|(key, new)| Difference {
            old: before.remove(&key),
            new: Some(new),
            key,
        }));
        news.extend(before.into_iter().map(|(key, old)| Difference { key, old: Some(old), new: None }));
        news.retain(|row| row.old != row.new);
        Ok(news)
    }

    async fn append(&self, reader: &mut Reader, changes: Vec<MetadataChange>) -> Result<()> {
        let bytes = Record::Changes(changes.clone()).encode();
        self.sync_check.wait(|| self.is_in_touch() && self.sync_check.fault().is_none()).await?;
        let mut last_move = (reader.end, Instant::now());
        loop {
            if !self.news.lock().is_empty() {
                return Err(weirmq_registry::Error::Outdated.into());
            }
            if reader.end != last_move.0 {
                last_move = (reader.end, Instant::now());
            }
            if reader.end > reader.applied && last_move.1.elapsed() < COURTESY {
                tokio::time::sleep(COURTESY / 20).await;
            } else {
                match self.tape.append(reader.end, &bytes, 0, &|| self.is_in_touch()).await {
                    Err(Error::Overtaken(_)) => {}
                    outcome => {
                        let end = outcome?;
                        self.copy.commit(changes)?;
                        (reader.applied, reader.end) = (end, end);
                        reader.since_bytes += (bytes.len() as u64).max(1024);
                        return Ok(());
                    }
                }
            }
            self.catch_up(reader).await?;
        }
    }
}

impl Upstream for SharedDirectory {
    fn commit(&self, changes: Vec<MetadataChange>) -> Result<(), weirmq_registry::Error> {
        let reader = &mut *self.reader.lock();
        Ok(self.run(async || self.append(reader, changes).await)?)
    }

    fn fetch(&self) -> Result<(), weirmq_registry::Error> {
        let reader = &mut *self.reader.lock();
        Ok(self.run(async || self.catch_up(reader).await)?)
    }

    fn take_news(&self) -> Vec<Vec<Difference>> {
        std::mem::take(&mut self.news.lock())
    }
}

/// Keys start with an ASCII letter.
fn every_key() -> Range<String> {
    String::new().."\u{7f}".into()
}

fn rows(directory: &MetadataStore, keys: Range<String>) -> Result<BTreeMap<String, String>> {
    let mut rows = BTreeMap::new();
    directory.scan(&keys.start..&keys.end, |key, value| {
        ControlFlow::Continue(_ = rows.insert(key.into(), value.into()))
    })?;
    Ok(rows)
}
