//! What an operator can do to a broker while it runs.

use std::sync::Arc;
use std::task::Poll;

use weirmq_codec::topic::{self, Filter};
use weirmq_codec::{Properties, QoS};

use super::{DueKind, DueMessage, PublishBlocked, Sender, Shard, WaitPolicy};
use crate::context::Context;
use crate::journal::SyncWaiter;
use crate::observe::{TooManyWatchers, Watcher};
use crate::policy::BrokerState;
use crate::routing::{Cursor, CursorStep, Retained, TopicSearch};
use crate::types::{
    Busy, DenyReason, DisconnectReason, Envelope, MessageRef, Progress, QueueId, Refusal, Time,
};

/// From [`Shard::admin`]. It has the work budget of one call, so a method that returns [`Progress`] is called
/// on a new one until it is done.
pub struct Admin<'a> {
    pub(super) shard: &'a mut Shard,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KickOutcome {
    NoSession,
    NotConnected,
    Disconnected,
}

/// A session or a shared group, by what clients call it.
#[derive(Clone, Copy)]
pub enum QueueName<'a> {
    Client(&'a str),
    /// With its `$share/GROUP/`.
    Group(&'a str),
}

/// A message from an operator or a connector.
pub struct Publication<'a> {
    /// A valid topic name.
    pub topic: &'a str,
    pub payload: &'a [u8],
    pub qos: QoS,
    pub retain: bool,
    /// In seconds.
    pub expiry: Option<u32>,
    /// Those that are forwarded unchanged.
    pub properties: Properties<'a>,
}

impl Publication<'_> {
    pub(super) fn message(&self, now: Time) -> MessageRef<'_> {
        let Self { topic, payload, qos, retain, expiry, properties } = *self;
        let expires = expiry.map_or(Time::NEVER, |seconds| now.plus_seconds(seconds));
        let envelope = Envelope { expires, ..Envelope::new(qos, retain) };
        MessageRef { envelope, topic: topic.as_bytes(), properties, payload }
    }
}

impl<'a> Admin<'a> {
    pub(super) fn new(shard: &'a mut Shard) -> Self {
        Self { shard }
    }

    /// Calls `callback` once all that has been logged so far is durable.
    pub fn after_sync(self, callback: impl FnOnce() + Send + 'static) {
        self.shard.cx.journal.wait_for_sync(SyncWaiter::Callback(Box::new(callback)));
    }

    /// Adds a trace, until that is closed.
    pub fn watch(self, watcher: Arc<Watcher>) -> Result<(), TooManyWatchers> {
        self.shard.cx.accounting.add_watcher(watcher, self.shard.cx.now)
    }

    /// Ends a client's connection.
    pub fn kick(&mut self, client_id: &str) -> KickOutcome {
        let sessions = &self.shard.queues.sessions;
        if let Some(id) = sessions.find_connection(client_id) {
            self.shard.evict(id, DisconnectReason::Kicked);
            KickOutcome::Disconnected
        } else if sessions.find(client_id).is_some() {
            KickOutcome::NotConnected
        } else {
            KickOutcome::NoSession
        }
    }

    /// Ends a client's connection and its session. It must not be a connector's. Returns `false` if it had no session.
    pub fn delete_session(mut self, client_id: &str) -> bool {
        if let Some(slot) = self.shard.queues.sessions.find(client_id) {
            self.shard.queues.sessions[slot].mark_deleted();
        }
        let outcome = self.kick(client_id);
        if let Some(slot) = self.shard.queues.sessions.find(client_id) {
            self.shard.end_session(slot);
        }
        outcome != KickOutcome::NoSession
    }

    /// Drops what waits in a queue, if it is on this shard, and returns how many messages that is.
    /// They are gone from the log once [`ShardView::is_purging`] is false.
    pub fn purge(self, queue: QueueName) -> Option<u64> {
        let Shard { queues, cx, .. } = self.shard;
        match queue {
            QueueName::Client(client_id) => {
                let slot = queues.sessions.find(client_id)?;
                Some(queues.sessions[slot].purge(cx))
            }
            QueueName::Group(filter) => {
                let slot = queues.groups.find(filter, cx)?;
                Some(queues.groups.at_mut(slot)?.purge(cx))
            }
        }
    }

    /// Takes this shard's members out of a group, from `next_slot` on, and adds them to `count`. Those that
    /// are connected are disconnected, as MQTT has no other way to tell them.
    pub fn remove_members(self, filter: &str, next_slot: &mut u32, count: &mut u64) -> Progress {
        let shard = self.shard;
        while !shard.cx.budget.is_exhausted() && *next_slot < shard.queues.sessions.end_of_slots() {
            let slot = *next_slot;
            *next_slot += 1;
            shard.cx.budget.consume(128);
            if shard.queues.sessions.at(slot).is_some()
                && shard.queues.subscriber(slot, &mut shard.cx).unsubscribe(filter)
            {
                *count += 1;
                if let Some(connection) = shard.queues.sessions[slot].current_connection() {
                    shard.close(connection.id(), DisconnectReason::Kicked);
                }
            }
        }
        Progress::done_if(*next_slot >= shard.queues.sessions.end_of_slots())
    }

    /// Deletes the retained messages that match, from the cursor on, and adds them to `count`. Of the subscribers,
    /// only connectors are told.
    pub fn delete_retained(self, filter: Filter, cursor: &mut Cursor, count: &mut u64) -> Progress {
        let shard = self.shard;
        let has_connectors = !shard.cx.broker.policy.read().connectors.is_empty();
        let mut is_done = false;
        while !is_done && !shard.cx.budget.is_exhausted() {
            let next_match = |retained: &Retained| match retained.step(filter, cursor) {
                CursorStep::Match(found) => Some(found.topic.clone()),
                CursorStep::Miss => None,
                CursorStep::End => {
                    is_done = true;
                    None
                }
            };
            let Some(topic) = shard.router.delete_retained(next_match, &mut shard.cx) else { continue };
            *count += 1;
            if has_connectors {
                let envelope = Envelope::new(QoS::AtLeastOnce, true);
                let deletion =
                    MessageRef { envelope, topic: &topic, properties: Properties::NONE, payload: &[] };
                shard.publish_due(DueMessage {
                    message: deletion.to_message(None),
                    kind: DueKind::RetainedDeletion,
                    client_id: Arc::default(),
                    publisher: QueueId::NONE,
                });
            }
        }
        Progress::done_if(is_done)
    }

    /// Publishes within the plan's limits, and returns how many sessions and groups get a copy. While it is
    /// pending, it must be called again with the same `search`.
    pub fn publish(
        mut self,
        publication: &Publication,
        search: &mut TopicSearch,
    ) -> Poll<Result<usize, Refusal>> {
        self.publish_from(Arc::default(), QueueId::NONE, publication, search)
    }

    pub(super) fn publish_from(
        &mut self,
        client_id: Arc<str>,
        publisher: QueueId,
        publication: &Publication,
        search: &mut TopicSearch,
    ) -> Poll<Result<usize, Refusal>> {
        let Shard { router, queues, cx, .. } = self.shard;
        let message = publication.message(cx.now);
        check_publication(&message, cx)?;
        let broker = Arc::clone(&cx.broker);
        let routes = broker.routes.read();
        if !router.find_recipients(&message, publisher, &routes, search, cx).is_done() {
            return Poll::Pending;
        }
        broker.book_immediate_publish(cx.plan.messages_per_second, cx.now)?;
        router.quota_check(&message, WaitPolicy::Never, cx).check_new_message()?;
        let trace_prefix = if client_id.is_empty() { "from an operator, " } else { "from the far broker, " };
        let sender = Sender { client_id, trace_prefix, exchange: None, wait: WaitPolicy::Never };
        router.distribute(message, sender, queues, cx).map_err(refusal_for)?;
        cx.accounting.count_bytes_in(message.size());
        Poll::Ready(Ok(router.recipients().count()))
    }

    /// Why the broker would refuse this message, whoever it came from. Nothing is changed.
    /// It is called like [`Self::publish`].
    pub fn check_publish(
        self,
        publication: &Publication,
        search: &mut TopicSearch,
    ) -> Poll<Result<(), Refusal>> {
        let Shard { router, cx, .. } = self.shard;
        let message = publication.message(cx.now);
        check_publication(&message, cx)?;
        let broker = Arc::clone(&cx.broker);
        let routes = broker.routes.read();
        if !router.preview_recipients(&message, &routes, search, cx).is_done() {
            return Poll::Pending;
        }
        let quota_check = router.quota_check(&message, WaitPolicy::Never, cx);
        quota_check.check_new_message()?;
        quota_check.check_queue_bytes().map_err(refusal_for)?;
        quota_check.check_storage().map_err(refusal_for)?;
        Poll::Ready(quota_check.check_queue_lengths().map_err(refusal_for))
    }
}

/// The checks that do not depend on the recipients.
fn check_publication(message: &MessageRef, cx: &Context) -> Result<(), Refusal> {
    match cx.broker.policy.read().state {
        BrokerState::Open => {}
        BrokerState::Suspended => return Err(DenyReason::Suspended.into()),
        BrokerState::Deleted => return Err(DenyReason::Deleted.into()),
    }
    if topic::is_reserved(message.topic) {
        return Err(Refusal::ReservedTopic);
    }
    message.properties.check_characters().map_err(DisconnectReason::from)?;
    cx.plan.check_size(message.size())?;
    cx.plan.check_features(&message.envelope)?;
    if cx.journal.is_overloaded() {
        return Err(Busy::DiskBehind.into());
    }
    Ok(())
}

pub(super) fn refusal_for(blocked: PublishBlocked) -> Refusal {
    match blocked {
        PublishBlocked::Refused(_, refusal) => *refusal,
        _ => unreachable!("an operator's message never waits"),
    }
}
