//! Backups: a tar archive of the log, the metadata store, the CA and the operator's token.
//!
//! **This is a stored format:** see `docs/hosting.md`.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::ops::{ControlFlow, Range};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weirmq_engine::{BrokerId, Partition};
use weirmq_registry::{Digest, Registry, SaveUsage, Timestamp, rows};
use weirmq_store::{
    DataDir, Disk, FORMAT_VERSION, MetadataChange, MetadataStore, Options, Snapshot, Stamp, Store, UserFolder,
};

use crate::stores::Stores;

/// It is in a data directory for as long as a restore into it is unfinished.
pub const RESTORING_FILE: &str = "restoring";
const CA_FILE: &str = "tls/ca.pem";
/// These are copied as they are, if the data directory has them.
const PLAIN_FILES: [&str; 3] = ["admin-token", "tls/ca-key.pem", CA_FILE];
const MANIFEST: &str = "manifest.json";
const METADATA_FOLDER: &str = "directory/";
const ROWS_PER_PART: usize = 20_000;
/// Well over a segment that ends with the largest group commit.
const MAX_PART_BYTES: u64 = 2 << 30;

/// The last entry of the archive.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    pub created_at: String,
    pub brokers: usize,
    sha256: BTreeMap<String, Digest>,
}

/// Each message says what is wrong, and what to do about it.
#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error("it is cut short, damaged or not a WeirMQ backup ({0}). Use another copy")]
    Damaged(String),
    #[error(
        "it is in data format {0}, and this program reads up to format {FORMAT_VERSION}. Use a newer WeirMQ"
    )]
    Newer(u32),
    #[error("{0} is not empty. Restore into a new directory, so that nothing is overwritten")]
    NotEmpty(PathBuf),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Store(#[from] weirmq_store::Error),
    #[error(transparent)]
    Registry(#[from] weirmq_registry::Error),
}

type Result<T> = std::result::Result<T, BackupError>;
type Rows = Vec<(String, String)>;

/// The server at one moment, ready to be written out.
pub(crate) struct Backup {
    log: Snapshot,
    rows: Rows,
    metadata: Arc<MetadataStore>,
    /// Usage and the audit log can be large and need not be of the same moment, so they are read only as the
    /// archive is written. Brokers that have been made since are left out.
    record_keys: [Range<String>; 3],
    brokers: usize,
}

impl Backup {
    pub fn take(registry: &Registry, stores: &dyn Stores) -> Result<Self> {
        if let Err(error) = registry.record_usage(SaveUsage::Yes) {
            tracing::warn!("the backup lacks the latest usage: {error}");
        }
        // A cluster's log takes long to read. Rows from after it still know every broker in it.
        let cluster_log = registry.metadata().is_replicated().then(|| stores.snapshot()).transpose()?;
        registry.refresh()?;
        // While this is held, no broker or credential comes or goes between the log's snapshot and the rows.
        let writer = registry.write();
        let log = cluster_log.map_or_else(|| stores.snapshot(), Ok)?;
        let metadata = Arc::clone(registry.metadata().local());
        let rows = read_rows(&metadata, ""..rows::USAGE, usize::MAX)?;
        let next_id = BrokerId(writer.server().last_broker_id + 1);
        let of_brokers = |kind: &str| kind.into()..rows::prefix(kind, next_id);
        Ok(Self {
            log,
            rows,
            metadata,
            record_keys: [
                of_brokers(rows::USAGE),
                of_brokers(rows::DELETED_BROKERS),
                rows::range_under(rows::AUDIT),
            ],
            brokers: writer.brokers().all().len(),
        })
    }

    pub fn write(self, data_dir: &Path, out: impl Write) -> Result<()> {
        let mut archive = Archive { tar: tar::Builder::new(out), sha256: BTreeMap::new() };
        let now = Timestamp::now();
        for segment in self.log.into_segments() {
            let (name, bytes) = segment?;
            archive.add(name, &bytes)?;
        }
        for name in PLAIN_FILES {
            match fs::read(data_dir.join(name)) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                bytes => archive.add(name.into(), &bytes?)?,
            }
        }
        self.rows.chunks(ROWS_PER_PART).try_for_each(|rows| archive.add_rows(rows))?;
        for mut keys in self.record_keys {
            while let rows @ [.., (last, _)] =
                &read_rows(&self.metadata, &keys.start..&keys.end, ROWS_PER_PART)?[..]
            {
                keys.start = format!("{last}\0");
                archive.add_rows(rows)?;
            }
        }
        let created_at =
            now.0.format(&time::format_description::well_known::Rfc3339).map_err(io::Error::other)?;
        let manifest = Manifest {
            format: FORMAT_VERSION,
            created_at,
            brokers: self.brokers,
            sha256: archive.sha256.clone(),
        };
        archive.add(MANIFEST.into(), &serde_json::to_vec_pretty(&manifest).map_err(io::Error::from)?)?;
        Ok(archive.tar.into_inner()?.flush()?)
    }
}

struct Archive<W: Write> {
    tar: tar::Builder<W>,
    sha256: BTreeMap<String, Digest>,
}

impl<W: Write> Archive<W> {
    fn add(&mut self, name: String, bytes: &[u8]) -> io::Result<()> {
        let mut header = tar::Header::new_ustar();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(Timestamp::now().seconds());
        self.tar.append_data(&mut header, &name, bytes)?;
        self.sha256.insert(name, Digest::of(bytes));
        Ok(())
    }

    fn add_rows(&mut self, rows: &[(String, String)]) -> io::Result<()> {
        self.add(format!("{METADATA_FOLDER}{:06}.json", self.sha256.len()), &serde_json::to_vec(rows)?)
    }
}

fn read_rows(metadata: &MetadataStore, keys: Range<&str>, limit: usize) -> Result<Rows> {
    let mut rows = Vec::new();
    metadata.scan(keys, |key, value| {
        rows.push((key.into(), value.into()));
        if rows.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    Ok(rows)
}

/// Reads a whole backup, and checks each part against the manifest.
pub fn verify(file: &Path) -> Result<Manifest> {
    read(file, |_, _| Ok(()))
}

/// Fills an empty data directory from a backup. Nothing is written unless all of that is sound.
///
/// When root restores, the files get the directory's owner. A directory that root has to make gets the owner
/// of the one that it is in.
pub fn restore(file: &Path, data_dir: &Path) -> Result<Manifest> {
    // The root of a new file system has `lost+found` in it.
    if fs::read_dir(data_dir)
        .is_ok_and(|entries| entries.flatten().any(|entry| entry.file_name() != "lost+found"))
    {
        return Err(BackupError::NotEmpty(data_dir.into()));
    }
    verify(file)?;
    let is_new = !data_dir.exists();
    let cannot_make = |error| weirmq_store::Error::Io { path: data_dir.into(), error };
    UserFolder::create_all(data_dir).map_err(cannot_make)?;
    if is_new {
        fs::File::open(data_dir.join("..")).and_then(|parent| parent.sync_all()).map_err(cannot_make)?;
    }
    let folder = DataDir::lock(data_dir)?;
    let disk: Arc<dyn Disk> = folder.clone();
    disk.write_whole(RESTORING_FILE, b"")?;
    let metadata = MetadataStore::open(Arc::clone(&disk))?;
    let manifest = read(file, |name, bytes| {
        if name.starts_with(METADATA_FOLDER) {
            let rows: Rows = serde_json::from_slice(bytes).map_err(damaged)?;
            Ok(metadata.commit(rows.into_iter().map(|(key, value)| MetadataChange::Put(key, value)))?)
        } else {
            disk.write_whole(name, bytes)?;
            Ok(())
        }
    })?;
    if manifest.sha256.contains_key(CA_FILE) {
        // Clients need to read it.
        folder.make_public("tls", "ca.pem")?;
    }
    let wall = weirmq_store::wall_clock();
    let (store, recovered) =
        Store::open(Arc::clone(&disk), Options::default(), &Partition::new(1, |_, _| {}), wall)?;
    store.close(Stamp { time: recovered.now, wall })?;
    disk.remove(RESTORING_FILE).and_then(|()| disk.sync_folder(""))?;
    Ok(manifest)
}

/// Only names that a backup can hold reach `each`, so none can lead out of a data directory.
fn read(file: &Path, mut each: impl FnMut(&str, &[u8]) -> Result<()>) -> Result<Manifest> {
    let mut archive = tar::Archive::new(io::BufReader::new(fs::File::open(file)?));
    let mut found = BTreeMap::new();
    let mut bytes = Vec::new();
    let mut unexpected = None;
    for entry in archive.entries().map_err(damaged)? {
        let entry = entry.map_err(|_| damaged("it is not a whole, uncompressed tar archive"))?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        bytes.clear();
        entry.take(MAX_PART_BYTES).read_to_end(&mut bytes).map_err(damaged)?;
        if name == MANIFEST {
            return check(serde_json::from_slice(&bytes).map_err(damaged)?, &found, unexpected);
        }
        found.insert(name.clone(), Digest::of(&bytes));
        if Snapshot::is_segment(&name) || PLAIN_FILES.contains(&&*name) || name.starts_with(METADATA_FOLDER) {
            each(&name, &bytes)?;
        } else {
            unexpected = Some(name);
        }
    }
    Err(damaged("it has no manifest"))
}

fn check(
    manifest: Manifest,
    found: &BTreeMap<String, Digest>,
    unexpected: Option<String>,
) -> Result<Manifest> {
    let differs = |name: &&String| found.get(*name) != manifest.sha256.get(*name);
    if manifest.format > FORMAT_VERSION {
        Err(BackupError::Newer(manifest.format))
    } else if let Some(name) = unexpected {
        Err(damaged(format_args!("{name:?} does not belong in one")))
    } else if let Some(name) = found.keys().chain(manifest.sha256.keys()).find(differs) {
        Err(damaged(format_args!("{name:?} does not match the manifest")))
    } else {
        Ok(manifest)
    }
}

fn damaged(why: impl ToString) -> BackupError {
    BackupError::Damaged(why.to_string())
}
