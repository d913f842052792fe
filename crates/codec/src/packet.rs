//! Any packet.

use crate::properties::Location;
use crate::wire::{self, Reader};
use crate::{
    Ack, ConnAck, Connect, DecodeError, Frame, PacketType, Properties, Publish, ReasonCode, SubAck,
    Subscribe, Unsubscribe, Version,
};

/// A packet from either side. The receiver checks whether its sender is allowed to send it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Packet<'a> {
    Connect(Box<Connect<'a>>),
    ConnAck(ConnAck<'a>),
    Publish(Publish<'a>),
    Ack(Ack<'a>),
    Subscribe(Subscribe<'a>),
    Unsubscribe(Unsubscribe<'a>),
    SubAck(SubAck<'a>),
    PingReq,
    PingResp,
    Disconnect(Status<'a>),
    Auth(Status<'a>),
}

impl<'a> Packet<'a> {
    /// Decodes a frame on a connection of this version. A CONNECT names its own.
    pub fn decode(frame: Frame<'a>, version: Version) -> Result<Self, DecodeError> {
        use PacketType as T;
        let body = || frame.check_header(version).map(|()| Reader(frame.body));
        Ok(match frame.packet_type() {
            T::Connect => Self::Connect(Box::new(Connect::decode(frame)?)),
            T::ConnAck => Self::ConnAck(ConnAck::decode(body()?, version)?),
            T::Publish => Self::Publish(Publish::decode(frame, version)?),
            T::PubAck | T::PubRec | T::PubRel | T::PubComp => Self::Ack(Ack::decode(frame, version)?),
            T::Subscribe => Self::Subscribe(Subscribe::decode(body()?, version)?),
            T::Unsubscribe => Self::Unsubscribe(Unsubscribe::decode(body()?, version)?),
            kind @ (T::SubAck | T::UnsubAck) => Self::SubAck(SubAck::decode(body()?, version, kind)?),
            T::PingReq => body()?.finish().map(|()| Self::PingReq)?,
            T::PingResp => body()?.finish().map(|()| Self::PingResp)?,
            T::Disconnect => Self::Disconnect(Status::decode(body()?, version, T::Disconnect)?),
            T::Auth if version == Version::V5 => Self::Auth(Status::decode(body()?, version, T::Auth)?),
            T::Auth | T::Reserved => return Err(DecodeError::Malformed("the packet type is reserved")),
        })
    }

    /// Appends the packet to `out`, leaving out what the version cannot carry.
    pub fn encode(&self, version: Version, out: &mut Vec<u8>) {
        match self {
            Self::Connect(packet) => packet.encode(out),
            Self::ConnAck(packet) => packet.encode(version, out),
            Self::Publish(packet) => packet.encode(version, out),
            Self::Ack(packet) => packet.encode(version, out),
            Self::Subscribe(packet) => packet.encode(version, out),
            Self::Unsubscribe(packet) => packet.encode(version, out),
            Self::SubAck(packet) => packet.encode(version, out),
            Self::PingReq | Self::PingResp => out.extend([self.packet_type().first_byte(), 0]),
            Self::Disconnect(status) | Self::Auth(status) => {
                wire::put_packet(out, self.packet_type().first_byte(), |out| status.encode(version, out));
            }
        }
    }

    pub fn to_bytes(&self, version: Version) -> Vec<u8> {
        let mut out = Vec::new();
        self.encode(version, &mut out);
        out
    }

    pub fn packet_type(&self) -> PacketType {
        match self {
            Self::Connect(_) => PacketType::Connect,
            Self::ConnAck(_) => PacketType::ConnAck,
            Self::Publish(_) => PacketType::Publish,
            Self::Ack(Ack { kind, .. }) | Self::SubAck(SubAck { kind, .. }) => *kind,
            Self::Subscribe(_) => PacketType::Subscribe,
            Self::Unsubscribe(_) => PacketType::Unsubscribe,
            Self::PingReq => PacketType::PingReq,
            Self::PingResp => PacketType::PingResp,
            Self::Disconnect(_) => PacketType::Disconnect,
            Self::Auth(_) => PacketType::Auth,
        }
    }
}

/// The reason code and properties that end a packet, and that are left out on plain success.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status<'a> {
    pub code: ReasonCode,
    pub properties: Properties<'a>,
}

impl<'a> Status<'a> {
    #[inline]
    pub(crate) fn decode(
        mut reader: Reader<'a>,
        version: Version,
        kind: PacketType,
    ) -> Result<Self, DecodeError> {
        let mut status = Self::default();
        if version == Version::V5 && !reader.is_empty() {
            status.code = ReasonCode::decode(reader.u8()?, kind)?;
            if !reader.is_empty() {
                status.properties = Properties::decode(&mut reader, version, Location::Packet(kind))?;
            }
        }
        reader.finish()?;
        Ok(status)
    }

    /// Whether the status is left out on the wire.
    #[inline]
    pub(crate) fn is_implied(&self, version: Version) -> bool {
        version != Version::V5 || (self.code == ReasonCode::SUCCESS && self.properties.is_empty())
    }

    pub(crate) fn encode(&self, version: Version, out: &mut Vec<u8>) {
        if !self.is_implied(version) {
            out.push(self.code.0);
            if !self.properties.is_empty() {
                self.properties.encode(version, out);
            }
        }
    }
}

impl From<ReasonCode> for Status<'_> {
    fn from(code: ReasonCode) -> Self {
        Self { code, properties: Properties::NONE }
    }
}
