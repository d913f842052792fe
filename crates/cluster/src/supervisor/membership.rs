//! Which nodes there are, and which has each partition. **This is a stored format,** in JSON.
//!
//! It is one document, which a node replaces by compare-and-set when it has something to change.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use weirmq_net::NodeId;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Membership {
    /// Oldest first.
    pub members: Vec<Member>,
    /// By partition.
    pub assignments: Vec<Assignment>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub id: NodeId,
    pub name: String,
    pub address: SocketAddr,
    pub version: String,
    /// Names the lock on its data directory. No two processes that run at once have the same, so a node that
    /// finds its own in another member knows that member to be dead.
    pub lock: String,
    pub is_leaving: bool,
    /// It cannot acknowledge anything while other nodes can, so it takes no partition.
    pub is_standby: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Assignment {
    pub owner: Option<NodeId>,
    pub is_serving: bool,
    /// Why the last try to run it has failed, until it is served.
    pub fault: Option<String>,
    /// The members that could not run it. It counts toward the share of the first, which is then given no other
    /// partition in its place.
    pub failed_on: Vec<NodeId>,
}

/// What a partition is doing on this node, in the order of how much a move would disturb it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Stopping,
    /// It has failed for so long that the nodes that failed before should try again.
    FailedForLong,
    /// It is not running, and should move to a node on which it has not failed.
    Failed,
    #[default]
    Idle,
    Opening,
    Serving,
}

/// A partition as this node finds it.
#[derive(Clone, Default)]
pub(crate) struct LocalState {
    pub stage: Stage,
    pub connections: u64,
    pub fault: Option<String>,
}

impl Membership {
    pub fn new(partitions: usize) -> Self {
        Self { members: Vec::new(), assignments: vec![Assignment::default(); partitions] }
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("this type always encodes")
    }

    pub fn decode(bytes: &[u8], partitions: usize) -> Option<Self> {
        serde_json::from_slice(bytes)
            .ok()
            .filter(|membership: &Self| membership.assignments.len() == partitions)
    }

    pub fn member(&self, id: NodeId) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    /// Whether every partition is served, and none is about to move.
    pub fn is_settled(&self) -> bool {
        self.assignments.iter().all(|assignment| assignment.is_serving)
            && self
                .members
                .iter()
                .all(|member| self.regular_of(member.id).len() <= self.allowance_of(member.id))
    }

    /// Whether a node other than `me` could take a partition, and has yet to fail at it.
    pub fn has_other_candidate(&self, index: usize, me: NodeId) -> bool {
        self.active().any(|id| id != me && !self.assignments[index].failed_on.contains(&id))
    }

    /// Makes the changes that are up to this node, and gives the partitions that it is to run.
    ///
    /// A node takes only partitions that nobody has, and lets go only of those that it has stopped.
    pub fn rebalance(&mut self, me: &Member, revoked: &[NodeId], local: &[LocalState]) -> Vec<usize> {
        self.update_members(me, revoked);
        for index in self.owned_by(me.id) {
            self.record_outcome(index, me, &local[index]);
        }
        let mut wanted = self.choose_regular(me.id, local);
        wanted.extend(self.choose_failed(me.id));
        for index in self.owned_by(me.id).into_iter().filter(|index| !wanted.contains(index)) {
            let assignment = &mut self.assignments[index];
            assignment.is_serving = false;
            if matches!(local[index].stage, Stage::Idle | Stage::Failed | Stage::FailedForLong) {
                assignment.owner = None;
            }
        }
        for &index in &wanted {
            self.assignments[index].owner = Some(me.id);
            self.assignments[index].is_serving = local[index].stage == Stage::Serving;
        }
        if me.is_leaving && self.owned_by(me.id).is_empty() {
            self.members.retain(|member| member.id != me.id);
        }
        wanted
    }

    fn update_members(&mut self, me: &Member, revoked: &[NodeId]) {
        self.members
            .retain(|other| other.id == me.id || !(revoked.contains(&other.id) || other.lock == me.lock));
        match self.members.iter_mut().find(|member| member.id == me.id) {
            Some(own) => *own = me.clone(),
            None => self.members.push(me.clone()),
        }
        let is_member = |id: &NodeId| self.members.iter().any(|member| member.id == *id);
        for assignment in &mut self.assignments {
            assignment.failed_on.retain(is_member);
            if assignment.owner.take_if(|owner| !is_member(owner)).is_some() {
                assignment.is_serving = false;
            }
        }
    }

    /// Records how an own partition has fared, and lets go of one that has failed if another node can try.
    fn record_outcome(&mut self, index: usize, me: &Member, local: &LocalState) {
        let assignment = &mut self.assignments[index];
        if let Some(fault) = &local.fault {
            assignment.fault = Some(format!("on {}: {fault}", me.name));
        }
        match local.stage {
            Stage::Serving => {
                assignment.fault = None;
                // It has failed everywhere, and now runs, so the cause was not in the nodes.
                if assignment.failed_on.contains(&me.id) {
                    assignment.failed_on.clear();
                }
                return;
            }
            Stage::FailedForLong => assignment.failed_on = vec![me.id],
            Stage::Failed if !assignment.failed_on.contains(&me.id) => assignment.failed_on.push(me.id),
            Stage::Failed => {}
            Stage::Stopping | Stage::Idle | Stage::Opening => return,
        }
        if self.has_other_candidate(index, me.id) {
            self.assignments[index].owner = None;
            self.assignments[index].is_serving = false;
        }
    }

    /// This node's share of the partitions that have failed nowhere.
    fn choose_regular(&self, me: NodeId, local: &[LocalState]) -> Vec<usize> {
        let mut chosen = self.regular_of(me);
        // It keeps those whose move would disturb the most.
        chosen.sort_by_key(|&index| std::cmp::Reverse((local[index].stage, local[index].connections)));
        chosen.extend(self.partitions_where(|one| one.owner.is_none() && one.failed_on.is_empty()));
        chosen.truncate(self.allowance_of(me));
        chosen
    }

    /// A partition that has failed somewhere stays where it runs. Without an owner, it goes to the node that has the
    /// fewest, among those on which it has not failed if there are any.
    fn choose_failed(&self, me: NodeId) -> Vec<usize> {
        if !self.active().any(|id| id == me) {
            return Vec::new();
        }
        let mut loads = Vec::from_iter(self.active().map(|id| (id, self.owned_by(id).len())));
        let mut chosen = self.partitions_where(|one| one.owner == Some(me) && !one.failed_on.is_empty());
        for index in self.partitions_where(|one| one.owner.is_none() && !one.failed_on.is_empty()) {
            let failed_on = &self.assignments[index].failed_on;
            let (taker, load) = loads
                .iter_mut()
                .min_by_key(|(id, load)| (failed_on.contains(id), *load))
                .expect("this node is active");
            *load += 1;
            if *taker == me {
                chosen.push(index);
            }
        }
        chosen
    }

    /// Neighbours are far apart in the result. So brokers that are made one after another go to different nodes.
    fn partitions_where(&self, predicate: impl Fn(&Assignment) -> bool) -> Vec<usize> {
        let mut found =
            Vec::from_iter((0..self.assignments.len()).filter(|&index| predicate(&self.assignments[index])));
        found.sort_by_key(|index| index.reverse_bits());
        found
    }

    fn owned_by(&self, id: NodeId) -> Vec<usize> {
        self.partitions_where(|one| one.owner == Some(id))
    }

    /// Its partitions that have failed nowhere.
    fn regular_of(&self, id: NodeId) -> Vec<usize> {
        self.partitions_where(|one| one.owner == Some(id) && one.failed_on.is_empty())
    }

    /// The members that take partitions, oldest first.
    fn active(&self) -> impl Iterator<Item = NodeId> {
        self.members.iter().filter(|member| !member.is_leaving && !member.is_standby).map(|member| member.id)
    }

    /// How many regular partitions a node should have. What does not divide evenly goes to the oldest nodes.
    fn allowance_of(&self, id: NodeId) -> usize {
        let Some(rank) = self.active().position(|active| active == id) else { return 0 };
        let share = self.assignments.len().saturating_sub(rank).div_ceil(self.active().count());
        share.saturating_sub(self.partitions_where(|one| one.failed_on.first() == Some(&id)).len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PARTITIONS: usize = 16;

    struct Node {
        me: Member,
        local: Vec<LocalState>,
        /// The partitions that fail here.
        cannot_run: Vec<usize>,
    }

    impl Node {
        fn new(id: u64) -> Self {
            let name = id.to_string();
            let address = ([127, 0, 0, 1], 1).into();
            let me = Member {
                id: NodeId(id),
                lock: name.clone(),
                name,
                address,
                version: String::new(),
                is_leaving: false,
                is_standby: false,
            };
            Self { me, local: vec![LocalState::default(); PARTITIONS], cannot_run: Vec::new() }
        }

        /// Partitions take a few turns to start and stop.
        fn act(&mut self, membership: &mut Membership, dead: &[NodeId], random: &mut fastrand::Rng) {
            let wanted = membership.rebalance(&self.me, dead, &self.local);
            for (index, LocalState { stage, .. }) in self.local.iter_mut().enumerate() {
                *stage = match (*stage, wanted.contains(&index), random.bool()) {
                    (Stage::Idle | Stage::Failed, true, _) => Stage::Opening,
                    (Stage::Failed, false, _) => Stage::Idle,
                    (Stage::Opening, true, _) if self.cannot_run.contains(&index) => Stage::Failed,
                    (Stage::Opening | Stage::Serving, false, _) => Stage::Stopping,
                    (Stage::Opening, _, true) => Stage::Serving,
                    (Stage::Stopping, _, true) => Stage::Idle,
                    (stage, ..) => stage,
                };
            }
        }
    }

    #[test]
    fn no_partition_runs_twice_and_all_end_up_spread_evenly() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut membership = Membership::new(PARTITIONS);
            let mut nodes = vec![Node::new(0)];
            let mut dead = Vec::new();
            for turn in 1..1500 {
                let index = random.usize(..nodes.len());
                match random.u8(..if turn < 300 { 40 } else { 1 }) {
                    1 | 2 => nodes.push(Node::new(turn)),
                    3 if index > 0 => dead.push(nodes.remove(index).me.id),
                    4 if index > 0 => nodes[index].me.is_leaving = true,
                    _ => nodes[index].act(&mut membership, &dead, &mut random),
                }
                for (partition, assignment) in membership.assignments.iter().enumerate() {
                    let mut running = nodes.iter().filter(|node| node.local[partition].stage != Stage::Idle);
                    assert!(running.all(|node| assignment.owner == Some(node.me.id)), "seed {seed}");
                }
            }
            let counts =
                Vec::from_iter(membership.members.iter().map(|member| membership.owned_by(member.id).len()));
            assert!(membership.is_settled(), "seed {seed}");
            assert_eq!(counts.len(), nodes.iter().filter(|node| !node.me.is_leaving).count());
            assert!(counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 1, "seed {seed}");
        }
    }

    #[test]
    fn a_partition_ends_up_on_a_node_that_can_run_it_and_stays_there() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut membership = Membership::new(PARTITIONS);
            let mut nodes = Vec::from_iter((0..random.u64(2..6)).map(Node::new));
            for partition in 0..PARTITIONS {
                let able = random.usize(..nodes.len());
                for (_, node) in
                    nodes.iter_mut().enumerate().filter(|&(index, _)| index != able && random.bool())
                {
                    node.cannot_run.push(partition);
                }
            }
            let mut run = |turns| {
                for _ in 0..turns {
                    let index = random.usize(..nodes.len());
                    nodes[index].act(&mut membership, &[], &mut random);
                }
                membership.clone()
            };
            let settled = run(1000);
            assert!(settled.is_settled(), "seed {seed}");
            assert_eq!(run(100), settled, "seed {seed}");
        }
    }

    #[test]
    fn a_restart_replaces_its_dead_predecessor_at_once() {
        let mut membership = Membership::new(PARTITIONS);
        let old = Node::new(1);
        let mut new = Node::new(2);
        membership.rebalance(&old.me, &[], &old.local);
        assert!(membership.clone().rebalance(&new.me, &[], &new.local).is_empty());
        new.me.lock = old.me.lock;
        assert_eq!(membership.rebalance(&new.me, &[], &new.local).len(), PARTITIONS);
    }
}
