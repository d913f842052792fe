//! All that waits to be sent to one client, and what goes next.

use std::collections::VecDeque;
use std::sync::Arc;

use weirmq_codec::QoS;

use super::replay::Replays;
use crate::Time;
use crate::broker::{QueueHandle, QueueId};
use crate::context::{Context, QueueLabel};
use crate::queue::Queue;
use crate::session::in_flight::{InFlightWindow, Stage};
use crate::shared::SharedTag;
use crate::types::message::Delivery;

pub(super) struct Backlog {
    /// Packet ids of messages that were in flight when the last connection ended.
    pub resends: VecDeque<u16>,
    /// The store has been asked for the first of those.
    pub awaits_resends: bool,
    /// Jobs from shared groups. They take the next free place, as other members could be doing them.
    pub jobs: VecDeque<(SharedTag, Delivery)>,
    /// When the jobs go back to their groups, unless one is sent first.
    pub recall_at: Option<Time>,
    pub replays: Replays,
    pub queue: Queue,
}

pub(super) enum Next {
    /// The first of the resends.
    Resend,
    SharedMessage(SharedTag, Delivery),
    Queued(Delivery),
    Retained(Delivery),
    /// Some work was done that gave nothing to send. Ask again.
    Again,
}

impl Backlog {
    pub fn new(owner: QueueHandle, client_id: Arc<str>, appetite: usize) -> Self {
        let (resends, jobs, replays) = Default::default();
        Self {
            resends,
            awaits_resends: false,
            jobs,
            recall_at: None,
            replays,
            queue: Queue::new(owner, client_id, appetite),
        }
    }

    /// Copies that wait. Resends are counted in the window, and a replay's copies as it makes them.
    pub fn len(&self) -> u64 {
        self.queue.len() + self.jobs.len() as u64
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.jobs.is_empty() && self.resends.is_empty() && self.replays.is_empty()
    }

    #[inline]
    pub fn memory(&self) -> usize {
        let lists = self.resends.capacity() * size_of::<u16>()
            + self.jobs.capacity() * size_of::<(SharedTag, Delivery)>();
        size_of::<Self>() + lists + self.replays.memory() + self.queue.memory()
    }

    /// Whether what [`Self::next`] gives with room in the window may be at QoS 2.
    pub fn may_be_exactly_once(&self, window: &InFlightWindow) -> bool {
        let resend = self.resends.front().and_then(|&packet_id| window.get(packet_id));
        resend.is_some_and(|entry| entry.stage != Stage::AtLeastOnce)
            || self.jobs.front().is_some_and(|(_, job)| job.terms.qos == QoS::ExactlyOnce)
            || self.replays.next_qos() == Some(QoS::ExactlyOnce)
            || self.queue.next_qos() == Some(QoS::ExactlyOnce)
    }

    pub fn deadline(&self) -> Time {
        self.queue.sweep_at().min(self.recall_at.unwrap_or(Time::NEVER))
    }

    /// Takes what is to be sent next. Without `room` in the window, that can only be QoS 0.
    pub fn next(
        &mut self,
        room: bool,
        holder: QueueLabel,
        reader: Option<QueueId>,
        cx: &mut Context,
    ) -> Option<Next> {
        if room && !self.resends.is_empty() {
            return Some(Next::Resend);
        }
        if let Some((tag, job)) = self.jobs.pop_front_if(|(_, job)| room || !job.terms.qos.is_acknowledged())
        {
            self.recall_at = None;
            return Some(Next::SharedMessage(tag, job));
        }
        if let Some(next) = self.replays.next(room.then(|| self.queue.front()), holder, reader, cx) {
            return Some(next);
        }
        let plain = self.queue.pop_plain(!room, cx);
        plain.or_else(|| room.then(|| self.queue.pop_reliable(cx)).flatten()).map(Next::Queued)
    }

    pub fn handle_offline(&mut self, cx: &mut Context) {
        self.resends = VecDeque::new();
        self.queue.set_appetite(0, cx);
        self.replays.note_loss();
    }
}
