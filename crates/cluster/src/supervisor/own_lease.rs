//! This node's lease, and renewing it.
//!
//! An election in NATS can outlast the lease. So when the lease runs out, the node only pauses its brokers, and keeps
//! their clients. It goes on with the next renewal, or ends its *term* when the lease has been revoked or it gives up.
//! It then rejoins under a new id.

use std::time::Duration;

use tokio::time::{sleep, timeout};
use weirmq_engine::Time;
use weirmq_net::NodeId;

use super::Supervisor;
use crate::error::Error;
use crate::streams::{LeaseRecord, Notice};

const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How long a lease holds, from when its renewal was sent.
pub(super) const LEASE_TIME: Duration = Duration::from_secs(8);
/// When the node gives up, from the same moment. A round of an election takes up to 9 s, and a split vote needs another.
const GIVE_UP_TIME: Duration = Duration::from_secs(25);

pub(super) struct OwnLease {
    /// The node's id in this term.
    id: NodeId,
    /// When the last renewal that NATS has confirmed was sent. `None` until the term has begun.
    renewed_at: Option<Time>,
    /// Since when no renewal has failed.
    steady_since: Option<Time>,
    /// When it last had a connection to a NATS server.
    connected_at: Time,
    /// Why the last renewal has failed.
    error: Option<Error>,
}

impl OwnLease {
    pub fn new(now: Time) -> Self {
        Self {
            id: NodeId(crate::random()),
            renewed_at: None,
            steady_since: None,
            connected_at: now,
            error: None,
        }
    }

    pub fn id(&self) -> NodeId {
        self.id
    }

    /// Until when it holds, or has held. `None` between two terms.
    pub fn until(&self) -> Option<Time> {
        Some(self.renewed_at? + LEASE_TIME)
    }

    pub fn holds(&self, now: Time) -> bool {
        self.until().is_some_and(|until| now < until)
    }

    /// Whether it has held for this long, with no renewal failing.
    pub fn has_been_steady_for(&self, time: Duration, now: Time) -> bool {
        self.holds(now) && self.steady_since.is_some_and(|since| now >= since + time)
    }

    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    /// Ends the term if waiting is of no use. Without a connection to NATS, the cause is not an election.
    pub fn give_up_if_due(&mut self, is_connected: bool, now: Time) {
        if is_connected {
            self.connected_at = now;
        }
        let is_cut_off = !self.holds(now) && now >= self.connected_at + LEASE_TIME;
        if self.renewed_at.is_some_and(|at| is_cut_off || now >= at + GIVE_UP_TIME) {
            self.end_term(now);
        }
    }

    fn end_term(&mut self, now: Time) {
        *self = Self { error: self.error.take(), ..Self::new(now) };
    }

    fn record_renewal(&mut self, sent_at: Time, now: Time) {
        if !self.holds(now) || self.steady_since.is_none() {
            self.steady_since = Some(now);
        }
        self.renewed_at = Some(sent_at);
        self.error = None;
    }

    fn record_failure(&mut self, error: Error) {
        self.steady_since = None;
        self.error = Some(error);
    }
}

impl Supervisor {
    /// It ends only if NATS has lost data.
    pub(super) async fn keep_lease(&self) -> Error {
        loop {
            // A first renewal fits wherever the stream ends, and would hide that it has gone back.
            match self.shared.cluster.identity.check(&self.shared.cluster.streams).await {
                Ok(()) => self.renew_for_one_term().await,
                Err(error @ Error::DataLost(_)) => return error,
                Err(error) => self.state.lock().lease.record_failure(error),
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn renew_for_one_term(&self) {
        let leases = &self.shared.cluster.streams.leases;
        let id = self.state.lock().lease.id();
        let mut sequence = 0;
        loop {
            let report = self.report();
            let sent_at = self.shared.now();
            let outcome = leases.replace(id, sequence, &LeaseRecord::Renewed(report.clone())).await;
            let found = match outcome {
                Err(Error::WriteConflict(_)) => leases.read(id).await.ok().flatten(),
                _ => None,
            };
            let now = self.shared.now();
            let is_renewed = outcome.is_ok();
            {
                let lease = &mut self.state.lock().lease;
                match (outcome, found) {
                    _ if lease.id() != id => return,
                    (Ok(stored), _) => {
                        sequence = stored;
                        lease.record_renewal(sent_at, now);
                    }
                    (_, Some((_, LeaseRecord::Revoked))) => {
                        lease.error =
                            Some(Error::Unusable("another node has taken over its partitions".into()));
                        lease.end_term(now);
                    }
                    // An earlier try was stored after all.
                    (_, Some((stored, LeaseRecord::Renewed(_)))) if stored > sequence => sequence = stored,
                    (Err(error), _) => lease.record_failure(error),
                }
                if lease.until().is_none() && sequence == 0 && lease.id() == id {
                    // The first renewal may yet be stored, so the next try needs another id.
                    lease.end_term(now);
                }
            }
            self.shared.changed.notify_one();
            if self.state.lock().lease.id() != id {
                return;
            }
            if is_renewed {
                leases.send_notice(&Notice { node: id, sequence, report }).await;
                let _ = timeout((sent_at + RENEWAL_INTERVAL).until(now), self.renew_now.notified()).await;
            } else {
                sleep(RETRY_PAUSE).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn renewed_at_zero() -> OwnLease {
        let mut lease = OwnLease::new(Time(0));
        lease.record_renewal(Time(0), Time(0));
        lease
    }

    #[test]
    fn a_term_outlasts_an_election_and_then_ends() {
        let mut lease = renewed_at_zero();
        let id = lease.id();
        lease.give_up_if_due(true, Time(24_999));
        assert!(!lease.holds(Time(8000)) && lease.until().is_some() && lease.id() == id);
        lease.give_up_if_due(true, Time(25_000));
        assert!(lease.until().is_none() && lease.id() != id);
    }

    #[test]
    fn a_node_that_reaches_no_server_gives_up_sooner() {
        let mut lease = renewed_at_zero();
        lease.give_up_if_due(true, Time(3000));
        lease.give_up_if_due(false, Time(10_999));
        assert!(lease.until().is_some());
        lease.give_up_if_due(false, Time(11_000));
        assert!(lease.until().is_none());
    }
}
