//! A broker's limits.

use std::ops::Deref;

use weirmq_codec::{DecodeError, QoS};

use crate::types::{DisconnectReason, Envelope};

/// The limits that a broker holds its clients to. A number's highest value stands for no limit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub max_connections: u64,
    pub max_connections_per_address: u64,
    /// Sessions, whether connected or offline.
    pub max_sessions: u64,
    /// For each client.
    pub max_subscriptions: u64,
    pub max_qos: QoS,
    pub retain: bool,
    pub wildcards: bool,
    pub shared_subscriptions: bool,
    /// QoS 1 and 2 publishes that a client may have unacknowledged.
    pub receive_maximum: u16,
    pub receive_maximum_exceeded: ReceiveMaximumAction,
    /// Caps the window toward a client.
    pub max_in_flight: u16,
    /// Topic aliases in each direction of a connection.
    pub topic_alias_maximum: u16,
    /// The largest packet accepted, in bytes.
    pub max_packet_size: u32,
    /// In seconds.
    pub max_session_expiry: u32,
    /// QoS 1 and 2 messages waiting for one session or shared group.
    pub max_queued_messages: u64,
    /// The bytes of those messages. `None` is half of `max_storage`, or of the disk if that is less.
    pub max_queued_bytes: Option<u64>,
    pub queue_full: QueueFull,
    pub max_retained_messages: u64,
    /// In seconds.
    pub max_retained_age: u32,
    /// Bytes in the log.
    pub max_storage: u64,
    /// Publishes, by all clients together.
    pub messages_per_second: u64,
    pub client_messages_per_second: u64,
    /// MQTT bytes in both directions, in a calendar month.
    pub monthly_traffic: u64,
    pub max_connectors: u64,
    pub outside_rules: OutsideRules,
}

/// What happens to a subscription or a will that a client's access rules do not allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OutsideRules {
    Refuse,
    /// The client is not told. The rules still apply to each message.
    Accept,
}

/// What happens to a client that has more publishes unacknowledged than `receive_maximum`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ReceiveMaximumAction {
    Slow,
    Disconnect,
}

/// What happens to a message for a queue at `max_queued_messages` or `max_queued_bytes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum QueueFull {
    DropOldest,
    Reject,
}

const DAY: u32 = 24 * 60 * 60;

impl Plan {
    pub const UNLIMITED: Self = Self {
        max_connections: u64::MAX,
        max_connections_per_address: u64::MAX,
        max_sessions: u64::MAX,
        max_subscriptions: u64::MAX,
        max_qos: QoS::ExactlyOnce,
        retain: true,
        wildcards: true,
        shared_subscriptions: true,
        receive_maximum: 1024,
        receive_maximum_exceeded: ReceiveMaximumAction::Slow,
        max_in_flight: u16::MAX,
        topic_alias_maximum: 64,
        max_packet_size: 16 << 20,
        max_session_expiry: u32::MAX,
        max_queued_messages: u64::MAX,
        max_queued_bytes: None,
        queue_full: QueueFull::Reject,
        max_retained_messages: u64::MAX,
        max_retained_age: u32::MAX,
        max_storage: u64::MAX,
        messages_per_second: u64::MAX,
        client_messages_per_second: u64::MAX,
        monthly_traffic: u64::MAX,
        max_connectors: u64::MAX,
        outside_rules: OutsideRules::Refuse,
    };

    /// The free plan. It fits a large home: Zigbee2MQTT retains a device list of over 1 MB and
    /// thousands of discovery topics at each start, and Home Assistant subscribes to each device.
    pub const SERVERLESS: Self = Self {
        max_connections: 100,
        max_sessions: 200,
        max_subscriptions: 1000,
        receive_maximum: 128,
        topic_alias_maximum: 16,
        max_packet_size: 4 << 20,
        max_session_expiry: 7 * DAY,
        max_retained_messages: 10_000,
        max_storage: 100 << 20,
        messages_per_second: 1000,
        client_messages_per_second: 500,
        monthly_traffic: 10 << 30,
        max_connectors: 3,
        ..Self::UNLIMITED
    };

    /// For a broker that strangers share. Whatever they leave behind goes away by itself.
    pub const SANDBOX: Self = Self {
        max_connections: 5000,
        max_connections_per_address: 20,
        max_sessions: 20_000,
        max_subscriptions: 50,
        receive_maximum: 32,
        max_in_flight: 32,
        topic_alias_maximum: 8,
        max_packet_size: 256 << 10,
        max_session_expiry: 30 * 60,
        max_queued_messages: 1000,
        queue_full: QueueFull::DropOldest,
        max_retained_messages: 50_000,
        max_retained_age: 60 * 60,
        max_storage: 512 << 20,
        messages_per_second: 5000,
        client_messages_per_second: 50,
        max_connectors: 0,
        ..Self::UNLIMITED
    };

    pub const BUILT_IN: [(&str, Self); 3] =
        [("unlimited", Self::UNLIMITED), ("serverless", Self::SERVERLESS), ("sandbox", Self::SANDBOX)];

    /// Whether it has any limit that a publish must be checked against, besides its size.
    fn has_publish_limits(&self) -> bool {
        let amounts = [
            self.max_retained_messages,
            self.max_storage,
            self.messages_per_second,
            self.client_messages_per_second,
            self.monthly_traffic,
        ];
        amounts != [u64::MAX; 5]
            || self.max_qos < QoS::ExactlyOnce
            || !self.retain
            || self.reject_limit().is_some()
    }

    /// Refuses a QoS or a RETAIN flag that the plan does not offer.
    #[inline]
    pub(crate) fn check_features(&self, envelope: &Envelope) -> Result<(), DisconnectReason> {
        if envelope.qos > self.max_qos {
            Err(DisconnectReason::QosNotSupported(self.max_qos))
        } else if envelope.retain && !self.retain {
            Err(DisconnectReason::RetainNotSupported)
        } else {
            Ok(())
        }
    }

    /// Applies `max_packet_size` to a message that has not come in a PUBLISH.
    pub(crate) fn check_size(&self, bytes: usize) -> Result<(), DisconnectReason> {
        let bytes = u32::try_from(bytes).unwrap_or(u32::MAX);
        if bytes > self.max_packet_size {
            return Err(DecodeError::TooLarge { bytes, limit: self.max_packet_size }.into());
        }
        Ok(())
    }

    /// Whether a client that keeps to the CONNACK of `old` could break this plan's limits.
    fn announces_less_than(&self, old: &Self) -> bool {
        let announced = |plan: &Self| {
            [
                plan.receive_maximum.into(),
                plan.topic_alias_maximum.into(),
                plan.max_packet_size,
                plan.max_qos as u32,
                plan.retain.into(),
                plan.wildcards.into(),
                plan.shared_subscriptions.into(),
            ]
        };
        announced(self).into_iter().zip(announced(old)).any(|(new, old)| new < old)
    }

    /// The memory past which a broker takes no publish and reads no backlog, until its clients have taken
    /// some of what it holds. Retained messages alone, or a few large packets, never come to this.
    pub(crate) fn max_memory(&self) -> u64 {
        self.max_storage.saturating_mul(3).saturating_add(4 * u64::from(self.max_packet_size)).max(16 << 20)
    }

    /// The length at which a queue has its publishers refused, if there is one.
    #[inline]
    pub(crate) fn reject_limit(&self) -> Option<u64> {
        (self.queue_full == QueueFull::Reject && self.max_queued_messages != u64::MAX)
            .then_some(self.max_queued_messages)
    }

    /// The bytes that one queue may hold, on a disk with this capacity.
    #[inline]
    pub fn queue_share(&self, disk_capacity: u64) -> u64 {
        self.max_queued_bytes.unwrap_or(self.max_storage.min(disk_capacity) / 2)
    }

    /// The bytes that one persistent queue may hold. By default that shrinks with the storage left, so that
    /// several abandoned queues together still leave room for the others.
    #[inline]
    pub(crate) fn persistent_queue_limit(&self, disk_capacity: u64, storage_left: u64) -> u64 {
        let most = if self.max_queued_bytes.is_some() { u64::MAX } else { storage_left.saturating_mul(4) };
        self.queue_share(disk_capacity).min(most)
    }
}

/// A shard's own copy of the plan, which it can read without a lock.
pub(crate) struct ActivePlan {
    plan: Plan,
    is_strict: bool,
    connack_version: u16,
}

impl ActivePlan {
    pub fn new(plan: Plan) -> Self {
        Self { is_strict: plan.has_publish_limits(), plan, connack_version: 0 }
    }

    pub fn replace(&mut self, plan: Plan) {
        if plan.announces_less_than(&self.plan) {
            self.connack_version = self.connack_version.wrapping_add(1);
        }
        self.is_strict = plan.has_publish_limits();
        self.plan = plan;
    }

    /// Whether publishes must be checked against it. If not, they take a shorter path.
    #[inline]
    pub fn is_strict(&self) -> bool {
        self.is_strict
    }

    /// Changes whenever a new plan takes back something that CONNACK has announced.
    pub fn connack_version(&self) -> u16 {
        self.connack_version
    }
}

impl Deref for ActivePlan {
    type Target = Plan;

    #[inline]
    fn deref(&self) -> &Plan {
        &self.plan
    }
}
