//! What shards have submitted and the store has yet to finish with.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::Waker;

use parking_lot::Mutex;

use super::{
    Batch, Confirmation, ReadKind, ReadRequest, Requester, Settlement, Storage, Submission, Urgency,
};
use crate::types::{BrokerId, QueueHandle, QueueId, ShardWaker};

/// The store is behind once its load is this much. *Load* is the bytes that wait to be written or
/// indexed, and a fixed amount for each copy among them.
const BEHIND_AT_LOAD: u64 = 4 << 20;
/// A broker with less load than this has not made the store fall behind, and is not paused for it.
const SMALL_LOAD: u64 = 64 << 10;
/// From this load, all that needs the log waits or is refused. Only a disk that has stalled gets here.
const OVERLOAD_AT_LOAD: u64 = 64 << 20;
/// About as many batches as can wait for the indexer under load.
const SPARE_BUFFERS: usize = 8;

/// Shared by the store and by all shards of a partition.
///
/// A *position* is a count of the bytes submitted since the server started. An entry is first submitted,
/// then written, then durable if anything waits for that, and last indexed.
pub struct Journal {
    open: Mutex<Batch>,
    /// Woken when the open batch becomes more urgent.
    committer: Mutex<Waker>,
    shard_waker: ShardWaker,
    /// Empty buffers for the entries of the next batches.
    spare: Mutex<Vec<Vec<u8>>>,
    submitted: AtomicU64,
    written: AtomicU64,
    durable: AtomicU64,
    indexed: AtomicU64,
    unindexed_load: AtomicU64,
    /// The shards to wake when the store has made progress.
    watchers: Mutex<Vec<(u8, BrokerId)>>,
    /// For each kind of [`Growth`], the position at which the disk has no more room for it.
    limits: [AtomicU64; 2],
    /// The position from which brokers wait until the room has been measured again.
    pause_at: AtomicU64,
    capacity: AtomicU64,
    is_stalled: AtomicBool,
}

/// Why something is about to take space on the disk.
#[derive(Clone, Copy)]
pub(crate) enum Growth {
    /// A new message, session, subscription or will.
    New,
    /// What an existing session must log in order to take its messages. It is refused later than the rest.
    Draining,
}

/// The room on the store's disk, in bytes.
#[derive(Clone, Copy)]
pub struct DiskRoom {
    /// The position in the journal up to which these figures count all entries as written.
    pub at: u64,
    pub for_new_state: u64,
    pub for_draining: u64,
    /// Where other logs share the room: what may be logged before it has to be measured again. Otherwise `u64::MAX`.
    pub before_pause: u64,
    /// What the store could hold if it were empty.
    pub capacity: u64,
}

/// For the store.
impl Journal {
    pub(crate) fn new(shard_waker: ShardWaker) -> Self {
        Self {
            open: Mutex::default(),
            committer: Mutex::new(Waker::noop().clone()),
            shard_waker,
            spare: Mutex::default(),
            submitted: AtomicU64::new(0),
            written: AtomicU64::new(0),
            durable: AtomicU64::new(0),
            indexed: AtomicU64::new(0),
            unindexed_load: AtomicU64::new(0),
            watchers: Mutex::default(),
            limits: [u64::MAX; 2].map(AtomicU64::new),
            pause_at: AtomicU64::new(u64::MAX),
            capacity: AtomicU64::new(u64::MAX),
            is_stalled: AtomicBool::new(false),
        }
    }

    /// `waker` is woken each time that [`Self::urgency`] goes up.
    pub fn set_committer(&self, waker: Waker) {
        *self.committer.lock() = waker;
    }

    pub fn urgency(&self) -> Urgency {
        self.open.lock().urgency()
    }

    /// Makes the urgency [`Urgency::Now`] until the next [`Self::take`].
    pub fn interrupt(&self) {
        self.open.lock().is_interrupted = true;
        self.committer.lock().wake_by_ref();
    }

    /// Takes all that has been submitted.
    pub fn take(&self) -> Option<Batch> {
        let mut open = self.open.lock();
        open.is_interrupted = false;
        if open.is_empty() {
            return None;
        }
        let mut batch = std::mem::take(&mut *open);
        open.entries = self.spare.lock().pop().unwrap_or_default();
        batch.set_end(self.submitted.load(Ordering::Relaxed));
        Some(batch)
    }

    /// Gives back a batch's buffer, so that a later batch need not grow its own.
    pub fn recycle(&self, mut entries: Vec<u8>) {
        entries.clear();
        entries.shrink_to(BEHIND_AT_LOAD as usize);
        let mut spare = self.spare.lock();
        let spare_bytes: usize = spare.iter().map(Vec::capacity).sum();
        if spare.len() < SPARE_BUFFERS && entries.capacity() > 0 && spare_bytes < BEHIND_AT_LOAD as usize {
            spare.push(entries);
        }
    }

    /// Reports a batch as written. If it was awaited, the store must also have made it durable.
    pub fn confirm(&self, confirmation: Confirmation) {
        self.written.store(confirmation.end, Ordering::Release);
        if confirmation.is_awaited() {
            self.durable.store(confirmation.end, Ordering::Release);
            self.wake(confirmation.waiters);
        }
        self.wake_watchers();
    }

    /// Reports a batch as indexed. The sizes that it has changed must have been given to
    /// [`crate::Partition::report_storage`] first.
    pub fn settle(&self, settlement: Settlement) {
        for (storage, unindexed) in settlement.charges {
            storage.settle(unindexed);
            let before = self.unindexed_load.fetch_sub(unindexed.load, Ordering::Release);
            debug_assert!(before >= unindexed.load, "a submission is settled once");
        }
        self.indexed.store(settlement.end, Ordering::Release);
        self.wake_watchers();
    }

    /// Adds entries that the store has made itself, and returns the position after them.
    pub fn submit_entries(&self, entries: &[u8]) -> u64 {
        self.submit(Submission { entries, requests: &mut Vec::new(), waiter: None, charge: None })
    }

    pub fn set_room(&self, room: DiskRoom) {
        for (limit, bytes) in self.limits.iter().zip([room.for_new_state, room.for_draining]) {
            // Without room, not even an empty entry fits.
            limit.store(if bytes == 0 { 0 } else { room.at.saturating_add(bytes) }, Ordering::Relaxed);
        }
        self.capacity.store(room.capacity, Ordering::Relaxed);
        let pause_at = room.at.saturating_add(room.before_pause);
        if self.pause_at.swap(pause_at, Ordering::Relaxed) < pause_at {
            self.wake_watchers();
        }
    }

    /// Records whether commits are failing for lack of space, and returns the previous value.
    pub fn set_stalled(&self, is_stalled: bool) -> bool {
        self.is_stalled.swap(is_stalled, Ordering::Relaxed)
    }

    /// Whether a shard is waiting for the store to catch up.
    pub fn is_watched(&self) -> bool {
        !self.watchers.lock().is_empty()
    }

    fn wake_watchers(&self) {
        let watchers = std::mem::take(&mut *self.watchers.lock());
        self.wake(watchers);
    }

    fn wake(&self, mut shards: Vec<(u8, BrokerId)>) {
        shards.sort_unstable();
        shards.dedup();
        for (worker, broker) in shards {
            self.shard_waker.wake(worker.into(), broker);
        }
    }
}

/// For shards.
impl Journal {
    /// Returns the position after these entries.
    pub(super) fn submit(&self, submission: Submission) -> u64 {
        if let Some((storage, unindexed)) = submission.charge {
            storage.add_load(unindexed.load);
            self.unindexed_load.fetch_add(unindexed.load, Ordering::Relaxed);
        }
        let size = submission.entries.len() as u64;
        let mut open = self.open.lock();
        let urgency_before = open.urgency();
        open.add(submission);
        let end = self.submitted.fetch_add(size, Ordering::Relaxed) + size;
        let is_more_urgent = open.urgency() != urgency_before;
        drop(open);
        if is_more_urgent {
            self.committer.lock().wake_by_ref();
        }
        end
    }

    /// For a request that no shard has made. It ignores the limit on its broker's memory.
    pub(crate) fn request(&self, kind: ReadKind, requester: Arc<dyn Requester>) {
        let queue = QueueHandle { id: QueueId::NONE, slot: 0, worker: 0, is_group: false };
        let requests = &mut vec![ReadRequest { kind, requester, queue, max_memory: u64::MAX }];
        self.submit(Submission { entries: &[], requests, waiter: None, charge: None });
    }

    /// Wakes this shard once, after the store's next step. The caller must then check again what it
    /// waits for, as that step may have come just before this call.
    pub(super) fn watch(&self, worker: u8, broker: BrokerId) {
        self.watchers.lock().push((worker, broker));
    }

    pub(super) fn submitted_position(&self) -> u64 {
        self.submitted.load(Ordering::Relaxed)
    }

    pub(super) fn durable_position(&self) -> u64 {
        self.durable.load(Ordering::Acquire)
    }

    pub(super) fn indexed_position(&self) -> u64 {
        self.indexed.load(Ordering::Acquire)
    }

    /// The bytes that wait to be written.
    pub fn backlog(&self) -> u64 {
        self.submitted_position().saturating_sub(self.written.load(Ordering::Acquire))
    }

    fn load(&self) -> u64 {
        self.backlog().max(self.unindexed_load.load(Ordering::Acquire))
    }

    /// Whether a broker must wait before it logs more. Only those that load the store have to.
    #[inline]
    pub(super) fn is_behind_for(&self, storage: &Storage) -> bool {
        let load = self.load();
        (load >= BEHIND_AT_LOAD && (storage.load() >= SMALL_LOAD || load >= OVERLOAD_AT_LOAD))
            || self.submitted_position() >= self.pause_at.load(Ordering::Relaxed)
    }

    /// Whether commits are failing for lack of space.
    pub fn is_stalled(&self) -> bool {
        self.is_stalled.load(Ordering::Relaxed)
    }

    /// Whether anything that needs the log would wait too long.
    pub fn is_overloaded(&self) -> bool {
        self.load() >= OVERLOAD_AT_LOAD || self.is_stalled()
    }

    /// What the store could hold if it were empty.
    pub fn capacity(&self) -> u64 {
        self.capacity.load(Ordering::Relaxed)
    }

    /// The bytes that still fit on the disk.
    #[inline]
    pub(crate) fn room(&self, growth: Growth) -> u64 {
        self.limits[growth as usize].load(Ordering::Relaxed).saturating_sub(self.submitted_position())
    }
}
