//! All that waits to be sent to one client, and what goes next.

use std::sync::Arc;

use weirmq_codec::QoS;

use super::{InFlightWindow, Replays, Resends, WaitingShared};
use crate::context::Context;
use crate::mail::SharedTag;
use crate::observe::QueueLabel;
use crate::queue::Queue;
use crate::types::{ByQoS, Delivery, QueueHandle, Stage, Time};

/// The fields are in the order in which they are served.
pub(super) struct Backlog {
    pub resends: Resends,
    /// These come before the session's own messages, as another member could be taking them instead.
    pub shared: WaitingShared,
    pub replays: Replays,
    pub queue: Queue,
}

pub(super) enum Next {
    /// The first of the resends.
    Resend,
    Shared(SharedTag, Delivery),
    Retained(Delivery),
    Queued(Delivery),
    /// Some work was done that gave nothing to send. Ask again.
    Again,
    /// A retained message is being read, which later messages must not overtake.
    Wait,
}

impl Backlog {
    pub fn new(owner: QueueHandle, client_id: Arc<str>, prefetch: usize) -> Self {
        Self {
            resends: Resends::default(),
            shared: WaitingShared::default(),
            replays: Replays::default(),
            queue: Queue::new(owner, client_id, prefetch),
        }
    }

    /// The copies that wait. Resends count as in flight, and a replay makes each copy only as it is sent.
    pub fn len(&self) -> u64 {
        self.queue.len() + self.shared.len() as u64
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
            && self.shared.len() == 0
            && self.resends.first().is_none()
            && self.replays.is_empty()
            && !self.replays.is_reading()
    }

    #[inline]
    pub fn memory(&self) -> usize {
        size_of::<Self>()
            + self.resends.memory()
            + self.shared.memory()
            + self.replays.memory()
            + self.queue.memory()
    }

    /// Whether the next message that needs a place in the window may be at QoS 2.
    pub fn may_send_qos2_next(&self, in_flight: &InFlightWindow) -> bool {
        let resend = self.resends.first().and_then(|packet_id| in_flight.get(packet_id));
        resend.is_some_and(|entry| entry.stage() != Stage::AtLeastOnce)
            || [self.shared.next_qos(), self.replays.next_qos(), self.queue.next_qos()]
                .contains(&Some(QoS::ExactlyOnce))
    }

    pub fn deadline(&self) -> Time {
        self.queue.sweep_at().min(self.shared.return_at()).min(self.replays.retry_at())
    }

    /// Takes what is to be sent next. Without room in the window, that can only be at QoS 0.
    pub fn next(
        &mut self,
        window_has_room: bool,
        session: QueueLabel,
        is_persistent: bool,
        cx: &mut Context,
    ) -> Option<Next> {
        if window_has_room && self.resends.first().is_some() {
            return Some(Next::Resend);
        }
        if let Some((tag, delivery)) = self.shared.pop(window_has_room) {
            return Some(Next::Shared(tag, delivery));
        }
        let queue_front = window_has_room.then(|| self.queue.front());
        if let Some(next) = self.replays.next(queue_front, session, is_persistent, cx) {
            return Some(next);
        }
        self.queue.pop(ByQoS::new(true, window_has_room), cx).map(Next::Queued)
    }

    pub fn handle_offline(&mut self, cx: &mut Context) {
        self.resends.clear();
        self.queue.set_prefetch(0, cx);
        self.replays.handle_offline();
    }
}
