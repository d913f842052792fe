//! A client that acknowledges nothing unless told to, and audits all that it receives.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet, VecDeque};
use std::rc::Rc;

use weirmq_codec::{
    Ack, Frame, MAX_PACKET_BYTES, Packet, PacketType, Properties, Property, PropertyList, ReasonCode, Status,
    Subscribe, SubscriptionOptions, Unsubscribe, Version,
};

use crate::{Got, Hello, Msg, World, texts};

pub struct Client {
    pub connack: Got,
    pub version: Version,
    pub socket: usize,
    world: Rc<RefCell<World>>,
    /// Its CONNECT properties.
    announced: PropertyList,
    last_id: Cell<u16>,
    /// Whether the workers run after each thing that it does.
    settles: Cell<bool>,
    seen: RefCell<Seen>,
}

#[derive(Default)]
struct Seen {
    inbox: VecDeque<Got>,
    last_kind: Option<PacketType>,
    unacknowledged: HashSet<u16>,
    aliases: HashMap<u32, String>,
}

/// Sending.
impl Client {
    pub(crate) fn new(world: &Rc<RefCell<World>>, tenant: usize, version: Version, hello: &Hello) -> Self {
        Self {
            connack: Got::new(&Packet::PingResp, 0),
            version,
            socket: world.borrow_mut().open(tenant, hello.host),
            world: Rc::clone(world),
            announced: if version == Version::V5 {
                hello.properties.clone()
            } else {
                PropertyList::default()
            },
            last_id: Cell::new(0),
            settles: Cell::new(true),
            seen: RefCell::default(),
        }
    }

    /// Leaves it to the scenario to say when the workers run.
    pub fn stop_settling(&self) {
        self.settles.set(false);
    }

    fn act(&self, action: impl FnOnce(&mut World)) {
        let mut world = self.world.borrow_mut();
        action(&mut world);
        if self.settles.get() {
            world.settle();
        }
    }

    pub fn send_bytes(&self, bytes: &[u8]) {
        self.act(|world| world.write(self.socket, bytes));
    }

    pub fn send(&self, packet: &Packet) {
        self.send_bytes(&packet.to_bytes(self.version));
    }

    pub fn send_publish(&self, message: &Msg, packet_id: u16) {
        self.send_bytes(&message.to_bytes(self.version, packet_id));
    }

    pub fn reply(&self, kind: PacketType, packet_id: u16, code: u8) {
        let frees = matches!(kind, PacketType::PubAck | PacketType::PubComp)
            || (kind == PacketType::PubRec && code >= 0x80);
        // What came before this must fit the window as it was.
        self.pull();
        if frees {
            self.seen.borrow_mut().unacknowledged.remove(&packet_id);
        }
        self.send(&Packet::Ack(Ack { kind, packet_id, status: ReasonCode(code).into() }));
    }

    pub fn disconnect(&self) {
        self.disconnect_with(0, None);
    }

    pub fn disconnect_with(&self, code: u8, session_expiry: Option<u32>) {
        let properties: PropertyList =
            session_expiry.map(|seconds| (Property::SessionExpiry, seconds.into())).into_iter().collect();
        self.send(&Packet::Disconnect(Status {
            code: ReasonCode(code),
            properties: properties.properties(),
        }));
    }

    /// Ends the connection without DISCONNECT.
    pub fn vanish(&self) {
        self.act(|world| world.end(self.socket));
    }

    /// Stops reading, or starts again.
    pub fn stall(&self, is_stalled: bool) {
        self.act(|world| world.set_stalled(self.socket, is_stalled));
    }

    pub fn next_id(&self) -> u16 {
        self.last_id.set(self.last_id.get() % u16::MAX + 1);
        self.last_id.get()
    }
}

/// Whole exchanges.
impl Client {
    /// Returns the PUBACK or PUBREC.
    #[track_caller]
    pub fn publish(&self, message: Msg) -> Option<Got> {
        let id = self.next_id();
        self.send_publish(&message, id);
        let kind = [None, Some(PacketType::PubAck), Some(PacketType::PubRec)][message.qos as usize]?;
        let answer = self.expect_id(kind, id);
        if kind == PacketType::PubRec && answer.code() < 0x80 {
            self.reply(PacketType::PubRel, id, 0);
            self.expect_id(PacketType::PubComp, id);
        }
        Some(answer)
    }

    /// `options` is the options byte. The subscription must be granted.
    #[track_caller]
    pub fn subscribe(&self, filter: &str, options: u8) {
        assert_eq!(self.subscribe_all(&[(filter, options)], None).codes, [options & 3]);
    }

    #[track_caller]
    pub fn subscribed(self, filter: &str, options: u8) -> Self {
        self.subscribe(filter, options);
        self
    }

    #[track_caller]
    pub fn subscribe_all(&self, filters: &[(&str, u8)], subscription_id: Option<u32>) -> Got {
        let id = self.send_subscribe(filters, subscription_id);
        self.expect_id(PacketType::SubAck, id)
    }

    pub fn send_subscribe(&self, filters: &[(&str, u8)], subscription_id: Option<u32>) -> u16 {
        let properties: PropertyList =
            subscription_id.map(|id| (Property::SubscriptionId, id.into())).into_iter().collect();
        let filters = filters
            .iter()
            .map(|&(filter, byte)| (filter, SubscriptionOptions::from_byte(byte).expect("options")));
        let packet_id = self.next_id();
        self.send(&Packet::Subscribe(Subscribe {
            packet_id,
            properties: properties.properties(),
            filters: filters.collect(),
        }));
        packet_id
    }

    #[track_caller]
    pub fn unsubscribe(&self, filters: &[&str]) -> Got {
        let packet_id = self.next_id();
        self.send(&Packet::Unsubscribe(Unsubscribe {
            packet_id,
            properties: Properties::NONE,
            filters: filters.into(),
        }));
        self.expect_id(PacketType::UnsubAck, packet_id)
    }

    #[track_caller]
    pub fn ping(&self) {
        self.send(&Packet::PingReq);
        self.expect(PacketType::PingResp);
    }

    /// Completes the delivery of a message.
    #[track_caller]
    pub fn ack(&self, message: &Got) {
        if message.qos == 1 {
            self.reply(PacketType::PubAck, message.id, 0);
        } else if message.qos == 2 {
            self.reply(PacketType::PubRec, message.id, 0);
            self.expect_id(PacketType::PubRel, message.id);
            self.reply(PacketType::PubComp, message.id, 0);
        }
    }
}

/// Receiving.
impl Client {
    /// Takes every packet that has arrived.
    pub fn packets(&self) -> Vec<Got> {
        self.pull();
        self.seen.borrow_mut().inbox.drain(..).collect()
    }

    /// Takes the oldest packet of this type, if one has arrived.
    pub fn take(&self, kind: PacketType) -> Option<Got> {
        self.pull();
        let inbox = &mut self.seen.borrow_mut().inbox;
        inbox.remove(inbox.iter().position(|got| got.kind == kind)?)
    }

    #[track_caller]
    pub fn expect(&self, kind: PacketType) -> Got {
        let Some(got) = self.take(kind) else { panic!("no {kind} among {:?}", self.packets()) };
        got
    }

    #[track_caller]
    pub fn expect_id(&self, kind: PacketType, id: u16) -> Got {
        let got = self.expect(kind);
        assert_eq!(got.id, id, "{got:?}");
        got
    }

    /// The messages that have arrived, left unacknowledged.
    pub fn held(&self) -> Vec<Got> {
        std::iter::from_fn(|| self.take(PacketType::Publish)).collect()
    }

    /// Acknowledges messages until no more come.
    pub fn drain(&self) -> Vec<Got> {
        std::iter::from_fn(|| self.take(PacketType::Publish).inspect(|message| self.ack(message))).collect()
    }

    /// Exactly these payloads have arrived. They are left unacknowledged.
    #[track_caller]
    pub fn holds(&self, payloads: &[impl AsRef<str>]) -> Vec<Got> {
        self.compare(self.held(), payloads)
    }

    /// Exactly these payloads arrive as they are acknowledged.
    #[track_caller]
    pub fn receives(&self, payloads: &[impl AsRef<str>]) -> Vec<Got> {
        self.compare(self.drain(), payloads)
    }

    #[track_caller]
    pub fn receives_one(&self, payload: &str) -> Got {
        self.receives(&[payload]).remove(0)
    }

    /// Nothing at all has arrived, and the connection is open.
    #[track_caller]
    pub fn is_silent(&self) {
        let packets = self.packets();
        assert!(packets.is_empty() && !self.is_closed(), "{packets:?}");
    }

    #[track_caller]
    fn compare(&self, messages: Vec<Got>, payloads: &[impl AsRef<str>]) -> Vec<Got> {
        assert_eq!(texts(&messages), payloads.iter().map(AsRef::as_ref).collect::<Vec<_>>());
        assert!(!self.is_closed(), "closed after {:?}", self.packets());
        messages
    }

    pub fn is_closed(&self) -> bool {
        self.world.borrow().is_closed(self.socket)
    }

    /// The server has closed the connection, on MQTT 5.0 after a DISCONNECT with this code.
    #[track_caller]
    pub fn is_closed_with(&self, code: u8) {
        assert!(self.is_closed(), "still open");
        let expected = (self.version == Version::V5).then_some(code);
        assert_eq!(self.take(PacketType::Disconnect).map(|disconnect| disconnect.code()), expected);
    }

    /// The server has refused CONNECT with this code, or without one, and sent nothing else.
    #[track_caller]
    pub fn is_refused_with(&self, code: Option<u8>) {
        let answers: Vec<_> =
            self.packets().iter().map(|got| (got.kind, got.code(), got.session_present)).collect();
        assert_eq!(answers, Vec::from_iter(code.map(|code| (PacketType::ConnAck, code, false))));
        assert!(self.is_closed(), "still open");
    }

    /// Like [`Self::is_refused_with`], for a code that is `v5` there and `v3` before, and a reason that holds `words`.
    #[track_caller]
    pub fn is_refused_for(&self, v5: u8, v3: u8, words: &str) {
        let connack = self.expect(PacketType::ConnAck);
        match self.version {
            Version::V5 => connack.fails_with(v5, words),
            _ => assert_eq!(ReasonCode(connack.code()).return_code(), Some(v3)),
        }
        assert!(self.is_closed(), "still open");
    }

    /// A QoS 1 or 2 publish gets 0x97 with a reason that names `key`, or before MQTT 5 no answer and is closed.
    #[track_caller]
    pub fn is_over_quota(&self, message: Msg, key: &str) {
        if self.version == Version::V5 {
            return self.publish(message).expect("an answer").fails_with(0x97, key);
        }
        self.send_publish(&message, self.next_id());
        assert!(self.is_closed() && self.packets().is_empty());
    }

    fn pull(&self) {
        let bytes = self.world.borrow_mut().read(self.socket);
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let frame =
                Frame::split(rest, MAX_PACKET_BYTES).expect("a legal length").expect("a whole packet");
            let packet = Packet::decode(frame, self.version).expect("a legal packet");
            self.audit(Got::new(&packet, frame.bytes().len()));
            rest = &rest[frame.bytes().len()..];
        }
    }

    /// The rules that hold for every packet of every scenario.
    fn audit(&self, mut got: Got) {
        let (seen, announced) = (&mut *self.seen.borrow_mut(), self.announced.properties());
        let limit = |property, default| announced.number(property).unwrap_or(default) as usize;
        assert_eq!(
            got.kind == PacketType::ConnAck,
            seen.last_kind.is_none(),
            "one CONNACK comes first: {got:?}"
        );
        assert_ne!(
            seen.last_kind.replace(got.kind),
            Some(PacketType::Disconnect),
            "nothing follows DISCONNECT"
        );
        assert!(got.size <= limit(Property::MaximumPacketSize, u32::MAX), "too large: {got:?}");
        if got.kind != PacketType::Publish && announced.number(Property::RequestProblemInformation) == Some(0)
        {
            assert_eq!(got.string(Property::ReasonString), None);
        } else if self.version == Version::V5 && announced.get(Property::MaximumPacketSize).is_none() {
            // An MQTT 3 refusal of the protocol level has no room for one.
            let has_failed = got.codes.iter().any(|&code| code >= 0x80 && code != 0x84);
            assert_eq!(
                got.string(Property::ReasonString).is_some(),
                has_failed,
                "each failure is explained: {got:?}"
            );
        }
        if let Some(alias) = got.number(Property::TopicAlias) {
            assert!(alias as usize <= limit(Property::TopicAliasMaximum, 0), "alias {alias} was not offered");
            if got.is_by_alias {
                got.topic.clone_from(&seen.aliases[&alias]);
            }
            seen.aliases.insert(alias, got.topic.clone());
        }
        if got.qos > 0 {
            assert!(seen.unacknowledged.insert(got.id), "packet id {} is in use", got.id);
            assert!(
                seen.unacknowledged.len() <= limit(Property::ReceiveMaximum, 65_535),
                "the window is overrun"
            );
        }
        seen.inbox.push_back(got);
    }
}
