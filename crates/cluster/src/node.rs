//! A node: what it is made of, and how it starts and leaves.

use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use weirmq_api::Stores;
use weirmq_api::cluster::ClusterStatus;
use weirmq_engine::{Clock, IdSpace, Partition, Time};
use weirmq_net::{NodeId, WorkerPool};
use weirmq_registry::{Hosting, Metadata, Registry};
use weirmq_store::{MetadataStore, ScratchDir, Snapshot, Stamp, StoreHandle, StoreStats};

use crate::error::Result;
use crate::identity::IdentityFile;
use crate::link::LinkKeys;
use crate::metadata::SharedMetadata;
use crate::supervisor::{DiskClaims, Member, Supervisor};
use crate::{Cluster, Peers, RUNTIME, Secrets};

/// How often the shared metadata is fetched. Changes through the API do not wait for it.
const FOLLOW_INTERVAL: Duration = Duration::from_millis(500);

/// How often the node writes down how far the streams have come.
const SAVE_INTERVAL: Duration = Duration::from_secs(1);

/// How the others know a node.
pub struct NodeIdentity {
    name: String,
    address: SocketAddr,
    /// See [`Member::lock`].
    lock: String,
}

impl NodeIdentity {
    /// `address` is that of its link. This process must hold the lock on `data_dir`.
    pub fn new(name: String, address: SocketAddr, data_dir: &Path) -> io::Result<Self> {
        // One process at a time holds this file's lock. A copy of the data directory has another inode.
        let file = fs::metadata(data_dir.join("lock"))?;
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")
            .unwrap_or_else(|_| weirmq_registry::random_secret());
        let lock = format!("{}/{}/{}/{}", address.ip(), boot.trim(), file.dev(), file.ino());
        Ok(Self { name, address, lock })
    }
}

/// What a node has in common with a single server.
pub struct NodeParts {
    /// The one that the workers were made with. The node's partitions are its siblings.
    pub partition: Arc<Partition>,
    pub workers: WorkerPool,
    pub hosting: Hosting,
    /// For working copies.
    pub folder: PathBuf,
}

/// What the supervisor, the partitions' threads and the API share.
pub(crate) struct NodeShared {
    pub cluster: Cluster,
    pub registry: Arc<Registry>,
    pub metadata: Arc<SharedMetadata>,
    /// A partition without a lease, for the brokers that run on other nodes.
    pub idle: Arc<Partition>,
    pub workers: WorkerPool,
    pub clock: Clock,
    pub folder: PathBuf,
    pub max_disk: Mutex<Option<u64>>,
    pub disk_claims: DiskClaims,
    /// Of the partitions that run here.
    pub stores: Mutex<Vec<StoreHandle>>,
    pub is_leaving: AtomicBool,
    /// Wakes the supervisor.
    pub changed: Notify,
}

impl NodeShared {
    pub fn now(&self) -> Time {
        self.clock.at(Instant::now())
    }

    /// If it fails, as on a full disk, the file still names the cluster and an earlier state of its streams.
    pub fn save_identity(&self) {
        if let Err(error) = self.cluster.identity.save(&self.cluster.streams) {
            tracing::debug!("{error}");
        }
    }
}

pub struct Node {
    shared: Arc<NodeShared>,
    status: watch::Receiver<Arc<ClusterStatus>>,
    supervisor: Option<Supervisor>,
    running: Option<JoinHandle<Result<()>>>,
}

impl Node {
    /// Deletes the working copies that an earlier run has left.
    pub fn clear_folder(folder: &Path) -> Result<()> {
        IdentityFile::clear_folder(folder)
    }

    /// Reads the shared metadata, which may take a while. The node is not a member until it starts.
    pub fn new(cluster: Cluster, identity: NodeIdentity, parts: NodeParts) -> Result<Self> {
        let NodeParts { partition, workers, hosting, folder } = parts;
        let clock = Clock::new(Instant::now(), cluster.streams.config.time_at(weirmq_store::wall_clock()));
        partition.resume_after(0, Stamp::now(clock).time);
        let local = Arc::new(MetadataStore::open(ScratchDir::create(&folder, "directory")?)?);
        let metadata = Arc::new(SharedMetadata::new(&cluster, Arc::clone(&local)));
        let replicated = Metadata::replicated(local, Arc::clone(&metadata) as _);
        let idle = partition.sibling(IdSpace::part(0, 1, 0), Time(0));
        let registry = Arc::new(Registry::join(&replicated, &idle, cluster.streams.logs.len(), &hosting)?);
        let shared = Arc::new(NodeShared {
            cluster,
            registry,
            metadata,
            idle,
            workers,
            clock,
            folder,
            max_disk: Mutex::default(),
            disk_claims: DiskClaims::default(),
            stores: Mutex::default(),
            is_leaving: AtomicBool::new(false),
            changed: Notify::new(),
        });
        let NodeIdentity { name, address, lock } = identity;
        let me = Member {
            id: NodeId(0),
            name,
            address,
            version: env!("CARGO_PKG_VERSION").into(),
            lock,
            is_leaving: false,
            is_standby: false,
        };
        let (supervisor, status) = Supervisor::new(Arc::clone(&shared), me);
        Ok(Self { shared, status, supervisor: Some(supervisor), running: None })
    }

    pub fn registry(&self) -> Arc<Registry> {
        Arc::clone(&self.shared.registry)
    }

    pub fn stores(&self) -> Arc<dyn Stores> {
        Arc::clone(&self.shared) as _
    }

    pub fn clock(&self) -> Clock {
        self.shared.clock
    }

    pub fn secrets(&self) -> &Secrets {
        &self.shared.cluster.streams.config.secrets
    }

    /// It must be called on the runtime that serves HTTP.
    pub fn peers(&self) -> Result<Peers> {
        Ok(Peers::new(
            self.status.clone(),
            LinkKeys::new(self.secrets())?,
            self.registry(),
            self.shared.workers.clone(),
        ))
    }

    /// Becomes a member of the cluster. The workers must be running.
    pub fn start(&mut self) {
        self.running = self.supervisor.take().map(|supervisor| RUNTIME.spawn(supervisor.run()));
        let shared = Arc::downgrade(&self.shared);
        let status = self.status.clone();
        thread::Builder::new()
            .name("metadata".into())
            .spawn(move || follow_metadata(&shared, &status))
            .expect("a thread can be started");
        let shared = Arc::downgrade(&self.shared);
        let keep_saving = move || {
            while shared.upgrade().inspect(|shared| shared.save_identity()).is_some() {
                thread::sleep(SAVE_INTERVAL);
            }
        };
        thread::Builder::new().name("identity".into()).spawn(keep_saving).expect("a thread can be started");
    }

    /// Has it hand its partitions over. It has done so once [`Self::ended`] is ready.
    pub fn leave(&self) {
        self.shared.is_leaving.store(true, Ordering::Relaxed);
        self.shared.changed.notify_one();
    }

    /// Before [`Self::leave`], it ends only if this machine's disk fails or NATS loses data.
    pub async fn ended(&mut self) -> Result<()> {
        let Some(running) = &mut self.running else { return Ok(()) };
        let outcome = running.await.expect("the supervisor does not panic");
        self.running = None;
        outcome
    }
}

/// Keeps the registry up to date until the node is dropped. The coordinator also compacts the stream.
fn follow_metadata(shared: &Weak<NodeShared>, status: &watch::Receiver<Arc<ClusterStatus>>) {
    while let Some(shared) = shared.upgrade() {
        let is_coordinator = status.borrow().is_coordinator();
        let outcome = shared.registry.refresh().map_err(crate::Error::from);
        match outcome.and_then(|()| if is_coordinator { shared.metadata.compact() } else { Ok(()) }) {
            Err(error)
                if !(error.is_transient()
                    || matches!(error, crate::Error::LeaseLapsed | crate::Error::NoStream(_))) =>
            {
                tracing::error!("this node's copy of the metadata store is out of date: {error}")
            }
            _ => {}
        }
        drop(shared);
        thread::sleep(FOLLOW_INTERVAL);
    }
}

impl Stores for NodeShared {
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
        for store in self.stores.lock().iter() {
            store.set_max_disk(max_disk);
        }
    }

    fn snapshot(&self) -> Result<Snapshot, weirmq_registry::Error> {
        Ok(crate::backup::merge_logs(self)?)
    }
}
