//! Watching the other nodes' leases, and revoking those that have run out.

use std::collections::HashMap;
use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use tokio::time::sleep;
use weirmq_engine::Time;
use weirmq_net::NodeId;

use super::Supervisor;
use super::own_lease::LEASE_TIME;
use crate::streams::{LeaseRecord, Notice, Report};

/// When a lease may be revoked, from when its last renewal was first seen. The extra second covers clocks that run at
/// different rates.
const TAKEOVER_TIME: Duration = LEASE_TIME.saturating_add(Duration::from_secs(1));
/// NATS must also have taken this node's own renewals for this long. After an election, the other node may need that
/// time to leave a frozen server and to repeat its renewal.
const STEADY_TIME: Duration = Duration::from_secs(5);
/// Without a notice for this long, the lease is read from the stream.
const READ_AFTER: Duration = Duration::from_secs(2);
const READ_INTERVAL: Duration = Duration::from_millis(500);
const SILENT_AFTER: Duration = Duration::from_secs(3);
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Of the other members.
#[derive(Default)]
pub(super) struct OtherLeases(HashMap<NodeId, SeenLease>);

struct SeenLease {
    /// Of its newest record, or 0 while none has been seen.
    sequence: u64,
    /// When that was first seen. It was sent earlier.
    since: Time,
    next_read: Time,
    report: Report,
    is_revoked: bool,
}

enum Action {
    Read,
    /// On the condition that the record with this sequence is still the newest.
    Revoke(u64),
}

impl OtherLeases {
    pub fn set_members(&mut self, members: &[NodeId], now: Time) {
        self.0.retain(|id, _| members.contains(id));
        for &id in members {
            let unseen = || SeenLease {
                sequence: 0,
                since: now,
                next_read: now,
                report: Report::default(),
                is_revoked: false,
            };
            self.0.entry(id).or_insert_with(unseen);
        }
    }

    pub fn revoked(&self) -> Vec<NodeId> {
        self.0.iter().filter(|(_, seen)| seen.is_revoked).map(|(&id, _)| id).collect()
    }

    pub fn is_silent(&self, id: NodeId, now: Time) -> bool {
        self.0.get(&id).is_some_and(|seen| seen.is_silent(now))
    }

    pub fn report_of(&self, id: NodeId) -> Option<&Report> {
        Some(&self.0.get(&id)?.report)
    }

    /// Whether a node that is renewing its lease finds that every NATS server syncs.
    pub fn has_node_without_sync_fault(&self, now: Time) -> bool {
        self.0.values().any(|seen| seen.sequence > 0 && !seen.is_silent(now) && !seen.report.has_sync_fault)
    }

    fn record(&mut self, id: NodeId, sequence: u64, record: LeaseRecord, now: Time) {
        let Some(seen) = self.0.get_mut(&id).filter(|seen| sequence > seen.sequence) else { return };
        seen.sequence = sequence;
        match record {
            LeaseRecord::Renewed(report) => {
                *seen = SeenLease {
                    sequence,
                    since: now,
                    next_read: now + READ_AFTER,
                    report,
                    is_revoked: false,
                };
            }
            LeaseRecord::Revoked => seen.is_revoked = true,
        }
    }

    fn due_actions(&mut self, may_revoke: bool, now: Time) -> Vec<(NodeId, Action)> {
        let mut actions = Vec::new();
        for (&id, seen) in self.0.iter_mut().filter(|(_, seen)| !seen.is_revoked) {
            if may_revoke && now >= seen.since + TAKEOVER_TIME {
                actions.push((id, Action::Revoke(seen.sequence)));
            } else if now >= seen.next_read {
                seen.next_read = now + READ_INTERVAL;
                actions.push((id, Action::Read));
            }
        }
        actions
    }
}

impl SeenLease {
    fn is_silent(&self, now: Time) -> bool {
        now >= self.since + SILENT_AFTER
    }
}

impl Supervisor {
    pub(super) async fn watch_other_leases(&self) -> Infallible {
        loop {
            let now = self.shared.now();
            let actions = {
                let state = &mut *self.state.lock();
                state.others.due_actions(state.lease.has_been_steady_for(STEADY_TIME, now), now)
            };
            join_all(actions.into_iter().map(|(id, action)| self.act_on_lease(id, action))).await;
            sleep(CHECK_INTERVAL).await;
        }
    }

    pub(super) async fn follow_notices(&self) -> Infallible {
        let mut notices = pin!(self.shared.cluster.streams.leases.notices().await);
        while let Some(Notice { node, sequence, report }) = notices.next().await {
            self.record_lease(node, sequence, LeaseRecord::Renewed(report));
        }
        // Reading the leases from the stream does the same, a little later.
        std::future::pending().await
    }

    async fn act_on_lease(&self, id: NodeId, action: Action) {
        let leases = &self.shared.cluster.streams.leases;
        if let Action::Revoke(previous) = action
            && let Ok(sequence) = leases.replace(id, previous, &LeaseRecord::Revoked).await
        {
            self.record_lease(id, sequence, LeaseRecord::Revoked);
        } else if let Ok(Some((sequence, record))) = leases.read(id).await {
            self.record_lease(id, sequence, record);
        }
    }

    fn record_lease(&self, id: NodeId, sequence: u64, record: LeaseRecord) {
        let mut state = self.state.lock();
        let changes_membership = match &record {
            LeaseRecord::Renewed(report) => {
                let logs = &self.shared.cluster.streams.logs;
                for (log, partition) in
                    report.partitions.iter().filter_map(|(&at, one)| Some((logs.get(at)?, one)))
                {
                    log.stream.record_sequence(partition.end);
                }
                report.membership > state.sequence
            }
            LeaseRecord::Revoked => true,
        };
        state.others.record(id, sequence, record, self.shared.now());
        if changes_membership {
            self.sync_now.notify_one();
        }
    }
}

#[test]
fn a_lease_is_revoked_only_after_its_last_renewal_has_run_out() {
    let node = NodeId(1);
    let revokes = |others: &mut OtherLeases, may_revoke, at| {
        matches!(others.due_actions(may_revoke, Time(at))[..], [(_, Action::Revoke(7))])
    };
    let mut others = OtherLeases::default();
    others.set_members(&[node], Time(0));
    others.record(node, 7, LeaseRecord::Renewed(Report::default()), Time(5000));
    // Seeing the same renewal again, or an earlier one, says nothing new.
    others.record(node, 7, LeaseRecord::Renewed(Report::default()), Time(6000));
    others.record(node, 6, LeaseRecord::Renewed(Report::default()), Time(6000));
    assert!(!revokes(&mut others, true, 13_999));
    assert!(!revokes(&mut others, false, 14_000));
    assert!(revokes(&mut others, true, 14_000));
    others.record(node, 8, LeaseRecord::Revoked, Time(14_000));
    assert_eq!(others.revoked(), [node]);
}
