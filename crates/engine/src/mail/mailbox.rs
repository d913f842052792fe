//! Where messages wait for a shard on another thread.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::ShardMessage;
use crate::types::{BrokerId, ShardWaker};

/// An empty list of messages keeps room for this many.
pub(super) const KEPT_CAPACITY: usize = 2048;

/// A broker's mailboxes, one for each worker.
pub(crate) struct Mailboxes {
    broker: BrokerId,
    waker: ShardWaker,
    by_worker: Box<[Mailbox]>,
}

#[derive(Default)]
struct Mailbox {
    messages: Mutex<VecDeque<ShardMessage>>,
    /// Lets the owner look for messages without taking the lock.
    has_messages: AtomicBool,
}

impl Mailboxes {
    pub fn new(broker: BrokerId, workers: usize, waker: ShardWaker) -> Self {
        Self { broker, waker, by_worker: (0..workers).map(|_| Mailbox::default()).collect() }
    }

    /// Adds messages, and wakes the worker unless it has been woken for earlier ones.
    pub fn deliver(&self, worker: u8, new: impl IntoIterator<Item = ShardMessage>) {
        let mailbox = &self.by_worker[usize::from(worker)];
        let mut messages = mailbox.messages.lock();
        messages.extend(new);
        let had_messages = mailbox.has_messages.swap(true, Ordering::Release);
        drop(messages);
        if !had_messages {
            self.waker.wake(worker.into(), self.broker);
        }
    }

    /// Moves a worker's messages to the end of `inbox`.
    #[inline]
    pub(super) fn collect(&self, worker: u8, inbox: &mut VecDeque<ShardMessage>) {
        let mailbox = &self.by_worker[usize::from(worker)];
        if mailbox.has_messages.load(Ordering::Acquire) {
            let mut messages = mailbox.messages.lock();
            mailbox.has_messages.store(false, Ordering::Relaxed);
            inbox.append(&mut messages);
            messages.shrink_to(KEPT_CAPACITY);
        }
    }
}
