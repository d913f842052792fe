//! The protocol's data types: integers, strings and binary data.

use crate::DecodeError::{self, Malformed, Protocol};

pub(crate) const MAX_VARINT: u32 = (1 << 28) - 1;

const TRUNCATED: DecodeError = Malformed("a field runs past the end of the packet");

/// Takes fields from the front of a packet. No method reads past its end.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn take(&mut self, count: usize) -> Result<&'a [u8], DecodeError> {
        self.0.split_off(..count).ok_or(TRUNCATED)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], DecodeError> {
        let (field, rest) = self.0.split_first_chunk().ok_or(TRUNCATED)?;
        self.0 = rest;
        Ok(*field)
    }

    #[inline]
    pub fn u8(&mut self) -> Result<u8, DecodeError> {
        self.array().map(u8::from_be_bytes)
    }

    #[inline]
    pub fn u16(&mut self) -> Result<u16, DecodeError> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn u32(&mut self) -> Result<u32, DecodeError> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline]
    pub fn packet_id(&mut self) -> Result<u16, DecodeError> {
        match self.u16()? {
            0 => Err(Protocol("the packet id is 0")),
            id => Ok(id),
        }
    }

    #[inline]
    pub fn varint(&mut self) -> Result<u32, DecodeError> {
        let (value, width) = peek_varint(self.0)?.ok_or(TRUNCATED)?;
        if width != varint_len(value as usize) {
            return Err(PADDED_VARINT);
        }
        self.take(width)?;
        Ok(value)
    }

    #[inline]
    pub fn binary(&mut self) -> Result<&'a [u8], DecodeError> {
        let length = self.u16()?;
        self.take(length.into())
    }

    pub fn text(&mut self) -> Result<&'a str, DecodeError> {
        text(self.binary()?)
    }

    #[inline]
    pub fn finish(self) -> Result<(), DecodeError> {
        if self.is_empty() { Ok(()) } else { Err(Malformed("bytes follow the last field")) }
    }
}

pub(crate) const PADDED_VARINT: DecodeError = Malformed("a length is not in its shortest form");

pub(crate) fn text(bytes: &[u8]) -> Result<&str, DecodeError> {
    if bytes.contains(&0) {
        return Err(Malformed("a string holds U+0000"));
    }
    str::from_utf8(bytes).map_err(|_| Malformed("a string is not valid UTF-8"))
}

/// The variable byte integer at the start of `bytes` and its width, or `None` if it is incomplete.
#[inline]
pub(crate) fn peek_varint(bytes: &[u8]) -> Result<Option<(u32, usize)>, DecodeError> {
    let mut value = 0;
    for index in 0..4 {
        let Some(&byte) = bytes.get(index) else { return Ok(None) };
        value |= u32::from(byte & 0x7F) << (7 * index);
        if byte < 0x80 {
            return Ok(Some((value, index + 1)));
        }
    }
    Err(Malformed("a length has more than four bytes"))
}

#[inline]
pub(crate) fn varint_len(value: usize) -> usize {
    match value {
        ..0x80 => 1,
        0x80..0x4000 => 2,
        0x4000..0x20_0000 => 3,
        _ => 4,
    }
}

#[inline]
pub(crate) fn put_varint(out: &mut Vec<u8>, mut value: usize) {
    debug_assert!(value <= MAX_VARINT as usize, "callers check a packet's size before encoding it");
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

#[inline]
pub(crate) fn put_binary(out: &mut Vec<u8>, bytes: &[u8]) {
    let length = u16::try_from(bytes.len()).expect("fields are decoded or checked before encoding");
    out.extend_from_slice(&length.to_be_bytes());
    out.extend_from_slice(bytes);
}

/// Appends a packet whose body length is only known once `body` has written it.
pub(crate) fn put_packet(out: &mut Vec<u8>, first_byte: u8, body: impl FnOnce(&mut Vec<u8>)) {
    out.push(first_byte);
    let start = out.len();
    body(out);
    let length = out.len() - start;
    put_varint(out, length);
    out[start..].rotate_left(length);
}
