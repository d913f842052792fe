//! A broker's limits.

/// The limits that a broker holds its clients to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// QoS 1 and 2 publishes that a client may have unacknowledged.
    pub receive_maximum: u16,
    /// Topic aliases in each direction of a connection.
    pub topic_alias_maximum: u16,
    /// The largest packet accepted, in bytes.
    pub max_packet_size: u32,
    /// QoS 1 and 2 messages waiting for one session or shared group. Past it the oldest is dropped.
    pub max_queued_messages: u64,
}

impl Plan {
    pub const UNLIMITED: Self = Self {
        receive_maximum: 1024,
        topic_alias_maximum: 64,
        max_packet_size: 16 << 20,
        max_queued_messages: 10_000_000,
    };
}
