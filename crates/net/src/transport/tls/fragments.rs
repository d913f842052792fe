//! Keeping records within the size that a small device asks for, by `max_fragment_length` (RFC 6066) or
//! `record_size_limit` (RFC 8449). `rustls` ignores both extensions.

use tls_parser::{TlsRecordType, parse_tls_raw_record};

pub const RECORD_HEADER_BYTES: usize = 5;
pub const MESSAGE_HEADER_BYTES: usize = 4;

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
pub fn split_message(messages: &[u8]) -> Option<(&[u8], &[u8])> {
    let &[_, high, middle, low] = messages.first_chunk()?;
    messages.split_at_checked(MESSAGE_HEADER_BYTES + u32::from_be_bytes([0, high, middle, low]) as usize)
}
