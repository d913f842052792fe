//! Bringing a shard into line with a policy that has changed, a few sessions at a time.

use weirmq_codec::Version;

use super::Shard;
use crate::context::FUEL;
use crate::observe::recent::RecentTopics;
use crate::routing::retained::Retained;
use crate::types::time::TimerKey;
use crate::{BrokerState, DenyReason, DisconnectReason};

/// Looking at one session costs about as much as moving this many bytes.
const SESSION_BYTES: usize = 512;

#[derive(Default)]
pub(super) struct Review {
    /// Of the policy that it is for.
    pub version: u64,
    pub is_deleted: bool,
    /// The plan has changed since the last review that was finished.
    is_for_plan: bool,
    /// It goes round the slots from wherever the last review had got to, so that none is left out
    /// however often the policy changes.
    next_slot: usize,
    /// The slots that there were when it began. Later sessions are checked as they connect.
    slots: usize,
    slots_left: usize,
}

impl Review {
    #[inline]
    pub fn is_under_way(&self) -> bool {
        self.slots_left > 0
    }
}

impl Shard {
    /// Whether every session has been checked against the policy as it stood at the last call.
    pub fn is_reviewed(&self) -> bool {
        !self.review.is_under_way() && self.leftovers.unchecked.is_empty()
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
        let (plan, state) = {
            let policy = self.cx.broker.policy.read();
            (policy.plan.clone(), policy.state)
        };
        let cx = &mut self.cx;
        cx.announcement = cx.announcement.wrapping_add(plan.announces_less_than(&cx.plan).into());
        let is_for_plan = plan != cx.plan
            || self.review.version == 0
            || (self.review.is_under_way() && self.review.is_for_plan);
        (cx.is_strict, cx.plan) = (plan.is_strict(), plan);
        cx.timers.schedule_by(
            &mut self.retained_alarm,
            TimerKey::Retained,
            cx.broker.retained.read().next_expired(),
        );
        let slots = self.queues.sessions.capacity().max(self.queues.groups.capacity()).max(1);
        self.review = Review {
            version,
            is_deleted: state == BrokerState::Deleted,
            is_for_plan,
            slots,
            slots_left: slots,
            ..self.review
        };
    }

    /// Uses at most three quarters of the fuel, so that some is left for the letters.
    pub(super) fn carry_on_reviewing(&mut self) {
        while self.review.is_under_way() && self.cx.fuel > FUEL / 4 {
            if self.review.is_deleted && self.discard_one() {
                continue;
            }
            let slot = self.review.next_slot % self.review.slots;
            (self.review.next_slot, self.review.slots_left) = (slot + 1, self.review.slots_left - 1);
            self.cx.spend(SESSION_BYTES);
            if let Some(group) = self.queues.groups.get_mut(slot) {
                group.review_queue(&mut self.cx);
                group.update_charge();
            }
            if self.queues.sessions.contains(slot) {
                self.review_session(slot as u32);
            }
        }
    }

    /// Lets go of one history, retained message or orphaned will, and says whether there was any.
    fn discard_one(&mut self) -> bool {
        self.recent = RecentTopics::default();
        self.archive.forget_one(&mut self.cx)
            || self.delete_retained_at(Retained::first_topic)
            || self.orphans.any().map(|slot| self.publish_orphan(slot)).is_some()
    }

    fn review_session(&mut self, slot: u32) {
        let session = &mut self.queues[slot];
        let verdict = self.cx.broker.policy.read().authorize(session.who());
        if let Some(link) = &session.link {
            let is_misinformed =
                link.announcement != self.cx.announcement && link.dialect.version == Version::V5;
            match verdict {
                // What it has sent and the server has not acted on goes with it.
                Err(bar) => self.close(slot, bar.into()),
                Ok(_) if is_misinformed => self.close(slot, DisconnectReason::PlanChanged),
                Ok(_) => {}
            }
        }
        let Some(session) = self.queues.sessions.get_mut(slot as usize) else { return };
        if matches!(verdict, Err(DenyReason::Deleted)) {
            return self.end_session(slot);
        }
        if session.review(verdict.as_ref().ok(), &mut self.cx) || self.review.is_for_plan {
            self.review_subscriptions(slot);
        }
        self.queues[slot].update_charge();
    }
}
