//! One broker of the simulated server.

use std::sync::Arc;

use weirmq_engine::{Broker, Policy, Shard};

/// The work budget of one call.
const BUDGET: usize = 4096;
/// A call may overrun its budget to finish a step. One that does more work than this counts as long.
const LONG_CALL: usize = 4 * BUDGET;

pub(super) struct Tenant {
    pub broker: Arc<Broker>,
    /// Kept across restarts, as the metadata store does in the real server.
    pub policy: Policy,
    /// By worker. There are none while the server is stopped.
    pub shards: Vec<Shard>,
    pub work: Work,
}

/// How much of the work budget the calls into a broker's shards have used.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub max_per_call: usize,
    pub long_calls: usize,
    pub connections: usize,
}

impl Tenant {
    pub fn record_call(&mut self, worker: usize) {
        let done = self.shards[worker].work_done();
        self.work.max_per_call = self.work.max_per_call.max(done);
        self.work.long_calls += usize::from(done > LONG_CALL);
    }
}

impl Work {
    /// Only a call that acts on the last input of a connection may be long, and that is bounded too.
    pub fn is_bounded(&self) -> bool {
        self.long_calls <= self.connections && self.max_per_call <= LONG_CALL + 128 * BUDGET
    }
}
