//! What clients and shared groups have in common.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use weirmq_engine::{Drops, QueueName};

use crate::http::page::Pager;
use crate::http::problem::ApiResult;
use crate::shards::Shards;

/// How often to look whether the store has finished a purge.
const PURGE_POLL: Duration = Duration::from_millis(5);

#[derive(Serialize, ToSchema)]
pub struct Purged {
    /// The number of messages dropped.
    purged: u64,
}

#[derive(Clone, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct QueueQuery {
    /// By `name` unless given. By `storage` or `queued`, the largest come first. By `trouble`, clients with
    /// findings come first, and groups are as by `queued`.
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
    Trouble,
}

impl QueueQuery {
    pub fn is_by_trouble(&self) -> bool {
        matches!(self.sort, Some(Sort::Trouble))
    }

    pub fn finds(&self, name: &str) -> bool {
        self.search.as_ref().is_none_or(|search| name.contains(search))
    }

    pub fn offer<T>(
        &self,
        pager: &mut Pager<T>,
        name: &str,
        (storage, queued): (u64, u64),
        item: impl FnOnce() -> T,
    ) {
        // Inverted, so that the largest has the lowest rank.
        let rank = match self.sort.unwrap_or(Sort::Name) {
            Sort::Name => 0,
            Sort::Storage => !storage,
            Sort::Queued | Sort::Trouble => !queued,
        };
        if self.finds(name) {
            pager.offer(rank, name, item);
        }
    }
}

/// Only the reasons that have occurred.
pub fn by_reason(drops: Drops) -> BTreeMap<String, u64> {
    drops.by_name().filter(|(_, count)| *count > 0).map(|(name, count)| (name.into(), count)).collect()
}

/// Purges a queue on whichever shard has it, and waits until that is durable.
pub async fn purge(
    shards: &Shards,
    name: Arc<str>,
    queue: fn(&str) -> QueueName,
) -> ApiResult<Option<Json<Purged>>> {
    for worker in shards.workers() {
        let own = Arc::clone(&name);
        let Some(purged) = shards.ask(worker, move |shard, now| shard.admin(now).purge(queue(&own))).await?
        else {
            continue;
        };
        while let own = Arc::clone(&name)
            && shards.ask(worker, move |shard, _| shard.view().is_purging(queue(&own))).await?
        {
            tokio::time::sleep(PURGE_POLL).await;
        }
        return shards.wait_for_sync(worker).await.map(|()| Some(Json(Purged { purged })));
    }
    Ok(None)
}
