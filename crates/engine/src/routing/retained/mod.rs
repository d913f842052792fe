//! A broker's retained messages. Memory has an entry for each, and the log has the messages themselves, behind a cache.

mod cache;
mod cursor;
mod in_use;
mod summary;
mod table;

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::sync::Arc;

use weirmq_codec::QoS;
use weirmq_codec::topic::Filter;

use self::cache::Cache;
pub use self::cursor::Cursor;
use self::in_use::InUse;
use self::table::Table;
use crate::types::{Charge, Gauge, Message, MessageCow, MessageRef, RetainedMessage, Time, block_bytes};

/// Sorted by topic, so that a position is just a topic and stays valid through any change.
pub(crate) struct Retained {
    entries: Table,
    cache: Cache,
    in_use: InUse,
    /// The last valid time and the topic of each message that expires or will reach `max_age`.
    expiries: BTreeSet<(Time, Box<[u8]>)>,
    /// In seconds; `u32::MAX` is for ever.
    max_age: u32,
    version: u64,
    /// What the entries point to, and their places in `expiries`.
    entry_memory: usize,
    /// For all but the cached messages, which have their own charges.
    charge: Charge,
}

/// What is known of a retained message without reading it.
#[derive(Clone)]
pub struct RetainedEntry {
    pub topic: Box<[u8]>,
    pub stored_at: Time,
    /// The client id that published it, for No Local.
    pub(crate) publisher: Arc<str>,
    pub(crate) expires: Time,
    /// [`Retained::version`] just after this was set.
    pub(crate) version: u64,
    payload_digest: u64,
    size: u32,
    pub(crate) qos: QoS,
}

pub(crate) enum CursorStep<'a> {
    Match(&'a RetainedEntry),
    Miss,
    End,
}

/// About what a place among the expiries takes. The tree's nodes are a little over half full.
const EXPIRY_BYTES: usize = size_of::<(Time, Box<[u8]>)>() * 7 / 4;

impl RetainedEntry {
    /// That of its topic, properties and payload.
    pub fn size(&self) -> usize {
        self.size as usize
    }

    /// It changes with the payload. It is not cryptographic.
    pub fn payload_digest(&self) -> u64 {
        self.payload_digest
    }

    pub fn has_payload(&self, payload: &[u8]) -> bool {
        self.payload_digest == digest(payload)
    }

    fn last_valid(&self, max_age: u32) -> Time {
        let aged = if max_age == u32::MAX { Time::NEVER } else { self.stored_at.plus_seconds(max_age) };
        aged.min(self.expires)
    }

    /// The publisher's id counts in full, as this may be the last to hold it.
    fn memory(&self, max_age: u32) -> usize {
        let topic = block_bytes(self.topic.len());
        let expiry = if self.last_valid(max_age) == Time::NEVER { 0 } else { EXPIRY_BYTES + topic };
        topic + expiry + self.publisher.len()
    }
}

fn digest(payload: &[u8]) -> u64 {
    foldhash::quality::FixedState::default().hash_one(payload)
}

/// Reading.
impl Retained {
    pub fn get(&self, topic: &[u8]) -> Option<&RetainedEntry> {
        self.entries.get(topic)
    }

    #[inline]
    pub fn cached(&self, entry: &RetainedEntry) -> Option<&Message> {
        self.in_memory(entry.version)
    }

    #[inline]
    fn in_memory(&self, version: u64) -> Option<&Message> {
        self.cache.get(version).or_else(|| self.in_use.get(version))
    }

    /// The message on a topic, if it is cached and has this version.
    pub fn cached_version(&self, topic: &[u8], version: u64) -> Option<RetainedMessage> {
        let message = self.in_memory(version)?.clone();
        let entry = self.get(topic)?;
        Some(RetainedMessage {
            message,
            publisher: Arc::clone(&entry.publisher),
            stored_at: entry.stored_at,
            version,
        })
    }

    pub fn cached_bytes(&self) -> usize {
        self.cache.bytes()
    }

    pub fn first_topic(&self) -> Option<Box<[u8]>> {
        self.entries.iter().next().map(|entry| entry.topic.clone())
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Goes up with each message stored.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// The topic of one message that has expired.
    pub fn expired(&self, now: Time) -> Option<Box<[u8]>> {
        self.expiries.first().filter(|(expires, _)| *expires < now).map(|(_, topic)| topic.clone())
    }

    /// When [`Self::expired`] will next find something, or [`Self::release_unused`] may.
    pub fn next_deadline(&self, now: Time) -> Time {
        let expiry = self.expiries.first().map_or(Time::NEVER, |(expires, _)| expires.next_millisecond());
        if self.in_use.is_empty() { expiry } else { expiry.min(now.plus_seconds(1)) }
    }

    /// Does a bounded part of a search. A match stays under the cursor until [`Cursor::move_past`] is called.
    pub fn step(&self, filter: Filter, cursor: &mut Cursor) -> CursorStep<'_> {
        self.entries.step(filter, cursor)
    }
}

/// Changing.
impl Retained {
    pub fn new(max_age: u32, gauge: &Arc<Gauge>) -> Self {
        Self {
            entries: Table::default(),
            cache: Cache::default(),
            in_use: InUse::default(),
            expiries: BTreeSet::new(),
            max_age,
            version: 0,
            entry_memory: 0,
            charge: Charge::new(gauge),
        }
    }

    /// It also applies to the messages that are already stored.
    pub fn set_max_age(&mut self, max_age: u32) {
        if std::mem::replace(&mut self.max_age, max_age) != max_age {
            let all = self.entries.iter().map(|entry| (entry.last_valid(max_age), entry.topic.clone()));
            self.expiries = all.filter(|(last, _)| *last != Time::NEVER).collect();
            self.entry_memory = self.entries.iter().map(|entry| entry.memory(max_age)).sum();
            self.update_charge();
        }
    }

    /// The message must be in the journal before the caller lets anyone else see this change.
    pub fn set(&mut self, message: &MessageCow, publisher: Arc<str>, stored_at: Time) {
        let was_cached = self.set_entry(&message.view, publisher, stored_at);
        self.cache_newest(message, was_cached);
    }

    /// For a message from the log. It is cached only while most memory is free, as it is not yet known how much the
    /// rest of the log will take.
    pub fn recover(&mut self, message: &MessageCow, publisher: Arc<str>, stored_at: Time) {
        self.set_entry(&message.view, publisher, stored_at);
        let server = self.charge.gauge().server();
        if server.used() < server.budget() / 8 {
            self.cache_newest(message, false);
        }
    }

    /// Returns `true` if it replaces a message that was cached.
    fn set_entry(&mut self, view: &MessageRef, publisher: Arc<str>, stored_at: Time) -> bool {
        self.version += 1;
        let entry = RetainedEntry {
            topic: view.topic.into(),
            stored_at,
            publisher,
            expires: view.envelope.expires,
            version: self.version,
            payload_digest: digest(view.payload),
            size: view.size() as u32,
            qos: view.envelope.qos,
        };
        let last_valid = entry.last_valid(self.max_age);
        self.entry_memory += entry.memory(self.max_age);
        let was_cached = self.entries.insert(entry).is_some_and(|old| self.forget(old));
        if last_valid != Time::NEVER {
            self.expiries.insert((last_valid, view.topic.into()));
        }
        self.update_charge();
        was_cached
    }

    fn cache_newest(&mut self, message: &MessageCow, was_cached: bool) {
        let gauge = self.charge.gauge();
        self.cache.trim(self.version, gauge.server());
        if was_cached || self.cache.has_room_for_new(message.view.size(), gauge.server()) {
            self.cache.insert(self.version, message.to_owned(gauge), gauge.server());
        }
        self.update_charge();
    }

    /// Returns `true` if there was a message to remove.
    pub fn remove(&mut self, topic: &[u8]) -> bool {
        let Some(old) = self.entries.remove(topic) else { return false };
        self.forget(old);
        self.update_charge();
        debug_assert!(self.len() > 0 || (self.expiries.is_empty() && self.charge.bytes() == 0));
        true
    }

    /// Caches a message that has been read from the log, unless its topic has changed since it was asked for.
    pub fn add_to_cache(&mut self, read: &RetainedMessage) {
        if self.get(read.message.view().topic).is_some_and(|entry| entry.version == read.version) {
            self.cache.insert(read.version, &read.message, self.charge.gauge().server());
            if self.in_memory(read.version).is_none() {
                self.in_use.insert(read.version, &read.message);
            }
            self.update_charge();
        }
    }

    /// Frees the messages outside the cache that no subscriber holds any more.
    pub fn release_unused(&mut self) {
        self.in_use.remove_unused();
    }

    /// Empties the cache. Dropping the result frees the messages, which is best done without the lock.
    pub fn take_cache(&mut self) -> impl Sized + use<> {
        let cache = std::mem::take(&mut self.cache);
        self.update_charge();
        cache
    }

    /// For an entry that has left the table. Returns `true` if its message was cached.
    fn forget(&mut self, old: RetainedEntry) -> bool {
        self.entry_memory -= old.memory(self.max_age);
        self.expiries.remove(&(old.last_valid(self.max_age), old.topic));
        self.cache.remove(old.version)
    }

    fn update_charge(&mut self) {
        self.charge.set(self.entry_memory + self.entries.memory() + self.cache.memory());
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use weirmq_codec::Properties;

    use super::*;
    use crate::types::Envelope;
    use crate::types::testing::{FILTER, NAME, config, naive_match};

    fn store<'a>(names: impl IntoIterator<Item = &'a String>) -> Retained {
        let mut retained = Retained::new(u32::MAX, &Gauge::new(&Arc::default()));
        names.into_iter().for_each(|name| add(&mut retained, name));
        retained
    }

    fn add(retained: &mut Retained, name: &str) {
        let envelope = Envelope::new(QoS::AtMostOnce, true);
        let message =
            MessageRef { envelope, topic: name.as_bytes(), properties: Properties::NONE, payload: b"x" };
        retained.set(&MessageCow::borrowed(message), "publisher".into(), Time(0));
    }

    /// The matching topics, and the steps that it took to find them.
    fn replay(retained: &Retained, filter: &str) -> (Vec<String>, usize) {
        let (mut cursor, mut found) = (Cursor::default(), Vec::new());
        for steps in 0..=retained.len() {
            match retained.step(Filter::parse(filter).unwrap(), &mut cursor) {
                CursorStep::Match(entry) => {
                    cursor.move_past(&entry.topic);
                    found.push(String::from_utf8(entry.topic.to_vec()).unwrap());
                }
                CursorStep::Miss => {}
                CursorStep::End => return (found, steps),
            }
        }
        panic!("the cursor looked at a topic twice");
    }

    proptest! {
        #![proptest_config(config())]

        #[test]
        fn replay_agrees_with_a_naive_matcher(
            names in prop::collection::btree_set(NAME, 0..80),
            filters in prop::collection::vec(FILTER, 20),
        ) {
            let retained = store(&names);
            for filter in &filters {
                let expected: Vec<_> = names.iter().filter(|name| naive_match(filter, name)).cloned().collect();
                assert_eq!(replay(&retained, filter).0, expected, "{filter}");
            }
        }
    }

    #[test]
    fn searches_stay_right_while_blocks_are_split_and_joined() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut names = BTreeSet::new();
        let mut retained = store(&names);
        let level = |random: &mut fastrand::Rng| ["", "$a", "a", "a!", "b", "c", "d", "e"][random.usize(..8)];
        for round in 0..40 {
            for _ in 0..400 {
                let name = format!("{}/", level(&mut random))
                    + &Vec::from_iter((0..random.usize(1..6)).map(|_| level(&mut random))).join("/");
                if round % 20 < 10 {
                    add(&mut retained, &name);
                    names.insert(name);
                } else if let Some(name) = names.range(name..).next().or(names.first()).cloned() {
                    assert!(retained.remove(name.as_bytes()) && names.remove(&name));
                }
            }
            assert_eq!(retained.len(), names.len());
            for _ in 0..20 {
                let levels =
                    (0..random.usize(1..6)).map(|_| if random.bool() { "+" } else { level(&mut random) });
                let filter = Vec::from_iter(levels).join("/") + ["/#", "/+", "/c"][random.usize(..3)];
                let expected =
                    Vec::from_iter(names.iter().filter(|name| naive_match(&filter, name)).cloned());
                assert_eq!(replay(&retained, &filter).0, expected, "{filter}");
            }
        }
    }

    #[test]
    fn a_cursor_finds_the_next_topic_whatever_has_changed_since_its_last_step() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut names: BTreeSet<_> = (0..1000).map(|n| format!("{n:04}")).collect();
        let mut retained = store(&names);
        let (mut cursor, mut last) = (Cursor::default(), String::new());
        while let CursorStep::Match(entry) = retained.step(Filter::from_pattern("#"), &mut cursor) {
            cursor.move_past(&entry.topic);
            let expected = names.iter().find(|name| **name > last).unwrap();
            assert_eq!(*entry.topic, *expected.as_bytes());
            last = expected.clone();
            let near = last[..4].parse::<usize>().unwrap();
            for _ in 0..random.usize(..4) {
                let name = format!(
                    "{:04}{}",
                    random.usize(near.saturating_sub(3)..near + 3).min(999),
                    ["", "a"][random.usize(..2)]
                );
                if names.remove(&name) {
                    retained.remove(name.as_bytes());
                } else {
                    add(&mut retained, &name);
                    names.insert(name);
                }
            }
        }
        assert!(names.iter().all(|name| *name <= last));
    }

    #[test]
    fn replay_skips_what_cannot_match() {
        let names: Vec<_> = (0..10_000).map(|n| format!("site/{}/{}/state", n / 1000, n % 1000)).collect();
        let retained = store(&names);
        for (filter, matches, most_steps) in [
            ("site/3/7/state", 1, 8),
            ("site/+/7/#", 10, 50),
            ("zoo/#", 0, 1),
            ("+/+/+/x", 0, 400),
            ("+/+/+/+/+/#", 0, 10),
        ] {
            let (found, steps) = replay(&retained, filter);
            assert_eq!(found.len(), matches);
            assert!(steps <= most_steps, "{filter} took {steps} steps");
        }
    }
}
