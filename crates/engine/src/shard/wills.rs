//! Keeping wills in the log, and publishing them.
//!
//! A will is a fact of the broker under its client id, so it needs no lasting session.

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use slab::Slab;
use weirmq_codec::ReasonCode;

use super::Shard;
use super::capacity::Patience;
use super::router::Sender;
use crate::connection::connect::Will;
use crate::context::Context;
use crate::journal::state::{Key, StoredWill};
use crate::journal::{Body, MessageId};
use crate::policy::acl::Access;
use crate::policy::permissions::ClientIdentity;
use crate::types::memory::Charge;
use crate::types::time::{TimerHandle, TimerKey};
use crate::{CredentialId, DisconnectReason, DropReason, Permissions, QueueId, Time, TopicSearch, TraceKind};

/// How long a client without a keep alive has to come back after a restart.
const DEFAULT_GRACE: Duration = Duration::from_secs(60);

/// Wills whose clients were connected when the server, or their node, stopped. It was not they that went
/// away, so each client gets the time that its keep alive would have given it to come back.
#[derive(Default)]
pub(super) struct Orphans {
    wills: Slab<Orphan>,
    slots: HashMap<Arc<str>, u32>,
}

struct Orphan {
    client_id: Arc<str>,
    credential: CredentialId,
    will: Will,
    alarm: TimerHandle,
    _charge: Charge,
}

/// A will that is due and allowed.
pub(super) struct ReleasedWill {
    will: Will,
    client_id: Arc<str>,
    publisher: QueueId,
    search: TopicSearch,
    charge: Charge,
}

impl Orphans {
    pub fn credential_of(&self, client_id: &str) -> Option<CredentialId> {
        self.slots.get(client_id).map(|&slot| self.wills[slot as usize].credential)
    }

    pub fn any(&self) -> Option<u32> {
        self.slots.values().next().copied()
    }
}

impl Shard {
    /// Gives a session the will of its new connection, which cancels one that was waiting.
    pub(super) fn replace_will(&mut self, slot: u32, will: Option<Box<Will>>, credential: CredentialId) {
        let session = &mut self.queues[slot];
        match (&will, &session.will) {
            (Some(will), _) => log_will(&session.client_id, will, credential, false, &mut self.cx),
            (None, Some(_)) => self.cx.journal.delete(QueueId::NONE, Key::Will(&session.client_id)),
            (None, None) => {}
        }
        session.will = will;
        session.update_charge();
    }

    /// Decides what the end of a connection means for its will.
    pub(super) fn settle_will(&mut self, slot: u32, cause: DisconnectReason) {
        let session = &mut self.queues[slot];
        match (cause, &session.will) {
            (DisconnectReason::Disconnected(ReasonCode::SUCCESS), _) => {
                self.replace_will(slot, None, CredentialId::ANONYMOUS)
            }
            // It stays in the log, and is an orphan at the next start.
            (DisconnectReason::ShuttingDown | DisconnectReason::HandedOver, _) => session.will = None,
            (DisconnectReason::NodeLost, _) => {
                if let Some(will) = session.will.take() {
                    let (client_id, credential) = (Arc::clone(&session.client_id), session.credential);
                    self.add_orphan(client_id, credential, *will);
                }
            }
            (_, Some(will)) if will.delay > 0 && session.is_persistent() => {
                log_will(&session.client_id, will, session.credential, true, &mut self.cx);
            }
            _ => {}
        }
    }

    pub(super) fn publish_will(&mut self, slot: u32) {
        let session = &mut self.queues[slot];
        if let Some(will) = session.will.take() {
            session.update_charge();
            let (client_id, publisher) = (Arc::clone(&session.client_id), session.address.id);
            let pass = self.cx.broker.policy.read().authorize_will(session.who()).ok();
            self.release_will(*will, client_id, publisher, pass);
        }
    }

    pub(super) fn publish_orphan(&mut self, slot: u32) {
        let Orphan { client_id, credential, will, .. } = self.take_orphan(slot);
        let publisher = self.find(&client_id).map_or(QueueId::NONE, |slot| self.queues[slot].address.id);
        let pass = self
            .cx
            .broker
            .policy
            .read()
            .authorize_will(ClientIdentity { credential, client_id: &client_id, address: None })
            .ok();
        self.release_will(will, client_id, publisher, pass);
    }

    /// The client is back, so the will that a restart orphaned is not published.
    pub(super) fn cancel_orphan(&mut self, client_id: &str) {
        if let Some(&slot) = self.orphans.slots.get(client_id) {
            self.take_orphan(slot);
            self.cx.journal.delete(QueueId::NONE, Key::Will(client_id));
        }
    }

    /// Takes up a will from the log, after the sessions.
    pub(super) fn restore_will(&mut self, client_id: &str, stored: &StoredWill) {
        let StoredWill { credential, keep_alive, delay, message_expiry, body, .. } = *stored;
        let will =
            Will { message: body.view(MessageId::NONE).to_message(None), message_expiry, delay, keep_alive };
        if let Some(slot) = self.find(client_id).filter(|_| stored.is_triggered) {
            self.queues[slot].will = Some(Box::new(will));
            self.queues[slot].update_charge();
            return self.queues[slot].set_alarm(&mut self.cx);
        }
        self.add_orphan(client_id.into(), credential, will);
    }

    fn add_orphan(&mut self, client_id: Arc<str>, credential: CredentialId, will: Will) {
        let Will { keep_alive, delay, .. } = will;
        let grace =
            if keep_alive == 0 { DEFAULT_GRACE } else { Duration::from_millis(u64::from(keep_alive) * 1500) };
        let due = (self.cx.now + grace).plus_seconds(delay);
        let slot = self.orphans.wills.vacant_key() as u32;
        let mut alarm = TimerHandle::OFF;
        self.cx.timers.schedule_by(&mut alarm, TimerKey::Orphan(slot), due);
        self.orphans.slots.insert(Arc::clone(&client_id), slot);
        let _charge =
            Charge::of(will.memory() + client_id.len() + 2 * size_of::<Orphan>(), &self.cx.broker.memory);
        self.orphans.wills.insert(Orphan { client_id, credential, will, alarm, _charge });
    }

    fn take_orphan(&mut self, slot: u32) -> Orphan {
        let mut orphan = self.orphans.wills.remove(slot as usize);
        self.orphans.slots.remove(&orphan.client_id);
        if self.orphans.slots.is_empty() {
            self.orphans = Orphans::default();
        }
        self.cx.timers.cancel(&mut orphan.alarm, TimerKey::Orphan(slot));
        orphan
    }

    /// Publishes a will if its client still may: `pass` is `None` if it is revoked or banned.
    fn release_will(
        &mut self,
        will: Will,
        client_id: Arc<str>,
        publisher: QueueId,
        pass: Option<Permissions>,
    ) {
        let topic = will.message.view().topic;
        let allows = |rules| Access::new(rules, Arc::clone(&client_id)).may_publish(topic);
        if !pass.is_some_and(|pass| pass.rules.is_none_or(allows)) {
            self.cx.journal.delete(QueueId::NONE, Key::Will(&client_id));
            return self.cx.trace(TraceKind::Refused, &client_id, Some(topic), || {
                "its will is no longer allowed".into()
            });
        }
        let charge = Charge::new(&self.cx.broker.memory);
        let released = ReleasedWill { will, client_id, publisher, search: TopicSearch::default(), charge };
        if let Some(mut waiting) = self.route_will(released) {
            // Only the first in line keeps its search.
            waiting.search.0.take_if(|_| !self.leftovers.wills.is_empty());
            waiting.charge.set(waiting.will.memory() + size_of::<ReleasedWill>());
            self.leftovers.wills.push_back(waiting);
        }
    }

    /// Returns the will if the search for its recipients needs more fuel.
    ///
    /// The deletion and the message are submitted together, so a crash neither loses nor repeats it.
    pub(super) fn route_will(&mut self, mut released: ReleasedWill) -> Option<ReleasedWill> {
        let broker = Arc::clone(&self.cx.broker);
        let routes = broker.routes.read();
        let ReleasedWill { will, client_id, publisher, search, .. } = &mut released;
        let mut message = will.message.view();
        if !self.review.is_deleted && !self.find_recipients(message.topic, *publisher, &routes, search) {
            return Some(released);
        }
        // While it waited, its client may have come back with another, which has replaced it in the log.
        if self.find(client_id).is_none_or(|slot| self.queues[slot].will.is_none()) {
            self.cx.journal.delete(QueueId::NONE, Key::Will(client_id));
        }
        if self.review.is_deleted {
            return None;
        }
        message.envelope.qos = message.envelope.qos.min(self.cx.plan.max_qos);
        message.envelope.retain &= self.cx.plan.retain;
        message.envelope.expires =
            will.message_expiry.map_or(Time::NEVER, |seconds| self.cx.now.plus_seconds(seconds));
        if let Some(slot) = self.find(client_id).filter(|_| self.matcher.hidden_by_no_local) {
            self.note_own_copy(slot, message.topic);
        }
        let skipped = self.skip_overfull_queues(&message);
        self.cx.ledger.routed += skipped;
        self.cx.ledger.drops.add(DropReason::QueueFull, skipped);
        // Nobody is there to be refused, so one that cannot be retained still goes to the subscribers.
        for retain in [true, false].into_iter().skip(usize::from(!message.envelope.retain)) {
            message.envelope.retain = retain;
            let sender = Sender {
                client_id: Arc::clone(client_id),
                origin: "its will, ",
                exchange: None,
                patience: Patience::Will,
            };
            if self.distribute(message, sender).is_ok() {
                return None;
            }
        }
        let copies = self.matcher.recipients.len() as u64;
        self.cx.ledger.routed += copies;
        self.cx.ledger.drops.add(DropReason::QueueFull, copies);
        self.cx
            .trace(TraceKind::Refused, client_id, Some(message.topic), || "its will is over a quota".into());
        None
    }
}

fn log_will(client_id: &str, will: &Will, credential: CredentialId, is_triggered: bool, cx: &mut Context) {
    let Will { keep_alive, delay, message_expiry, .. } = *will;
    let body = Body::new(&will.message.view(), None);
    let stored = StoredWill { credential, keep_alive, delay, is_triggered, message_expiry, body };
    cx.journal.put(QueueId::NONE, Key::Will(client_id), &stored);
}
