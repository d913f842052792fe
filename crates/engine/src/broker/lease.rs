//! The right to run a partition's brokers. A single server has it for ever, and a cluster's node for a time.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::types::Time;

/// Once it has lapsed it never holds again: another node may have run the brokers meanwhile.
pub struct Lease {
    until: AtomicU64,
    is_closing: AtomicBool,
}

impl Lease {
    pub(crate) fn new(until: Time) -> Self {
        Self { until: AtomicU64::new(until.0), is_closing: AtomicBool::new(false) }
    }

    #[inline]
    pub fn holds(&self, now: Time) -> bool {
        let until = self.until.load(Ordering::SeqCst);
        now.0 < until || self.lapse(until, now)
    }

    /// Makes a lapse final, unless a renewal has come first. Returns `true` if the lease holds after all.
    #[cold]
    fn lapse(&self, seen: u64, now: Time) -> bool {
        self.until.compare_exchange(seen, 0, Ordering::SeqCst, Ordering::SeqCst).is_err() && self.holds(now)
    }

    /// Whether the brokers take new clients and requests.
    pub fn is_open(&self, now: Time) -> bool {
        self.holds(now) && !self.is_closing.load(Ordering::SeqCst)
    }

    pub fn renew(&self, now: Time, until: Time) {
        let renewed = |old| Some(if now.0 < old { until.0 } else { 0 });
        let _ = self.until.fetch_update(Ordering::SeqCst, Ordering::SeqCst, renewed);
    }

    /// The brokers finish what they have begun, and take nothing new.
    pub fn close(&self) {
        self.is_closing.store(true, Ordering::SeqCst);
    }

    pub fn has_ended(&self) -> bool {
        self.until.load(Ordering::SeqCst) == 0
    }

    pub fn end(&self) {
        self.until.store(0, Ordering::SeqCst);
    }
}

#[test]
fn a_late_renewal_does_not_revive_a_lease() {
    let lease = Lease::new(Time(10));
    lease.renew(Time(9), Time(20));
    assert!(lease.holds(Time(19)));
    lease.renew(Time(20), Time(30));
    assert!(!lease.holds(Time(19)));

    let lease = Lease::new(Time(10));
    assert!(!lease.holds(Time(10)));
    lease.renew(Time(9), Time(20));
    assert!(!lease.holds(Time(11)));
}
