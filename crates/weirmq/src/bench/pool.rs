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

use super::checker::{Stamp, Tally};
use super::publisher::Publisher;
use super::scenario::{Member, Workload};
use crate::client::{Target, Wire, refusal};

/// Stays below the listen backlog of common brokers.
const PARALLEL_HANDSHAKES: usize = 64;
const HANDSHAKE_TIME: Duration = Duration::from_secs(20);
/// Long enough to count as lasting, and short enough to clear up after a run that is killed.
const SESSION_EXPIRY: u32 = 300;
const MAX_LATENCY_SAMPLES: usize = 10_000_000;

pub struct Swarm<'a> {
    target: &'a Target,
    workload: &'a Workload,
    poll: Poll,
    /// Lent out for the length of a turn.
    scratch: Option<(Events, Buffers)>,
    /// `None` once closed.
    clients: Vec<Option<(Wire, Role)>>,
    payload: Vec<u8>,
    /// CONNACKs and SUBACKs yet to come.
    awaited: usize,
    /// When sending began, while it goes on.
    sending_since: Option<Instant>,
    epoch: Instant,
    /// Publishers that may have room again.
    woken: Vec<usize>,
    paced: u64,
    pub publishers: Vec<Publisher>,
    pub tally: Tally,
    /// In nanoseconds.
    pub latencies: Vec<u64>,
    pub disconnects: u64,
    /// Subscriptions that churners have begun while messages were being sent.
    pub churned: usize,
    pub last_progress: Instant,
}

enum Role {
    Publisher(usize),
    Subscriber {
        seat: Option<usize>,
        filters: Vec<String>,
    },
    /// With the filter that it has just now.
    Churner(String),
}

impl<'a> Swarm<'a> {
    pub fn new(target: &'a Target, workload: &'a Workload) -> Result<Self> {
        Ok(Self {
            target,
            workload,
            poll: Poll::new()?,
            scratch: None,
            clients: Vec::new(),
            payload: vec![b'x'; workload.payload],
            awaited: 0,
            sending_since: None,
            epoch: Instant::now(),
            woken: Vec::new(),
            paced: 0,
            publishers: Vec::new(),
            tally: Tally::new(workload),
            latencies: Vec::new(),
            disconnects: 0,
            churned: 0,
            last_progress: Instant::now(),
        })
    }

    pub fn connections(&self) -> usize {
        self.clients.len()
    }

    pub fn add(&mut self, member: Member) -> Result<()> {
        let token = self.clients.len();
        let role = match member {
            Member::Subscriber { seat, filters } => Role::Subscriber { seat, filters },
            Member::Churner => Role::Churner(self.workload.decoy(token)),
            Member::Publisher { topics } => {
                self.publishers.push(Publisher::new(self.publishers.len(), token, topics));
                Role::Publisher(self.publishers.len() - 1)
            }
        };
        let wire = self.connect(token, self.workload.has_lasting_sessions())?;
        self.clients.push(Some((wire, role)));
        Ok(())
    }

    fn connect(&mut self, token: usize, lasting: bool) -> Result<Wire> {
        self.await_handshakes(PARALLEL_HANDSHAKES - 1)?;
        let mut properties = PropertyList::default();
        if lasting {
            properties.push(Property::SessionExpiry, SESSION_EXPIRY);
        }
        let client_id = format!("{}c{token}", self.workload.tag);
        let mut wire = self.target.connect(self.poll.registry(), token)?;
        Connect {
            clean_start: !lasting,
            properties: properties.properties(),
            ..self.target.hello(&client_id)
        }
        .encode(&mut wire.output);
        wire.flush();
        self.awaited += 1;
        Ok(wire)
    }

    /// Runs until at most `allowed` CONNACKs and SUBACKs are outstanding.
    pub fn await_handshakes(&mut self, allowed: usize) -> Result<()> {
        let start = Instant::now();
        while self.awaited > allowed {
            if self.last_progress.max(start).elapsed() > HANDSHAKE_TIME {
                bail!("the broker stopped answering after {} connections", self.clients.len());
            }
            self.turn()?;
        }
        Ok(())
    }

    pub fn start(&mut self) {
        self.sending_since = Some(Instant::now());
        self.woken.extend(0..self.publishers.len());
    }

    pub fn stop(&mut self) {
        self.sending_since = None;
    }

    pub fn is_owed_anything(&self) -> bool {
        self.publishers
            .iter()
            .any(|publisher| publisher.owed(self.workload) > 0 || publisher.unanswered(self.workload) > 0)
    }

    /// Disconnects everyone, and removes any sessions that would outlive the run.
    pub fn leave(mut self) -> Result<()> {
        if self.workload.has_lasting_sessions() {
            self.disconnect_all();
            for token in 0..self.clients.len() {
                let wire = self.connect(token, false)?;
                self.clients[token] = Some((wire, Role::Subscriber { seat: None, filters: Vec::new() }));
            }
            self.await_handshakes(0)?;
        }
        self.disconnect_all();
        Ok(())
    }

    fn disconnect_all(&mut self) {
        for (mut wire, _) in self.clients.iter_mut().filter_map(Option::take) {
            Packet::Disconnect(Status::default()).encode(self.target.version, &mut wire.output);
            wire.flush();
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
        let progress = (self.tally.delivered, self.awaited);
        for event in &events {
            let token = event.token().0;
            let Some((mut wire, mut role)) = self.clients[token].take() else { continue };
            wire.stream.handle_event(event);
            if self.read(&mut wire, &mut role, &mut buffers)? {
                wire.flush();
                self.clients[token] = Some((wire, role));
            }
            self.refill();
        }
        if progress != (self.tally.delivered, self.awaited) {
            self.last_progress = Instant::now();
        }
        self.scratch = Some((events, buffers));
        Ok(())
    }

    /// Returns `false` if the connection has ended.
    fn read(&mut self, wire: &mut Wire, role: &mut Role, buffers: &mut Buffers) -> Result<bool> {
        let mut ending = None;
        while wire.stream.is_readable() && ending.is_none() {
            ending = wire.receive(buffers, |frame, out| {
                self.handle(Packet::decode(frame, self.target.version)?, role, out)
            })?;
        }
        match ending {
            Some(ending) if self.awaited > 0 => bail!("connection {} failed: {ending}", self.clients.len()),
            Some(_) => self.disconnects += 1,
            None => return Ok(true),
        }
        Ok(false)
    }

    fn handle(&mut self, packet: Packet, role: &mut Role, out: &mut Vec<u8>) -> Result<()> {
        let version = self.target.version;
        let mut answer = |kind, packet_id| Ack::new(kind, packet_id).encode(version, out);
        match (packet, role) {
            (Packet::Publish(publish), Role::Subscriber { seat, .. }) => {
                match publish.qos {
                    QoS::AtMostOnce => {}
                    QoS::AtLeastOnce => answer(PacketType::PubAck, publish.packet_id),
                    QoS::ExactlyOnce => answer(PacketType::PubRec, publish.packet_id),
                }
                self.check(&publish, *seat);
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
                self.awaited = self.awaited.saturating_sub(1);
            }
            // The SUBACK takes the CONNACK's place among the answers awaited.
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
                self.awaited = self.awaited.saturating_sub(matches!(packet, Packet::ConnAck(_)).into());
                self.churned += usize::from(self.sending_since.is_some());
                *filter = self.workload.decoy(self.churned);
                subscribe(std::slice::from_ref(filter), self.workload.qos, version, out);
            }
            (Packet::ConnAck(_) | Packet::SubAck(_), _) => self.awaited = self.awaited.saturating_sub(1),
            _ => {}
        }
        Ok(())
    }

    fn check(&mut self, publish: &Publish, seat: Option<usize>) {
        let was_sent = |stamp: &Stamp| {
            self.publishers.get(stamp.publisher as usize).is_some_and(|from| stamp.sequence < from.sent)
        };
        let stamp = Stamp::read(publish.payload)
            .filter(|stamp| publish.payload.len() == self.payload.len() && was_sent(stamp));
        let Some((stamp, seat)) = stamp.zip(seat) else { return self.tally.stray += 1 };
        if self.tally.record(stamp, seat) {
            self.publishers[stamp.publisher as usize].delivered += 1;
            self.wake(stamp.publisher as usize);
            if self.workload.rate.is_some() && self.latencies.len() < MAX_LATENCY_SAMPLES {
                self.latencies.push((self.epoch.elapsed().as_nanos() as u64).saturating_sub(stamp.due));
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
            if self.sending_since.is_some() && self.workload.rate.is_none() {
                self.send(number, self.publishers[number].room(self.workload), 0);
            }
        }
    }

    /// Keeps to the rate, if there is one. A message that the broker's Receive Maximum or a full
    /// socket holds back keeps its due time, so the wait counts as latency.
    fn send_paced(&mut self) -> bool {
        let Some((since, rate)) =
            self.sending_since.zip(self.workload.rate).filter(|_| !self.publishers.is_empty())
        else {
            return false;
        };
        let due = since + Duration::from_secs_f64(self.paced as f64 / rate as f64);
        let publisher = &self.publishers[self.paced as usize % self.publishers.len()];
        let is_clear = self.clients[publisher.token].as_ref().is_none_or(|(wire, _)| wire.output.is_empty());
        if due <= Instant::now()
            && is_clear
            && publisher.unanswered(self.workload) < publisher.receive_maximum
        {
            self.send(publisher.number as usize, 1, (due - self.epoch).as_nanos() as u64);
            self.paced += 1;
        }
        true
    }

    fn send(&mut self, number: usize, count: u32, due: u64) {
        let publisher = &mut self.publishers[number];
        if let Some((wire, _)) = self.clients[publisher.token].as_mut().filter(|_| count > 0) {
            (0..count).for_each(|_| {
                publisher.emit(self.workload, self.target.version, due, &mut self.payload, &mut wire.output)
            });
            wire.flush();
        }
    }
}

fn subscribe(filters: &[String], qos: QoS, version: Version, out: &mut Vec<u8>) {
    let filters = filters.iter().map(|filter| (filter.as_str(), qos.into())).collect();
    Subscribe { packet_id: 1, properties: Properties::NONE, filters }.encode(version, out);
}
