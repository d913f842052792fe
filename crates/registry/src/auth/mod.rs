//! Authentication: who a client is, and so which broker it joins. The engine then applies that broker's limits.

mod failures;
mod hashers;
mod round_robin;

use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use weirmq_codec::ConnectNames;
use weirmq_engine::{Broker, BrokerId, ClaimedIdentity, CredentialId, DenyReason, Refusal};
use weirmq_net::{
    AddressLimiter, AllowedOrigins, AuthRequest, AuthResult, AuthService, Authenticated, ConnectionSource,
};

use self::failures::FailedLogins;
use self::hashers::{Hashers, SlowCheck};
use crate::secrets::{Digest, may_hold_secret};
use crate::state::{AuthIndex, Credential, QuickCheck};
use crate::timestamp::Timestamp;
use crate::{DEFAULT_BROKER, Registry, SANDBOX_BROKER};

/// Longer than any password that a credential can have.
pub const MAX_PASSWORD_BYTES: usize = 1024;

pub struct Authenticator {
    registry: Arc<Registry>,
    hashers: Arc<Hashers>,
}

impl Authenticator {
    pub fn new(registry: Arc<Registry>, limiter: Arc<AddressLimiter>) -> io::Result<Self> {
        Ok(Self { registry, hashers: Hashers::start(FailedLogins::new(limiter))? })
    }

    fn identify(&self, request: &AuthRequest) -> Result<Poll<Authenticated>, Refusal> {
        let connect = request.connect;
        let index = self.registry.auth_index();
        if index.server_bans().cover(&connect.client_id, Some(request.source.peer.ip())) {
            return Err(DenyReason::Banned.into());
        }
        if let Some(credential) =
            request.certificate.and_then(|der| index.credential_of_certificate(&Digest::of(der)))
        {
            if connect.username.as_ref().is_some_and(|username| *username != credential.row().username) {
                return Err(Refusal::CertificateOfOtherUser);
            }
            check_origin(&index, request, false)?;
            return authenticated(credential).map(Poll::Ready);
        }
        // A client that gives a name expects it to be checked, so it is never let in as anonymous.
        let Some(username) = &connect.username else {
            return admit_anonymous(&index, request).map(Poll::Ready);
        };
        let credential = index.credential(username).cloned();
        let broker = index.broker_named_in(username).map_or(BrokerId::DEFAULT, |broker| broker.id());
        let slow_broker = index.has_chosen_passwords().then_some(broker);
        drop(index);
        self.check_password(request, username, credential, slow_broker)
    }

    /// A refusal takes as long whether or not the username exists. So if any credential has a chosen password,
    /// every wrong one waits in the queue of `slow_broker` as if it were being hashed.
    fn check_password(
        &self,
        request: &AuthRequest,
        username: &str,
        credential: Option<Arc<Credential>>,
        slow_broker: Option<BrokerId>,
    ) -> Result<Poll<Authenticated>, Refusal> {
        let failures = self.hashers.failures();
        let address = request.source.peer.ip();
        let now = request.now;
        let password =
            request.connect.password.as_deref().filter(|password| password.len() <= MAX_PASSWORD_BYTES);
        let Some(password) = password else { return Err(failures.add_for_address(address, now)) };
        let quick = match &credential {
            Some(credential) => credential.check_quickly(password),
            None => {
                // As long as checking a generated password takes.
                std::hint::black_box(Digest::of(password));
                QuickCheck::Wrong
            }
        };
        let attempt = failures.attempt(address, username);
        if let (Some(credential), QuickCheck::Right) = (&credential, quick) {
            if credential.has_chosen_password() {
                failures.check_lock(attempt, now)?;
            }
            return authenticated(credential).map(Poll::Ready);
        }
        let Some(broker) = slow_broker else { return Err(failures.add_for_address(address, now)) };
        failures.check_lock(attempt, now)?;
        let credential = credential
            .filter(|_| quick == QuickCheck::NeedsHash)
            .map(|credential| (credential, password.into()));
        let check = SlowCheck {
            credential,
            attempt,
            queued_at: (now, Instant::now()),
            answer: Box::new(request.defer()),
        };
        self.hashers.add(broker, check).map(|()| Poll::Pending)
    }
}

fn admit_anonymous(index: &AuthIndex, request: &AuthRequest) -> AuthResult {
    let Some(broker) = index.anonymous_broker(request.source.listener) else {
        return Err(match request.certificate {
            Some(_) => Refusal::UnknownCertificate,
            None => Refusal::AnonymousNotAllowed,
        });
    };
    let is_sandbox = index.broker(SANDBOX_BROKER).is_some_and(|sandbox| sandbox.id() == broker.id());
    check_origin(index, request, is_sandbox)?;
    Ok(Authenticated { broker: Arc::clone(broker), credential: CredentialId::ANONYMOUS, client_id: None })
}

/// For a client that is about to be let in without a password.
fn check_origin(index: &AuthIndex, request: &AuthRequest, is_for_sandbox: bool) -> Result<(), Refusal> {
    let Some(web_request) = request.web_request else { return Ok(()) };
    let policy = index.origin_policy(request.source.listener);
    if policy.allows(web_request) || (is_for_sandbox && policy.allowed == AllowedOrigins::Own) {
        return Ok(());
    }
    Err(Refusal::OriginNotAllowed(web_request.origin.as_str().into()))
}

impl AuthService for Authenticator {
    fn admit(&self, request: &AuthRequest) -> Poll<AuthResult> {
        match self.identify(request) {
            Ok(poll) => poll.map(Ok),
            Err(refusal) => Poll::Ready(Err(refusal)),
        }
    }

    fn attribute_refusal(
        &self,
        names: ConnectNames,
        source: ConnectionSource,
        certificate: Option<&[u8]>,
        refusal: &Refusal,
    ) -> Option<(Arc<Broker>, ClaimedIdentity)> {
        let index = self.registry.auth_index();
        let by_certificate = certificate.and_then(|der| index.credential_of_certificate(&Digest::of(der)));
        if let Some(credential) = by_certificate.or_else(|| index.credential(names.username?)) {
            let identity = ClaimedIdentity::User(credential.row().username.as_str().into());
            return Some((Arc::clone(credential.broker()), identity));
        }
        let by_password = names.password.and_then(|text| index.credential(str::from_utf8(text).ok()?));
        // As in `name:password`.
        let by_prefix = names.username.and_then(|text| index.credential(text.split_once(':')?.0));
        let meant = by_password.or(by_prefix);
        let (broker, identity) = match names.username {
            Some(username) if meant.is_some() || may_hold_secret(username) => {
                let broker = meant.map(|credential| credential.broker());
                (broker.or_else(|| index.broker_named_in(username)), ClaimedIdentity::MisplacedPassword)
            }
            Some(username) => (index.broker_named_in(username), ClaimedIdentity::unknown_user(username)),
            // It may be any tenant's device, so only the operator is to see it.
            None if refusal.precedes_username() => (None, ClaimedIdentity::Unstated),
            None => (index.anonymous_broker(source.listener), ClaimedIdentity::Anonymous),
        };
        Some((Arc::clone(broker.or_else(|| index.broker(DEFAULT_BROKER))?), identity))
    }
}

fn authenticated(credential: &Credential) -> AuthResult {
    let row = credential.row();
    if row.expires_at.is_some_and(|at| at <= Timestamp::now()) {
        return Err(DenyReason::Expired.into());
    }
    Ok(Authenticated {
        broker: Arc::clone(credential.broker()),
        credential: row.id,
        client_id: row.pinned.then(|| row.client_id.clone()),
    })
}
