//! Trying a topic without publishing on it.

use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use weirmq_codec::{MAX_PACKET_BYTES, Properties, QoS, topic};
use weirmq_engine::{Principal, Publication, Refusal, TopicSearch};

use super::Routes;
use crate::auth::caller::Caller;
use crate::findings::explain::{ExplainOutcome, ExplainQuery, Survey};
use crate::http::extract::{Path, Query};
use crate::http::page::{Page, Pager, Paging};
use crate::http::problem::{ApiResult, Problem};
use crate::shards::{Shards, ready};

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
    /// The client id that would publish it, for its access rules and for No Local. The broker must have a session
    /// or a history for it, or one credential that is pinned to it.
    publisher: Option<String>,
    /// Of the payload, in bytes. Unless given, the message is like those that wait for its recipients.
    size: Option<usize>,
}

#[derive(Serialize, ToSchema)]
struct Explanation {
    topic: String,
    qos: u8,
    /// Why the publish itself would be refused. Then nobody gets it.
    refusal: Option<String>,
    /// What the answer takes for granted, as sentences.
    assumptions: Vec<String>,
    /// Of all pages.
    recipients: usize,
    /// Those that would get it come first.
    items: Vec<ExplainOutcome>,
    next: Option<String>,
}

/// What a scan of the shards collects.
struct Outcomes {
    pager: Pager<ExplainOutcome>,
    recipients: usize,
    survey: Survey,
}

/// What the publisher's credential says of the topic.
struct PublisherCheck {
    refusal: Option<String>,
    assumption: Option<String>,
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
    let Query(ExplainParams { topic, qos, retain, publisher, size }) = params?;
    topic::check_name(&topic).map_err(|error| Problem::invalid("topic", error))?;
    if size.is_some_and(|size| size > MAX_PACKET_BYTES) {
        return Err(Problem::invalid("size", "no MQTT packet has more than 256 MiB"));
    }
    let qos = match qos {
        Some(qos) => QoS::new(qos).ok_or_else(|| Problem::invalid("qos", "give 0, 1 or 2"))?,
        None => shards.ask(0, |shard, _| shard.plan().max_qos).await?,
    };
    let query = ExplainQuery { topic, qos, retain, payload_bytes: size, publisher };
    let publisher = check_publisher(&caller, &shards, &query).await?;
    let Outcomes { pager, mut recipients, survey } =
        Outcomes::collect(&shards, &query, paging.pager()?).await?;

    // A queue that is full refuses the messages that filled it, though a tiny one might still fit.
    let payload_bytes = size.unwrap_or(survey.waiting_message_size.saturating_sub(query.topic.len()).max(1));
    let refusal = match publisher.refusal {
        Some(refusal) => Some(refusal),
        None => check_message(&shards, &query, payload_bytes).await?.map(|refusal| refusal.to_string()),
    };
    let Page { mut items, next } = pager.finish();
    if refusal.is_some() {
        recipients = 0;
        items.iter_mut().for_each(ExplainOutcome::refuse);
    }
    let size_assumption = match (size, payload_bytes) {
        (Some(_), _) => None,
        (None, 1) => Some("No size was given, so the message is taken to be small.".into()),
        (None, bytes) => {
            Some(format!("No size was given, so the payload has {bytes} bytes, like those that wait."))
        }
    };
    let assumptions = publisher.assumption.into_iter().chain(size_assumption).collect();
    Ok(Json(Explanation {
        topic: query.topic,
        qos: qos as u8,
        refusal,
        assumptions,
        recipients,
        items,
        next,
    }))
}

impl Outcomes {
    async fn collect(shards: &Shards, query: &ExplainQuery, pager: Pager<ExplainOutcome>) -> ApiResult<Self> {
        let asked = query.clone();
        let empty = Self { pager, recipients: 0, survey: Survey::default() };
        let of_clients = shards.scan(empty, move |shard, next, outcomes, _| {
            shard.view().scan_clients(next, false, |client| {
                if let Some(outcome) = asked.for_client(client, &mut outcomes.survey) {
                    outcomes.add(outcome);
                }
            })
        });
        let asked = query.clone();
        let of_all = shards.scan(of_clients.await?, move |shard, next, outcomes, _| {
            shard.view().scan_groups(next, |group| {
                if let Some(outcome) = asked.for_group(group, &mut outcomes.survey) {
                    outcomes.add(outcome);
                }
            })
        });
        of_all.await
    }

    fn add(&mut self, outcome: ExplainOutcome) {
        self.recipients += usize::from(outcome.gets);
        // Recipients come first, and on either side clients come before groups.
        let rank = u64::from(!outcome.gets) * 2 + u64::from(outcome.is_group);
        self.pager.offer(rank, &outcome.name.clone(), || outcome);
    }
}

async fn check_publisher(
    caller: &Caller,
    shards: &Shards,
    query: &ExplainQuery,
) -> ApiResult<PublisherCheck> {
    let Some(client_id) = query.publisher.clone() else {
        let assumption = "No publisher was named, so no access rules for publishing apply.";
        return Ok(PublisherCheck { refusal: None, assumption: Some(assumption.into()) });
    };
    let worker = shards.broker().worker_of(&client_id);
    let id = client_id.clone();
    let known = shards.ask(worker, move |shard, _| {
        let client = shard.view().client(&id)?;
        Some((client.principal()?, client.is_connected()))
    });
    let (principal, assumption) = match known.await? {
        Some((principal, true)) => (principal, None),
        Some((principal, false)) => (principal, Some("is taken to log in as it last did")),
        None => (
            find_pinned_credential(caller, shards, &client_id).await?,
            Some("is taken to use the credential that is pinned to its id"),
        ),
    };
    let ExplainQuery { topic, qos, retain, .. } = query.clone();
    let checked = shards.ask(worker, move |shard, _| {
        shard.view().check_publisher(&client_id, &principal, &topic, qos, retain)
    });
    let refusal = checked.await?.err().map(|refusal| match refusal {
        Refusal::PublishNotAuthorized => "the publisher's access rules do not allow this topic".into(),
        _ => format!("the publisher could not connect: {refusal}"),
    });
    let assumption = assumption.map(|text| format!("The publisher is not connected, and {text}."));
    Ok(PublisherCheck { refusal, assumption })
}

async fn find_pinned_credential(caller: &Caller, shards: &Shards, client_id: &str) -> ApiResult<Principal> {
    let (broker, client_id) = (shards.broker().id(), client_id.to_owned());
    let found = caller.read(move |registry, _| {
        let rows = registry.credentials().of(broker).values().map(|credential| credential.row());
        let mut pinned = rows.filter(|row| row.pinned && row.client_id == client_id);
        match (pinned.next(), pinned.next()) {
            (Some(row), None) => Ok(Principal::Credential(row.id)),
            _ => Err(Problem::invalid(
                "publisher",
                format_args!(
                    "the broker remembers no login by {client_id:?}, so its access rules are unknown. Check the \
                     client id, or let it connect once"
                ),
            )),
        }
    });
    found.await
}

/// Why the broker would refuse the message, whoever published it.
async fn check_message(
    shards: &Shards,
    query: &ExplainQuery,
    payload_bytes: usize,
) -> ApiResult<Option<Refusal>> {
    let ExplainQuery { topic, qos, retain, .. } = query.clone();
    // Only its length is read, so the system never has to provide these pages.
    let payload = vec![0; payload_bytes];
    let mut search = TopicSearch::default();
    let checked = shards.until(0, move |shard, now| {
        let properties = Properties::NONE;
        let publication =
            Publication { topic: &topic, payload: &payload, qos, retain, expiry: None, properties };
        ready(shard.admin(now).check_publish(&publication, &mut search))
    });
    Ok(checked.await?.err())
}
