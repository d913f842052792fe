//! Working on a broker's shards from a handler. The work takes its turn like a client's.

use std::sync::Arc;
use std::task::Poll;

use tokio::sync::oneshot;
use weirmq_engine::{Broker, Progress, Shard, Time};
use weirmq_net::WorkerPool;

use crate::http::problem::{Answer, Problem};

pub struct Shards {
    pub remote: WorkerPool,
    pub broker: Arc<Broker>,
}

/// For a step of [`Shards::until`].
pub fn ready<T>(poll: Poll<T>) -> Option<T> {
    match poll {
        Poll::Ready(value) => Some(value),
        Poll::Pending => None,
    }
}

impl Shards {
    pub fn workers(&self) -> std::ops::Range<usize> {
        0..self.remote.workers()
    }

    /// Calls `step` on one shard until it gives something.
    pub async fn until<T: Send + 'static>(
        &self,
        worker: usize,
        mut step: impl FnMut(&mut Shard, Time) -> Option<T> + Send + 'static,
    ) -> Answer<T> {
        let (sender, outcome) = oneshot::channel();
        let mut sender = Some(sender);
        let order = move |shard: &mut Shard, now| {
            step(shard, now).map(|value| sender.take().map(|to| to.send(value))).is_some()
        };
        self.remote.submit(worker, &self.broker, Box::new(order));
        outcome.await.map_err(|_| Problem::stopping())
    }

    pub async fn ask<T: Send + 'static>(
        &self,
        worker: usize,
        question: impl FnOnce(&mut Shard, Time) -> T + Send + 'static,
    ) -> Answer<T> {
        let mut question = Some(question);
        self.until(worker, move |shard, now| question.take().map(|question| question(shard, now))).await
    }

    /// Takes `state` through each shard in turn. `step` gets a slot to count with, and says when it is done.
    pub async fn scan<S: Send + 'static>(
        &self,
        mut state: S,
        step: impl Fn(&mut Shard, &mut u32, &mut S, Time) -> Progress + Clone + Send + 'static,
    ) -> Answer<S> {
        for worker in self.workers() {
            let (step, mut next, mut carried) = (step.clone(), 0, Some(state));
            state = self
                .until(worker, move |shard, now| {
                    carried.take_if(|state| step(shard, &mut next, state, now).is_done())
                })
                .await?;
        }
        Ok(state)
    }

    /// Waits until all that this shard has logged is durable.
    pub async fn synced(&self, worker: usize) -> Answer<()> {
        let (sender, synced) = oneshot::channel();
        self.ask(worker, |shard, now| shard.admin(now).after_sync(|| _ = sender.send(()))).await?;
        synced.await.map_err(|_| Problem::stopping())
    }

    /// Waits until the broker's present policy has reached every session on this node.
    pub async fn reviewed(&self) {
        // Shards that have stopped here have no sessions.
        let _ = self.scan((), |shard, _, (), _| Progress::done_if(shard.is_reviewed())).await;
    }
}
