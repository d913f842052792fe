//! One shard's access to the journal.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::Arc;

use serde::Serialize;

use super::{
    Body, Entry, Growth, Journal, ReadKind, ReadRequest, Requester, StateKey, Storage, Submission, Unindexed,
    encode,
};
use crate::types::{
    BrokerId, ConnectionId, Event, Flight, MessageId, QueueHandle, QueueId, borrow_buffer, return_buffer,
};

/// A copy takes about 8 bytes of an entry, and as long to index as 64 bytes take to write.
const LOAD_PER_COPY_BYTE: u64 = 8;

/// The sequence number of one of a shard's submissions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SubmissionSeq(u64);

/// Something that must wait until a submission is durable.
pub(crate) enum SyncWaiter {
    /// A connection with acknowledgements or other output held back.
    Connection(ConnectionId),
    /// The [`Event::Close`] of a connection whose last bytes were held back.
    Close(Box<Event>),
    /// The end of a persistent session.
    SessionEnd,
    /// The answer to an operator's request.
    Callback(Box<dyn FnOnce() + Send>),
}

/// Gathers entries and read requests until [`Self::submit`]. Entries that are submitted together reach the log
/// together or not at all.
pub(crate) struct JournalWriter {
    journal: Arc<Journal>,
    storage: Arc<Storage>,
    requester: Arc<dyn Requester>,
    broker: BrokerId,
    worker: u8,
    entries: Vec<u8>,
    requests: Vec<ReadRequest>,
    /// What `entries` add to the broker's figures, besides the load of their own bytes.
    unindexed: Unindexed,
    next_seq: SubmissionSeq,
    durable_seq: SubmissionSeq,
    /// Submissions that something waits for, with their positions in the journal.
    unconfirmed: VecDeque<(SubmissionSeq, u64)>,
    waiters: VecDeque<(SubmissionSeq, SyncWaiter)>,
}

impl JournalWriter {
    pub fn new(
        journal: Arc<Journal>,
        storage: Arc<Storage>,
        requester: Arc<dyn Requester>,
        worker: u8,
    ) -> Self {
        Self {
            journal,
            storage,
            broker: requester.broker_id(),
            requester,
            worker,
            entries: Vec::new(),
            requests: Vec::new(),
            unindexed: Unindexed::default(),
            next_seq: SubmissionSeq(1),
            durable_seq: SubmissionSeq(0),
            unconfirmed: VecDeque::new(),
            waiters: VecDeque::new(),
        }
    }

    /// Logs a message, with its recipients as encoded [`super::StoredCopy`] values.
    #[inline]
    pub fn log_message(&mut self, id: MessageId, body: &Body, is_retained: bool, copies: &[u8]) {
        self.write(&Entry::Message { broker: self.broker, id, is_retained, copies });
        encode(body, &mut self.entries);
        self.unindexed.load += copies.len() as u64 * LOAD_PER_COPY_BYTE;
    }

    /// Logs that a copy is in flight, or that its exchange has reached another stage.
    #[inline]
    pub fn log_sent(&mut self, queue: QueueId, id: MessageId, flight: Flight) {
        self.write(&Entry::Sent { queue, id, flight });
    }

    /// Logs that a copy has been delivered or dropped. It does nothing for [`MessageId::NONE`].
    #[inline]
    pub fn log_done(&mut self, queue: QueueId, id: MessageId) {
        if id != MessageId::NONE {
            self.write(&Entry::Done { queue, id });
        }
    }

    /// Sets a state record of a queue, or of the broker if `queue` is [`QueueId::NONE`].
    pub fn put(&mut self, queue: QueueId, key: StateKey, value: &impl Serialize) {
        let mut both = Vec::new();
        encode(&key, &mut both);
        let key_length = both.len();
        encode(value, &mut both);
        let (key, value) = both.split_at(key_length);
        self.write(&Entry::Put { broker: self.broker, queue, key, value });
    }

    pub fn delete(&mut self, queue: QueueId, key: StateKey) {
        let mut encoded = Vec::new();
        encode(&key, &mut encoded);
        self.write(&Entry::Delete { broker: self.broker, queue, key: &encoded });
    }

    /// Deletes a queue with all its state records and copies.
    pub fn delete_queue(&mut self, queue: QueueId) {
        self.write(&Entry::End { queue });
    }

    pub fn request(&mut self, queue: QueueHandle, kind: ReadKind, max_memory: u64) {
        self.requests.push(ReadRequest { kind, requester: Arc::clone(&self.requester), queue, max_memory });
    }

    #[inline(never)]
    fn write(&mut self, entry: &Entry) {
        if self.entries.capacity() == 0 {
            self.entries = borrow_buffer();
        }
        encode(entry, &mut self.entries);
    }

    /// Counts bytes that are about to be logged against `max_storage`, until the store has counted them itself.
    pub fn add_unreported_storage(&mut self, bytes: u64) {
        self.storage.add_unreported(bytes);
        self.unindexed.bytes += bytes;
    }

    /// The bytes that still fit on the disk.
    #[inline]
    pub fn room(&self, growth: Growth) -> u64 {
        self.journal.room(growth).saturating_sub(self.entries.len() as u64)
    }

    #[inline]
    pub fn has_room_for(&self, bytes: usize, growth: Growth) -> bool {
        (bytes as u64) < self.room(growth)
    }

    #[inline]
    pub fn disk_capacity(&self) -> u64 {
        self.journal.capacity()
    }

    /// Whether this broker must wait for the store before it logs more.
    #[inline]
    pub fn is_behind(&self) -> bool {
        self.journal.is_behind_for(&self.storage)
    }

    /// See [`Journal::is_overloaded`].
    pub fn is_overloaded(&self) -> bool {
        self.journal.is_overloaded()
    }

    /// An upper bound on the entries that any of this broker's queues has got since the store reported its size.
    pub fn unindexed_bytes(&self) -> u64 {
        self.storage.load() + self.unindexed.load + self.entries.len() as u64
    }

    /// The position after all that any shard has submitted so far.
    pub fn submitted_position(&self) -> u64 {
        self.journal.submitted_position()
    }

    /// Whether the store has caught up with this broker, and has indexed the journal up to this position.
    /// If not, the shard is woken when that may have changed.
    pub fn poll_caught_up(&self, position: u64) -> bool {
        let has_caught_up = || !self.is_behind() && self.journal.indexed_position() >= position;
        if !has_caught_up() {
            self.journal.watch(self.worker, self.broker);
        }
        has_caught_up()
    }

    /// The number of the next submission. Once that is durable, so is all that any shard has submitted until now.
    #[inline]
    pub fn next_seq(&self) -> SubmissionSeq {
        self.next_seq
    }

    /// As of the last [`Self::update_durable`].
    #[inline]
    pub fn is_durable(&self, seq: SubmissionSeq) -> bool {
        seq <= self.durable_seq
    }

    /// Asks for a sync. [`Self::poll_waiter`] returns `waiter` once the next submission is durable.
    pub fn wait_for_sync(&mut self, waiter: SyncWaiter) {
        self.waiters.push_back((self.next_seq, waiter));
    }

    /// Hands all that has gathered to the journal, where other shards' later entries will follow it.
    #[inline]
    pub fn submit(&mut self) {
        let is_awaited = self.waiters.back().is_some_and(|(seq, _)| *seq == self.next_seq);
        if !is_awaited && self.entries.is_empty() && self.requests.is_empty() {
            return;
        }
        let waiter = is_awaited.then_some((self.worker, self.broker));
        let mut unindexed = take(&mut self.unindexed);
        unindexed.load += self.entries.len() as u64;
        let charge = (unindexed.load > 0).then_some((&self.storage, unindexed));
        let submission = Submission { entries: &self.entries, requests: &mut self.requests, waiter, charge };
        let position = self.journal.submit(submission);
        return_buffer(take(&mut self.entries));
        if is_awaited {
            self.unconfirmed.push_back((self.next_seq, position));
        }
        self.next_seq.0 += 1;
    }

    /// Finds out which submissions have become durable.
    pub fn update_durable(&mut self) {
        let durable = self.journal.durable_position();
        while let Some((seq, _)) = self.unconfirmed.pop_front_if(|(_, position)| *position <= durable) {
            self.durable_seq = seq;
        }
    }

    #[inline]
    pub fn has_ready_waiter(&self) -> bool {
        self.waiters.front().is_some_and(|(seq, _)| self.is_durable(*seq))
    }

    pub fn has_waiters(&self) -> bool {
        !self.waiters.is_empty()
    }

    pub fn poll_waiter(&mut self) -> Option<SyncWaiter> {
        self.waiters.pop_front_if(|(seq, _)| *seq <= self.durable_seq).map(|(_, waiter)| waiter)
    }
}
