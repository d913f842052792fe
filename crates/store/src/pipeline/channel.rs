//! What the other two parts of the store hand to the indexer.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use weirmq_engine::journal::{ReadRequest, Settlement};

use crate::log::Position;
use crate::maintenance::JobOutcome;

/// How long items that nobody waits for are left to gather, which saves waking a thread for each commit.
const GATHER_TIME: Duration = Duration::from_millis(2);

pub(crate) enum WorkItem {
    /// Records are added while the log is locked, so they are here in the log's order.
    Record(AppendedRecord),
    /// What does not depend on the commit of a batch for which the disk has no space.
    Uncommitted {
        deletions: Vec<u8>,
        requests: Vec<ReadRequest>,
        /// The position in the journal that covers the batch.
        end: u64,
    },
}

impl WorkItem {
    pub fn entries(&self) -> &[u8] {
        match self {
            Self::Record(record) => &record.entries,
            Self::Uncommitted { deletions, .. } => deletions,
        }
    }
}

pub(crate) struct AppendedRecord {
    pub entries: Vec<u8>,
    /// Where those are, unless there are none.
    pub at: Option<Position>,
    pub requests: Vec<ReadRequest>,
    /// `None` for the cleaner's records.
    pub settlement: Option<Settlement>,
}

#[derive(Default)]
pub(crate) struct IndexerChannel {
    content: Mutex<Content>,
    arrived: Condvar,
}

#[derive(Default)]
struct Content {
    items: VecDeque<WorkItem>,
    outcomes: Vec<JobOutcome>,
    is_urgent: bool,
}

impl IndexerChannel {
    pub fn add(&self, item: WorkItem, is_urgent: bool) {
        let mut content = self.content.lock();
        let should_wake = content.items.is_empty() || (is_urgent && !content.is_urgent);
        content.items.push_back(item);
        content.is_urgent |= is_urgent;
        drop(content);
        if should_wake {
            self.arrived.notify_one();
        }
    }

    pub fn report(&self, outcome: JobOutcome) {
        self.content.lock().outcomes.push(outcome);
        self.interrupt();
    }

    /// Ends a wait.
    pub fn interrupt(&self) {
        self.content.lock().is_urgent = true;
        self.arrived.notify_one();
    }

    /// Waits up to `timeout` for anything.
    pub fn wait(&self, timeout: Duration) {
        let mut content = self.content.lock();
        self.arrived.wait_while_for(
            &mut content,
            |content| content.items.is_empty() && !content.is_urgent,
            timeout,
        );
        self.arrived.wait_while_for(
            &mut content,
            |content| !content.items.is_empty() && !content.is_urgent,
            GATHER_TIME,
        );
        content.is_urgent = false;
    }

    pub fn take_items(&self) -> VecDeque<WorkItem> {
        std::mem::take(&mut self.content.lock().items)
    }

    pub fn take_outcomes(&self) -> Vec<JobOutcome> {
        std::mem::take(&mut self.content.lock().outcomes)
    }
}
