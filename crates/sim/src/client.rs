//! A client that acknowledges nothing unless told to, and checks every packet that it receives.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet, VecDeque};
use std::rc::Rc;

use weirmq_codec::{
    Ack, Frame, MAX_PACKET_BYTES, Packet, PacketType, Properties, Property, PropertyList, ReasonCode, Status,
    Subscribe, SubscriptionOptions, Unsubscribe, Version,
};

use crate::{ConnectBuilder, MessageBuilder, Received, Server, texts};

pub struct Client {
    pub connack: Received,
    pub version: Version,
    pub socket: usize,
    server: Rc<RefCell<Server>>,
    connect_properties: PropertyList,
    last_id: Cell<u16>,
    /// Whether the server runs until it is idle after each action of this client.
    runs_server: Cell<bool>,
    state: RefCell<ReceiveState>,
}

#[derive(Default)]
struct ReceiveState {
    inbox: VecDeque<Received>,
    last_kind: Option<PacketType>,
    unacknowledged: HashSet<u16>,
    aliases: HashMap<u32, String>,
}

/// Sending.
impl Client {
    pub(crate) fn new(
        server: &Rc<RefCell<Server>>,
        tenant: usize,
        version: Version,
        request: &ConnectBuilder,
    ) -> Self {
        Self {
            connack: Received::new(&Packet::PingResp, 0),
            version,
            socket: server.borrow_mut().open(tenant, request.host),
            server: Rc::clone(server),
            connect_properties: if version == Version::V5 {
                request.properties.clone()
            } else {
                PropertyList::default()
            },
            last_id: Cell::new(0),
            runs_server: Cell::new(true),
            state: RefCell::default(),
        }
    }

    /// From now on this client's actions do not run the server. The scenario does that.
    pub fn step_manually(&self) {
        self.runs_server.set(false);
    }

    fn act(&self, action: impl FnOnce(&mut Server)) {
        let mut server = self.server.borrow_mut();
        action(&mut server);
        if self.runs_server.get() {
            server.run_until_idle();
        }
    }

    pub fn send_bytes(&self, bytes: &[u8]) {
        self.act(|server| server.network.write(self.socket, bytes));
    }

    pub fn send(&self, packet: &Packet) {
        self.send_bytes(&packet.to_bytes(self.version));
    }

    pub fn send_publish(&self, message: &MessageBuilder, packet_id: u16) {
        self.send_bytes(&message.to_bytes(self.version, packet_id));
    }

    pub fn reply(&self, kind: PacketType, packet_id: u16, code: u8) {
        let frees_slot = matches!(kind, PacketType::PubAck | PacketType::PubComp)
            || (kind == PacketType::PubRec && code >= 0x80);
        // Check earlier packets against the window before this reply frees a slot in it.
        self.read_socket();
        if frees_slot {
            self.state.borrow_mut().unacknowledged.remove(&packet_id);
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
    pub fn drop_connection(&self) {
        self.act(|server| server.network.end(self.socket));
    }

    /// Stops reading, or starts again.
    pub fn stall(&self, is_stalled: bool) {
        self.act(|server| server.set_stalled(self.socket, is_stalled));
    }

    pub fn next_id(&self) -> u16 {
        self.last_id.set(self.last_id.get() % u16::MAX + 1);
        self.last_id.get()
    }
}

/// Whole exchanges.
impl Client {
    /// Completes the whole exchange. Returns the PUBACK or PUBREC, or `None` at QoS 0.
    #[track_caller]
    pub fn publish(&self, message: MessageBuilder) -> Option<Received> {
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
    pub fn subscribe_all(&self, filters: &[(&str, u8)], subscription_id: Option<u32>) -> Received {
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
    pub fn unsubscribe(&self, filters: &[&str]) -> Received {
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
    pub fn ack(&self, message: &Received) {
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
    pub fn packets(&self) -> Vec<Received> {
        self.read_socket();
        self.state.borrow_mut().inbox.drain(..).collect()
    }

    /// Takes the oldest packet of this type, if one has arrived.
    pub fn take(&self, kind: PacketType) -> Option<Received> {
        self.read_socket();
        let inbox = &mut self.state.borrow_mut().inbox;
        inbox.remove(inbox.iter().position(|received| received.kind == kind)?)
    }

    #[track_caller]
    pub fn expect(&self, kind: PacketType) -> Received {
        let Some(received) = self.take(kind) else { panic!("no {kind} among {:?}", self.packets()) };
        received
    }

    #[track_caller]
    pub fn expect_id(&self, kind: PacketType, id: u16) -> Received {
        let received = self.expect(kind);
        assert_eq!(received.id, id, "{received:?}");
        received
    }

    /// The messages that have arrived, left unacknowledged.
    pub fn unacked(&self) -> Vec<Received> {
        std::iter::from_fn(|| self.take(PacketType::Publish)).collect()
    }

    /// Acknowledges messages until no more come.
    pub fn drain(&self) -> Vec<Received> {
        let mut messages = Vec::new();
        while let Some(message) = self.take(PacketType::Publish) {
            self.ack(&message);
            messages.push(message);
        }
        messages
    }

    /// Asserts that exactly these payloads have arrived, and leaves them unacknowledged.
    #[track_caller]
    pub fn receives_unacked(&self, payloads: &[impl AsRef<str>]) -> Vec<Received> {
        self.compare(self.unacked(), payloads)
    }

    /// Acknowledges messages until no more come, and asserts that they had exactly these payloads.
    #[track_caller]
    pub fn receives(&self, payloads: &[impl AsRef<str>]) -> Vec<Received> {
        self.compare(self.drain(), payloads)
    }

    #[track_caller]
    pub fn receives_one(&self, payload: &str) -> Received {
        self.receives(&[payload]).remove(0)
    }

    /// Asserts that no packet has arrived, and that the connection is open.
    #[track_caller]
    pub fn expect_nothing(&self) {
        let packets = self.packets();
        assert!(packets.is_empty() && !self.is_closed(), "{packets:?}");
    }

    #[track_caller]
    fn compare(&self, messages: Vec<Received>, payloads: &[impl AsRef<str>]) -> Vec<Received> {
        assert_eq!(texts(&messages), payloads.iter().map(AsRef::as_ref).collect::<Vec<_>>());
        assert!(!self.is_closed(), "closed after {:?}", self.packets());
        messages
    }

    pub fn is_closed(&self) -> bool {
        self.server.borrow().network.is_closed(self.socket)
    }

    /// Asserts that the server has closed the connection, on MQTT 5.0 after a DISCONNECT with this code.
    #[track_caller]
    pub fn expect_closed_with(&self, code: u8) {
        assert!(self.is_closed(), "still open");
        let expected = (self.version == Version::V5).then_some(code);
        assert_eq!(self.take(PacketType::Disconnect).map(|disconnect| disconnect.code()), expected);
    }

    /// Asserts that the server has refused CONNECT with this code, or without one, and sent nothing else.
    #[track_caller]
    pub fn expect_refused_with(&self, code: Option<u8>) {
        let answers: Vec<_> = self
            .packets()
            .iter()
            .map(|received| (received.kind, received.code(), received.session_present))
            .collect();
        assert_eq!(answers, Vec::from_iter(code.map(|code| (PacketType::ConnAck, code, false))));
        assert!(self.is_closed(), "still open");
    }

    /// Asserts that the server has refused CONNECT. On MQTT 5.0 the code is `v5` and the reason string
    /// contains `words`. On earlier versions the return code is `v3`.
    #[track_caller]
    pub fn expect_refused_for(&self, v5: u8, v3: u8, words: &str) {
        let connack = self.expect(PacketType::ConnAck);
        match self.version {
            Version::V5 => connack.expect_failure(v5, words),
            _ => assert_eq!(ReasonCode(connack.code()).return_code(), Some(v3)),
        }
        assert!(self.is_closed(), "still open");
    }

    /// Publishes at QoS 1 or 2, and asserts that it is refused. On MQTT 5.0 the answer is 0x97 with a reason
    /// string that names `key`. On earlier versions the server closes the connection without an answer.
    #[track_caller]
    pub fn expect_over_quota(&self, message: MessageBuilder, key: &str) {
        if self.version == Version::V5 {
            return self.publish(message).expect("an answer").expect_failure(0x97, key);
        }
        self.send_publish(&message, self.next_id());
        assert!(self.is_closed() && self.packets().is_empty());
    }

    fn read_socket(&self) {
        let bytes = self.server.borrow_mut().network.read(self.socket);
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let frame =
                Frame::split(rest, MAX_PACKET_BYTES).expect("a legal length").expect("a whole packet");
            let packet = Packet::decode(frame, self.version).expect("a legal packet");
            self.check_and_store(Received::new(&packet, frame.bytes().len()));
            rest = &rest[frame.bytes().len()..];
        }
    }

    /// Checks the rules that hold for every packet of every scenario, and adds the packet to the inbox.
    fn check_and_store(&self, mut received: Received) {
        let state = &mut *self.state.borrow_mut();
        let announced = self.connect_properties.properties();
        let limit = |property, default| announced.number(property).unwrap_or(default) as usize;
        assert_eq!(
            received.kind == PacketType::ConnAck,
            state.last_kind.is_none(),
            "one CONNACK comes first: {received:?}"
        );
        assert_ne!(state.last_kind, Some(PacketType::Disconnect), "nothing follows DISCONNECT");
        state.last_kind = Some(received.kind);
        assert!(received.size <= limit(Property::MaximumPacketSize, u32::MAX), "too large: {received:?}");
        if received.kind != PacketType::Publish
            && announced.number(Property::RequestProblemInformation) == Some(0)
        {
            assert_eq!(received.string(Property::ReasonString), None);
        } else if self.version == Version::V5 && announced.get(Property::MaximumPacketSize).is_none() {
            // 0x84 refuses the protocol level in the MQTT 3 form, which has no reason string.
            let has_failed = received.codes.iter().any(|&code| code >= 0x80 && code != 0x84);
            assert_eq!(
                received.string(Property::ReasonString).is_some(),
                has_failed,
                "each failure is explained: {received:?}"
            );
        }
        if let Some(alias) = received.number(Property::TopicAlias) {
            assert!(alias as usize <= limit(Property::TopicAliasMaximum, 0), "alias {alias} was not offered");
            if received.uses_alias {
                received.topic.clone_from(&state.aliases[&alias]);
            }
            state.aliases.insert(alias, received.topic.clone());
        }
        if received.qos > 0 {
            assert!(state.unacknowledged.insert(received.id), "packet id {} is in use", received.id);
            assert!(
                state.unacknowledged.len() <= limit(Property::ReceiveMaximum, 65_535),
                "the window is overrun"
            );
        }
        state.inbox.push_back(received);
    }
}
