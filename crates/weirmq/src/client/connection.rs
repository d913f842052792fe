//! The MQTT connection of `pub` and `sub`. Its methods block, and keep it alive while they wait.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use clap::Args;
use mio::{Events, Poll, Waker};
use weirmq_codec::{
    Connect, Detail, Frame, MAX_PACKET_BYTES, Packet, Properties, Property, Publish, PublishHead, QoS,
    ReasonCode, Status, Version, Will,
};
use weirmq_net::{Buffers, InputEnd};

use super::properties::{PropertyLists, PropertyTarget};
use super::{PacketStream, Target, parse_field, parse_qos, parse_topic_name, refusal};
use crate::CommandLineError;
use crate::terminal::print_err;

/// How long the broker may take over CONNACK, and over closing after DISCONNECT.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);
const SOCKET_TOKEN: usize = 0;
const WAKER_TOKEN: usize = 1;

#[derive(Args)]
#[command(next_help_heading = "Session")]
pub struct SessionArgs {
    /// The client id [default: a random one]
    #[arg(short, long, value_parser = parse_field)]
    id: Option<String>,
    /// Keep alive, in seconds
    #[arg(short, long, default_value_t = 60, value_name = "SECONDS")]
    keepalive: u16,
    /// Resume the session of this client id, and keep it afterwards
    #[arg(short = 'c', long, requires = "id")]
    disable_clean_session: bool,
    /// How long the broker keeps the session afterwards [default: 0, or for ever with -c]
    #[arg(short = 'x', long, value_name = "SECONDS")]
    session_expiry_interval: Option<u32>,
    /// Unacknowledged messages that the broker may send at once
    #[arg(long, value_name = "N")]
    receive_maximum: Option<u16>,
    /// Where the broker publishes if this client is lost
    #[arg(long, value_name = "TOPIC", value_parser = parse_topic_name)]
    will_topic: Option<String>,
    #[arg(long, value_name = "TEXT", requires = "will_topic", value_parser = parse_field)]
    will_payload: Option<String>,
    #[arg(long, value_name = "QOS", requires = "will_topic", value_parser = parse_qos)]
    will_qos: Option<QoS>,
    #[arg(long, requires = "will_topic")]
    will_retain: bool,
    /// Any MQTT 5 property, as in `-D publish message-expiry-interval 60` or
    /// `-D connect user-property NAME VALUE`
    #[arg(short = 'D', long, num_args = 3..=4, value_names = ["COMMAND", "PROPERTY", "VALUE"])]
    property: Vec<String>,
    /// Describe each packet on standard error, with the broker's limits and reason codes
    #[arg(short, long)]
    debug: bool,
}

impl SessionArgs {
    /// The properties that these flags ask for.
    pub fn properties(&self, version: Version) -> Result<PropertyLists, CommandLineError> {
        let mut lists = PropertyLists::parse(version, &self.property)?;
        lists.add_flag(PropertyTarget::Connect, Property::SessionExpiry, self.session_expiry_interval)?;
        lists.add_flag(PropertyTarget::Connect, Property::ReceiveMaximum, self.receive_maximum)?;
        let has_expiry = lists.of(PropertyTarget::Connect).get(Property::SessionExpiry).is_some();
        let for_ever = self.disable_clean_session && version == Version::V5 && !has_expiry;
        lists.add_flag(PropertyTarget::Connect, Property::SessionExpiry, for_ever.then_some(u32::MAX))?;
        Ok(lists)
    }
}

pub struct Connection {
    version: Version,
    /// The broker's limits, from its CONNACK.
    receive_maximum: u16,
    max_packet_size: usize,
    packets: PacketStream,
    poll: Poll,
    buffers: Buffers,
    arrived: VecDeque<Vec<u8>>,
    ending: Option<InputEnd>,
    describes_packets: bool,
    keep_alive: Duration,
    last_sent: Instant,
    awaits_ping: bool,
}

impl Connection {
    /// Connects, and waits for the broker to accept.
    pub fn open(target: &Target, args: &SessionArgs, lists: &PropertyLists) -> Result<Self> {
        let poll = Poll::new()?;
        let mut connection = Self {
            version: target.version,
            receive_maximum: u16::MAX,
            max_packet_size: MAX_PACKET_BYTES,
            packets: target.connect(poll.registry(), SOCKET_TOKEN)?,
            poll,
            buffers: Buffers::default(),
            arrived: VecDeque::new(),
            ending: None,
            describes_packets: args.debug,
            keep_alive: Duration::ZERO,
            last_sent: Instant::now(),
            awaits_ping: false,
        };
        let client_id = args.id.clone().unwrap_or_else(|| format!("weirmq{:016x}", fastrand::u64(..)));
        let will = args.will_topic.as_deref().map(|topic| Will {
            qos: args.will_qos.unwrap_or_default(),
            retain: args.will_retain,
            properties: lists.of(PropertyTarget::Will),
            topic,
            payload: args.will_payload.as_deref().unwrap_or_default().as_bytes(),
        });
        connection.send(&Packet::Connect(Box::new(Connect {
            clean_start: !args.disable_clean_session,
            keep_alive: args.keepalive,
            properties: lists.of(PropertyTarget::Connect),
            will,
            ..target.connect_packet(&client_id)
        })))?;
        let answer = connection.receive(Some(Instant::now() + RESPONSE_TIMEOUT))?;
        let answer = answer
            .ok_or_else(|| anyhow!("{} sent no CONNACK within {RESPONSE_TIMEOUT:?}", target.endpoint))?;
        let Packet::ConnAck(connack) = connection.decode(&answer)? else {
            bail!("the broker did not answer with CONNACK")
        };
        if connack.code != ReasonCode::SUCCESS {
            bail!("the broker refused the connection: {}", refusal(connack.code, connack.properties));
        }
        let announced = |property, default: u32| connack.properties.number(property).unwrap_or(default);
        connection.receive_maximum = announced(Property::ReceiveMaximum, u16::MAX.into()) as u16;
        connection.max_packet_size =
            MAX_PACKET_BYTES.min(announced(Property::MaximumPacketSize, u32::MAX) as usize);
        connection.keep_alive =
            Duration::from_secs(announced(Property::ServerKeepAlive, args.keepalive.into()).into());
        Ok(connection)
    }

    pub fn receive_maximum(&self) -> u16 {
        self.receive_maximum
    }

    /// Lets another thread end a wait in [`Self::receive`].
    pub fn waker(&self) -> Result<Waker> {
        Ok(Waker::new(self.poll.registry(), mio::Token(WAKER_TOKEN))?)
    }

    pub fn send(&mut self, packet: &Packet) -> Result<()> {
        let size = match packet {
            // It may be too large for MQTT to encode at all.
            Packet::Publish(publish) => publish_size(publish, self.version),
            _ => packet.to_bytes(self.version).len(),
        };
        let (kind, limit) = (packet.packet_type(), self.max_packet_size);
        if size > limit {
            let whose = if limit == MAX_PACKET_BYTES { "MQTT's" } else { "the broker's" };
            bail!("a {kind} of {size} bytes with its header is over {whose} Maximum Packet Size of {limit}");
        }
        if self.describes_packets {
            print_err(format_args!("> {}", weirmq_codec::describe(packet, Detail::All)));
        }
        self.packets.output.extend(packet.to_bytes(self.version));
        self.last_sent = Instant::now();
        Ok(())
    }

    /// Writes what the socket will take, and returns whether that was everything.
    pub fn flush(&mut self) -> bool {
        self.packets.flush()
    }

    pub fn decode<'a>(&self, bytes: &'a [u8]) -> Result<Packet<'a>> {
        let frame = Frame::split(bytes, MAX_PACKET_BYTES)?.expect("it is a whole packet");
        Packet::decode(frame, self.version).map_err(|error| anyhow!("the broker sent a bad packet: {error}"))
    }

    /// Waits for the next packet until the deadline.
    pub fn receive(&mut self, deadline: Option<Instant>) -> Result<Option<Vec<u8>>> {
        while deadline.is_none_or(|deadline| Instant::now() < deadline) {
            if let Some(packet) = self.turn(deadline)? {
                return Ok(Some(packet));
            }
        }
        Ok(None)
    }

    /// Like [`Self::receive`], but it also returns when woken or when more can be written.
    pub fn turn(&mut self, deadline: Option<Instant>) -> Result<Option<Vec<u8>>> {
        if self.arrived.is_empty() {
            match self.ending.take() {
                Some(ending) => return Err(self.packets.explain(ending)),
                None => self.poll_socket(deadline)?,
            }
        }
        let Some(bytes) = self.arrived.pop_front() else { return Ok(None) };
        let packet = self.decode(&bytes)?;
        if self.describes_packets {
            print_err(format_args!("< {}", weirmq_codec::describe(&packet, Detail::All)));
        }
        self.awaits_ping = false;
        if let Packet::Disconnect(status) = packet {
            bail!("the broker disconnected: {}", refusal(status.code, status.properties));
        }
        Ok(Some(bytes))
    }

    /// Sends a ping if one is due. Otherwise writes the output, waits for an event and reads once.
    fn poll_socket(&mut self, deadline: Option<Instant>) -> Result<()> {
        let ping_at = (!self.keep_alive.is_zero()).then(|| self.last_sent + self.keep_alive);
        if ping_at.is_some_and(|at| at <= Instant::now()) {
            if self.awaits_ping {
                bail!("the broker has stopped answering");
            }
            self.awaits_ping = true;
            return self.send(&Packet::PingReq);
        }
        self.packets.flush();
        if !self.packets.stream.is_readable() {
            let timeout = deadline
                .into_iter()
                .chain(ping_at)
                .min()
                .map(|at| at.saturating_duration_since(Instant::now()));
            let mut events = Events::with_capacity(2);
            if let Err(error) = self.poll.poll(&mut events, timeout)
                && error.kind() != ErrorKind::Interrupted
            {
                return Err(error.into());
            }
            for event in &events {
                if event.token().0 == SOCKET_TOKEN {
                    self.packets.stream.handle_event(event);
                }
            }
        }
        if self.packets.stream.is_readable() {
            self.ending = self.packets.receive(&mut self.buffers, |frame, _| {
                self.arrived.push_back(frame.bytes().into());
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Sends DISCONNECT, and waits for the broker to close, which shows that it has read everything.
    pub fn close(mut self, lists: &PropertyLists) -> Result<()> {
        self.send(&Packet::Disconnect(Status {
            code: ReasonCode::SUCCESS,
            properties: lists.of(PropertyTarget::Disconnect),
        }))?;
        self.keep_alive = Duration::ZERO;
        let mut deadline = Instant::now() + RESPONSE_TIMEOUT;
        let mut is_finished = false;
        while self.ending.is_none() || !self.arrived.is_empty() {
            if !self.packets.flush() {
                deadline = Instant::now() + RESPONSE_TIMEOUT;
            } else if !is_finished {
                is_finished = self.packets.stream.finish();
            }
            self.turn(Some(deadline))?;
            if Instant::now() >= deadline {
                break;
            }
        }
        if self.packets.output.is_empty() {
            Ok(())
        } else {
            bail!("the connection ended before everything was sent")
        }
    }
}

/// The size of the whole packet, as Maximum Packet Size counts it.
fn publish_size(publish: &Publish, version: Version) -> usize {
    let Publish { dup, qos, retain, topic, packet_id, properties, payload } = *publish;
    let head = PublishHead {
        version,
        dup,
        qos,
        retain,
        topic,
        packet_id,
        own_properties: Properties::NONE,
        shared_properties_len: properties.as_bytes().len(),
        payload_len: payload.len(),
    };
    head.packet_len()
}
