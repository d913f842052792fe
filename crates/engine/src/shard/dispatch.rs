//! Work that does not come straight from a client: syncs, timers, deferred work and messages from other shards.
//!
//! Each kind stops at its own share of the work budget, so that a flood of one leaves some for those after it.

use super::{InputMode, Shard, resume_input};
use crate::connection::Connection;
use crate::journal::{ReadResponse, SyncWaiter};
use crate::mail::ShardMessage;
use crate::queue::Spill;
use crate::types::{Progress, TimerKey, WORK_PER_CALL, WorkBudget};

/// A timer costs about as much as moving this many bytes.
const TIMER_BYTES: usize = 1024;

impl Shard {
    /// Lets go of what was waiting for entries that are now durable.
    pub(super) fn release_sync_waiters(&mut self) {
        let cx = &mut self.cx;
        cx.journal.update_durable();
        while cx.budget.left() > WORK_PER_CALL * 3 / 4
            && let Some(waiter) = cx.journal.poll_waiter()
        {
            cx.budget.consume(128);
            match waiter {
                SyncWaiter::Connection(id) => {
                    if let Some(connection) = self.queues.sessions.connection(id) {
                        connection.writer.handle_synced(&cx.journal, &mut cx.effects);
                        resume_input(connection, &mut cx.outbox);
                    }
                }
                SyncWaiter::Close(event) => cx.effects.push_event(*event),
                SyncWaiter::SessionEnd => self.session_ends.remove_oldest(),
                SyncWaiter::Callback(callback) => callback(),
            }
        }
    }

    pub(super) fn handle_timers(&mut self) {
        while self.cx.budget.left() > WORK_PER_CALL / 2
            && let Some(key) = self.cx.timers.first_due(self.cx.now)
        {
            let cx = &mut self.cx;
            cx.budget.consume(TIMER_BYTES);
            match key {
                TimerKey::Session(slot) => self.handle_session_timer(slot),
                TimerKey::Group(slot) => self.queues.groups.handle_timer(slot, cx),
                TimerKey::OrphanedWill(slot) => self.publish_orphaned_will(slot),
                TimerKey::Retained => self.router.handle_retained_timer(cx),
                TimerKey::Archive => self.archive.handle_timer(cx.now, &mut cx.timers, &mut cx.budget),
                TimerKey::RecentTopics => {
                    self.router.recent_topics_mut().handle_timer(cx.now, &mut cx.timers)
                }
            }
        }
    }

    #[inline]
    pub(super) fn has_deferred_work(&self) -> bool {
        !self.deferred.is_empty() || self.due.searching_count() > 0
    }

    /// Each task gets a quarter of a whole budget, however little is left.
    pub(super) fn continue_deferred_work(&mut self) {
        const SHARE: isize = WORK_PER_CALL / 4;
        let tasks: [fn(&mut Self); 3] = [
            |shard| shard.deferred.continue_removing(&mut shard.cx),
            |shard| shard.deferred.continue_reviewing(&mut shard.queues, &mut shard.cx),
            |shard| shard.due.continue_searching(&mut shard.router, &mut shard.queues, &mut shard.cx),
        ];
        let mut left = self.cx.budget.left();
        for task in tasks {
            self.cx.budget = WorkBudget::new(SHARE);
            task(self);
            left -= SHARE - self.cx.budget.left();
        }
        self.cx.budget = WorkBudget::new(left.max(1));
    }

    #[inline]
    pub(super) fn handle_messages(&mut self) {
        while !self.cx.budget.is_exhausted()
            && let Some(message) = self.cx.outbox.take_incoming()
        {
            self.cx.budget.consume_step();
            self.handle_message(message);
        }
    }

    fn handle_message(&mut self, message: ShardMessage) {
        let Self { queues, cx, .. } = self;
        match message {
            ShardMessage::Deliveries(mut batch) => {
                let progress = batch.deliver(|message, recipient| {
                    queues.deliver(message, recipient, cx);
                    !cx.budget.is_exhausted()
                });
                match progress {
                    Progress::Done => cx.outbox.finish(&batch),
                    Progress::Unfinished => cx.outbox.put_back(batch),
                }
            }
            ShardMessage::Receipt { from, weight } => {
                cx.outbox.handle_receipt(from, weight);
                self.paused.resume_after_receipt(&mut queues.sessions, &mut cx.outbox);
            }
            ShardMessage::ToGroup(group, message) => queues.groups.handle_message(group, message, cx),
            ShardMessage::ToMember(member, shared) => queues.deliver_to_member(member, shared, cx),
            ShardMessage::ReadResponse(queue, response) => {
                if let ReadResponse::Retained { .. } = *response {
                    self.router.schedule_retained_timer(cx);
                }
                if let Some(session) = queues.sessions.get(queue) {
                    session.handle_response(*response, cx);
                } else if let Some(group) = queues.groups.get(queue) {
                    group.handle_response(*response, cx);
                }
            }
            ShardMessage::StartSpilling(queue) => {
                let spill = Spill::After(cx.new_message_id());
                match queues.sessions.get(queue) {
                    Some(session) => session.set_spill(spill, cx),
                    None => queues.groups.set_spill(queue, spill, cx),
                }
            }
            ShardMessage::Evict(session, reason) => {
                let session = queues.sessions.get(session).filter(|session| !session.is_persistent());
                if let Some(id) = session.and_then(|session| session.current_connection()).map(Connection::id)
                {
                    self.evict(id, *reason);
                }
            }
            ShardMessage::ResumeInput(id) => {
                if let Some(mut handler) = self.packet_handler(id, InputMode::Normal)
                    && let Err(reason) = handler.resume()
                {
                    self.close(id, reason);
                }
            }
            ShardMessage::ResumeSending(session) => {
                if let Some(session) = queues.sessions.get(session) {
                    session.handle_resume_sending(cx);
                }
            }
        }
    }
}
