//! Sending messages to a client within its window, and taking its acknowledgements.

use weirmq_codec::{Ack, PacketType, QoS};

use super::Session;
use super::backlog::Next;
use crate::connection::send_window::INITIAL_WINDOW;
use crate::connection::{Connection, Sending};
use crate::context::{Context, QueueLabel};
use crate::journal::{Body, Flight, MessageId, StoredCopy, encode};
use crate::mail::ShardMessage;
use crate::session::in_flight::{Kept, Stage};
use crate::shared::SharedTag;
use crate::types::message::{Delivery, DeliveryOptions, MessageCow};
use crate::{DisconnectReason, DropReason};

impl Session {
    /// Takes a copy of a message: sends it if nothing is in its way, and otherwise queues it.
    #[inline]
    pub fn deliver(&mut self, draft: &MessageCow, terms: &DeliveryOptions, cx: &mut Context) {
        if terms.is_logged && !self.is_persistent() {
            self.spill.review_soon(self.address, &mut self.alarm, cx);
        }
        if self.waiting.is_none() && self.can_send(terms.qos) {
            if let Some((flight, logged)) = self.send(draft, terms, Sending::default(), None, cx) {
                self.window.insert(flight, logged, None, cx.now);
            }
        } else {
            self.enqueue(draft, terms, cx);
        }
    }

    fn enqueue(&mut self, draft: &MessageCow, terms: &DeliveryOptions, cx: &mut Context) {
        if self.link.is_none() && !terms.qos.is_acknowledged() {
            cx.spend(0);
            return cx.count_dropped(self.holder(), Some(draft.view.topic), DropReason::Offline, 1);
        }
        if !self.may_receive(draft.view.topic, cx) {
            return self.drop_unsent(draft, terms, DropReason::NotAuthorized, cx);
        }
        let mut spill = self.spill;
        let waiting = self.waiting();
        if !waiting.queue.push(draft, terms.clone(), &mut spill, cx) {
            waiting.replays.note_loss();
        }
        let sweep_at = waiting.queue.sweep_at();
        self.spill = spill;
        self.schedule_by(sweep_at, cx);
        self.send_waiting(cx);
        if !self.is_persistent() {
            self.check_overflow(cx);
        }
    }

    /// A session that is not persistent is disconnected once its queue is full, and its publishers carry on.
    #[inline]
    fn check_overflow(&mut self, cx: &mut Context) {
        if let Some(cause) = self.waiting.as_ref().and_then(|waiting| waiting.queue.overflow(cx))
            && let Some(link) = &mut self.link
            && !std::mem::replace(&mut link.is_evicted, true)
        {
            cx.post.send_to_self(ShardMessage::Evict(self.address, Box::new(cause)));
        }
    }

    #[cold]
    fn drop_unsent(&self, draft: &MessageCow, terms: &DeliveryOptions, reason: DropReason, cx: &mut Context) {
        cx.spend(0);
        cx.journal.done(self.address.id, terms.logged_id(&draft.view.envelope));
        cx.count_dropped(self.holder(), Some(draft.view.topic), reason, 1);
    }

    #[inline]
    pub(super) fn can_send(&self, qos: QoS) -> bool {
        let Some(link) = &self.link else { return false };
        !link.is_congested() && (!qos.is_acknowledged() || self.has_room(link, qos))
    }

    /// Whether the window has a place for a message at QoS 1 or 2.
    #[inline]
    pub fn has_room(&self, link: &Connection, qos: QoS) -> bool {
        // Such a client may hold each QoS 2 message until its exchange ends, and discard those that do not fit.
        let is_narrowed =
            link.adaptive.is_some() && (qos == QoS::ExactlyOnce || self.window.has_exactly_once());
        let size = if is_narrowed { link.window.min(INITIAL_WINDOW) } else { link.window };
        self.window.has_room(size)
            && !(self.window.must_grow() && self.window.occupied() > 0 && self.charge.is_budget_spent())
    }

    /// Whether the next QoS 1 or 2 message that waits can be sent.
    fn can_send_next(&self) -> bool {
        let matters = self.link.as_ref().is_some_and(|link| link.adaptive.is_some())
            && !self.window.has_room(INITIAL_WINDOW);
        let is_exactly_once =
            matters && self.waiting.as_ref().is_some_and(|waiting| waiting.may_be_exactly_once(&self.window));
        self.can_send(if is_exactly_once { QoS::ExactlyOnce } else { QoS::AtLeastOnce })
    }

    /// Sends what waits, as far as the window, the socket and the fuel allow.
    #[inline]
    pub fn pump(&mut self, cx: &mut Context) {
        if self.memberships.is_some() {
            self.renew_offers(cx);
        }
        if self.waiting.is_some() {
            self.send_waiting(cx);
        }
        if self.memberships.is_some() {
            self.send_credit(cx);
        }
    }

    /// Like [`Self::pump`], but after the shard's other work.
    pub fn pump_later(&mut self, cx: &mut Context) {
        if !std::mem::replace(&mut self.will_pump, true) {
            cx.post.send_to_self(ShardMessage::Pump(self.address.slot, self.address.id));
        }
    }

    pub fn handle_pump_letter(&mut self, cx: &mut Context) {
        self.will_pump = false;
        self.pump(cx);
    }

    pub fn handle_written(&mut self, count: usize, cx: &mut Context) {
        let was_congested = self.link().is_congested();
        let open = self.received.len() as u32;
        let link = self.link();
        link.handle_written(count);
        let free = cx.free_bytes.min(count as u64);
        (cx.free_bytes, cx.traffic.bytes_out) =
            (cx.free_bytes - free, cx.traffic.bytes_out + count as u64 - free);
        // Any answer may have been among those bytes, unless it is held back.
        link.unanswered = link.unanswered.min(link.held_answers().saturating_sub(open));
        if was_congested && (self.waiting.is_some() || self.memberships.is_some()) {
            self.pump_later(cx);
        }
        self.update_charge();
    }

    pub(super) fn send_waiting(&mut self, cx: &mut Context) {
        while self.can_send(QoS::AtMostOnce) {
            if !cx.has_fuel() {
                self.pump_later(cx);
                break;
            }
            let room = self.can_send_next() && !self.must_spare_log(cx);
            let reader = self.reader();
            let Some(next) = self.waiting.as_mut().and_then(|waiting| {
                waiting.next(room, QueueLabel(self.address, &self.client_id), reader, cx)
            }) else {
                break;
            };
            match next {
                Next::Resend if self.resend(cx) => {}
                Next::Resend => break,
                Next::SharedMessage(tag, delivery) => {
                    self.send_owned(delivery, Sending::default(), Some(tag), cx)
                }
                Next::Queued(delivery) => self.send_owned(delivery, Sending::default(), None, cx),
                Next::Retained(delivery) => {
                    self.send_owned(delivery, Sending { one_off: true, ..Sending::default() }, None, cx);
                }
                Next::Again => {}
            }
        }
        self.watch_jobs(cx);
        self.waiting.take_if(|waiting| waiting.is_empty());
        self.update_charge();
    }

    pub(super) fn send_owned(
        &mut self,
        delivery: Delivery,
        sending: Sending,
        job: Option<SharedTag>,
        cx: &mut Context,
    ) {
        let sent = if delivery.message.envelope.expires < cx.now {
            cx.spend(0);
            cx.drop_copy(self.holder(), &delivery, DropReason::Expired);
            None
        } else if delivery.terms.qos > cx.plan.max_qos {
            self.send_lowered(&delivery, sending, job, cx)
        } else {
            self.send(&MessageCow::of(&delivery.message), &delivery.terms, sending, job, cx)
        };
        if let Some((flight, logged)) = sent {
            self.window.insert(flight, logged, job.map(|_| Kept { delivery, job }), cx.now);
        } else if let Some(job) = job {
            self.finish_job(job, &delivery, cx);
        }
    }

    /// For a message that was queued under a plan with a higher `max_qos`.
    #[cold]
    fn send_lowered(
        &mut self,
        delivery: &Delivery,
        sending: Sending,
        job: Option<SharedTag>,
        cx: &mut Context,
    ) -> Option<(Flight, MessageId)> {
        let terms = DeliveryOptions { qos: cx.plan.max_qos, ..delivery.terms.clone() }
            .for_message(&delivery.message.envelope);
        if !terms.is_logged {
            cx.journal.done(self.address.id, delivery.logged_id());
        }
        self.send(&MessageCow::of(&delivery.message), &terms, sending, job, cx)
    }

    /// Sends a message for the first time. If it now awaits an acknowledgement, returns what the
    /// caller must put in the window: its flight, and the id of its copy in the log.
    #[inline]
    fn send(
        &mut self,
        draft: &MessageCow,
        terms: &DeliveryOptions,
        mut sending: Sending,
        job: Option<SharedTag>,
        cx: &mut Context,
    ) -> Option<(Flight, MessageId)> {
        if !self.may_receive(draft.view.topic, cx) {
            self.drop_unsent(draft, terms, DropReason::NotAuthorized, cx);
            return None;
        }
        if terms.qos.is_acknowledged() {
            sending.packet_id = self.window.next_id();
            // After a crash it must come again under the same packet id, and to nobody else.
            if terms.qos == QoS::ExactlyOnce
                && (self.is_persistent() || job.is_some_and(|job| job.is_logged()))
            {
                self.link().hold_output(cx);
            }
        }
        if !self.link().publish(draft, terms, sending, cx) {
            self.drop_unsent(draft, terms, DropReason::TooLarge, cx);
            return None;
        }
        if terms.qos < draft.view.envelope.qos {
            self.note_lowered(draft, terms.qos, cx);
        }
        let stage = match terms.qos {
            QoS::AtMostOnce => {
                cx.ledger.delivered += 1;
                self.note_plain(draft, cx);
                return None;
            }
            QoS::AtLeastOnce => Stage::AtLeastOnce,
            QoS::ExactlyOnce => Stage::ExactlyOnce,
        };
        let flight = Flight { packet_id: sending.packet_id, stage };
        let logged = match terms.is_logged || self.is_persistent() || job.is_some_and(SharedTag::is_logged) {
            true => self.log_sending(draft, terms, flight, job, cx),
            false => MessageId::NONE,
        };
        Some((flight, logged))
    }

    /// Logs what a resend will need, and returns the id under which the session's copy is logged.
    #[inline(never)]
    fn log_sending(
        &mut self,
        draft: &MessageCow,
        terms: &DeliveryOptions,
        flight: Flight,
        job: Option<SharedTag>,
        cx: &mut Context,
    ) -> MessageId {
        let (queue, id) = (self.address.id, terms.logged_id(&draft.view.envelope));
        match job {
            // It stays the group's until it is acknowledged.
            Some(_) if flight.stage == Stage::AtLeastOnce => return MessageId::NONE,
            Some(job) => cx.journal.done(job.group.id, job.logged),
            None => {}
        }
        if !self.is_persistent() {
            cx.journal.done(queue, id);
            return MessageId::NONE;
        }
        if terms.is_logged {
            cx.journal.sent(queue, id, flight);
            return id;
        }
        // A retained message or a job is not the session's, and may be gone before it is acknowledged.
        let (id, mut copy) = (cx.new_message_id(), Vec::new());
        encode(&StoredCopy::new(queue, terms, Some(flight)), &mut copy);
        if cx.plan.max_storage != u64::MAX {
            cx.journal.charge(draft.view.size() as u64);
        }
        cx.journal.message(id, &Body::new(&draft.view, None), false, &copy);
        id
    }

    /// Takes a PUBACK, PUBREC or PUBCOMP. One that fits no open exchange is ignored.
    #[inline]
    pub fn handle_ack(&mut self, ack: Ack, cx: &mut Context) -> Result<(), DisconnectReason> {
        let (packet_id, refused) =
            (ack.packet_id, ack.status.code.is_failure().then_some(DropReason::Refused));
        match ack.kind {
            PacketType::PubAck => self.finish(packet_id, Stage::AtLeastOnce, refused, cx),
            PacketType::PubRec if refused.is_some() => {
                self.finish(packet_id, Stage::ExactlyOnce, refused, cx)
            }
            PacketType::PubRec if let Some(logged) = self.window.release(packet_id, cx.now) => {
                // The client forgets the id at PUBREL, so a crash after that must not resend the PUBLISH.
                if logged != MessageId::NONE {
                    cx.journal.sent(self.address.id, logged, Flight { packet_id, stage: Stage::Released });
                    self.link().hold_output(cx);
                }
                self.link().release(packet_id, cx)?;
            }
            PacketType::PubComp => self.finish(packet_id, Stage::Released, None, cx),
            _ => {}
        }
        Ok(())
    }

    #[inline]
    pub(super) fn finish(
        &mut self,
        packet_id: u16,
        stage: Stage,
        dropped: Option<DropReason>,
        cx: &mut Context,
    ) {
        let Some((entry, kept)) = self.window.finish(packet_id, stage) else { return };
        cx.journal.done(self.address.id, entry.logged);
        if dropped.is_none() {
            cx.ledger.delivered += 1;
            let took_ms = self.window.time(&entry, cx.now);
            if let Some(Connection { adaptive: Some(adaptive), window, max_window, .. }) = &mut self.link {
                *window = adaptive.resize(*window, self.window.occupied(), took_ms).min(*max_window);
            }
        }
        if dropped.is_some() || cx.tap.is_some() {
            self.note_finished(packet_id, dropped, cx);
        }
        if let Some(Kept { delivery, job: Some(job) }) = &kept {
            self.finish_job(*job, delivery, cx);
        }
    }
}
