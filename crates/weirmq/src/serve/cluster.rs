//! Becoming a node of a cluster.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use weirmq_cluster::{Cluster, LINK_NAME, Node, NodeIdentity, NodeParts, Secrets};
use weirmq_net::ServerBuilder;

use super::ca;
use super::sockets::{Sockets, bind_error};
use super::unready::UnreadyServer;
use crate::config::{ClusterSettings, Settings};
use crate::files::{self, TOKEN_FILE};
use crate::machine::host_name;

/// In a node's data directory, for its working copies and for what it remembers of its cluster.
const FOLDER: &str = "cluster";
/// If joining takes longer, the node starts to tell its clients so.
const QUIET_TIME: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// A node that knows its cluster, and is yet to start.
pub struct JoinedNode {
    pub node: Node,
    /// The port on which the other nodes reach it.
    pub link: TcpListener,
}

/// Refuses a data directory of the other kind, whose data would seem to have gone.
pub fn check_data_dir(settings: &Settings) -> Result<()> {
    let has = |name| settings.data_dir.join(name).exists();
    let folder = settings.data_dir.display();
    match settings.cluster {
        Some(_) => ensure!(
            !has("log"),
            "{folder} holds a single server's data. Give this node another --data-dir; to move the data, take a backup \
             and run `weirmq restore FILE --cluster URL` first"
        ),
        None => ensure!(
            !has(FOLDER),
            "{folder} belongs to a cluster's node. Give --cluster, or another --data-dir"
        ),
    }
    Ok(())
}

/// Waits for NATS for as long as it takes.
pub async fn join(
    settings: &Settings,
    own: &ClusterSettings,
    sockets: &Sockets,
    workers: &ServerBuilder,
) -> Result<JoinedNode> {
    let (why, unready) = watch::channel("this node is joining its cluster".to_owned());
    let mut joining = pin!(keep_trying(settings, own, sockets, workers, why));
    if let Ok(outcome) = timeout(QUIET_TIME, &mut joining).await {
        return outcome;
    }
    let unready_server = UnreadyServer::start(settings, sockets, unready)?;
    let outcome = joining.await;
    unready_server.stop().await;
    outcome
}

async fn keep_trying(
    settings: &Settings,
    own: &ClusterSettings,
    sockets: &Sockets,
    workers: &ServerBuilder,
    why: watch::Sender<String>,
) -> Result<JoinedNode> {
    let access = own.access()?;
    let founding = own.founding(cluster_secrets(&settings.data_dir)?);
    let folder = settings.data_dir.join(FOLDER);
    let monitors = own.monitors(settings.store.durability)?;
    Node::clear_folder(&folder)?;
    let pause = async |error: weirmq_cluster::Error| {
        let text = match &error {
            weirmq_cluster::Error::SyncUnverified(_) | weirmq_cluster::Error::NatsFull(_) => {
                error.to_string()
            }
            weirmq_cluster::Error::WriteConflict(_) => {
                "another node is setting up the cluster's streams".into()
            }
            _ => format!("this node is waiting for a quorum of the NATS servers. {error}"),
        };
        ensure!(error.is_transient(), error);
        if why.send_replace(text.clone()) != text {
            tracing::warn!("{text}");
        }
        sleep(RETRY_PAUSE).await;
        Ok(())
    };
    loop {
        let cluster = match Cluster::connect(
            access.clone(),
            monitors.clone(),
            founding.clone(),
            folder.clone(),
        )
        .await
        {
            Ok(cluster) => cluster,
            Err(error) => {
                pause(error).await?;
                continue;
            }
        };
        let (link, address) = open_link(own)?;
        let name =
            own.node_name.clone().unwrap_or(format!("{}:{}", host_name(), sockets.http.local_addr()?.port()));
        let identity = NodeIdentity::new(name, address, &settings.data_dir)?;
        let parts = NodeParts {
            partition: Arc::clone(workers.partition()),
            workers: workers.pool(),
            hosting: settings.hosting.clone(),
            folder: folder.clone(),
        };
        match tokio::task::spawn_blocking(|| Node::new(cluster, identity, parts)).await? {
            Ok(node) => {
                install(&settings.data_dir, node.secrets())?;
                return Ok(JoinedNode { node, link });
            }
            Err(error) => pause(error).await?,
        }
    }
}

/// What a new cluster would be created with: the token and CA in a data directory, or else new ones.
pub fn cluster_secrets(data_dir: &Path) -> Result<Secrets> {
    let [file, key_file] = ca::files(data_dir);
    let [ca_certificate, ca_key] = if file.exists() {
        // Opening it checks that it is sound.
        ca::LocalCa::open(data_dir)?;
        [fs::read_to_string(file)?, fs::read_to_string(key_file)?]
    } else {
        ca::generate()?
    };
    let token = data_dir.join(TOKEN_FILE).exists().then(|| files::read_token(data_dir)).transpose()?;
    let link = rcgen::generate_simple_self_signed([LINK_NAME.to_owned()])?;
    Ok(Secrets {
        operator_token: token.unwrap_or_else(weirmq_registry::random_secret),
        ca_certificate,
        ca_key,
        link_certificate: link.cert.pem(),
        link_key: link.signing_key.serialize_pem(),
    })
}

/// Puts the cluster's token and CA where a single server has its own.
fn install(data_dir: &Path, secrets: &Secrets) -> Result<()> {
    files::write_atomically(&data_dir.join(TOKEN_FILE), &format!("{}\n", secrets.operator_token), 0o600)?;
    ca::install(data_dir, &secrets.ca_certificate, &secrets.ca_key)
}

/// The port for other nodes, and the address at which they find it.
fn open_link(own: &ClusterSettings) -> Result<(TcpListener, SocketAddr)> {
    let toward_nats = || {
        let found = own.urls.iter().find_map(|url| url.local_address().ok());
        found.context("no address of this machine leads to NATS; give --cluster-listen")
    };
    let wanted = own.listen.map_or_else(|| toward_nats().map(|ip| SocketAddr::new(ip, 0)), Ok)?;
    let socket = weirmq_net::bind(wanted, true)
        .map_err(|error| bind_error(&error, &wanted.to_string(), "--cluster-listen"))?;
    let bound = socket.local_addr()?;
    let address = match own.advertise {
        Some(address) if address.port() == 0 => SocketAddr::new(address.ip(), bound.port()),
        Some(address) => address,
        None if bound.ip().is_unspecified() => SocketAddr::new(toward_nats()?, bound.port()),
        None => bound,
    };
    Ok((socket, address))
}
