//! Connectors: their settings and their state.

use std::collections::{BTreeMap, HashMap};

use axum::Json;
use axum::http::StatusCode;
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_connectors::{Record, Settings, State, Status};
use weirmq_engine::{CONNECTOR_PREFIX, ClientView};
use weirmq_registry::rows::ConnectorRow;
use weirmq_registry::{ConnectorEntry, Error, RegistryState, RegistryWriter, Timestamp};

use super::Routes;
use super::queues::by_reason;
use crate::auth::caller::Caller;
use crate::findings::{self, Finding};
use crate::http::extract::{Body, Path, Query, merge};
use crate::http::page::{Page, Paging};
use crate::http::precondition::{ETag, IfMatch, Tagged, put_status};
use crate::http::problem::{ApiResult, Problem};
use crate::shards::Shards;

pub fn routes() -> Routes {
    let one = routes!(show_connector, put_connector, update_connector, delete_connector);
    Routes::new().routes(routes!(list_connectors)).routes(one)
}

/// Its secrets are always `null`. The counts are since this node began to run it. In a cluster, only the answer to a
/// `GET` is sure to have its state and counts.
#[derive(Serialize, ToSchema)]
#[schema(as = Connector)]
struct ConnectorView {
    name: String,
    #[serde(flatten)]
    settings: Settings,
    /// Which of `password`, `key`, `headers` and `secret` it has.
    secrets: Vec<&'static str>,
    state: State,
    /// The messages that the far side has yet to acknowledge.
    queued: u64,
    queued_bytes: u64,
    /// In seconds.
    oldest_queued: Option<f64>,
    delivered: u64,
    /// What a bridge has brought in.
    received: u64,
    dead_letters: u64,
    /// QoS 0 messages that could not be forwarded.
    dropped_qos0: u64,
    /// All that its session has not delivered, by the reasons of the ledger. Dead letters count as `refused`.
    dropped: BTreeMap<String, u64>,
    /// It stays after the connector has recovered.
    last_error: Option<String>,
    last_error_at: Option<Timestamp>,
    /// For http and postgres: one of up to 64 KiB that it has lately taken. It is `null` in a list.
    #[schema(value_type = Option<Record>)]
    last_message: Option<Value>,
    findings: Vec<Finding>,
    created_at: Timestamp,
    etag: ETag,
}

impl ConnectorView {
    fn new(row: ConnectorRow, status: &Status, client: Option<&ClientView>) -> Self {
        let session = client.and_then(|client| client.session.as_ref());
        let (counts, last_error) = (status.counts(), status.last_error());
        Self {
            secrets: row.settings.secret_names(),
            state: if row.settings.paused == Some(true) { State::Paused } else { status.state() },
            queued: session.map_or(0, |session| session.queued + session.in_flight),
            queued_bytes: session.map_or(0, |session| session.fill.bytes),
            oldest_queued: session.and_then(|session| session.oldest_queued).map(|age| age.as_secs_f64()),
            delivered: counts.delivered,
            received: counts.received,
            dead_letters: counts.dead_letters,
            dropped_qos0: findings::connectors::lost_qos0(status, client),
            dropped: client.map(|client| by_reason(client.history.dropped())).unwrap_or_default(),
            last_error_at: last_error
                .as_ref()
                .map(|error| Timestamp::now().earlier(error.at.elapsed().unwrap_or_default())),
            last_error: last_error.map(|error| error.message),
            last_message: status
                .last_message()
                .and_then(|message| serde_json::to_value(message.record()).ok()),
            findings: findings::connectors::examine(&row.name, status, client),
            created_at: row.created_at,
            etag: etag(&row),
            settings: row.settings.without_secrets(),
            name: row.name,
        }
    }

    async fn read(caller: &Caller, shards: &Shards, row: ConnectorRow) -> Self {
        let client_id = format!("{CONNECTOR_PREFIX}{}", row.name);
        let asked = shards.ask(shards.broker().worker_of(&client_id), move |shard, now| {
            Some(shard.view().client(&client_id)?.view(now))
        });
        // It has no session on a node that does not run its broker.
        let client = asked.await.ok().flatten();
        let status = caller.api().connectors.status(row.id).unwrap_or_default();
        Self::new(row, &status, client.as_ref())
    }

    fn tagged(self) -> Tagged<Self> {
        Tagged(self.etag.clone(), self)
    }
}

fn etag(row: &ConnectorRow) -> ETag {
    ETag::of(&(row.id, row.generation))
}

pub(super) fn find<'a>(
    registry: &'a RegistryState,
    broker: &str,
    name: &str,
) -> Result<&'a ConnectorEntry, Error> {
    registry.connectors().get(registry.brokers().get(broker)?.id(), name)
}

/// It returns once the broker's sessions on this node match, and their tasks have been told.
async fn change<T: Send + 'static>(
    caller: &Caller,
    broker: &str,
    work: impl FnOnce(&mut RegistryWriter, &Caller) -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    let outcome = caller.change_policy(broker, work).await?;
    caller.api().update_connectors();
    Ok(outcome)
}

/// List a broker's connectors
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/connectors", params(Paging), responses((status = OK, body = Page<ConnectorView>)))]
async fn list_connectors(
    caller: Caller,
    Path(broker): Path<String>,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Page<ConnectorView>>> {
    let shards = caller.shards(&broker).await?;
    let listed = caller.read(move |registry, _| {
        paging.of_map(registry.connectors().of(registry.brokers().get(&broker)?.id()), |_, entry| {
            entry.row.clone()
        })
    });
    let Page { items: rows, next } = listed.await?;
    let mut items = Vec::new();
    for row in rows {
        items.push(ConnectorView { last_message: None, ..ConnectorView::read(&caller, &shards, row).await });
    }
    Ok(Json(Page { items, next }))
}

/// Show a connector, with its state and findings
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/connectors/{name}", responses((status = OK, body = ConnectorView)))]
async fn show_connector(
    caller: Caller,
    Path((broker, name)): Path<(String, String)>,
) -> ApiResult<Tagged<ConnectorView>> {
    let shards = caller.shards(&broker).await?;
    let row = caller.read(move |registry, _| Ok(find(registry, &broker, &name)?.row.clone())).await?;
    Ok(ConnectorView::read(&caller, &shards, row).await.tagged())
}

/// Make or replace a connector
///
/// It takes every matching message from the answer on. One that is replaced keeps its queue.
#[utoipa::path(put, path = "/api/v1/brokers/{broker}/connectors/{name}", params(IfMatch), request_body = Settings, responses((status = OK, body = ConnectorView), (status = CREATED, body = ConnectorView)))]
async fn put_connector(
    caller: Caller,
    Path((broker, name)): Path<(String, String)>,
    if_match: IfMatch,
    settings: ApiResult<Body<Settings>>,
) -> ApiResult<(StatusCode, Tagged<ConnectorView>)> {
    let shards = caller.shards(&broker).await?;
    let Body(settings) = settings?;
    let changed = change(&caller, shards.broker().name(), move |registry, caller| {
        let old = find(registry, &broker, &name).ok().map(|old| etag(&old.row));
        let status = put_status(old.is_some());
        if_match.check_optional(old, "this connector")?;
        registry.set_connector(&broker, &name, settings, caller.author())?;
        caller.audit(format_args!("set the connector {name} in the broker {broker}"));
        Ok((status, find(registry, &broker, &name)?.row.clone()))
    });
    let (status, row) = changed.await?;
    Ok((status, ConnectorView::read(&caller, &shards, row).await.tagged()))
}

/// Change some members of a connector, such as `paused`
///
/// The members are those of `PUT`. What is left out stays, and `null` takes a member away. Its queue stays.
#[utoipa::path(patch, path = "/api/v1/brokers/{broker}/connectors/{name}", params(IfMatch), request_body = HashMap<String, Value>, responses((status = OK, body = ConnectorView)))]
async fn update_connector(
    caller: Caller,
    Path((broker, name)): Path<(String, String)>,
    if_match: IfMatch,
    Body(members): Body<HashMap<String, Value>>,
) -> ApiResult<Tagged<ConnectorView>> {
    let shards = caller.shards(&broker).await?;
    let changed = change(&caller, shards.broker().name(), move |registry, caller| {
        let old = &find(registry, &broker, &name)?.row;
        if_match.check(&etag(old), "this connector")?;
        let settings = patch(&old.settings, members)?;
        registry.set_connector(&broker, &name, settings, caller.author())?;
        caller.audit(format_args!("changed the connector {name} in the broker {broker}"));
        Ok(find(registry, &broker, &name)?.row.clone())
    });
    Ok(ConnectorView::read(&caller, &shards, changed.await?).await.tagged())
}

/// A secret that could not be read back must not be had by pointing the connector elsewhere.
fn patch(old: &Settings, members: HashMap<String, Value>) -> ApiResult<Settings> {
    let mut without_old_secrets = merge(&old.without_secrets(), members.clone())?;
    without_old_secrets.normalize().map_err(Error::from)?;
    let is_given =
        |name: &&str| members.contains_key(*name) || without_old_secrets.secret_names().contains(name);
    let kept = old
        .secret_names()
        .into_iter()
        .find(|name| matches!(*name, "password" | "headers") && !is_given(name));
    match kept.filter(|_| !without_old_secrets.reaches_only_places_of(old)) {
        Some(name) => Err(Problem::invalid(name, "give it again, or null: it is not sent to another host")),
        None => merge(old, members),
    }
}

/// Delete a connector, with the messages that it has queued
#[utoipa::path(delete, path = "/api/v1/brokers/{broker}/connectors/{name}", params(IfMatch), responses((status = NO_CONTENT)))]
async fn delete_connector(
    caller: Caller,
    Path((broker, name)): Path<(String, String)>,
    if_match: IfMatch,
) -> ApiResult<StatusCode> {
    change(&caller, &broker.clone(), move |registry, caller| {
        if_match.check(&etag(&find(registry, &broker, &name)?.row), "this connector")?;
        registry.delete_connector(&broker, &name)?;
        caller.audit(format_args!("deleted the connector {name} in the broker {broker}"));
        Ok(StatusCode::NO_CONTENT)
    })
    .await
}
