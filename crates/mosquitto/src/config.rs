//! `mosquitto.conf` and the files that it includes, sorted into sections.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::text::{Error, Place, begins_with_hash, read_lines, split_word};

/// These belong to the last `listener` line.
const LISTENER_KEYS: &str = "accept_protocol_versions bind_interface cafile capath certfile ciphers ciphers_tls1.3 crlfile \
    dhparamfile disable_client_cert_date_checks enable_proxy_protocol http_dir keyfile listener_allow_anonymous \
    listener_auto_id_prefix max_connections max_qos max_topic_alias max_topic_alias_broker maximum_qos mount_point \
    plugin_use protocol proxy_protocol_v2_require_tls psk_hint require_certificate socket_domain tls_engine \
    tls_engine_kpass_sha1 tls_keyform tls_version use_identity_as_username use_subject_as_username \
    use_username_as_clientid websockets_origin";
/// So do these, with `per_listener_settings`.
const SECURITY_KEYS: &str = "acl_file allow_anonymous allow_zero_length_clientid auth_plugin auto_id_prefix password_file \
    plugin psk_file";
/// These belong to the last `connection` line, as do all that begin with `bridge_`, `local_` or `remote_`.
const BRIDGE_KEYS: &str = "address addresses cleansession clientid idle_timeout keepalive_interval notification_topic \
    notifications notifications_local_only password restart_timeout round_robin start_type threshold topic try_private \
    username";

#[derive(Default)]
pub struct Config {
    pub global: Section,
    /// The lines of a listener that come before any `listener` line, with `port` and `bind_address`.
    pub default_listener: Section,
    /// Each begins with its `listener` line.
    pub listeners: Vec<Section>,
    /// Each begins with its `connection` line.
    pub bridges: Vec<Section>,
    pub has_per_listener_settings: bool,
    /// Of the line that a plugin's options belong to.
    last_plugin: Option<Place>,
}

#[derive(Default)]
pub struct Section(pub Vec<Setting>);

#[derive(Clone)]
pub struct Setting {
    pub place: Place,
    pub key: String,
    pub value: String,
    /// For a plugin: its options, with keys that lack `plugin_opt_`.
    pub options: Vec<Setting>,
}

impl Config {
    /// As in Mosquitto, a relative path in it starts from the working directory.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let mut config = Self::default();
        for setting in read_settings(path)? {
            if setting.key != "include_dir" {
                config.add(setting)?;
                continue;
            }
            for file in included_files(&setting)? {
                read_settings(&file)?.into_iter().try_for_each(|included| config.add(included))?;
            }
        }
        Ok(config)
    }

    fn add(&mut self, setting: Setting) -> Result<(), Error> {
        let key = setting.key.as_str();
        let is_in = |keys: &str| keys.split(' ').any(|known| known == key);
        let is_listeners = is_in(LISTENER_KEYS) || (self.has_per_listener_settings && is_in(SECURITY_KEYS));
        if matches!(key, "plugin" | "auth_plugin" | "global_plugin" | "plugin_load") {
            self.last_plugin = Some(setting.place.clone());
        }
        match key {
            "listener" => self.listeners.push(Section(vec![setting])),
            "connection" => self.bridges.push(Section(vec![setting])),
            "per_listener_settings" => self.has_per_listener_settings = setting.flag()?,
            "port" | "bind_address" => self.default_listener.0.push(setting),
            _ if let Some(name) = key.strip_prefix("plugin_opt_").or(key.strip_prefix("auth_opt_")) => {
                let option = Setting { key: name.into(), ..setting.clone() };
                self.last_plugin()
                    .ok_or_else(|| setting.place.error("no plugin comes before it"))?
                    .options
                    .push(option);
            }
            _ if is_listeners => {
                self.listeners.last_mut().unwrap_or(&mut self.default_listener).0.push(setting)
            }
            _ if is_in(BRIDGE_KEYS)
                || ["bridge_", "local_", "remote_"].iter().any(|start| key.starts_with(start)) =>
            {
                let bridge = self.bridges.last_mut();
                bridge
                    .ok_or_else(|| setting.place.error("no `connection` line comes before it"))?
                    .0
                    .push(setting);
            }
            _ => self.global.0.push(setting),
        }
        Ok(())
    }

    fn last_plugin(&mut self) -> Option<&mut Setting> {
        let place = self.last_plugin.as_ref()?;
        let sections = self.listeners.iter_mut().chain([&mut self.default_listener, &mut self.global]);
        sections.flat_map(|section| &mut section.0).find(|setting| setting.place == *place)
    }
}

/// Each method removes what it finds, so that the settings that nothing has asked for are left.
impl Section {
    pub fn take_all(&mut self, keys: &[&str]) -> Vec<Setting> {
        self.0.extract_if(.., |setting| keys.contains(&setting.key.as_str())).collect()
    }

    /// Of several, the last counts.
    pub fn take(&mut self, key: &str) -> Option<Setting> {
        self.take_all(&[key]).pop()
    }

    pub fn take_flag(&mut self, key: &str) -> Result<Option<bool>, Error> {
        self.take(key).map(|setting| setting.flag()).transpose()
    }

    /// `None` if it is missing or false.
    pub fn take_if_true(&mut self, key: &str) -> Result<Option<Setting>, Error> {
        let Some(setting) = self.take(key) else { return Ok(None) };
        Ok(setting.flag()?.then_some(setting))
    }
}

impl Setting {
    pub fn flag(&self) -> Result<bool, Error> {
        match split_word(&self.value).0 {
            "true" | "1" => Ok(true),
            "false" | "0" => Ok(false),
            _ => Err(self.place.error(format_args!("{} must be true or false", self.key))),
        }
    }

    /// Of its first word.
    pub fn number<T: FromStr>(&self) -> Result<T, Error> {
        let wrong = |_| self.place.error(format_args!("{} needs a whole number within its range", self.key));
        split_word(&self.value).0.parse().map_err(wrong)
    }

    /// Its path, once that has been found to exist.
    pub fn existing_path(&self) -> Result<&Path, Error> {
        let found = self.path().metadata().map(|_| self.path());
        found.map_err(|error| self.place.error(format_args!("cannot read {}: {error}", self.value)))
    }

    pub fn path(&self) -> &Path {
        Path::new(&self.value)
    }
}

fn read_settings(path: &Path) -> Result<Vec<Setting>, Error> {
    let parse = |(place, text): (Place, String)| match split_word(&text) {
        (_, "") => Err(place.error("a line must have a setting's name, a space and a value")),
        (key, value) => Ok(Setting { place, key: key.into(), value: value.into(), options: Vec::new() }),
    };
    read_lines(path, begins_with_hash)?.into_iter().map(parse).collect()
}

/// In Mosquitto's order, which is by letter, with a capital before its small letter.
fn included_files(setting: &Setting) -> Result<Vec<PathBuf>, Error> {
    let mut files = files_in(setting)?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "conf"));
    files.sort_by_cached_key(|file| {
        Vec::from_iter(
            file.as_os_str().as_encoded_bytes().iter().map(|byte| (byte.to_ascii_uppercase(), *byte)),
        )
    });
    Ok(files)
}

/// All in the folder that a setting names.
pub fn files_in(setting: &Setting) -> Result<Vec<PathBuf>, Error> {
    let listed = std::fs::read_dir(setting.path())
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    listed.map_err(|error| {
        setting.place.error(format_args!("cannot read the folder {}: {error}", setting.value))
    })
}
