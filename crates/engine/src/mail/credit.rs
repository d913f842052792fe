//! Flow control between a shared group and its members.

use std::ops::{Add, Sub};

use crate::types::{ByQoS, Message};

/// The most shared messages that a member holds at once: at QoS 0, and again at QoS 1 and 2.
pub(crate) const MAX_SHARED_MESSAGES: u16 = 1024;
/// A member gets no more of either kind while it holds this many bytes of them.
const MAX_SHARED_BYTES: i64 = 8 << 20;

/// An amount of messages, by count and by size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Credit {
    messages: i32,
    bytes: i64,
}

impl Credit {
    /// All that a member with this window may hold. QoS 0 takes no place in the window.
    pub fn limit(window: u16) -> ByQoS<Self> {
        ByQoS::from_fn(|qos| {
            let messages =
                if qos.needs_ack() { window.min(MAX_SHARED_MESSAGES) } else { MAX_SHARED_MESSAGES };
            Self { messages: messages.into(), bytes: MAX_SHARED_BYTES }
        })
    }

    pub fn for_message(message: &Message) -> Self {
        Self { messages: 1, bytes: message.size() as i64 }
    }

    pub fn bytes(self) -> usize {
        self.bytes.max(0) as usize
    }

    pub fn is_available(self) -> bool {
        self.messages > 0 && self.bytes > 0
    }

    pub fn min(self, other: Self) -> Self {
        Self { messages: self.messages.min(other.messages), bytes: self.bytes.min(other.bytes) }
    }
}

impl Add for Credit {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { messages: self.messages + other.messages, bytes: self.bytes + other.bytes }
    }
}

impl Sub for Credit {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { messages: self.messages - other.messages, bytes: self.bytes - other.bytes }
    }
}
