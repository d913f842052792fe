//! Opening a data directory: check the log, bring the index up to date, and tell the engine what is there.

use std::collections::BTreeMap;
use std::ops::ControlFlow::Continue;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, mpsc};

use weirmq_engine::journal::{MessageId, RecoveredQueue, StateRecord};
use weirmq_engine::{Broker, BrokerId, Partition, QueueId, Recovery, Shard, Time};

use super::Store;
use crate::clock::Stamp;
use crate::config::{FORMAT_VERSION, Options};
use crate::disk::{Disk, Layout, Reserve, ReserveShare};
use crate::error::Error;
use crate::index::{ApplyProgress, CheckpointMeta, Index, IndexFile, Namespace, NamespaceId, corrupted};
use crate::log::{Log, LogReader, LogScan, Position, WriteKind};
use crate::pipeline::{Committer, Flusher, Indexer, Shared};

const FORMAT_FILE: &str = "format";
const FORMAT_PREFIX: &str = "WeirMQ data format ";
/// The entries and copies that are replayed between two looks at the state's memory.
const REPLAY_BUDGET: usize = 16_384;

/// What the log held at the start.
pub struct Recovered {
    /// The engine's time, at the moment when the wall clock showed what [`Store::open`] was given.
    pub now: Time,
    /// The brokers that have anything in the log, each with its queues in the order of their ids.
    pub brokers: BTreeMap<BrokerId, Vec<QueueId>>,
    /// Copies for queues that the log does not know. Only a repair leaves more than a few, which
    /// were published just as their queue ended.
    pub(crate) orphaned_copies: u64,
}

impl Store {
    /// Opens a data directory, or starts one. If it finds damage it changes nothing in the log. One that exists
    /// opens on a full disk too.
    pub fn open(
        disk: Arc<dyn Disk>,
        options: Options,
        partition: &Arc<Partition>,
        wall: u64,
    ) -> Result<(Self, Recovered), Error> {
        let has_format_file = check_format_file(&*disk)?;
        let mut scan = LogScan::run(&*disk)?;
        if !has_format_file && scan.last_stamp().is_none() && scan.needed == (1..2) {
            Log::create(&*disk)?;
            scan = LogScan::run(&*disk)?;
        }
        let layout = Layout::new(&*disk, options.max_disk)?;
        let reserve = Reserve::open(Arc::clone(&disk))?;
        let index_file =
            Arc::new(IndexFile::new(&disk, Some(ReserveShare::new(&reserve, layout.cleaning_floor()))));
        let meta = index_file.read_meta().and_then(|meta| match Some(meta.log_id) == scan.log_id {
            true => Ok(meta),
            false => Err(corrupted("it belongs to another log").into()),
        });
        let end = scan.check(&*disk, meta.as_ref().ok().map(|meta| meta.position)).map_err(Error::Damaged)?;
        if !has_format_file {
            disk.write_whole(FORMAT_FILE, format!("{FORMAT_PREFIX}{FORMAT_VERSION}\n").as_bytes())?;
        }
        let now = Stamp::resume(scan.last_stamp(), wall);
        let log = Arc::new(Log::open(disk, reserve, &scan, end, layout, options.durability, now)?);

        let mut replay = match meta.and_then(|meta| Replay::from_checkpoint(&log, &index_file, meta)) {
            Ok(Some(replay)) => replay,
            unusable => {
                if let Some(error) = unusable.err().filter(|_| has_format_file && scan.last_stamp().is_some())
                {
                    tracing::warn!(
                        "rebuilding the index from the log, which loses nothing. {}",
                        why_unusable(&error)
                    );
                }
                Replay::from_start(&log, &index_file)?
            }
        };
        // The record ties the engine's time to the wall clock as it is now. Without space, the next one does.
        match log.segments().append(&[], now, WriteKind::Maintenance) {
            Ok(_) | Err(Error::Full(_)) => {}
            Err(error) => return Err(error),
        }
        log.sync()?;
        replay.save_if_new(&log)?;
        let Replay { mut index, unsaved_log_bytes, orphaned_copies, .. } = replay;
        partition.resume_after(index.highest_id, now.time);
        index.mark_all_resized();
        let recovered = Recovered { now: now.time, brokers: queues_by_broker(&index), orphaned_copies };

        let shared = Arc::new(Shared {
            partition: Arc::clone(partition),
            log,
            to_indexer: Default::default(),
            max_disk: AtomicU64::new(options.max_disk.unwrap_or(u64::MAX)),
            commits: AtomicU64::new(0),
            indexer_stats: Default::default(),
        });
        let (job_queue, jobs) = mpsc::channel();
        let mut indexer = Indexer::new(Arc::clone(&shared), index, job_queue, unsaved_log_bytes, now);
        indexer.review_space()?;
        let (committer, flusher) =
            (Committer::new(Arc::clone(&shared)), Flusher { shared: Arc::clone(&shared), jobs });
        Ok((Self { shared, committer, indexer, flusher }, recovered))
    }

    /// Makes a broker's shards from what the log has of it. `queues` are those that [`Recovered`] lists for it.
    pub fn restore(
        &mut self,
        broker: &Arc<Broker>,
        queues: &[QueueId],
        now: Time,
    ) -> Result<Vec<Shard>, Error> {
        let Indexer { index, reader, .. } = &mut self.indexer;
        let mut restoration = Recovery::new(broker, now);
        for &id in queues {
            restoration.add_queue(read_queue(index, reader, id)?)?;
            index.unload_unchanged();
        }
        if let Some(namespace) = index.namespaces.get(&NamespaceId::new(broker.id(), QueueId::NONE)) {
            read_state_records(
                namespace,
                reader,
                |key, value| Ok(restoration.add_state_record(key, value)?),
            )?;
        }
        Ok(restoration.finish())
    }

    /// How many sessions and groups there are, and how many messages they hold.
    pub(crate) fn count_queues_and_copies(&self) -> (usize, u64) {
        let queues = || self.indexer.index.namespaces.values().filter(|namespace| namespace.is_open);
        (queues().count(), queues().map(|namespace| namespace.copies.len()).sum())
    }
}

/// The state, with all entries of the log applied.
struct Replay {
    index: Index,
    unsaved_log_bytes: u64,
    orphaned_copies: u64,
    is_from_start: bool,
    /// No checkpoint has failed for lack of space.
    may_save: bool,
}

impl Replay {
    /// `None` if cleaning has overtaken the checkpoint, which is no fault.
    fn from_checkpoint(
        log: &Log,
        index_file: &Arc<IndexFile>,
        meta: CheckpointMeta,
    ) -> Result<Option<Self>, Error> {
        let start = log.segments().start();
        if meta.position < start {
            return Ok(None);
        }
        let position = meta.position;
        let mut replay = Self::run(log, Index::load(Arc::clone(index_file), meta)?, position)?;
        while replay.index.has_live_bytes_before(start.segment) {
            // On a full disk, segments are dropped for deletions that a crash can then keep from the log.
            if !replay.index.purge_ended()? {
                return Ok(None);
            }
        }
        replay.index.forget_segments_before(start.segment);
        Ok(Some(replay))
    }

    fn from_start(log: &Log, index_file: &Arc<IndexFile>) -> Result<Self, Error> {
        index_file.clear()?;
        let start = log.segments().start();
        Ok(Self { is_from_start: true, ..Self::run(log, Index::new(Arc::clone(index_file)), start)? })
    }

    fn run(log: &Log, index: Index, mut at: Position) -> Result<Self, Error> {
        let mut replay =
            Self { index, unsaved_log_bytes: 0, orphaned_copies: 0, is_from_start: false, may_save: true };
        let (mut reader, mut entries, end) = (log.reader(), Vec::new(), log.segments().end());
        while at < end {
            entries.clear();
            let span = reader.read_record(at, &mut entries)?;
            let (mut progress, mut is_done) = (ApplyProgress::default(), false);
            while !is_done {
                is_done =
                    replay.index.apply(&entries, span.entries_at, &mut progress, &mut { REPLAY_BUDGET })?;
                while replay.index.purge_ended()? {}
                if replay.index.needs_checkpoint() {
                    replay.save(log, at)?;
                }
            }
            replay.unsaved_log_bytes += entries.len() as u64;
            at = span.next;
        }
        let index = &mut replay.index;
        let headless =
            index.namespaces.iter().filter(|(id, namespace)| id.queue().is_some() && !namespace.is_open);
        let headless: Vec<_> = headless.map(|(&id, namespace)| (id, namespace.copies.len())).collect();
        for (id, copies) in headless {
            replay.orphaned_copies += copies;
            index.end(id);
        }
        index.is_replaying = false;
        Ok(replay)
    }

    /// So that the next start finds an index, and does not report it as lost.
    fn save_if_new(&mut self, log: &Log) -> Result<(), Error> {
        let end = log.segments().end();
        if self.is_from_start { self.save(log, end) } else { Ok(()) }
    }

    fn save(&mut self, log: &Log, position: Position) -> Result<(), Error> {
        self.may_save = self.may_save && self.index.save(log.log_id, position)?;
        if self.may_save {
            self.unsaved_log_bytes = 0;
        }
        Ok(())
    }
}

fn queues_by_broker(index: &Index) -> BTreeMap<BrokerId, Vec<QueueId>> {
    let mut brokers: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (id, namespace) in index
        .namespaces
        .iter()
        .filter(|(id, namespace)| namespace.is_open || (id.queue().is_none() && !namespace.is_empty()))
    {
        if let Some(broker) = namespace.broker {
            brokers.entry(broker).or_default().extend(id.queue());
        }
    }
    brokers.values_mut().for_each(|queues| queues.sort_unstable());
    brokers
}

/// Calls `each` with every key and value, in the order of the log, which makes the reads close to sequential.
fn read_state_records(
    namespace: &Namespace,
    reader: &mut LogReader,
    mut each: impl FnMut(&[u8], &[u8]) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut state_records: Vec<_> = namespace.state_records().collect();
    state_records.sort_unstable_by_key(|&(key, pointer)| (pointer.at, key));
    let pointers: Vec<_> = state_records.iter().map(|&(_, pointer)| pointer).collect();
    let mut keys = state_records.iter().map(|&(key, _)| key);
    reader.read_values(&pointers, |value| each(keys.next().expect("each place has its key"), value))
}

fn read_queue(index: &mut Index, reader: &mut LogReader, id: QueueId) -> Result<RecoveredQueue, Error> {
    let namespace = &index.namespaces[&NamespaceId::of_queue(id)];
    let mut saved = RecoveredQueue {
        id,
        records: Vec::new(),
        in_flight: Vec::new(),
        waiting: 0,
        bytes: namespace.copies.bytes,
        next_expiry: Time::NEVER,
    };
    read_state_records(namespace, reader, |key, value| {
        saved.records.push(StateRecord { key: key.into(), value: value.into() });
        Ok(())
    })?;
    for summary in namespace.copies.summaries() {
        saved.waiting += u64::from(summary.len - summary.in_flight);
        saved.next_expiry = saved.next_expiry.min(summary.next_expiry);
    }
    index.visit(
        id,
        MessageId::NONE,
        |summary| Continue(summary.in_flight > 0),
        |reference| {
            saved.in_flight.extend(reference.copy.flight.map(|flight| (reference.id, flight)));
            Continue(())
        },
    )?;
    Ok(saved)
}

/// Says whether the directory is marked with a format, which is then one that this program reads.
pub(crate) fn check_format_file(disk: &dyn Disk) -> Result<bool, Error> {
    let mut bytes = Vec::new();
    disk.read_whole(FORMAT_FILE, &mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    // An unreadable mark is written again. Each segment states its version too.
    match text.trim().strip_prefix(FORMAT_PREFIX).and_then(|number| number.parse().ok()) {
        Some(version) if version > FORMAT_VERSION => Err(Error::Newer { path: disk.path(""), version }),
        version => Ok(version.is_some()),
    }
}

fn why_unusable(error: &Error) -> String {
    match error {
        Error::Index(error) => format!("The old one is unusable: {error}"),
        Error::Io { error, .. } if error.kind() == std::io::ErrorKind::NotFound => "There was none".into(),
        error => format!("The old one is unusable: {error}"),
    }
}
