//! Brokers, and their figures.

use std::collections::BTreeMap;

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use weirmq_engine::{Holdings, Ledger};

use super::Routes;
use super::auth::Operator;
use super::extract::{Body, Path, Query};
use super::page::{Page, Paging};
use super::problem::Answer;
use super::shards::Shards;
use crate::moment::Moment;
use crate::registry::Hosted;
use crate::registry::rows::{Period, UsageRow};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_brokers, create_broker))
        .routes(routes!(show_broker, update_broker, delete_broker))
        .routes(routes!(list_usage))
        .routes(routes!(show_ledger))
}

#[derive(Serialize, ToSchema)]
#[schema(as = Broker)]
struct BrokerView {
    name: String,
    plan: String,
    suspended: bool,
    created_at: Moment,
    connections: u64,
    /// Connected or not.
    sessions: u64,
    subscriptions: u64,
    retained_messages: u64,
    /// The bytes that count against `max_storage`.
    storage: u64,
    /// The bytes that it holds in memory for its clients.
    memory: u64,
}

impl BrokerView {
    fn new(Hosted { row, plan, broker, .. }: &Hosted) -> Self {
        let Holdings { connections, sessions, subscriptions, retained: retained_messages, storage, memory } =
            broker.holdings();
        let (name, plan, suspended, created_at) =
            (row.name.clone(), plan.clone(), row.suspended, row.created_at);
        Self {
            name,
            plan,
            suspended,
            created_at,
            connections,
            sessions,
            subscriptions,
            retained_messages,
            storage,
            memory,
        }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewBroker {
    #[schema(pattern = "^[a-z0-9-]{1,63}$")]
    name: String,
    /// Unless given, `sandbox` for a broker that admits anonymous clients, and otherwise `unlimited`.
    plan: Option<String>,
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

/// List the brokers
#[utoipa::path(get, path = "/api/v1/brokers", params(Paging), responses((status = OK, body = Page<BrokerView>)))]
async fn list_brokers(operator: Operator, Query(paging): Query<Paging>) -> Answer<Json<Page<BrokerView>>> {
    operator
        .with_books(move |books, _| paging.of_map(&books.brokers, |_, hosted| BrokerView::new(hosted)))
        .await
        .map(Json)
}

/// Make a broker
#[utoipa::path(post, path = "/api/v1/brokers", request_body = NewBroker, responses((status = CREATED, body = BrokerView)))]
async fn create_broker(
    operator: Operator,
    Body(new): Body<NewBroker>,
) -> Answer<(StatusCode, Json<BrokerView>)> {
    operator
        .with_books(move |books, operator| {
            let view = BrokerView::new(books.create_broker(&new.name, new.plan.as_deref())?);
            operator.log(format_args!("created the broker {} on the plan {}", view.name, view.plan));
            Ok((StatusCode::CREATED, Json(view)))
        })
        .await
}

/// Show a broker
#[utoipa::path(get, path = "/api/v1/brokers/{broker}", responses((status = OK, body = BrokerView)))]
async fn show_broker(operator: Operator, Path(broker): Path<String>) -> Answer<Json<BrokerView>> {
    operator.with_books(move |books, _| Ok(Json(BrokerView::new(books.hosted(&broker)?)))).await
}

/// Change a broker's plan, suspend it or resume it
#[utoipa::path(patch, path = "/api/v1/brokers/{broker}", request_body = BrokerChange, responses((status = OK, body = BrokerView)))]
async fn update_broker(
    operator: Operator,
    Path(broker): Path<String>,
    Body(change): Body<BrokerChange>,
) -> Answer<Json<BrokerView>> {
    let (shards, name) = (operator.shards(&broker).await?, broker.clone());
    let changed = operator.with_books(move |books, operator| {
        let Hosted { row, plan, .. } =
            books.change_broker(&name, change.plan.as_deref(), change.suspended)?;
        let state = if row.suspended { "suspended" } else { "open" };
        operator.log(format_args!("changed the broker {name}: it is {state}, on the plan {plan}"));
        Ok(())
    });
    changed.await?;
    shards.reviewed().await?;
    show_broker(operator, Path(broker)).await
}

/// Delete a broker with all that it holds
#[utoipa::path(delete, path = "/api/v1/brokers/{broker}", responses((status = NO_CONTENT)))]
async fn delete_broker(operator: Operator, Path(broker): Path<String>) -> Answer<StatusCode> {
    let deleted = operator.with_books(move |books, operator| {
        Ok(books
            .delete_broker(&broker)
            .inspect(|_| operator.log(format_args!("deleted the broker {broker}")))?)
    });
    Shards { broker: deleted.await?, remote: operator.api.remote.clone() }.reviewed().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// List what a broker has used, newest first
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/usage", params(UsageQuery, Paging), responses((status = OK, body = Page<UsageRow>)))]
async fn list_usage(
    operator: Operator,
    Path(broker): Path<String>,
    Query(query): Query<UsageQuery>,
    Query(paging): Query<Paging>,
) -> Answer<Json<Page<UsageRow>>> {
    let (mut pager, period) = (paging.pager()?, query.period.unwrap_or_default());
    let rows = operator.with_books(move |books, _| Ok(books.usage(&broker, period, Moment::now())?)).await?;
    rows.into_iter().for_each(|row| pager.offer(!row.start.seconds(), "", || row));
    Ok(Json(pager.finish()))
}

/// Show a broker's ledger
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/ledger", responses((status = OK, body = LedgerView)))]
async fn show_ledger(operator: Operator, Path(broker): Path<String>) -> Answer<Json<LedgerView>> {
    let (shards, mut parts) = (operator.shards(&broker).await?, Vec::new());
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
