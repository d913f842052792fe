//! How many QoS 1 and 2 messages may be in flight to a client.
//!
//! An MQTT 5 client states its Receive Maximum. An older one cannot, so its window adapts. That starts at what
//! small devices and bridges can take, doubles with each round of prompt acknowledgements, and shrinks again once
//! messages wait at the client.

use weirmq_codec::Version;

use crate::policy::{Authorization, Plan};

/// Mosquitto's default, and so what clients and bridges are built to take.
pub const INITIAL_WINDOW: u16 = 20;
/// An acknowledgement is prompt if it takes at most twice the client's fastest, plus this.
const SLACK_MS: u32 = 50;
/// An acknowledgement that takes longer than this is never prompt.
const SLOWEST_PROMPT_MS: u32 = 400;

pub(crate) struct SendWindow {
    receive_maximum: u16,
    max_size: u16,
    size: u16,
    /// Only before MQTT 5.
    adaptation: Option<Adaptation>,
}

struct Adaptation {
    fastest_ms: u16,
    /// How much more the window may grow. Only one that has been full is too small.
    growth_left: u16,
}

impl SendWindow {
    pub(super) fn new(version: Version, receive_maximum: u16) -> Self {
        let adaptation =
            (version != Version::V5).then_some(Adaptation { fastest_ms: u16::MAX, growth_left: 0 });
        let size = if adaptation.is_some() { INITIAL_WINDOW } else { receive_maximum };
        Self { receive_maximum, max_size: receive_maximum, size, adaptation }
    }

    pub fn receive_maximum(&self) -> u16 {
        self.receive_maximum
    }

    /// The Receive Maximum, capped by `max_in_flight`.
    pub fn max_size(&self) -> u16 {
        self.max_size
    }

    /// The window as it is now. Only an adaptive one can be below its maximum.
    #[inline]
    pub fn size(&self) -> u16 {
        self.size
    }

    #[inline]
    pub fn is_adaptive(&self) -> bool {
        self.adaptation.is_some()
    }

    /// Applies the `max_in_flight` of the plan and of the credential.
    pub fn cap(&mut self, plan: &Plan, authorization: &Authorization) {
        self.max_size =
            self.receive_maximum.min(plan.max_in_flight).min(authorization.max_in_flight.unwrap_or(u16::MAX));
        let wanted = if self.is_adaptive() { self.size.max(INITIAL_WINDOW) } else { u16::MAX };
        self.size = wanted.min(self.max_size);
    }

    /// Adapts to an acknowledgement that took `took_ms`, after which `in_flight` messages remain.
    #[inline]
    pub fn handle_ack(&mut self, in_flight: u16, took_ms: u32) {
        let Some(Adaptation { fastest_ms, growth_left }) = &mut self.adaptation else { return };
        *fastest_ms = (*fastest_ms).min(u16::try_from(took_ms).unwrap_or(u16::MAX));
        if in_flight >= self.size - 1 {
            *growth_left = self.size;
        }
        let is_prompt = took_ms <= SLOWEST_PROMPT_MS.min(2 * u32::from(*fastest_ms) + SLACK_MS);
        if !is_prompt {
            self.size = (self.size - 1).max(INITIAL_WINDOW);
        } else if *growth_left > 0 {
            *growth_left -= 1;
            self.size = self.size.saturating_add(1);
        }
        self.size = self.size.min(self.max_size);
    }
}
