//! Where the engine meets the store.
//!
//! Shards write [`Entry`] values and [`ReadRequest`]s into their host's [`Journal`]. The store takes
//! them in [`Batch`]es, makes them durable and confirms that. It then indexes them, and answers the
//! requests by mail.
//!
//! A shard submits before it posts and before any output leaves. So the log has every cause
//! before its effect, whichever workers they happened on.

mod batch;
mod entry;
mod read;
mod recovered;
pub(crate) mod state;
pub(crate) mod storage;
mod writer;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use self::batch::Submission;
pub use self::batch::{Batch, Confirmation, Settlement};
pub use self::entry::{Body, Entries, Entry, Flight, MessageId, Origin, StoredCopy, Undecodable, encode};
pub use self::read::{Fetched, IdRanges, ReadKind, ReadRequest, ReadResponse};
pub use self::recovered::{RecoveredQueue, StateRecord};
pub use self::state::{HEADER_KEY, is_retained_key, retained_key};
pub(crate) use self::writer::{CommitSeq, JournalWriter, Waiter};
use crate::journal::storage::Storage;
use crate::{BrokerId, Partition};

/// The store is behind once its load is this much. *Load* is the bytes that wait to be written or
/// indexed, and a fixed amount for each copy among them.
const BEHIND_AT_LOAD: u64 = 4 << 20;
/// A broker with less load than this is not the cause of that, and is not paused for it.
const SMALL_LOAD: u64 = 64 << 10;
/// All that needs the log waits or is refused from here on. Only a disk that has stalled gets here.
const OVERLOAD_AT_LOAD: u64 = 64 << 20;
/// About as many batches as can wait for the indexer under load.
const SPARE_BUFFERS: usize = 8;
/// How long entries that nobody waits for are left to gather into a larger batch.
const LAZY_DELAY: Duration = Duration::from_millis(2);

/// Positions here count the bytes submitted since the server started.
pub struct Journal {
    open: Mutex<Batch>,
    arrived: Condvar,
    /// Empty buffers for the entries of the next batches.
    spare: Mutex<Vec<Vec<u8>>>,
    submitted: AtomicU64,
    written: AtomicU64,
    kept: AtomicU64,
    indexed: AtomicU64,
    unindexed_load: AtomicU64,
    /// The shards to wake when the store has made progress.
    watchers: Mutex<Vec<(u8, BrokerId)>>,
    /// By [`Growth`]: the position up to which it is taken.
    limits: [AtomicU64; 2],
    capacity: AtomicU64,
    is_stalled: AtomicBool,
}

/// Why something is about to take space on the disk.
#[derive(Clone, Copy)]
pub(crate) enum Growth {
    /// A new message, session, subscription or will.
    New,
    /// What a session that exists needs in order to take its messages. It is refused later than the rest.
    Draining,
}

/// What the store says of its disk, in bytes.
#[derive(Clone, Copy)]
pub struct DiskRoom {
    /// The position in the journal up to which these figures count all entries as written.
    pub at: u64,
    pub for_new_state: u64,
    pub for_draining: u64,
    /// What the store could hold if it were empty.
    pub capacity: u64,
}

impl Default for Journal {
    fn default() -> Self {
        Self {
            open: Mutex::default(),
            arrived: Condvar::new(),
            spare: Mutex::default(),
            submitted: AtomicU64::new(0),
            written: AtomicU64::new(0),
            kept: AtomicU64::new(0),
            indexed: AtomicU64::new(0),
            unindexed_load: AtomicU64::new(0),
            watchers: Mutex::default(),
            limits: [u64::MAX; 2].map(AtomicU64::new),
            capacity: AtomicU64::new(u64::MAX),
            is_stalled: AtomicBool::new(false),
        }
    }
}

/// The store's side.
impl Journal {
    /// Takes what has been submitted, waiting up to `patience` for anything.
    pub fn take(&self, patience: Duration) -> Option<Batch> {
        let mut open = self.open.lock();
        if !patience.is_zero() {
            let deadline = Instant::now() + patience;
            self.arrived.wait_while_until(&mut open, |open| open.is_empty() && !open.is_urgent(), deadline);
            self.arrived.wait_while_for(&mut open, |open| !open.is_empty() && !open.is_urgent(), LAZY_DELAY);
        }
        open.is_interrupted = false;
        if open.is_empty() {
            return None;
        }
        let mut batch = std::mem::take(&mut *open);
        open.entries = self.spare.lock().pop().unwrap_or_default();
        batch.set_end(self.submitted.load(Ordering::Relaxed));
        Some(batch)
    }

    /// Gives back a batch's buffer, which spares the next one from growing its own.
    pub fn recycle(&self, mut entries: Vec<u8>) {
        entries.clear();
        entries.shrink_to(BEHIND_AT_LOAD as usize);
        let mut spare = self.spare.lock();
        let kept: usize = spare.iter().map(Vec::capacity).sum();
        if spare.len() < SPARE_BUFFERS && entries.capacity() > 0 && kept < BEHIND_AT_LOAD as usize {
            spare.push(entries);
        }
    }

    /// Ends a wait in [`Self::take`].
    pub fn interrupt(&self) {
        self.open.lock().is_interrupted = true;
        self.arrived.notify_one();
    }

    /// Reports a batch as written, and as durable if it was awaited.
    pub fn confirm(&self, confirmation: Confirmation, host: &Partition) {
        self.written.store(confirmation.end, Ordering::Release);
        if confirmation.is_awaited() {
            self.kept.store(confirmation.end, Ordering::Release);
            wake(confirmation.waiters, host);
        }
        self.wake_watchers(host);
    }

    /// Reports a batch as indexed. [`Partition::report_storage`] must have been told of what it has changed.
    pub fn settle(&self, settlement: Settlement, host: &Partition) {
        for (storage, unindexed) in settlement.charges {
            storage.settle(unindexed);
            self.unindexed_load.fetch_sub(unindexed.load, Ordering::Release);
        }
        self.indexed.store(settlement.end, Ordering::Release);
        self.wake_watchers(host);
    }

    /// Adds entries of the store's own making, and returns the position that covers them.
    pub fn submit_entries(&self, entries: &[u8]) -> u64 {
        self.submit(Submission { entries, requests: &mut Vec::new(), waiter: None, charge: None })
    }

    pub fn set_room(&self, room: DiskRoom) {
        for (limit, bytes) in self.limits.iter().zip([room.for_new_state, room.for_draining]) {
            // Without room, not even an empty entry fits.
            limit.store(if bytes == 0 { 0 } else { room.at.saturating_add(bytes) }, Ordering::Relaxed);
        }
        self.capacity.store(room.capacity, Ordering::Relaxed);
    }

    /// Says whether commits are failing for lack of space. Returns what was said before.
    pub fn set_stalled(&self, is_stalled: bool) -> bool {
        self.is_stalled.swap(is_stalled, Ordering::Relaxed)
    }

    /// Whether a shard is waiting for the store to catch up.
    pub fn is_watched(&self) -> bool {
        !self.watchers.lock().is_empty()
    }

    fn wake_watchers(&self, host: &Partition) {
        let watchers = std::mem::take(&mut *self.watchers.lock());
        wake(watchers, host);
    }
}

fn wake(mut shards: Vec<(u8, BrokerId)>, host: &Partition) {
    shards.sort_unstable();
    shards.dedup();
    shards.into_iter().for_each(|(worker, broker)| host.wake(worker.into(), broker));
}

/// A shard's side.
impl Journal {
    /// Returns the position that covers these entries and all before them.
    fn submit(&self, submission: Submission) -> u64 {
        if let Some((storage, unindexed)) = submission.charge {
            storage.add_load(unindexed.load);
            self.unindexed_load.fetch_add(unindexed.load, Ordering::Relaxed);
        }
        let size = submission.entries.len() as u64;
        let mut open = self.open.lock();
        let before = (open.is_empty(), open.is_urgent());
        open.add(submission);
        let end = self.submitted.fetch_add(size, Ordering::Relaxed) + size;
        let has_news = before != (open.is_empty(), open.is_urgent());
        drop(open);
        if has_news {
            self.arrived.notify_one();
        }
        end
    }

    /// Has this shard woken once, after the store's next step. The caller must then look again at what it
    /// waits for, as that step may have come first.
    fn watch(&self, worker: u8, broker: BrokerId) {
        self.watchers.lock().push((worker, broker));
    }

    /// The bytes that wait to be written.
    pub fn backlog(&self) -> u64 {
        self.submitted.load(Ordering::Relaxed).saturating_sub(self.written.load(Ordering::Acquire))
    }

    fn load(&self) -> u64 {
        self.backlog().max(self.unindexed_load.load(Ordering::Acquire))
    }

    /// Whether a broker must wait before it logs more. Only those that load the store have to.
    #[inline]
    fn is_behind_for(&self, storage: &Storage) -> bool {
        let load = self.load();
        load >= BEHIND_AT_LOAD && (storage.load() >= SMALL_LOAD || load >= OVERLOAD_AT_LOAD)
    }

    /// Whether commits are failing for lack of space.
    pub fn is_stalled(&self) -> bool {
        self.is_stalled.load(Ordering::Relaxed)
    }

    /// Whether what needs the log would wait for too long.
    pub fn is_overloaded(&self) -> bool {
        self.load() >= OVERLOAD_AT_LOAD || self.is_stalled()
    }

    /// What the store could hold if it were empty.
    pub fn capacity(&self) -> u64 {
        self.capacity.load(Ordering::Relaxed)
    }

    /// The bytes that the disk still takes.
    #[inline]
    pub(crate) fn room(&self, growth: Growth) -> u64 {
        self.limits[growth as usize]
            .load(Ordering::Relaxed)
            .saturating_sub(self.submitted.load(Ordering::Relaxed))
    }
}
