//! Authenticating a CONNECT, and sending the client on to the node and worker that hold its session.

use std::sync::Arc;
use std::task::Poll;

use weirmq_codec::ConnectNames;
use weirmq_engine::{ClaimedIdentity, ConnectRequest, Refusal, RefusedConnect, Token};

use super::attached::queue_for_attach;
use super::connection::{Admitted, Connection, HANDSHAKE_TIMEOUT, PendingClient, State};
use super::context::Context;
use super::handle::Command;
use super::pool::WorkerPool;
use super::relays::Relays;
use crate::admission::{
    AuthCallback, AuthRequest, AuthResult, AuthTicket, Authenticated, ChosenClientId, ConnectionSource,
};
use crate::relay::RelayHeader;
use crate::transport::TlsPeer;

pub(super) struct Logins {
    /// Sends a deferred result back to this worker.
    callback: AuthCallback,
    last_serial: u64,
}

impl Logins {
    pub fn new(pool: WorkerPool, worker: usize) -> Self {
        let callback = move |ticket, result| pool.send(worker, Command::AuthCompleted(ticket, result));
        Self { callback: Arc::new(callback), last_serial: 0 }
    }

    pub fn authenticate(&mut self, token: Token, client: PendingClient, relays: &Relays, cx: &mut Context) {
        if let Err(refusal) = relays.check_node_is_open() {
            return self.refuse(token, &client.request, refusal, relays, cx);
        }
        self.last_serial += 1;
        let ticket = AuthTicket { token, serial: self.last_serial };
        let web_request = cx.connections[token].stream.take_web_request();
        let connection = &cx.connections[token];
        let request = AuthRequest {
            connect: &client.request,
            source: connection.source,
            tls: connection.stream.tls_peer(),
            web_request: web_request.as_deref(),
            now: cx.now(),
            callback: &self.callback,
            ticket,
        };
        match cx.auth().admit(&request) {
            Poll::Ready(result) => self.handle_result(token, client, result, relays, cx),
            Poll::Pending => {
                let state = State::Authenticating(ticket, Box::new(client));
                cx.set_state(token, state, cx.now() + HANDSHAKE_TIMEOUT);
            }
        }
    }

    /// The result is ignored if its connection has gone in the meantime.
    pub fn handle_deferred_result(
        &self,
        ticket: AuthTicket,
        result: AuthResult,
        relays: &Relays,
        cx: &mut Context,
    ) {
        let Some(connection) = cx.connections.get_mut(ticket.token) else { return };
        if matches!(connection.state, State::Authenticating(awaited, _) if awaited == ticket)
            && let State::Authenticating(_, client) = cx.take_state(ticket.token)
        {
            self.handle_result(ticket.token, *client, result, relays, cx);
        }
    }

    /// Refuses a client, or sends it on to its broker, here or on another node.
    fn handle_result(
        &self,
        token: Token,
        client: PendingClient,
        result: AuthResult,
        relays: &Relays,
        cx: &mut Context,
    ) {
        match result {
            Err(refusal) => self.refuse(token, &client.request, refusal, relays, cx),
            Ok(authenticated) if relays.is_remote(&authenticated.broker) => {
                relays.start(token, client, authenticated, cx);
            }
            Ok(authenticated) => move_to_session_worker(token, client, authenticated, cx),
        }
    }

    /// Takes a client that another node has authenticated and relays here.
    pub fn admit_relayed(
        &self,
        token: Token,
        client: PendingClient,
        header: RelayHeader,
        relays: &Relays,
        cx: &mut Context,
    ) {
        let RelayHeader { broker, login, client_id, peer } = header;
        cx.connections[token].source.peer = peer;
        match relays.router().broker_for_relayed(broker, &login) {
            Ok(broker) => {
                move_to_session_worker(token, client, Authenticated { broker, login, client_id }, cx)
            }
            Err(refusal) => cx.refuse(token, None, &client.request, refusal),
        }
    }

    /// Refuses a client that has not been authenticated.
    pub fn refuse(
        &self,
        token: Token,
        request: &ConnectRequest,
        refusal: Refusal,
        relays: &Relays,
        cx: &mut Context,
    ) {
        let connack = request.capabilities.encode_refusal(&refusal);
        let Connection { source, stream, .. } = &cx.connections[token];
        self.record_refusal(request.names(), *source, stream.tls_peer(), refusal, relays, cx);
        cx.close(token, connack.into());
    }

    /// Logs the refusal of a client that has reached no broker, and records it in the one that it was meant for.
    pub fn record_refusal(
        &self,
        names: ConnectNames,
        source: ConnectionSource,
        tls: TlsPeer,
        refusal: Refusal,
        relays: &Relays,
        cx: &Context,
    ) {
        let (broker, identity) = cx.auth().attribute_refusal(names, source, tls, &refusal).unzip();
        let identity = identity.unwrap_or(ClaimedIdentity::Unstated);
        let refused = RefusedConnect { peer: source.peer, refusal, identity };
        let key = cx.log_refusal(broker.as_deref(), names.client_id, &refused);
        let Some(broker) = broker else { return };
        if relays.is_remote(&broker) {
            relays.router().report_refusal(broker.id(), &key, refused);
        } else {
            cx.pool().record_refused_connect(broker, key, refused);
        }
    }
}

/// The client id decides the worker, so a client that has sent none is given one first.
fn move_to_session_worker(
    token: Token,
    mut client: PendingClient,
    authenticated: Authenticated,
    cx: &mut Context,
) {
    let Authenticated { broker, login, client_id } = authenticated;
    let request = &mut client.request;
    request.set_login(login);
    match (client_id, request.client_id.is_empty()) {
        (Some(ChosenClientId::IfEmpty(chosen) | ChosenClientId::Always(chosen)), true) => {
            request.assign(chosen)
        }
        (Some(ChosenClientId::Always(chosen)), false) => request.client_id = chosen,
        (None, true) => request.assign_client_id(random_u128()),
        (_, false) => {}
    }
    let worker = broker.worker_of(&request.client_id);
    let admitted = Box::new(Admitted { broker, client });
    if worker == cx.index() {
        return queue_for_attach(token, admitted, cx);
    }
    let mut connection = cx.remove(token);
    connection.stream.deregister(cx.registry()).expect("it was registered here");
    cx.pool().send(worker, Command::Adopt(Box::new(connection), admitted));
}

fn random_u128() -> u128 {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    u128::from_le_bytes(bytes)
}
