//! A live stream of packets and of what becomes of each message.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use weirmq_engine::{ClientRef, MAX_WATCHERS, TraceEvent, TraceKind, Watcher};
use weirmq_registry::Timestamp;

use super::{Routes, messages};
use crate::auth::caller::Caller;
use crate::http::extract::{Path, Query};
use crate::http::problem::{ApiResult, Problem};
use crate::shards::Shards;

/// With the watcher's buffer, this caps a trace at about 10,000 events a second.
const BATCH_INTERVAL: Duration = Duration::from_millis(100);
/// Proxies close a stream that is silent for long.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(15);

pub fn routes() -> Routes {
    Routes::new().routes(routes!(trace))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct TraceFilter {
    /// Only what is about this client id, or about a shared group that it is a member of.
    client: Option<String>,
    /// Only what is about a topic that this filter matches.
    topic: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct TraceLine {
    time: Timestamp,
    /// `in` or `out` for a packet; `routed`, `refused`, `queued`, `delivered` or `dropped` for a message;
    /// `closed` for a connection; `started`, `skipped` or `heartbeat` for the trace itself.
    event: &'static str,
    /// For a shared group, its filter. For a publish through the API, empty.
    client_id: Option<Box<str>>,
    topic: Option<Box<str>>,
    /// Of a drop.
    reason: Option<&'static str>,
    message: String,
}

/// Closes the watcher when the request ends, however that is.
struct TraceStream {
    caller: Caller,
    shards: Shards,
    watcher: Arc<Watcher>,
    has_started: bool,
}

impl Drop for TraceStream {
    fn drop(&mut self) {
        self.watcher.close();
    }
}

impl TraceStream {
    /// Tells the watcher which shared groups its client is a member of now.
    async fn follow_groups(&self) -> ApiResult<()> {
        let Some(client_id) = self.watcher.client_id().map(String::from) else { return Ok(()) };
        let groups = self.shards.ask(self.shards.broker().worker_of(&client_id), move |shard, _| {
            let subscriptions =
                shard.view().client(&client_id).into_iter().flat_map(ClientRef::subscriptions);
            subscriptions
                .filter(|(filter, _)| filter.starts_with("$share/"))
                .map(|(filter, _)| filter.into())
                .collect()
        });
        self.watcher.set_groups(groups.await?);
        Ok(())
    }

    /// `None` once the broker has been deleted, the caller's key or membership has ended, or the server stops.
    async fn next_lines(&mut self) -> Option<Vec<TraceLine>> {
        if !self.has_started {
            self.has_started = true;
            return Some(vec![TraceLine::about_itself("started", String::new())]);
        }
        let silent_since = Instant::now();
        loop {
            tokio::time::sleep(BATCH_INTERVAL).await;
            if self.caller.has_lost_access().await {
                return None;
            }
            // The shards drop the watcher when they end. This is read first, so that no event can follow unseen.
            let has_ended = Arc::strong_count(&self.watcher) == 1;
            if !has_ended {
                // A failure means that the shard has stopped, which the next round sees.
                let _ = self.follow_groups().await;
            }
            let (events, skipped) = self.watcher.take();
            let now = self.caller.api().now();
            let wall = Timestamp::now();
            let mut lines = Vec::from_iter(
                events.into_iter().map(|event| TraceLine::new(wall.earlier(now.until(event.at)), event)),
            );
            if skipped > 0 {
                let message =
                    format!("{skipped} events came faster than they could be shown; narrow the trace");
                lines.push(TraceLine::about_itself("skipped", message));
            }
            if !lines.is_empty() {
                return Some(lines);
            }
            if has_ended {
                return None;
            }
            if silent_since.elapsed() >= HEARTBEAT_INTERVAL {
                return Some(vec![TraceLine::about_itself("heartbeat", String::new())]);
            }
        }
    }
}

impl TraceLine {
    fn new(time: Timestamp, TraceEvent { kind, client_id, topic, text, .. }: TraceEvent) -> Self {
        let (event, reason) = match kind {
            TraceKind::In => ("in", None),
            TraceKind::Out => ("out", None),
            TraceKind::Routed => ("routed", None),
            TraceKind::Refused => ("refused", None),
            TraceKind::Queued => ("queued", None),
            TraceKind::Delivered => ("delivered", None),
            TraceKind::Dropped(reason) => ("dropped", Some(reason.name())),
            TraceKind::Closed => ("closed", None),
        };
        Self { time, event, client_id: Some(client_id), topic, reason, message: text }
    }

    fn about_itself(event: &'static str, message: String) -> Self {
        Self { time: Timestamp::now(), event, client_id: None, topic: None, reason: None, message }
    }
}

/// Watch packets and messages
///
/// The answer is one line of JSON for each event, until the caller hangs up. It holds no payload or password.
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/trace", params(TraceFilter), responses((status = OK, body = TraceLine, content_type = "application/x-ndjson")))]
async fn trace(
    caller: Caller,
    Path(broker): Path<String>,
    Query(params): Query<TraceFilter>,
) -> ApiResult<impl IntoResponse> {
    let shards = caller.shards(&broker).await?;
    let filter = params.topic.as_deref().map(|text| messages::parse_filter("topic", text)).transpose()?;
    caller.log(format_args!("began a trace of the broker {broker}"));
    let stream =
        TraceStream { caller, shards, watcher: Watcher::new(params.client, filter), has_started: false };
    stream.follow_groups().await?;
    for worker in stream.shards.workers() {
        let watcher = Arc::clone(&stream.watcher);
        if stream.shards.ask(worker, |shard, now| shard.admin(now).watch(watcher)).await?.is_err() {
            return Err(Problem::new(
                StatusCode::TOO_MANY_REQUESTS,
                format_args!("this broker has {MAX_WATCHERS} traces running; end one"),
            ));
        }
    }
    let chunks = futures_util::stream::unfold(stream, async |mut stream| {
        let lines = stream.next_lines().await?;
        let text: String = lines
            .iter()
            .map(|line| serde_json::to_string(line).expect("this type always encodes") + "\n")
            .collect();
        Some((Ok::<_, Infallible>(text), stream))
    });
    // Without the second header, nginx would hold lines back until its buffer is full.
    let headers = [("content-type", "application/x-ndjson"), ("x-accel-buffering", "no")];
    Ok((headers, Body::from_stream(chunks)))
}
