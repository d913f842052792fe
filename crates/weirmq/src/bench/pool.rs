//! All the connections of a run, on one event loop.

use std::io::ErrorKind;
use std::mem::take;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use mio::{Events, Poll};
use weirmq_codec::{
    Ack, Connect, Packet, PacketType, Properties, Property, PropertyList, Publish, QoS, ReasonCode, Status,
    Subscribe, Unsubscribe, Version,
};
use weirmq_net::Buffers;

use super::checker::{Counts, DeliveryChecker, Outcome, PayloadHeader};
use super::pacer::Pacer;
use super::publisher::Publisher;
use super::scenario::{ClientSpec, Workload};
use super::stats::Stats;
use crate::client::{PacketStream, Target, refusal};

/// Stays below the listen backlog of common brokers.
pub const PARALLEL_HANDSHAKES: usize = 64;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
/// A run that has fallen behind its rate still reads this often.
const MAX_SENDING_TIME: Duration = Duration::from_millis(1);
/// Long enough for brokers to treat the session as persistent, and short enough to clean up after a
/// killed run.
pub const SESSION_EXPIRY: u32 = 300;

pub struct ClientPool<'a> {
    target: &'a Target,
    workload: &'a Workload,
    poll: Poll,
    /// Taken out while [`Self::turn`] runs, so that it can call other methods.
    scratch: Option<(Events, Buffers)>,
    /// `None` once closed.
    clients: Vec<Option<(PacketStream, Role)>>,
    payload: Vec<u8>,
    /// Connections that wait for their CONNACK, or for the SUBACK that follows it.
    pending_handshakes: usize,
    pacer: Pacer,
    /// Publishers that may have room again.
    woken: Vec<usize>,
    publishers: Vec<Publisher>,
    checker: DeliveryChecker,
    stats: Stats,
    /// When the latest delivery, CONNACK or SUBACK arrived.
    last_progress: Instant,
}

#[derive(PartialEq)]
enum ConnectionState {
    Open,
    Ended,
}

enum Role {
    Publisher(usize),
    Subscriber {
        number: Option<usize>,
        filters: Vec<String>,
    },
    /// With its current filter.
    Churner(String),
}

impl<'a> ClientPool<'a> {
    pub fn new(target: &'a Target, workload: &'a Workload) -> Result<Self> {
        Ok(Self {
            target,
            workload,
            poll: Poll::new()?,
            scratch: None,
            clients: Vec::new(),
            payload: vec![b'x'; workload.payload],
            pending_handshakes: 0,
            pacer: Pacer::new(),
            woken: Vec::new(),
            publishers: Vec::new(),
            checker: DeliveryChecker::new(workload),
            stats: Stats::default(),
            last_progress: Instant::now(),
        })
    }

    pub fn connections(&self) -> usize {
        self.clients.len()
    }

    pub fn publishers(&self) -> &[Publisher] {
        &self.publishers
    }

    pub fn counts(&self) -> Counts {
        self.checker.counts()
    }

    pub fn stats(&mut self) -> &mut Stats {
        &mut self.stats
    }

    pub fn last_progress(&self) -> Instant {
        self.last_progress
    }

    pub fn add(&mut self, spec: ClientSpec) -> Result<()> {
        let token = self.clients.len();
        let role = match spec {
            ClientSpec::Subscriber { number, filters } => Role::Subscriber { number, filters },
            ClientSpec::Churner => Role::Churner(self.workload.decoy(token)),
            ClientSpec::Publisher { topics } => {
                self.publishers.push(Publisher::new(self.publishers.len(), token, topics));
                Role::Publisher(self.publishers.len() - 1)
            }
        };
        let packets = self.connect(token, self.workload.has_persistent_sessions())?;
        self.clients.push(Some((packets, role)));
        Ok(())
    }

    fn connect(&mut self, token: usize, is_persistent: bool) -> Result<PacketStream> {
        self.await_handshakes(PARALLEL_HANDSHAKES - 1)?;
        let mut properties = PropertyList::default();
        if is_persistent {
            properties.push(Property::SessionExpiry, SESSION_EXPIRY);
        }
        let client_id = format!("{}c{token}", self.workload.tag);
        let mut packets = self.target.connect(self.poll.registry(), token)?;
        Connect {
            clean_start: !is_persistent,
            properties: properties.properties(),
            ..self.target.connect_packet(&client_id)
        }
        .encode(&mut packets.output);
        packets.flush();
        self.pending_handshakes += 1;
        Ok(packets)
    }

    /// Runs until at most `allowed` CONNACKs and SUBACKs are outstanding.
    pub fn await_handshakes(&mut self, allowed: usize) -> Result<()> {
        let start = Instant::now();
        while self.pending_handshakes > allowed {
            if self.last_progress.max(start).elapsed() > HANDSHAKE_TIMEOUT {
                bail!("the broker stopped answering after {} connections", self.clients.len());
            }
            self.turn()?;
        }
        Ok(())
    }

    pub fn start(&mut self) {
        self.pacer.start();
        self.woken.extend(0..self.publishers.len());
    }

    pub fn stop(&mut self) {
        self.pacer.stop();
    }

    pub fn has_outstanding(&self) -> bool {
        self.publishers.iter().any(|publisher| {
            publisher.undelivered(self.workload) > 0 || publisher.unanswered(self.workload) > 0
        })
    }

    /// Disconnects everyone, and removes any sessions that would outlive the run.
    pub fn close(mut self) -> Result<()> {
        if self.workload.has_persistent_sessions() {
            self.disconnect_all();
            for token in 0..self.clients.len() {
                let packets = self.connect(token, false)?;
                self.clients[token] = Some((packets, Role::Subscriber { number: None, filters: Vec::new() }));
            }
            self.await_handshakes(0)?;
        }
        self.disconnect_all();
        Ok(())
    }

    fn disconnect_all(&mut self) {
        for (mut packets, _) in self.clients.iter_mut().filter_map(Option::take) {
            Packet::Disconnect(Status::default()).encode(self.target.version, &mut packets.output);
            packets.flush();
        }
    }

    /// Sends what is due, waits briefly, and handles what has come.
    pub fn turn(&mut self) -> Result<()> {
        // A timed wait is too coarse to keep to a rate, so a paced run spins.
        let is_paced = self.send_paced();
        self.refill();
        let (mut events, mut buffers) =
            self.scratch.take().unwrap_or_else(|| (Events::with_capacity(1024), Buffers::default()));
        match self.poll.poll(&mut events, Some(Duration::from_millis(if is_paced { 0 } else { 10 }))) {
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error.into()),
            _ => {}
        }
        let progress = (self.counts().delivered, self.pending_handshakes);
        for event in &events {
            let token = event.token().0;
            let Some((mut packets, mut role)) = self.clients[token].take() else { continue };
            packets.stream.handle_event(event);
            if self.read(&mut packets, &mut role, &mut buffers)? == ConnectionState::Open {
                packets.flush();
                self.clients[token] = Some((packets, role));
            }
            self.refill();
        }
        if progress != (self.counts().delivered, self.pending_handshakes) {
            self.last_progress = Instant::now();
        }
        self.scratch = Some((events, buffers));
        Ok(())
    }

    /// Handles all that has arrived on a connection.
    fn read(
        &mut self,
        packets: &mut PacketStream,
        role: &mut Role,
        buffers: &mut Buffers,
    ) -> Result<ConnectionState> {
        let mut ending = None;
        while packets.stream.is_readable() && ending.is_none() {
            ending = packets.receive(buffers, |frame, out| {
                self.handle(Packet::decode(frame, self.target.version)?, role, out)
            })?;
        }
        let Some(ending) = ending else { return Ok(ConnectionState::Open) };
        if self.pending_handshakes > 0 {
            return Err(packets
                .explain(ending)
                .context(format!("after opening {} connections", self.clients.len())));
        }
        self.stats.record_disconnect();
        Ok(ConnectionState::Ended)
    }

    fn handle(&mut self, packet: Packet, role: &mut Role, out: &mut Vec<u8>) -> Result<()> {
        let version = self.target.version;
        let mut answer = |kind, packet_id| Ack::new(kind, packet_id).encode(version, out);
        match (packet, role) {
            (Packet::Publish(publish), Role::Subscriber { number, .. }) => {
                match publish.qos {
                    QoS::AtMostOnce => {}
                    QoS::AtLeastOnce => answer(PacketType::PubAck, publish.packet_id),
                    QoS::ExactlyOnce => answer(PacketType::PubRec, publish.packet_id),
                }
                self.check(&publish, *number);
            }
            (Packet::Ack(ack), _) if ack.kind == PacketType::PubRel => {
                answer(PacketType::PubComp, ack.packet_id)
            }
            (Packet::Ack(ack), _) if ack.kind == PacketType::PubRec && !ack.status.code.is_failure() => {
                answer(PacketType::PubRel, ack.packet_id);
            }
            (Packet::Ack(ack), &mut Role::Publisher(number)) => {
                self.publishers[number].answered += 1;
                self.publishers[number].refused += u32::from(ack.status.code.is_failure());
                self.wake(number);
            }
            (Packet::ConnAck(connack), _) if connack.code != ReasonCode::SUCCESS => {
                bail!("the broker refused a connection: {}", refusal(connack.code, connack.properties));
            }
            (Packet::ConnAck(connack), &mut Role::Publisher(number)) => {
                self.publishers[number].receive_maximum =
                    connack.properties.number(Property::ReceiveMaximum).unwrap_or(65_535);
                self.pending_handshakes = self.pending_handshakes.saturating_sub(1);
            }
            // The handshake stays pending until the SUBACK.
            (Packet::ConnAck(_), Role::Subscriber { filters, .. }) if !filters.is_empty() => {
                subscribe(&take(filters), self.workload.qos, version, out);
            }
            (Packet::SubAck(ack), _) if let Some(&code) = ack.codes.iter().find(|code| code.is_failure()) => {
                bail!("the broker refused a subscription: {}", refusal(code, ack.properties));
            }
            (Packet::SubAck(ack), Role::Churner(filter)) if ack.kind == PacketType::SubAck => {
                Unsubscribe { packet_id: 2, properties: Properties::NONE, filters: vec![filter] }
                    .encode(version, out);
            }
            (packet @ (Packet::ConnAck(_) | Packet::SubAck(_)), Role::Churner(filter)) => {
                if matches!(packet, Packet::ConnAck(_)) {
                    self.pending_handshakes = self.pending_handshakes.saturating_sub(1);
                }
                if self.pacer.is_sending() {
                    self.stats.record_subscription();
                }
                *filter = self.workload.decoy(self.stats.subscriptions());
                subscribe(std::slice::from_ref(filter), self.workload.qos, version, out);
            }
            (Packet::ConnAck(_) | Packet::SubAck(_), _) => {
                self.pending_handshakes = self.pending_handshakes.saturating_sub(1)
            }
            _ => {}
        }
        Ok(())
    }

    fn check(&mut self, publish: &Publish, number: Option<usize>) {
        let was_sent = |header: &PayloadHeader| {
            self.publishers.get(header.publisher as usize).is_some_and(|from| header.sequence < from.sent)
        };
        let header = PayloadHeader::read(publish.payload)
            .filter(|header| publish.payload.len() == self.payload.len() && was_sent(header));
        let Some((header, number)) = header.zip(number) else {
            self.checker.record_stray();
            return;
        };
        if self.checker.record(header, number) == Outcome::Delivered {
            self.publishers[header.publisher as usize].delivered += 1;
            self.wake(header.publisher as usize);
            if self.workload.rate.is_some() && self.stats.has_room_for_latency() {
                self.stats.record_latency(self.pacer.timestamp(Instant::now()).saturating_sub(header.due));
            }
        }
    }

    fn wake(&mut self, publisher: usize) {
        if self.woken.last() != Some(&publisher) {
            self.woken.push(publisher);
        }
    }

    /// Without a rate, each publisher keeps its window full.
    fn refill(&mut self) {
        while let Some(number) = self.woken.pop() {
            if self.pacer.is_sending() && self.workload.rate.is_none() {
                self.send(number, self.publishers[number].room(self.workload), 0);
            }
        }
    }

    /// Keeps to the rate, if there is one. A message that the broker's Receive Maximum or a full
    /// socket holds back keeps its due time, so the wait counts as latency. Returns whether the run
    /// is sending at a fixed rate.
    fn send_paced(&mut self) -> bool {
        let Some(rate) = self.workload.rate.filter(|_| !self.publishers.is_empty()) else { return false };
        let now = Instant::now();
        while let Some(due) = self.pacer.next_due(rate).filter(|due| *due <= now) {
            let publisher = &self.publishers[self.pacer.next_publisher(self.publishers.len())];
            let is_flushed =
                self.clients[publisher.token].as_ref().is_none_or(|(packets, _)| packets.output.is_empty());
            if !is_flushed || publisher.unanswered(self.workload) >= publisher.receive_maximum {
                break;
            }
            self.send(publisher.number as usize, 1, self.pacer.timestamp(due));
            self.pacer.record_sent();
            if now.elapsed() > MAX_SENDING_TIME {
                break;
            }
        }
        self.pacer.is_sending()
    }

    fn send(&mut self, number: usize, count: u32, due: u64) {
        let publisher = &mut self.publishers[number];
        if count > 0
            && let Some((packets, _)) = &mut self.clients[publisher.token]
        {
            for _ in 0..count {
                publisher.encode_next(
                    self.workload,
                    self.target.version,
                    due,
                    &mut self.payload,
                    &mut packets.output,
                );
            }
            packets.flush();
        }
    }
}

pub fn subscribe(filters: &[String], qos: QoS, version: Version, out: &mut Vec<u8>) {
    let filters = filters.iter().map(|filter| (filter.as_str(), qos.into())).collect();
    Subscribe { packet_id: 1, properties: Properties::NONE, filters }.encode(version, out);
}
