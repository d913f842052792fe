//! Taking a new connection as far as its CONNECT: the PROXY header, its address's limits, and the packet itself.
//!
//! The TLS and WebSocket handshakes happen within the stream, as it is read.

use std::sync::Arc;

use weirmq_codec::ConnectNames;
use weirmq_engine::{Busy, HandshakeFailure, Output, Refusal, Time, Token};

use super::connection::{Connection, HANDSHAKE_TIMEOUT, HandshakeProgress, Stage, State};
use super::context::Context;
use super::logins::Logins;
use super::relays::Relays;
use crate::admission::{AddressLimiter, AuthResult, AuthTicket, ConnectionSource};
use crate::transport::{ProxyOutcome, TlsPeer};

pub(super) struct Handshakes {
    limiter: Arc<AddressLimiter>,
    logins: Logins,
}

impl Handshakes {
    pub fn new(limiter: Arc<AddressLimiter>, logins: Logins) -> Self {
        Self { limiter, logins }
    }

    /// Takes a new connection. A worker that is stopping drops it.
    pub fn start(&self, connection: Connection, relays: &Relays, cx: &mut Context) {
        let State::Handshake(handshake) = &connection.state else { return };
        let stage = handshake.stage();
        if cx.is_stopping() {
            return;
        }
        let Some(token) = cx.insert(connection) else { return };
        if stage == Stage::Connect {
            self.apply_address_limits(token, relays, cx);
        } else {
            enter_stage(token, stage, cx.now() + HANDSHAKE_TIMEOUT, cx);
        }
    }

    /// Reads once from a connection in the state `Handshake`.
    pub fn read(&mut self, token: Token, relays: &Relays, cx: &mut Context) {
        let State::Handshake(handshake) = &cx.connections[token].state else { return };
        match handshake.stage() {
            Stage::ProxyHeader => self.read_proxy_header(token, relays, cx),
            Stage::Delayed => {}
            Stage::ProxiedUpgrade | Stage::Connect | Stage::RelayHeader => {
                self.read_connect(token, relays, cx)
            }
        }
    }

    /// Acts on the deadline of a connection in the state `Handshake` or `Authenticating`.
    pub fn handle_timeout(&self, token: Token, relays: &Relays, cx: &mut Context) {
        let Connection { state, stream, .. } = &cx.connections[token];
        match state {
            State::Handshake(handshake) if handshake.stage() == Stage::Delayed => {
                enter_stage(token, Stage::Connect, cx.now() + HANDSHAKE_TIMEOUT, cx);
            }
            State::Handshake(handshake) => {
                self.record_refusal(token, handshake.timeout(stream).into(), relays, cx);
                cx.remove(token);
            }
            _ => {
                if let State::Authenticating(_, client) = cx.take_state(token) {
                    self.logins.refuse(token, &client.request, Busy::LoginsBehind.into(), relays, cx);
                }
            }
        }
    }

    /// For a client of the HTTP port, which has no connection here.
    pub fn record_http_failure(
        &self,
        source: ConnectionSource,
        failure: HandshakeFailure,
        connect: &[u8],
        relays: &Relays,
        cx: &Context,
    ) {
        self.logins.record_refusal(
            ConnectNames::peek(connect),
            source,
            TlsPeer::default(),
            failure.into(),
            relays,
            cx,
        );
    }

    pub fn handle_auth_result(
        &self,
        ticket: AuthTicket,
        result: AuthResult,
        relays: &Relays,
        cx: &mut Context,
    ) {
        self.logins.handle_deferred_result(ticket, result, relays, cx);
    }

    fn read_proxy_header(&self, token: Token, relays: &Relays, cx: &mut Context) {
        let Connection { stream, source, .. } = &mut cx.connections[token];
        match stream.read_proxy_header(&mut cx.buffers) {
            ProxyOutcome::Incomplete => {}
            ProxyOutcome::From(client) => {
                source.peer = client.unwrap_or(source.peer);
                // Any `X-Forwarded-For` would be the client's own.
                stream.set_http_proxy(None);
                self.apply_address_limits(token, relays, cx);
            }
            ProxyOutcome::Invalid if stream.is_upgrading() => {
                enter_stage(token, Stage::ProxiedUpgrade, cx.now() + HANDSHAKE_TIMEOUT, cx);
            }
            ProxyOutcome::Invalid => {
                self.record_refusal(token, HandshakeFailure::NoProxyHeader.into(), relays, cx);
                cx.remove(token);
            }
            ProxyOutcome::Closed => drop(cx.remove(token)),
        }
    }

    /// Counts a connection against its client's address, once that is known.
    fn apply_address_limits(&self, token: Token, relays: &Relays, cx: &mut Context) {
        let now = cx.now();
        let connection = &mut cx.connections[token];
        let Some(allowance) = self.limiter.admit(connection.source.peer.ip(), now) else {
            let failure = HandshakeFailure::TooManySockets(self.limiter.limits().unauthenticated_sockets);
            self.record_refusal(token, failure.into(), relays, cx);
            cx.remove(token);
            return;
        };
        connection.hold_socket_ticket(allowance.ticket);
        if let State::Handshake(handshake) = &mut connection.state {
            handshake.set_exceeded_rate(allowance.exceeded_rate);
        }
        if allowance.read_at > now {
            enter_stage(token, Stage::Delayed, allowance.read_at, cx);
        } else {
            enter_stage(token, Stage::Connect, now + HANDSHAKE_TIMEOUT, cx);
        }
    }

    fn read_connect(&mut self, token: Token, relays: &Relays, cx: &mut Context) {
        let Connection { stream, source, state: State::Handshake(handshake), .. } =
            &mut cx.connections[token]
        else {
            return;
        };
        match handshake.read(stream, &mut cx.buffers) {
            HandshakeProgress::Incomplete => {
                if stream.is_readable() {
                    cx.enqueue(token);
                }
            }
            HandshakeProgress::Upgraded => {
                source.peer = stream.take_forwarded_client().unwrap_or(source.peer);
                // Its CONNECT may have come with the upgrade.
                stream.expect_input();
                self.apply_address_limits(token, relays, cx);
            }
            HandshakeProgress::Complete(client, None) => {
                // Others are not probed, which would wake devices that sleep through a long keep alive.
                if !client.request.has_keep_alive() {
                    stream.enable_tcp_keepalive();
                }
                self.logins.authenticate(token, client, relays, cx);
            }
            HandshakeProgress::Complete(client, Some(header)) => {
                self.logins.admit_relayed(token, client, header, relays, cx);
            }
            HandshakeProgress::Refused(refusal, connack) => {
                source.peer = stream.take_forwarded_client().unwrap_or(source.peer);
                self.record_refusal(token, refusal, relays, cx);
                cx.close(token, connack.into());
            }
            HandshakeProgress::InvalidRelayHeader(error) => {
                tracing::warn!(peer = %source.peer, "cannot read what another node has sent: {error}");
                cx.remove(token);
            }
            HandshakeProgress::ClosedUnused => cx.close(token, Output::default()),
        }
    }

    /// For a connection in the state `Handshake`.
    fn record_refusal(&self, token: Token, refusal: Refusal, relays: &Relays, cx: &Context) {
        let Connection { state: State::Handshake(handshake), source, stream, .. } = &cx.connections[token]
        else {
            return;
        };
        if handshake.stage() == Stage::RelayHeader {
            return tracing::debug!(peer = %source.peer, "a channel from another node has failed: {refusal}");
        }
        self.logins.record_refusal(handshake.names(), *source, stream.tls_peer(), refusal, relays, cx);
    }
}

fn enter_stage(token: Token, stage: Stage, deadline: Time, cx: &mut Context) {
    cx.set_deadline(token, deadline);
    let connection = &mut cx.connections[token];
    if let State::Handshake(handshake) = &mut connection.state {
        handshake.set_stage(stage);
    }
    connection.update_charge();
    if connection.stream.is_readable() {
        cx.enqueue(token);
    }
}
