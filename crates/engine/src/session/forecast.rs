//! What [`Session::deliver`] would do with a message.

use weirmq_codec::Version;

use super::Session;
use crate::context::Context;
use crate::observe::{DropReason, Forecast, TrialMessage, WaitReason};

impl Session {
    pub fn forecast(&self, message: TrialMessage, cx: &Context) -> Forecast {
        if self.connection.is_none() && !message.qos.needs_ack() {
            return Forecast::Dropped(DropReason::Offline);
        }
        if let Some(reason) = self.would_drop(message) {
            return Forecast::Dropped(reason);
        }
        let Some(wait) = self.wait_reason(message) else { return Forecast::Sent };
        let at_limit = self.queue().and_then(|queue| queue.forecast(message, self.is_persistent(), cx));
        at_limit.unwrap_or(Forecast::Queued(wait))
    }

    /// Why it would drop the message when its turn came.
    pub fn would_drop(&self, message: TrialMessage) -> Option<DropReason> {
        if self.access().is_some_and(|access| !access.may_receive(message.topic.as_bytes())) {
            return Some(DropReason::NotAuthorized);
        }
        let connection = self.connection.as_ref()?;
        let limit = connection.writer.capabilities().max_packet_size as usize;
        let size = publish_size(message, message.payload_bytes?, connection.version());
        (size > limit).then_some(DropReason::TooLarge)
    }

    /// `None` if the message would be sent at once.
    pub fn wait_reason(&self, message: TrialMessage) -> Option<WaitReason> {
        match &self.connection {
            None => Some(WaitReason::Offline),
            Some(connection) if connection.writer.is_congested() => Some(WaitReason::Congested),
            Some(_) if !self.can_send(message.qos) => Some(WaitReason::WindowFull),
            Some(_) if message.qos.needs_ack() && self.queued() > 0 => Some(WaitReason::Backlog),
            Some(_) => None,
        }
    }
}

/// Of a PUBLISH without properties.
fn publish_size(message: TrialMessage, payload_bytes: usize, version: Version) -> usize {
    let packet_id = if message.qos.needs_ack() { 2 } else { 0 };
    let property_length = usize::from(version == Version::V5);
    let remaining = 2 + message.topic.len() + packet_id + property_length + payload_bytes;
    let length_bytes = remaining.ilog2() as usize / 7 + 1;
    1 + length_bytes + remaining
}
