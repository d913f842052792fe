//! The sessions that a broker keeps for its connectors.

use weirmq_codec::QoS;

/// What a connector's session subscribes to. The shards make and change the session to match.
#[derive(Clone, Debug, PartialEq)]
pub struct ConnectorSession {
    /// It begins with [`crate::CONNECTOR_PREFIX`].
    pub client_id: String,
    /// Valid filters that are not shared, each with QoS 0 or 1.
    pub filters: Vec<(String, QoS)>,
    pub queued_qos0: QueuedQos0,
    /// A new filter gets the retained messages, once.
    pub gets_retained: bool,
}

/// Which of the copies that a connector would get at QoS 0 are queued like those at QoS 1, if there is room.
/// **The numbers are part of a stored format,** as the identifier of each of its subscriptions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum QueuedQos0 {
    None = 1,
    /// Those that set or delete a retained message.
    Retained = 2,
    All = 3,
}

impl QueuedQos0 {
    pub(crate) fn from_subscription_id(id: u32) -> Self {
        [Self::Retained, Self::All].into_iter().find(|kind| *kind as u32 == id).unwrap_or(Self::None)
    }

    pub fn includes(self, retain: bool) -> bool {
        self == Self::All || (self == Self::Retained && retain)
    }
}
