//! Which queues publishers log for, and what waits for the log.

use std::collections::VecDeque;
use std::sync::Arc;

use hashbrown::HashMap;

use super::Shard;
use crate::ConnectionId;
use crate::broker::QueueHandle;
use crate::context::FUEL;
use crate::journal::state::{Header, Key};
use crate::journal::{CommitSeq, JournalWriter, Waiter};
use crate::queue::Spill;
use crate::routing::routes::{GroupEntry, Persistence, Routes};
use crate::session::Source;

impl Shard {
    /// Has publishers start or stop logging for a queue that is not lasting.
    pub(super) fn set_spilling(&mut self, queue: QueueHandle, is_on: bool) {
        let spill = if is_on { Spill::After(self.cx.new_message_id()) } else { Spill::Off };
        if queue.is_group {
            let Some(filter) = self.queues.group(queue).map(|group| group.filter.clone()) else { return };
            let broker = Arc::clone(&self.cx.broker);
            let mut may_change = false;
            self.change_group(&filter, &mut broker.routes.write(), |group| {
                may_change = group.address == queue && (is_on || !group.members.has_persistent());
                group.is_logged = if may_change { is_on } else { group.is_logged };
            });
            if may_change {
                self.queues.groups[queue.slot as usize].spill = spill;
            }
        } else if let Some(session) = self.queues.session(queue.slot, queue.id) {
            session.spill = spill;
            if !session.is_in_log {
                session.log_header(&mut self.cx);
            }
            self.update_routes(queue.slot);
        }
    }

    /// Brings a session's routes and groups up to date with whether it lasts or spills.
    pub(super) fn update_routes(&mut self, slot: u32) {
        let session = &mut self.queues[slot];
        let (wanted, was) = (session.wanted_keeping(), session.persistence);
        session.persistence = wanted;
        if wanted == was || session.subscriptions.is_empty() {
            return;
        }
        // Its header must be in the journal before any publisher can name it.
        self.cx.journal.submit();
        self.cx.spend(session.subscriptions.len() * 256);
        let mut routes = self.cx.broker.routes.write();
        for (filter, subscription) in &session.subscriptions {
            match subscription.source {
                Source::Route(handle) => routes.change(handle).persistence = wanted,
                // A session can stop lasting, but never starts to after its first connection.
                Source::Group(_) if was == Persistence::Persistent => {
                    _ = routes.change_group(filter, |group| group.members.remove_persistent())
                }
                Source::Group(_) => {}
            }
        }
    }

    /// Changes what is known of a group, and logs its header if publishers are now to name it.
    pub(super) fn change_group(
        &mut self,
        filter: &str,
        routes: &mut Routes,
        change: impl FnOnce(&mut GroupEntry),
    ) {
        routes.change_group(filter, |group| {
            change(group);
            if (group.is_logged || group.members.has_persistent())
                && !std::mem::replace(&mut group.has_header, true)
            {
                self.cx.journal.put(group.address.id, Key::Header, &Header::Group);
                self.cx.journal.submit();
            }
        });
    }

    /// Arranges for a client to try again when the store has caught up.
    pub(super) fn await_disk(&mut self, slot: u32) {
        self.awaiting_store.links.push(self.queues[slot].link().id);
        self.awaiting_store.is_due = true;
    }

    /// Whether a session's change of subscriptions must wait for the store.
    pub(super) fn must_await_disk(&mut self, slot: u32) -> bool {
        let must_wait = self.queues[slot].is_persistent() && self.cx.journal.is_behind();
        if must_wait {
            self.await_disk(slot);
        }
        must_wait
    }

    /// Lets the clients that wait for the store try again, if it has caught up.
    pub(super) fn resume_after_store(&mut self) {
        if self.awaiting_store.links.is_empty() {
            return;
        }
        let awaiting = &mut self.awaiting_store;
        awaiting.is_due = false;
        let position = self.cx.journal.submit_and_locate();
        if std::mem::take(&mut awaiting.needs_sizes) {
            awaiting.position = position;
        }
        if !self.cx.journal.poll_caught_up(awaiting.position) {
            return;
        }
        let AwaitingStore { links, position, .. } = std::mem::take(awaiting);
        for id in links {
            if let Some(session) = self.queues.connected(id) {
                session.link().has_current_sizes = position > 0;
                self.resume(id);
            }
        }
    }

    /// Lets go of what was waiting for entries that are now durable.
    pub(super) fn release_waiters(&mut self) {
        self.cx.journal.collect();

        while self.cx.fuel > FUEL * 3 / 4
            && let Some(waiter) = self.cx.journal.poll_waiter()
        {
            self.cx.spend(128);
            match waiter {
                Waiter::Connection(id) => {
                    if let Some(session) = self.queues.connected(id) {
                        session.link().release_holds(&mut self.cx);
                        self.resume(id);
                    }
                }
                Waiter::Close(event) => self.cx.events.push_back(*event),
                Waiter::Endings => self.endings.forget_oldest(),
                Waiter::Call(call) => call(),
            }
        }
    }
}

/// Connections that are paused until the store has caught up.
#[derive(Default)]
pub(super) struct AwaitingStore {
    links: Vec<ConnectionId>,
    /// One of them needs the sizes of queues to take in all that has been logged so far.
    pub needs_sizes: bool,
    /// The position in the journal up to which they wait for that, or 0.
    position: u64,
    /// The store has yet to be asked.
    pub is_due: bool,
}

/// Client ids whose lasting sessions have ended, until that is durable. A CONNACK that told such a
/// client of no session would otherwise be belied by a crash.
#[derive(Default)]
pub(super) struct Endings {
    marks: HashMap<Arc<str>, CommitSeq>,
    in_order: VecDeque<(CommitSeq, Arc<str>)>,
}

impl Endings {
    pub fn add(&mut self, client_id: &Arc<str>, journal: &mut JournalWriter) {
        self.marks.insert(Arc::clone(client_id), journal.mark());
        self.in_order.push_back((journal.mark(), Arc::clone(client_id)));
        journal.wait(Waiter::Endings);
    }

    pub fn is_pending(&self, client_id: &str) -> bool {
        self.marks.contains_key(client_id)
    }

    fn forget_oldest(&mut self) {
        if let Some((mark, client_id)) = self.in_order.pop_front()
            && self.marks.get(&client_id) == Some(&mark)
        {
            self.marks.remove(&client_id);
        }
    }
}
