//! Limits on what one address may do before it has logged in.

use std::hash::Hash;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::Mutex;
use weirmq_engine::{Rate, Schedule, Time, address_key};

/// A connection over its address's rate waits for its turn up to this long, and past that is refused.
const MOST_DELAY: Duration = Duration::from_secs(2);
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

/// A rate, by default in a minute, for each of any number of keys. It forgets those that are as good as new.
pub struct KeyedRates<K> {
    schedules: HashMap<K, Schedule>,
    sweep_at: usize,
    period: Duration,
}

impl<K> Default for KeyedRates<K> {
    fn default() -> Self {
        Self::over(Duration::from_secs(60))
    }
}

impl<K> KeyedRates<K> {
    pub fn over(period: Duration) -> Self {
        Self { schedules: HashMap::default(), sweep_at: 0, period }
    }
}

impl<K: Hash + Eq> KeyedRates<K> {
    pub fn get(&self, key: &K) -> Schedule {
        self.schedules.get(key).copied().unwrap_or_default()
    }

    /// Takes this key's next turn if that comes by `latest`, and says when it is.
    pub fn book(&mut self, key: K, count: u64, now: Time, latest: Time) -> Option<Time> {
        let rate = Rate::new(count, self.period);
        if self.get(&key).next_turn(rate, now) > latest {
            return None;
        }
        if self.schedules.len() >= self.sweep_at {
            self.schedules.retain(|_, schedule| !schedule.is_clear(now));
            self.sweep_at = (2 * self.schedules.len()).max(1024);
            self.schedules.shrink_to(self.sweep_at);
        }
        Some(self.schedules.entry(key).or_default().book(rate, now))
    }

    /// Whether this key has used up its turns for now.
    pub fn is_spent(&self, key: &K, count: u64, now: Time) -> bool {
        self.get(key).next_turn(Rate::new(count, self.period), now) > now
    }

    /// Gives back a turn that this key has taken.
    pub fn refund(&mut self, key: &K, count: u64) {
        self.schedules
            .get_mut(key)
            .into_iter()
            .for_each(|schedule| schedule.refund(Rate::new(count, self.period)));
    }
}

/// Counts what each address has open.
#[derive(Clone, Default)]
pub struct OpenSockets(Arc<Mutex<HashMap<IpAddr, u64>>>);

/// Counts as one open socket until it is dropped.
pub struct SocketTicket {
    sockets: OpenSockets,
    key: IpAddr,
}

impl OpenSockets {
    pub fn take(&self, address: IpAddr, limit: u64) -> Option<SocketTicket> {
        let (key, mut counts) = (address_key(address), self.0.lock());
        (counts.get(&key).copied().unwrap_or(0) < limit).then(|| {
            *counts.entry(key).or_default() += 1;
            SocketTicket { sockets: self.clone(), key }
        })
    }
}

impl Drop for SocketTicket {
    fn drop(&mut self) {
        self.sockets
            .0
            .lock()
            .entry(self.key)
            .and_replace_entry_with(|_, count| (count > 1).then(|| count - 1));
    }
}

/// Every listener and worker shares one.
#[derive(Default)]
pub struct AddressLimiter {
    sockets: OpenSockets,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    limits: AddressLimits,
    connections: KeyedRates<IpAddr>,
    quiet_until: Option<Time>,
}

/// On what terms a new socket may say who it is.
pub(crate) struct Entry {
    pub ticket: SocketTicket,
    /// It is not read from before this.
    pub turn: Time,
    /// It is read only so that it can be told that it is over this rate.
    pub over_rate: Option<u64>,
}

impl AddressLimiter {
    pub fn limits(&self) -> AddressLimits {
        self.state.lock().limits
    }

    pub fn set_limits(&self, limits: AddressLimits) {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.limits, limits) != limits {
            state.connections = KeyedRates::default();
        }
    }

    /// `None` if the socket is to be closed at once.
    pub(crate) fn enter(&self, address: IpAddr, now: Time) -> Option<Entry> {
        let AddressLimits { connections_per_minute, unauthenticated_sockets, .. } = self.limits();
        let Some(ticket) = self.sockets.take(address, unauthenticated_sockets) else {
            self.warn(address, "unauthenticated_sockets", now);
            return None;
        };
        let latest = now + MOST_DELAY;
        let turn =
            self.state.lock().connections.book(address_key(address), connections_per_minute, now, latest);
        if turn.is_none() {
            self.warn(address, "connections_per_minute", now);
        }
        Some(Entry {
            ticket,
            turn: turn.unwrap_or(latest),
            over_rate: turn.is_none().then_some(connections_per_minute),
        })
    }

    /// Logs that an address is being turned away, unless one has been lately.
    pub fn warn(&self, address: IpAddr, key: &str, now: Time) {
        let mut state = self.state.lock();
        if state.quiet_until.is_none_or(|until| now >= until) {
            state.quiet_until = Some(now + WARNING_INTERVAL);
            drop(state);
            tracing::warn!("turning away connections from {address}, which is over per_address.{key}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guard(connections_per_minute: u64, unauthenticated_sockets: u64) -> AddressLimiter {
        let guard = AddressLimiter::default();
        guard.set_limits(AddressLimits {
            connections_per_minute,
            unauthenticated_sockets,
            ..Default::default()
        });
        guard
    }

    #[test]
    fn an_address_over_its_rate_is_slowed_and_then_refused() {
        let (guard, now) = (guard(60, 1000), Time(1_000_000));
        let enter = |address: &str, now: Time| {
            let entry = guard.enter(address.parse().unwrap(), now).unwrap();
            (entry.turn.until(now).as_secs(), entry.over_rate.is_some())
        };
        assert!((0..60).all(|host| enter(&format!("2001:db8::{host}"), now) == (0, false)));
        assert_eq!([(); 3].map(|()| enter("2001:db8::1", now)), [(1, false), (2, false), (2, true)]);
        assert_eq!(enter("2001:db8:0:1::1", now), (0, false));
        assert_eq!(enter("2001:db8::1", now + Duration::from_secs(3)), (0, false));
    }

    #[test]
    fn what_is_known_of_addresses_does_not_pile_up() {
        let guard = guard(60, 1);
        for number in 0..100_000u32 {
            let (address, now) = (IpAddr::from(number.to_be_bytes()), Time(u64::from(number) * 10));
            let _open = guard.enter(address, now).unwrap();
            assert!(guard.enter(address, now).is_none());
        }
        assert!(guard.sockets.0.lock().is_empty());
        assert!(guard.state.lock().connections.schedules.len() <= 1024);
    }
}
