//! Work on all of a session's subscriptions, which may be too much for one call.

use std::collections::VecDeque;

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use weirmq_codec::QoS;

use super::{Queues, remove_route};
use crate::context::Context;
use crate::routing::{Permit, Persistence};
use crate::session::Subscriptions;
use crate::types::{Charge, QueueHandle, QueueId};

/// A session that ends removes this many of its subscriptions at once, however little is left of the work budget.
const REMOVED_AT_ONCE: usize = 4;

#[derive(Default)]
pub(super) struct DeferredSubscriptions {
    ended: VecDeque<EndedSubscriptions>,
    /// Held while their removal waits for a suspended search.
    permit: Option<Permit>,
    /// Sessions whose first so many subscriptions have yet to be checked against a new policy.
    unreviewed: IndexMap<QueueId, (QueueHandle, usize), RandomState>,
}

/// The subscriptions of a session that has ended. They still have routes, and copies for them are dropped.
struct EndedSubscriptions {
    subscriptions: Subscriptions,
    persistence: Persistence,
    _charge: Charge,
}

impl DeferredSubscriptions {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ended.is_empty() && self.unreviewed.is_empty()
    }

    pub fn has_unreviewed(&self) -> bool {
        !self.unreviewed.is_empty()
    }

    /// For a session that ends.
    pub fn remove_all(&mut self, slot: u32, queues: &mut Queues, cx: &mut Context) {
        let mut removed = 0;
        loop {
            let session = &mut queues.sessions[slot];
            let Some(filter) =
                session.subscriptions().iter().next_back().map(|(filter, _)| Box::<str>::from(filter))
            else {
                return;
            };
            if removed >= REMOVED_AT_ONCE && cx.budget.is_exhausted() {
                let subscriptions = session.take_subscriptions();
                let _charge = Charge::of(subscriptions.memory(), cx.broker.gauge());
                self.ended.push_back(EndedSubscriptions {
                    subscriptions,
                    persistence: session.route_persistence(),
                    _charge,
                });
                return;
            }
            queues.subscriber(slot, cx).unsubscribe(&filter);
            removed += 1;
        }
    }

    pub fn continue_removing(&mut self, cx: &mut Context) {
        if self.ended.is_empty() {
            return;
        }
        self.permit = cx.broker.search_permits.wait_to_change();
        while self.permit.is_none()
            && !cx.budget.is_exhausted()
            && let Some(ended) = self.ended.front_mut()
        {
            if let Some((filter, subscription)) = ended.subscriptions.pop() {
                remove_route(&filter, subscription.source, ended.persistence, cx);
            } else {
                self.ended.pop_front();
            }
        }
    }

    /// Checks a session's subscriptions against the plan and its access rules.
    pub fn review_all(&mut self, slot: u32, queues: &mut Queues, cx: &mut Context) {
        let plan_allows_all =
            cx.plan.wildcards && cx.plan.shared_subscriptions && cx.plan.max_qos == QoS::ExactlyOnce;
        if !plan_allows_all || queues.sessions[slot].access().is_some() {
            self.review_first(slot, usize::MAX, queues, cx);
        }
    }

    pub fn continue_reviewing(&mut self, queues: &mut Queues, cx: &mut Context) {
        if let Some((_, (handle, count))) = self.unreviewed.pop()
            && queues.sessions.get(handle).is_some()
        {
            self.review_first(handle.slot, count, queues, cx);
        }
    }

    /// It goes backward, as a removal moves the last subscription into the gap.
    fn review_first(&mut self, slot: u32, count: usize, queues: &mut Queues, cx: &mut Context) {
        let session = &queues.sessions[slot];
        let handle = session.handle();
        for index in (0..count.min(session.subscriptions().len())).rev() {
            if cx.budget.is_exhausted() {
                self.unreviewed.insert(handle.id, (handle, index + 1));
                return;
            }
            queues.subscriber(slot, cx).review(index);
        }
    }
}
