//! Making each connector's copy of a message: with its provenance, and queued even at QoS 0 where that is wanted.

use weirmq_codec::{PropertyList, QoS};

use crate::broker::QueueRoom;
use crate::context::Context;
use crate::journal::{Growth, STORED_OVERHEAD_BYTES};
use crate::policy::QueueFull;
use crate::routing::Recipient;
use crate::types::{DeliveryOptions, MAX_WORKERS, MessageRef, Provenance};

#[derive(Default)]
pub(super) struct ConnectorCopies {
    last_unix_nanos: u64,
    properties: PropertyList,
}

impl ConnectorCopies {
    /// The message with a new id, and with its [`Provenance`] before its own properties.
    pub fn stamp<'a>(
        &'a mut self,
        mut message: MessageRef<'a>,
        publisher: &str,
        cx: &Context,
    ) -> MessageRef<'a> {
        // The low bits are the worker's number, so no two shards of a broker give out the same time.
        let step = MAX_WORKERS as u64;
        let now = cx.broker.partition().wall_clock.at(cx.now).saturating_mul(1_000_000);
        let earliest = (now / step + 1) * step + u64::from(cx.worker);
        let follows_last = (earliest..earliest + 1_000_000_000).contains(&self.last_unix_nanos);
        self.last_unix_nanos = if follows_last { self.last_unix_nanos + step } else { earliest };

        message.envelope.id = cx.new_message_id();
        let provenance = Provenance {
            unix_nanos: self.last_unix_nanos,
            serial: message.envelope.id.0,
            qos: message.envelope.qos,
            client_id: publisher,
        };
        self.properties.clear();
        provenance.write(&mut self.properties);
        self.properties.append(message.properties);
        MessageRef { properties: self.properties.properties(), ..message }
    }

    /// Frees its scratch space, if a large message has inflated that.
    pub fn shrink(&mut self) {
        if self.properties.properties().as_bytes().len() > 4096 {
            self.properties = PropertyList::default();
        }
    }
}

/// Raises a copy from QoS 0 to QoS 1 if its connector queues those. No publisher is refused for that, so without
/// room it stays at QoS 0.
pub(super) fn queue_if_wanted(message: &mut MessageRef, copy: &mut Recipient, cx: &mut Context) {
    let is_wanted = copy.queued_qos0.is_some_and(|kind| kind.includes(message.envelope.retain));
    if copy.options.qos.min(message.envelope.qos).needs_ack() || !is_wanted {
        return;
    }
    let size = message.size() as u64 + STORED_OVERHEAD_BYTES;
    let queue = copy.to.id;
    let is_too_long = |limit| cx.broker.queue_lengths.lock().room(queue, limit) == QueueRoom::Full;
    let is_full = cx.plan.queue_full == QueueFull::Reject
        && (cx.broker.storage.queued_in(queue) + size > cx.persistent_queue_limit()
            || cx.plan.reject_limit().is_some_and(is_too_long));
    if is_full || cx.storage_left() < size || !cx.journal.has_room_for(message.size(), Growth::New) {
        return;
    }
    if cx.plan.max_storage != u64::MAX {
        cx.journal.add_unreported_storage(size);
    }
    message.envelope.qos = QoS::AtLeastOnce;
    message.envelope.is_reserved = false;
    copy.options = DeliveryOptions { qos: QoS::AtLeastOnce, is_logged: true, ..copy.options.clone() };
}
