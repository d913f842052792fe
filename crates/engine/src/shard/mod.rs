//! One broker on one worker: the door into the engine.

mod admin;
mod admission;
mod capacity;
mod dispatch;
mod input;
mod leftovers;
mod lifecycle;
mod persistence;
mod publish;
mod rate_limit;
mod refusals;
mod restore;
mod review;
mod router;
mod subscribe_packets;
mod subscriptions;
mod views;
mod wills;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use slab::Slab;
use weirmq_codec::PropertyList;

pub use self::admin::{Publication, QueueName};
use self::leftovers::Leftovers;
use self::persistence::{AwaitingStore, Endings};
pub use self::refusals::MAX_WATCHERS;
pub use self::restore::Recovery;
use self::review::Review;
pub(crate) use self::subscribe_packets::Filtering;
pub use self::views::{ClientRef, ClientView, ConnectionView, GroupView, MemberView, QueueFill, SessionView};
use self::wills::Orphans;
use crate::broker::{QueueHandle, QueueId};
use crate::context::{Context, Event, FUEL};
use crate::journal::JournalWriter;
use crate::mail::Outbox;
use crate::observe::archive::Archive;
use crate::observe::recent::RecentTopics;
use crate::policy::rate::Throttle;
use crate::routing::matcher::Matcher;
use crate::session::Session;
use crate::shared::Group;
use crate::types::memory::Charge;
use crate::types::time::{TimerHandle, Timers};
use crate::{Broker, DisconnectReason, Ledger, Plan, Sendable, Time, Token, Traffic};

/// The sessions and shared groups of one broker that live on one worker.
///
/// Its owner works in rounds:
///
/// 1. Pass on what has happened: [`Self::attach`], [`Self::handle_input`], [`Self::handle_closed`].
/// 2. Call [`Self::run`] if the host was told to wake this shard, if [`Self::has_work`], or at
///    [`Self::next_deadline`].
/// 3. For each connection from [`Self::poll_dirty`], write [`Self::output`] and report it with
///    [`Self::handle_written`], and what is left with [`Self::handle_blocked`].
///
/// After every call, act on all of [`Self::poll_event`]. Call [`Self::post`] before leaving the
/// shard for a while. Each call does a bounded amount of work and leaves the rest to `run`.
pub struct Shard {
    queues: Queues,
    /// Session slots, by client id.
    names: HashTable<u32>,
    hasher: RandomState,
    matcher: Matcher,
    /// Connections whose publishes wait for another worker.
    paused: Vec<ConnectionId>,
    awaiting_store: AwaitingStore,
    /// Scratch space for the properties of one incoming PUBLISH.
    forwarded: PropertyList,
    retained_alarm: TimerHandle,
    orphans: Orphans,
    endings: Endings,
    review: Review,
    leftovers: Leftovers,
    archive: Archive,
    recent: RecentTopics,
    recent_alarm: TimerHandle,
    /// For what belongs to no session or group.
    charge: Charge,
    /// Of the connection that was closed last, for one that takes over from it.
    last_throttle: Option<Box<Throttle>>,
    cx: Context,
}

/// Names an attached connection, until its [`Event::Close`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectionId {
    pub(crate) slot: u32,
    pub(crate) token: Token,
}

/// Whether to go on reading from a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Read,
    /// Not until [`Event::Read`].
    Hold,
}

impl Shard {
    pub fn new(broker: Arc<Broker>, worker: usize) -> Self {
        let (worker, plan) = (worker as u8, broker.policy.read().plan.clone());
        Self {
            queues: Queues::default(),
            names: HashTable::new(),
            hasher: RandomState::default(),
            matcher: Matcher::default(),
            paused: Vec::new(),
            awaiting_store: AwaitingStore::default(),
            forwarded: PropertyList::default(),
            retained_alarm: TimerHandle::OFF,
            orphans: Orphans::default(),
            endings: Endings::default(),
            review: Review::default(),
            archive: Archive::new(&broker.memory),
            leftovers: Leftovers::default(),
            recent: RecentTopics::default(),
            recent_alarm: TimerHandle::OFF,
            charge: Charge::new(&broker.memory),
            last_throttle: None,
            cx: Context {
                is_strict: plan.is_strict(),
                plan,
                announcement: 0,
                worker,
                now: Time(0),
                fuel: 0,
                ledger: Ledger::default(),
                timers: Timers::default(),
                post: Outbox::new(worker, broker.host.workers()),
                journal: JournalWriter::new(&broker, worker),
                head_bytes: 0,
                plain_bytes: 0,
                unflushed_bytes: 0,
                traffic: Traffic::default(),
                reported_bytes: 0,
                free_bytes: 0,
                drops: Vec::new(),
                tap: None,
                events: VecDeque::new(),
                dirty: VecDeque::new(),
                replays_started: 0,
                own_properties: PropertyList::default(),
                broker,
            },
        }
    }

    /// Acts on deadlines, on what has become durable, on a change of policy, on letters from other
    /// workers, and on work left over from earlier calls.
    pub fn run(&mut self, now: Time) {
        self.begin(now);
        self.release_waiters();
        self.resume_after_store();
        self.ring_alarms();
        self.carry_on_reviewing();
        if !self.leftovers.is_empty() {
            self.work_on_leftovers();
        }
        self.read_letters();
        self.file_drops();
    }

    pub fn broker(&self) -> &Arc<Broker> {
        &self.cx.broker
    }

    pub fn plan(&self) -> &Plan {
        &self.cx.plan
    }

    pub fn has_work(&self) -> bool {
        self.cx.post.has_work()
            || self.cx.journal.has_ready_waiter()
            || self.awaiting_store.is_due
            || self.review.is_under_way()
            || !self.leftovers.is_empty()
    }

    pub fn next_deadline(&self) -> Time {
        self.cx.timers.next_deadline()
    }

    /// Hands over all that this shard has for others.
    pub fn post(&mut self) {
        self.hand_over();
        self.file_drops();
        self.cx.report_use();
        self.cx.tap.take_if(|tap| !tap.forget_closed());
        self.update_charge();
    }

    fn update_charge(&mut self) {
        self.cx.post.shrink();
        self.queues.shrink();
        if self.queues.sessions.is_empty() && self.charge.bytes() > 0 {
            self.names = HashTable::new();
            self.matcher.free_memory();
        }
        self.charge.set(self.queues.vacant_memory() + self.matcher.memory() + self.recent.memory());
    }

    /// How much of its work budget the last call has used, in units of about 12 ns. A call stops at 4,096, once
    /// the step that it is in has ended.
    pub fn work_done(&self) -> usize {
        (FUEL - self.cx.fuel) as usize
    }

    /// First what it has for the store, and then what it has for other workers.
    #[inline]
    fn hand_over(&mut self) {
        self.cx.journal.submit();
        self.cx.post.dispatch(&self.cx.broker);
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        let event = self.cx.events.pop_front()?;
        if let Event::Close { .. } = event {
            self.hand_over();
        }
        Some(event)
    }

    /// The output that has been made since [`Self::begin_flush`]. It is not charged until a write has left it over.
    pub fn unflushed_bytes(&self) -> usize {
        self.cx.unflushed_bytes
    }

    /// Returns [`Self::dirty_count`].
    pub fn begin_flush(&mut self) -> usize {
        self.cx.unflushed_bytes = 0;
        self.dirty_count()
    }

    /// How many connections [`Self::poll_dirty`] has to give, at most.
    pub fn dirty_count(&self) -> usize {
        self.cx.dirty.len()
    }

    /// A connection that has been given output since it was last returned from here.
    pub fn poll_dirty(&mut self) -> Option<Token> {
        loop {
            let id = self.cx.dirty.pop_front()?;
            if let Some(session) = self.queues.connected(id) {
                session.link().is_dirty = false;
                return Some(id.token);
            }
        }
    }

    /// The bytes to write to a connection.
    ///
    /// This hands over its entries and letters first. So whatever a client does on seeing these bytes comes, on every worker,
    /// after all that led to them.
    pub fn output(&mut self, link: ConnectionId) -> Option<Sendable<'_>> {
        self.hand_over();
        Some(self.queues.connected(link)?.link().sendable())
    }

    /// What to tell a client whose shard is about to be dropped. With output waiting, that is nothing,
    /// as it might land in the middle of a packet.
    pub fn final_disconnect(&mut self, link: ConnectionId, cause: DisconnectReason) -> Vec<u8> {
        let link = self.queues.connected(link).map(Session::link);
        link.filter(|link| link.sendable().output.is_empty())
            .map(|link| link.dialect.farewell(cause))
            .unwrap_or_default()
    }

    pub fn handle_written(&mut self, link: ConnectionId, count: usize) {
        if let Some(session) = self.queues.connected(link) {
            session.handle_written(count, &mut self.cx);
        }
    }

    /// Notes that a connection takes no more of its output for now.
    pub fn handle_blocked(&mut self, link: ConnectionId) {
        if let Some(session) = self.queues.connected(link) {
            session.link().output.shrink();
            session.update_charge();
        }
    }

    /// About the memory that closing this connection would free.
    pub fn buffered_bytes(&mut self, link: ConnectionId) -> usize {
        self.queues.connected(link).map_or(0, |session| session.buffered_bytes())
    }

    /// This shard's part of the broker's ledger. It takes time in proportion to the sessions.
    pub fn ledger(&self) -> Ledger {
        let sessions = self.queues.sessions.iter().map(|(_, session)| session.pending());
        let groups = self.queues.groups.iter().map(|(_, group)| group.pending());
        let mut ledger = self.cx.ledger;
        ledger.pending = sessions.chain(groups).sum();
        ledger
    }

    /// Whether every session has been charged for all that it holds. That is so whenever the shard is at rest.
    pub fn is_charged_in_full(&self) -> bool {
        self.queues.sessions.iter().all(|(_, session)| session.is_charged_in_full())
    }

    pub fn session_count(&self) -> usize {
        self.queues.sessions.len()
    }

    /// Starts a call from outside.
    #[inline]
    fn begin(&mut self, now: Time) {
        (self.cx.now, self.cx.fuel) = (now, FUEL);
        self.cx.post.collect(&self.cx.broker);
        let version = self.cx.broker.policy_version.load(Ordering::Acquire);
        if version != self.review.version {
            self.begin_review(version);
        }
    }
}

/// The shard's sessions and groups.
#[derive(Default)]
struct Queues {
    sessions: Slab<Session>,
    groups: Slab<Group>,
    /// Of each: how many slots have been in use since it last shrank.
    used_slots: (usize, usize),
    /// It is not worth trying to shrink until there are fewer than this many of both together.
    shrink_below: usize,
}

impl Queues {
    /// Only vacant slots at the end can be freed.
    fn shrink(&mut self) {
        let (sessions, groups) = (&mut self.sessions, &mut self.groups);
        let len = sessions.len() + groups.len();
        self.shrink_below = self.shrink_below.max(len.div_ceil(4));
        if len < self.shrink_below || (len == 0 && sessions.capacity() + groups.capacity() > 0) {
            self.shrink_below = len.div_ceil(4);
            sessions.shrink_to_fit();
            groups.shrink_to_fit();
            self.used_slots = (sessions.capacity(), groups.capacity());
        }
        self.used_slots = (self.used_slots.0.max(sessions.len()), self.used_slots.1.max(groups.len()));
    }

    fn vacant_memory(&self) -> usize {
        self.used_slots.0.saturating_sub(self.sessions.len()) * size_of::<Session>()
            + self.used_slots.1.saturating_sub(self.groups.len()) * size_of::<Group>()
    }

    #[inline]
    fn session(&mut self, slot: u32, id: QueueId) -> Option<&mut Session> {
        self.sessions.get_mut(slot as usize).filter(|session| session.address.id == id)
    }

    #[inline]
    fn group(&mut self, address: QueueHandle) -> Option<&mut Group> {
        self.groups.get_mut(address.slot as usize).filter(|group| group.address.id == address.id)
    }

    /// The session that has this connection.
    #[inline]
    fn connected(&mut self, link: ConnectionId) -> Option<&mut Session> {
        let session = self.sessions.get_mut(link.slot as usize)?;
        session.link.as_ref().is_some_and(|own| own.id == link).then_some(session)
    }
}

impl std::ops::Index<u32> for Queues {
    type Output = Session;

    #[inline]
    fn index(&self, slot: u32) -> &Session {
        &self.sessions[slot as usize]
    }
}

impl std::ops::IndexMut<u32> for Queues {
    #[inline]
    fn index_mut(&mut self, slot: u32) -> &mut Session {
        &mut self.sessions[slot as usize]
    }
}
