//! The server's settings. Flags override `WEIRMQ_*` variables, which override the file.

mod cluster;
mod file;
mod origins;
mod plans;
mod services;
mod values;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use clap::builder::BoolishValueParser;
use ipnet::IpNet;
use weirmq_net::{AddressLimits, AllowedOrigins, Transport};
use weirmq_registry::{DEFAULT_BROKER, Hosting, ListenerAccess, LoginRules, SANDBOX_BROKER};
use weirmq_store::Durability;

use self::cluster::ClusterFlags;
pub use self::cluster::{ClusterSettings, PartitionCount};
use self::file::File;
pub use self::services::{AcmeSettings, Services};
pub use self::values::{HttpAddress, LogFormat, LogLevel, MaxDisk, MaxMemory, Size, WebUrl, WorkerCount};
use crate::CommandLineError;
use crate::endpoint::Endpoint;

pub const DATA_DIR: &str = "./weirmq-data";

#[derive(Args, Clone, Default)]
pub struct Flags {
    /// A TOML configuration file
    #[arg(long, short, env = "WEIRMQ_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where the server keeps its files [default: ./weirmq-data]
    #[arg(long, env = "WEIRMQ_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Listen on mqtt://, mqtts://, ws:// or wss://ADDRESS:PORT, in place of the default listeners.
    /// May be repeated
    #[arg(long, env = "WEIRMQ_LISTEN", value_name = "URL", value_delimiter = ',')]
    listen: Vec<Endpoint>,
    /// The address of the portal and the HTTP API [default: 127.0.0.1:8080]
    #[arg(long, env = "WEIRMQ_HTTP", value_name = "ADDR")]
    http: Option<HttpAddress>,
    /// Worker threads [default: one for each core]
    #[arg(long, env = "WEIRMQ_WORKERS", value_name = "N")]
    workers: Option<WorkerCount>,
    /// Admit clients without a username on the listeners that you name
    #[arg(long, env = "WEIRMQ_ALLOW_ANONYMOUS", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    allow_anonymous: Option<bool>,
    /// Open the default listeners to the local network, for credentials only, and print one at the first start
    #[arg(long, env = "WEIRMQ_LAN", value_parser = BoolishValueParser::new())]
    lan: bool,
    /// Let anyone make an account in the portal, with a broker on the free plan
    #[arg(long, env = "WEIRMQ_SIGN_UP", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    sign_up: Option<bool>,
    /// What acknowledgements wait for: fsync survives a power cut, os a killed process [default: fsync]
    #[arg(long, env = "WEIRMQ_DURABILITY", value_name = "fsync|os", value_parser = values::durability)]
    durability: Option<Durability>,
    /// A limit on the space for messages, such as "50 GiB" [default: what the disk has]
    #[arg(long, env = "WEIRMQ_MAX_DISK", value_name = "SIZE")]
    max_disk: Option<MaxDisk>,
    /// A limit on the memory held for clients, past which new ones get 0x89 [default: half of what there is]
    #[arg(long, env = "WEIRMQ_MAX_MEMORY", value_name = "SIZE")]
    max_memory: Option<MaxMemory>,
    /// How much to log; debug names each connection and why it ended [default: info]
    #[arg(long, env = "WEIRMQ_LOG_LEVEL", value_name = "LEVEL")]
    log_level: Option<LogLevel>,
    /// Log lines of text, or of JSON [default: text]
    #[arg(long, env = "WEIRMQ_LOG_FORMAT", value_name = "FORMAT")]
    log_format: Option<LogFormat>,
    #[command(flatten)]
    cluster: ClusterFlags,
}

impl Flags {
    /// For commands that only need to find the server's files.
    pub fn locating(config: Option<PathBuf>, data_dir: Option<PathBuf>) -> Self {
        Self { config, data_dir, ..Self::default() }
    }

    pub fn with_cluster(mut self, urls: Vec<weirmq_cluster::NatsUrl>) -> Self {
        self.cluster.cluster = urls;
        self
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub data_dir: PathBuf,
    pub workers: usize,
    pub log_level: LogLevel,
    pub log_format: LogFormat,
    pub store: weirmq_store::Options,
    pub http: SocketAddr,
    pub http_public_url: Option<WebUrl>,
    pub http_files: Option<IdentityFiles>,
    pub http_trusted_proxies: Vec<IpNet>,
    pub lan: bool,
    pub max_memory: u64,
    pub retained_cache: usize,
    pub address_limits: AddressLimits,
    pub hosting: Hosting,
    pub listeners: Vec<ListenerSettings>,
    pub cluster: Option<ClusterSettings>,
    pub services: Services,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ListenerSettings {
    pub url: Endpoint,
    pub public_url: Option<Endpoint>,
    /// Without them, a TLS listener gets its certificates by ACME, or else from the server's own CA.
    pub files: Option<IdentityFiles>,
    pub uses_acme: bool,
    pub client_ca: Option<PathBuf>,
    /// The broker of all its clients.
    pub broker: Option<String>,
    /// The broker that anonymous clients join.
    pub anonymous: Option<String>,
    pub logins: LoginRules,
    pub allowed_origins: AllowedOrigins,
    pub trusted_proxies: Vec<IpNet>,
}

impl ListenerSettings {
    fn new(url: Endpoint) -> Self {
        Self {
            url,
            public_url: None,
            files: None,
            uses_acme: true,
            client_ca: None,
            broker: None,
            anonymous: None,
            logins: LoginRules::default(),
            allowed_origins: AllowedOrigins::Own,
            trusted_proxies: Vec::new(),
        }
    }
}

/// One or more certificates, each with its private key.
#[derive(Clone, Debug, PartialEq)]
pub struct IdentityFiles {
    certs: Vec<PathBuf>,
    keys: Vec<PathBuf>,
}

impl IdentityFiles {
    /// Each certificate's file, and its key's.
    pub fn pairs(&self) -> impl Iterator<Item = (&PathBuf, &PathBuf)> {
        self.certs.iter().zip(&self.keys)
    }
}

impl Settings {
    pub fn load(flags: &Flags) -> Result<Self> {
        if flags.lan && flags.allow_anonymous == Some(true) {
            let fix = "--lan is for credentials only. To let anyone on the network in, use --listen mqtt://0.0.0.0 --allow-anonymous";
            return Err(CommandLineError(fix.into()).into());
        }
        let mut file = flags.config.as_deref().map(File::read).transpose()?.unwrap_or_default();
        let cluster = ClusterSettings::merge(flags.cluster.clone(), std::mem::take(&mut file.cluster))?;
        let listeners = listeners(flags, &file);
        let mut anonymous = Vec::from_iter(listeners.iter().map(|listener| listener.anonymous.clone()));
        // The HTTP port may be open to more people than a listener is, so it inherits anonymous
        // access from the listeners only if that is to the sandbox.
        let sandbox = anonymous.iter().flatten().find(|name| *name == SANDBOX_BROKER).cloned();
        anonymous.push(file.http_anonymous().or(sandbox).filter(|_| !flags.lan));
        let mut accounts = file.account_rules();
        accounts.sign_up = flags.sign_up.unwrap_or(accounts.sign_up);
        let http =
            flags.http.or(file.http.listen).map_or((Ipv4Addr::LOCALHOST, 8080).into(), |address| address.0);
        let origins = origins::policies(
            &listeners,
            http,
            file.http.public_url.as_ref(),
            file.http.allowed_origins.0.clone(),
            file.services.acme.as_ref().map_or(&[], |acme| &acme.domains),
        );
        let own = listeners.iter().map(|listener| (listener.broker.clone(), listener.logins.clone()));
        // Anonymous clients must not get around a listener's role by using the HTTP port.
        let mut alike = listeners.iter().filter(|listener| Some(&listener.anonymous) == anonymous.last());
        let anonymous_role = alike.find_map(|listener| listener.logins.anonymous_role.clone());
        let access = own
            .chain([(None, LoginRules { anonymous_role, ..LoginRules::default() })])
            .zip(anonymous)
            .zip(origins)
            .map(|(((broker, logins), anonymous), origins)| ListenerAccess {
                broker,
                anonymous,
                logins,
                origins,
            });
        Ok(Self {
            hosting: Hosting {
                plans: file.plans(),
                default_plan: file.default_plan(),
                listeners: access.collect(),
                broker_domain: file.broker_domain(),
                egress_allow: file::ranges(&file.egress.allow),
                accounts,
                audit_max_age: file.audit_max_age(),
            },
            address_limits: file.address_limits(),
            http_files: file.http_files(),
            http_trusted_proxies: file::ranges(&file.http.trusted_proxies),
            lan: flags.lan,
            max_memory: match flags.max_memory.or(file.max_memory) {
                Some(limit) => limit.0,
                None => crate::machine::memory_limit()? / 2,
            },
            retained_cache: file
                .retained_cache
                .map_or(weirmq_engine::Memory::DEFAULT_RETAINED_CACHE, |size| size.0 as usize),
            data_dir: flags.data_dir.clone().or(file.data_dir).unwrap_or_else(|| DATA_DIR.into()),
            workers: flags.workers.or(file.workers).unwrap_or_default().0,
            log_level: flags.log_level.or(file.log_level).unwrap_or_default(),
            log_format: flags.log_format.or(file.log_format).unwrap_or_default(),
            store: weirmq_store::Options {
                durability: flags.durability.or(file.durability).unwrap_or_default(),
                max_disk: flags
                    .max_disk
                    .or(file.max_disk)
                    .map(|limit| limit.0)
                    .filter(|&bytes| bytes != u64::MAX),
            },
            http,
            http_public_url: file.http.public_url,
            listeners,
            cluster,
            services: file.services,
        })
    }

    pub fn http_uses_acme(&self) -> bool {
        self.http_files.is_none() && self.services.acme.as_ref().is_some_and(|acme| acme.portal)
    }

    pub fn http_has_tls(&self) -> bool {
        self.http_files.is_some() || self.http_uses_acme()
    }

    /// The first setting that differs in `new` and that a running server cannot change.
    pub fn needs_restart_for(&self, new: &Self) -> Option<&'static str> {
        let urls = |settings: &Self| {
            settings.listeners.iter().map(|listener| listener.url.clone()).collect::<Vec<_>>()
        };
        let challenges = |settings: &Self| settings.services.acme.as_ref().map(|acme| acme.listen);
        let differences = [
            ("data_dir", self.data_dir != new.data_dir),
            ("workers", self.workers != new.workers),
            ("durability", self.store.durability != new.store.durability),
            ("log_level", self.log_level != new.log_level),
            ("log_format", self.log_format != new.log_format),
            ("[cluster]", self.cluster != new.cluster),
            ("http.listen", self.http != new.http),
            ("whether HTTP has TLS", self.http_has_tls() != new.http_has_tls()),
            ("whether there is [acme], or its listen", challenges(self) != challenges(new)),
            ("the listeners' urls", urls(self) != urls(new)),
        ];
        differences.into_iter().find(|(_, differs)| *differs).map(|(name, _)| name)
    }
}

/// The listeners of the flags, or else of the file, or else one of each transport on its default port.
fn listeners(flags: &Flags, file: &File) -> Vec<ListenerSettings> {
    let mut listeners = if flags.listen.is_empty() {
        file.listeners()
    } else {
        flags.listen.iter().cloned().map(ListenerSettings::new).collect()
    };
    let allows_anonymous =
        !flags.lan && flags.allow_anonymous.or(file.allow_anonymous).unwrap_or(listeners.is_empty());
    if listeners.is_empty() {
        let host = if flags.lan { "0.0.0.0" } else { "127.0.0.1" };
        for transport in Transport::ALL {
            listeners.push(ListenerSettings::new(Endpoint::new(transport, host, transport.default_port())));
        }
    }
    for listener in &mut listeners {
        listener.uses_acme &=
            file.services.acme.is_some() && listener.url.transport.is_secure() && listener.files.is_none();
    }
    if allows_anonymous {
        for listener in &mut listeners {
            listener
                .anonymous
                .get_or_insert_with(|| listener.broker.clone().unwrap_or(DEFAULT_BROKER.into()));
        }
    }
    listeners
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_start_is_open_to_this_machine_only() {
        let settings = Settings::load(&Flags::default()).unwrap();
        let urls: Vec<_> = settings.listeners.iter().map(|listener| listener.url.to_string()).collect();
        assert_eq!(
            urls,
            [
                "mqtt://127.0.0.1:1883",
                "mqtts://127.0.0.1:8883",
                "ws://127.0.0.1:8083",
                "wss://127.0.0.1:8084"
            ]
        );
        assert!(settings.listeners.iter().all(|listener| listener.anonymous.as_deref() == Some("default")));
        assert_eq!(settings.http.to_string(), "127.0.0.1:8080");
    }

    #[test]
    fn lan_opens_the_mqtt_ports_alone_and_to_credentials_only() {
        let settings = Settings::load(&Flags { lan: true, ..Flags::default() }).unwrap();
        let listeners =
            settings.listeners.iter().map(|one| (&*one.url.host, one.url.port, one.anonymous.clone()));
        assert!(listeners.eq([1883, 8883, 8083, 8084].map(|port| ("0.0.0.0", port, None))));
        assert_eq!(settings.http.to_string(), "127.0.0.1:8080");
    }
}
