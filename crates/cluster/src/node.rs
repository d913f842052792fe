//! A node: what it is made of, and how it starts and leaves.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use weirmq_api::backup::BackupError;
use weirmq_api::cluster::{Stores, View};
use weirmq_engine::{Clock, IdSpace, Partition, Time};
use weirmq_net::{NodeId, WorkerPool};
use weirmq_registry::{Hosting, Registry, Rows};
use weirmq_store::{MetadataStore, ScratchDir, Snapshot, StoreHandle, StoreStats};

use crate::error::Result;
use crate::membership::Member;
use crate::metadata::SharedDirectory;
use crate::supervisor::Supervisor;
use crate::{Cluster, RUNTIME};

/// How often the directory is read. Changes through the API do not wait for it.
const FOLLOW_INTERVAL: Duration = Duration::from_millis(500);

/// How the others know a node.
pub struct Identity {
    pub name: String,
    pub address: SocketAddr,
    /// No two processes that run at once may have the same. A node replaces one with its own at once.
    pub lock: String,
}

/// What a node has in common with a single server.
pub struct Parts {
    pub host: Arc<Partition>,
    pub remote: WorkerPool,
    pub clock: Clock,
    pub hosting: Hosting,
    /// For working copies.
    pub folder: PathBuf,
}

pub(crate) struct Shared {
    pub cluster: Cluster,
    pub registry: Arc<Registry>,
    pub directory: Arc<SharedDirectory>,
    /// The host of the brokers that run elsewhere.
    pub idle: Arc<Partition>,
    pub remote: WorkerPool,
    pub clock: Clock,
    pub folder: PathBuf,
    pub max_disk: Mutex<Option<u64>>,
    /// Of the partitions that run here.
    pub stores: Mutex<Vec<StoreHandle>>,
    pub is_leaving: AtomicBool,
    /// Wakes the supervisor.
    pub changed: Notify,
}

impl Shared {
    pub fn now(&self) -> Time {
        self.clock.at(Instant::now())
    }
}

pub struct Node {
    shared: Arc<Shared>,
    view: watch::Receiver<Arc<View>>,
    supervisor: Option<Supervisor>,
    running: Option<JoinHandle<Result<()>>>,
}

impl Node {
    /// Reads the directory, which may take a while. The node is not in the roster until it starts.
    pub fn new(cluster: Cluster, Identity { name, address, lock }: Identity, parts: Parts) -> Result<Self> {
        let Parts { host, remote, clock, hosting, folder } = parts;
        let local = Arc::new(MetadataStore::open(ScratchDir::create(&folder, "directory")?)?);
        let directory = Arc::new(SharedDirectory::new(
            cluster.directory.clone(),
            cluster.sync_check.clone(),
            Arc::clone(&local),
        ));
        let (rows, idle) = (
            Rows { local, upstream: Some(Arc::clone(&directory) as _) },
            host.sibling(IdSpace::part(0, 1, 0), Time(0)),
        );
        let registry = Arc::new(Registry::join(&rows, &idle, cluster.charter.partitions, &hosting)?);
        let (max_disk, stores, is_leaving, changed) = Default::default();
        let shared = Arc::new(Shared {
            cluster,
            registry,
            directory,
            idle,
            remote,
            clock,
            folder,
            max_disk,
            stores,
            is_leaving,
            changed,
        });
        let (id, version) = (NodeId(crate::random()), env!("CARGO_PKG_VERSION").into());
        let me = Member { id, name, address, version, lock, is_leaving: false, renewals: 0 };
        let (supervisor, view) = Supervisor::new(Arc::clone(&shared), me);
        Ok(Self { shared, view, supervisor: Some(supervisor), running: None })
    }

    pub fn registry(&self) -> Arc<Registry> {
        Arc::clone(&self.shared.registry)
    }

    pub fn stores(&self) -> Arc<dyn Stores> {
        Arc::clone(&self.shared) as _
    }

    pub fn view(&self) -> watch::Receiver<Arc<View>> {
        self.view.clone()
    }

    /// Joins the roster. The workers must be running.
    pub fn start(&mut self) {
        self.running = self.supervisor.take().map(|supervisor| RUNTIME.spawn(supervisor.run()));
        let (shared, view) = (Arc::downgrade(&self.shared), self.view());
        thread::Builder::new()
            .name("directory".into())
            .spawn(move || follow(&shared, &view))
            .expect("a thread can be started");
    }

    /// Has it hand its partitions over. It has done so once [`Self::ended`] is ready.
    pub fn leave(&self) {
        self.shared.is_leaving.store(true, Ordering::Relaxed);
        self.shared.changed.notify_one();
    }

    /// Before [`Self::leave`], it ends only if this machine's disk fails.
    pub async fn ended(&mut self) -> Result<()> {
        let Some(running) = &mut self.running else { return Ok(()) };
        let outcome = running.await.expect("the supervisor does not panic");
        self.running = None;
        outcome
    }
}

fn follow(shared: &Weak<Shared>, view: &watch::Receiver<Arc<View>>) {
    while let Some(shared) = shared.upgrade() {
        let is_coordinator = view.borrow().is_coordinator();
        let outcome = shared.registry.refresh().map_err(crate::Error::from);
        match outcome.and_then(|()| if is_coordinator { shared.directory.compact() } else { Ok(()) }) {
            Err(error) if !(error.may_pass() || matches!(error, crate::Error::Lapsed)) => {
                tracing::error!("this node's copy of the directory is out of date: {error}")
            }
            _ => {}
        }
        drop(shared);
        thread::sleep(FOLLOW_INTERVAL);
    }
}

impl Stores for Shared {
    /// The room is that of the partition with the least.
    fn stats(&self) -> StoreStats {
        let add = |sum: StoreStats, one: StoreStats| StoreStats {
            log_bytes: sum.log_bytes + one.log_bytes,
            live_bytes: sum.live_bytes + one.live_bytes,
            room: sum.room.min(one.room),
            commits: sum.commits + one.commits,
            is_stalled: sum.is_stalled || one.is_stalled,
        };
        self.stores.lock().iter().map(StoreHandle::stats).reduce(add).unwrap_or_default()
    }

    fn set_max_disk(&self, max_disk: Option<u64>) {
        *self.max_disk.lock() = max_disk;
        self.stores.lock().iter().for_each(|store| store.set_max_disk(max_disk));
    }

    fn snapshot(&self) -> Result<Snapshot, BackupError> {
        Ok(crate::backup::join_logs(self).map_err(weirmq_registry::Error::from)?)
    }
}
