//! What would become of a message that is not published.

use weirmq_codec::QoS;

use super::DropReason;

/// A message to make a [`Forecast`] for.
#[derive(Clone, Copy)]
pub struct TrialMessage<'a> {
    pub topic: &'a str,
    /// After the subscription has lowered it.
    pub qos: QoS,
    /// `None` stands for a message like those that wait in the queue.
    pub payload_bytes: Option<usize>,
}

/// What would become of one copy, in a session or a shared group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Forecast {
    Sent,
    Queued(WaitReason),
    /// It is queued, and the oldest message of the full queue is dropped.
    ReplacesOldest,
    /// It takes a queue that is not persistent past its limit, so the subscribers are disconnected.
    Overflows,
    Dropped(DropReason),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitReason {
    Offline,
    /// The subscriber is not reading its socket.
    Congested,
    WindowFull,
    /// Earlier messages are sent first.
    Backlog,
}
