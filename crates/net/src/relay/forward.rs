//! Forwarding a client's bytes to the node that runs its broker, and that node's bytes back.
//!
//! Each client has a channel of its own, so back pressure and order are those of one socket.

use std::io::IoSlice;
use std::task::{Context, Poll, Waker};

use weirmq_codec::Frame;
use weirmq_engine::{Busy, ClientCapabilities, DisconnectReason};

use super::{NodeId, OpeningChannel};
use crate::transport::{Buffers, Channel, InputEnd, Received, Stream};

/// Packets up to this size are passed on whole.
const WHOLE_PACKET_BYTES: usize = 16 << 10;

/// One client's channel, and the bytes in transit. The caller owns the client's stream.
pub(crate) struct Relay {
    node: NodeId,
    channel: ChannelState,
    capabilities: ClientCapabilities,
    /// What the channel has had no room for.
    to_broker: Vec<u8>,
    to_client: PacketBuffer,
    client_input: ClientInput,
    /// One of the nodes has closed the channel, and the client has a short time to take what is left.
    is_draining: bool,
}

enum ChannelState {
    Opening(OpeningChannel, Waker),
    /// It has opened, and [`Relay::forward`] has yet to use it.
    Opened(Channel),
    InUse(Channel),
    Failed,
}

#[derive(Clone, Copy, PartialEq)]
enum ClientInput {
    Open,
    Ended,
    /// The sending half of the channel has been closed too.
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
    /// `waker` must lead to [`Self::poll_channel`].
    pub fn new(
        node: NodeId,
        opening: OpeningChannel,
        waker: Waker,
        capabilities: ClientCapabilities,
        first_bytes: Vec<u8>,
        ending: Option<InputEnd>,
    ) -> Self {
        waker.wake_by_ref();
        Self {
            node,
            channel: ChannelState::Opening(opening, waker),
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
        size_of::<Self>() + Channel::FIXED_BYTES + self.buffered_bytes()
    }

    pub fn buffered_bytes(&self) -> usize {
        let unread = self.channel_in_use().map_or(0, Channel::buffered_bytes);
        unread + self.to_broker.capacity() + self.to_client.bytes.capacity()
    }

    /// Call [`Self::forward`] afterwards.
    pub fn poll_channel(&mut self) {
        match &mut self.channel {
            ChannelState::Opening(opening, waker) => {
                match opening.as_mut().poll(&mut Context::from_waker(waker)) {
                    Poll::Ready(Some(mut channel)) => {
                        channel.set_waker(waker.clone());
                        self.channel = ChannelState::Opened(channel);
                    }
                    Poll::Ready(None) => self.channel = ChannelState::Failed,
                    Poll::Pending => {}
                }
            }
            ChannelState::Opened(channel) | ChannelState::InUse(channel) => channel.receive(),
            ChannelState::Failed => {}
        }
    }

    /// It becomes `false` in a call of [`Self::forward`].
    pub fn is_opening(&self) -> bool {
        self.channel_in_use().is_none()
    }

    /// Whether the other node has closed the channel. Its last bytes may still be unread.
    pub fn has_node_closed(&self) -> bool {
        self.channel_in_use().is_some_and(Channel::has_input_ended)
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining
    }

    pub fn start_draining(&mut self) {
        self.is_draining = true;
    }

    /// Stops sending in such a way that the broker blames this node and not the client.
    pub fn shut_down(&mut self) {
        self.client_input = ClientInput::EndForwarded;
        self.is_draining = true;
        self.to_broker = Vec::new();
        if let ChannelState::InUse(channel) = &mut self.channel {
            channel.interrupt();
        }
    }

    /// Reads once in each direction, and passes the bytes on. Returns how the channel has ended, if it has.
    pub fn forward(&mut self, client: &mut Stream, buffers: &mut Buffers) -> Option<RelayEnd> {
        let mut channel = match std::mem::replace(&mut self.channel, ChannelState::Failed) {
            ChannelState::Opened(channel) | ChannelState::InUse(channel) => channel,
            ChannelState::Failed => return Some(RelayEnd::NodeLost),
            opening @ ChannelState::Opening(..) => {
                self.channel = opening;
                return None;
            }
        };
        match self.forward_to_client(&mut channel, client) {
            Some(InputEnd::Closed) => return Some(RelayEnd::Closed),
            Some(_) => return Some(RelayEnd::NodeLost),
            None => self.forward_to_broker(&mut channel, client, buffers),
        }
        self.channel = ChannelState::InUse(channel);
        None
    }

    /// Whether [`Self::forward`] may have more to read without another event.
    pub fn has_work(&self, client: &Stream) -> bool {
        self.channel_in_use().is_some_and(|channel| {
            (self.wants_client_input() && client.is_readable())
                || (self.to_client.is_drained() && channel.is_readable())
        })
    }

    /// What is left to send to the client, with the reason for the end if the broker could not give one.
    pub fn into_last_bytes(self, end: RelayEnd) -> Vec<u8> {
        let PacketBuffer { mut bytes, sent, ready, packet_left, has_begun } = self.to_client;
        bytes.truncate(ready);
        bytes.drain(..sent);
        if end == RelayEnd::NodeLost {
            if !has_begun {
                bytes.extend(self.capabilities.encode_refusal(&Busy::NodeUnreachable.into()));
            } else if packet_left == 0 {
                bytes.extend(self.capabilities.encode_disconnect(DisconnectReason::NodeLost));
            }
        }
        bytes
    }

    fn channel_in_use(&self) -> Option<&Channel> {
        match &self.channel {
            ChannelState::InUse(channel) => Some(channel),
            _ => None,
        }
    }

    fn forward_to_broker(&mut self, channel: &mut Channel, client: &mut Stream, buffers: &mut Buffers) {
        if !self.to_broker.is_empty() {
            let sent = send_to_broker(channel, &self.to_broker);
            if sent > 0 {
                self.to_broker = self.to_broker[sent..].into();
            }
        }
        if self.wants_client_input() && client.is_readable() {
            let Received { bytes, ending } = client.read(buffers);
            self.to_broker = bytes[send_to_broker(channel, bytes)..].into();
            if ending.is_some() {
                self.client_input = ClientInput::Ended;
            }
            client.flush();
        }
        if self.client_input == ClientInput::Ended && self.to_broker.is_empty() {
            channel.finish();
            self.client_input = ClientInput::EndForwarded;
        }
    }

    /// The channel is not read until the client has taken what is ready for it. Returns how the channel's input has
    /// ended, if it has.
    fn forward_to_client(&mut self, channel: &mut Channel, client: &mut Stream) -> Option<InputEnd> {
        self.to_client.send_ready(client);
        if !self.to_client.is_drained() || !channel.is_readable() {
            return None;
        }
        let (bytes, ending) = channel.read();
        self.to_client.push(bytes);
        self.to_client.send_ready(client);
        ending
    }

    fn wants_client_input(&self) -> bool {
        self.client_input == ClientInput::Open && self.to_broker.is_empty()
    }
}

/// Returns how many bytes the channel has taken. A broken one takes them all, and its input says why.
fn send_to_broker(channel: &mut Channel, bytes: &[u8]) -> usize {
    channel.write(&[IoSlice::new(bytes)]).unwrap_or(bytes.len())
}

/// The broker's bytes. Small packets are passed on whole, so that WebSocket messages end with a packet, and
/// so that a DISCONNECT can follow if the node is lost.
#[derive(Default)]
struct PacketBuffer {
    bytes: Vec<u8>,
    /// How many of them have been sent, and how many may be.
    sent: usize,
    ready: usize,
    /// What is still to arrive of a large packet whose start is ready or sent.
    packet_left: usize,
    /// The broker has answered the CONNECT.
    has_begun: bool,
}

impl PacketBuffer {
    fn is_drained(&self) -> bool {
        self.ready == 0
    }

    fn push(&mut self, bytes: Vec<u8>) {
        if self.bytes.is_empty() {
            self.bytes = bytes;
        } else {
            self.bytes.extend_from_slice(&bytes);
        }
        loop {
            let arrived = self.packet_left.min(self.bytes.len() - self.ready);
            self.ready += arrived;
            self.packet_left -= arrived;
            let rest = &self.bytes[self.ready..];
            match Frame::declared_size(rest) {
                Ok(Some(size)) if size <= rest.len() || size > WHOLE_PACKET_BYTES => {
                    self.packet_left = size;
                    self.has_begun = true;
                }
                _ => return,
            }
        }
    }

    /// If the client's stream is broken, all counts as sent.
    fn send_ready(&mut self, client: &mut Stream) {
        client.flush();
        while self.sent < self.ready
            && let count @ 1.. = client.write(std::iter::once(&self.bytes[self.sent..self.ready]))
        {
            self.sent += count;
        }
        if self.ready > 0 && (self.sent == self.ready || client.is_broken()) {
            self.bytes = self.bytes[self.ready..].into();
            self.sent = 0;
            self.ready = 0;
        }
    }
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
                buffer.push(chunk.into());
                let have = buffer.bytes.len();
                let whole = boundaries.into_iter().rfind(|&end| end <= have).unwrap();
                let expected =
                    if within_large.contains(&have) { (have, within_large.end - have) } else { (whole, 0) };
                assert_eq!((buffer.ready, buffer.packet_left), expected);
            }
        }
    }
}
