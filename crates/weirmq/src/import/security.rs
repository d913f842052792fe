//! Who may use one of Mosquitto's listeners, and what each may do.

use std::collections::BTreeMap;

use anyhow::Result;
use weirmq_mosquitto::acl::AclFile;
use weirmq_mosquitto::config::{Section, Setting};
use weirmq_mosquitto::dynamic_security::DynamicSecurity;
use weirmq_mosquitto::{Place, passwords};
use weirmq_registry::MosquittoHash;

use super::report::Report;
use super::rules::Rights;
use super::{acl, dynamic_security};

/// The settings, which are the same for all listeners unless there is `per_listener_settings`.
#[derive(Clone, Default)]
pub struct Security {
    pub allows_anonymous: Option<bool>,
    password_file: Option<Setting>,
    acl_file: Option<Setting>,
    dynamic_file: Option<Setting>,
    /// One that may decide about access, and cannot be imported.
    pub unknown_plugin: Option<Setting>,
}

/// What the files of a [`Security`] hold.
pub struct Files {
    passwords: BTreeMap<String, (String, Place)>,
    acl: Option<(AclFile, Place)>,
    dynamic: Option<(DynamicSecurity, Place)>,
}

pub struct User {
    pub place: Place,
    /// `None` for one who can log in only by a certificate.
    pub hash: Option<String>,
    /// With `None`, everything is allowed.
    pub rights: Option<Rights>,
    pub client_id: Option<String>,
    pub is_disabled: bool,
}

impl Security {
    /// Adds the settings of a section to those that it has.
    pub fn take_from(mut self, section: &mut Section, report: &mut Report) -> Result<Self> {
        for key in ["allow_anonymous", "listener_allow_anonymous"] {
            self.allows_anonymous = section.take_flag(key)?.or(self.allows_anonymous);
        }
        self.password_file = section.take("password_file").or(self.password_file);
        self.acl_file = section.take("acl_file").or(self.acl_file);
        for plugin in section.take_all(&["plugin", "auth_plugin", "global_plugin"]) {
            self.add_plugin(&plugin, report);
        }
        Ok(self)
    }

    pub fn add_plugin(&mut self, plugin: &Setting, report: &mut Report) {
        let name = plugin.path().file_name().unwrap_or_default().to_string_lossy().replace('-', "_");
        let option = |key| plugin.options.iter().rfind(|option| option.key == key).cloned();
        let (file, option) = match name {
            _ if name.contains("dynamic_security") => (&mut self.dynamic_file, option("config_file")),
            _ if name.contains("password_file") => (&mut self.password_file, option("password_file")),
            _ if name.contains("acl_file") => (&mut self.acl_file, option("acl_file")),
            _ if name.contains("persist_sqlite") => {
                let advice = "sessions and messages in SQLite cannot be read. Only mosquitto.db can.";
                return report.not_moved(&plugin.place, advice);
            }
            _ => return self.unknown_plugin = Some(plugin.clone()),
        };
        match option {
            Some(option) => *file = Some(option),
            None => self.unknown_plugin = Some(plugin.clone()),
        }
    }

    /// Otherwise Mosquitto takes any username and password, if it takes anonymous clients.
    pub fn checks_passwords(&self) -> bool {
        self.password_file.is_some() || self.dynamic_file.is_some()
    }

    pub fn has_acl_file(&self) -> bool {
        self.acl_file.is_some()
    }

    pub fn has_same_files(&self, other: &Self) -> bool {
        self.paths() == other.paths()
    }

    pub fn read(&self, report: &mut Report) -> Result<Files> {
        let mut files = Files { passwords: BTreeMap::new(), acl: None, dynamic: None };
        if let Some(setting) = &self.password_file {
            files.passwords = read_passwords(setting, report)?;
        }
        if let Some(setting) = &self.acl_file {
            let file = weirmq_mosquitto::acl::read(setting.existing_path()?)?;
            acl::examine(&file, report);
            if !self.checks_passwords() && !file.users.is_empty() {
                let message = "no password guards the `user` lines of this file, so they apply only to certificates. Give \
                               each of those users a credential with its rules.";
                report.differs(&setting.place, message);
            }
            files.acl = Some((file, Place::file(setting.path())));
        }
        if let Some(setting) = &self.dynamic_file {
            files.dynamic =
                Some((DynamicSecurity::read(setting.existing_path()?)?, Place::file(setting.path())));
            let message = "there is no $CONTROL API: use `weirmq credential` and `weirmq role`. Each subscription is granted, \
                           and the rules for subscribing apply to each message. Users in this file get no rules from an ACL file.";
            report.differs(&setting.place, message);
        }
        Ok(files)
    }

    fn paths(&self) -> [Option<&str>; 3] {
        [&self.password_file, &self.acl_file, &self.dynamic_file]
            .map(|file| Some(file.as_ref()?.value.as_str()))
    }
}

impl Files {
    /// All who are named in any of the files.
    pub fn users(&self, report: &mut Report) -> Result<BTreeMap<String, User>> {
        let mut users = BTreeMap::new();
        let in_acl = self
            .acl
            .iter()
            .flat_map(|(file, _)| &file.users)
            .map(|(name, lines)| (name, None, &lines[0].place));
        let with_password =
            self.passwords.iter().map(|(name, (hash, place))| (name, Some(hash.clone()), place));
        for (name, hash, place) in in_acl.chain(with_password) {
            let rights = self.by_acl(|file| acl::of_user(file, name, report));
            users.insert(
                name.clone(),
                User { place: place.clone(), hash, rights, client_id: None, is_disabled: false },
            );
        }
        let Some((file, place)) = &self.dynamic else { return Ok(users) };
        for client in &file.clients {
            let name = &client.username;
            if client.hash.as_ref().is_some_and(|hash| MosquittoHash::parse(hash).is_none()) {
                return Err(place.error(format_args!("the password hash of {name:?} is damaged")).into());
            }
            let user = User {
                place: place.clone(),
                hash: client.hash.clone().or_else(|| users.remove(name)?.hash),
                rights: Some(dynamic_security::rights(file, &client.roles, Some(name), place, report)),
                client_id: client.client_id.clone(),
                is_disabled: client.is_disabled,
            };
            users.insert(name.clone(), user);
        }
        Ok(users)
    }

    /// Those of a certificate whose name is in no file.
    pub fn rights_of_others(&self, report: &mut Report) -> Option<Rights> {
        self.by_acl(|file| acl::of_other_users(file, report))
    }

    pub fn rights_of_anonymous(&self, report: &mut Report) -> Option<Rights> {
        match &self.dynamic {
            Some((file, place)) => {
                Some(dynamic_security::rights(file, &file.anonymous_roles, None, place, report))
            }
            None => self.by_acl(|file| acl::of_anonymous(file, report)),
        }
    }

    /// With only the dynamic security plugin, one whom that does not know may do nothing.
    fn by_acl(&self, rights: impl FnOnce(&AclFile) -> Rights) -> Option<Rights> {
        self.acl.as_ref().map(|(file, _)| rights(file)).or(self.dynamic.as_ref().map(|_| Rights::default()))
    }
}

fn read_passwords(setting: &Setting, report: &mut Report) -> Result<BTreeMap<String, (String, Place)>> {
    let mut all = BTreeMap::new();
    for passwords::PasswordLine { place, login } in passwords::read(setting.existing_path()?)? {
        let Some((name, hash)) = login.filter(|(name, _)| !name.is_empty()) else {
            report.not_moved(&place, "this line is not USERNAME:HASH, so Mosquitto too passes over it.");
            continue;
        };
        if !hash.starts_with('$') {
            let message = format_args!(
                "the password of {name:?} is not hashed, so Mosquitto too refuses that user. Use `weirmq credential create`."
            );
            report.not_moved(&place, message);
        } else if MosquittoHash::parse(&hash).is_none() {
            return Err(place.error("this password hash is damaged, cut short or of an unknown kind").into());
        } else if let Some((_, earlier)) = all.insert(name, (hash, place)) {
            report.not_moved(&earlier, "a later line has the same username, and takes its place.");
        }
    }
    Ok(all)
}
