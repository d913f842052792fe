//! Mosquitto's listeners.

use std::io::ErrorKind;
use std::net::{Ipv6Addr, TcpListener};

use anyhow::{Context, Result};
use toml::Table;
use weirmq_mosquitto::Place;
use weirmq_mosquitto::config::{Config, Section, Setting, files_in};
use weirmq_net::{Transport, public_pem};
use weirmq_registry::DEFAULT_BROKER;

use super::absolute_text;
use super::destination::Destination;
use super::logins::Logins;
use super::report::Report;
use super::security::Security;
use crate::endpoint::Endpoint;

const HTTP_PORT: u16 = 8080;

pub struct Listener {
    pub place: Place,
    pub url: Endpoint,
    pub security: Security,
    /// With `use_identity_as_username`.
    pub identity: Option<Identity>,
    /// It admits nobody, because it has a setting without which it would admit too many.
    pub is_closed: bool,
    /// Its index in [`Logins::groups`], unless it is closed.
    pub group: Option<usize>,
    /// Its settings that only a plan has here.
    pub limits: Vec<Setting>,
    /// The certificate's and the key's.
    files: Option<[Setting; 2]>,
    client_cas: Option<ClientCas>,
    username_as_client_id: bool,
    origins: Vec<String>,
}

/// In PEM.
#[derive(PartialEq)]
pub struct Identity {
    pub ca: String,
    pub crl: Option<String>,
}

struct ClientCas {
    /// If all of them are in one.
    file: Option<Setting>,
    pem: String,
}

/// At least one.
pub fn take(config: &mut Config, origin: &Place, report: &mut Report) -> Result<Vec<Listener>> {
    let common = Security::default().take_from(&mut config.global, report)?;
    let loaded_plugins = config.global.take_all(&["plugin_load"]);
    let id_prefix = config.global.take("clientid_prefixes");
    let mut listeners = Vec::new();
    for (address, mut section) in sections(config, origin, report)? {
        let mut security = common.clone().take_from(&mut section, report)?;
        for used in section.take_all(&["plugin_use"]) {
            let is_meant = |plugin: &&Setting| plugin.value.split_whitespace().next() == Some(&used.value);
            security.add_plugin(loaded_plugins.iter().find(is_meant).unwrap_or(&used), report);
        }
        security.allows_anonymous.get_or_insert(address.is_implied);
        let unsupported = id_prefix.iter().chain(&security.unknown_plugin).cloned().collect();
        listeners.extend(Listener::new(address, section, security, unsupported, report)?);
    }
    for (index, Listener { place, url, .. }) in listeners.iter().enumerate() {
        if listeners[..index]
            .iter()
            .any(|earlier| (&earlier.url.host, earlier.url.port) == (&url.host, url.port))
        {
            return Err(place.error("an earlier listener has the same address").into());
        }
    }
    if listeners.is_empty() {
        return Err(origin.error("none of its listeners can be imported. Add one for MQTT over TCP").into());
    }
    if let [only] = &listeners[..]
        && only.place == *origin
        && has_ipv6()
    {
        report.differs(
            origin,
            "without a listener, Mosquitto also listened on ::1. Add [[listeners]] for that if you need it.",
        );
    }
    Ok(listeners)
}

struct Address {
    place: Place,
    host: Option<String>,
    port: u16,
    /// The configuration has no listener, so Mosquitto opens one on loopback, for anonymous clients too.
    is_implied: bool,
}

fn sections(config: &mut Config, origin: &Place, report: &mut Report) -> Result<Vec<(Address, Section)>> {
    let mut all = Vec::new();
    let mut default = std::mem::take(&mut config.default_listener);
    let (port, host) = (default.take("port"), default.take("bind_address"));
    if let Some(Setting { place, .. }) = port.as_ref().or(host.as_ref()).cloned() {
        let port = port.map_or(Ok(1883), |port| port.number())?;
        all.push((Address { place, host: host.map(|host| host.value), port, is_implied: false }, default));
    } else if config.listeners.is_empty() {
        all.push((
            Address { place: origin.clone(), host: Some("127.0.0.1".into()), port: 1883, is_implied: true },
            default,
        ));
    } else {
        for Setting { place, key, .. } in default.0 {
            let message = format_args!(
                "{key}: it comes before any listener, so it applies to none of them. If clients use a port 1883 that \
                 Mosquitto opened for it, put `listener 1883` above it, and import again."
            );
            report.not_moved(&place, message);
        }
    }
    for mut section in config.listeners.drain(..) {
        let line = section.take("listener").expect("each section begins with one");
        let host = line.value.split_whitespace().nth(1).map(String::from);
        all.push((Address { port: line.number()?, place: line.place, host, is_implied: false }, section));
    }
    Ok(all)
}

impl Listener {
    /// `unsupported` are settings from elsewhere that close it.
    fn new(
        address: Address,
        mut section: Section,
        security: Security,
        mut unsupported: Vec<Setting>,
        report: &mut Report,
    ) -> Result<Option<Self>> {
        let protocol = section.take("protocol").map_or("mqtt".into(), |setting| setting.value);
        if address.port == 0 || !matches!(&*protocol, "mqtt" | "websockets") {
            let message = "there is no listener on a Unix socket, and none for another protocol than MQTT. Use TCP on loopback.";
            report.not_moved(&address.place, message);
            return Ok(None);
        }
        let files = section.take("certfile").zip(section.take("keyfile")).map(<[_; 2]>::from);
        let psk_hint = section.take("psk_hint");
        let transport = match (protocol == "websockets", files.is_some() || psk_hint.is_some()) {
            (false, false) => Transport::Tcp,
            (false, true) => Transport::Tls,
            (true, false) => Transport::WebSocket,
            (true, true) => Transport::SecureWebSocket,
        };
        let host = host(&address, &mut section)?;
        let cas = section.take_all(&["cafile", "capath"]);
        let needs_certificate = section.take_if_true("require_certificate")?.filter(|_| files.is_some());
        let client_cas = needs_certificate.map(|setting| ClientCas::read(&setting, cas)).transpose()?;
        let crl = section.take("crlfile").filter(|_| client_cas.is_some());
        let by_identity = section.take_if_true("use_identity_as_username")?;
        let by_subject = section.take_if_true("use_subject_as_username")?;
        let identity = match (&client_cas, by_identity) {
            (Some(cas), Some(_)) => {
                Some(Identity { ca: cas.pem.clone(), crl: crl.as_ref().map(read_pem).transpose()? })
            }
            (_, by_identity) => {
                unsupported.extend([crl, by_identity, by_subject].into_iter().flatten());
                None
            }
        };
        unsupported.extend(psk_hint.into_iter().chain(section.take("mount_point")));
        let url = Endpoint::new(transport, &host, address.port);
        for Setting { place, key, .. } in &unsupported {
            let message = format_args!(
                "{key}: {} Until you remove its `roles = []`, {url} admits nobody.",
                why_closed(key)
            );
            report.not_moved(place, message);
        }
        let listener = Self {
            place: address.place,
            url,
            security,
            identity,
            is_closed: !unsupported.is_empty(),
            group: None,
            limits: section.take_all(&["max_connections", "max_qos", "maximum_qos", "max_topic_alias"]),
            files,
            client_cas,
            username_as_client_id: section.take_flag("use_username_as_clientid")?.unwrap_or(false),
            origins: section
                .take_all(&["websockets_origin"])
                .into_iter()
                .map(|setting| setting.value)
                .collect(),
        };
        report.add_unused(section);
        listener.examine(report);
        Ok(Some(listener))
    }

    pub fn admits_anonymous(&self) -> bool {
        self.security.allows_anonymous == Some(true) && self.identity.is_none() && !self.is_closed
    }

    pub fn takes_any_username(&self) -> bool {
        self.admits_anonymous() && !self.security.checks_passwords()
    }

    /// Whether some program on this machine has its port.
    pub fn is_in_use(&self) -> bool {
        let host = if matches!(&*self.url.host, "::" | "0.0.0.0") { "127.0.0.1" } else { &self.url.host };
        TcpListener::bind((host, self.url.port)).is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
    }

    pub fn to_table(&self, logins: &Logins, destination: &Destination) -> Result<Table> {
        let mut table = Table::new();
        let mut set = |key: &str, value: toml::Value| drop(table.insert(key.into(), value));
        set("url", self.url.to_string().into());
        for (key, file) in ["cert", "key"].into_iter().zip(self.files.iter().flatten()) {
            set(key, absolute_text(file.existing_path()?)?.into());
        }
        if let Some(cas) = &self.client_cas {
            set("client_ca", cas.to_path(self.url.port, destination)?.into());
        }
        let group = self.group.map(|index| &logins.groups[index]);
        if group.is_none_or(|group| logins.groups.len() > 1 || group.authenticator.is_some()) {
            set("roles", Vec::from_iter(group.into_iter().flat_map(|group| group.roles.clone())).into());
        }
        if logins.needs_fixed_broker {
            set("broker", DEFAULT_BROKER.into());
        }
        if self.admits_anonymous() {
            set("anonymous", DEFAULT_BROKER.into());
            if let Some(role) = group.and_then(|group| group.anonymous_role.clone()) {
                set("anonymous_role", role.into());
            }
        }
        if self.takes_any_username() {
            set("unknown_users", "anonymous".into());
        }
        if self.username_as_client_id {
            set("username_as_client_id", true.into());
        }
        if !self.origins.is_empty() {
            set("allowed_origins", self.origins.clone().into());
        } else if self.is_open_to_any_page() {
            set("allowed_origins", vec!["*"].into());
        }
        Ok(table)
    }

    fn is_open_to_any_page(&self) -> bool {
        let is_websocket = matches!(self.url.transport, Transport::WebSocket | Transport::SecureWebSocket);
        is_websocket && self.origins.is_empty() && (self.admits_anonymous() || self.identity.is_some())
    }

    fn examine(&self, report: &mut Report) {
        let Self { place, url, .. } = self;
        let is_local = url.host == "localhost"
            || url.host.parse().is_ok_and(|host: std::net::IpAddr| host.is_loopback());
        if self.admits_anonymous() && !is_local && self.client_cas.is_none() {
            let message = format_args!(
                "anyone who can reach {url} gets in without a password. To end that, remove its `anonymous`."
            );
            report.danger(place, message);
        }
        if self.is_open_to_any_page() {
            let message = format_args!(
                "any web page can use {url} from a visitor's browser. List yours in its allowed_origins."
            );
            report.danger(place, message);
        }
        if self.takes_any_username() && self.security.has_acl_file() {
            let message = "a client with any username is anonymous here, so %u gives it nothing. Give devices credentials.";
            report.differs(place, message);
        }
    }
}

impl ClientCas {
    fn read(needing: &Setting, mut settings: Vec<Setting>) -> Result<Self> {
        let mut pem = String::new();
        for setting in &settings {
            if setting.key == "cafile" {
                pem.push_str(&read_pem(setting)?);
            } else {
                pem.push_str(&read_folder(setting)?);
            }
        }
        if pem.is_empty() {
            return Err(needing.place.error("this needs a cafile, or a capath with certificates").into());
        }
        Ok(Self { file: settings.pop().filter(|last| settings.is_empty() && last.key == "cafile"), pem })
    }

    /// Those from several files are copied into one, in the data directory.
    fn to_path(&self, port: u16, destination: &Destination) -> Result<String> {
        if let Some(file) = &self.file {
            return absolute_text(file.path());
        }
        let name = format!("client-ca-{port}.pem");
        destination.disk().write_whole(&name, self.pem.as_bytes())?;
        absolute_text(&destination.data_dir().join(name))
    }
}

pub fn read_pem(setting: &Setting) -> Result<String> {
    let Setting { place, value, .. } = setting;
    let bytes = std::fs::read(setting.path()).with_context(|| format!("{place}: cannot read {value}"))?;
    Ok(public_pem(&bytes).map_err(|error| place.error(format_args!("{value} {error}")))?)
}

/// OpenSSL trusts only the certificates that `openssl rehash` has linked, under names such as `9d66eef0.0`.
pub fn read_folder(setting: &Setting) -> Result<String> {
    let mut files = files_in(setting)?;
    files.retain(|file| file.extension().and_then(|number| number.to_str()?.parse::<u8>().ok()).is_some());
    files.sort();
    files.iter().map(|file| read_pem(&Setting { value: absolute_text(file)?, ..setting.clone() })).collect()
}

/// Where the portal is to listen.
pub fn http_address(listeners: &[Listener], report: &mut Report) -> String {
    let holder_of = |port: u16| listeners.iter().find(|listener| listener.url.port == port);
    let port = (HTTP_PORT..).find(|port| holder_of(*port).is_none()).expect("some port is free");
    if let Some(holder) = holder_of(HTTP_PORT) {
        report.differs(
            &holder.place,
            format_args!("this has the portal's usual port, so the portal is on {port}."),
        );
    }
    format!("127.0.0.1:{port}")
}

fn host(address: &Address, section: &mut Section) -> Result<String> {
    let domain = section.take("socket_domain").map(|setting| setting.value);
    let wants_ipv6 = domain.as_deref() == Some("ipv6");
    if let Some(Setting { place, value, .. }) = section.take("bind_interface") {
        let found = if_addrs::get_if_addrs()?
            .into_iter()
            .find(|one| one.name == value && one.ip().is_ipv6() == wants_ipv6);
        let missing = || place.error("this machine has no such interface with an address");
        return Ok(found.ok_or_else(missing)?.ip().to_string());
    }
    let any = if wants_ipv6 || (domain.is_none() && has_ipv6()) { "::" } else { "0.0.0.0" };
    Ok(address.host.clone().unwrap_or(any.into()))
}

fn has_ipv6() -> bool {
    TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).is_ok()
}

fn why_closed(key: &str) -> &'static str {
    match key {
        "psk_hint" => {
            "there is no TLS with pre-shared keys, so its devices need a password or a certificate."
        }
        "mount_point" => {
            "topics get no prefix. To keep clients apart, give the listener a `broker` of its own."
        }
        "crlfile" => "a CRL needs an x509 authenticator, which admits a certificate without a password.",
        "use_subject_as_username" => {
            "an x509 authenticator names a device by its CN or SAN, so its rules must be rewritten."
        }
        "use_identity_as_username" => "this needs require_certificate.",
        "clientid_prefixes" => "no client is refused for the start of its id. Pin credentials to their ids.",
        _ => {
            "this plugin cannot be imported, and may have decided who gets in. An HTTP hook can take its place."
        }
    }
}
