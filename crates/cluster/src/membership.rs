//! Which nodes there are, and which has each partition. **This is a stored format,** in JSON.
//!
//! It is one document, which each node replaces every second by compare-and-set. That renews the node's
//! lease on all its partitions, and shows that what it has read is current.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use weirmq_net::NodeId;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Roster {
    /// Oldest first.
    pub members: Vec<Member>,
    /// By partition.
    pub seats: Vec<Seat>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub id: NodeId,
    pub name: String,
    pub address: SocketAddr,
    pub version: String,
    /// No two processes that run at once have the same.
    pub lock: String,
    pub is_leaving: bool,
    pub renewals: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Seat {
    pub owner: Option<NodeId>,
    pub is_serving: bool,
    pub fault: Option<String>,
    pub connections: u64,
    pub log_bytes: u64,
    pub lag_bytes: u64,
}

/// What a partition is doing on this node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Stopping,
    Idle,
    Opening,
    Serving,
}

impl Roster {
    pub fn new(partitions: usize) -> Self {
        Self { members: Vec::new(), seats: vec![Seat::default(); partitions] }
    }

    pub fn member(&self, id: NodeId) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    /// Whether every node runs its share of the partitions.
    pub fn is_settled(&self) -> bool {
        self.seats.iter().all(|seat| seat.is_serving)
            && self.members.iter().all(|member| self.owned_by(member.id).len() == self.share_of(member.id))
    }

    /// Makes the changes that are up to this node, and gives the partitions that it is to run.
    ///
    /// A node takes only partitions that nobody has, and lets go only of those that it has stopped.
    pub fn revise(&mut self, me: &Member, lapsed: &[NodeId], stages: &[Stage]) -> Vec<usize> {
        self.members
            .retain(|other| other.id == me.id || !(lapsed.contains(&other.id) || other.lock == me.lock));
        for index in 0..self.seats.len() {
            if self.seats[index].owner.is_some_and(|owner| self.member(owner).is_none()) {
                self.seats[index] = Seat::default();
            }
        }
        match self.members.iter_mut().find(|member| member.id == me.id) {
            Some(own) => own.is_leaving = me.is_leaving,
            None => self.members.push(me.clone()),
        }
        let (share, mut own) = (self.share_of(me.id), self.owned_by(me.id));
        // It keeps those whose move would disturb the most.
        own.sort_by_key(|&index| std::cmp::Reverse((stages[index], self.seats[index].connections)));
        for index in own.split_off(share.min(own.len())) {
            match stages[index] {
                Stage::Idle => self.seats[index] = Seat::default(),
                _ => self.seats[index].is_serving = false,
            }
        }
        let free = (0..self.seats.len()).filter(|&index| self.seats[index].owner.is_none());
        own.extend(Vec::from_iter(free.take(share - own.len())));
        for &index in &own {
            (self.seats[index].owner, self.seats[index].is_serving) =
                (Some(me.id), stages[index] == Stage::Serving);
        }
        if me.is_leaving && self.owned_by(me.id).is_empty() {
            self.members.retain(|member| member.id != me.id);
        }
        own
    }

    fn owned_by(&self, id: NodeId) -> Vec<usize> {
        (0..self.seats.len()).filter(|&index| self.seats[index].owner == Some(id)).collect()
    }

    /// What does not divide evenly goes to the oldest.
    fn share_of(&self, id: NodeId) -> usize {
        let staying = Vec::from_iter(self.members.iter().filter(|member| !member.is_leaving));
        let rank = staying.iter().position(|member| member.id == id);
        rank.map_or(0, |rank| (self.seats.len() - rank.min(self.seats.len())).div_ceil(staying.len()))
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
            let (name, address) = (id.to_string(), ([127, 0, 0, 1], 1).into());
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
        fn act(&mut self, roster: &mut Roster, dead: &[NodeId], random: &mut fastrand::Rng) {
            let wanted = roster.revise(&self.me, dead, &self.stages);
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
            let (mut random, mut roster) = (fastrand::Rng::with_seed(seed), Roster::new(PARTITIONS));
            let (mut nodes, mut dead) = (vec![Node::new(0)], Vec::new());
            for turn in 1..1500 {
                let index = random.usize(..nodes.len());
                match random.u8(..if turn < 300 { 40 } else { 1 }) {
                    1 | 2 => nodes.push(Node::new(turn)),
                    3 if index > 0 => dead.push(nodes.remove(index).me.id),
                    4 if index > 0 => nodes[index].me.is_leaving = true,
                    _ => nodes[index].act(&mut roster, &dead, &mut random),
                }
                for (partition, seat) in roster.seats.iter().enumerate() {
                    let mut running = nodes.iter().filter(|node| node.stages[partition] != Stage::Idle);
                    assert!(running.all(|node| seat.owner == Some(node.me.id)), "seed {seed}");
                }
            }
            let counts = Vec::from_iter(roster.members.iter().map(|member| roster.owned_by(member.id).len()));
            assert!(roster.is_settled(), "seed {seed}");
            assert_eq!(counts.len(), nodes.iter().filter(|node| !node.me.is_leaving).count());
            assert!(counts.iter().max().unwrap() - counts.iter().min().unwrap() <= 1, "seed {seed}");
        }
    }

    #[test]
    fn a_restart_replaces_its_dead_predecessor_at_once() {
        let (mut roster, old, mut new) = (Roster::new(PARTITIONS), Node::new(1), Node::new(2));
        roster.revise(&old.me, &[], &old.stages);
        assert!(roster.clone().revise(&new.me, &[], &new.stages).is_empty());
        new.me.lock = old.me.lock;
        assert_eq!(roster.revise(&new.me, &[], &new.stages).len(), PARTITIONS);
    }
}
