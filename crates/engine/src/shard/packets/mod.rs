//! From a connection's bytes to its packets, and what happens to them when they have to wait.

mod publish;
mod subscribe;

use std::sync::Arc;

use bytes::{Buf, BytesMut};
use weirmq_codec::{Ack, Frame, Packet, PacketType, Publish, Status};

use self::publish::PublishOutcome;
use super::{Client, Flow, PausedConnections, Router};
use crate::connection::{InputState, READ_AHEAD_BYTES};
use crate::context::Context;
use crate::mail::ShardMessage;
use crate::types::{DisconnectReason, Event, Reauthentication, WORK_PER_CALL};

/// How far past its work budget a call goes for the last input of a connection. That is about 6 ms.
const MAX_CLOSING_WORK: isize = 128 * WORK_PER_CALL;

/// Acts on one connection's input. It never closes the connection, but returns the reason for the shard to do that.
pub(super) struct PacketHandler<'a> {
    client: Client<'a>,
    router: &'a mut Router,
    paused: &'a mut PausedConnections,
    cx: &'a mut Context,
    mode: InputMode,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum InputMode {
    Normal,
    /// The connection is about to be closed, so no packet may be left for later.
    Closing,
}

/// Why not all of some input was acted on.
#[derive(Clone, Copy, PartialEq)]
enum Stop {
    /// What is left is less than a packet.
    Incomplete,
    OutOfBudget,
    /// The next packet must wait for another worker, the store, or a rate limit.
    Paused,
}

impl<'a> PacketHandler<'a> {
    #[inline]
    pub fn new(
        client: Client<'a>,
        router: &'a mut Router,
        paused: &'a mut PausedConnections,
        cx: &'a mut Context,
        mode: InputMode,
    ) -> Self {
        Self { client, router, paused, cx, mode }
    }

    /// Takes bytes that have just been read. As far as possible, they are parsed where they are.
    #[inline]
    pub fn receive(&mut self, bytes: &[u8]) -> Result<Flow, DisconnectReason> {
        let shard_is_behind = self.cx.outbox.has_incoming();
        self.cx.accounting.count_bytes_in(bytes.len());
        let input = &mut self.client.connection().input;
        input.restart_keep_alive(self.cx.now);
        let state = input.state();
        if state == InputState::Open && input.is_empty() && !shard_is_behind {
            let (used, stop) = self.handle_packets(bytes)?;
            return self.store_rest(bytes[used..].into(), stop);
        }
        input.store(bytes);
        self.client.session().update_charge();
        match state {
            InputState::Open if shard_is_behind => Ok(self.queue_input()),
            InputState::Open => self.handle_stored(),
            InputState::Queued => Ok(Flow::Hold),
            InputState::Paused { searched } => self.read_ahead(searched as usize),
        }
    }

    /// For [`ShardMessage::ResumeInput`].
    pub fn resume(&mut self) -> Result<(), DisconnectReason> {
        let input = &mut self.client.connection().input;
        if input.state() == InputState::Queued {
            input.restart_keep_alive(self.cx.now);
            if self.handle_stored()? == Flow::Read {
                self.cx.effects.push_event(Event::Read(self.client.id().token));
            }
        }
        Ok(())
    }

    /// Acts on the input that the connection has stored.
    pub fn handle_stored(&mut self) -> Result<Flow, DisconnectReason> {
        let mut buffer = self.client.connection().input.take_buffer();
        let (used, stop) = self.handle_packets(&buffer)?;
        buffer.advance(used);
        if used > 0 && (stop == Stop::Incomplete || used > buffer.len()) {
            // A few bytes must not keep a large buffer alive.
            buffer = buffer[..].into();
        }
        self.store_rest(buffer, stop)
    }

    /// Stores the input that is left, and decides what happens to the connection next.
    #[inline]
    fn store_rest(&mut self, rest: BytesMut, stop: Stop) -> Result<Flow, DisconnectReason> {
        let mut session = self.client.session();
        // Retained messages must follow the SUBACK.
        if !session.connection().input.has_filter_request() {
            session.resume_sending(self.cx);
        }
        session.connection().input.put_back(rest);
        session.update_charge();
        let input = &mut session.connection().input;
        match stop {
            Stop::Incomplete if input.has_ended() => Err(DisconnectReason::ConnectionLost),
            Stop::Incomplete => {
                input.set_state(InputState::Open);
                Ok(Flow::Read)
            }
            Stop::OutOfBudget => Ok(self.queue_input()),
            Stop::Paused => {
                input.pause();
                self.read_ahead(0)
            }
        }
    }

    fn queue_input(&mut self) -> Flow {
        self.client.connection().input.set_state(InputState::Queued);
        self.cx.outbox.send_to_self(ShardMessage::ResumeInput(self.client.id()));
        Flow::Hold
    }

    /// Acts on the packets at the start of `bytes`, and returns how many bytes they came to.
    fn handle_packets(&mut self, bytes: &[u8]) -> Result<(usize, Stop), DisconnectReason> {
        let may_wait = self.mode == InputMode::Normal;
        let connection = self.client.connection();
        // A connection that is being closed gets no answer, so a request that it has left unfinished stays so.
        if let Some(request) = connection.input.take_filter_request()
            && may_wait
        {
            self.continue_filter_request(*request)?;
            return Ok((0, Stop::OutOfBudget));
        }
        let version = connection.version();
        let first_was_traced = connection.input.take_is_retry();
        let max_packet_size = self.cx.plan.max_packet_size as usize;
        let broker = Arc::clone(&self.cx.broker);
        // The routes are locked once for a whole run of publishes and acknowledgements.
        let mut routes = None;
        let mut used = 0;
        while let Some(frame) = Frame::split(&bytes[used..], max_packet_size)? {
            if may_wait && self.cx.budget.is_exhausted() {
                return Ok((used, Stop::OutOfBudget));
            }
            if self.cx.accounting.is_traced() && !(first_was_traced && used == 0) {
                self.client.connection().trace_input(frame, &mut self.cx.accounting);
            }
            match frame.packet_type() {
                PacketType::Publish => {
                    let routes = routes.get_or_insert_with(|| broker.routes.read());
                    self.check_closing_work()?;
                    match self.handle_publish(&Publish::decode_from_client(frame, version)?, routes)? {
                        PublishOutcome::Handled => {}
                        PublishOutcome::Paused => return Ok((used, Stop::Paused)),
                        PublishOutcome::Searching => return Ok((used, Stop::OutOfBudget)),
                    }
                }
                PacketType::PubAck | PacketType::PubRec | PacketType::PubComp => {
                    self.client.session().handle_ack(Ack::decode(frame, version)?, self.cx)?;
                }
                PacketType::PubRel => {
                    self.client.session().handle_pubrel(Ack::decode(frame, version)?.packet_id, self.cx)?
                }
                PacketType::Subscribe | PacketType::Unsubscribe
                    if may_wait && self.client.session().is_persistent() && self.cx.journal.is_behind() =>
                {
                    self.paused.wait_for_store(self.client.id());
                    return Ok((used, Stop::Paused));
                }
                // Only a connection that is being closed gets here, and it would get no answer.
                PacketType::Subscribe | PacketType::Unsubscribe if self.cx.budget.is_exhausted() => {}
                _ => {
                    routes = None;
                    self.cx.budget.consume(frame.bytes().len() * 8);
                    self.handle_other(Packet::decode(frame, version)?)?;
                    used += frame.bytes().len();
                    if may_wait && self.client.connection().input.has_filter_request() {
                        return Ok((used, Stop::OutOfBudget));
                    }
                    self.cx.budget.consume_step();
                    continue;
                }
            }
            self.cx.budget.consume_step();
            self.cx.accounting.count_packet_in();
            used += frame.bytes().len();
        }
        Ok((used, Stop::Incomplete))
    }

    #[inline]
    fn check_closing_work(&self) -> Result<(), DisconnectReason> {
        if self.cx.budget.left() < -MAX_CLOSING_WORK { Err(DisconnectReason::InputTooCostly) } else { Ok(()) }
    }

    /// Counts and acts on any packet but a PUBLISH or PUBREL.
    fn handle_other(&mut self, packet: Packet) -> Result<(), DisconnectReason> {
        let outcome = match packet {
            Packet::Ack(ack) => self.client.session().handle_ack(ack, self.cx),
            Packet::Subscribe(subscribe) => self.handle_subscribe(&subscribe),
            Packet::Unsubscribe(unsubscribe) => self.handle_unsubscribe(&unsubscribe),
            Packet::PingReq => self
                .client
                .connection()
                .writer
                .answer(self.cx, |capabilities, out| capabilities.append(out, &Packet::PingResp)),
            Packet::Disconnect(status) => Err(self.client.session().handle_disconnect(status, &self.cx.plan)),
            Packet::Auth(auth) => self.handle_auth(auth),
            other => Err(DisconnectReason::Unexpected(other.packet_type())),
        };
        self.cx.accounting.count_packet_in();
        outcome
    }

    /// Until the worker has had the token checked, the client carries on with its present login.
    fn handle_auth(&mut self, auth: Status) -> Result<(), DisconnectReason> {
        let token = self.client.connection().authentication.begin_renewal(auth)?;
        let connection = self.client.id();
        let session = self.client.session();
        self.cx.effects.push_event(Event::Reauthenticate(Reauthentication {
            authenticator: session.principal().id(),
            client_id: Arc::clone(session.client_id()),
            token,
            connection,
        }));
        Ok(())
    }

    /// While a packet waits, acts on the acknowledgements, pings and AUTH behind it, and cuts them out of the input.
    /// Otherwise a paused publisher could receive nothing, and would take the server for dead.
    /// The first `searched` bytes are known to hold none.
    fn read_ahead(&mut self, searched: usize) -> Result<Flow, DisconnectReason> {
        let connection = self.client.connection();
        let version = connection.version();
        let mut buffer = connection.input.take_buffer();
        let mut kept_end = searched;
        let mut next = searched;
        // A packet that cannot be decoded is reported only after those before it.
        while let Ok(Some(frame)) = Frame::split(&buffer[next..], self.cx.plan.max_packet_size as usize) {
            let length = frame.bytes().len();
            match frame.packet_type() {
                PacketType::PubAck
                | PacketType::PubRec
                | PacketType::PubComp
                | PacketType::PingReq
                | PacketType::Auth => {
                    let Ok(packet) = Packet::decode(frame, version) else { break };
                    self.client.connection().trace_input(frame, &mut self.cx.accounting);
                    self.handle_other(packet)?;
                }
                PacketType::Disconnect => break,
                _ => {
                    if kept_end < next {
                        buffer.copy_within(next..next + length, kept_end);
                    }
                    kept_end += length;
                }
            }
            next += length;
        }
        if kept_end < next {
            buffer.copy_within(next.., kept_end);
            buffer.truncate(buffer.len() - (next - kept_end));
        }
        let first_size = Frame::declared_size(&buffer).ok().flatten().unwrap_or(0);
        let flow = if buffer.len() < first_size + READ_AHEAD_BYTES { Flow::Read } else { Flow::Hold };
        let mut session = self.client.session();
        session.resume_sending(self.cx);
        session.connection().input.put_back(buffer);
        session.connection().input.set_state(InputState::Paused { searched: kept_end as u32 });
        session.update_charge();
        Ok(flow)
    }
}
