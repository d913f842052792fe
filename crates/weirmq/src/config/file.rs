//! The configuration file. Every error names the file, the line and the fix.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use ipnet::IpNet;
use serde::Deserialize;
use toml::Spanned;
use weirmq_engine::Plan;
use weirmq_net::AddressLimits;
use weirmq_registry::{AccountRules, LoginRules, UnknownUsers};

use super::origins::OriginList;
use super::services::{AcmeTable, MailTable, OidcTable, Services};
use super::values::{AddressRange, Domain, Limit, MaxAge, MaxBrokers, MaxMemory};
use super::{
    HttpAddress, IdentityFiles, ListenerSettings, LogFormat, LogLevel, MaxDisk, WebUrl, WorkerCount, plans,
};
use crate::endpoint::Endpoint;

/// A line with one of these is not repeated in an error.
const SECRET_KEYS: [&str; 2] = ["passw", "secret"];
const AUDIT_MAX_AGE: Duration = Duration::from_secs(90 * 24 * 60 * 60);
const UNPAIRED_FILES: &str =
    "`cert` and `key` must list as many files, with each key in its certificate's place";

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    pub data_dir: Option<PathBuf>,
    pub workers: Option<WorkerCount>,
    pub allow_anonymous: Option<bool>,
    pub log_level: Option<LogLevel>,
    pub log_format: Option<LogFormat>,
    pub durability: Option<weirmq_store::Durability>,
    pub max_disk: Option<MaxDisk>,
    pub max_memory: Option<MaxMemory>,
    pub retained_cache: Option<super::values::Size<0>>,
    broker_domain: Option<Domain>,
    #[serde(default)]
    pub egress: Egress,
    #[serde(default)]
    per_address: PerAddress,
    #[serde(default)]
    accounts: Accounts,
    #[serde(default)]
    default_broker: DefaultBroker,
    #[serde(default)]
    plans: plans::Tables,
    #[serde(default)]
    pub http: Http,
    #[serde(default)]
    pub cluster: super::cluster::ClusterTable,
    #[serde(default)]
    listeners: Vec<Listener>,
    #[serde(default)]
    audit: Audit,
    acme: Option<AcmeTable>,
    mail: Option<MailTable>,
    oidc: Option<OidcTable>,
    /// What those three say, with the files that they name.
    #[serde(skip)]
    pub services: Services,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [audit]")]
struct Audit {
    max_age: Option<MaxAge>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [http]")]
pub struct Http {
    pub listen: Option<HttpAddress>,
    pub public_url: Option<WebUrl>,
    cert: Option<Spanned<Paths>>,
    key: Option<Spanned<Paths>>,
    #[serde(default)]
    pub trusted_proxies: Vec<AddressRange>,
    anonymous: Option<BrokerName>,
    #[serde(default)]
    pub allowed_origins: OriginList,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [egress]")]
pub struct Egress {
    #[serde(default)]
    pub allow: Vec<AddressRange>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [accounts]")]
struct Accounts {
    sign_up: Option<bool>,
    invite_code: Option<Spanned<String>>,
    max_brokers: Option<MaxBrokers>,
    plans: Option<Vec<Spanned<String>>>,
    contact: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [per_address]")]
struct PerAddress {
    connections_per_minute: Option<Limit>,
    failed_logins_per_minute: Option<Limit>,
    unauthenticated_sockets: Option<Limit>,
    sign_ups_per_hour: Option<Limit>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [default_broker]")]
struct DefaultBroker {
    plan: Option<Spanned<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, written [[listeners]]")]
struct Listener {
    url: Spanned<Endpoint>,
    public_url: Option<Endpoint>,
    cert: Option<Paths>,
    key: Option<Paths>,
    client_ca: Option<PathBuf>,
    acme: Option<bool>,
    broker: Option<BrokerName>,
    anonymous: Option<BrokerName>,
    anonymous_role: Option<String>,
    #[serde(default)]
    unknown_users: UnknownUsers,
    roles: Option<BTreeSet<String>>,
    #[serde(default)]
    username_as_client_id: bool,
    #[serde(default)]
    allowed_origins: OriginList,
    #[serde(default)]
    trusted_proxies: Vec<AddressRange>,
}

/// What is wrong, and where in the text.
#[derive(Debug)]
pub struct FileError {
    span: Range<usize>,
    message: String,
}

impl FileError {
    pub fn new(span: Range<usize>, message: impl Into<String>) -> Self {
        Self { span, message: message.into() }
    }
}

impl File {
    /// Reads and checks a file. The paths in it are taken as relative to it.
    pub fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path).map_err(|error| match error.kind() {
            ErrorKind::InvalidData => anyhow!("{} is not UTF-8 text. Save it as UTF-8", path.display()),
            _ => anyhow!("cannot read {}: {error}. Check the path given to --config", path.display()),
        })?;
        let mut file =
            Self::parse(&text, &path.with_file_name("")).map_err(|FileError { span, message }| {
                let line = 1 + text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
                let source =
                    text.lines().nth(line - 1).unwrap_or_default().trim_start_matches('\u{feff}').trim();
                if SECRET_KEYS.iter().any(|key| source.contains(key)) {
                    anyhow!("{}:{line}: {message}", path.display())
                } else {
                    anyhow!("{}:{line}: {message} (line {line} is `{source}`)", path.display())
                }
            })?;
        let listeners = file.listeners.iter_mut().flat_map(|listener| {
            let identity = [&mut listener.cert, &mut listener.key].into_iter().flatten();
            identity.flat_map(|paths| &mut paths.0).chain(&mut listener.client_ca)
        });
        let http = [&mut file.http.cert, &mut file.http.key].into_iter().flatten();
        let http = http.flat_map(|paths| &mut paths.get_mut().0);
        for relative in listeners.chain(&mut file.data_dir).chain(http).chain(file.cluster.paths()) {
            *relative = path.with_file_name("").join(&*relative);
        }
        Ok(file)
    }

    fn parse(text: &str, folder: &Path) -> Result<Self, FileError> {
        let mut file: Self = toml::from_str(text).map_err(|error| {
            let message = error
                .message()
                .replace("unknown field", "unknown key")
                .replace("missing field", "missing key");
            let message = message
                .replace("map, expected a sequence", "one table, expected a list written [[like this]]");
            FileError::new(error.span().unwrap_or_default(), message)
        })?;
        for (index, listener) in file.listeners.iter().enumerate() {
            listener.check(&file.listeners[..index])?;
        }
        if let (Some(one), None) | (None, Some(one)) = (&file.http.cert, &file.http.key) {
            return Err(FileError::new(one.span(), "[http] needs both `cert` and `key`, or neither"));
        }
        if let (Some(cert), Some(key)) = (&file.http.cert, &file.http.key)
            && cert.get_ref().0.len() != key.get_ref().0.len()
        {
            return Err(FileError::new(key.span(), UNPAIRED_FILES));
        }
        file.cluster.check()?;
        let plans = plans::read(&file.plans)?;
        let mut named = file.default_broker.plan.iter().chain(file.accounts.plans.iter().flatten());
        if let Some(plan) = named.find(|plan| !plans.contains_key(plan.get_ref().trim())) {
            let names = Vec::from_iter(plans.into_keys()).join(", ");
            return Err(FileError::new(
                plan.span(),
                format!("there is no such plan; choose from {names}, or add its [plans.NAME]"),
            ));
        }
        if let Some(code) = file.accounts.invite_code.as_ref().filter(|code| code.get_ref().trim().is_empty())
        {
            return Err(FileError::new(
                code.span(),
                "an invite code cannot be empty; to ask for none, leave this key out",
            ));
        }
        file.services = Services {
            acme: file.acme.as_ref().map(|table| table.read(folder)).transpose()?,
            mail: file.mail.as_ref().map(|table| table.read(folder)).transpose()?,
            oidc: file.oidc.as_ref().map(|table| table.read(folder)).transpose()?,
        };
        Ok(file)
    }

    pub fn audit_max_age(&self) -> Duration {
        self.audit.max_age.map_or(AUDIT_MAX_AGE, |age| age.0)
    }

    pub fn account_rules(&self) -> AccountRules {
        let given = &self.accounts;
        let default = AccountRules::default();
        let text = |text: &Spanned<String>| text.get_ref().trim().into();
        AccountRules {
            sign_up: given.sign_up.unwrap_or(default.sign_up),
            invite_code: given.invite_code.as_ref().map(text),
            max_brokers: given.max_brokers.map_or(default.max_brokers, |max| max.0),
            plans: given.plans.as_ref().map_or(default.plans, |plans| plans.iter().map(text).collect()),
            contact: given
                .contact
                .as_deref()
                .map(str::trim)
                .filter(|text| !text.is_empty())
                .map(String::from),
        }
    }

    pub fn broker_domain(&self) -> Option<String> {
        self.broker_domain.as_ref().map(|domain| domain.0.clone())
    }

    pub fn http_anonymous(&self) -> Option<String> {
        self.http.anonymous.as_ref().map(|name| name.0.clone())
    }

    pub fn plans(&self) -> BTreeMap<String, Plan> {
        plans::read(&self.plans).expect("they were checked when the file was read")
    }

    pub fn default_plan(&self) -> Option<String> {
        self.default_broker.plan.as_ref().map(|plan| plan.get_ref().trim().into())
    }

    pub fn http_files(&self) -> Option<IdentityFiles> {
        Some(IdentityFiles {
            certs: self.http.cert.clone()?.into_inner().0,
            keys: self.http.key.clone()?.into_inner().0,
        })
    }

    pub fn address_limits(&self) -> AddressLimits {
        let given = &self.per_address;
        let default = AddressLimits::default();
        let or = |given: Option<Limit>, default| given.map_or(default, |limit| limit.0);
        AddressLimits {
            connections_per_minute: or(given.connections_per_minute, default.connections_per_minute),
            failed_logins_per_minute: or(given.failed_logins_per_minute, default.failed_logins_per_minute),
            unauthenticated_sockets: or(given.unauthenticated_sockets, default.unauthenticated_sockets),
            sign_ups_per_hour: or(given.sign_ups_per_hour, default.sign_ups_per_hour),
        }
    }

    pub fn listeners(&self) -> Vec<ListenerSettings> {
        let settings = self.listeners.iter().map(|listener| ListenerSettings {
            url: listener.url.get_ref().clone(),
            public_url: listener.public_url.clone(),
            files: listener
                .cert
                .clone()
                .zip(listener.key.clone())
                .map(|(cert, key)| IdentityFiles { certs: cert.0, keys: key.0 }),
            client_ca: listener.client_ca.clone(),
            uses_acme: listener.acme.unwrap_or(true),
            broker: listener.broker.as_ref().map(|name| name.0.clone()),
            anonymous: listener.anonymous.as_ref().map(|name| name.0.clone()),
            logins: LoginRules {
                anonymous_role: listener.anonymous_role.clone().map(Arc::new),
                unknown_users: listener.unknown_users,
                roles: listener.roles.clone().map(Arc::new),
                username_as_client_id: listener.username_as_client_id,
            },
            allowed_origins: listener.allowed_origins.0.clone(),
            trusted_proxies: ranges(&listener.trusted_proxies),
        });
        settings.collect()
    }
}

pub fn ranges(written: &[AddressRange]) -> Vec<IpNet> {
    written.iter().map(|range| range.0).collect()
}

impl Listener {
    fn check(&self, earlier: &[Self]) -> Result<(), FileError> {
        let url = self.url.get_ref();
        let wrong = |message: &str| Err(FileError::new(self.url.span(), message));
        if self.cert.is_some() != self.key.is_some() {
            return wrong("this listener needs both `cert` and `key`, or neither");
        }
        if self.cert.as_ref().zip(self.key.as_ref()).is_some_and(|(cert, key)| cert.0.len() != key.0.len()) {
            return wrong(UNPAIRED_FILES);
        }
        if self.cert.is_some() && !url.transport.is_secure() {
            return wrong(
                "this listener has a certificate but no TLS; use mqtts:// or wss://, or remove `cert` and `key`",
            );
        }
        if self.client_ca.is_some() && !url.transport.is_secure() {
            return wrong("this listener has `client_ca` but no TLS; use mqtts:// or wss://");
        }
        if self
            .broker
            .as_ref()
            .zip(self.anonymous.as_ref())
            .is_some_and(|(broker, anonymous)| broker.0 != anonymous.0)
        {
            return wrong(
                "all clients of this listener belong to its `broker`, so `anonymous` must name the same",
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
        Ok(())
    }
}

/// One path, or a list of at least one.
#[derive(Clone, Deserialize)]
#[serde(try_from = "toml::Value")]
struct Paths(Vec<PathBuf>);

impl TryFrom<toml::Value> for Paths {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
        let paths: Option<Vec<_>> = items.iter().map(|item| item.as_str().map(PathBuf::from)).collect();
        let paths = paths.filter(|paths| !paths.is_empty());
        paths.map(Self).ok_or("give a path in quotes, or a list such as [\"ecdsa.pem\", \"rsa.pem\"]")
    }
}

#[derive(Deserialize)]
#[serde(try_from = "toml::Value")]
struct BrokerName(String);

impl TryFrom<toml::Value> for BrokerName {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let name = value
            .as_str()
            .ok_or("name the broker that these clients join, such as \"default\", or leave this key out")?;
        weirmq_registry::check_name(name.trim())
            .map_err(|fix| format!("in a broker's name, such as \"default\", {fix}"))?;
        Ok(Self(name.trim().into()))
    }
}
