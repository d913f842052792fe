//! Messages that wait for one session or shared group.

use std::collections::VecDeque;
use std::time::Duration;

use crate::context::Context;
use crate::message::Delivery;
use crate::{DropReason, Time};

/// The QoS 0 messages that may wait for one recipient, in bytes. Later ones are dropped.
const PLAIN_BUDGET_BYTES: usize = 8 << 20;
/// A sweep for expired messages reads the whole queue, so it runs no more often than this.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Keeps the order of arrival, except that QoS 0 may pass messages that wait for a window.
///
/// A *position* is the number of QoS 1 and 2 messages that came before.
pub(crate) struct Queue {
    /// QoS 1 and 2, with their positions.
    reliable: VecDeque<(u64, Delivery)>,
    /// QoS 0, likewise.
    plain: VecDeque<(u64, Delivery)>,
    plain_bytes: usize,
    end: u64,
    sweep_at: Time,
}

impl Default for Queue {
    fn default() -> Self {
        Self {
            reliable: VecDeque::new(),
            plain: VecDeque::new(),
            plain_bytes: 0,
            end: 0,
            sweep_at: Time::NEVER,
        }
    }
}

impl Queue {
    pub fn len(&self) -> u64 {
        (self.reliable.len() + self.plain.len()) as u64
    }

    /// The position of the first QoS 1 or 2 message that waits.
    pub fn front(&self) -> u64 {
        self.reliable.front().map_or(self.end, |&(position, _)| position)
    }

    /// The position that the next message will get.
    pub fn end(&self) -> u64 {
        self.end
    }

    /// When [`Self::sweep`] has work to do.
    pub fn sweep_at(&self) -> Time {
        self.sweep_at
    }

    /// Adds a message. Returns `false` if a limit dropped it, or an older one to make room.
    pub fn push(&mut self, delivery: Delivery, cx: &mut Context) -> bool {
        cx.spend(delivery.message.size());
        self.note_expiry(delivery.message.envelope.expires, cx.now);
        if !delivery.terms.qos.is_acknowledged() {
            if self.plain_bytes >= PLAIN_BUDGET_BYTES {
                cx.ledger.count_dropped(DropReason::SlowConsumer, 1);
                return false;
            }
            self.plain_bytes += delivery.weight();
            self.plain.push_back((self.end, delivery));
            return true;
        }
        self.reliable.push_back((self.end, delivery));
        self.end += 1;
        let is_over = self.reliable.len() as u64 > cx.plan.max_queued_messages;
        if is_over {
            self.reliable.pop_front();
            cx.ledger.count_dropped(DropReason::QueueFull, 1);
        }
        !is_over
    }

    /// The next QoS 0 message, if nothing is ahead of it or if it may `pass` what is.
    pub fn pop_plain(&mut self, pass: bool) -> Option<Delivery> {
        let front = self.front();
        let (_, delivery) = self.plain.pop_front_if(|(position, _)| pass || *position <= front)?;
        self.plain_bytes -= delivery.weight();
        Some(delivery)
    }

    pub fn pop_reliable(&mut self) -> Option<Delivery> {
        self.reliable.pop_front().map(|(_, delivery)| delivery)
    }

    /// Drops the QoS 0 messages, which are not kept for anyone who is away.
    pub fn handle_offline(&mut self, cx: &mut Context) {
        cx.ledger.count_dropped(DropReason::Offline, self.plain.len() as u64);
        (self.plain, self.plain_bytes) = (VecDeque::new(), 0);
    }

    /// Frees the messages that have expired.
    pub fn sweep(&mut self, cx: &mut Context) {
        if cx.now < self.sweep_at {
            return;
        }
        let (before, mut soonest) = (self.len(), Time::NEVER);
        for lane in [&mut self.reliable, &mut self.plain] {
            lane.retain(|(_, delivery)| delivery.message.envelope.expires >= cx.now);
            lane.shrink_to(lane.len() * 2);
            soonest = lane.iter().fold(soonest, |soonest, (_, d)| soonest.min(d.message.envelope.expires));
        }
        self.plain_bytes = self.plain.iter().map(|(_, delivery)| delivery.weight()).sum();
        self.sweep_at = Time::NEVER;
        self.note_expiry(soonest, cx.now);
        cx.spend(before as usize * 16);
        cx.ledger.count_dropped(DropReason::Expired, before - self.len());
    }

    fn note_expiry(&mut self, expires: Time, now: Time) {
        if expires < self.sweep_at {
            self.sweep_at = self.sweep_at.min(Time(expires.0 + 1).max(now + SWEEP_INTERVAL));
        }
    }
}
