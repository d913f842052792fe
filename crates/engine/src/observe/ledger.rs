//! What became of every copy of every message.

/// Counts copies: one for each matching session or shared group, retained replays included.
///
/// Summed over a broker's shards at rest, `routed` is `delivered` plus `pending` plus the drops.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ledger {
    pub routed: u64,
    /// Acknowledged, or written for QoS 0.
    pub delivered: u64,
    /// Counted from the queues and windows themselves, when the ledger is read.
    pub pending: u64,
    pub drops: Drops,
}

/// Copies that were dropped, by reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Drops([u64; DropReason::ALL.len()]);

impl Drops {
    pub fn total(&self) -> u64 {
        self.0.iter().sum()
    }

    /// Each reason's name, with its count.
    pub fn get(&self, reason: DropReason) -> u64 {
        self.0[reason as usize]
    }

    pub fn by_name(self) -> impl Iterator<Item = (&'static str, u64)> {
        DropReason::ALL.map(DropReason::name).into_iter().zip(self.0)
    }

    pub(crate) fn add(&mut self, reason: DropReason, copies: u64) {
        self.0[reason as usize] += copies;
    }
}

impl Ledger {
    pub fn dropped(&self, reason: DropReason) -> u64 {
        self.drops.0[reason as usize]
    }

    pub fn is_balanced(&self) -> bool {
        self.routed == self.delivered + self.pending + self.drops.total()
    }
}

impl std::iter::Sum for Ledger {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            routed: sum.routed + part.routed,
            delivered: sum.delivered + part.delivered,
            pending: sum.pending + part.pending,
            drops: Drops(std::array::from_fn(|reason| sum.drops.0[reason] + part.drops.0[reason])),
        })
    }
}

/// Why a copy was not delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DropReason {
    /// Its Message Expiry Interval passed while it waited.
    Expired,
    /// It was the oldest in a queue at `max_queued_messages`, or a will that a quota kept out.
    QueueFull,
    /// QoS 0, and too many bytes were already waiting for the subscriber.
    SlowConsumer,
    /// QoS 0, and the subscriber was not connected.
    Offline,
    /// Over the subscriber's Maximum Packet Size.
    TooLarge,
    /// The subscriber published it and asked for No Local.
    NoLocal,
    /// The access rules of the subscriber's credential deny its topic.
    NotAuthorized,
    /// The subscriber acknowledged it with an error code.
    Refused,
    /// An operator emptied the queue.
    Purged,
    /// The session or shared group ended first.
    SessionEnded,
}

impl DropReason {
    pub const ALL: [Self; 10] = [
        Self::Expired,
        Self::QueueFull,
        Self::SlowConsumer,
        Self::Offline,
        Self::TooLarge,
        Self::NoLocal,
        Self::NotAuthorized,
        Self::Refused,
        Self::Purged,
        Self::SessionEnded,
    ];

    /// Its name in the API, in metrics and in traces.
    pub fn name(self) -> &'static str {
        match self {
            Self::Expired => "expired",
            Self::QueueFull => "queue_full",
            Self::SlowConsumer => "slow_consumer",
            Self::Offline => "offline",
            Self::TooLarge => "too_large",
            Self::NoLocal => "no_local",
            Self::NotAuthorized => "not_authorized",
            Self::Refused => "refused",
            Self::Purged => "purged",
            Self::SessionEnded => "session_ended",
        }
    }

    /// The same in words, for a history or a trace.
    pub fn description(self) -> &'static str {
        match self {
            Self::Expired => "the message expired while it waited",
            Self::QueueFull => "the queue was full",
            Self::SlowConsumer => "QoS 0, and the subscriber was not reading",
            Self::Offline => "QoS 0, and the subscriber was offline",
            Self::TooLarge => "over the subscriber's Maximum Packet Size",
            Self::NoLocal => "the subscriber's own, with No Local",
            Self::NotAuthorized => "the subscriber's access rules deny the topic",
            Self::Refused => "the subscriber answered with an error code",
            Self::Purged => "purged by an operator",
            Self::SessionEnded => "the session ended while it waited",
        }
    }
}
