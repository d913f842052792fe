//! The topic aliases of one connection, in both directions.

use std::sync::Arc;

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use crate::DisconnectReason;
use crate::types::memory::{block_bytes, table_bytes};

/// Shorter topics cost less than an alias. Longer ones are not worth their memory.
const WORTH_AN_ALIAS: std::ops::RangeInclusive<usize> = 4..=512;
/// A full table gives up one alias for this many misses. So it follows a change in the traffic,
/// while more topics than aliases still find most of the table useful.
const MISSES_PER_EVICTION: u32 = 16;

#[derive(Default)]
pub(crate) struct Aliases {
    /// The client's, each at its number less one.
    inbound: Vec<Option<Arc<[u8]>>>,
    /// The server's, likewise.
    outbound: IndexSet<Box<[u8]>, RandomState>,
    misses: u32,
    /// What the topics of both take.
    topic_memory: usize,
}

/// How to name the topic in an outgoing PUBLISH.
#[derive(Clone, Copy)]
pub(crate) enum AliasUse {
    /// By an alias that the client knows.
    Known(u16),
    /// In full, with an alias that [`Aliases::teach`] must record if the packet is sent.
    New(u16),
}

impl Aliases {
    /// The topic that a client's alias stands for, after setting it if `topic` is given.
    pub fn resolve(&mut self, alias: u16, topic: &[u8], limit: u16) -> Result<Arc<[u8]>, DisconnectReason> {
        if !(1..=limit).contains(&alias) {
            return Err(DisconnectReason::AliasOutOfRange { alias, limit });
        }
        if self.inbound.len() < alias.into() {
            self.inbound.resize(alias.into(), None);
        }
        let entry = &mut self.inbound[usize::from(alias - 1)];
        if !topic.is_empty() && entry.as_deref() != Some(topic) {
            self.topic_memory += block_bytes(topic.len());
            self.topic_memory -= entry.replace(topic.into()).map_or(0, |old| block_bytes(old.len()));
        }
        entry.clone().ok_or(DisconnectReason::AliasUnknown(alias))
    }

    pub fn inbound(&self, alias: u32) -> Option<&[u8]> {
        self.inbound.get((alias as usize).checked_sub(1)?)?.as_deref()
    }

    /// Picks an alias from 1 to `limit` for this topic, if it should have one.
    pub fn choose(&mut self, topic: &[u8], limit: u16) -> Option<AliasUse> {
        if let Some(index) = self.outbound.get_index_of(topic) {
            return Some(AliasUse::Known(index as u16 + 1));
        }
        if !WORTH_AN_ALIAS.contains(&topic.len()) {
            return None;
        }
        if self.outbound.len() < limit.into() {
            return Some(AliasUse::New(self.outbound.len() as u16 + 1));
        }
        self.misses = self.misses.wrapping_add(1);
        let victim = self.misses / MISSES_PER_EVICTION % u32::from(limit);
        self.misses.is_multiple_of(MISSES_PER_EVICTION).then_some(AliasUse::New(victim as u16 + 1))
    }

    pub fn teach(&mut self, alias: u16, topic: &[u8]) {
        self.outbound.insert(topic.into());
        self.topic_memory += block_bytes(topic.len());
        if usize::from(alias) < self.outbound.len() {
            // The topic just added moves into the place of the one that loses its alias.
            let old = self.outbound.swap_remove_index(usize::from(alias - 1));
            self.topic_memory -= old.map_or(0, |old| block_bytes(old.len()));
        }
    }

    pub fn memory(&self) -> usize {
        size_of::<Self>()
            + self.topic_memory
            + self.inbound.capacity() * (size_of::<Arc<[u8]>>() + 16)
            + table_bytes::<(usize, u64, Box<[u8]>)>(self.outbound.capacity())
    }
}
