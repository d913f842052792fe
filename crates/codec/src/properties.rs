//! MQTT 5.0 properties. They are checked once, and then kept and forwarded as the bytes that arrived.

use crate::topic::DisallowedCharacter;
use crate::wire::{self, Reader};
use crate::{DecodeError, PacketType, Version, topic};

/// A checked property list, without its length prefix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Properties<'a>(&'a [u8]);

impl<'a> Properties<'a> {
    pub const NONE: Self = Self(&[]);

    /// Wraps bytes that came from [`Self::as_bytes`].
    #[inline]
    pub fn from_checked(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    #[inline]
    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// The properties in their order on the wire.
    pub fn iter(self) -> impl Iterator<Item = (Property, Value<'a>)> {
        let mut reader = Reader(self.0);
        std::iter::from_fn(move || read_property(&mut reader).ok())
    }

    /// Each property as a list of one. This is faster than [`Self::iter`], which checks each text again.
    pub fn split(self) -> impl Iterator<Item = (Property, Self)> {
        let mut reader = Reader(self.0);
        std::iter::from_fn(move || {
            let rest = reader.0;
            let property = skip_property(&mut reader)?;
            Some((property, Self(&rest[..rest.len() - reader.0.len()])))
        })
    }

    pub fn get(self, wanted: Property) -> Option<Value<'a>> {
        let (_, found) = self.split().find(|(property, _)| *property == wanted)?;
        found.iter().next().map(|(_, value)| value)
    }

    pub fn number(self, property: Property) -> Option<u32> {
        if let Value::Number(number) = self.get(property)? { Some(number) } else { None }
    }

    pub fn binary(self, property: Property) -> Option<&'a [u8]> {
        if let Value::Binary(bytes) = self.get(property)? { Some(bytes) } else { None }
    }

    pub fn text(self, property: Property) -> Option<&'a str> {
        if let Value::Text(text) = self.get(property)? { Some(text) } else { None }
    }

    /// Decodes the properties of a PUBLISH, which begin with their length.
    pub fn of_publish(bytes: &'a [u8]) -> Result<Self, DecodeError> {
        Self::decode(&mut Reader(bytes), Version::V5, Location::Packet(PacketType::Publish))
    }

    #[inline(always)]
    pub(crate) fn decode(
        reader: &mut Reader<'a>,
        version: Version,
        location: Location,
    ) -> Result<Self, DecodeError> {
        if version != Version::V5 {
            return Ok(Self::NONE);
        }
        if let [0, rest @ ..] = reader.0 {
            reader.0 = rest;
            return Ok(Self::NONE);
        }
        let length = reader.varint()?;
        let properties = Self(reader.take(length as usize)?);
        properties.check(location)?;
        Ok(properties)
    }

    /// For properties that a server forwards: refuses any text with a [`DisallowedCharacter`].
    pub fn check_characters(self) -> Result<(), DecodeError> {
        for (property, value) in self.iter() {
            let found = match value {
                Value::Text(text) => DisallowedCharacter::find(text),
                Value::Pair(name, text) => {
                    DisallowedCharacter::find(name).or_else(|| DisallowedCharacter::find(text))
                }
                _ => None,
            };
            if let Some(character) = found {
                return Err(DecodeError::PropertyCharacter(property, character));
            }
        }
        Ok(())
    }

    fn check(self, location: Location) -> Result<(), DecodeError> {
        let mut reader = Reader(self.0);
        let mut seen = 0u64;
        while !reader.is_empty() {
            let (property, value) = read_property(&mut reader)?;
            if !property.is_allowed_in(location) {
                return Err(DecodeError::MisplacedProperty(property));
            }
            let repeatable = property == Property::User
                || (property == Property::SubscriptionId
                    && location == Location::Packet(PacketType::Publish));
            if seen & 1 << property as u8 != 0 && !repeatable {
                return Err(DecodeError::RepeatedProperty(property));
            }
            seen |= 1 << property as u8;
            check_value(property, value)?;
        }
        Ok(())
    }

    pub(crate) fn encode(self, version: Version, out: &mut Vec<u8>) {
        if version == Version::V5 {
            wire::put_varint(out, self.0.len());
            out.extend_from_slice(self.0);
        }
    }
}

/// A property list under construction.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PropertyList(Vec<u8>);

impl PropertyList {
    /// Appends a property.
    ///
    /// # Panics
    /// If the value is of another kind than the property takes, or longer than 65,535 bytes.
    pub fn push<'v>(&mut self, property: Property, value: impl Into<Value<'v>>) -> &mut Self {
        let out = &mut self.0;
        out.push(property as u8);
        match (property.kind(), value.into()) {
            (Kind::Byte, Value::Number(number)) => out.push(number as u8),
            (Kind::TwoByte, Value::Number(number)) => out.extend((number as u16).to_be_bytes()),
            (Kind::FourByte, Value::Number(number)) => out.extend(number.to_be_bytes()),
            (Kind::Varint, Value::Number(number)) => wire::put_varint(out, number as usize),
            (Kind::Text, Value::Text(text)) => wire::put_binary(out, text.as_bytes()),
            (Kind::Binary, Value::Binary(bytes)) => wire::put_binary(out, bytes),
            (Kind::Pair, Value::Pair(name, text)) => {
                wire::put_binary(out, name.as_bytes());
                wire::put_binary(out, text.as_bytes());
            }
            (_, value) => panic!("{property} cannot hold {value:?}"),
        }
        self
    }

    pub fn append(&mut self, properties: Properties) {
        self.0.extend_from_slice(properties.0);
    }

    #[inline]
    pub fn clear(&mut self) {
        self.0.clear();
    }

    #[inline]
    pub fn properties(&self) -> Properties<'_> {
        Properties(&self.0)
    }
}

impl<'v> FromIterator<(Property, Value<'v>)> for PropertyList {
    fn from_iter<I: IntoIterator<Item = (Property, Value<'v>)>>(pairs: I) -> Self {
        let mut list = Self::default();
        for (property, value) in pairs {
            list.push(property, value);
        }
        list
    }
}

/// A property's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Value<'a> {
    Number(u32),
    Text(&'a str),
    Binary(&'a [u8]),
    Pair(&'a str, &'a str),
}

impl From<u32> for Value<'_> {
    fn from(number: u32) -> Self {
        Self::Number(number)
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text)
    }
}

/// How a property's value is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// 0 or 1.
    Byte,
    TwoByte,
    FourByte,
    Varint,
    Text,
    Binary,
    Pair,
}

/// What a property list belongs to, which decides the properties allowed in it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Location {
    Packet(PacketType),
    Will,
}

macro_rules! properties {
    ($($variant:ident = $id:literal, $name:literal, $kind:ident, $($packet:ident)|*;)+) => {
        /// A property identifier. It displays as the specification's name.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Property {
            $($variant = $id,)+
        }

        impl Property {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            fn from_id(id: u8) -> Option<Self> {
                match id {
                    $($id => Some(Self::$variant),)+
                    _ => None,
                }
            }

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }

            pub fn kind(self) -> Kind {
                match self {
                    $(Self::$variant => Kind::$kind,)+
                }
            }

            /// Whether the specification allows this property in a packet of the given type.
            pub fn belongs_to(self, packet: PacketType) -> bool {
                match self {
                    $(Self::$variant => false $(|| packet == PacketType::$packet)*,)+
                }
            }
        }
    };
}

properties! {
    PayloadFormat = 0x01, "Payload Format Indicator", Byte, Publish;
    MessageExpiry = 0x02, "Message Expiry Interval", FourByte, Publish;
    ContentType = 0x03, "Content Type", Text, Publish;
    ResponseTopic = 0x08, "Response Topic", Text, Publish;
    CorrelationData = 0x09, "Correlation Data", Binary, Publish;
    SubscriptionId = 0x0B, "Subscription Identifier", Varint, Publish | Subscribe;
    SessionExpiry = 0x11, "Session Expiry Interval", FourByte, Connect | ConnAck | Disconnect;
    AssignedClientId = 0x12, "Assigned Client Identifier", Text, ConnAck;
    ServerKeepAlive = 0x13, "Server Keep Alive", TwoByte, ConnAck;
    AuthenticationMethod = 0x15, "Authentication Method", Text, Connect | ConnAck | Auth;
    AuthenticationData = 0x16, "Authentication Data", Binary, Connect | ConnAck | Auth;
    RequestProblemInformation = 0x17, "Request Problem Information", Byte, Connect;
    WillDelay = 0x18, "Will Delay Interval", FourByte, ;
    RequestResponseInformation = 0x19, "Request Response Information", Byte, Connect;
    ResponseInformation = 0x1A, "Response Information", Text, ConnAck;
    ServerReference = 0x1C, "Server Reference", Text, ConnAck | Disconnect;
    ReasonString = 0x1F, "Reason String", Text,
        ConnAck | PubAck | PubRec | PubRel | PubComp | SubAck | UnsubAck | Disconnect | Auth;
    ReceiveMaximum = 0x21, "Receive Maximum", TwoByte, Connect | ConnAck;
    TopicAliasMaximum = 0x22, "Topic Alias Maximum", TwoByte, Connect | ConnAck;
    TopicAlias = 0x23, "Topic Alias", TwoByte, Publish;
    MaximumQoS = 0x24, "Maximum QoS", Byte, ConnAck;
    RetainAvailable = 0x25, "Retain Available", Byte, ConnAck;
    User = 0x26, "User Property", Pair,
        Connect | ConnAck | Publish | PubAck | PubRec | PubRel | PubComp | Subscribe | SubAck
        | Unsubscribe | UnsubAck | Disconnect | Auth;
    MaximumPacketSize = 0x27, "Maximum Packet Size", FourByte, Connect | ConnAck;
    WildcardsAvailable = 0x28, "Wildcard Subscription Available", Byte, ConnAck;
    SubscriptionIdsAvailable = 0x29, "Subscription Identifier Available", Byte, ConnAck;
    SharedSubscriptionsAvailable = 0x2A, "Shared Subscription Available", Byte, ConnAck;
}

impl Property {
    /// Whether the specification allows this property in a will.
    pub fn belongs_to_will(self) -> bool {
        match self {
            Self::WillDelay => true,
            Self::SubscriptionId | Self::TopicAlias => false,
            other => other.belongs_to(PacketType::Publish),
        }
    }

    fn is_allowed_in(self, location: Location) -> bool {
        match location {
            Location::Packet(packet) => self.belongs_to(packet),
            Location::Will => self.belongs_to_will(),
        }
    }

    /// The values that a numeric property may have.
    pub fn range(self) -> std::ops::RangeInclusive<u32> {
        let never_zero = matches!(
            self,
            Self::SubscriptionId | Self::ReceiveMaximum | Self::TopicAlias | Self::MaximumPacketSize
        );
        let highest = match self.kind() {
            Kind::Byte => 1,
            Kind::TwoByte => u16::MAX.into(),
            Kind::Varint => wire::MAX_VARINT,
            _ => u32::MAX,
        };
        never_zero.into()..=highest
    }
}

impl std::fmt::Display for Property {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

fn read_property<'a>(reader: &mut Reader<'a>) -> Result<(Property, Value<'a>), DecodeError> {
    let property = Property::from_id(reader.u8()?).ok_or(DecodeError::Malformed("unknown property"))?;
    let value = match property.kind() {
        Kind::Byte => Value::Number(reader.u8()?.into()),
        Kind::TwoByte => Value::Number(reader.u16()?.into()),
        Kind::FourByte => Value::Number(reader.u32()?),
        Kind::Varint => Value::Number(reader.varint()?),
        Kind::Text => Value::Text(reader.text()?),
        Kind::Binary => Value::Binary(reader.binary()?),
        Kind::Pair => Value::Pair(reader.text()?, reader.text()?),
    };
    Ok((property, value))
}

#[inline]
fn skip_property(reader: &mut Reader) -> Option<Property> {
    let property = Property::from_id(reader.u8().ok()?)?;
    let skipped = match property.kind() {
        Kind::Byte => reader.take(1),
        Kind::TwoByte => reader.take(2),
        Kind::FourByte => reader.take(4),
        Kind::Varint => return reader.varint().ok().map(|_| property),
        Kind::Text | Kind::Binary => reader.binary(),
        Kind::Pair => reader.binary().and_then(|_| reader.binary()),
    };
    skipped.ok().map(|_| property)
}

fn check_value(property: Property, value: Value) -> Result<(), DecodeError> {
    match (property, value) {
        (_, Value::Number(number)) if !property.range().contains(&number) => {
            Err(DecodeError::PropertyValue(property, number))
        }
        (Property::ResponseTopic, Value::Text(name)) if topic::check_name_syntax(name).is_err() => {
            Err(DecodeError::Protocol("the Response Topic is not a valid topic name"))
        }
        _ => Ok(()),
    }
}
