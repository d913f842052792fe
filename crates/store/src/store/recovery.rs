//! Opening a data directory, after a clean stop or a crash alike: check the log, bring the index up to date,
//! and start the pipeline.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};

use weirmq_engine::{BrokerId, Partition, QueueId, Time};

use super::Store;
use super::replay::Replay;
use crate::clock::Stamp;
use crate::config::{FORMAT_VERSION, Options};
use crate::disk::{Disk, Layout, Reserve, ReserveShare, StreamStorage};
use crate::error::Error;
use crate::index::{Index, IndexFile};
use crate::log::{Log, LogScan};
use crate::pipeline::{Committer, Flusher, Indexer, Shared};

const FORMAT_FILE: &str = "format";
const FORMAT_PREFIX: &str = "WeirMQ data format ";

/// What the log held when it was opened.
pub struct Recovered {
    /// The engine's time that corresponds to the wall clock given to [`Store::open`].
    pub now: Time,
    /// The brokers that have anything in the log, each with its queues in the order of their ids.
    pub brokers: BTreeMap<BrokerId, Vec<QueueId>>,
    /// Copies for queues that the log has no header for. There are normally only a few, published just as
    /// their queue ended. A repair can leave more.
    pub(crate) orphaned_copies: u64,
}

impl Store {
    /// Opens a data directory, or starts a new one. An existing one opens on a full disk too. If the log is
    /// damaged, it is left unchanged. `wall` is the wall clock, in milliseconds since 1970.
    pub fn open(
        disk: Arc<dyn Disk>,
        options: Options,
        partition: &Arc<Partition>,
        wall: u64,
    ) -> Result<(Self, Recovered), Error> {
        Self::open_within(None, disk, options, partition, wall)
    }

    /// With `stream_storage`, the log takes only what also fits there.
    pub(super) fn open_within(
        stream_storage: Option<Arc<dyn StreamStorage>>,
        disk: Arc<dyn Disk>,
        options: Options,
        partition: &Arc<Partition>,
        wall: u64,
    ) -> Result<(Self, Recovered), Error> {
        let format_version = read_format_version(&*disk)?;
        let has_format_file = format_version.is_some();
        let mut scan = LogScan::run(&*disk)?;
        // This also covers a first start that crashed while it was creating the first segment.
        let is_new = !has_format_file && scan.last_stamp().is_none() && scan.needed == (1..2);
        if is_new {
            Log::create(&*disk)?;
            scan = LogScan::run(&*disk)?;
        }
        let layout = Layout::new(&*disk, options.max_disk, stream_storage.as_deref())?;
        let reserve = Reserve::open(Arc::clone(&disk))?;
        let index_file =
            Arc::new(IndexFile::new(&disk, Some(ReserveShare::new(&reserve, layout.compaction_floor()))));

        // The checkpoint shows how far the log was synced, which helps to tell a torn tail from damage.
        let checkpoint = index_file.read_meta(scan.log_id);
        let checkpoint_position = checkpoint.as_ref().ok().map(|meta| meta.position);
        let end = scan.check(&*disk, checkpoint_position).map_err(Error::Damaged)?;
        // Format 2 only adds to format 1, so this is the whole migration. It keeps earlier releases out.
        if format_version != Some(FORMAT_VERSION) {
            disk.write_whole(FORMAT_FILE, format!("{FORMAT_PREFIX}{FORMAT_VERSION}\n").as_bytes())?;
        }
        let now = Stamp::resume(scan.last_stamp(), wall);
        let log = Arc::new(Log::open(disk, reserve, &scan, end, layout, options.durability, now)?);

        let mut replay = match checkpoint.and_then(|meta| Replay::from_checkpoint(&log, &index_file, meta)) {
            Ok(Some(replay)) => replay,
            Ok(None) => Replay::from_start(&log, &index_file)?,
            Err(error) => {
                let should_have_index = has_format_file && scan.last_stamp().is_some();
                if should_have_index {
                    tracing::warn!(
                        "rebuilding the index from the log, which loses nothing. {}",
                        why_unusable(&error)
                    );
                }
                Replay::from_start(&log, &index_file)?
            }
        };
        log.segments().record_clock(now)?;
        log.sync()?;
        replay.save_if_rebuilt(&log)?;

        let Replay { mut index, unsaved_log_bytes, orphaned_copies, .. } = replay;
        partition.resume_after(index.highest_id(), now.time);
        index.mark_all_resized();
        let recovered = Recovered { now: now.time, brokers: queues_by_broker(&index), orphaned_copies };

        let shared = Arc::new(Shared::new(Arc::clone(partition), log, options.max_disk, stream_storage));
        let (to_flusher, commands) = mpsc::channel();
        let mut indexer = Indexer::new(Arc::clone(&shared), index, to_flusher, unsaved_log_bytes, now);
        indexer.update_room()?;
        let committer = Committer::new(Arc::clone(&shared));
        let flusher = Flusher::new(Arc::clone(&shared), commands);
        Ok((Self { shared, committer, indexer, flusher }, recovered))
    }
}

/// The version in the `format` file. A newer one than this program reads is an error.
///
/// `None` if the file is missing or garbled. It can then be written again, as each segment has its version
/// too.
pub(super) fn read_format_version(disk: &dyn Disk) -> Result<Option<u32>, Error> {
    let mut bytes = Vec::new();
    disk.read_whole(FORMAT_FILE, &mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    match text.trim().strip_prefix(FORMAT_PREFIX).and_then(|number| number.parse().ok()) {
        Some(version) if version > FORMAT_VERSION => Err(Error::Newer { path: disk.path(""), version }),
        version => Ok(version),
    }
}

fn queues_by_broker(index: &Index) -> BTreeMap<BrokerId, Vec<QueueId>> {
    let mut brokers: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (id, namespace) in index.namespaces() {
        let Some(broker) = namespace.broker() else { continue };
        match id.queue() {
            Some(queue) if namespace.is_open() => brokers.entry(broker).or_default().push(queue),
            // A broker may have only wills or retained messages.
            None if namespace.is_open() || !namespace.is_empty() => {
                brokers.entry(broker).or_default();
            }
            _ => {}
        }
    }
    for queues in brokers.values_mut() {
        queues.sort_unstable();
    }
    brokers
}

fn why_unusable(error: &Error) -> String {
    match error {
        Error::Index(error) => format!("The old one is unusable: {error}"),
        Error::Io { error, .. } if error.kind() == std::io::ErrorKind::NotFound => "There was none".into(),
        error => format!("The old one is unusable: {error}"),
    }
}
