//! One MQTT connection, driven by a command that waits on nothing else.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use clap::Args;
use mio::{Events, Poll, Waker};
use weirmq_codec::{
    Connect, Detail, Frame, MAX_PACKET_BYTES, Packet, Property, QoS, ReasonCode, Status, Version, Will,
};
use weirmq_net::{Buffers, InputEnd};

use super::properties::{Command, Lists};
use super::{Target, Wire, field, qos, refusal, topic_name};
use crate::WrongCall;
use crate::terminal::note;

/// How long the broker may take over CONNACK, and over closing after DISCONNECT.
const ANSWER_TIME: Duration = Duration::from_secs(10);

#[derive(Args)]
#[command(next_help_heading = "Session")]
pub struct SessionArgs {
    /// The client id [default: a random one]
    #[arg(short, long, value_parser = field)]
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
    #[arg(long, value_name = "TOPIC", value_parser = topic_name)]
    will_topic: Option<String>,
    #[arg(long, value_name = "TEXT", requires = "will_topic", value_parser = field)]
    will_payload: Option<String>,
    #[arg(long, value_name = "QOS", requires = "will_topic", value_parser = qos)]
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
    pub fn properties(&self, version: Version) -> Result<Lists, WrongCall> {
        let mut lists = Lists::parse(version, &self.property)?;
        lists.add_flag(Command::Connect, Property::SessionExpiry, self.session_expiry_interval)?;
        lists.add_flag(Command::Connect, Property::ReceiveMaximum, self.receive_maximum)?;
        let has_expiry = lists.of(Command::Connect).get(Property::SessionExpiry).is_some();
        let for_ever = self.disable_clean_session && version == Version::V5 && !has_expiry;
        lists.add_flag(Command::Connect, Property::SessionExpiry, for_ever.then_some(u32::MAX))?;
        Ok(lists)
    }
}

pub struct Session {
    pub version: Version,
    /// From the CONNACK.
    pub receive_maximum: u16,
    pub max_packet_size: usize,
    wire: Wire,
    poll: Poll,
    buffers: Buffers,
    arrived: VecDeque<Vec<u8>>,
    ending: Option<InputEnd>,
    verbose: bool,
    keep_alive: Duration,
    last_sent: Instant,
    awaits_ping: bool,
}

impl Session {
    /// Connects, and waits for the broker to accept.
    pub fn open(target: &Target, args: &SessionArgs, lists: &Lists, verbose: bool) -> Result<Self> {
        let poll = Poll::new()?;
        let mut session = Self {
            version: target.version,
            receive_maximum: u16::MAX,
            max_packet_size: MAX_PACKET_BYTES,
            wire: target.connect(poll.registry(), 0)?,
            poll,
            buffers: Buffers::default(),
            arrived: VecDeque::new(),
            ending: None,
            verbose: verbose || args.debug,
            keep_alive: Duration::ZERO,
            last_sent: Instant::now(),
            awaits_ping: false,
        };
        let client_id = args.id.clone().unwrap_or_else(|| format!("weirmq{:016x}", fastrand::u64(..)));
        let will = args.will_topic.as_deref().map(|topic| Will {
            qos: args.will_qos.unwrap_or_default(),
            retain: args.will_retain,
            properties: lists.of(Command::Will),
            topic,
            payload: args.will_payload.as_deref().unwrap_or_default().as_bytes(),
        });
        session.send(&Packet::Connect(Box::new(Connect {
            clean_start: !args.disable_clean_session,
            keep_alive: args.keepalive,
            properties: lists.of(Command::Connect),
            will,
            ..target.hello(&client_id)
        })))?;
        let answer = session.receive(Some(Instant::now() + ANSWER_TIME))?;
        let answer =
            answer.ok_or_else(|| anyhow!("{} sent no CONNACK within {ANSWER_TIME:?}", target.endpoint))?;
        let Packet::ConnAck(connack) = session.decode(&answer)? else {
            bail!("the broker did not answer with CONNACK")
        };
        if connack.code != ReasonCode::SUCCESS {
            bail!("the broker refused the connection: {}", refusal(connack.code, connack.properties));
        }
        let announced = |property, default: u32| connack.properties.number(property).unwrap_or(default);
        session.receive_maximum = announced(Property::ReceiveMaximum, u16::MAX.into()) as u16;
        session.max_packet_size =
            MAX_PACKET_BYTES.min(announced(Property::MaximumPacketSize, u32::MAX) as usize);
        session.keep_alive =
            Duration::from_secs(announced(Property::ServerKeepAlive, args.keepalive.into()).into());
        Ok(session)
    }

    /// Lets another thread end a wait in [`Self::receive`].
    pub fn waker(&self) -> Result<Waker> {
        Ok(Waker::new(self.poll.registry(), mio::Token(1))?)
    }

    pub fn send(&mut self, packet: &Packet) -> Result<()> {
        let (bytes, limit) = (packet.to_bytes(self.version), self.max_packet_size);
        if bytes.len() > limit {
            bail!(
                "a {} of {} bytes is over the broker's Maximum Packet Size of {limit}",
                packet.packet_type(),
                bytes.len()
            );
        }
        if self.verbose {
            note(format_args!("> {}", weirmq_codec::describe(packet, Detail::All)));
        }
        self.wire.output.extend(bytes);
        self.last_sent = Instant::now();
        Ok(())
    }

    /// Writes what the socket will take, and says whether that was everything.
    pub fn flush(&mut self) -> bool {
        self.wire.flush()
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
                Some(InputEnd::Closed) => bail!("the broker closed the connection"),
                Some(InputEnd::Tls(error @ rustls::Error::InvalidCertificate(_))) => {
                    bail!(
                        "cannot trust the broker: {error}. Check the host name, and name its authority with --cafile"
                    );
                }
                Some(ending) => bail!("the connection failed: {ending}"),
                None => self.exchange(deadline)?,
            }
        }
        let Some(bytes) = self.arrived.pop_front() else { return Ok(None) };
        let packet = self.decode(&bytes)?;
        if self.verbose {
            note(format_args!("< {}", weirmq_codec::describe(&packet, Detail::All)));
        }
        self.awaits_ping = false;
        if let Packet::Disconnect(status) = packet {
            bail!("the broker disconnected: {}", refusal(status.code, status.properties));
        }
        Ok(Some(bytes))
    }

    fn exchange(&mut self, deadline: Option<Instant>) -> Result<()> {
        let ping_at = (!self.keep_alive.is_zero()).then(|| self.last_sent + self.keep_alive);
        if ping_at.is_some_and(|at| at <= Instant::now()) {
            if std::mem::replace(&mut self.awaits_ping, true) {
                bail!("the broker has stopped answering");
            }
            return self.send(&Packet::PingReq);
        }
        self.wire.flush();
        if !self.wire.stream.is_readable() {
            let timeout = deadline
                .into_iter()
                .chain(ping_at)
                .min()
                .map(|at| at.saturating_duration_since(Instant::now()));
            let mut events = Events::with_capacity(2);
            self.poll
                .poll(&mut events, timeout)
                .or_else(|error| if error.kind() == ErrorKind::Interrupted { Ok(()) } else { Err(error) })?;
            events
                .iter()
                .filter(|event| event.token().0 == 0)
                .for_each(|event| _ = self.wire.stream.handle_event(event));
        }
        if self.wire.stream.is_readable() {
            self.ending = self.wire.receive(&mut self.buffers, |frame, _| {
                self.arrived.push_back(frame.bytes().into());
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Sends DISCONNECT, and waits for the broker to close, which shows that it has read everything.
    pub fn close(mut self, lists: &Lists) -> Result<()> {
        self.send(&Packet::Disconnect(Status {
            code: ReasonCode::SUCCESS,
            properties: lists.of(Command::Disconnect),
        }))?;
        self.keep_alive = Duration::ZERO;
        let (mut deadline, mut is_finished) = (Instant::now() + ANSWER_TIME, false);
        while self.ending.is_none() || !self.arrived.is_empty() {
            if !self.wire.flush() {
                deadline = Instant::now() + ANSWER_TIME;
            } else if !is_finished {
                is_finished = self.wire.stream.finish();
            }
            self.turn(Some(deadline))?;
            if Instant::now() >= deadline {
                break;
            }
        }
        if self.wire.output.is_empty() {
            Ok(())
        } else {
            bail!("the connection ended before everything was sent")
        }
    }
}
