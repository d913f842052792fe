//! Flow control of what a client publishes: the server's Receive Maximum, the plan's rates, and open QoS 2 exchanges.

use std::cmp::Ordering;
use std::time::Duration;

use hashbrown::HashTable;
use weirmq_codec::{PacketType, QoS, ReasonCode, Version};

use super::{ConnectedSession, SMALL_TABLE_LEN, Session, hash_packet_id};
use crate::connection::PublishAck;
use crate::context::Context;
use crate::journal::{Growth, StateKey};
use crate::observe::{HistoryEvent, RateKey};
use crate::policy::ReceiveMaximumAction;
use crate::types::{DisconnectReason, Quota, Refusal, Time, table_bytes};

/// How far ahead of `client_messages_per_second` a closing connection's last publishes may go. The connection
/// that takes over waits that much longer.
const MAX_RATE_DEBT: Duration = Duration::from_secs(10);

/// Whether a publish may be handled.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Readiness {
    Now,
    Wait,
}

/// The packet ids of a client's QoS 2 publishes that await their PUBREL. Most sessions never have any.
#[derive(Default)]
pub(super) struct ReceivedIds(Option<Box<HashTable<u16>>>);

impl ReceivedIds {
    #[inline]
    pub fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |ids| ids.len())
    }

    #[inline]
    pub fn memory(&self) -> usize {
        self.0.as_ref().map_or(0, |ids| size_of_val(&**ids) + table_bytes::<u16>(ids.capacity()))
    }

    pub fn shrink(&mut self) {
        self.0.take_if(|ids| ids.is_empty());
        if let Some(ids) = &mut self.0 {
            ids.shrink_to_fit(|&id| hash_packet_id(id));
        }
    }

    #[inline]
    fn contains(&self, packet_id: u16) -> bool {
        self.0
            .as_ref()
            .is_some_and(|ids| ids.find(hash_packet_id(packet_id), |&id| id == packet_id).is_some())
    }

    #[inline]
    fn insert(&mut self, packet_id: u16) {
        self.0
            .get_or_insert_default()
            .entry(hash_packet_id(packet_id), |&id| id == packet_id, |&id| hash_packet_id(id))
            .or_insert(packet_id);
    }

    /// Returns `true` if it was there.
    #[inline]
    fn remove(&mut self, packet_id: u16) -> bool {
        let Some(ids) = &mut self.0 else { return false };
        ids.find_entry(hash_packet_id(packet_id), |&id| id == packet_id).map(|entry| entry.remove()).is_ok()
    }
}

/// QoS 2.
impl Session {
    /// Whether a QoS 2 publish with this id has been taken and awaits its PUBREL.
    #[inline]
    pub fn has_received(&self, packet_id: u16) -> bool {
        self.received.contains(packet_id)
    }

    #[inline]
    pub fn add_received(&mut self, packet_id: u16) {
        self.received.insert(packet_id);
    }

    #[inline]
    pub fn received_count(&self) -> usize {
        self.received.len()
    }

    /// Whether there is room to keep and to log another packet id.
    pub fn check_room_for_received(&self, cx: &Context) -> Result<(), Quota> {
        if !cx.journal.has_room_for(0, Growth::Draining) {
            Err(Quota::Disk)
        } else if self.received.len() >= SMALL_TABLE_LEN && cx.server_memory().is_spent() {
            Err(Quota::Memory)
        } else {
            Ok(())
        }
    }
}

impl ConnectedSession<'_> {
    pub fn handle_pubrel(&mut self, packet_id: u16, cx: &mut Context) -> Result<(), DisconnectReason> {
        let was_open = self.received.remove(packet_id);
        // The client reuses the id after PUBCOMP, so a crash after that must not find it in use.
        let awaits_sync = self.is_persistent();
        if was_open && awaits_sync {
            cx.journal.delete(self.handle.id, StateKey::Received(packet_id));
        }
        let outcome = if was_open { Ok(ReasonCode::SUCCESS) } else { Err(&Refusal::UnknownPacketId) };
        self.connection()
            .writer
            .acknowledge(PublishAck { kind: PacketType::PubComp, packet_id, outcome, awaits_sync }, cx)
    }

    /// Applies the server's Receive Maximum to a QoS 1 or 2 publish. It must wait while a whole window of
    /// acknowledgements is held back for a sync.
    ///
    /// Only what the client cannot have seen acknowledged is counted, so one that keeps to the limit is never blamed.
    #[inline]
    pub fn check_receive_maximum(
        &mut self,
        qos: QoS,
        packet_id: u16,
        cx: &Context,
    ) -> Result<Readiness, DisconnectReason> {
        let received = self.received.len() as u32;
        let writer = &self.connection().writer;
        let open = (received + writer.unseen_pubacks()).max(writer.held_acks());
        if open + 1 < cx.plan.receive_maximum.into() {
            return Ok(Readiness::Now);
        }
        self.check_full_window(qos, packet_id, open, cx)
    }

    /// For a publish that fills the window or goes beyond it, with `open` unacknowledged ones before it.
    #[cold]
    fn check_full_window(
        &mut self,
        qos: QoS,
        packet_id: u16,
        open: u32,
        cx: &Context,
    ) -> Result<Readiness, DisconnectReason> {
        let limit = cx.plan.receive_maximum;
        let is_held_back = self.connection().writer.held_acks() >= limit.into();
        let readiness = if is_held_back { Readiness::Wait } else { Readiness::Now };
        // Only an MQTT 5.0 client has been told the limit.
        if self.connection().version() != Version::V5 {
            if is_held_back {
                self.record(HistoryEvent::ReceiveMaximumReached(limit), cx.now);
            }
            return Ok(readiness);
        }
        if qos == QoS::ExactlyOnce && self.received.contains(packet_id) {
            return Ok(readiness);
        }
        match open.cmp(&limit.into()) {
            Ordering::Less if limit > 1 => self.record(HistoryEvent::ReceiveMaximumReached(limit), cx.now),
            Ordering::Less => {}
            _ if cx.plan.receive_maximum_exceeded == ReceiveMaximumAction::Disconnect => {
                return Err(DisconnectReason::ReceiveMaximumExceeded(limit));
            }
            Ordering::Equal => self.record(HistoryEvent::Overran(limit), cx.now),
            Ordering::Greater => {}
        }
        Ok(readiness)
    }
}

/// Rates. A publish is counted once, when it is first seen, and keeps its time however often it has to wait.
impl ConnectedSession<'_> {
    #[inline(never)]
    pub fn check_rates(&mut self, cx: &mut Context) -> Readiness {
        let booked = self.connection().throttle().take_not_before();
        let not_before = booked.unwrap_or_else(|| self.book_rates(cx));
        if not_before <= cx.now {
            return Readiness::Now;
        }
        self.wait_until(not_before, cx);
        Readiness::Wait
    }

    /// For the last publishes of a connection that is being closed, which cannot wait.
    pub fn count_without_waiting(&mut self, cx: &Context) -> Result<(), DisconnectReason> {
        let throttle = self.connection().throttle();
        if throttle.take_not_before().is_some() {
            return Ok(());
        }
        let limit = cx.plan.client_messages_per_second;
        if throttle.book(limit, cx.now) > cx.now + MAX_RATE_DEBT {
            return Err(DisconnectReason::RateExceeded(limit, "client_messages_per_second"));
        }
        cx.broker.book_immediate_publish(cx.plan.messages_per_second, cx.now)
    }

    /// For a publish that has been counted and must wait. If `not_before` is still to come, it is tried again then.
    pub fn wait_until(&mut self, not_before: Time, cx: &mut Context) {
        if self.connection().has_throttle() {
            self.connection().throttle().set_not_before(not_before);
            self.schedule_timer(cx);
        }
    }

    fn book_rates(&mut self, cx: &Context) -> Time {
        let client_time = self.connection().throttle().book(cx.plan.client_messages_per_second, cx.now);
        let broker_time = cx.broker.book_publish(cx.plan.messages_per_second, cx.now);
        let not_before = client_time.max(broker_time);
        if not_before > cx.now {
            let (limit, key) = if client_time >= broker_time {
                (cx.plan.client_messages_per_second, RateKey::Client)
            } else {
                (cx.plan.messages_per_second, RateKey::Broker)
            };
            self.record(HistoryEvent::Slowed(u32::try_from(limit).unwrap_or(u32::MAX), key), cx.now);
        }
        not_before
    }
}
