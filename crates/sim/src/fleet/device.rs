//! A client that follows the protocol, keeps its half of the session, and acts at random.

use std::collections::{BTreeSet, VecDeque};

use fastrand::Rng;
use weirmq_codec::{Packet, PacketType, Properties, Property, Unsubscribe};

use super::model::{Claim, Holder, Model};
use super::{Setting, payload, read_payload};
use crate::{Client, Got, Msg, Sim, V3_1_1, V5, hello, msg};

const TOPICS: [&str; 3] = ["t/a", "t/b", "t/c"];
/// Topics with one shared group each, their filters, and the QoS of their members.
const GROUPS: [(&str, &str, u8); 2] = [("job/1", "$share/g/job/1", 1), ("job/2", "$share/g/job/2", 2)];
const MOST_UNACKNOWLEDGED: usize = 40;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Never gives up its session or its groups, so the groups last.
    Anchor,
    Lasting,
    /// Its session ends with its connection.
    Passing,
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
    received: BTreeSet<u16>,
    /// Answers that it has yet to send, in order.
    answers: VecDeque<(PacketType, u16)>,
    /// One SUBSCRIBE or UNSUBSCRIBE is open at a time. This is what its answer confirms.
    request: Option<Option<Claim>>,
}

struct Outgoing {
    packet_id: u16,
    number: usize,
    /// `None` once it has been released.
    message: Option<Msg>,
    is_repeated: bool,
}

impl Device {
    pub fn new(number: usize, role: Role) -> Self {
        let (outgoing, received, answers) = Default::default();
        let (client, request) = (None, None);
        Self {
            number,
            role,
            client,
            is_accepted: false,
            has_session: false,
            last_id: 0,
            outgoing,
            received,
            answers,
            request,
        }
    }

    /// Whether it is connected, with no exchange open.
    pub fn is_at_rest(&self) -> bool {
        self.is_accepted && self.outgoing.is_empty() && self.answers.is_empty()
    }

    pub fn act(&mut self, sim: &Sim, model: &mut Model, setting: &Setting, random: &mut Rng) {
        if !self.is_accepted {
            return self.catch_up(sim, model, setting, random);
        }
        match random.u8(..100) {
            0..40 => (0..random.usize(1..6)).for_each(|_| self.publish(model, setting, random)),
            40..65 => self.read(model, setting),
            65..85 if !setting.is_sluggish(self.number) || random.u8(..10) == 0 => {
                self.answer(random.usize(1..30))
            }
            85..95 if self.request.is_none() => self.change_subscription(model, random),
            95..98 if !setting.is_sluggish(self.number) => {
                if random.bool() {
                    self.client().disconnect();
                }
                self.hang_up(model);
            }
            98 if self.role == Role::Lasting && random.u8(..4) == 0 => {
                self.has_session = false;
                self.hang_up(model);
            }
            _ => {}
        }
    }

    /// Connects if need be, and reads and answers all that has come.
    pub fn catch_up(&mut self, sim: &Sim, model: &mut Model, setting: &Setting, random: &mut Rng) {
        if self.client.is_none() {
            let version = if self.number % 4 == 3 { V3_1_1 } else { V5 };
            let mut hello = hello(&format!("device-{}", self.number)).version(version);
            hello = hello.window([1, 3, 20, 500][random.usize(..4)]);
            if self.role != Role::Passing {
                hello = hello.expiry(u32::MAX);
            }
            if self.has_session {
                hello = hello.resume();
            }
            if random.bool() {
                hello =
                    hello.will(msg("other/will", "gone").qos(1).with(Property::WillDelay, random.u32(..3)));
            }
            self.client.insert(sim.dial(&hello)).stop_settling();
        }
        self.read(model, setting);
        self.answer(usize::MAX);
    }

    /// Whatever it has not read is lost.
    pub fn hang_up(&mut self, model: &mut Model) {
        self.client.take().inspect(|client| client.vanish());
        (self.is_accepted, self.request, self.answers) = (false, None, VecDeque::new());
        if !self.has_session {
            (self.outgoing, self.received) = Default::default();
            model.end_session(self.number);
        }
    }

    pub fn read(&mut self, model: &mut Model, setting: &Setting) {
        let Some(client) = &self.client else { return };
        let (packets, is_closed) = (client.packets(), client.is_closed());
        packets.iter().for_each(|got| self.handle(got, model, setting));
        if is_closed {
            self.hang_up(model);
        }
    }

    fn handle(&mut self, got: &Got, model: &mut Model, setting: &Setting) {
        match got.kind {
            PacketType::ConnAck if setting.may_refuse && matches!(got.code(), 0x88 | 0x89 | 0x97) => {}
            PacketType::ConnAck => self.handle_connack(got),
            PacketType::Publish => {
                let is_new = got.qos < 2 || self.received.insert(got.id);
                if is_new && !got.topic.starts_with("other/") {
                    let holder = if got.topic.starts_with("job/") {
                        Holder::Group
                    } else {
                        Holder::Device(self.number)
                    };
                    model.arrive(holder, read_payload(&got.text), got.qos, !setting.may_refuse);
                }
                let answer = [None, Some(PacketType::PubAck), Some(PacketType::PubRec)][usize::from(got.qos)];
                self.answers.extend(answer.map(|kind| (kind, got.id)));
            }
            PacketType::PubRel => {
                self.received.remove(&got.id);
                self.answers.push_back((PacketType::PubComp, got.id));
            }
            PacketType::PubAck | PacketType::PubRec | PacketType::PubComp => {
                self.handle_ack(got, model, setting)
            }
            PacketType::SubAck | PacketType::UnsubAck => {
                let claim = self.request.take().expect("it was asked for");
                if got.codes.iter().any(|&code| code >= 0x80) {
                    assert!(setting.may_refuse && matches!(got.code(), 0x80 | 0x97), "{got:?}");
                } else if let Some(claim) = claim {
                    model.confirm(claim);
                }
            }
            PacketType::Disconnect if got.code() == 0x97 && setting.may_refuse => {}
            _ => assert_eq!((got.kind, got.code()), (PacketType::Disconnect, 0x8B)),
        }
    }

    fn handle_connack(&mut self, got: &Got) {
        assert_eq!(got.code(), 0);
        assert!(got.session_present || !self.has_session, "acknowledged and lost: session {}", self.number);
        assert!(self.has_session || !got.session_present, "a clean start found a session");
        (self.is_accepted, self.has_session) = (true, self.role != Role::Passing);
        self.outgoing.iter_mut().for_each(|open| open.is_repeated = true);
        for Outgoing { packet_id, message, .. } in &self.outgoing {
            match message {
                Some(message) => self.client().send_publish(&message.clone().dup(), *packet_id),
                None => self.client().reply(PacketType::PubRel, *packet_id, 0),
            }
        }
    }

    fn handle_ack(&mut self, got: &Got, model: &mut Model, setting: &Setting) {
        let is_completion = got.kind == PacketType::PubComp;
        let index = self.outgoing.iter().position(|open| open.message.is_none() == is_completion);
        let open = &mut self.outgoing[index.expect("an exchange is open")];
        assert_eq!(open.packet_id, got.id, "acknowledgements come in order");
        let is_refused = got.code() == 0x97 && setting.may_refuse;
        if !is_completion && !is_refused {
            assert!(got.code() < 0x80, "{got:?}");
            // If a refusal was lost with its connection, the repeat may be taken, while the QoS 2
            // messages behind it were taken the first time.
            model.acknowledge(
                open.number,
                !(setting.may_refuse && open.is_repeated && got.kind == PacketType::PubRec),
            );
        }
        if got.kind == PacketType::PubRec && !is_refused {
            open.message = None;
            self.answers.push_back((PacketType::PubRel, got.id));
        } else {
            self.outgoing.retain(|open| open.packet_id != got.id);
        }
    }

    fn answer(&mut self, most: usize) {
        for (kind, packet_id) in self.answers.drain(..most.min(self.answers.len())).collect::<Vec<_>>() {
            self.client().reply(kind, packet_id, 0);
        }
    }

    fn publish(&mut self, model: &mut Model, setting: &Setting, random: &mut Rng) {
        if self.outgoing.len() >= MOST_UNACKNOWLEDGED {
            return;
        }
        let (choice, mut qos) = (random.usize(..6), [0, 1, 1, 1, 2, 2][random.usize(..6)]);
        let own = format!("other/retained/{}", self.number);
        let topic = TOPICS.into_iter().chain(GROUPS.map(|group| group.0)).nth(choice).unwrap_or(&own);
        let expires = topic != own && random.u8(..10) == 0;
        let number = model.publish(self.number, topic, qos > 0 && !expires);
        let mut message = msg(topic, payload(number, setting.payload_bytes(random)));
        if topic == own {
            // A repeat at QoS 1 could overwrite a later value at QoS 2, which is not repeated.
            qos = 1 + self.number as u8 % 2;
            let is_deletion = random.u8(..4) == 0;
            model.retain(self.number, number, is_deletion);
            message = if is_deletion { msg(topic, "") } else { message }.retain();
        } else if expires {
            message = message.expiry(random.u32(1..4));
        }
        let (message, packet_id) = (message.qos(qos), self.next_id());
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
        let (is_anchor, mut is_leaving) = (self.role == Role::Anchor, random.u8(..5) == 0);
        let (filter, qos, claim) = match random.usize(..6) {
            choice @ 0..3 => {
                let claim = Claim { holder: Holder::Device(self.number), topic: TOPICS[choice] };
                (claim.topic, 1 + ((self.number + choice) % 2) as u8, Some(claim))
            }
            3 => ("other/#", random.u8(..3), None),
            choice => {
                // A QoS 2 job that has been sent ends with its member's session.
                let (topic, filter, qos) = GROUPS[if is_anchor { choice - 4 } else { 0 }];
                is_leaving &= !is_anchor;
                (filter, qos, is_anchor.then_some(Claim { holder: Holder::Group, topic }))
            }
        };
        self.request = Some(claim.filter(|_| !is_leaving));
        if is_leaving {
            claim.into_iter().for_each(|claim| model.withdraw(claim));
            let (packet_id, properties, filters) = (self.next_id(), Properties::NONE, vec![filter]);
            self.client().send(&Packet::Unsubscribe(Unsubscribe { packet_id, properties, filters }));
        } else {
            self.client().send_subscribe(&[(filter, qos)], None);
        }
    }

    /// Ids come round soon, as with a client that takes the lowest free one.
    fn next_id(&mut self) -> u16 {
        loop {
            self.last_id = self.last_id % (MOST_UNACKNOWLEDGED as u16 + 2) + 1;
            if self.outgoing.iter().all(|open| open.packet_id != self.last_id) {
                return self.last_id;
            }
        }
    }

    fn client(&self) -> &Client {
        self.client.as_ref().expect("it is connected")
    }
}
