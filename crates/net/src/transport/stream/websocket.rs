//! The WebSocket layer: the HTTP upgrade, and MQTT bytes in binary messages.

use std::io::IoSlice;
use std::net::SocketAddr;

use ipnet::IpNet;
use tungstenite::client::IntoClientRequest;
use tungstenite::handshake::machine::TryParse;
use tungstenite::handshake::{client, derive_accept_key, server};
use tungstenite::http::header::{HeaderValue, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_PROTOCOL};
use tungstenite::protocol::Role;
use weirmq_codec::{Frame, PacketType};

use super::InputEnd;
use super::frames::Frames;
use crate::transport::forwarded::X_FORWARDED_FOR;
use crate::transport::{WebRequest, forwarded_client};

/// In order of preference. The second is what MQTT 3.1 clients offer.
const SUBPROTOCOLS: [&str; 2] = ["mqtt", "mqttv3.1"];
/// The longest HTTP head in the upgrade. It leaves room for a browser's cookies.
const MAX_HEAD_BYTES: usize = 32 << 10;

pub(super) struct WebSocket {
    frames: Frames,
    /// On the server, until it is taken for authentication.
    request: Option<Box<WebRequest>>,
    /// On the server, until it is taken.
    proxy: Option<Box<HttpProxy>>,
    /// Present until the HTTP upgrade is complete.
    upgrade: Option<Upgrade>,
    /// What is left of the packet in which the last outgoing message ended.
    packet_left: usize,
}

/// For a connection from a trusted proxy.
pub(crate) struct HttpProxy {
    /// The proxy's address at first, and that of its client once the upgrade has named one.
    pub client: SocketAddr,
    pub trusted: Vec<IpNet>,
}

struct Upgrade {
    head: Vec<u8>,
    /// On the client, what the server must answer to its key.
    expected_accept: Option<String>,
}

impl WebSocket {
    pub fn accept() -> Self {
        Self::new(Role::Server, None)
    }

    /// The server's end, where the HTTP upgrade has been answered elsewhere.
    pub fn upgraded(request: Option<Box<WebRequest>>) -> Self {
        Self { upgrade: None, request, ..Self::accept() }
    }

    pub fn connect(url: &str) -> Result<Self, InputEnd> {
        let to_input_end = |error: tungstenite::Error| InputEnd::WebSocket(error.to_string());
        let mut request = url.into_client_request().map_err(to_input_end)?;
        request.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(SUBPROTOCOLS[0]));
        let (head, key) = client::generate_request(request).map_err(to_input_end)?;
        let mut websocket = Self::new(Role::Client, Some(derive_accept_key(key.as_bytes())));
        *websocket.outgoing() = head;
        Ok(websocket)
    }

    fn new(role: Role, expected_accept: Option<String>) -> Self {
        let upgrade = Some(Upgrade { head: Vec::new(), expected_accept });
        Self { frames: Frames::new(role), request: None, proxy: None, upgrade, packet_left: 0 }
    }

    pub fn take_request(&mut self) -> Option<Box<WebRequest>> {
        self.request.take()
    }

    pub fn set_proxy(&mut self, proxy: Option<Box<HttpProxy>>) {
        self.proxy = proxy;
    }

    pub fn take_forwarded_client(&mut self) -> Option<SocketAddr> {
        self.proxy.take().map(|proxy| proxy.client)
    }

    pub fn is_upgrading(&self) -> bool {
        self.upgrade.is_some()
    }

    pub fn buffered_bytes(&self) -> usize {
        self.frames.memory() + self.upgrade.as_ref().map_or(0, |upgrade| upgrade.head.capacity())
    }

    /// Bytes for the layer below to send.
    pub fn outgoing(&mut self) -> &mut Vec<u8> {
        self.frames.outgoing()
    }

    /// Appends the MQTT bytes in `input` to `out`, also when the stream ends among them.
    pub fn unframe(&mut self, input: &[u8], out: &mut Vec<u8>) -> Result<(), InputEnd> {
        if self.upgrade.is_none() {
            return self.frames.decode(input, out);
        }
        match self.upgrade(input)? {
            Some(rest) => self.frames.decode(&rest, out),
            None => Ok(()),
        }
    }

    /// Sends bytes from the front of `parts` as one message, and returns their number.
    pub fn frame(&mut self, parts: &[IoSlice]) -> usize {
        if self.upgrade.is_some() || parts.is_empty() {
            return 0;
        }
        let mut bytes = parts.iter().map(|part| &part[..]).collect::<Vec<_>>().concat();
        // Some clients expect whole packets in a message, so end on a boundary if there is one.
        let mut boundary = 0;
        let mut next = self.packet_left;
        while next <= bytes.len() {
            boundary = next;
            let Ok(Some(size)) = Frame::declared_size(&bytes[next..]) else { break };
            next += size;
        }
        if boundary > 0 {
            bytes.truncate(boundary);
            next = boundary;
        }
        let count = bytes.len();
        self.packet_left = next.saturating_sub(count);
        self.frames.send_binary(&bytes);
        count
    }

    pub fn close(&mut self) {
        if self.upgrade.is_none() {
            self.frames.send_close();
        }
    }

    /// Passes `input` through the upgrade. Once that is done, returns what follows the HTTP head.
    fn upgrade(&mut self, input: &[u8]) -> Result<Option<Vec<u8>>, InputEnd> {
        let Some(upgrade) = &mut self.upgrade else { return Ok(Some(input.into())) };
        if upgrade.head.is_empty() && input.first() == Some(&PacketType::Connect.first_byte()) {
            return Err(InputEnd::MqttBeforeUpgrade(input.into()));
        }
        upgrade.head.extend_from_slice(input);
        // Only a line break can complete the head. The first bytes are parsed too, to reject other protocols early.
        let is_worth_parsing = input.contains(&b'\n') || upgrade.head.len() == input.len();
        let head = if is_worth_parsing { &upgrade.head[..] } else { &[] };
        let outgoing = self.frames.outgoing();
        let used = match &upgrade.expected_accept {
            Some(expected) => check_response(head, expected),
            None => {
                let used = answer_request(head, outgoing, &mut self.request, self.proxy.as_deref_mut());
                if let Err(reason) = &used {
                    reject_request(reason, outgoing);
                }
                used
            }
        };
        match used.map_err(InputEnd::WebSocket)? {
            Some(used) => Ok(self.upgrade.take().map(|mut upgrade| upgrade.head.split_off(used))),
            None if upgrade.head.len() > MAX_HEAD_BYTES => {
                Err(InputEnd::WebSocket(format!("the HTTP head is longer than {MAX_HEAD_BYTES} bytes")))
            }
            None => Ok(None),
        }
    }
}

/// Once `head` holds a whole request, writes the response and returns the request's length.
fn answer_request(
    head: &[u8],
    out: &mut Vec<u8>,
    web_request: &mut Option<Box<WebRequest>>,
    proxy: Option<&mut HttpProxy>,
) -> Result<Option<usize>, String> {
    let Some((used, request)) = server::Request::try_parse(head).map_err(|error| error.to_string())? else {
        return Ok(None);
    };
    if let Some(HttpProxy { client, trusted }) = proxy {
        // A proxy that does not set the header would pass on one that a client has forged.
        if !request.headers().contains_key(X_FORWARDED_FOR) {
            return Err(
                "one of the trusted_proxies has sent neither X-Forwarded-For nor a PROXY header".into()
            );
        }
        let is_trusted = |address| trusted.iter().any(|range| range.contains(&address));
        *client = forwarded_client(*client, request.headers(), is_trusted);
    }
    server::write_response(out, &answer_upgrade(&request)?).map_err(|error| error.to_string())?;
    *web_request = WebRequest::from_headers(request.headers());
    Ok(Some(used))
}

/// The response that accepts an upgrade to MQTT over WebSocket, or the reason for rejecting it.
pub fn answer_upgrade(request: &server::Request) -> Result<server::Response, String> {
    let mut response = server::create_response(request).map_err(|error| error.to_string())?;
    let offers = request.headers().get_all(SEC_WEBSOCKET_PROTOCOL);
    let offered: Vec<_> =
        offers.iter().flat_map(|value| value.to_str().unwrap_or("").split(',').map(str::trim)).collect();
    let chosen = SUBPROTOCOLS.into_iter().find(|name| offered.contains(name));
    let chosen = chosen.ok_or("the client must offer the subprotocol mqtt")?;
    response.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(chosen));
    Ok(response)
}

fn reject_request(reason: &str, out: &mut Vec<u8>) {
    let body = format!("This port serves MQTT over WebSocket: {reason}\n");
    let head = "HTTP/1.1 400 Bad Request\r\nConnection: close\r\nContent-Type: text/plain\r\nContent-Length";
    out.extend(format!("{head}: {}\r\n\r\n{body}", body.len()).bytes());
}

/// Once `head` holds a whole response that agrees to the upgrade, returns its length.
fn check_response(head: &[u8], expected_accept: &str) -> Result<Option<usize>, String> {
    let Some((used, response)) = client::Response::try_parse(head).map_err(|error| error.to_string())? else {
        return Ok(None);
    };
    if response.headers().get(SEC_WEBSOCKET_ACCEPT).is_some_and(|key| key == expected_accept) {
        Ok(Some(used))
    } else {
        Err(format!("the server answered the upgrade with {}", response.status()))
    }
}

#[cfg(test)]
mod tests {
    use std::mem::take;

    use weirmq_codec::{Packet, Publish, Version};

    use super::*;

    fn pair() -> (WebSocket, WebSocket) {
        let mut client = WebSocket::connect("ws://localhost/any").unwrap();
        let mut server = WebSocket::accept();
        for byte in take(client.outgoing()) {
            server.unframe(&[byte], &mut Vec::new()).unwrap();
        }
        client.unframe(&take(server.outgoing()), &mut Vec::new()).unwrap();
        (client, server)
    }

    #[test]
    fn messages_end_on_packet_boundaries_where_they_can() {
        let (mut client, mut server) = pair();
        let packet = |size| {
            Packet::Publish(Publish { topic: b"t", payload: &vec![7; size], ..Publish::default() })
                .to_bytes(Version::V3_1_1)
        };
        let stream = [packet(35), packet(35), packet(35), packet(244), packet(5)].concat();
        let mut rest = &stream[..];
        let mut sizes = Vec::new();
        let mut arrived = Vec::new();
        while !rest.is_empty() {
            let count = server.frame(&[IoSlice::new(&rest[..rest.len().min(100)])]);
            client.unframe(&take(server.outgoing()), &mut arrived).unwrap();
            sizes.push(count);
            rest = &rest[count..];
        }
        assert_eq!(sizes, [80, 40, 100, 100, 60]);
        assert_eq!(arrived, stream);
    }
}
