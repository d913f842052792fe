//! *Spilling*: a queue that is not persistent uses the log for a backlog that has outgrown its memory.

use std::time::Duration;

use crate::context::Context;
use crate::mail::{Outbox, ShardMessage};
use crate::types::{MessageId, QueueHandle, TimerHandle, TimerKey};

/// How long after a logged message a queue checks whether it can do without the log again.
const RECHECK_AFTER: Duration = Duration::from_secs(1);

/// Whether a queue may leave new messages in the log. Publishers always log for a persistent queue, and
/// for any other once it has asked them to.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Spill {
    Off,
    /// A [`ShardMessage::StartSpilling`] is on its way.
    Requested,
    /// Only for ids above this one. A message that was logged while the queue spilled earlier may be followed
    /// by one that was not, and that would overtake it if it went to the tail.
    After(MessageId),
}

impl Spill {
    pub const ALWAYS: Self = Self::After(MessageId::NONE);

    pub(super) fn allows(self, id: MessageId) -> bool {
        matches!(self, Self::After(last) if id > last)
    }

    pub(super) fn request(&mut self, queue: QueueHandle, outbox: &mut Outbox) {
        if *self == Self::Off {
            *self = Self::Requested;
            outbox.send_to_self(ShardMessage::StartSpilling(queue));
        }
    }

    /// For a logged message that reaches a queue which is not persistent. The queue's timer then checks whether
    /// publishers still need to log for it.
    pub fn schedule_recheck(&mut self, queue: QueueHandle, timer: &mut TimerHandle, cx: &mut Context) {
        self.request(queue, &mut cx.outbox);
        let key = if queue.is_group { TimerKey::Group(queue.slot) } else { TimerKey::Session(queue.slot) };
        cx.timers.schedule_by(timer, key, cx.now + RECHECK_AFTER);
    }
}
