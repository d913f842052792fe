//! Reading a ClientHello, on which the settings of the server's end depend.

use rustls::NamedGroup;
use tls_parser::{
    SNIType, TlsExtension, TlsExtensionType, TlsRecordType, parse_tls_extension_alpn_content,
    parse_tls_extension_sni_content, parse_tls_extension_unknown, parse_tls_handshake_client_hello,
    parse_tls_raw_record,
};

use super::fragments::{MESSAGE_HEADER_BYTES, split_message};

/// The most plain text in any record.
const MAX_FRAGMENT_BYTES: usize = 16 << 10;
/// A ClientHello that takes more bytes or records than these is not from a device, and is not waited for.
const MAX_HELLO_BYTES: usize = 16 << 10;
const MAX_HELLO_RECORDS: usize = 32;

/// The default also stands for anything that is not a valid ClientHello, which is left for `rustls` to report.
#[derive(Debug, Default, PartialEq)]
pub struct Hello {
    /// The most plain text that the client takes in one record, if it has asked for a limit.
    pub fragment_bytes: Option<usize>,
    /// In lower case.
    pub server_name: Option<String>,
    /// It names HTTP in ALPN, as browsers do and MQTT libraries do not.
    pub is_browser: bool,
    /// It lists P-384 before X25519 and P-256, or without them.
    pub prefers_p384: bool,
}

/// Looks at the first bytes from a client. `None` if more are needed.
pub fn read_hello(input: &[u8]) -> Option<Hello> {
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
            Err(error) if error.is_incomplete() && input.len() < MAX_HELLO_BYTES => return None,
            Err(_) => break,
        }
        if let Some((hello, _)) = split_message(&message) {
            return Some(read_extensions(&hello[MESSAGE_HEADER_BYTES..]).unwrap_or_default());
        }
    }
    Some(Hello::default())
}

fn read_extensions(message: &[u8]) -> Option<Hello> {
    let mut extensions = parse_tls_handshake_client_hello(message).ok()?.1.ext?;
    let mut hello = Hello::default();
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
            (TlsExtensionType::SupportedGroups, [_, _, list @ ..]) => {
                let mut groups =
                    list.as_chunks().0.iter().map(|&id| NamedGroup::from(u16::from_be_bytes(id)));
                let first = groups.find(|group| {
                    matches!(group, NamedGroup::X25519 | NamedGroup::secp256r1 | NamedGroup::secp384r1)
                });
                hello.prefers_p384 = first == Some(NamedGroup::secp384r1);
            }
            (TlsExtensionType::ServerName, _) => {
                if let Ok((_, TlsExtension::SNI(names))) = parse_tls_extension_sni_content(content)
                    && let [(SNIType::HostName, name)] = names[..]
                {
                    hello.server_name = str::from_utf8(name).ok().map(str::to_ascii_lowercase);
                }
            }
            (TlsExtensionType::ApplicationLayerProtocolNegotiation, _) => {
                if let Ok((_, TlsExtension::ALPN(names))) = parse_tls_extension_alpn_content(content) {
                    hello.is_browser = names.contains(&&b"http/1.1"[..]);
                }
            }
            _ => {}
        }
    }
    hello.fragment_bytes = (limit < MAX_FRAGMENT_BYTES).then_some(limit);
    Some(hello)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(fragment_bytes: impl Into<Option<usize>>) -> Option<Hello> {
        Some(Hello { fragment_bytes: fragment_bytes.into(), ..Hello::default() })
    }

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
            (&[], limit(None)),
            (&[0, 1, 0, 1, 2], limit(1024)),
            (&[0, 1, 0, 1, 200], limit(None)),
            (&[0, 28, 0, 2, 0x40, 1], limit(None)),
            (&[0, 28, 0, 2, 0, 0], limit(None)),
            (&[0, 28, 0, 2, 0, 64], limit(63)),
            (&[0, 28, 0, 2, 8, 0, 0, 1, 0, 1, 1], limit(512)),
        ];
        for (extensions, expected) in cases {
            for record_bytes in [3, 200] {
                let input = hello(extensions, record_bytes);
                assert_eq!(read_hello(&input), expected);
                assert!((0..input.len()).all(|end| read_hello(&input[..end]).is_none()));
            }
        }
    }

    #[test]
    fn what_is_not_a_hello_is_not_waited_for() {
        assert_eq!(read_hello(b"\x10"), limit(None));
        assert_eq!(read_hello(&[22, 3, 1, 0xFF, 0xFF]), limit(None));
        assert_eq!(read_hello(&[22, 3, 1, 0, 0].repeat(MAX_HELLO_RECORDS)), limit(None));
        assert_eq!(read_hello(&[&[22, 3, 1, 0x40, 0][..], &[0xFF; 0x4000]].concat()), limit(None));
    }
}
