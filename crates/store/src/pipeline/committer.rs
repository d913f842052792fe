//! The part of the store that acknowledgements wait for. It appends and syncs, and does nothing else.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use weirmq_engine::journal::{Batch, Entries, Entry, encode};

use super::Shared;
use super::channel::{AppendedRecord, WorkItem};
use crate::clock::Stamp;
use crate::config::Durability;
use crate::error::Error;
use crate::log::WriteKind;

pub(crate) struct Committer {
    shared: Arc<Shared>,
    /// Taken from the journal, and not yet committed. There are several only while the disk has no space.
    batches: VecDeque<Batch>,
    /// How many of those the indexer has the deletions of.
    forwarded: usize,
    committed_bytes: u64,
}

impl Committer {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, batches: VecDeque::new(), forwarded: 0, committed_bytes: 0 }
    }

    /// Takes what the engine has submitted.
    pub fn collect(&mut self) {
        self.batches.extend(self.shared.partition.journal.take());
    }

    pub fn committed_bytes(&self) -> u64 {
        self.committed_bytes
    }

    pub fn has_uncommitted(&self) -> bool {
        !self.batches.is_empty()
    }

    /// Commits what has been collected, as far as there is space. Returns `true` if it has committed any.
    pub fn commit(&mut self, now: Stamp) -> Result<bool, Error> {
        let count = self.batches.len();
        let outcome = self.commit_all(now);
        let was_stalled = self.shared.partition.journal.set_stalled(matches!(outcome, Err(Error::Full(_))));
        match outcome {
            Err(error @ Error::Full(_)) => {
                if !was_stalled {
                    tracing::error!("{error}. Acknowledgements that need the disk are waiting");
                }
                self.forward_deletions()?;
            }
            Err(error) => return Err(error),
            Ok(()) if was_stalled => tracing::info!("the log takes commits again"),
            Ok(()) => {}
        }
        Ok(self.batches.len() < count)
    }

    /// Each batch is one group commit: one record, and one sync if an acknowledgement waits.
    fn commit_all(&mut self, now: Stamp) -> Result<(), Error> {
        let Shared { partition, log, commits, .. } = &*self.shared;
        while let Some(batch) = self.batches.front_mut() {
            let size = batch.entries.len() as u64;
            append(&self.shared, batch, now)?;
            self.committed_bytes += size;
            let confirmation = take(&mut batch.confirmation);
            self.batches.pop_front();
            self.forwarded = self.forwarded.saturating_sub(1);
            match log.durability {
                Durability::Fsync if confirmation.is_awaited() => log.sync()?,
                Durability::Replicated => log.sync()?,
                Durability::Fsync | Durability::Os => {}
            }
            commits.fetch_add(confirmation.is_awaited().into(), Ordering::Relaxed);
            partition.journal.confirm(confirmation);
        }
        Ok(())
    }

    /// Lets the indexer act on deletions that cannot be committed, as those may be what frees the space.
    fn forward_deletions(&mut self) -> Result<(), Error> {
        for batch in self.batches.range_mut(self.forwarded..) {
            let (deletions, requests) = (deletions_in(&batch.entries)?, take(&mut batch.requests));
            self.shared
                .to_indexer
                .add(WorkItem::Uncommitted { deletions, requests, end: batch.settlement.end() }, true);
        }
        self.forwarded = self.batches.len();
        Ok(())
    }
}

/// Adds a batch's entries to the log, and hands them to the indexer. After an error the batch is unchanged.
fn append(shared: &Shared, batch: &mut Batch, now: Stamp) -> Result<(), Error> {
    let Shared { partition, log, to_indexer, .. } = shared;
    // With `os`, the flusher makes the next segment. This thread waits for that only if it falls far behind.
    let segment = log.layout.segment_size();
    let largest = if log.durability == Durability::Os { segment + segment / 2 } else { segment };
    let mut segments = log.segments();
    if !batch.entries.is_empty() && segments.needs_spare_at(largest) {
        drop(segments);
        log.prepare_segment()?;
        segments = log.segments();
    }
    let has_entries = !batch.entries.is_empty();
    let at = has_entries.then(|| segments.append(&batch.entries, now, WriteKind::Commit)).transpose()?;
    let is_urgent = !batch.requests.is_empty() || partition.journal.is_watched();
    let record = AppendedRecord {
        entries: take(&mut batch.entries),
        at,
        requests: take(&mut batch.requests),
        settlement: Some(take(&mut batch.settlement)),
    };
    to_indexer.add(WorkItem::Record(record), is_urgent);
    Ok(())
}

/// A deletion that a message follows is left out. It may be half of a move, as when a will is published.
fn deletions_in(entries: &[u8]) -> Result<Vec<u8>, Error> {
    let mut deletions = Vec::new();
    let mut before_last = 0;
    for entry in Entries(entries) {
        let entry = entry?.0;
        if let Entry::Message { .. } = entry {
            deletions.truncate(before_last);
        }
        before_last = deletions.len();
        if let Entry::Done { .. } | Entry::Delete { .. } | Entry::End { .. } = entry {
            encode(&entry, &mut deletions);
        }
    }
    Ok(deletions)
}
