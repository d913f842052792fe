//! Encodes packets for one client, and holds them until they may be written.

use std::sync::Arc;

use weirmq_codec::{
    Ack, Packet, PacketType, Properties, Property, Publish, PublishHead, ReasonCode, Status, Version,
};

use super::{AliasUse, AwaitingSync, ClientCapabilities, OutboundAliases};
use crate::context::{Context, Effects};
use crate::journal::{JournalWriter, SyncWaiter};
use crate::observe::{Accounting, TraceKind, Tracer};
use crate::types::{
    ConnectionId, DeliveryOptions, DisconnectReason, Event, MessageCow, MessageRef, Output, Refusal,
    SHARE_FROM_BYTES, Sendable, Time,
};

/// This much output is written without waiting for the end of the round.
const FLUSH_AT_BYTES: usize = 64 << 10;
/// With this much unwritten, messages wait in the session, where they share memory and can expire.
const CONGESTED_AT_BYTES: usize = 256 << 10;
/// Answers that a client may leave unread, beyond what the socket holds: a million acknowledgements.
const MAX_UNREAD_ANSWER_BYTES: usize = 4 << 20;

/// An *answer* is any packet but a PUBLISH.
pub(crate) struct PacketWriter {
    connection: ConnectionId,
    client_id: Arc<str>,
    capabilities: ClientCapabilities,
    output: Output,
    awaiting_sync: Option<Box<AwaitingSync>>,
    aliases: Option<Box<OutboundAliases>>,
    alias_limit: u16,
    /// It is listed in [`Effects`] as having output.
    is_dirty: bool,
    /// It has been given a PUBLISH since the end of the last round.
    has_publish: bool,
    /// Bytes of answers that were added to a congested output and have not been written.
    unread_answer_bytes: u32,
    /// PUBACKs that the client cannot have seen yet.
    unseen_pubacks: u32,
}

/// A PUBACK, PUBREC or PUBCOMP: the server's step in an exchange that the client began. A PUBREL that refuses an
/// unknown packet id is one too.
#[derive(Clone, Copy)]
pub(crate) struct PublishAck<'a> {
    pub kind: PacketType,
    pub packet_id: u16,
    pub outcome: Result<ReasonCode, &'a Refusal>,
    /// It may not be sent until all that has been logged so far is durable.
    pub awaits_sync: bool,
}

/// What differs from one sending of a message to the next.
#[derive(Clone, Copy, Default)]
pub(crate) struct SendOptions {
    pub packet_id: u16,
    pub dup: bool,
    /// For a topic that is sent only once, on which an alias would be wasted.
    pub skip_alias: bool,
}

/// Reading.
impl PacketWriter {
    #[inline]
    pub(super) fn connection_id(&self) -> ConnectionId {
        self.connection
    }

    pub(super) fn client_id(&self) -> &Arc<str> {
        &self.client_id
    }

    #[inline]
    pub fn capabilities(&self) -> ClientCapabilities {
        self.capabilities
    }

    pub fn output(&self) -> &Output {
        &self.output
    }

    #[inline]
    pub(super) fn memory(&self) -> usize {
        self.output.memory()
            + self.aliases.as_ref().map_or(0, |aliases| aliases.memory())
            + self.awaiting_sync.as_ref().map_or(0, |awaiting| awaiting.memory())
    }

    #[inline]
    pub fn is_congested(&self) -> bool {
        self.output.len() >= CONGESTED_AT_BYTES
    }

    #[inline]
    pub fn sendable(&self) -> Sendable<'_> {
        let limit = self.awaiting_sync.as_ref().and_then(|awaiting| awaiting.sendable_bytes());
        Sendable::new(&self.output, limit.unwrap_or(self.output.len()))
    }

    /// Acknowledgements that wait for a sync.
    #[inline]
    pub fn held_acks(&self) -> u32 {
        self.awaiting_sync.as_ref().map_or(0, |awaiting| awaiting.ack_count())
    }

    #[inline]
    pub fn unseen_pubacks(&self) -> u32 {
        self.unseen_pubacks
    }
}

/// Writing to the socket.
impl PacketWriter {
    pub(super) fn new(
        connection: ConnectionId,
        client_id: Arc<str>,
        capabilities: ClientCapabilities,
        alias_limit: u16,
    ) -> Self {
        Self {
            connection,
            client_id,
            capabilities,
            output: Output::default(),
            awaiting_sync: None,
            aliases: None,
            alias_limit,
            is_dirty: false,
            has_publish: false,
            unread_answer_bytes: 0,
            unseen_pubacks: 0,
        }
    }

    pub fn clear_dirty(&mut self) {
        self.is_dirty = false;
        self.has_publish = false;
    }

    /// `open_qos2` is the number of the client's QoS 2 publishes that await their PUBREL.
    pub fn handle_written(&mut self, count: usize, open_qos2: u32) {
        if let Some(awaiting) = &mut self.awaiting_sync {
            awaiting.handle_written(count);
        }
        self.output.advance(count);
        self.unread_answer_bytes = self.unread_answer_bytes.min(self.output.len() as u32);
        // Any PUBACK may have been among those bytes, unless it is held back.
        self.unseen_pubacks = self.unseen_pubacks.min(self.held_acks().saturating_sub(open_qos2));
    }

    /// The socket takes no more for now.
    pub fn handle_blocked(&mut self) {
        self.output.shrink();
    }

    /// Holds back all that is appended from now on, until the shard's next submission is durable.
    pub fn hold_until_synced(&mut self, journal: &mut JournalWriter) {
        let awaiting = self.awaiting_sync.get_or_insert_default();
        let seq = awaiting.await_next(self.connection, journal);
        awaiting.add_barrier(seq, self.output.len());
    }

    /// Releases what was held back for submissions that are now durable.
    pub fn handle_synced(&mut self, journal: &JournalWriter, effects: &mut Effects) {
        let Some(awaiting) = &mut self.awaiting_sync else { return };
        let len_before = self.output.len();
        awaiting.release(journal, &mut self.output);
        self.awaiting_sync.take_if(|awaiting| awaiting.is_empty());
        self.request_flush(len_before, effects);
        self.count_unread_answers(len_before);
    }

    /// Tells the client the reason, where it can be told, and gives the connection back to the worker.
    pub fn close(mut self, reason: DisconnectReason, cx: &mut Context) {
        // The memory must be freed now. The socket may then be in the middle of a packet, so no DISCONNECT can follow.
        let discards_output = reason == DisconnectReason::MemoryShortage && !self.output.is_empty();
        if discards_output {
            self.output = Output::default();
            self.awaiting_sync = None;
        }
        if let Some(awaiting) = &self.awaiting_sync {
            self.output.buffer().extend_from_slice(awaiting.ack_bytes());
        }
        if !discards_output && let Some(code) = reason.reason_code() {
            let buffer = self.output.buffer();
            let start = buffer.len();
            self.capabilities.append_disconnect(buffer, code, &reason.to_string());
            if buffer.len() > start {
                count_answer(
                    &buffer[start..],
                    &self.client_id,
                    self.capabilities.version,
                    &mut cx.accounting,
                );
            }
        }
        cx.accounting.trace(TraceKind::Closed, &self.client_id, None, || reason.to_string());
        cx.broker.count_disconnect(reason);
        let event = Event::Close { token: self.connection.token, output: self.output, reason };
        if self.awaiting_sync.is_some() {
            cx.journal.wait_for_sync(SyncWaiter::Close(Box::new(event)));
        } else {
            cx.effects.push_event(event);
        }
    }

    /// Has what was appended written: at the end of the round, or at once if the output has grown large.
    #[inline]
    fn request_flush(&mut self, len_before: usize, effects: &mut Effects) {
        if !self.is_dirty {
            self.is_dirty = true;
            effects.push_dirty(self.connection);
        }
        if len_before < FLUSH_AT_BYTES && self.output.len() >= FLUSH_AT_BYTES {
            effects.push_event(Event::Flush(self.connection.token));
        }
    }

    #[inline]
    fn count_unread_answers(&mut self, len_before: usize) {
        if len_before >= CONGESTED_AT_BYTES {
            self.unread_answer_bytes += (self.output.len() - len_before) as u32;
        }
    }
}

/// Appending packets.
impl PacketWriter {
    /// Appends an answer. `encode` returns `false` if that is over the client's Maximum Packet Size.
    #[inline]
    pub fn answer(
        &mut self,
        cx: &mut Context,
        encode: impl FnOnce(ClientCapabilities, &mut Vec<u8>) -> bool,
    ) -> Result<(), DisconnectReason> {
        let len_before = self.output.len();
        let buffer = self.output.buffer();
        let start = buffer.len();
        if !encode(self.capabilities, buffer) {
            return Err(DisconnectReason::AnswerTooLarge);
        }
        count_answer(&buffer[start..], &self.client_id, self.capabilities.version, &mut cx.accounting);
        self.request_flush(len_before, &mut cx.effects);
        self.count_unread_answers(len_before);
        if len_before >= CONGESTED_AT_BYTES && self.unread_answer_bytes as usize > MAX_UNREAD_ANSWER_BYTES {
            return Err(DisconnectReason::AnswersUnread);
        }
        Ok(())
    }

    #[inline]
    pub fn pubrel(&mut self, packet_id: u16, cx: &mut Context) -> Result<(), DisconnectReason> {
        self.plain_ack(PacketType::PubRel, packet_id, cx)
    }

    #[inline]
    fn plain_ack(
        &mut self,
        kind: PacketType,
        packet_id: u16,
        cx: &mut Context,
    ) -> Result<(), DisconnectReason> {
        self.answer(cx, |capabilities, out| {
            Ack::new(kind, packet_id).encode(capabilities.version, out);
            true
        })
    }

    /// Appends a PUBACK, PUBREC or PUBCOMP, behind any that are held back. Before MQTT 5.0 a refusal
    /// looks like success.
    #[inline]
    pub fn acknowledge(&mut self, answer: PublishAck, cx: &mut Context) -> Result<(), DisconnectReason> {
        let PublishAck { kind, packet_id, outcome, awaits_sync } = answer;
        self.unseen_pubacks += u32::from(kind == PacketType::PubAck);
        if matches!(outcome, Ok(ReasonCode::SUCCESS)) && !awaits_sync && self.awaiting_sync.is_none() {
            self.plain_ack(kind, packet_id, cx)
        } else {
            self.acknowledge_in_turn(answer, cx)
        }
    }

    #[inline(never)]
    fn acknowledge_in_turn(&mut self, answer: PublishAck, cx: &mut Context) -> Result<(), DisconnectReason> {
        let PublishAck { kind, packet_id, outcome, awaits_sync } = answer;
        let encode = |capabilities: ClientCapabilities, out: &mut Vec<u8>| match outcome {
            // It is smaller than the CONNACK that the client has already taken.
            Ok(code) => {
                Ack { kind, packet_id, status: code.into() }.encode(capabilities.version, out);
                true
            }
            Err(refusal) => capabilities.append_with_reason(out, &refusal.to_string(), |properties| {
                Packet::Ack(Ack { kind, packet_id, status: Status { code: refusal.code(), properties } })
            }),
        };
        if !awaits_sync && self.held_acks() == 0 {
            return self.answer(cx, encode);
        }
        let awaiting = self.awaiting_sync.get_or_insert_default();
        let unread_bytes = awaiting.ack_bytes().len().max(self.unread_answer_bytes as usize);
        let seq = awaits_sync.then(|| awaiting.await_next(self.connection, &mut cx.journal));
        let packet = awaiting.add_ack(seq, |out| {
            encode(self.capabilities, out);
        });
        count_answer(packet, &self.client_id, self.capabilities.version, &mut cx.accounting);
        if unread_bytes > MAX_UNREAD_ANSWER_BYTES { Err(DisconnectReason::AnswersUnread) } else { Ok(()) }
    }

    /// Appends a PUBLISH. Returns `false` if it is over the client's Maximum Packet Size.
    #[inline(always)]
    pub fn publish(
        &mut self,
        message: &MessageCow,
        options: &DeliveryOptions,
        send: SendOptions,
        cx: &mut Context,
    ) -> bool {
        (self.alias_limit > 0 && !send.skip_alias && self.append_with_alias(message, options, send, cx))
            || self.append_publish(message, options, send, None, cx)
    }

    /// Returns `false` if the topic gets no alias, or if the three bytes of a new one put the packet over the limit.
    #[inline(never)]
    fn append_with_alias(
        &mut self,
        message: &MessageCow,
        options: &DeliveryOptions,
        send: SendOptions,
        cx: &mut Context,
    ) -> bool {
        let topic = message.view.topic;
        let alias = self.aliases.get_or_insert_default().choose(topic, self.alias_limit);
        let is_appended = alias.is_some() && self.append_publish(message, options, send, alias, cx);
        if is_appended && let Some(AliasUse::New(alias)) = alias {
            self.aliases.get_or_insert_default().set(alias, topic);
        }
        is_appended
    }

    #[inline(always)]
    fn append_publish(
        &mut self,
        message: &MessageCow,
        options: &DeliveryOptions,
        send: SendOptions,
        alias: Option<AliasUse>,
        cx: &mut Context,
    ) -> bool {
        let view = &message.view;
        let version = self.capabilities.version;
        // The publisher's properties are the same for every recipient, and this recipient's own come before them.
        let mut forwarded = Properties::NONE;
        let own = cx.effects.scratch_properties();
        if version == Version::V5 {
            forwarded = view.properties;
            if view.envelope.expires != Time::NEVER {
                let seconds_left = view.envelope.expires.until(cx.now).as_millis().div_ceil(1000);
                own.push(Property::MessageExpiry, u32::try_from(seconds_left).unwrap_or(u32::MAX));
            }
            for &id in options.ids.as_slice() {
                own.push(Property::SubscriptionId, id);
            }
            if let Some(AliasUse::Known(alias) | AliasUse::New(alias)) = alias {
                own.push(Property::TopicAlias, u32::from(alias));
            }
        }
        let head = PublishHead {
            version,
            dup: send.dup,
            qos: options.qos,
            retain: options.retain,
            topic: if let Some(AliasUse::Known(_)) = alias { &[] } else { view.topic },
            packet_id: send.packet_id,
            own_properties: own.properties(),
            shared_properties_len: forwarded.as_bytes().len(),
            payload_len: view.payload.len(),
        };
        let size = head.packet_len();
        if size > self.capabilities.max_packet_size as usize {
            return false;
        }
        if let Some(tracer) = cx.accounting.tracer() {
            trace_publish(tracer, &self.client_id, &head, view);
        }
        let len_before = self.output.len();
        let body_len = head.shared_properties_len + head.payload_len;
        let buffer = self.output.buffer();
        head.encode(buffer);
        if body_len >= SHARE_FROM_BYTES {
            self.output.share(message.to_owned(cx.broker.gauge()).tail(body_len));
        } else {
            if !forwarded.is_empty() {
                buffer.extend_from_slice(forwarded.as_bytes());
            }
            buffer.extend_from_slice(view.payload);
            cx.effects.add_unflushed(size);
        }
        cx.budget.consume(size);
        cx.effects.add_recipients(usize::from(!self.has_publish));
        self.has_publish = true;
        self.request_flush(len_before, &mut cx.effects);
        cx.accounting.count_publish_out();
        true
    }
}

#[cold]
fn trace_publish(tracer: &mut Tracer, client_id: &Arc<str>, head: &PublishHead, message: &MessageRef) {
    let PublishHead { dup, qos, retain, packet_id, own_properties: properties, .. } = *head;
    let publish =
        Publish { dup, qos, retain, topic: message.topic, packet_id, properties, payload: message.payload };
    tracer.packet(TraceKind::Out, client_id, &Packet::Publish(publish));
}

#[inline]
fn count_answer(packet: &[u8], client_id: &Arc<str>, version: Version, accounting: &mut Accounting) {
    accounting.count_answer_out();
    if let Some(tracer) = accounting.tracer() {
        tracer.encoded_packet(client_id, packet, version);
    }
}
