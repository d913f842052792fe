//! A broker's retained messages, and a cursor over those that match a filter.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use weirmq_codec::topic::{self, Filter};

use crate::types::{Charge, Gauge, Message, Time, block_bytes};

/// Sorted by topic, so that a position is just a topic and stays valid through any change.
pub(crate) struct Retained {
    entries: BTreeMap<Box<[u8]>, RetainedMessage>,
    /// The last valid time and the topic of each message that expires or will reach `max_age`.
    expiries: BTreeSet<(Time, Box<[u8]>)>,
    /// In seconds; `u32::MAX` is for ever.
    max_age: u32,
    version: u64,
    /// For all but the messages, which have their own charges.
    charge: Charge,
}

#[derive(Clone)]
pub struct RetainedMessage {
    pub message: Message,
    /// The client id that published it, for No Local.
    pub publisher: Arc<str>,
    pub stored_at: Time,
    /// [`Retained::version`] just after this was set.
    pub(crate) version: u64,
}

/// About what a place in each of the two trees takes. Their nodes are a little over half full.
const ENTRY_BYTES: usize = size_of::<(Box<[u8]>, RetainedMessage)>() * 7 / 4;
const EXPIRY_BYTES: usize = size_of::<(Time, Box<[u8]>)>() * 7 / 4;

impl RetainedMessage {
    fn last_valid(&self, max_age: u32) -> Time {
        let aged = if max_age == u32::MAX { Time::NEVER } else { self.stored_at.plus_seconds(max_age) };
        aged.min(self.message.envelope.expires)
    }

    /// The publisher's id counts in full, as this may be the last to hold it.
    fn memory(&self, max_age: u32) -> usize {
        let topic = block_bytes(self.message.view().topic.len());
        let expiry = if self.last_valid(max_age) == Time::NEVER { 0 } else { EXPIRY_BYTES + topic };
        ENTRY_BYTES + topic + expiry + self.publisher.len()
    }
}

impl Retained {
    pub fn new(max_age: u32, gauge: &Arc<Gauge>) -> Self {
        Self {
            entries: BTreeMap::new(),
            expiries: BTreeSet::new(),
            max_age,
            version: 0,
            charge: Charge::new(gauge),
        }
    }

    /// It also applies to the messages that are already stored.
    pub fn set_max_age(&mut self, max_age: u32) {
        if std::mem::replace(&mut self.max_age, max_age) != max_age {
            let all = self.entries.iter().map(|(topic, entry)| (entry.last_valid(max_age), topic.clone()));
            self.expiries = all.filter(|(last, _)| *last != Time::NEVER).collect();
            self.charge.set(self.entries.values().map(|entry| entry.memory(max_age)).sum());
        }
    }

    pub fn get(&self, topic: &[u8]) -> Option<&RetainedMessage> {
        self.entries.get(topic)
    }

    pub fn first_topic(&self) -> Option<Box<[u8]>> {
        self.entries.keys().next().cloned()
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Goes up with each message stored.
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn set(&mut self, message: Message, publisher: Arc<str>, stored_at: Time) {
        let topic: Box<[u8]> = message.view().topic.into();
        self.remove(&topic);
        self.version += 1;
        let entry = RetainedMessage { message, publisher, stored_at, version: self.version };
        if entry.last_valid(self.max_age) != Time::NEVER {
            self.expiries.insert((entry.last_valid(self.max_age), topic.clone()));
        }
        self.charge.grow(entry.memory(self.max_age));
        self.entries.insert(topic, entry);
    }

    /// Returns `true` if there was a message to remove.
    pub fn remove(&mut self, topic: &[u8]) -> bool {
        let Some((topic, old)) = self.entries.remove_entry(topic) else { return false };
        self.expiries.remove(&(old.last_valid(self.max_age), topic));
        self.charge.shrink(old.memory(self.max_age));
        debug_assert!(!self.entries.is_empty() || (self.expiries.is_empty() && self.charge.bytes() == 0));
        true
    }

    /// The topic of one message that has expired.
    pub fn expired(&self, now: Time) -> Option<Box<[u8]>> {
        self.expiries.first().filter(|(expires, _)| *expires < now).map(|(_, topic)| topic.clone())
    }

    /// When [`Self::expired`] will next find something.
    pub fn next_expired(&self) -> Time {
        self.expiries.first().map_or(Time::NEVER, |(expires, _)| expires.next_millisecond())
    }

    /// Looks at one topic. A match stays under the cursor until [`Cursor::move_past`] is called.
    pub fn step(&self, filter: Filter, cursor: &mut Cursor) -> CursorStep<'_> {
        let range = (Bound::Included(&cursor.0[..]), Bound::Unbounded);
        let Some((name, entry)) = self.entries.range::<[u8], _>(range).next() else { return CursorStep::End };
        if filter.matches(name) {
            CursorStep::Match(entry)
        } else if cursor.skip_mismatches(filter.pattern().as_bytes(), name) {
            CursorStep::Miss
        } else {
            CursorStep::End
        }
    }
}

pub(crate) enum CursorStep<'a> {
    Match(&'a RetainedMessage),
    Miss,
    End,
}

/// A position among the retained messages: the lowest topic that has yet to be looked at.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cursor(pub Vec<u8>);

impl Cursor {
    /// Moves just beyond `name`.
    pub(crate) fn move_past(&mut self, name: &[u8]) {
        self.set(&[name, b"\0"]);
    }

    /// Moves beyond `name`, which does not match, and beyond all others that fail in the same way.
    /// Returns `false` if no later topic can match.
    fn skip_mismatches(&mut self, pattern: &[u8], name: &[u8]) -> bool {
        let mut wanted_levels = topic::levels(pattern);
        // The levels in `name[..matched]` fit the pattern. That text is empty or ends with a slash.
        let mut matched = 0;
        for level in topic::levels(name) {
            let (parent, rest) = name.split_at(matched);
            match wanted_levels.next() {
                Some(b"+" | b"#") if matched == 0 && topic::starts_with_dollar(name) => self.set(&[b"%"]),
                Some(wanted) if wanted == b"+" || wanted == level => {
                    matched += level.len() + 1;
                    continue;
                }
                Some(wanted) if rest < wanted => self.set(&[parent, wanted]),
                // Names such as `a!` sort between `a` and `a/`.
                Some(wanted) if rest.iter().lt(wanted.iter().chain(b"/")) => {
                    self.set(&[parent, wanted, b"/"])
                }
                _ => match parent.strip_suffix(b"/") {
                    // `0` follows `/`, so this is the first text that does not start with `parent`.
                    Some(stem) => self.set(&[stem, b"0"]),
                    None => return false,
                },
            }
            return true;
        }
        self.move_past(name);
        true
    }

    fn set(&mut self, parts: &[&[u8]]) {
        self.0.clear();
        parts.iter().for_each(|part| self.0.extend_from_slice(part));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use weirmq_codec::{Properties, QoS};

    use super::*;
    use crate::types::testing::{FILTER, NAME, config, naive_match};
    use crate::types::{Envelope, MessageRef};

    fn store<'a>(names: impl IntoIterator<Item = &'a String>) -> Retained {
        let mut retained = Retained::new(u32::MAX, &Gauge::new(&Arc::default()));
        let envelope = Envelope::new(QoS::AtMostOnce, true);
        for name in names {
            let message =
                MessageRef { envelope, topic: name.as_bytes(), properties: Properties::NONE, payload: b"x" };
            retained.set(message.to_message(None), "publisher".into(), Time(0));
        }
        retained
    }

    /// The matching topics, and the steps that it took to find them.
    fn replay(retained: &Retained, filter: &str) -> (Vec<String>, usize) {
        let (mut cursor, mut found) = (Cursor::default(), Vec::new());
        for steps in 0..=retained.len() {
            match retained.step(Filter::parse(filter).unwrap(), &mut cursor) {
                CursorStep::Match(entry) => {
                    cursor.move_past(entry.message.view().topic);
                    found.push(String::from_utf8(entry.message.view().topic.into()).unwrap());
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
    fn replay_skips_what_cannot_match() {
        let names: Vec<_> = (0..10_000).map(|n| format!("site/{}/{}/state", n / 1000, n % 1000)).collect();
        let retained = store(&names);
        for (filter, matches, most_steps) in
            [("site/3/7/state", 1, 8), ("site/+/7/#", 10, 50), ("zoo/#", 0, 1)]
        {
            let (found, steps) = replay(&retained, filter);
            assert_eq!(found.len(), matches);
            assert!(steps <= most_steps, "{filter} took {steps} steps");
        }
    }
}
