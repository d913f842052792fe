//! Sending messages to a client within its window, and taking its acknowledgements.

use weirmq_codec::{Ack, PacketType, QoS, ReasonCode};

use super::Session;
use super::waiting::Next;
use crate::context::Context;
use crate::group::JobTag;
use crate::link::Sending;
use crate::mail::Letter;
use crate::message::{Delivery, Draft, Terms};
use crate::window::{Kept, Stage};
use crate::{Cause, DropReason};

impl Session {
    /// Takes a copy of a message: sends it if nothing is in its way, and otherwise queues it.
    #[inline]
    pub fn deliver(&mut self, draft: &Draft, terms: Terms, cx: &mut Context) {
        if self.waiting.is_none() && self.can_send(terms.qos) {
            self.send(draft, &terms, Sending::default(), None, cx);
        } else {
            self.enqueue(draft, terms, cx);
        }
    }

    fn enqueue(&mut self, draft: &Draft, terms: Terms, cx: &mut Context) {
        if self.link.is_none() && !terms.qos.is_acknowledged() {
            cx.spend(0);
            return cx.ledger.count_dropped(DropReason::Offline, 1);
        }
        let waiting = self.waiting.get_or_insert_default();
        if !waiting.queue.push(Delivery { message: draft.owned().clone(), terms }, cx) {
            waiting.replays.note_loss();
        }
        let sweep_at = waiting.queue.sweep_at();
        self.ring_by(sweep_at, cx);
        self.send_waiting(cx);
    }

    #[inline]
    pub(super) fn can_send(&self, qos: QoS) -> bool {
        let Some(link) = &self.link else { return false };
        !link.is_congested() && (!qos.is_acknowledged() || self.window.has_room(link.window))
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
            cx.post.send_to_self(Letter::Pump(self.address.slot, self.address.id));
        }
    }

    pub fn handle_pump_letter(&mut self, cx: &mut Context) {
        self.will_pump = false;
        self.pump(cx);
    }

    pub fn handle_written(&mut self, count: usize, cx: &mut Context) {
        let was_congested = self.link().is_congested();
        self.link().handle_written(count);
        if was_congested && (self.waiting.is_some() || self.memberships.is_some()) {
            self.pump_later(cx);
        }
    }

    pub(super) fn send_waiting(&mut self, cx: &mut Context) {
        while self.can_send(QoS::AtMostOnce) {
            if !cx.has_fuel() {
                self.pump_later(cx);
                break;
            }
            let room = self.can_send(QoS::AtLeastOnce);
            let Some(next) =
                self.waiting.as_mut().and_then(|waiting| waiting.next(room, &self.client_id, cx))
            else {
                break;
            };
            match next {
                Next::Resend(packet_id) => self.resend(packet_id, cx),
                Next::Job(tag, delivery) => self.send_owned(&delivery, Sending::default(), Some(tag), cx),
                Next::Queued(delivery) => self.send_owned(&delivery, Sending::default(), None, cx),
                Next::Retained(delivery) => {
                    self.send_owned(&delivery, Sending { one_off: true, ..Sending::default() }, None, cx);
                }
                Next::Again => {}
            }
        }
        self.watch_jobs(cx);
        self.waiting.take_if(|waiting| waiting.is_empty());
    }

    pub(super) fn send_owned(
        &mut self,
        delivery: &Delivery,
        sending: Sending,
        job: Option<JobTag>,
        cx: &mut Context,
    ) {
        let in_flight = if delivery.message.envelope.expires < cx.now {
            cx.spend(0);
            cx.ledger.count_dropped(DropReason::Expired, 1);
            false
        } else {
            self.send(&Draft::of(&delivery.message), &delivery.terms, sending, job, cx)
        };
        if let Some(job) = job.filter(|_| !in_flight) {
            self.finish_job(job, delivery, cx);
        }
    }

    /// Sends a message for the first time, and says whether it now awaits an acknowledgement.
    #[inline]
    fn send(
        &mut self,
        draft: &Draft,
        terms: &Terms,
        mut sending: Sending,
        job: Option<JobTag>,
        cx: &mut Context,
    ) -> bool {
        if terms.qos.is_acknowledged() {
            sending.packet_id = self.window.next_id();
        }
        if !self.link().publish(draft, terms, sending, cx) {
            cx.spend(0);
            cx.ledger.count_dropped(DropReason::TooLarge, 1);
            return false;
        }
        let stage = match terms.qos {
            QoS::AtMostOnce => {
                cx.ledger.delivered += 1;
                return false;
            }
            QoS::AtLeastOnce => Stage::AtLeastOnce,
            QoS::ExactlyOnce => Stage::ExactlyOnce,
        };
        let kept = (self.is_lasting() || job.is_some()).then(|| {
            Box::new(Kept {
                delivery: Delivery { message: draft.owned().clone(), terms: terms.clone() },
                job,
            })
        });
        self.window.insert(sending.packet_id, stage, kept);
        true
    }

    /// On a new connection, repeats each unanswered PUBREL and lines up each unanswered PUBLISH.
    pub(super) fn start_resending(&mut self, cx: &mut Context) {
        for (packet_id, stage) in self.window.in_order() {
            if stage == Stage::Released {
                self.window.mark_sent(packet_id);
                let sent = self.link().acknowledge(PacketType::PubRel, packet_id, ReasonCode::SUCCESS, cx);
                sent.expect("a new connection has room for a window of PUBRELs");
            } else {
                self.waiting.get_or_insert_default().resends.push_back(packet_id);
            }
        }
    }

    fn resend(&mut self, packet_id: u16, cx: &mut Context) {
        // The client may have acknowledged it since, from its memory of the last connection.
        let Some(entry) = self.window.get(packet_id).filter(|entry| entry.needs_resend) else { return };
        let (Some(link), Some(kept)) = (&mut self.link, &entry.kept) else {
            unreachable!("a session that is resumed has kept its messages, and is connected");
        };
        let sending = Sending { packet_id, dup: true, one_off: false };
        if link.publish(&Draft::of(&kept.delivery.message), &kept.delivery.terms, sending, cx) {
            self.window.mark_sent(packet_id);
        } else {
            self.finish(packet_id, entry.stage, Some(DropReason::TooLarge), cx);
        }
    }

    /// Takes a PUBACK, PUBREC or PUBCOMP. One that fits no open exchange is ignored.
    #[inline]
    pub fn handle_ack(&mut self, ack: Ack, cx: &mut Context) -> Result<(), Cause> {
        let refused = ack.status.code.is_failure().then_some(DropReason::Refused);
        match ack.kind {
            PacketType::PubAck => self.finish(ack.packet_id, Stage::AtLeastOnce, refused, cx),
            PacketType::PubRec if refused.is_some() => {
                self.finish(ack.packet_id, Stage::ExactlyOnce, refused, cx)
            }
            PacketType::PubRec if self.window.release(ack.packet_id) => {
                self.link().acknowledge(PacketType::PubRel, ack.packet_id, ReasonCode::SUCCESS, cx)?;
            }
            PacketType::PubComp => self.finish(ack.packet_id, Stage::Released, None, cx),
            _ => {}
        }
        Ok(())
    }

    #[inline]
    fn finish(&mut self, packet_id: u16, stage: Stage, dropped: Option<DropReason>, cx: &mut Context) {
        let Some(entry) = self.window.finish(packet_id, stage) else { return };
        match dropped {
            None => cx.ledger.delivered += 1,
            Some(reason) => cx.ledger.count_dropped(reason, 1),
        }
        if let Some(Kept { delivery, job: Some(job) }) = entry.kept.as_deref() {
            self.finish_job(*job, delivery, cx);
        }
    }
}
