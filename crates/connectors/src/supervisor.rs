//! The connectors that this node runs.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tokio_util::task::AbortOnDropHandle;
use weirmq_engine::{Broker, BrokerId, CONNECTOR_PREFIX, CredentialId};
use weirmq_net::WorkerPool;
use weirmq_outbound::Dialler;

use crate::connector::Connector;
use crate::local::Local;
use crate::status::{State, Status};

const COUNT_INTERVAL: Duration = Duration::from_secs(1);

/// It is not that of hooks and keys, so that no login waits behind a batch.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| weirmq_outbound::new_runtime("connectors"));

pub struct Supervisor {
    pool: WorkerPool,
    dialler: Arc<Dialler>,
    /// `None` once the server is stopping.
    running: Mutex<Option<HashMap<CredentialId, Running>>>,
}

struct Running {
    connector: Arc<Connector>,
    local: Local,
    task: AbortOnDropHandle<Infallible>,
    /// Held during a test, so that tests cannot open many connections at once.
    testing: Arc<tokio::sync::Mutex<()>>,
}

impl Supervisor {
    pub fn new(pool: WorkerPool, dialler: Arc<Dialler>) -> Self {
        Self { pool, dialler, running: Mutex::new(Some(HashMap::new())) }
    }

    /// Starts, restarts and stops tasks until just these run. Gives the brokers of those that it has started.
    pub fn update<'a>(
        &self,
        wanted: impl Iterator<Item = (&'a Arc<Broker>, &'a Arc<Connector>)>,
    ) -> Vec<Arc<Broker>> {
        let mut running = self.running.lock();
        let Some(running) = running.as_mut() else { return Vec::new() };
        let mut earlier = std::mem::take(running);
        let mut started = Vec::new();
        for (broker, connector) in wanted {
            let is_same = |old: &Running| {
                Arc::ptr_eq(&old.connector, connector) && Arc::ptr_eq(&old.local.broker, broker)
            };
            let new = match earlier.remove(&connector.id()) {
                Some(old) if is_same(&old) => old,
                old => {
                    started.push(Arc::clone(broker));
                    self.start(broker, connector, old)
                }
            };
            running.insert(connector.id(), new);
        }
        started
    }

    /// Stops all tasks for good.
    pub fn stop(&self) {
        *self.running.lock() = None;
    }

    /// `None` if this node does not run it.
    pub fn status(&self, connector: CredentialId) -> Option<Arc<Status>> {
        Some(Arc::clone(&self.running.lock().as_ref()?.get(&connector)?.local.status))
    }

    /// Of those that it runs, each with its broker.
    pub fn statuses(&self) -> Vec<(BrokerId, Arc<Status>)> {
        let running = self.running.lock();
        let all = running.iter().flat_map(HashMap::values);
        all.map(|Running { local, .. }| (local.broker.id(), Arc::clone(&local.status))).collect()
    }

    /// Reaches the far side once, and sends it no message. It gives a sentence, or why it has failed.
    pub async fn test(&self, broker: Arc<Broker>, connector: Arc<Connector>) -> Result<String, String> {
        let find = |all: &HashMap<_, Running>| {
            all.get(&connector.id()).map(|one| (Arc::clone(&one.local.status), Arc::clone(&one.testing)))
        };
        let (status, testing) =
            self.running.lock().as_ref().and_then(find).ok_or("its broker is suspended or moving")?;
        let _testing = testing.lock().await;
        let dialler = Arc::clone(&self.dialler);
        let test = RUNTIME.spawn(async move { connector.test(&dialler, &broker, &status).await });
        AbortOnDropHandle::new(test).await.map_err(|error| error.to_string())?
    }

    fn start(&self, broker: &Arc<Broker>, connector: &Arc<Connector>, old: Option<Running>) -> Running {
        let client_id = connector.session().client_id.as_str();
        let label = || {
            format!("the connector {} of the broker {}", &client_id[CONNECTOR_PREFIX.len()..], broker.name())
        };
        let (status, old_task) = old.map(|old| (old.local.status, old.task)).unzip();
        let status = status.unwrap_or_else(|| Arc::new(Status::new(label())));
        let state = if connector.is_paused() { State::Paused } else { State::Retrying };
        old_task.iter().for_each(AbortOnDropHandle::abort);
        status.restart(state, connector.secrets().into());
        let local = Local {
            pool: self.pool.clone(),
            broker: Arc::clone(broker),
            id: connector.id(),
            client_id: client_id.into(),
            status,
        };
        let parts = (Arc::clone(connector), Arc::clone(&self.dialler), local.clone());
        let task = RUNTIME.spawn(async move {
            let (connector, dialler, local) = parts;
            // Until it has ended, it may still change the status.
            if let Some(old_task) = old_task {
                let _ = old_task.await;
                local.status.restart(state, connector.secrets().into());
            }
            tokio::select! {
                never = count_queue(&local) => never,
                never = connector.run(&dialler, &local), if !connector.is_paused() => never,
            }
        });
        Running {
            connector: Arc::clone(connector),
            local,
            task: AbortOnDropHandle::new(task),
            testing: Arc::default(),
        }
    }
}

/// The first visit also makes the shard, and so the session, if the broker had none on that worker.
async fn count_queue(local: &Local) -> Infallible {
    loop {
        let client_id = Arc::clone(&local.client_id);
        let counted = local.on_shard(move |shard, _| {
            shard.is_reviewed().then(|| shard.view().client(&client_id).map_or(0, |client| client.pending()))
        });
        if let Ok(count) = counted.await {
            local.status.queued.store(count, Relaxed);
        }
        tokio::time::sleep(COUNT_INTERVAL).await;
    }
}
