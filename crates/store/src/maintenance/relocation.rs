//! The live part of some old records, on its way to the end of the log.
//!
//! Commits go on while a relocation is put together, and it must not undo them: rewriting a copy that has
//! just been acknowledged would bring it back. So it observes every entry that the index did not have when it
//! began, up to the moment at which it is appended.

use std::ops::{Range, RangeInclusive};

use hashbrown::{HashMap, HashSet};
use weirmq_engine::journal::{
    Body, Entries, Entry, Flight, MessageId, StoredCopy, Undecodable, encode, is_retained_key, retained_key,
};
use weirmq_engine::{BrokerId, QueueId};

use crate::error::Error;
use crate::index::{Index, LiveStateRecord, NamespaceId};
use crate::log::{FIRST_OFFSET, LogReader, Position};

/// A small record costs as much to read as one of this size.
const MIN_RECORD_BYTES: usize = 512;

/// To use it: [`Self::read`], then [`Self::check_copies`] until that is done, then [`Self::encode`].
pub(crate) struct Relocation {
    /// The entries of the old records.
    source: Vec<u8>,
    /// The record after those.
    source_end: Position,
    /// The `Put` entries in `source` whose state records were live.
    puts: Vec<Range<usize>>,
    /// The keys of those state records and of live retained messages, less those that have changed since.
    state_records: HashMap<NamespaceId, HashSet<Box<[u8]>>>,
    messages: Vec<MovedMessage>,
    /// How many of those have had all their copies looked up.
    checked: usize,
    /// From the lowest to the highest id in `messages`.
    ids: RangeInclusive<MessageId>,
    /// What has happened since to copies with those ids.
    changed_copies: HashMap<(QueueId, MessageId), CopyChange>,
    version: u64,
}

#[derive(Clone, Copy)]
enum CopyChange {
    Sent(Flight),
    Deleted,
}

struct MovedMessage {
    broker: BrokerId,
    id: MessageId,
    at: Position,
    /// Within the source.
    body: Range<usize>,
    /// Set if it was the retained message of its topic.
    retained_key: Option<Vec<u8>>,
    /// The encoded copies within the source that have yet to be looked up.
    unchecked: Range<usize>,
    /// The copies that were found to be live.
    live: Vec<StoredCopy>,
}

impl Relocation {
    fn new(source_end: Position) -> Self {
        Self {
            source: Vec::new(),
            source_end,
            puts: Vec::new(),
            state_records: HashMap::new(),
            messages: Vec::new(),
            checked: 0,
            ids: MessageId(u64::MAX)..=MessageId::NONE,
            changed_copies: HashMap::new(),
            version: 0,
        }
    }

    /// The record after the last one that it covers.
    pub fn source_end(&self) -> Position {
        self.source_end
    }

    /// Goes up whenever an observed entry may have changed what [`Self::encode`] returns.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Relocates a whole segment without reading its dead parts. That is possible if only a few state records
    /// are live there, as is usual while subscribers keep up with their publishers.
    pub fn from_state_records(
        reader: &mut LogReader,
        index: &Index,
        segment: u32,
    ) -> Result<Option<Self>, Error> {
        let Some(mut state_records) = index.state_records_if_few(segment) else { return Ok(None) };
        // A retained message must be rewritten as the `Message` entry that set it, not as a `Put`.
        if state_records.iter().any(|state_record| is_retained_key(state_record.key)) {
            return Ok(None);
        }
        state_records.sort_unstable_by_key(|state_record| state_record.pointer.at);
        let pointers = Vec::from_iter(state_records.iter().map(|state_record| state_record.pointer));
        let mut relocation = Self::new(Position { segment: segment + 1, offset: FIRST_OFFSET });
        let mut state_records = state_records.into_iter();
        reader.read_values(&pointers, |value| {
            let LiveStateRecord { namespace, broker, key, .. } =
                state_records.next().expect("each pointer has its state record");
            let queue = namespace.queue().unwrap_or(QueueId::NONE);
            let start = relocation.source.len();
            encode(&Entry::Put { broker, queue, key, value }, &mut relocation.source);
            relocation.puts.push(start..relocation.source.len());
            relocation.state_records.entry(namespace).or_default().insert(key.into());
            Ok(())
        })?;
        Ok(Some(relocation))
    }

    /// Reads about `bytes` of records from `start` on, stopping at `end`. They must all have been applied to
    /// the index.
    pub fn read(
        reader: &mut LogReader,
        index: &Index,
        start: Position,
        end: Position,
        bytes: usize,
    ) -> Result<Self, Error> {
        let mut relocation = Self::new(start);
        let mut read = 0;
        while relocation.source_end < end && read < bytes {
            let offset = relocation.source.len();
            let span = reader.read_record(relocation.source_end, &mut relocation.source)?;
            relocation.add_record(offset, span.entries_at, index)?;
            relocation.source_end = span.next;
            read += (relocation.source.len() - offset).max(MIN_RECORD_BYTES);
        }
        Ok(relocation)
    }

    /// Notes the live state records and all messages of one record. Its entries are from `offset` to the end
    /// of the source, and at `at` in the log.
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
        for (entry, encoded) in entries_with_bytes(entries) {
            match entry? {
                (Entry::Put { broker, queue, key, value }, _)
                    if keep_if_live(NamespaceId::new(broker, queue), key, value) =>
                {
                    self.puts.push(range_of(encoded));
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

    /// Looks up about `budget` more copies in the index. Returns `true` once all have been looked up.
    pub fn check_copies(&mut self, index: &mut Index, budget: usize) -> Result<bool, Error> {
        let mut lookups = 0;
        let read_work_before = index.read_work();
        while let Some(message) = self.messages.get_mut(self.checked) {
            while !message.unchecked.is_empty() {
                if lookups + index.read_work() - read_work_before >= budget {
                    return Ok(false);
                }
                let (copy, rest) = StoredCopy::split_first(&self.source[message.unchecked.clone()])?;
                // A copy that points elsewhere has been relocated before.
                if let Some(indexed) = index.find_copy(copy.queue, message.id)?
                    && indexed.pointer.at == message.at
                {
                    message.live.push(indexed.copy.clone());
                }
                message.unchecked.start = message.unchecked.end - rest.len();
                lookups += 1;
            }
            self.checked += 1;
        }
        Ok(true)
    }

    /// Takes account of newer entries, which will come before the relocation in the log.
    pub fn observe(&mut self, entries: &[u8]) -> Result<(), Error> {
        for entry in Entries(entries) {
            let has_changed = match entry? {
                (Entry::Done { queue, id }, _) if self.ids.contains(&id) => {
                    self.changed_copies.insert((queue, id), CopyChange::Deleted);
                    true
                }
                (Entry::Sent { queue, id, flight }, _) if self.ids.contains(&id) => {
                    let change = self.changed_copies.entry((queue, id)).or_insert(CopyChange::Sent(flight));
                    if let CopyChange::Sent(latest) = change {
                        *latest = flight;
                    }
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
                // Its copies may stay, as those of a queue without a header are ignored.
                (Entry::End { queue }, _) => {
                    self.state_records.remove(&NamespaceId::of_queue(queue)).is_some()
                }
                _ => false,
            };
            if has_changed {
                self.version += 1;
            }
        }
        Ok(())
    }

    /// The entries that would restore all that is still live.
    pub fn encode(&self) -> Result<Vec<u8>, Error> {
        let is_live =
            |namespace, key: &[u8]| self.state_records.get(&namespace).is_some_and(|keys| keys.contains(key));
        let mut entries = Vec::new();
        let mut copies = Vec::new();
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
                    Some(CopyChange::Deleted) => {}
                    Some(&CopyChange::Sent(flight)) => {
                        encode(&StoredCopy { flight: Some(flight), ..copy.clone() }, &mut copies)
                    }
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

/// An entry, and its body if it is a message, as [`Entries`] gives them.
type DecodedEntry<'a> = Result<(Entry<'a>, Option<(Body<'a>, &'a [u8])>), Undecodable>;

/// Like [`Entries`], but each comes with the bytes that encode it.
pub(crate) fn entries_with_bytes(entries: &[u8]) -> impl Iterator<Item = (DecodedEntry<'_>, &[u8])> {
    let mut rest = Entries(entries);
    std::iter::from_fn(move || {
        let before = rest.0;
        let entry = rest.next()?;
        Some((entry, &before[..before.len() - rest.0.len()]))
    })
}
