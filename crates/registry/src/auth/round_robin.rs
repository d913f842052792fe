//! A queue in which keys take turns.

use std::collections::VecDeque;
use std::hash::Hash;

use hashbrown::HashMap;

/// A queue for each key. They are served in turn, one item each.
pub(super) struct RoundRobin<K, Q> {
    queues: HashMap<K, Q>,
    order: VecDeque<K>,
}

impl<K, Q> Default for RoundRobin<K, Q> {
    fn default() -> Self {
        Self { queues: HashMap::new(), order: VecDeque::new() }
    }
}

impl<K: Copy + Eq + Hash, Q: Default> RoundRobin<K, Q> {
    /// The caller must leave an item in it.
    pub fn queue(&mut self, key: K) -> &mut Q {
        self.queues.entry(key).or_insert_with(|| {
            self.order.push_back(key);
            Q::default()
        })
    }

    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    /// `take` gets the queue whose turn it is. It returns an item, and whether the queue is now empty.
    pub fn pop<T>(&mut self, take: impl FnOnce(&mut Q) -> Option<(T, bool)>) -> Option<T> {
        let key = self.order.pop_front()?;
        let (item, is_empty) = take(self.queues.get_mut(&key)?)?;
        if is_empty {
            self.queues.remove(&key);
        } else {
            self.order.push_back(key);
        }
        Some(item)
    }
}
