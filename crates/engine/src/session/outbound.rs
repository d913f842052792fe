//! Sending messages to a client within its window, and taking its acknowledgements.

use std::ops::ControlFlow;

use weirmq_codec::{Ack, PacketType, QoS};

use super::{ConnectedSession, KeptMessage, Next, Session};
use crate::connection::{INITIAL_WINDOW, PublishAck, SendOptions, SendWindow};
use crate::context::Context;
use crate::journal::{Body, StoredCopy, encode};
use crate::mail::{ShardMessage, SharedTag};
use crate::observe::{DropReason, QueueLabel};
use crate::queue::PushOutcome;
use crate::types::{
    Delivery, DeliveryOptions, DisconnectReason, Flight, MessageCow, MessageId, MessageRef, Refusal, Stage,
};

/// An exchange that has just begun, for the caller to put in the in-flight window.
struct NewExchange {
    flight: Flight,
    /// The session's copy in the log, or [`MessageId::NONE`].
    logged: MessageId,
}

/// Whether a message can be sent.
impl Session {
    #[inline]
    pub(super) fn can_send(&self, qos: QoS) -> bool {
        let Some(connection) = &self.connection else { return false };
        !connection.writer.is_congested()
            && (!qos.needs_ack() || self.window_has_room(&connection.window, qos))
    }

    /// Whether its connection's window has a place for a message at QoS 1 or 2.
    #[inline]
    pub fn window_has_room(&self, window: &SendWindow, qos: QoS) -> bool {
        // A client from before MQTT 5 may hold each QoS 2 message until its exchange ends, and discard those that
        // do not fit. Its prompt acknowledgements say nothing about that.
        let is_narrowed = window.is_adaptive() && (qos == QoS::ExactlyOnce || self.in_flight.has_qos2());
        let size = if is_narrowed { window.size().min(INITIAL_WINDOW) } else { window.size() };
        let occupied = self.in_flight.occupied();
        occupied < size && !(self.in_flight.must_grow() && occupied > 0 && self.charge.is_budget_spent())
    }

    /// Whether the window has a place for the next QoS 1 or 2 message of the backlog.
    fn window_has_room_for_next(&self) -> bool {
        let is_adaptive = self.connection.as_ref().is_some_and(|connection| connection.window.is_adaptive());
        let depends_on_qos = is_adaptive && self.in_flight.occupied() >= INITIAL_WINDOW;
        let may_be_qos2 = depends_on_qos
            && self.backlog.as_ref().is_some_and(|backlog| backlog.may_send_qos2_next(&self.in_flight));
        self.can_send(if may_be_qos2 { QoS::ExactlyOnce } else { QoS::AtLeastOnce })
    }
}

/// Taking and queueing messages.
impl Session {
    /// Takes a copy of a message. It is sent at once if nothing is in its way, and otherwise queued.
    #[inline]
    pub fn deliver(&mut self, message: &MessageCow, options: &DeliveryOptions, cx: &mut Context) {
        if options.is_logged && !self.is_persistent() {
            self.log.spill.schedule_recheck(self.handle, &mut self.timer, cx);
        }
        if self.backlog.is_none()
            && let Some(mut session) = self.ready_for(options.qos)
        {
            if let Some(exchange) = session.send(message, options, SendOptions::default(), None, cx) {
                self.in_flight.insert(exchange.flight, exchange.logged, None, cx.now);
            }
        } else {
            self.enqueue(message, options, cx);
        }
    }

    #[inline(never)]
    fn enqueue(&mut self, message: &MessageCow, options: &DeliveryOptions, cx: &mut Context) {
        if self.connection.is_none() && !options.qos.needs_ack() {
            return self.drop_unsent(&message.view, options, DropReason::Offline, cx);
        }
        if !self.may_receive(message.view.topic, &mut cx.budget) {
            return self.drop_unsent(&message.view, options, DropReason::NotAuthorized, cx);
        }
        let mut spill = self.log.spill;
        let backlog = self.ensure_backlog();
        if backlog.queue.push(message, options.clone(), &mut spill, cx) == PushOutcome::DroppedOne {
            backlog.replays.count_loss();
        }
        let sweep_at = backlog.queue.sweep_at();
        self.log.spill = spill;
        self.schedule_by(sweep_at, &mut cx.timers);
        self.send_backlog(cx);
        // A session that is not persistent is disconnected once its queue is full, and its publishers carry on.
        if !self.is_persistent()
            && let Some(reason) = self.queue().and_then(|queue| queue.overflow(cx))
            && let Some(connection) = &mut self.connection
        {
            connection.evict_later(self.handle, reason, &mut cx.outbox);
        }
    }

    #[cold]
    fn drop_unsent(
        &self,
        message: &MessageRef,
        options: &DeliveryOptions,
        reason: DropReason,
        cx: &mut Context,
    ) {
        cx.budget.consume_step();
        cx.journal.log_done(self.handle.id, options.logged_id(&message.envelope));
        cx.accounting.count_dropped(self.label(), Some(message.topic), reason, 1);
    }

    /// Sends what waits, as far as the window, the socket and the work budget allow.
    #[inline]
    pub fn resume_sending(&mut self, cx: &mut Context) {
        if self.memberships.is_some() {
            self.renew_offers(cx);
        }
        if self.backlog.is_some() {
            self.send_backlog(cx);
        }
        if self.memberships.is_some() {
            self.send_credit(&mut cx.outbox);
        }
    }

    /// Like [`Self::resume_sending`], but after the shard's other work.
    pub(super) fn resume_sending_later(&mut self, cx: &mut Context) {
        if !self.will_resume_sending {
            self.will_resume_sending = true;
            cx.outbox.send_to_self(ShardMessage::ResumeSending(self.handle));
        }
    }

    /// For [`ShardMessage::ResumeSending`].
    pub fn handle_resume_sending(&mut self, cx: &mut Context) {
        self.will_resume_sending = false;
        self.resume_sending(cx);
    }

    pub(super) fn send_backlog(&mut self, cx: &mut Context) {
        while let Some(mut session) = self.ready_for(QoS::AtMostOnce) {
            if cx.budget.is_exhausted() {
                session.resume_sending_later(cx);
                break;
            }
            if session.send_next(cx).is_break() {
                break;
            }
        }
        self.schedule_shared_return(cx);
        self.backlog.take_if(|backlog| backlog.is_empty());
        self.update_charge();
    }

    /// Ends an exchange, if it is at this stage. Unless it was `dropped`, its message counts as delivered.
    #[inline(always)]
    pub(super) fn finish_exchange(
        &mut self,
        packet_id: u16,
        stage: Stage,
        dropped: Option<DropReason>,
        cx: &mut Context,
    ) {
        let Some((entry, kept)) = self.in_flight.finish(packet_id, stage) else { return };
        cx.journal.log_done(self.handle.id, entry.logged_id());
        if dropped.is_none() {
            cx.accounting.count_delivered(1);
            let took_ms = self.in_flight.measure(&entry, cx.now);
            if let Some(connection) = &mut self.connection {
                connection.window.handle_ack(self.in_flight.occupied(), took_ms);
            }
        }
        if dropped.is_some() || cx.accounting.is_traced() {
            self.record_finished(packet_id, dropped, &mut cx.accounting);
        }
        if let Some(KeptMessage { delivery, shared: Some(tag) }) = &kept {
            self.finish_shared(*tag, delivery, cx);
        }
    }

    /// Logs what a resend will need, and returns the id under which the session's copy is logged.
    #[inline(never)]
    fn log_sending(
        &self,
        message: &MessageRef,
        options: &DeliveryOptions,
        flight: Flight,
        shared: Option<SharedTag>,
        cx: &mut Context,
    ) -> MessageId {
        if let Some(tag) = shared {
            // At QoS 1 it stays the group's until it is acknowledged. At QoS 2 it becomes this session's.
            if flight.stage == Stage::AtLeastOnce {
                return MessageId::NONE;
            }
            cx.journal.log_done(tag.group.id, tag.logged);
        }
        let queue = self.handle.id;
        let logged = options.logged_id(&message.envelope);
        if !self.is_persistent() {
            cx.journal.log_done(queue, logged);
            return MessageId::NONE;
        }
        if options.is_logged {
            cx.journal.log_sent(queue, logged, flight);
            return logged;
        }
        // A retained or shared message may leave the log before it is acknowledged, so the session logs its own copy.
        let id = cx.new_message_id();
        let mut copy = Vec::new();
        encode(&StoredCopy::new(queue, options, Some(flight)), &mut copy);
        if cx.plan.max_storage != u64::MAX {
            cx.journal.add_unreported_storage(message.size() as u64);
        }
        cx.journal.log_message(id, &Body::new(message, None), false, &copy);
        id
    }
}

/// Sending.
impl ConnectedSession<'_> {
    /// Takes one step through the backlog. It breaks if nothing more can be sent now.
    #[inline]
    fn send_next(&mut self, cx: &mut Context) -> ControlFlow<()> {
        let window_has_room = self.window_has_room_for_next() && !self.must_replay_one_by_one(cx);
        let is_persistent = self.is_persistent();
        let Session { backlog: Some(backlog), handle, client_id, .. } = &mut **self else {
            return ControlFlow::Break(());
        };
        let label = QueueLabel { handle: *handle, name: client_id };
        match backlog.next(window_has_room, label, is_persistent, cx) {
            None | Some(Next::Wait) => return ControlFlow::Break(()),
            Some(Next::Resend) => return self.resend_first(cx),
            Some(Next::Shared(tag, delivery)) => {
                self.send_delivery(delivery, SendOptions::default(), Some(tag), cx)
            }
            Some(Next::Retained(delivery)) => {
                self.send_delivery(
                    delivery,
                    SendOptions { skip_alias: true, ..SendOptions::default() },
                    None,
                    cx,
                );
            }
            Some(Next::Queued(delivery)) => self.send_delivery(delivery, SendOptions::default(), None, cx),
            Some(Next::Again) => {}
        }
        ControlFlow::Continue(())
    }

    /// Sends a message that may have had to wait.
    pub(super) fn send_delivery(
        &mut self,
        delivery: Delivery,
        send: SendOptions,
        shared: Option<SharedTag>,
        cx: &mut Context,
    ) {
        let exchange = if delivery.message.envelope.expires < cx.now {
            cx.budget.consume_step();
            cx.drop_copy(self.label(), &delivery, DropReason::Expired);
            None
        } else if delivery.options.qos > cx.plan.max_qos
            || (delivery.options.is_logged && !delivery.options.qos.needs_ack())
        {
            self.send_lowered(&delivery, send, shared, cx)
        } else {
            self.send(&MessageCow::from_owned(&delivery.message), &delivery.options, send, shared, cx)
        };
        match (exchange, shared) {
            (Some(NewExchange { flight, logged }), Some(_)) => {
                let kept = self.in_flight.keep(KeptMessage { delivery, shared });
                self.in_flight.insert(flight, logged, Some(kept), cx.now);
            }
            (Some(NewExchange { flight, logged }), None) => {
                self.in_flight.insert(flight, logged, None, cx.now)
            }
            (None, Some(tag)) => self.finish_shared(tag, &delivery, cx),
            (None, None) => {}
        }
    }

    /// For a message that was queued under a plan with a higher `max_qos`, or has been imported at QoS 0.
    #[cold]
    fn send_lowered(
        &mut self,
        delivery: &Delivery,
        send: SendOptions,
        shared: Option<SharedTag>,
        cx: &mut Context,
    ) -> Option<NewExchange> {
        let granted =
            DeliveryOptions { qos: delivery.options.qos.min(cx.plan.max_qos), ..delivery.options.clone() };
        let options = granted.for_message(&delivery.message.envelope);
        if !options.is_logged {
            cx.journal.log_done(self.handle.id, delivery.logged_id());
        }
        self.send(&MessageCow::from_owned(&delivery.message), &options, send, shared, cx)
    }

    /// Sends a message for the first time. It returns `None` at QoS 0, and if the message had to be dropped.
    #[inline(always)]
    fn send(
        &mut self,
        message: &MessageCow,
        options: &DeliveryOptions,
        mut send: SendOptions,
        shared: Option<SharedTag>,
        cx: &mut Context,
    ) -> Option<NewExchange> {
        if !self.may_receive(message.view.topic, &mut cx.budget) {
            self.drop_unsent(&message.view, options, DropReason::NotAuthorized, cx);
            return None;
        }
        let survives_restart = self.is_persistent() || shared.is_some_and(SharedTag::is_logged);
        if options.qos.needs_ack() {
            send.packet_id = self.in_flight.next_id();
            // After a crash it must be sent again under the same packet id, and to nobody else.
            // A connector must not pass on a QoS 2 publish that a crash could undo, as its publisher would repeat it.
            let is_exactly_once = options.qos == QoS::ExactlyOnce
                || (message.view.envelope.qos == QoS::ExactlyOnce && self.is_connector());
            if is_exactly_once && survives_restart {
                self.connection().writer.hold_until_synced(&mut cx.journal);
            }
        }
        if !self.connection().writer.publish(message, options, send, cx) {
            self.drop_unsent(&message.view, options, DropReason::TooLarge, cx);
            return None;
        }
        if options.qos < message.view.envelope.qos && !self.is_connector() {
            self.record_lowered(&message.view, options.qos, cx.now);
        }
        let stage = match options.qos {
            QoS::AtMostOnce => {
                cx.accounting.count_delivered(1);
                self.record_qos0_sent(message.view.topic, cx);
                return None;
            }
            QoS::AtLeastOnce => Stage::AtLeastOnce,
            QoS::ExactlyOnce => Stage::ExactlyOnce,
        };
        let flight = Flight { packet_id: send.packet_id, stage };
        let logged = if options.is_logged || survives_restart {
            self.log_sending(&message.view, options, flight, shared, cx)
        } else {
            MessageId::NONE
        };
        Some(NewExchange { flight, logged })
    }

    pub fn handle_written(&mut self, count: usize, cx: &mut Context) {
        let open_qos2 = self.received.len() as u32;
        let writer = &mut self.connection().writer;
        let was_congested = writer.is_congested();
        writer.handle_written(count, open_qos2);
        cx.accounting.count_bytes_out(count);
        if was_congested && (self.backlog.is_some() || self.memberships.is_some()) {
            self.resume_sending_later(cx);
        }
        self.update_charge();
    }

    /// Takes a PUBACK, PUBREC or PUBCOMP. Only a PUBREC is answered if it fits no open exchange.
    #[inline]
    pub fn handle_ack(&mut self, ack: Ack, cx: &mut Context) -> Result<(), DisconnectReason> {
        let packet_id = ack.packet_id;
        let dropped = ack.status.code.is_failure().then_some(DropReason::Refused);
        match ack.kind {
            PacketType::PubAck => self.finish_exchange(packet_id, Stage::AtLeastOnce, dropped, cx),
            PacketType::PubRec if dropped.is_some() => {
                self.finish_exchange(packet_id, Stage::ExactlyOnce, dropped, cx)
            }
            PacketType::PubRec => return self.handle_pubrec(packet_id, cx),
            PacketType::PubComp => self.finish_exchange(packet_id, Stage::Released, None, cx),
            _ => {}
        }
        Ok(())
    }

    #[inline]
    fn handle_pubrec(&mut self, packet_id: u16, cx: &mut Context) -> Result<(), DisconnectReason> {
        let Some(logged) = self.in_flight.handle_pubrec(packet_id, cx.now) else {
            // The client keeps the id, and perhaps the message, until it gets a PUBREL.
            let answer = PublishAck {
                kind: PacketType::PubRel,
                packet_id,
                outcome: Err(&Refusal::UnknownPacketId),
                awaits_sync: false,
            };
            return self.connection().writer.acknowledge(answer, cx);
        };
        // The client forgets the id at PUBREL, so a crash after that must not resend the PUBLISH.
        if logged != MessageId::NONE {
            cx.journal.log_sent(self.handle.id, logged, Flight { packet_id, stage: Stage::Released });
            self.connection().writer.hold_until_synced(&mut cx.journal);
        }
        self.connection().writer.pubrel(packet_id, cx)
    }
}
