//! The log's line for each refused connection.

use std::hash::BuildHasher;
use std::net::IpAddr;

use hashbrown::DefaultHashBuilder;
use parking_lot::Mutex;
use weirmq_engine::{RefusedConnect, Time, address_key};

use super::{KeyedRates, fix_for_refusal};

/// So that one address cannot use up the log's allowance for refusals.
const LINES_PER_ADDRESS_PER_MINUTE: u64 = 60;

/// A client that keeps failing in the same way gets one line a minute.
#[derive(Default)]
pub(crate) struct RefusalLog {
    rates: Mutex<Rates>,
    hasher: DefaultHashBuilder,
}

#[derive(Default)]
struct Rates {
    by_address: KeyedRates<IpAddr>,
    /// By a hash of the address, the client and the reason.
    by_line: KeyedRates<u64>,
}

impl RefusalLog {
    /// `key` is the [`RefusedConnect::history_key`]. `broker` is `None` on a node that has none yet.
    pub fn write(&self, broker: Option<&str>, key: &str, refused: &RefusedConnect, now: Time) {
        if self.is_due(key, refused, now) {
            let fix = fix_for_refusal(refused, broker.unwrap_or_default(), key);
            tracing::info!(broker, client = key, "refused a connection {refused}. {fix}");
        } else {
            tracing::debug!(broker, client = key, "refused a connection {refused}");
        }
    }

    fn is_due(&self, key: &str, refused: &RefusedConnect, now: Time) -> bool {
        let address = address_key(refused.peer.ip());
        let line = self.hasher.hash_one((address, key, refused.refusal.to_string()));
        let rates = &mut *self.rates.lock();
        !rates.by_line.is_exhausted(&line, 1, now)
            && rates.by_address.book(address, LINES_PER_ADDRESS_PER_MINUTE, now, now).is_some()
            && rates.by_line.book(line, 1, now, now).is_some()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use weirmq_engine::{ClaimedIdentity, Refusal};

    use super::*;

    #[test]
    fn neither_a_client_nor_an_address_fills_the_log() {
        let log = RefusalLog::default();
        let is_due = |peer: &str, key: &str, seconds| {
            let peer = peer.parse().unwrap();
            let refused = RefusedConnect {
                peer,
                refusal: Refusal::BadCredentials,
                identity: ClaimedIdentity::Anonymous,
            };
            log.is_due(key, &refused, Time(1_000_000) + Duration::from_secs(seconds))
        };
        assert_eq!([0, 1, 59, 60].map(|at| is_due("192.0.2.1:1", "pump", at)), [true, false, false, true]);
        assert_eq!((0..1000).filter(|id| is_due("192.0.2.2:1", &id.to_string(), 60)).count(), 60);
        assert!(is_due("192.0.2.3:1", "pump", 60));
    }
}
