//! Trying a topic without publishing on it.

use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use weirmq_codec::{QoS, topic};
use weirmq_engine::TopicSearch;

use super::Routes;
use crate::auth::caller::Caller;
use crate::findings::explain::{ExplainOutcome, ExplainQuery, Groups};
use crate::http::extract::{Path, Query};
use crate::http::page::{Page, Pager, Paging};
use crate::http::problem::{ApiResult, Problem};
use crate::shards::ready;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(explain))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ExplainParams {
    topic: String,
    /// The plan's highest unless given.
    qos: Option<u8>,
    #[serde(default)]
    retain: bool,
    /// The client id that would publish it, for its access rules and for No Local.
    publisher: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Explanation {
    topic: String,
    qos: u8,
    /// Why the publish itself would be refused. The rest says what would happen otherwise.
    refusal: Option<String>,
    /// Of all pages.
    recipients: usize,
    /// Those that would get it come first.
    items: Vec<ExplainOutcome>,
    next: Option<String>,
}

/// Say who would get a message on a topic, and who would not and why
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/explain", params(ExplainParams, Paging), responses((status = OK, body = Explanation)))]
async fn explain(
    caller: Caller,
    Path(broker): Path<String>,
    params: ApiResult<Query<ExplainParams>>,
    Query(paging): Query<Paging>,
) -> ApiResult<Json<Explanation>> {
    // An unknown broker is reported before a mistake in the query.
    let shards = caller.shards(&broker).await?;
    let Query(ExplainParams { topic, qos, retain, publisher }) = params?;
    topic::check_name(&topic).map_err(|error| Problem::invalid("topic", error))?;
    let qos =
        qos.map(|qos| QoS::new(qos).ok_or_else(|| Problem::invalid("qos", "give 0, 1 or 2"))).transpose()?;
    let mut search = TopicSearch::default();
    let tried = shards.until(
        shards.broker().worker_of(publisher.as_deref().unwrap_or_default()),
        move |shard, now| {
            let qos = qos.unwrap_or(shard.plan().max_qos);
            let is_denied = publisher
                .as_ref()
                .and_then(|id| shard.view().client(id))
                .is_some_and(|client| !client.may_publish(&topic));
            let refusal = ready(shard.admin(now).check_publish(&topic, qos, retain, &mut search))?
                .err()
                .map(|refusal| refusal.to_string());
            let refusal =
                refusal.or(is_denied.then(|| "the publisher's access rules do not allow this topic".into()));
            Some((ExplainQuery { topic: topic.clone(), qos, publisher: publisher.clone() }, refusal))
        },
    );
    let (query, refusal) = tried.await?;
    let asked = query.clone();
    let scanned = shards.scan(
        (paging.pager()?, 0, Groups::default()),
        move |shard, next, (pager, recipients, groups), now| {
            shard.view().scan_clients(next, false, |client| {
                if let Some(outcome) = asked.for_client(client, groups, now) {
                    offer(pager, recipients, outcome);
                }
            })
        },
    );
    let (mut pager, mut recipients, groups) = scanned.await?;
    for outcome in query.for_groups(groups) {
        offer(&mut pager, &mut recipients, outcome);
    }
    let Page { items, next } = pager.finish();
    Ok(Json(Explanation { topic: query.topic, qos: query.qos as u8, refusal, recipients, items, next }))
}

fn offer(pager: &mut Pager<ExplainOutcome>, recipients: &mut usize, outcome: ExplainOutcome) {
    *recipients += usize::from(outcome.gets);
    // Recipients come first, and on either side clients come before groups.
    let rank = u64::from(!outcome.gets) * 2 + u64::from(outcome.is_group);
    pager.offer(rank, &outcome.name.clone(), || outcome);
}
