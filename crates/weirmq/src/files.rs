//! The small files in a data directory through which commands find the server.

use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;
use weirmq_store::UserFolder;

/// The operator's token, unless `WEIRMQ_ADMIN_TOKEN` gives it.
pub const TOKEN_FILE: &str = "admin-token";
/// While the server runs: where this machine reaches its API without TLS.
pub const URL_FILE: &str = "local-url";

pub fn read_token(data_dir: &Path) -> Result<String> {
    let path = data_dir.join(TOKEN_FILE);
    let text = std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
    parse_token(&text)
        .with_context(|| format!("{} holds no usable token; delete it to get a new one", path.display()))
}

/// Strips the white space and byte order mark that an editor may add, and checks that the token can be
/// sent in an HTTP header.
pub fn parse_token(text: &str) -> Result<String> {
    let token = text.trim_start_matches('\u{feff}').trim();
    ensure!(
        !token.is_empty() && token.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()),
        "a token is one line of ASCII text"
    );
    Ok(token.into())
}

/// Writes a file of a data directory that is either all there or absent, even after a power cut. When root
/// writes it, it gets the directory's owner.
pub fn write_atomically(path: &Path, text: &str, mode: u32) -> Result<()> {
    let cannot = || format!("cannot write {}", path.display());
    let folder = path.with_file_name(".");
    give_away_new_folder(&folder).with_context(cannot)?;
    let user_folder = UserFolder::open(&folder).with_context(cannot)?;
    write_with(path, mode, |file| {
        if let (Some(folder), Some(name)) = (&user_folder, file.path().file_name()) {
            folder.give_new_entry(name, file.as_file()).with_context(cannot)?;
        }
        Ok(file.write_all(text.as_bytes())?)
    })
}

/// An empty folder, such as `tls`, has been made for the file that is about to be written. It cannot be the
/// data directory itself, which has its lock file.
fn give_away_new_folder(folder: &Path) -> std::io::Result<()> {
    if let Some(name) = folder.file_name()
        && folder.read_dir()?.next().is_none()
        && let Some(parent) = UserFolder::open(&folder.with_file_name("."))?
    {
        parent.give_new_entry(name, &File::open(folder)?)?;
    }
    Ok(())
}

/// Writes any file atomically, with what `fill` writes. It belongs to this process's user. A failure leaves
/// nothing behind, but a killed program leaves `PATH.partial`.
pub fn write_with<T>(
    path: &Path,
    mode: u32,
    fill: impl FnOnce(&mut NamedTempFile) -> Result<T>,
) -> Result<T> {
    let folder = path.with_file_name(".");
    let cannot = || format!("cannot write {}", path.display());
    let name = path.file_name().with_context(cannot)?;
    let _ = std::fs::remove_file(path.with_added_extension("partial"));
    let mut builder = tempfile::Builder::new();
    builder.prefix(name).rand_bytes(0).suffix(".partial").permissions(Permissions::from_mode(mode));
    let mut file = builder.tempfile_in(&folder).with_context(cannot)?;
    let outcome = fill(&mut file)?;
    file.as_file().sync_all().with_context(cannot)?;
    file.persist(path).with_context(cannot)?;
    File::open(folder)?.sync_all().with_context(cannot)?;
    Ok(outcome)
}
