//! What a connection holds until it is attached: the start of its CONNECT, and then all of it.

use std::sync::Arc;
use std::time::Duration;

use weirmq_codec::ConnectNames;
use weirmq_engine::{Broker, ConnectRequest, HandshakeFailure, Refusal};

use super::failure::{Protocol, diagnose};
use crate::relay::RelayHeader;
use crate::transport::{Buffers, InputEnd, Received, Stream};

/// The time allowed for the TLS and WebSocket handshakes and the CONNECT together. A PROXY header before
/// them, and authentication after them, each get as much again.
pub(in crate::worker) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(in crate::worker) struct Handshake {
    stage: Stage,
    /// What has arrived of its CONNECT, after the relay header if it has one.
    input: Vec<u8>,
    /// That of the first bytes on its socket, once there are any.
    protocol: Option<Protocol>,
    /// The `connections_per_minute` that its address has exceeded. Its CONNECT is read only to be refused.
    exceeded_rate: Option<u64>,
}

/// What a handshake waits for.
#[derive(Clone, Copy, Default, PartialEq)]
pub(in crate::worker) enum Stage {
    /// It comes from a trusted proxy, which must first name the client.
    ProxyHeader,
    /// It comes from a trusted proxy that has sent no PROXY header, so its WebSocket upgrade may name the client.
    ProxiedUpgrade,
    /// It comes from another node, which has authenticated the client. The CONNECT follows the header.
    RelayHeader,
    /// Its address is connecting too fast, so it is not read until its deadline.
    Delayed,
    #[default]
    Connect,
}

#[expect(clippy::large_enum_variant, reason = "it is only returned, and never stored")]
pub(in crate::worker) enum HandshakeProgress {
    Incomplete,
    Complete(PendingClient, Option<RelayHeader>),
    /// In the stage `ProxiedUpgrade`, the upgrade is complete.
    Upgraded,
    /// With the CONNACK for the client, which may be empty.
    Refused(Refusal, Vec<u8>),
    InvalidRelayHeader(serde_json::Error),
    /// It has closed without sending anything, as a health check does.
    ClosedUnused,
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
    pub fn new(stage: Stage) -> Self {
        Self { stage, ..Self::default() }
    }

    pub fn stage(&self) -> Stage {
        self.stage
    }

    pub fn set_stage(&mut self, stage: Stage) {
        self.stage = stage;
    }

    pub fn set_exceeded_rate(&mut self, limit: Option<u64>) {
        self.exceeded_rate = limit;
    }

    pub fn memory(&self) -> usize {
        self.input.capacity()
    }

    /// Who the client has said that it is, so far.
    pub fn names(&self) -> ConnectNames<'_> {
        ConnectNames::peek(&self.input)
    }

    /// Reads once, in the stage `ProxiedUpgrade`, `Connect` or `RelayHeader`.
    pub fn read(&mut self, stream: &mut Stream, buffers: &mut Buffers) -> HandshakeProgress {
        let (Received { bytes, ending }, raw) = stream.read_with_raw(buffers);
        stream.flush();
        self.protocol = self.protocol.or_else(|| Protocol::of(raw));
        self.input.extend_from_slice(bytes);
        // A CONNECT that was sent without the listener's layers still names its client.
        let bare_connect = match &ending {
            Some(InputEnd::Tls(_)) if self.input.is_empty() => Some(raw),
            Some(InputEnd::MqttBeforeUpgrade(bytes)) => Some(&**bytes),
            _ => None,
        };
        if let Some(bytes) = bare_connect {
            self.input = bytes.into();
            return self.wait_or_end(ending, stream);
        }
        match self.stage {
            Stage::ProxiedUpgrade if stream.is_upgrading() => self.wait_or_end(ending, stream),
            Stage::ProxiedUpgrade => HandshakeProgress::Upgraded,
            Stage::RelayHeader => match RelayHeader::parse(&self.input) {
                Ok(Some((header, length))) => self.parse_connect(length, Some(header), ending, stream),
                Ok(None) => self.wait_or_end(ending, stream),
                Err(error) => HandshakeProgress::InvalidRelayHeader(error),
            },
            _ => self.parse_connect(0, None, ending, stream),
        }
    }

    /// Why its deadline has passed.
    pub fn timeout(&self, stream: &Stream) -> HandshakeFailure {
        let seconds = HANDSHAKE_TIMEOUT.as_secs();
        match self.stage {
            Stage::ProxyHeader => HandshakeFailure::NoProxyHeader,
            _ if stream.is_tls_handshaking() => HandshakeFailure::TlsTimeout(seconds),
            _ => HandshakeFailure::Timeout(seconds),
        }
    }

    fn parse_connect(
        &mut self,
        start: usize,
        relay_header: Option<RelayHeader>,
        ending: Option<InputEnd>,
        stream: &Stream,
    ) -> HandshakeProgress {
        let (request, length) = match ConnectRequest::parse(&self.input[start..]) {
            Ok(Some(parsed)) => parsed,
            Ok(None) => return self.wait_or_end(ending, stream),
            Err((capabilities, refusal)) => {
                let connack = capabilities.encode_refusal(&refusal);
                let failure = Protocol::of(&self.input).and_then(Protocol::in_place_of_connect);
                return HandshakeProgress::Refused(failure.map_or(refusal, Refusal::from), connack);
            }
        };
        if let Some(limit) = self.exceeded_rate {
            let refusal = Refusal::TooManyConnects(limit);
            let connack = request.capabilities.encode_refusal(&refusal);
            return HandshakeProgress::Refused(refusal, connack);
        }
        let later_input = self.input.split_off(start + length);
        let connect_bytes = std::mem::take(&mut self.input);
        HandshakeProgress::Complete(
            PendingClient { request, connect_bytes, later_input, ending },
            relay_header,
        )
    }

    /// For input that does not yet hold a whole CONNECT.
    fn wait_or_end(&self, ending: Option<InputEnd>, stream: &Stream) -> HandshakeProgress {
        let Some(ending) = ending else { return HandshakeProgress::Incomplete };
        let Some(protocol) = self.protocol else { return HandshakeProgress::ClosedUnused };
        let failure = diagnose(ending, protocol, !self.input.is_empty(), stream);
        HandshakeProgress::Refused(failure.into(), Vec::new())
    }
}

impl PendingClient {
    pub fn memory(&self) -> usize {
        // The parsed request holds a copy of most of the packet.
        let request_bytes = self.connect_bytes.len();
        size_of::<Self>() + request_bytes + self.connect_bytes.capacity() + self.later_input.capacity()
    }
}
