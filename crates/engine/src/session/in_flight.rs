//! Unfinished QoS 1 and 2 exchanges, by packet id.

use std::hash::{BuildHasherDefault, Hasher};
use std::time::Duration;

use hashbrown::{HashSet, HashTable};
use slab::Slab;

use crate::Time;
use crate::journal::{Flight, MessageId};
use crate::shared::SharedTag;
use crate::types::message::Delivery;

/// In a larger table, a client that leaves every other id unanswered could make the search for free ones costly.
const MOST_SEARCHED: usize = 2048;

/// A session may have this many exchanges open in each direction, however short of memory the server is.
pub(crate) const SMALL_TABLE: usize = 28;

/// The packet ids of a client's QoS 2 publishes that await their PUBREL.
pub(crate) type Received = HashSet<u16, BuildHasherDefault<IdHasher>>;

/// Messages sent to a client and not yet acknowledged in full.
#[derive(Default)]
pub(crate) struct InFlightWindow {
    entries: HashTable<InFlight>,
    /// The messages that some entries keep. It is boxed because most sessions never have one.
    kept: Option<Box<Slab<Kept>>>,
    /// Entries that have been sent on the present connection.
    occupied: u16,
    /// Entries that are QoS 2 exchanges.
    exactly_once: u16,
    last_id: u16,
    /// How many of the ids after that are known to be free.
    free_ahead: u16,
    last_order: u64,
    /// A running average of how long exchanges take, in sixteenths of a millisecond, plus one. 0 if none has ended.
    ack_time: u32,
}

pub(crate) struct InFlight {
    packet_id: u16,
    pub stage: Stage,
    /// Sent on an earlier connection only.
    pub needs_resend: bool,
    /// The low bits of the time at which it was last sent.
    sent_at: u32,
    order: u64,
    /// Its copy in the log, from which a lasting session resends it.
    pub logged: MessageId,
    /// Its place in [`InFlightWindow::kept`].
    kept: Option<u16>,
}

/// A job, which may have to go back to its group, or a message that is about to be resent.
pub(crate) struct Kept {
    pub delivery: Delivery,
    pub job: Option<SharedTag>,
}

/// How far an exchange has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Stage {
    /// Awaits PUBACK.
    AtLeastOnce,
    /// Awaits PUBREC.
    ExactlyOnce,
    /// Awaits PUBCOMP.
    Released,
}

impl InFlightWindow {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether a client with this Receive Maximum can take another message.
    #[inline]
    pub fn has_room(&self, receive_maximum: u16) -> bool {
        self.occupied < receive_maximum
    }

    pub fn occupied(&self) -> u16 {
        self.occupied
    }

    /// Whether any QoS 2 exchange is open.
    #[inline]
    pub fn has_exactly_once(&self) -> bool {
        self.exactly_once > 0
    }

    /// Whether another entry would make a large table larger.
    #[inline]
    pub fn must_grow(&self) -> bool {
        self.entries.len() == self.entries.capacity() && self.entries.len() >= SMALL_TABLE
    }

    #[inline]
    pub fn memory(&self) -> usize {
        self.entries.allocation_size()
            + self.kept.as_ref().map_or(0, |kept| kept.capacity() * size_of::<Kept>())
    }

    /// The next free packet id. Ids go round, so a stray acknowledgement rarely hits a later message.
    ///
    /// New messages only follow all resends, so room in the window means that an id is free.
    #[inline]
    pub fn next_id(&mut self) -> u16 {
        if self.free_ahead == 0 {
            self.find_free_ids();
        }
        (self.last_id, self.free_ahead) = (self.last_id + 1, self.free_ahead - 1);
        self.last_id
    }

    /// Moves on to just before a free id, and counts how many follow in a row, so that they need no lookup.
    #[inline(never)]
    fn find_free_ids(&mut self) {
        self.last_id %= u16::MAX;
        while self.get(self.last_id + 1).is_some() {
            self.last_id = (self.last_id + 1) % u16::MAX;
        }
        let distances = self.entries.iter().filter_map(|entry| entry.packet_id.checked_sub(self.last_id + 1));
        self.free_ahead = match self.entries.capacity() {
            ..=MOST_SEARCHED => distances.min().unwrap_or(u16::MAX - self.last_id),
            _ => 1,
        };
    }

    /// Takes back an exchange from before a restart.
    pub fn restore(&mut self, packet_id: u16, stage: Stage, logged: MessageId, now: Time) {
        self.free_ahead = 0;
        self.insert(Flight { packet_id, stage }, logged, None, now);
    }

    /// The id must be from [`Self::next_id`].
    #[inline]
    pub fn insert(&mut self, flight: Flight, logged: MessageId, kept: Option<Kept>, now: Time) {
        let (Flight { packet_id, stage }, kept) = (flight, kept.map(|kept| keep(&mut self.kept, kept)));
        self.occupied += 1;
        self.exactly_once += u16::from(stage != Stage::AtLeastOnce);
        self.last_order += 1;
        let (sent_at, order) = (now.0 as u32, self.last_order);
        let entry = InFlight { packet_id, stage, needs_resend: false, sent_at, order, logged, kept };
        self.entries.insert_unique(hash(packet_id), entry, |other| hash(other.packet_id));
    }

    #[inline]
    pub fn get(&self, packet_id: u16) -> Option<&InFlight> {
        self.entries.find(hash(packet_id), |entry| entry.packet_id == packet_id)
    }

    pub fn keeps_messages(&self) -> bool {
        self.kept.as_ref().is_some_and(|kept| !kept.is_empty())
    }

    pub fn kept(&self, entry: &InFlight) -> Option<&Kept> {
        self.kept.as_ref()?.get(entry.kept?.into())
    }

    #[inline]
    fn get_mut(&mut self, packet_id: u16) -> Option<&mut InFlight> {
        self.entries.find_mut(hash(packet_id), |entry| entry.packet_id == packet_id)
    }

    /// Ends the exchange with this id, if it is at this stage.
    #[inline]
    pub fn finish(&mut self, packet_id: u16, stage: Stage) -> Option<(InFlight, Option<Kept>)> {
        let is_it = |entry: &InFlight| entry.packet_id == packet_id && entry.stage == stage;
        let (mut entry, _) = self.entries.find_entry(hash(packet_id), is_it).ok()?.remove();
        self.occupied -= u16::from(!entry.needs_resend);
        self.exactly_once -= u16::from(stage != Stage::AtLeastOnce);
        let kept = entry.take_kept_if(&mut self.kept, |_| true);
        Some((entry, kept))
    }

    /// Takes an exchange that the client has finished into the average, and returns its milliseconds.
    #[inline]
    pub fn time(&mut self, entry: &InFlight, now: Time) -> u32 {
        let took_ms = (now.0 as u32).wrapping_sub(entry.sent_at).min(u32::MAX >> 8);
        let sample = took_ms * 16 + 1;
        self.ack_time = if self.ack_time == 0 { sample } else { (self.ack_time * 3 + sample) / 4 };
        took_ms
    }

    pub fn ack_time(&self) -> Option<Duration> {
        self.ack_time.checked_sub(1).map(|sixteenths| Duration::from_millis(sixteenths.into()) / 16)
    }

    /// How long the oldest message on the present connection has been unacknowledged.
    pub fn oldest(&self, now: Time) -> Option<Duration> {
        let sent = self.entries.iter().filter(|entry| !entry.needs_resend);
        sent.map(|entry| Duration::from_millis((now.0 as u32).wrapping_sub(entry.sent_at).into())).max()
    }

    /// Notes a PUBREC. If it calls for a PUBREL, returns the id of the copy in the log.
    #[inline]
    pub fn release(&mut self, packet_id: u16, now: Time) -> Option<MessageId> {
        self.last_order += 1;
        let order = self.last_order;
        let entry = self.get_mut(packet_id).filter(|entry| entry.stage != Stage::AtLeastOnce)?;
        (entry.stage, entry.order) = (Stage::Released, order);
        let logged = entry.logged;
        self.mark_sent(packet_id, now);
        Some(logged)
    }

    /// Holds a message that has been read back, until it has been resent.
    pub fn lend(&mut self, packet_id: u16, delivery: Delivery) {
        let is_wanted = |entry: &InFlight| {
            entry.packet_id == packet_id && entry.needs_resend && entry.logged == delivery.logged_id()
        };
        if let Some(entry) = self.entries.find_mut(hash(packet_id), is_wanted) {
            entry.kept.get_or_insert_with(|| keep(&mut self.kept, Kept { delivery, job: None }));
        }
    }

    #[inline]
    pub fn mark_sent(&mut self, packet_id: u16, now: Time) {
        if let Some(entry) = self.entries.find_mut(hash(packet_id), |entry| entry.packet_id == packet_id) {
            if std::mem::take(&mut entry.needs_resend) {
                (self.occupied, entry.sent_at) = (self.occupied + 1, now.0 as u32);
            }
            entry.take_kept_if(&mut self.kept, |kept| kept.job.is_none());
        }
    }

    /// Marks everything as due to be sent again.
    pub fn handle_disconnect(&mut self) {
        (self.occupied, self.ack_time) = (0, 0);
        for entry in self.entries.iter_mut() {
            entry.needs_resend = true;
            entry.take_kept_if(&mut self.kept, |kept| kept.job.is_none());
        }
    }

    pub fn count_at(&self, stage: Stage) -> usize {
        self.entries.iter().filter(|entry| entry.stage == stage).count()
    }

    /// The packet ids and stages, in the order in which they were last sent.
    pub fn in_order(&self) -> Vec<(u16, Stage)> {
        let mut entries: Vec<_> = self.entries.iter().collect();
        entries.sort_unstable_by_key(|entry| entry.order);
        entries.into_iter().map(|entry| (entry.packet_id, entry.stage)).collect()
    }

    pub fn shrink(&mut self) {
        self.entries.shrink_to_fit(|entry| hash(entry.packet_id));
        self.kept.take_if(|kept| {
            kept.shrink_to_fit();
            kept.is_empty()
        });
    }
}

/// There are no more places than packet ids.
#[inline]
fn keep(all: &mut Option<Box<Slab<Kept>>>, kept: Kept) -> u16 {
    all.get_or_insert_default().insert(kept) as u16
}

impl InFlight {
    #[inline]
    fn take_kept_if(
        &mut self,
        all: &mut Option<Box<Slab<Kept>>>,
        goes: impl Fn(&Kept) -> bool,
    ) -> Option<Kept> {
        let all = all.as_mut()?;
        let place = self.kept.take_if(|place| goes(&all[usize::from(*place)]))?;
        Some(all.remove(place.into()))
    }
}

/// Gives consecutive ids different buckets. With 65,535 keys in all, few can collide.
#[inline]
fn hash(packet_id: u16) -> u64 {
    u64::from(packet_id).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

#[derive(Default)]
pub(crate) struct IdHasher(u64);

impl Hasher for IdHasher {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.iter().rfold(self.0, |id, &byte| id << 8 | u64::from(byte));
    }

    #[inline]
    fn finish(&self) -> u64 {
        hash(self.0 as u16)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_go_round_in_order_and_pass_over_those_in_flight() {
        for stuck in [vec![], vec![1, 2, 9, 65_535], Vec::from_iter((1..9000).step_by(2))] {
            let mut window = InFlightWindow::default();
            stuck.iter().for_each(|&id| window.restore(id, Stage::AtLeastOnce, MessageId::NONE, Time(0)));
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
