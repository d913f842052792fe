//! The new data directory and configuration file. Both are made whole, or not at all.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use weirmq_api::backup::RESTORING_FILE;
use weirmq_store::{DataDir, Disk, UserFolder};

use crate::files;

/// The root of a new file system has it.
const LOST_AND_FOUND: &str = "lost+found";

/// Unless it is finished, dropping it removes all that it has made.
pub struct Destination {
    data_dir: PathBuf,
    /// `None` in a dry run.
    output: Option<PathBuf>,
    folder: Arc<DataDir>,
    /// The folders that it has made, innermost first.
    new_folders: Vec<PathBuf>,
    is_finished: bool,
    _temporary: Option<TempDir>,
}

impl Destination {
    pub fn open(data_dir: &Path, output: &Path) -> Result<Self> {
        ensure!(
            output.symlink_metadata().is_err(),
            "{} exists. Give a new file as --output",
            output.display()
        );
        ensure!(
            entries(data_dir).next().is_none(),
            "{} is not empty, and a server may be using it. Give an empty or new --data-dir",
            data_dir.display()
        );
        let is_missing = |folder: &&Path| !folder.as_os_str().is_empty() && !folder.exists();
        let new_folders = data_dir.ancestors().take_while(is_missing).map(PathBuf::from).collect();
        UserFolder::create_all(data_dir).with_context(|| format!("cannot make {}", data_dir.display()))?;
        let destination = Self {
            data_dir: data_dir.into(),
            output: Some(output.into()),
            folder: DataDir::lock(data_dir)?,
            new_folders,
            is_finished: false,
            _temporary: None,
        };
        // If this program is killed, no server starts on what it leaves.
        destination.disk().write_whole(RESTORING_FILE, b"")?;
        Ok(destination)
    }

    /// For a dry run.
    pub fn temporary() -> Result<Self> {
        let temporary = tempfile::tempdir()?;
        Ok(Self {
            data_dir: temporary.path().into(),
            output: None,
            folder: DataDir::lock(temporary.path())?,
            new_folders: Vec::new(),
            is_finished: false,
            _temporary: Some(temporary),
        })
    }

    pub fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    pub fn disk(&self) -> Arc<dyn Disk> {
        self.folder.clone()
    }

    pub fn finish(mut self, configuration: &str) -> Result<()> {
        let Some(output) = &self.output else { return Ok(()) };
        files::write_with(output, 0o644, |file| Ok(file.write_all(configuration.as_bytes())?))?;
        let unmarked = self.folder.remove(RESTORING_FILE).and_then(|()| self.folder.sync_folder(""));
        unmarked.inspect_err(|_| drop(fs::remove_file(output)))?;
        self.is_finished = true;
        Ok(())
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        if self.is_finished {
            return;
        }
        for path in entries(&self.data_dir) {
            let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
        }
        for folder in &self.new_folders {
            let _ = fs::remove_dir(folder);
        }
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    all.filter(|entry| entry.file_name() != LOST_AND_FOUND).map(|entry| entry.path())
}
