//! Keeping records within the size that a small device asks for, by `max_fragment_length` (RFC 6066) or
//! `record_size_limit` (RFC 8449). `rustls` ignores both extensions.

use tls_parser::{
    TlsExtension, TlsExtensionType, TlsRecordType, parse_tls_extension_unknown,
    parse_tls_handshake_client_hello, parse_tls_raw_record,
};

pub const RECORD_HEADER_BYTES: usize = 5;
const MESSAGE_HEADER_BYTES: usize = 4;
/// The most plain text in any record.
const MAX_FRAGMENT_BYTES: usize = 16 << 10;
/// A ClientHello that takes more bytes or records than these is not from a small device, and is not waited for.
const MAX_HELLO_BYTES: usize = 16 << 10;
const MAX_HELLO_RECORDS: usize = 32;

#[derive(Debug, PartialEq)]
pub enum Hello {
    Incomplete,
    /// The most plain text that the client takes in one record.
    Limit(usize),
    /// Also for anything that is not a valid ClientHello, which is left for `rustls` to report.
    NoLimit,
}

/// Looks at the first bytes from a client.
pub fn read_hello(input: &[u8]) -> Hello {
    let mut message = Vec::new();
    let mut rest = input;
    for _ in 0..MAX_HELLO_RECORDS {
        if rest.first().is_some_and(|&kind| kind != TlsRecordType::Handshake.0) {
            break;
        }
        match parse_tls_raw_record(rest) {
            Ok((after, record)) => {
                message.extend_from_slice(record.data);
                rest = after;
            }
            Err(error) if error.is_incomplete() && input.len() < MAX_HELLO_BYTES => return Hello::Incomplete,
            Err(_) => break,
        }
        if let Some((hello, _)) = split_message(&message) {
            return requested_limit(&hello[MESSAGE_HEADER_BYTES..]).map_or(Hello::NoLimit, Hello::Limit);
        }
    }
    Hello::NoLimit
}

fn requested_limit(hello: &[u8]) -> Option<usize> {
    let mut extensions = parse_tls_handshake_client_hello(hello).ok()?.1.ext?;
    let mut limit = MAX_FRAGMENT_BYTES;
    while let Ok((rest, TlsExtension::Unknown(kind, content))) = parse_tls_extension_unknown(extensions) {
        extensions = rest;
        match (kind, content) {
            (TlsExtensionType::MaxFragmentLength, &[code @ 1..=4]) => limit = limit.min(256 << code),
            (TlsExtensionType::RecordSizeLimit, &[high, low]) => {
                // In TLS 1.3 it includes the byte for the content type.
                if let bytes @ 64.. = usize::from(u16::from_be_bytes([high, low])) {
                    limit = limit.min(bytes - 1);
                }
            }
            _ => {}
        }
    }
    (limit < MAX_FRAGMENT_BYTES).then_some(limit)
}

/// Starts a new record for each unencrypted handshake message at the front of the server's first answer.
///
/// `rustls` fills each record, so a message that would fit into one may span two. Mbed TLS cannot read that.
pub fn align_handshake_records(records: &[u8], fragment_bytes: usize) -> Vec<u8> {
    let mut messages = Vec::new();
    let mut rest = records;
    while let Ok((after, record)) = parse_tls_raw_record(rest)
        && record.hdr.record_type == TlsRecordType::Handshake
    {
        messages.extend_from_slice(record.data);
        rest = after;
    }
    let mut aligned = Vec::new();
    let mut messages = &messages[..];
    while !messages.is_empty() {
        let (message, after) = split_message(messages).unwrap_or((messages, &[]));
        for fragment in message.chunks(fragment_bytes) {
            // The content type and version are those of the first record.
            aligned.extend_from_slice(&records[..3]);
            aligned.extend_from_slice(&(fragment.len() as u16).to_be_bytes());
            aligned.extend_from_slice(fragment);
        }
        messages = after;
    }
    aligned.extend_from_slice(rest);
    aligned
}

/// The first handshake message with its header, if it is complete, and what follows.
fn split_message(messages: &[u8]) -> Option<(&[u8], &[u8])> {
    let &[_, high, middle, low] = messages.first_chunk()?;
    messages.split_at_checked(MESSAGE_HEADER_BYTES + u32::from_be_bytes([0, high, middle, low]) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A ClientHello with these extensions, in records of `record_bytes`.
    fn hello(extensions: &[u8], record_bytes: usize) -> Vec<u8> {
        let start = [&[3, 3][..], &[7; 32], &[0, 0, 2, 0xC0, 0x2F, 1, 0, 0, extensions.len() as u8]].concat();
        let message = [&[1, 0, 0, (start.len() + extensions.len()) as u8], &start[..], extensions].concat();
        message
            .chunks(record_bytes)
            .flat_map(|part| [&[22, 3, 1, 0, part.len() as u8], part].concat())
            .collect()
    }

    #[test]
    fn the_smaller_valid_limit_holds_however_the_hello_is_split() {
        let cases: [(&[u8], _); 7] = [
            (&[], Hello::NoLimit),
            (&[0, 1, 0, 1, 2], Hello::Limit(1024)),
            (&[0, 1, 0, 1, 200], Hello::NoLimit),
            (&[0, 28, 0, 2, 0x40, 1], Hello::NoLimit),
            (&[0, 28, 0, 2, 0, 0], Hello::NoLimit),
            (&[0, 28, 0, 2, 0, 64], Hello::Limit(63)),
            (&[0, 28, 0, 2, 8, 0, 0, 1, 0, 1, 1], Hello::Limit(512)),
        ];
        for (extensions, expected) in cases {
            for record_bytes in [3, 200] {
                let input = hello(extensions, record_bytes);
                assert_eq!(read_hello(&input), expected);
                assert!((0..input.len()).all(|end| read_hello(&input[..end]) == Hello::Incomplete));
            }
        }
    }

    #[test]
    fn what_is_not_a_hello_is_not_waited_for() {
        assert_eq!(read_hello(b"\x10"), Hello::NoLimit);
        assert_eq!(read_hello(&[22, 3, 1, 0xFF, 0xFF]), Hello::NoLimit);
        assert_eq!(read_hello(&[22, 3, 1, 0, 0].repeat(MAX_HELLO_RECORDS)), Hello::NoLimit);
        assert_eq!(read_hello(&[&[22, 3, 1, 0x40, 0][..], &[0xFF; 0x4000]].concat()), Hello::NoLimit);
    }
}
