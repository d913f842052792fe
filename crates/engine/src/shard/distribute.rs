//! What happens to a message once it is taken, whoever it is from: quota, log, retained store, recipients.

use std::sync::Arc;

use super::{Queues, Shard};
use crate::broker::QueueId;
use crate::context::Context;
use crate::depths::Room;
use crate::journal::facts::Key;
use crate::journal::{Body, Growth, Origin};
use crate::mail::WIDE_RECIPIENTS;
use crate::message::{Draft, MessageRef};
use crate::retained::Retained;
use crate::routes::{Recipient, Routes};
use crate::time::Owner;
use crate::{DropReason, QueueFull, Quota, TraceKind};

/// What leaving a copy for later costs, as bytes moved. One call can then leave some 32,000, which the
/// broker's other clients wait behind.
const DEFERRED_COPY_BYTES: usize = 8;
/// About what the store counts for each copy or retained message, besides its bytes.
const STORED_OVERHEAD_BYTES: u64 = 48;

/// Who a message is from.
pub(super) struct Sender {
    /// An operator's is empty.
    pub client_id: Arc<str>,
    /// What a trace says of a message that has not come in a PUBLISH.
    pub origin: &'static str,
    /// The session and packet id of a QoS 2 publish, if they must be logged together with it.
    pub exchange: Option<(QueueId, u16)>,
    pub may_wait: bool,
}

/// Why a message has gone to no one.
pub(super) enum Hindrance {
    Quota(Quota),
    /// Whether there is room will be known in a moment. Only for a sender that may wait.
    Unsure,
}

impl From<Quota> for Hindrance {
    fn from(quota: Quota) -> Self {
        Self::Quota(quota)
    }
}

impl Shard {
    /// Leaves the recipients of a topic in the matcher.
    #[inline(always)]
    pub(super) fn find_recipients(&mut self, topic: &[u8], publisher: QueueId, routes: &Routes) {
        if self.matcher.resolve(routes, topic, publisher, self.cx.now) {
            self.recent.note(
                topic,
                !self.matcher.recipients.is_empty() || self.matcher.hidden_by_no_local,
                self.cx.now,
            );
            self.cx.spend(256 + self.matcher.recipients.len() * 16);
        }
    }

    /// Tells any watchers who the recipients just found are. What becomes of each copy follows.
    #[inline]
    fn trace_routing(&self, publisher: &str, message: &MessageRef, origin: &str) {
        self.cx.trace(TraceKind::Routed, publisher, Some(message.topic), || {
            match self.matcher.recipients.len() {
                0 => format!("{origin}no subscription matches"),
                1 => format!("{origin}to 1 subscriber"),
                count => format!("{origin}to {count} subscribers"),
            }
        });
    }

    /// Whether any of the recipients just found needs this message logged.
    #[inline]
    pub(super) fn logs_copies(&self, message: &MessageRef) -> bool {
        message.envelope.qos.is_acknowledged() && !self.matcher.copies.is_empty()
    }

    /// The checks that a will is spared, as it was taken with its connection.
    pub(super) fn check_new_message(&self, message: &MessageRef) -> Result<(), Quota> {
        self.cx.check_traffic()?;
        // An empty message is let through, as it may clear a retained one.
        if self.cx.broker.memory.bytes() >= self.cx.plan.max_memory() && !message.payload.is_empty() {
            return Err(Quota::BrokerMemory(self.cx.plan.max_memory()));
        }
        let takes_room =
            self.logs_copies(message) || (message.envelope.retain && !message.payload.is_empty());
        let has_room = !takes_room
            || self.cx.scribe.has_room_for(message.size() + self.matcher.copies.len(), Growth::New);
        if has_room { Ok(()) } else { Err(Quota::Disk) }
    }

    /// Logs, retains and routes a message, to all the recipients just found or to none.
    ///
    /// The caller still holds the routes, so each subscription gets a retained message either live
    /// or from its replay.
    pub(super) fn distribute(&mut self, mut message: MessageRef, sender: Sender) -> Result<(), Hindrance> {
        let (logs_copies, retain) = (self.logs_copies(&message), message.envelope.retain);
        let is_counted = retain && self.cx.plan.max_retained_messages != u64::MAX;
        let broker = is_counted.then(|| Arc::clone(&self.cx.broker));
        let _turn = broker.as_ref().map(|broker| broker.retaining.lock());
        let growth = self.check_storage(&message)?;
        message.envelope.is_reserved = self.reserve_places(&message, sender.may_wait)?;
        self.trace_routing(&sender.client_id, &message, sender.origin);
        if growth > 0 {
            self.cx.scribe.charge(growth);
        }
        if let Some((session, packet_id)) = sender.exchange {
            self.cx.scribe.put(session, Key::Received(packet_id), &());
        }
        if logs_copies || retain {
            message.envelope.id = self.cx.new_message_id();
            self.cx.spend(message.size() + self.matcher.copies.len());
        }
        let draft = Draft::new(message);
        if retain {
            self.retain(&draft, sender.client_id, logs_copies);
        } else if logs_copies {
            self.cx.scribe.message(
                message.envelope.id,
                &Body::new(&message, None),
                false,
                &self.matcher.copies,
            );
        }
        self.route(&draft);
        Ok(())
    }

    /// Says by how much a message makes the broker's storage grow, if that is limited. One that
    /// replaces a retained message of its own size always fits.
    pub(super) fn check_storage(&self, message: &MessageRef) -> Result<u64, Quota> {
        let (plan, broker, size) = (&self.cx.plan, &self.cx.broker, message.size() as u64);
        let mut growth = 0;
        if message.envelope.retain && !message.payload.is_empty() {
            let retained = broker.retained.read();
            growth = match retained.get(message.topic) {
                Some(old) => size.saturating_sub(old.message.size() as u64),
                None if retained.len() as u64 >= plan.max_retained_messages => {
                    return Err(Quota::Retained(plan.max_retained_messages));
                }
                None => size + STORED_OVERHEAD_BYTES,
            };
            if growth > 0 && broker.host.memory.is_spent() {
                return Err(Quota::Memory);
            }
        }
        if plan.max_storage == u64::MAX {
            return Ok(0);
        }
        let logged = self.matcher.recipients.iter().filter(|recipient| recipient.terms.is_logged);
        let copies = if self.logs_copies(message) { logged.count() as u64 } else { 0 };
        // Each queue is charged for its copy, but the bytes are stored once, so one copy has to fit.
        let needed = growth + copies.min(1) * (size + STORED_OVERHEAD_BYTES);
        match needed == 0 || broker.storage.bytes() + needed <= plan.max_storage {
            true => Ok(growth + copies * (size + STORED_OVERHEAD_BYTES)),
            false => Err(Quota::Storage(plan.max_storage)),
        }
    }

    pub(super) fn reliable_recipients(&self) -> impl Iterator<Item = QueueId> + Clone {
        self.matcher
            .recipients
            .iter()
            .filter(|recipient| recipient.terms.qos.is_acknowledged())
            .map(|recipient| recipient.to.id)
    }

    /// Books a place in each recipient's queue if the plan asks for that, and says whether it has.
    fn reserve_places(&self, message: &MessageRef, may_wait: bool) -> Result<bool, Hindrance> {
        let plan = &self.cx.plan;
        if plan.queue_full != QueueFull::Reject || !message.envelope.qos.is_acknowledged() {
            return Ok(false);
        }
        let (queues, mut depths) = (self.reliable_recipients(), self.cx.broker.depths.lock());
        match depths.room(queues.clone(), plan.max_queued_messages) {
            Room::None => return Err(Quota::Queue(plan.max_queued_messages).into()),
            Room::Unsure if may_wait => return Err(Hindrance::Unsure),
            _ => queues.for_each(|queue| depths.reserve(queue)),
        }
        Ok(true)
    }

    /// Stores or clears a retained message, and logs that together with its copies.
    fn retain(&mut self, draft: &Draft, publisher: Arc<str>, logs_copies: bool) {
        let (message, cx) = (&draft.view, &mut self.cx);
        cx.spend(1024);
        let is_kept = !message.payload.is_empty();
        if is_kept || logs_copies {
            let copies = if logs_copies { &self.matcher.copies[..] } else { &[] };
            let origin = is_kept.then_some(Origin { client_id: &publisher, at: cx.now });
            cx.scribe.message(message.envelope.id, &Body::new(message, origin), is_kept, copies);
        }
        let mut retained = cx.broker.retained.write();
        cx.other_bytes -= retained.bytes();
        if is_kept {
            retained.set(draft.owned(&cx.broker.memory).clone(), publisher, cx.now);
            cx.timers.ring_by(&mut self.retained_alarm, Owner::Retained, retained.next_expired());
        } else if retained.remove(message.topic) {
            cx.scribe.delete(QueueId::NONE, Key::Retained(message.topic));
        }
        cx.other_bytes += retained.bytes();
        // Under the lock, so that the log has a topic's changes in the order in which they were made.
        cx.scribe.submit();
    }

    /// Deletes the retained message on the topic that `choose` gives, and says whether it gave one.
    pub(super) fn delete_retained_at(&mut self, choose: impl FnOnce(&Retained) -> Option<Box<[u8]>>) -> bool {
        let cx = &mut self.cx;
        cx.spend(1024);
        let mut retained = cx.broker.retained.write();
        let Some(topic) = choose(&retained) else { return false };
        cx.other_bytes -= retained.bytes();
        retained.remove(&topic);
        cx.other_bytes += retained.bytes();
        cx.scribe.delete(QueueId::NONE, Key::Retained(&topic));
        cx.scribe.submit();
        true
    }

    #[inline(always)]
    pub(super) fn route(&mut self, draft: &Draft) {
        let Self { matcher, queues, cx, .. } = self;
        cx.traffic.published += 1;

        let later =
            matcher.recipients.len() >= WIDE_RECIPIENTS || cx.post.has_own_batches() || !cx.has_fuel();
        if later || matcher.workers & !(1 << cx.worker) != 0 {
            cx.spend(draft.view.size() + matcher.recipients.len() * DEFERRED_COPY_BYTES);
            cx.post.send_copies(draft, matcher, later, &cx.broker.memory);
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
        if let Some(session) = self.session(to.slot, to.id) {
            session.deliver(draft, &terms, cx);
        } else if let Some(group) = self.group(to) {
            group.deliver(draft, &terms, cx);
        } else {
            cx.spend(0);
            cx.ledger.drops.add(DropReason::SessionEnded, 1);
        }
        if draft.view.envelope.is_reserved && recipient.terms.qos.is_acknowledged() {
            cx.broker.depths.lock().release(to.id);
        }
    }
}
