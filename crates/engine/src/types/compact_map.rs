//! A map that takes little memory while it is small, as nearly all of a session's are.

use std::borrow::Borrow;
use std::hash::Hash;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::{block_bytes, table_bytes};

/// Up to this many entries are searched one by one.
const MAX_LISTED: usize = 8;

/// Entries have indexes. A removal moves the last one into the gap, and no other index changes.
pub struct CompactMap<K, V>(Entries<K, V>);

enum Entries<K, V> {
    /// It has no spare capacity.
    Listed(Vec<(K, V)>),
    Hashed(Box<IndexMap<K, V, RandomState>>),
}

impl<K, V> Default for CompactMap<K, V> {
    fn default() -> Self {
        Self(Entries::Listed(Vec::new()))
    }
}

impl<K: Hash + Eq, V> CompactMap<K, V> {
    #[inline]
    pub fn len(&self) -> usize {
        match &self.0 {
            Entries::Listed(list) => list.len(),
            Entries::Hashed(map) => map.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Without what its keys and values point to.
    #[inline]
    pub fn memory(&self) -> usize {
        match &self.0 {
            Entries::Listed(list) => block_bytes(size_of_val(&list[..])),
            Entries::Hashed(map) => {
                size_of_val(&**map)
                    + map.capacity() * size_of::<(u64, K, V)>()
                    + table_bytes::<usize>(map.capacity())
            }
        }
    }

    pub fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        Some(self.get_index(self.index_of(key)?)?.1)
    }

    pub fn get_mut<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        Some(self.get_index_mut(self.index_of(key)?)?.1)
    }

    pub fn get_index(&self, index: usize) -> Option<(&K, &V)> {
        match &self.0 {
            Entries::Listed(list) => list.get(index).map(|(key, value)| (key, value)),
            Entries::Hashed(map) => map.get_index(index),
        }
    }

    pub fn get_index_mut(&mut self, index: usize) -> Option<(&K, &mut V)> {
        match &mut self.0 {
            Entries::Listed(list) => list.get_mut(index).map(|(key, value)| (&*key, value)),
            Entries::Hashed(map) => map.get_index_mut(index),
        }
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&K, &V)> {
        (0..self.len()).filter_map(|index| self.get_index(index))
    }

    /// The key must not be in the map.
    pub fn insert_new(&mut self, key: K, value: V) {
        debug_assert!(self.index_of(&key).is_none());
        match &mut self.0 {
            Entries::Listed(list) if list.len() < MAX_LISTED => {
                list.reserve_exact(1);
                list.push((key, value));
            }
            Entries::Listed(list) => {
                self.0 = Entries::Hashed(Box::new(list.drain(..).chain([(key, value)]).collect()))
            }
            Entries::Hashed(map) => drop(map.insert(key, value)),
        }
    }

    pub fn remove<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> Option<(K, V)>
    where
        K: Borrow<Q>,
    {
        self.remove_index(self.index_of(key)?)
    }

    pub fn pop(&mut self) -> Option<(K, V)> {
        self.remove_index(self.len().checked_sub(1)?)
    }

    fn remove_index(&mut self, index: usize) -> Option<(K, V)> {
        match &mut self.0 {
            Entries::Listed(list) => {
                let removed = list.swap_remove(index);
                list.shrink_to_fit();
                Some(removed)
            }
            Entries::Hashed(map) => {
                let removed = map.swap_remove_index(index);
                if map.len() <= MAX_LISTED / 2 {
                    self.0 = Entries::Listed(map.drain(..).collect());
                } else if map.len() * 8 < map.capacity() {
                    map.shrink_to(map.len() * 2);
                }
                removed
            }
        }
    }

    fn index_of<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<usize>
    where
        K: Borrow<Q>,
    {
        match &self.0 {
            Entries::Listed(list) => list.iter().position(|(other, _)| other.borrow() == key),
            Entries::Hashed(map) => map.get_index_of(key),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_an_index_map_as_it_grows_and_shrinks() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut map, mut model) = (CompactMap::default(), IndexMap::<u8, usize>::new());
        for step in 0..20_000 {
            let key = random.u8(..100);
            assert_eq!(map.get(&key), model.get(&key));
            if step % 1000 >= 300 {
                assert_eq!(map.remove(&key), model.swap_remove_entry(&key));
            } else if !model.contains_key(&key) {
                map.insert_new(key, step);
                model.insert(key, step);
            }
            assert!(map.iter().eq(&model));
        }
    }
}
