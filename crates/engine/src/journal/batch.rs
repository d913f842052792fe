//! What shards have submitted between two commits.

use std::sync::Arc;

use super::{ReadRequest, Storage, Unindexed};
use crate::types::BrokerId;

/// A batch of this size does not wait to grow further.
const URGENT_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Batch {
    /// Whole entries. They must reach the log together or not at all.
    pub entries: Vec<u8>,
    /// To be answered once the entries have been indexed.
    pub requests: Vec<ReadRequest>,
    pub confirmation: Confirmation,
    pub settlement: Settlement,
    pub(super) is_interrupted: bool,
}

/// How soon the store should take the open batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// It is empty.
    Idle,
    /// Nothing waits for its entries, so more may be left to gather.
    Soon,
    Now,
}

/// Given to [`super::Journal::confirm`] once the batch is written.
#[derive(Default)]
pub struct Confirmation {
    pub(super) end: u64,
    pub(super) waiters: Vec<(u8, BrokerId)>,
}

/// Given to [`super::Journal::settle`] once the batch is indexed.
#[derive(Default)]
pub struct Settlement {
    pub(super) end: u64,
    pub(super) charges: Vec<(Arc<Storage>, Unindexed)>,
}

/// What one shard adds at once.
pub(super) struct Submission<'a> {
    pub entries: &'a [u8],
    pub requests: &'a mut Vec<ReadRequest>,
    /// The shard, if it waits for these entries to be durable.
    pub waiter: Option<(u8, BrokerId)>,
    pub charge: Option<(&'a Arc<Storage>, Unindexed)>,
}

impl Confirmation {
    /// Whether an acknowledgement is waiting for all entries so far to be durable.
    pub fn is_awaited(&self) -> bool {
        !self.waiters.is_empty()
    }
}

impl Settlement {
    /// The position in the journal after its batch.
    pub fn end(&self) -> u64 {
        self.end
    }
}

impl Batch {
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.requests.is_empty() && !self.confirmation.is_awaited()
    }

    pub(super) fn urgency(&self) -> Urgency {
        let is_awaited = self.confirmation.is_awaited() || !self.requests.is_empty();
        if is_awaited || self.is_interrupted || self.entries.len() >= URGENT_BYTES {
            Urgency::Now
        } else if self.entries.is_empty() {
            Urgency::Idle
        } else {
            Urgency::Soon
        }
    }

    pub(super) fn set_end(&mut self, end: u64) {
        self.confirmation.end = end;
        self.settlement.end = end;
    }

    pub(super) fn add(&mut self, submission: Submission) {
        self.entries.extend_from_slice(submission.entries);
        self.requests.append(submission.requests);
        let waiters = &mut self.confirmation.waiters;
        waiters.extend(submission.waiter.filter(|waiter| waiters.last() != Some(waiter)));
        let Some((storage, more)) = submission.charge else { return };
        match self.settlement.charges.last_mut() {
            Some((last, sum)) if Arc::ptr_eq(last, storage) => {
                sum.bytes += more.bytes;
                sum.load += more.load;
            }
            _ => self.settlement.charges.push((Arc::clone(storage), more)),
        }
    }
}
