//! The interface through which workers authenticate clients.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;

use weirmq_codec::ConnectNames;
use weirmq_engine::{
    Broker, ClaimedIdentity, ConnectRequest, Login, Reauthentication, Refusal, RejectionCause, Time, Token,
};

use crate::transport::{TlsPeer, WebRequest};

/// Decides which broker a client joins. Every listener and transport goes through it.
pub trait AuthService: Send + Sync {
    /// It runs on a worker, so it must not block. For a slow check, such as hashing a password, it returns
    /// [`Poll::Pending`] and gives the result through [`AuthRequest::defer`].
    fn admit(&self, request: &AuthRequest) -> Poll<AuthResult>;

    /// Checks a connected client's new token, and calls `answer` from any thread. It must not block either.
    fn reauthenticate(&self, broker: &Broker, request: Reauthentication, answer: ReauthCallback);

    /// The broker in whose history a refused client belongs, and who it has claimed to be.
    fn attribute_refusal(
        &self,
        names: ConnectNames,
        source: ConnectionSource,
        tls: TlsPeer,
        refusal: &Refusal,
    ) -> Option<(Arc<Broker>, ClaimedIdentity)>;
}

pub type AuthResult = Result<Authenticated, Refusal>;

pub type ReauthCallback = Box<dyn FnOnce(Reauthentication, Result<Login, RejectionCause>) + Send>;

pub struct Authenticated {
    pub broker: Arc<Broker>,
    pub login: Login,
    /// With `None`, a client that has sent an empty id gets a random one.
    pub client_id: Option<ChosenClientId>,
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub enum ChosenClientId {
    /// For a client that has sent an empty one.
    IfEmpty(String),
    /// In place of the one that it has sent.
    Always(String),
}

/// Where a connection came from.
#[derive(Clone, Copy, Debug)]
pub struct ConnectionSource {
    /// The index of its listener in the list given to [`crate::ServerBuilder::start`].
    pub listener: usize,
    /// Behind a trusted proxy, the client that the proxy names.
    pub peer: SocketAddr,
}

/// A client that has sent its CONNECT.
pub struct AuthRequest<'a> {
    pub connect: &'a ConnectRequest,
    pub source: ConnectionSource,
    pub tls: TlsPeer<'a>,
    /// Its WebSocket upgrade, if that had an `Origin`.
    pub web_request: Option<&'a WebRequest>,
    pub now: Time,
    pub(crate) callback: &'a AuthCallback,
    pub(crate) ticket: AuthTicket,
}

/// Matches a deferred result to the connection that waits for it, on one worker.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct AuthTicket {
    pub token: Token,
    /// Tells apart connections that have had the same token.
    pub serial: u64,
}

/// Delivers a deferred result to the worker that has asked for it.
pub(crate) type AuthCallback = Arc<dyn Fn(AuthTicket, AuthResult) + Send + Sync>;

impl AuthRequest<'_> {
    /// Returns the function to call with the result, from any thread, after answering [`Poll::Pending`].
    pub fn defer(&self) -> impl FnOnce(AuthResult) + Send + use<> {
        let callback = Arc::clone(self.callback);
        let ticket = self.ticket;
        move |result| callback(ticket, result)
    }
}
