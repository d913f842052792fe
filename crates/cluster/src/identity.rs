//! What a node remembers of its cluster: which one it is, and how far each stream had come.
//!
//! NATS can lose streams, and a stream's last sequence can fall. Carrying on would serve an earlier state, or an
//! empty one, as if it were whole. **The file is a stored format:** see `docs/formats.md`.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use tokio::time::sleep;
use weirmq_store::UserFolder;

use crate::cluster::{ClusterStreams, ConfigStream};
use crate::config::{ClusterConfig, Secrets};
use crate::error::{Error, Result};
use crate::streams::NatsStream;

const FILE_NAME: &str = "identity.json";
/// A leader that has just been elected, or has just been deposed, can answer with an earlier state. So a loss counts
/// only if this many answers in a row show it.
const CONFIRMATIONS: usize = 8;
const CONFIRMATION_PAUSE: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
struct Identity {
    /// It is generated when a cluster is founded, so it tells one from another.
    link_certificate: String,
    /// By the wall clock.
    joined_at: u64,
    /// By stream: the highest that NATS is known to have stored.
    sequences: BTreeMap<String, u64>,
}

pub(crate) struct IdentityFile {
    /// The node's folder for this file and for its working copies.
    folder: PathBuf,
    /// As read at the start. It is `None` in a new data directory, and in one of format 1.
    remembered: Option<Identity>,
    joined_at: u64,
}

impl IdentityFile {
    pub fn read(folder: PathBuf) -> Result<Self> {
        let path = folder.join(FILE_NAME);
        let remembered = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            bytes => bytes.and_then(|bytes| Ok(Some(serde_json::from_slice(&bytes)?))),
        };
        let remembered = remembered.map_err(|error| {
            Error::Unusable(format!("cannot read {}: {error}. Delete it if it is damaged", path.display()))
        })?;
        Ok(Self { folder, remembered, joined_at: weirmq_store::wall_clock() })
    }

    /// The folder is made only once a cluster has been found.
    pub fn has_belonged_to_a_cluster(&self) -> bool {
        self.folder.exists()
    }

    /// The configuration with its sequence. It is an error if NATS has none.
    pub async fn expect_config(&self, stream: &ConfigStream) -> Result<(u64, ClusterConfig)> {
        for _ in 0..CONFIRMATIONS {
            if let Some(found) = stream.read().await? {
                return Ok(found);
            }
            sleep(CONFIRMATION_PAUSE).await;
        }
        Err(self.lost(
            "NATS has lost the streams of this node's cluster, with all its brokers, credentials and messages, or \
             this is another NATS server or account",
            "found a new, empty cluster",
        ))
    }

    /// Takes these streams as the node's cluster, unless it remembers another, or more than they hold. `own` are the
    /// secrets in the data directory.
    pub async fn adopt(&mut self, streams: &ClusterStreams, own: &Secrets) -> Result<()> {
        let Some(remembered) = &self.remembered else { return Ok(()) };
        let config = &streams.config;
        if remembered.link_certificate != config.secrets.link_certificate {
            let is_restored_since = config.restored_at.is_some_and(|at| at > remembered.joined_at);
            let is_own_backup = config.secrets.ca_key.trim() == own.ca_key.trim();
            return if is_restored_since && is_own_backup { Ok(()) } else { Err(self.other_cluster()) };
        }
        self.joined_at = remembered.joined_at;
        for stream in all_streams(streams) {
            stream.record_sequence(remembered.sequences.get(stream.name()).copied().unwrap_or(0));
        }
        self.check_shared_streams(streams).await
    }

    /// Fails with [`Error::DataLost`] if NATS no longer has this cluster, or if a stream that all partitions depend on
    /// has gone back.
    pub async fn check(&self, streams: &ClusterStreams) -> Result<()> {
        let (_, config) = self.expect_config(&streams.config_stream).await?;
        if config.secrets.link_certificate != streams.config.secrets.link_certificate {
            return Err(self.other_cluster());
        }
        self.check_shared_streams(streams).await
    }

    /// The same for one partition's stream.
    pub async fn check_log(&self, stream: &NatsStream) -> Result<()> {
        let losses = confirmed_losses(&[stream]).await?;
        if losses.is_empty() { Ok(()) } else { Err(self.gone_back(&losses)) }
    }

    async fn check_shared_streams(&self, streams: &ClusterStreams) -> Result<()> {
        let mut shared = vec![&streams.metadata.stream, &streams.membership.stream];
        if streams.config.format > 1 || streams.leases.stream.highest_known() > 0 {
            shared.push(&streams.leases.stream);
        }
        let mut losses = confirmed_losses(&shared).await?;
        if losses.is_empty() {
            return Ok(());
        }
        let in_logs =
            futures_util::future::join_all(streams.logs.iter().map(|log| find_loss(&log.stream))).await;
        losses.extend(in_logs.into_iter().flatten().flatten());
        Err(self.gone_back(&losses))
    }

    /// It blocks until the file has been synced.
    pub fn save(&self, streams: &ClusterStreams) -> Result<()> {
        let identity = Identity {
            link_certificate: streams.config.secrets.link_certificate.clone(),
            joined_at: self.joined_at,
            sequences: all_streams(streams)
                .map(|stream| (stream.name().into(), stream.highest_known()))
                .collect(),
        };
        let path = self.folder.join(FILE_NAME);
        let write = || -> io::Result<()> {
            UserFolder::create_all(&self.folder)?;
            let readable = std::os::unix::fs::PermissionsExt::from_mode(0o644);
            let mut file: NamedTempFile =
                tempfile::Builder::new().permissions(readable).tempfile_in(&self.folder)?;
            file.write_all(&serde_json::to_vec_pretty(&identity)?)?;
            file.as_file().sync_data()?;
            file.persist(&path)?;
            Ok(())
        };
        write().map_err(|error| Error::Unusable(format!("cannot write {}: {error}", path.display())))
    }

    /// Deletes the working copies that a killed node has left in the folder.
    pub fn clear_folder(folder: &std::path::Path) -> Result<()> {
        let clear = || -> io::Result<()> {
            for entry in folder.read_dir()? {
                let entry = entry?;
                if entry.file_type()?.is_dir() {
                    std::fs::remove_dir_all(entry.path())?;
                } else if entry.file_name() != FILE_NAME {
                    std::fs::remove_file(entry.path())?;
                }
            }
            Ok(())
        };
        match clear() {
            Err(error) if folder.exists() => {
                Err(Error::Unusable(format!("cannot empty {}: {error}", folder.display())))
            }
            _ => Ok(()),
        }
    }

    fn other_cluster(&self) -> Error {
        self.lost(
            "NATS holds another cluster than the one that this node has belonged to. Its streams have been lost and \
             founded again, or this is another NATS server or account",
            "join the cluster that is there",
        )
    }

    fn gone_back(&self, losses: &[String]) -> Error {
        let what = format!("NATS has lost what it had acknowledged: {}", losses.join("; "));
        self.lost(&what, "go on with the streams as they are, if none is missing")
    }

    fn lost(&self, what: &str, alternative: &str) -> Error {
        Error::DataLost(format!(
            "{what}. Check cluster.nats and NATS's store_dir. To restore a backup, empty the store_dir of every NATS \
             server, or delete the streams WEIRMQ_*, and run `weirmq restore FILE` with this node's --config or \
             --cluster. To {alternative}, stop every node and delete the folder {} on each",
            self.folder.display()
        ))
    }
}

fn all_streams(streams: &ClusterStreams) -> impl Iterator<Item = &NatsStream> {
    let shared = [&streams.metadata.stream, &streams.membership.stream, &streams.leases.stream];
    shared.into_iter().chain(streams.logs.iter().map(|log| &log.stream))
}

async fn confirmed_losses(streams: &[&NatsStream]) -> Result<Vec<String>> {
    let mut answers = 0;
    loop {
        let looks = Vec::from_iter(streams.iter().map(|&stream| find_loss(stream)));
        let losses = Vec::from_iter(try_join_all(looks).await?.into_iter().flatten());
        answers += 1;
        if losses.is_empty() || answers == CONFIRMATIONS {
            return Ok(losses);
        }
        sleep(CONFIRMATION_PAUSE).await;
    }
}

async fn find_loss(stream: &NatsStream) -> Result<Option<String>> {
    let (name, known) = (stream.name(), stream.highest_known());
    match stream.info().await.map(|info| info.state.last_sequence) {
        Ok(last) => {
            Ok((last < known)
                .then(|| format!("the stream {name} has gone back from message {known} to {last}")))
        }
        Err(Error::NoStream(_)) => Ok(Some(format!("the stream {name} is missing"))),
        Err(error) => Err(error),
    }
}
