//! How often an address may guess or sign up, and how often an account may call.

use std::net::IpAddr;
use std::time::Duration;

use axum::http::StatusCode;
use axum::http::request::Parts;
use parking_lot::Mutex;
use weirmq_engine::{Time, address_key};
use weirmq_net::KeyedRates;

use super::passwords::Requester;
use crate::Api;
use crate::http::problem::{ApiResult, Problem};

/// Guesses at one account's password, or at the invite code, from one address.
const GUESSES_PER_MINUTE: u64 = 10;
/// The same from all addresses. Past it, only a first try gets through, so that the owner still can.
const GUESSES_PER_ACCOUNT: u64 = 60;
/// A page of the portal makes about 200.
const REQUESTS_PER_MINUTE: u64 = 6000;
/// Most take a sync of the metadata store, which all brokers share.
const CHANGES_PER_MINUTE: u64 = 1200;

/// To one e-mail address, and at the request of one IP address or account.
const MAILS_TO_ONE_PER_HOUR: u64 = 5;
const MAILS_BY_ONE_PER_HOUR: u64 = 20;
/// From one address. Each has this server call the provider.
const SSO_STEPS_PER_MINUTE: u64 = 120;
/// For one account. Each leaves billing records that are kept for ever.
const DELETIONS_PER_DAY: u64 = 1000;
const HOUR: Duration = Duration::from_secs(60 * 60);

pub struct Throttles {
    failures: Mutex<KeyedRates<IpAddr>>,
    /// By account, from one address and from all.
    guesses: Mutex<KeyedRates<(Option<IpAddr>, String)>>,
    sign_ups: Mutex<KeyedRates<IpAddr>>,
    /// By account, and by whether they are changes.
    requests: Mutex<KeyedRates<(String, bool)>>,
    mails_to: Mutex<KeyedRates<String>>,
    mails_by: Mutex<KeyedRates<Requester>>,
    sso_steps: Mutex<KeyedRates<IpAddr>>,
    deletions: Mutex<KeyedRates<String>>,
}

impl Default for Throttles {
    fn default() -> Self {
        Self {
            failures: Mutex::default(),
            guesses: Mutex::default(),
            requests: Mutex::default(),
            sign_ups: Mutex::new(KeyedRates::with_period(HOUR)),
            mails_to: Mutex::new(KeyedRates::with_period(HOUR)),
            mails_by: Mutex::new(KeyedRates::with_period(HOUR)),
            sso_steps: Mutex::default(),
            deletions: Mutex::new(KeyedRates::with_period(24 * HOUR)),
        }
    }
}

impl Throttles {
    pub(crate) fn count_request(&self, account: &str, request: &Parts, now: Time) -> ApiResult<()> {
        // A publish does not count as a change, because the plan has a rate for those.
        let is_change = !(request.method.is_safe() || request.uri.path().ends_with("/publish"));
        let (limit, kind) =
            if is_change { (CHANGES_PER_MINUTE, "changes") } else { (REQUESTS_PER_MINUTE, "requests") };
        let turn = self.requests.lock().book((account.into(), is_change), limit, now, now);
        turn.map(drop).ok_or_else(|| too_many(format_args!("this account is over {limit} {kind} a minute")))
    }
}

impl Api {
    pub(crate) fn has_failed_too_often(&self, address: IpAddr) -> bool {
        let limit = self.limiter.limits().failed_logins_per_minute;
        self.throttles.failures.lock().is_exhausted(&address_key(address), limit, self.now())
    }

    pub(crate) fn count_failure(&self, address: IpAddr) -> ApiResult<()> {
        let limit = self.limiter.limits().failed_logins_per_minute;
        let now = self.now();
        if self.throttles.failures.lock().book(address_key(address), limit, now, now).is_some() {
            return Ok(());
        }
        self.limiter.warn(address, "failed_logins_per_minute", now);
        Err(too_many(format_args!(
            "this address is over {limit} failed logins a minute (failed_logins_per_minute)"
        )))
    }

    /// Counts a try at a secret before it is checked, so that many at once gain nothing.
    pub(crate) fn count_guess(&self, address: IpAddr, account: &str) -> ApiResult<()> {
        let own = (Some(address_key(address)), account.into());
        let all = (None, account.into());
        let now = self.now();
        let mut guesses = self.throttles.guesses.lock();
        let is_first = guesses.get(&own).is_clear(now);
        let is_within = guesses.book(own, GUESSES_PER_MINUTE, now, now).is_some()
            && (guesses.book(all, GUESSES_PER_ACCOUNT, now, now).is_some() || is_first);
        drop(guesses);
        if is_within {
            self.count_failure(address)
        } else {
            Err(too_many("too many wrong tries; wait a minute"))
        }
    }

    /// Takes back the count of a try that was right.
    pub(crate) fn refund_guess(&self, address: IpAddr, account: &str) {
        let key = address_key(address);
        let limit = self.limiter.limits().failed_logins_per_minute;
        self.throttles.guesses.lock().refund(&(Some(key), account.into()), GUESSES_PER_MINUTE);
        self.throttles.failures.lock().refund(&key, limit);
    }

    pub(crate) fn count_mail_request(&self, requester: Requester) -> ApiResult<()> {
        let now = self.now();
        let turn = self.throttles.mails_by.lock().book(requester, MAILS_BY_ONE_PER_HOUR, now, now);
        turn.map(drop).ok_or_else(|| too_many("you have asked for too much mail; try in an hour"))
    }

    pub(crate) fn count_mail_to(&self, email_address: &str) -> ApiResult<()> {
        let now = self.now();
        let turn = self.throttles.mails_to.lock().book(email_address.into(), MAILS_TO_ONE_PER_HOUR, now, now);
        turn.map(drop).ok_or_else(|| too_many("this address has had too much mail; try in an hour"))
    }

    pub(crate) fn count_sso_step(&self, address: IpAddr) -> ApiResult<()> {
        let now = self.now();
        let turn = self.throttles.sso_steps.lock().book(address_key(address), SSO_STEPS_PER_MINUTE, now, now);
        turn.map(drop).ok_or_else(|| too_many("too many sign-ins from this address; wait a minute"))
    }

    pub(crate) fn count_broker_deletion(&self, account: &str) -> ApiResult<()> {
        let now = self.now();
        let turn = self.throttles.deletions.lock().book(account.into(), DELETIONS_PER_DAY, now, now);
        turn.map(drop)
            .ok_or_else(|| too_many(format_args!("an account may delete {DELETIONS_PER_DAY} brokers a day")))
    }

    pub(crate) fn count_sign_up(&self, address: IpAddr) -> ApiResult<()> {
        let limit = self.limiter.limits().sign_ups_per_hour;
        let now = self.now();
        let turn = self.throttles.sign_ups.lock().book(address_key(address), limit, now, now);
        turn.map(drop).ok_or_else(|| {
            too_many(format_args!(
                "this address is over {limit} sign-ups an hour (sign_ups_per_hour); try later"
            ))
        })
    }
}

fn too_many(detail: impl ToString) -> Problem {
    Problem::new(StatusCode::TOO_MANY_REQUESTS, detail)
}
