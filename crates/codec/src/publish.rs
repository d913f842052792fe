//! PUBLISH and its four acknowledgements.

use crate::DecodeError::{self, Malformed};
use crate::properties::Location;
use crate::topic::TopicError;
use crate::wire::{self, Reader};
use crate::{Frame, PacketType, Properties, QoS, Status, Version, topic};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Publish<'a> {
    pub dup: bool,
    pub qos: QoS,
    pub retain: bool,
    /// Valid UTF-8 without wildcards. Empty when a topic alias stands for it.
    pub topic: &'a [u8],
    /// 0 at QoS 0.
    pub packet_id: u16,
    pub properties: Properties<'a>,
    pub payload: &'a [u8],
}

impl<'a> Publish<'a> {
    /// Decodes a frame of type PUBLISH.
    #[inline]
    pub fn decode(frame: Frame<'a>, version: Version) -> Result<Self, DecodeError> {
        Self::decode_with(frame, version, topic::check_name_syntax)
    }

    /// Like [`Self::decode`], for a server. It also refuses a topic with a [`topic::DisallowedCharacter`].
    #[inline]
    pub fn decode_from_client(frame: Frame<'a>, version: Version) -> Result<Self, DecodeError> {
        Self::decode_with(frame, version, topic::check_name)
    }

    #[inline]
    fn decode_with(
        frame: Frame<'a>,
        version: Version,
        check_topic: impl Fn(&str) -> Result<(), TopicError>,
    ) -> Result<Self, DecodeError> {
        frame.check_header(version)?;
        let qos = QoS::new(frame.first_byte >> 1 & 3).ok_or(Malformed("QoS is 3"))?;
        let dup = frame.first_byte & 8 != 0;
        if dup && !qos.needs_ack() && version != Version::V3_1 {
            return Err(Malformed("DUP is set at QoS 0"));
        }
        let mut reader = Reader(frame.body);
        let topic = reader.binary()?;
        topic::check_field(topic, check_topic)?;
        let packet_id = if qos.needs_ack() { reader.packet_id()? } else { 0 };
        let properties = Properties::decode(&mut reader, version, Location::Packet(PacketType::Publish))?;
        if topic.is_empty() && properties.get(crate::Property::TopicAlias).is_none() {
            return Err(DecodeError::Protocol("the topic name is empty and there is no topic alias"));
        }
        Ok(Self {
            dup,
            qos,
            retain: frame.first_byte & 1 != 0,
            topic,
            packet_id,
            properties,
            payload: reader.0,
        })
    }

    /// What is left of a PUBLISH that [`Self::decode`] refuses for its topic or properties, so that it can be reported
    /// and acknowledged. The topic may be any bytes, and the properties are left out.
    pub fn decode_unchecked(frame: Frame<'a>, version: Version) -> Result<Self, DecodeError> {
        let qos = QoS::new(frame.first_byte >> 1 & 3).ok_or(Malformed("QoS is 3"))?;
        let mut reader = Reader(frame.body);
        let topic = reader.binary()?;
        let packet_id = if qos.needs_ack() { reader.packet_id()? } else { 0 };
        if version == Version::V5 {
            let length = reader.varint()?;
            reader.take(length as usize)?;
        }
        let retain = frame.first_byte & 1 != 0;
        Ok(Self { qos, retain, topic, packet_id, payload: reader.0, ..Self::default() })
    }

    pub fn encode(&self, version: Version, out: &mut Vec<u8>) {
        let Self { dup, qos, retain, topic, packet_id, properties, payload } = *self;
        let shared = if version == Version::V5 { properties.as_bytes() } else { &[] };
        let head = PublishHead {
            version,
            dup,
            qos,
            retain,
            topic,
            packet_id,
            own_properties: Properties::NONE,
            shared_properties_len: shared.len(),
            payload_len: payload.len(),
        };
        head.encode(out);
        out.extend_from_slice(shared);
        out.extend_from_slice(payload);
    }
}

/// The start of a PUBLISH: the part that differs between the recipients of one message.
///
/// The packet is completed by the properties that all of them share, and then the payload.
#[derive(Clone, Copy, Debug)]
pub struct PublishHead<'a> {
    pub version: Version,
    pub dup: bool,
    pub qos: QoS,
    pub retain: bool,
    pub topic: &'a [u8],
    pub packet_id: u16,
    /// Both kinds of properties must be empty before MQTT 5.0.
    pub own_properties: Properties<'a>,
    pub shared_properties_len: usize,
    pub payload_len: usize,
}

impl PublishHead<'_> {
    /// The size of the whole packet.
    #[inline]
    pub fn packet_len(&self) -> usize {
        let body = self.body_len();
        1 + wire::varint_len(body) + body
    }

    #[inline(always)]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let flags = u8::from(self.dup) << 3 | (self.qos as u8) << 1 | u8::from(self.retain);
        let first_byte = PacketType::Publish.first_byte() | flags;
        let body = self.body_len();
        if body < 0x80 {
            out.extend_from_slice(&[first_byte, body as u8, 0, self.topic.len() as u8]);
            out.extend_from_slice(self.topic);
        } else {
            out.push(first_byte);
            wire::put_varint(out, body);
            wire::put_binary(out, self.topic);
        }
        if self.qos.needs_ack() {
            out.extend_from_slice(&self.packet_id.to_be_bytes());
        }
        if self.version == Version::V5 {
            wire::put_varint(out, self.properties_len());
            if !self.own_properties.is_empty() {
                out.extend_from_slice(self.own_properties.as_bytes());
            }
        }
    }

    #[inline]
    fn properties_len(&self) -> usize {
        self.own_properties.as_bytes().len() + self.shared_properties_len
    }

    #[inline]
    fn body_len(&self) -> usize {
        let id = if self.qos.needs_ack() { 2 } else { 0 };
        let properties = match self.version {
            Version::V5 => wire::varint_len(self.properties_len()) + self.properties_len(),
            _ => 0,
        };
        2 + self.topic.len() + id + properties + self.payload_len
    }
}

/// PUBACK, PUBREC, PUBREL or PUBCOMP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ack<'a> {
    pub kind: PacketType,
    pub packet_id: u16,
    pub status: Status<'a>,
}

impl<'a> Ack<'a> {
    /// A successful acknowledgement.
    #[inline]
    pub fn new(kind: PacketType, packet_id: u16) -> Self {
        Self { kind, packet_id, status: Status::default() }
    }

    /// Decodes a frame of one of the four types.
    #[inline(always)]
    pub fn decode(frame: Frame<'a>, version: Version) -> Result<Self, DecodeError> {
        frame.check_header(version)?;
        let kind = frame.packet_type();
        let mut reader = Reader(frame.body);
        let packet_id = reader.packet_id()?;
        // Nearly all end here.
        if reader.is_empty() {
            return Ok(Self::new(kind, packet_id));
        }
        Ok(Self { kind, packet_id, status: Status::decode(reader, version, kind)? })
    }

    #[inline(always)]
    pub fn encode(&self, version: Version, out: &mut Vec<u8>) {
        let [high, low] = self.packet_id.to_be_bytes();
        if self.status.is_implied(version) {
            return out.extend_from_slice(&[self.kind.first_byte(), 2, high, low]);
        }
        wire::put_packet(out, self.kind.first_byte(), |out| {
            out.extend_from_slice(&[high, low]);
            self.status.encode(version, out);
        });
    }
}
