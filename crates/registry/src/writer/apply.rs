//! Making several brokers match a description, in one commit or not at all.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::brokers::NewBrokers;
use super::draft::Draft;
use super::edits::{Edit, Row};
use super::{Author, CredentialUpdate, RegistryWriter};
use crate::error::{Error, Result};
use crate::names::OPERATOR;
use crate::rows::{AuthenticatorSettings, BrokerRow, RuleRow};

/// Members of rows that users do not set.
const INTERNAL_MEMBERS: [&str; 10] = [
    "made_by",
    "former_routes",
    "broker",
    "id",
    "name",
    "username",
    "created_at",
    "generation",
    "is_operators",
    "certificate_expires_at",
];
/// Members whose values are secret, or too long to show.
const UNSHOWN_MEMBERS: [&str; 7] = ["key", "password", "secret", "headers", "ca", "crl", "public_key"];

/// What one broker is to have.
#[derive(Default)]
pub struct BrokerSpec {
    /// With `None`, an existing broker keeps its plan, and so for the owner.
    pub plan: Option<String>,
    pub owner: Option<String>,
    pub roles: BTreeMap<String, Vec<RuleRow>>,
    pub credentials: Vec<(String, CredentialUpdate)>,
    pub authenticators: BTreeMap<String, AuthenticatorSettings>,
    pub connectors: BTreeMap<String, weirmq_connectors::Settings>,
}

pub struct ApplyOptions<'a> {
    /// The account on whose behalf it is done, and within whose limits. `None` for the operator.
    pub account: Option<&'a str>,
    /// Delete the roles, credentials, authenticators and connectors that a described broker has besides those described.
    pub prune: bool,
    pub dry_run: bool,
}

/// One thing that has been changed, or would be.
#[derive(Serialize, ToSchema)]
pub struct Difference {
    pub broker: String,
    /// `broker`, `role`, `credential`, `authenticator` or `connector`.
    pub kind: &'static str,
    pub name: String,
    /// `create`, `update` or `delete`.
    pub action: &'static str,
    /// For an update.
    pub fields: Vec<ChangedField>,
    /// One that has been generated. It is never shown again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub password: Option<String>,
}

/// `old` and `new` are left out for secrets and PEM text.
#[derive(Serialize, ToSchema)]
pub struct ChangedField {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub old: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new: Option<Value>,
}

impl RegistryWriter<'_> {
    /// An error names its place, as in `brokers.acme.roles.device.acl[0].filter`. The caller has checked that the
    /// account may see the brokers that exist.
    pub fn apply_specs(
        &mut self,
        specs: BTreeMap<String, BrokerSpec>,
        options: &ApplyOptions,
    ) -> Result<Vec<Difference>> {
        let mut new_brokers = NewBrokers::new(self);
        let mut edits = Vec::new();
        let mut differences = Vec::new();
        for (name, spec) in specs {
            let planned = self.plan_broker(&name, spec, options, &mut new_brokers);
            let (own_edits, mut passwords) =
                planned.map_err(|error| error.within(&format!("brokers.{name}")))?;
            differences.extend(own_edits.iter().filter_map(|edit| {
                let difference = Difference::of(&name, edit)?;
                let is_issued = difference.kind == "credential" && !options.dry_run;
                Some(Difference {
                    password: passwords.remove(&difference.name).filter(|_| is_issued),
                    ..difference
                })
            }));
            edits.extend(own_edits);
        }
        edits.extend(new_brokers.finish());
        self.check_certificates(&edits)?;
        if !options.dry_run {
            self.commit(edits)?;
        }
        Ok(differences)
    }

    /// Also gives the generated passwords, by username.
    fn plan_broker(
        &self,
        name: &str,
        spec: BrokerSpec,
        options: &ApplyOptions,
        new_brokers: &mut NewBrokers,
    ) -> Result<(Vec<Edit>, BTreeMap<String, String>)> {
        let old = self.brokers().get(name).ok().map(|entry| entry.row().clone());
        let row = self.plan_broker_row(name, &spec, options, new_brokers)?;
        let mut edits = Vec::new();
        if old.as_ref().is_none_or(|old| old.plan != row.plan) {
            edits.extend(old.as_ref().map(|old| self.usage_upgrades(old)).transpose()?.unwrap_or_default());
            edits.push(Edit { old: old.map(Row::Broker), new: Some(Row::Broker(row.clone())) });
        }
        // An exported file has the URLs that accounts chose, and applying it must not vouch for those.
        let is_operators_alone = row.owner.is_none() && row.members.is_empty();
        let author =
            if options.account.is_none() && is_operators_alone { Author::Operator } else { Author::Account };
        let mut draft = Draft::new(self, row);
        for (name, acl) in spec.roles {
            draft.set_role(&name, acl).map_err(|error| error.within(&format!("roles.{name}")))?;
        }
        if options.prune {
            draft.roles.prune(|_| false);
        }
        for (name, mut settings) in spec.authenticators {
            if let Some(old) = draft.authenticators.get(&name) {
                keep_secrets(&mut settings, &old.settings);
            }
            let outcome = draft.set_authenticator(&name, settings, author);
            outcome.map_err(|error| error.within(&format!("authenticators.{name}")))?;
        }
        for (name, mut settings) in spec.connectors {
            if let Some(old) = draft.connectors.get(&name) {
                settings.keep_secrets_of(&old.settings);
                // A pause is the operator's answer to some event, which a file that is silent about it must not undo.
                settings.paused = settings.paused.or(old.settings.paused);
            }
            let outcome = draft.set_connector(&name, settings, author);
            outcome.map_err(|error| error.within(&format!("connectors.{name}")))?;
        }
        let mut passwords = BTreeMap::new();
        for (name, update) in spec.credentials {
            let issued = draft
                .set_credential(&name, update)
                .map_err(|error| error.within(&format!("credentials.{name}")))?;
            passwords.extend(issued.password.map(|password| (issued.username, password)));
        }
        if options.prune {
            draft.authenticators.prune(|_| false);
            draft.connectors.prune(|_| false);
            draft.credentials.prune(|row| row.temporary);
        }
        edits.extend(draft.finish()?);
        Ok((edits, passwords))
    }

    fn plan_broker_row(
        &self,
        name: &str,
        spec: &BrokerSpec,
        options: &ApplyOptions,
        new_brokers: &mut NewBrokers,
    ) -> Result<BrokerRow> {
        let plan = spec.plan.as_deref();
        let owner = spec.owner.as_deref().filter(|owner| *owner != OPERATOR);
        let Ok(entry) = self.brokers().get(name) else {
            return match options.account {
                Some(account) if owner.is_some_and(|owner| owner != account) => {
                    Err(Error::Forbidden("only the operator may make a broker for someone else".into()))
                }
                Some(account) => new_brokers.add_own(account, name, plan),
                None => new_brokers.add(
                    name,
                    plan,
                    owner.map(|owner| self.accounts().get(owner).cloned()).transpose()?,
                ),
            };
        };
        if spec.owner.is_some() && owner != entry.row().owner.as_deref() {
            return Err(Error::invalid("owner", "the broker exists, and has another owner"));
        }
        match plan.filter(|plan| *plan != entry.plan()) {
            None => Ok(entry.row().clone()),
            Some(_) if options.account.is_some() => {
                Err(Error::Forbidden("only the operator may change a broker's plan".into()))
            }
            Some(plan) => self.with_plan(entry.row(), plan),
        }
    }
}

/// An export has no secrets, so those that a description leaves out stay. Headers stay only with their URL, as
/// they could otherwise be read by pointing it elsewhere.
fn keep_secrets(new: &mut AuthenticatorSettings, old: &AuthenticatorSettings) {
    if new.kind == old.kind && (&new.jwks_url, &new.public_key, &new.secret) == (&None, &None, &None) {
        new.secret.clone_from(&old.secret);
    }
    if new.headers.is_none() && new.url == old.url {
        new.headers.clone_from(&old.headers);
    }
}

impl Difference {
    fn of(broker: &str, edit: &Edit) -> Option<Self> {
        let (kind, name) = match edit.new.as_ref().or(edit.old.as_ref())? {
            Row::Broker(row) => ("broker", &row.name),
            Row::Role(row) => ("role", &row.name),
            Row::Credential(row) => ("credential", &row.username),
            Row::Authenticator(row) => ("authenticator", &row.name),
            Row::Connector(row) => ("connector", &row.name),
            _ => return None,
        };
        let (action, fields) = match (&edit.old, &edit.new) {
            (Some(old), Some(new)) => ("update", changed_fields(members(old), members(new))),
            (None, _) => ("create", Vec::new()),
            (_, None) => ("delete", Vec::new()),
        };
        Some(Self { broker: broker.into(), kind, name: name.clone(), action, fields, password: None })
    }
}

/// Those that users set.
fn members(row: &Row) -> Map<String, Value> {
    let mut members: Map<_, _> = serde_json::from_str(&row.to_json()).expect("each row is an object");
    members.retain(|name, _| !INTERNAL_MEMBERS.contains(&name.as_str()));
    match members.remove("settings") {
        Some(Value::Object(settings)) => settings,
        _ => members,
    }
}

fn changed_fields(old: Map<String, Value>, new: Map<String, Value>) -> Vec<ChangedField> {
    let names = new.keys().chain(old.keys().filter(|name| !new.contains_key(*name)));
    let value = |members: &Map<_, Value>, name: &String| members.get(name).cloned().unwrap_or_default();
    let changed = names.filter(|name| value(&old, name) != value(&new, name)).map(|name| {
        let shown = |members| (!UNSHOWN_MEMBERS.contains(&name.as_str())).then(|| value(members, name));
        ChangedField { name: name.clone(), old: shown(&old), new: shown(&new) }
    });
    changed.collect()
}
