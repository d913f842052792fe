//! Clients and shared groups.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use weirmq_engine::{ClientView, CredentialId, GroupView, QueueName};

use super::Routes;
use super::auth::Operator;
use super::extract::{Path, Query};
use super::page::{Page, Pager, Paging};
use super::problem::Answer;
use super::shards::Shards;
use crate::Error;
use crate::registry::Hosted;

/// How often to look whether the store has finished a purge.
const PURGE_POLL: Duration = Duration::from_millis(5);

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_clients))
        .routes(routes!(show_client, delete_client))
        .routes(routes!(kick_client))
        .routes(routes!(purge_client))
        .routes(routes!(list_groups))
        .routes(routes!(delete_group))
        .routes(routes!(purge_group))
}

#[derive(Serialize, ToSchema)]
struct Client {
    client_id: String,
    connected: bool,
    /// `null` if it is anonymous, or its credential has been revoked.
    username: Option<String>,
    anonymous: bool,
    /// Where it last connected from, if that was since the server started.
    address: Option<String>,
    /// This and the next three are `null` while it is away.
    protocol: Option<String>,
    keep_alive: Option<u16>,
    /// 65,535 if it has stated none.
    receive_maximum: Option<u16>,
    /// Its Receive Maximum, capped by `max_in_flight`.
    window: Option<u16>,
    in_flight: u64,
    queued: u64,
    /// In bytes.
    storage: u64,
    /// The seconds for which its session outlives a connection; `null` is for ever.
    session_expiry: Option<u32>,
    /// The seconds that its session has left, while it is away.
    expires_in: Option<u64>,
    subscription_count: usize,
    /// Not in a list.
    #[serde(skip_serializing_if = "Option::is_none")]
    subscriptions: Option<Vec<Subscription>>,
}

#[derive(Serialize, ToSchema)]
struct Subscription {
    filter: String,
    qos: u8,
    no_local: bool,
    retain_as_published: bool,
    retain_handling: u8,
}

#[derive(Serialize, ToSchema)]
struct Group {
    /// The whole filter, `$share/GROUP/` included.
    group: String,
    members: u32,
    connected_members: usize,
    /// Jobs that no member holds.
    queued: u64,
    /// In bytes.
    storage: u64,
}

#[derive(Serialize, ToSchema)]
struct Purged {
    /// The number of messages dropped.
    purged: u64,
}

#[derive(Serialize, ToSchema)]
struct Kicked {
    was_connected: bool,
}

#[derive(Clone, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Selection {
    /// By `name` unless given. By `storage` or `queued`, the largest come first.
    #[param(inline)]
    sort: Option<Sort>,
    /// Only those with this in their name.
    search: Option<String>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Sort {
    Name,
    Storage,
    Queued,
}

impl Selection {
    fn offer<T>(&self, pager: &mut Pager<T>, name: &str, (storage, queued): (u64, u64), item: T) {
        let rank = match self.sort.unwrap_or(Sort::Name) {
            Sort::Name => 0,
            Sort::Storage => !storage,
            Sort::Queued => !queued,
        };
        if self.search.as_ref().is_none_or(|search| name.contains(search)) {
            pager.offer(rank, name, || item);
        }
    }
}

impl Client {
    fn new(view: ClientView, hosted: &Hosted) -> Self {
        let connection = view.connection;
        Self {
            client_id: view.client_id.to_string(),
            connected: connection.is_some(),
            username: hosted.usernames.get(&view.credential).cloned(),
            anonymous: view.credential == CredentialId::ANONYMOUS,
            address: view.peer.map(|peer| peer.to_string()),
            protocol: connection.map(|connection| connection.version.to_string()),
            keep_alive: connection.map(|connection| connection.keep_alive),
            receive_maximum: connection.map(|connection| connection.receive_maximum),
            window: connection.map(|connection| connection.window),
            in_flight: view.in_flight,
            queued: view.queued,
            storage: view.storage,
            session_expiry: Some(view.session_expiry).filter(|&seconds| seconds != u32::MAX),
            expires_in: view.expires_in.map(|left| left.as_secs()),
            subscription_count: view.subscriptions,
            subscriptions: None,
        }
    }
}

/// List the clients that have a session
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/clients", params(Selection, Paging), responses((status = OK, body = Page<Client>)))]
async fn list_clients(
    operator: Operator,
    Path(broker): Path<String>,
    Query(selection): Query<Selection>,
    Query(paging): Query<Paging>,
) -> Answer<Json<Page<Client>>> {
    let shards = operator.shards(&broker).await?;
    let found = shards.scan(paging.pager()?, move |shard, next, pager, now| {
        shard.scan_clients(next, now, |view| {
            selection.offer(pager, &Arc::clone(&view.client_id), (view.storage, view.queued), view)
        })
    });
    let page = found.await?.finish();
    operator
        .with_books(move |books, _| {
            Ok(books.hosted(&broker).map(|hosted| Json(page.map(|view| Client::new(view, hosted))))?)
        })
        .await
}

/// Show a client
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/clients/{client_id}", responses((status = OK, body = Client)))]
async fn show_client(
    operator: Operator,
    Path((broker, client_id)): Path<(String, String)>,
) -> Answer<Json<Client>> {
    let shards = operator.shards(&broker).await?;
    let found = shards.ask(shards.broker.worker_of(&client_id), move |shard, now| {
        let subscriptions = shard.subscriptions(&client_id).map(|(filter, options)| Subscription {
            filter: filter.into(),
            qos: options.qos as u8,
            no_local: options.no_local,
            retain_as_published: options.retain_as_published,
            retain_handling: options.retain_handling as u8,
        });
        Some((shard.client(&client_id, now)?, Some(subscriptions.collect())))
    });
    let (view, subscriptions) = found.await?.ok_or(Error::NotFound("client"))?;
    operator
        .with_books(move |books, _| {
            Ok(Json(Client { subscriptions, ..Client::new(view, books.hosted(&broker)?) }))
        })
        .await
}

/// End a client's connection with 0x98
#[utoipa::path(post, path = "/api/v1/brokers/{broker}/clients/{client_id}/kick", responses((status = OK, body = Kicked)))]
async fn kick_client(
    operator: Operator,
    Path((broker, client_id)): Path<(String, String)>,
) -> Answer<Json<Kicked>> {
    let shards = operator.shards(&broker).await?;
    operator.log(format_args!("is kicking the client {client_id:?} from the broker {broker}"));
    let kicked =
        shards.ask(shards.broker.worker_of(&client_id), move |shard, now| shard.kick(&client_id, now));
    Ok(Json(Kicked { was_connected: kicked.await?.ok_or(Error::NotFound("client"))? }))
}

/// Drop the messages that wait for a client
#[utoipa::path(post, path = "/api/v1/brokers/{broker}/clients/{client_id}/purge", responses((status = OK, body = Purged)))]
async fn purge_client(
    operator: Operator,
    Path((broker, client_id)): Path<(String, String)>,
) -> Answer<Json<Purged>> {
    let shards = operator.shards(&broker).await?;
    operator.log(format_args!("is purging the client {client_id:?} in the broker {broker}"));
    Ok(purge(&shards, client_id.into(), |name| QueueName::Client(name))
        .await?
        .ok_or(Error::NotFound("client"))?)
}

/// End a client's connection and its session
#[utoipa::path(delete, path = "/api/v1/brokers/{broker}/clients/{client_id}", responses((status = NO_CONTENT)))]
async fn delete_client(
    operator: Operator,
    Path((broker, client_id)): Path<(String, String)>,
) -> Answer<StatusCode> {
    let shards = operator.shards(&broker).await?;
    operator.log(format_args!("is deleting the client {client_id:?} from the broker {broker}"));
    let worker = shards.broker.worker_of(&client_id);
    if !shards.ask(worker, move |shard, now| shard.delete_session(&client_id, now)).await? {
        return Err(Error::NotFound("client").into());
    }
    shards.synced(worker).await.map(|()| StatusCode::NO_CONTENT)
}

/// List the shared groups
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/groups", params(Selection, Paging), responses((status = OK, body = Page<Group>)))]
async fn list_groups(
    operator: Operator,
    Path(broker): Path<String>,
    Query(selection): Query<Selection>,
    Query(paging): Query<Paging>,
) -> Answer<Json<Page<Group>>> {
    let shards = operator.shards(&broker).await?;
    let found = shards.scan(paging.pager()?, move |shard, next, pager, _| {
        shard.scan_groups(next, |view| {
            selection.offer(pager, &Arc::clone(&view.filter), (view.storage, view.queued), view)
        })
    });
    Ok(Json(found.await?.finish().map(
        |GroupView { filter, members, connected_members, queued, storage }| Group {
            group: filter.to_string(),
            members,
            connected_members,
            queued,
            storage,
        },
    )))
}

/// Drop the jobs that wait in a shared group
#[utoipa::path(post, path = "/api/v1/brokers/{broker}/groups/{group}/purge", responses((status = OK, body = Purged)))]
async fn purge_group(
    operator: Operator,
    Path((broker, group)): Path<(String, String)>,
) -> Answer<Json<Purged>> {
    let shards = operator.shards(&broker).await?;
    operator.log(format_args!("is purging the group {group:?} in the broker {broker}"));
    Ok(purge(&shards, group.into(), |name| QueueName::Group(name)).await?.ok_or(Error::NotFound("group"))?)
}

/// Delete a shared group with its jobs
///
/// Its members are unsubscribed, and those that are connected are disconnected with 0x98.
#[utoipa::path(delete, path = "/api/v1/brokers/{broker}/groups/{group}", responses((status = NO_CONTENT)))]
async fn delete_group(
    operator: Operator,
    Path((broker, group)): Path<(String, String)>,
) -> Answer<StatusCode> {
    let shards = operator.shards(&broker).await?;
    operator.log(format_args!("is deleting the group {group:?} from the broker {broker}"));
    let is_shared = group.starts_with("$share/");
    if !is_shared
        || shards.scan(0, move |shard, next, members, now| shard.disband(&group, next, members, now)).await?
            == 0
    {
        return Err(Error::NotFound("group").into());
    }
    for worker in shards.workers() {
        shards.synced(worker).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Purges a queue on whichever shard has it, and waits until that is durable.
async fn purge(
    shards: &Shards,
    name: Arc<str>,
    queue: fn(&str) -> QueueName,
) -> Answer<Option<Json<Purged>>> {
    for worker in shards.workers() {
        let own = Arc::clone(&name);
        let Some(purged) = shards.ask(worker, move |shard, now| shard.purge(queue(&own), now)).await? else {
            continue;
        };
        while let own = Arc::clone(&name)
            && shards.ask(worker, move |shard, _| shard.is_purging(queue(&own))).await?
        {
            tokio::time::sleep(PURGE_POLL).await;
        }
        return shards.synced(worker).await.map(|()| Some(Json(Purged { purged })));
    }
    Ok(None)
}
