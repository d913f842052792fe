//! Who a client is, and so which broker it joins. Whether that has room for it is the engine's question.

use std::net::IpAddr;
use std::sync::{Arc, mpsc};
use std::task::Poll;
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::{Mutex, RwLock};
use weirmq_codec::ReasonCode;
use weirmq_engine::{Bar, Broker, Claim, CredentialId, Hello, Refusal, Time, address_key};
use weirmq_net::{Applicant, Arrival, Gatekeeper, Guard, Rates, Verdict, Welcome};

use crate::moment::Moment;
use crate::registry::{Login, Logins};
use crate::secrets::Digest;
use crate::{DEFAULT_BROKER, Registry};

/// Logins that may wait for a slow hash, and for how long. Past either, they get 0x89. The length
/// takes a fleet that shares a password, all of which is let in once the first has been checked.
const QUEUE_LENGTH: usize = 16_384;
const QUEUE_TIME: Duration = Duration::from_secs(5);
/// Each takes 19 MiB, and a core that the workers could use.
const MOST_HASHERS: usize = 4;
/// Longer than any password that a credential can have.
pub(crate) const MAX_PASSWORD_BYTES: usize = 1024;

pub struct Admission {
    logins: Arc<RwLock<Logins>>,
    failures: Arc<Failures>,
    slow_checks: mpsc::SyncSender<SlowCheck>,
}

struct SlowCheck {
    login: Arc<Login>,
    password: Vec<u8>,
    address: IpAddr,
    asked: (Time, Instant),
    answer: Box<dyn FnOnce(Verdict) + Send>,
}

impl Admission {
    pub fn new(registry: &Registry, guard: Arc<Guard>) -> io::Result<Self> {
        let (slow_checks, queue) = mpsc::sync_channel::<SlowCheck>(QUEUE_LENGTH);
        let (queue, failures) =
            (Arc::new(Mutex::new(queue)), Arc::new(Failures { guard, rates: Mutex::default() }));
        for _ in
            0..thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, MOST_HASHERS))
        {
            let (queue, failures) = (Arc::clone(&queue), Arc::clone(&failures));
            let checks = std::iter::from_fn(move || queue.lock().recv().ok());
            thread::Builder::new()
                .name("passwords".into())
                .spawn(move || checks.for_each(|check| check.run(&failures)))?;
        }
        Ok(Self { logins: Arc::clone(registry.logins()), failures, slow_checks })
    }

    /// `None` if the answer will come later.
    fn identify(&self, applicant: &Applicant) -> Result<Option<Welcome>, Refusal> {
        let (hello, address, now) = (applicant.hello, applicant.arrival.peer.ip(), applicant.now);
        let logins = self.logins.read();
        if logins.server_bans.cover(&hello.client_id, Some(address)) {
            return Err(Bar::Banned.into());
        }
        if let Some(login) = applicant.certificate.and_then(|der| logins.by_certificate.get(&Digest::of(der)))
        {
            if hello.username.as_ref().is_some_and(|username| *username != login.row.username) {
                let reason = "the client certificate belongs to another username; leave the username out";
                return Err(Refusal::new(ReasonCode::BAD_USER_NAME_OR_PASSWORD, reason));
            }
            return welcome(login).map(Some);
        }
        // A client that gives a name expects it to be checked, so it is never let in as anonymous.
        let Some(username) = &hello.username else {
            let reason = match applicant.certificate {
                Some(_) => "no credential has this client certificate",
                None => "this listener does not admit anonymous clients",
            };
            let broker = logins.anonymous[applicant.arrival.listener].clone();
            let broker = broker.ok_or_else(|| Refusal::new(ReasonCode::NOT_AUTHORIZED, reason))?;
            return Ok(Some(Welcome { broker, credential: CredentialId::ANONYMOUS, client_id: None }));
        };
        let password = hello.password.as_deref().filter(|password| password.len() <= MAX_PASSWORD_BYTES);
        let found = logins.by_username.get(username).cloned().zip(password);
        drop(logins);
        let Some((login, password)) = found else { return Err(self.failures.add(address, None, now)) };
        self.failures.check(address, &login, now)?;
        match login.check_quickly(password) {
            Some(is_right) => conclude(is_right, &login, address, &self.failures, now).map(Some),
            None => {
                let (password, answer) = (password.into(), Box::new(applicant.later()));
                let check = SlowCheck { login, password, address, asked: (now, Instant::now()), answer };
                self.slow_checks.try_send(check).map(|()| None).map_err(|_| busy())
            }
        }
    }
}

impl Gatekeeper for Admission {
    fn admit(&self, applicant: &Applicant) -> Poll<Verdict> {
        self.identify(applicant).transpose().map_or(Poll::Pending, Poll::Ready)
    }

    fn file_under(
        &self,
        hello: &Hello,
        arrival: Arrival,
        certificate: Option<&[u8]>,
    ) -> Option<(Arc<Broker>, Claim)> {
        let logins = self.logins.read();
        let by_certificate = certificate.and_then(|der| logins.by_certificate.get(&Digest::of(der)));
        if let Some(login) = by_certificate.or_else(|| logins.by_username.get(hello.username.as_ref()?)) {
            return Some((Arc::clone(&login.broker), Claim::User(login.row.username.clone())));
        }
        let (broker, claim) = match &hello.username {
            Some(username) => {
                (username.rsplit_once('@').and_then(|(_, end)| logins.brokers.get(end)), Claim::UnknownUser)
            }
            None => (logins.anonymous[arrival.listener].as_ref(), Claim::Anonymous),
        };
        Some((Arc::clone(broker.or_else(|| logins.brokers.get(DEFAULT_BROKER))?), claim))
    }
}

impl SlowCheck {
    fn run(self, failures: &Failures) {
        let Self { login, password, address, asked: (asked_at, instant), answer } = self;
        let now = asked_at + instant.elapsed();
        // Failures may have added up while it waited.
        answer(failures.check(address, &login, now).and_then(|()| {
            let is_late = instant.elapsed() > QUEUE_TIME;
            let is_right = if is_late {
                login.check_quickly(&password).ok_or_else(busy)?
            } else {
                login.check(&password)
            };
            conclude(is_right, &login, address, failures, now)
        }));
    }
}

fn conclude(is_right: bool, login: &Login, address: IpAddr, failures: &Failures, now: Time) -> Verdict {
    if is_right { welcome(login) } else { Err(failures.add(address, Some(login), now)) }
}

fn welcome(login: &Login) -> Verdict {
    let row = &login.row;
    if row.expires_at.is_some_and(|at| at <= Moment::now()) {
        return Err(Bar::Expired.into());
    }
    Ok(Welcome {
        broker: Arc::clone(&login.broker),
        credential: row.id,
        client_id: row.pinned.then(|| row.client_id.clone()),
    })
}

fn busy() -> Refusal {
    Refusal::new(ReasonCode::SERVER_BUSY, "too many logins are waiting to be checked; try again shortly")
}

/// Failed logins, counted for each address, and for each chosen password that it has tried.
///
/// Only a chosen password can be guessed, so only those are ever locked. One broken device thus keeps
/// out no other behind its NAT address, unless they share such a password.
struct Failures {
    guard: Arc<Guard>,
    rates: Mutex<Rates<(IpAddr, Option<CredentialId>)>>,
}

impl Failures {
    /// Refuses to try a chosen password for an address that has failed too often.
    fn check(&self, address: IpAddr, login: &Login, now: Time) -> Result<(), Refusal> {
        if !login.has_chosen_password() {
            return Ok(());
        }
        let (limit, key) = (self.guard.limits().failed_logins_per_minute, address_key(address));
        let (rates, pair) = (self.rates.lock(), (key, Some(login.row.id)));
        let is_locked = rates.is_spent(&pair, limit, now)
            || (rates.is_spent(&(key, None), limit, now) && !rates.get(&pair).is_clear(now));
        drop(rates);
        if is_locked { Err(self.too_many(address, limit, now)) } else { Ok(()) }
    }

    /// Counts a failure, and gives its refusal.
    fn add(&self, address: IpAddr, login: Option<&Login>, now: Time) -> Refusal {
        let (limit, key) = (self.guard.limits().failed_logins_per_minute, address_key(address));
        let mut rates = self.rates.lock();
        if let Some(login) = login.filter(|login| login.has_chosen_password()) {
            rates.book((key, Some(login.row.id)), limit, now, now);
        }
        let is_within = rates.book((key, None), limit, now, now).is_some();
        drop(rates);
        match is_within {
            true => Refusal::new(ReasonCode::BAD_USER_NAME_OR_PASSWORD, "unknown username or wrong password"),
            false => self.too_many(address, limit, now),
        }
    }

    fn too_many(&self, address: IpAddr, limit: u64, now: Time) -> Refusal {
        self.guard.warn(address, "failed_logins_per_minute", now);
        let reason = format_args!(
            "this address is over {limit} failed logins a minute (failed_logins_per_minute); check the username and password"
        );
        Refusal::new(ReasonCode::CONNECTION_RATE_EXCEEDED, reason)
    }
}
