//! `weirmq sub`.

use std::collections::{HashMap, HashSet};
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::Args;
use serde_json::json;
use weirmq_codec::{
    Ack, Packet, PacketType, Property, Publish, QoS, RetainHandling, SubAck, Subscribe, SubscriptionOptions,
    Value, Version,
};

use super::connection::{Connection, SessionArgs};
use super::properties::PropertyTarget;
use super::{Target, TargetArgs, parse_field, parse_qos, parse_seconds, refusal};
use crate::CommandLineError;
use crate::terminal::{escaped, print_err};

#[derive(Args)]
pub struct SubArgs {
    /// A topic filter. May be repeated
    #[arg(short, long, value_name = "FILTER", value_parser = parse_field)]
    topic: Vec<String>,
    #[arg(short, long, default_value = "0", value_parser = parse_qos)]
    qos: QoS,
    /// Leave out messages published under this client id
    #[arg(long)]
    no_local: bool,
    /// Keep the retain flag on live messages
    #[arg(long)]
    retain_as_published: bool,
    /// Send retained messages: 0 always, 1 only for a new subscription, 2 never
    #[arg(long, value_name = "0|1|2", default_value = "0", value_parser = parse_retain_handling)]
    retain_handling: RetainHandling,
    /// A number that the broker puts on each message of these subscriptions
    #[arg(long, value_name = "N")]
    subscription_id: Option<u32>,
    /// Exit after this many messages
    #[arg(short = 'C', long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Exit after this long. It is a failure if -C has not been reached
    #[arg(short = 'W', long, value_name = "SECONDS", value_parser = parse_seconds)]
    timeout: Option<Duration>,
    /// Exit once subscribed, which with -c leaves a session that collects messages
    #[arg(short = 'E', long)]
    exit_after_subscribe: bool,
    /// Print each message's topic before its payload
    #[arg(short, long)]
    verbose: bool,
    /// Print each message as a line of JSON, with its properties
    #[arg(long)]
    json: bool,
    /// Print no line end after a message
    #[arg(short = 'N', long)]
    no_newline: bool,
    /// Do not print retained messages
    #[arg(short = 'R', long)]
    skip_retained: bool,
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    session: SessionArgs,
}

fn parse_retain_handling(text: &str) -> Result<RetainHandling, &'static str> {
    text.parse().ok().and_then(RetainHandling::new).ok_or("give 0, 1 or 2")
}

pub fn subscribe(args: &SubArgs) -> Result<()> {
    let target = Target::new(&args.target)?;
    let options = args.options(target.version)?;
    let filters: Vec<_> =
        args.topic.iter().map(String::as_str).chain(target.topic()).map(|filter| (filter, options)).collect();
    if filters.is_empty() {
        return Err(CommandLineError("name a topic filter with -t".into()).into());
    }
    let mut lists = args.session.properties(target.version)?;
    lists.add_flag(PropertyTarget::Subscribe, Property::SubscriptionId, args.subscription_id)?;
    let mut connection = Connection::open(&target, &args.session, &lists)?;
    let request = Subscribe { packet_id: 1, properties: lists.of(PropertyTarget::Subscribe), filters };
    connection.send(&Packet::Subscribe(request.clone()))?;

    let deadline = args.timeout.map(|timeout| Instant::now() + timeout);
    let mut subscriber = Subscriber::default();
    let mut timed_out = false;
    // Finish each QoS 2 exchange, or the broker would keep it open until the session is resumed.
    while !subscriber.is_done(args) || !subscriber.awaiting_pubrel.is_empty() {
        let Some(bytes) = connection.receive(deadline)? else {
            timed_out = !subscriber.is_done(args);
            break;
        };
        match connection.decode(&bytes)? {
            Packet::SubAck(ack) => {
                check_grants(&request, &ack)?;
                subscriber.is_closed |= args.exit_after_subscribe;
            }
            Packet::Publish(publish) if !subscriber.is_done(args) => {
                subscriber.handle_publish(publish, args, &mut connection)?
            }
            Packet::Ack(Ack { kind: PacketType::PubRel, packet_id, .. }) => {
                subscriber.awaiting_pubrel.remove(&packet_id);
                connection.send(&Packet::Ack(Ack::new(PacketType::PubComp, packet_id)))?;
            }
            _ => {}
        }
    }
    connection.close(&lists)?;
    match args.count {
        Some(count) if timed_out => bail!("timed out with {} of {count} messages", subscriber.printed),
        _ => Ok(()),
    }
}

impl SubArgs {
    fn options(&self, version: Version) -> Result<SubscriptionOptions, CommandLineError> {
        let Self { qos, no_local, retain_as_published, retain_handling, .. } = *self;
        let options = SubscriptionOptions { qos, no_local, retain_as_published, retain_handling };
        if version != Version::V5 && options != qos.into() {
            return Err(CommandLineError("subscription options need MQTT 5; leave out -V".into()));
        }
        Ok(options)
    }
}

/// Names each filter that was refused, and fails if they all were.
fn check_grants(request: &Subscribe, ack: &SubAck) -> Result<()> {
    for ((filter, _), &code) in request.filters.iter().zip(&ack.codes).filter(|(_, code)| code.is_failure()) {
        print_err(format_args!("weirmq: the broker refused {filter:?}: {}", refusal(code, ack.properties)));
    }
    if ack.codes.iter().all(|code| code.is_failure()) { bail!("no subscription was granted") } else { Ok(()) }
}

#[derive(Default)]
struct Subscriber {
    printed: u64,
    /// No more messages are wanted, whatever the count.
    is_closed: bool,
    /// QoS 2 messages that have been printed, and may be sent again until their PUBREL.
    awaiting_pubrel: HashSet<u16>,
    aliases: HashMap<u32, Vec<u8>>,
}

impl Subscriber {
    fn is_done(&self, args: &SubArgs) -> bool {
        self.is_closed || args.count == Some(self.printed)
    }

    /// Prints a message, and only then acknowledges it.
    fn handle_publish(
        &mut self,
        publish: Publish,
        args: &SubArgs,
        connection: &mut Connection,
    ) -> Result<()> {
        let mut topic = publish.topic.to_vec();
        match publish.properties.number(Property::TopicAlias) {
            Some(alias) if topic.is_empty() => topic = self.aliases.get(&alias).cloned().unwrap_or_default(),
            Some(alias) => {
                self.aliases.insert(alias, topic.clone());
            }
            None => {}
        }
        let is_skipped =
            self.awaiting_pubrel.contains(&publish.packet_id) || (publish.retain && args.skip_retained);
        if !is_skipped {
            match print(&String::from_utf8_lossy(&topic), &publish, args) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                    self.is_closed = true;
                    return Ok(());
                }
                outcome => outcome?,
            }
            self.printed += 1;
        }
        match publish.qos {
            QoS::AtMostOnce => Ok(()),
            QoS::AtLeastOnce => {
                connection.send(&Packet::Ack(Ack::new(PacketType::PubAck, publish.packet_id)))
            }
            QoS::ExactlyOnce => {
                self.awaiting_pubrel.insert(publish.packet_id);
                connection.send(&Packet::Ack(Ack::new(PacketType::PubRec, publish.packet_id)))
            }
        }
    }
}

fn print(topic: &str, publish: &Publish, args: &SubArgs) -> io::Result<()> {
    let mut out = io::stdout().lock();
    if args.json {
        return writeln!(out, "{}", to_json(topic, publish));
    }
    if args.verbose {
        write!(out, "{} ", escaped(topic))?;
    }
    if args.verbose && publish.payload.is_empty() {
        // As mosquitto_sub prints it.
        write!(out, "(null)")?;
    } else if out.is_terminal() {
        let lines: Vec<_> = String::from_utf8_lossy(publish.payload).lines().map(escaped).collect();
        write!(out, "{}", lines.join("\n"))?;
    } else {
        out.write_all(publish.payload)?;
    }
    if args.no_newline { out.flush() } else { writeln!(out) }
}

fn to_json(topic: &str, publish: &Publish) -> serde_json::Value {
    let mut message =
        json!({ "topic": topic, "qos": publish.qos as u8, "retain": publish.retain, "properties": {} });
    let put_bytes = |object: &mut serde_json::Value, key: &str, bytes: &[u8]| match str::from_utf8(bytes) {
        Ok(text) => object[key] = text.into(),
        Err(_) => {
            object[format!("{key}_hex")] =
                bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>().into()
        }
    };
    put_bytes(&mut message, "payload", publish.payload);
    let properties = &mut message["properties"];
    for (property, value) in publish.properties.iter() {
        let key = property.name().to_lowercase().replace(' ', "_");
        let value = match value {
            Value::Number(number) => json!(number),
            Value::Text(text) => json!(text),
            Value::Pair(name, text) => json!([name, text]),
            Value::Binary(bytes) => {
                put_bytes(properties, &key, bytes);
                continue;
            }
        };
        let is_repeatable = matches!(property, Property::User | Property::SubscriptionId);
        match &mut properties[key] {
            serde_json::Value::Array(earlier) => earlier.push(value),
            entry if is_repeatable => *entry = json!([value]),
            entry => *entry = value,
        }
    }
    message
}
