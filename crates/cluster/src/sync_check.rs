//! Making sure that every NATS server syncs a write before it acknowledges it.
//!
//! A server has a new id at each start, and cannot change `sync_interval` while it runs. So each id is
//! verified once, and a server that returns is verified again.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_nats::connection::State;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::time::sleep;

use crate::error::{Error, Result};
use crate::monitor::Monitors;
use crate::nats::{OLDEST_VERSION, is_new_enough};

/// How long a server that has returned can go unnoticed.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// The last check stands for this long while no monitor answers. It outlasts leaving a server that has frozen.
const SILENCE_TIME: Duration = Duration::from_secs(10);
const WAIT_STEP: Duration = Duration::from_millis(20);

/// What `/routez` says: one server, and those that it is connected to.
#[derive(Deserialize)]
struct Routez {
    server_id: String,
    routes: Option<Vec<Route>>,
}

#[derive(Deserialize)]
struct Route {
    remote_id: String,
    #[serde(default)]
    remote_name: String,
}

/// What `/varz` says.
#[derive(Deserialize)]
struct Varz {
    server_id: String,
    server_name: String,
    version: String,
    #[serde(default)]
    jetstream: JetStream,
}

#[derive(Default, Deserialize)]
struct JetStream {
    /// `None` on a server without JetStream.
    config: Option<JetStreamConfig>,
}

#[derive(Deserialize)]
struct JetStreamConfig {
    #[serde(default)]
    sync_always: bool,
}

impl Varz {
    fn fault(&self) -> Option<String> {
        let Self { server_name: name, version, .. } = self;
        let config = self.jetstream.config.as_ref()?;
        if !is_new_enough(version) {
            return Some(format!(
                "the NATS server {name:?} has version {version:?}, which does not sync its Raft log whatever \
                 sync_interval says. Upgrade it to {OLDEST_VERSION} or later"
            ));
        }
        (!config.sync_always).then(|| {
            format!(
                "the NATS server {name:?} acknowledges what a power cut would lose. Put `sync_interval: always` in \
                 its jetstream block and restart it, or accept that loss with durability = \"os\""
            )
        })
    }
}

#[derive(Default)]
struct CheckResult {
    /// The ids of the servers that are known to sync. None is forgotten, because a server that one answer leaves out
    /// may be frozen by the next, and could not be verified again.
    verified: HashSet<String>,
    fault: Option<String>,
    /// The fault is a server that does not sync, and not one that has yet to answer.
    is_fault_certain: bool,
    answered_at: Option<Instant>,
}

struct Checker {
    client: async_nats::Client,
    monitors: Arc<Monitors>,
    result: Mutex<CheckResult>,
}

/// It keeps checking for as long as a clone of it exists.
#[derive(Clone, Default)]
pub(crate) struct SyncCheck(Option<Arc<Checker>>);

impl SyncCheck {
    /// Fails unless every server syncs now. Without `monitors`, any setting is accepted.
    pub async fn start(client: &async_nats::Client, monitors: Option<Arc<Monitors>>) -> Result<Self> {
        let Some(monitors) = monitors else { return Ok(Self::default()) };
        let checker = Arc::new(Checker { client: client.clone(), monitors, result: Mutex::default() });
        checker.check().await;
        let weak = Arc::downgrade(&checker);
        let check = Self(Some(checker));
        check.verify()?;
        tokio::spawn(async move {
            while let Some(checker) = weak.upgrade() {
                sleep(CHECK_INTERVAL).await;
                checker.check().await;
            }
        });
        Ok(check)
    }

    /// What the last check has found wrong, and how to fix it.
    pub fn fault(&self) -> Option<String> {
        self.0.as_ref()?.result.lock().fault.clone()
    }

    pub fn has_unsynced_server(&self) -> bool {
        self.0.as_ref().is_some_and(|checker| checker.result.lock().is_fault_certain)
    }

    fn verify(&self) -> Result<()> {
        let Some(checker) = &self.0 else { return Ok(()) };
        let connected = checker.client.server_info().server_id;
        let result = checker.result.lock();
        match &result.fault {
            Some(fault) => Err(Error::SyncUnverified(fault.clone())),
            None if result.verified.contains(&connected) => Ok(()),
            None => {
                Err(Error::SyncUnverified("the NATS server's sync_interval has yet to be verified".into()))
            }
        }
    }

    /// Waits until every server is known to sync, for as long as `may_wait` says.
    pub async fn wait(&self, may_wait: impl Fn() -> bool) -> Result<()> {
        loop {
            match self.verify() {
                Err(_) if may_wait() => sleep(WAIT_STEP).await,
                outcome => return outcome,
            }
        }
    }
}

impl Checker {
    async fn check(&self) {
        let routes = self.monitors.ask::<Routez>("routez").await;
        if self.client.connection_state() != State::Connected {
            return;
        }
        let connected = self.client.server_info();
        let Some(mut running) = running_servers(routes.found, &connected.server_id) else {
            let mut result = self.result.lock();
            if result.answered_at.is_none_or(|at| at.elapsed() > SILENCE_TIME) {
                result.fault = Some(unknown(&connected.server_name, &routes.failures));
            }
            return;
        };
        let mut verified = self.result.lock().verified.clone();
        running.retain(|id, _| !verified.contains(id));
        let mut unsynced = None;
        let mut unanswered = None;
        if !running.is_empty() {
            let answers = self.monitors.ask::<Varz>("varz").await;
            for (id, name) in running {
                match answers.found.iter().find(|varz| varz.server_id == id).map(Varz::fault) {
                    Some(None) => {
                        verified.insert(id);
                    }
                    Some(wrong) => unsynced = wrong,
                    None => unanswered = Some(unknown(&name, &answers.failures)),
                }
            }
        }
        *self.result.lock() = CheckResult {
            verified,
            is_fault_certain: unsynced.is_some(),
            fault: unsynced.or(unanswered),
            answered_at: Some(Instant::now()),
        };
    }
}

/// The names of the servers in one NATS cluster with the server `connected`, by id. `None` if none of them
/// has answered.
fn running_servers(answers: Vec<Routez>, connected: &str) -> Option<BTreeMap<String, String>> {
    let mut running = BTreeMap::new();
    for Routez { server_id, routes } in answers {
        let routes = routes.unwrap_or_default();
        if server_id == connected || routes.iter().any(|route| route.remote_id == connected) {
            running.entry(server_id.clone()).or_insert(server_id);
            running.extend(routes.into_iter().map(|route| (route.remote_id, route.remote_name)));
        }
    }
    Some(running).filter(|running| !running.is_empty())
}

fn unknown(name: &str, failures: &[String]) -> String {
    let failures = if failures.is_empty() { String::new() } else { format!(" ({})", failures.join("; ")) };
    format!(
        "the sync_interval of the NATS server {name:?} is unknown, because no address in cluster.monitor answers \
         for it{failures}. Give it a monitoring port, such as `http: 8222`, and list that there"
    )
}
