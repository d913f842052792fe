//! The state records and copies that belong to one queue or one broker.

use weirmq_engine::journal::HEADER_KEY;
use weirmq_engine::{BrokerId, CompactMap, LazyBox, QueueId, block_bytes};

use super::copies::CopyList;
use super::file::{Checkpoint, Table};
use super::live::ENTRY_OVERHEAD_BYTES;
use crate::log::ValuePointer;

/// A namespace's slot in the index's table, plus the engine's note of its size, with spare capacity.
const NAMESPACE_BYTES: usize = (size_of::<(u64, NamespaceId, Namespace)>() + 64) * 3 / 2;

pub(super) type Namespaces = indexmap::IndexMap<NamespaceId, Namespace, hashbrown::DefaultHashBuilder>;

/// A queue's or a broker's id, shifted left. The lowest bit is set for a broker. It keys the index file's
/// rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NamespaceId(pub(super) u64);

impl NamespaceId {
    #[inline]
    pub fn of_queue(queue: QueueId) -> Self {
        Self(queue.0 << 1)
    }

    /// The queue's namespace, or the broker's own if `queue` is [`QueueId::NONE`].
    pub fn new(broker: BrokerId, queue: QueueId) -> Self {
        if queue == QueueId::NONE { Self(broker.0 << 1 | 1) } else { Self::of_queue(queue) }
    }

    pub fn queue(self) -> Option<QueueId> {
        (self.0 & 1 == 0).then_some(QueueId(self.0 >> 1))
    }
}

/// A queue has a header, other state records such as subscriptions, and copies. A broker's own namespace has
/// only state records: wills and retained messages.
#[derive(Default)]
pub(crate) struct Namespace {
    /// `None` until its first state record has been applied.
    broker: Option<BrokerId>,
    /// It is apart from the other state records, which saves memory.
    header: Option<StateRecordRef>,
    pub copies: LazyBox<CopyList>,
    state_records: CompactMap<Box<[u8]>, StateRecordRef>,
    /// The live bytes of all its state records.
    state_record_bytes: u64,
    /// The memory that the keys in `state_records` take.
    key_memory: usize,
    /// It is listed in `UnsavedChanges`.
    pub(super) is_touched: bool,
    /// It is listed in `SizeChanges`.
    pub(super) is_resized: bool,
}

/// What the index knows of one state record.
#[derive(Clone, Copy)]
pub(super) struct StateRecordRef {
    pub pointer: ValuePointer,
    /// The index file has a row for its key, which must be removed when it is deleted.
    pub is_in_file: bool,
    /// It has changed since the last checkpoint.
    pub is_dirty: bool,
}

/// What a state record adds to the live bytes of its segment.
pub(super) fn state_record_live_bytes(key: &[u8], pointer: ValuePointer) -> u32 {
    ENTRY_OVERHEAD_BYTES + key.len() as u32 + pointer.length
}

impl Namespace {
    pub fn broker(&self) -> Option<BrokerId> {
        self.broker
    }

    /// Whether it is a queue that has a header and has not ended.
    pub fn is_open(&self) -> bool {
        self.header.is_some()
    }
    pub fn is_empty(&self) -> bool {
        self.header.is_none() && self.state_records.is_empty() && self.copies.is_empty()
    }

    /// Its live bytes in the log.
    pub fn bytes(&self) -> u64 {
        self.state_record_bytes + self.copies.bytes()
    }

    /// What it takes in memory, without chunks that are loaded.
    pub fn memory(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        let copies = self.copies.box_memory() + self.copies.memory();
        NAMESPACE_BYTES + self.state_records.memory() + self.key_memory + copies
    }

    pub fn state_record(&self, key: &[u8]) -> Option<ValuePointer> {
        let state_record = if key == HEADER_KEY { self.header.as_ref() } else { self.state_records.get(key) };
        Some(state_record?.pointer)
    }

    pub fn state_records(&self) -> impl Iterator<Item = (&[u8], ValuePointer)> {
        let others = self.state_records.iter().map(|(key, state_record)| (&**key, state_record.pointer));
        self.header.map(|header| (HEADER_KEY, header.pointer)).into_iter().chain(others)
    }

    /// Returns the state record that it replaces.
    pub(super) fn set_state_record(
        &mut self,
        broker: BrokerId,
        key: &[u8],
        mut state_record: StateRecordRef,
    ) -> Option<StateRecordRef> {
        self.broker = Some(broker);
        self.state_record_bytes += u64::from(state_record_live_bytes(key, state_record.pointer));
        let old = if key == HEADER_KEY { self.header.as_mut() } else { self.state_records.get_mut(key) };
        if let Some(old) = old {
            state_record.is_in_file |= old.is_in_file;
            self.state_record_bytes -= u64::from(state_record_live_bytes(key, old.pointer));
            return Some(std::mem::replace(old, state_record));
        }
        if key == HEADER_KEY {
            self.header = Some(state_record);
        } else {
            self.state_records.insert_new(key.into(), state_record);
            self.key_memory += block_bytes(key.len());
        }
        None
    }

    /// A header is removed only by [`Self::close`].
    pub(super) fn remove_state_record(&mut self, key: &[u8]) -> Option<(Box<[u8]>, StateRecordRef)> {
        let (key, state_record) = self.state_records.remove(key)?;
        self.state_record_bytes -= u64::from(state_record_live_bytes(&key, state_record.pointer));
        self.key_memory -= block_bytes(key.len());
        Some((key, state_record))
    }

    /// Marks a queue as ended, and takes its state records out.
    pub(super) fn close(&mut self) -> impl Iterator<Item = (Box<[u8]>, StateRecordRef)> + use<> {
        debug_assert_eq!(
            self.state_record_bytes,
            self.state_records()
                .map(|(key, pointer)| u64::from(state_record_live_bytes(key, pointer)))
                .sum::<u64>()
        );
        self.state_record_bytes = 0;
        self.key_memory = 0;
        let mut state_records = std::mem::take(&mut self.state_records);
        let header = self.header.take().map(|header| (HEADER_KEY.into(), header));
        header.into_iter().chain(std::iter::from_fn(move || state_records.pop()))
    }

    pub(super) fn save_state_records(&mut self, id: NamespaceId, checkpoint: &mut Checkpoint) {
        let Some(broker) = self.broker else { return };
        let mut save = |key: &[u8], state_record: &mut StateRecordRef| {
            if state_record.is_dirty {
                checkpoint.set(Table::StateRecords, id.0, key, &(broker, state_record.pointer));
                state_record.is_in_file = true;
                state_record.is_dirty = false;
            }
        };
        if let Some(header) = &mut self.header {
            save(HEADER_KEY, header);
        }
        for index in 0..self.state_records.len() {
            let (key, state_record) = self.state_records.get_index_mut(index).expect("it is in range");
            save(key, state_record);
        }
    }
}
