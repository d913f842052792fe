//! One shard's end of the journal.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::Serialize;

use super::state::Key;
use super::{Body, Entry, Flight, Growth, MessageId, ReadKind, ReadRequest, Submission, encode};
use crate::broker::QueueHandle;
use crate::journal::storage::Unindexed;
use crate::{Broker, ConnectionId, Event, QueueId, types::output};

/// A copy takes about 8 bytes of an entry, and as long to index as 64 bytes take to write.
const LOAD_PER_COPY_BYTE: u64 = 8;

/// Numbers a shard's submissions. What waits for a mark goes once that submission is durable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CommitSeq(u64);

pub(crate) enum Waiter {
    /// It has acknowledgements or output held back.
    Connection(ConnectionId),
    /// A connection whose last bytes were held back.
    Close(Box<Event>),
    /// The end of a lasting session.
    Endings,
    /// An operator's request.
    Call(Box<dyn FnOnce() + Send>),
}

/// Entries written between two submissions reach the log together or not at all.
pub(crate) struct JournalWriter {
    broker: Arc<Broker>,
    worker: u8,
    entries: Vec<u8>,
    requests: Vec<ReadRequest>,
    /// What `entries` add to the broker's figures, besides the load of their own bytes.
    unindexed: Unindexed,
    /// Of the next submission.
    mark: CommitSeq,
    kept: CommitSeq,
    /// Awaited submissions, with their positions in the journal.
    unconfirmed: VecDeque<(CommitSeq, u64)>,
    waiters: VecDeque<(CommitSeq, Waiter)>,
}

impl JournalWriter {
    pub fn new(broker: &Arc<Broker>, worker: u8) -> Self {
        let (entries, requests, unconfirmed, waiters) = Default::default();
        Self {
            broker: Arc::clone(broker),
            worker,
            entries,
            requests,
            unindexed: Unindexed::default(),
            mark: CommitSeq(1),
            kept: CommitSeq(0),
            unconfirmed,
            waiters,
        }
    }

    #[inline]
    pub fn message(&mut self, id: MessageId, body: &Body, is_retained: bool, copies: &[u8]) {
        self.write(&Entry::Message { broker: self.broker.id(), id, is_retained, copies });
        encode(body, &mut self.entries);
        self.unindexed.load += copies.len() as u64 * LOAD_PER_COPY_BYTE;
    }

    #[inline]
    pub fn sent(&mut self, queue: QueueId, id: MessageId, flight: Flight) {
        self.write(&Entry::Sent { queue, id, flight });
    }

    /// Does nothing for [`MessageId::NONE`].
    #[inline]
    pub fn done(&mut self, queue: QueueId, id: MessageId) {
        if id != MessageId::NONE {
            self.write(&Entry::Done { queue, id });
        }
    }

    pub fn put(&mut self, queue: QueueId, key: Key, value: &impl Serialize) {
        let mut both = Vec::new();
        encode(&key, &mut both);
        let key_length = both.len();
        encode(value, &mut both);
        let (key, value) = both.split_at(key_length);
        self.write(&Entry::Put { broker: self.broker.id(), queue, key, value });
    }

    pub fn delete(&mut self, queue: QueueId, key: Key) {
        let mut encoded = Vec::new();
        encode(&key, &mut encoded);
        self.write(&Entry::Delete { broker: self.broker.id(), queue, key: &encoded });
    }

    pub fn end(&mut self, queue: QueueId) {
        self.write(&Entry::End { queue });
    }

    pub fn request(&mut self, from: QueueHandle, ask: ReadKind, max_memory: u64) {
        self.requests.push(ReadRequest { ask, broker: Arc::clone(&self.broker), from, max_memory });
    }

    #[inline(never)]
    fn write(&mut self, entry: &Entry) {
        if self.entries.capacity() == 0 {
            self.entries = output::borrow_buffer();
        }
        encode(entry, &mut self.entries);
    }

    /// Counts bytes that are about to be logged as stored, until the store has counted them itself.
    pub fn charge(&mut self, bytes: u64) {
        self.broker.storage.add_unreported(bytes);
        self.unindexed.bytes += bytes;
    }

    /// The bytes that the disk still takes.
    #[inline]
    pub fn room(&self, growth: Growth) -> u64 {
        self.broker.host.journal.room(growth).saturating_sub(self.entries.len() as u64)
    }

    #[inline]
    pub fn has_room_for(&self, bytes: usize, growth: Growth) -> bool {
        (bytes as u64) < self.room(growth)
    }

    /// Whether this broker must wait for the store before it logs more.
    #[inline]
    pub fn is_behind(&self) -> bool {
        self.broker.host.journal.is_behind_for(&self.broker.storage)
    }

    /// At least what any of this broker's queues has been given since the store last reported its size.
    pub fn unindexed_bytes(&self) -> u64 {
        self.broker.storage.load() + self.unindexed.load + self.entries.len() as u64
    }

    /// Submits, and returns the position that covers all that any shard has submitted so far.
    pub fn submit_and_locate(&mut self) -> u64 {
        self.submit();
        self.broker.host.journal.submitted.load(Ordering::Relaxed)
    }

    /// Whether the store has caught up with this broker, and has indexed the journal up to this position.
    /// If not, the shard is woken when that may have changed.
    pub fn poll_caught_up(&self, position: u64) -> bool {
        let journal = &self.broker.host.journal;
        let has_caught_up = || !self.is_behind() && journal.indexed.load(Ordering::Acquire) >= position;
        if !has_caught_up() {
            journal.watch(self.worker, self.broker.id());
        }
        has_caught_up()
    }

    /// The mark that covers all that has been written so far, by any shard.
    #[inline]
    pub fn mark(&self) -> CommitSeq {
        self.mark
    }

    #[inline]
    pub fn is_durable(&self, mark: CommitSeq) -> bool {
        mark <= self.kept
    }

    /// Has [`Self::poll_waiter`] return this once the present mark is durable.
    pub fn wait(&mut self, waiter: Waiter) {
        self.waiters.push_back((self.mark, waiter));
    }

    /// Hands everything over to the journal, where other shards' later entries will follow it.
    #[inline]
    pub fn submit(&mut self) {
        let is_awaited = self.waiters.back().is_some_and(|(mark, _)| *mark == self.mark);
        if !is_awaited && self.entries.is_empty() && self.requests.is_empty() {
            return;
        }
        let waiter = is_awaited.then_some((self.worker, self.broker.id()));
        let mut unindexed = take(&mut self.unindexed);
        unindexed.load += self.entries.len() as u64;
        let charge = (unindexed.load > 0).then_some((&self.broker.storage, unindexed));
        let submission = Submission { entries: &self.entries, requests: &mut self.requests, waiter, charge };
        let position = self.broker.host.journal.submit(submission);
        output::return_buffer(take(&mut self.entries));
        if is_awaited {
            self.unconfirmed.push_back((self.mark, position));
        }
        self.mark.0 += 1;
    }

    /// Finds out what has become durable.
    pub fn collect(&mut self) {
        let kept = self.broker.host.journal.kept.load(Ordering::Acquire);
        while let Some((mark, _)) = self.unconfirmed.pop_front_if(|(_, position)| *position <= kept) {
            self.kept = mark;
        }
    }

    #[inline]
    pub fn has_ready_waiter(&self) -> bool {
        self.waiters.front().is_some_and(|(mark, _)| self.is_durable(*mark))
    }

    pub fn has_waiters(&self) -> bool {
        !self.waiters.is_empty()
    }

    pub fn poll_waiter(&mut self) -> Option<Waiter> {
        self.waiters.pop_front_if(|(mark, _)| *mark <= self.kept).map(|(_, waiter)| waiter)
    }
}
