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
use crate::index::{Index, Meta, Owner, OwnerId, Progress, State, corrupted};
use crate::log::{Log, Position, Purpose, Reader, Survey};
use crate::pipeline::{Committer, Flusher, Indexer, Shared};

const FORMAT_FILE: &str = "format";
const FORMAT_WORDS: &str = "WeirMQ data format ";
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
    pub(crate) ownerless: u64,
}

impl Store {
    /// Opens a data directory, or starts one. If it finds damage it changes nothing in the log. One that exists
    /// opens on a full disk too.
    pub fn open(
        disk: Arc<dyn Disk>,
        options: Options,
        host: &Arc<Partition>,
        wall: u64,
    ) -> Result<(Self, Recovered), Error> {
        let is_marked = check_format(&*disk)?;
        let mut survey = Survey::take(&*disk)?;
        if !is_marked && survey.last_stamp().is_none() && survey.needed == (1..2) {
            Log::create(&*disk)?;
            survey = Survey::take(&*disk)?;
        }
        let layout = Layout::new(&*disk, options.max_disk)?;
        let reserve = Reserve::open(Arc::clone(&disk))?;
        let index = Arc::new(Index::new(&disk, Some(ReserveShare::new(&reserve, layout.cleaning_floor()))));
        let meta = index.read_meta().and_then(|meta| match Some(meta.log_identity) == survey.identity {
            true => Ok(meta),
            false => Err(corrupted("it belongs to another log").into()),
        });
        let end =
            survey.verdict(&*disk, meta.as_ref().ok().map(|meta| meta.position)).map_err(Error::Damaged)?;
        if !is_marked {
            disk.write_whole(FORMAT_FILE, format!("{FORMAT_WORDS}{FORMAT_VERSION}\n").as_bytes())?;
        }
        let now = Stamp::resume(survey.last_stamp(), wall);
        let log = Arc::new(Log::open(disk, reserve, &survey, end, layout, options.durability, now)?);

        let mut replay = match meta.and_then(|meta| Replay::from_checkpoint(&log, &index, meta)) {
            Ok(Some(replay)) => replay,
            unusable => {
                if let Some(error) = unusable.err().filter(|_| is_marked && survey.last_stamp().is_some()) {
                    tracing::warn!(
                        "rebuilding the index from the log, which loses nothing. {}",
                        why_unusable(&error)
                    );
                }
                Replay::from_start(&log, &index)?
            }
        };
        // The record ties the engine's time to the wall clock as it is now. Without space, the next one does.
        match log.segments().append(&[], now, Purpose::Upkeep) {
            Ok(_) | Err(Error::Full(_)) => {}
            Err(error) => return Err(error),
        }
        log.sync()?;
        replay.save_if_new(&log)?;
        let Replay { mut state, unsaved_log_bytes, ownerless, .. } = replay;
        host.resume_after(state.highest_id, now.time);
        state.resize_all();
        let recovered = Recovered { now: now.time, brokers: queues_by_broker(&state), ownerless };

        let shared = Arc::new(Shared {
            host: Arc::clone(host),
            log,
            inbox: Default::default(),
            max_disk: AtomicU64::new(options.max_disk.unwrap_or(u64::MAX)),
            commits: AtomicU64::new(0),
            figures: Default::default(),
        });
        let (job_queue, jobs) = mpsc::channel();
        let mut indexer = Indexer::new(Arc::clone(&shared), state, job_queue, unsaved_log_bytes, now);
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
        let Indexer { state, reader, .. } = &mut self.indexer;
        let mut restoration = Recovery::new(broker, now);
        for &id in queues {
            restoration.add_queue(read_queue(state, reader, id)?)?;
            state.unload_unchanged();
        }
        if let Some(owner) = state.owners.get(&OwnerId::new(broker.id(), QueueId::NONE)) {
            read_facts(owner, reader, |key, value| Ok(restoration.add_state_record(key, value)?))?;
        }
        Ok(restoration.finish())
    }

    /// How many sessions and groups there are, and how many messages they hold.
    pub(crate) fn count_queues_and_copies(&self) -> (usize, u64) {
        let queues = || self.indexer.state.owners.values().filter(|owner| owner.is_open);
        (queues().count(), queues().map(|owner| owner.copies.len()).sum())
    }
}

/// The state, with all entries of the log applied.
struct Replay {
    state: State,
    unsaved_log_bytes: u64,
    ownerless: u64,
    is_from_start: bool,
    /// No checkpoint has failed for lack of space.
    may_save: bool,
}

impl Replay {
    /// `None` if cleaning has overtaken the checkpoint, which is no fault.
    fn from_checkpoint(log: &Log, index: &Arc<Index>, meta: Meta) -> Result<Option<Self>, Error> {
        let start = log.segments().start();
        if meta.position < start {
            return Ok(None);
        }
        let position = meta.position;
        let mut replay = Self::run(log, State::load(Arc::clone(index), meta)?, position)?;
        while replay.state.has_live_bytes_before(start.segment) {
            // On a full disk, segments are dropped for deletions that a crash can then keep from the log.
            if !replay.state.reap()? {
                return Ok(None);
            }
        }
        replay.state.forget_segments_before(start.segment);
        Ok(Some(replay))
    }

    fn from_start(log: &Log, index: &Arc<Index>) -> Result<Self, Error> {
        index.clear()?;
        let start = log.segments().start();
        Ok(Self { is_from_start: true, ..Self::run(log, State::new(Arc::clone(index)), start)? })
    }

    fn run(log: &Log, state: State, mut at: Position) -> Result<Self, Error> {
        let mut replay =
            Self { state, unsaved_log_bytes: 0, ownerless: 0, is_from_start: false, may_save: true };
        let (mut reader, mut entries, end) = (log.reader(), Vec::new(), log.segments().end());
        while at < end {
            entries.clear();
            let span = reader.read_record(at, &mut entries)?;
            let (mut progress, mut is_done) = (Progress::default(), false);
            while !is_done {
                is_done =
                    replay.state.apply(&entries, span.entries_at, &mut progress, &mut { REPLAY_BUDGET })?;
                while replay.state.reap()? {}
                if replay.state.needs_checkpoint() {
                    replay.save(log, at)?;
                }
            }
            replay.unsaved_log_bytes += entries.len() as u64;
            at = span.next;
        }
        let state = &mut replay.state;
        let headless = state.owners.iter().filter(|(id, owner)| id.queue().is_some() && !owner.is_open);
        let headless: Vec<_> = headless.map(|(&id, owner)| (id, owner.copies.len())).collect();
        for (id, copies) in headless {
            replay.ownerless += copies;
            state.end(id);
        }
        state.is_replaying = false;
        Ok(replay)
    }

    /// So that the next start finds an index, and does not report it as lost.
    fn save_if_new(&mut self, log: &Log) -> Result<(), Error> {
        let end = log.segments().end();
        if self.is_from_start { self.save(log, end) } else { Ok(()) }
    }

    fn save(&mut self, log: &Log, position: Position) -> Result<(), Error> {
        self.may_save = self.may_save && self.state.save(log.identity, position)?;
        if self.may_save {
            self.unsaved_log_bytes = 0;
        }
        Ok(())
    }
}

fn queues_by_broker(state: &State) -> BTreeMap<BrokerId, Vec<QueueId>> {
    let mut brokers: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (id, owner) in
        state.owners.iter().filter(|(id, owner)| owner.is_open || (id.queue().is_none() && !owner.is_empty()))
    {
        if let Some(broker) = owner.broker {
            brokers.entry(broker).or_default().extend(id.queue());
        }
    }
    brokers.values_mut().for_each(|queues| queues.sort_unstable());
    brokers
}

/// Calls `each` with every key and value, in the order of the log, which makes the reads close to sequential.
fn read_facts(
    owner: &Owner,
    reader: &mut Reader,
    mut each: impl FnMut(&[u8], &[u8]) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut facts: Vec<_> = owner.facts().collect();
    facts.sort_unstable_by_key(|&(key, place)| (place.at, key));
    let places: Vec<_> = facts.iter().map(|&(_, place)| place).collect();
    let mut keys = facts.iter().map(|&(key, _)| key);
    reader.read_places(&places, |value| each(keys.next().expect("each place has its key"), value))
}

fn read_queue(state: &mut State, reader: &mut Reader, id: QueueId) -> Result<RecoveredQueue, Error> {
    let owner = &state.owners[&OwnerId::of_queue(id)];
    let mut saved = RecoveredQueue {
        id,
        records: Vec::new(),
        in_flight: Vec::new(),
        waiting: 0,
        bytes: owner.copies.bytes,
        next_expiry: Time::NEVER,
    };
    read_facts(owner, reader, |key, value| {
        saved.records.push(StateRecord { key: key.into(), value: value.into() });
        Ok(())
    })?;
    for summary in owner.copies.summaries() {
        saved.waiting += u64::from(summary.len - summary.in_flight);
        saved.next_expiry = saved.next_expiry.min(summary.next_expiry);
    }
    state.visit(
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
pub(crate) fn check_format(disk: &dyn Disk) -> Result<bool, Error> {
    let mut bytes = Vec::new();
    disk.read_whole(FORMAT_FILE, &mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    // An unreadable mark is written again. Each segment states its version too.
    match text.trim().strip_prefix(FORMAT_WORDS).and_then(|number| number.parse().ok()) {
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
