//! One shard's counters and its tracer.

use std::sync::Arc;

use super::{DropReason, Ledger, TooManyWatchers, TraceKind, Tracer, Traffic, Watcher};
use crate::types::{QueueHandle, Time};

#[derive(Default)]
pub(crate) struct Accounting {
    ledger: Ledger,
    traffic: Traffic,
    /// The bytes of traffic that have been added to the broker's monthly total.
    reported_bytes: u64,
    /// Bytes of `$SYS` messages that have yet to be written. They do not count as traffic.
    exempt_bytes: u64,
    /// Drops that have yet to be recorded in their session or group.
    new_drops: Vec<(QueueHandle, DropReason, u64)>,
    /// `None` unless somebody is watching, so that the hot path pays one branch.
    tracer: Option<Box<Tracer>>,
}

/// A session with its client id, or a shared group with its filter.
#[derive(Clone, Copy)]
pub(crate) struct QueueLabel<'a> {
    pub handle: QueueHandle,
    pub name: &'a str,
}

/// The ledger.
impl Accounting {
    /// Its `pending` is not filled in.
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    #[inline]
    pub fn count_routed(&mut self, copies: u64) {
        self.ledger.routed += copies;
    }

    #[inline]
    pub fn count_delivered(&mut self, copies: u64) {
        self.ledger.delivered += copies;
    }

    /// Counts copies as dropped: in the ledger, in their queue's own figures and in any trace.
    pub fn count_dropped(
        &mut self,
        queue: QueueLabel,
        topic: Option<&[u8]>,
        reason: DropReason,
        copies: u64,
    ) {
        if copies == 0 {
            return;
        }
        self.ledger.drops.add(reason, copies);
        match self.new_drops.last_mut() {
            Some((last_queue, last_reason, count))
                if *last_queue == queue.handle && *last_reason == reason =>
            {
                *count += copies;
            }
            _ => self.new_drops.push((queue.handle, reason, copies)),
        }
        self.trace(TraceKind::Dropped(reason), queue.name, topic, || match copies {
            1 => reason.description().into(),
            _ => format!("{copies} messages: {}", reason.description()),
        });
    }

    /// Counts copies as dropped in the ledger alone, because their queue is gone or on another worker.
    pub fn count_dropped_elsewhere(&mut self, reason: DropReason, copies: u64) {
        self.ledger.drops.add(reason, copies);
    }

    #[inline]
    pub fn take_new_drops(&mut self) -> Vec<(QueueHandle, DropReason, u64)> {
        std::mem::take(&mut self.new_drops)
    }
}

/// Traffic.
impl Accounting {
    pub fn traffic(&self) -> &Traffic {
        &self.traffic
    }

    pub fn count_connect(&mut self, bytes: usize) {
        self.traffic.connections += 1;
        self.count_packet_in();
        self.count_bytes_in(bytes);
    }

    #[inline]
    pub fn count_packet_in(&mut self) {
        self.traffic.packets_in += 1;
    }

    #[inline]
    pub fn count_bytes_in(&mut self, bytes: usize) {
        self.traffic.bytes_in += bytes as u64;
    }

    #[inline]
    pub fn count_published(&mut self) {
        self.traffic.published += 1;
    }

    #[inline]
    pub fn count_publish_out(&mut self) {
        self.traffic.publishes_out += 1;
    }

    #[inline]
    pub fn count_answer_out(&mut self) {
        self.traffic.answers_out += 1;
    }

    #[inline]
    pub fn count_bytes_out(&mut self, bytes: usize) {
        let exempt = self.exempt_bytes.min(bytes as u64);
        self.exempt_bytes -= exempt;
        self.traffic.bytes_out += bytes as u64 - exempt;
    }

    /// Leaves this many of the bytes that are written next out of the traffic.
    pub fn exempt_bytes_out(&mut self, bytes: usize) {
        self.exempt_bytes += bytes as u64;
    }

    /// Traffic that is not yet in the broker's monthly total.
    pub fn unreported_bytes(&self) -> u64 {
        self.traffic.bytes() - self.reported_bytes
    }

    pub fn take_unreported_bytes(&mut self) -> u64 {
        let bytes = self.unreported_bytes();
        self.reported_bytes += bytes;
        bytes
    }
}

/// Tracing.
impl Accounting {
    pub fn add_watcher(&mut self, watcher: Arc<Watcher>, now: Time) -> Result<(), TooManyWatchers> {
        self.tracer.get_or_insert_with(|| Box::new(Tracer::new(now))).add(watcher)
    }

    pub fn remove_closed_watchers(&mut self) {
        self.tracer.take_if(|tracer| {
            tracer.remove_closed();
            tracer.is_empty()
        });
    }

    /// Sets the time of the trace events that follow.
    #[inline]
    pub fn set_time(&mut self, now: Time) {
        if let Some(tracer) = &mut self.tracer {
            tracer.set_time(now);
        }
    }

    #[inline]
    pub fn is_traced(&self) -> bool {
        self.tracer.is_some()
    }

    #[inline]
    pub fn tracer(&mut self) -> Option<&mut Tracer> {
        self.tracer.as_deref_mut()
    }

    /// Tells any watchers of something that is not a packet.
    #[inline]
    pub fn trace(&self, kind: TraceKind, client_id: &str, topic: Option<&[u8]>, text: impl Fn() -> String) {
        if let Some(tracer) = &self.tracer {
            tracer.event(kind, client_id, topic, &text);
        }
    }
}
