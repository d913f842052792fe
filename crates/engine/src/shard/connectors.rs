//! Keeping connectors' sessions in step with the policy, and what a connector may do besides taking its messages.

use std::sync::Arc;
use std::task::Poll;

use weirmq_codec::topic::Filter;
use weirmq_codec::{RetainHandling, SubscriptionOptions};

use super::admin::refusal_for;
use super::{Admin, Publication, Sender, Shard, WaitPolicy};
use crate::policy::{ConnectorSession, Principal};
use crate::routing::{Grant, TopicSearch};
use crate::types::{CredentialId, DenyReason, QueueId, Refusal};

impl Shard {
    /// Makes or changes the sessions of the connectors that belong on this worker. The review ends those of
    /// deleted ones.
    pub(super) fn update_connectors(&mut self) {
        let wanted = Arc::clone(&self.cx.broker.policy.read().connectors);
        if self.connectors.replace(Arc::clone(&wanted)).is_some_and(|old| Arc::ptr_eq(&old, &wanted)) {
            return;
        }
        for (&id, session) in wanted.iter() {
            if self.cx.broker.worker_of(&session.client_id) == usize::from(self.cx.worker) {
                let slot = self.connector_session(id, &session.client_id);
                self.update_subscriptions(slot, session);
            }
        }
    }

    fn connector_session(&mut self, id: CredentialId, client_id: &str) -> u32 {
        if let Some(slot) = self.queues.sessions.find(client_id) {
            if self.queues.sessions[slot].principal().id() == id {
                return slot;
            }
            // It is left from a deleted connector with the same name.
            if let Some(connection) = self.queues.sessions.find_connection(client_id) {
                self.close(connection, DenyReason::ConnectorDeleted.into());
            }
            if let Some(slot) = self.queues.sessions.find(client_id) {
                self.end_session(slot);
            }
        }
        // Its counts start from nothing.
        self.archive.take(client_id);
        let slot =
            self.queues.sessions.insert(self.cx.broker.partition().new_queue_id(), client_id, None, &self.cx);
        self.cx.broker.connection_counts.lock().add_session();
        self.queues.sessions[slot].recover_header(Principal::Connector(id), u32::MAX, None, &mut self.cx);
        self.queues.sessions[slot].update_charge();
        slot
    }

    /// New filters come first, so that no message falls between an old one and a new one that both match it.
    fn update_subscriptions(&mut self, slot: u32, wanted: &ConnectorSession) {
        let is_unwanted = |text: &&str| wanted.filters.iter().all(|(filter, _)| filter != text);
        let present = self.queues.sessions[slot].subscriptions().iter().map(|(text, _)| text);
        let unwanted = Vec::from_iter(present.filter(is_unwanted).map(String::from));
        let retain_handling =
            if wanted.gets_retained { RetainHandling::IfNew } else { RetainHandling::Never };
        let mut subscriber = self.queues.subscriber(slot, &mut self.cx);
        for (text, qos) in &wanted.filters {
            let options =
                SubscriptionOptions { qos: *qos, no_local: true, retain_as_published: true, retain_handling };
            subscriber.subscribe(
                text,
                Filter::from_pattern(text),
                Grant { options, id: wanted.queued_qos0 as u32 },
            );
        }
        for text in unwanted {
            subscriber.unsubscribe(&text);
        }
        self.queues.sessions[slot].resume_sending(&mut self.cx);
    }
}

/// Each method must be called on the shard that has the connector's session. That never gets its own message.
impl Admin<'_> {
    /// Like [`Self::publish`], for a message that a bridge has brought in. It is also pending once the work budget
    /// is spent, and while other workers are behind.
    pub fn publish_for_connector(
        &mut self,
        client_id: &Arc<str>,
        publication: &Publication,
        search: &mut TopicSearch,
    ) -> Poll<Result<usize, Refusal>> {
        if self.shard.cx.budget.is_exhausted() || self.shard.cx.outbox.is_congested() {
            return Poll::Pending;
        }
        self.shard.cx.budget.consume(256);
        self.publish_from(Arc::clone(client_id), self.queue_of(client_id), publication, search)
    }

    /// Like [`Self::publish`], under `$events`. Only a recipient's lack of room refuses it.
    pub fn publish_event(
        &mut self,
        client_id: &Arc<str>,
        publication: &Publication,
        search: &mut TopicSearch,
    ) -> Poll<Result<usize, Refusal>> {
        let publisher = self.queue_of(client_id);
        let Shard { router, queues, cx, .. } = self.shard;
        let message = publication.message(cx.now);
        let broker = Arc::clone(&cx.broker);
        let routes = broker.routes.read();
        if !router.find_recipients(&message, publisher, &routes, search, cx).is_done() {
            return Poll::Pending;
        }
        let client_id = Arc::clone(client_id);
        let sender =
            Sender { client_id, trace_prefix: "an event, ", exchange: None, wait: WaitPolicy::Never };
        router.distribute(message, sender, queues, cx).map_err(refusal_for)?;
        Poll::Ready(Ok(router.recipients().count()))
    }

    fn queue_of(&self, client_id: &str) -> QueueId {
        let sessions = &self.shard.queues.sessions;
        sessions.find(client_id).map_or(QueueId::NONE, |slot| sessions[slot].handle().id)
    }
}
