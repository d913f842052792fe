//! Unfinished QoS 1 and 2 exchanges, by packet id.

use std::hash::{BuildHasherDefault, Hasher};

use hashbrown::{HashMap, HashSet};

use crate::group::JobTag;
use crate::journal::MessageId;
use crate::message::Delivery;

/// The packet ids of a client's QoS 2 publishes that await their PUBREL.
pub(crate) type Received = HashSet<u16, BuildHasherDefault<IdHasher>>;

/// Messages sent to a client and not yet acknowledged in full.
#[derive(Default)]
pub(crate) struct Window {
    entries: HashMap<u16, InFlight, BuildHasherDefault<IdHasher>>,
    /// Entries that have been sent on the present connection.
    occupied: u16,
    last_id: u16,
    last_order: u64,
}

pub(crate) struct InFlight {
    pub stage: Stage,
    /// Sent on an earlier connection only.
    pub needs_resend: bool,
    order: u64,
    /// Its copy in the log, from which a lasting session resends it.
    pub logged: MessageId,
    /// Only for a job, which may have to go back to its group, and for a message about to be resent.
    pub kept: Option<Box<Kept>>,
}

pub(crate) struct Kept {
    pub delivery: Delivery,
    pub job: Option<JobTag>,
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

impl Window {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether a client with this Receive Maximum can take another message.
    #[inline]
    pub fn has_room(&self, receive_maximum: u16) -> bool {
        self.occupied < receive_maximum
    }

    /// The next free packet id. Ids go round, so a stray acknowledgement rarely hits a later message.
    ///
    /// New messages only follow all resends, so room in the window means that an id is free.
    #[inline]
    pub fn next_id(&mut self) -> u16 {
        loop {
            self.last_id = self.last_id.checked_add(1).unwrap_or(1);
            if !self.entries.contains_key(&self.last_id) {
                return self.last_id;
            }
        }
    }

    #[inline]
    pub fn insert(&mut self, packet_id: u16, stage: Stage, logged: MessageId, kept: Option<Box<Kept>>) {
        self.occupied += 1;
        self.last_order += 1;
        self.entries
            .insert(packet_id, InFlight { stage, needs_resend: false, order: self.last_order, logged, kept });
    }

    pub fn get(&self, packet_id: u16) -> Option<&InFlight> {
        self.entries.get(&packet_id)
    }

    /// Ends the exchange with this id, if it is at this stage.
    #[inline]
    pub fn finish(&mut self, packet_id: u16, stage: Stage) -> Option<InFlight> {
        let hashbrown::hash_map::Entry::Occupied(entry) = self.entries.entry(packet_id) else { return None };
        let entry = (entry.get().stage == stage).then(|| entry.remove())?;
        self.occupied -= u16::from(!entry.needs_resend);
        Some(entry)
    }

    /// Notes a PUBREC. If it calls for a PUBREL, returns the id of the copy in the log.
    #[inline]
    pub fn release(&mut self, packet_id: u16) -> Option<MessageId> {
        let entry = self.entries.get_mut(&packet_id).filter(|entry| entry.stage != Stage::AtLeastOnce)?;
        self.last_order += 1;
        (entry.stage, entry.order) = (Stage::Released, self.last_order);
        let logged = entry.logged;
        self.mark_sent(packet_id);
        Some(logged)
    }

    /// Holds a message that has been read back, until it has been resent.
    pub fn lend(&mut self, packet_id: u16, delivery: Delivery) {
        let is_wanted = |entry: &&mut InFlight| entry.needs_resend && entry.logged == delivery.logged_id();
        if let Some(entry) = self.entries.get_mut(&packet_id).filter(is_wanted) {
            entry.kept.get_or_insert_with(|| Box::new(Kept { delivery, job: None }));
        }
    }

    #[inline]
    pub fn mark_sent(&mut self, packet_id: u16) {
        if let Some(entry) = self.entries.get_mut(&packet_id) {
            self.occupied += u16::from(std::mem::take(&mut entry.needs_resend));
            entry.kept.take_if(|kept| kept.job.is_none());
        }
    }

    /// Marks everything as due to be sent again.
    pub fn handle_disconnect(&mut self) {
        self.occupied = 0;
        for entry in self.entries.values_mut() {
            entry.needs_resend = true;
            entry.kept.take_if(|kept| kept.job.is_none());
        }
    }

    /// The packet ids and stages, in the order in which they were last sent.
    pub fn in_order(&self) -> Vec<(u16, Stage)> {
        let mut entries: Vec<_> = self.entries.iter().collect();
        entries.sort_unstable_by_key(|(_, entry)| entry.order);
        entries.into_iter().map(|(&packet_id, entry)| (packet_id, entry.stage)).collect()
    }

    pub fn shrink(&mut self) {
        self.entries.shrink_to_fit();
    }
}

/// Gives consecutive ids different buckets. With 65,535 keys in all, few can collide.
#[derive(Default)]
pub(crate) struct IdHasher(u64);

impl Hasher for IdHasher {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.iter().rfold(self.0, |id, &byte| id << 8 | u64::from(byte));
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0.wrapping_mul(0x9E37_79B9_7F4A_7C15)
    }
}
