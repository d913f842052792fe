//! The events on `$events/client/`, which say that a client has come or gone.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use serde_json::json;
use weirmq_codec::{Properties, QoS};

use super::{DueKind, DueMessage, Shard};
use crate::types::{DisconnectReason, Envelope, MessageRef, QueueId};

impl Shard {
    /// `reason` is why its connection has ended, or `None` if that has begun.
    /// There is no event while nobody subscribes, and none for a connector.
    #[inline]
    pub(super) fn presence_event(
        &mut self,
        slot: u32,
        reason: Option<DisconnectReason>,
    ) -> Option<DueMessage> {
        let is_wanted = self.cx.broker.subscription_counts.has_any_to_events()
            && !self.queues.sessions[slot].is_connector();
        is_wanted.then(|| self.describe_presence(slot, reason))
    }

    #[cold]
    fn describe_presence(&mut self, slot: u32, reason: Option<DisconnectReason>) -> DueMessage {
        let session = &self.queues.sessions[slot];
        let unix_ms = self.cx.broker.partition().wall_clock.at(self.cx.now);
        let time = UNIX_EPOCH + Duration::from_millis(unix_ms);
        let mut event = json!({
            "client_id": &**session.client_id(),
            "username": self.cx.broker.policy.read().username(session.principal()),
            "address": session.peer(),
            "time": humantime::format_rfc3339_millis(time).to_string(),
        });
        if let Some(reason) = reason {
            event["reason"] = reason.name().into();
            event["detail"] = reason.to_string().into();
        }
        let topic = if reason.is_some() { "$events/client/disconnected" } else { "$events/client/connected" };
        let payload = event.to_string();
        self.cx.budget.consume(4096);
        let message = MessageRef {
            envelope: Envelope::new(QoS::AtLeastOnce, false),
            topic: topic.as_bytes(),
            properties: Properties::NONE,
            payload: payload.as_bytes(),
        };
        DueMessage {
            message: message.to_message(None),
            kind: DueKind::Event,
            client_id: Arc::clone(session.client_id()),
            publisher: QueueId::NONE,
        }
    }
}
