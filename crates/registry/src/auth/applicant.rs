//! A client that wants to log in, and the broker that it is for.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use weirmq_codec::ConnectNames;
use weirmq_engine::{
    Broker, ClaimedIdentity, DenyReason, Login, MAX_CLIENT_ID_BYTES, Principal, Refusal, Time,
};
use weirmq_net::{
    AllowedOrigins, AuthRequest, AuthResult, Authenticated, ChosenClientId, TlsPeer, WebRequest,
};

use crate::authenticators::Authenticator;
use crate::hosting::LoginRules;
use crate::names::{SANDBOX_BROKER, qualify, unqualify};
use crate::secrets::{Digest, looks_like_jwt, may_hold_secret};
use crate::state::{AuthIndex, Authenticators, Credential};
use crate::timestamp::Timestamp;

/// It owns its data, so that it can go from thread to thread.
pub(super) struct Applicant {
    pub broker: Arc<Broker>,
    pub authenticators: Authenticators,
    pub username: Option<String>,
    pub password: Option<Vec<u8>>,
    pub client_id: String,
    pub address: IpAddr,
    pub rules: LoginRules,
    /// The listener or the TLS server name has chosen its broker, so it may join no other.
    is_confined: bool,
    listener: usize,
    web_request: Option<WebRequest>,
    /// When its CONNECT came, on the engine's clock and on the system's.
    arrival: (Time, Instant),
}

impl Applicant {
    /// Chooses the broker. Only that broker's credentials and authenticators are tried, so no tenant can draw in
    /// another's devices by naming their CA or issuer.
    pub fn new(request: &AuthRequest, index: &AuthIndex) -> Result<Self, Refusal> {
        let listener = request.source.listener;
        let username = request.connect.username.as_deref();
        let chosen = index.chosen_broker_name(listener, request.tls.server_name);
        let broker = match chosen {
            Some(name) => index.broker(name).ok_or_else(|| Refusal::UnknownBroker(name.into()))?,
            None => unchosen_broker(index, listener, username),
        };
        let rules = index.listener(listener).logins.clone();
        let mut authenticators = index.authenticators(broker.id()).cloned().unwrap_or_default();
        if rules.roles.is_some() {
            let counts = |one: &&Arc<Authenticator>| rules.admits_role(one.row().settings.role.as_ref());
            authenticators = authenticators.iter().filter(counts).cloned().collect();
        }
        if rules.username_as_client_id && username.is_some_and(|name| name.len() > MAX_CLIENT_ID_BYTES) {
            return Err(Refusal::BadCredentials);
        }
        Ok(Self {
            rules,
            broker: Arc::clone(broker),
            authenticators,
            username: username.map(String::from),
            password: request.connect.password.clone(),
            client_id: request.connect.client_id.clone(),
            address: request.source.peer.ip(),
            is_confined: chosen.is_some(),
            listener,
            web_request: request.web_request.cloned(),
            arrival: (request.now, Instant::now()),
        })
    }

    pub fn now(&self) -> Time {
        self.arrival.0 + self.arrival.1.elapsed()
    }

    /// Its username within its broker.
    pub fn short_name(&self) -> Option<&str> {
        Some(unqualify(self.username.as_ref()?, self.broker.name()))
    }

    pub fn may_join(&self, broker: &Broker) -> bool {
        !self.is_confined || broker.id() == self.broker.id()
    }

    /// For a certificate that a credential has.
    pub fn admit_by_certificate(&self, credential: &Credential, index: &AuthIndex) -> AuthResult {
        let is_its_username =
            |name: &String| qualify(name, credential.broker().name()) == credential.row().username;
        if !self.username.as_ref().is_none_or(is_its_username) {
            return Err(Refusal::CertificateOfOtherUser);
        }
        self.check_origin(index, false)?;
        self.admit_as(credential)
    }

    /// For a client that has proved to hold this credential.
    pub fn admit_as(&self, credential: &Credential) -> AuthResult {
        let row = credential.row();
        if row.expires_at.is_some_and(|at| at <= Timestamp::now()) {
            return Err(DenyReason::Expired.into());
        }
        let is_unqualified = self.username.as_ref().map_or(self.is_confined, |name| *name != row.username)
            && unqualify(&row.username, credential.broker().name()) != row.username;
        let principal = if is_unqualified {
            Principal::UnqualifiedCredential(row.id)
        } else {
            Principal::Credential(row.id)
        };
        Ok(Authenticated {
            broker: Arc::clone(credential.broker()),
            login: Login { principal, generation: row.generation, lifetime: None },
            client_id: self.choose_client_id(
                self.username.as_ref().unwrap_or(&row.username),
                row.pinned.then_some(&row.client_id),
            ),
        })
    }

    pub fn admit_by(&self, authenticator: &Authenticator, login: Login) -> Authenticated {
        let name = login.principal.subject().map_or("", |subject| &subject.name);
        let client_id = self.choose_client_id(name, authenticator.is_pinned().then_some(name));
        Authenticated { broker: Arc::clone(&self.broker), client_id, login }
    }

    fn choose_client_id(&self, username: &str, pinned_to: Option<&str>) -> Option<ChosenClientId> {
        if self.rules.username_as_client_id {
            return Some(ChosenClientId::Always(username.into()));
        }
        pinned_to.map(|client_id| ChosenClientId::IfEmpty(client_id.into()))
    }

    pub fn admit_anonymously(&self, index: &AuthIndex) -> AuthResult {
        let broker = index.anonymous_broker(self.listener).filter(|broker| self.may_join(broker));
        let broker = broker.ok_or(Refusal::AnonymousNotAllowed)?;
        self.check_origin(index, broker.name() == SANDBOX_BROKER)?;
        let client_id = match &self.username {
            Some(username) => self.choose_client_id(username, None),
            None if self.rules.username_as_client_id => return Err(Refusal::AnonymousNotAllowed),
            None => None,
        };
        let principal =
            self.rules.anonymous_role.clone().map_or(Principal::ANONYMOUS, Principal::AnonymousWithRole);
        Ok(Authenticated {
            broker: Arc::clone(broker),
            login: Login { principal, ..Login::ANONYMOUS },
            client_id,
        })
    }

    /// For a client that is about to be let in without a password.
    pub fn check_origin(&self, index: &AuthIndex, is_for_sandbox: bool) -> Result<(), Refusal> {
        let Some(web_request) = &self.web_request else { return Ok(()) };
        let policy = &index.listener(self.listener).origins;
        if policy.allows(web_request) || (is_for_sandbox && policy.allowed == AllowedOrigins::Own) {
            return Ok(());
        }
        Err(Refusal::OriginNotAllowed(web_request.origin.as_str().into()))
    }
}

/// For a client whose broker neither the listener nor the TLS server name has chosen.
fn unchosen_broker<'a>(index: &'a AuthIndex, listener: usize, username: Option<&str>) -> &'a Arc<Broker> {
    let found = match username {
        Some(username) => index.broker_named_in(username),
        None => index.anonymous_broker(listener).filter(|broker| index.authenticators(broker.id()).is_some()),
    };
    found.unwrap_or(index.default_broker())
}

/// The broker in whose history a refused client belongs, and who it has claimed to be.
pub(super) fn attribute_refusal<'a>(
    index: &'a AuthIndex,
    names: ConnectNames,
    listener: usize,
    tls: TlsPeer,
    refusal: &Refusal,
) -> (&'a Arc<Broker>, ClaimedIdentity) {
    let chosen = index.chosen_broker_name(listener, tls.server_name).and_then(|name| index.broker(name));
    let find = |username: &str| {
        index.credential(chosen.unwrap_or_else(|| unchosen_broker(index, listener, Some(username))), username)
    };
    let by_certificate =
        tls.verified_certificate().and_then(|der| index.credential_of_certificate(&Digest::of(der)));
    let by_certificate =
        by_certificate.filter(|found| chosen.is_none_or(|broker| broker.id() == found.broker().id()));
    if let Some(credential) = by_certificate.or_else(|| find(names.username?)) {
        let row = credential.row();
        let counts_here = index.listener(listener).logins.admits_role(row.role.as_ref());
        let identity = if counts_here { ClaimedIdentity::User } else { ClaimedIdentity::UserOfOtherListener };
        return (credential.broker(), identity(row.username.as_str().into()));
    }
    let by_password = names.password.and_then(|text| find(str::from_utf8(text).ok()?));
    // As in `name:password`.
    let by_prefix = names.username.and_then(|text| find(text.split_once(':')?.0));
    let meant = by_password.or(by_prefix).map(|credential| credential.broker());
    let was_rejected = matches!(refusal, Refusal::Rejected(_));
    let usual = || unchosen_broker(index, listener, names.username);
    let (broker, identity) = match names.username {
        Some(username) if meant.is_some() || may_hold_secret(username) => {
            (meant.unwrap_or_else(usual), ClaimedIdentity::MisplacedPassword)
        }
        Some(username) if was_rejected => (usual(), ClaimedIdentity::user(username)),
        Some(username) => (usual(), ClaimedIdentity::unknown_user(username)),
        None if was_rejected || names.password.is_some_and(looks_like_jwt) => {
            (usual(), ClaimedIdentity::Unnamed)
        }
        // It may be any tenant's device, so only the operator is to see it.
        None if refusal.precedes_username() => (index.default_broker(), ClaimedIdentity::Unstated),
        None => {
            (index.anonymous_broker(listener).unwrap_or(index.default_broker()), ClaimedIdentity::Anonymous)
        }
    };
    (chosen.unwrap_or(broker), identity)
}
