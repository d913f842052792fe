//! Finds the filters that match a topic name.

use std::hash::{BuildHasher, Hasher};
use std::ops::Range;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use weirmq_codec::topic;

use super::Arena;
use crate::types::{Progress, WorkBudget, block_bytes};

/// The root is nobody's child, so its index can stand for "no child".
const ROOT: u32 = 0;
/// The edges are spread over this many tables, so that growing one of them is a short step.
const EDGE_TABLES: usize = 32;
/// Looking at a node takes this many units of work, and as many again for each 32 bytes of the level.
const NODE_WORK: usize = 2;
const LEVEL_BYTES_PER_NODE: usize = 32;
/// The work budget is checked once for this many nodes, so that their cache misses can overlap.
const NODES_PER_GROUP: usize = 8;

/// Values stored under topic filters.
///
/// Nodes live in one arena and are linked by index, so neither matching nor dropping recurses.
pub(crate) struct Trie<T> {
    nodes: Arena<Node<T>>,
    /// For each node, how many of its children are not wildcards. A search has no use for it.
    literal_children: Vec<u32>,
    /// Every edge with a literal level, by the hash of its parent and level.
    edges: Box<[HashTable<u32>; EDGE_TABLES]>,
    /// For each handle, where its value is. This keeps removal constant in a crowded node.
    places: Arena<Place>,
    len: usize,
    /// What the edge tables, the lists of values and the long levels take.
    heap_bytes: usize,
    hasher: RandomState,
}

/// It fills one cache line.
#[repr(align(64))]
struct Node<T> {
    parent: u32,
    /// Its `+` child and its `#` child, or [`ROOT`].
    plus: u32,
    hash: u32,
    /// A Bloom filter of its literal children, made of their [`hint`]s and cleared when it has none. Most
    /// look-ups that would fail stop here, without a cache miss in the edge tables.
    hints: u32,
    level: Level,
    values: Vec<(TrieHandle, T)>,
}

#[derive(Clone, Copy)]
struct Place {
    node: u32,
    index: u32,
}

/// Identifies a value in a [`Trie`] until it is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TrieHandle(u32);

/// The state of a breadth-first search, level by level. It is kept, so that the next search can start from
/// the last level that the two topic names share.
#[derive(Default)]
pub(crate) struct SearchState {
    name: Vec<u8>,
    steps: Vec<Step>,
    /// The nodes that match the name's first level, then those that match its first two, and so on.
    reached: Vec<u32>,
    /// The nodes of the filters that match: those with `#` level by level, and last those that end with the name.
    matches: Vec<u32>,
    /// Where the search stands, and the next node of that step's frontier to look at.
    step: Step,
    at: usize,
    /// How many of the matches have been given out.
    given: usize,
}

/// Where a search stands after a level.
#[derive(Clone, Copy, Default)]
struct Step {
    /// Where the next level begins in the name.
    next: usize,
    /// The part of [`SearchState::reached`] that matches all levels so far.
    frontier: (usize, usize),
    /// The length of [`SearchState::matches`].
    matches: usize,
}

impl SearchState {
    /// The name that was searched for last.
    #[inline]
    pub fn name(&self) -> &[u8] {
        &self.name
    }

    /// Must be called when the trie has changed.
    pub fn forget(&mut self) {
        self.steps.clear();
    }

    /// Begins a search for `name`, from the last level that it shares with the previous name.
    #[inline]
    pub fn begin(&mut self, name: &[u8]) {
        // Whole words first, which is faster.
        let words = self.name.as_chunks::<8>().0.iter().zip(name.as_chunks::<8>().0);
        let whole = 8 * words.take_while(|(old, new)| old == new).count();
        let shared =
            whole + self.name[whole..].iter().zip(&name[whole..]).take_while(|(old, new)| old == new).count();
        while self.steps.pop_if(|step| step.next > shared).is_some() {}
        self.step = self.steps.last().copied().unwrap_or(Step { next: 0, frontier: (0, 1), matches: 0 });
        self.at = self.step.frontier.0;
        self.given = 0;
        self.reached.resize(self.step.frontier.1, ROOT);
        self.matches.truncate(self.step.matches);
        self.name.clear();
        self.name.extend_from_slice(name);
    }

    /// Whether [`Trie::next_match`] has more to give.
    #[inline]
    pub fn has_matches(&self) -> bool {
        self.given < self.matches.len()
    }

    pub fn memory(&self) -> usize {
        self.name.capacity()
            + self.steps.capacity() * size_of::<Step>()
            + (self.reached.capacity() + self.matches.capacity()) * size_of::<u32>()
    }
}

impl<T> Default for Trie<T> {
    fn default() -> Self {
        let mut nodes = Arena::default();
        nodes.insert(Node::new(ROOT, b""));
        Self {
            nodes,
            literal_children: vec![0],
            edges: Box::default(),
            places: Arena::default(),
            len: 0,
            heap_bytes: 0,
            hasher: RandomState::default(),
        }
    }
}

impl<T> Trie<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    /// With the places that removed filters have left vacant. An empty trie has none.
    pub fn memory(&self) -> usize {
        if self.len == 0 {
            return 0;
        }
        self.nodes.memory() + self.places.memory() + size_of_val(&self.literal_children[..]) + self.heap_bytes
    }

    /// Adds a value under a valid filter pattern.
    pub fn insert(&mut self, pattern: &str, value: T) -> TrieHandle {
        let node = topic::levels(pattern.as_bytes()).fold(ROOT, |node, level| self.child_or_new(node, level));
        let values = &mut self.nodes[node].values;
        let handle = TrieHandle(self.places.insert(Place { node, index: values.len() as u32 }));
        self.heap_bytes -= values_memory(values);
        if values.is_empty() {
            values.reserve_exact(1);
        }
        values.push((handle, value));
        self.heap_bytes += values_memory(values);
        self.len += 1;
        handle
    }

    pub fn remove(&mut self, handle: TrieHandle) -> T {
        let Place { node, index } = self.places.remove(handle.0, Place { node: ROOT, index: 0 });
        let values = &mut self.nodes[node].values;
        let (_, value) = values.swap_remove(index as usize);
        if let Some((moved, _)) = values.get(index as usize) {
            self.places[moved.0].index = index;
        }
        if values.len() * 4 < values.capacity() {
            self.heap_bytes -= values_memory(values);
            values.shrink_to(values.len() * 2);
            self.heap_bytes += values_memory(values);
        }
        self.prune(node);
        self.len -= 1;
        if self.len == 0 {
            debug_assert!(self.node(ROOT).is_bare() && self.edges.iter().all(HashTable::is_empty));
            *self = Self::default();
        }
        value
    }

    pub fn get_mut(&mut self, handle: TrieHandle) -> &mut T {
        let Place { node, index } = self.places[handle.0];
        &mut self.nodes[node].values[index as usize].1
    }

    /// Finds the filters that match the search's name, for as long as the budget lasts.
    /// The trie must not have changed since the search's first step.
    #[inline]
    pub fn search(&self, state: &mut SearchState, budget: &mut WorkBudget) -> Progress {
        Progress::done_if(
            self.descend(state, budget).is_done() && self.add_last_matches(state, budget).is_done(),
        )
    }

    /// After [`Self::search`]: the values of the next filter that matches.
    #[inline]
    pub fn next_match(&self, state: &mut SearchState) -> &[(TrieHandle, T)] {
        state.given += 1;
        &self.node(state.matches[state.given - 1]).values
    }

    /// Follows the name down the trie, level by level.
    #[inline]
    fn descend(&self, state: &mut SearchState, budget: &mut WorkBudget) -> Progress {
        let SearchState { name, steps, reached, matches, step, at, .. } = state;
        let Some(rest) = name.get(step.next..) else { return Progress::Done };
        for level in topic::levels(rest) {
            let end = step.frontier.1;
            if step.frontier.0 == end {
                break;
            }
            let level_hash = hash_level(&self.hasher, level);
            let wildcards_apply = step.next > 0 || !topic::starts_with_dollar(name);
            let node_work = NODE_WORK * (1 + level.len() / LEVEL_BYTES_PER_NODE);
            while *at < end {
                let Some(group) = next_group(at, end, node_work, budget) else { return Progress::Unfinished };
                for position in group {
                    let index = reached[position];
                    let node = self.node(index);
                    if node.hints & hint(level_hash) != 0
                        && let Some(child) = self.literal_child(index, level, level_hash)
                    {
                        reached.push(child);
                    }
                    if wildcards_apply && node.hash != ROOT {
                        matches.push(node.hash);
                    }
                    if wildcards_apply && node.plus != ROOT {
                        reached.push(node.plus);
                    }
                }
            }
            let finished = Step {
                next: step.next + level.len() + 1,
                frontier: (end, reached.len()),
                matches: matches.len(),
            };
            steps.push(finished);
            *step = finished;
        }
        Progress::Done
    }

    /// A node that the whole name has reached matches, and so does its `#` child.
    #[inline]
    fn add_last_matches(&self, state: &mut SearchState, budget: &mut WorkBudget) -> Progress {
        let SearchState { reached, matches, at, .. } = state;
        while *at < reached.len() {
            let Some(group) = next_group(at, reached.len(), NODE_WORK, budget) else {
                return Progress::Unfinished;
            };
            for &index in &reached[group] {
                let node = self.node(index);
                if !node.values.is_empty() {
                    matches.push(index);
                }
                if node.hash != ROOT {
                    matches.push(node.hash);
                }
            }
        }
        Progress::Done
    }

    #[inline]
    fn node(&self, index: u32) -> &Node<T> {
        &self.nodes[index]
    }

    #[inline(always)]
    fn literal_child(&self, parent: u32, level: &[u8], level_hash: u64) -> Option<u32> {
        let is_it = |&child: &u32| {
            let child = self.node(child);
            child.parent == parent && child.level.as_bytes().iter().eq(level)
        };
        let hash = hash_edge(parent, level_hash);
        self.edges[edge_table(hash)].find(hash, is_it).copied()
    }

    fn child_or_new(&mut self, parent: u32, level: &[u8]) -> u32 {
        let level_hash = hash_level(&self.hasher, level);
        let existing = match level {
            b"+" => self.node(parent).plus,
            b"#" => self.node(parent).hash,
            _ => self.literal_child(parent, level, level_hash).unwrap_or(ROOT),
        };
        if existing != ROOT {
            return existing;
        }
        let child = self.nodes.insert(Node::new(parent, level));
        self.heap_bytes += self.node(child).level.memory();
        if child as usize == self.literal_children.len() {
            self.literal_children.push(0);
        }
        match level {
            b"+" => self.nodes[parent].plus = child,
            b"#" => self.nodes[parent].hash = child,
            _ => {
                self.literal_children[parent as usize] += 1;
                self.nodes[parent].hints |= hint(level_hash);
                let rehash = |&node: &u32| self.nodes[node].edge_hash(&self.hasher);
                let hash = hash_edge(parent, level_hash);
                let edges = &mut self.edges[edge_table(hash)];
                self.heap_bytes -= edges.allocation_size();
                edges.insert_unique(hash, child, rehash);
                self.heap_bytes += edges.allocation_size();
            }
        }
        child
    }

    /// Removes `at` and its ancestors, for as long as they lead to no value.
    fn prune(&mut self, mut at: u32) {
        while at != ROOT && self.node(at).is_bare() {
            let node = self.nodes.remove(at, Node::new(ROOT, b""));
            self.heap_bytes -= node.level.memory() + values_memory(&node.values);
            let parent = &mut self.nodes[node.parent];
            match node.level.as_bytes() {
                b"+" => parent.plus = ROOT,
                b"#" => parent.hash = ROOT,
                _ => {
                    let left = &mut self.literal_children[node.parent as usize];
                    *left -= 1;
                    if *left == 0 {
                        parent.hints = 0;
                    }
                    let hash = node.edge_hash(&self.hasher);
                    let edge = self.edges[edge_table(hash)].find_entry(hash, |&child| child == at);
                    edge.expect("every literal node has an edge").remove();
                }
            }
            at = node.parent;
        }
    }
}

impl<T> Node<T> {
    fn new(parent: u32, level: &[u8]) -> Self {
        Self { parent, plus: ROOT, hash: ROOT, hints: 0, level: level.into(), values: Vec::new() }
    }

    fn is_bare(&self) -> bool {
        self.values.is_empty() && self.plus == ROOT && self.hash == ROOT && self.hints == 0
    }

    fn edge_hash(&self, hasher: &RandomState) -> u64 {
        hash_edge(self.parent, hash_level(hasher, self.level.as_bytes()))
    }
}

/// Pays for the next positions before `end`, and moves `at` past them. `None` if the budget has run out.
#[inline]
fn next_group(at: &mut usize, end: usize, node_work: usize, budget: &mut WorkBudget) -> Option<Range<usize>> {
    if budget.is_exhausted() {
        return None;
    }
    let group = *at..end.min(*at + NODES_PER_GROUP);
    budget.consume_units((node_work * group.len()) as isize);
    *at = group.end;
    Some(group)
}

#[inline]
fn hash_level(hasher: &RandomState, level: &[u8]) -> u64 {
    let mut hasher = hasher.build_hasher();
    hasher.write(level);
    hasher.finish()
}

/// One bit of 32 that stands for a level.
#[inline]
fn hint(level_hash: u64) -> u32 {
    1 << (level_hash >> 59)
}

/// A level is hashed once, however many nodes it is looked up under.
#[inline]
fn hash_edge(parent: u32, level_hash: u64) -> u64 {
    level_hash ^ u64::from(parent).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

/// From bits that a table uses neither for its buckets nor for its tags.
#[inline]
fn edge_table(hash: u64) -> usize {
    (hash >> 48) as usize % EDGE_TABLES
}

fn values_memory<T>(values: &Vec<T>) -> usize {
    block_bytes(values.capacity() * size_of::<T>())
}

/// The text of one level. Short ones sit in the node, which saves a cache miss on each comparison.
enum Level {
    Short(u8, [u8; Self::SHORT]),
    Long(Box<[u8]>),
}

impl Level {
    const SHORT: usize = 22;

    #[inline]
    fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Short(length, bytes) => &bytes[..usize::from(*length)],
            Self::Long(bytes) => bytes,
        }
    }

    fn memory(&self) -> usize {
        if let Self::Long(bytes) = self { block_bytes(bytes.len()) } else { 0 }
    }
}

impl From<&[u8]> for Level {
    fn from(level: &[u8]) -> Self {
        let mut bytes = [0; Self::SHORT];
        let Some(used) = bytes.get_mut(..level.len()) else { return Self::Long(level.into()) };
        used.copy_from_slice(level);
        Self::Short(level.len() as u8, bytes)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::types::testing::{FILTER, NAME, config, naive_match};

    fn search(trie: &Trie<usize>, state: &mut SearchState, name: &str) -> Vec<usize> {
        let mut found = Vec::new();
        state.begin(name.as_bytes());
        // With so small a budget, it stops after every group of nodes.
        while !trie.search(state, &mut WorkBudget::new(1)).is_done() {}
        while state.has_matches() {
            found.extend(trie.next_match(state).iter().map(|pair| pair.1));
        }
        found.sort();
        found
    }

    proptest! {
        #![proptest_config(config())]

        /// 5.0 [MQTT-3.3.2-3] [MQTT-4.7.2-1]
        /// 3.1.1 [MQTT-3.3.2-3] [MQTT-4.7.2-1]
        #[test]
        fn agrees_with_a_naive_matcher(
            filters in prop::collection::vec((FILTER, any::<bool>()), 0..40),
            names in prop::collection::vec(NAME, 20),
        ) {
            let mut trie = Trie::default();
            let handles: Vec<_> = filters.iter().enumerate().map(|(n, (filter, _))| trie.insert(filter, n)).collect();
            let (kept, removed): (Vec<_>, Vec<_>) = (0..filters.len()).partition(|&n| filters[n].1);
            for n in removed {
                assert_eq!(trie.remove(handles[n]), n);
            }
            let mut state = SearchState::default();
            for name in &names {
                let expected: Vec<_> = kept.iter().copied().filter(|&n| naive_match(&filters[n].0, name)).collect();
                assert_eq!(search(&trie, &mut state, name), expected, "{name}");
                for (filter, _) in &filters {
                    let matches = topic::Filter::parse(filter).unwrap().matches(name.as_bytes());
                    assert_eq!(matches, naive_match(filter, name), "{filter} on {name}");
                }
            }
            for n in kept {
                assert_eq!(trie.remove(handles[n]), n);
            }
            assert_eq!((trie.heap_bytes, trie.literal_children.len(), trie.len()), (0, 1, 0));
        }
    }

    #[test]
    fn depth_costs_no_stack() {
        let deep = "/".repeat(60_000);
        let work = move || {
            let mut trie = Trie::default();
            trie.insert(&deep, 7);
            assert_eq!(search(&trie, &mut SearchState::default(), &deep), [7]);
        };
        std::thread::Builder::new().stack_size(64 << 10).spawn(work).unwrap().join().unwrap();
    }
}
