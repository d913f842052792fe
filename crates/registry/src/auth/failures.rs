//! Failed logins, counted for each address, and for each username that it has tried.
//!
//! Only chosen passwords and those for a hook can be guessed, so only those are ever locked. One broken device thus keeps
//! out no other behind its NAT address, unless they share such a password. Usernames that do not exist are
//! counted in the same way, so that no answer tells them apart.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use weirmq_engine::{BrokerId, Refusal, Time, address_key};
use weirmq_net::{AddressLimiter, KeyedRates};

/// One address trying one username.
#[derive(Clone, Copy)]
pub(super) struct Attempt {
    pub address: IpAddr,
    username_hash: u64,
}

pub(super) struct FailedLogins {
    limiter: Arc<AddressLimiter>,
    hasher: RandomState,
    /// By address and hash of a username, or by address alone.
    rates: Mutex<KeyedRates<(IpAddr, Option<u64>)>>,
}

impl FailedLogins {
    pub fn new(limiter: Arc<AddressLimiter>) -> Self {
        Self { limiter, hasher: RandomState::new(), rates: Mutex::default() }
    }

    pub fn attempt(&self, address: IpAddr, broker: BrokerId, username: &str) -> Attempt {
        Attempt { address, username_hash: self.hasher.hash_one((broker, username)) }
    }

    /// Refuses an address that has failed too often, and has done so with this username.
    pub fn check_lock(&self, attempt: Attempt, now: Time) -> Result<(), Refusal> {
        let limit = self.limit();
        let key = address_key(attempt.address);
        let pair = (key, Some(attempt.username_hash));
        let rates = self.rates.lock();
        let is_locked = rates.is_exhausted(&pair, limit, now)
            || (rates.is_exhausted(&(key, None), limit, now) && !rates.get(&pair).is_clear(now));
        drop(rates);
        if is_locked { Err(self.too_many(attempt.address, now)) } else { Ok(()) }
    }

    /// Refuses an address that has failed too often.
    pub fn check_address(&self, address: IpAddr, now: Time) -> Result<(), Refusal> {
        let is_exhausted = self.rates.lock().is_exhausted(&(address_key(address), None), self.limit(), now);
        if is_exhausted { Err(self.too_many(address, now)) } else { Ok(()) }
    }

    /// Counts a failure that has taken a slow check, and gives its refusal.
    pub fn add(&self, attempt: Attempt, now: Time) -> Refusal {
        let pair = (address_key(attempt.address), Some(attempt.username_hash));
        self.rates.lock().book(pair, self.limit(), now, now);
        self.add_for_address(attempt.address, now)
    }

    /// Counts any other failure, and gives its refusal.
    pub fn add_for_address(&self, address: IpAddr, now: Time) -> Refusal {
        let turn = self.rates.lock().book((address_key(address), None), self.limit(), now, now);
        match turn {
            Some(_) => Refusal::BadCredentials,
            None => self.too_many(address, now),
        }
    }

    fn limit(&self) -> u64 {
        self.limiter.limits().failed_logins_per_minute
    }

    fn too_many(&self, address: IpAddr, now: Time) -> Refusal {
        self.limiter.warn(address, "failed_logins_per_minute", now);
        Refusal::TooManyFailedLogins(self.limit())
    }
}
