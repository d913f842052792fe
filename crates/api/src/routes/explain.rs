//! Trying a topic without publishing on it.

use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use weirmq_codec::{QoS, topic};
use weirmq_engine::TopicSearch;

use super::Routes;
use crate::auth::caller::Caller;
use crate::findings::explain::{Groups, Prospect, Supposal};
use crate::http::extract::{Path, Query};
use crate::http::page::{Page, Pager, Paging};
use crate::http::problem::{Answer, Problem};
use crate::shards::ready;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(explain))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Question {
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
    items: Vec<Prospect>,
    next: Option<String>,
}

/// Say who would get a message on a topic, and who would not and why
#[utoipa::path(get, path = "/api/v1/brokers/{broker}/explain", params(Question, Paging), responses((status = OK, body = Explanation)))]
async fn explain(
    caller: Caller,
    Path(broker): Path<String>,
    question: Answer<Query<Question>>,
    Query(paging): Query<Paging>,
) -> Answer<Json<Explanation>> {
    let (shards, Query(Question { topic, qos, retain, publisher })) =
        (caller.shards(&broker).await?, question?);
    topic::check_name(&topic).map_err(|error| Problem::invalid("topic", error))?;
    let qos =
        qos.map(|qos| QoS::new(qos).ok_or_else(|| Problem::invalid("qos", "give 0, 1 or 2"))).transpose()?;
    let mut search = TopicSearch::default();
    let tried =
        shards.until(shards.broker.worker_of(publisher.as_deref().unwrap_or_default()), move |shard, now| {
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
            Some((Supposal { topic: topic.clone(), qos, publisher: publisher.clone() }, refusal))
        });
    let (supposal, refusal) = tried.await?;
    let asked = supposal.clone();
    let scanned = shards.scan(
        (paging.pager()?, 0, Groups::default()),
        move |shard, next, (pager, recipients, groups), now| {
            shard.view().scan_clients(next, false, |client| {
                asked
                    .for_client(client, groups, now)
                    .into_iter()
                    .for_each(|one| offer(pager, recipients, one))
            })
        },
    );
    let (mut pager, mut recipients, groups) = scanned.await?;
    supposal.for_groups(groups).for_each(|group| offer(&mut pager, &mut recipients, group));
    let Page { items, next } = pager.finish();
    Ok(Json(Explanation { topic: supposal.topic, qos: supposal.qos as u8, refusal, recipients, items, next }))
}

fn offer(pager: &mut Pager<Prospect>, recipients: &mut usize, prospect: Prospect) {
    *recipients += usize::from(prospect.gets);
    pager.offer(u64::from(!prospect.gets) * 2 + u64::from(prospect.is_group), &prospect.name.clone(), || {
        prospect
    });
}
