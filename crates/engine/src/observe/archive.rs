//! The histories of client ids that have no session.

use std::collections::BTreeMap;
use std::sync::Arc;

use hashbrown::HashMap;

use super::{HISTORY_TIME, History};
use crate::types::{Charge, Gauge, Memory, Time, TimerHandle, TimerKey, Timers, WorkBudget};

/// Each of a broker's two pools may take a 32nd of its `max_storage`, within these bounds.
/// The upper one is about 20,000 client ids.
const MIN_POOL_BYTES: u64 = 256 << 10;
const MAX_POOL_BYTES: u64 = 8 << 20;
/// A pool whose limit has shrunk gets down to it over several calls.
const MAX_EVICTIONS_PER_CALL: usize = 64;

/// A pool that is over its limit forgets its oldest histories. Client ids that have only been refused have a pool
/// of their own, so that failed logins cannot push out the broker's real clients.
pub(crate) struct Archive {
    /// Each with its key in its pool's `by_age`.
    histories: HashMap<Arc<str>, (u64, Box<History>)>,
    /// Indexed by [`pool_of`].
    pools: [Pool; 2],
    last_serial: u64,
    is_closed: bool,
    timer: TimerHandle,
    charge: Charge,
}

#[derive(Default)]
struct Pool {
    by_age: BTreeMap<u64, Arc<str>>,
    bytes: usize,
}

impl Archive {
    pub fn new(gauge: &Arc<Gauge>) -> Self {
        Self {
            histories: HashMap::new(),
            pools: Default::default(),
            last_serial: 0,
            is_closed: false,
            timer: TimerHandle::OFF,
            charge: Charge::new(gauge),
        }
    }

    /// What each pool of a broker may take, on all workers together.
    pub fn pool_limit(max_storage: u64, memory: &Memory) -> usize {
        let wanted = if memory.is_tight() { 0 } else { max_storage / 32 };
        wanted.clamp(MIN_POOL_BYTES, MAX_POOL_BYTES) as usize
    }

    pub fn get(&self, client_id: &str) -> Option<(&Arc<str>, &History)> {
        self.histories.get_key_value(client_id).map(|(client_id, (_, history))| (client_id, &**history))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Arc<str>, &History)> {
        self.histories.iter().map(|(client_id, (_, history))| (client_id, &**history))
    }

    pub fn take(&mut self, client_id: &str) -> Option<Box<History>> {
        let (serial, history) = self.histories.remove(client_id)?;
        let bytes = entry_bytes(client_id, &history);
        let pool = &mut self.pools[pool_of(&history)];
        pool.by_age.remove(&serial);
        pool.bytes -= bytes;
        debug_assert_eq!(pool.by_age.is_empty(), pool.bytes == 0);
        self.charge.shrink(bytes);
        if self.histories.len() * 8 < self.histories.capacity() {
            self.histories.shrink_to(self.histories.len() * 2);
        }
        Some(history)
    }

    /// The client id must have no history here. `pool_limit` is this worker's part of [`Self::pool_limit`].
    pub fn insert(
        &mut self,
        client_id: Arc<str>,
        history: Box<History>,
        pool_limit: usize,
        budget: &mut WorkBudget,
    ) {
        if self.is_closed {
            return;
        }
        let pool = pool_of(&history);
        let bytes = entry_bytes(&client_id, &history);
        self.last_serial += 1;
        self.pools[pool].by_age.insert(self.last_serial, Arc::clone(&client_id));
        self.pools[pool].bytes += bytes;
        self.charge.grow(bytes);
        let replaced = self.histories.insert(client_id, (self.last_serial, history));
        debug_assert!(replaced.is_none());
        for _ in 0..MAX_EVICTIONS_PER_CALL {
            if self.pools[pool].bytes <= pool_limit || self.pools[pool].by_age.len() == 1 {
                break;
            }
            self.forget_oldest(pool, budget);
        }
    }

    /// Sets the timer for a history that has just been inserted.
    pub fn schedule_expiry(&mut self, now: Time, timers: &mut Timers) {
        if !self.is_closed {
            timers.schedule_by(&mut self.timer, TimerKey::Archive, now + HISTORY_TIME);
        }
    }

    /// Forgets one history that is stale, and sets the timer for the next.
    pub fn handle_timer(&mut self, now: Time, timers: &mut Timers, budget: &mut WorkBudget) {
        timers.cancel(&mut self.timer, TimerKey::Archive);
        if let Some(pool) = (0..2).find(|&pool| self.first_stale_at(pool) <= now) {
            self.forget_oldest(pool, budget);
        }
        let next = self.first_stale_at(0).min(self.first_stale_at(1));
        timers.schedule_by(&mut self.timer, TimerKey::Archive, next);
    }

    /// Makes it take no more histories. That is for a broker that has been deleted.
    pub fn close(&mut self) {
        self.is_closed = true;
    }

    /// Returns `false` if it is empty.
    pub fn forget_one(&mut self, budget: &mut WorkBudget) -> bool {
        (0..2).any(|pool| self.forget_oldest(pool, budget))
    }

    fn forget_oldest(&mut self, pool: usize, budget: &mut WorkBudget) -> bool {
        budget.consume(512);
        let oldest = self.pools[pool].by_age.values().next().cloned();
        oldest.and_then(|client_id| self.take(&client_id)).is_some()
    }

    fn first_stale_at(&self, pool: usize) -> Time {
        let oldest = self.pools[pool].by_age.values().next().map(|client_id| &self.histories[client_id].1);
        oldest.map_or(Time::NEVER, |history| history.stale_at())
    }
}

fn pool_of(history: &History) -> usize {
    if history.has_only_refusals() { 0 } else { 1 }
}

fn entry_bytes(client_id: &str, history: &History) -> usize {
    128 + client_id.len() + history.memory()
}
