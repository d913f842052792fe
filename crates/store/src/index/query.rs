//! Serving one [`ReadRequest`]: for messages that a queue has left in the log, or for retained ones.

use std::ops::ControlFlow::{Break, Continue};

use weirmq_engine::journal::{
    Body, Entry, Fetched, IdRanges, MessageId, ReadKind, ReadRequest, ReadResponse, WantedRetained, encode,
    retained_key,
};
use weirmq_engine::{QueueId, Time};

use super::copies::{ChunkAction, ChunkSummary, CopyRef};
use super::{Index, NamespaceId};
use crate::error::Error;
use crate::log::LogReader;

/// The most copies that one request deletes. The queue asks again for the rest.
const DELETIONS_PER_REQUEST: usize = 8192;
/// The most chunks that one request reads from the index file in search of expired copies.
const SWEPT_CHUNKS_PER_REQUEST: usize = 32;

pub(crate) struct QueryResult {
    pub response: ReadResponse,
    /// `Done` entries for the copies that expired or were discarded. They have been applied to the index
    /// already, so that this works on a full disk too. The caller must log them.
    pub deletions: Vec<u8>,
}

pub(crate) fn run_query(
    index: &mut Index,
    reader: &mut LogReader,
    request: &ReadRequest,
) -> Result<QueryResult, Error> {
    let queue = request.queue();
    let mut deletions = Vec::new();
    let response = match request.kind {
        ReadKind::InFlight { ref ids, bytes } => {
            let mut selection = Selection::new(ids.len(), bytes);
            for &id in ids {
                if let Some(copy_ref) = index.find_copy(queue, id)? {
                    selection.add(copy_ref);
                    if selection.is_full() {
                        break;
                    }
                }
            }
            ReadResponse::InFlight(selection.read(reader, request)?)
        }
        ReadKind::Retained(ref wanted, _) => read_retained(index, reader, request, wanted)?,
        ReadKind::Tail { ref ranges, sweep, discard, count, bytes } => {
            let is_deferred = count > 0 && !request.has_memory();
            let mut selection = Selection::new(if is_deferred { 0 } else { count }, bytes);
            let (expired, next_expiry) = match sweep {
                Some(now) => {
                    let (expired, next_expiry) = find_expired(index, queue, ranges, now)?;
                    (expired, Some(next_expiry))
                }
                None => (Vec::new(), None),
            };
            // Expired copies count toward the number to discard.
            let excess = (discard as usize).saturating_sub(expired.len());
            let discarded = select_waiting(index, queue, ranges, &expired, excess, &mut selection)?;
            let fetched = selection.read(reader, request)?;
            for &id in expired.iter().chain(&discarded) {
                let entry = Entry::Done { queue, id };
                index.apply_deletion(&entry)?;
                encode(&entry, &mut deletions);
            }
            ReadResponse::Tail {
                fetched,
                expired: expired.len() as u64,
                discarded: discarded.len() as u64,
                next_expiry,
                is_deferred,
            }
        }
    };
    Ok(QueryResult { response, deletions })
}

fn read_retained(
    index: &Index,
    reader: &mut LogReader,
    request: &ReadRequest,
    wanted: &[WantedRetained],
) -> Result<ReadResponse, Error> {
    let namespace = NamespaceId::new(request.broker(), QueueId::NONE);
    let mut found = Vec::with_capacity(wanted.len());
    let mut to_read = Vec::new();
    for one in wanted {
        match request.cached_retained(one) {
            Some(cached) => found.push(cached),
            None => to_read.extend(index.state_record(namespace, &retained_key(&one.topic)).zip(Some(one))),
        }
    }
    let is_deferred = !to_read.is_empty() && !request.has_memory();
    if !is_deferred {
        to_read.sort_unstable_by_key(|(pointer, _)| pointer.at);
        let (pointers, wanted): (Vec<_>, Vec<_>) = to_read.into_iter().unzip();
        let cached = found.len();
        reader.read_values(&pointers, |body| {
            found.push(request.decode_retained(wanted[found.len() - cached], body)?);
            Ok(())
        })?;
        request.cache_retained(&found[cached..]);
    }
    Ok(ReadResponse::Retained { found, is_deferred })
}

/// Goes through the waiting copies that have not expired, oldest first. Returns the ids of the first
/// `excess`, which are to be discarded, and fills `selection` with those that follow.
fn select_waiting(
    index: &mut Index,
    queue: QueueId,
    ranges: &IdRanges,
    expired: &[MessageId],
    excess: usize,
    selection: &mut Selection,
) -> Result<Vec<MessageId>, Error> {
    let mut discarded = Vec::new();
    let (first, last) = ranges.bounds().unwrap_or_default();
    let choose = |summary: &ChunkSummary| {
        if summary.in_flight < summary.len { ChunkAction::Load } else { ChunkAction::Skip }
    };
    let each = |copy_ref: &CopyRef| {
        let is_finished = discarded.len() == DELETIONS_PER_REQUEST
            || (discarded.len() == excess && selection.max_count == 0);
        if copy_ref.id > last || is_finished {
            return Break(());
        }
        if !is_waiting(copy_ref, ranges) || expired.binary_search(&copy_ref.id).is_ok() {
            return Continue(());
        }
        if discarded.len() < excess {
            discarded.push(copy_ref.id);
            return Continue(());
        }
        selection.add(copy_ref);
        if selection.is_full() { Break(()) } else { Continue(()) }
    };
    index.visit(queue, first, choose, each)?;
    Ok(discarded)
}

/// The ids of the waiting copies that expired before `now`, in order, and a time before which no other
/// expires.
fn find_expired(
    index: &mut Index,
    queue: QueueId,
    ranges: &IdRanges,
    now: Time,
) -> Result<(Vec<MessageId>, Time), Error> {
    let mut expired = Vec::new();
    let mut next_in_skipped = Time::NEVER;
    let mut next_in_visited = Time::NEVER;
    let mut chunks_read = 0;
    let choose = |summary: &ChunkSummary| {
        let has_expired = summary.next_expiry < now;
        if has_expired && chunks_read < SWEPT_CHUNKS_PER_REQUEST {
            chunks_read += 1;
            return ChunkAction::Load;
        }
        next_in_skipped = next_in_skipped.min(summary.next_expiry);
        if has_expired { ChunkAction::Stop } else { ChunkAction::Skip }
    };
    let each = |copy_ref: &CopyRef| {
        match copy_ref.expires.filter(|_| is_waiting(copy_ref, ranges)) {
            Some(expires) if expires >= now => next_in_visited = next_in_visited.min(expires),
            Some(expires) if expired.len() == DELETIONS_PER_REQUEST => {
                next_in_visited = expires;
                return Break(());
            }
            Some(_) => expired.push(copy_ref.id),
            None => {}
        }
        Continue(())
    };
    let (first, _) = ranges.bounds().unwrap_or_default();
    index.visit(queue, first, choose, each)?;
    Ok((expired, next_in_skipped.min(next_in_visited)))
}

fn is_waiting(copy_ref: &CopyRef, ranges: &IdRanges) -> bool {
    copy_ref.copy.flight.is_none() && ranges.contains(copy_ref.id)
}

/// The copies to read from the log, up to a count and a size.
struct Selection {
    copies: Vec<CopyRef>,
    max_count: usize,
    bytes_left: usize,
}

impl Selection {
    fn new(max_count: usize, max_bytes: usize) -> Self {
        Self { copies: Vec::new(), max_count, bytes_left: max_bytes }
    }

    fn add(&mut self, copy_ref: &CopyRef) {
        self.copies.push(copy_ref.clone());
        self.bytes_left = self.bytes_left.saturating_sub(copy_ref.pointer.length as usize);
    }

    fn is_full(&self) -> bool {
        self.copies.len() >= self.max_count || self.bytes_left == 0
    }

    fn read(self, reader: &mut LogReader, request: &ReadRequest) -> Result<Vec<Fetched>, Error> {
        let pointers: Vec<_> = self.copies.iter().map(|copy_ref| copy_ref.pointer).collect();
        let mut copies = self.copies.into_iter();
        let mut fetched = Vec::with_capacity(pointers.len());
        reader.read_values(&pointers, |body| {
            let CopyRef { id, copy, .. } = copies.next().expect("each pointer has its copy");
            fetched.push(Fetched { message: request.message(&Body::decode(body)?, id), copy });
            Ok(())
        })?;
        Ok(fetched)
    }
}
