//! The topic aliases of one connection.

use std::sync::Arc;

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use crate::types::{DisconnectReason, block_bytes, table_bytes};

/// Shorter topics cost less than an alias. Longer ones are not worth their memory.
const WORTH_AN_ALIAS: std::ops::RangeInclusive<usize> = 4..=512;
/// A full table gives up one alias for this many misses. So it follows a change in the traffic,
/// while more topics than aliases still find most of the table useful.
const MISSES_PER_EVICTION: u32 = 16;

/// The aliases that the client has set.
#[derive(Default)]
pub(super) struct InboundAliases {
    /// Alias 1 is at index 0.
    topics: Vec<Option<Arc<[u8]>>>,
    topic_memory: usize,
}

impl InboundAliases {
    /// The topic that an alias stands for, after setting it if `topic` is not empty.
    pub fn resolve(&mut self, alias: u16, topic: &[u8], limit: u16) -> Result<Arc<[u8]>, DisconnectReason> {
        if !(1..=limit).contains(&alias) {
            return Err(DisconnectReason::AliasOutOfRange { alias, limit });
        }
        if self.topics.len() < alias.into() {
            self.topics.resize(alias.into(), None);
        }
        let entry = &mut self.topics[usize::from(alias - 1)];
        if !topic.is_empty() && entry.as_deref() != Some(topic) {
            self.topic_memory += block_bytes(topic.len());
            self.topic_memory -= entry.replace(topic.into()).map_or(0, |old| block_bytes(old.len()));
        }
        entry.clone().ok_or(DisconnectReason::AliasUnknown(alias))
    }

    pub fn get(&self, alias: u32) -> Option<&[u8]> {
        self.topics.get((alias as usize).checked_sub(1)?)?.as_deref()
    }

    pub fn memory(&self) -> usize {
        size_of::<Self>() + self.topic_memory + self.topics.capacity() * (size_of::<Arc<[u8]>>() + 16)
    }
}

/// The aliases that the server has set.
#[derive(Default)]
pub(super) struct OutboundAliases {
    /// Alias 1 is at index 0.
    topics: IndexSet<Box<[u8]>, RandomState>,
    misses: u32,
    topic_memory: usize,
}

/// How an outgoing PUBLISH uses an alias.
#[derive(Clone, Copy)]
pub(super) enum AliasUse {
    /// The client knows this alias, so the topic is left out.
    Known(u16),
    /// The packet has both. If it is sent, [`OutboundAliases::set`] must record that.
    New(u16),
}

impl OutboundAliases {
    /// Picks an alias from 1 to `limit` for this topic, if it should have one.
    pub fn choose(&mut self, topic: &[u8], limit: u16) -> Option<AliasUse> {
        if let Some(index) = self.topics.get_index_of(topic) {
            return Some(AliasUse::Known(index as u16 + 1));
        }
        if !WORTH_AN_ALIAS.contains(&topic.len()) {
            return None;
        }
        if self.topics.len() < limit.into() {
            return Some(AliasUse::New(self.topics.len() as u16 + 1));
        }
        self.misses = self.misses.wrapping_add(1);
        let evicted = self.misses / MISSES_PER_EVICTION % u32::from(limit);
        self.misses.is_multiple_of(MISSES_PER_EVICTION).then_some(AliasUse::New(evicted as u16 + 1))
    }

    pub fn set(&mut self, alias: u16, topic: &[u8]) {
        self.topics.insert(topic.into());
        self.topic_memory += block_bytes(topic.len());
        if usize::from(alias) < self.topics.len() {
            // The topic just added moves into the place of the one that loses its alias.
            let old = self.topics.swap_remove_index(usize::from(alias - 1));
            self.topic_memory -= old.map_or(0, |old| block_bytes(old.len()));
        }
    }

    pub fn memory(&self) -> usize {
        size_of::<Self>() + self.topic_memory + table_bytes::<(usize, u64, Box<[u8]>)>(self.topics.capacity())
    }
}
