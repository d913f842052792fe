//! One client's network connection: its CONNECT, what it can take, and the bytes on their way in and out.

mod aliases;
mod authentication;
mod awaiting_sync;
mod capabilities;
mod connect;
mod filter_request;
mod input;
mod send_window;
mod writer;

use std::sync::Arc;
use std::time::Duration;

use weirmq_codec::{Frame, Packet, Property, Publish, Version};

use self::aliases::{AliasUse, InboundAliases, OutboundAliases};
use self::authentication::Authentication;
use self::awaiting_sync::AwaitingSync;
pub use self::capabilities::ClientCapabilities;
pub(crate) use self::connect::Will;
pub use self::connect::{ConnectRequest, MAX_CONNECT_BYTES};
pub(crate) use self::filter_request::FilterRequest;
pub(crate) use self::input::{Input, InputState, READ_AHEAD_BYTES};
pub use self::send_window::INITIAL_WINDOW;
pub(crate) use self::send_window::SendWindow;
pub(crate) use self::writer::{PacketWriter, PublishAck, SendOptions};
use crate::context::Context;
use crate::mail::{Outbox, ShardMessage};
use crate::observe::{Accounting, TraceKind};
use crate::policy::Throttle;
use crate::types::{ConnectionId, DisconnectReason, QueueHandle, Time};

/// A connection from its CONNACK on. It belongs to a session.
pub(crate) struct Connection {
    pub input: Input,
    pub writer: PacketWriter,
    pub window: SendWindow,
    pub authentication: Authentication,
    negotiated: Negotiated,
    /// Only on a plan that limits publishing.
    throttle: Option<Box<Throttle>>,
    /// When it is next sent the `$SYS` topics.
    system_topics_at: Time,
    qos0_burst: Qos0Burst,
    /// It is among the broker's counted connections. A connection that takes over inherits that place.
    is_counted: bool,
    /// A `ShardMessage::Evict` is on its way.
    is_evicted: bool,
}

/// What CONNECT and CONNACK have settled.
pub(crate) struct Negotiated {
    pub connected_at: Time,
    pub clean_start: bool,
    pub session_present: bool,
    pub is_bridge: bool,
    /// In seconds.
    pub keep_alive: u16,
    /// The plan's [`crate::policy::ActivePlan::connack_version`] at that time.
    pub connack_version: u16,
}

/// Counts the QoS 0 messages that are sent within one second.
#[derive(Default)]
struct Qos0Burst {
    /// When that second began, in units of 64 ms, wrapping.
    started: u16,
    count: u16,
}

impl Connection {
    /// `throttle` is that of a connection that this one takes over from, so that reconnecting resets no rate.
    pub fn new(
        id: ConnectionId,
        client_id: Arc<str>,
        request: &ConnectRequest,
        session_present: bool,
        mut throttle: Option<Box<Throttle>>,
        cx: &Context,
    ) -> Self {
        if let Some(throttle) = &mut throttle {
            throttle.take_not_before();
        }
        let alias_limit = request.topic_alias_maximum.min(cx.plan.topic_alias_maximum);
        Self {
            input: Input::new(cx.now),
            writer: PacketWriter::new(id, client_id, request.capabilities, alias_limit),
            window: SendWindow::new(request.capabilities.version, request.receive_maximum),
            authentication: Authentication::new(request, cx.now),
            negotiated: Negotiated {
                connected_at: cx.now,
                clean_start: request.clean_start,
                session_present,
                is_bridge: request.is_bridge,
                keep_alive: request.keep_alive,
                connack_version: cx.plan.connack_version(),
            },
            throttle,
            system_topics_at: Time::NEVER,
            qos0_burst: Qos0Burst::default(),
            is_counted: true,
            is_evicted: false,
        }
    }

    #[inline]
    pub fn id(&self) -> ConnectionId {
        self.writer.connection_id()
    }

    #[inline]
    pub fn version(&self) -> Version {
        self.writer.capabilities().version
    }

    pub fn negotiated(&self) -> &Negotiated {
        &self.negotiated
    }

    /// The heap memory that it holds.
    #[inline]
    pub fn memory(&self) -> usize {
        self.input.memory() + self.writer.memory() + self.authentication.memory()
    }

    /// When the keep alive ends this connection, if nothing more is received.
    pub fn keep_alive_deadline(&self) -> Time {
        match self.negotiated.keep_alive {
            0 => Time::NEVER,
            seconds => self.input.last_received() + Duration::from_millis(u64::from(seconds) * 1500),
        }
    }

    pub fn throttle(&mut self) -> &mut Throttle {
        self.throttle.get_or_insert_default()
    }

    pub fn has_throttle(&self) -> bool {
        self.throttle.is_some()
    }

    pub fn take_throttle(&mut self) -> Option<Box<Throttle>> {
        self.throttle.take()
    }

    /// When a publish that waits for a rate limit may go.
    pub fn publish_turn(&self) -> Time {
        self.throttle.as_ref().and_then(|throttle| throttle.not_before()).unwrap_or(Time::NEVER)
    }

    pub fn system_topics_at(&self) -> Time {
        self.system_topics_at
    }

    pub fn set_system_topics_at(&mut self, time: Time) {
        self.system_topics_at = time;
    }

    /// Counts a QoS 0 message, and returns how many have been sent in the present second.
    pub fn count_qos0(&mut self, now: Time) -> u16 {
        let now = (now.0 / 64) as u16;
        let burst = &mut self.qos0_burst;
        // A second starts with its first message. With fixed seconds, a burst could fall into two.
        if now.wrapping_sub(burst.started) >= 16 {
            *burst = Qos0Burst { started: now, count: 0 };
        }
        burst.count = burst.count.saturating_add(1);
        burst.count
    }

    pub fn is_counted(&self) -> bool {
        self.is_counted
    }

    pub fn stop_counting(&mut self) {
        self.is_counted = false;
    }

    /// Has the shard disconnect it once the present work is done.
    pub fn evict_later(&mut self, session: QueueHandle, reason: DisconnectReason, outbox: &mut Outbox) {
        if !self.is_evicted {
            self.is_evicted = true;
            outbox.send_to_self(ShardMessage::Evict(session, Box::new(reason)));
        }
    }

    /// Shows a packet from the client to any watchers. One that cannot be decoded shows as the reason for closing.
    #[cold]
    pub fn trace_input(&self, frame: Frame, accounting: &mut Accounting) {
        let Some(tracer) = accounting.tracer() else { return };
        let Ok(mut packet) = Packet::decode(frame, self.version()) else { return };
        if let Packet::Publish(publish @ Publish { topic: [], .. }) = &mut packet {
            let alias = publish.properties.number(Property::TopicAlias);
            publish.topic = alias.and_then(|alias| self.input.topic_of_alias(alias)).unwrap_or_default();
        }
        tracer.packet(TraceKind::In, self.writer.client_id(), &packet);
    }
}
