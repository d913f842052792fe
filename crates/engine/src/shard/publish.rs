//! Taking a publish from a client, and answering it.

use std::mem::take;
use std::sync::Arc;

use weirmq_codec::{PacketType, Property, Publish, QoS, ReasonCode, Version, topic};

use super::Shard;
use super::capacity::{Patience, PublishBlocked};
use super::input::{FINAL_OVERDRAFT, Pace};
use super::router::Sender;
use crate::connection::Answer;
use crate::journal::Growth;
use crate::journal::state::Key;
use crate::routing::routes::Routes;
use crate::session::in_flight::SMALL_TABLE;
use crate::types::message::{Envelope, MessageCow, MessageRef};
use crate::{DisconnectReason, DropReason, HistoryEvent, Quota, Refusal, RefusedTopic, Time, TraceKind};

pub(super) enum PublishOutcome {
    /// It has been routed or refused.
    Handled,
    /// It must wait for another worker, the store, or its turn under a rate. Nothing has changed.
    Paused,
    /// The search for its recipients needs more fuel. Nothing else has changed.
    Searching,
}

impl Shard {
    #[inline]
    pub(super) fn handle_publish(
        &mut self,
        slot: u32,
        publish: &Publish,
        routes: &Routes,
        pace: Pace,
    ) -> Result<PublishOutcome, DisconnectReason> {
        let Publish { qos, retain, topic, packet_id, properties, payload, .. } = *publish;
        let message = MessageRef { envelope: Envelope::new(qos, retain), topic, properties, payload };
        if properties.is_empty() {
            self.accept(slot, packet_id, message, routes, pace)
        } else {
            self.accept_with_properties(slot, packet_id, message, routes, pace)
        }
    }

    /// Takes out the properties that are between the publisher and the server.
    fn accept_with_properties(
        &mut self,
        slot: u32,
        packet_id: u16,
        mut message: MessageRef,
        routes: &Routes,
        pace: Pace,
    ) -> Result<PublishOutcome, DisconnectReason> {
        let (mut forwarded, mut aliased) = (take(&mut self.forwarded), None);
        forwarded.clear();
        self.cx.spend(message.properties.as_bytes().len() * 8);
        for (property, one) in message.properties.split() {
            let number = || one.number(property).unwrap_or(0);
            match property {
                Property::MessageExpiry => message.envelope.expires = self.cx.now.plus_seconds(number()),
                Property::TopicAlias => {
                    let limit = self.cx.plan.topic_alias_maximum;
                    aliased = Some(self.queues[slot].link().resolve_alias(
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
        let topic = aliased.as_deref().unwrap_or(message.topic);
        let stripped = MessageRef { topic, properties: forwarded.properties(), ..message };
        let outcome = self.accept(slot, packet_id, stripped, routes, pace);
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
        pace: Pace,
    ) -> Result<PublishOutcome, DisconnectReason> {
        // A publish that has to wait for anything else gives up its search, which holds up changes of routes.
        let mut search = take(&mut self.queues[slot].link().search);
        if self.cx.is_strict && !self.take_turn(slot, &message.envelope, pace)? {
            return Ok(PublishOutcome::Paused);
        }
        let (Envelope { qos, retain, .. }, session) = (message.envelope, &mut self.queues[slot]);
        let limit = self.cx.plan.receive_maximum;
        let mut is_over_window = false;
        if qos.is_acknowledged() {
            let open = (session.received.len() as u32 + session.link().unanswered)
                .max(session.link().held_answers());
            is_over_window = open + 1 >= limit.into() && self.check_window(slot, qos, packet_id, open)?;
        }
        let session = &mut self.queues[slot];
        if pace == Pace::Normal && (is_over_window || self.cx.post.is_congested()) {
            // One that is held back by its own unanswered publishes resumes as those are answered.
            if !is_over_window {
                self.paused.push(session.link().id);
            }
            self.hold_until(slot, self.cx.now);
            return Ok(PublishOutcome::Paused);
        }
        let kind = if qos == QoS::ExactlyOnce { PacketType::PubRec } else { PacketType::PubAck };
        // A lasting session's packet id is what keeps a repeat after a crash from being delivered.
        let logs_id = qos == QoS::ExactlyOnce && session.is_persistent();
        let mut answer = Answer { kind, packet_id, outcome: Ok(ReasonCode::SUCCESS), awaits_log: logs_id };
        if qos == QoS::ExactlyOnce {
            if session.received.contains(&packet_id) {
                return session.link().acknowledge(answer, &mut self.cx).map(|()| PublishOutcome::Handled);
            }
            if session.received.len() >= limit.into() && session.link().dialect.version == Version::V5 {
                return Err(DisconnectReason::ReceiveMaximumExceeded(limit));
            }
        }
        if topic::is_reserved(message.topic) {
            return self.refuse(slot, &message, answer, &Refusal::reserved_topic());
        }
        if session
            .access
            .as_ref()
            .inspect(|access| self.cx.spend(access.cost(message.topic)))
            .is_some_and(|access| !access.may_publish(message.topic))
        {
            return self.refuse(slot, &message, answer, &Refusal::denied("publishing to this topic"));
        }
        let publisher = session.address.id;
        while !self.find_recipients(message.topic, publisher, routes, &mut search) {
            if pace == Pace::Normal {
                self.queues[slot].link().search = search;
                self.hold_until(slot, self.cx.now);
                return Ok(PublishOutcome::Searching);
            }
            if self.cx.fuel < -FINAL_OVERDRAFT {
                return Err(DisconnectReason::InputTooCostly);
            }
        }
        let needs_log = self.logs_copies(&message) || logs_id || retain;
        if !needs_log && !self.cx.is_strict && self.cx.tap.is_none() {
            self.route(&MessageCow::new(message));
        } else if let Some(outcome) = self.accept_with_care(slot, message, answer, needs_log, pace) {
            return outcome;
        }
        if self.matcher.echoes | self.matcher.hidden_by_no_local {
            self.note_own_copy(slot, message.topic);
        }
        if qos == QoS::ExactlyOnce {
            self.queues[slot].received.insert(packet_id);
        }
        if qos.is_acknowledged() {
            answer.awaits_log |= retain || self.matcher.is_persistent();
            if self.matcher.recipients.is_empty() && !self.matcher.hidden_by_no_local {
                answer.outcome = Ok(ReasonCode::NO_MATCHING_SUBSCRIBERS);
            }
            self.queues[slot].link().acknowledge(answer, &mut self.cx)?;
        }
        Ok(PublishOutcome::Handled)
    }

    /// For a message that needs the log, counts against a quota or is being watched. Gives the outcome unless it was routed.
    #[inline(never)]
    fn accept_with_care(
        &mut self,
        slot: u32,
        message: MessageRef,
        answer: Answer,
        needs_log: bool,
        pace: Pace,
    ) -> Option<Result<PublishOutcome, DisconnectReason>> {
        let (qos, may_wait) = (message.envelope.qos, pace == Pace::Normal);
        if may_wait && needs_log && self.cx.journal.is_behind() {
            self.await_disk(slot);
            self.hold_until(slot, self.cx.now);
            return Some(Ok(PublishOutcome::Paused));
        }
        let session = &mut self.queues[slot];
        let patience = match take(&mut session.link().has_current_sizes) {
            _ if !may_wait => Patience::None,
            true => Patience::SizesAreCurrent,
            false => Patience::Full,
        };
        let exchange = answer.awaits_log.then_some((session.address.id, answer.packet_id));
        let sender = Sender { client_id: Arc::clone(&session.client_id), origin: "", exchange, patience };
        let checked = self.check_new_message(&message).and_then(|()| self.check_exchange(slot, answer));
        let hindrance =
            checked.map_err(PublishBlocked::from).and_then(|()| self.distribute(message, sender)).err()?;
        let needs_sizes = matches!(hindrance, PublishBlocked::SizesUnknown);
        let Some((quota, refusal)) = hindrance.refusal() else {
            if needs_sizes {
                self.await_disk(slot);
                self.awaiting_store.needs_sizes = true;
            }
            self.hold_until(slot, Time(self.cx.now.0 + u64::from(!needs_sizes)));
            return Some(Ok(PublishOutcome::Paused));
        };
        // Its acknowledgement would look like success.
        if qos.is_acknowledged() && self.queues[slot].link().dialect.version != Version::V5 {
            if refusal != quota.into() {
                self.note_refused(slot, &message, &refusal);
            }
            return Some(Err(quota.into()));
        }
        Some(self.refuse(slot, &message, answer, &refusal))
    }

    /// Whether there is room to log the packet id of a persistent session's QoS 2 publish.
    fn check_exchange(&self, slot: u32, answer: Answer) -> Result<(), Quota> {
        if !answer.awaits_log {
            Ok(())
        } else if !self.cx.journal.has_room_for(0, Growth::Draining) {
            Err(Quota::Disk)
        } else if self.queues[slot].received.len() >= SMALL_TABLE && self.cx.broker.host.memory.is_spent() {
            Err(Quota::Memory)
        } else {
            Ok(())
        }
    }

    /// Accounts for a message that its publisher subscribes to.
    pub(super) fn note_own_copy(&mut self, slot: u32, topic: &[u8]) {
        let session = &mut self.queues[slot];
        if self.matcher.hidden_by_no_local {
            self.cx.ledger.routed += 1;
            self.cx.count_dropped(session.holder(), Some(topic), DropReason::NoLocal, 1);
        } else if session.link.as_ref().is_some_and(|link| link.dialect.version != Version::V5) {
            session.note(HistoryEvent::Echo, self.cx.now);
        }
    }

    #[cold]
    fn refuse(
        &mut self,
        slot: u32,
        message: &MessageRef,
        answer: Answer,
        refusal: &Refusal,
    ) -> Result<PublishOutcome, DisconnectReason> {
        self.note_refused(slot, message, refusal);
        if message.envelope.qos.is_acknowledged() {
            let answer = Answer { outcome: Err(refusal), awaits_log: false, ..answer };
            self.queues[slot].link().acknowledge(answer, &mut self.cx)?;
        }
        Ok(PublishOutcome::Handled)
    }

    fn note_refused(&mut self, slot: u32, message: &MessageRef, refusal: &Refusal) {
        let session = &mut self.queues[slot];
        self.cx.spend(1024);
        self.cx.trace(TraceKind::Refused, &session.client_id, Some(message.topic), || {
            format!("{}: {}", refusal.code, refusal.reason)
        });
        session.note(HistoryEvent::PublishRefused(RefusedTopic::new(message.topic, refusal)), self.cx.now);
    }

    pub(super) fn handle_pubrel(&mut self, slot: u32, packet_id: u16) -> Result<(), DisconnectReason> {
        let session = &mut self.queues[slot];
        let was_open = session.received.remove(&packet_id);
        // The client reuses the id after PUBCOMP, so a crash after that must not find it in use.
        let awaits_log = session.is_persistent();
        if was_open && awaits_log {
            self.cx.journal.delete(session.address.id, Key::Received(packet_id));
        }
        let unknown = (!was_open)
            .then(|| Refusal::new(ReasonCode::PACKET_ID_NOT_FOUND, "no QoS 2 publish with this id is open"));
        let outcome = unknown.as_ref().map_or(Ok(ReasonCode::SUCCESS), Err);
        session
            .link()
            .acknowledge(Answer { kind: PacketType::PubComp, packet_id, outcome, awaits_log }, &mut self.cx)
    }
}
