//! The settings of a cluster's node: its flags, and `[cluster]` in the file.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::Args;
use rustls::ClientConfig;
use serde::Deserialize;
use toml::Spanned;
use weirmq_cluster::{Founding, MAX_PARTITIONS, MonitorSettings, MonitorUrl, NatsAccess, NatsUrl, Secrets};
use weirmq_store::Durability;

use super::HttpAddress;
use super::file::FileError;
use crate::CommandLineError;
use crate::client::tls_config;

const MAX_NAME_BYTES: usize = 100;

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterFlags {
    /// Be a node of the cluster on these NATS servers: nats://[USER:PASSWORD@]HOST[:PORT], or tls://
    #[arg(long, env = "WEIRMQ_CLUSTER", hide_env_values = true, value_name = "URL", value_delimiter = ',')]
    pub(super) cluster: Vec<NatsUrl>,
    /// The NATS servers' monitoring addresses, such as http://10.0.0.1:8222, which tell their sync setting and storage
    #[arg(
        long,
        env = "WEIRMQ_CLUSTER_MONITOR",
        hide_env_values = true,
        value_name = "URL",
        value_delimiter = ','
    )]
    cluster_monitor: Vec<MonitorUrl>,
    /// What this node is called in lists [default: its host name and HTTP port]
    #[arg(long, env = "WEIRMQ_NODE_NAME", value_name = "NAME")]
    node_name: Option<NodeName>,
    /// Where it takes connections from other nodes [default: a free port on the address that reaches NATS]
    #[arg(long, env = "WEIRMQ_CLUSTER_LISTEN", value_name = "ADDR")]
    cluster_listen: Option<HttpAddress>,
    /// Where other nodes find that port, if it is not the same
    #[arg(long, env = "WEIRMQ_CLUSTER_ADVERTISE", value_name = "ADDR")]
    cluster_advertise: Option<HttpAddress>,
    /// How many partitions a new cluster gets, and so the most nodes that can run brokers [default: 16]
    #[arg(long, env = "WEIRMQ_CLUSTER_PARTITIONS", value_name = "N")]
    cluster_partitions: Option<PartitionCount>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [cluster]")]
pub struct ClusterTable {
    #[serde(default)]
    nats: Vec<Url>,
    #[serde(default)]
    monitor: MonitorList,
    node_name: Option<NodeName>,
    listen: Option<HttpAddress>,
    advertise: Option<HttpAddress>,
    credentials: Option<PathBuf>,
    ca: Option<PathBuf>,
    cert: Option<Spanned<PathBuf>>,
    key: Option<Spanned<PathBuf>>,
    replicas: Option<Spanned<usize>>,
    partitions: Option<PartitionCount>,
}

impl ClusterTable {
    pub fn check(&self) -> Result<(), FileError> {
        if let (Some(one), None) | (None, Some(one)) = (&self.cert, &self.key) {
            return Err(FileError::new(one.span(), "[cluster] needs both `cert` and `key`, or neither"));
        }
        let wrong = self.replicas.as_ref().filter(|count| ![1, 3, 5].contains(count.get_ref()));
        match wrong {
            Some(count) => Err(FileError::new(count.span(), "give 3 or 5 replicas, or 1 to try it out")),
            None => Ok(()),
        }
    }

    pub fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let pair = [&mut self.cert, &mut self.key].into_iter().flatten().map(Spanned::get_mut);
        [&mut self.credentials, &mut self.ca].into_iter().flatten().chain(pair)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ClusterSettings {
    /// At least one.
    pub urls: Vec<NatsUrl>,
    monitors: Vec<MonitorUrl>,
    pub node_name: Option<String>,
    pub listen: Option<SocketAddr>,
    pub advertise: Option<SocketAddr>,
    credentials: Option<PathBuf>,
    ca: Option<PathBuf>,
    identity: Option<(PathBuf, PathBuf)>,
    replicas: Option<usize>,
    partitions: Option<usize>,
}

impl ClusterSettings {
    /// `None` for a single server.
    pub(super) fn merge(flags: ClusterFlags, file: ClusterTable) -> Result<Option<Self>> {
        let urls = if flags.cluster.is_empty() {
            file.nats.into_iter().map(|url| url.0).collect()
        } else {
            flags.cluster
        };
        let settings = Self {
            urls,
            monitors: if flags.cluster_monitor.is_empty() { file.monitor.0 } else { flags.cluster_monitor },
            node_name: flags.node_name.or(file.node_name).map(|name| name.0),
            listen: flags.cluster_listen.or(file.listen).map(|address| address.0),
            advertise: flags.cluster_advertise.or(file.advertise).map(|address| address.0),
            credentials: file.credentials,
            ca: file.ca,
            identity: file.cert.zip(file.key).map(|(cert, key)| (cert.into_inner(), key.into_inner())),
            replicas: file.replicas.map(Spanned::into_inner),
            partitions: flags.cluster_partitions.or(file.partitions).map(|count| count.0),
        };
        let wrong = |fix: &str| CommandLineError(fix.into());
        let is_node = settings.node_name.is_some() || settings.listen.or(settings.advertise).is_some();
        ensure!(
            !(is_node && settings.urls.is_empty()),
            wrong("a node needs NATS's address; give --cluster, or cluster.nats")
        );
        ensure!(
            !settings.advertise.is_some_and(|address| address.ip().is_unspecified()),
            wrong("other nodes cannot connect to a wildcard; advertise one of this machine's addresses")
        );
        Ok(if settings.urls.is_empty() { None } else { Some(settings) })
    }

    /// Reads the files that it names.
    pub fn access(&self) -> Result<NatsAccess> {
        let read = |path: &PathBuf| {
            let text = std::fs::read_to_string(path)
                .with_context(|| format!("cannot read cluster.credentials, {}", path.display()));
            // The reader of NATS takes no byte order mark, and no white space around a line.
            let trimmed = |text: String| -> String {
                text.trim_start_matches('\u{feff}').lines().flat_map(|line| [line.trim(), "\n"]).collect()
            };
            text.map(trimmed)
        };
        let access = NatsAccess {
            urls: self.urls.clone(),
            credentials: self.credentials.as_ref().map(read).transpose()?,
            tls: self.tls(self.urls.iter().any(NatsUrl::is_secure))?,
        };
        access.check()?;
        Ok(access)
    }

    pub fn founding(&self, secrets: Secrets) -> Founding {
        Founding { secrets, partitions: self.partitions, replicas: self.replicas }
    }

    /// `None` if there are none, and any sync setting will do.
    pub fn monitors(&self, durability: Durability) -> Result<Option<MonitorSettings>> {
        let requires_sync = durability != Durability::Os;
        if !requires_sync && self.monitors.is_empty() {
            return Ok(None);
        }
        let fix = "a node verifies that every NATS server has `sync_interval: always`, without which a power cut \
                   loses acknowledged messages. Give each server a monitoring port (`http: 8222`), and list them \
                   with --cluster-monitor http://HOST:8222,... or cluster.monitor. To accept any setting, use \
                   --durability os";
        ensure!(!self.monitors.is_empty(), CommandLineError(fix.into()));
        let tls = self.tls(self.monitors.iter().any(MonitorUrl::is_secure))?;
        Ok(Some(MonitorSettings { urls: self.monitors.clone(), tls, requires_sync }))
    }

    fn tls(&self, has_secure_url: bool) -> Result<Option<Arc<ClientConfig>>> {
        let identity = self.identity.as_ref().map(|(cert, key)| (cert.as_path(), key.as_path()));
        let is_secure = has_secure_url || self.ca.is_some() || identity.is_some();
        is_secure
            .then(|| tls_config(self.ca.as_deref(), identity, weirmq_net::crypto()).map(Arc::new))
            .transpose()
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "i64")]
pub struct PartitionCount(pub usize);

impl TryFrom<i64> for PartitionCount {
    type Error = String;

    fn try_from(count: i64) -> Result<Self, String> {
        let count = usize::try_from(count).ok().filter(|count| (1..=MAX_PARTITIONS).contains(count));
        count.map(Self).ok_or_else(|| format!("a cluster has 1 to {MAX_PARTITIONS} partitions"))
    }
}

impl FromStr for PartitionCount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.trim().parse().unwrap_or(0_i64).try_into()
    }
}

/// A list, or one string with commas as in the flag.
#[derive(Default, Deserialize)]
#[serde(try_from = "toml::Value")]
struct MonitorList(Vec<MonitorUrl>);

impl TryFrom<toml::Value> for MonitorList {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
        let urls = items.iter().flat_map(|item| item.as_str().unwrap_or_default().split(','));
        urls.map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Url(NatsUrl);

impl TryFrom<String> for Url {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
struct NodeName(String);

impl FromStr for NodeName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim();
        if (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_graphic()) {
            Ok(Self(name.into()))
        } else {
            Err(format!("a node's name is 1 to {MAX_NAME_BYTES} ASCII characters, without spaces"))
        }
    }
}

impl TryFrom<String> for NodeName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
