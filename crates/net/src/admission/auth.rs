//! Where the workers ask who may come in.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;

use weirmq_engine::{Broker, ClaimedIdentity, ConnectRequest, CredentialId, Refusal, Time};

use crate::WebRequest;
use crate::worker::Command;
use crate::worker::server::Door;

/// Decides which broker a client joins. Every listener and transport goes through it.
pub trait AuthService: Send + Sync {
    /// It runs on a worker, so it must be quick. It gives a slow answer through [`AuthRequest::later`].
    fn admit(&self, applicant: &AuthRequest) -> Poll<AuthResult>;

    /// The broker in whose history a refused client belongs, and who it has claimed to be.
    fn attribute_refusal(
        &self,
        hello: &ConnectRequest,
        arrival: ConnectionSource,
        certificate: Option<&[u8]>,
    ) -> Option<(Arc<Broker>, ClaimedIdentity)>;
}

pub type AuthResult = Result<Authenticated, Refusal>;

pub struct Authenticated {
    pub broker: Arc<Broker>,
    pub credential: CredentialId,
    /// For a client that has left the choice to the server. Without it, it gets a random one.
    pub client_id: Option<String>,
}

/// Where a connection came from.
#[derive(Clone, Copy, Debug)]
pub struct ConnectionSource {
    /// Its place in the list given to [`crate::ServerBuilder::start`].
    pub listener: usize,
    /// Behind a trusted proxy, the client that the proxy names.
    pub peer: SocketAddr,
}

/// A client that has sent its CONNECT.
pub struct AuthRequest<'a> {
    pub hello: &'a ConnectRequest,
    pub arrival: ConnectionSource,
    /// One that the listener's `client_ca` vouches for, in DER.
    pub certificate: Option<&'a [u8]>,
    /// Its WebSocket upgrade, if that had an `Origin`.
    pub web_request: Option<&'a WebRequest>,
    pub now: Time,
    pub(crate) doors: &'a Arc<[Door]>,
    pub(crate) case: Case,
}

/// Names a connection that waits for a verdict.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Case {
    pub worker: usize,
    pub token: u32,
    /// Tokens are used again, and this is not.
    pub number: u64,
}

impl AuthRequest<'_> {
    /// What to call, from any thread, after having answered [`Poll::Pending`].
    pub fn later(&self) -> impl FnOnce(AuthResult) + Send + use<> {
        let (doors, case) = (Arc::clone(self.doors), self.case);
        move |verdict| doors[case.worker].send(Command::Decide(case, verdict))
    }
}
