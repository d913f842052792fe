//! SUBSCRIBE, UNSUBSCRIBE and their acknowledgements.

use crate::DecodeError::{self, Malformed, Protocol};
use crate::properties::Location;
use crate::wire::{self, Reader};
use crate::{PacketType, Properties, QoS, ReasonCode, Version};

const NO_FILTER: DecodeError = Protocol("the packet holds no topic filter");

/// Its filters are valid UTF-8. The server checks their syntax, because it answers each one separately.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subscribe<'a> {
    pub packet_id: u16,
    pub properties: Properties<'a>,
    pub filters: Vec<(&'a str, SubscriptionOptions)>,
}

impl<'a> Subscribe<'a> {
    pub(crate) fn decode(mut reader: Reader<'a>, version: Version) -> Result<Self, DecodeError> {
        let (packet_id, properties) = read_head(&mut reader, version, PacketType::Subscribe)?;
        let reserved = if version == Version::V5 { 0xC0 } else { 0xFC };
        let mut filters = Vec::new();
        while !reader.is_empty() {
            let filter = reader.text()?;
            let byte = reader.u8()?;
            if byte & reserved != 0 {
                return Err(Malformed("reserved subscription option bits are set"));
            }
            let options = SubscriptionOptions::from_byte(byte);
            filters.push((filter, options.ok_or(Protocol("QoS or Retain Handling is 3"))?));
        }
        if filters.is_empty() { Err(NO_FILTER) } else { Ok(Self { packet_id, properties, filters }) }
    }

    pub fn encode(&self, version: Version, out: &mut Vec<u8>) {
        wire::put_packet(out, PacketType::Subscribe.first_byte(), |out| {
            out.extend(self.packet_id.to_be_bytes());
            self.properties.encode(version, out);
            for (filter, options) in &self.filters {
                wire::put_binary(out, filter.as_bytes());
                out.push(if version == Version::V5 { options.to_byte() } else { options.qos as u8 });
            }
        });
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SubscriptionOptions {
    pub qos: QoS,
    pub no_local: bool,
    pub retain_as_published: bool,
    pub retain_handling: RetainHandling,
}

impl SubscriptionOptions {
    pub fn from_byte(byte: u8) -> Option<Self> {
        Some(Self {
            qos: QoS::new(byte & 3)?,
            no_local: byte & 4 != 0,
            retain_as_published: byte & 8 != 0,
            retain_handling: RetainHandling::new(byte >> 4)?,
        })
    }

    pub fn to_byte(self) -> u8 {
        self.qos as u8
            | u8::from(self.no_local) << 2
            | u8::from(self.retain_as_published) << 3
            | (self.retain_handling as u8) << 4
    }
}

impl From<QoS> for SubscriptionOptions {
    fn from(qos: QoS) -> Self {
        Self { qos, ..Self::default() }
    }
}

/// When subscribing sends the retained messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RetainHandling {
    #[default]
    Always = 0,
    IfNew = 1,
    Never = 2,
}

impl RetainHandling {
    pub fn new(number: u8) -> Option<Self> {
        [Self::Always, Self::IfNew, Self::Never].get(usize::from(number)).copied()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unsubscribe<'a> {
    pub packet_id: u16,
    pub properties: Properties<'a>,
    pub filters: Vec<&'a str>,
}

impl<'a> Unsubscribe<'a> {
    pub(crate) fn decode(mut reader: Reader<'a>, version: Version) -> Result<Self, DecodeError> {
        let (packet_id, properties) = read_head(&mut reader, version, PacketType::Unsubscribe)?;
        let mut filters = Vec::new();
        while !reader.is_empty() {
            filters.push(reader.text()?);
        }
        if filters.is_empty() { Err(NO_FILTER) } else { Ok(Self { packet_id, properties, filters }) }
    }

    pub fn encode(&self, version: Version, out: &mut Vec<u8>) {
        wire::put_packet(out, PacketType::Unsubscribe.first_byte(), |out| {
            out.extend(self.packet_id.to_be_bytes());
            self.properties.encode(version, out);
            self.filters.iter().for_each(|filter| wire::put_binary(out, filter.as_bytes()));
        });
    }
}

/// SUBACK or UNSUBACK.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SubAck<'a> {
    pub kind: PacketType,
    pub packet_id: u16,
    pub properties: Properties<'a>,
    /// Before MQTT 5.0 every failure is sent as 0x80, and an UNSUBACK has no codes.
    pub codes: Vec<ReasonCode>,
}

impl<'a> SubAck<'a> {
    pub(crate) fn decode(
        mut reader: Reader<'a>,
        version: Version,
        kind: PacketType,
    ) -> Result<Self, DecodeError> {
        let (packet_id, properties) = read_head(&mut reader, version, kind)?;
        if version != Version::V5 && kind == PacketType::UnsubAck {
            reader.finish()?;
        } else if version != Version::V5 && reader.0.iter().any(|&code| code > 0x80) {
            return Err(Malformed("the SUBACK return code is reserved"));
        }
        let codes = reader.0.iter().map(|&byte| ReasonCode::decode(byte, kind)).collect::<Result<_, _>>()?;
        Ok(Self { kind, packet_id, properties, codes })
    }

    pub fn encode(&self, version: Version, out: &mut Vec<u8>) {
        wire::put_packet(out, self.kind.first_byte(), |out| {
            out.extend(self.packet_id.to_be_bytes());
            self.properties.encode(version, out);
            let codes = self.codes.iter().map(|code| code.0);
            match (version, self.kind) {
                (Version::V5, _) => out.extend(codes),
                (_, PacketType::SubAck) => out.extend(codes.map(|code| code.min(0x80))),
                _ => {}
            }
        });
    }
}

fn read_head<'a>(
    reader: &mut Reader<'a>,
    version: Version,
    kind: PacketType,
) -> Result<(u16, Properties<'a>), DecodeError> {
    Ok((reader.packet_id()?, Properties::decode(reader, version, Location::Packet(kind))?))
}
