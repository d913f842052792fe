//! The state that all handlers share.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use ipnet::IpNet;
use parking_lot::RwLock;
use weirmq_engine::{Clock, Partition, Time};
use weirmq_net::{AddressLimiter, WorkerPool};
use weirmq_registry::Registry;
use weirmq_registry::registry::rows::KeyRow;
use weirmq_registry::secrets::Digest;
use weirmq_registry::timestamp::Timestamp;

use crate::cluster::{Peers, Stores};
use crate::routes::portal;
use crate::{ListenerView, Throttles, Token};

/// The target under which the operator's actions are logged.
pub const ACTION_LOG: &str = "actions";

/// What the handlers work with.
pub struct Api {
    pub registry: Arc<Registry>,
    pub host: Arc<Partition>,
    pub remote: WorkerPool,
    pub stores: Arc<dyn Stores>,
    /// In a cluster.
    pub peers: Option<Peers>,
    pub guard: Arc<AddressLimiter>,
    pub clock: Clock,
    pub token: Token,
    pub data_dir: PathBuf,
    pub site: RwLock<Site>,
    pub throttles: Throttles,
    pub portal: portal::Files,
}

/// What a reload can change.
#[derive(Default)]
pub struct Site {
    /// Where people reach the portal, without a slash at its end.
    pub url: String,
    pub listeners: Vec<ListenerView>,
    /// The place of `/mqtt` in [`weirmq_registry::Hosting::anonymous`].
    pub own_listener: usize,
    /// The certificate of the server's own authority, if any listener uses that.
    pub ca_file: Option<PathBuf>,
    pub ca_certificate: Option<String>,
    pub trusted_proxies: Vec<IpNet>,
}

impl Site {
    /// The secret is in the fragment, which no proxy logs and no link preview uses up.
    pub fn login_link(&self, secret: &str) -> String {
        format!("{}/login#{secret}", self.url)
    }

    pub(crate) fn is_https(&self) -> bool {
        self.url.starts_with("https:")
    }
}

impl Api {
    pub(crate) fn now(&self) -> Time {
        self.clock.at(Instant::now())
    }

    pub(crate) fn find_key(&self, secret: &str) -> Option<Arc<KeyRow>> {
        let key = self.registry.logins().read().keys.get(&Digest::of(secret.as_bytes())).cloned();
        key.filter(|key| key.expires_at.is_none_or(|at| at > Timestamp::now()))
    }

    pub(crate) fn is_trusted_proxy(&self, address: IpAddr) -> bool {
        self.site.read().trusted_proxies.iter().any(|range| range.contains(&address))
    }
}
