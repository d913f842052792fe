//! Taking a new connection as far as its CONNECT: the PROXY header, its address's limits, and the packet itself.
//!
//! The TLS and WebSocket handshakes happen within the stream, as it is read.

use std::sync::Arc;

use weirmq_engine::{Output, Refusal, Time, Token};

use super::authenticator::Authenticator;
use super::connection::{Connection, HANDSHAKE_TIMEOUT, Handshake, HandshakeProgress, Stage, State};
use super::context::Context;
use super::relays::Relays;
use crate::admission::{AddressLimiter, AuthResult, AuthTicket};
use crate::transport::ProxyOutcome;

pub(super) struct Handshakes {
    limiter: Arc<AddressLimiter>,
    authenticator: Authenticator,
}

impl Handshakes {
    pub fn new(limiter: Arc<AddressLimiter>, authenticator: Authenticator) -> Self {
        Self { limiter, authenticator }
    }

    /// Takes a new connection. A worker that is stopping drops it.
    pub fn start(&self, connection: Connection, cx: &mut Context) {
        let State::Handshake(handshake) = &connection.state else { return };
        let stage = handshake.stage();
        if cx.is_stopping() {
            return;
        }
        let Some(token) = cx.insert(connection) else { return };
        if stage == Stage::Connect {
            self.apply_address_limits(token, cx);
        } else {
            enter_stage(token, Handshake::new(stage, None), cx.now() + HANDSHAKE_TIMEOUT, cx);
        }
    }

    /// Reads once from a connection in the state `Handshake`.
    pub fn read(&mut self, token: Token, relays: &Relays, cx: &mut Context) {
        let State::Handshake(handshake) = &cx.connections[token].state else { return };
        match handshake.stage() {
            Stage::ProxyHeader => self.read_proxy_header(token, cx),
            Stage::Delayed => {}
            Stage::Connect | Stage::RelayHeader => self.read_connect(token, relays, cx),
        }
    }

    /// Acts on the deadline of a connection in the state `Handshake`.
    pub fn handle_timeout(&self, token: Token, cx: &mut Context) {
        let Connection { state: State::Handshake(handshake), source, .. } = &cx.connections[token] else {
            return;
        };
        if handshake.stage() == Stage::Delayed {
            let next = Handshake::new(Stage::Connect, handshake.exceeded_rate());
            enter_stage(token, next, cx.now() + HANDSHAKE_TIMEOUT, cx);
        } else {
            tracing::debug!(peer = %source.peer, "sent no CONNECT within {HANDSHAKE_TIMEOUT:?}");
            cx.remove(token);
        }
    }

    pub fn handle_auth_result(
        &self,
        ticket: AuthTicket,
        result: AuthResult,
        relays: &Relays,
        cx: &mut Context,
    ) {
        self.authenticator.handle_deferred_result(ticket, result, relays, cx);
    }

    fn read_proxy_header(&self, token: Token, cx: &mut Context) {
        let Connection { stream, source, .. } = &mut cx.connections[token];
        match stream.read_proxy_header(&mut cx.buffers) {
            ProxyOutcome::Incomplete => {}
            ProxyOutcome::From(client) => {
                source.peer = client.unwrap_or(source.peer);
                self.apply_address_limits(token, cx);
            }
            ProxyOutcome::Invalid => {
                tracing::debug!(peer = %source.peer, "is among trusted_proxies, and sent no valid PROXY header");
                cx.remove(token);
            }
        }
    }

    /// Counts a connection against its client's address, once that is known.
    fn apply_address_limits(&self, token: Token, cx: &mut Context) {
        let now = cx.now();
        let connection = &mut cx.connections[token];
        let Some(allowance) = self.limiter.admit(connection.source.peer.ip(), now) else {
            cx.remove(token);
            return;
        };
        connection.hold_socket_ticket(allowance.ticket);
        if allowance.read_at > now {
            enter_stage(
                token,
                Handshake::new(Stage::Delayed, allowance.exceeded_rate),
                allowance.read_at,
                cx,
            );
        } else {
            enter_stage(token, Handshake::new(Stage::Connect, None), now + HANDSHAKE_TIMEOUT, cx);
        }
    }

    fn read_connect(&mut self, token: Token, relays: &Relays, cx: &mut Context) {
        let Connection { stream, source, state: State::Handshake(handshake), .. } =
            &mut cx.connections[token]
        else {
            return;
        };
        let received = stream.read(&mut cx.buffers);
        stream.flush();
        match handshake.handle_input(received) {
            HandshakeProgress::Incomplete => {
                if stream.is_readable() {
                    cx.enqueue(token);
                }
            }
            HandshakeProgress::Complete(client, None) => {
                self.authenticator.authenticate(token, client, relays, cx);
            }
            HandshakeProgress::Complete(client, Some(header)) => {
                self.authenticator.admit_relayed(token, client, header, relays, cx);
            }
            HandshakeProgress::RateExceeded(request, limit) => {
                let refusal = Refusal::TooManyConnects(limit);
                self.authenticator.refuse_and_record(token, &request, refusal, relays, cx);
            }
            HandshakeProgress::InvalidConnect(capabilities, refusal) => {
                cx.refuse(token, capabilities, &refusal)
            }
            HandshakeProgress::InvalidRelayHeader(error) => {
                tracing::warn!(peer = %source.peer, "cannot read what another node has sent: {error}");
                cx.remove(token);
            }
            HandshakeProgress::Ended(ending) => {
                tracing::debug!(peer = %source.peer, "ended before CONNECT: {ending}");
                cx.close(token, Output::default());
            }
        }
    }
}

fn enter_stage(token: Token, handshake: Handshake, deadline: Time, cx: &mut Context) {
    cx.set_state(token, State::Handshake(handshake), deadline);
    if cx.connections[token].stream.is_readable() {
        cx.enqueue(token);
    }
}
