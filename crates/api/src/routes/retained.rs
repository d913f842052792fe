//! Retained messages.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use std::time::Duration;

use axum::Json;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use weirmq_codec::topic::Filter;
use weirmq_engine::{Broker, Cursor, RetainedMessage, Time};

use super::Routes;
use super::messages::parse_filter;
use crate::auth::caller::Caller;
use crate::http::blocking;
use crate::http::extract::{Path, Query};
use crate::http::page::{Page, Paging};
use crate::http::precondition::{ETag, IfMatch, Tagged};
use crate::http::problem::{ApiResult, Problem};

/// A page of retained messages ends early once its payloads come to this.
const PAGE_BYTES: usize = 4 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(10);

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_retained, delete_retained)).routes(routes!(count_retained))
}

#[derive(Serialize, ToSchema)]
struct RetainedCount {
    count: u64,
    /// For deleting with the same filter. It changes when a matching topic comes or goes. For a filter without
    /// wildcards, it also changes with the payload.
    etag: ETag,
}

#[derive(Serialize, ToSchema)]
struct Retained {
    topic: String,
    /// `null` unless it is UTF-8.
    payload: Option<String>,
    payload_base64: String,
    /// Of the payload, in bytes.
    size: usize,
    qos: u8,
    /// The client id that set it; empty for a publish through the API.
    publisher: String,
    /// In seconds.
    age: u64,
    /// The seconds left of its Message Expiry Interval.
    expires_in: Option<u64>,
}

#[derive(Serialize, ToSchema)]
struct Deleted {
    deleted: u64,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct RetainedFilter {
    /// A topic filter, in which `+` and `#` must be percent-encoded. A list or a count may leave it out.
    filter: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct PayloadLimit {
    /// Give only this many bytes of each payload. `size` is still that of the whole.
    payload_bytes: Option<usize>,
}

impl Retained {
    fn new(found: &RetainedMessage, payload_bytes: usize, now: Time) -> Self {
        let message = found.message.view();
        let expires = message.envelope.expires;
        let payload = message.payload;
        let excerpt = &payload[..payload.len().min(payload_bytes)];
        Self {
            topic: String::from_utf8_lossy(message.topic).into(),
            payload: str::from_utf8(payload)
                .ok()
                .map(|text| text[..text.floor_char_boundary(payload_bytes)].into()),
            payload_base64: BASE64_STANDARD.encode(excerpt),
            size: message.payload.len(),
            qos: message.envelope.qos as u8,
            publisher: found.publisher.to_string(),
            age: now.until(found.stored_at).as_secs(),
            expires_in: (expires != Time::NEVER).then(|| expires.until(now).as_secs()),
        }
    }
}

impl RetainedCount {
    async fn new(broker: &Arc<Broker>, filter: String) -> ApiResult<Self> {
        let broker = Arc::clone(broker);
        blocking(move || {
            let mut topics = DefaultHasher::new();
            let mut count = 0;
            for found in broker.retained(parse_filter("filter", &filter)?, b"") {
                found.topic.hash(&mut topics);
                if !filter.contains(['+', '#']) {
                    found.payload_digest().hash(&mut topics);
                }
                count += 1;
            }
            Ok(Self { count, etag: ETag::of(&(broker.id(), count, topics.finish())) })
        })
        .await
    }
}

/// Count the retained messages that match a filter
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/retained/count", params(RetainedFilter), responses((status = OK, body = RetainedCount)))]
async fn count_retained(
    caller: Caller,
    Path(broker): Path<String>,
    Query(matching): Query<RetainedFilter>,
) -> ApiResult<Tagged<RetainedCount>> {
    let shards = caller.shards(&broker).await?;
    let counted = RetainedCount::new(shards.broker(), matching.filter.unwrap_or("#".into())).await?;
    Ok(Tagged(counted.etag.clone(), counted))
}

/// List retained messages, in the order of their topics
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/retained", params(RetainedFilter, PayloadLimit, Paging), responses((status = OK, body = Page<Retained>)))]
async fn list_retained(
    caller: Caller,
    Path(broker): Path<String>,
    Query(matching): Query<RetainedFilter>,
    Query(PayloadLimit { payload_bytes }): Query<PayloadLimit>,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Page<Retained>>> {
    let broker = Arc::clone(caller.shards(&broker).await?.broker());
    let now = caller.api().now();
    let searched = Arc::clone(&broker);
    let page = blocking(move || {
        let mut pager = paging.pager()?;
        let mut bytes = 0;
        let filter = parse_filter("filter", matching.filter.as_deref().unwrap_or("#"))?;
        for entry in searched.retained(filter, pager.start().as_bytes()) {
            pager.offer(0, &String::from_utf8_lossy(&entry.topic), || {
                bytes += entry.size();
                entry.clone()
            });
            if pager.is_full() {
                break;
            } else if bytes >= PAGE_BYTES {
                pager.cut();
            }
        }
        Ok(pager.finish())
    });
    let Page { items, next } = page.await?;
    let (answer, answered) = oneshot::channel();
    broker.read_retained(items, |found| drop(answer.send(found)));
    let Ok(Ok(found)) = tokio::time::timeout(READ_TIMEOUT, answered).await else {
        return Err(Problem::unavailable(
            "the messages cannot be read just now, as the disk is full or slow",
        ));
    };
    let view = move |found| Retained::new(&found, payload_bytes.unwrap_or(usize::MAX), now);
    blocking(move || Ok(Json(Page { items: found.into_iter().map(view).collect(), next }))).await
}

/// Delete the retained messages that match a filter
///
/// Subscribers are sent nothing.
#[utoipa::path(delete, path = "/api/v1/brokers/{broker}/retained", params(RetainedFilter, IfMatch), responses((status = OK, body = Deleted)))]
async fn delete_retained(
    caller: Caller,
    Path(broker): Path<String>,
    Query(matching): Query<RetainedFilter>,
    if_match: IfMatch,
) -> ApiResult<Json<Deleted>> {
    let shards = caller.shards(&broker).await?;
    let text = matching
        .filter
        .ok_or_else(|| Problem::invalid("filter", "it is missing; %23, which is #, matches all"))?;
    parse_filter("filter", &text)?;
    if if_match.is_given() {
        let counted = RetainedCount::new(shards.broker(), text.clone()).await?;
        let what = if text.contains(['+', '#']) { "the set of matching topics" } else { "the message" };
        if_match.check(&counted.etag, what)?;
    }
    caller.audit(format_args!("asked to delete the retained messages on {text:?} in the broker {broker}"));
    let mut cursor = Cursor::default();
    let mut count = 0;
    let deleted = shards.until(0, move |shard, now| {
        let filter = Filter::parse(&text).expect("it has been parsed");
        shard.admin(now).delete_retained(filter, &mut cursor, &mut count).is_done().then_some(count)
    });
    let deleted = deleted.await?;
    shards.wait_for_sync(0).await.map(|()| Json(Deleted { deleted }))
}
