//! What the plan and its principal allow a session.

use std::sync::Arc;

use super::Session;
use crate::context::Context;
use crate::policy::{Access, Authorization, ClientIdentity, Principal};
use crate::types::{MessageRef, WorkBudget};

/// Whether a session has been given other access rules than it had. If so, its subscriptions must be checked.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RulesChange {
    Same,
    New,
}

impl Session {
    pub fn identity(&self) -> ClientIdentity<'_> {
        ClientIdentity {
            principal: &self.principal,
            generation: self.connection.as_ref().map(|connection| connection.authentication.generation()),
            client_id: &self.client_id,
            address: self.peer.map(|peer| peer.ip()),
        }
    }

    /// `None` if everything is allowed.
    pub fn access(&self) -> Option<&Access> {
        self.access.as_deref()
    }

    #[inline]
    pub fn may_publish(&self, message: &MessageRef, budget: &mut WorkBudget) -> bool {
        let Some(access) = &self.access else { return true };
        budget.consume(access.cost(message.topic));
        access.may_publish(message.topic, (&message.envelope).into())
    }

    #[inline]
    pub(super) fn may_receive(&self, topic: &[u8], budget: &mut WorkBudget) -> bool {
        let Some(access) = &self.access else { return true };
        budget.consume(access.cost(topic));
        access.may_receive(topic)
    }

    pub(super) fn set_rules(&mut self, authorization: &Authorization) -> RulesChange {
        match (&self.access, &authorization.rules) {
            (None, None) => return RulesChange::Same,
            (Some(access), Some(rules)) if access.rules().is_same(rules) => return RulesChange::Same,
            _ => {}
        }
        self.access = authorization
            .rules
            .clone()
            .map(|rules| Arc::new(Access::new(rules, Arc::clone(&self.client_id))));
        RulesChange::New
    }

    /// For a client that has re-authenticated. [`Self::apply_policy`] follows.
    pub fn renew_principal(&mut self, principal: Principal, cx: &mut Context) {
        debug_assert!(self.principal.is_same_owner(&principal));
        self.principal = principal;
        if self.is_persistent() {
            self.log_header(cx);
        }
        if let Some(will) = self.will.take() {
            self.replace_will(Some(will), cx);
        }
    }

    /// Applies a policy that has changed. `authorization` is `None` if its client may no longer connect.
    pub fn apply_policy(&mut self, authorization: Option<&Authorization>, cx: &mut Context) -> RulesChange {
        let rules = authorization.map_or(RulesChange::Same, |authorization| self.set_rules(authorization));
        // A connected session cannot stop being persistent, so it is left one second.
        let max_expiry = self.max_expiry(&cx.plan).max(1);
        if self.expiry > max_expiry {
            self.expiry = max_expiry;
            self.log_header(cx);
        }
        let mut has_new_window = false;
        if let (Some(connection), Some(authorization)) = (&mut self.connection, authorization) {
            let old_size = connection.window.size();
            connection.window.cap(&cx.plan, authorization);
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
