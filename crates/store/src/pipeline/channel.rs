//! What the committer and the flusher send to the indexer.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use weirmq_engine::journal::{ReadRequest, Settlement};

use crate::log::Position;
use crate::maintenance::JobOutcome;

/// How long items that nobody waits for are left to gather, which saves waking a thread for each commit.
const GATHER_TIME: Duration = Duration::from_millis(2);

pub(crate) enum WorkItem {
    /// Records are sent while the log is locked, so they arrive in the log's order.
    Record(AppendedRecord),
    /// The parts of a batch that can take effect although the disk has no space to commit it.
    Uncommitted {
        deletions: Vec<u8>,
        requests: Vec<ReadRequest>,
        /// The journal position after the batch.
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

/// A record that has been appended to the log. It may not be synced yet.
pub(crate) struct AppendedRecord {
    pub entries: Vec<u8>,
    /// Where the entries are in the log. `None` for a batch without entries, for which nothing is written.
    pub at: Option<Position>,
    pub requests: Vec<ReadRequest>,
    /// `None` for the compactor's records.
    pub settlement: Option<Settlement>,
}

#[derive(Default)]
pub(crate) struct IndexerChannel {
    state: Mutex<ChannelState>,
    arrived: Condvar,
}

#[derive(Default)]
struct ChannelState {
    items: VecDeque<WorkItem>,
    outcomes: Vec<JobOutcome>,
    /// The indexer should not wait for more to gather.
    is_urgent: bool,
}

impl IndexerChannel {
    pub fn send(&self, item: WorkItem, is_urgent: bool) {
        let mut state = self.state.lock();
        let should_wake = state.items.is_empty() || (is_urgent && !state.is_urgent);
        state.items.push_back(item);
        state.is_urgent |= is_urgent;
        drop(state);
        if should_wake {
            self.arrived.notify_one();
        }
    }

    pub fn send_outcome(&self, outcome: JobOutcome) {
        self.state.lock().outcomes.push(outcome);
        self.interrupt();
    }

    /// Ends the present or the next [`Self::wait`].
    pub fn interrupt(&self) {
        self.state.lock().is_urgent = true;
        self.arrived.notify_one();
    }

    /// Waits up to `timeout` for an item, and then up to [`GATHER_TIME`] for more. Anything urgent ends the
    /// wait.
    pub fn wait(&self, timeout: Duration) {
        let mut state = self.state.lock();
        self.arrived.wait_while_for(&mut state, |state| state.items.is_empty() && !state.is_urgent, timeout);
        self.arrived.wait_while_for(
            &mut state,
            |state| !state.items.is_empty() && !state.is_urgent,
            GATHER_TIME,
        );
        state.is_urgent = false;
    }

    pub fn take_items(&self) -> VecDeque<WorkItem> {
        std::mem::take(&mut self.state.lock().items)
    }

    pub fn take_outcomes(&self) -> Vec<JobOutcome> {
        std::mem::take(&mut self.state.lock().outcomes)
    }
}
