//! One partition on this node: its runner, if it has one, and its recent failures.

use std::sync::Arc;
use std::time::Duration;

use weirmq_engine::Time;

use super::membership::Stage;
use super::runner::PartitionRunner;
use crate::error::{Error, Result};
use crate::node::NodeShared;

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A failure that may not be this node's own moves the partition only if it comes this often in a row.
const FAILURES_BEFORE_MOVING: u32 = 3;
/// When a partition fails on every node, each keeps trying for this long before the others do again.
const TRYING_TIME: Duration = Duration::from_secs(30);
/// The membership must stay within one message.
const FAULT_CHARS: usize = 600;

#[derive(Default)]
pub(super) struct Slot {
    runner: Option<PartitionRunner>,
    /// Since it was last served, or was assigned to this node.
    failures: Option<Failures>,
}

struct Failures {
    /// Of the last one.
    text: String,
    count: u32,
    /// The cause is this node's disk.
    is_local: bool,
    first_at: Time,
    last_at: Time,
}

impl Slot {
    pub fn runner(&self) -> Option<&PartitionRunner> {
        self.runner.as_ref()
    }

    pub fn stage(&self, now: Time) -> Stage {
        match (&self.runner, &self.failures) {
            (Some(runner), _) => runner.stage(),
            (None, Some(failures)) if failures.is_local || failures.count >= FAILURES_BEFORE_MOVING => {
                let is_long =
                    failures.count > FAILURES_BEFORE_MOVING && now >= failures.first_at + TRYING_TIME;
                if is_long { Stage::FailedForLong } else { Stage::Failed }
            }
            (None, _) => Stage::Idle,
        }
    }

    pub fn fault(&self) -> Option<String> {
        Some(self.failures.as_ref()?.text.chars().take(FAULT_CHARS).collect())
    }

    /// Takes the outcome of a runner that has ended. Returns an error if this machine's disk has failed.
    pub fn collect(&mut self, index: usize, now: Time) -> Result<()> {
        let Some(outcome) = self.runner.as_ref().and_then(PartitionRunner::poll) else { return Ok(()) };
        self.runner = None;
        let error = match outcome {
            Ok(()) | Err(Error::LeaseLapsed) => return Ok(()),
            Err(Error::Store(error @ (weirmq_store::Error::Io { .. } | weirmq_store::Error::Index(_)))) => {
                return Err(error.into());
            }
            Err(error) => error,
        };
        let text = error.to_string();
        let earlier = self.failures.take();
        if earlier.as_ref().is_none_or(|earlier| earlier.text != text) {
            tracing::warn!("partition {index} has stopped here: {text}");
        }
        self.failures = Some(Failures {
            text,
            count: earlier.as_ref().map_or(1, |earlier| earlier.count + 1),
            is_local: matches!(error, Error::NoDiskRoom { .. } | Error::Store(weirmq_store::Error::Full(_))),
            first_at: earlier.map_or(now, |earlier| earlier.first_at),
            last_at: now,
        });
        Ok(())
    }

    /// Starts it or keeps it running. `until` is when the node's lease runs out.
    pub fn run(&mut self, shared: &Arc<NodeShared>, index: usize, until: Time, may_decline: bool) {
        let now = shared.now();
        match &self.runner {
            Some(runner) => {
                runner.partition().lease.renew(until);
                match runner.stage() {
                    Stage::Serving => self.failures = None,
                    Stage::Stopping => runner.stop(),
                    _ => {}
                }
            }
            None if now < until
                && self.failures.as_ref().is_none_or(|one| now >= one.last_at + RETRY_PAUSE) =>
            {
                self.runner = Some(PartitionRunner::start(shared, index, until, may_decline));
            }
            None => {}
        }
    }

    /// Stops it in an orderly way, for which it still needs the lease.
    pub fn hand_over(&self, until: Time) {
        if let Some(runner) = &self.runner {
            runner.partition().lease.renew(until);
            runner.stop();
        }
    }

    /// For a partition that is not this node's. Nothing more is acknowledged.
    pub fn abandon(&mut self) {
        self.failures = None;
        if let Some(runner) = &self.runner {
            runner.partition().lease.end();
            runner.stop();
        }
    }
}
