//! Events of channels and pipes, which have no descriptor to poll. They come from the threads of links and connectors.

use std::sync::Arc;
use std::task::{Wake, Waker};

use parking_lot::Mutex;
use weirmq_engine::Token;

use super::handle::Command;
use super::pool::WorkerPool;

/// One worker's connections whose channels should be polled.
pub(super) struct ReadyChannels {
    tokens: Mutex<Vec<Token>>,
    pool: WorkerPool,
    worker: usize,
}

struct ChannelWaker {
    ready: Arc<ReadyChannels>,
    token: Token,
}

impl ReadyChannels {
    pub fn new(pool: WorkerPool, worker: usize) -> Arc<Self> {
        Arc::new(Self { tokens: Mutex::default(), pool, worker })
    }

    pub fn waker_for(self: &Arc<Self>, token: Token) -> Waker {
        Arc::new(ChannelWaker { ready: Arc::clone(self), token }).into()
    }

    pub fn take(&self) -> Vec<Token> {
        std::mem::take(&mut self.tokens.lock())
    }
}

impl Wake for ChannelWaker {
    /// Only the first of a batch costs a system call.
    fn wake(self: Arc<Self>) {
        let mut tokens = self.ready.tokens.lock();
        let is_first = tokens.is_empty();
        tokens.push(self.token);
        drop(tokens);
        if is_first {
            self.ready.pool.send(self.ready.worker, Command::PollChannels);
        }
    }
}
