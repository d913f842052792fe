//! A sample of the topics that have lately been published, from which near misses are found.

use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use crate::types::{Memory, Time, TimerHandle, TimerKey, Timers, block_bytes, table_bytes};

/// In each of a shard's two samples.
const MAX_TOPICS: usize = 2048;
/// While the server is short of memory, a sample grows no further than this.
const FEW_TOPICS: usize = 32;
const MAX_TOPIC_BYTES: usize = 256;
/// A full sample takes one new topic in this many milliseconds, so that ever-new topics cost little.
const REPLACE_EVERY_MS: u64 = 8;
const RECENT: Duration = Duration::from_secs(10 * 60);

pub struct RecentTopic {
    pub name: Arc<[u8]>,
    pub at: Time,
    pub had_recipients: bool,
}

/// Topics that reached no one have a sample of their own, as most near misses are among them.
pub(crate) struct RecentTopics {
    /// The topics without recipients come first.
    samples: [Sample; 2],
    timer: TimerHandle,
}

#[derive(Default)]
struct Sample {
    topics: IndexMap<Arc<[u8]>, Time, RandomState>,
    /// The period of [`REPLACE_EVERY_MS`] in which one was last replaced.
    replaced_in: Option<u64>,
    name_memory: usize,
}

impl RecentTopics {
    pub fn new() -> Self {
        Self { samples: Default::default(), timer: TimerHandle::OFF }
    }

    pub fn record(
        &mut self,
        topic: &[u8],
        had_recipients: bool,
        memory: &Memory,
        now: Time,
        timers: &mut Timers,
    ) {
        timers.schedule_by(&mut self.timer, TimerKey::RecentTopics, now + RECENT);
        let Sample { topics, replaced_in, name_memory } = &mut self.samples[usize::from(had_recipients)];
        let period = now.0 / REPLACE_EVERY_MS;
        // While new topics keep coming, none stays long enough for its time to matter.
        if topic.len() > MAX_TOPIC_BYTES || *replaced_in == Some(period) {
            return;
        }
        if let Some(at) = topics.get_mut(topic) {
            *at = now;
            return;
        }
        topics.insert(topic.into(), now);
        *name_memory += block_bytes(16 + topic.len());
        if topics.len() > MAX_TOPICS || (topics.len() > FEW_TOPICS && memory.is_tight()) {
            let old = topics.swap_remove_index(period as usize % (topics.len() - 1));
            *name_memory -= old.map_or(0, |(name, _)| block_bytes(16 + name.len()));
            *replaced_in = Some(period);
        }
    }

    pub fn memory(&self) -> usize {
        let memory = |sample: &Sample| {
            sample.name_memory + table_bytes::<(usize, u64, Arc<[u8]>, Time)>(sample.topics.capacity())
        };
        self.samples.iter().map(memory).sum()
    }

    pub fn clear(&mut self) {
        self.samples = Default::default();
    }

    /// Frees everything once no topic is recent any more.
    pub fn handle_timer(&mut self, now: Time, timers: &mut Timers) {
        timers.cancel(&mut self.timer, TimerKey::RecentTopics);
        let newest = self.samples.iter().flat_map(|sample| sample.topics.values()).max();
        match newest.map(|&at| (at + RECENT).next_millisecond()) {
            Some(stale_at) if stale_at > now => {
                timers.schedule_by(&mut self.timer, TimerKey::RecentTopics, stale_at)
            }
            _ => self.clear(),
        }
    }

    pub fn list(&self, now: Time) -> Vec<RecentTopic> {
        let all = self.samples.iter().zip([false, true]).flat_map(|(sample, had_recipients)| {
            sample.topics.iter().map(move |(name, &at)| RecentTopic {
                name: Arc::clone(name),
                at,
                had_recipients,
            })
        });
        all.filter(|topic| now <= topic.at + RECENT).collect()
    }
}
