//! What the workers share: the server as a whole, and each broker in it.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use crate::Plan;
use crate::journal::{Journal, MessageId};
use crate::mail::Mailbox;
use crate::retained::Retained;
use crate::routes::Routes;

/// The most worker threads in one server.
pub const MAX_WORKERS: usize = 128;

/// What the engine needs from the server around it.
pub struct Host {
    pub journal: Journal,
    workers: usize,
    wake: Box<dyn Fn(usize, BrokerId) + Send + Sync>,
    /// Ids of queues and messages come from one sequence.
    last_id: AtomicU64,
    recovered_id: AtomicU64,
}

impl Host {
    /// `wake(worker, broker)` must lead that worker to call [`crate::Shard::run`] for the broker.
    pub fn new(workers: usize, wake: impl Fn(usize, BrokerId) + Send + Sync + 'static) -> Arc<Self> {
        assert!((1..=MAX_WORKERS).contains(&workers), "the configuration bounds the number of workers");
        let (journal, last_id, recovered_id) = Default::default();
        Arc::new(Self { journal, workers, wake: Box::new(wake), last_id, recovered_id })
    }

    pub fn workers(&self) -> usize {
        self.workers
    }

    pub(crate) fn wake(&self, worker: usize, broker: BrokerId) {
        (self.wake)(worker, broker);
    }

    pub(crate) fn new_queue_id(&self) -> QueueId {
        QueueId(self.new_message_id(0).0)
    }

    /// Its low digits name the worker.
    #[inline]
    pub(crate) fn new_message_id(&self, worker: u8) -> MessageId {
        let step = MAX_WORKERS as u64;
        MessageId(self.last_id.fetch_add(step, Ordering::Relaxed) + step + u64::from(worker))
    }

    /// Makes all new ids higher than any in the log. It must come before the first shard.
    pub fn resume_after(&self, highest_id: u64) {
        self.recovered_id.store(highest_id, Ordering::Relaxed);
        self.last_id.store(highest_id.next_multiple_of(MAX_WORKERS as u64), Ordering::Relaxed);
    }

    /// The highest id from before the server started.
    pub(crate) fn recovered(&self) -> MessageId {
        MessageId(self.recovered_id.load(Ordering::Relaxed))
    }
}

/// Names a broker. It is never used again, unlike the broker's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BrokerId(pub u64);

impl BrokerId {
    /// The broker `default`.
    pub const DEFAULT: Self = Self(1);
}

/// One isolated space of client ids, topics and retained messages.
///
/// Code that holds both locks takes `routes` first.
pub struct Broker {
    id: BrokerId,
    pub(crate) host: Arc<Host>,
    pub(crate) plan: Plan,
    pub(crate) routes: RwLock<Routes>,
    pub(crate) retained: RwLock<Retained>,
    /// One for each worker.
    pub(crate) mailboxes: Box<[Mailbox]>,
}

impl Broker {
    pub fn new(host: &Arc<Host>, id: BrokerId, plan: Plan) -> Arc<Self> {
        Arc::new(Self {
            id,
            host: Arc::clone(host),
            plan,
            routes: RwLock::default(),
            retained: RwLock::default(),
            mailboxes: (0..host.workers).map(|_| Mailbox::default()).collect(),
        })
    }

    pub fn id(&self) -> BrokerId {
        self.id
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The worker that holds this client's session, and so must hold its connection.
    pub fn worker_of(&self, client_id: &str) -> usize {
        let hash = foldhash::quality::FixedState::with_seed(self.id.0).hash_one(client_id);
        (hash % self.host.workers as u64) as usize
    }

    /// Subscriptions now routed to; a shared group counts once.
    pub fn route_count(&self) -> usize {
        self.routes.read().len()
    }

    pub fn retained_count(&self) -> usize {
        self.retained.read().len()
    }
}

/// Names a session or a shared group. It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QueueId(pub u64);

impl QueueId {
    pub const NONE: Self = Self(0);
}

/// Names the credential that a client logged in with. It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CredentialId(pub u64);

impl CredentialId {
    pub const ANONYMOUS: Self = Self(0);
}

/// Where a session or shared group lives. Slots are reused, so the holder of one checks the id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub id: QueueId,
    pub slot: u32,
    pub worker: u8,
    pub is_group: bool,
}
