//! Carrying a client's bytes to the node that runs its broker, and that node's bytes back.
//!
//! Each client has a connection of its own to that node, so back pressure and order are those of one
//! socket. TLS's closing alert means that the client or the broker has closed. Without it, a node has gone.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use mio::event::Event;
use weirmq_codec::Frame;
use weirmq_engine::{Busy, ClientCapabilities, DisconnectReason, Refusal, Time};

use super::handshakes::Candidate;
use super::unattached::LINGER_TIME;
use super::{Connection, State, Worker};
use crate::relay::router::RelayHeader;
use crate::{Buffers, InputEnd, NodeId, Received, Stream};

/// Set in the poll token of a relay's link. The rest of it is the client's token.
const LINK_BIT: usize = 1 << 30;
/// The most that a relay reads at once, and so about what it holds in each direction.
pub(super) const RELAY_BYTES: usize = 64 << 10;
const HANDSHAKE_TIME: Duration = Duration::from_secs(5);

pub(super) struct Relay {
    node: NodeId,
    link: Stream,
    capabilities: ClientCapabilities,
    /// What the link has yet to take.
    inward: Vec<u8>,
    input: Input,
    outward: Outward,
    /// Its deadline is that of its end.
    is_ending: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Input {
    Open,
    Ended,
    /// The link has been told of the end.
    Passed,
}

/// The broker's bytes. They are passed on in whole packets where those are small, so that WebSocket
/// messages end with a packet and a DISCONNECT can follow.
#[derive(Default)]
struct Outward {
    bytes: Vec<u8>,
    /// How many of them may go.
    ready: usize,
    /// What is still to come of a large packet that has begun to go.
    owed: usize,
    has_begun: bool,
}

impl Outward {
    fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        loop {
            let taken = self.owed.min(self.bytes.len() - self.ready);
            (self.ready, self.owed) = (self.ready + taken, self.owed - taken);
            let rest = &self.bytes[self.ready..];
            match Frame::declared_size(rest) {
                Ok(Some(size)) if size <= rest.len() || size > RELAY_BYTES => {
                    (self.owed, self.has_begun) = (size, true)
                }
                _ => return,
            }
        }
    }
}

impl Relay {
    fn carry_inward(&mut self, client: &mut Stream, buffers: &mut Buffers) {
        send(&mut self.link, &mut self.inward, usize::MAX);
        if self.wants_input() && client.is_readable() {
            let Received { bytes, ending } = client.read(buffers);
            self.inward.extend_from_slice(bytes);
            if ending.is_some() {
                self.input = Input::Ended;
            }
            send(&mut self.link, &mut self.inward, usize::MAX);
        }
        if self.input == Input::Ended
            && self.inward.is_empty()
            && !self.link.is_handshaking()
            && self.link.finish()
        {
            self.input = Input::Passed;
        }
    }

    pub fn memory(&self) -> usize {
        size_of::<Self>() + self.link.memory() + self.inward.capacity() + self.outward.bytes.capacity()
    }

    pub fn buffered_bytes(&self) -> usize {
        self.link.buffered_bytes() + self.inward.capacity() + self.outward.bytes.capacity()
    }

    /// Gives the link's ending, if that has come.
    fn carry_outward(&mut self, client: &mut Stream, buffers: &mut Buffers) -> Option<InputEnd> {
        self.send_outward(client);
        if self.outward.ready > 0 || !self.link.is_readable() {
            return None;
        }
        let Received { bytes, ending } = self.link.read(buffers);
        self.outward.push(bytes);
        self.send_outward(client);
        ending
    }

    fn send_outward(&mut self, client: &mut Stream) {
        let Outward { bytes, ready, .. } = &mut self.outward;
        *ready -= send(client, bytes, *ready);
    }

    fn wants_input(&self) -> bool {
        self.input == Input::Open && self.inward.is_empty() && !self.link.is_handshaking()
    }

    /// What is left to send to the client, with the reason for the end if the broker has not given one.
    fn last_bytes(self, is_severed: bool) -> Vec<u8> {
        let Outward { mut bytes, ready, owed, has_begun } = self.outward;
        bytes.truncate(ready);
        match is_severed.then_some(DisconnectReason::NodeLost) {
            Some(_) if !has_begun => bytes.extend(self.capabilities.encode_refusal(&unreachable_node())),
            Some(cause) if owed == 0 => bytes.extend(self.capabilities.encode_disconnect(cause)),
            _ => {}
        }
        bytes
    }
}

/// Writes up to `most` bytes from the front of a buffer, and says how many have gone. A broken stream takes all.
fn send(stream: &mut Stream, bytes: &mut Vec<u8>, most: usize) -> usize {
    let (most, mut sent) = (most.min(bytes.len()), 0);
    stream.flush();
    while sent < most
        && let count @ 1.. = stream.write([&bytes[sent..most]].into_iter())
    {
        sent += count;
    }
    let sent = if stream.is_broken() { most } else { sent };
    bytes.drain(..sent);
    if bytes.is_empty() {
        *bytes = Vec::new();
    }
    sent
}

fn unreachable_node() -> Refusal {
    Busy::NodeUnreachable.into()
}

impl Worker {
    pub(super) fn begin_relay(
        &mut self,
        token: u32,
        (node, address): (NodeId, SocketAddr),
        introduction: &RelayHeader,
        candidate: Candidate,
    ) {
        let Candidate { hello, connect, input, ending } = candidate;
        let link = match self.open_link(token, address) {
            Ok(link) => link,
            Err(error) => {
                tracing::warn!("cannot open a link to the node at {address}: {error}");
                return self.refuse(token, hello.capabilities, &unreachable_node());
            }
        };
        let relay = Relay {
            node,
            link,
            capabilities: hello.capabilities,
            inward: [introduction.encode(), connect, input].concat(),
            input: if ending.is_some() { Input::Ended } else { Input::Open },
            outward: Outward::default(),
            is_ending: false,
        };
        self.connections[token as usize].ticket = None;
        self.set_state(token, State::Relayed(Box::new(relay)), self.now + HANDSHAKE_TIME);
        self.list(token);
    }

    fn open_link(&self, token: u32, address: SocketAddr) -> io::Result<Stream> {
        let switchboard = self.shared.switchboard.as_ref().expect("only a switchboard gives a route");
        let mut link = Stream::open_link(address, switchboard.keys(), self.shared.seats.take()?)?;
        link.register(self.poll.registry(), token as usize | LINK_BIT).map(|()| link)
    }

    /// Takes an event whose token is no connection's.
    pub(super) fn handle_link_event(&mut self, token: usize, event: &Event) {
        if let Some(Connection { state: State::Relayed(relay), .. }) =
            self.connections.get_mut(token ^ LINK_BIT)
        {
            relay.link.handle_event(event);
            self.list((token ^ LINK_BIT) as u32);
        }
    }

    /// Reads once in each direction.
    pub(super) fn carry(&mut self, token: u32) {
        let Connection { stream, state: State::Relayed(relay), .. } = &mut self.connections[token as usize]
        else {
            return;
        };
        let (buffers, was_handshaking) = (&mut self.relay_buffers, relay.link.is_handshaking());
        if let Some(ending) = relay.carry_outward(stream, buffers) {
            return self.end_relay(token, !matches!(ending, InputEnd::Closed));
        }
        relay.carry_inward(stream, buffers);
        let has_more = (relay.wants_input() && stream.is_readable())
            || (relay.outward.ready == 0 && relay.link.is_readable());
        // A client that does not read must not keep a relay whose broker has closed.
        if relay.link.has_peer_closed() && !std::mem::replace(&mut relay.is_ending, true) {
            self.set_deadline(token, self.now + LINGER_TIME);
        } else if was_handshaking && !relay.link.is_handshaking() && !relay.is_ending {
            self.set_deadline(token, Time::NEVER);
        }
        if has_more {
            self.list(token);
        }
    }

    pub(super) fn end_relay(&mut self, token: u32, is_severed: bool) {
        if let State::Relayed(relay) = self.take_state(token) {
            self.close(token, relay.last_bytes(is_severed).into());
        }
    }

    /// Tells the broker that this node is going. Its last answers and its DISCONNECT still come through.
    pub(super) fn wind_down_relay(&mut self, token: u32) {
        if let State::Relayed(relay) = &mut self.connections[token as usize].state {
            (relay.input, relay.is_ending) = (Input::Passed, true);
            relay.link.sever();
            self.set_deadline(token, self.now + LINGER_TIME);
        }
    }

    /// Ends the relays to all other nodes than these.
    pub(super) fn keep_relays(&mut self, nodes: &[NodeId]) {
        let is_lost = |state: &State| matches!(state, State::Relayed(relay) if !nodes.contains(&relay.node));
        for token in self.tokens_where(is_lost) {
            self.end_relay(token, true);
        }
    }
}

#[test]
fn small_packets_go_whole_and_large_ones_as_they_come() {
    let large = [&[0x30, 0x80, 0x80, 0x08][..], &[7; 128 << 10]].concat();
    let stream = [&[0x20, 2, 0, 0][..], &large, &[0xd0, 0], &[0x30, 3, 0, 1, b't']].concat();
    let (boundaries, within_large) =
        ([0, 4, stream.len() - 7, stream.len() - 5, stream.len()], 8..stream.len() - 7);
    for step in [1, 3, 1000, stream.len()] {
        let mut outward = Outward::default();
        for chunk in stream.chunks(step) {
            outward.push(chunk);
            let have = outward.bytes.len();
            let whole = boundaries.into_iter().rfind(|&end| end <= have).unwrap();
            let expected =
                if within_large.contains(&have) { (have, within_large.end - have) } else { (whole, 0) };
            assert_eq!((outward.ready, outward.owed), expected);
        }
    }
}
