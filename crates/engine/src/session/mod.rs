//! One client's state. The files here are its parts; the shard decides when it begins and ends.

mod backlog;
mod history;
pub(crate) mod in_flight;
mod membership;
mod memory;
mod outbound;
mod permissions;
mod persistence;
mod replay;
mod resend;
mod system;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use self::backlog::Backlog;
use self::membership::Memberships;
use self::replay::ReplayKey;
pub(crate) use self::system::is_system;
use crate::CredentialId;
use crate::broker::QueueHandle;
use crate::connection::Connection;
use crate::connection::connect::Will;
use crate::context::{Context, QueueLabel};
use crate::policy::acl::Access;
use crate::queue::{Queue, Spill};
use crate::routing::routes::Grant;
use crate::routing::routes::Persistence;
use crate::routing::trie::Handle;
use crate::session::in_flight::{InFlightWindow, Received, Stage};
use crate::types::memory::Charge;
use crate::types::time::{TimerHandle, TimerKey};
use crate::{DropReason, History, Time};

/// How often a connected session gives back the memory that a burst made it take.
const TIDY_INTERVAL: Duration = Duration::from_secs(60);

/// The messages to have at hand from a backlog are twice the window, within these bounds.
const APPETITE: (usize, usize) = (64, 4096);

pub(crate) struct Session {
    pub address: QueueHandle,
    pub client_id: Arc<str>,
    pub credential: CredentialId,
    /// Its credential's rules, if it has any. They stay when the credential goes.
    pub access: Option<Arc<Access>>,
    /// Where it last connected from, if that was since the server started.
    pub peer: Option<SocketAddr>,
    /// It is counted among the broker's sessions.
    pub has_seat: bool,
    /// Seconds that it outlives its connection; `u32::MAX` is for ever.
    pub expiry: u32,
    pub link: Option<Connection>,
    /// When its last connection ended.
    pub left_at: Time,
    pub will: Option<Box<Will>>,
    /// By filter.
    pub subscriptions: IndexMap<Box<str>, Subscription, RandomState>,
    /// What their filters take.
    pub filter_memory: usize,
    pub received: Received,
    /// What its routes now ask of publishers.
    pub persistence: Persistence,
    pub spill: Spill,
    /// It has a header in the log.
    pub is_in_log: bool,
    /// Absent while all that has happened is its present connection, which an idle fleet keeps it at.
    pub history: Option<Box<History>>,
    /// Messages whose QoS was lowered: the low bits of the second of the last note, and how many since.
    lowered: (u32, u32),
    window: InFlightWindow,
    /// Absent when nothing waits, which is what lets a message go straight out.
    waiting: Option<Box<Backlog>>,
    memberships: Option<Box<Memberships>>,
    /// A letter to carry on sending is on its way.
    will_pump: bool,
    alarm: TimerHandle,
    charge: Charge,
}

pub(crate) struct Subscription {
    pub grant: Grant,
    pub source: Source,
    /// Its latest replay of retained messages, which may have finished.
    replay: Option<ReplayKey>,
}

/// Where a subscription's messages come from.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    Route(Handle),
    Group(QueueHandle),
}

impl Subscription {
    pub fn new(grant: Grant, source: Source) -> Self {
        Self { grant, source, replay: None }
    }
}

impl Session {
    pub fn new(address: QueueHandle, client_id: Arc<str>, cx: &Context) -> Self {
        Self {
            address,
            client_id,
            expiry: 0,
            link: None,
            left_at: cx.now,
            will: None,
            subscriptions: IndexMap::default(),
            filter_memory: 0,
            received: Received::default(),
            credential: CredentialId::ANONYMOUS,
            access: None,
            peer: None,
            has_seat: true,
            persistence: Persistence::Memory,
            spill: Spill::Off,
            is_in_log: false,
            history: None,
            lowered: (0, 0),
            window: InFlightWindow::default(),
            waiting: None,
            memberships: None,
            will_pump: false,
            alarm: TimerHandle::OFF,
            charge: Charge::new(&cx.broker.memory),
        }
    }

    pub fn holder(&self) -> QueueLabel<'_> {
        QueueLabel(self.address, &self.client_id)
    }

    /// Whether it outlives its connection.
    #[inline]
    pub fn is_persistent(&self) -> bool {
        self.expiry > 0
    }

    /// The connection, in code that only runs for a connected client.
    #[inline]
    pub fn link(&mut self) -> &mut Connection {
        self.link.as_mut().expect("only a connected client's packets are handled")
    }

    /// Copies that it holds, in flight or waiting.
    pub fn pending(&self) -> u64 {
        self.window.len() as u64 + self.waiting.as_ref().map_or(0, |waiting| waiting.len())
    }

    pub fn window(&self) -> &InFlightWindow {
        &self.window
    }

    pub fn queue(&self) -> Option<&Queue> {
        self.waiting.as_ref().map(|waiting| &waiting.queue)
    }

    /// Drops what it has queued, and the QoS 1 messages that it is due to resend. Says how many.
    pub fn purge(&mut self, cx: &mut Context) -> u64 {
        let mut count = self.waiting.as_mut().map_or(0, |waiting| waiting.queue.purge(cx));
        for (packet_id, stage) in self.window.in_order() {
            if stage == Stage::AtLeastOnce
                && self.window.get(packet_id).is_some_and(|entry| entry.needs_resend)
            {
                self.finish(packet_id, stage, Some(DropReason::Purged), cx);
                count += 1;
            }
        }
        self.pump_later(cx);
        count
    }

    fn waiting(&mut self) -> &mut Backlog {
        let (owner, appetite) = (self.address, self.appetite());
        self.waiting
            .get_or_insert_with(|| Box::new(Backlog::new(owner, Arc::clone(&self.client_id), appetite)))
    }

    fn appetite(&self) -> usize {
        self.link.as_ref().map_or(0, |link| (usize::from(link.max_window) * 2).clamp(APPETITE.0, APPETITE.1))
    }

    /// Takes up a connection that has been sent its CONNACK, and starts sending on it.
    pub fn connect(&mut self, link: Connection, cx: &mut Context) {
        self.link = Some(link);
        self.note_connection();
        self.schedule_system(cx);
        if self.is_persistent() || self.is_in_log {
            self.log_header(cx);
        }
        let appetite = self.appetite();
        if let Some(waiting) = &mut self.waiting {
            waiting.queue.set_appetite(appetite, cx);
        }
        self.start_resending(cx);
        self.offer_to_groups(cx);
        self.pump(cx);
        self.set_alarm(cx);
        self.update_charge();
    }

    /// Gives up the connection, and whatever cannot wait for the next one.
    pub fn disconnect(&mut self, cx: &mut Context) -> Option<Connection> {
        let link = self.link.take()?;
        self.left_at = cx.now;
        cx.spend(self.window.len() * 256);
        self.withdraw_from_groups(cx);
        self.window.handle_disconnect();
        if self.is_persistent() {
            self.log_header(cx);
            if let Some(waiting) = &mut self.waiting {
                waiting.handle_offline(cx);
            }
        }
        self.tidy();
        Some(link)
    }

    /// Accounts for all that a disconnected session still holds.
    pub fn end(&mut self, cx: &mut Context) {
        // A client that has sent PUBREC has the message, whether or not the exchange is finished.
        let received = self.window.count_at(Stage::Released) as u64;
        cx.ledger.delivered += received;
        cx.count_dropped(self.holder(), None, DropReason::SessionEnded, self.pending() - received);
        if let Some(waiting) = self.waiting.take() {
            waiting.queue.close(cx);
        }

        cx.timers.cancel(&mut self.alarm, TimerKey::Session(self.address.slot));
    }

    /// When a disconnected session ends.
    pub fn ends_at(&self) -> Time {
        if self.expiry == u32::MAX { Time::NEVER } else { self.left_at.plus_seconds(self.expiry) }
    }

    /// When a disconnected session's will is published, unless the session ends first.
    pub fn will_at(&self) -> Time {
        self.will.as_ref().map_or(Time::NEVER, |will| self.left_at.plus_seconds(will.delay))
    }

    /// Does the housekeeping that is due, and leaves the alarm off.
    pub fn handle_alarm(&mut self, cx: &mut Context) {
        cx.timers.cancel(&mut self.alarm, TimerKey::Session(self.address.slot));
        if let Some(waiting) = &mut self.waiting {
            waiting.queue.sweep(cx);
            // A replay may have been waiting for the next month's traffic.
            self.pump_later(cx);
        }
        self.recall_stuck_jobs(cx);
        self.refresh_system(cx);
        self.history.take_if(|history| self.link.is_some() && history.stale_at() <= cx.now);
        self.tidy();
    }

    /// Sets the alarm for the soonest of the session's deadlines.
    pub fn set_alarm(&mut self, cx: &mut Context) {
        let own = match &self.link {
            // A publish whose turn has come may still wait for something else, which then resumes it.
            Some(link) if link.turn() > cx.now => {
                link.silent_at().min(link.turn()).min(cx.now + TIDY_INTERVAL)
            }
            Some(link) => link.silent_at().min(cx.now + TIDY_INTERVAL),
            None => self.ends_at().min(self.will_at()),
        };
        let own = own.min(self.link.as_ref().map_or(Time::NEVER, |link| link.system_at));
        let waiting = self.waiting.as_ref().map_or(Time::NEVER, |waiting| waiting.deadline());
        self.schedule_by(own.min(waiting), cx);
    }

    fn schedule_by(&mut self, deadline: Time, cx: &mut Context) {
        cx.timers.schedule_by(&mut self.alarm, TimerKey::Session(self.address.slot), deadline);
    }

    fn tidy(&mut self) {
        self.waiting.take_if(|waiting| waiting.is_empty());
        self.window.shrink();
        self.received.shrink_to_fit();
        if self.subscriptions.len() * 4 < self.subscriptions.capacity() {
            self.subscriptions.shrink_to_fit();
        }
        self.update_charge();
    }
}
