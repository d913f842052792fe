//! A session's will, from its CONNECT until it is cancelled or due.
//!
//! In the log a will is a state record of the broker, under its client id. So it needs no persistent session.

use std::net::IpAddr;
use std::sync::Arc;

use weirmq_codec::ReasonCode;

use super::Session;
use crate::connection::Will;
use crate::context::Context;
use crate::journal::{Body, JournalWriter, Owned, StateKey, StoredWill};
use crate::policy::Principal;
use crate::types::{DisconnectReason, QueueId, Time};

/// A will that has been taken out of its session, or recovered without one.
pub(crate) struct DetachedWill {
    pub will: Will,
    pub client_id: Arc<str>,
    pub principal: Principal,
    pub address: Option<IpAddr>,
}

impl Session {
    pub fn has_will(&self) -> bool {
        self.will.is_some()
    }

    /// When an offline session's will is published, unless the session ends first.
    pub fn will_due_at(&self) -> Time {
        self.will.as_ref().map_or(Time::NEVER, |will| self.left_at.plus_seconds(will.delay))
    }

    /// The will stays in the log until it is published.
    pub fn take_will(&mut self) -> Option<DetachedWill> {
        let will = *self.will.take()?;
        self.update_charge();
        let address = self.peer.map(|peer| peer.ip());
        Some(DetachedWill {
            will,
            client_id: Arc::clone(&self.client_id),
            principal: self.principal.clone(),
            address,
        })
    }

    /// Takes on a will that was waiting out its delay when the server last stopped.
    pub fn recover_will(&mut self, will: Will, cx: &mut Context) {
        self.will = Some(Box::new(will));
        self.update_charge();
        self.schedule_timer(cx);
    }

    /// Decides what the end of its connection means for its will. Returns the will if that is now an orphan.
    pub fn settle_will(&mut self, reason: DisconnectReason, cx: &mut Context) -> Option<DetachedWill> {
        match reason {
            DisconnectReason::Disconnected(ReasonCode::SUCCESS) => self.replace_will(None, cx),
            // It stays in the log, and is an orphan at the next start.
            DisconnectReason::ShuttingDown | DisconnectReason::HandedOver => self.will = None,
            DisconnectReason::NodeLost => return self.take_will(),
            _ => {
                if let Some(will) = &self.will
                    && will.delay > 0
                    && self.is_persistent()
                {
                    self.log_will(will, true, &mut cx.journal);
                }
            }
        }
        None
    }

    /// This cancels a will that is waiting out its delay.
    pub(super) fn replace_will(&mut self, will: Option<Box<Will>>, cx: &mut Context) {
        if let Some(will) = &will {
            self.log_will(will, false, &mut cx.journal);
        } else if self.will.is_some() {
            cx.journal.delete(QueueId::NONE, StateKey::Will(&self.client_id));
        }
        self.will = will;
        self.update_charge();
    }

    fn log_will(&self, will: &Will, is_triggered: bool, journal: &mut JournalWriter) {
        let Will { keep_alive, delay, message_expiry, .. } = *will;
        let body = Body::new(&will.message.view(), None);
        let stored = StoredWill {
            credential: self.principal.id(),
            keep_alive,
            delay,
            is_triggered,
            message_expiry,
            body,
        };
        journal.put(QueueId::NONE, StateKey::Will(&self.client_id), &Owned(stored, &self.principal));
    }
}
