//! One broker of the simulated server.

use std::sync::Arc;

use weirmq_engine::{Broker, Policy, Shard};

/// The work budget of one call.
const BUDGET: usize = 4096;
/// A call finishes the step that it is in, but no step takes it past this.
const LONG_CALL: usize = 4 * BUDGET;

pub(super) struct Tenant {
    pub broker: Arc<Broker>,
    /// It lasts through restarts, as the metadata store would make it.
    pub policy: Policy,
    /// By worker. There are none while the server is stopped.
    pub shards: Vec<Shard>,
    pub work: Work,
}

/// What calls into a broker's shards have done.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub most_per_call: usize,
    pub long_calls: usize,
    pub connections: usize,
}

impl Tenant {
    pub fn note_call(&mut self, worker: usize) {
        let done = self.shards[worker].work_done();
        self.work.most_per_call = self.work.most_per_call.max(done);
        self.work.long_calls += usize::from(done > LONG_CALL);
    }
}

impl Work {
    /// Only a call that acts on the last input of a connection may be long, and that is bounded too.
    pub fn is_bounded(&self) -> bool {
        self.long_calls <= self.connections && self.most_per_call <= LONG_CALL + 128 * BUDGET
    }
}
