//! Moving a log between files and a cluster's streams.

use std::sync::Arc;

use weirmq_engine::journal::{Entries, Entry};
use weirmq_engine::{BrokerId, Host};

use crate::log::survey::Survey;
use crate::log::{Replicated, Segments};
use crate::space::Budget;
use crate::{Disk, Durability, Error, Log, Options, Recovered, Replica, Stamp, Store};

/// A new log on an empty disk, which is being filled with a stream's commits.
pub struct Draft {
    disk: Arc<dyn Disk>,
    log: Segments,
    max_disk: Option<u64>,
    stamp: Stamp,
    /// For each segment but the first: the place of its first commit.
    places: Vec<u64>,
}

impl Draft {
    pub fn new(disk: Arc<dyn Disk>, max_disk: Option<u64>, stamp: Stamp) -> Result<Self, Error> {
        Segments::create(&*disk)?;
        let (survey, budget) = (Survey::take(&*disk)?, Budget::new(&*disk, max_disk)?);
        let end = survey.verdict(&*disk, None).map_err(Error::Damaged)?;
        let mut log = Segments::open(Arc::clone(&disk), &survey, end, budget.segment_bytes, true)?;
        log.append(&[], stamp)?;
        Ok(Self { disk, log, max_disk, stamp, places: Vec::new() })
    }

    pub fn add(&mut self, place: u64, entries: &[u8]) -> Result<(), Error> {
        let segment = self.log.end().segment;
        if self.log.append(entries, self.stamp)?.segment > segment {
            self.places.push(place);
        }
        Ok(())
    }

    /// Opens it as a single server's store.
    pub fn open(self, host: &Arc<Host>, wall: u64) -> Result<(Store, Recovered), Error> {
        Store::open(self.disk, Options { max_disk: self.max_disk, ..Options::default() }, host, wall)
    }

    /// Opens it as a store that goes on writing to the stream, which begins at `first`.
    pub fn resume(
        self,
        replica: Box<dyn Replica>,
        first: u64,
        host: &Arc<Host>,
        wall: u64,
    ) -> Result<(Store, Recovered), Error> {
        let places = [&[first], &self.places[..]].concat();
        let (store, recovered) = self.open(host, wall)?;
        let log = Box::new(Replicated::new(store.log, replica, places)?);
        Ok((Store { log, durability: Durability::Replicated, ..store }, recovered))
    }
}

impl Store {
    /// Gives entries that would restore all that is live, one at a time, each with its broker.
    pub fn export(
        &mut self,
        mut each: impl FnMut(BrokerId, &[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (mut at, mut entries, mut live) = (self.log.start(), Vec::new(), Vec::new());
        while at < self.log.end() {
            let (entries_at, next) = self.log.read_record(at, &mut entries)?;
            live.clear();
            self.select_live(&entries, entries_at, &mut live)?;
            let mut rest = Entries(&live);
            while let (before, Some(entry)) = (rest.0, rest.next()) {
                if let (Entry::Message { broker, .. } | Entry::Put { broker, .. }, _) = entry? {
                    each(broker, &before[..before.len() - rest.0.len()])?;
                }
            }
            if self.state.must_save() {
                self.state.save(self.log.identity(), self.log.end())?;
            }
            at = next;
        }
        Ok(())
    }
}
