//! Taking a message from a client, logging it where it must last, and routing it.

use std::mem::take;
use std::sync::Arc;

use weirmq_codec::{PacketType, Property, Publish, QoS, ReasonCode, Value, Version, topic};

use super::input::Pace;
use super::{Queues, Shard};
use crate::broker::QueueId;
use crate::context::{Context, FUEL};
use crate::journal::Body;
use crate::journal::facts::Key;
use crate::link::Answer;
use crate::message::{Draft, Envelope, MessageRef};
use crate::routes::{Recipient, Routes};
use crate::time::Owner;
use crate::{Cause, DropReason, Refusal};

/// A wider fan-out is left as a letter, so that it can be spread over several calls.
const DIRECT_RECIPIENTS: usize = FUEL as usize / 2;

impl Shard {
    /// Returns `false`, having changed nothing, if the publish must wait.
    #[inline]
    pub(super) fn handle_publish(
        &mut self,
        slot: u32,
        publish: &Publish,
        routes: &Routes,
        pace: Pace,
    ) -> Result<bool, Cause> {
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
    ) -> Result<bool, Cause> {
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
    ) -> Result<bool, Cause> {
        let (Envelope { qos, retain, .. }, session) = (message.envelope, &mut self.queues[slot]);
        let limit = self.cx.plan.receive_maximum;
        let is_over_window = qos.is_acknowledged() && session.link().held_answers() >= limit.into();
        if pace == Pace::Normal && (is_over_window || self.cx.post.is_congested()) {
            return Ok(false);
        }
        let kind = if qos == QoS::ExactlyOnce { PacketType::PubRec } else { PacketType::PubAck };
        // A lasting session's packet id is what keeps a repeat after a crash from being delivered.
        let logs_id = qos == QoS::ExactlyOnce && session.is_lasting();
        let mut answer = Answer { kind, packet_id, outcome: Ok(ReasonCode::SUCCESS), awaits_log: logs_id };
        if qos == QoS::ExactlyOnce {
            if session.received.contains(&packet_id) {
                return session.link().acknowledge(answer, &mut self.cx).map(|()| true);
            }
            if session.received.len() >= limit.into() && session.link().dialect.version == Version::V5 {
                return Err(Cause::ReceiveMaximumExceeded(limit));
            }
        }
        if topic::is_reserved(message.topic) {
            return self.refuse(slot, qos, answer, &Refusal::reserved_topic());
        }
        let publisher = session.address.id;
        self.find_recipients(message.topic, publisher, routes);
        let logs_copies = qos.is_acknowledged() && !self.matcher.copies.is_empty();
        if logs_copies || logs_id || retain {
            if pace == Pace::Normal && self.cx.broker.host.journal.is_behind() {
                self.await_disk();
                return Ok(false);
            }
            let takes_room = logs_copies || (retain && !message.payload.is_empty());
            if takes_room && !self.cx.scribe.has_room_for(message.size() + self.matcher.copies.len()) {
                if qos.is_acknowledged() && self.queues[slot].link().dialect.version != Version::V5 {
                    return Err(Cause::DiskFull);
                }
                return self.refuse(
                    slot,
                    qos,
                    answer,
                    &Refusal::new(ReasonCode::QUOTA_EXCEEDED, Cause::DiskFull),
                );
            }
        }
        if qos == QoS::ExactlyOnce {
            self.queues[slot].received.insert(packet_id);
        }
        if logs_id {
            self.cx.scribe.put(publisher, Key::Received(packet_id), &());
        }
        if logs_copies || retain {
            let retainer = retain.then(|| Arc::clone(&self.queues[slot].client_id));
            self.distribute(message, retainer);
        } else {
            self.route(&Draft::new(message));
        }
        if qos.is_acknowledged() {
            answer.awaits_log |= retain || self.matcher.is_lasting;
            if self.matcher.recipients.is_empty() && !self.matcher.hidden_by_no_local {
                answer.outcome = Ok(ReasonCode::NO_MATCHING_SUBSCRIBERS);
            }
            self.queues[slot].link().acknowledge(answer, &mut self.cx)?;
        }
        Ok(true)
    }

    fn refuse(&mut self, slot: u32, qos: QoS, answer: Answer, refusal: &Refusal) -> Result<bool, Cause> {
        if qos.is_acknowledged() {
            let answer = Answer { outcome: Err(refusal), awaits_log: false, ..answer };
            self.queues[slot].link().acknowledge(answer, &mut self.cx)?;
        }
        Ok(true)
    }

    pub(super) fn handle_pubrel(&mut self, slot: u32, packet_id: u16) -> Result<(), Cause> {
        let session = &mut self.queues[slot];
        let was_open = session.received.remove(&packet_id);
        // The client reuses the id after PUBCOMP, so a crash after that must not find it in use.
        let awaits_log = session.is_lasting();
        if was_open && awaits_log {
            self.cx.scribe.delete(session.address.id, Key::Received(packet_id));
        }
        let unknown = (!was_open)
            .then(|| Refusal::new(ReasonCode::PACKET_ID_NOT_FOUND, "no QoS 2 publish with this id is open"));
        let outcome = unknown.as_ref().map_or(Ok(ReasonCode::SUCCESS), Err);
        session
            .link()
            .acknowledge(Answer { kind: PacketType::PubComp, packet_id, outcome, awaits_log }, &mut self.cx)
    }

    /// Leaves the recipients of a topic in the matcher.
    #[inline(always)]
    pub(super) fn find_recipients(&mut self, topic: &[u8], publisher: QueueId, routes: &Routes) {
        if self.matcher.resolve(routes, topic, publisher) {
            self.cx.spend(256 + self.matcher.recipients.len() * 16);
        }
    }

    /// Logs, retains and routes a message, to the recipients just found. `retainer` is the client id
    /// of a publisher that has set RETAIN.
    ///
    /// The caller still holds the routes, so each subscription gets a retained message either live
    /// or from its replay.
    pub(super) fn distribute(&mut self, mut message: MessageRef, retainer: Option<Arc<str>>) {
        let logs_copies = message.envelope.qos.is_acknowledged() && !self.matcher.copies.is_empty();
        if logs_copies || retainer.is_some() {
            message.envelope.id = self.cx.new_message_id();
            self.cx.spend(message.size() + self.matcher.copies.len());
        }
        let draft = Draft::new(message);
        match retainer {
            Some(client_id) => self.retain(&draft, client_id, logs_copies),
            None if logs_copies => {
                self.cx.scribe.message(
                    message.envelope.id,
                    &Body::new(&message, ""),
                    false,
                    &self.matcher.copies,
                );
            }
            None => {}
        }
        self.route(&draft);
    }

    /// Stores or clears a retained message, and logs that together with its copies.
    fn retain(&mut self, draft: &Draft, publisher: Arc<str>, logs_copies: bool) {
        let (message, cx) = (&draft.view, &mut self.cx);
        cx.spend(1024);
        let is_kept = !message.payload.is_empty();
        if is_kept || logs_copies {
            let copies = if logs_copies { &self.matcher.copies[..] } else { &[] };
            cx.scribe.message(message.envelope.id, &Body::new(message, &publisher), is_kept, copies);
        }
        let mut retained = cx.broker.retained.write();
        if is_kept {
            retained.set(draft.owned().clone(), publisher);
            cx.timers.ring_by(&mut self.retained_alarm, Owner::Retained, retained.next_expired());
        } else if retained.remove(message.topic) {
            cx.scribe.delete(QueueId::NONE, Key::Retained(message.topic));
        }
        // Under the lock, so that the log has a topic's changes in the order in which they were made.
        cx.scribe.submit();
    }

    #[inline(always)]
    fn route(&mut self, draft: &Draft) {
        let Self { matcher, queues, cx, .. } = self;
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
