//! `weirmq pub`.

use std::collections::HashSet;
use std::ffi::OsString;
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::{ArgGroup, Args};
use weirmq_codec::{Ack, Packet, PacketType, Property, Publish, QoS};

use super::connection::{Connection, SessionArgs};
use super::properties::{PropertyLists, PropertyTarget};
use super::{Target, TargetArgs, parse_qos, parse_seconds, parse_topic_name, refusal};
use crate::CommandLineError;

#[derive(Args)]
#[command(group = ArgGroup::new("payload").required(true))]
// `pub` prints no topics, so -v has nothing else to mean here.
#[command(mut_arg("debug", |flag| flag.visible_short_alias('v').visible_alias("verbose").overrides_with("debug")))]
pub struct PubArgs {
    /// The topic to publish on
    #[arg(short, long, value_parser = parse_topic_name)]
    topic: Option<String>,
    /// Send this text
    #[arg(short, long, group = "payload", allow_hyphen_values = true)]
    message: Option<OsString>,
    /// Send this file
    #[arg(short, long, group = "payload")]
    file: Option<PathBuf>,
    /// Send all of standard input as one message
    #[arg(short, long, group = "payload")]
    stdin_file: bool,
    /// Send each line of standard input as it comes
    #[arg(short = 'l', long, group = "payload", conflicts_with = "repeat")]
    stdin_line: bool,
    /// Send an empty message. With -r it clears the retained one
    #[arg(short, long, group = "payload")]
    null_message: bool,
    #[arg(short, long, default_value = "0", value_parser = parse_qos)]
    qos: QoS,
    /// Have the broker keep it for later subscribers
    #[arg(short, long)]
    retain: bool,
    /// Send it this many times
    #[arg(long, value_name = "N", default_value_t = 1)]
    repeat: usize,
    /// Wait this long between them
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = parse_seconds)]
    repeat_delay: Duration,
    #[command(flatten)]
    properties: MessageProperties,
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    session: SessionArgs,
}

#[derive(Args)]
#[command(next_help_heading = "MQTT 5 properties")]
struct MessageProperties {
    /// May be repeated
    #[arg(long, value_name = "NAME=VALUE")]
    user_property: Vec<String>,
    /// Drop the message if it is undelivered after this long
    #[arg(long, visible_alias = "message-expiry-interval", value_name = "SECONDS")]
    message_expiry: Option<u32>,
    #[arg(long, value_name = "TYPE")]
    content_type: Option<String>,
    /// Where to send the answer
    #[arg(long, value_name = "TOPIC", value_parser = parse_topic_name)]
    response_topic: Option<String>,
    /// For the answer to repeat
    #[arg(long, value_name = "TEXT")]
    correlation_data: Option<String>,
}

impl MessageProperties {
    fn add_to(&self, lists: &mut PropertyLists) -> Result<(), CommandLineError> {
        lists.add_flag(PropertyTarget::Publish, Property::MessageExpiry, self.message_expiry)?;
        lists.add_flag(PropertyTarget::Publish, Property::ContentType, self.content_type.as_ref())?;
        lists.add_flag(PropertyTarget::Publish, Property::ResponseTopic, self.response_topic.as_ref())?;
        lists.add_flag(PropertyTarget::Publish, Property::CorrelationData, self.correlation_data.as_ref())?;
        for pair in &self.user_property {
            let (name, value) = pair
                .split_once('=')
                .ok_or_else(|| CommandLineError(format!("write --user-property {pair}=VALUE")))?;
            lists.add(PropertyTarget::Publish, Property::User, &[name, value])?;
        }
        Ok(())
    }
}

pub fn publish(args: &PubArgs) -> Result<()> {
    let target = Target::new(&args.target)?;
    let topic = args
        .topic
        .as_deref()
        .or(target.topic())
        .ok_or_else(|| CommandLineError("name a topic with -t".into()))?;
    let mut lists = args.session.properties(target.version)?;
    args.properties.add_to(&mut lists)?;
    let payloads = payloads(args)?;
    let mut connection = Connection::open(&target, &args.session, &lists)?;
    let source = spawn_reader(payloads, connection.waker()?);
    let template = Publish {
        qos: args.qos,
        retain: args.retain,
        topic: topic.as_bytes(),
        properties: lists.of(PropertyTarget::Publish),
        ..Publish::default()
    };
    let mut in_flight = InFlight::default();
    loop {
        if in_flight.ids.len() < connection.receive_maximum().into() && connection.flush() {
            match source.payloads.try_recv() {
                Ok(payload) => {
                    let payload = payload.context("cannot read standard input")?;
                    let packet_id = if args.qos.needs_ack() { in_flight.begin() } else { 0 };
                    connection.send(&Packet::Publish(Publish {
                        packet_id,
                        payload: &payload,
                        ..template
                    }))?;
                    continue;
                }
                Err(TryRecvError::Disconnected) if in_flight.ids.is_empty() => break,
                Err(_) => {}
            }
        }
        if let Some(bytes) = connection.turn(None)?
            && let Packet::Ack(ack) = connection.decode(&bytes)?
        {
            in_flight.handle_ack(ack, &mut connection)?;
        }
    }
    connection.close(&lists)?;
    if let Some(refusal) = in_flight.refusal {
        bail!("the broker refused a message: {refusal}");
    }
    Ok(())
}

/// The publishes that the broker has yet to acknowledge in full.
#[derive(Default)]
struct InFlight {
    ids: HashSet<u16>,
    last_id: u16,
    /// The first failure.
    refusal: Option<String>,
}

impl InFlight {
    fn begin(&mut self) -> u16 {
        loop {
            self.last_id = self.last_id % u16::MAX + 1;
            if self.ids.insert(self.last_id) {
                return self.last_id;
            }
        }
    }

    fn handle_ack(&mut self, ack: Ack, connection: &mut Connection) -> Result<()> {
        if ack.status.code.is_failure() {
            self.refusal.get_or_insert_with(|| refusal(ack.status.code, ack.status.properties));
        } else if ack.kind == PacketType::PubRec {
            return connection.send(&Packet::Ack(Ack::new(PacketType::PubRel, ack.packet_id)));
        }
        if ack.kind != PacketType::PubRel {
            self.ids.remove(&ack.packet_id);
        }
        Ok(())
    }
}

type Payloads = Box<dyn Iterator<Item = io::Result<Vec<u8>>> + Send>;

fn payloads(args: &PubArgs) -> Result<Payloads> {
    if args.stdin_line {
        let lines = io::BufReader::new(io::stdin()).split(b'\n');
        return Ok(Box::new(
            lines.map(|line| line.map(|line| line.strip_suffix(b"\r").unwrap_or(&line).into())),
        ));
    }
    let mut payload = args.message.as_ref().map(|text| text.as_bytes().to_vec()).unwrap_or_default();
    if let Some(path) = &args.file {
        payload = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    } else if args.stdin_file {
        io::stdin().read_to_end(&mut payload).context("cannot read standard input")?;
    }
    let delay = args.repeat_delay;
    Ok(Box::new((0..args.repeat).map(move |index| {
        if index > 0 {
            std::thread::sleep(delay);
        }
        Ok(payload.clone())
    })))
}

struct PayloadSource {
    payloads: Receiver<io::Result<Vec<u8>>>,
    /// A wake-up is lost if its waker is closed before the poll has seen it.
    _waker: std::sync::Arc<mio::Waker>,
}

/// Reads the payloads on another thread, so that the connection stays alive while they are slow to come.
fn spawn_reader(payloads: Payloads, waker: mio::Waker) -> PayloadSource {
    let (sender, receiver) = mpsc::sync_channel(16);
    let waker = std::sync::Arc::new(waker);
    let source = PayloadSource { payloads: receiver, _waker: waker.clone() };
    std::thread::spawn(move || {
        for payload in payloads {
            if sender.send(payload).is_err() || waker.wake().is_err() {
                break;
            }
        }
        drop(sender);
        waker.wake()
    });
    source
}
