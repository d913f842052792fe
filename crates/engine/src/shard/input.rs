//! From a connection's bytes to its packets, and what happens to them when they have to wait.

use std::mem::take;
use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};
use weirmq_codec::{Ack, Frame, Packet, PacketType, Publish};

use super::publish::PublishOutcome;
use super::{ConnectionId, Flow, Shard};
use crate::connection::Intake;
use crate::context::{Event, FUEL};
use crate::mail::ShardMessage;
use crate::{DisconnectReason, Time};

/// How far past a waiting PUBLISH to read, in search of acknowledgements and pings.
const READ_AHEAD_BYTES: usize = 64 << 10;
/// How far past its fuel a call goes for the last input of a connection, which is about 6 ms.
pub(super) const FINAL_OVERDRAFT: isize = 128 * FUEL;

/// Why the packets in some input were not all acted on.
#[derive(Clone, Copy, PartialEq)]
enum Stop {
    /// What is left is less than a packet.
    Incomplete,
    OutOfFuel,
    /// The next packet must wait for another worker, the disk, or its turn under a rate.
    Paused,
}

/// Whether to stop for lack of fuel, or for a pause.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pace {
    Normal,
    /// The connection is about to be closed, so this is the last chance.
    Final,
}

impl Shard {
    /// Takes the next bytes from a connection. They need not end on a packet boundary.
    pub fn handle_input(&mut self, id: ConnectionId, bytes: &[u8], now: Time) -> Flow {
        self.begin(now);
        // Whatever was posted before these bytes were read may be what made the client send them.
        self.read_letters();
        let is_behind = self.cx.post.has_work();
        let Some(session) = self.queues.connected(id) else { return Flow::Hold };
        let link = session.link();
        link.last_heard = now;
        self.cx.traffic.bytes_in += bytes.len() as u64;
        if link.intake == Intake::Open && link.input.is_empty() && !is_behind {
            let outcome = self.consume(id.slot, bytes, Pace::Normal);
            return self.settle(id, outcome.map(|(used, stop)| (bytes[used..].into(), stop)));
        }
        store(&mut link.input, bytes);
        let intake = link.intake;
        session.update_charge();
        match intake {
            Intake::Open if is_behind => self.queue_input(id),
            Intake::Open => self.consume_input(id, Pace::Normal),
            Intake::Queued => Flow::Hold,
            Intake::Paused(_) => self.read_ahead(id),
        }
    }

    /// Notes that a connection has no more input. What it has already sent is still acted on.
    pub fn handle_closed(&mut self, id: ConnectionId, now: Time) {
        self.begin(now);
        let Some(session) = self.queues.connected(id) else { return };
        session.link().input_ended = true;
        if session.link().intake == Intake::Open {
            self.close(id.slot, DisconnectReason::ConnectionLost);
        }
    }

    /// Takes up input that was queued.
    pub(super) fn consume_stored(&mut self, id: ConnectionId) {
        let Some(session) = self.queues.connected(id) else { return };
        if session.link().intake == Intake::Queued {
            session.link().last_heard = self.cx.now;
            if self.consume_input(id, Pace::Normal) == Flow::Read {
                self.cx.events.push_back(Event::Read(id.token));
            }
        }
    }

    /// Acts on all the input that a connection has stored, which may close it.
    pub(super) fn consume_last(&mut self, id: ConnectionId) {
        self.consume_input(id, Pace::Final);
    }

    /// Lets a connection try again, if it is paused.
    pub(super) fn resume(&mut self, id: ConnectionId) {
        if self.queues.connected(id).is_some_and(|session| matches!(session.link().intake, Intake::Paused(_)))
        {
            self.queue_input(id);
        }
    }

    /// Lets all that were paused for the sake of another worker try again.
    pub(super) fn resume_publishers(&mut self) {
        if self.cx.post.is_congested() {
            return;
        }
        take(&mut self.paused).into_iter().for_each(|id| self.resume(id));
    }

    fn queue_input(&mut self, id: ConnectionId) -> Flow {
        self.queues[id.slot].link().intake = Intake::Queued;
        self.cx.post.send_to_self(ShardMessage::Consume(id));
        Flow::Hold
    }

    fn consume_input(&mut self, id: ConnectionId, pace: Pace) -> Flow {
        let mut input = take(&mut self.queues[id.slot].link().input);
        let outcome = self.consume(id.slot, &input, pace).map(|(used, stop)| {
            input.advance(used);
            if used > 0 && (stop == Stop::Incomplete || used > input.len()) {
                // A few bytes must not keep a large buffer alive.
                input = input[..].into();
            }
            (input, stop)
        });
        self.settle(id, outcome)
    }

    /// Stores the input that is left, and decides what happens to the connection next.
    #[inline]
    fn settle(&mut self, id: ConnectionId, outcome: Result<(BytesMut, Stop), DisconnectReason>) -> Flow {
        let (rest, stop) = match outcome {
            Ok(outcome) => outcome,
            Err(cause) => return self.fail(id, cause),
        };
        let session = &mut self.queues[id.slot];
        // Retained messages follow the SUBACK.
        if session.link().filtering.is_none() {
            session.pump(&mut self.cx);
        }
        session.link().input = rest;
        session.update_charge();
        let link = session.link();
        match stop {
            Stop::Incomplete if link.input_ended => self.fail(id, DisconnectReason::ConnectionLost),
            Stop::Incomplete => {
                link.intake = Intake::Open;
                Flow::Read
            }
            Stop::OutOfFuel => self.queue_input(id),
            Stop::Paused => {
                (link.intake, link.is_retrying) = (Intake::Paused(0), true);

                self.read_ahead(id)
            }
        }
    }

    fn fail(&mut self, id: ConnectionId, cause: DisconnectReason) -> Flow {
        self.close(id.slot, cause);
        Flow::Hold
    }

    /// Acts on the packets at the start of `bytes`, and says how many bytes they came to.
    fn consume(&mut self, slot: u32, bytes: &[u8], pace: Pace) -> Result<(usize, Stop), DisconnectReason> {
        // A connection that is being closed gets no answer, so what it has left unfinished stays so.
        if let Some(work) = self.queues[slot].link().filtering.take().filter(|_| pace == Pace::Normal) {
            self.work_through(slot, *work)?;
            return Ok((0, Stop::OutOfFuel));
        }
        let broker = Arc::clone(&self.cx.broker);
        // Locked once for a whole run of publishes and acknowledgements.
        let mut routes = None;
        let version = self.queues[slot].link().dialect.version;
        let limit = self.cx.plan.max_packet_size as usize;
        let mut rest = bytes;
        let is_retrying = take(&mut self.queues[slot].link().is_retrying);
        let stop = loop {
            let Some(frame) = Frame::split(rest, limit)? else { break Stop::Incomplete };
            if !self.cx.has_fuel() && pace == Pace::Normal {
                break Stop::OutOfFuel;
            }
            if self.cx.tap.is_some() && !(is_retrying && rest.len() == bytes.len()) {
                self.queues[slot].link().trace_input(frame, &mut self.cx);
            }
            match frame.packet_type() {
                PacketType::Publish => {
                    let routes = routes.get_or_insert_with(|| broker.routes.read());
                    if self.cx.fuel < -FINAL_OVERDRAFT {
                        return Err(DisconnectReason::InputTooCostly);
                    }
                    match self.handle_publish(slot, &Publish::decode(frame, version)?, routes, pace)? {
                        PublishOutcome::Handled => {}
                        PublishOutcome::Paused => break Stop::Paused,
                        PublishOutcome::Searching => {
                            self.queues[slot].link().is_retrying = true;
                            break Stop::OutOfFuel;
                        }
                    }
                }
                PacketType::Subscribe | PacketType::Unsubscribe
                    if pace == Pace::Normal && self.must_await_disk(slot) =>
                {
                    break Stop::Paused;
                }
                PacketType::Subscribe | PacketType::Unsubscribe if !self.cx.has_fuel() => {}
                PacketType::PubAck | PacketType::PubRec | PacketType::PubComp => {
                    self.queues[slot].handle_ack(Ack::decode(frame, version)?, &mut self.cx)?;
                }
                PacketType::PubRel => self.handle_pubrel(slot, Ack::decode(frame, version)?.packet_id)?,
                _ => {
                    routes = None;
                    self.cx.spend(frame.bytes().len() * 8);
                    let outcome = self.handle_packet(slot, Packet::decode(frame, version)?);
                    self.cx.traffic.packets_in += u64::from(outcome.is_err());
                    outcome?;
                    if self.queues[slot].link().filtering.is_some() && pace == Pace::Normal {
                        self.cx.traffic.packets_in += 1;
                        rest = &rest[frame.bytes().len()..];
                        break Stop::OutOfFuel;
                    }
                }
            }
            self.cx.spend(0);
            self.cx.traffic.packets_in += 1;
            rest = &rest[frame.bytes().len()..];
        };
        Ok((bytes.len() - rest.len(), stop))
    }

    /// Acts on any packet but a PUBLISH or PUBREL.
    fn handle_packet(&mut self, slot: u32, packet: Packet) -> Result<(), DisconnectReason> {
        match packet {
            Packet::Ack(ack) => self.queues[slot].handle_ack(ack, &mut self.cx),
            Packet::Subscribe(subscribe) => self.handle_subscribe(slot, &subscribe),
            Packet::Unsubscribe(unsubscribe) => self.handle_unsubscribe(slot, &unsubscribe),
            Packet::PingReq => self.queues[slot]
                .link()
                .answer(&mut self.cx, |dialect, out| dialect.append(out, &Packet::PingResp)),
            Packet::Disconnect(status) => Err(self.handle_disconnect(slot, status)),
            other => Err(DisconnectReason::Unexpected(other.packet_type())),
        }
    }

    /// While a PUBLISH waits, picks out the acknowledgements and pings behind it. Otherwise a
    /// paused publisher could receive nothing, and would take the server for dead.
    fn read_ahead(&mut self, id: ConnectionId) -> Flow {
        let link = self.queues[id.slot].link();
        let Intake::Paused(searched) = link.intake else { unreachable!("only called while paused") };
        let (version, mut input) = (link.dialect.version, take(&mut link.input));
        let (mut kept, mut at) = (searched as usize, searched as usize);
        // A packet that cannot be read is reported in its turn, after those before it.
        while let Ok(Some(frame)) = Frame::split(&input[at..], self.cx.plan.max_packet_size as usize) {
            use PacketType::{Disconnect, PingReq, PubAck, PubComp, PubRec};
            let (length, kind) = (frame.bytes().len(), frame.packet_type());
            if matches!(kind, PubAck | PubRec | PubComp | PingReq) {
                let Ok(packet) = Packet::decode(frame, version) else { break };
                self.cx.traffic.packets_in += 1;
                self.queues[id.slot].link().trace_input(frame, &mut self.cx);
                if let Err(cause) = self.handle_packet(id.slot, packet) {
                    return self.fail(id, cause);
                }
            } else if kind == Disconnect {
                break;
            } else {
                if kept < at {
                    input.copy_within(at..at + length, kept);
                }
                kept += length;
            }
            at += length;
        }
        if kept < at {
            input.copy_within(at.., kept);
        }
        let length = input.len() - (at - kept);
        input.truncate(length);
        let first = Frame::declared_size(&input).ok().flatten().unwrap_or(0);
        let flow = if input.len() < first + READ_AHEAD_BYTES { Flow::Read } else { Flow::Hold };
        let session = &mut self.queues[id.slot];
        session.pump(&mut self.cx);
        let link = session.link();
        (link.input, link.intake) = (input, Intake::Paused(kept as u32));
        session.update_charge();
        flow
    }
}

/// Adds to stored input. Its buffer doubles as it fills, but not past the end of the packet that it begins with.
fn store(input: &mut BytesMut, bytes: &[u8]) {
    let length = input.len() + bytes.len();
    if length > input.capacity() {
        let declared = Frame::declared_size(input).ok().flatten().filter(|&size| size >= length);
        let capacity = declared
            .map_or(length + length / 8, |size| (size + READ_AHEAD_BYTES.min(size / 8)).min(2 * length));
        let mut grown = Vec::from(take(input));
        grown.reserve_exact(capacity - grown.len());
        *input = Bytes::from(grown).into();
    }
    input.extend_from_slice(bytes);
}
