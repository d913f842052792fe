//! Authentication: which broker a client joins, and who it is there. The engine then applies that broker's limits.
//!
//! A login is tried in this order, and each step that is slow runs away from the workers:
//!
//! 1. A certificate that a credential has.
//! 2. A certificate, with the broker's x509 authenticators.
//! 3. A password that looks like a JWT, with its JWT authenticators.
//! 4. The credential with its username, or else the broker's hook. Without a username, it is anonymous.

mod applicant;
mod failures;
mod passwords;
mod rehash;
mod round_robin;
mod threads;
mod tokens;

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::task::Poll;

use rustls::pki_types::CertificateDer;
use weirmq_codec::ConnectNames;
use weirmq_engine::{
    Broker, Busy, ClaimedIdentity, DenyReason, Reauthentication, Refusal, Rejection, RejectionCause,
};
use weirmq_net::{
    AddressLimiter, AuthRequest, AuthResult, AuthService, ConnectionSource, ReauthCallback, TlsPeer,
};
use weirmq_outbound::Dialler;

use self::applicant::{Applicant, attribute_refusal};
use self::failures::FailedLogins;
pub use self::passwords::MAX_PASSWORD_BYTES;
use self::passwords::Passwords;
use self::rehash::Rehasher;
use self::threads::{CheckThreads, Turn};
use self::tokens::{TokenCheck, TokenResult, Tokens};
use crate::Registry;
use crate::authenticators::{Authenticator, Hook, HookRequest, MAX_TOKEN_BYTES, Method};
use crate::hosting::UnknownUsers;
use crate::rows::AuthenticatorType;
use crate::secrets::{Digest, looks_like_jwt};
use crate::state::Credential;

type Answer = Box<dyn FnOnce(AuthResult) + Send>;

/// It is cheap to clone.
#[derive(Clone)]
pub struct LoginService {
    registry: Arc<Registry>,
    failures: Arc<FailedLogins>,
    passwords: Arc<Passwords>,
    /// Its threads verify certificates too. They are not those that hash passwords, which takes far longer.
    tokens: Tokens,
}

/// What happens next to a login.
enum Step {
    Done(AuthResult),
    VerifyCertificate(Vec<CertificateDer<'static>>),
    /// With `is_required`, it has asked for the Authentication Method JWT, and nothing else may admit it.
    VerifyToken {
        is_required: bool,
    },
    HashPassword(Option<Arc<Credential>>),
    CallHook(Arc<Authenticator>, Arc<Hook>),
}

impl LoginService {
    pub fn new(
        registry: Arc<Registry>,
        limiter: Arc<AddressLimiter>,
        dialler: Arc<Dialler>,
    ) -> io::Result<Self> {
        let failures = Arc::new(FailedLogins::new(limiter));
        let passwords = Passwords::start(Arc::clone(&failures), Rehasher::start(&registry)?)?;
        Ok(Self {
            registry,
            failures,
            passwords,
            tokens: Tokens { threads: CheckThreads::start("signatures")?, dialler },
        })
    }

    fn first_step(&self, request: &AuthRequest) -> Result<(Applicant, Step), Refusal> {
        let index = self.registry.auth_index();
        if index.server_bans().cover(&request.connect.client_id, Some(request.source.peer.ip())) {
            return Err(DenyReason::Banned.into());
        }
        let applicant = Applicant::new(request, &index)?;
        if request.connect.authentication_method.is_some() {
            if !has(&applicant, AuthenticatorType::Jwt) {
                return Err(Refusal::AuthenticationMethod);
            }
            return Ok((applicant, Step::VerifyToken { is_required: true }));
        }
        let certificate = request.tls.verified_certificate();
        if let Some(credential) =
            certificate.and_then(|der| index.credential_of_certificate(&Digest::of(der)))
            && applicant.may_join(credential.broker())
            && applicant.rules.admits_role(credential.row().role.as_ref())
        {
            let result = applicant.admit_by_certificate(credential, &index);
            return Ok((applicant, Step::Done(result)));
        }
        drop(index);
        if !request.tls.chain.is_empty() && has(&applicant, AuthenticatorType::X509) {
            return Ok((applicant, Step::VerifyCertificate(request.tls.chain.into())));
        }
        match self.step_without_certificate(&applicant) {
            Step::Done(Err(Refusal::AnonymousNotAllowed)) if !request.tls.chain.is_empty() => {
                Err(Refusal::UnknownCertificate)
            }
            step => Ok((applicant, step)),
        }
    }

    fn step_without_certificate(&self, applicant: &Applicant) -> Step {
        if has(applicant, AuthenticatorType::Jwt) && applicant.password.as_deref().is_some_and(looks_like_jwt)
        {
            return Step::VerifyToken { is_required: false };
        }
        self.step_by_username(applicant)
    }

    fn step_by_username(&self, applicant: &Applicant) -> Step {
        let index = self.registry.auth_index();
        let Some(username) = &applicant.username else {
            return Step::Done(applicant.admit_anonymously(&index));
        };
        let credential = index.credential(&applicant.broker, username);
        let credential =
            credential.filter(|found| applicant.rules.admits_role(found.row().role.as_ref())).cloned();
        // A client that gives a name expects it to be checked, so it is anonymous only where the listener says so.
        if credential.is_none()
            && hook_of(applicant).is_none()
            && applicant.rules.unknown_users == UnknownUsers::Anonymous
        {
            return Step::Done(applicant.admit_anonymously(&index));
        }
        let has_chosen_passwords = index.has_chosen_passwords();
        drop(index);
        if credential.is_none()
            && let Some((authenticator, hook)) = hook_of(applicant)
        {
            return Step::CallHook(Arc::clone(authenticator), Arc::clone(hook));
        }
        match self.passwords.check_quickly(applicant, credential.as_deref(), has_chosen_passwords) {
            Poll::Ready(result) => Step::Done(result),
            Poll::Pending => Step::HashPassword(credential),
        }
    }

    /// It never blocks, and calls `answer` once, perhaps later and from another thread.
    fn run(&self, step: Step, applicant: Applicant, answer: Answer) {
        let own = self.clone();
        match step {
            Step::Done(result) => answer(result),
            Step::HashPassword(credential) => self.passwords.check_slowly(applicant, credential, answer),
            Step::VerifyCertificate(chain) => {
                self.tokens.threads.add(applicant.broker.id(), applicant.address, move |turn| match turn {
                    Turn::Granted => own.verify_certificate(&chain, applicant, answer),
                    Turn::Missed => answer(Err(Busy::LoginsBehind.into())),
                });
            }
            Step::VerifyToken { is_required } => self.tokens.check(TokenCheck {
                broker: applicant.broker.id(),
                address: applicant.address,
                authenticators: applicant.authenticators.to_vec(),
                token: applicant.password.as_deref().unwrap_or_default().into(),
                client_id: applicant.client_id.clone(),
                answer: Box::new(move |result| own.handle_token(result, is_required, applicant, answer)),
            }),
            Step::CallHook(authenticator, hook) => {
                let call = async move { answer(own.call_hook(&authenticator, &hook, &applicant).await) };
                weirmq_outbound::runtime().spawn(call);
            }
        }
    }

    fn verify_certificate(&self, chain: &[CertificateDer], applicant: Applicant, answer: Answer) {
        let mut admitted = None;
        let mut rejections = Vec::new();
        for authenticator in applicant.authenticators.iter() {
            let Method::X509(x509) = authenticator.method() else { continue };
            match authenticator.conclude(x509.verify(chain)) {
                Ok(login) => admitted = admitted.or_else(|| Some(applicant.admit_by(authenticator, login))),
                // Not even another authenticator or a password lets it in.
                Err(rejection) if rejection.cause == RejectionCause::CertificateRevoked => {
                    return answer(Err(rejected(rejection)));
                }
                Err(rejection) => rejections.push(rejection),
            }
        }
        if let Some(admitted) = admitted {
            let checked = applicant.check_origin(&self.registry.auth_index(), false);
            return answer(checked.map(|()| admitted));
        }
        let nearest =
            rejections.into_iter().min_by_key(|rejection| rejection.cause == RejectionCause::UnknownCa);
        let rejection = nearest.expect("the broker has an x509 authenticator");
        let is_foreign = rejection.cause == RejectionCause::UnknownCa;
        if !is_foreign && applicant.password.is_none() {
            return answer(Err(rejected(rejection)));
        }
        // A device with a password may have a certificate that is meant for something else.
        let answer =
            if is_foreign && applicant.password.is_some() { answer } else { blaming(rejection, answer) };
        self.run(self.step_without_certificate(&applicant), applicant, answer);
    }

    fn handle_token(&self, result: TokenResult, is_required: bool, applicant: Applicant, answer: Answer) {
        let rejection = match result {
            Ok((authenticator, login)) => return answer(Ok(applicant.admit_by(&authenticator, login))),
            Err(None) => return answer(Err(Busy::LoginsBehind.into())),
            Err(Some(rejection)) => rejection,
        };
        // It may be a credential's password, or another issuer's token that the hook knows.
        let has_other_way = applicant.username.as_ref().is_some_and(|username| {
            self.registry.auth_index().credential(&applicant.broker, username).is_some()
                || (rejection.cause == RejectionCause::WrongIssuer && hook_of(&applicant).is_some())
        });
        if is_required || !has_other_way {
            return answer(Err(rejected(rejection)));
        }
        self.run(self.step_by_username(&applicant), applicant, blaming(rejection, answer));
    }

    async fn call_hook(
        &self,
        authenticator: &Authenticator,
        hook: &Hook,
        applicant: &Applicant,
    ) -> AuthResult {
        let username = applicant.short_name().unwrap_or_default();
        let attempt = self.failures.attempt(applicant.address, applicant.broker.id(), username);
        self.failures.check_lock(attempt, applicant.now())?;
        let password = applicant.password.as_deref().unwrap_or_default();
        let password = str::from_utf8(password).ok().filter(|text| text.len() <= MAX_TOKEN_BYTES);
        let password = password.ok_or(Refusal::BadCredentials)?;
        let request =
            HookRequest { username, password, clientid: &applicant.client_id, peerhost: applicant.address };
        let login =
            authenticator.conclude(hook.ask(&self.tokens.dialler, &request).await).map_err(|rejection| {
                if rejection.cause == RejectionCause::RefusedByHook {
                    self.failures.add(attempt, applicant.now());
                }
                rejected(rejection)
            })?;
        if applicant.password.is_none() {
            applicant.check_origin(&self.registry.auth_index(), false)?;
        }
        Ok(applicant.admit_by(authenticator, login))
    }
}

impl AuthService for LoginService {
    fn admit(&self, request: &AuthRequest) -> Poll<AuthResult> {
        match self.first_step(request)? {
            (_, Step::Done(result)) => Poll::Ready(result),
            (applicant, step) => {
                self.run(step, applicant, Box::new(request.defer()));
                Poll::Pending
            }
        }
    }

    fn reauthenticate(&self, broker: &Broker, request: Reauthentication, answer: ReauthCallback) {
        let all = self.registry.auth_index().authenticators(broker.id()).cloned().unwrap_or_default();
        let is_its_own = |one: &&Arc<Authenticator>| {
            one.row().id == request.authenticator && matches!(one.method(), Method::Jwt(_))
        };
        // Otherwise the review of the broker's policy is about to disconnect the client.
        let Some(own) = all.iter().find(is_its_own) else { return };
        self.tokens.check(TokenCheck {
            broker: broker.id(),
            // All of a broker's renewals together get the share of one address.
            address: Ipv4Addr::UNSPECIFIED.into(),
            authenticators: vec![Arc::clone(own)],
            token: Arc::clone(&request.token),
            client_id: request.client_id.to_string(),
            answer: Box::new(move |result| {
                let cause = |rejection: Option<Rejection>| {
                    rejection.map_or(RejectionCause::BackEndDown, |rejection| rejection.cause)
                };
                answer(request, result.map(|(_, login)| login).map_err(cause));
            }),
        });
    }

    fn attribute_refusal(
        &self,
        names: ConnectNames,
        source: ConnectionSource,
        tls: TlsPeer,
        refusal: &Refusal,
    ) -> Option<(Arc<Broker>, ClaimedIdentity)> {
        let index = self.registry.auth_index();
        let (broker, identity) = attribute_refusal(&index, names, source.listener, tls, refusal);
        Some((Arc::clone(broker), identity))
    }
}

fn has(applicant: &Applicant, kind: AuthenticatorType) -> bool {
    applicant.authenticators.iter().any(|authenticator| authenticator.row().settings.kind == kind)
}

fn hook_of(applicant: &Applicant) -> Option<(&Arc<Authenticator>, &Arc<Hook>)> {
    applicant.authenticators.iter().find_map(|authenticator| match authenticator.method() {
        Method::Http(hook) => Some((authenticator, hook)),
        Method::X509(_) | Method::Jwt(_) => None,
    })
}

fn rejected(rejection: Rejection) -> Refusal {
    Refusal::Rejected(Box::new(rejection))
}

/// For a client that is given another chance. If that fails for want of a login, the first cause is the real one.
fn blaming(rejection: Rejection, answer: Answer) -> Answer {
    Box::new(move |result| {
        answer(result.map_err(|refusal| match refusal {
            Refusal::BadCredentials | Refusal::AnonymousNotAllowed => rejected(rejection),
            other => other,
        }));
    })
}
