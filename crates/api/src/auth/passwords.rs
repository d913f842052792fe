//! Hashing and checking chosen passwords, one at a time, as each takes 19 MiB and a core.
//! Accounts and addresses take turns.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use weirmq_engine::address_key;
use weirmq_registry::{Credential, HashedPassword, MAX_PASSWORD_BYTES, check_text};

use crate::Api;
use crate::http::blocking;
use crate::http::problem::{ApiResult, Problem};

const MIN_ACCOUNT_PASSWORD_CHARS: usize = 8;

/// The most requesters that may wait, and the most passwords of one of them. Either is several seconds of work.
const MAX_WAITING: usize = 256;

/// How long a list of passwords is worked on before others get their turn.
const TURN: Duration = Duration::from_millis(50);

/// Its queue holds at most one password of each requester.
static HASHER: Semaphore = Semaphore::const_new(1);
static QUEUES: Mutex<BTreeMap<Requester, Weak<Semaphore>>> = Mutex::new(BTreeMap::new());

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Requester {
    Account(String),
    Address(IpAddr),
}

impl Requester {
    pub fn at(address: IpAddr) -> Self {
        Self::Address(address_key(address))
    }

    /// The queue in which its passwords wait for each other. `None` if too many are waiting.
    fn queue(self) -> Option<Arc<Semaphore>> {
        let mut queues = QUEUES.lock();
        queues.retain(|_, queue| queue.strong_count() > 0);
        if let Some(queue) = queues.get(&self).and_then(Weak::upgrade) {
            return (Arc::strong_count(&queue) <= MAX_WAITING).then_some(queue);
        }
        (queues.len() < MAX_WAITING).then(|| {
            let queue = Arc::new(Semaphore::new(1));
            queues.insert(self, Arc::downgrade(&queue));
            queue
        })
    }
}

pub fn check_account_password(password: &str) -> ApiResult<()> {
    if password.chars().count() < MIN_ACCOUNT_PASSWORD_CHARS {
        return Err(Problem::invalid(
            "password",
            format_args!("use at least {MIN_ACCOUNT_PASSWORD_CHARS} characters"),
        ));
    }
    Ok(check_text("password", password, MAX_PASSWORD_BYTES)?)
}

pub async fn hash(requester: Requester, password: String) -> ApiResult<HashedPassword> {
    check_text("password", &password, MAX_PASSWORD_BYTES)?;
    in_turn(requester, move || HashedPassword::chosen(&password)).await
}

/// A password for a credential that may exist.
pub struct GivenPassword {
    text: String,
    credential: Option<Arc<Credential>>,
}

impl GivenPassword {
    pub fn new(text: String, credential: Option<Arc<Credential>>) -> ApiResult<Self> {
        check_text("password", &text, MAX_PASSWORD_BYTES)?;
        Ok(Self { text, credential })
    }
}

/// Their hashes, in order. One that its credential has already keeps its present hash, and so is no change.
pub async fn hash_all(
    account: &str,
    passwords: Vec<GivenPassword>,
    hash: fn(&str) -> HashedPassword,
) -> ApiResult<Vec<HashedPassword>> {
    let mut hashes = Vec::new();
    let mut rest = passwords.into_iter();
    while rest.len() > 0 {
        let turn = move || {
            let began = Instant::now();
            while began.elapsed() < TURN
                && let Some(GivenPassword { text, credential }) = rest.next()
            {
                let same = credential.filter(|credential| credential.check(text.as_bytes()));
                hashes.push(same.and_then(|same| same.row().password.clone()).unwrap_or_else(|| hash(&text)));
            }
            (hashes, rest)
        };
        (hashes, rest) = in_turn(Requester::Account(account.into()), turn).await?;
    }
    Ok(hashes)
}

/// The account's hash, if this is its password. It takes as long where there is no such account.
pub async fn verify(
    api: &Arc<Api>,
    address: IpAddr,
    account: &str,
    password: String,
) -> ApiResult<Option<HashedPassword>> {
    api.count_guess(address, account)?;
    let registry = Arc::clone(&api.registry);
    let name = account.to_owned();
    let checked = in_turn(Requester::at(address), move || {
        let stored = registry.read().accounts().get(&name).ok().and_then(|account| account.password.clone());
        if stored.is_none() {
            std::hint::black_box(HashedPassword::chosen(&password));
        }
        stored.filter(|hashed| hashed.is_of(password.as_bytes()))
    });
    let hashed = checked.await?;
    if hashed.is_some() {
        api.refund_guess(address, account);
    }
    Ok(hashed)
}

async fn in_turn<T: Send + 'static>(
    requester: Requester,
    work: impl FnOnce() -> T + Send + 'static,
) -> ApiResult<T> {
    let busy = || Problem::unavailable("too many passwords are waiting to be checked; try again shortly");
    let queue = requester.queue().ok_or_else(busy)?;
    let own_turn = queue.acquire_owned().await.expect("the semaphore is never closed");
    let hasher = HASHER.acquire().await.expect("the semaphore is never closed");
    // The permits go with the work, which carries on if the caller hangs up.
    blocking(move || {
        let _permits = (own_turn, hasher);
        Ok(work())
    })
    .await
}
