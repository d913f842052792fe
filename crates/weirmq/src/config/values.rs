//! Values that are checked in the same way wherever they are written.

use std::net::{SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use serde::Deserialize;
use weirmq_engine::MAX_WORKERS;
use weirmq_store::{Durability, MIN_DISK_BYTES};

/// Lets the configuration file hold, as a string, a value that flags parse with `FromStr`.
macro_rules! from_string {
    ($($name:ty),+) => {$(
        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }
    )+};
}

from_string!(HttpAddress, WebUrl);

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct HttpAddress(pub SocketAddr);

impl FromStr for HttpAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address =
            text.trim().to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
        address
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not an address and port; write it like 127.0.0.1:8080"))
    }
}

/// An `http://` or `https://` URL, without a slash at its end.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct WebUrl(pub String);

impl FromStr for WebUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let url = text.trim().trim_end_matches('/');
        match url.parse::<http::Uri>() {
            Ok(uri) if matches!(uri.scheme_str(), Some("http" | "https")) => Ok(Self(url.into())),
            _ => Err(format!("{text:?} is not a web address; write it like https://app.example.com")),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "i64")]
pub struct WorkerCount(pub usize);

impl Default for WorkerCount {
    fn default() -> Self {
        Self(std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKERS))
    }
}

impl TryFrom<i64> for WorkerCount {
    type Error = String;

    fn try_from(count: i64) -> Result<Self, String> {
        let count = usize::try_from(count).ok().filter(|count| (1..=MAX_WORKERS).contains(count));
        count.map(Self).ok_or_else(|| format!("give a number of workers from 1 to {MAX_WORKERS}"))
    }
}

impl FromStr for WorkerCount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.trim().parse().unwrap_or(0).try_into()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

impl From<LogLevel> for tracing::Level {
    fn from(level: LogLevel) -> Self {
        [Self::ERROR, Self::WARN, Self::INFO, Self::DEBUG][level as usize]
    }
}

pub fn durability(text: &str) -> Result<Durability, serde::de::value::Error> {
    Durability::deserialize(serde::de::value::StrDeserializer::new(text))
}

/// `None` is as much as the disk has.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct MaxDisk(pub Option<u64>);

impl FromStr for MaxDisk {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().parse::<bytesize::ByteSize>() {
            _ if text.trim() == "unlimited" => Ok(Self(None)),
            Ok(size) if size.0 >= MIN_DISK_BYTES => Ok(Self(Some(size.0))),
            _ => Err(format!(
                "give a size of at least {} MiB, such as \"50 GiB\", or \"unlimited\"",
                MIN_DISK_BYTES >> 20
            )),
        }
    }
}

impl TryFrom<toml::Value> for MaxDisk {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        value.as_str().map_or_else(|| value.to_string().parse(), str::parse)
    }
}
