//! Read requests that wait for the indexer.

use std::collections::VecDeque;

use hashbrown::HashMap;
use weirmq_engine::BrokerId;
use weirmq_engine::journal::{ReadKind, ReadRequest};

/// Brokers take turns, so one with many requests does not hold up another.
#[derive(Default)]
pub(super) struct ReadQueue {
    by_broker: HashMap<BrokerId, VecDeque<ReadRequest>>,
    /// The keys of `by_broker`, in the order of their turns.
    turns: VecDeque<BrokerId>,
    /// These wait until their batch has been committed and indexed.
    blocked: VecDeque<BlockedRequest>,
    /// These only discard copies, which may free the space that their batch needs. So each is tried once
    /// without waiting for its batch.
    early_discards: VecDeque<BlockedRequest>,
}

/// A request from a batch for which the disk has no space.
pub(super) struct BlockedRequest {
    pub request: ReadRequest,
    /// The journal position after its batch.
    pub batch_end: u64,
}

impl ReadQueue {
    /// Adds the requests of a batch that has been applied, which ends at the journal position `indexed`.
    /// Blocked requests that waited for it go first.
    pub fn add(&mut self, requests: Vec<ReadRequest>, indexed: u64) {
        for blocked in std::mem::take(&mut self.blocked) {
            if blocked.batch_end <= indexed {
                self.push(blocked.request);
            } else {
                self.blocked.push_back(blocked);
            }
        }
        for request in requests {
            self.push(request);
        }
    }

    /// Adds the requests of a batch that could not be committed.
    pub fn add_uncommitted(&mut self, requests: Vec<ReadRequest>, batch_end: u64) {
        for request in requests {
            let only_discards =
                matches!(request.kind, ReadKind::Tail { discard: 1.., count: 0, sweep: None, .. });
            let list = if only_discards { &mut self.early_discards } else { &mut self.blocked };
            list.push_back(BlockedRequest { request, batch_end });
        }
    }

    /// Whether any request can be tried now.
    pub fn has_ready(&self) -> bool {
        !self.turns.is_empty() || !self.early_discards.is_empty()
    }

    pub fn pop_early_discard(&mut self) -> Option<BlockedRequest> {
        self.early_discards.pop_front()
    }

    /// Has a request wait for its batch after all.
    pub fn block(&mut self, request: BlockedRequest) {
        self.blocked.push_back(request);
    }

    pub fn pop(&mut self) -> Option<ReadRequest> {
        let broker = self.turns.pop_front()?;
        let requests = self.by_broker.get_mut(&broker).expect("a broker with a turn has requests");
        let request = requests.pop_front();
        if requests.is_empty() {
            self.by_broker.remove(&broker);
        } else {
            self.turns.push_back(broker);
        }
        debug_assert_eq!(self.turns.len(), self.by_broker.len());
        request
    }

    fn push(&mut self, request: ReadRequest) {
        let requests = self.by_broker.entry(request.broker()).or_default();
        if requests.is_empty() {
            self.turns.push_back(request.broker());
        }
        requests.push_back(request);
    }
}
