//! Applying a policy that has changed to a shard's sessions and groups, a few at a time.

use weirmq_codec::Version;

use super::Shard;
use crate::policy::BrokerState;
use crate::routing::Retained;
use crate::session::RulesChange;
use crate::types::{DenyReason, DisconnectReason, WORK_PER_CALL};

/// Looking at one session costs about as much as moving this many bytes.
const SESSION_BYTES: usize = 512;

/// How far the shard has got with the latest policy.
#[derive(Default)]
pub(super) struct PolicyReview {
    version: u64,
    is_deleted: bool,
    /// The plan has changed since the last review that was finished.
    has_new_plan: bool,
    /// It goes round the slots from wherever the last review had got to, so that none is left out
    /// however often the policy changes.
    next_slot: u32,
    /// The slots that there were when it began. Later sessions are checked as they connect.
    slots: u32,
    slots_left: u32,
}

impl PolicyReview {
    #[inline]
    pub fn version(&self) -> u64 {
        self.version
    }

    #[inline]
    pub fn is_under_way(&self) -> bool {
        self.slots_left > 0
    }

    fn restart(&mut self, version: u64, state: BrokerState, is_plan_changed: bool, slots: u32) {
        self.has_new_plan =
            is_plan_changed || self.version == 0 || (self.is_under_way() && self.has_new_plan);
        self.version = version;
        self.is_deleted = state == BrokerState::Deleted;
        self.slots = slots.max(1);
        self.slots_left = self.slots;
    }

    fn take_slot(&mut self) -> u32 {
        let slot = self.next_slot % self.slots;
        self.next_slot = slot + 1;
        self.slots_left -= 1;
        slot
    }
}

impl Shard {
    /// Whether every session has been checked against the policy as it stood at the last call.
    pub fn is_reviewed(&self) -> bool {
        !self.review.is_under_way() && !self.deferred.has_unreviewed()
    }

    /// Whether its broker has been deleted and it holds nothing more, so that it can be dropped.
    pub fn is_finished(&self) -> bool {
        self.review.is_deleted
            && self.queues.groups.is_empty()
            && !self.has_work()
            && !self.cx.journal.has_waiters()
    }

    #[cold]
    pub(super) fn begin_review(&mut self, version: u64) {
        let policy = self.cx.broker.policy.read();
        let plan = policy.plan.clone();
        self.review.restart(version, policy.state, plan != *self.cx.plan, self.queues.end_of_slots());
        drop(policy);
        self.cx.plan.replace(plan);
        self.router.schedule_retained_timer(&mut self.cx);
        if self.review.is_deleted {
            self.archive.close();
            self.due.start_discarding();
        } else {
            self.update_connectors();
        }
    }

    /// It leaves a quarter of the work budget for messages from other shards.
    pub(super) fn continue_review(&mut self) {
        while self.review.is_under_way() && self.cx.budget.left() > WORK_PER_CALL / 4 {
            if self.review.is_deleted && self.discard_one() {
                continue;
            }
            let slot = self.review.take_slot();
            self.cx.budget.consume(SESSION_BYTES);
            if let Some(group) = self.queues.groups.at_mut(slot) {
                group.enforce_limits(&mut self.cx);
            }
            self.review_session(slot);
        }
    }

    /// For a deleted broker: frees one history, retained message or orphaned will. Returns `false` if none is left.
    fn discard_one(&mut self) -> bool {
        self.router.recent_topics_mut().clear();
        if self.archive.forget_one(&mut self.cx.budget)
            || self.router.delete_retained(Retained::first_topic, &mut self.cx).is_some()
        {
            return true;
        }
        let Some(slot) = self.wills.any_orphan() else { return false };
        self.publish_orphaned_will(slot);
        true
    }

    fn review_session(&mut self, slot: u32) {
        let Some(session) = self.queues.sessions.at(slot) else { return };
        let authorization = self.cx.broker.policy.read().authorize(session.identity());
        if let Some(connection) = session.current_connection() {
            let has_old_limits = connection.version() == Version::V5
                && connection.negotiated().connack_version != self.cx.plan.connack_version();
            // What it has sent and the server has not acted on is discarded.
            if let Err(reason) = authorization {
                self.close(connection.id(), reason.into());
            } else if has_old_limits {
                self.close(connection.id(), DisconnectReason::PlanChanged);
            }
        }
        if self.queues.sessions.at(slot).is_none() {
            return;
        }
        if let Err(DenyReason::Deleted | DenyReason::ConnectorDeleted) = authorization {
            return self.end_session(slot);
        }
        let rules = self.queues.sessions[slot].apply_policy(authorization.as_ref().ok(), &mut self.cx);
        if rules == RulesChange::New || self.review.has_new_plan {
            self.deferred.review_all(slot, &mut self.queues, &mut self.cx);
        }
        self.queues.sessions[slot].update_charge();
    }
}
