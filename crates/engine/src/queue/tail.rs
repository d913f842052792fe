//! The part of a queue that is only in the log.

use crate::journal::{Fetched, IdRanges, ReadKind, RecoveredQueue, STORED_OVERHEAD_BYTES};
use crate::types::{Envelope, MessageId, MessageRef, Time};

/// The store has the copies. This knows only their ranges of ids, and how many they are.
pub(super) struct Tail {
    ranges: IdRanges,
    len: u64,
    /// About their size. The sizes of those that the store deletes are not known here.
    bytes: u64,
    /// None of them expires before this.
    next_expiry: Time,
    /// None of those added since the last request expires before this.
    next_expiry_of_new: Time,
    /// The store has yet to answer a request. There is at most one at a time.
    is_requested: bool,
    /// This many of the oldest have been purged, and the store has yet to delete them.
    pending_purge: u64,
}

/// What a queue wants of its tail.
pub(super) struct TailNeeds {
    /// Read up to this many messages, and about this many bytes.
    pub count: usize,
    pub bytes: usize,
    /// Discard the oldest beyond this length.
    pub max_len: u64,
    /// Delete those that had expired by this time.
    pub sweep: Option<Time>,
}

impl Default for Tail {
    fn default() -> Self {
        Self {
            ranges: IdRanges::default(),
            len: 0,
            bytes: 0,
            next_expiry: Time::NEVER,
            next_expiry_of_new: Time::NEVER,
            is_requested: false,
            pending_purge: 0,
        }
    }
}

impl Tail {
    /// `recovered` is the highest id from before the server started.
    pub fn recover(queue: &RecoveredQueue, recovered: MessageId) -> Self {
        let RecoveredQueue { waiting, bytes, next_expiry, .. } = *queue;
        Self { ranges: IdRanges::recovered(recovered), len: waiting, bytes, next_expiry, ..Self::default() }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn next_expiry(&self) -> Time {
        self.next_expiry
    }

    pub fn is_requested(&self) -> bool {
        self.is_requested
    }

    pub fn pending_purge(&self) -> u64 {
        self.pending_purge
    }

    pub fn purge(&mut self) {
        self.pending_purge = self.len;
    }

    pub fn add(&mut self, message: &MessageRef, recovered: MessageId) {
        let Envelope { id, expires, .. } = message.envelope;
        self.bytes += message.size() as u64 + STORED_OVERHEAD_BYTES;
        self.ranges.include(id, recovered);
        self.len += 1;
        self.next_expiry = self.next_expiry.min(expires);
        self.next_expiry_of_new = self.next_expiry_of_new.min(expires);
    }

    /// The request to send to the store, if there is anything to do. A purge is finished before anything else.
    pub fn start_request(&mut self, needs: TailNeeds) -> Option<ReadKind> {
        debug_assert!(!self.is_requested);
        let is_purging = self.pending_purge > 0;
        let count = if is_purging { 0 } else { needs.count };
        let sweep = needs.sweep.filter(|&now| !is_purging && self.next_expiry < now);
        let discard = self.len.saturating_sub(needs.max_len).max(self.pending_purge);
        if count == 0 && sweep.is_none() && discard == 0 {
            return None;
        }
        self.is_requested = true;
        self.next_expiry_of_new = Time::NEVER;
        Some(ReadKind::Tail { ranges: self.ranges.clone(), sweep, discard, count, bytes: needs.bytes })
    }

    /// Takes off the copies that the store has deleted. Returns how many of the discarded ones were purged.
    pub fn finish_request(&mut self, expired: u64, discarded: u64, next_expiry: Option<Time>) -> u64 {
        self.is_requested = false;
        // A request from before a purge knew of no newer message, so whatever it has swept was purged too.
        self.pending_purge = self.pending_purge.saturating_sub(expired);
        let purged = discarded.min(self.pending_purge);
        self.pending_purge -= purged;
        self.bytes -= self.bytes / self.len.max(1) * (expired + discarded);
        self.len -= expired + discarded;
        if let Some(next_expiry) = next_expiry {
            self.next_expiry = next_expiry.min(self.next_expiry_of_new);
        }
        purged
    }

    /// Takes off the copies that have been read back. Returns how many of the first were purged meanwhile.
    pub fn remove_fetched(&mut self, fetched: &[Fetched], recovered: MessageId) -> usize {
        self.len -= fetched.len() as u64;
        for Fetched { message, .. } in fetched {
            self.bytes = self.bytes.saturating_sub(message.size() as u64 + STORED_OVERHEAD_BYTES);
            self.ranges.remove_through(message.envelope.id, recovered);
        }
        let purged = self.pending_purge.min(fetched.len() as u64);
        self.pending_purge -= purged;
        debug_assert!(self.pending_purge <= self.len);
        purged as usize
    }
}
