//! The fixed header: where a packet ends, and of what type it is.

use crate::{DecodeError, Version, wire};

/// One whole packet, not yet decoded.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub(crate) first_byte: u8,
    pub(crate) body: &'a [u8],
    bytes: &'a [u8],
}

impl<'a> Frame<'a> {
    /// The packet at the start of `stream`, or `None` until all of it has arrived.
    ///
    /// A packet over `limit` bytes is refused on its header alone.
    #[inline(always)]
    pub fn split(stream: &'a [u8], limit: usize) -> Result<Option<Self>, DecodeError> {
        let Some((header, total)) = lengths(stream)? else { return Ok(None) };
        if total > limit {
            return Err(DecodeError::TooLarge { bytes: total as u32, limit: limit as u32 });
        }
        Ok(stream.get(..total).map(|bytes| Self { first_byte: bytes[0], body: &bytes[header..], bytes }))
    }

    /// The size that the packet at the start of `stream` declares, once its header is complete.
    pub fn declared_size(stream: &[u8]) -> Result<Option<usize>, DecodeError> {
        Ok(lengths(stream)?.map(|(_, total)| total))
    }

    /// The packet as it arrived, header included.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// What follows the fixed header.
    pub fn body(&self) -> &'a [u8] {
        self.body
    }

    #[inline]
    pub fn packet_type(&self) -> PacketType {
        PacketType::of(self.first_byte)
    }

    /// Checks the reserved flags, and on MQTT 5.0 that the length is not padded.
    #[inline(always)]
    pub(crate) fn check_header(&self, version: Version) -> Result<(), DecodeError> {
        let kind = self.packet_type();
        // MQTT 3.1 has no reserved flags. It calls them unused, and sets DUP on a repeat.
        if kind != PacketType::Publish && self.first_byte != kind.first_byte() && version != Version::V3_1 {
            return Err(DecodeError::Malformed("reserved header flags have the wrong value"));
        }
        let width = self.bytes.len() - self.body.len() - 1;
        if width > 1 && version == Version::V5 && width != wire::varint_len(self.body.len()) {
            return Err(wire::PADDED_VARINT);
        }
        Ok(())
    }
}

/// The lengths of the fixed header and of the whole packet.
#[inline(always)]
fn lengths(stream: &[u8]) -> Result<Option<(usize, usize)>, DecodeError> {
    if let [_, body @ ..0x80, ..] = *stream {
        return Ok(Some((2, 2 + usize::from(body))));
    }
    let Some(rest) = stream.get(1..) else { return Ok(None) };
    Ok(wire::peek_varint(rest)?.map(|(body, width)| (1 + width, 1 + width + body as usize)))
}

/// The sixteen values of a packet's first four bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacketType {
    Reserved,
    Connect,
    ConnAck,
    Publish,
    PubAck,
    PubRec,
    PubRel,
    PubComp,
    Subscribe,
    SubAck,
    Unsubscribe,
    UnsubAck,
    PingReq,
    PingResp,
    Disconnect,
    Auth,
}

impl PacketType {
    /// The type of the packet that starts with this byte.
    #[inline]
    pub fn of(first_byte: u8) -> Self {
        match first_byte >> 4 {
            0 => Self::Reserved,
            1 => Self::Connect,
            2 => Self::ConnAck,
            3 => Self::Publish,
            4 => Self::PubAck,
            5 => Self::PubRec,
            6 => Self::PubRel,
            7 => Self::PubComp,
            8 => Self::Subscribe,
            9 => Self::SubAck,
            10 => Self::Unsubscribe,
            11 => Self::UnsubAck,
            12 => Self::PingReq,
            13 => Self::PingResp,
            14 => Self::Disconnect,
            _ => Self::Auth,
        }
    }

    #[inline]
    pub fn first_byte(self) -> u8 {
        let flags = if matches!(self, Self::PubRel | Self::Subscribe | Self::Unsubscribe) { 2 } else { 0 };
        (self as u8) << 4 | flags
    }
}

impl std::fmt::Display for PacketType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}
