//! What the plan and its credential allow a session.

use std::sync::Arc;

use super::Session;
use crate::context::Context;
use crate::policy::{Access, ClientIdentity, Permissions};
use crate::types::WorkBudget;

/// Whether a session has been given other access rules than it had. If so, its subscriptions must be checked.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RulesChange {
    Same,
    New,
}

impl Session {
    pub fn identity(&self) -> ClientIdentity<'_> {
        ClientIdentity {
            credential: self.credential,
            client_id: &self.client_id,
            address: self.peer.map(|peer| peer.ip()),
        }
    }

    /// `None` if everything is allowed.
    pub fn access(&self) -> Option<&Access> {
        self.access.as_deref()
    }

    #[inline]
    pub fn may_publish(&self, topic: &[u8], budget: &mut WorkBudget) -> bool {
        let Some(access) = &self.access else { return true };
        budget.consume(access.cost(topic));
        access.may_publish(topic)
    }

    #[inline]
    pub(super) fn may_receive(&self, topic: &[u8], budget: &mut WorkBudget) -> bool {
        let Some(access) = &self.access else { return true };
        budget.consume(access.cost(topic));
        access.may_receive(topic)
    }

    pub(super) fn set_rules(&mut self, permissions: &Permissions) -> RulesChange {
        let old = self.access.as_ref().map(|access| Arc::as_ptr(access.rules()));
        if old == permissions.rules.as_ref().map(Arc::as_ptr) {
            return RulesChange::Same;
        }
        self.access =
            permissions.rules.clone().map(|rules| Arc::new(Access::new(rules, Arc::clone(&self.client_id))));
        RulesChange::New
    }

    /// Applies a policy that has changed. `permissions` is `None` if its client may no longer connect.
    pub fn apply_policy(&mut self, permissions: Option<&Permissions>, cx: &mut Context) -> RulesChange {
        let rules = permissions.map_or(RulesChange::Same, |permissions| self.set_rules(permissions));
        // A connected session cannot stop being persistent, so it is left one second.
        let max_expiry = cx.plan.max_session_expiry.max(1);
        if self.expiry > max_expiry {
            self.expiry = max_expiry;
            self.log_header(cx);
        }
        let mut has_new_window = false;
        if let (Some(connection), Some(permissions)) = (&mut self.connection, permissions) {
            let old_size = connection.window.size();
            connection.window.cap(&cx.plan, permissions);
            has_new_window = connection.window.size() != old_size;
        }
        if let Some(backlog) = &mut self.backlog {
            backlog.queue.enforce_limits(cx);
        }
        if rules == RulesChange::New || has_new_window {
            self.offer_to_groups(cx);
            self.resume_sending_later(cx);
        }
        self.schedule_timer(cx);
        rules
    }
}
