//! Configuration as code: making brokers match a description, and writing one.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::{DefaultBodyLimit, FromRequest, Request};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use weirmq_connectors::Settings as ConnectorSettings;
use weirmq_registry::rows::{AuthenticatorSettings, CredentialRow};
use weirmq_registry::{
    Access, ApplyOptions, BrokerEntry, BrokerSpec, Difference, Digest, Error, FLEET_PASSWORDS,
    HashedPassword, RegistryState, random_secret, unqualify, uses_client_id,
};

use super::Routes;
use super::credential_spec::CredentialSpec;
use super::roles::RoleSpec;
use crate::auth::caller::Caller;
use crate::auth::passwords::{self, GivenPassword};
use crate::http::extract::{Body, Query};
use crate::http::problem::{ApiResult, Problem};

/// The operator's fits about 400,000 credentials.
const MAX_OPERATOR_BYTES: usize = 64 << 20;
const MAX_ACCOUNT_BYTES: usize = 8 << 20;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(apply)).routes(routes!(export))
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Description {
    /// By name.
    brokers: BTreeMap<String, BrokerDescription>,
}

/// Each part is by name.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
struct BrokerDescription {
    /// A broker that exists keeps its plan unless one is given.
    plan: Option<String>,
    /// For a new broker.
    owner: Option<String>,
    roles: BTreeMap<String, RoleSpec>,
    /// One that exists keeps its `secret` and its `headers` unless they are given.
    authenticators: BTreeMap<String, AuthenticatorSettings>,
    credentials: BTreeMap<String, CredentialSpec>,
    /// One that exists keeps its secrets and its `paused` unless they are given.
    connectors: BTreeMap<String, ConnectorSettings>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ApplyQuery {
    /// Only say what would change.
    #[serde(default)]
    dry_run: bool,
    /// In the brokers that are described, delete what is not. No broker is deleted, and no temporary credential.
    #[serde(default)]
    prune: bool,
}

#[derive(Serialize, ToSchema)]
struct Applied {
    dry_run: bool,
    changes: Vec<Difference>,
    /// The brokers that have over 200 passwords in the description. Those are hashed with PBKDF2, and not Argon2.
    fleets: Vec<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ExportQuery {
    /// Only this one.
    broker: Option<String>,
}

/// Make brokers, roles, credentials, authenticators and connectors match a description
///
/// All of it takes effect, or nothing.
#[utoipa::path(post, path = "/api/v1/apply", params(ApplyQuery), request_body = Description, responses((status = OK, body = Applied)))]
async fn apply(
    caller: Caller,
    Query(query): Query<ApplyQuery>,
    mut request: Request,
) -> ApiResult<Json<Applied>> {
    DefaultBodyLimit::max(if caller.is_operator() { MAX_OPERATOR_BYTES } else { MAX_ACCOUNT_BYTES })
        .apply(&mut request);
    let Body(Description { brokers }) = Body::from_request(request, &()).await?;
    let ApplyQuery { dry_run, prune } = query;
    let (mut described, mut fleets) = (Vec::new(), Vec::new());
    for (name, description) in brokers {
        let broker = name.clone();
        let (description, given) = caller
            .read(move |registry, caller| take_passwords(&broker, description, registry, caller))
            .await?;
        let is_fleet = given.len() > FLEET_PASSWORDS;
        fleets.extend(is_fleet.then(|| name.clone()));
        let hash = match (dry_run, is_fleet) {
            // It only has to differ from the present one.
            (true, _) => |_: &str| HashedPassword::Sha256(Digest::of(random_secret().as_bytes())),
            (false, true) => HashedPassword::for_fleet,
            (false, false) => HashedPassword::chosen,
        };
        let (usernames, given): (Vec<_>, _) = given.into_iter().unzip();
        let hashes = passwords::hash_all(caller.account(), given, hash).await?;
        described.push((name, description, usernames.into_iter().zip(hashes).collect()));
    }
    let applied = caller.write(move |registry, caller| {
        let to_spec = |(name, description, hashes): (String, _, _)| {
            Ok((name.clone(), broker_spec(&name, description, hashes, registry, caller)?))
        };
        let specs = described.into_iter().map(to_spec).collect::<ApiResult<BTreeMap<_, _>>>()?;
        let names = Vec::from_iter(specs.keys().cloned());
        let account = (!caller.is_operator()).then(|| caller.account());
        let changes = registry.apply_specs(specs, &ApplyOptions { account, prune, dry_run })?;
        let mut changed = Vec::new();
        for name in names.iter().filter(|_| !dry_run) {
            let own = Vec::from_iter(changes.iter().filter(|change| change.broker == *name));
            if !own.is_empty() {
                let entry = registry.brokers().get(name)?;
                caller.audit_in(entry.row(), describe_changes(name, &own));
                changed.push(Arc::clone(entry.broker()));
            }
        }
        Ok((changes, changed))
    });
    let (changes, changed) = applied.await?;
    caller.api().wait_for_policy(changed).await;
    caller.api().update_connectors();
    Ok(Json(Applied { dry_run, changes, fleets }))
}

/// It names the first few.
fn describe_changes(broker: &str, changes: &[&Difference]) -> String {
    let named = changes.iter().take(10).map(|one| format!("{} {} {:?}", one.action, one.kind, one.name));
    format!("applied {} changes to the broker {broker}: {}", changes.len(), Vec::from_iter(named).join(", "))
}

fn check_may_describe(name: &str, registry: &RegistryState, caller: &Caller) -> ApiResult<()> {
    match registry.brokers().get(name) {
        Ok(entry) if caller.may_see(entry.row()) => caller.require_access(entry.row(), Access::Admin),
        found => {
            caller.require_whole_account("change other brokers")?;
            found.map_or(Ok(()), |_| Err(Error::conflict(None, "a broker with this name exists").into()))
        }
    }
}

/// Each is given with its username.
fn take_passwords(
    broker: &str,
    mut description: BrokerDescription,
    registry: &RegistryState,
    caller: &Caller,
) -> ApiResult<(BrokerDescription, Vec<(String, GivenPassword)>)> {
    check_may_describe(broker, registry, caller)
        .map_err(|problem| problem.within(&format!("brokers.{broker}")))?;
    let mut given = Vec::new();
    for (username, spec) in &mut description.credentials {
        let Some(text) = spec.password.take() else { continue };
        let password = GivenPassword::new(text, registry.credential(broker, username).ok().cloned());
        given.push((username.clone(), password.map_err(in_credential(broker, username))?));
    }
    Ok((description, given))
}

fn broker_spec(
    broker: &str,
    description: BrokerDescription,
    mut hashes: BTreeMap<String, HashedPassword>,
    registry: &RegistryState,
    caller: &Caller,
) -> ApiResult<BrokerSpec> {
    check_may_describe(broker, registry, caller)
        .map_err(|problem| problem.within(&format!("brokers.{broker}")))?;
    let BrokerDescription { plan, owner, roles, authenticators, credentials, connectors } = description;
    let update = |(username, spec): (String, CredentialSpec)| {
        let old = registry.credential(broker, &username).ok().map(|old| old.row());
        let update = if spec.username.is_some() {
            Err(Problem::invalid("username", "leave it out: the credential's name says it"))
        } else if spec.expires_in.is_some() {
            Err(Problem::invalid("expires_in", "it would differ each time; give expires_at"))
        } else {
            spec.into_update(hashes.remove(&username), old, caller)
        };
        let update = update.map_err(in_credential(broker, &username))?;
        Ok((username, update))
    };
    let credentials = credentials.into_iter().map(update).collect::<ApiResult<_>>()?;
    let roles = roles.into_iter().map(|(name, role)| (name, role.acl)).collect();
    Ok(BrokerSpec { plan, owner, roles, credentials, authenticators, connectors })
}

fn in_credential(broker: &str, username: &str) -> impl FnOnce(Problem) -> Problem {
    move |problem| problem.within(&format!("brokers.{broker}.credentials.{username}"))
}

/// Describe the brokers that the caller may see, without their secrets
#[utoipa::path(get, path = "/api/v1/export", params(ExportQuery), responses((status = OK, body = Description)))]
async fn export(
    mut caller: Caller,
    Query(ExportQuery { broker }): Query<ExportQuery>,
) -> ApiResult<Json<Description>> {
    caller.set_broker(broker.clone(), Access::Viewer);
    let described = caller.read(move |registry, caller| {
        let is_wanted = |entry: &&BrokerEntry| {
            caller.may_see(entry.row()) && broker.as_ref().is_none_or(|name| *name == entry.row().name)
        };
        let entries = registry.brokers().all().values().filter(is_wanted);
        Ok(entries.map(|entry| (entry.row().name.clone(), describe_broker(entry, registry))).collect())
    });
    Ok(Json(Description { brokers: described.await? }))
}

fn describe_broker(entry: &BrokerEntry, registry: &RegistryState) -> BrokerDescription {
    let roles = registry.roles().of(entry.id()).iter();
    let authenticators = registry.authenticators().of(entry.id()).iter();
    let credentials = registry.credentials().of(entry.id()).values().map(|credential| credential.row());
    let connectors = registry.connectors().of(entry.id()).iter();
    let short_name = |row: &CredentialRow| {
        let name = unqualify(&row.username, &entry.row().name);
        // Such as `a@acme@acme`, whose short name would stand for another credential.
        if unqualify(name, &entry.row().name) == name { name.to_owned() } else { row.username.clone() }
    };
    BrokerDescription {
        plan: Some(entry.plan().into()),
        owner: entry.row().owner.clone(),
        roles: roles.map(|(name, row)| (name.clone(), RoleSpec { acl: row.acl.clone() })).collect(),
        authenticators: authenticators
            .map(|(name, one)| (name.clone(), one.row().settings.without_secrets()))
            .collect(),
        connectors: connectors
            .map(|(name, one)| (name.clone(), one.row.settings.without_secrets()))
            .collect(),
        credentials: credentials
            .filter(|row| !row.temporary)
            .map(|row| (short_name(row), describe_credential(row, registry)))
            .collect(),
    }
}

fn describe_credential(row: &CredentialRow, registry: &RegistryState) -> CredentialSpec {
    let role = row.role.as_ref().and_then(|name| registry.roles().get(row.broker, name).ok());
    let would_be_pinned = row.acl.iter().chain(role.map(|role| &role.acl)).any(|acl| uses_client_id(acl));
    CredentialSpec {
        certificate_sha256: row.certificate,
        client_id: row.pinned.then(|| row.client_id.clone()),
        pinned: (would_be_pinned && !row.pinned).then_some(false),
        role: row.role.clone(),
        acl: row.acl.clone(),
        max_in_flight: row.max_in_flight,
        expires_at: row.expires_at,
        yields_sessions: row.yields_sessions.then_some(true),
        ..Default::default()
    }
}
