//! CONNECT and CONNACK.

use crate::DecodeError::{self, Malformed, Protocol};
use crate::properties::Location;
use crate::wire::{self, Reader};
use crate::{Frame, PacketType, Properties, Property, QoS, ReasonCode, Version, topic};

const RESERVED: u8 = 0x01;
const CLEAN_START: u8 = 0x02;
const WILL: u8 = 0x04;
const WILL_QOS: u8 = 0x18;
const WILL_RETAIN: u8 = 0x20;
const PASSWORD: u8 = 0x40;
const USERNAME: u8 = 0x80;
/// Mosquitto's bridges set this bit in the protocol level.
const BRIDGE: u8 = 0x80;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connect<'a> {
    pub version: Version,
    /// An MQTT 3 bridge, whose subscriptions have No Local and Retain As Published.
    pub bridge: bool,
    pub clean_start: bool,
    pub keep_alive: u16,
    pub properties: Properties<'a>,
    pub client_id: &'a str,
    pub will: Option<Will<'a>>,
    pub username: Option<&'a str>,
    pub password: Option<&'a [u8]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Will<'a> {
    pub qos: QoS,
    pub retain: bool,
    pub properties: Properties<'a>,
    pub topic: &'a str,
    pub payload: &'a [u8],
}

/// Who a CONNECT says that its client is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ConnectNames<'a> {
    pub client_id: &'a str,
    pub username: Option<&'a str>,
    pub password: Option<&'a [u8]>,
}

impl<'a> ConnectNames<'a> {
    /// As much as can be read from the start of a CONNECT that is incomplete or malformed.
    pub fn peek(stream: &'a [u8]) -> Self {
        let mut names = Self::default();
        // What has been read before an error is kept.
        let _ = names.read(Reader(stream));
        names
    }

    fn read(&mut self, mut reader: Reader<'a>) -> Result<(), DecodeError> {
        reader.u8()?;
        reader.varint()?;
        if !matches!(reader.binary()?, b"MQTT" | b"MQIsdp") {
            return Err(DecodeError::ProtocolName);
        }
        let has_properties = reader.u8()? & !BRIDGE >= Version::V5 as u8;
        let skip_properties = |reader: &mut Reader| {
            let length = if has_properties { reader.varint()? } else { 0 };
            reader.take(length as usize).map(drop)
        };
        let flags = reader.u8()?;
        let _keep_alive = reader.u16()?;
        skip_properties(&mut reader)?;
        self.client_id = str::from_utf8(reader.binary()?).unwrap_or_default();
        if flags & WILL != 0 {
            skip_properties(&mut reader)?;
            let _topic = reader.binary()?;
            let _payload = reader.binary()?;
        }
        if flags & USERNAME != 0 {
            self.username = str::from_utf8(reader.binary()?).ok().filter(|name| !name.is_empty());
        }
        if flags & PASSWORD != 0 {
            self.password = Some(reader.binary()?);
        }
        Ok(())
    }
}

impl<'a> Connect<'a> {
    /// A clean, anonymous connection without keep alive.
    pub fn new(version: Version, client_id: &'a str) -> Self {
        Self {
            version,
            bridge: false,
            clean_start: true,
            keep_alive: 0,
            properties: Properties::NONE,
            client_id,
            will: None,
            username: None,
            password: None,
        }
    }

    /// The version that the start of a CONNECT names, even if the rest is incomplete or malformed.
    pub fn peek_version(stream: &[u8]) -> Option<Version> {
        let (_, width) = wire::peek_varint(stream.get(1..)?).ok()??;
        read_protocol(&mut Reader(&stream[1 + width..])).ok().map(|(version, _)| version)
    }

    /// Decodes a frame of type CONNECT.
    pub fn decode(frame: Frame<'a>) -> Result<Self, DecodeError> {
        let mut reader = Reader(frame.body);
        let (version, bridge) = read_protocol(&mut reader)?;
        frame.check_header(version)?;
        let flags = reader.u8()?;
        // MQTT 3.1 ignores the flags that are unused, and lets the packet end before a username or password.
        let is_strict = version != Version::V3_1;
        if is_strict && flags & RESERVED != 0 {
            return Err(Malformed("the reserved connect flag is set"));
        }
        if is_strict && flags & WILL == 0 && flags & (WILL_QOS | WILL_RETAIN) != 0 {
            return Err(Malformed("will QoS or will retain is set without a will"));
        }
        if version != Version::V5 && flags & (USERNAME | PASSWORD) == PASSWORD {
            return Err(Malformed("there is a password without a username"));
        }
        let keep_alive = reader.u16()?;
        let properties = Properties::decode(&mut reader, version, Location::Packet(PacketType::Connect))?;
        let has = |property| properties.get(property).is_some();
        if has(Property::AuthenticationData) && !has(Property::AuthenticationMethod) {
            return Err(Protocol("there is Authentication Data without an Authentication Method"));
        }
        let client_id = reader.text()?;
        let will = (flags & WILL != 0).then(|| Will::decode(&mut reader, version, flags)).transpose()?;
        let has_username = flags & USERNAME != 0 && (is_strict || !reader.is_empty());
        let username = has_username.then(|| reader.text()).transpose()?;
        let has_password = flags & PASSWORD != 0 && (is_strict || !reader.is_empty());
        let password = has_password.then(|| reader.binary()).transpose()?;
        let clean_start = flags & CLEAN_START != 0;
        let connect = Self {
            version,
            bridge,
            clean_start,
            keep_alive,
            properties,
            client_id,
            will,
            username,
            password,
        };
        reader.finish()?;
        Ok(connect)
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        let flag = |set: bool, bits: u8| if set { bits } else { 0 };
        let flags = flag(self.clean_start, CLEAN_START)
            | self.will.map_or(0, |will| WILL | (will.qos as u8) << 3 | flag(will.retain, WILL_RETAIN))
            | flag(self.username.is_some(), USERNAME)
            | flag(self.password.is_some(), PASSWORD);
        wire::put_packet(out, PacketType::Connect.first_byte(), |out| {
            wire::put_binary(out, if self.version == Version::V3_1 { b"MQIsdp" } else { b"MQTT" });
            out.extend([self.version as u8 | flag(self.bridge, BRIDGE), flags]);
            out.extend(self.keep_alive.to_be_bytes());
            self.properties.encode(self.version, out);
            wire::put_binary(out, self.client_id.as_bytes());
            if let Some(will) = self.will {
                will.properties.encode(self.version, out);
                wire::put_binary(out, will.topic.as_bytes());
                wire::put_binary(out, will.payload);
            }
            for field in [self.username.map(str::as_bytes), self.password].into_iter().flatten() {
                wire::put_binary(out, field);
            }
        });
    }
}

/// Returns the version, and whether the client is a bridge.
fn read_protocol(reader: &mut Reader) -> Result<(Version, bool), DecodeError> {
    let name = reader.binary()?;
    let level = reader.u8()?;
    let version = match (name, level) {
        (b"MQIsdp", 3 | 0x83) => Version::V3_1,
        (b"MQTT", 4 | 0x84) => Version::V3_1_1,
        (b"MQTT", 5) => Version::V5,
        (b"MQTT" | b"MQIsdp", _) => return Err(DecodeError::ProtocolLevel(level)),
        _ => return Err(DecodeError::ProtocolName),
    };
    Ok((version, level & BRIDGE != 0))
}

impl<'a> Will<'a> {
    fn decode(reader: &mut Reader<'a>, version: Version, flags: u8) -> Result<Self, DecodeError> {
        let will = Self {
            qos: QoS::new((flags & WILL_QOS) >> 3).ok_or(Malformed("will QoS is 3"))?,
            retain: flags & WILL_RETAIN != 0,
            properties: Properties::decode(reader, version, Location::Will)?,
            topic: reader.text()?,
            payload: reader.binary()?,
        };
        topic::check_name_syntax(will.topic).map_err(DecodeError::Topic)?;
        Ok(will)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnAck<'a> {
    pub session_present: bool,
    /// Before MQTT 5.0 this is sent as its [`ReasonCode::return_code`], or as 3 if it has none.
    pub code: ReasonCode,
    pub properties: Properties<'a>,
}

impl<'a> ConnAck<'a> {
    pub(crate) fn decode(mut reader: Reader<'a>, version: Version) -> Result<Self, DecodeError> {
        let flags = reader.u8()?;
        let code = reader.u8()?;
        if flags > 1 {
            return Err(Malformed("reserved CONNACK flags are set"));
        }
        // A server that does not know MQTT 5.0 refuses it in the older form.
        let version = if code == 1 && reader.is_empty() { Version::V3_1_1 } else { version };
        let code = match version {
            Version::V5 => ReasonCode::decode(code, PacketType::ConnAck)?,
            _ => ReasonCode::from_return_code(code)?,
        };
        let properties = Properties::decode(&mut reader, version, Location::Packet(PacketType::ConnAck))?;
        reader.finish()?;
        let session_present = flags == 1 && version != Version::V3_1 && code == ReasonCode::SUCCESS;
        Ok(Self { session_present, code, properties })
    }

    pub fn encode(&self, version: Version, out: &mut Vec<u8>) {
        let code = if version == Version::V5 { self.code.0 } else { self.code.return_code().unwrap_or(3) };
        wire::put_packet(out, PacketType::ConnAck.first_byte(), |out| {
            out.extend([u8::from(self.session_present && version != Version::V3_1), code]);
            self.properties.encode(version, out);
        });
    }
}
