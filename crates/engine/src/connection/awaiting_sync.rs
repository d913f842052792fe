//! Output that may not be sent until the log is durable.

use std::collections::VecDeque;

use crate::journal::{JournalWriter, SubmissionSeq, SyncWaiter};
use crate::types::{ConnectionId, Output};

/// There are two ways to wait. Acknowledgements of publishes wait here, in order, while other output overtakes
/// them; so a client's persistent publishes never delay what it receives. A *barrier* holds back all output
/// behind it.
#[derive(Default)]
pub(super) struct AwaitingSync {
    barriers: VecDeque<Barrier>,
    /// Encoded acknowledgements.
    acks: Vec<u8>,
    ack_runs: VecDeque<AckRun>,
    ack_count: u32,
    /// The latest submission for which the journal writer has this connection as a waiter.
    awaited: SubmissionSeq,
}

struct Barrier {
    seq: SubmissionSeq,
    /// The bytes of output in front of it.
    offset: usize,
}

/// Consecutive acknowledgements that wait for the same submission.
struct AckRun {
    seq: SubmissionSeq,
    bytes: usize,
    count: u32,
}

impl AwaitingSync {
    pub fn is_empty(&self) -> bool {
        self.barriers.is_empty() && self.ack_runs.is_empty()
    }

    pub fn memory(&self) -> usize {
        size_of::<Self>()
            + self.acks.capacity()
            + self.barriers.capacity() * size_of::<Barrier>()
            + self.ack_runs.capacity() * size_of::<AckRun>()
    }

    pub fn ack_count(&self) -> u32 {
        self.ack_count
    }

    pub fn ack_bytes(&self) -> &[u8] {
        &self.acks
    }

    /// How much of the output may be written, if not all.
    pub fn sendable_bytes(&self) -> Option<usize> {
        self.barriers.front().map(|barrier| barrier.offset)
    }

    /// Has the shard come back to this connection once its next submission is durable, and returns that.
    #[inline]
    pub fn await_next(&mut self, connection: ConnectionId, journal: &mut JournalWriter) -> SubmissionSeq {
        if self.awaited != journal.next_seq() {
            self.awaited = journal.next_seq();
            journal.wait_for_sync(SyncWaiter::Connection(connection));
        }
        self.awaited
    }

    pub fn add_barrier(&mut self, seq: SubmissionSeq, offset: usize) {
        if self.barriers.back().is_none_or(|last| last.seq < seq) {
            self.barriers.push_back(Barrier { seq, offset });
        }
    }

    /// Adds the acknowledgement that `encode` appends, and returns its bytes. Without a `seq` of its own, it waits
    /// only for those before it.
    #[inline]
    pub fn add_ack(&mut self, seq: Option<SubmissionSeq>, encode: impl FnOnce(&mut Vec<u8>)) -> &[u8] {
        let start = self.acks.len();
        encode(&mut self.acks);
        let bytes = self.acks.len() - start;
        self.ack_count += 1;
        match self.ack_runs.back_mut() {
            Some(run) if seq.is_none_or(|seq| seq == run.seq) => {
                run.bytes += bytes;
                run.count += 1;
            }
            _ => self.ack_runs.push_back(AckRun { seq: seq.unwrap_or_default(), bytes, count: 1 }),
        }
        &self.acks[start..]
    }

    pub fn handle_written(&mut self, count: usize) {
        for barrier in &mut self.barriers {
            barrier.offset -= count;
        }
    }

    /// Removes the barriers that are durable, and moves the acknowledgements that are durable into the output.
    pub fn release(&mut self, journal: &JournalWriter, output: &mut Output) {
        while self.barriers.pop_front_if(|barrier| journal.is_durable(barrier.seq)).is_some() {}
        let mut released = 0;
        while let Some(run) = self.ack_runs.pop_front_if(|run| journal.is_durable(run.seq)) {
            released += run.bytes;
            self.ack_count -= run.count;
        }
        if released > 0 {
            output.buffer().extend(self.acks.drain(..released));
        }
        debug_assert!(!self.ack_runs.is_empty() || (self.acks.is_empty() && self.ack_count == 0));
    }
}
