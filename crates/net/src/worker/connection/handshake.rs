//! What a connection holds until it is attached: the start of its CONNECT, and then all of it.

use std::sync::Arc;
use std::time::Duration;

use weirmq_engine::{Broker, ClientCapabilities, ConnectRequest, Refusal};

use crate::relay::RelayHeader;
use crate::transport::{InputEnd, Received};

/// The time allowed for the TLS and WebSocket handshakes and the CONNECT together. A PROXY header before
/// them, and authentication after them, each get as much again.
pub(in crate::worker) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(in crate::worker) struct Handshake {
    stage: Stage,
    /// What has arrived of its CONNECT, after the relay header if it has one.
    input: Vec<u8>,
    /// The `connections_per_minute` that its address has exceeded. Its CONNECT is read only to be refused.
    exceeded_rate: Option<u64>,
}

/// What a handshake waits for.
#[derive(Clone, Copy, Default, PartialEq)]
pub(in crate::worker) enum Stage {
    /// It comes from a trusted proxy, which must first name the client.
    ProxyHeader,
    /// It comes from another node, which has authenticated the client. The CONNECT follows the header.
    RelayHeader,
    /// Its address is connecting too fast, so it is not read until its deadline.
    Delayed,
    #[default]
    Connect,
}

pub(in crate::worker) enum HandshakeProgress {
    Incomplete,
    Complete(PendingClient, Option<RelayHeader>),
    /// The CONNECT is valid, but the address has exceeded this `connections_per_minute`.
    RateExceeded(ConnectRequest, u64),
    InvalidConnect(ClientCapabilities, Refusal),
    InvalidRelayHeader(serde_json::Error),
    /// The input has ended before the CONNECT was complete.
    Ended(InputEnd),
}

/// A client that has sent its CONNECT, and has had no answer yet.
pub(in crate::worker) struct PendingClient {
    pub request: ConnectRequest,
    /// The CONNECT as it was sent, in case it must be relayed.
    pub connect_bytes: Vec<u8>,
    /// What it has sent after the CONNECT.
    pub later_input: Vec<u8>,
    /// Set if its input has ended after that.
    pub ending: Option<InputEnd>,
}

/// A client that may join a broker on this node.
pub(in crate::worker) struct Admitted {
    pub broker: Arc<Broker>,
    pub client: PendingClient,
}

impl Handshake {
    pub fn new(stage: Stage, exceeded_rate: Option<u64>) -> Self {
        Self { stage, input: Vec::new(), exceeded_rate }
    }

    pub fn stage(&self) -> Stage {
        self.stage
    }

    pub fn exceeded_rate(&self) -> Option<u64> {
        self.exceeded_rate
    }

    pub fn memory(&self) -> usize {
        self.input.capacity()
    }

    /// Takes the result of a read, in the stage `Connect` or `RelayHeader`.
    pub fn handle_input(&mut self, Received { bytes, ending }: Received) -> HandshakeProgress {
        let incomplete =
            |ending: Option<_>| ending.map_or(HandshakeProgress::Incomplete, HandshakeProgress::Ended);
        self.input.extend_from_slice(bytes);
        let (relay_header, start) = if self.stage == Stage::RelayHeader {
            match RelayHeader::parse(&self.input) {
                Ok(Some((header, length))) => (Some(header), length),
                Ok(None) => return incomplete(ending),
                Err(error) => return HandshakeProgress::InvalidRelayHeader(error),
            }
        } else {
            (None, 0)
        };
        let (request, length) = match ConnectRequest::parse(&self.input[start..]) {
            Ok(Some(parsed)) => parsed,
            Ok(None) => return incomplete(ending),
            Err((capabilities, refusal)) => return HandshakeProgress::InvalidConnect(capabilities, refusal),
        };
        if let Some(limit) = self.exceeded_rate {
            return HandshakeProgress::RateExceeded(request, limit);
        }
        let later_input = self.input.split_off(start + length);
        let connect_bytes = std::mem::take(&mut self.input);
        HandshakeProgress::Complete(
            PendingClient { request, connect_bytes, later_input, ending },
            relay_header,
        )
    }
}

impl PendingClient {
    pub fn memory(&self) -> usize {
        // The parsed request holds a copy of most of the packet.
        let request_bytes = self.connect_bytes.len();
        size_of::<Self>() + request_bytes + self.connect_bytes.capacity() + self.later_input.capacity()
    }
}
