//! A bridge: one connection to another broker, over which messages go out and come in.
//!
//! The far broker keeps a session only for a bridge that has inbound routes. That session is what queues for it.

mod caution;
mod dial;
mod echoes;
mod inbound;
mod outbound;
mod output;
mod reader;
mod routes;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use weirmq_codec::topic::{self, DisallowedCharacter};
use weirmq_codec::{
    Connect, Packet, PacketType, Properties, Property, PropertyList, Publish, QoS, RetainHandling, Status,
    Subscribe, SubscriptionOptions, Unsubscribe, Version, Will,
};
use weirmq_engine::Broker;
use weirmq_outbound::{ClientTls, Dialler, Reach};

use self::caution::Caution;
use self::dial::{Address, Connection, DialError, Dialling, Terms};
use self::echoes::Echoes;
use self::inbound::{Inbound, RECEIVE_MAXIMUM};
use self::outbound::{MAX_WINDOW, Outbound, QOS2_IDS};
use self::output::Output;
use self::reader::Reader;
pub use self::routes::FormerRoutes;
use self::routes::Routes;
use crate::local::Local;
use crate::message::Message;
use crate::settings::{Checked, Protocol, Settings, invalid};
use crate::status::{Backoff, Failure};

const LAST_ANSWERS_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_FALLBACKS: usize = 8;
/// Where the far broker announces none. It is the limit of AWS IoT Core.
const DEFAULT_WINDOW: u16 = 100;
/// A message up to this much over the plan's packet size is read, so that it can become a dead letter.
const OVERSIZE_BYTES: usize = 1 << 20;

pub(crate) struct Bridge {
    addresses: Vec<Address>,
    reach: Reach,
    tls: ClientTls,
    protocol: Option<Protocol>,
    client_id: String,
    has_random_client_id: bool,
    username: Option<String>,
    password: Option<String>,
    keep_alive: u16,
    max_in_flight: Option<u16>,
    max_packet_size: u32,
    status_topic: Option<String>,
    outbound: Routes,
    inbound: Routes,
    former_outbound: Routes,
    former_inbound: Routes,
}

/// One connection, as its reader and its two directions share it.
struct Link<'a> {
    bridge: &'a Bridge,
    local: &'a Local,
    terms: Terms,
    max_packet_bytes: usize,
    output: Output,
    echoes: &'a Mutex<Echoes>,
}

impl Bridge {
    /// `id` is the connector's.
    pub fn new(settings: &Settings, id: u64, former: &FormerRoutes, reach: Reach) -> Checked<Self> {
        if settings.urls().count() > 1 + MAX_FALLBACKS {
            return Err(invalid("fallback_urls", format_args!("give at most {MAX_FALLBACKS}")));
        }
        let address = |(index, url): (usize, &String)| match index.checked_sub(1) {
            None => Address::parse("url", url),
            Some(index) => Address::parse(&format!("fallback_urls[{index}]"), url),
        };
        let texts = [
            ("client_id", &settings.client_id),
            ("username", &settings.username),
            ("password", &settings.password),
        ];
        for (field, text) in texts {
            let is_unusable =
                |text: &String| text.len() > u16::MAX.into() || DisallowedCharacter::find(text).is_some();
            if text.as_ref().is_some_and(is_unusable) {
                return Err(invalid(field, "give at most 65,535 bytes, without control characters"));
            }
        }
        let numbers = [
            ("keep_alive", settings.keep_alive.map(u32::from)),
            ("max_in_flight", settings.max_in_flight.map(u32::from)),
            ("max_packet_size", settings.max_packet_size),
        ];
        if let Some((field, _)) = numbers.into_iter().find(|(_, number)| *number == Some(0)) {
            return Err(invalid(field, "give 1 or more"));
        }
        settings
            .status_topic
            .as_deref()
            .map_or(Ok(()), topic::check_name)
            .map_err(|error| invalid("status_topic", error))?;
        let chosen_client_id = settings.client_id.clone().filter(|client_id| !client_id.is_empty());
        let bridge = Self {
            has_random_client_id: chosen_client_id.is_none(),
            addresses: settings.urls().enumerate().map(address).collect::<Checked<_>>()?,
            reach,
            tls: settings.client_tls()?,
            protocol: settings.protocol,
            // Every broker must accept an id of up to 23 letters and digits.
            client_id: chosen_client_id.unwrap_or_else(|| format!("weirmq{id:016x}")),
            username: settings.username.clone(),
            password: settings.password.clone(),
            keep_alive: settings.keep_alive.unwrap_or(30),
            max_in_flight: settings.max_in_flight,
            max_packet_size: settings.max_packet_size.unwrap_or(u32::MAX),
            status_topic: settings.status_topic.clone(),
            outbound: Routes::outbound(settings.out.as_deref())?,
            inbound: Routes::inbound(settings.r#in.as_deref())?,
            former_outbound: Routes::outbound(Some(&former.out))?,
            former_inbound: Routes::inbound(Some(&former.r#in))?,
        };
        if bridge.outbound.is_empty() && bridge.inbound.is_empty() {
            return Err(invalid("out", "give at least one route in out or in"));
        }
        Ok(bridge)
    }

    /// The subscriptions of its own session.
    pub fn local_filters(&self) -> Vec<(String, QoS)> {
        self.outbound.filters().map(|(filter, qos)| (filter.into(), qos.min(QoS::AtLeastOnce))).collect()
    }

    fn map_outbound(&self, topic: &str) -> Option<(String, QoS)> {
        self.outbound.map(topic).or_else(|| self.former_outbound.map(topic))
    }

    fn map_inbound(&self, topic: &str) -> Option<(String, QoS)> {
        self.inbound.map(topic).or_else(|| self.former_inbound.map(topic))
    }

    /// Those that the far broker's session may have from earlier settings.
    fn unwanted_far_filters(&self) -> Vec<&str> {
        let known = self.former_inbound.all_filters().chain(self.inbound.all_filters());
        known.filter(|filter| self.inbound.filters().all(|(wanted, _)| wanted != *filter)).collect()
    }

    pub fn preview(&self, message: &Message) -> Result<String, String> {
        let (topic, qos) = self.outbound.map(&message.topic).ok_or("no route in out matches its topic")?;
        Ok(format!("{topic} at QoS {} or below", qos as u8))
    }

    pub async fn run(&self, dialler: &Dialler, local: &Local) -> Infallible {
        let mut backoff = Backoff::default();
        let mut caution = Caution::new();
        let echoes = Mutex::new(Echoes::new());
        loop {
            let Err(failure) = self.run_once(dialler, local, &mut caution, &echoes).await;
            backoff.wait(failure, &local.status).await;
        }
    }

    /// It takes the place of a connection that the bridge has, so that must not be up.
    pub async fn test(&self, dialler: &Dialler, broker: &Broker) -> Result<String, Failure> {
        let (address, mut connection) = self.connect(dialler, broker).await?;
        let version = connection.terms.version;
        connection.writer.write_all(&Packet::Disconnect(Status::default()).to_bytes(version)).await?;
        connection.writer.shutdown().await?;
        Ok(format!("{} has accepted it on MQTT {version}.", address.name()))
    }

    async fn run_once(
        &self,
        dialler: &Dialler,
        local: &Local,
        caution: &mut Caution,
        echoes: &Mutex<Echoes>,
    ) -> Result<Infallible, Failure> {
        let (_, Connection { packets, writer, terms }) = self.connect(dialler, &local.broker).await?;
        let now = local.on_shard(|_, now| Some(now)).await?;
        let attached = local.attach(2 * MAX_WINDOW).await?;
        let max_packet_bytes = max_packet_bytes(&local.broker);
        let link =
            Link { bridge: self, local, terms, max_packet_bytes, output: Output::new(terms.version), echoes };
        link.send_opening_packets();
        local.status.set_lacks_acknowledgements(!terms.max_qos.needs_ack() && !self.outbound.is_empty());

        let is_alive = Arc::clone(&packets.decoder().has_input);
        let (answer_sender, mut answers) = mpsc::channel(4 * usize::from(MAX_WINDOW));
        let (arrival_sender, arrivals) = mpsc::unbounded_channel();
        let reader = Reader { link: &link, answers: answer_sender, arrivals: arrival_sender };
        let mut outbound = Outbound::new(&link, caution);
        let mut forwarding = Box::pin(outbound.run(attached, &mut answers));
        // Each comes after those that give it work, so one poll takes a packet as far as it can go.
        let ending = tokio::select! {
            biased;
            ending = reader.run(packets) => ending,
            Err(failure) = &mut forwarding => return Err(failure),
            failure = Inbound::new(&link, now).run(arrivals) => return failure,
            failure = link.keep_alive(&is_alive) => return failure,
            failure = link.output.write_to(writer, &is_alive) => return failure,
        };
        // A broker may refuse a message and close at once.
        let last_answers = tokio::time::timeout(LAST_ANSWERS_TIMEOUT, forwarding).await;
        outbound.blame(ending.code);
        last_answers.unwrap_or(Ok(()))?;
        Err(ending.failure)
    }

    /// Tries each address in turn, and on each the versions of the protocol that it may use.
    async fn connect(&self, dialler: &Dialler, broker: &Broker) -> Result<(&Address, Connection), Failure> {
        let max_packet_bytes = max_packet_bytes(broker);
        let dialling =
            Dialling { dialler, reach: &self.reach, tls: &self.tls, gauge: broker.gauge(), max_packet_bytes };
        let mut properties = PropertyList::default();
        properties.push(Property::ReceiveMaximum, u32::from(RECEIVE_MAXIMUM));
        if !self.inbound.is_empty() {
            properties
                .push(Property::SessionExpiry, u32::MAX)
                .push(Property::MaximumPacketSize, max_packet_bytes as u32);
        }
        let mut failures = Vec::new();
        for address in &self.addresses {
            let mut last_failure = String::new();
            for (version, bridge) in self.versions() {
                match dialling
                    .connect(address, &self.connect_packet(version, bridge, properties.properties()))
                    .await
                {
                    Ok(connection) => return Ok((address, connection)),
                    Err(DialError::Version(failure)) => last_failure = failure.why,
                    Err(DialError::Other(failure)) => {
                        last_failure = failure.why;
                        break;
                    }
                }
            }
            let (name, why) = (address.name(), last_failure.trim_end());
            failures.push(if why.contains(&name.to_string()) {
                why.into()
            } else {
                format!("{name}: {why}")
            });
        }
        Err(failures.join("; ").into())
    }

    /// Each with whether to set Mosquitto's flag for bridges, which stands for No Local and Retain As Published.
    fn versions(&self) -> impl Iterator<Item = (Version, bool)> {
        let all = [
            (Version::V5, false, self.protocol != Some(Protocol::V3_1_1)),
            (Version::V3_1_1, true, self.protocol != Some(Protocol::V5) && !self.inbound.is_empty()),
            (Version::V3_1_1, false, self.protocol != Some(Protocol::V5)),
        ];
        all.into_iter().filter_map(|(version, bridge, is_allowed)| is_allowed.then_some((version, bridge)))
    }

    fn connect_packet<'a>(
        &'a self,
        version: Version,
        bridge: bool,
        properties: Properties<'a>,
    ) -> Connect<'a> {
        let will = |topic| Will {
            qos: QoS::AtLeastOnce,
            retain: true,
            properties: Properties::NONE,
            topic,
            payload: b"0",
        };
        Connect {
            bridge,
            clean_start: self.inbound.is_empty(),
            keep_alive: self.keep_alive,
            properties,
            will: self.status_topic.as_deref().map(will),
            // Before MQTT 5.0, a password needs a username.
            username: self
                .username
                .as_deref()
                .or((self.password.is_some() && version != Version::V5).then_some("")),
            password: self.password.as_deref().map(str::as_bytes),
            ..Connect::new(version, &self.client_id)
        }
    }
}

fn max_packet_bytes(broker: &Broker) -> usize {
    (broker.plan().max_packet_size as usize + OVERSIZE_BYTES).min(weirmq_codec::MAX_PACKET_BYTES - 5)
}

impl Link<'_> {
    /// The most messages that may await the far broker's answer.
    fn window(&self) -> u16 {
        let own = self.bridge.max_in_flight;
        match self.terms.receive_maximum {
            Some(announced) => announced.min(own.unwrap_or(u16::MAX)),
            None => own.unwrap_or(DEFAULT_WINDOW),
        }
        .min(MAX_WINDOW)
    }

    /// Whether the far broker is this one, and the bridge itself has published the message there. A client id that
    /// has been chosen proves nothing, as a device here may have the same.
    fn is_own_publish(&self, message: &Message) -> bool {
        self.bridge.has_random_client_id && message.client_id == self.bridge.client_id
    }

    fn send_opening_packets(&self) {
        let Self { bridge, terms, output, .. } = self;
        let properties = Properties::NONE;
        if let Some(topic) = &bridge.status_topic {
            let (topic, retain) = (topic.as_bytes(), terms.retain_available);
            output.add(&Packet::Publish(Publish { retain, topic, payload: b"1", ..Publish::default() }));
        }
        if terms.session_present && bridge.outbound.filters().any(|(_, qos)| qos == QoS::ExactlyOnce) {
            (1..=QOS2_IDS).for_each(|packet_id| output.add_ack(PacketType::PubRel, packet_id));
        }
        let filters = bridge.unwanted_far_filters();
        if terms.session_present && !filters.is_empty() {
            output.add(&Packet::Unsubscribe(Unsubscribe { packet_id: u16::MAX - 1, properties, filters }));
        }
        if bridge.inbound.is_empty() {
            return self.local.status.set_connected();
        }
        // A session that is present may be from a connection that ended before its SUBSCRIBE.
        let options = |filter: &str, qos| SubscriptionOptions {
            qos,
            no_local: !filter.starts_with("$share/"),
            retain_as_published: true,
            retain_handling: RetainHandling::IfNew,
        };
        let filters = bridge.inbound.filters().map(|(filter, qos)| (filter, options(filter, qos))).collect();
        output.add(&Packet::Subscribe(Subscribe { packet_id: u16::MAX, properties, filters }));
    }

    /// It pings twice in each keep alive, and gives up after a whole one without a sign of life.
    async fn keep_alive(&self, is_alive: &AtomicBool) -> Result<Infallible, Failure> {
        let mut silent_halves = 0;
        while silent_halves < 2 {
            self.output.add(&Packet::PingReq);
            tokio::time::sleep(self.terms.keep_alive / 2).await;
            silent_halves = if is_alive.swap(false, Ordering::Relaxed) { 0 } else { silent_halves + 1 };
        }
        Err(format!("the far broker has not answered for {} s", self.terms.keep_alive.as_secs()).into())
    }
}
