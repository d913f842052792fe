//! The right to run a partition's brokers. A single server has it for ever, and a cluster's node for a time.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::types::Time;

const ENDED: u64 = 0;

/// When its time runs out the brokers are paused. They go on if it is renewed, which proves that no other node has
/// taken them over. Once it has [ended](Self::end) it never holds again.
pub struct Lease {
    until: AtomicU64,
    is_closing: AtomicBool,
}

impl Lease {
    pub(crate) fn new(until: Time) -> Self {
        Self { until: AtomicU64::new(until.0), is_closing: AtomicBool::new(false) }
    }

    /// Whether the brokers may run.
    #[inline]
    pub fn holds(&self, now: Time) -> bool {
        now.0 < self.until.load(Ordering::SeqCst)
    }

    /// Whether the brokers take new clients and requests. While they are paused, those wait.
    pub fn is_open(&self) -> bool {
        !self.has_ended() && !self.is_closing.load(Ordering::SeqCst)
    }

    pub fn renew(&self, until: Time) {
        let renewed = |old| (old != ENDED).then_some(until.0);
        let _ = self.until.fetch_update(Ordering::SeqCst, Ordering::SeqCst, renewed);
    }

    /// The brokers finish what they have begun, and take nothing new.
    pub fn close(&self) {
        self.is_closing.store(true, Ordering::SeqCst);
    }

    pub fn has_ended(&self) -> bool {
        self.until.load(Ordering::SeqCst) == ENDED
    }

    pub fn end(&self) {
        self.until.store(ENDED, Ordering::SeqCst);
    }
}

#[test]
fn a_late_renewal_resumes_a_lease_unless_it_has_ended() {
    let lease = Lease::new(Time(10));
    assert!(lease.holds(Time(9)) && !lease.holds(Time(10)) && lease.is_open());
    lease.renew(Time(30));
    assert!(lease.holds(Time(29)));
    lease.end();
    lease.renew(Time(40));
    assert!(!lease.holds(Time(29)) && !lease.is_open());
}
