//! `weirmq backup` and `weirmq restore`.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use serde_json::json;
use ureq::http::Method;
use weirmq_api::backup::{self, Manifest};
use weirmq_cluster::NatsUrl;
use weirmq_store::Durability;

use super::Api;
use crate::config::{Flags, Settings};
use crate::files;
use crate::terminal::{escaped, print_err, print_out};

#[derive(Args)]
pub struct BackupArgs {
    /// It is replaced only once the new backup is whole. Keep it private: it holds keys and messages
    file: PathBuf,
}

impl BackupArgs {
    pub fn run(self, api: &Api) -> Result<()> {
        let name = self.file.display();
        ensure!(
            self.file.is_file() || !self.file.exists(),
            "{name} is not a plain file; give the name of one"
        );
        let (bytes, manifest) = files::write_with(&self.file, 0o600, |file| {
            let mut body = api.open(Method::GET, "/backup", None)?;
            let bytes = std::io::copy(&mut body.as_reader(), file).context("the backup was cut short")?;
            let manifest =
                backup::verify(file.path()).context("what the server sent cannot be used; see its log")?;
            Ok((bytes, manifest))
        })?;
        let answer = json!({
            "file": name.to_string(),
            "bytes": bytes,
            "brokers": manifest.brokers,
            "created_at": manifest.created_at,
        });
        api.confirm(
            &answer,
            format_args!(
                "Wrote and verified {name}: {}. Brokers in it: {}",
                ByteSize(bytes),
                manifest.brokers
            ),
        );
        Ok(())
    }
}

#[derive(Args)]
pub struct RestoreArgs {
    /// A file from `weirmq backup`
    file: PathBuf,
    /// The new server's data directory, which must be empty or absent. When root restores, the files get its
    /// owner, or that of the directory in which it is made
    #[arg(long, env = "WEIRMQ_DATA_DIR", value_name = "DIR", required_unless_present_any = ["cluster", "config"])]
    data_dir: Option<PathBuf>,
    /// Found a cluster on these NATS servers instead. The backup is unpacked in $TMPDIR meanwhile
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    cluster: Vec<NatsUrl>,
    /// Found the cluster that a node's configuration file describes. --cluster replaces its addresses
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
}

/// A finished restore, with the words for reporting it.
struct Restored {
    manifest: Manifest,
    /// Where the data is now.
    destination: String,
    /// What the operator has to start next.
    to_start: &'static str,
    /// What to do if the server's user may be unable to read the files.
    owner_warning: Option<String>,
}

impl RestoreArgs {
    fn run(&self) -> Result<Restored> {
        if let (Some(data_dir), [], None) = (&self.data_dir, &self.cluster[..], &self.config) {
            let manifest = backup::restore(&self.file, data_dir)?;
            return Ok(Restored {
                manifest,
                destination: data_dir.display().to_string(),
                to_start: "the server with that --data-dir",
                owner_warning: owner_warning(data_dir),
            });
        }
        let settings =
            Settings::load(&Flags::locating(self.config.clone(), None).with_cluster(self.cluster.clone()))?;
        let cluster = settings
            .cluster
            .context("that file has no cluster.nats. For a single server, give --data-dir")?;
        let access = cluster.access()?;
        let folder = tempfile::tempdir()?;
        let manifest = backup::restore(&self.file, folder.path())?;
        let founding = cluster.founding(crate::serve::cluster_secrets(folder.path())?);
        weirmq_cluster::restore(folder.path(), &access, cluster.monitors(Durability::Os)?, &founding)?;
        Ok(Restored {
            manifest,
            destination: "a new cluster".into(),
            to_start: "its nodes",
            owner_warning: None,
        })
    }
}

/// If the data directory is root's, nothing has shown which user the server is to run as.
fn owner_warning(data_dir: &Path) -> Option<String> {
    data_dir.metadata().is_ok_and(|metadata| metadata.uid() == 0).then(|| {
        format!(
            "The files belong to root. systemd gives /var/lib/weirmq to the packaged service when it starts it. \
             For any other server that does not run as root, first run `chown -R USER: {}`.",
            data_dir.display()
        )
    })
}

pub fn restore(args: &RestoreArgs) -> Result<()> {
    let Restored { manifest, destination, to_start, owner_warning } =
        args.run().with_context(|| format!("cannot restore {}", args.file.display()))?;
    print_out(format_args!(
        "Verified the backup of {}, and restored it into {destination}. Brokers in it: {}\n\
         Start {to_start}, and with the configuration that has its plans.",
        escaped(&manifest.created_at),
        manifest.brokers
    ));
    if let Some(warning) = owner_warning {
        print_err(warning);
    }
    print_err(
        "Warning: all is as it was then. Messages that have been delivered since will be delivered again, QoS 2 \
         too. Credentials that have been revoked since work again: revoke them, and repeat later bans and \
         deletions, before clients can reach the server.",
    );
    Ok(())
}
