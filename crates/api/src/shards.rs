//! Working on a broker's shards from a handler. The work takes its turn like a client's.

use std::sync::Arc;
use std::task::Poll;

use weirmq_engine::{Broker, Progress, Shard, Time};
use weirmq_net::WorkerPool;

use crate::http::problem::{ApiResult, Problem};

/// One broker's shards on this node: one on each worker.
pub struct Shards {
    pool: WorkerPool,
    broker: Arc<Broker>,
}

/// For a step of [`Shards::until`].
pub fn ready<T>(poll: Poll<T>) -> Option<T> {
    match poll {
        Poll::Ready(value) => Some(value),
        Poll::Pending => None,
    }
}

impl Shards {
    pub fn new(pool: &WorkerPool, broker: Arc<Broker>) -> Self {
        Self { pool: pool.clone(), broker }
    }

    pub fn broker(&self) -> &Arc<Broker> {
        &self.broker
    }

    /// Their indexes.
    pub fn workers(&self) -> std::ops::Range<usize> {
        0..self.pool.workers()
    }

    /// Calls `step` on one shard until it gives something.
    pub async fn until<T: Send + 'static>(
        &self,
        worker: usize,
        step: impl FnMut(&mut Shard, Time) -> Option<T> + Send + 'static,
    ) -> ApiResult<T> {
        self.pool.run_until(worker, &self.broker, step).await.ok_or_else(Problem::stopping)
    }

    /// Calls `question` once, on one shard.
    pub async fn ask<T: Send + 'static>(
        &self,
        worker: usize,
        question: impl FnOnce(&mut Shard, Time) -> T + Send + 'static,
    ) -> ApiResult<T> {
        let mut question = Some(question);
        self.until(worker, move |shard, now| question.take().map(|question| question(shard, now))).await
    }

    /// Takes `state` through each shard in turn. `step` is called until it is done with a shard, and
    /// gets a cursor that starts at 0 for each.
    pub async fn scan<S: Send + 'static>(
        &self,
        mut state: S,
        step: impl Fn(&mut Shard, &mut u32, &mut S, Time) -> Progress + Clone + Send + 'static,
    ) -> ApiResult<S> {
        for worker in self.workers() {
            let step = step.clone();
            let mut next = 0;
            let mut carried = Some(state);
            state = self
                .until(worker, move |shard, now| {
                    carried.take_if(|state| step(shard, &mut next, state, now).is_done())
                })
                .await?;
        }
        Ok(state)
    }

    /// Waits until all that this shard has logged is durable.
    pub async fn wait_for_sync(&self, worker: usize) -> ApiResult<()> {
        self.pool.wait_for_sync(worker, &self.broker).await.ok_or_else(Problem::stopping)
    }

    /// Waits until the broker's present policy has reached every session on this node.
    pub async fn wait_for_policy(&self) {
        // Shards that have stopped here have no sessions.
        let _ = self.scan((), |shard, _, (), _| Progress::done_if(shard.is_reviewed())).await;
    }
}
