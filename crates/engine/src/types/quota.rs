//! The limits that refuse with 0x97.

/// A limit that has been reached. Its text names the configuration key, and is what the client reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
pub enum Quota {
    #[error("the broker has all the {0} connections that its plan allows (max_connections)")]
    Connections(u64),
    #[error("this address has all the {0} connections that the plan allows (max_connections_per_address)")]
    ConnectionsPerAddress(u64),
    #[error("the broker has all the {0} sessions that its plan allows (max_sessions)")]
    Sessions(u64),
    #[error("this client has all the {0} subscriptions that the plan allows (max_subscriptions)")]
    Subscriptions(u64),
    #[error("the broker's subscriptions take up all the {0} bytes that its plan allows (max_storage)")]
    SubscriptionBytes(u64),
    #[error("a subscriber has all the {0} waiting messages that the plan allows (max_queued_messages)")]
    Queue(u64),
    #[error(
        "a subscriber has all the {0} bytes of waiting messages that one queue may hold (max_queued_bytes)"
    )]
    QueueBytes(u64),
    #[error("the broker has all the {0} retained messages that its plan allows (max_retained_messages)")]
    Retained(u64),
    #[error("this would store more than the {0} bytes that the plan allows (max_storage)")]
    Storage(u64),
    #[error(
        "the broker's clients have left {0} bytes untaken in memory, which is all that it may hold (max_storage)"
    )]
    BrokerMemory(u64),
    #[error("the broker has used the {0} bytes that its plan allows this month (monthly_traffic)")]
    Traffic(u64),
    #[error(
        "the disk has no room for new persistent messages, sessions, subscriptions or wills (max_disk, the free space, or a cluster's storage in NATS)"
    )]
    Disk,
    #[error("the server has no memory for more just now (max_memory)")]
    Memory,
}
