//! The file of the dynamic security plugin.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::Path;

use serde::Deserialize;

use crate::text::{Error, Place, read_bytes};

pub struct DynamicSecurity {
    pub defaults: Defaults,
    pub clients: Vec<Client>,
    /// The roles of anonymous clients, in the order in which they are tried.
    pub anonymous_roles: Vec<String>,
    /// By name. Each one's rules are in the order of their priorities.
    pub roles: HashMap<String, Vec<Rule>>,
    /// From Mosquitto 2.1 on, `%c` and `%u` in a rule stand for the client id and the username.
    pub has_placeholders: bool,
}

/// What is allowed where no rule matches.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Defaults {
    pub publish_client_send: bool,
    pub publish_client_receive: bool,
    pub subscribe: bool,
}

pub struct Client {
    pub username: String,
    /// As in a password file.
    pub hash: Option<String>,
    /// The only one that it may use.
    pub client_id: Option<String>,
    pub is_disabled: bool,
    /// Its own and then its groups', in the order in which they are tried.
    pub roles: Vec<String>,
}

#[derive(Deserialize)]
pub struct Rule {
    acltype: String,
    pub topic: String,
    #[serde(default)]
    priority: i64,
    #[serde(default)]
    pub allow: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct File {
    #[serde(default, rename = "defaultACLAccess")]
    defaults: Defaults,
    clients: Vec<StoredClient>,
    #[serde(default)]
    groups: Vec<Group>,
    #[serde(default)]
    roles: Vec<Role>,
    anonymous_group: Option<String>,
    change_index: Option<u64>,
}

#[derive(Deserialize)]
struct StoredClient {
    username: String,
    encoded_password: Option<String>,
    password: Option<String>,
    salt: Option<String>,
    iterations: Option<u32>,
    clientid: Option<String>,
    #[serde(default)]
    disabled: bool,
    #[serde(default)]
    roles: Vec<Member>,
}

#[derive(Deserialize)]
struct Group {
    groupname: String,
    #[serde(default)]
    roles: Vec<Member>,
    #[serde(default)]
    clients: Vec<Member>,
}

#[derive(Deserialize)]
struct Role {
    rolename: String,
    #[serde(default)]
    acls: Vec<Rule>,
}

#[derive(Deserialize)]
struct Member {
    #[serde(alias = "rolename", alias = "username")]
    name: String,
    priority: Option<i64>,
}

impl Rule {
    /// Such as `publishClientSend`.
    pub fn has_type(&self, name: &str) -> bool {
        self.acltype.eq_ignore_ascii_case(name)
    }
}

impl Member {
    fn rank(&self) -> Reverse<i64> {
        Reverse(self.priority.unwrap_or(-1))
    }
}

impl DynamicSecurity {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let place = Place::file(path);
        let file: File = serde_json::from_slice(&read_bytes(&place)?).map_err(|error| {
            Place { line: Some(error.line()), ..place }.error(format_args!("it is damaged: {error}"))
        })?;
        let mut memberships: HashMap<&str, Vec<_>> = HashMap::new();
        for group in &file.groups {
            for member in &group.clients {
                memberships.entry(&member.name).or_default().push((member.rank(), group));
            }
        }
        let client = |stored: &StoredClient| {
            let mut groups = memberships.get(stored.username.as_str()).cloned().unwrap_or_default();
            groups.sort_by_key(|(rank, group)| (*rank, &group.groupname));
            let of_groups = groups.into_iter().flat_map(|(_, group)| in_order(&group.roles));
            Client {
                username: stored.username.clone(),
                hash: stored.hash(),
                client_id: stored.clientid.clone(),
                is_disabled: stored.disabled,
                roles: in_order(&stored.roles).chain(of_groups).collect(),
            }
        };
        let anonymous =
            file.groups.iter().find(|group| Some(&group.groupname) == file.anonymous_group.as_ref());
        let sorted = |Role { rolename, mut acls }| {
            acls.sort_by_key(|rule| Reverse(rule.priority));
            (rolename, acls)
        };
        Ok(Self {
            has_placeholders: file.change_index.is_some()
                || file.clients.iter().any(|one| one.encoded_password.is_some()),
            clients: file.clients.iter().map(client).collect(),
            anonymous_roles: anonymous.into_iter().flat_map(|group| in_order(&group.roles)).collect(),
            roles: file.roles.into_iter().map(sorted).collect(),
            defaults: file.defaults,
        })
    }
}

impl StoredClient {
    fn hash(&self) -> Option<String> {
        let of_parts =
            || Some(format!("$7${}${}${}", self.iterations?, self.salt.as_ref()?, self.password.as_ref()?));
        self.encoded_password.clone().or_else(of_parts)
    }
}

fn in_order(roles: &[Member]) -> impl Iterator<Item = String> {
    let mut roles = Vec::from_iter(roles);
    roles.sort_by_key(|role| (role.rank(), &role.name));
    roles.into_iter().map(|role| role.name.clone())
}
