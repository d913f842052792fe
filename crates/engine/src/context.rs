//! What every session and group of a shard works with.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use weirmq_codec::PropertyList;

use crate::broker::QueueHandle;
use crate::journal::{Growth, JournalWriter, MessageId};
use crate::mail::Outbox;
use crate::observe::trace::Tracer;
use crate::types::message::Delivery;
use crate::types::time::Timers;
use crate::{Broker, ConnectionId, DisconnectReason, Ledger, Output, Plan, Time, Token};
use crate::{DropReason, Quota, TraceKind, Traffic};

/// The work that one call into a shard may do: a unit for each packet, copy, or 64 bytes moved.
/// It comes to about 50 microseconds, which is how finely brokers can take turns.
pub(crate) const FUEL: isize = 4096;
const BYTES_PER_FUEL: usize = 64;

pub(crate) struct Context {
    pub broker: Arc<Broker>,
    pub plan: Plan,
    /// See [`Plan::is_strict`].
    pub is_strict: bool,
    /// Goes up when a plan takes back something that CONNACK has announced.
    pub announcement: u16,
    pub worker: u8,
    pub now: Time,
    pub fuel: isize,
    pub ledger: Ledger,
    pub timers: Timers,
    pub post: Outbox,
    pub journal: JournalWriter,
    /// What the heads of all queues hold.
    pub head_bytes: usize,
    /// What the QoS 0 messages in all queues hold.
    pub plain_bytes: usize,
    /// The bytes of PUBLISH packets made since [`crate::Shard::begin_flush`].
    pub unflushed_bytes: usize,
    pub traffic: Traffic,
    /// The bytes of traffic that have been reported.
    pub reported_bytes: u64,
    /// Bytes of `$SYS` messages that have yet to be written. They are not counted as traffic.
    pub free_bytes: u64,
    /// Drops that have yet to be noted for their session or group.
    pub drops: Vec<(QueueHandle, DropReason, u64)>,
    pub tap: Option<Box<Tracer>>,
    pub events: VecDeque<Event>,
    /// Connections with output for the end of the round.
    pub dirty: VecDeque<ConnectionId>,
    pub replays_started: u64,
    /// Scratch space for the properties of one outgoing PUBLISH.
    pub own_properties: PropertyList,
}

impl Context {
    /// Charges for one step that moved this many bytes.
    #[inline]
    pub fn spend(&mut self, bytes: usize) {
        self.fuel -= 1 + (bytes / BYTES_PER_FUEL) as isize;
    }

    #[inline]
    pub fn has_fuel(&self) -> bool {
        self.fuel > 0
    }

    #[inline]
    pub fn new_message_id(&self) -> MessageId {
        self.broker.host.new_message_id(self.worker)
    }

    pub fn check_traffic(&self) -> Result<(), Quota> {
        let used =
            self.broker.month_bytes.load(Ordering::Relaxed) + self.traffic.bytes() - self.reported_bytes;
        if used < self.plan.monthly_traffic { Ok(()) } else { Err(Quota::Traffic(self.plan.monthly_traffic)) }
    }

    /// Whether the plan and the disk have room for another copy in the log.
    pub fn may_log_more(&self) -> bool {
        self.broker.storage.bytes() < self.plan.max_storage
            && !self.journal.is_behind()
            && self.journal.has_room_for(0, Growth::New)
    }

    /// The bytes of messages that one queue may hold.
    #[inline]
    pub fn queue_share(&self) -> u64 {
        self.plan.queue_share(self.broker.host.journal.capacity())
    }

    #[inline]
    pub fn persistent_queue_limit(&self) -> u64 {
        self.plan.persistent_queue_limit(self.broker.host.journal.capacity(), self.storage_left())
    }

    /// The bytes that the plan and the disk still take.
    pub fn storage_left(&self) -> u64 {
        self.plan.max_storage.saturating_sub(self.broker.storage.bytes()).min(self.journal.room(Growth::New))
    }

    /// Adds this shard's latest traffic to the broker's.
    pub fn report_use(&mut self) {
        let bytes = self.traffic.bytes();
        let old_bytes = std::mem::replace(&mut self.reported_bytes, bytes);
        if bytes != old_bytes {
            self.broker.month_bytes.fetch_add(bytes - old_bytes, Ordering::Relaxed);
        }
        let mut report = self.broker.reports[usize::from(self.worker)].lock();
        report.get_or_insert_default().update(&self.traffic, &self.ledger, self.now);
    }

    /// Tells any watchers of something that is not a packet.
    #[inline]
    pub fn trace(&self, kind: TraceKind, client_id: &str, topic: Option<&[u8]>, text: impl Fn() -> String) {
        if let Some(tap) = &self.tap {
            tap.note(self.now, kind, client_id, topic, &text);
        }
    }

    /// Accounts for a copy that will not be sent, in the log too.
    pub fn drop_copy(&mut self, holder: QueueLabel, delivery: &Delivery, reason: DropReason) {
        self.journal.done(holder.0.id, delivery.logged_id());
        self.count_dropped(holder, Some(delivery.message.view().topic), reason, 1);
    }

    /// Accounts for copies in the ledger, in their holder's own figures and in any trace.
    pub fn count_dropped(
        &mut self,
        QueueLabel(address, name): QueueLabel,
        topic: Option<&[u8]>,
        reason: DropReason,
        copies: u64,
    ) {
        if copies == 0 {
            return;
        }
        self.ledger.drops.add(reason, copies);
        match self.drops.last_mut() {
            Some((holder, same, count)) if *holder == address && *same == reason => *count += copies,
            _ => self.drops.push((address, reason, copies)),
        }
        self.trace(TraceKind::Dropped(reason), name, topic, || match copies {
            1 => reason.name().into(),
            _ => format!("{}, {copies} messages", reason.name()),
        });
    }
}

/// A session with its client id, or a shared group with its filter.
#[derive(Clone, Copy)]
pub(crate) struct QueueLabel<'a>(pub QueueHandle, pub &'a str);

/// Something that a connection's owner must do at once.
#[derive(Debug)]
pub enum Event {
    /// Write its output now: there is too much to keep until the round ends.
    Flush(Token),
    /// Its input is wanted again, after [`crate::Flow::Hold`].
    Read(Token),
    /// The engine is done with it. Write what is left and close it.
    Close { token: Token, output: Output, cause: DisconnectReason },
}
