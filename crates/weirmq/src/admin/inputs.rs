//! Secrets and PEM text that commands take from files and from standard input.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use weirmq_net::CertificateError;

/// Only certificates, CRLs and public keys are sent, even if the file holds a private key too.
pub fn read_public_pem(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).map_err(|error| CertificateError::Unreadable(path.into(), error))?;
    Ok(weirmq_net::public_pem(&bytes).map_err(|error| CertificateError::Content(path.into(), error))?)
}

/// Without the byte order mark and the line break that an editor adds. `-` is standard input.
pub fn read_secret(path: &Path) -> Result<String> {
    if path == Path::new("-") {
        return read_secret_line();
    }
    let text = read_text(path)?;
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into())
}

/// The first line of standard input.
pub fn read_secret_line() -> Result<String> {
    let line = std::io::stdin().lines().next().context("standard input holds no password")?;
    Ok(line.context("cannot read standard input")?.trim_start_matches('\u{feff}').into())
}

pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    // UTF-16 without a byte order mark is valid UTF-8.
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    text.ok_or_else(|| anyhow!("{} is not UTF-8 text. Save it as UTF-8", path.display()))
}

/// An earlier `set` that is run again must not undo a revocation, or take a secret away.
pub fn refuse_to_drop(command: &str, dropped: Option<&str>) -> Result<()> {
    let Some(setting) = dropped else { return Ok(()) };
    anyhow::bail!(
        "this would drop its setting `{setting}`. Give that again, or use `weirmq {command} update`, which keeps it \
         unless you add --remove {setting}"
    )
}
