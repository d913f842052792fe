//! Answering a queue's requests for the messages that it has left in the log.

use std::ops::ControlFlow::{Break, Continue};

use weirmq_engine::journal::{Ask, Body, Entry, Fetched, MessageId, Reply, Request, Spans, encode};
use weirmq_engine::{QueueId, Time};

use crate::log::read_places;
use crate::state::Reference;
use crate::{Error, Store};

/// The most copies that one request deletes. The queue asks again for the rest.
const DELETIONS_PER_REQUEST: usize = 32_768;

impl Store {
    /// Changes nothing if it fails, so that it can be tried again.
    pub(crate) fn prepare_reply(&mut self, request: &Request) -> Result<Reply, Error> {
        let queue = request.queue();
        match request.ask {
            Ask::InFlight { ref ids, bytes } => {
                let mut wanted = Selection::new(ids.len(), bytes);
                for &id in ids {
                    if self.state.reference(queue, id, false)?.is_some_and(|reference| !wanted.add(reference))
                    {
                        break;
                    }
                }
                Ok(Reply::InFlight(self.read(wanted, request)?))
            }
            Ask::Tail { ref spans, sweep, discard, count, bytes } => {
                let is_deferred = count > 0 && !request.has_memory();
                let count = if is_deferred { 0 } else { count };
                let (expired, next_expiry) =
                    sweep.map(|now| self.find_expired(queue, spans, now)).transpose()?.unzip();
                let expired = expired.unwrap_or_default();
                // What has expired counts toward the excess.
                let excess = (discard as usize).saturating_sub(expired.len());
                let (mut discarded, mut wanted) = (Vec::new(), Selection::new(count, bytes));
                let (first, last) = spans.bounds().unwrap_or_default();
                self.state.visit(
                    queue,
                    first,
                    |_| true,
                    |reference| {
                        let is_sated = discarded.len() == DELETIONS_PER_REQUEST
                            || (discarded.len() == excess && count == 0);
                        if reference.id > last || is_sated {
                            return Break(());
                        }
                        if !is_waiting(reference, spans) || expired.binary_search(&reference.id).is_ok() {
                            return Continue(());
                        }
                        if discarded.len() < excess {
                            discarded.push(reference.id);
                        } else if !wanted.add(reference) {
                            return Break(());
                        }
                        Continue(())
                    },
                )?;
                let (fetched, mut entries) = (self.read(wanted, request)?, Vec::new());
                expired
                    .iter()
                    .chain(&discarded)
                    .for_each(|&id| encode(&Entry::Done { queue, id }, &mut entries));
                self.write(&entries)?;
                Ok(Reply::Tail {
                    fetched,
                    expired: expired.len() as u64,
                    discarded: discarded.len() as u64,
                    next_expiry,
                    is_deferred,
                })
            }
        }
    }

    /// The ids that expired before `now`, in order, and a time before which none of the rest does.
    fn find_expired(
        &mut self,
        queue: QueueId,
        spans: &Spans,
        now: Time,
    ) -> Result<(Vec<MessageId>, Time), Error> {
        let (mut expired, mut of_skipped, mut of_visited) = (Vec::new(), Time::NEVER, Time::NEVER);
        let mut wanted = |next_expiry: Time| {
            of_skipped = of_skipped.min(if next_expiry < now { Time::NEVER } else { next_expiry });
            next_expiry < now
        };
        let first = spans.bounds().unwrap_or_default().0;
        self.state.visit(
            queue,
            first,
            |summary| wanted(summary.next_expiry),
            |reference| {
                match reference.expires.filter(|_| is_waiting(reference, spans)) {
                    Some(expires) if expires >= now => of_visited = of_visited.min(expires),
                    Some(expires) if expired.len() == DELETIONS_PER_REQUEST => {
                        of_visited = expires;
                        return Break(());
                    }
                    Some(_) => expired.push(reference.id),
                    None => {}
                }
                Continue(())
            },
        )?;
        Ok((expired, of_skipped.min(of_visited)))
    }

    fn read(&mut self, wanted: Selection, request: &Request) -> Result<Vec<Fetched>, Error> {
        let places: Vec<_> = wanted.references.iter().map(|reference| reference.place).collect();
        let (mut references, mut fetched) = (wanted.references.into_iter(), Vec::with_capacity(places.len()));
        read_places(&mut *self.log, &places, |body| {
            let Reference { id, copy, .. } = references.next().expect("each place has its reference");
            fetched.push(Fetched { message: request.message(&Body::decode(body)?, id), copy });
            Ok(())
        })?;
        Ok(fetched)
    }
}

fn is_waiting(reference: &Reference, spans: &Spans) -> bool {
    reference.copy.flight.is_none() && spans.contains(reference.id)
}

/// References to read, up to a count and a size.
struct Selection {
    references: Vec<Reference>,
    count: usize,
    bytes_left: usize,
}

impl Selection {
    fn new(count: usize, bytes: usize) -> Self {
        Self { references: Vec::new(), count, bytes_left: bytes }
    }

    /// Says whether there is room for another.
    fn add(&mut self, reference: &Reference) -> bool {
        self.references.push(reference.clone());
        self.bytes_left = self.bytes_left.saturating_sub(reference.place.length as usize);
        self.references.len() < self.count && self.bytes_left > 0
    }
}
