//! Limits on what one address may do before it has logged in.

use std::net::IpAddr;
use std::time::Duration;

use parking_lot::Mutex;
use weirmq_engine::{Time, address_key};

use super::{KeyedRates, OpenSockets, SocketTicket};

/// A connection over its address's rate is delayed up to this long. If that is not enough, it is refused.
const MAX_DELAY: Duration = Duration::from_secs(2);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// `u64::MAX` is no limit. The defaults let a large fleet behind one NAT address reconnect at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressLimits {
    pub connections_per_minute: u64,
    pub failed_logins_per_minute: u64,
    pub unauthenticated_sockets: u64,
    pub sign_ups_per_hour: u64,
}

impl Default for AddressLimits {
    fn default() -> Self {
        Self {
            connections_per_minute: 120_000,
            failed_logins_per_minute: 100,
            unauthenticated_sockets: 4096,
            sign_ups_per_hour: 10,
        }
    }
}

/// Applies the [`AddressLimits`] on connections. All listeners and workers share one.
#[derive(Default)]
pub struct AddressLimiter {
    sockets: OpenSockets,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    limits: AddressLimits,
    connections: KeyedRates<IpAddr>,
    next_warning: Option<Time>,
}

/// The conditions on which a new socket may send its CONNECT.
pub(crate) struct Allowance {
    pub ticket: SocketTicket,
    /// It is not read from before this.
    pub read_at: Time,
    /// The `connections_per_minute` that its address has exceeded. Its CONNECT is read only to be refused.
    pub exceeded_rate: Option<u64>,
}

impl AddressLimiter {
    pub fn limits(&self) -> AddressLimits {
        self.state.lock().limits
    }

    pub fn set_limits(&self, limits: AddressLimits) {
        let mut state = self.state.lock();
        if state.limits != limits {
            state.limits = limits;
            state.connections = KeyedRates::default();
        }
    }

    /// Counts a new socket against its address. `None` if it is to be closed at once.
    pub(crate) fn admit(&self, address: IpAddr, now: Time) -> Option<Allowance> {
        let AddressLimits { connections_per_minute, unauthenticated_sockets, .. } = self.limits();
        let Some(ticket) = self.sockets.take(address, unauthenticated_sockets) else {
            self.warn(address, "unauthenticated_sockets", now);
            return None;
        };
        let latest = now + MAX_DELAY;
        let read_at =
            self.state.lock().connections.book(address_key(address), connections_per_minute, now, latest);
        if read_at.is_none() {
            self.warn(address, "connections_per_minute", now);
        }
        Some(Allowance {
            ticket,
            read_at: read_at.unwrap_or(latest),
            exceeded_rate: read_at.is_none().then_some(connections_per_minute),
        })
    }

    /// Logs that an address is over the limit named `key`, unless such a warning has been logged lately.
    pub fn warn(&self, address: IpAddr, key: &str, now: Time) {
        let mut state = self.state.lock();
        if state.next_warning.is_none_or(|until| now >= until) {
            state.next_warning = Some(now + WARNING_INTERVAL);
            drop(state);
            tracing::warn!("turning away connections from {address}, which is over per_address.{key}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limiter(connections_per_minute: u64, unauthenticated_sockets: u64) -> AddressLimiter {
        let limiter = AddressLimiter::default();
        limiter.set_limits(AddressLimits {
            connections_per_minute,
            unauthenticated_sockets,
            ..Default::default()
        });
        limiter
    }

    #[test]
    fn an_address_over_its_rate_is_slowed_and_then_refused() {
        let limiter = limiter(60, 1000);
        let now = Time(1_000_000);
        let admit = |address: &str, now: Time| {
            let allowance = limiter.admit(address.parse().unwrap(), now).unwrap();
            (allowance.read_at.until(now).as_secs(), allowance.exceeded_rate.is_some())
        };
        assert!((0..60).all(|host| admit(&format!("2001:db8::{host}"), now) == (0, false)));
        assert_eq!([(); 3].map(|()| admit("2001:db8::1", now)), [(1, false), (2, false), (2, true)]);
        assert_eq!(admit("2001:db8:0:1::1", now), (0, false));
        assert_eq!(admit("2001:db8::1", now + Duration::from_secs(3)), (0, false));
    }

    #[test]
    fn state_for_past_addresses_does_not_pile_up() {
        let limiter = limiter(60, 1);
        for number in 0..100_000u32 {
            let address = IpAddr::from(number.to_be_bytes());
            let now = Time(u64::from(number) * 10);
            let _open = limiter.admit(address, now).unwrap();
            assert!(limiter.admit(address, now).is_none());
        }
        assert!(limiter.sockets.is_empty());
        assert!(limiter.state.lock().connections.key_count() <= 1024);
    }
}
