//! A client that follows the protocol, keeps its half of the session, and acts at random.

use std::collections::{BTreeSet, VecDeque};

use fastrand::Rng;
use weirmq_codec::{Packet, PacketType, Properties, Property, Unsubscribe};

use super::model::{Model, Subscriber, Subscription};
use super::{RunConfig, payload, read_payload};
use crate::{Client, MessageBuilder, Received, Sim, V3_1_1, V5, msg, request};

const TOPICS: [&str; 3] = ["t/a", "t/b", "t/c"];
/// Topics with one shared group each, their filters, and the QoS of their members.
const GROUPS: [(&str, &str, u8); 2] = [("job/1", "$share/g/job/1", 1), ("job/2", "$share/g/job/2", 2)];
const MAX_UNACKNOWLEDGED: usize = 40;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Never discards its session or leaves a group, so the groups exist throughout the run.
    Permanent,
    /// Has a persistent session, and sometimes discards it.
    Persistent,
    /// Its session ends with its connection.
    Transient,
}

pub struct Device {
    number: usize,
    role: Role,
    client: Option<Client>,
    is_accepted: bool,
    /// The server has confirmed a session, which the device has not given up.
    has_session: bool,
    last_id: u16,
    outgoing: VecDeque<Outgoing>,
    /// Packet ids of QoS 2 messages that await their PUBREL.
    awaiting_pubrel: BTreeSet<u16>,
    /// Answers that it has yet to send, in order.
    answers: VecDeque<(PacketType, u16)>,
    /// At most one SUBSCRIBE or UNSUBSCRIBE is open at a time.
    open_request: Option<OpenRequest>,
}

/// A SUBSCRIBE or UNSUBSCRIBE that has not been answered.
struct OpenRequest {
    /// The subscription that the model starts to track if the request is granted.
    confirms: Option<Subscription>,
}

struct Outgoing {
    packet_id: u16,
    number: usize,
    /// `None` once its PUBREC has arrived.
    message: Option<MessageBuilder>,
    is_repeated: bool,
}

impl Device {
    pub fn new(number: usize, role: Role) -> Self {
        Self {
            number,
            role,
            client: None,
            is_accepted: false,
            has_session: false,
            last_id: 0,
            outgoing: VecDeque::new(),
            awaiting_pubrel: BTreeSet::new(),
            answers: VecDeque::new(),
            open_request: None,
        }
    }

    /// Whether it is connected, with no exchange open.
    pub fn is_idle(&self) -> bool {
        self.is_accepted && self.outgoing.is_empty() && self.answers.is_empty()
    }

    pub fn act(&mut self, sim: &Sim, model: &mut Model, config: &RunConfig, random: &mut Rng) {
        if !self.is_accepted {
            return self.catch_up(sim, model, config, random);
        }
        match random.u8(..100) {
            0..40 => {
                for _ in 0..random.usize(1..6) {
                    self.publish(model, config, random);
                }
            }
            40..65 => self.read(model, config),
            65..85 if !config.is_slow(self.number) || random.u8(..10) == 0 => {
                self.answer(random.usize(1..30))
            }
            85..95 if self.open_request.is_none() => self.change_subscription(model, random),
            95..98 if !config.is_slow(self.number) => {
                if random.bool() {
                    self.client().disconnect();
                }
                self.drop_connection(model);
            }
            98 if self.role == Role::Persistent && random.u8(..4) == 0 => {
                self.has_session = false;
                self.drop_connection(model);
            }
            _ => {}
        }
    }

    /// Connects if need be, and reads and answers all that has come.
    pub fn catch_up(&mut self, sim: &Sim, model: &mut Model, config: &RunConfig, random: &mut Rng) {
        if self.client.is_none() {
            let version = if self.number % 4 == 3 { V3_1_1 } else { V5 };
            let mut request = request(&format!("device-{}", self.number)).version(version);
            request = request.window([1, 3, 20, 500][random.usize(..4)]);
            if self.role != Role::Transient {
                request = request.expiry(u32::MAX);
            }
            if self.has_session {
                request = request.resume();
            }
            if random.bool() {
                request =
                    request.will(msg("other/will", "gone").qos(1).with(Property::WillDelay, random.u32(..3)));
            }
            self.client.insert(sim.send_connect(&request)).step_manually();
        }
        self.read(model, config);
        self.answer(usize::MAX);
    }

    /// Drops the connection. Packets that it has not read are lost.
    pub fn drop_connection(&mut self, model: &mut Model) {
        if let Some(client) = self.client.take() {
            client.drop_connection();
        }
        self.is_accepted = false;
        self.open_request = None;
        self.answers = VecDeque::new();
        if !self.has_session {
            self.outgoing.clear();
            self.awaiting_pubrel.clear();
            model.end_session(self.number);
        }
    }

    pub fn read(&mut self, model: &mut Model, config: &RunConfig) {
        let Some(client) = &self.client else { return };
        let packets = client.packets();
        let is_closed = client.is_closed();
        for received in &packets {
            self.handle(received, model, config);
        }
        if is_closed {
            self.drop_connection(model);
        }
    }

    fn handle(&mut self, received: &Received, model: &mut Model, config: &RunConfig) {
        match received.kind {
            PacketType::ConnAck if config.may_refuse && matches!(received.code(), 0x88 | 0x89 | 0x97) => {}
            PacketType::ConnAck => self.handle_connack(received),
            PacketType::Publish => {
                let is_new = received.qos < 2 || self.awaiting_pubrel.insert(received.id);
                if is_new && !received.topic.starts_with("other/") {
                    let subscriber = if received.topic.starts_with("job/") {
                        Subscriber::Group
                    } else {
                        Subscriber::Device(self.number)
                    };
                    model.arrive(subscriber, read_payload(&received.text), received.qos, !config.may_refuse);
                }
                let answer =
                    [None, Some(PacketType::PubAck), Some(PacketType::PubRec)][usize::from(received.qos)];
                if let Some(kind) = answer {
                    self.answers.push_back((kind, received.id));
                }
            }
            PacketType::PubRel => {
                self.awaiting_pubrel.remove(&received.id);
                self.answers.push_back((PacketType::PubComp, received.id));
            }
            PacketType::PubAck | PacketType::PubRec | PacketType::PubComp => {
                self.handle_ack(received, model, config)
            }
            PacketType::SubAck | PacketType::UnsubAck => {
                let open = self.open_request.take().expect("a request is open");
                if received.codes.iter().any(|&code| code >= 0x80) {
                    assert!(config.may_refuse && matches!(received.code(), 0x80 | 0x97), "{received:?}");
                } else if let Some(subscription) = open.confirms {
                    model.confirm(subscription);
                }
            }
            PacketType::Disconnect if received.code() == 0x97 && config.may_refuse => {}
            _ => assert_eq!((received.kind, received.code()), (PacketType::Disconnect, 0x8B)),
        }
    }

    fn handle_connack(&mut self, received: &Received) {
        assert_eq!(received.code(), 0);
        assert!(
            received.session_present || !self.has_session,
            "acknowledged and lost: session {}",
            self.number
        );
        assert!(self.has_session || !received.session_present, "a clean start found a session");
        self.is_accepted = true;
        self.has_session = self.role != Role::Transient;
        for open in &mut self.outgoing {
            open.is_repeated = true;
        }
        for Outgoing { packet_id, message, .. } in &self.outgoing {
            match message {
                Some(message) => self.client().send_publish(&message.clone().dup(), *packet_id),
                None => self.client().reply(PacketType::PubRel, *packet_id, 0),
            }
        }
    }

    fn handle_ack(&mut self, received: &Received, model: &mut Model, config: &RunConfig) {
        let is_completion = received.kind == PacketType::PubComp;
        let index = self.outgoing.iter().position(|open| open.message.is_none() == is_completion);
        let open = &mut self.outgoing[index.expect("an exchange is open")];
        assert_eq!(open.packet_id, received.id, "acknowledgements come in order");
        let is_refused = received.code() == 0x97 && config.may_refuse;
        if !is_completion && !is_refused {
            assert!(received.code() < 0x80, "{received:?}");
            // If a refusal was lost with its connection, the repeat may be accepted now, although the
            // QoS 2 messages after it were accepted the first time.
            let may_be_reordered =
                config.may_refuse && open.is_repeated && received.kind == PacketType::PubRec;
            model.acknowledge(open.number, !may_be_reordered);
        }
        if received.kind == PacketType::PubRec && !is_refused {
            open.message = None;
            self.answers.push_back((PacketType::PubRel, received.id));
        } else {
            self.outgoing.retain(|open| open.packet_id != received.id);
        }
    }

    fn answer(&mut self, max: usize) {
        for (kind, packet_id) in self.answers.drain(..max.min(self.answers.len())).collect::<Vec<_>>() {
            self.client().reply(kind, packet_id, 0);
        }
    }

    fn publish(&mut self, model: &mut Model, config: &RunConfig, random: &mut Rng) {
        if self.outgoing.len() >= MAX_UNACKNOWLEDGED {
            return;
        }
        let choice = random.usize(..6);
        let mut qos = [0, 1, 1, 1, 2, 2][random.usize(..6)];
        let retained_topic = format!("other/retained/{}", self.number);
        let topic =
            TOPICS.into_iter().chain(GROUPS.map(|group| group.0)).nth(choice).unwrap_or(&retained_topic);
        let expires = topic != retained_topic && random.u8(..10) == 0;
        let number = model.publish(self.number, topic, qos > 0 && !expires);
        let mut message = msg(topic, payload(number, config.payload_bytes(random)));
        if topic == retained_topic {
            // A repeat at QoS 1 could overwrite a later value at QoS 2, which is not repeated.
            qos = 1 + self.number as u8 % 2;
            let is_deletion = random.u8(..4) == 0;
            model.retain(self.number, number, is_deletion);
            message = if is_deletion { msg(topic, "") } else { message }.retain();
        } else if expires {
            message = message.expiry(random.u32(1..4));
        }
        let message = message.qos(qos);
        let packet_id = self.next_id();
        self.client().send_publish(&message, packet_id);
        if qos > 0 {
            self.outgoing.push_back(Outgoing {
                packet_id,
                number,
                message: Some(message),
                is_repeated: false,
            });
        }
    }

    fn change_subscription(&mut self, model: &mut Model, random: &mut Rng) {
        let is_permanent = self.role == Role::Permanent;
        let mut is_leaving = random.u8(..5) == 0;
        let (filter, qos, subscription) = match random.usize(..6) {
            choice @ 0..3 => {
                let subscription =
                    Subscription { subscriber: Subscriber::Device(self.number), topic: TOPICS[choice] };
                (subscription.topic, 1 + ((self.number + choice) % 2) as u8, Some(subscription))
            }
            3 => ("other/#", random.u8(..3), None),
            choice => {
                // A QoS 2 message in flight is lost with its member's session, so only a device that
                // keeps its session joins the QoS 2 group.
                let (topic, filter, qos) = GROUPS[if is_permanent { choice - 4 } else { 0 }];
                is_leaving &= !is_permanent;
                (filter, qos, is_permanent.then_some(Subscription { subscriber: Subscriber::Group, topic }))
            }
        };
        self.open_request = Some(OpenRequest { confirms: subscription.filter(|_| !is_leaving) });
        if is_leaving {
            if let Some(subscription) = subscription {
                model.unsubscribe(subscription);
            }
            let packet_id = self.next_id();
            let properties = Properties::NONE;
            let filters = vec![filter];
            self.client().send(&Packet::Unsubscribe(Unsubscribe { packet_id, properties, filters }));
        } else {
            self.client().send_subscribe(&[(filter, qos)], None);
        }
    }

    /// Packet ids are reused soon, as by a client that takes the lowest free one.
    fn next_id(&mut self) -> u16 {
        loop {
            self.last_id = self.last_id % (MAX_UNACKNOWLEDGED as u16 + 2) + 1;
            if self.outgoing.iter().all(|open| open.packet_id != self.last_id) {
                return self.last_id;
            }
        }
    }

    fn client(&self) -> &Client {
        self.client.as_ref().expect("it is connected")
    }
}
