//! A packet that a client has received.

use weirmq_codec::{Packet, PacketType, Properties, Property, PropertyList, Value};

#[derive(Clone, Debug)]
pub struct Received {
    pub kind: PacketType,
    pub size: usize,
    pub id: u16,
    pub codes: Vec<u8>,
    pub properties: PropertyList,
    pub session_present: bool,
    /// With any topic alias resolved.
    pub topic: String,
    /// The packet had a topic alias in place of a topic.
    pub uses_alias: bool,
    /// The payload.
    pub text: String,
    pub qos: u8,
    pub retain: bool,
    pub dup: bool,
}

impl Received {
    pub(crate) fn new(packet: &Packet, size: usize) -> Self {
        let (id, codes, properties) = match packet {
            Packet::ConnAck(connack) => (0, vec![connack.code], connack.properties),
            Packet::Publish(publish) => (publish.packet_id, Vec::new(), publish.properties),
            Packet::Ack(ack) => (ack.packet_id, vec![ack.status.code], ack.status.properties),
            Packet::SubAck(ack) => (ack.packet_id, ack.codes.clone(), ack.properties),
            Packet::Disconnect(status) | Packet::Auth(status) => (0, vec![status.code], status.properties),
            Packet::PingResp => (0, Vec::new(), Properties::NONE),
            other => panic!("a server may not send {other:?}"),
        };
        let publish = if let Packet::Publish(publish) = packet { *publish } else { Default::default() };
        Self {
            kind: packet.packet_type(),
            size,
            id,
            codes: codes.iter().map(|code| code.0).collect(),
            properties: properties.iter().collect(),
            session_present: matches!(packet, Packet::ConnAck(connack) if connack.session_present),
            topic: String::from_utf8_lossy(publish.topic).into(),
            uses_alias: publish.topic.is_empty(),
            text: String::from_utf8_lossy(publish.payload).into(),
            qos: publish.qos as u8,
            retain: publish.retain,
            dup: publish.dup,
        }
    }

    pub fn code(&self) -> u8 {
        self.codes[0]
    }

    /// Asserts that the packet has this code, and a reason string that contains `words`.
    #[track_caller]
    pub fn expect_failure(&self, code: u8, words: &str) {
        assert!(
            self.codes.contains(&code)
                && self.string(Property::ReasonString).is_some_and(|reason| reason.contains(words)),
            "{self:?}"
        );
    }

    pub fn number(&self, property: Property) -> Option<u32> {
        self.properties.properties().number(property)
    }

    pub fn string(&self, property: Property) -> Option<&str> {
        self.properties.properties().text(property)
    }

    pub fn all(&self, wanted: Property) -> Vec<Value<'_>> {
        self.properties
            .properties()
            .iter()
            .filter(|(property, _)| *property == wanted)
            .map(|(_, value)| value)
            .collect()
    }
}

pub fn texts(messages: &[Received]) -> Vec<&str> {
    messages.iter().map(|message| message.text.as_str()).collect()
}
