//! Moving a log between files and a cluster's streams.

use std::sync::Arc;

use weirmq_engine::journal::{Entries, Entry};
use weirmq_engine::{BrokerId, Partition};

use super::Store;
use super::recovery::Recovered;
use crate::clock::Stamp;
use crate::config::{Durability, Options};
use crate::disk::{Disk, Layout, Reserve};
use crate::error::Error;
use crate::log::{Log, LogScan, Replica, WriteKind};
use crate::maintenance::Relocation;
use crate::pipeline::Indexer;

/// How much of the log an export reads at once, and how many copies it looks up before it frees memory.
const EXPORT_BYTES: usize = 1 << 20;
const EXPORT_LOOKUPS: usize = 32_768;

/// A new log on an empty disk, which is being filled with a stream's commits.
pub struct LogBuilder {
    log: Log,
    max_disk: Option<u64>,
    stamp: Stamp,
    /// For each segment but the first: the place of its first commit.
    sequences: Vec<u64>,
}

impl LogBuilder {
    pub fn new(disk: Arc<dyn Disk>, max_disk: Option<u64>, stamp: Stamp) -> Result<Self, Error> {
        Log::create(&*disk)?;
        let (scan, layout) = (LogScan::run(&*disk)?, Layout::new(&*disk, max_disk)?);
        let end = scan.check(&*disk, None).map_err(Error::Damaged)?;
        let reserve = Reserve::open(Arc::clone(&disk))?;
        let log = Log::open(disk, reserve, &scan, end, layout, Durability::Fsync, stamp)?;
        log.segments().append(&[], stamp, WriteKind::Commit)?;
        Ok(Self { log, max_disk, stamp, sequences: Vec::new() })
    }

    pub fn add(&mut self, sequence: u64, entries: &[u8]) -> Result<(), Error> {
        if self.log.segments().needs_spare_at(self.log.layout.segment_size()) {
            self.log.prepare_segment()?;
            self.sequences.push(sequence);
        }
        self.log.segments().append(entries, self.stamp, WriteKind::Commit).map(drop)
    }

    /// Opens it as a single server's store.
    pub fn open(self, partition: &Arc<Partition>, wall: u64) -> Result<(Store, Recovered), Error> {
        self.open_with(Durability::Fsync, partition, wall)
    }

    /// Opens it as a store that goes on writing to the stream, which begins at `first`.
    pub fn resume(
        self,
        replica: Box<dyn Replica>,
        first: u64,
        partition: &Arc<Partition>,
        wall: u64,
    ) -> Result<(Store, Recovered), Error> {
        let sequences = [&[first], &self.sequences[..]].concat();
        let (store, recovered) = self.open_with(Durability::Replicated, partition, wall)?;
        store.shared.log.replicate(replica, sequences);
        Ok((store, recovered))
    }

    fn open_with(
        self,
        durability: Durability,
        partition: &Arc<Partition>,
        wall: u64,
    ) -> Result<(Store, Recovered), Error> {
        Store::open(
            Arc::clone(&self.log.disk),
            Options { durability, max_disk: self.max_disk },
            partition,
            wall,
        )
    }
}

impl Store {
    /// Gives entries that would restore all that is live, one at a time, each with its broker.
    pub fn export(
        &mut self,
        mut each: impl FnMut(BrokerId, &[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (mut at, end) = {
            let segments = self.shared.log.segments();
            (segments.start(), segments.end())
        };
        let Indexer { index, reader, .. } = &mut self.indexer;
        while at < end {
            let mut relocation = Relocation::read(reader, index, at, end, EXPORT_BYTES)?;
            while !relocation.check_copies(index, EXPORT_LOOKUPS)? {
                index.unload_unchanged();
            }
            index.unload_unchanged();
            let live = relocation.encode()?;
            let mut rest = Entries(&live);
            while let (before, Some(entry)) = (rest.0, rest.next()) {
                if let (Entry::Message { broker, .. } | Entry::Put { broker, .. }, _) = entry? {
                    each(broker, &before[..before.len() - rest.0.len()])?;
                }
            }
            at = relocation.next;
        }
        Ok(())
    }
}
