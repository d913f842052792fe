//! A session's connection: what the client can take, and the bytes on their way in and out.

pub(crate) mod aliases;
pub(crate) mod awaiting_sync;
pub(crate) mod capabilities;
pub(crate) mod connect;
pub(crate) mod send_window;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use weirmq_codec::{
    Ack, Frame, Packet, PacketType, Properties, Property, Publish, PublishHead, ReasonCode, Status, Version,
};

use crate::Sendable;
use crate::connection::aliases::{AliasUse, Aliases};
use crate::connection::awaiting_sync::AwaitingSync;
use crate::connection::send_window::{AdaptiveWindow, INITIAL_WINDOW};
use crate::context::{Context, Event};
use crate::journal::Waiter;
use crate::policy::rate::Throttle;
use crate::shard::Filtering;
use crate::types::message::{DeliveryOptions, MessageCow};
use crate::{
    ClientCapabilities, ConnectRequest, ConnectionId, DisconnectReason, Output, Permissions, Refusal, Time,
    TopicSearch, TraceKind,
};

/// From this size a message's bytes are shared between outputs. Below it, copying is cheaper.
pub(crate) const SHARE_FROM_BYTES: usize = 8 << 10;
/// This much output is written without waiting for the end of the round.
const FLUSH_AT_BYTES: usize = 64 << 10;
/// With this much unwritten, messages wait in the session, where they share memory and can expire.
const CONGESTED_AT_BYTES: usize = 256 << 10;
/// Answers that a client may leave unread, beyond what the socket holds: a million acknowledgements.
const UNREAD_ANSWER_BYTES: usize = 4 << 20;

/// The caller's name for a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token(pub u32);

pub(crate) struct Connection {
    pub id: ConnectionId,
    pub client_id: Arc<str>,
    pub connected_at: Time,
    pub clean_start: bool,
    pub session_present: bool,
    /// PUBACKs that the client cannot have seen yet.
    pub unanswered: u32,
    /// For a small window: when a second began, in the low bits of a count of 64 ms, and the QoS 0 messages sent in it.
    pub plain_burst: (u16, u16),
    /// When it is next sent the `$SYS` topics.
    pub system_at: Time,
    /// The packet at the start of `input` has been seen before, and has had to wait.
    pub is_retrying: bool,
    pub dialect: ClientCapabilities,
    pub bridge: bool,
    pub receive_maximum: u16,
    /// The same, capped by `max_in_flight`.
    pub max_window: u16,
    /// The window as it is now. Only before MQTT 5 can it be below that.
    pub window: u16,
    /// Only before MQTT 5.
    pub adaptive: Option<AdaptiveWindow>,
    /// The store's sizes take in all that it had published when it last had to wait for them.
    pub has_current_sizes: bool,
    /// A letter to disconnect it is on its way.
    pub is_evicted: bool,
    /// For the PUBLISH at the start of `input`.
    pub search: TopicSearch,
    /// The [`Context::announcement`] that its CONNACK made.
    pub announcement: u16,
    /// It is counted among the broker's connections.
    pub has_seat: bool,
    pub throttle: Option<Box<Throttle>>,
    /// A SUBSCRIBE or UNSUBSCRIBE that was too long for one call.
    pub filtering: Option<Box<Filtering>>,
    pub keep_alive: u16,
    pub last_heard: Time,
    pub intake: Intake,
    /// Received and not yet acted on.
    pub input: BytesMut,
    /// Nothing will follow `input`.
    pub input_ended: bool,
    pub output: Output,
    /// Listed in [`Context::dirty`].
    pub is_dirty: bool,
    /// Bytes of answers added to a congested output and not yet written.
    unread_answers: u32,
    outbound_alias_limit: u16,
    aliases: Option<Box<Aliases>>,
    holds: Option<Box<AwaitingSync>>,
}

/// What is happening to a connection's input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Intake {
    /// Acted on as it arrives. At most part of a packet is stored.
    Open,
    /// Stored behind the shard's other work, with a letter to come back to it.
    Queued,
    /// Stored, from a PUBLISH that must wait. This many bytes have been searched for packets that
    /// may pass it.
    Paused(u32),
}

/// The server's step in an exchange that the client began.
#[derive(Clone, Copy)]
pub(crate) struct Answer<'a> {
    pub kind: PacketType,
    pub packet_id: u16,
    pub outcome: Result<ReasonCode, &'a Refusal>,
    /// It may not leave until all that has been logged so far is durable.
    pub awaits_log: bool,
}

/// How a PUBLISH is sent, besides its terms.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sending {
    pub packet_id: u16,
    pub dup: bool,
    /// A replay sends each topic once, so an alias would be wasted on it.
    pub one_off: bool,
}

impl Connection {
    pub fn new(
        id: ConnectionId,
        client_id: Arc<str>,
        hello: &ConnectRequest,
        session_present: bool,
        cx: &Context,
    ) -> Self {
        let is_legacy = hello.dialect.version != Version::V5;
        Self {
            id,
            client_id,
            connected_at: cx.now,
            clean_start: hello.clean_start,
            session_present,
            unanswered: 0,
            plain_burst: (0, 0),
            system_at: Time::NEVER,
            is_retrying: false,
            dialect: hello.dialect,
            bridge: hello.bridge,
            receive_maximum: hello.receive_maximum,
            max_window: hello.receive_maximum,
            window: if is_legacy { INITIAL_WINDOW } else { hello.receive_maximum },
            adaptive: is_legacy.then(AdaptiveWindow::default),
            has_current_sizes: false,
            is_evicted: false,
            search: TopicSearch::default(),
            announcement: cx.announcement,
            has_seat: true,
            throttle: None,
            filtering: None,
            keep_alive: hello.keep_alive,
            last_heard: cx.now,
            intake: Intake::Open,
            input: BytesMut::new(),
            input_ended: false,
            output: Output::default(),
            is_dirty: false,
            unread_answers: 0,
            outbound_alias_limit: hello.topic_alias_maximum.min(cx.plan.topic_alias_maximum),
            aliases: None,
            holds: None,
        }
    }

    pub fn cap_window(&mut self, pass: &Permissions, cx: &Context) {
        self.max_window =
            self.receive_maximum.min(cx.plan.max_in_flight).min(pass.max_in_flight.unwrap_or(u16::MAX));
        let wanted = if self.adaptive.is_some() { self.window.max(INITIAL_WINDOW) } else { u16::MAX };
        self.window = wanted.min(self.max_window);
    }

    /// When a publish that waits for its turn may go.
    pub fn turn(&self) -> Time {
        self.throttle.as_ref().and_then(|throttle| throttle.turn).unwrap_or(Time::NEVER)
    }

    /// What it holds besides itself. A suspended search is charged by itself.
    #[inline]
    pub fn memory(&self) -> usize {
        self.input.capacity()
            + self.output.memory()
            + self.aliases.as_ref().map_or(0, |aliases| aliases.memory())
            + self.holds.as_ref().map_or(0, |holds| holds.memory())
            + self.filtering.as_ref().map_or(0, |filtering| filtering.memory())
    }

    /// When silence ends this connection.
    pub fn silent_at(&self) -> Time {
        match self.keep_alive {
            0 => Time::NEVER,
            seconds => self.last_heard + Duration::from_millis(u64::from(seconds) * 1500),
        }
    }

    #[inline]
    pub fn is_congested(&self) -> bool {
        self.output.len() >= CONGESTED_AT_BYTES
    }

    #[inline]
    pub fn sendable(&self) -> Sendable<'_> {
        let open = self.holds.as_ref().and_then(|holds| holds.open_bytes());
        Sendable { output: &self.output, len: open.unwrap_or(self.output.len()) }
    }

    pub fn handle_written(&mut self, count: usize) {
        if let Some(holds) = &mut self.holds {
            holds.handle_written(count);
        }
        self.output.advance(count);
        self.unread_answers = self.unread_answers.min(self.output.len() as u32);
    }

    pub fn resolve_alias(
        &mut self,
        alias: u16,
        topic: &[u8],
        limit: u16,
    ) -> Result<Arc<[u8]>, DisconnectReason> {
        self.aliases.get_or_insert_default().resolve(alias, topic, limit)
    }

    /// Appends an answer to one of the client's packets.
    #[inline]
    pub fn answer(
        &mut self,
        cx: &mut Context,
        write: impl FnOnce(ClientCapabilities, &mut Vec<u8>) -> bool,
    ) -> Result<(), DisconnectReason> {
        let before = self.output.len();
        let buffer = self.output.buffer();
        let start = buffer.len();
        if !write(self.dialect, buffer) {
            return Err(DisconnectReason::AnswerTooLarge);
        }
        note_answer(&buffer[start..], &self.client_id, self.dialect.version, cx);
        self.wrote(before, cx);
        if before >= CONGESTED_AT_BYTES {
            self.unread_answers += (self.output.len() - before) as u32;
            if self.unread_answers as usize > UNREAD_ANSWER_BYTES {
                return Err(DisconnectReason::AnswersUnread);
            }
        }
        Ok(())
    }

    /// Appends a PUBREL.
    #[inline]
    pub fn release(&mut self, packet_id: u16, cx: &mut Context) -> Result<(), DisconnectReason> {
        self.answer(cx, |dialect, out| {
            Ack::new(PacketType::PubRel, packet_id).encode(dialect.version, out);
            true
        })
    }

    /// Appends a PUBACK, PUBREC or PUBCOMP, behind any that are held back. Before MQTT 5.0 a refusal
    /// looks like success.
    #[inline]
    pub fn acknowledge(&mut self, answer: Answer, cx: &mut Context) -> Result<(), DisconnectReason> {
        let Answer { kind, packet_id, outcome, awaits_log } = answer;
        self.unanswered += u32::from(kind == PacketType::PubAck);
        let write = |dialect: ClientCapabilities, out: &mut Vec<u8>| match outcome {
            // It is smaller than the CONNACK that the client has already taken.
            Ok(code) => {
                Ack { kind, packet_id, status: code.into() }.encode(dialect.version, out);
                true
            }
            Err(refusal) => dialect.explain(out, &refusal.reason, |properties| {
                Packet::Ack(Ack { kind, packet_id, status: Status { code: refusal.code, properties } })
            }),
        };
        if !awaits_log && self.held_answers() == 0 {
            return self.answer(cx, write);
        }
        let (dialect, is_unread) = (self.dialect, self.unread_answers as usize > UNREAD_ANSWER_BYTES);
        let holds = if awaits_log { self.await_log(cx) } else { self.holds.get_or_insert_default() };
        let before = holds.answers.len();
        write(dialect, &mut holds.answers);
        holds.note_answer(awaits_log.then(|| cx.journal.mark()), holds.answers.len() - before);
        if let Some(holds) = &self.holds {
            note_answer(&holds.answers[before..], &self.client_id, dialect.version, cx);
        }
        if is_unread || before > UNREAD_ANSWER_BYTES { Err(DisconnectReason::AnswersUnread) } else { Ok(()) }
    }

    /// Answers that wait for the log.
    #[inline]
    pub fn held_answers(&self) -> u32 {
        self.holds.as_ref().map_or(0, |holds| holds.answer_count())
    }

    /// Holds back all that is appended from now on, until the entries of the shard's next
    /// submission are durable.
    pub fn hold_output(&mut self, cx: &mut Context) {
        let length = self.output.len();
        self.await_log(cx).add_gate(cx.journal.mark(), length);
    }

    #[inline]
    fn await_log(&mut self, cx: &mut Context) -> &mut AwaitingSync {
        let holds = self.holds.get_or_insert_default();
        if std::mem::replace(&mut holds.awaited, cx.journal.mark()) != cx.journal.mark() {
            cx.journal.wait(Waiter::Connection(self.id));
        }
        holds
    }

    /// Lets go of what has become durable.
    pub fn release_holds(&mut self, cx: &mut Context) {
        let (Some(holds), before) = (&mut self.holds, self.output.len()) else { return };
        holds.release(&cx.journal, &mut self.output);
        self.holds.take_if(|holds| holds.is_empty());
        self.wrote(before, cx);
        if before >= CONGESTED_AT_BYTES {
            self.unread_answers += (self.output.len() - before) as u32;
        }
    }

    /// Appends a PUBLISH. Returns `false` if it is over the client's Maximum Packet Size.
    #[inline]
    pub fn publish(
        &mut self,
        draft: &MessageCow,
        terms: &DeliveryOptions,
        sending: Sending,
        cx: &mut Context,
    ) -> bool {
        if self.outbound_alias_limit > 0 && !sending.one_off {
            let naming =
                self.aliases.get_or_insert_default().choose(draft.view.topic, self.outbound_alias_limit);
            // The three bytes of a new alias may be all that puts the packet over the limit.
            if naming.is_some() && self.publish_named(draft, terms, sending, naming, cx) {
                if let Some(AliasUse::New(alias)) = naming {
                    self.aliases.get_or_insert_default().teach(alias, draft.view.topic);
                }
                return true;
            }
        }
        self.publish_named(draft, terms, sending, None, cx)
    }

    #[inline(always)]
    fn publish_named(
        &mut self,
        draft: &MessageCow,
        terms: &DeliveryOptions,
        sending: Sending,
        naming: Option<AliasUse>,
        cx: &mut Context,
    ) -> bool {
        let (message, version) = (&draft.view, self.dialect.version);
        let mut shared = Properties::NONE;
        cx.own_properties.clear();
        if version == Version::V5 {
            shared = message.properties;
            if message.envelope.expires != Time::NEVER {
                let left = message.envelope.expires.until(cx.now).as_millis().div_ceil(1000);
                cx.own_properties.push(Property::MessageExpiry, u32::try_from(left).unwrap_or(u32::MAX));
            }
            for &id in terms.ids.as_slice() {
                cx.own_properties.push(Property::SubscriptionId, id);
            }
            if let Some(AliasUse::Known(alias) | AliasUse::New(alias)) = naming {
                cx.own_properties.push(Property::TopicAlias, u32::from(alias));
            }
        }
        let head = PublishHead {
            version,
            dup: sending.dup,
            qos: terms.qos,
            retain: terms.retain,
            topic: if let Some(AliasUse::Known(_)) = naming { &[] } else { message.topic },
            packet_id: sending.packet_id,
            own_properties: cx.own_properties.properties(),
            shared_properties_len: shared.as_bytes().len(),
            payload_len: message.payload.len(),
        };
        let (size, before) = (head.packet_len(), self.output.len());
        if size > self.dialect.max_packet_size as usize {
            return false;
        }
        let (buffer, tail) = (self.output.buffer(), head.shared_properties_len + head.payload_len);
        head.encode(buffer);
        if tail >= SHARE_FROM_BYTES {
            self.output.share(draft.owned(&cx.broker.memory).tail(tail));
        } else {
            if !shared.is_empty() {
                buffer.extend_from_slice(shared.as_bytes());
            }
            buffer.extend_from_slice(message.payload);
        }
        cx.spend(size);
        cx.unflushed_bytes += if tail >= SHARE_FROM_BYTES { 0 } else { size };
        self.wrote(before, cx);
        cx.traffic.publishes_out += 1;
        if cx.tap.is_some() {
            self.trace_publish(draft, terms, sending, cx);
        }
        true
    }

    #[cold]
    fn trace_publish(&self, draft: &MessageCow, terms: &DeliveryOptions, sending: Sending, cx: &mut Context) {
        let Some(tap) = &mut cx.tap else { return };
        let (&DeliveryOptions { qos, retain, .. }, Sending { packet_id, dup, .. }) = (terms, sending);
        let (topic, payload, properties) =
            (draft.view.topic, draft.view.payload, cx.own_properties.properties());
        let packet = Packet::Publish(Publish { dup, qos, retain, topic, packet_id, properties, payload });
        tap.packet(cx.now, TraceKind::Out, &self.client_id, &packet);
    }

    /// One that cannot be decoded shows as the cause of the connection's end.
    #[cold]
    pub fn trace_input(&self, frame: Frame, cx: &mut Context) {
        let Some(tap) = &mut cx.tap else { return };
        let Ok(mut packet) = Packet::decode(frame, self.dialect.version) else { return };
        if let Packet::Publish(publish @ Publish { topic: [], .. }) = &mut packet {
            let alias = publish.properties.number(Property::TopicAlias).zip(self.aliases.as_ref());
            publish.topic = alias.and_then(|(alias, aliases)| aliases.inbound(alias)).unwrap_or_default();
        }
        tap.packet(cx.now, TraceKind::In, &self.client_id, &packet);
    }

    #[inline]
    fn wrote(&mut self, before: usize, cx: &mut Context) {
        if !self.is_dirty {
            self.is_dirty = true;
            cx.dirty.push_back(self.id);
        }
        if before < FLUSH_AT_BYTES && self.output.len() >= FLUSH_AT_BYTES {
            cx.events.push_back(Event::Flush(self.id.token));
        }
    }

    /// Tells the client why, where it can be told, and hands the connection back.
    pub fn close(mut self, cause: DisconnectReason, cx: &mut Context) {
        // Its output must go now, so it is told why only if that cannot land in the middle of a packet.
        let is_cut_short = cause == DisconnectReason::MemoryShortage && !self.output.is_empty();
        if is_cut_short {
            self.output = Output::default();
            self.holds = None;
        }
        if let Some(holds) = &self.holds {
            self.output.buffer().extend_from_slice(&holds.answers);
        }
        if let Some(code) = cause.reason_code().filter(|_| !is_cut_short) {
            let buffer = self.output.buffer();
            let start = buffer.len();
            self.dialect.disconnect(buffer, code, &cause.to_string());
            if buffer.len() > start {
                note_answer(&buffer[start..], &self.client_id, self.dialect.version, cx);
            }
        }
        cx.trace(TraceKind::Closed, &self.client_id, None, || cause.to_string());
        *cx.broker.disconnect_counts.lock().closed.entry(cause.name()).or_default() += 1;
        let event = Event::Close { token: self.id.token, output: self.output, cause };
        match self.holds {
            Some(_) => cx.journal.wait(Waiter::Close(Box::new(event))),
            None => cx.events.push_back(event),
        }
    }
}

/// Counts and traces any packet for a client but a PUBLISH.
#[inline]
fn note_answer(bytes: &[u8], client_id: &Arc<str>, version: Version, cx: &mut Context) {
    cx.traffic.answers_out += 1;
    if let Some(tap) = &mut cx.tap {
        tap.bytes(cx.now, TraceKind::Out, client_id, bytes, version);
    }
}
