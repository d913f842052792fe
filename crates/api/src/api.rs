//! The state that all handlers share.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use ipnet::IpNet;
use parking_lot::RwLock;
use weirmq_connectors::Supervisor;
use weirmq_engine::{Broker, Clock, Partition, Time};
use weirmq_net::{AddressLimiter, CertificateInUse, WorkerPool};
use weirmq_outbound::Outbox;
use weirmq_registry::rows::KeyRow;
use weirmq_registry::{Digest, OidcProvider, Registry, RegistryState, Timestamp};

use crate::cluster::{ClusterNode, ClusterStatus};
use crate::routes::portal;
use crate::shards::Shards;
use crate::stores::Stores;
use crate::{ListenerView, OperatorToken, Throttles};

/// The target under which the operator's actions are logged.
pub const ACTION_LOG: &str = "actions";

/// What the handlers work with.
pub struct Api {
    pub registry: Arc<Registry>,
    /// A single server's only partition. A node's partitions share their memory budget and workers with it.
    pub partition: Arc<Partition>,
    pub workers: WorkerPool,
    pub connectors: Arc<Supervisor>,
    pub stores: Arc<dyn Stores>,
    /// `None` on a single server.
    pub cluster: Option<Arc<dyn ClusterNode>>,
    pub limiter: Arc<AddressLimiter>,
    pub clock: Clock,
    pub token: OperatorToken,
    pub data_dir: PathBuf,
    pub site: RwLock<Site>,
    pub outbox: Arc<Outbox>,
    pub throttles: Throttles,
    pub portal: portal::PortalFiles,
}

/// What a reload can change.
#[derive(Default)]
pub struct Site {
    /// Where people reach the portal, without a slash at its end.
    pub url: String,
    pub listeners: Vec<ListenerView>,
    /// The index of `/mqtt` in [`weirmq_registry::Hosting::listeners`].
    pub websocket_listener: usize,
    /// The certificate of the server's own CA, if any listener uses that.
    pub ca_file: Option<PathBuf>,
    pub ca_certificate: Option<String>,
    pub certificates: Vec<CertificateInUse>,
    pub trusted_proxies: Vec<IpNet>,
    pub oidc: Option<Arc<OidcProvider>>,
    pub has_acme: bool,
}

impl Site {
    pub fn login_link(&self, secret: &str) -> String {
        self.link("login", secret)
    }

    /// The secret is in the fragment, which no proxy logs and no link preview uses up.
    pub(crate) fn link(&self, page: &str, secret: &str) -> String {
        format!("{}/{page}#{secret}", self.url)
    }

    pub(crate) fn is_https(&self) -> bool {
        self.url.starts_with("https:")
    }
}

impl Api {
    /// `None` on a single server.
    pub fn cluster_status(&self) -> Option<Arc<ClusterStatus>> {
        self.cluster.as_ref().map(|cluster| cluster.status())
    }

    /// Waits until the present policy of these brokers has reached every session on this node.
    pub async fn wait_for_policy(&self, brokers: impl IntoIterator<Item = Arc<Broker>>) {
        for broker in brokers {
            Shards::new(&self.workers, broker).wait_for_policy().await;
        }
    }

    /// Has this node run the connectors that the registry now has for it. Gives the brokers of those that are new or
    /// have changed.
    pub fn update_connectors(&self) -> Vec<Arc<Broker>> {
        self.connectors.update(self.registry.read().connectors_to_run())
    }

    /// Why automatic certificates are not being issued, if that is so.
    pub(crate) fn acme_failure(&self, registry: &RegistryState) -> Option<String> {
        let failure = registry.acme().failure.as_ref().filter(|_| self.site.read().has_acme)?;
        Some(format!("a certificate could not be got by ACME, which will be tried again: {}", failure.why))
    }

    /// Writes the audit entries that wait. After a failure they go on waiting, and so the change still succeeds.
    pub fn save_audit_log(&self) {
        if self.registry.audit_log().has_unsaved()
            && let Err(error) = self.registry.save_audit_log()
        {
            tracing::warn!("the latest audit entries are only in memory: {error}");
        }
    }

    pub(crate) fn now(&self) -> Time {
        self.clock.at(Instant::now())
    }

    pub(crate) fn find_key(&self, secret: &str) -> Option<Arc<KeyRow>> {
        let key = self.registry.auth_index().key(&Digest::of(secret.as_bytes())).cloned();
        key.filter(|key| key.expires_at.is_none_or(|at| at > Timestamp::now()))
    }

    pub(crate) fn is_trusted_proxy(&self, address: IpAddr) -> bool {
        self.site.read().trusted_proxies.iter().any(|range| range.contains(&address))
    }
}
