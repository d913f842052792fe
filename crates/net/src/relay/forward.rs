//! Forwarding a client's bytes to the node that runs its broker, and that node's bytes back.
//!
//! Each client has a link of its own, so back pressure and order are those of one socket. TLS's `close_notify`
//! means that the client or the broker has closed. If a link ends without it, a node has gone.

use mio::event::Event;
use weirmq_codec::Frame;
use weirmq_engine::{Busy, ClientCapabilities, DisconnectReason};

use super::NodeId;
use crate::transport::{Buffers, InputEnd, Received, Stream};

/// The most that a relay reads at once, and so about what it holds in each direction.
pub(crate) const RELAY_READ_BYTES: usize = 64 << 10;

/// One client's link, and the bytes in transit. The caller owns the client's stream.
pub(crate) struct Relay {
    node: NodeId,
    link: Stream,
    capabilities: ClientCapabilities,
    to_broker: Vec<u8>,
    to_client: PacketBuffer,
    client_input: ClientInput,
    /// One of the nodes has closed the link, and the client has a short time to take what is left.
    is_draining: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum ClientInput {
    Open,
    Ended,
    /// The sending half of the link has been closed too.
    EndForwarded,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RelayEnd {
    /// The broker has closed the connection, and has sent any reason itself.
    Closed,
    NodeLost,
}

impl Relay {
    /// `first_bytes` are the header and all that the client has sent. `ending` is set if nothing follows them.
    pub fn new(
        node: NodeId,
        link: Stream,
        capabilities: ClientCapabilities,
        first_bytes: Vec<u8>,
        ending: Option<InputEnd>,
    ) -> Self {
        Self {
            node,
            link,
            capabilities,
            to_broker: first_bytes,
            to_client: PacketBuffer::default(),
            client_input: if ending.is_some() { ClientInput::Ended } else { ClientInput::Open },
            is_draining: false,
        }
    }

    pub fn node(&self) -> NodeId {
        self.node
    }

    pub fn memory(&self) -> usize {
        size_of::<Self>() + self.link.memory() + self.to_broker.capacity() + self.to_client.bytes.capacity()
    }

    pub fn buffered_bytes(&self) -> usize {
        self.link.buffered_bytes() + self.to_broker.capacity() + self.to_client.bytes.capacity()
    }

    pub fn handle_link_event(&mut self, event: &Event) {
        self.link.handle_event(event);
    }

    /// Whether the link has yet to complete its TLS handshake.
    pub fn is_connecting(&self) -> bool {
        self.link.is_tls_handshaking()
    }

    /// Whether the other node has closed the link. Its last bytes may still be unread.
    pub fn has_node_closed(&self) -> bool {
        self.link.has_peer_closed()
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining
    }

    pub fn start_draining(&mut self) {
        self.is_draining = true;
    }

    /// Stops sending without `close_notify`, so that the broker blames this node and not the client.
    pub fn shut_down(&mut self) {
        self.client_input = ClientInput::EndForwarded;
        self.is_draining = true;
        self.link.shut_down_writing();
    }

    /// Reads once in each direction, and passes the bytes on. Returns how the link has ended, if it has.
    pub fn forward(&mut self, client: &mut Stream, buffers: &mut Buffers) -> Option<RelayEnd> {
        match self.forward_to_client(client, buffers) {
            Some(InputEnd::Closed) => Some(RelayEnd::Closed),
            Some(_) => Some(RelayEnd::NodeLost),
            None => {
                self.forward_to_broker(client, buffers);
                None
            }
        }
    }

    /// Whether [`Self::forward`] may have more to read without another event.
    pub fn has_work(&self, client: &Stream) -> bool {
        (self.wants_client_input() && client.is_readable()) || self.can_read_link()
    }

    /// What is left to send to the client, with the reason for the end if the broker could not give one.
    pub fn into_last_bytes(self, end: RelayEnd) -> Vec<u8> {
        let PacketBuffer { mut bytes, ready, packet_left, has_begun } = self.to_client;
        bytes.truncate(ready);
        if end == RelayEnd::NodeLost {
            if !has_begun {
                bytes.extend(self.capabilities.encode_refusal(&Busy::NodeUnreachable.into()));
            } else if packet_left == 0 {
                bytes.extend(self.capabilities.encode_disconnect(DisconnectReason::NodeLost));
            }
        }
        bytes
    }

    fn forward_to_broker(&mut self, client: &mut Stream, buffers: &mut Buffers) {
        send(&mut self.link, &mut self.to_broker, usize::MAX);
        if self.wants_client_input() && client.is_readable() {
            let Received { bytes, ending } = client.read(buffers);
            self.to_broker.extend_from_slice(bytes);
            if ending.is_some() {
                self.client_input = ClientInput::Ended;
            }
            send(&mut self.link, &mut self.to_broker, usize::MAX);
        }
        let must_close =
            self.client_input == ClientInput::Ended && self.to_broker.is_empty() && !self.is_connecting();
        if must_close && self.link.finish() {
            self.client_input = ClientInput::EndForwarded;
        }
    }

    /// Returns how the link's input has ended, if it has.
    fn forward_to_client(&mut self, client: &mut Stream, buffers: &mut Buffers) -> Option<InputEnd> {
        self.to_client.send_ready(client);
        if !self.can_read_link() {
            return None;
        }
        let Received { bytes, ending } = self.link.read(buffers);
        self.to_client.push(bytes);
        self.to_client.send_ready(client);
        ending
    }

    fn wants_client_input(&self) -> bool {
        self.client_input == ClientInput::Open && self.to_broker.is_empty() && !self.is_connecting()
    }

    /// The link is not read until the client has taken what is ready for it.
    fn can_read_link(&self) -> bool {
        self.to_client.ready == 0 && self.link.is_readable()
    }
}

/// The broker's bytes. Small packets are passed on whole, so that WebSocket messages end with a packet, and
/// so that a DISCONNECT can follow if the node is lost.
#[derive(Default)]
struct PacketBuffer {
    bytes: Vec<u8>,
    /// How many of them may be sent.
    ready: usize,
    /// What is still to arrive of a large packet whose start is ready or sent.
    packet_left: usize,
    /// The broker has answered the CONNECT.
    has_begun: bool,
}

impl PacketBuffer {
    fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        loop {
            let arrived = self.packet_left.min(self.bytes.len() - self.ready);
            self.ready += arrived;
            self.packet_left -= arrived;
            let rest = &self.bytes[self.ready..];
            match Frame::declared_size(rest) {
                Ok(Some(size)) if size <= rest.len() || size > RELAY_READ_BYTES => {
                    self.packet_left = size;
                    self.has_begun = true;
                }
                _ => return,
            }
        }
    }

    fn send_ready(&mut self, client: &mut Stream) {
        debug_assert!(self.ready <= self.bytes.len());
        self.ready -= send(client, &mut self.bytes, self.ready);
    }
}

/// Writes up to `limit` bytes from the front of a buffer, removes them, and returns their number. If the stream
/// is broken, they all count as written.
fn send(stream: &mut Stream, bytes: &mut Vec<u8>, limit: usize) -> usize {
    let limit = limit.min(bytes.len());
    let mut sent = 0;
    stream.flush();
    while sent < limit
        && let count @ 1.. = stream.write(std::iter::once(&bytes[sent..limit]))
    {
        sent += count;
    }
    if stream.is_broken() {
        sent = limit;
    }
    bytes.drain(..sent);
    if bytes.is_empty() {
        *bytes = Vec::new();
    }
    sent
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_packets_go_whole_and_large_ones_as_they_come() {
        let large = [&[0x30, 0x80, 0x80, 0x08][..], &[7; 128 << 10]].concat();
        let stream = [&[0x20, 2, 0, 0][..], &large, &[0xd0, 0], &[0x30, 3, 0, 1, b't']].concat();
        let boundaries = [0, 4, stream.len() - 7, stream.len() - 5, stream.len()];
        let within_large = 8..stream.len() - 7;
        for step in [1, 3, 1000, stream.len()] {
            let mut buffer = PacketBuffer::default();
            for chunk in stream.chunks(step) {
                buffer.push(chunk);
                let have = buffer.bytes.len();
                let whole = boundaries.into_iter().rfind(|&end| end <= have).unwrap();
                let expected =
                    if within_large.contains(&have) { (have, within_large.end - have) } else { (whole, 0) };
                assert_eq!((buffer.ready, buffer.packet_left), expected);
            }
        }
    }
}
