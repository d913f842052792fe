//! The histories of client ids that have no session.

use std::collections::BTreeMap;
use std::sync::Arc;

use hashbrown::HashMap;

use crate::Time;
use crate::context::Context;
use crate::observe::history::{HISTORY_TIME, History};
use crate::types::memory::{Charge, Gauge};
use crate::types::time::{TimerHandle, TimerKey};

/// What a broker keeps of each kind, in bytes: a 32nd of its `max_storage`, within these bounds.
/// The most is about 20,000 client ids.
const BUDGET_BYTES: (u64, u64) = (256 << 10, 8 << 20);

/// Past its budget it forgets the oldest. Ids that never got in have a budget of their own, so that
/// strangers cannot push out the broker's own clients.
pub(crate) struct Archive {
    filed: HashMap<Arc<str>, (u64, Box<History>)>,
    /// Of those that never got in, and of the others.
    shelves: [Shelf; 2],
    last_serial: u64,
    alarm: TimerHandle,
    charge: Charge,
}

#[derive(Default)]
struct Shelf {
    by_age: BTreeMap<u64, Arc<str>>,
    bytes: usize,
}

impl Archive {
    pub fn new(gauge: &Arc<Gauge>) -> Self {
        Self {
            filed: HashMap::new(),
            shelves: Default::default(),
            last_serial: 0,
            alarm: TimerHandle::OFF,
            charge: Charge::new(gauge),
        }
    }

    pub fn get(&self, client_id: &str) -> Option<(&Arc<str>, &History)> {
        self.filed.get_key_value(client_id).map(|(client_id, (_, history))| (client_id, &**history))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Arc<str>, &History)> {
        self.filed.iter().map(|(client_id, (_, history))| (client_id, &**history))
    }

    pub fn take(&mut self, client_id: &str) -> Option<Box<History>> {
        let (serial, history) = self.filed.remove(client_id)?;
        let (shelf, bytes) = (&mut self.shelves[shelf_of(&history)], weight(client_id, &history));
        shelf.by_age.remove(&serial);
        shelf.bytes -= bytes;
        self.charge.shrink(bytes);
        if self.filed.len() * 8 < self.filed.capacity() {
            self.filed.shrink_to(self.filed.len() * 2);
        }
        Some(history)
    }

    /// There must be none under this id.
    pub fn file(&mut self, client_id: Arc<str>, history: Box<History>, cx: &mut Context) {
        let (kind, bytes) = (shelf_of(&history), weight(&client_id, &history));
        self.last_serial += 1;
        self.shelves[kind].by_age.insert(self.last_serial, Arc::clone(&client_id));
        self.shelves[kind].bytes += bytes;
        self.charge.grow(bytes);
        self.filed.insert(client_id, (self.last_serial, history));
        let wanted = if cx.broker.host.memory.is_tight() { 0 } else { cx.plan.max_storage / 32 };
        let budget = wanted.clamp(BUDGET_BYTES.0, BUDGET_BYTES.1) as usize / cx.broker.host.workers();
        // A budget that has shrunk is reached over several calls.
        for _ in 0..64 {
            if self.shelves[kind].bytes <= budget || self.shelves[kind].by_age.len() == 1 {
                break;
            }
            self.forget_oldest(kind, cx);
        }
        cx.timers.schedule_by(&mut self.alarm, TimerKey::Archive, cx.now + HISTORY_TIME);
    }

    /// Forgets one history that is stale, and sets the alarm for the next.
    pub fn handle_alarm(&mut self, cx: &mut Context) {
        cx.timers.cancel(&mut self.alarm, TimerKey::Archive);
        if let Some(kind) = (0..2).find(|&kind| self.first_stale_at(kind) <= cx.now) {
            self.forget_oldest(kind, cx);
        }
        let next = self.first_stale_at(0).min(self.first_stale_at(1));
        cx.timers.schedule_by(&mut self.alarm, TimerKey::Archive, next);
    }

    /// Says whether there was any.
    pub fn forget_one(&mut self, cx: &mut Context) -> bool {
        (0..2).any(|kind| self.forget_oldest(kind, cx))
    }

    fn forget_oldest(&mut self, kind: usize, cx: &mut Context) -> bool {
        cx.spend(512);
        let oldest = self.shelves[kind].by_age.first_key_value().map(|(_, client_id)| Arc::clone(client_id));
        oldest.and_then(|client_id| self.take(&client_id)).is_some()
    }

    fn first_stale_at(&self, kind: usize) -> Time {
        let oldest = self.shelves[kind].by_age.values().next().map(|client_id| &self.filed[client_id].1);
        oldest.map_or(Time::NEVER, |history| history.stale_at())
    }
}

fn shelf_of(history: &History) -> usize {
    usize::from(!history.is_of_stranger())
}

fn weight(client_id: &str, history: &History) -> usize {
    128 + client_id.len() + history.weight()
}
