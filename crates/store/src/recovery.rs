//! Opening a data directory: check the log, bring the index up to date, and tell the engine what is there.

use std::collections::BTreeMap;
use std::ops::ControlFlow::Continue;
use std::sync::Arc;

use weirmq_engine::journal::{Fact, MessageId, SavedBroker, SavedQueue};
use weirmq_engine::{BrokerId, Host, QueueId, Time};

use crate::index::Index;
use crate::log::survey::Survey;
use crate::log::{Segments, read_places};
use crate::space::Budget;
use crate::state::{OwnerId, State};
use crate::store::Progress;
use crate::{Disk, Durability, Error, FORMAT_VERSION, Log, Options, Stamp, Store};

const FORMAT_FILE: &str = "format";
const FORMAT_WORDS: &str = "WeirMQ data format ";

/// What the log held at the start.
pub struct Recovered {
    /// The engine's time, at the moment when the wall clock showed what [`Store::open`] was given.
    pub now: Time,
    pub brokers: BTreeMap<BrokerId, SavedBroker>,
    /// Copies for queues that the log does not know. Only a repair leaves more than a few, which
    /// were published just as their queue ended.
    pub(crate) ownerless: u64,
}

impl Store {
    /// Opens a data directory, or starts one. If it finds damage it changes nothing in the log.
    pub fn open(
        disk: Arc<dyn Disk>,
        options: Options,
        host: &Arc<Host>,
        wall: u64,
    ) -> Result<(Self, Recovered), Error> {
        let is_marked = check_format(&*disk)?;
        let mut survey = Survey::take(&*disk)?;
        let is_new = !is_marked && survey.last_stamp().is_none() && survey.needed == (1..2);
        let budget = Budget::new(&*disk, options.max_disk)?;
        if is_new {
            Segments::create(&*disk)?;
            survey = Survey::take(&*disk)?;
        }
        let checkpoint =
            Index::open(&*disk).and_then(|(index, meta)| match Some(meta.log_identity) == survey.identity {
                true => Ok((index, meta)),
                false => Err(crate::index::corrupted("it belongs to another log").into()),
            });
        let indexed = checkpoint.as_ref().ok().map(|(_, meta)| meta.position);
        let end = survey.verdict(&*disk, indexed).map_err(Error::Damaged)?;
        if !is_marked {
            disk.write_whole(FORMAT_FILE, format!("{FORMAT_WORDS}{FORMAT_VERSION}\n").as_bytes())?;
        }
        let is_strict = options.durability == Durability::Fsync;
        let mut log = Segments::open(Arc::clone(&disk), &survey, end, budget.segment_bytes, is_strict)?;

        // A checkpoint in a segment that has been cleaned since is of no use, and no fault.
        let usable = checkpoint.map(|(index, meta)| (meta.position >= log.start()).then_some((index, meta)));
        let loaded = usable.and_then(|usable| {
            usable.map(|(index, meta)| Ok((meta.position, State::load(index, meta)?))).transpose()
        });
        let (mut at, mut state) = match loaded {
            Ok(Some(loaded)) => loaded,
            unusable => {
                if let Some(error) = unusable.err().filter(|_| is_marked && survey.last_stamp().is_some()) {
                    tracing::warn!(
                        "rebuilding the index from the log, which loses nothing. {}",
                        why_unusable(&error)
                    );
                }
                (log.start(), State::new(Index::create(&*disk)?))
            }
        };
        let mut entries = Vec::new();
        while at < end {
            let (entries_at, next) = log.read_record(at, &mut entries)?;
            state.apply(&entries, entries_at)?;
            at = next;
            if state.must_save() {
                state.save(log.identity(), at)?;
            }
        }
        state.forget_segments_before(log.start().segment);

        let now = Stamp::resume(survey.last_stamp(), wall);
        host.resume_after(state.highest_id, now.time);
        let (host, durability, progress) = (Arc::clone(host), options.durability, Progress::new(now));
        let mut store = Self { disk, host, durability, log: Box::new(log), state, budget, now, progress };
        let recovered = store.gather()?;
        store.begin()?;
        store.state.resize_all();
        Ok((store, recovered))
    }

    /// Reads every fact, and sums up every queue's copies.
    fn gather(&mut self) -> Result<Recovered, Error> {
        let mut recovered = Recovered { now: self.now.time, brokers: BTreeMap::new(), ownerless: 0 };
        let is_ended = |id: &OwnerId, state: &State| id.queue().is_some() && !state.owners[id].is_open;
        let mut ids: Vec<_> = self.state.owners.keys().copied().collect();
        ids.sort_unstable();
        for id in ids.extract_if(.., |id| is_ended(id, &self.state)).collect::<Vec<_>>() {
            recovered.ownerless += self.state.ownerless_copies(id);
            self.state.end(id);
        }
        self.state.is_replaying = false;

        // Read in the order of the log, which is close to sequential.
        let owners = &self.state.owners;
        let mut wanted: Vec<_> = ids
            .iter()
            .enumerate()
            .flat_map(|(n, id)| owners[id].facts.iter().map(move |(key, place)| (*place, n, key)))
            .collect();
        wanted.sort_unstable_by_key(|(place, _, key)| (place.at, *key));
        let places: Vec<_> = wanted.iter().map(|(place, ..)| *place).collect();
        let (mut facts, mut wanted): (Vec<Vec<Fact>>, _) =
            (ids.iter().map(|_| Vec::new()).collect(), wanted.into_iter());
        read_places(&mut *self.log, &places, |value| {
            let (_, owner, key) = wanted.next().expect("each place has its fact");
            facts[owner].push(Fact { key: key.clone(), value: value.into() });
            Ok(())
        })?;
        for (id, facts) in ids.into_iter().zip(facts) {
            let Some(broker) = self.state.owners.get(&id).and_then(|owner| owner.broker) else { continue };
            let saved = recovered.brokers.entry(broker).or_default();
            match id.queue() {
                Some(queue) => saved.queues.push(self.sum_up(queue, facts)?),
                None => saved.facts = facts,
            }
        }
        Ok(recovered)
    }

    fn sum_up(&mut self, id: QueueId, facts: Vec<Fact>) -> Result<SavedQueue, Error> {
        let mut saved = SavedQueue { id, facts, in_flight: Vec::new(), waiting: 0, next_expiry: Time::NEVER };
        for summary in self.state.owners[&OwnerId::of_queue(id)].summaries() {
            saved.waiting += u64::from(summary.len - summary.in_flight);
            saved.next_expiry = saved.next_expiry.min(summary.next_expiry);
        }
        self.state.visit(
            id,
            MessageId::NONE,
            |summary| summary.in_flight > 0,
            |reference| {
                saved.in_flight.extend(reference.copy.flight.map(|flight| (reference.id, flight)));
                Continue(())
            },
        )?;
        if self.state.must_save() {
            self.state.save(self.log.identity(), self.log.end())?;
        }
        Ok(saved)
    }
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
