//! `weirmq backup` and `weirmq restore`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use serde_json::json;
use ureq::http::Method;
use weirmq_control::backup;

use super::Api;
use crate::files;
use crate::terminal::{escaped, note, say};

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
            Ok((
                bytes,
                backup::verify(file.path()).context("what the server sent cannot be used; see its log")?,
            ))
        })?;
        let answer = json!({ "file": name.to_string(), "bytes": bytes, "brokers": manifest.brokers, "created_at": manifest.created_at });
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
    /// The new server's data directory, which must be empty or absent
    #[arg(long, env = "WEIRMQ_DATA_DIR", value_name = "DIR")]
    data_dir: PathBuf,
}

pub fn restore(RestoreArgs { file, data_dir }: &RestoreArgs) -> Result<()> {
    let manifest =
        backup::restore(file, data_dir).with_context(|| format!("cannot restore {}", file.display()))?;
    say(format_args!(
        "Verified the backup of {}, and restored it into {}. Brokers in it: {}\nStart the server with that --data-dir, and with the \
         configuration that has its plans.",
        escaped(&manifest.created_at),
        data_dir.display(),
        manifest.brokers
    ));
    note(
        "Warning: all is as it was then. Messages that have been delivered since will be delivered again, QoS 2 \
         too. Credentials that have been revoked since work again: revoke them, and repeat later bans and \
         deletions, before clients can reach the server.",
    );
    Ok(())
}
