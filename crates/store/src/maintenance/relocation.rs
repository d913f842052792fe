//! What is live in a run of old records, on its way to the end of the log.
//!
//! Commits go on while it is put together, and what they change must not be undone by it. So it is shown
//! every entry that the state did not have when it began, up to the moment at which it is appended.

use std::ops::{Range, RangeInclusive};

use hashbrown::{HashMap, HashSet};
use weirmq_engine::journal::{
    Entries, Entry, Flight, MessageId, StoredCopy, encode, is_retained_key, retained_key,
};
use weirmq_engine::{BrokerId, QueueId};

use crate::error::Error;
use crate::index::{Index, LiveStateRecord, NamespaceId};
use crate::log::{FIRST_OFFSET, LogReader, Position};

/// A small record costs as much to read as one of this size.
const MIN_RECORD_BYTES: usize = 512;

pub(crate) struct Relocation {
    /// The entries of the old records.
    source: Vec<u8>,
    /// The record after those.
    pub next: Position,
    /// The entries in `source` that set a live fact.
    puts: Vec<Range<usize>>,
    /// The keys of those facts and of live retained messages, less those that have changed since.
    state_records: HashMap<NamespaceId, HashSet<Box<[u8]>>>,
    messages: Vec<MovedMessage>,
    /// How many of those have had all their copies looked up.
    checked: usize,
    ids: RangeInclusive<MessageId>,
    /// Copies with such ids that have been sent since, or with `None`, deleted.
    changed_copies: HashMap<(QueueId, MessageId), Option<Flight>>,
    /// Goes up whenever an entry has changed anything here.
    pub version: u64,
}

struct MovedMessage {
    broker: BrokerId,
    id: MessageId,
    at: Position,
    /// This and `unchecked` are parts of the source.
    body: Range<usize>,
    /// Set if it was the retained message of its topic.
    retained_key: Option<Vec<u8>>,
    unchecked: Range<usize>,
    live: Vec<StoredCopy>,
}

impl Relocation {
    fn new(next: Position) -> Self {
        Self {
            source: Vec::new(),
            next,
            puts: Vec::new(),
            state_records: HashMap::new(),
            messages: Vec::new(),
            checked: 0,
            ids: MessageId(u64::MAX)..=MessageId::NONE,
            changed_copies: HashMap::new(),
            version: 0,
        }
    }

    /// All that is live in a segment, without reading the rest of it. That is possible if it is only a few
    /// facts, as it is while subscribers keep up with their publishers.
    pub fn from_state_records(
        reader: &mut LogReader,
        index: &Index,
        segment: u32,
    ) -> Result<Option<Self>, Error> {
        let Some(mut state_records) = index.state_records_if_few(segment) else { return Ok(None) };
        // A retained message is moved as the entry that has set it.
        if state_records.iter().any(|state_record| is_retained_key(state_record.key)) {
            return Ok(None);
        }
        state_records.sort_unstable_by_key(|state_record| state_record.pointer.at);
        let pointers = Vec::from_iter(state_records.iter().map(|state_record| state_record.pointer));
        let mut relocation = Self::new(Position { segment: segment + 1, offset: FIRST_OFFSET });
        let mut state_records = state_records.into_iter();
        reader.read_values(&pointers, |value| {
            let LiveStateRecord { namespace, broker, key, .. } =
                state_records.next().expect("there is one for each place");
            let (start, queue) = (relocation.source.len(), namespace.queue().unwrap_or(QueueId::NONE));
            encode(&Entry::Put { broker, queue, key, value }, &mut relocation.source);
            relocation.puts.push(start..relocation.source.len());
            relocation.state_records.entry(namespace).or_default().insert(key.into());
            Ok(())
        })?;
        Ok(Some(relocation))
    }

    /// Reads about `bytes` of records from `start` on, and none from `end` on. All must have been applied.
    pub fn read(
        reader: &mut LogReader,
        index: &Index,
        start: Position,
        end: Position,
        bytes: usize,
    ) -> Result<Self, Error> {
        let mut relocation = Self::new(start);
        let mut read = 0;
        while relocation.next < end && read < bytes {
            let offset = relocation.source.len();
            let span = reader.read_record(relocation.next, &mut relocation.source)?;
            relocation.add_record(offset, span.entries_at, index)?;
            relocation.next = span.next;
            read += (relocation.source.len() - offset).max(MIN_RECORD_BYTES);
        }
        Ok(relocation)
    }

    /// For the entries from `offset` to the end of the source, which are at `at` in the log.
    fn add_record(&mut self, offset: usize, at: Position, index: &Index) -> Result<(), Error> {
        let entries = &self.source[offset..];
        let range_of = |part: &[u8]| {
            let start = part.as_ptr().addr() - self.source.as_ptr().addr();
            start..start + part.len()
        };
        let mut keep_if_live = |namespace, key: &[u8], value| {
            let is_live =
                index.state_record(namespace, key).is_some_and(|pointer| pointer.at == at.of(value, entries));
            if is_live {
                self.state_records.entry(namespace).or_default().insert(key.into());
            }
            is_live
        };
        let mut rest = Entries(entries);
        while let (before, Some(entry)) = (rest.0, rest.next()) {
            match entry? {
                (Entry::Put { broker, queue, key, value }, _)
                    if keep_if_live(NamespaceId::new(broker, queue), key, value) =>
                {
                    self.puts.push(range_of(&before[..before.len() - rest.0.len()]));
                }
                (Entry::Message { broker, id, is_retained, copies }, Some((body, bytes))) => {
                    let key = is_retained.then(|| retained_key(body.topic));
                    self.messages.push(MovedMessage {
                        broker,
                        id,
                        at: at.of(bytes, entries),
                        body: range_of(bytes),
                        retained_key: key
                            .filter(|key| keep_if_live(NamespaceId::new(broker, QueueId::NONE), key, bytes)),
                        unchecked: range_of(copies),
                        live: Vec::new(),
                    });
                    self.ids = id.min(*self.ids.start())..=id.max(*self.ids.end());
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Looks up about `budget` more copies in the state. Returns `true` once all have been.
    pub fn check_copies(&mut self, index: &mut Index, budget: usize) -> Result<bool, Error> {
        let (mut lookups, reads) = (0, index.index_reads());
        while let Some(message) = self.messages.get_mut(self.checked) {
            while !message.unchecked.is_empty() {
                if lookups + index.index_reads() - reads >= budget {
                    return Ok(false);
                }
                let (copy, rest) = StoredCopy::split_first(&self.source[message.unchecked.clone()])?;
                let reference = index.reference(copy.queue, message.id)?;
                message.live.extend(
                    reference.filter(|live| live.pointer.at == message.at).map(|live| live.copy.clone()),
                );
                message.unchecked.start = message.unchecked.end - rest.len();
                lookups += 1;
            }
            self.checked += 1;
        }
        Ok(true)
    }

    /// Takes account of entries that come before it in the log.
    pub fn observe(&mut self, entries: &[u8]) -> Result<(), Error> {
        for entry in Entries(entries) {
            let has_changed = match entry? {
                (Entry::Done { queue, id }, _) if self.ids.contains(&id) => {
                    self.changed_copies.insert((queue, id), None);
                    true
                }
                (Entry::Sent { queue, id, flight }, _) if self.ids.contains(&id) => {
                    let change = self.changed_copies.entry((queue, id)).or_insert(Some(flight));
                    *change = change.and(Some(flight));
                    true
                }
                (Entry::Put { broker, queue, key, .. } | Entry::Delete { broker, queue, key }, _) => self
                    .state_records
                    .get_mut(&NamespaceId::new(broker, queue))
                    .is_some_and(|keys| keys.remove(key)),
                (Entry::Message { broker, is_retained: true, .. }, Some((body, _))) => {
                    let keys = self.state_records.get_mut(&NamespaceId::new(broker, QueueId::NONE));
                    keys.is_some_and(|keys| keys.remove(&retained_key(body.topic)[..]))
                }
                // Copies for a queue without a header are ignored wherever they are read.
                (Entry::End { queue }, _) => {
                    self.state_records.remove(&NamespaceId::of_queue(queue)).is_some()
                }
                _ => false,
            };
            self.version += u64::from(has_changed);
        }
        Ok(())
    }

    /// The entries that would restore all that is still live.
    pub fn encode(&self) -> Result<Vec<u8>, Error> {
        let is_live =
            |namespace, key: &[u8]| self.state_records.get(&namespace).is_some_and(|keys| keys.contains(key));
        let (mut entries, mut copies) = (Vec::new(), Vec::new());
        for put in self.puts.iter().map(|put| &self.source[put.clone()]) {
            if let Some((Entry::Put { broker, queue, key, .. }, _)) = Entries(put).next().transpose()?
                && is_live(NamespaceId::new(broker, queue), key)
            {
                entries.extend_from_slice(put);
            }
        }
        for &MovedMessage { broker, id, ref body, ref retained_key, ref live, .. } in &self.messages {
            copies.clear();
            for copy in live {
                match self.changed_copies.get(&(copy.queue, id)) {
                    None => encode(copy, &mut copies),
                    Some(None) => {}
                    Some(&flight) => encode(&StoredCopy { flight, ..copy.clone() }, &mut copies),
                }
            }
            let is_retained = retained_key
                .as_ref()
                .is_some_and(|key| is_live(NamespaceId::new(broker, QueueId::NONE), key));
            if is_retained || !copies.is_empty() {
                encode(&Entry::Message { broker, id, is_retained, copies: &copies }, &mut entries);
                entries.extend_from_slice(&self.source[body.clone()]);
            }
        }
        Ok(entries)
    }
}
