//! The part of a queue that is only in the log.

use std::time::Duration;

use crate::Time;
use crate::broker::QueueHandle;
use crate::context::Context;
use crate::journal::storage::STORED_OVERHEAD_BYTES;
use crate::journal::{Fetched, IdRanges, MessageId};
use crate::mail::ShardMessage;
use crate::types::message::{Envelope, MessageRef};
use crate::types::time::{TimerHandle, TimerKey};

/// How long after a logged message a queue looks whether it can do without the log again.
const SPILL_REVIEW: Duration = Duration::from_secs(1);

/// The store has the copies; this only knows which of the queue's they are, and how many.
pub(super) struct Tail {
    pub spans: IdRanges,
    pub len: u64,
    /// About what they come to. The sizes of those that the store deletes are not known here.
    pub bytes: u64,
    /// None of them expires before this.
    pub next_expiry: Time,
    /// The same, of those added since the last request.
    pub newest_expiry: Time,
    pub is_requested: bool,
    /// This many of the oldest have been purged, and have yet to be deleted.
    pub doomed: u64,
}

impl Default for Tail {
    fn default() -> Self {
        Self {
            spans: IdRanges::default(),
            len: 0,
            bytes: 0,
            next_expiry: Time::NEVER,
            newest_expiry: Time::NEVER,
            is_requested: false,
            doomed: 0,
        }
    }
}

impl Tail {
    pub fn add(&mut self, message: &MessageRef, cx: &Context) {
        let Envelope { id, expires, .. } = message.envelope;
        self.bytes += message.size() as u64 + STORED_OVERHEAD_BYTES;
        self.spans.include(id, cx.broker.host.recovered());
        self.len += 1;
        self.next_expiry = self.next_expiry.min(expires);
        self.newest_expiry = self.newest_expiry.min(expires);
    }

    /// Takes off the copies that have been read back, and some that have been deleted.
    pub fn remove(&mut self, fetched: &[Fetched], deleted: u64, cx: &Context) {
        self.bytes -= self.bytes / self.len.max(1) * deleted;
        self.len -= deleted + fetched.len() as u64;
        for Fetched { message, .. } in fetched {
            self.bytes = self.bytes.saturating_sub(message.size() as u64 + STORED_OVERHEAD_BYTES);
            self.spans.pass(message.envelope.id, cx.broker.host.recovered());
        }
    }
}

/// Whether a queue may leave new messages in the log. Publishers log for a lasting queue always, and
/// for any other once it has outgrown its memory and asked them to.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Spill {
    Off,
    /// A letter to turn it on is on its way.
    Asked,
    /// Only for ids above this one. A message logged during an earlier spell may be followed by
    /// one that was not, which would overtake it if it went to the tail.
    After(MessageId),
}

impl Spill {
    pub const ALWAYS: Self = Self::After(MessageId::NONE);

    pub fn allows(self, id: MessageId) -> bool {
        matches!(self, Self::After(last) if id > last)
    }

    pub fn ask(&mut self, queue: QueueHandle, cx: &mut Context) {
        if *self == Self::Off {
            *self = Self::Asked;
            cx.post.send_to_self(ShardMessage::Spill(queue));
        }
    }

    /// Notes that publishers are logging for a queue that may not need it.
    pub fn review_soon(&mut self, queue: QueueHandle, alarm: &mut TimerHandle, cx: &mut Context) {
        self.ask(queue, cx);
        let owner = if queue.is_group { TimerKey::Group(queue.slot) } else { TimerKey::Session(queue.slot) };
        cx.timers.schedule_by(alarm, owner, cx.now + SPILL_REVIEW);
    }
}
