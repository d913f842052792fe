//! Short ways to write the packets that a scenario sends.

use weirmq_codec::{Connect, Packet, Property, PropertyList, Publish, QoS, Value, Version, Will};

/// A CONNECT with Clean Start.
pub fn request(client_id: &str) -> ConnectBuilder {
    ConnectBuilder { client_id: client_id.into(), clean_start: true, ..ConnectBuilder::default() }
}

#[derive(Clone, Default)]
pub struct ConnectBuilder {
    pub(crate) version: Option<Version>,
    pub(crate) host: u8,
    pub(crate) properties: PropertyList,
    client_id: String,
    clean_start: bool,
    keep_alive: u16,
    will: Option<MessageBuilder>,
    username: Option<String>,
    password: Option<String>,
    bridge: bool,
}

impl ConnectBuilder {
    pub fn version(self, version: Version) -> Self {
        Self { version: Some(version), ..self }
    }

    /// Clears Clean Start.
    pub fn resume(self) -> Self {
        Self { clean_start: false, ..self }
    }

    pub fn expiry(self, seconds: u32) -> Self {
        self.with(Property::SessionExpiry, seconds)
    }

    /// Starts or resumes a session that outlives its connection by an hour at least, on any version.
    pub fn persistent(self) -> Self {
        self.resume().expiry(3600)
    }

    pub fn window(self, receive_maximum: u32) -> Self {
        self.with(Property::ReceiveMaximum, receive_maximum)
    }

    pub fn keep_alive(self, keep_alive: u16) -> Self {
        Self { keep_alive, ..self }
    }

    pub fn will(self, will: MessageBuilder) -> Self {
        Self { will: Some(will), ..self }
    }

    pub fn username(self, username: &str) -> Self {
        Self { username: Some(username.into()), ..self }
    }

    /// The simulated server takes a username that is a number for the id of a credential.
    pub fn credential(self, id: u64) -> Self {
        self.username(&id.to_string())
    }

    /// Logs in through an authenticator. `logins.rs` describes the simulated tokens.
    pub fn token(self, authenticator: u64, token: &str) -> Self {
        Self { password: Some(token.into()), ..self.credential(authenticator) }
    }

    /// Connects from 10.0.0.`host`.
    pub fn host(self, host: u8) -> Self {
        Self { host, ..self }
    }

    pub fn bridge(self) -> Self {
        Self { bridge: true, ..self }
    }

    pub fn with<'a>(mut self, property: Property, value: impl Into<Value<'a>>) -> Self {
        self.properties.push(property, value);
        self
    }

    pub fn to_bytes(&self, version: Version) -> Vec<u8> {
        let will = self.will.as_ref().map(|will| Will {
            qos: will.qos,
            retain: will.retain,
            properties: will.properties.properties(),
            topic: &will.topic,
            payload: &will.payload,
        });
        let Self { clean_start, keep_alive, bridge, .. } = *self;
        let properties = self.properties.properties();
        let username = self.username.as_deref();
        let connect = Connect {
            clean_start,
            keep_alive,
            bridge,
            will,
            properties,
            username,
            password: self.password.as_deref().map(str::as_bytes),
            ..Connect::new(version, &self.client_id)
        };
        Packet::Connect(Box::new(connect)).to_bytes(version)
    }
}

/// A message at QoS 0, to publish or to use as a will.
pub fn msg(topic: &str, payload: impl AsRef<[u8]>) -> MessageBuilder {
    MessageBuilder { topic: topic.into(), payload: payload.as_ref().into(), ..MessageBuilder::default() }
}

#[derive(Clone, Default)]
pub struct MessageBuilder {
    pub(crate) qos: QoS,
    topic: String,
    payload: Vec<u8>,
    retain: bool,
    dup: bool,
    properties: PropertyList,
}

impl MessageBuilder {
    pub fn qos(self, qos: u8) -> Self {
        Self { qos: QoS::new(qos).expect("a QoS"), ..self }
    }

    pub fn retain(self) -> Self {
        Self { retain: true, ..self }
    }

    pub fn dup(self) -> Self {
        Self { dup: true, ..self }
    }

    pub fn expiry(self, seconds: u32) -> Self {
        self.with(Property::MessageExpiry, seconds)
    }

    pub fn with<'a>(mut self, property: Property, value: impl Into<Value<'a>>) -> Self {
        self.properties.push(property, value);
        self
    }

    pub fn to_bytes(&self, version: Version, packet_id: u16) -> Vec<u8> {
        let Self { qos, retain, dup, .. } = *self;
        let topic = self.topic.as_bytes();
        let properties = self.properties.properties();
        Packet::Publish(Publish { dup, qos, retain, topic, packet_id, properties, payload: &self.payload })
            .to_bytes(version)
    }
}

/// Bits of the subscription options byte, to be combined with a QoS.
pub mod options {
    pub const NO_LOCAL: u8 = 0x04;
    pub const RETAIN_AS_PUBLISHED: u8 = 0x08;
    pub const RETAINED_IF_NEW: u8 = 0x10;
    pub const NO_RETAINED: u8 = 0x20;
}

/// A packet from its first byte and the parts of a body of under 128 bytes.
pub fn frame(first_byte: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [&[first_byte, i8::try_from(body.len()).expect("a short body") as u8], &body[..]].concat()
}

/// `m1`, `m2` and so on.
pub fn numbered(count: usize) -> Vec<String> {
    (1..=count).map(|number| format!("m{number}")).collect()
}
