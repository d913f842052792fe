//! Messages that the server publishes by itself, and that nobody is there to be refused for: wills and events.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Queues, Router, Sender, WaitPolicy};
use crate::context::Context;
use crate::journal::StateKey;
use crate::observe::{Accounting, DropReason, TraceKind};
use crate::routing::TopicSearch;
use crate::types::{Charge, Message, Progress, QueueId};

#[derive(Default)]
pub(super) struct DueMessages {
    /// Those whose recipients could not be found within one call.
    searching: VecDeque<(DueMessage, TopicSearch, Charge)>,
    /// The broker has been deleted, so wills are only removed from the log.
    is_discarding: bool,
}

pub(super) struct DueMessage {
    pub message: Message,
    pub kind: DueKind,
    pub client_id: Arc<str>,
    /// Its session, for No Local.
    pub publisher: QueueId,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum DueKind {
    Will,
    /// It is under `$events`.
    Event,
    /// An operator has deleted a retained message. Only connectors are told, so that they can pass that on.
    RetainedDeletion,
}

impl DueMessages {
    /// How many wait for their search to finish.
    #[inline]
    pub fn searching_count(&self) -> usize {
        self.searching.len()
    }

    pub fn start_discarding(&mut self) {
        self.is_discarding = true;
    }

    pub fn publish(&mut self, due: DueMessage, router: &mut Router, queues: &mut Queues, cx: &mut Context) {
        let mut search = TopicSearch::default();
        let must_keep_order = due.kind != DueKind::Will && !self.searching.is_empty();
        if must_keep_order || !self.route(&due, &mut search, router, queues, cx).is_done() {
            // Only the first in line keeps its search.
            if !self.searching.is_empty() {
                search = TopicSearch::default();
            }
            let charge = Charge::of(due.message.size() + 2 * size_of::<DueMessage>(), cx.broker.gauge());
            self.searching.push_back((due, search, charge));
        }
    }

    pub fn continue_searching(&mut self, router: &mut Router, queues: &mut Queues, cx: &mut Context) {
        if let Some((due, mut search, charge)) = self.searching.pop_front()
            && !self.route(&due, &mut search, router, queues, cx).is_done()
        {
            self.searching.push_front((due, search, charge));
        }
    }

    /// A will's deletion from the log and its message are submitted together, so a crash neither loses nor repeats it.
    fn route(
        &self,
        due: &DueMessage,
        search: &mut TopicSearch,
        router: &mut Router,
        queues: &mut Queues,
        cx: &mut Context,
    ) -> Progress {
        let broker = Arc::clone(&cx.broker);
        let routes = broker.routes.read();
        let message = due.message.view();
        if !self.is_discarding
            && !router.find_recipients(&message, due.publisher, &routes, search, cx).is_done()
        {
            return Progress::Unfinished;
        }
        if due.kind == DueKind::Will {
            let slot = queues.sessions.find(&due.client_id);
            // While it waited, its client may have come back with another will, which has replaced it in the log.
            if slot.is_none_or(|slot| !queues.sessions[slot].has_will()) {
                cx.journal.delete(QueueId::NONE, StateKey::Will(&due.client_id));
            }
            if let Some(slot) =
                slot.filter(|_| !self.is_discarding && router.recipients().is_hidden_by_no_local())
            {
                queues.sessions[slot].record_own_message(message.topic, router.recipients(), cx);
            }
        }
        match due.kind {
            _ if self.is_discarding => {}
            DueKind::Will => distribute(due, "its will, ", router, queues, cx),
            DueKind::Event => distribute(due, "an event, ", router, queues, cx),
            DueKind::RetainedDeletion => router.send_to_connectors(message, &due.client_id, queues, cx),
        }
        Progress::Done
    }
}

fn distribute(
    due: &DueMessage,
    trace_prefix: &'static str,
    router: &mut Router,
    queues: &mut Queues,
    cx: &mut Context,
) {
    let mut message = due.message.view();
    message.envelope.qos = message.envelope.qos.min(cx.plan.max_qos);
    message.envelope.retain &= cx.plan.retain;
    let skipped = router.skip_overfull_queues(&message.envelope, cx);
    count_refused_copies(skipped, &mut cx.accounting);

    let sender = || Sender {
        client_id: Arc::clone(&due.client_id),
        trace_prefix,
        exchange: None,
        wait: WaitPolicy::Will,
    };
    let mut outcome = router.distribute(message, sender(), queues, cx);
    // One that cannot be retained still goes to the subscribers.
    if outcome.is_err() && message.envelope.retain {
        message.envelope.retain = false;
        outcome = router.distribute(message, sender(), queues, cx);
    }
    if outcome.is_err() {
        count_refused_copies(router.recipients().copies().count() as u64, &mut cx.accounting);
        cx.accounting.trace(TraceKind::Refused, &due.client_id, Some(message.topic), || {
            format!("{trace_prefix}over a quota")
        });
    }
}

fn count_refused_copies(copies: u64, accounting: &mut Accounting) {
    accounting.count_routed(copies);
    accounting.count_dropped_elsewhere(DropReason::QueueFull, copies);
}
