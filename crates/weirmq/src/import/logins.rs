//! Making one broker's credentials, roles and authenticators from the users of all listeners.
//!
//! Listeners with the same files and the same way of logging in form a group. If there are several groups, each
//! listener names the roles that may use it, so no user gains a listener.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use weirmq_registry::rows::{AuthenticatorSettings, RuleRow};
use weirmq_registry::{
    BrokerSpec, CredentialUpdate, HashedPassword, NewPassword, Pin, Timestamp, check_client_id, check_name,
};

use super::listeners::Listener;
use super::report::Report;
use super::rules::Rights;
use super::security::{Files, User};

pub struct Logins {
    pub groups: Vec<Group>,
    /// Some username ends like that of another broker's credential.
    pub needs_fixed_broker: bool,
}

#[derive(Default)]
pub struct Group {
    /// Those that its credentials or its authenticator have.
    pub roles: BTreeSet<String>,
    /// With `None`, anonymous clients may do everything.
    pub anonymous_role: Option<String>,
    /// For a group whose users are named by their certificates.
    pub authenticator: Option<String>,
}

#[derive(Default)]
struct Builder {
    spec: BrokerSpec,
    groups: Vec<Group>,
    /// By the groups that may use it and by its rules.
    role_names: HashMap<(Vec<usize>, Vec<RuleRow>), String>,
}

impl Logins {
    /// It sets each listener's group.
    pub fn build(listeners: &mut [Listener], report: &mut Report) -> Result<(Self, BrokerSpec)> {
        let firsts = assign_groups(listeners);
        let mut builder = Builder::default();
        let mut users = BTreeMap::new();
        for (index, &first) in firsts.iter().enumerate() {
            let listener = &listeners[first];
            let files = listener.security.read(report)?;
            let mut group = Group::default();
            if listener.identity.is_some() {
                builder.add_authenticator(listener, &files, &mut group, report)?;
            } else {
                files
                    .users(report)?
                    .into_iter()
                    .for_each(|(name, user)| merge(name, user, index, &mut users, report));
            }
            if listeners.iter().any(|one| one.group == Some(index) && one.admits_anonymous()) {
                let rules = files
                    .rights_of_anonymous(report)
                    .map(|all| all.joined("anonymous clients", &listener.place, report));
                group.anonymous_role = rules.map(|rules| builder.add_role("anonymous", rules));
            }
            builder.groups.push(group);
        }
        let needs_fixed_broker =
            users.keys().filter_map(|name| name.rsplit_once('@')).any(|(_, end)| check_name(end).is_ok());
        builder.add_credentials(users, report);
        Ok((Self { groups: builder.groups, needs_fixed_broker }, builder.spec))
    }
}

/// Gives the index of each group's first listener.
fn assign_groups(listeners: &mut [Listener]) -> Vec<usize> {
    let mut firsts: Vec<usize> = Vec::new();
    for index in 0..listeners.len() {
        let listener = &listeners[index];
        if listener.is_closed {
            continue;
        }
        let is_alike = |first: &usize| {
            let other = &listeners[*first];
            other.security.has_same_files(&listener.security) && other.identity == listener.identity
        };
        let group = firsts.iter().position(is_alike).unwrap_or(firsts.len());
        firsts.extend((group == firsts.len()).then_some(index));
        listeners[index].group = Some(group);
    }
    firsts
}

/// A credential has one password and one list of rules, so it may not get all of its groups.
fn merge(
    name: String,
    user: User,
    group: usize,
    all: &mut BTreeMap<String, (User, Vec<usize>)>,
    report: &mut Report,
) {
    if user.hash.is_none() {
        return;
    }
    let Some((earlier, groups)) = all.get_mut(&name) else {
        all.insert(name, (user, vec![group]));
        return;
    };
    let is_same_login = (&earlier.hash, &earlier.client_id, earlier.is_disabled)
        == (&user.hash, &user.client_id, user.is_disabled);
    let has_same_rights = earlier.rights == user.rights;
    if !is_same_login || !(has_same_rights || earlier.rights.is_none() || user.rights.is_none()) {
        let message = format_args!(
            "{name:?} has another password hash or other rules on an earlier listener, and can now use only that one. \
             For the others, make a credential with another username."
        );
        return report.not_moved(&user.place, message);
    }
    if !has_same_rights {
        report.differs(
            &user.place,
            format_args!("{name:?} had rules on only some listeners, and now has them on all."),
        );
    }
    earlier.rights = earlier.rights.take().or(user.rights);
    groups.push(group);
}

impl Builder {
    fn add_credentials(&mut self, users: BTreeMap<String, (User, Vec<usize>)>, report: &mut Report) {
        let has_several_groups = self.groups.len() > 1;
        for (name, (user, groups)) in users {
            if let Some(Err(error)) = user.client_id.as_deref().map(check_client_id) {
                report
                    .not_moved(&user.place, format_args!("the user {name:?} is left out, for its {error}."));
                continue;
            }
            let rights = user.rights.or(has_several_groups.then(Rights::everything));
            let rights = rights.map(|rights| rights.within_limit(&format!("{name:?}"), &user.place, report));
            let (acl, role) =
                rights.map(|Rights { own, shared }| (own, self.shared_role(groups, shared))).unzip();
            let update = CredentialUpdate {
                password: user.hash.map(|hash| NewPassword::Chosen(HashedPassword::Mosquitto(hash))),
                pinned: Some(Pin::Stated(user.client_id.is_some())),
                client_id: user.client_id,
                acl: Some(acl.filter(|own| !own.is_empty())),
                role: Some(role),
                expires_at: Some(user.is_disabled.then(Timestamp::now)),
                is_imported: true,
                ..CredentialUpdate::default()
            };
            self.spec.credentials.push((name, update));
        }
    }

    fn add_authenticator(
        &mut self,
        listener: &Listener,
        files: &Files,
        group: &mut Group,
        report: &mut Report,
    ) -> Result<()> {
        let place = &listener.place;
        let others = files.rights_of_others(report).unwrap_or_else(Rights::everything);
        let role = self.add_role("certificates", others.joined("certificates", place, report));
        let mut subject_roles = BTreeMap::new();
        for (name, user) in files.users(report)? {
            let rules = user.rights.map(|rights| rights.joined(&format!("{name:?}"), &user.place, report));
            let rules = if user.is_disabled { Some(Vec::new()) } else { rules };
            if let Some(rules) = rules.filter(|rules| *rules != self.spec.roles[&role]) {
                subject_roles.insert(name, self.shared_role(Vec::new(), rules));
            }
        }
        let identity = listener.identity.as_ref().expect("the caller has checked it");
        let settings = serde_json::json!({
            "type": "x509", "ca": identity.ca, "crl": identity.crl, "role": role, "subject_roles": subject_roles, "pinned": false,
        });
        self.spec
            .authenticators
            .insert(role.clone(), serde_json::from_value::<AuthenticatorSettings>(settings)?);
        group.authenticator = Some(role.clone());
        group.roles.insert(role);
        Ok(())
    }

    fn shared_role(&mut self, groups: Vec<usize>, rules: Vec<RuleRow>) -> String {
        let key = (groups, rules);
        if let Some(known) = self.role_names.get(&key) {
            return known.clone();
        }
        let name = self.add_role(if key.0.is_empty() { "subject" } else { "users" }, key.1.clone());
        for &group in &key.0 {
            self.groups[group].roles.insert(name.clone());
        }
        self.role_names.insert(key, name.clone());
        name
    }

    /// Gives its name, which has a number if `name` is taken.
    fn add_role(&mut self, name: &str, rules: Vec<RuleRow>) -> String {
        let roles = &mut self.spec.roles;
        let name = if roles.contains_key(name) { format!("{name}-{}", roles.len() + 1) } else { name.into() };
        roles.insert(name.clone(), rules);
        name
    }
}
