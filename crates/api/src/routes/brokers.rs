//! Brokers, and their figures.

use std::collections::BTreeMap;

use super::audit::describe_changes;
use axum::Json;
use axum::http::StatusCode;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_engine::{Ledger, ResourceUsage, Totals};
use weirmq_registry::rows::BrokerRow;
use weirmq_registry::{Access, BrokerEntry, BrokerUpdate, OPERATOR, RegistryState, Timestamp, account_name};

use super::Routes;
use crate::Api;
use crate::auth::caller::Caller;
use crate::cluster::{ClusterNode, NodeStatus};
use crate::http::extract::{Body, Path, Query};
use crate::http::page::{Page, Paging, Search};
use crate::http::precondition::{ETag, IfMatch, Tagged};
use crate::http::problem::{ApiResult, Problem};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_brokers, create_broker))
        .routes(routes!(show_broker, update_broker, delete_broker))
        .routes(routes!(show_ledger))
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Broker)]
pub struct BrokerView {
    name: String,
    plan: String,
    /// The account that it belongs to. With `null`, it is the operator's alone.
    owner: Option<String>,
    /// The admin who becomes its owner on setting `owner` to their own name.
    #[serde(default)]
    #[schema(required)]
    offered_to: Option<String>,
    /// What the caller is to it. The operator counts as the owner.
    #[serde(default)]
    #[schema(required)]
    access: Access,
    /// For either of the next two reasons.
    suspended: bool,
    /// The operator has suspended this broker. This is what `PATCH` sets.
    #[serde(default)]
    #[schema(required)]
    self_suspended: bool,
    /// The operator has suspended its owner's account.
    #[serde(default)]
    #[schema(required)]
    owner_suspended: bool,
    created_at: Timestamp,
    #[serde(default)]
    #[schema(required)]
    etag: ETag,
    /// In a cluster, the node that runs it. With `null` there, none does or it has not answered, and the figures are 0.
    node: Option<String>,
    connections: u64,
    /// Connected or not.
    sessions: u64,
    subscriptions: u64,
    retained_messages: u64,
    /// The bytes that count against `max_storage`.
    storage: u64,
    /// The bytes that it holds in memory for its clients.
    memory: u64,
    /// This and the rest count from the server's start, or from when its node took it over.
    messages_published: u64,
    messages_delivered: u64,
    messages_dropped: u64,
    bytes_in: u64,
    bytes_out: u64,
}

impl BrokerView {
    fn for_caller(registry: &RegistryState, entry: &BrokerEntry, caller: &Caller) -> Self {
        Self { access: caller.access_to(entry.row()).unwrap_or_default(), ..Self::new(registry, entry) }
    }

    fn new(registry: &RegistryState, entry: &BrokerEntry) -> Self {
        let row = entry.row();
        let owner = row.owner.as_ref().and_then(|name| registry.accounts().get(name).ok());
        let broker = entry.broker();
        let ResourceUsage {
            connections,
            sessions,
            subscriptions,
            retained: retained_messages,
            storage,
            memory,
        } = broker.resource_usage();
        let Totals { traffic, ledger, .. } = broker.totals();
        Self {
            name: row.name.clone(),
            plan: entry.plan().into(),
            owner: row.owner.clone(),
            offered_to: row.offered_to.clone(),
            access: Access::default(),
            suspended: entry.is_suspended(),
            self_suspended: row.suspended,
            owner_suspended: owner.is_some_and(|owner| owner.suspended),
            created_at: row.created_at,
            etag: broker_etag(entry),
            node: None,
            connections,
            sessions,
            subscriptions,
            retained_messages,
            storage,
            memory,
            messages_published: traffic.published,
            messages_delivered: ledger.delivered,
            messages_dropped: ledger.drops.total(),
            bytes_in: traffic.bytes_in,
            bytes_out: traffic.bytes_out,
        }
    }
}

fn broker_etag(entry: &BrokerEntry) -> ETag {
    let row = entry.row();
    ETag::of(&(row.id, row.created_at, &row.owner, row.suspended, entry.plan()))
}

/// In a cluster, gets each broker's figures from the node that runs it.
async fn add_figures(api: &Api, brokers: &mut [BrokerView]) {
    let Some(cluster) = api.cluster.as_deref() else { return };
    let status = cluster.status();
    let mut by_node = BTreeMap::<_, (_, Vec<_>)>::new();
    for broker in brokers {
        let id = api.registry.auth_index().broker(&broker.name).map(|broker| broker.id());
        match id.and_then(|id| status.node_running(id)) {
            Some(node) if node.id == status.me => broker.node = Some(node.name.clone()),
            Some(node) => by_node.entry(node.address).or_insert((node, Vec::new())).1.push(broker),
            None => {}
        }
    }
    let mut fetches = Vec::new();
    for (node, brokers) in by_node.into_values() {
        fetches.push(fetch_figures(cluster, node, brokers));
    }
    join_all(fetches).await;
}

async fn fetch_figures(cluster: &dyn ClusterNode, node: &NodeStatus, brokers: Vec<&mut BrokerView>) {
    let names = Vec::from_iter(brokers.iter().map(|broker| broker.name.clone()));
    let fetched = cluster.fetch_brokers(node, &names).await;
    for (local, remote) in brokers.into_iter().zip(fetched) {
        let Some(remote) = remote else { continue };
        // A change that is being made here may not have reached that node.
        *local = BrokerView {
            node: Some(node.name.clone()),
            plan: local.plan.clone(),
            owner: local.owner.clone(),
            access: local.access,
            suspended: local.suspended,
            self_suspended: local.self_suspended,
            owner_suspended: local.owner_suspended,
            etag: local.etag.clone(),
            ..remote
        };
    }
}

/// These brokers with this node's figures, for another node. `None` for a name that is not known here.
pub fn describe_brokers(registry: &RegistryState, names: &[String]) -> Vec<Option<BrokerView>> {
    names
        .iter()
        .map(|name| registry.brokers().get(name).ok().map(|entry| BrokerView::new(registry, entry)))
        .collect()
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewBroker {
    #[schema(pattern = "^[a-z0-9-]{1,63}$")]
    name: String,
    /// Unless given, its owner's first. Without an owner, `sandbox` for a broker that admits anonymous
    /// clients, and otherwise `unlimited`.
    plan: Option<String>,
    /// For the operator: the account that is to have it, whatever that account's limits.
    owner: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct BrokerChange {
    plan: Option<String>,
    /// A suspended broker has no connections, and keeps its data.
    suspended: Option<bool>,
    /// The operator may name any account, and the former owner then loses all access. The owner may name a member
    /// who may have another broker on its plan, and then becomes an admin.
    owner: Option<String>,
}

/// What has become of each copy of a message since the server started.
#[derive(Serialize, ToSchema)]
#[schema(as = Ledger)]
struct LedgerView {
    routed: u64,
    delivered: u64,
    pending: u64,
    /// By reason.
    dropped: BTreeMap<String, u64>,
}

/// List the brokers that the caller may see
#[utoipa::path(get, path = "/api/v1/brokers", params(Search, Paging), responses((status = OK, body = Page<BrokerView>)))]
async fn list_brokers(
    caller: Caller,
    Query(search): Query<Search>,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Page<BrokerView>>> {
    let listed = caller.read(move |registry, caller| {
        let is_shown = |name: &str, entry: &BrokerEntry| {
            let row = entry.row();
            caller.may_see(row)
                && (search.finds(name) || row.owner.as_ref().is_some_and(|owner| search.finds(owner)))
        };
        paging.of_some(registry.brokers().all(), is_shown, |_, entry| {
            BrokerView::for_caller(registry, entry, caller)
        })
    });
    let mut page = listed.await?;
    add_figures(caller.api(), &mut page.items).await;
    Ok(Json(page))
}

/// Make a broker
#[utoipa::path(post, path = "/api/v1/brokers", request_body = NewBroker, responses((status = CREATED, body = BrokerView)))]
async fn create_broker(
    caller: Caller,
    Body(new): Body<NewBroker>,
) -> ApiResult<(StatusCode, Json<BrokerView>)> {
    caller.require_whole_account("make brokers")?;
    if new.owner.as_ref().is_some_and(|owner| owner != caller.account()) {
        caller.require_operator("make a broker for someone else")?;
    }
    let made = caller.write(move |registry, caller| {
        let plan = new.plan.as_deref();
        if caller.is_operator() {
            registry.create_broker(
                &new.name,
                plan,
                new.owner.as_deref().filter(|owner| *owner != OPERATOR),
            )?;
        } else {
            registry.create_own_broker(caller.account(), &new.name, plan)?;
        }
        let entry = registry.brokers().get(&new.name)?;
        let view = BrokerView::for_caller(registry, entry, caller);
        caller.audit_in(
            entry.row(),
            format_args!("created the broker {} on the plan {}", view.name, view.plan),
        );
        let status = caller.api().cluster_status();
        let node = status.and_then(|status| Some(status.node_running(entry.id())?.name.clone()));
        Ok((StatusCode::CREATED, Json(BrokerView { node, ..view })))
    });
    made.await
}

/// Show a broker
#[utoipa::path(get, path = "/api/v1/brokers/{broker}", responses((status = OK, body = BrokerView)))]
async fn show_broker(caller: Caller, Path(broker): Path<String>) -> ApiResult<Tagged<BrokerView>> {
    let mut view = caller
        .read(move |registry, caller| {
            Ok(BrokerView::for_caller(registry, registry.brokers().get(&broker)?, caller))
        })
        .await?;
    add_figures(caller.api(), std::slice::from_mut(&mut view)).await;
    Ok(Tagged(view.etag.clone(), view))
}

/// Change a broker's plan or owner, suspend it or resume it
///
/// The operator changes `owner` at once. An owner only offers the broker, to an admin, who accepts with the same request.
#[utoipa::path(patch, path = "/api/v1/brokers/{broker}", params(IfMatch), request_body = BrokerChange, responses((status = OK, body = BrokerView), (status = ACCEPTED, body = BrokerView)))]
async fn update_broker(
    caller: Caller,
    Path(broker): Path<String>,
    if_match: IfMatch,
    Body(change): Body<BrokerChange>,
) -> ApiResult<(StatusCode, Tagged<BrokerView>)> {
    let BrokerChange { plan, suspended, owner } = change;
    let owner = owner
        .map(|typed| account_name(&typed).map_err(|_| Problem::invalid("owner", "there is no such account")))
        .transpose()?;
    if plan.is_some() || suspended.is_some() || owner.is_none() {
        caller.require_operator("change a broker's plan, suspend it or resume it")?;
    }
    caller.require_whole_account("change its owner")?;
    let shards = caller.shards(&broker).await?;
    let name = broker.clone();
    let changed = caller.write(move |registry, caller| {
        let entry = registry.brokers().get(&name)?;
        let old = entry.row().clone();
        let accepts = owner.as_deref() == Some(caller.account()) && owner == old.offered_to;
        if !accepts {
            caller.require_access(&old, Access::Owner)?;
        }
        if_match.check(&broker_etag(entry), "this broker")?;
        let is_offer = !accepts && !caller.is_operator();
        match owner {
            Some(owner) if is_offer => registry.offer_broker(&name, &owner)?,
            _ if accepts => registry.accept_broker(&name)?,
            owner => registry.update_broker(&name, BrokerUpdate { plan, suspended, owner })?,
        }
        let new = registry.brokers().get(&name)?.row();
        let settings = |row: &BrokerRow| {
            let owner = row.owner.as_deref().unwrap_or(OPERATOR);
            json!({ "plan": row.plan, "owner": owner, "offered_to": row.offered_to, "suspended": row.suspended })
        };
        let changes = describe_changes(&settings(&old), &settings(new));
        caller.audit_about(old.owner.as_deref(), Some(&old), format_args!("changed the broker {name}: {changes}"));
        Ok(if is_offer && new.offered_to.is_some() { StatusCode::ACCEPTED } else { StatusCode::OK })
    });
    let status = changed.await?;
    shards.wait_for_policy().await;
    Ok((status, show_broker(caller, Path(broker)).await?))
}

/// Delete a broker with all that it holds
#[utoipa::path(delete, path = "/api/v1/brokers/{broker}", params(IfMatch), responses((status = NO_CONTENT)))]
async fn delete_broker(
    caller: Caller,
    Path(broker): Path<String>,
    if_match: IfMatch,
) -> ApiResult<StatusCode> {
    caller.require_whole_account("delete it")?;
    let deleted = caller.write(move |registry, caller| {
        let entry = registry.brokers().get(&broker)?;
        caller.require_access(entry.row(), Access::Owner)?;
        if_match.check(&broker_etag(entry), "this broker")?;
        // Or else its owner could make it again, and so lift the suspension.
        if entry.is_suspended() {
            caller.require_operator("delete a suspended broker")?;
        }
        if !caller.is_operator() {
            caller.api().count_broker_deletion(caller.account())?;
        }
        let row = entry.row().clone();
        let deleted = registry.delete_broker(&broker)?;
        caller.audit_about(row.owner.as_deref(), Some(&row), format_args!("deleted the broker {broker}"));
        Ok(deleted)
    });
    caller.api().wait_for_policy([deleted.await?]).await;
    Ok(StatusCode::NO_CONTENT)
}

/// Show a broker's ledger
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/ledger", responses((status = OK, body = LedgerView)))]
async fn show_ledger(caller: Caller, Path(broker): Path<String>) -> ApiResult<Json<LedgerView>> {
    let shards = caller.shards(&broker).await?;
    let mut parts = Vec::new();
    for worker in shards.workers() {
        parts.push(shards.ask(worker, |shard, _| shard.ledger()).await?);
    }
    let ledger: Ledger = parts.into_iter().sum();
    let dropped = ledger.drops.by_name().map(|(name, count)| (name.into(), count)).collect();
    Ok(Json(LedgerView {
        routed: ledger.routed,
        delivered: ledger.delivered,
        pending: ledger.pending,
        dropped,
    }))
}
