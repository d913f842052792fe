//! Shared groups.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_engine::{GroupView, Progress, QueueName};
use weirmq_registry::Error;

use super::Routes;
use super::queues::{Purged, QueueQuery, by_reason, purge};
use crate::auth::caller::Caller;
use crate::findings::{self, Finding};
use crate::http::extract::{Path, Query};
use crate::http::page::{Page, Paging};
use crate::http::problem::ApiResult;
use crate::shards::Shards;

/// How many offline members of one group are listed, besides those that it has given messages to.
const MAX_OFFLINE_MEMBERS: usize = 100;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_groups))
        .routes(routes!(show_group, delete_group))
        .routes(routes!(purge_group))
}

#[derive(Serialize, ToSchema)]
struct Group {
    /// The whole filter, `$share/GROUP/` included.
    group: String,
    members: u32,
    connected_members: usize,
    /// Messages that no member holds.
    queued: u64,
    /// The seconds for which the oldest of those has waited, since the start at most.
    oldest_queued: Option<f64>,
    /// In bytes.
    storage: u64,
    /// By reason. A message that is dropped after a member has got it counts for that client.
    dropped: BTreeMap<String, u64>,
    /// The connected members, up to 100 that are offline, and the last 64 that have disconnected or unsubscribed.
    shares: Vec<Share>,
    /// Empty while nothing is wrong.
    findings: Vec<Finding>,
}

#[derive(Serialize, ToSchema)]
struct Share {
    client_id: String,
    /// Whether it is connected and a member.
    connected: bool,
    /// With `false`, it has unsubscribed or its session has ended.
    subscribed: bool,
    /// The messages that it has been handed since the server started.
    jobs: u64,
    /// Its part of the messages of all who are listed, from 0 to 1.
    share: f64,
}

impl Group {
    fn new(view: GroupView) -> Self {
        let GroupView {
            filter,
            members,
            connected_members,
            queued,
            oldest_queued,
            storage,
            fill,
            drops,
            member_stats: shares,
        } = view;
        let backlog = findings::GroupBacklog { filter: Arc::clone(&filter), queued, oldest_queued, fill };
        let total = shares.iter().map(|member| member.messages).sum::<u64>().max(1) as f64;
        let shares = shares.into_iter().map(|member| Share {
            client_id: member.client_id.to_string(),
            connected: member.is_connected,
            subscribed: member.is_connected,
            jobs: member.messages,
            share: member.messages as f64 / total,
        });
        Self {
            group: filter.to_string(),
            members,
            connected_members,
            queued,
            oldest_queued: oldest_queued.map(|age| age.as_secs_f64()),
            storage,
            dropped: by_reason(drops),
            shares: shares.collect(),
            findings: findings::examine_group(&backlog, connected_members),
        }
    }

    fn add_offline_member(&mut self, client_id: &str) {
        // The connected members come first.
        let absent = &mut self.shares[self.connected_members..];
        if let Some(known) = absent.iter_mut().find(|share| share.client_id == client_id) {
            known.subscribed = true;
        } else if absent.iter().filter(|share| share.subscribed).count() < MAX_OFFLINE_MEMBERS {
            let client_id = client_id.into();
            self.shares.push(Share { client_id, connected: false, subscribed: true, jobs: 0, share: 0.0 });
        }
    }
}

/// A group knows only how many offline members it has. Their names are in their sessions.
async fn add_offline_members(shards: &Shards, groups: Vec<Group>) -> ApiResult<Vec<Group>> {
    let lacking =
        groups.iter().enumerate().filter(|(_, group)| group.members as usize > group.connected_members);
    let indexes: HashMap<_, _> = lacking.map(|(index, group)| (group.group.clone(), index)).collect();
    if indexes.is_empty() {
        return Ok(groups);
    }
    let found = shards.scan(groups, move |shard, next, groups, _| {
        shard.view().scan_clients(next, false, |client| {
            if !client.is_connected() {
                for &index in client.subscriptions().filter_map(|(filter, _)| indexes.get(filter)) {
                    groups[index].add_offline_member(client.client_id);
                }
            }
        })
    });
    found.await
}

/// List the shared groups
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/groups", params(QueueQuery, Paging), responses((status = OK, body = Page<Group>)))]
async fn list_groups(
    caller: Caller,
    Path(broker): Path<String>,
    Query(selection): Query<QueueQuery>,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Page<Group>>> {
    let shards = caller.shards(&broker).await?;
    let found = shards.scan(paging.pager()?, move |shard, next, pager, now| {
        shard.view().scan_groups(next, |group| {
            selection.offer(pager, group.filter(), (group.storage(), group.queued()), || group.view(now))
        })
    });
    let Page { items, next } = found.await?.finish().map(Group::new);
    Ok(Json(Page { items: add_offline_members(&shards, items).await?, next }))
}

/// Show a shared group
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/groups/{group}", responses((status = OK, body = Group)))]
async fn show_group(caller: Caller, Path((broker, group)): Path<(String, String)>) -> ApiResult<Json<Group>> {
    let shards = caller.shards(&broker).await?;
    let found = shards.scan(None, move |shard, next, found, now| {
        if found.is_some() {
            return Progress::Done;
        }
        shard.view().scan_groups(next, |other| {
            if **other.filter() == group {
                *found = Some(other.view(now));
            }
        })
    });
    let group = Group::new(found.await?.ok_or(Error::NotFound("group"))?);
    Ok(Json(add_offline_members(&shards, vec![group]).await?.remove(0)))
}

/// Drop the messages that wait in a shared group
#[utoipa::path(post, path = "/api/v1/brokers/{broker}/groups/{group}/purge", responses((status = OK, body = Purged)))]
async fn purge_group(
    caller: Caller,
    Path((broker, group)): Path<(String, String)>,
) -> ApiResult<Json<Purged>> {
    let shards = caller.shards(&broker).await?;
    caller.audit(format_args!("asked to purge the group {group:?} in the broker {broker}"));
    Ok(purge(&shards, group.into(), |name| QueueName::Group(name)).await?.ok_or(Error::NotFound("group"))?)
}

/// Delete a shared group with its messages
///
/// Its members are unsubscribed, and those that are connected are disconnected with 0x98.
#[utoipa::path(delete, path = "/api/v1/brokers/{broker}/groups/{group}", responses((status = NO_CONTENT)))]
async fn delete_group(
    caller: Caller,
    Path((broker, group)): Path<(String, String)>,
) -> ApiResult<StatusCode> {
    let shards = caller.shards(&broker).await?;
    caller.audit(format_args!("asked to delete the group {group:?} from the broker {broker}"));
    if !group.starts_with("$share/") {
        return Err(Error::NotFound("group").into());
    }
    let removed = shards
        .scan(0, move |shard, next, members, now| shard.admin(now).remove_members(&group, next, members));
    if removed.await? == 0 {
        return Err(Error::NotFound("group").into());
    }
    for worker in shards.workers() {
        shards.wait_for_sync(worker).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}
