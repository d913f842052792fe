//! Values that are checked in the same way wherever they are written.

use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use ipnet::IpNet;
use serde::Deserialize;
use toml::Value;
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

from_string!(HttpAddress, WebUrl, AddressRange, Domain);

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

impl WebUrl {
    pub fn host(&self) -> String {
        let uri: http::Uri = self.0.parse().expect("it was checked when it was read");
        uri.host().unwrap_or_default().into()
    }
}

impl FromStr for WebUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let url = text.trim().trim_end_matches('/');
        match url.parse::<http::Uri>() {
            Ok(uri) if matches!(uri.scheme_str(), Some("http" | "https")) => Ok(Self(url.into())),
            _ => Err(format!("{text:?} is not a web address; it must start with http:// or https://")),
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

impl From<LogLevel> for tracing::Level {
    fn from(level: LogLevel) -> Self {
        [Self::ERROR, Self::WARN, Self::INFO, Self::DEBUG][level as usize]
    }
}

pub fn durability(text: &str) -> Result<Durability, serde::de::value::Error> {
    Durability::deserialize(serde::de::value::StrDeserializer::new(text))
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct AddressRange(pub IpNet);

impl FromStr for AddressRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self(weirmq_registry::parse_range(text)?))
    }
}

/// A DNS name in lower case.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Domain(pub String);

impl FromStr for Domain {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().trim_end_matches('.').to_ascii_lowercase();
        match rustls::pki_types::DnsName::try_from(name.as_str()) {
            Ok(_) => Ok(Self(name)),
            Err(_) => {
                Err(format!("{text:?} is not a domain; write it like mqtt.example.com, without * or a port"))
            }
        }
    }
}

/// Bytes, from `MIN` up. `u64::MAX` is no limit.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub struct Size<const MIN: u64>(pub u64);

pub type MaxDisk = Size<MIN_DISK_BYTES>;
pub type MaxMemory = Size<{ 1 << 20 }>;

impl<const MIN: u64> TryFrom<Value> for Size<MIN> {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        size(&value, MIN..=u64::MAX).map(Self)
    }
}

impl<const MIN: u64> FromStr for Size<MIN> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::try_from(Value::from(text))
    }
}

/// A number from 1 up. `u64::MAX` is no limit.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct Limit(pub u64);

impl TryFrom<Value> for Limit {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        count(&value, 1..=u64::MAX).map(Self)
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct MaxAge(pub Duration);

impl TryFrom<Value> for MaxAge {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        seconds(&value, 1).map(|seconds| Self(Duration::from_secs(seconds.into())))
    }
}

/// `u32::MAX` is no limit.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
pub struct MaxBrokers(pub u32);

impl TryFrom<Value> for MaxBrokers {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        count(&value, 0..=u32::MAX.into()).map(|max| Self(max as u32))
    }
}

/// Reads a number, text that `parse` turns into one, or `"unlimited"`, which gives the end of the range.
fn amount(value: &Value, range: &RangeInclusive<u64>, parse: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    let number = match value.as_str().map(str::trim) {
        Some("unlimited") => Some(*range.end()),
        Some(text) => text.parse().ok().or_else(|| parse(text)),
        None => value.as_integer()?.try_into().ok(),
    };
    number.filter(|number| range.contains(number))
}

pub fn count(value: &Value, range: RangeInclusive<u64>) -> Result<u64, String> {
    let end = if *range.end() == u64::MAX { "up".into() } else { format!("to {}", range.end()) };
    amount(value, &range, |_| None)
        .ok_or(format!("give a whole number from {} {end}, or \"unlimited\"", range.start()))
}

pub fn size(value: &Value, range: RangeInclusive<u64>) -> Result<u64, String> {
    amount(value, &range, |text| Some(text.parse::<ByteSize>().ok()?.0)).ok_or_else(|| {
        let min = ByteSize(*range.start());
        let max = ByteSize(*range.end());
        let max = if max.0 == u64::MAX { String::new() } else { format!(" and at most {max}") };
        format!("give a size of at least {min}{max}, such as \"100 MiB\", or \"unlimited\"")
            .replace(".0 ", " ")
    })
}

/// `u32::MAX` is no limit.
pub fn seconds(value: &Value, min: u64) -> Result<u32, String> {
    let whole = |text: &str| {
        Some(humantime::parse_duration(text).ok().filter(|time| time.subsec_nanos() == 0)?.as_secs())
    };
    let seconds = amount(value, &(min..=u32::MAX.into()), whole).map(|seconds| seconds as u32);
    seconds.ok_or(format!(
        "give a time in whole seconds from {min} s to 136 years, such as \"30m\" or \"7d\", or \"unlimited\""
    ))
}
