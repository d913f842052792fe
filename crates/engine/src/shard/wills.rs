//! Wills that are no longer in a session: those that wait for their client to come back, and checking those that are due.

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use slab::Slab;
use weirmq_codec::topic;

use super::{DueKind, DueMessage, Queues};
use crate::connection::Will;
use crate::context::Context;
use crate::journal::StateKey;
use crate::observe::TraceKind;
use crate::policy::{ClientIdentity, Principal};
use crate::session::DetachedWill;
use crate::types::{Charge, QueueId, Time, TimerHandle, TimerKey, Timers};

/// How long a client without a keep alive has to come back after a restart.
const DEFAULT_GRACE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Wills {
    orphans: Slab<Orphan>,
    orphan_slots: HashMap<Arc<str>, u32>,
}

/// A will whose client was connected when the server, or its node, stopped. It was not the client that went
/// away, so that gets as long to come back as its keep alive would have given it.
struct Orphan {
    detached: DetachedWill,
    timer: TimerHandle,
    _charge: Charge,
}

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

/// The message of a will that is due. `None` if its client has since been revoked, banned or denied the topic.
pub(super) fn check_due_will(
    detached: DetachedWill,
    queues: &Queues,
    cx: &mut Context,
) -> Option<DueMessage> {
    let DetachedWill { will: Will { mut message, message_expiry, .. }, client_id, principal, address } =
        detached;
    let topic = message.view().topic;
    let flags = (&message.envelope).into();
    let client = ClientIdentity { principal: &principal, generation: None, client_id: &client_id, address };
    let authorization = cx.broker.policy.read().authorize_will(client);
    if message.view().has_disallowed_character()
        || topic::is_reserved(topic)
        || !authorization.is_ok_and(|authorization| authorization.may_publish(&client_id, topic, flags))
    {
        cx.journal.delete(QueueId::NONE, StateKey::Will(&client_id));
        cx.accounting
            .trace(TraceKind::Refused, &client_id, Some(topic), || "its will is no longer allowed".into());
        return None;
    }
    message.envelope.expires = message_expiry.map_or(Time::NEVER, |seconds| cx.now.plus_seconds(seconds));
    let publisher =
        queues.sessions.find(&client_id).map_or(QueueId::NONE, |slot| queues.sessions[slot].handle().id);
    Some(DueMessage { message, kind: DueKind::Will, client_id, publisher })
}
