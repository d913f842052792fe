//! Moving a log between files and a cluster's streams.

use std::sync::Arc;

use weirmq_engine::journal::Entry;
use weirmq_engine::{BrokerId, Partition};

use super::Store;
use super::recovery::Recovered;
use crate::clock::Stamp;
use crate::config::{Durability, Options};
use crate::disk::{Disk, Layout, Reserve, StreamStorage};
use crate::error::Error;
use crate::log::{Log, LogScan, Replica, WriteKind};
use crate::maintenance::{Relocation, entries_with_bytes};

/// How much of the log an export reads at once, and how many copies it looks up before it frees memory.
const EXPORT_BYTES: usize = 1 << 20;
const EXPORT_LOOKUPS: usize = 32_768;

/// Builds a new log on an empty disk from a stream's commits, and then opens it as a store.
pub struct LogBuilder {
    log: Log,
    max_disk: Option<u64>,
    stream_storage: Option<Arc<dyn StreamStorage>>,
    stamp: Stamp,
    /// For each segment but the first, the stream sequence of its first commit.
    sequences: Vec<u64>,
}

impl LogBuilder {
    pub fn new(
        disk: Arc<dyn Disk>,
        max_disk: Option<u64>,
        stream_storage: Option<Arc<dyn StreamStorage>>,
        stamp: Stamp,
    ) -> Result<Self, Error> {
        Log::create(&*disk)?;
        let scan = LogScan::run(&*disk)?;
        let layout = Layout::new(&*disk, max_disk, stream_storage.as_deref())?;
        let end = scan.check(&*disk, None).map_err(Error::Damaged)?;
        let reserve = Reserve::open(Arc::clone(&disk))?;
        let log = Log::open(disk, reserve, &scan, end, layout, Durability::Fsync, stamp)?;
        log.segments().append(&[], stamp, WriteKind::Commit)?;
        Ok(Self { log, max_disk, stream_storage, stamp, sequences: Vec::new() })
    }

    /// Appends the entries of the commit with this stream sequence.
    pub fn add(&mut self, sequence: u64, entries: &[u8]) -> Result<(), Error> {
        if self.log.segments().needs_spare_at(self.log.layout.segment_size()) {
            self.log.prepare_segment()?;
            self.sequences.push(sequence);
        }
        self.log.segments().append(entries, self.stamp, WriteKind::Commit).map(drop)
    }

    /// Makes it durable, and leaves it to the first start to build the index.
    pub fn close(self, now: Stamp) -> Result<(), Error> {
        self.log.sync_and_mark(now)
    }

    /// Opens it as a single server's store.
    pub fn open(self, partition: &Arc<Partition>, wall: u64) -> Result<(Store, Recovered), Error> {
        self.open_with(Durability::Fsync, partition, wall)
    }

    /// Opens it as a store that goes on writing to the stream, whose oldest sequence is `first`.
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
        let options = Options { durability, max_disk: self.max_disk };
        Store::open_within(self.stream_storage, Arc::clone(&self.log.disk), options, partition, wall)
    }
}

impl Store {
    /// Calls `each` with entries that would restore all that is live, one at a time, each with its broker.
    pub fn export(
        &mut self,
        mut each: impl FnMut(BrokerId, &[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut at = self.log().segments().start();
        let end = self.log().segments().end();
        let (index, reader) = self.indexer.index_and_reader();
        while at < end {
            let mut relocation = Relocation::read(reader, index, at, end, EXPORT_BYTES)?;
            while !relocation.check_copies(index, EXPORT_LOOKUPS)? {
                index.unload_unchanged();
            }
            index.unload_unchanged();
            let live = relocation.encode()?;
            for (entry, encoded) in entries_with_bytes(&live) {
                if let (Entry::Message { broker, .. } | Entry::Put { broker, .. }, _) = entry? {
                    each(broker, encoded)?;
                }
            }
            at = relocation.source_end();
        }
        Ok(())
    }
}
