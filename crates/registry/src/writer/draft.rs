//! Changes to one broker's roles, credentials, authenticators and connectors that have been checked, and not yet committed.

use std::collections::BTreeMap;

use super::edits::{Edit, Row};
use crate::error::{Error, Result};
use crate::rows::{
    AuthenticatorRow, AuthenticatorType, BrokerRow, ConnectorRow, CredentialRow, RoleRow, RuleRow,
};
use crate::state::RegistryState;

const MAX_ROLES: usize = 10_000;
/// A login may be tried with each.
const MAX_AUTHENTICATORS: usize = 16;
/// Whatever the plan allows. Each has a task, and a copy of each of its messages.
const MAX_CONNECTORS: u64 = 100;
/// A broker that an account owns may have this many credentials, or ten for each session that its plan allows.
const OWNED_CREDENTIALS: u64 = 1000;
/// For such a broker, all its rules together may have this many bytes for each credential that it may have.
const OWNED_RULE_BYTES: u64 = 1024;
const OWNED_ROLES: usize = 100;
/// For all its authenticators' certificates, keys and CRLs. That fits 80,000 revoked certificates.
const OWNED_AUTHENTICATOR_BYTES: usize = 4 << 20;

/// The files beside this one have its methods for each kind of row.
pub(super) struct Draft<'a> {
    pub state: &'a RegistryState,
    pub broker: BrokerRow,
    pub roles: Changes<'a, RoleRow>,
    pub credentials: Changes<'a, CredentialRow>,
    pub authenticators: Changes<'a, AuthenticatorRow>,
    pub connectors: Changes<'a, ConnectorRow>,
}

type Find<'a, T> = dyn Fn(&str) -> Option<&'a T> + 'a;
type Rows<'a, T> = Box<dyn Iterator<Item = (&'a String, &'a T)> + 'a>;

/// The rows of one kind, by name, as they are and as they will be.
pub(super) struct Changes<'a, T> {
    find: Box<Find<'a, T>>,
    list: Box<dyn Fn() -> Rows<'a, T> + 'a>,
    /// `None` deletes.
    changed: BTreeMap<String, Option<T>>,
}

impl<'a, T: Clone> Changes<'a, T> {
    fn new<V>(present: &'a BTreeMap<String, V>, row: fn(&V) -> &T) -> Self {
        Self {
            find: Box::new(move |name| present.get(name).map(row)),
            list: Box::new(move || Box::new(present.iter().map(move |(name, item)| (name, row(item))))),
            changed: BTreeMap::new(),
        }
    }

    /// As it will be.
    pub fn get(&self, name: &str) -> Option<&T> {
        self.changed.get(name).map_or_else(|| (self.find)(name), Option::as_ref)
    }

    /// As they will be.
    pub fn all(&self) -> impl Iterator<Item = &T> {
        let kept = (self.list)().filter(|(name, _)| !self.changed.contains_key(*name));
        kept.map(|(_, row)| -> &T { row }).chain(self.changed.values().flatten())
    }

    pub fn is_changed(&self, name: &str) -> bool {
        self.changed.contains_key(name)
    }

    pub fn set(&mut self, name: &str, row: T) {
        self.changed.insert(name.into(), Some(row));
    }

    pub fn remove(&mut self, name: &str) {
        self.changed.insert(name.into(), None);
    }

    /// Removes those that have not been set, unless `stays` picks them.
    pub fn prune(&mut self, stays: impl Fn(&T) -> bool) {
        for (name, _) in (self.list)().filter(|(_, row)| !stays(row)) {
            self.changed.entry(name.clone()).or_insert(None);
        }
    }

    fn removed(&self) -> impl Iterator<Item = &String> {
        self.changed.iter().filter(|(_, row)| row.is_none()).map(|(name, _)| name)
    }

    fn has_puts(&self) -> bool {
        self.changed.values().any(Option::is_some)
    }

    /// Without the rows that stay as they are.
    fn into_edits(self, wrap: fn(T) -> Row) -> impl Iterator<Item = Edit> {
        let edit = move |(name, new): (String, Option<T>)| Edit {
            old: (self.find)(&name).cloned().map(wrap),
            new: new.map(wrap),
        };
        let json = |row: &Option<Row>| row.as_ref().map(Row::to_json);
        self.changed.into_iter().map(edit).filter(move |edit| json(&edit.old) != json(&edit.new))
    }
}

impl<'a> Draft<'a> {
    /// The broker may be one that is yet to be committed.
    pub fn new(state: &'a RegistryState, broker: BrokerRow) -> Self {
        Self {
            roles: Changes::new(state.roles().of(broker.id), |row| row),
            credentials: Changes::new(state.credentials().of(broker.id), |credential| credential.row()),
            authenticators: Changes::new(state.authenticators().of(broker.id), |authenticator| {
                authenticator.row()
            }),
            connectors: Changes::new(state.connectors().of(broker.id), |entry| &entry.row),
            state,
            broker,
        }
    }

    /// The rules of the role that a credential or an authenticator names.
    pub fn rules_of(&self, role: Option<&str>) -> Result<&[RuleRow]> {
        let Some(name) = role else { return Ok(&[]) };
        let missing =
            || Error::invalid("role", format_args!("the broker has no role {name:?}; make that first"));
        Ok(&self.roles.get(name).ok_or_else(missing)?.acl)
    }

    /// Checks what concerns several rows.
    pub fn finish(self) -> Result<Vec<Edit>> {
        self.check_removed_roles()?;
        self.check_counts()?;
        self.check_connector_count()?;
        if self.broker.owner.is_some()
            && (self.roles.has_puts() || self.credentials.has_puts() || self.authenticators.has_puts())
        {
            self.check_tenant_limits()?;
        }
        let authenticators = self.authenticators.into_edits(|row| Row::Authenticator(Box::new(row)));
        Ok(self
            .roles
            .into_edits(Row::Role)
            .chain(authenticators)
            .chain(self.connectors.into_edits(|row| Row::Connector(Box::new(row))))
            .chain(self.credentials.into_edits(Row::Credential))
            .collect())
    }

    fn check_removed_roles(&self) -> Result<()> {
        for role in self.roles.removed() {
            let credentials = self.credentials.all().filter(|row| row.role.as_ref() == Some(role));
            let authenticators =
                self.authenticators.all().filter(|row| row.settings.roles().any(|own| own == role));
            let authenticators = authenticators.map(|row| ("authenticator", &row.name));
            if let Some((kind, name)) =
                authenticators.chain(credentials.map(|row| ("credential", &row.username))).next()
            {
                let message = format_args!("the {kind} {name:?} has the role {role}; give it another first");
                return Err(Error::conflict(None, message));
            }
        }
        Ok(())
    }

    fn check_counts(&self) -> Result<()> {
        let max_roles = if self.broker.owner.is_some() { OWNED_ROLES } else { MAX_ROLES };
        if self.roles.has_puts() && self.roles.all().count() > max_roles {
            return Err(Error::Forbidden(format!("this broker may have {max_roles} roles; delete some")));
        }
        if self.authenticators.all().count() > MAX_AUTHENTICATORS {
            return Err(Error::Forbidden(format!(
                "a broker may have {MAX_AUTHENTICATORS} authenticators; delete some"
            )));
        }
        if self.authenticators.all().filter(|row| row.settings.kind == AuthenticatorType::Http).count() > 1 {
            return Err(Error::conflict(
                "type",
                "a broker may have one http authenticator; change or delete the other",
            ));
        }
        Ok(())
    }

    /// A broker that has moved to a smaller plan keeps those that it has.
    fn check_connector_count(&self) -> Result<()> {
        let hosting = self.state.hosting();
        let of_plan =
            hosting.plans.get(hosting.plan_name(&self.broker)).map_or(0, |plan| plan.max_connectors);
        let limit = of_plan.min(MAX_CONNECTORS);
        let present = self.state.connectors().of(self.broker.id).len() as u64;
        if self.connectors.all().count() as u64 > limit.max(present) {
            return Err(Error::Forbidden(format!(
                "this broker may have {limit} connectors (max_connectors)"
            )));
        }
        Ok(())
    }

    /// All of this is held in memory, so a tenant may have only so much.
    fn check_tenant_limits(&self) -> Result<()> {
        let texts = self
            .authenticators
            .all()
            .flat_map(|row| [&row.settings.ca, &row.settings.crl, &row.settings.public_key]);
        let subjects = self.authenticators.all().flat_map(|row| row.settings.subject_roles.iter().flatten());
        let subject_bytes: usize = subjects.map(|(name, role)| 64 + name.len() + role.len()).sum();
        if subject_bytes + texts.flatten().map(String::len).sum::<usize>() > OWNED_AUTHENTICATOR_BYTES {
            return Err(Error::Forbidden(
                "this broker's CAs, CRLs, keys and subject_roles may have 4 MiB in all".into(),
            ));
        }
        let hosting = self.state.hosting();
        let sessions = hosting.plans.get(hosting.plan_name(&self.broker)).map_or(0, |plan| plan.max_sessions);
        let limit = sessions.saturating_mul(10).max(OWNED_CREDENTIALS);
        if limit == u64::MAX {
            return Ok(());
        }
        let present = self.state.credentials().of(self.broker.id).len() as u64;
        if self.credentials.all().count() as u64 > limit.max(present) {
            return Err(Error::Forbidden(format!("this broker may have {limit} credentials; revoke some")));
        }
        let own_rules = self.credentials.all().flat_map(|row| row.acl.iter().flatten());
        let rules = own_rules.chain(self.roles.all().flat_map(|row| &row.acl));
        let rule_bytes: usize = rules.map(|rule| size_of::<RuleRow>() + rule.filter.len()).sum();
        if rule_bytes as u64 > limit.saturating_mul(OWNED_RULE_BYTES) {
            let message = "this broker's access rules are too large in all; use a role, wildcards or %u";
            return Err(Error::Forbidden(message.into()));
        }
        Ok(())
    }
}
