//! The QoS 1 and 2 messages that have been sent to a client and not yet acknowledged in full.

use std::time::Duration;

use slab::Slab;

use super::exchanges::Exchanges;
use crate::mail::SharedTag;
use crate::types::{Delivery, Empty, Flight, MessageId, Stage, Time};

/// A larger table is not searched for a run of free ids. A client that left every other id unanswered
/// could make that costly.
const MAX_SEARCHED_CAPACITY: usize = 2048;

/// A session may have this many exchanges open in each direction, however short of memory the server is.
pub(super) const SMALL_TABLE_LEN: usize = 28;

#[derive(Default)]
pub(crate) struct InFlightWindow {
    entries: Exchanges,
    /// It is boxed because most sessions never keep a message.
    kept: Option<Box<Slab<KeptMessage>>>,
    /// How many entries have been sent on the present connection.
    occupied: u16,
    /// How many entries are QoS 2 exchanges.
    qos2_count: u16,
    last_id: u16,
    /// How many of the ids after `last_id` are known to be free.
    free_ahead: u16,
    last_order: u64,
    /// A running average of how long exchanges take, in sixteenths of a millisecond, plus one. 0 if none has ended.
    ack_time: u32,
}

pub(super) struct InFlight {
    packet_id: u16,
    stage: Stage,
    /// It has been sent only on an earlier connection.
    needs_resend: bool,
    /// The low bits of the time at which it was last sent.
    sent_at: u32,
    order: u64,
    /// Its copy in the log, from which a persistent session resends it.
    logged: MessageId,
    /// Its index in [`InFlightWindow::kept`].
    kept: Option<u16>,
}

/// Most entries do not hold their message. A shared message is kept because it may have to go back to its
/// group, and any other only between being read back from the log and being resent.
pub(super) struct KeptMessage {
    pub delivery: Delivery,
    pub shared: Option<SharedTag>,
}

impl Empty for InFlightWindow {
    const EMPTY: &'static Self = &Self {
        entries: Exchanges::NONE,
        kept: None,
        occupied: 0,
        qos2_count: 0,
        last_id: 0,
        free_ahead: 0,
        last_order: 0,
        ack_time: 0,
    };
}

impl InFlight {
    #[inline]
    pub fn packet_id(&self) -> u16 {
        self.packet_id
    }

    pub fn stage(&self) -> Stage {
        self.stage
    }

    pub fn needs_resend(&self) -> bool {
        self.needs_resend
    }

    #[inline]
    pub fn logged_id(&self) -> MessageId {
        self.logged
    }

    #[inline]
    fn take_kept_if(
        &mut self,
        all: &mut Option<Box<Slab<KeptMessage>>>,
        is_taken: impl Fn(&KeptMessage) -> bool,
    ) -> Option<KeptMessage> {
        let all = all.as_mut()?;
        let index = self.kept.take_if(|index| is_taken(&all[usize::from(*index)]))?;
        Some(all.remove(index.into()))
    }
}

/// Reading.
impl InFlightWindow {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether it has never had an entry.
    pub(super) fn is_unused(&self) -> bool {
        self.last_order == 0
    }

    /// How many messages have been sent on the present connection and not acknowledged.
    #[inline]
    pub fn occupied(&self) -> u16 {
        self.occupied
    }

    /// How long exchanges have lately taken.
    pub fn ack_time(&self) -> Option<Duration> {
        self.ack_time.checked_sub(1).map(|sixteenths| Duration::from_millis(sixteenths.into()) / 16)
    }

    /// How long the oldest message on the present connection has been unacknowledged.
    pub fn oldest(&self, now: Time) -> Option<Duration> {
        let sent = self.entries.iter().filter(|entry| !entry.needs_resend);
        sent.map(|entry| Duration::from_millis((now.0 as u32).wrapping_sub(entry.sent_at).into())).max()
    }

    #[inline]
    pub(super) fn has_qos2(&self) -> bool {
        self.qos2_count > 0
    }

    /// Whether another entry would make a large table larger.
    #[inline]
    pub(super) fn must_grow(&self) -> bool {
        self.entries.is_full() && self.entries.len() >= SMALL_TABLE_LEN
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.entries.memory()
            + self.kept.as_ref().map_or(0, |kept| kept.capacity() * size_of::<KeptMessage>())
    }

    #[inline]
    pub(super) fn get(&self, packet_id: u16) -> Option<&InFlight> {
        self.entries.get(packet_id)
    }

    pub(super) fn kept_message(&self, entry: &InFlight) -> Option<&KeptMessage> {
        self.kept.as_ref()?.get(entry.kept?.into())
    }

    pub(super) fn count_at(&self, stage: Stage) -> usize {
        self.entries.iter().filter(|entry| entry.stage == stage).count()
    }

    /// The open exchanges, in the order in which they were last sent.
    pub(super) fn in_order(&self) -> Vec<Flight> {
        let mut entries: Vec<_> = self.entries.iter().collect();
        entries.sort_unstable_by_key(|entry| entry.order);
        entries.into_iter().map(|entry| Flight { packet_id: entry.packet_id, stage: entry.stage }).collect()
    }
}

/// Changing.
impl InFlightWindow {
    /// The next free packet id. Ids go round, so a stray acknowledgement rarely hits a later message.
    ///
    /// New messages are sent only after all resends, so room in the window means that an id is free.
    #[inline]
    pub(super) fn next_id(&mut self) -> u16 {
        if self.free_ahead == 0 {
            self.find_free_ids();
        }
        self.last_id += 1;
        self.free_ahead -= 1;
        self.last_id
    }

    /// Moves `last_id` to just before a free id, and counts how many follow in a row, so that those need no look-up.
    #[inline(never)]
    fn find_free_ids(&mut self) {
        self.last_id %= u16::MAX;
        while self.get(self.last_id + 1).is_some() {
            self.last_id = (self.last_id + 1) % u16::MAX;
        }
        if self.entries.search_cost() > MAX_SEARCHED_CAPACITY {
            self.free_ahead = 1;
            return;
        }
        let distances = self.entries.iter().filter_map(|entry| entry.packet_id.checked_sub(self.last_id + 1));
        self.free_ahead = distances.min().unwrap_or(u16::MAX - self.last_id);
    }

    /// Adds an exchange from before a restart.
    pub(super) fn recover(&mut self, flight: Flight, logged: MessageId, now: Time) {
        // After a repair of the log, the end of an earlier exchange with this id may be missing.
        if let Some(earlier) = self.get(flight.packet_id) {
            self.finish(flight.packet_id, earlier.stage);
        }
        self.free_ahead = 0;
        self.insert(flight, logged, None, now);
    }

    /// Holds a message for the entry that is inserted next.
    #[inline]
    pub(super) fn keep(&mut self, message: KeptMessage) -> u16 {
        keep(&mut self.kept, message)
    }

    /// The packet id must be from [`Self::next_id`], and `kept` from [`Self::keep`].
    #[inline(always)]
    pub(super) fn insert(&mut self, flight: Flight, logged: MessageId, kept: Option<u16>, now: Time) {
        let Flight { packet_id, stage } = flight;
        self.occupied += 1;
        self.qos2_count += u16::from(stage != Stage::AtLeastOnce);
        self.last_order += 1;
        let entry = InFlight {
            packet_id,
            stage,
            needs_resend: false,
            sent_at: now.0 as u32,
            order: self.last_order,
            logged,
            kept,
        };
        self.entries.insert(entry);
    }

    /// Ends the exchange with this id, if it is at this stage.
    #[inline(always)]
    pub(super) fn finish(&mut self, packet_id: u16, stage: Stage) -> Option<(InFlight, Option<KeptMessage>)> {
        let mut entry = self.entries.remove_if(packet_id, |entry| entry.stage == stage)?;
        self.occupied -= u16::from(!entry.needs_resend);
        self.qos2_count -= u16::from(stage != Stage::AtLeastOnce);
        debug_assert!(usize::from(self.occupied.max(self.qos2_count)) <= self.entries.len());
        let kept = entry.take_kept_if(&mut self.kept, |_| true);
        Some((entry, kept))
    }

    /// Ends the QoS 1 exchanges of shared messages, and returns those messages in the order in which they were sent.
    pub(super) fn take_shared_at_qos1(&mut self) -> Vec<(SharedTag, Delivery)> {
        let mut taken = Vec::new();
        if self.kept.as_ref().is_none_or(|kept| kept.is_empty()) {
            return taken;
        }
        for Flight { packet_id, .. } in self.in_order() {
            let tag = self.get(packet_id).and_then(|entry| self.kept_message(entry)?.shared);
            if let Some(tag) = tag
                && let Some((_, Some(kept))) = self.finish(packet_id, Stage::AtLeastOnce)
            {
                taken.push((tag, kept.delivery));
            }
        }
        taken
    }

    /// Adds a finished exchange to the average time, and returns how many milliseconds it took.
    #[inline]
    pub(super) fn measure(&mut self, entry: &InFlight, now: Time) -> u32 {
        let took_ms = (now.0 as u32).wrapping_sub(entry.sent_at).min(u32::MAX >> 8);
        let sample = took_ms * 16 + 1;
        self.ack_time = if self.ack_time == 0 { sample } else { (self.ack_time * 3 + sample) / 4 };
        took_ms
    }

    /// If this PUBREC calls for a PUBREL, returns the id of the copy in the log.
    #[inline]
    pub(super) fn handle_pubrec(&mut self, packet_id: u16, now: Time) -> Option<MessageId> {
        let entry = self.entries.get_mut(packet_id).filter(|entry| entry.stage != Stage::AtLeastOnce)?;
        self.last_order += 1;
        entry.order = self.last_order;
        entry.stage = Stage::Released;
        let logged = entry.logged;
        self.mark_sent(packet_id, now);
        Some(logged)
    }

    /// Keeps a message that has been read back from the log, until it has been resent.
    pub(super) fn keep_for_resend(&mut self, packet_id: u16, delivery: Delivery) {
        let entry = self.entries.get_mut(packet_id);
        if let Some(entry) = entry.filter(|entry| entry.needs_resend && entry.logged == delivery.logged_id())
        {
            entry.kept.get_or_insert_with(|| keep(&mut self.kept, KeptMessage { delivery, shared: None }));
        }
    }

    /// Records that an exchange has been taken up on the present connection.
    #[inline]
    pub(super) fn mark_sent(&mut self, packet_id: u16, now: Time) {
        let Some(entry) = self.entries.get_mut(packet_id) else {
            return;
        };
        if entry.needs_resend {
            entry.needs_resend = false;
            entry.sent_at = now.0 as u32;
            self.occupied += 1;
        }
        entry.take_kept_if(&mut self.kept, |kept| kept.shared.is_none());
    }

    /// Marks everything as due to be sent again.
    pub(super) fn handle_disconnect(&mut self) {
        debug_assert_eq!(
            usize::from(self.occupied),
            self.entries.iter().filter(|entry| !entry.needs_resend).count()
        );
        debug_assert_eq!(usize::from(self.qos2_count), self.len() - self.count_at(Stage::AtLeastOnce));
        self.occupied = 0;
        self.ack_time = 0;
        for entry in self.entries.iter_mut() {
            entry.needs_resend = true;
            entry.take_kept_if(&mut self.kept, |kept| kept.shared.is_none());
        }
    }

    pub(super) fn shrink(&mut self) {
        self.entries.shrink();
        self.kept.take_if(|kept| kept.is_empty());
        if let Some(kept) = &mut self.kept {
            kept.shrink_to_fit();
        }
    }
}

/// The index fits, as there are no more kept messages than packet ids.
#[inline]
fn keep(all: &mut Option<Box<Slab<KeptMessage>>>, kept: KeptMessage) -> u16 {
    all.get_or_insert_default().insert(kept) as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_go_round_in_order_and_pass_over_those_in_flight() {
        for stuck in [vec![], vec![1, 2, 9, 65_535], Vec::from_iter((1..9000).step_by(2))] {
            let mut window = InFlightWindow::default();
            for &packet_id in &stuck {
                window.recover(Flight { packet_id, stage: Stage::AtLeastOnce }, MessageId::NONE, Time(0));
            }
            let free = (1..=u16::MAX).filter(|id| stuck.binary_search(id).is_err());
            for expected in free.cycle().take(140_000) {
                assert_eq!(window.next_id(), expected);
                let flight = Flight { packet_id: expected, stage: Stage::AtLeastOnce };
                window.insert(flight, MessageId::NONE, None, Time(0));
                assert!(window.finish(expected, Stage::AtLeastOnce).is_some());
            }
        }
    }
}
