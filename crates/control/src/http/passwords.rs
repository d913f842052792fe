//! Hashing and checking chosen passwords, one at a time, as each takes 19 MiB and a core.

use std::net::IpAddr;
use std::sync::Arc;

use axum::http::StatusCode;
use tokio::sync::Semaphore;

use super::Api;
use super::caller::blocking;
use super::problem::{Answer, Problem};
use crate::admission::MAX_PASSWORD_BYTES;
use crate::names::check_text;
use crate::secrets::Hashed;

const LEAST_ACCOUNT_PASSWORD_CHARS: usize = 8;

static TURN: Semaphore = Semaphore::const_new(1);
/// That is several seconds of work.
static WAITING: Semaphore = Semaphore::const_new(256);

pub fn check_is_fit_for_account(password: &str) -> Answer<()> {
    if password.chars().count() < LEAST_ACCOUNT_PASSWORD_CHARS {
        return Err(Problem::invalid(
            "password",
            format_args!("use at least {LEAST_ACCOUNT_PASSWORD_CHARS} characters"),
        ));
    }
    Ok(check_text("password", password, MAX_PASSWORD_BYTES)?)
}

pub async fn hash(password: String) -> Answer<Hashed> {
    check_text("password", &password, MAX_PASSWORD_BYTES)?;
    in_turn(move || Hashed::chosen(&password)).await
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
    let checked = in_turn(move || {
        let stored = registry.lock().account(&name).ok().and_then(|account| account.row.password.clone());
        if stored.is_none() {
            std::hint::black_box(Hashed::chosen(&password));
        }
        stored.filter(|hashed| hashed.is_of(password.as_bytes()))
    });
    Ok(checked.await?.inspect(|_| api.forgive_guess(address, account)))
}

async fn in_turn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Answer<T> {
    let busy = "too many passwords are waiting to be checked; try again shortly";
    let _place = WAITING.try_acquire().map_err(|_| Problem::new(StatusCode::SERVICE_UNAVAILABLE, busy))?;
    let turn = TURN.acquire().await.expect("the semaphore is never closed");
    // The turn goes with the work, which carries on if the caller hangs up.
    blocking(move || Ok((work(), turn).0)).await
}
