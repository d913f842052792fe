//! Answering a queue's requests for the messages that it has left in the log.

use std::collections::VecDeque;
use std::ops::ControlFlow::{Break, Continue};

use hashbrown::HashMap;
use weirmq_engine::journal::{
    Body, Entry, Fetched, IdRanges, MessageId, ReadKind, ReadRequest, ReadResponse, encode,
};
use weirmq_engine::{BrokerId, QueueId, Time};

use super::indexer::Indexer;
use crate::error::Error;
use crate::index::{ChunkSummary, CopyRef};

/// The most copies that one request deletes. The queue asks again for the rest.
const DELETIONS_PER_REQUEST: usize = 8192;
/// The most chunks that one request reads from the index in search of expired copies.
const SWEPT_CHUNKS_PER_REQUEST: usize = 32;
/// The work after which a step answers no more requests: a unit for each copy, or for each KiB read.
const ANSWER_BUDGET: usize = 8192;
/// What a request costs even if it finds nothing.
const REQUEST_WORK: usize = 64;

/// Requests that wait. Brokers take turns, so one with many does not hold up another.
#[derive(Default)]
pub(crate) struct ReadQueue {
    by_broker: HashMap<BrokerId, VecDeque<ReadRequest>>,
    turns: VecDeque<BrokerId>,
    /// From batches for which the disk has no space, each with the position in the journal that it needs.
    uncommitted: VecDeque<(u64, ReadRequest)>,
    /// The same, for those that only delete. They are tried once without their batch.
    early_deletions: VecDeque<(u64, ReadRequest)>,
}

impl ReadQueue {
    /// Every entry up to the journal's position `indexed` has been applied.
    pub fn add(&mut self, requests: Vec<ReadRequest>, indexed: u64) {
        let waiting = std::mem::take(&mut self.uncommitted);
        let (ready, waiting): (VecDeque<_>, _) = waiting.into_iter().partition(|(end, _)| *end <= indexed);
        self.uncommitted = waiting;
        for request in ready.into_iter().map(|(_, request)| request).chain(requests) {
            self.push(request);
        }
    }

    pub fn add_uncommitted(&mut self, requests: Vec<ReadRequest>, end: u64) {
        for request in requests {
            match request.kind {
                ReadKind::Tail { discard: 1.., count: 0, sweep: None, .. } => {
                    self.early_deletions.push_back((end, request))
                }
                _ => self.uncommitted.push_back((end, request)),
            }
        }
    }

    fn push(&mut self, request: ReadRequest) {
        let own = self.by_broker.entry(request.broker()).or_default();
        if own.is_empty() {
            self.turns.push_back(request.broker());
        }
        own.push_back(request);
    }

    fn pop(&mut self) -> Option<ReadRequest> {
        let broker = self.turns.pop_front()?;
        let own = self.by_broker.get_mut(&broker).expect("a broker with a turn has requests");
        let request = own.pop_front();
        if own.is_empty() {
            self.by_broker.remove(&broker);
        } else {
            self.turns.push_back(broker);
        }
        request
    }
}

impl Indexer {
    /// Returns `true` if any is left.
    pub(crate) fn answer_requests(&mut self) -> Result<bool, Error> {
        if let Some((end, request)) = self.requests.early_deletions.pop_front() {
            match self.execute_request(&request)? {
                // All that it is to delete is in the batch that waits.
                ReadResponse::Tail { discarded: 0, .. } if end > self.indexed => {
                    self.requests.uncommitted.push_back((end, request))
                }
                response => request.respond(response),
            }
        }
        let (mut work, reads) = (0, self.index.index_reads());
        while work + self.index.index_reads() - reads < ANSWER_BUDGET
            && let Some(request) = self.requests.pop()
        {
            let response = self.execute_request(&request)?;
            work += work_for(&response);
            request.respond(response);
        }
        Ok(!self.requests.turns.is_empty() || !self.requests.early_deletions.is_empty())
    }

    fn execute_request(&mut self, request: &ReadRequest) -> Result<ReadResponse, Error> {
        let queue = request.queue();
        match request.kind {
            ReadKind::InFlight { ref ids, bytes } => {
                let mut wanted = Selection::new(ids.len(), bytes);
                for &id in ids {
                    if self.index.reference(queue, id)?.is_some_and(|reference| !wanted.add(reference)) {
                        break;
                    }
                }
                Ok(ReadResponse::InFlight(self.read(wanted, request)?))
            }
            ReadKind::Tail { ref ranges, sweep, discard, count, bytes } => {
                let is_deferred = count > 0 && !request.has_memory();
                let count = if is_deferred { 0 } else { count };
                let (expired, next_expiry) =
                    sweep.map(|now| self.find_expired(queue, ranges, now)).transpose()?.unzip();
                let expired = expired.unwrap_or_default();
                // What has expired counts toward the excess.
                let excess = (discard as usize).saturating_sub(expired.len());
                let (mut discarded, mut wanted) = (Vec::new(), Selection::new(count, bytes));
                let (first, last) = ranges.bounds().unwrap_or_default();
                let each = |reference: &CopyRef| {
                    let is_finished =
                        discarded.len() == DELETIONS_PER_REQUEST || (discarded.len() == excess && count == 0);
                    if reference.id > last || is_finished {
                        return Break(());
                    }
                    if !is_waiting(reference, ranges) || expired.binary_search(&reference.id).is_ok() {
                        return Continue(());
                    }
                    if discarded.len() < excess {
                        discarded.push(reference.id);
                    } else if !wanted.add(reference) {
                        return Break(());
                    }
                    Continue(())
                };
                self.index.visit(queue, first, |summary| Continue(summary.in_flight < summary.len), each)?;
                let fetched = self.read(wanted, request)?;
                self.delete_copies(queue, expired.iter().chain(&discarded))?;
                Ok(ReadResponse::Tail {
                    fetched,
                    expired: expired.len() as u64,
                    discarded: discarded.len() as u64,
                    next_expiry,
                    is_deferred,
                })
            }
        }
    }

    /// They leave the state at once, also on a full disk. The entries reach the log through the journal, so
    /// whoever waits for a sync after the reply waits for them too.
    fn delete_copies<'a>(
        &mut self,
        queue: QueueId,
        ids: impl Iterator<Item = &'a MessageId>,
    ) -> Result<(), Error> {
        let mut entries = Vec::new();
        for entry in ids.map(|&id| Entry::Done { queue, id }) {
            self.index.apply_deletion(&entry)?;
            encode(&entry, &mut entries);
        }
        if !entries.is_empty() {
            self.cleaner.observe(&entries)?;
            self.deleted_until = self.shared.partition.journal.submit_entries(&entries);
            self.report_sizes();
        }
        Ok(())
    }

    /// The ids that expired before `now`, in order, and a time before which none of the rest does.
    fn find_expired(
        &mut self,
        queue: QueueId,
        ranges: &IdRanges,
        now: Time,
    ) -> Result<(Vec<MessageId>, Time), Error> {
        let (mut expired, mut of_skipped, mut of_visited) = (Vec::new(), Time::NEVER, Time::NEVER);
        let mut chunks_read = 0;
        let wanted = |summary: &ChunkSummary| {
            let is_wanted = summary.next_expiry < now;
            chunks_read += usize::from(is_wanted);
            if !is_wanted || chunks_read > SWEPT_CHUNKS_PER_REQUEST {
                of_skipped = of_skipped.min(summary.next_expiry);
            }
            if chunks_read > SWEPT_CHUNKS_PER_REQUEST { Break(()) } else { Continue(is_wanted) }
        };
        let each = |reference: &CopyRef| {
            match reference.expires.filter(|_| is_waiting(reference, ranges)) {
                Some(expires) if expires >= now => of_visited = of_visited.min(expires),
                Some(expires) if expired.len() == DELETIONS_PER_REQUEST => {
                    of_visited = expires;
                    return Break(());
                }
                Some(_) => expired.push(reference.id),
                None => {}
            }
            Continue(())
        };
        self.index.visit(queue, ranges.bounds().unwrap_or_default().0, wanted, each)?;
        Ok((expired, of_skipped.min(of_visited)))
    }

    fn read(&mut self, wanted: Selection, request: &ReadRequest) -> Result<Vec<Fetched>, Error> {
        let pointers: Vec<_> = wanted.references.iter().map(|reference| reference.pointer).collect();
        let (mut references, mut fetched) =
            (wanted.references.into_iter(), Vec::with_capacity(pointers.len()));
        self.reader.read_values(&pointers, |body| {
            let CopyRef { id, copy, .. } = references.next().expect("each place has its reference");
            fetched.push(Fetched { message: request.message(&Body::decode(body)?, id), copy });
            Ok(())
        })?;
        Ok(fetched)
    }
}

fn work_for(response: &ReadResponse) -> usize {
    let (fetched, deleted) = match response {
        ReadResponse::Tail { fetched, expired, discarded, .. } => (fetched, expired + discarded),
        ReadResponse::InFlight(fetched) => (fetched, 0),
    };
    REQUEST_WORK
        + deleted as usize
        + fetched.iter().map(|found| 1 + found.message.size() / 1024).sum::<usize>()
}

fn is_waiting(reference: &CopyRef, ranges: &IdRanges) -> bool {
    reference.copy.flight.is_none() && ranges.contains(reference.id)
}

/// References to read, up to a count and a size.
struct Selection {
    references: Vec<CopyRef>,
    count: usize,
    bytes_left: usize,
}

impl Selection {
    fn new(count: usize, bytes: usize) -> Self {
        Self { references: Vec::new(), count, bytes_left: bytes }
    }

    /// Says whether there is room for another.
    fn add(&mut self, reference: &CopyRef) -> bool {
        self.references.push(reference.clone());
        self.bytes_left = self.bytes_left.saturating_sub(reference.pointer.length as usize);
        self.references.len() < self.count && self.bytes_left > 0
    }
}
