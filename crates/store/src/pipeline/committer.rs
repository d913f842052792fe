//! The committer appends batches to the log and syncs them. Acknowledgements wait for it, so other slow work is
//! left to the flusher.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::Arc;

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
    /// How many of those have had their deletions forwarded to the indexer.
    forwarded: usize,
    committed_bytes: u64,
}

impl Committer {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, batches: VecDeque::new(), forwarded: 0, committed_bytes: 0 }
    }

    /// Takes what the engine has submitted to the journal, as one batch.
    pub fn collect(&mut self) {
        if let Some(batch) = self.shared.partition.journal.take() {
            self.batches.push_back(batch);
        }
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
        let Shared { partition, log, .. } = &*self.shared;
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
            if confirmation.is_awaited() {
                self.shared.count_awaited_commit();
            }
            // This wakes the shards whose acknowledgements were waiting.
            partition.journal.confirm(confirmation);
        }
        Ok(())
    }

    /// Lets the indexer act on deletions that cannot be committed, as those may be what frees the space.
    fn forward_deletions(&mut self) -> Result<(), Error> {
        debug_assert!(self.forwarded <= self.batches.len());
        for batch in self.batches.range_mut(self.forwarded..) {
            let item = WorkItem::Uncommitted {
                deletions: deletions_in(&batch.entries)?,
                requests: take(&mut batch.requests),
                end: batch.settlement.end(),
            };
            self.shared.to_indexer.send(item, true);
        }
        self.forwarded = self.batches.len();
        Ok(())
    }
}

/// Adds a batch's entries to the log, and hands them to the indexer. After an error the batch is unchanged.
fn append(shared: &Shared, batch: &mut Batch, now: Stamp) -> Result<(), Error> {
    let Shared { partition, log, to_indexer, .. } = shared;
    // With `Durability::Os` the flusher prepares the next segment. This thread does that only if the flusher
    // falls far behind.
    let segment_size = log.layout.segment_size();
    let max_size =
        if log.durability == Durability::Os { segment_size + segment_size / 2 } else { segment_size };
    // The lock is held until the record has been sent, so that the indexer gets records in the log's order.
    let mut segments = log.segments();
    let mut at = None;
    if !batch.entries.is_empty() {
        if segments.needs_spare_at(max_size) {
            drop(segments);
            log.prepare_segment()?;
            segments = log.segments();
        }
        at = Some(segments.append(&batch.entries, now, WriteKind::Commit)?);
    }
    let is_urgent = !batch.requests.is_empty() || partition.journal.is_watched();
    let record = AppendedRecord {
        entries: take(&mut batch.entries),
        at,
        requests: take(&mut batch.requests),
        settlement: Some(take(&mut batch.settlement)),
    };
    to_indexer.send(WorkItem::Record(record), is_urgent);
    Ok(())
}

/// The deletions among some entries. One that is directly followed by a message is left out, because the two
/// may be a move, as when a will is deleted and published.
fn deletions_in(entries: &[u8]) -> Result<Vec<u8>, Error> {
    let mut deletions = Vec::new();
    let mut len_before_previous = 0;
    for entry in Entries(entries) {
        let entry = entry?.0;
        if let Entry::Message { .. } = entry {
            deletions.truncate(len_before_previous);
        }
        len_before_previous = deletions.len();
        if let Entry::Done { .. } | Entry::Delete { .. } | Entry::End { .. } = entry {
            encode(&entry, &mut deletions);
        }
    }
    Ok(deletions)
}
