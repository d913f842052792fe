//! Hashing and checking chosen passwords, one at a time, as each takes 19 MiB and a core.
//! Accounts and addresses take turns.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use weirmq_engine::address_key;
use weirmq_registry::auth::MAX_PASSWORD_BYTES;
use weirmq_registry::names::check_text;
use weirmq_registry::secrets::Hashed;

use super::caller::blocking;
use crate::Api;
use crate::http::problem::{Answer, Problem};

const LEAST_ACCOUNT_PASSWORD_CHARS: usize = 8;

/// The most requesters that may wait, and the most passwords of one of them. Either is several seconds of work.
const MAX_WAITING: usize = 256;

/// Its queue holds at most one password of each requester.
static HASHER: Semaphore = Semaphore::const_new(1);
static QUEUES: Mutex<BTreeMap<Requester, Weak<Semaphore>>> = Mutex::new(BTreeMap::new());

#[derive(PartialEq, Eq, PartialOrd, Ord)]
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

pub fn check_is_fit_for_account(password: &str) -> Answer<()> {
    if password.chars().count() < LEAST_ACCOUNT_PASSWORD_CHARS {
        return Err(Problem::invalid(
            "password",
            format_args!("use at least {LEAST_ACCOUNT_PASSWORD_CHARS} characters"),
        ));
    }
    Ok(check_text("password", password, MAX_PASSWORD_BYTES)?)
}

pub async fn hash(requester: Requester, password: String) -> Answer<Hashed> {
    check_text("password", &password, MAX_PASSWORD_BYTES)?;
    in_turn(requester, move || Hashed::chosen(&password)).await
}

/// The account's hash, if this is its password. It takes as long where there is no such account.
pub async fn verify(
    api: &Arc<Api>,
    address: IpAddr,
    account: &str,
    password: String,
) -> Answer<Option<Hashed>> {
    api.count_guess(address, account)?;
    let (registry, name) = (Arc::clone(&api.registry), account.to_owned());
    let checked = in_turn(Requester::at(address), move || {
        let stored = registry.lock().account(&name).ok().and_then(|account| account.row.password.clone());
        if stored.is_none() {
            std::hint::black_box(Hashed::chosen(&password));
        }
        stored.filter(|hashed| hashed.is_of(password.as_bytes()))
    });
    Ok(checked.await?.inspect(|_| api.forgive_guess(address, account)))
}

async fn in_turn<T: Send + 'static>(
    requester: Requester,
    work: impl FnOnce() -> T + Send + 'static,
) -> Answer<T> {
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
