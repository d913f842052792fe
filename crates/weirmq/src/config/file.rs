//! The configuration file. Every error names the file, the line and the cure.

use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use serde::Deserialize;
use toml::Spanned;

use super::{HttpAddress, IdentityFiles, ListenerSettings, LogLevel, MaxDisk, WebUrl, WorkerCount};
use crate::endpoint::Endpoint;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    pub data_dir: Option<PathBuf>,
    pub workers: Option<WorkerCount>,
    pub allow_anonymous: Option<bool>,
    pub log_level: Option<LogLevel>,
    pub durability: Option<weirmq_store::Durability>,
    pub max_disk: Option<MaxDisk>,
    #[serde(default)]
    pub http: Http,
    #[serde(default)]
    listeners: Vec<Listener>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [http]")]
pub struct Http {
    pub listen: Option<HttpAddress>,
    pub public_url: Option<WebUrl>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [[listeners]]")]
struct Listener {
    url: Spanned<Endpoint>,
    public_url: Option<Endpoint>,
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
    anonymous: Option<Spanned<BrokerName>>,
}

/// What is wrong, and where in the text.
type Mistake = (Range<usize>, String);

impl File {
    /// Reads and checks a file. The paths in it are taken as relative to it.
    pub fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path).map_err(|error| match error.kind() {
            ErrorKind::InvalidData => anyhow!("{} is not UTF-8 text. Save it as UTF-8", path.display()),
            _ => anyhow!("cannot read {}: {error}. Check the path given to --config", path.display()),
        })?;
        let mut file = Self::parse(&text).map_err(|(span, message)| {
            let line = 1 + text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
            let source = text.lines().nth(line - 1).unwrap_or_default().trim_start_matches('\u{feff}').trim();
            anyhow!("{}:{line}: {message} (line {line} is `{source}`)", path.display())
        })?;
        let listeners =
            file.listeners.iter_mut().flat_map(|listener| [&mut listener.cert, &mut listener.key]);
        for relative in listeners.chain([&mut file.data_dir]).flatten() {
            *relative = path.with_file_name("").join(&*relative);
        }
        Ok(file)
    }

    fn parse(text: &str) -> Result<Self, Mistake> {
        let file: Self = toml::from_str(text).map_err(|error| {
            let message = error
                .message()
                .replace("unknown field", "unknown key")
                .replace("missing field", "missing key");
            let message = message
                .replace("map, expected a sequence", "one table, expected a list written [[like this]]");
            (error.span().unwrap_or_default(), message)
        })?;
        for (index, listener) in file.listeners.iter().enumerate() {
            listener.check(&file.listeners[..index])?;
        }
        Ok(file)
    }

    pub fn listeners(&self) -> Vec<ListenerSettings> {
        let settings = self.listeners.iter().map(|listener| ListenerSettings {
            url: listener.url.get_ref().clone(),
            public_url: listener.public_url.clone(),
            files: listener
                .cert
                .clone()
                .zip(listener.key.clone())
                .map(|(cert, key)| IdentityFiles { cert, key }),
            anonymous: listener.anonymous.is_some(),
        });
        settings.collect()
    }
}

impl Listener {
    fn check(&self, earlier: &[Self]) -> Result<(), Mistake> {
        let url = self.url.get_ref();
        let wrong = |message: &str| Err((self.url.span(), message.into()));
        if self.cert.is_some() != self.key.is_some() {
            return wrong("this listener needs both `cert` and `key`, or neither");
        }
        if self.cert.is_some() && !url.transport.is_secure() {
            return wrong(
                "this listener has a certificate but no TLS; use mqtts:// or wss://, or remove `cert` and `key`",
            );
        }
        if url.port != 0
            && earlier
                .iter()
                .map(|other| other.url.get_ref())
                .any(|other| (&other.host, other.port) == (&url.host, url.port))
        {
            return wrong("an earlier listener has the same address; give each its own port");
        }
        match &self.anonymous {
            Some(name) if name.get_ref().0 != "default" => {
                Err((name.span(), "there is no such broker; write anonymous = \"default\"".into()))
            }
            _ => Ok(()),
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "toml::Value")]
struct BrokerName(String);

impl TryFrom<toml::Value> for BrokerName {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let name = value.as_str().ok_or(
            "name the broker that anonymous clients join, such as \"default\", or leave this key out",
        )?;
        Ok(Self(name.trim().into()))
    }
}
