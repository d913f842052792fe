//! The headers of a WebSocket upgrade that tell which web page it comes from.

use tungstenite::http::header::{HOST, HeaderMap, ORIGIN, USER_AGENT};

/// A header is cut to this length, which is enough for any host name.
const MAX_HEADER_BYTES: usize = 300;

/// A WebSocket upgrade that has an `Origin` header.
#[derive(Clone, Debug)]
pub struct WebRequest {
    pub origin: String,
    pub(crate) host: String,
    /// Its `User-Agent` begins with `Mozilla/`. Every browser's does, and no page can change that.
    pub(crate) is_from_browser: bool,
}

impl WebRequest {
    /// `None` if there is no `Origin` header.
    pub fn from_headers(headers: &HeaderMap) -> Option<Box<Self>> {
        let text = |name| {
            let bytes = headers.get(name)?.as_bytes();
            Some(String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_HEADER_BYTES)]).into_owned())
        };
        Some(Box::new(Self {
            origin: text(ORIGIN)?,
            host: text(HOST).unwrap_or_default(),
            is_from_browser: text(USER_AGENT).is_some_and(|agent| agent.starts_with("Mozilla/")),
        }))
    }
}
