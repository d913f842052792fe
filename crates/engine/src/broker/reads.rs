//! Reading a broker's messages back from the store: for its shards, and retained ones for its operator.

use std::cmp::Reverse;
use std::sync::Arc;

use parking_lot::Mutex;
use weirmq_codec::topic::Filter;

use super::Broker;
use crate::journal::{ReadKind, ReadResponse, Requester, WantedRetained};
use crate::mail::ShardMessage;
use crate::routing::{Cursor, CursorStep, RetainedEntry};
use crate::types::{BrokerId, Gauge, QueueHandle, RetainedMessage};

impl Broker {
    fn cached_retained_bytes(&self) -> usize {
        self.retained.read().cached_bytes()
    }

    /// The retained messages that match, in the order of their topics, from `first` on.
    pub fn retained<'a>(
        &'a self,
        filter: Filter<'a>,
        first: &[u8],
    ) -> impl Iterator<Item = RetainedEntry> + 'a {
        let mut cursor = Cursor::at(first);
        // It is locked for one step at a time, so a long search holds up no publisher.
        std::iter::from_fn(move || {
            loop {
                match self.retained.read().step(filter, &mut cursor) {
                    CursorStep::Match(found) => {
                        cursor.move_past(&found.topic);
                        return Some(found.clone());
                    }
                    CursorStep::Miss => {}
                    CursorStep::End => return None,
                }
            }
        })
    }

    /// Calls `answer` with the messages that these entries' topics have, in the order of those topics. That may be
    /// later and on another thread, or never if the store has stopped.
    pub fn read_retained(
        self: &Arc<Self>,
        entries: Vec<RetainedEntry>,
        answer: impl FnOnce(Vec<RetainedMessage>) + Send + 'static,
    ) {
        let wanted =
            entries.into_iter().map(|entry| WantedRetained { topic: entry.topic, version: entry.version });
        let wanted = Vec::from_iter(wanted);
        // What is cached can be read even while the disk is full or slow.
        if let Some(cached) = wanted.iter().map(|wanted| self.cached_retained(wanted)).collect() {
            return answer(cached);
        }
        let reader = Callback { broker: Arc::clone(self), answer: Mutex::new(Some(answer)) };
        self.partition.journal.request(ReadKind::retained(wanted, &self.gauge), Arc::new(reader));
    }
}

/// While the server is short of memory, empties the retained caches of these brokers, the largest first. A cache
/// that is in use shrinks by itself, but that of an idle broker would not.
pub fn free_retained_caches(brokers: impl IntoIterator<Item = Arc<Broker>>) {
    let sizes = brokers.into_iter().map(|broker| (broker.cached_retained_bytes(), broker));
    let mut sizes: Vec<_> = sizes.filter(|(bytes, _)| *bytes > 0).collect();
    sizes.sort_unstable_by_key(|(bytes, _)| Reverse(*bytes));
    for (_, broker) in sizes.iter().take_while(|(_, broker)| broker.partition.memory.is_tight()) {
        let cache = broker.retained.write().take_cache();
        drop(cache);
    }
}

impl Requester for Broker {
    fn broker_id(&self) -> BrokerId {
        self.id
    }

    fn memory_gauge(&self) -> &Arc<Gauge> {
        &self.gauge
    }

    fn cached_retained(&self, wanted: &WantedRetained) -> Option<RetainedMessage> {
        self.retained.read().cached_version(&wanted.topic, wanted.version)
    }

    fn cache_retained(&self, read: &[RetainedMessage]) {
        let mut retained = self.retained.write();
        read.iter().for_each(|message| retained.add_to_cache(message));
    }

    fn receive(&self, queue: QueueHandle, response: ReadResponse) {
        self.mailboxes.deliver(queue.worker, [ShardMessage::ReadResponse(queue, Box::new(response))]);
    }
}

struct Callback<F> {
    broker: Arc<Broker>,
    answer: Mutex<Option<F>>,
}

impl<F: FnOnce(Vec<RetainedMessage>) + Send> Requester for Callback<F> {
    fn broker_id(&self) -> BrokerId {
        self.broker.id
    }

    fn memory_gauge(&self) -> &Arc<Gauge> {
        &self.broker.gauge
    }

    fn cached_retained(&self, wanted: &WantedRetained) -> Option<RetainedMessage> {
        self.broker.cached_retained(wanted)
    }

    /// Browsing does not push out what subscribers have read.
    fn cache_retained(&self, _: &[RetainedMessage]) {}

    fn receive(&self, _: QueueHandle, response: ReadResponse) {
        if let (ReadResponse::Retained { mut found, .. }, Some(answer)) =
            (response, self.answer.lock().take())
        {
            found.sort_by(|a, b| a.message.view().topic.cmp(b.message.view().topic));
            answer(found);
        }
    }
}
