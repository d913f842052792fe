//! Taking a message from a client and routing it.

use std::mem::take;
use std::sync::Arc;

use weirmq_codec::{PacketType, Property, Publish, QoS, ReasonCode, Value, Version, topic};

use super::{Queues, Shard};
use crate::broker::QueueId;
use crate::context::{Context, FUEL};
use crate::message::{Draft, Envelope, MessageRef};
use crate::routes::{Recipient, Routes};
use crate::time::Owner;
use crate::{Cause, DropReason, Refusal, Time};

/// A wider fan-out is left as a letter, so that it can be spread over several calls.
const DIRECT_RECIPIENTS: usize = FUEL as usize / 2;

impl Shard {
    #[inline]
    pub(super) fn handle_publish(
        &mut self,
        slot: u32,
        publish: &Publish,
        routes: &Routes,
    ) -> Result<(), Cause> {
        let message = MessageRef {
            envelope: Envelope { qos: publish.qos, retain: publish.retain, expires: Time::NEVER },
            topic: publish.topic,
            properties: publish.properties,
            payload: publish.payload,
        };
        if publish.properties.is_empty() {
            self.accept(slot, publish.packet_id, message, routes)
        } else {
            self.accept_with_properties(slot, publish.packet_id, message, routes)
        }
    }

    /// Takes out the properties that are between the publisher and the server.
    fn accept_with_properties(
        &mut self,
        slot: u32,
        packet_id: u16,
        mut message: MessageRef,
        routes: &Routes,
    ) -> Result<(), Cause> {
        let (mut forwarded, mut aliased) = (take(&mut self.forwarded), None);
        forwarded.clear();
        self.cx.spend(message.properties.as_bytes().len() * 8);
        for (property, value) in message.properties.iter() {
            match (property, value) {
                (Property::MessageExpiry, Value::Number(seconds)) => {
                    message.envelope.expires = self.cx.now.plus_seconds(seconds);
                }
                (Property::TopicAlias, Value::Number(alias)) => {
                    let limit = self.cx.plan.topic_alias_maximum;
                    aliased =
                        Some(self.queues[slot].link().resolve_alias(alias as u16, message.topic, limit)?);
                }
                (Property::SubscriptionId, _) => {
                    return Err(Cause::Protocol("a client's PUBLISH may not hold a Subscription Identifier"));
                }
                _ => _ = forwarded.push(property, value),
            }
        }
        let topic = aliased.as_deref().unwrap_or(message.topic);
        let outcome = self.accept(
            slot,
            packet_id,
            MessageRef { topic, properties: forwarded.properties(), ..message },
            routes,
        );
        // Keep the scratch space, unless a rare large packet has inflated it.
        if message.properties.as_bytes().len() <= 4096 {
            self.forwarded = forwarded;
        }
        outcome
    }

    #[inline]
    fn accept(
        &mut self,
        slot: u32,
        packet_id: u16,
        message: MessageRef,
        routes: &Routes,
    ) -> Result<(), Cause> {
        let (qos, session) = (message.envelope.qos, &mut self.queues[slot]);
        let answer = if qos == QoS::ExactlyOnce { PacketType::PubRec } else { PacketType::PubAck };
        if qos == QoS::ExactlyOnce {
            if session.received.contains(&packet_id) {
                return session.link().acknowledge(answer, packet_id, ReasonCode::SUCCESS, &mut self.cx);
            }
            let limit = self.cx.plan.receive_maximum;
            if session.received.len() >= limit.into() && session.link().dialect.version == Version::V5 {
                return Err(Cause::ReceiveMaximumExceeded(limit));
            }
        }
        if topic::is_reserved(message.topic) {
            return match qos {
                QoS::AtMostOnce => Ok(()),
                _ => session.link().decline(answer, packet_id, &Refusal::reserved_topic(), &mut self.cx),
            };
        }
        if qos == QoS::ExactlyOnce {
            session.received.insert(packet_id);
        }
        let (draft, publisher) = (Draft::new(message), session.address.id);
        if message.envelope.retain {
            let client_id = Arc::clone(&session.client_id);
            self.retain(&draft, client_id);
        }
        let matched = self.route(&draft, publisher, routes);
        if !qos.is_acknowledged() {
            return Ok(());
        }
        let code = if matched { ReasonCode::SUCCESS } else { ReasonCode::NO_MATCHING_SUBSCRIBERS };
        self.queues[slot].link().acknowledge(answer, packet_id, code, &mut self.cx)
    }

    pub(super) fn handle_pubrel(&mut self, slot: u32, packet_id: u16) -> Result<(), Cause> {
        let session = &mut self.queues[slot];
        if session.received.remove(&packet_id) {
            return session.link().acknowledge(
                PacketType::PubComp,
                packet_id,
                ReasonCode::SUCCESS,
                &mut self.cx,
            );
        }
        let unknown = Refusal::new(ReasonCode::PACKET_ID_NOT_FOUND, "no QoS 2 publish with this id is open");
        session.link().decline(PacketType::PubComp, packet_id, &unknown, &mut self.cx)
    }

    /// Stores or clears a retained message. The caller holds the routes, so each subscription gets
    /// the message either live or from its replay.
    pub(super) fn retain(&mut self, draft: &Draft, publisher: Arc<str>) {
        self.cx.spend(1024 + draft.view.size());
        if draft.view.payload.is_empty() {
            return self.cx.broker.retained.write().remove(draft.view.topic);
        }
        self.cx.broker.retained.write().set(draft.owned().clone(), publisher);
        let expired = Time(draft.view.envelope.expires.0.saturating_add(1));
        self.cx.timers.ring_by(&mut self.retained_alarm, Owner::Retained, expired);
    }

    /// Sends a copy toward each matching session and group, and says whether there was any.
    #[inline]
    pub(super) fn route(&mut self, draft: &Draft, publisher: QueueId, routes: &Routes) -> bool {
        let Self { matcher, queues, cx, .. } = self;
        if matcher.resolve(routes, draft.view.topic, publisher) {
            cx.spend(256 + matcher.recipients.len() * 16);
        }
        if matcher.hidden_by_no_local {
            cx.ledger.routed += 1;
            cx.ledger.count_dropped(DropReason::NoLocal, 1);
        }
        let later =
            matcher.recipients.len() > DIRECT_RECIPIENTS || cx.post.has_own_batches() || !cx.has_fuel();
        if later || matcher.workers & !(1 << cx.worker) != 0 {
            cx.spend(draft.view.size());
            cx.post.send_copies(draft, matcher, later);
        }
        if !later {
            for recipient in &matcher.recipients {
                if recipient.to.worker == cx.worker {
                    queues.deliver(draft, recipient, cx);
                }
            }
        }
        matcher.hidden_by_no_local || !matcher.recipients.is_empty()
    }
}

impl Queues {
    /// Gives a copy to a session or group on this worker.
    #[inline]
    pub(super) fn deliver(&mut self, draft: &Draft, recipient: &Recipient, cx: &mut Context) {
        let (to, terms) = (recipient.to, recipient.terms.for_message(&draft.view.envelope));
        cx.ledger.routed += 1;
        if to.is_group {
            if let Some(group) = self.group(to) {
                return group.deliver(draft, terms, cx);
            }
        } else if let Some(session) = self.session(to.slot, to.id) {
            return session.deliver(draft, terms, cx);
        }
        cx.spend(0);
        cx.ledger.count_dropped(DropReason::SessionEnded, 1);
    }
}
