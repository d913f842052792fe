//! Publishing.

use axum::Json;
use axum::extract::{DefaultBodyLimit, FromRequest, Request};
use axum::http::StatusCode;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;
use weirmq_codec::topic::{self, Filter};
use weirmq_codec::{Property, PropertyList, QoS, ReasonCode, Value};
use weirmq_engine::{Publication, Refusal, TopicSearch};

use super::Routes;
use crate::auth::caller::Caller;
use crate::http::extract::{Body, Path};
use crate::http::problem::{ApiResult, Problem};
use crate::shards::ready;

/// For the operator. It fits a payload of 16 MiB in base64.
const MAX_PUBLISH_BODY_BYTES: usize = 32 << 20;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(publish))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewMessage {
    topic: String,
    /// As text.
    payload: Option<String>,
    /// As bytes, in place of `payload`.
    payload_base64: Option<String>,
    #[serde(default)]
    qos: u8,
    #[serde(default)]
    retain: bool,
    /// In seconds.
    message_expiry: Option<u32>,
    content_type: Option<String>,
    response_topic: Option<String>,
    correlation_data_base64: Option<String>,
    /// Pairs of name and value, in order.
    #[serde(default)]
    #[schema(value_type = Vec<Vec<String>>)]
    user_properties: Vec<(String, String)>,
}

#[derive(Serialize, ToSchema)]
struct Published {
    /// The sessions and shared groups that it was routed to.
    recipients: usize,
}

impl NewMessage {
    fn properties(&self) -> ApiResult<PropertyList> {
        let mut list = PropertyList::default();
        if let Some(text) = &self.content_type {
            list.push(Property::ContentType, mqtt_text("content_type", text)?);
        }
        if let Some(name) = &self.response_topic {
            topic::check_name(name).map_err(|error| Problem::invalid("response_topic", error))?;
            list.push(Property::ResponseTopic, name.as_str());
        }
        if let Some(text) = &self.correlation_data_base64 {
            let bytes = decode("correlation_data_base64", text)?;
            if bytes.len() > u16::MAX.into() {
                return Err(Problem::invalid("correlation_data_base64", "give at most 65,535 bytes"));
            }
            list.push(Property::CorrelationData, Value::Binary(&bytes));
        }
        for (name, value) in &self.user_properties {
            list.push(
                Property::User,
                Value::Pair(mqtt_text("user_properties", name)?, mqtt_text("user_properties", value)?),
            );
        }
        Ok(list)
    }
}

/// Publish a message, within the broker's plan
///
/// At QoS 1 or 2, or with `retain`, the answer comes once the message is durable.
#[utoipa::path(post, path = "/api/v1/brokers/{broker}/publish", request_body = NewMessage, responses((status = OK, body = Published)))]
async fn publish(
    caller: Caller,
    Path(broker): Path<String>,
    mut request: Request,
) -> ApiResult<Json<Published>> {
    if caller.is_operator() {
        DefaultBodyLimit::max(MAX_PUBLISH_BODY_BYTES).apply(&mut request);
    }
    let Body::<NewMessage>(new) = Body::from_request(request, &()).await?;
    let shards = caller.shards(&broker).await?;
    topic::check_name(&new.topic).map_err(|error| Problem::invalid("topic", error))?;
    let qos = QoS::new(new.qos).ok_or_else(|| Problem::invalid("qos", "give 0, 1 or 2"))?;
    let properties = new.properties()?;
    let NewMessage { topic, payload, payload_base64, retain, message_expiry: expiry, .. } = new;
    let payload = read_payload(payload, payload_base64)?;
    caller.log(format_args!("is publishing {} bytes on {topic:?} in the broker {broker}", payload.len()));
    // Always from one worker, so that an operator's messages keep their order.
    let worker = shards.broker().worker_of("");
    let mut search = TopicSearch::default();
    let outcome = shards.until(worker, move |shard, now| {
        let properties = properties.properties();
        let publication = Publication { topic: &topic, payload: &payload, qos, retain, expiry, properties };
        ready(shard.admin(now).publish(&publication, &mut search))
    });
    let recipients = outcome.await?.map_err(publish_problem)?;
    if qos.needs_ack() || retain {
        shards.wait_for_sync(worker).await?;
    }
    Ok(Json(Published { recipients }))
}

pub(crate) fn parse_filter<'a>(field: &str, text: &'a str) -> ApiResult<Filter<'a>> {
    match Filter::parse(text) {
        Ok(filter) if filter.is_shared() => Err(Problem::invalid(field, "leave out $share/GROUP/")),
        filter => filter.map_err(|error| Problem::invalid(field, error)),
    }
}

/// From the members `payload` and `payload_base64`.
pub(super) fn read_payload(text: Option<String>, base64: Option<String>) -> ApiResult<Vec<u8>> {
    match (text, base64) {
        (text, None) => Ok(text.unwrap_or_default().into_bytes()),
        (None, Some(base64)) => decode("payload_base64", &base64),
        (Some(_), Some(_)) => Err(Problem::invalid("payload_base64", "give either this or payload")),
    }
}

fn decode(field: &str, text: &str) -> ApiResult<Vec<u8>> {
    BASE64_STANDARD
        .decode(text)
        .map_err(|error| Problem::invalid(field, format_args!("it is not base64: {error}")))
}

fn mqtt_text<'a>(field: &str, text: &'a str) -> ApiResult<&'a str> {
    let is_legal = text.len() <= u16::MAX.into() && !text.contains('\0');
    is_legal
        .then_some(text)
        .ok_or_else(|| Problem::invalid(field, "give at most 65,535 bytes, without U+0000"))
}

fn publish_problem(refusal: Refusal) -> Problem {
    match refusal.code() {
        ReasonCode::NOT_AUTHORIZED => Problem::invalid("topic", refusal),
        ReasonCode::QOS_NOT_SUPPORTED => Problem::invalid("qos", refusal),
        ReasonCode::RETAIN_NOT_SUPPORTED => Problem::invalid("retain", refusal),
        ReasonCode::PACKET_TOO_LARGE => Problem::invalid("payload", refusal),
        ReasonCode::QUOTA_EXCEEDED | ReasonCode::MESSAGE_RATE_TOO_HIGH => {
            Problem::new(StatusCode::TOO_MANY_REQUESTS, refusal)
        }
        ReasonCode::SERVER_BUSY => Problem::unavailable(refusal),
        _ => Problem::new(StatusCode::CONFLICT, refusal),
    }
}
