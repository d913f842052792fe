//! Shared groups.

use std::collections::BTreeMap;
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
    /// The connected members, and the last 64 that have left.
    shares: Vec<Share>,
    /// Empty while nothing is wrong.
    findings: Vec<Finding>,
}

#[derive(Serialize, ToSchema)]
struct Share {
    client_id: String,
    connected: bool,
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
        let total = shares.iter().map(|member| member.messages).sum::<u64>().max(1) as f64;
        let shares = shares.into_iter().map(|member| Share {
            client_id: member.client_id.to_string(),
            connected: member.is_connected,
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
            findings: findings::queue_fill::examine(&fill).into_iter().collect(),
        }
    }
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
        shard.view().scan_groups(next, now, |view| {
            selection.offer(pager, &Arc::clone(&view.filter), (view.storage, view.queued), || view)
        })
    });
    Ok(Json(found.await?.finish().map(Group::new)))
}

/// Show a shared group
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/groups/{group}", responses((status = OK, body = Group)))]
async fn show_group(caller: Caller, Path((broker, group)): Path<(String, String)>) -> ApiResult<Json<Group>> {
    let shards = caller.shards(&broker).await?;
    let found = shards.scan(None, move |shard, next, found, now| {
        if found.is_some() {
            return Progress::Done;
        }
        shard.view().scan_groups(next, now, |view| {
            if *view.filter == group {
                *found = Some(view);
            }
        })
    });
    Ok(Json(Group::new(found.await?.ok_or(Error::NotFound("group"))?)))
}

/// Drop the messages that wait in a shared group
#[utoipa::path(post, path = "/api/v1/brokers/{broker}/groups/{group}/purge", responses((status = OK, body = Purged)))]
async fn purge_group(
    caller: Caller,
    Path((broker, group)): Path<(String, String)>,
) -> ApiResult<Json<Purged>> {
    let shards = caller.shards(&broker).await?;
    caller.log(format_args!("is purging the group {group:?} in the broker {broker}"));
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
    caller.log(format_args!("is deleting the group {group:?} from the broker {broker}"));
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
