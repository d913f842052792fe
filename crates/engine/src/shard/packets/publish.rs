//! Taking a PUBLISH from a client, and acknowledging it.

use std::sync::Arc;

use weirmq_codec::{PacketType, Property, Publish, QoS, ReasonCode, Version, topic};

use super::{InputMode, PacketHandler};
use crate::connection::PublishAck;
use crate::routing::Routes;
use crate::session::Readiness;
use crate::shard::{PublishBlocked, Sender, WaitPolicy};
use crate::types::{DisconnectReason, Envelope, MessageCow, MessageRef, Quota, Refusal};

pub(super) enum PublishOutcome {
    /// It has been routed or refused.
    Handled,
    /// It must wait for another worker, the store, or its turn under a rate. Nothing has changed.
    Paused,
    /// The search for its recipients needs another call. Nothing else has changed.
    Searching,
}

impl PacketHandler<'_> {
    #[inline]
    pub(super) fn handle_publish(
        &mut self,
        publish: &Publish,
        routes: &Routes,
    ) -> Result<PublishOutcome, DisconnectReason> {
        let Publish { qos, retain, topic, packet_id, properties, payload, .. } = *publish;
        let message = MessageRef { envelope: Envelope::new(qos, retain), topic, properties, payload };
        if properties.is_empty() {
            self.accept(packet_id, message, routes)
        } else {
            self.accept_with_properties(packet_id, message, routes)
        }
    }

    /// Applies and removes the properties that are not forwarded to subscribers.
    #[inline(never)]
    fn accept_with_properties(
        &mut self,
        packet_id: u16,
        mut message: MessageRef,
        routes: &Routes,
    ) -> Result<PublishOutcome, DisconnectReason> {
        let properties_len = message.properties.as_bytes().len();
        self.cx.budget.consume(properties_len * 8);
        message.properties.check_characters()?;
        let mut forwarded = self.router.take_scratch_properties();
        let mut aliased_topic = None;
        for (property, one) in message.properties.split() {
            let number = || one.number(property).unwrap_or(0);
            match property {
                Property::MessageExpiry => message.envelope.expires = self.cx.now.plus_seconds(number()),
                Property::TopicAlias => {
                    let limit = self.cx.plan.topic_alias_maximum;
                    aliased_topic = Some(self.client.connection().input.resolve_alias(
                        number() as u16,
                        message.topic,
                        limit,
                    )?);
                }
                Property::SubscriptionId => {
                    return Err(DisconnectReason::Protocol(
                        "a client's PUBLISH may not hold a Subscription Identifier",
                    ));
                }
                _ => forwarded.append(one),
            }
        }
        let topic = aliased_topic.as_deref().unwrap_or(message.topic);
        let outcome = self.accept(
            packet_id,
            MessageRef { topic, properties: forwarded.properties(), ..message },
            routes,
        );
        // The scratch space is kept, unless a rare large packet has inflated it.
        if properties_len <= 4096 {
            self.router.return_scratch_properties(forwarded);
        }
        outcome
    }

    /// The steps are flow control, QoS 2 duplicates, authorization, the search, routing, and the acknowledgement.
    #[inline(always)]
    fn accept(
        &mut self,
        packet_id: u16,
        message: MessageRef,
        routes: &Routes,
    ) -> Result<PublishOutcome, DisconnectReason> {
        let Envelope { qos, retain, .. } = message.envelope;
        // A publish that has to wait for anything else gives up its search, as that holds up changes of routes.
        let mut search = self.client.connection().input.take_search();
        if self.check_flow(&message.envelope, packet_id)? == Readiness::Wait {
            return Ok(PublishOutcome::Paused);
        }

        let mut session = self.client.session();
        let kind = if qos == QoS::ExactlyOnce { PacketType::PubRec } else { PacketType::PubAck };
        // The logged packet id is what keeps a persistent session's repeat after a crash from being delivered again.
        let logs_packet_id = qos == QoS::ExactlyOnce && session.is_persistent();
        let mut ack =
            PublishAck { kind, packet_id, outcome: Ok(ReasonCode::SUCCESS), awaits_sync: logs_packet_id };
        if qos == QoS::ExactlyOnce {
            if session.has_received(packet_id) {
                session.connection().writer.acknowledge(ack, self.cx)?;
                return Ok(PublishOutcome::Handled);
            }
            let limit = self.cx.plan.receive_maximum;
            if session.received_count() >= limit.into() && session.connection().version() == Version::V5 {
                return Err(DisconnectReason::ReceiveMaximumExceeded(limit));
            }
        }

        if topic::is_reserved(message.topic) {
            return self.handle_reserved_topic(&message, ack);
        }
        if !session.may_publish(&message, &mut self.cx.budget) {
            return self.refuse(&message, ack, &Refusal::PublishNotAuthorized);
        }

        let publisher = session.handle().id;
        while !self.router.find_recipients(&message, publisher, routes, &mut search, self.cx).is_done() {
            if self.mode == InputMode::Normal {
                self.client.connection().input.suspend_search(search);
                self.client.session().wait_until(self.cx.now, self.cx);
                return Ok(PublishOutcome::Searching);
            }
            self.check_closing_work()?;
        }

        let recipients = self.router.recipients();
        let needs_log = recipients.logged_count(&message.envelope) > 0
            || logs_packet_id
            || retain
            || !recipients.connectors().is_empty();
        if !needs_log && !self.cx.plan.is_strict() && !self.cx.accounting.is_traced() {
            self.router.route(&MessageCow::borrowed(message), self.client.queues(), self.cx);
        } else if let Err(blocked) = self.distribute(message, logs_packet_id.then_some(packet_id), needs_log)
        {
            return self.handle_blocked(blocked, &message, ack);
        }

        let recipients = self.router.recipients();
        if recipients.includes_publisher() | recipients.is_hidden_by_no_local() {
            self.client.session().record_own_message(message.topic, recipients, self.cx);
        }
        if qos.needs_ack() {
            let mut session = self.client.session();
            if qos == QoS::ExactlyOnce {
                session.add_received(packet_id);
            }
            // A message that must survive a crash is acknowledged only once it is durable.
            ack.awaits_sync |= retain || recipients.need_durable(&message.envelope);
            if !recipients.has_matches() {
                ack.outcome = Ok(ReasonCode::NO_MATCHING_SUBSCRIBERS);
            }
            session.connection().writer.acknowledge(ack, self.cx)?;
        }
        Ok(PublishOutcome::Handled)
    }

    /// Applies the plan's features and rates, the server's Receive Maximum, and back pressure from other workers.
    #[inline(always)]
    fn check_flow(&mut self, envelope: &Envelope, packet_id: u16) -> Result<Readiness, DisconnectReason> {
        let cx = &mut *self.cx;
        if cx.plan.is_strict() {
            cx.plan.check_features(envelope)?;
            if self.mode == InputMode::Closing {
                self.client.session().count_without_waiting(cx)?;
            } else if self.client.session().check_rates(cx) == Readiness::Wait {
                return Ok(Readiness::Wait);
            }
        }
        let is_window_full = envelope.qos.needs_ack()
            && self.client.session().check_receive_maximum(envelope.qos, packet_id, cx)? == Readiness::Wait;
        if self.mode == InputMode::Closing || !(is_window_full || cx.outbox.is_congested()) {
            return Ok(Readiness::Now);
        }
        // A full window resumes by itself, with the sync that releases its acknowledgements.
        if !is_window_full {
            self.paused.wait_for_workers(self.client.id());
        }
        self.client.session().wait_until(cx.now, cx);
        Ok(Readiness::Wait)
    }

    /// The longer path, for a message that needs the log, counts against a quota or is being traced.
    #[inline(never)]
    fn distribute(
        &mut self,
        message: MessageRef,
        logged_packet_id: Option<u16>,
        needs_log: bool,
    ) -> Result<(), PublishBlocked> {
        let may_wait = self.mode == InputMode::Normal;
        if may_wait && needs_log && self.cx.journal.is_behind() {
            return Err(PublishBlocked::StoreBehind);
        }
        let mut session = self.client.session();
        let has_waited_for_sizes = session.connection().input.take_has_waited_for_sizes();
        let wait = if !may_wait {
            WaitPolicy::Never
        } else if has_waited_for_sizes {
            WaitPolicy::NotForSizes
        } else {
            WaitPolicy::Any
        };
        self.router.quota_check(&message, wait, self.cx).check_new_message()?;
        if logged_packet_id.is_some() {
            session.check_room_for_received(self.cx)?;
        }
        let exchange = logged_packet_id.map(|packet_id| (session.handle().id, packet_id));
        let sender = Sender { client_id: Arc::clone(session.client_id()), trace_prefix: "", exchange, wait };
        self.router.distribute(message, sender, self.client.queues(), self.cx)
    }

    /// A bridge's report of its state reaches nobody either. But it is no mistake, so it is not refused.
    #[cold]
    fn handle_reserved_topic(
        &mut self,
        message: &MessageRef,
        ack: PublishAck,
    ) -> Result<PublishOutcome, DisconnectReason> {
        if !topic::is_bridge_state(message.topic) {
            return self.refuse(message, ack, &Refusal::ReservedTopic);
        }
        let mut session = self.client.session();
        if message.envelope.qos == QoS::ExactlyOnce {
            session.add_received(ack.packet_id);
        }
        if message.envelope.qos.needs_ack() {
            let ack = PublishAck { outcome: Ok(ReasonCode::NO_MATCHING_SUBSCRIBERS), ..ack };
            session.connection().writer.acknowledge(ack, self.cx)?;
        }
        Ok(PublishOutcome::Handled)
    }

    /// Pauses or refuses a publish that has gone to no one.
    #[cold]
    fn handle_blocked(
        &mut self,
        blocked: PublishBlocked,
        message: &MessageRef,
        ack: PublishAck,
    ) -> Result<PublishOutcome, DisconnectReason> {
        let mut retry_at = self.cx.now;
        match blocked {
            PublishBlocked::StoreBehind => self.paused.wait_for_store(self.client.id()),
            PublishBlocked::SizesUnknown => self.paused.wait_for_sizes(self.client.id()),
            PublishBlocked::LengthUnknown => retry_at = retry_at.next_millisecond(),
            PublishBlocked::Refused(quota, refusal) => {
                return self.refuse_over_quota(message, ack, quota, &refusal);
            }
        }
        self.client.session().wait_until(retry_at, self.cx);
        Ok(PublishOutcome::Paused)
    }

    fn refuse_over_quota(
        &mut self,
        message: &MessageRef,
        ack: PublishAck,
        quota: Quota,
        refusal: &Refusal,
    ) -> Result<PublishOutcome, DisconnectReason> {
        let mut session = self.client.session();
        if !message.envelope.qos.needs_ack() || session.connection().version() == Version::V5 {
            return self.refuse(message, ack, refusal);
        }
        // Before MQTT 5.0 an acknowledgement would look like success, so the connection ends instead. The reason
        // for that does not name the queue.
        if let Refusal::QueueFull { .. } = refusal {
            session.record_refused_publish(message.topic, refusal, self.cx);
        }
        self.cx.broker.count_refused_publish(refusal);
        Err(quota.into())
    }

    #[cold]
    fn refuse(
        &mut self,
        message: &MessageRef,
        ack: PublishAck,
        refusal: &Refusal,
    ) -> Result<PublishOutcome, DisconnectReason> {
        self.cx.broker.count_refused_publish(refusal);
        let mut session = self.client.session();
        session.record_refused_publish(message.topic, refusal, self.cx);
        if message.envelope.qos.needs_ack() {
            let ack = PublishAck { outcome: Err(refusal), awaits_sync: false, ..ack };
            session.connection().writer.acknowledge(ack, self.cx)?;
        }
        Ok(PublishOutcome::Handled)
    }
}
