//! Who a client is, and so which broker it joins. Whether that has room for it is the engine's question.

mod failures;
mod hashers;
mod round_robin;

use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use parking_lot::RwLock;
use weirmq_engine::{Broker, BrokerId, ClaimedIdentity, ConnectRequest, CredentialId, DenyReason, Refusal};
use weirmq_net::{
    AddressLimiter, AllowedOrigins, AuthRequest, AuthResult, AuthService, Authenticated, ConnectionSource,
};

use self::failures::Failures;
use self::hashers::{Hashers, SlowCheck};
use crate::registry::{Login, Logins};
use crate::secrets::Digest;
use crate::timestamp::Timestamp;
use crate::{DEFAULT_BROKER, Registry, SANDBOX_BROKER};

/// Longer than any password that a credential can have.
pub const MAX_PASSWORD_BYTES: usize = 1024;

pub struct Admission {
    logins: Arc<RwLock<Logins>>,
    hashers: Arc<Hashers>,
}

impl Admission {
    pub fn new(registry: &Registry, guard: Arc<AddressLimiter>) -> io::Result<Self> {
        Ok(Self { logins: Arc::clone(registry.logins()), hashers: Hashers::start(Failures::new(guard))? })
    }

    /// `None` if the answer will come later.
    fn identify(&self, applicant: &AuthRequest) -> Result<Option<Authenticated>, Refusal> {
        let (hello, address) = (applicant.hello, applicant.arrival.peer.ip());
        let logins = self.logins.read();
        if logins.server_bans.cover(&hello.client_id, Some(address)) {
            return Err(DenyReason::Banned.into());
        }
        if let Some(login) = applicant.certificate.and_then(|der| logins.by_certificate.get(&Digest::of(der)))
        {
            if hello.username.as_ref().is_some_and(|username| *username != login.row.username) {
                return Err(Refusal::CertificateOfOtherUser);
            }
            check_origin(&logins, applicant, false)?;
            return welcome(login).map(Some);
        }
        // A client that gives a name expects it to be checked, so it is never let in as anonymous.
        let Some(username) = &hello.username else {
            let refusal = match applicant.certificate {
                Some(_) => Refusal::UnknownCertificate,
                None => Refusal::AnonymousNotAllowed,
            };
            let broker = logins.anonymous[applicant.arrival.listener].clone();
            let broker = broker.ok_or(refusal)?;
            let is_sandbox =
                logins.brokers.get(SANDBOX_BROKER).is_some_and(|sandbox| sandbox.id() == broker.id());
            check_origin(&logins, applicant, is_sandbox)?;
            return Ok(Some(Authenticated { broker, credential: CredentialId::ANONYMOUS, client_id: None }));
        };
        let login = logins.by_username.get(username).cloned();
        let broker = logins.broker_named_in(username).map_or(BrokerId::DEFAULT, |broker| broker.id());
        let has_slow_checks = logins.chosen_passwords > 0;
        drop(logins);
        self.check_password(applicant, username, login, has_slow_checks.then_some(broker))
    }

    /// A refusal takes as long whether or not the username exists. So if any credential has a chosen password,
    /// every wrong one waits in the queue of `slow_broker` as if it were being hashed.
    fn check_password(
        &self,
        applicant: &AuthRequest,
        username: &str,
        login: Option<Arc<Login>>,
        slow_broker: Option<BrokerId>,
    ) -> Result<Option<Authenticated>, Refusal> {
        let (failures, address, now) = (&self.hashers.failures, applicant.arrival.peer.ip(), applicant.now);
        let password =
            applicant.hello.password.as_deref().filter(|password| password.len() <= MAX_PASSWORD_BYTES);
        let Some(password) = password else { return Err(failures.add_for_address(address, now)) };
        let is_right = match &login {
            Some(login) => login.check_quickly(password),
            None => {
                std::hint::black_box(Digest::of(password));
                Some(false)
            }
        };
        let attempt = failures.attempt(address, username);
        if let Some(login) = login.as_ref().filter(|_| is_right == Some(true)) {
            if login.has_chosen_password() {
                failures.check_lock(attempt, now)?;
            }
            return welcome(login).map(Some);
        }
        let Some(broker) = slow_broker else { return Err(failures.add_for_address(address, now)) };
        failures.check_lock(attempt, now)?;
        let login = login.filter(|_| is_right.is_none()).map(|login| (login, password.into()));
        let check =
            SlowCheck { login, attempt, asked: (now, Instant::now()), answer: Box::new(applicant.later()) };
        self.hashers.add(broker, check).map(|()| None)
    }
}

/// For a client that is about to be let in without a password.
fn check_origin(logins: &Logins, applicant: &AuthRequest, is_for_sandbox: bool) -> Result<(), Refusal> {
    let Some(request) = applicant.web_request else { return Ok(()) };
    let policy = &logins.origins[applicant.arrival.listener];
    if policy.allows(request) || (is_for_sandbox && policy.allowed == AllowedOrigins::Own) {
        return Ok(());
    }
    Err(Refusal::OriginNotAllowed(request.origin.as_str().into()))
}

impl AuthService for Admission {
    fn admit(&self, applicant: &AuthRequest) -> Poll<AuthResult> {
        self.identify(applicant).transpose().map_or(Poll::Pending, Poll::Ready)
    }

    fn attribute_refusal(
        &self,
        hello: &ConnectRequest,
        arrival: ConnectionSource,
        certificate: Option<&[u8]>,
    ) -> Option<(Arc<Broker>, ClaimedIdentity)> {
        let logins = self.logins.read();
        let by_certificate = certificate.and_then(|der| logins.by_certificate.get(&Digest::of(der)));
        if let Some(login) = by_certificate.or_else(|| logins.by_username.get(hello.username.as_ref()?)) {
            return Some((Arc::clone(&login.broker), ClaimedIdentity::User(login.row.username.clone())));
        }
        let (broker, claim) = match &hello.username {
            Some(username) => (logins.broker_named_in(username), ClaimedIdentity::UnknownUser),
            None => (logins.anonymous[arrival.listener].as_ref(), ClaimedIdentity::Anonymous),
        };
        Some((Arc::clone(broker.or_else(|| logins.brokers.get(DEFAULT_BROKER))?), claim))
    }
}

fn welcome(login: &Login) -> AuthResult {
    let row = &login.row;
    if row.expires_at.is_some_and(|at| at <= Timestamp::now()) {
        return Err(DenyReason::Expired.into());
    }
    Ok(Authenticated {
        broker: Arc::clone(&login.broker),
        credential: row.id,
        client_id: row.pinned.then(|| row.client_id.clone()),
    })
}
