//! Wills that are no longer in a session: those that wait for their client to come back, and those that are due.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use slab::Slab;

use super::{Queues, Router, Sender, WaitPolicy};
use crate::connection::Will;
use crate::context::Context;
use crate::journal::StateKey;
use crate::observe::{Accounting, DropReason, TraceKind};
use crate::policy::{ClientIdentity, Principal};
use crate::routing::TopicSearch;
use crate::session::DetachedWill;
use crate::types::{Charge, Progress, QueueId, Time, TimerHandle, TimerKey, Timers};

/// How long a client without a keep alive has to come back after a restart.
const DEFAULT_GRACE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Wills {
    orphans: Slab<Orphan>,
    orphan_slots: HashMap<Arc<str>, u32>,
    /// Due wills whose recipients could not be found within one call.
    searching: VecDeque<DueWill>,
    /// The broker has been deleted, so wills are only removed from the log.
    is_discarding: bool,
}

/// A will whose client was connected when the server, or its node, stopped. It was not the client that went
/// away, so that gets as long to come back as its keep alive would have given it.
struct Orphan {
    detached: DetachedWill,
    timer: TimerHandle,
    _charge: Charge,
}

/// A will that is due and allowed.
struct DueWill {
    will: Will,
    client_id: Arc<str>,
    /// Its session, for No Local.
    publisher: QueueId,
    search: TopicSearch,
    charge: Charge,
}

/// Orphans.
impl Wills {
    pub fn add_orphan(&mut self, detached: DetachedWill, cx: &mut Context) {
        let Will { keep_alive, delay, .. } = detached.will;
        let grace =
            if keep_alive == 0 { DEFAULT_GRACE } else { Duration::from_millis(u64::from(keep_alive) * 1500) };
        let slot = self.orphans.vacant_key() as u32;
        let mut timer = TimerHandle::OFF;
        cx.timers.schedule_by(&mut timer, TimerKey::OrphanedWill(slot), (cx.now + grace).plus_seconds(delay));
        self.orphan_slots.insert(Arc::clone(&detached.client_id), slot);
        let _charge = Charge::of(
            detached.will.memory()
                + detached.principal.memory()
                + detached.client_id.len()
                + 2 * size_of::<Orphan>(),
            cx.broker.gauge(),
        );
        self.orphans.insert(Orphan { detached: DetachedWill { address: None, ..detached }, timer, _charge });
    }

    pub fn orphan_principal(&self, client_id: &str) -> Option<&Principal> {
        self.orphan_slots.get(client_id).map(|&slot| &self.orphans[slot as usize].detached.principal)
    }

    /// The slot of any one orphan.
    pub fn any_orphan(&self) -> Option<u32> {
        self.orphan_slots.values().next().copied()
    }

    /// For a client that has come back in time.
    pub fn cancel_orphan(&mut self, client_id: &str, cx: &mut Context) {
        if let Some(&slot) = self.orphan_slots.get(client_id) {
            self.take_orphan(slot, &mut cx.timers);
            cx.journal.delete(QueueId::NONE, StateKey::Will(client_id));
        }
    }

    pub fn take_orphan(&mut self, slot: u32, timers: &mut Timers) -> DetachedWill {
        let mut orphan = self.orphans.remove(slot as usize);
        self.orphan_slots.remove(&orphan.detached.client_id);
        if self.orphan_slots.is_empty() {
            self.orphans = Slab::new();
            self.orphan_slots = HashMap::new();
        }
        timers.cancel(&mut orphan.timer, TimerKey::OrphanedWill(slot));
        orphan.detached
    }
}

/// Publishing.
impl Wills {
    /// How many due wills wait for their search to finish.
    #[inline]
    pub fn searching_count(&self) -> usize {
        self.searching.len()
    }

    pub fn start_discarding(&mut self) {
        self.is_discarding = true;
    }

    /// Publishes a will, unless its client has since been revoked, banned or denied the topic.
    pub fn publish(
        &mut self,
        detached: DetachedWill,
        router: &mut Router,
        queues: &mut Queues,
        cx: &mut Context,
    ) {
        let DetachedWill { will, client_id, principal, address } = detached;
        let topic = will.message.view().topic;
        let flags = (&will.message.envelope).into();
        let authorization = cx.broker.policy.read().authorize_will(ClientIdentity {
            principal: &principal,
            generation: None,
            client_id: &client_id,
            address,
        });
        if will.message.view().has_disallowed_character()
            || !authorization.is_ok_and(|authorization| authorization.may_publish(&client_id, topic, flags))
        {
            cx.journal.delete(QueueId::NONE, StateKey::Will(&client_id));
            cx.accounting.trace(TraceKind::Refused, &client_id, Some(topic), || {
                "its will is no longer allowed".into()
            });
            return;
        }
        let publisher =
            queues.sessions.find(&client_id).map_or(QueueId::NONE, |slot| queues.sessions[slot].handle().id);
        let charge = Charge::new(cx.broker.gauge());
        let mut due = DueWill { will, client_id, publisher, search: TopicSearch::default(), charge };
        if !self.route(&mut due, router, queues, cx).is_done() {
            // Only the first in line keeps its search.
            if !self.searching.is_empty() {
                due.search = TopicSearch::default();
            }
            due.charge.set(due.will.memory() + size_of::<DueWill>());
            self.searching.push_back(due);
        }
    }

    pub fn continue_searching(&mut self, router: &mut Router, queues: &mut Queues, cx: &mut Context) {
        if let Some(mut due) = self.searching.pop_front()
            && !self.route(&mut due, router, queues, cx).is_done()
        {
            self.searching.push_front(due);
        }
    }

    /// The will's deletion from the log and its message are submitted together, so a crash neither loses nor repeats it.
    fn route(
        &self,
        due: &mut DueWill,
        router: &mut Router,
        queues: &mut Queues,
        cx: &mut Context,
    ) -> Progress {
        let broker = Arc::clone(&cx.broker);
        let routes = broker.routes.read();
        let message = due.will.message.view();
        if !self.is_discarding
            && !router.find_recipients(&message, due.publisher, &routes, &mut due.search, cx).is_done()
        {
            return Progress::Unfinished;
        }
        let slot = queues.sessions.find(&due.client_id);
        // While it waited, its client may have come back with another will, which has replaced it in the log.
        if slot.is_none_or(|slot| !queues.sessions[slot].has_will()) {
            cx.journal.delete(QueueId::NONE, StateKey::Will(&due.client_id));
        }
        if !self.is_discarding {
            if let Some(slot) = slot
                && router.recipients().is_hidden_by_no_local()
            {
                queues.sessions[slot].record_own_message(message.topic, router.recipients(), cx);
            }
            distribute_will(&due.will, &due.client_id, router, queues, cx);
        }
        Progress::Done
    }
}

fn distribute_will(
    will: &Will,
    client_id: &Arc<str>,
    router: &mut Router,
    queues: &mut Queues,
    cx: &mut Context,
) {
    let mut message = will.message.view();
    message.envelope.qos = message.envelope.qos.min(cx.plan.max_qos);
    message.envelope.retain &= cx.plan.retain;
    message.envelope.expires =
        will.message_expiry.map_or(Time::NEVER, |seconds| cx.now.plus_seconds(seconds));
    let skipped = router.skip_overfull_queues(&message.envelope, cx);
    count_refused_copies(skipped, &mut cx.accounting);

    let sender = || Sender {
        client_id: Arc::clone(client_id),
        trace_prefix: "its will, ",
        exchange: None,
        wait: WaitPolicy::Will,
    };
    let mut outcome = router.distribute(message, sender(), queues, cx);
    // Nobody is there to be refused, so one that cannot be retained still goes to the subscribers.
    if outcome.is_err() && message.envelope.retain {
        message.envelope.retain = false;
        outcome = router.distribute(message, sender(), queues, cx);
    }
    if outcome.is_err() {
        count_refused_copies(router.recipients().copies().count() as u64, &mut cx.accounting);
        cx.accounting
            .trace(TraceKind::Refused, client_id, Some(message.topic), || "its will is over a quota".into());
    }
}

fn count_refused_copies(copies: u64, accounting: &mut Accounting) {
    accounting.count_routed(copies);
    accounting.count_dropped_elsewhere(DropReason::QueueFull, copies);
}
