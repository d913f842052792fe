//! Brokers, and their figures.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use weirmq_engine::{Ledger, ResourceUsage, Totals};
use weirmq_registry::OPERATOR;
use weirmq_registry::registry::Hosted;
use weirmq_registry::registry::rows::{Period, UsageRow};
use weirmq_registry::timestamp::Timestamp;

use super::Routes;
use crate::Api;
use crate::auth::caller::{Caller, blocking};
use crate::cluster::Node;
use crate::http::extract::{Body, Path, Query};
use crate::http::page::{Page, Paging, Search};
use crate::http::problem::Answer;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_brokers, create_broker))
        .routes(routes!(show_broker, update_broker, delete_broker))
        .routes(routes!(list_usage))
        .routes(routes!(show_ledger))
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Broker)]
pub(crate) struct BrokerView {
    name: String,
    plan: String,
    /// The account that it belongs to. With `null`, it is the operator's alone.
    owner: Option<String>,
    /// By itself, or with its owner.
    suspended: bool,
    created_at: Timestamp,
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
    fn new(Hosted { row, plan, is_suspended, broker, .. }: &Hosted) -> Self {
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
            plan: plan.clone(),
            owner: row.owner.clone(),
            suspended: *is_suspended,
            created_at: row.created_at,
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

/// In a cluster, gets each broker's figures from the node that runs it.
async fn add_figures(api: &Api, brokers: &mut [BrokerView]) {
    let Some(peers) = &api.peers else { return };
    let (view, mut by_node) = (peers.view(), BTreeMap::<_, (_, Vec<_>)>::new());
    for broker in brokers {
        let id = api.registry.logins().read().brokers.get(&broker.name).map(|broker| broker.id());
        if let Some(node) = id.and_then(|id| view.runner_of(id)) {
            by_node.entry(node.address).or_insert((node, Vec::new())).1.push(broker);
        }
    }
    let fill = async |(node, brokers): (&Node, Vec<&mut BrokerView>)| {
        if node.id == view.me {
            return brokers.into_iter().for_each(|broker| broker.node = Some(node.name.clone()));
        }
        let names = Vec::from_iter(brokers.iter().map(|broker| broker.name.clone()));
        let theirs: Vec<Option<BrokerView>> =
            peers.ask(node, "/link/brokers", &names).await.unwrap_or_default();
        for (own, theirs) in brokers.into_iter().zip(theirs).filter_map(|(own, theirs)| Some((own, theirs?)))
        {
            // A change that is being made here may not have reached that node.
            *own = BrokerView {
                node: Some(node.name.clone()),
                plan: own.plan.clone(),
                suspended: own.suspended,
                ..theirs
            };
        }
    };
    let mut filling = Vec::new();
    for group in by_node.into_values() {
        filling.push(fill(group));
    }
    join_all(filling).await;
}

/// The other end of [`add_figures`].
pub(crate) async fn show_to_node(
    State(api): State<Arc<Api>>,
    Json(names): Json<Vec<String>>,
) -> Answer<Json<Vec<Option<BrokerView>>>> {
    blocking(move || {
        let books = api.registry.lock();
        Ok(Json(names.iter().map(|name| books.brokers.get(name).map(BrokerView::new)).collect()))
    })
    .await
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
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct UsageQuery {
    /// `month` unless given.
    #[param(inline)]
    period: Option<Period>,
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
) -> Answer<Json<Page<BrokerView>>> {
    let listed = caller.with_books(move |books, caller| {
        let is_shown = |name: &str, Hosted { row, .. }: &Hosted| {
            caller.may_see(row)
                && (search.finds(name) || row.owner.as_ref().is_some_and(|owner| search.finds(owner)))
        };
        paging.of_some(&books.brokers, is_shown, |_, hosted| BrokerView::new(hosted))
    });
    let mut page = listed.await?;
    add_figures(&caller.api, &mut page.items).await;
    Ok(Json(page))
}

/// Make a broker
#[utoipa::path(post, path = "/api/v1/brokers", request_body = NewBroker, responses((status = CREATED, body = BrokerView)))]
async fn create_broker(caller: Caller, Body(new): Body<NewBroker>) -> Answer<(StatusCode, Json<BrokerView>)> {
    caller.require_whole_account("make brokers")?;
    if new.owner.as_ref().is_some_and(|owner| *owner != caller.account) {
        caller.require_operator("make a broker for someone else")?;
    }
    let made = caller.with_books(move |books, caller| {
        let (name, plan) = (&new.name, new.plan.as_deref());
        let view = BrokerView::new(match caller.is_operator() {
            true => {
                books.create_broker(name, plan, new.owner.as_deref().filter(|owner| *owner != OPERATOR))?
            }
            false => books.claim_broker(&caller.account, name, plan)?,
        });
        caller.log(format_args!("created the broker {} on the plan {}", view.name, view.plan));
        let node = caller
            .api
            .peers
            .as_ref()
            .and_then(|peers| Some(peers.view().runner_of(books.brokers[name].row.id)?.name.clone()));
        Ok((StatusCode::CREATED, Json(BrokerView { node, ..view })))
    });
    made.await
}

/// Show a broker
#[utoipa::path(get, path = "/api/v1/brokers/{broker}", responses((status = OK, body = BrokerView)))]
async fn show_broker(caller: Caller, Path(broker): Path<String>) -> Answer<Json<BrokerView>> {
    let mut view = caller.with_books(move |books, _| Ok(BrokerView::new(books.hosted(&broker)?))).await?;
    add_figures(&caller.api, std::slice::from_mut(&mut view)).await;
    Ok(Json(view))
}

/// Change a broker's plan, suspend it or resume it
#[utoipa::path(patch, path = "/api/v1/brokers/{broker}", request_body = BrokerChange, responses((status = OK, body = BrokerView)))]
async fn update_broker(
    caller: Caller,
    Path(broker): Path<String>,
    Body(change): Body<BrokerChange>,
) -> Answer<Json<BrokerView>> {
    caller.require_operator("change a broker's plan, suspend it or resume it")?;
    let (shards, name) = (caller.shards(&broker).await?, broker.clone());
    let changed = caller.with_books(move |books, caller| {
        let Hosted { row, plan, .. } =
            books.change_broker(&name, change.plan.as_deref(), change.suspended)?;
        let state = if row.suspended { "suspended" } else { "open" };
        caller.log(format_args!("changed the broker {name}: it is {state}, on the plan {plan}"));
        Ok(())
    });
    changed.await?;
    shards.reviewed().await;
    show_broker(caller, Path(broker)).await
}

/// Delete a broker with all that it holds
#[utoipa::path(delete, path = "/api/v1/brokers/{broker}", responses((status = NO_CONTENT)))]
async fn delete_broker(caller: Caller, Path(broker): Path<String>) -> Answer<StatusCode> {
    caller.require_whole_account("delete it")?;
    let deleted = caller.with_books(move |books, caller| {
        // Or else its owner could make it again, and so lift the suspension.
        if books.hosted(&broker)?.is_suspended {
            caller.require_operator("delete a suspended broker")?;
        }
        Ok(books
            .delete_broker(&broker)
            .inspect(|_| caller.log(format_args!("deleted the broker {broker}")))?)
    });
    caller.reviewed([deleted.await?]).await;
    Ok(StatusCode::NO_CONTENT)
}

/// List what a broker has used, newest first
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/usage", params(UsageQuery, Paging), responses((status = OK, body = Page<UsageRow>)))]
async fn list_usage(
    caller: Caller,
    Path(broker): Path<String>,
    Query(query): Query<UsageQuery>,
    Query(paging): Query<Paging>,
) -> Answer<Json<Page<UsageRow>>> {
    let (mut pager, period) = (paging.pager()?, query.period.unwrap_or_default());
    let rows = caller.with_books(move |books, _| Ok(books.usage(&broker, period, Timestamp::now())?)).await?;
    rows.into_iter().for_each(|row| pager.offer(!row.start.seconds(), "", || row));
    Ok(Json(pager.finish()))
}

/// Show a broker's ledger
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/ledger", responses((status = OK, body = LedgerView)))]
async fn show_ledger(caller: Caller, Path(broker): Path<String>) -> Answer<Json<LedgerView>> {
    let (shards, mut parts) = (caller.shards(&broker).await?, Vec::new());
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
