//! Holding a publisher to the features, the window and the rates of a strict plan.

use std::cmp::Ordering;
use std::time::Duration;

use weirmq_codec::{DecodeError, QoS, Version};

use super::Shard;
use super::input::Pace;
use crate::types::message::Envelope;
use crate::{DisconnectReason, HistoryEvent, Rate, RateKey, ReceiveMaximumAction, Time};

/// How far ahead of the broker's rate a publish that cannot wait may go. Others wait that much longer.
const MOST_DEBT: Duration = Duration::from_secs(2);
/// The same, of its client's rate. The connection that takes over waits that much longer.
const MOST_OWN_DEBT: Duration = Duration::from_secs(10);

impl Shard {
    pub(super) fn check_features(&self, envelope: &Envelope) -> Result<(), DisconnectReason> {
        match &self.cx.plan {
            plan if envelope.qos > plan.max_qos => Err(DisconnectReason::QosNotSupported(plan.max_qos)),
            plan if envelope.retain && !plan.retain => Err(DisconnectReason::RetainNotSupported),
            _ => Ok(()),
        }
    }

    /// For a message that has not come in a PUBLISH.
    pub(super) fn check_size(&self, bytes: usize) -> Result<(), DisconnectReason> {
        let (bytes, limit) = (u32::try_from(bytes).unwrap_or(u32::MAX), self.cx.plan.max_packet_size);
        if bytes <= limit { Ok(()) } else { Err(DecodeError::TooLarge { bytes, limit }.into()) }
    }

    /// Counts a publish when it is first seen, and says whether its turn has come.
    #[inline(never)]
    pub(super) fn take_turn(
        &mut self,
        slot: u32,
        envelope: &Envelope,
        pace: Pace,
    ) -> Result<bool, DisconnectReason> {
        self.check_features(envelope)?;
        let booked = self.queues[slot].link().throttle.get_or_insert_default().turn.take();
        let turn = match booked {
            Some(turn) => turn,
            None if pace == Pace::Final => {
                return self.jump_own_line(slot).and_then(|()| self.jump_line()).map(|()| true);
            }
            None => self.book_turn(slot),
        };
        let must_wait = turn > self.cx.now && pace == Pace::Normal;
        if must_wait {
            self.hold_until(slot, turn);
        }
        Ok(!must_wait)
    }

    /// Notes that a publish which has been counted waits. If `turn` is still to come, it is tried again then.
    pub(super) fn hold_until(&mut self, slot: u32, turn: Time) {
        let session = &mut self.queues[slot];
        if let Some(throttle) = &mut session.link().throttle {
            throttle.turn = Some(turn);
            session.set_alarm(&mut self.cx);
        }
    }

    /// Charges the broker's rate for a publish that cannot wait, unless it is too far ahead already.
    pub(super) fn jump_line(&self) -> Result<(), DisconnectReason> {
        let (limit, now) = (self.cx.plan.messages_per_second, self.cx.now);
        let (rate, mut schedule) = (Rate::per_second(limit), self.cx.broker.schedule.lock());
        if schedule.next_turn(rate, now) > now + MOST_DEBT {
            return Err(DisconnectReason::RateExceeded(limit, "messages_per_second"));
        }
        schedule.book(rate, now);
        Ok(())
    }

    fn jump_own_line(&mut self, slot: u32) -> Result<(), DisconnectReason> {
        let (limit, now) = (self.cx.plan.client_messages_per_second, self.cx.now);
        let turn = self.queues[slot]
            .link()
            .throttle
            .get_or_insert_default()
            .schedule
            .book(Rate::per_second(limit), now);
        if turn <= now + MOST_OWN_DEBT {
            Ok(())
        } else {
            Err(DisconnectReason::RateExceeded(limit, "client_messages_per_second"))
        }
    }

    fn book_turn(&mut self, slot: u32) -> Time {
        let (plan, now) = (&self.cx.plan, self.cx.now);
        let throttle = self.queues[slot].link().throttle.get_or_insert_default();
        let own = throttle.schedule.book(Rate::per_second(plan.client_messages_per_second), now);
        let shared = match plan.messages_per_second {
            u64::MAX => now,
            limit => self.cx.broker.schedule.lock().book(Rate::per_second(limit), now),
        };
        let (turn, limit, key) = match own >= shared {
            true => (own, plan.client_messages_per_second, RateKey::Client),
            false => (shared, plan.messages_per_second, RateKey::Broker),
        };
        if turn > now {
            self.queues[slot].note(HistoryEvent::Slowed(u32::try_from(limit).unwrap_or(u32::MAX), key), now);
        }
        turn
    }

    /// For a QoS 1 or 2 publish that fills the server's window or goes beyond it, with `open` before it.
    /// Says whether it must wait for answers that the disk holds back.
    ///
    /// Only what the client cannot have seen answered is counted, so one that keeps to the limit is safe.
    #[cold]
    pub(super) fn check_window(
        &mut self,
        slot: u32,
        qos: QoS,
        packet_id: u16,
        open: u32,
    ) -> Result<bool, DisconnectReason> {
        let (session, plan) = (&mut self.queues[slot], &self.cx.plan);
        let is_new = qos != QoS::ExactlyOnce || !session.received.contains(&packet_id);
        let (limit, link) = (plan.receive_maximum, session.link());
        let (is_told, must_wait) = (link.dialect.version == Version::V5, link.held_answers() >= limit.into());
        match open.cmp(&limit.into()) {
            _ if !is_told && must_wait => session.note(HistoryEvent::HeldBack(limit), self.cx.now),
            _ if !is_told || !is_new => {}
            Ordering::Less if limit > 1 => session.note(HistoryEvent::HeldBack(limit), self.cx.now),
            Ordering::Less => {}
            _ if plan.receive_maximum_exceeded == ReceiveMaximumAction::Disconnect => {
                return Err(DisconnectReason::ReceiveMaximumExceeded(limit));
            }
            Ordering::Equal => session.note(HistoryEvent::Overran(limit), self.cx.now),
            Ordering::Greater => {}
        }
        Ok(must_wait)
    }
}
