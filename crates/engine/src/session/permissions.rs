//! What the plan and its credential allow a session.

use std::sync::Arc;

use super::Session;
use crate::Permissions;
use crate::context::Context;
use crate::policy::acl::Access;
use crate::policy::permissions::ClientIdentity;

impl Session {
    pub fn who(&self) -> ClientIdentity<'_> {
        ClientIdentity {
            credential: self.credential,
            client_id: &self.client_id,
            address: self.peer.map(|peer| peer.ip()),
        }
    }

    #[inline]
    pub(super) fn may_receive(&self, topic: &[u8], cx: &mut Context) -> bool {
        self.access
            .as_ref()
            .inspect(|access| cx.spend(access.cost(topic)))
            .is_none_or(|access| access.may_receive(topic))
    }

    /// Takes on a credential's rules, and says whether they are new to it.
    pub fn set_rules(&mut self, pass: &Permissions) -> bool {
        let old = self.access.as_ref().map(|access| Arc::as_ptr(&access.rules));
        let is_new = old != pass.rules.as_ref().map(Arc::as_ptr);
        if is_new {
            self.access =
                pass.rules.clone().map(|rules| Arc::new(Access::new(rules, Arc::clone(&self.client_id))));
        }
        is_new
    }

    /// Comes into line with the plan, and with its credential's `pass` unless that is gone. Says
    /// whether its rules have changed.
    pub fn review(&mut self, pass: Option<&Permissions>, cx: &mut Context) -> bool {
        let has_new_rules = pass.is_some_and(|pass| self.set_rules(pass));
        let mut has_news = has_new_rules;
        // A connected session cannot stop lasting, so it is left one second.
        let most = cx.plan.max_session_expiry.max(1);
        if self.expiry > most {
            self.expiry = most;
            self.log_header(cx);
        }
        if let (Some(link), Some(pass)) = (&mut self.link, pass) {
            let window = link.window;
            link.cap_window(pass, cx);
            has_news |= link.window != window;
        }
        if let Some(waiting) = &mut self.waiting {
            waiting.queue.review(cx);
        }
        if has_news {
            self.offer_to_groups(cx);
            self.pump_later(cx);
        }
        self.set_alarm(cx);
        has_new_rules
    }
}
