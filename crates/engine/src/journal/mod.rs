//! Where the engine meets the store.
//!
//! Shards write [`Entry`] values and [`Request`]s into their host's [`Journal`]. The store takes
//! them in [`Batch`]es, makes them durable, confirms that, and answers the requests by mail.
//!
//! A shard submits before it posts and before any output leaves. So the log has every cause
//! before its effect, whichever workers they happened on.

mod entry;
pub(crate) mod facts;
mod request;
mod saved;
mod scribe;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

pub use self::entry::{Body, Entries, Entry, Flight, MessageId, Origin, StoredCopy, Undecodable, encode};
pub use self::facts::{HEADER_KEY, retained_key};
pub use self::request::{Ask, Fetched, Reply, Request, Spans};
pub use self::saved::{Fact, SavedBroker, SavedQueue};
pub(crate) use self::scribe::{Mark, Scribe, Waiter};
use crate::meter::Storage;
use crate::{BrokerId, Host};

/// Publishes that need the log are paused while this much waits to be written.
const PAUSE_AT_BYTES: u64 = 4 << 20;
/// All that needs the log waits or is refused from here on. Only a disk that has stalled gets here.
const OVERLOAD_AT_BYTES: u64 = 64 << 20;
/// How long entries that nobody waits for are left to gather company.
const LAZY_DELAY: Duration = Duration::from_millis(2);

/// Positions here count the bytes submitted since the server started.
pub struct Journal {
    open: Mutex<Batch>,
    arrived: Condvar,
    submitted: AtomicU64,
    written: AtomicU64,
    kept: AtomicU64,
    /// New messages are taken up to this position.
    limit: AtomicU64,
}

/// All that was submitted between two calls of [`Journal::take`].
#[derive(Default)]
pub struct Batch {
    /// Whole entries. They must reach the log together or not at all.
    pub entries: Vec<u8>,
    /// To be answered once the entries have been applied.
    pub requests: Vec<Request>,
    waiters: Vec<(u8, BrokerId)>,
    /// What the entries add to brokers whose storage is limited.
    charges: Vec<(Arc<Storage>, u64)>,
    end: u64,
    is_interrupted: bool,
}

impl Batch {
    /// Whether an acknowledgement is waiting for all entries so far to be durable.
    pub fn is_awaited(&self) -> bool {
        !self.waiters.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.requests.is_empty() && self.waiters.is_empty()
    }

    /// Call this once [`Host::report_storage`] has been told of what the entries have changed.
    pub fn settle_charges(&mut self) {
        self.charges
            .drain(..)
            .for_each(|(storage, bytes)| _ = storage.unreported.fetch_sub(bytes, Ordering::Release));
    }

    fn is_urgent(&self) -> bool {
        self.is_awaited() || !self.requests.is_empty() || self.is_interrupted
    }
}

impl Default for Journal {
    fn default() -> Self {
        let (open, arrived, submitted, written, kept) = Default::default();
        Self { open, arrived, submitted, written, kept, limit: AtomicU64::new(u64::MAX) }
    }
}

/// The store's side.
impl Journal {
    /// Replaces `batch` with what has been submitted, waiting up to `patience` for anything.
    pub fn take(&self, batch: &mut Batch, patience: Duration) {
        batch.entries.clear();
        batch.entries.shrink_to(PAUSE_AT_BYTES as usize);
        batch.requests.clear();
        batch.waiters.clear();
        batch.is_interrupted = false;
        let mut open = self.open.lock();
        if !patience.is_zero() {
            let deadline = Instant::now() + patience;
            self.arrived.wait_while_until(&mut open, |open| open.is_empty() && !open.is_urgent(), deadline);
            if !open.is_empty() {
                self.arrived.wait_while_for(&mut open, |open| !open.is_urgent(), LAZY_DELAY);
            }
        }
        std::mem::swap(batch, &mut open);
        batch.end = self.submitted.load(Ordering::Relaxed);
    }

    /// Ends a wait in [`Self::take`].
    pub fn interrupt(&self) {
        self.open.lock().is_interrupted = true;
        self.arrived.notify_one();
    }

    /// Reports a batch as written, and as durable if it was awaited.
    pub fn confirm(&self, batch: &mut Batch, host: &Host) {
        self.written.store(batch.end, Ordering::Relaxed);
        if batch.is_awaited() {
            self.kept.store(batch.end, Ordering::Release);
            batch.waiters.sort_unstable();
            batch.waiters.dedup();
            batch.waiters.drain(..).for_each(|(worker, broker)| host.wake(worker.into(), broker));
        }
    }

    /// Says how many bytes of new messages fit, beyond what has been written.
    pub fn set_room(&self, bytes: u64) {
        self.limit.store(self.written.load(Ordering::Relaxed).saturating_add(bytes), Ordering::Relaxed);
    }
}

/// A shard's side.
impl Journal {
    /// Returns the position that covers these entries and all before them.
    fn submit(
        &self,
        entries: &[u8],
        requests: &mut Vec<Request>,
        waiter: Option<(u8, BrokerId)>,
        charge: Option<(Arc<Storage>, u64)>,
    ) -> u64 {
        let mut open = self.open.lock();
        let before = (open.is_empty(), open.is_urgent());
        open.entries.extend_from_slice(entries);
        open.requests.append(requests);
        open.charges.extend(charge);
        if waiter.is_some() && open.waiters.last() != waiter.as_ref() {
            open.waiters.extend(waiter);
        }
        let end = self.submitted.fetch_add(entries.len() as u64, Ordering::Relaxed) + entries.len() as u64;
        let has_news = before != (open.is_empty(), open.is_urgent());
        drop(open);
        if has_news {
            self.arrived.notify_one();
        }
        end
    }

    /// The bytes that wait to be written.
    pub fn backlog(&self) -> u64 {
        self.submitted.load(Ordering::Relaxed).saturating_sub(self.written.load(Ordering::Relaxed))
    }

    pub(crate) fn is_behind(&self) -> bool {
        self.backlog() >= PAUSE_AT_BYTES
    }

    pub fn is_overloaded(&self) -> bool {
        self.backlog() >= OVERLOAD_AT_BYTES
    }

    fn has_room_for(&self, bytes: usize) -> bool {
        self.submitted.load(Ordering::Relaxed) + bytes as u64 <= self.limit.load(Ordering::Relaxed)
    }
}
