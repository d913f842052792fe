//! Work that does not come straight from a client: letters and alarms.

use super::Shard;
use crate::DropReason;

use crate::broker::QueueHandle;
use crate::context::FUEL;
use crate::shared::GroupMessage;

use crate::mail::ShardMessage;
use crate::types::time::TimerKey;

/// An alarm costs about as much as moving this many bytes.
const ALARM_BYTES: usize = 1024;

impl Shard {
    #[inline]
    pub(super) fn read_letters(&mut self) {
        while self.cx.has_fuel()
            && let Some(letter) = self.cx.post.inbox().pop_front()
        {
            self.cx.spend(0);
            self.read_letter(letter);
        }
    }

    fn read_letter(&mut self, letter: ShardMessage) {
        let (queues, cx) = (&mut self.queues, &mut self.cx);
        match letter {
            ShardMessage::Deliveries(mut batch) => {
                let finished = batch.deliver(|draft, recipient| {
                    queues.deliver(draft, recipient, cx);
                    cx.has_fuel()
                });
                if finished {
                    cx.post.finish(&batch);
                } else {
                    cx.post.inbox().push_front(ShardMessage::Deliveries(batch));
                }
            }
            ShardMessage::Receipt { from, weight } => {
                cx.post.handle_receipt(from, weight);
                self.resume_publishers();
            }
            ShardMessage::ToGroup(address, letter) => self.read_group_letter(address, letter),
            ShardMessage::SharedMessage(member, job) => match queues.session(member.slot, member.id) {
                Some(session) => session.handle_job(job, cx),
                None => cx.post.send_to_group(job.tag.group, GroupMessage::Return(job)),
            },
            ShardMessage::ReadResponse(to, reply) if to.is_group => {
                if let Some(group) = queues.group(to) {
                    group.handle_reply(*reply, cx);
                }
            }
            ShardMessage::ReadResponse(to, reply) => {
                if let Some(session) = queues.session(to.slot, to.id) {
                    session.handle_reply(*reply, cx);
                }
            }
            ShardMessage::Spill(queue) => self.set_spilling(queue, true),
            ShardMessage::Evict(member, cause) => {
                let session =
                    queues.session(member.slot, member.id).filter(|session| !session.is_persistent());
                if let Some(link) = session.and_then(|session| session.link.as_ref()).map(|link| link.id) {
                    self.evict(link, *cause);
                }
            }
            ShardMessage::Consume(link) => self.consume_stored(link),
            ShardMessage::Pump(slot, id) => {
                if let Some(session) = queues.session(slot, id) {
                    session.handle_pump_letter(cx);
                }
            }
        }
    }

    fn read_group_letter(&mut self, address: QueueHandle, letter: GroupMessage) {
        match (self.queues.group(address), letter) {
            (Some(_), GroupMessage::Dissolve { is_in_log }) => {
                self.queues.groups.remove(address.slot as usize).dissolve(&mut self.cx);
                if is_in_log {
                    self.cx.journal.end(address.id);
                }
            }
            (Some(group), letter) => group.handle_letter(letter, &mut self.cx),
            (None, GroupMessage::Return(_)) => self.cx.ledger.drops.add(DropReason::SessionEnded, 1),
            (None, _) => {}
        }
    }

    /// Uses at most half the fuel, so that a flood of deadlines leaves some for the letters.
    pub(super) fn ring_alarms(&mut self) {
        while self.cx.fuel > FUEL / 2
            && let Some(owner) = self.cx.timers.ringing(self.cx.now)
        {
            self.cx.spend(ALARM_BYTES);
            match owner {
                TimerKey::Session(slot) => self.handle_session_alarm(slot),
                TimerKey::Group(slot) => {
                    let group = &mut self.queues.groups[slot as usize];
                    group.handle_alarm(&mut self.cx);
                    if let (true, address) = (group.can_stop_spilling(), group.address) {
                        self.set_spilling(address, false);
                    }
                }
                TimerKey::Orphan(slot) => self.publish_orphan(slot),
                TimerKey::Retained => self.expire_retained(),
                TimerKey::Archive => self.archive.handle_alarm(&mut self.cx),
                TimerKey::RecentTopics => {
                    self.cx.timers.cancel(&mut self.recent_alarm, owner);
                    self.cx.timers.schedule_by(
                        &mut self.recent_alarm,
                        owner,
                        self.recent.expire(self.cx.now),
                    );
                }
            }
        }
    }

    fn expire_retained(&mut self) {
        let now = self.cx.now;
        self.delete_retained_at(|retained| retained.expired(now));
        let cx = &mut self.cx;
        cx.timers.cancel(&mut self.retained_alarm, TimerKey::Retained);
        cx.timers.schedule_by(
            &mut self.retained_alarm,
            TimerKey::Retained,
            cx.broker.retained.read().next_expired(),
        );
    }
}
