//! A shard's sessions and shared groups.

use std::hash::BuildHasher;
use std::ops::{Index, IndexMut};

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::{Slots, Subscriber};
use crate::connection::Connection;
use crate::context::Context;
use crate::journal::{Header, JournalWriter, StateKey};
use crate::mail::{GroupMessage, SharedMessage};
use crate::observe::{DropReason, History, HistoryEvent};
use crate::queue::{Queue, Spill};
use crate::routing::{GroupEntry, MemberCounts, Recipient, Routes};
use crate::session::{ConnectedSession, Session};
use crate::shared::Group;
use crate::types::{ConnectionId, DeliveryOptions, MessageCow, QueueHandle, QueueId};

#[derive(Default)]
pub(super) struct Queues {
    pub sessions: SessionTable,
    pub groups: GroupTable,
}

#[derive(Default)]
pub(super) struct SessionTable {
    slots: Slots<Session>,
    by_client_id: HashTable<u32>,
    hasher: RandomState,
}

#[derive(Default)]
pub(super) struct GroupTable(Slots<Group>);

/// The queues, while the packets of one connected client are handled.
pub(super) struct Client<'a> {
    queues: &'a mut Queues,
    id: ConnectionId,
}

impl Queues {
    /// `None` if that connection has been closed.
    #[inline]
    pub fn client(&mut self, id: ConnectionId) -> Option<Client<'_>> {
        self.sessions.connected(id)?;
        Some(Client { queues: self, id })
    }

    pub fn subscriber<'a>(&'a mut self, slot: u32, cx: &'a mut Context) -> Subscriber<'a> {
        Subscriber::new(&mut self.sessions[slot], &mut self.groups, cx)
    }

    /// Gives a copy of a message to a session or group on this worker.
    #[inline]
    pub fn deliver(&mut self, message: &MessageCow, recipient: &Recipient, cx: &mut Context) {
        let options = recipient.options.for_message(&message.view.envelope);
        cx.accounting.count_routed(1);
        if let Some(session) = self.sessions.get(recipient.to) {
            session.deliver(message, &options, cx);
        } else {
            self.deliver_to_group(message, recipient.to, &options, cx);
        }
        if message.view.envelope.is_reserved && recipient.options.qos.needs_ack() {
            cx.broker.queue_lengths.lock().release(recipient.to.id);
        }
    }

    /// Drops the message if the group has ended, or if `to` is a session that has.
    #[inline(never)]
    fn deliver_to_group(
        &mut self,
        message: &MessageCow,
        to: QueueHandle,
        options: &DeliveryOptions,
        cx: &mut Context,
    ) {
        let Some(group) = self.groups.get(to) else {
            cx.budget.consume_step();
            return cx.accounting.count_dropped_elsewhere(DropReason::SessionEnded, 1);
        };
        if let Some((member, shared)) = group.deliver(message, options, cx) {
            cx.budget.consume_step();
            self.deliver_to_member(member, shared, cx);
        }
    }

    /// Gives a group's message to the member on this worker that the group has chosen.
    #[inline]
    pub fn deliver_to_member(&mut self, member: QueueHandle, shared: SharedMessage, cx: &mut Context) {
        match self.sessions.get(member) {
            Some(session) => session.handle_shared(shared, cx),
            None => cx.outbox.return_to_group(shared),
        }
    }

    /// Records the latest drops in the sessions and groups that the copies were meant for.
    #[inline]
    pub fn record_drops(&mut self, cx: &mut Context) {
        for (queue, reason, copies) in cx.accounting.take_new_drops() {
            if let Some(session) = self.sessions.get(queue) {
                session.record_many(HistoryEvent::Dropped(reason), copies, cx.now);
            } else if let Some(group) = self.groups.get(queue) {
                group.add_drops(reason, copies);
            }
        }
    }

    /// The copies that they all hold.
    pub fn pending(&self) -> u64 {
        self.sessions.iter().map(Session::pending).chain(self.groups.0.iter().map(Group::pending)).sum()
    }

    /// The size of the messages that their queues hold in memory.
    pub fn held_bytes(&self) -> usize {
        let all =
            self.sessions.iter().filter_map(Session::queue).chain(self.groups.0.iter().map(Group::queue));
        all.map(Queue::held_bytes).sum()
    }

    /// Every slot in use, of either kind, is below this.
    pub fn end_of_slots(&self) -> u32 {
        self.sessions.end_of_slots().max(self.groups.end_of_slots())
    }

    pub fn shrink(&mut self) {
        self.sessions.slots.shrink();
        self.groups.0.shrink();
        if self.sessions.is_empty() {
            self.sessions.by_client_id = HashTable::new();
        }
    }

    pub fn vacant_memory(&self) -> usize {
        self.sessions.slots.vacant_memory() + self.groups.0.vacant_memory()
    }
}

impl SessionTable {
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn end_of_slots(&self) -> u32 {
        self.slots.end()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Session> {
        self.slots.iter()
    }

    /// Whichever session has this slot now.
    pub fn at(&self, slot: u32) -> Option<&Session> {
        self.slots.get(slot)
    }

    /// `None` if that session has ended, or if the handle is a group's.
    #[inline]
    pub fn get(&mut self, handle: QueueHandle) -> Option<&mut Session> {
        self.slots.get_mut(handle.slot).filter(|session| session.handle().id == handle.id)
    }

    /// The session that has this connection.
    #[inline]
    pub fn connected(&mut self, id: ConnectionId) -> Option<ConnectedSession<'_>> {
        let mut session = self.slots.get_mut(id.slot)?.connected()?;
        (session.connection().id() == id).then_some(session)
    }

    #[inline]
    pub fn connection(&mut self, id: ConnectionId) -> Option<&mut Connection> {
        self.connected(id).map(ConnectedSession::into_connection)
    }

    /// The slot of this client's session.
    pub fn find(&self, client_id: &str) -> Option<u32> {
        let matches = |&slot: &u32| **self.slots[slot].client_id() == *client_id;
        self.by_client_id.find(self.hasher.hash_one(client_id), matches).copied()
    }

    pub fn find_connection(&self, client_id: &str) -> Option<ConnectionId> {
        self.slots[self.find(client_id)?].current_connection().map(Connection::id)
    }

    /// Begins a session for a client id that has none, and returns its slot.
    pub fn insert(
        &mut self,
        id: QueueId,
        client_id: &str,
        history: Option<Box<History>>,
        cx: &Context,
    ) -> u32 {
        debug_assert!(self.find(client_id).is_none());
        let slot = self.slots.insert_with(|slot| {
            let handle = QueueHandle { id, slot, worker: cx.worker, is_group: false };
            Session::new(handle, client_id.into(), history, cx)
        });
        let hash = |&slot: &u32| self.hasher.hash_one(&**self.slots[slot].client_id());
        self.by_client_id.insert_unique(hash(&slot), slot, hash);
        slot
    }

    pub fn remove(&mut self, slot: u32) -> Session {
        let session = self.slots.remove(slot);
        let entry = self
            .by_client_id
            .find_entry(self.hasher.hash_one(&**session.client_id()), |&other| other == slot);
        entry.expect("every session is listed by its client id").remove();
        session
    }
}

impl Index<u32> for SessionTable {
    type Output = Session;

    #[inline]
    fn index(&self, slot: u32) -> &Session {
        &self.slots[slot]
    }
}

impl IndexMut<u32> for SessionTable {
    #[inline]
    fn index_mut(&mut self, slot: u32) -> &mut Session {
        &mut self.slots[slot]
    }
}

impl GroupTable {
    pub fn is_empty(&self) -> bool {
        self.0.len() == 0
    }

    pub fn end_of_slots(&self) -> u32 {
        self.0.end()
    }

    /// Whichever group has this slot now.
    pub fn at(&self, slot: u32) -> Option<&Group> {
        self.0.get(slot)
    }

    pub fn at_mut(&mut self, slot: u32) -> Option<&mut Group> {
        self.0.get_mut(slot)
    }

    /// `None` if that group has ended, or if the handle is a session's.
    #[inline]
    pub fn get(&mut self, handle: QueueHandle) -> Option<&mut Group> {
        self.0.get_mut(handle.slot).filter(|group| group.handle().id == handle.id)
    }

    /// The slot of the group with this filter, if that is on this worker.
    pub fn find(&self, filter: &str, cx: &Context) -> Option<u32> {
        let handle = cx.broker.routes.read().group(filter)?.queue;
        (handle.worker == cx.worker).then_some(handle.slot)
    }

    pub fn insert(&mut self, id: QueueId, filter: &str, members: MemberCounts, cx: &Context) -> QueueHandle {
        let handle = |slot| QueueHandle { id, slot, worker: cx.worker, is_group: true };
        handle(self.0.insert_with(|slot| Group::new(handle(slot), filter, members, &cx.broker)))
    }

    pub fn handle_message(&mut self, handle: QueueHandle, message: GroupMessage, cx: &mut Context) {
        match (self.get(handle), message) {
            (Some(_), GroupMessage::Dissolve { is_in_log }) => {
                self.0.remove(handle.slot).dissolve(cx);
                if is_in_log {
                    cx.journal.delete_queue(handle.id);
                }
            }
            (Some(group), message) => group.handle_message(message, cx),
            (None, GroupMessage::Return(_)) => {
                cx.accounting.count_dropped_elsewhere(DropReason::SessionEnded, 1)
            }
            (None, _) => {}
        }
    }

    pub fn handle_timer(&mut self, slot: u32, cx: &mut Context) {
        let group = &mut self.0[slot];
        group.handle_timer(cx);
        if group.can_stop_spilling() {
            let handle = group.handle();
            self.set_spill(handle, Spill::Off, cx);
        }
    }

    /// Has publishers start or stop logging for a group. They go on logging for one with a persistent member.
    pub fn set_spill(&mut self, handle: QueueHandle, spill: Spill, cx: &mut Context) {
        let Some(group) = self.get(handle) else { return };
        let is_logged = spill != Spill::Off;
        let mut is_changed = false;
        change_group(group.filter(), &mut cx.broker.routes.write(), &mut cx.journal, |entry| {
            // The filter may belong to a newer group by now.
            is_changed = entry.queue == handle && (is_logged || !entry.members.has_persistent());
            if is_changed {
                entry.is_logged = is_logged;
            }
        });
        if is_changed {
            group.set_spill(spill);
        }
    }
}

/// Changes what all workers know of a group. If publishers are now to log for it, its header is logged first.
pub(super) fn change_group(
    filter: &str,
    routes: &mut Routes,
    journal: &mut JournalWriter,
    change: impl FnOnce(&mut GroupEntry),
) {
    routes.change_group(filter, |entry| {
        change(entry);
        if (entry.is_logged || entry.members.has_persistent()) && !entry.has_header {
            entry.has_header = true;
            journal.put(entry.queue.id, StateKey::Header, &Header::Group);
            journal.submit();
        }
    });
}

impl Client<'_> {
    #[inline]
    pub fn id(&self) -> ConnectionId {
        self.id
    }

    /// Only the shard closes connections, and it cannot while its queues are borrowed here.
    #[inline]
    pub fn session(&mut self) -> ConnectedSession<'_> {
        self.queues.sessions[self.id.slot]
            .connected()
            .expect("it was connected when the queues were borrowed")
    }

    #[inline]
    pub fn connection(&mut self) -> &mut Connection {
        self.session().into_connection()
    }

    pub fn subscriber<'a>(&'a mut self, cx: &'a mut Context) -> Subscriber<'a> {
        self.queues.subscriber(self.id.slot, cx)
    }

    /// For delivering the client's messages.
    #[inline]
    pub fn queues(&mut self) -> &mut Queues {
        self.queues
    }
}
