//! Clients, with their histories and findings.

use std::collections::BTreeMap;

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use weirmq_codec::SubscriptionOptions;
use weirmq_engine::{
    BrokerId, CONNECTOR_PREFIX, ClientView, CredentialId, HistoryEvent, HistoryRecord, KickOutcome,
    Principal, QueueName, Time,
};
use weirmq_registry::{Error, RegistryState, Timestamp};

use super::Routes;
use super::queues::{Purged, QueueQuery, by_reason, purge};
use crate::Api;
use crate::auth::caller::Caller;
use crate::findings::near_miss::RecentTopics;
use crate::findings::{self, Finding, GroupBacklogs, Surroundings, events};
use crate::http::blocking;
use crate::http::extract::{Path, Query};
use crate::http::page::{Page, Pager, Paging};
use crate::http::problem::ApiResult;
use crate::shards::Shards;

/// How many clients are copied off a worker before they are examined.
const CLIENTS_PER_BATCH: usize = 2048;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_clients))
        .routes(routes!(show_client, delete_client))
        .routes(routes!(kick_client))
        .routes(routes!(purge_client))
}

#[derive(Serialize, ToSchema)]
struct Client {
    client_id: String,
    connected: bool,
    /// Without one, it has only a history.
    has_session: bool,
    /// `null` if it is anonymous, or its credential has been revoked. Without a session it is `null` too, unless
    /// its last connection was refused: then it is the username that it tried.
    username: Option<String>,
    anonymous: bool,
    /// The one that admitted it, unless that has been removed. `username` is then its subject.
    authenticator: Option<String>,
    /// Where its session last connected from, if that was since the server started. Without a session, where it
    /// was last refused from.
    address: Option<String>,
    /// This and the next three are of its present or last connection.
    protocol: Option<String>,
    keep_alive: Option<u16>,
    /// 65,535 if it has stated none.
    receive_maximum: Option<u16>,
    /// Its Receive Maximum, capped by `max_in_flight`.
    window: Option<u16>,
    in_flight: u64,
    queued: u64,
    /// The messages that wait in its shared groups, for whichever member has room first.
    queued_in_groups: u64,
    /// The seconds for which its oldest message in flight has been unacknowledged.
    oldest_in_flight: Option<f64>,
    /// The seconds for which its oldest QoS 1 or 2 message has been queued, since the start at most.
    oldest_queued: Option<f64>,
    /// The seconds that its acknowledgements have lately taken.
    ack_time: Option<f64>,
    /// In bytes.
    storage: u64,
    /// The seconds for which its session outlives a connection; `null` is for ever.
    session_expiry: Option<u32>,
    /// The seconds that its session has left, while it is offline.
    expires_in: Option<u64>,
    subscription_count: usize,
    /// By reason.
    dropped: BTreeMap<String, u64>,
    findings: Vec<Finding>,
    /// Not in a list.
    #[serde(skip_serializing_if = "Option::is_none")]
    subscriptions: Option<Vec<Subscription>>,
    /// Oldest first. Not in a list.
    #[serde(skip_serializing_if = "Option::is_none")]
    history: Option<Vec<HistoryEntry>>,
}

#[derive(Serialize, ToSchema)]
struct Subscription {
    filter: String,
    qos: u8,
    no_local: bool,
    retain_as_published: bool,
    retain_handling: u8,
}

/// Something that has happened once or more. The details are those of the last time.
#[derive(Serialize, ToSchema)]
struct HistoryEntry {
    event: &'static str,
    message: String,
    /// The reason code that the server gave, or would have given on MQTT 5.
    code: Option<u8>,
    count: u64,
    first_at: Timestamp,
    last_at: Timestamp,
}

#[derive(Serialize, ToSchema)]
struct Kicked {
    was_connected: bool,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ClientScope {
    /// Also list the client ids that have only a history: those refused, and those whose session has ended.
    #[serde(default)]
    all: bool,
}

/// What the registry calls a session's principal.
#[derive(Default)]
struct Names {
    username: Option<String>,
    authenticator: Option<String>,
}

impl Names {
    fn of(principal: &Principal, broker: BrokerId, registry: &RegistryState) -> Self {
        let Some(subject) = principal.subject() else {
            return Self {
                username: registry.credentials().username(broker, principal.id()).cloned(),
                authenticator: None,
            };
        };
        let found =
            registry.authenticators().of(broker).values().find(|one| one.row().id == subject.authenticator);
        Self {
            username: Some(subject.name.to_string()),
            authenticator: found.map(|one| one.row().name.clone()),
        }
    }
}

impl Client {
    fn new(
        view: &ClientView,
        Names { username, authenticator }: Names,
        surroundings: &mut Surroundings,
        now: Time,
    ) -> Self {
        let session = view.session.as_ref();
        let connection = session.and_then(|session| session.connection);
        let (version, keep_alive, receive_maximum, window) =
            match (connection, view.history.last_connection_params()) {
                (Some(live), _) => {
                    (Some(live.version), Some(live.keep_alive), Some(live.receive_maximum), Some(live.window))
                }
                (None, Some(last)) => {
                    (Some(last.version), Some(last.keep_alive), Some(last.receive_maximum), Some(last.window))
                }
                (None, None) => (None, None, None, None),
            };
        let refused = match view.history.records.last().map(|record| &record.event) {
            Some(HistoryEvent::Refused(refused)) if session.is_none() => Some(refused),
            _ => None,
        };
        let of_device = session.filter(|session| !session.principal.is_connector());
        let peer = of_device.and_then(|session| session.peer).or(refused.map(|refused| refused.peer));
        Self {
            client_id: view.client_id.to_string(),
            connected: connection.is_some(),
            has_session: session.is_some(),
            username: username.or_else(|| Some(refused?.identity.username()?.into())),
            anonymous: session.is_some_and(|session| session.principal.id() == CredentialId::ANONYMOUS),
            authenticator,
            address: peer.map(|peer| peer.to_string()),
            protocol: version.map(|version| version.to_string()),
            keep_alive,
            receive_maximum,
            window,
            in_flight: session.map_or(0, |session| session.in_flight),
            queued: session.map_or(0, |session| session.queued),
            queued_in_groups: surroundings.groups.of_member(view).iter().map(|group| group.queued).sum(),
            oldest_in_flight: connection
                .and_then(|connection| connection.oldest_in_flight)
                .map(|age| age.as_secs_f64()),
            oldest_queued: session.and_then(|session| session.oldest_queued).map(|age| age.as_secs_f64()),
            ack_time: connection.and_then(|connection| connection.ack_time).map(|time| time.as_secs_f64()),
            storage: session.map_or(0, |session| session.storage),
            session_expiry: Some(session.map_or(0, |session| session.session_expiry))
                .filter(|&seconds| seconds != u32::MAX),
            expires_in: session.and_then(|session| session.expires_in).map(|left| left.as_secs()),
            subscription_count: session.map_or(0, |session| session.subscriptions.len()),
            dropped: by_reason(view.history.dropped()),
            findings: findings::examine(view, surroundings, now),
            subscriptions: None,
            history: None,
        }
    }
}

impl Subscription {
    fn new((filter, options): (Box<str>, SubscriptionOptions)) -> Self {
        let SubscriptionOptions { qos, no_local, retain_as_published, retain_handling } = options;
        Self {
            filter: filter.into(),
            qos: qos as u8,
            no_local,
            retain_as_published,
            retain_handling: retain_handling as u8,
        }
    }
}

impl HistoryEntry {
    /// `now` and `wall` are the same instant, on the engine's clock and on the wall clock.
    fn new(HistoryRecord { event, count, first, last }: &HistoryRecord, now: Time, wall: Timestamp) -> Self {
        let (kind, message) = events::describe(event);
        Self {
            event: kind,
            message,
            code: event.code().map(|code| code.0),
            count: *count,
            first_at: wall.earlier(now.until(*first)),
            last_at: wall.earlier(now.until(*last)),
        }
    }
}

/// List the clients
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/clients", params(QueueQuery, ClientScope, Paging), responses((status = OK, body = Page<Client>)))]
async fn list_clients(
    caller: Caller,
    Path(broker): Path<String>,
    Query(selection): Query<QueueQuery>,
    Query(ClientScope { all }): Query<ClientScope>,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Page<Client>>> {
    let shards = caller.shards(&broker).await?;
    let pager = paging.pager()?;
    let mut surroundings = read_surroundings(caller.api(), &shards).await?;
    let Page { items, next } = if selection.is_by_trouble() {
        let mut ranking = TroubleRanking { pager, surroundings };
        for worker in shards.workers() {
            ranking = ranking.offer_shard(caller.api(), &shards, worker, &selection, all).await?;
        }
        surroundings = Surroundings { recent: ranking.surroundings.recent.renewed(), ..ranking.surroundings };
        ranking.pager.finish()
    } else {
        let found = shards.scan(pager, move |shard, next, pager, now| {
            shard.view().scan_clients(next, all, |one| {
                selection.offer(pager, one.client_id, (one.storage(), one.queued()), || one.view(now))
            })
        });
        found.await?.finish()
    };
    let items = examine(&caller, items, surroundings).await?.into_iter().map(|(client, _)| client).collect();
    Ok(Json(Page { items, next }))
}

/// Puts clients with findings first, then the connected, then the rest.
struct TroubleRanking {
    pager: Pager<ClientView>,
    surroundings: Surroundings,
}

impl TroubleRanking {
    /// Copies a shard's clients off its worker in batches, and examines them on another thread.
    async fn offer_shard(
        mut self,
        api: &Api,
        shards: &Shards,
        worker: usize,
        selection: &QueueQuery,
        all: bool,
    ) -> ApiResult<Self> {
        let mut cursor = Some(0);
        while let Some(mut next) = cursor {
            let selection = selection.clone();
            let mut views = Vec::new();
            let batch = shards.until(worker, move |shard, now| {
                let progress = shard.view().scan_clients(&mut next, all, |client| {
                    if selection.finds(client.client_id) {
                        views.push(client.view(now));
                    }
                });
                let rest = if progress.is_done() { None } else { Some(next) };
                (rest.is_none() || views.len() >= CLIENTS_PER_BATCH)
                    .then(|| (std::mem::take(&mut views), rest))
            });
            let (views, rest) = batch.await?;
            cursor = rest;
            let now = api.now();
            self = blocking(move || Ok(self.offer_batch(views, now))).await?;
        }
        Ok(self)
    }

    fn offer_batch(mut self, views: Vec<ClientView>, now: Time) -> Self {
        for view in views {
            let is_connected = view.session.as_ref().is_some_and(|session| session.connection.is_some());
            let has_findings = !findings::examine(&view, &mut self.surroundings, now).is_empty();
            let rank = if has_findings {
                0
            } else if is_connected {
                1
            } else {
                2
            };
            self.pager.offer(rank, &view.client_id.clone(), || view);
        }
        self
    }
}

async fn read_surroundings(api: &Api, shards: &Shards) -> ApiResult<Surroundings> {
    let mut samples = Vec::new();
    for worker in shards.workers() {
        samples.push(shards.ask(worker, |shard, now| shard.view().recent_topics(now)).await?);
    }
    let groups = shards.scan(GroupBacklogs::default(), |shard, next, groups, now| {
        shard.view().scan_groups(next, |group| groups.add(group, now))
    });
    let groups = groups.await?;
    let broker = shards.broker().name().into();
    let connectors = Arc::clone(&api.connectors);
    blocking(|| {
        Ok(Surroundings {
            broker,
            connectors,
            recent: RecentTopics::new(samples.into_iter().flatten()),
            groups,
        })
    })
    .await
}

/// Show a client, with its history and findings
///
/// It answers for as long as the client id has a history, with or without a session.
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/clients/{client_id}", responses((status = OK, body = Client)))]
async fn show_client(
    caller: Caller,
    Path((broker, client_id)): Path<(String, String)>,
) -> ApiResult<Json<Client>> {
    let shards = caller.shards(&broker).await?;
    let found = shards.ask(shards.broker().worker_of(&client_id), move |shard, now| {
        Some(shard.view().client(&client_id)?.view(now))
    });
    let views = Vec::from_iter(found.await?);
    let (client, view) = examine(&caller, views, read_surroundings(caller.api(), &shards).await?)
        .await?
        .pop()
        .ok_or(Error::NotFound("client"))?;
    let now = caller.api().now();
    let wall = Timestamp::now();
    let history = view.history.records.iter().map(|record| HistoryEntry::new(record, now, wall)).collect();
    let subscriptions =
        view.session.into_iter().flat_map(|session| session.subscriptions).map(Subscription::new).collect();
    Ok(Json(Client { subscriptions: Some(subscriptions), history: Some(history), ..client }))
}

/// Works out the findings away from the workers, and outside the registry's lock.
async fn examine(
    caller: &Caller,
    views: Vec<ClientView>,
    mut surroundings: Surroundings,
) -> ApiResult<Vec<(Client, ClientView)>> {
    let broker_name = surroundings.broker.clone();
    let named = caller.read(move |registry, _| {
        let id = registry.brokers().get(&broker_name)?.id();
        let name = |view: ClientView| {
            let names = view.session.as_ref().map(|session| Names::of(&session.principal, id, registry));
            (names.unwrap_or_default(), view)
        };
        Ok(Vec::from_iter(views.into_iter().map(name)))
    });
    let named = named.await?;
    let now = caller.api().now();
    blocking(move || {
        let describe = |(names, view)| (Client::new(&view, names, &mut surroundings, now), view);
        Ok(named.into_iter().map(describe).collect())
    })
    .await
}

/// End a client's connection with 0x98
#[utoipa::path(post, path = "/api/v1/brokers/{broker}/clients/{client_id}/kick", responses((status = OK, body = Kicked)))]
async fn kick_client(
    caller: Caller,
    Path((broker, client_id)): Path<(String, String)>,
) -> ApiResult<Json<Kicked>> {
    let shards = caller.shards(&broker).await?;
    caller.audit(format_args!("asked to kick the client {client_id:?} from the broker {broker}"));
    let kicked = shards
        .ask(shards.broker().worker_of(&client_id), move |shard, now| shard.admin(now).kick(&client_id));
    match kicked.await? {
        KickOutcome::NoSession => Err(Error::NotFound("session").into()),
        outcome => Ok(Json(Kicked { was_connected: outcome == KickOutcome::Disconnected })),
    }
}

/// Drop the messages that wait for a client
#[utoipa::path(post, path = "/api/v1/brokers/{broker}/clients/{client_id}/purge", responses((status = OK, body = Purged)))]
async fn purge_client(
    caller: Caller,
    Path((broker, client_id)): Path<(String, String)>,
) -> ApiResult<Json<Purged>> {
    let shards = caller.shards(&broker).await?;
    caller.audit(format_args!("asked to purge the client {client_id:?} in the broker {broker}"));
    Ok(purge(&shards, client_id.into(), |name| QueueName::Client(name))
        .await?
        .ok_or(Error::NotFound("session"))?)
}

/// End a client's connection and its session
#[utoipa::path(delete, path = "/api/v1/brokers/{broker}/clients/{client_id}", responses((status = NO_CONTENT)))]
async fn delete_client(
    caller: Caller,
    Path((broker, client_id)): Path<(String, String)>,
) -> ApiResult<StatusCode> {
    let shards = caller.shards(&broker).await?;
    if client_id.starts_with(CONNECTOR_PREFIX) {
        return Err(Error::conflict(
            None,
            "this is a connector's session; purge it, or delete the connector",
        )
        .into());
    }
    caller.audit(format_args!("asked to delete the client {client_id:?} from the broker {broker}"));
    let worker = shards.broker().worker_of(&client_id);
    if !shards.ask(worker, move |shard, now| shard.admin(now).delete_session(&client_id)).await? {
        return Err(Error::NotFound("session").into());
    }
    shards.wait_for_sync(worker).await.map(|()| StatusCode::NO_CONTENT)
}
