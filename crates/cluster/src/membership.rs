//! Which nodes there are, and which has each partition. **This is a stored format,** in JSON.
//!
//! It is one document, which each node replaces every second by compare-and-set. That renews the node's
//! lease on all its partitions, and shows that what it has read is current.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use weirmq_net::NodeId;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Membership {
    /// Oldest first.
    pub members: Vec<Member>,
    /// By partition.
    #[serde(rename = "seats")]
    pub assignments: Vec<PartitionAssignment>,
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
    /// How often it has renewed its lease. The others watch it change.
    pub renewals: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct PartitionAssignment {
    pub owner: Option<NodeId>,
    pub is_serving: bool,
    pub fault: Option<String>,
    pub connections: u64,
    pub log_bytes: u64,
    pub lag_bytes: u64,
}

/// What a partition is doing on this node, in the order of how much a move would disturb it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Stopping,
    Idle,
    Opening,
    Serving,
}

impl Membership {
    pub fn new(partitions: usize) -> Self {
        Self { members: Vec::new(), assignments: vec![PartitionAssignment::default(); partitions] }
    }

    pub fn member(&self, id: NodeId) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    /// Whether every node runs its share of the partitions.
    pub fn is_settled(&self) -> bool {
        self.assignments.iter().all(|assignment| assignment.is_serving)
            && self.members.iter().all(|member| self.owned_by(member.id).len() == self.share_of(member.id))
    }

    /// Makes the changes that are up to this node, and gives the partitions that it is to run.
    ///
    /// A node takes only partitions that nobody has, and lets go only of those that it has stopped.
    pub fn rebalance(&mut self, me: &Member, lapsed: &[NodeId], stages: &[Stage]) -> Vec<usize> {
        self.members
            .retain(|other| other.id == me.id || !(lapsed.contains(&other.id) || other.lock == me.lock));
        for index in 0..self.assignments.len() {
            if self.assignments[index].owner.is_some_and(|owner| self.member(owner).is_none()) {
                self.assignments[index] = PartitionAssignment::default();
            }
        }
        match self.members.iter_mut().find(|member| member.id == me.id) {
            Some(own) => own.is_leaving = me.is_leaving,
            None => self.members.push(me.clone()),
        }
        let share = self.share_of(me.id);
        let mut own = self.owned_by(me.id);
        // It keeps those whose move would disturb the most.
        own.sort_by_key(|&index| std::cmp::Reverse((stages[index], self.assignments[index].connections)));
        for index in own.split_off(share.min(own.len())) {
            match stages[index] {
                Stage::Idle => self.assignments[index] = PartitionAssignment::default(),
                _ => self.assignments[index].is_serving = false,
            }
        }
        let free = (0..self.assignments.len()).filter(|&index| self.assignments[index].owner.is_none());
        own.extend(Vec::from_iter(free.take(share - own.len())));
        for &index in &own {
            self.assignments[index].owner = Some(me.id);
            self.assignments[index].is_serving = stages[index] == Stage::Serving;
        }
        if me.is_leaving && self.owned_by(me.id).is_empty() {
            self.members.retain(|member| member.id != me.id);
        }
        own
    }

    fn owned_by(&self, id: NodeId) -> Vec<usize> {
        (0..self.assignments.len()).filter(|&index| self.assignments[index].owner == Some(id)).collect()
    }

    /// How many partitions a node should have. What does not divide evenly goes to the oldest nodes.
    fn share_of(&self, id: NodeId) -> usize {
        let staying = Vec::from_iter(self.members.iter().filter(|member| !member.is_leaving));
        let rank = staying.iter().position(|member| member.id == id);
        rank.map_or(0, |rank| {
            (self.assignments.len() - rank.min(self.assignments.len())).div_ceil(staying.len())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PARTITIONS: usize = 16;

    struct Node {
        me: Member,
        stages: Vec<Stage>,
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
                renewals: 0,
            };
            Self { me, stages: vec![Stage::Idle; PARTITIONS] }
        }

        /// Partitions take a few turns to start and stop.
        fn act(&mut self, membership: &mut Membership, dead: &[NodeId], random: &mut fastrand::Rng) {
            let wanted = membership.rebalance(&self.me, dead, &self.stages);
            for (index, stage) in self.stages.iter_mut().enumerate() {
                *stage = match (*stage, wanted.contains(&index), random.bool()) {
                    (Stage::Idle, true, _) => Stage::Opening,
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
                    let mut running = nodes.iter().filter(|node| node.stages[partition] != Stage::Idle);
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
    fn a_restart_replaces_its_dead_predecessor_at_once() {
        let mut membership = Membership::new(PARTITIONS);
        let old = Node::new(1);
        let mut new = Node::new(2);
        membership.rebalance(&old.me, &[], &old.stages);
        assert!(membership.clone().rebalance(&new.me, &[], &new.stages).is_empty());
        new.me.lock = old.me.lock;
        assert_eq!(membership.rebalance(&new.me, &[], &new.stages).len(), PARTITIONS);
    }
}
