//! Work on subscriptions and wills that was too much for the call in which it came up.

use std::collections::VecDeque;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::Shard;
use super::wills::ReleasedWill;
use crate::QueueId;
use crate::context::FUEL;
use crate::routing::matcher::Turn;
use crate::session::Subscription;
use crate::types::memory::Charge;

#[derive(Default)]
pub(super) struct Leftovers {
    pub ended: VecDeque<EndedSubscriptions>,
    /// Held while those wait for a suspended search.
    turn: Option<Turn>,
    /// Sessions whose first subscriptions have yet to be checked against new rules: the slot, and how many.
    pub unchecked: IndexMap<QueueId, (u32, usize), RandomState>,
    /// Wills whose recipients have yet to be found.
    pub wills: VecDeque<ReleasedWill>,
}

/// The subscriptions of a session that has ended, which still have routes. Copies for them are dropped.
pub(super) struct EndedSubscriptions {
    pub subscriptions: IndexMap<Box<str>, Subscription, RandomState>,
    pub was_persistent: bool,
    pub _charge: Charge,
}

impl Leftovers {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ended.is_empty() && self.unchecked.is_empty() && self.wills.is_empty()
    }
}

impl Shard {
    /// Each kind gets some fuel, and some is left for the letters.
    pub(super) fn work_on_leftovers(&mut self) {
        let kinds: [fn(&mut Self); 3] =
            [Self::remove_ended_routes, Self::check_next_subscriptions, Self::publish_next_will];
        let fuel = self.cx.fuel;
        let mut spent = 0;
        for work in kinds {
            self.cx.fuel = FUEL / 4;
            work(self);
            spent += FUEL / 4 - self.cx.fuel;
        }
        self.cx.fuel = (fuel - spent).max(1);
    }

    fn remove_ended_routes(&mut self) {
        if self.leftovers.ended.is_empty() {
            return;
        }
        self.leftovers.turn = self.cx.broker.route_turns.wait_to_change();
        while self.leftovers.turn.is_none()
            && self.cx.has_fuel()
            && let Some(ended) = self.leftovers.ended.front_mut()
        {
            let was_persistent = ended.was_persistent;
            match ended.subscriptions.pop() {
                Some((filter, subscription)) => {
                    self.remove_route(&filter, subscription.source, was_persistent)
                }
                None => drop(self.leftovers.ended.pop_front()),
            }
        }
    }

    fn check_next_subscriptions(&mut self) {
        if let Some((id, (slot, count))) = self.leftovers.unchecked.pop()
            && self.queues.session(slot, id).is_some()
        {
            self.check_subscriptions(slot, count);
        }
    }

    fn publish_next_will(&mut self) {
        if let Some(will) = self.leftovers.wills.pop_front().and_then(|will| self.route_will(will)) {
            self.leftovers.wills.push_front(will);
        }
    }
}
